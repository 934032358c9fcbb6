//! Makes a backend's prepared statements agree with the session's, each one just before it is used.
//!
//! Statements keep the client's own names, so every error is the server's. One that another client
//! left is used if it is the same to the byte, and the catalog has not changed since.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};

use super::prepared::Prepared;
use super::ticket::TICKET_NAME;
use super::{Awaited, Flow, Relay};
use crate::sql::effects::Flags;
use crate::sql::statement::{Kind, Statement};
use crate::wire::backend::{Report, code};
use crate::wire::frontend;

/// A backend keeps about this many statements that are not its present session's.
const STRAYS_MAX: usize = 256;

/// The server's own words, by which drivers know to prepare a statement anew.
pub fn changed_shape() -> Report {
    Report::error(code::NOT_SUPPORTED, "cached plan must not change result type").with(b'R', "RevalidateCachedQuery")
}

impl Relay {
    /// The version of the catalog that this transaction sees, or 0 if that is not known.
    pub(super) fn version(&self) -> u64 {
        if self.work.effects.flags.contains(Flags::UNTRACED) { 0 } else { self.context.known.version() }
    }

    /// Gives the backend the statement that the session has under this name, or none. Says `false`
    /// if its columns must be compared first with those that the client knows.
    pub(super) fn supply(&mut self, name: &[u8], checks: bool, out: &mut BytesMut) -> bool {
        let version = self.version();
        let Some(wanted) = self.memory.statement(name) else {
            self.occupy(name, out);
            return true;
        };
        let serves = |(source, made_in): &(Bytes, u64)| {
            wanted.has_made(source)
                || !name.is_empty() && *made_in == version && wanted.fits(version) && source == wanted.frame()
        };
        if self.memory.held.statements.get(name).is_some_and(serves) || !wanted.is_parsed() {
            return true;
        }
        let wanted = wanted.clone();
        if !self.memory.align(name) {
            return true;
        }
        let name = Bytes::copy_from_slice(name);
        self.close(name.clone(), out);
        self.put_parse(&name, wanted.frame(), out);
        self.expect(Awaited::Supply(name.clone(), Some(wanted.frame().clone())));
        if !wanted.has_shape() {
            wanted.set_fit(version);
        }
        if !checks || !wanted.has_shape() || wanted.fits(version) {
            return true;
        }
        frontend::describe(out, b'S', name);
        frontend::flush(out);
        self.expect(Awaited::Check(wanted));
        self.flow = Flow::Stalled;
        false
    }

    /// Whether a statement of the proxy's own can stay under this name. The session must have no use
    /// for the name, and must run no code that could put another statement there unseen.
    pub(super) fn may_keep(&self, name: &[u8]) -> bool {
        self.version() != 0
            && !self.is_blind()
            && self.memory.statement(name).is_none()
            && !self.memory.is_aligned(name)
    }

    /// Gives the backend that statement, unless it got it in this version of the catalog.
    pub(super) fn keep(&mut self, name: &'static [u8], parse: &Bytes, out: &mut BytesMut) {
        let is_there =
            |(source, made_in): &(Bytes, u64)| source.as_ptr() == parse.as_ptr() && *made_in == self.version();
        if !self.memory.held.statements.get(name).is_some_and(is_there) {
            self.close(name.into(), out);
            out.extend_from_slice(parse);
            self.expect(Awaited::Supply(name.into(), Some(parse.clone())));
        }
    }

    /// Sees to it that the backend has some statement under this name exactly if the session has.
    pub(super) fn occupy(&mut self, name: &[u8], out: &mut BytesMut) {
        let (is_wanted, is_held) =
            (self.memory.statement(name).is_some(), self.memory.held.statements.contains_key(name));
        if !self.memory.align(name) || is_wanted == is_held {
            return;
        }
        let name = Bytes::copy_from_slice(name);
        if is_held {
            return self.close(name, out);
        }
        // An empty statement can be prepared even in a transaction that has failed.
        frontend::parse(out, &name, "");
        self.expect(Awaited::Supply(name, Some(Bytes::new())));
    }

    /// Does the same for the names that a statement uses in SQL.
    pub(super) fn supply_for(&mut self, statement: &Statement, out: &mut BytesMut) {
        match &statement.kind {
            Kind::Execute(name) => _ = self.supply(name, false, out),
            // SQL can spell the ticket's name in ways that are not read here.
            Kind::Prepare(name) | Kind::Deallocate(Some(name)) => {
                [name, TICKET_NAME.as_bytes()].into_iter().for_each(|name| self.occupy(name, out))
            }
            Kind::Deallocate(None) | Kind::DiscardAll => self.memory.align_all(),
            _ => {}
        }
        if !self.memory.held.statements.is_empty() && self.effects(statement).flags.contains(Flags::SEES_STATEMENTS) {
            self.close_strays(out);
        }
    }

    pub(super) fn limit_strays(&mut self, out: &mut BytesMut) {
        if self.memory.held.statements.len() > self.memory.statement_count() + STRAYS_MAX && self.awaited.is_empty() {
            self.close_strays(out);
        }
    }

    fn close_strays(&mut self, out: &mut BytesMut) {
        let held = self.memory.held.statements.iter();
        let strays = held.filter(|(name, (source, _))| {
            self.memory.statement(name).is_none_or(|own| own.source != source && own.frame() != source)
        });
        for name in strays.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            if !self.memory.is_aligned(&name) {
                self.memory.held.statements.insert(name.clone(), (Bytes::new(), 0));
                self.close(name, out);
            }
        }
    }

    fn close(&mut self, name: Bytes, out: &mut BytesMut) {
        frontend::close(out, b'S', &name);
        self.expect(Awaited::Supply(name, None));
    }

    /// Acts on the description that [`Relay::supply`] asked for.
    pub(super) fn check(&mut self, prepared: &Arc<Prepared>, description: &[u8]) {
        self.misfit = !prepared.keeps_shape(description);
        if !self.misfit {
            prepared.set_fit(self.version());
        } else {
            self.memory.held.distrust(prepared.parts().0);
        }
    }
}
