//! What a session has set up on its backend, so that it can be set up again on another.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use bytes::{BufMut, Bytes, BytesMut};
use rustc_hash::FxHashSet;

use crate::cluster::Known;
use crate::sql::effects::{Flags, Reference};
use crate::sql::lexer::Dialect;
use crate::sql::statement::{Kind, Statement};
use crate::wire::{Fields, HEADER_LENGTH, Malformed, backend, frontend};

/// OIDs from here on are given out by each node for itself.
const FIRST_USER_OID: u32 = 16384;
/// With more names in doubt than this, the session is taken to have unseen state.
const DOUBTS_MAX: usize = 20_000;

/// Stands for a cursor, or for a name that the server will say it does not know.
static UNSEEN: LazyLock<Arc<Prepared>> =
    LazyLock::new(|| Arc::new(Prepared { statement: Statement::unknown(Flags::WRITES), source: Bytes::new() }));

pub struct Prepared {
    pub statement: Statement,
    /// The frame that makes it, where that may be needed again.
    pub source: Bytes,
}

impl Prepared {
    pub fn from_query(text: &[u8], dialect: Dialect) -> Arc<Prepared> {
        let statement = Statement::new(text, dialect);
        let mut source = BytesMut::new();
        if matches!(statement.kind, Kind::Set(_) | Kind::Prepare(_)) {
            frontend::query(&mut source, text);
        }
        Arc::new(Prepared { statement, source: source.freeze() })
    }

    /// Its text as a Query.
    fn as_query(&self) -> Bytes {
        let mut fields = Fields(&self.source[HEADER_LENGTH..]);
        match (self.source[0], fields.text(), fields.text()) {
            (b'P', Ok(_), Ok(text)) => Prepared::query_frame(text),
            _ => self.source.clone(),
        }
    }

    fn query_frame(text: &[u8]) -> Bytes {
        let mut frame = BytesMut::new();
        frontend::query(&mut frame, text);
        frame.freeze()
    }
}

#[derive(Clone, Default)]
pub struct Memory {
    /// The lasting effects of all that the session has run.
    pub(super) flags: Flags,
    /// Names that it used while the catalog may not have shown what they lead to.
    doubts: FxHashSet<Reference>,
    /// Users' types whose OIDs the client has been told, or has used.
    types: FxHashSet<u32>,
    statements: HashMap<Bytes, Arc<Prepared>>,
    /// How to take back each change to `statements` since the transaction began.
    undo: Vec<(Bytes, Option<Arc<Prepared>>)>,
    /// How many of those the client may know of.
    released: usize,
    /// Statements of this round whose Parse has not been answered.
    parsing: HashMap<Bytes, Arc<Prepared>>,
    unnamed_portal: Option<Arc<Prepared>>,
    portals: HashMap<Bytes, Arc<Prepared>>,
    /// Committed SET and RESET statements, the last of each setting, in order.
    settings: Vec<Arc<Prepared>>,
    uncommitted_settings: Vec<Arc<Prepared>>,
}

impl Memory {
    pub(super) fn parse(&mut self, frame: Bytes, dialect: Dialect) -> Result<(Bytes, Arc<Prepared>), Malformed> {
        let mut fields = Fields(&frame[HEADER_LENGTH..]);
        let (name, statement) = (frame.slice_ref(fields.text()?), Statement::new(fields.text()?, dialect));
        self.see_types(backend::type_list(fields.0));
        let prepared = Arc::new(Prepared { statement, source: frame });
        self.parsing.insert(name.clone(), prepared.clone());
        Ok((name, prepared))
    }

    pub(super) fn bind(&mut self, portal: &[u8], statement: &[u8]) -> Arc<Prepared> {
        let prepared = self.executed(statement).unwrap_or(&UNSEEN).clone();
        match portal {
            [] => self.unnamed_portal = Some(prepared.clone()),
            _ => drop(self.portals.insert(Bytes::copy_from_slice(portal), prepared.clone())),
        }
        prepared
    }

    pub(super) fn portal(&self, name: &[u8]) -> Arc<Prepared> {
        let portal = if name.is_empty() { self.unnamed_portal.as_ref() } else { self.portals.get(name) };
        portal.unwrap_or(&UNSEEN).clone()
    }

    pub(super) fn close_portal(&mut self, name: &[u8]) {
        self.portals.remove(name);
    }

    pub(super) fn executed(&self, name: &[u8]) -> Option<&Arc<Prepared>> {
        self.parsing.get(name).or_else(|| self.statements.get(name))
    }

    /// The server has prepared a statement, or closed one.
    pub(super) fn confirm(&mut self, name: Bytes, prepared: Option<Arc<Prepared>>) {
        let before = match prepared {
            Some(prepared) => {
                if self.parsing.get(&name).is_some_and(|pending| Arc::ptr_eq(pending, &prepared)) {
                    self.parsing.remove(&name);
                }
                self.statements.insert(name.clone(), prepared)
            }
            None => self.statements.remove(&name),
        };
        // Of the unnamed statement, which changes all the time, only the first is worth keeping.
        if !name.is_empty() || self.undo.iter().rev().take(8).all(|(earlier, _)| !earlier.is_empty()) {
            self.undo.push((name, before));
        }
    }

    pub(super) fn forget_unnamed(&mut self) {
        if !self.statements.is_empty() && self.statements.contains_key(b"".as_slice()) {
            self.confirm(Bytes::new(), None);
        }
    }

    /// A statement has run to its end.
    pub(super) fn complete(&mut self, prepared: &Arc<Prepared>, rolled_back: bool) {
        match &prepared.statement.kind {
            Kind::Set(_) => remember(&mut self.uncommitted_settings, prepared.clone()),
            Kind::RollbackToSavepoint if self.uncommitted_settings.is_empty() => {}
            Kind::RollbackToSavepoint => self.flags |= Flags::KEEPS_STATE,
            _ if rolled_back => self.roll_back(),
            Kind::Prepare(name) => {
                let statement = Statement { kind: Kind::Other, mentions: prepared.statement.mentions.clone() };
                self.confirm(name.clone(), Some(Arc::new(Prepared { statement, source: prepared.as_query() })));
            }
            Kind::Deallocate(Some(name)) => self.confirm(name.clone(), None),
            Kind::Deallocate(None) => self.deallocate_all(),
            Kind::DiscardAll => {
                self.deallocate_all();
                self.settings.clear();
                self.doubts.clear();
                self.flags &= Flags::READS_TYPES;
            }
            _ => {}
        }
    }

    fn deallocate_all(&mut self) {
        let named = self.statements.extract_if(|name, _| !name.is_empty());
        self.undo.extend(named.map(|(name, prepared)| (name, Some(prepared))));
    }

    pub(super) fn commit(&mut self) {
        self.uncommitted_settings.drain(..).for_each(|setting| remember(&mut self.settings, setting));
    }

    pub(super) fn roll_back(&mut self) {
        self.uncommitted_settings.clear();
    }

    pub(super) fn release(&mut self) {
        self.released = self.undo.len();
    }

    pub(super) fn end_round(&mut self, ends_transaction: bool) {
        self.parsing.clear();
        if ends_transaction {
            self.portals.clear();
            self.undo.clear();
            (self.unnamed_portal, self.released) = (None, 0);
        }
    }

    /// Goes back to the start of the transaction, or only as far as the client can know.
    pub(super) fn rewind(&mut self, to_start: bool) {
        self.released = if to_start { 0 } else { self.released };
        for (name, before) in self.undo.drain(self.released..).rev() {
            match before {
                Some(prepared) => self.statements.insert(name, prepared),
                None => self.statements.remove(&name),
            };
        }
        self.parsing.clear();
        self.roll_back();
    }

    pub(super) fn see_types(&mut self, oids: impl Iterator<Item = u32>) {
        self.types.extend(oids.filter(|&oid| oid >= FIRST_USER_OID));
    }

    pub(super) fn doubt(&mut self, references: impl Iterator<Item = Reference>) {
        self.doubts.extend(references.take(DOUBTS_MAX + 1 - self.doubts.len()));
    }

    /// Whether [`Memory::obstacle`] needs a current catalog to answer.
    pub fn needs_catalog(&self) -> bool {
        !self.doubts.is_empty() || !self.types.is_empty() || self.flags.contains(Flags::READS_TYPES)
    }

    /// What keeps the session from going on with another backend, if anything does. The old
    /// catalog is given if that backend is on another node.
    pub fn obstacle(&self, new: &Known, old: Option<&Known>) -> Option<&'static str> {
        let flags = self.flags | new.catalog.effects(self.doubts.iter().copied()).flags;
        if flags.contains(Flags::KEEPS_STATE) || self.doubts.len() > DOUBTS_MAX {
            return Some(
                "It may have temporary objects, advisory locks, held cursors, channels that it listens to, or settings made by a function.",
            );
        }
        let old = old?;
        let has_moved = |oid: &u32| old.types.get(oid).is_none_or(|name| new.types.get(oid) != Some(name));
        let misled =
            self.types.iter().any(has_moved) || flags.contains(Flags::READS_TYPES) && old.types.keys().any(has_moved);
        misled.then_some("It knows types by OIDs that are different on the new lead.")
    }

    /// Writes the messages that set a new backend up. Gives how many ReadyForQuery they bring for
    /// the settings, which must all succeed, and how many in all.
    pub fn restore(&self, out: &mut BytesMut) -> (usize, usize) {
        self.settings.iter().for_each(|setting| out.put_slice(&setting.as_query()));
        // The unnamed statement comes last, since a Query would drop it.
        let (unnamed, named): (Vec<_>, Vec<_>) = self.statements.iter().partition(|(name, _)| name.is_empty());
        for (_, prepared) in named.into_iter().chain(unnamed) {
            out.put_slice(&prepared.source);
            if prepared.source[0] == b'P' {
                frontend::sync(out);
            }
        }
        (self.settings.len(), self.settings.len() + self.statements.len())
    }
}

fn remember(settings: &mut Vec<Arc<Prepared>>, setting: Arc<Prepared>) {
    settings.retain(|earlier| earlier.statement.kind != setting.statement.kind);
    settings.push(setting);
}
