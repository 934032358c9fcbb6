//! Keeps account of what a transaction may have done, and writes the ticket that fits it.

use std::sync::LazyLock;

use bytes::{Bytes, BytesMut};

use super::{Awaited, Own, Relay};
use crate::cluster::Token;
use crate::sql;
use crate::sql::effects::{Effects, Flags};
use crate::sql::statement::{Failure, Kind, Refusal, Statement};
use crate::wire::frontend;

/// The name of the proxy's own statement and portal, which leaves the client's unnamed ones alone.
const OWN_NAME: &str = "lockstep own";
/// The ticket's statement stays prepared under this name, for as long as nothing can have replaced it.
pub const TICKET_NAME: &str = "lockstep ticket";
const TICKET: &str = "SELECT lockstep.ticket($1, $2, $3, $4)";
const CATALOG_EDIT: Refusal =
    Refusal { what: "a direct change to a system catalog", hint: "Use DDL, or run it on each node directly." };

/// Has the lead raise an error, so that the transaction fails just as with any other.
pub fn failing_statement(failure: &Failure) -> String {
    format!("CALL lockstep.fail({})", failure.each_ref().map(|part| sql::literal(part)).join(", "))
}

impl Relay {
    /// What a statement may do, with the prepared statement that it executes.
    pub(super) fn effects(&self, statement: &Statement) -> Effects {
        // What has been vetted for a follower has none.
        if self.away.is_some() && self.vetted > 0 {
            return Effects::default();
        }
        let mut effects = self.context.known.catalog.effects(statement.mentions.references());
        effects.flags |= statement.mentions.flags;
        if let Kind::Execute(name) = &statement.kind {
            // An earlier statement of this round may be about to give the name to another.
            match self.memory.executed(name).filter(|_| self.statements_awaited == 0) {
                Some(prepared) => {
                    _ = effects.absorb(&self.context.known.catalog.effects(prepared.statement.mentions.references()))
                }
                None => effects.flags |= Flags::OPAQUE,
            }
            effects.flags |=
                self.memory.executed(name).map_or(Flags::empty(), |prepared| prepared.statement.mentions.flags);
        }
        effects
    }

    pub(super) fn account(&mut self, statement: &Statement) {
        self.work.ticketed = false;
        if !statement.runs_code() {
            if let Kind::Set(name) | Kind::SetLocal(name) = &statement.kind {
                self.memory.absorb(statement.mentions.flags);
                if name.contains(&b'.') {
                    self.memory.name_setting(name);
                }
            }
            return;
        }
        let effects = self.effects(statement);
        self.memory.absorb(effects.flags);
        let draws = |effects: &Effects| !effects.sequences.is_empty() || effects.flags.contains(Flags::UNTRACED);
        self.memory.held.has_drawn |= draws(&effects) || self.is_blind();
        if !draws(&effects) && !draws(&self.work.effects) {
            self.memory.flags |= effects.flags & Flags::RECALLS;
        }
        self.memory.flags |= statement.mentions.flags & Flags::ADDS_ROWS;
        if self.away.is_none() && !self.context.known.is_current() || self.work.effects.flags.contains(Flags::UNTRACED)
        {
            self.memory.doubt(statement.mentions.references());
        }
        if effects.flags.contains(Flags::EXTERNAL) {
            self.transcript.forbid_replay();
        }
        self.work.effects.absorb(&effects);
        self.work.ran_code = true;
        // Code that has not been read can replace a statement, and a rollback does not bring it back.
        if self.version() == 0 || self.is_blind() {
            self.memory.held.distrust(TICKET_NAME.as_bytes());
        }
    }

    /// Whether the catalog may not show all the code that the session can run.
    pub(super) fn is_blind(&self) -> bool {
        self.away.is_none() && (!self.context.known.is_current() || self.memory.flags.contains(Flags::HIDES_CODE))
    }

    pub(super) fn would_write(&self, statement: &Statement, flags: Flags) -> bool {
        self.needs_ticket() || statement.runs_code() && (self.is_blind() || flags.contains(Flags::WRITES))
    }

    pub(super) fn needs_ticket(&self) -> bool {
        !self.work.ticketed
            && self.work.ran_code
            && (self.work.effects.flags.contains(Flags::WRITES) || self.is_blind())
    }

    /// Whether the catalog's word is all that spares the work a full ticket.
    pub(super) fn is_trusted(&self) -> bool {
        self.work.ran_code && !self.work.effects.flags.contains(Flags::UNTRACED)
    }

    /// The token and the arguments of the ticket that the work needs, if it needs one.
    fn ticket(&mut self) -> Option<(Token, [Option<String>; 4])> {
        if !self.needs_ticket() {
            return None;
        }
        if self.is_blind() {
            self.work.effects.absorb(&(Flags::OPAQUE | Flags::DEFERS).into());
        }
        let Effects { flags, sequences } = &self.work.effects;
        let scope = match (flags.contains(Flags::DEFERS), flags.contains(Flags::UNTRACED)) {
            (true, _) => "d",
            (_, true) => "o",
            _ => "p",
        };
        let refusal =
            if flags.contains(Flags::EDITS_CATALOG) { Some(CATALOG_EDIT.into()) } else { self.refusal.clone() };
        let token = Token::new();
        let arguments = [
            Some(token.to_string()),
            Some(scope.into()),
            (!sequences.is_empty()).then(|| sql::array(sequences)),
            refusal.map(|refusal| sql::array(&refusal)),
        ];
        (self.work.ticketed, self.committing) = (true, true);
        self.tokens.push(token);
        Some((token, arguments))
    }

    /// Before the COMMIT of a block, a FunctionCall needs no parsing and disturbs nothing.
    pub(super) fn call_ticket(&mut self, out: &mut BytesMut) {
        if let Some((token, arguments)) = self.ticket() {
            frontend::function_call(out, self.context.ticket_function, arguments);
            self.expect(Awaited::Own(Own::TicketCall(token)));
        }
    }

    /// Before a Sync it is a statement: a FunctionCall would end the transaction itself.
    pub(super) fn run_ticket(&mut self, out: &mut BytesMut) {
        let Some((token, arguments)) = self.ticket() else { return };
        if !self.may_keep(TICKET_NAME.as_bytes()) {
            return self.run_own_with(TICKET, arguments, Own::Ticket(token), out);
        }
        static PARSE: LazyLock<Bytes> = LazyLock::new(|| {
            let mut frame = BytesMut::new();
            frontend::parse(&mut frame, TICKET_NAME, TICKET);
            frame.freeze()
        });
        self.keep(TICKET_NAME.as_bytes(), &PARSE, out);
        frontend::run(out, OWN_NAME, TICKET_NAME, arguments);
        [Own::Step, Own::Ticket(token)].into_iter().for_each(|own| self.expect(Awaited::Own(own)));
    }

    pub(super) fn ticket_statement(&mut self) -> Option<(Vec<u8>, Own)> {
        let (token, arguments) = self.ticket()?;
        let arguments = arguments.map(|argument| argument.map_or("NULL".into(), |text| sql::literal(&text)));
        Some((format!("SELECT lockstep.ticket({})", arguments.join(", ")).into_bytes(), Own::Ticket(token)))
    }

    pub(super) fn run_own(&mut self, sql: &str, own: Own, out: &mut BytesMut) {
        self.run_own_with(sql, [], own, out);
    }

    fn run_own_with<const N: usize>(
        &mut self,
        sql: &str,
        arguments: [Option<String>; N],
        own: Own,
        out: &mut BytesMut,
    ) {
        // The statement is closed before it runs, so that no error can leave it behind, and
        // beforehand too, in case the Bind failed last time.
        frontend::close(out, b'S', OWN_NAME);
        frontend::parse(out, OWN_NAME, sql);
        frontend::bind(out, OWN_NAME, OWN_NAME, arguments);
        frontend::close(out, b'S', OWN_NAME);
        frontend::execute(out, OWN_NAME);
        [Own::Step, Own::Step, Own::Step, Own::Step, own].into_iter().for_each(|own| self.expect(Awaited::Own(own)));
    }
}
