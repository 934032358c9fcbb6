//! The client's messages, on their way to the lead.

use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes, BytesMut};

use super::limits::excess;
use super::prepared::Prepared;
use super::script::{self, Script};
use super::supply;
use super::ticket::failing_statement;
use super::{Awaited, BUFFER_LENGTH, Block, Ending, Flow, Own, Passage, Pipes, Relay, Sent, Step, Work};
use crate::sql;
use crate::sql::effects::Flags;
use crate::sql::lexer::{self, Split};
use crate::sql::statement::{self, DatabaseCommand, Failure, Kind, Refusal, Statement};
use crate::wire::backend::{self, code};
use crate::wire::{self, Fields, HEADER_LENGTH, Header, Malformed, frontend};

/// A pipeline waits for its replies once this many are owed.
const AWAITED_MAX: usize = 4096;
/// PostgreSQL's own limit for messages that hold only names.
const SMALL_FRAME_LENGTH_MAX: usize = 10_000;

/// How a statement has to be run.
enum Way {
    /// Within the transaction, whose ticket covers it.
    Covered,
    /// It commits by itself, and nothing else is in its transaction.
    Alone,
    /// It may commit part-way.
    Uncovered,
    Failing(Failure),
}

impl Relay {
    pub(super) fn requests(&mut self, pipes: &mut Pipes) -> Result<Option<Step>, Malformed> {
        if std::mem::take(&mut self.owes_sync) {
            frontend::sync(pipes.to_lead);
        }
        loop {
            if pipes.to_lead.len() >= BUFFER_LENGTH || pipes.from_client.is_empty() {
                return Ok(None);
            }
            if let (rest @ 1.., passage) = self.request_rest {
                let count = rest.min(pipes.from_client.len());
                self.pass_piece(passage, &pipes.from_client[..count], pipes.to_lead);
                pipes.from_client.advance(count);
                self.request_rest.0 -= count;
                continue;
            }
            let Some(Header { tag, length }) = Header::peek(pipes.from_client)? else { return Ok(None) };
            let wanted = match tag {
                b'Q' | b'P' => length,
                b'B' | b'F' | b'd' => length.min(BUFFER_LENGTH),
                b'E' | b'D' | b'C' | b'S' | b'H' | b'X' | b'c' | b'f' if length <= SMALL_FRAME_LENGTH_MAX => length,
                b'E' | b'D' | b'C' | b'S' | b'H' | b'X' | b'c' | b'f' => {
                    return Err(Malformed("invalid message length"));
                }
                _ => return Err(Malformed("invalid frontend message type")),
            };
            self.needs.0 = wanted;
            if pipes.from_client.len() < wanted || !self.accepts(tag, pipes.to_lead) {
                return Ok(None);
            }

            let frame = &pipes.from_client[..wanted];
            let forwarded = match (self.flow, tag) {
                (_, b'X') => return Ok(Some(Step::Terminate)),
                (Flow::Refusing { has_sync }, _) => {
                    if tag == b'S' || !has_sync {
                        backend::ready_for_query(pipes.to_client, b'I');
                        self.flow = Flow::Open;
                    }
                    false
                }
                (Flow::Copying, b'd') => true,
                (Flow::Copying, b'c' | b'f') => {
                    self.flow = Flow::Open;
                    true
                }
                // The server ignores these during a COPY, and the data of one that has failed.
                (Flow::Copying, b'S' | b'H') | (_, b'd' | b'c' | b'f') => false,
                (Flow::Copying, _) => return Err(Malformed("unexpected message type during COPY from stdin")),
                (_, b'H') => self.in_transaction,
                (Flow::Skipping, _) if tag != b'S' => false,
                _ if !self.in_transaction => return Ok(Some(Step::Begin)),
                _ if self.needs_vetting() && self.flow != Flow::Skipping => return Ok(Some(self.pause())),
                _ => {
                    let before = self.awaited.len();
                    let forwarded = match self.request(tag, frame, pipes.to_lead)? {
                        Ok(forwarded) => forwarded,
                        Err(step) => return Ok(Some(step)),
                    };
                    self.simple_length = if matches!(tag, b'Q' | b'F') { self.awaited.len() - before } else { 0 };
                    forwarded
                }
            };
            if self.transcript.is_replaying() && self.committing {
                return Ok(Some(Step::Replayed { same: false }));
            }
            let (passage, piece) = match (forwarded, tag) {
                (false, _) => (Passage::Dropped, frame),
                (true, b'd') => (Passage::Reframed, &frame[HEADER_LENGTH..]),
                (true, _) => (Passage::Unchanged, frame),
            };
            self.pass_piece(passage, piece, pipes.to_lead);
            if self.in_transaction {
                self.transcript.record_request(frame, wanted == length);
            }
            pipes.from_client.advance(wanted);
            self.vetted = self.vetted.saturating_sub(length);
            (self.request_rest, self.needs.0) = ((length - wanted, passage), 0);
        }
    }

    fn pass_piece(&self, passage: Passage, piece: &[u8], to_lead: &mut BytesMut) {
        match passage {
            Passage::Unchanged => to_lead.put_slice(piece),
            Passage::Reframed if self.flow == Flow::Copying => wire::frame(to_lead, b'd', |out| out.put_slice(piece)),
            Passage::Reframed | Passage::Dropped => {}
        }
    }

    fn needs_vetting(&self) -> bool {
        self.away.is_some() && self.vetted == 0
    }

    /// Whether a message can go on now. If it must wait for replies, this asks the lead for them.
    fn accepts(&mut self, tag: u8, to_lead: &mut BytesMut) -> bool {
        let must_wait = match self.flow {
            Flow::Copying | Flow::Refusing { .. } => return true,
            _ if self.round_is_closed() => return false,
            _ if self.awaited.is_empty() => false,
            Flow::Stalled => return false,
            Flow::Closing if !b"SH".contains(&tag) => true,
            // A replay must not get to a commit before the earlier replies are seen to be the same.
            _ => {
                self.awaited.len() >= AWAITED_MAX
                    || self.transcript.is_replaying() && b"SBQF".contains(&tag)
                    || tag == b'X'
                    || self.needs_vetting() && self.flow != Flow::Skipping
            }
        };
        if must_wait {
            frontend::flush(to_lead);
            self.flow = Flow::Stalled;
        } else if self.flow != Flow::Skipping && tag != b'H' {
            self.flow = Flow::Open;
        }
        !must_wait
    }

    /// Acts on a message, and says whether its frame follows what this has written.
    fn request(&mut self, tag: u8, frame: &[u8], out: &mut BytesMut) -> Result<Result<bool, Step>, Malformed> {
        let mut fields = Fields(&frame[HEADER_LENGTH..]);
        match tag {
            b'Q' => return Ok(self.query(fields.text()?, out)),
            b'P' => {
                let foreseen = self.foreseen.pop_front().filter(|prepared| prepared.source == frame);
                let prepared = foreseen.map_or_else(|| Prepared::from_parse(frame, self.dialect), Ok)?;
                if let name @ [_, ..] = prepared.parts().0 {
                    if self.refuses_statement(frame.len(), out) {
                        return Ok(Ok(false));
                    }
                    self.limit_strays(out);
                    self.occupy(name, out);
                }
                let name = self.memory.parse(&prepared);
                self.put_parse(&name, &prepared.source, out);
                self.expect(Awaited::Parse(name, prepared));
                return Ok(Ok(false));
            }
            b'B' => {
                let (portal, name) = (fields.text()?, fields.text()?);
                if let Some(outcome) = self.supply_or_fail(name, out) {
                    return Ok(outcome);
                }
                if !portal.is_empty() && self.refuses_portal(out) {
                    return Ok(Ok(false));
                }
                let prepared = self.memory.bind(portal, name);
                self.supply_for(&prepared.statement, out);
                self.bind_draw(&prepared, portal, fields.clone());
                // A ticket that fails after the Bind would take the portal with it.
                if matches!(prepared.statement.kind, Kind::Commit { .. }) && self.predicted == Block::Open {
                    self.call_ticket(out);
                }
                self.expect(Awaited::Bind);
                if self.away.is_some() && frontend::Bind::parse(fields)?.wants_binary() {
                    out.put_slice(frame);
                    frontend::describe(out, b'P', portal);
                    self.expect(Awaited::Own(Own::Probe));
                    return Ok(Ok(false));
                }
            }
            b'E' if self.execute_draw(fields.clone().text()?, out) => return Ok(Ok(false)),
            b'E' => return Ok(self.execute(self.memory.portal(fields.text()?), frame, out).map(|()| false)),
            b'D' => {
                let (is_statement, name) = (fields.u8()? == b'S', fields.text()?);
                if is_statement && let Some(outcome) = self.supply_or_fail(name, out) {
                    return Ok(outcome);
                }
                self.expect(Awaited::Describe(is_statement, self.memory.undescribed(is_statement, name)));
            }
            b'C' => {
                let (what, name) = (fields.u8()?, fields.text()?);
                if what == b'P' {
                    self.memory.close_portal(name);
                } else {
                    self.memory.align(name);
                }
                self.expect(Awaited::Close((what == b'S').then(|| Bytes::copy_from_slice(name))));
            }
            b'F' => {
                if let Some(refusal) = self.refusal.as_ref().filter(|_| self.predicted == Block::None) {
                    self.fail_query(&refusal.clone(), out);
                    return Ok(Ok(false));
                }
                self.account(&Statement::unknown(Flags::OPAQUE));
                self.expect(Awaited::Call);
                self.expect(Awaited::Ready(Ending::Query));
                if self.predicted == Block::None {
                    (self.unsettled.sweep, self.committing) = (true, true);
                }
            }
            _ => self.sync(Ending::Sync, out),
        }
        Ok(Ok(true))
    }

    /// Supplies a statement. Gives what becomes of the message that uses it, if that cannot go on now.
    fn supply_or_fail(&mut self, name: &[u8], out: &mut BytesMut) -> Option<Result<bool, Step>> {
        if std::mem::take(&mut self.misfit) {
            self.substitute = Some(supply::changed_shape());
            self.run_own(&failing_statement(&[code::NOT_SUPPORTED, "", ""].map(String::from)), Own::Statement, out);
            return Some(Ok(false));
        }
        (!self.supply(name, true, out)).then_some(Err(Step::Transfer))
    }

    /// Writes all that goes before a Sync.
    fn sync(&mut self, ending: Ending, out: &mut BytesMut) {
        if self.predicted == Block::None && self.flow != Flow::Skipping {
            self.run_ticket(out);
            self.unsettled.trusted |= self.is_trusted();
        }
        self.flow = Flow::Open;
        self.expect(Awaited::Ready(ending));
    }

    fn execute(&mut self, prepared: Arc<Prepared>, frame: &[u8], out: &mut BytesMut) -> Result<(), Step> {
        let way = self.way(&prepared.statement, true)?;
        if let Way::Failing(failure) = &way {
            self.run_own(&failing_statement(failure), Own::Statement, out);
            return Ok(());
        }
        if matches!(prepared.statement.kind, Kind::Commit { .. }) && self.predicted == Block::None {
            self.run_ticket(out);
        }
        out.put_slice(frame);
        let copies = prepared.statement.kind == Kind::CopyFromClient;
        let closes = self.send(prepared, &way);
        self.flow = match way {
            // Its locks must be gone, and a rename committed, before its outcome is looked at.
            Way::Alone => {
                frontend::sync(out);
                self.expect(Awaited::Own(Own::Sync));
                Flow::Stalled
            }
            // A Sync sent now would fall inside the COPY, with the ticket before it.
            _ if copies => Flow::Stalled,
            _ if closes => Flow::Closing,
            _ => Flow::Open,
        };
        Ok(())
    }

    fn query(&mut self, text: &[u8], out: &mut BytesMut) -> Result<bool, Step> {
        let text = &*script::disarmed_text(text);
        self.memory.forget_unnamed();
        match lexer::split_if_several(text, self.dialect) {
            Some(split) if split.statements.len() > lexer::STATEMENTS_MAX => self.fail_query(
                &excess(&format!("{} statements in one query", lexer::STATEMENTS_MAX), "Send them in parts."),
                out,
            ),
            Some(split) => self.several(text, split, out),
            None => self.single(text, out)?,
        }
        Ok(false)
    }

    fn single(&mut self, text: &[u8], out: &mut BytesMut) -> Result<(), Step> {
        let foreseen = self.foreseen.pop_front().filter(|prepared| !prepared.is_parsed());
        let prepared = foreseen.unwrap_or_else(|| Prepared::from_query(text, self.dialect));
        if self.query_draw(&prepared, text, out) {
            return Ok(());
        }
        let way = self.way(&prepared.statement, true)?;
        let is_first = self.awaited.is_empty();
        let flags =
            if self.predicted == Block::None { self.effects(&prepared.statement).flags } else { Flags::empty() };
        self.supply_for(&prepared.statement, out);
        let kind = &prepared.statement.kind;
        let is_commit = matches!(kind, Kind::Commit { .. });
        let ends_with_ticket = self.predicted == Block::None
            && !matches!(kind, Kind::Begin(_))
            && self.would_write(&prepared.statement, flags);
        let can_convert = || {
            !is_commit
                && is_first
                && *kind != Kind::CopyFromClient
                && !statement::needs_simple_protocol(text, self.dialect)
                && !(flags | self.memory.flags).contains(Flags::ADDS_ROWS)
        };
        match &way {
            Way::Failing(failure) => self.fail_query(failure, out),
            Way::Covered | Way::Uncovered if ends_with_ticket && can_convert() => {
                self.convert(text, prepared, &way, out)
            }
            Way::Covered if ends_with_ticket => self.several(text, lexer::split(text, self.dialect), out),
            _ => {
                if is_commit && self.predicted == Block::Open {
                    self.call_ticket(out);
                }
                frontend::query(out, text);
                self.send(prepared, &way);
                self.unsettled.trusted |= self.predicted == Block::None && self.is_trusted();
                self.expect(Awaited::Ready(Ending::Query));
            }
        }
        Ok(())
    }

    /// Sends a Query as extended messages, so that a ticket can follow its unchanged text.
    fn convert(&mut self, text: &[u8], prepared: Arc<Prepared>, way: &Way, out: &mut BytesMut) {
        self.open_unnamed(text, out);
        frontend::execute(out, "");
        frontend::close(out, b'S', "");
        self.send(prepared, way);
        self.expect(Awaited::Own(Own::Step));
        self.sync(Ending::Converted, out);
        frontend::sync(out);
    }

    /// Sends all of a Query that comes before its Execute.
    pub(super) fn open_unnamed(&mut self, text: &[u8], out: &mut BytesMut) {
        frontend::parse(out, "", text);
        frontend::bind::<&[u8]>(out, "", "", []);
        frontend::describe(out, b'P', "");
        [Own::Step, Own::Step, Own::Describe].into_iter().for_each(|own| self.expect(Awaited::Own(own)));
    }

    fn several(&mut self, text: &[u8], split: Split, out: &mut BytesMut) {
        match split.balanced {
            true => self.script(text, &split.statements, out),
            // The server will find a syntax error. If it does not, its replies will be a surprise.
            false => frontend::query(out, text),
        }
        self.expect(Awaited::Ready(Ending::Query));
    }

    /// Sends a string of statements as one Query, with the proxy's own statements among them.
    fn script(&mut self, text: &[u8], statements: &[std::ops::Range<usize>], out: &mut BytesMut) {
        let mut script = Script::new(text, self.dialect);
        let prepare = |range: &std::ops::Range<usize>| Prepared::from_query(&text[range.clone()], self.dialect);
        let all: Vec<_> = statements.iter().map(prepare).collect();
        all.iter().for_each(|prepared| self.supply_for(&prepared.statement, out));
        for (range, prepared) in statements.iter().zip(all) {
            let own = match (self.way(&prepared.statement, false), &prepared.statement.kind) {
                (Ok(Way::Failing(failure)), _) => Some((failing_statement(&failure).into_bytes(), Own::Statement)),
                (_, Kind::Commit { .. }) if self.predicted != Block::Failed => self.ticket_statement(),
                (_, Kind::Define) => Some((
                    [b"SET LOCAL lockstep.statement = ", &*sql::dollar_quoted(&text[range.clone()])].concat(),
                    Own::Statement,
                )),
                _ => None,
            };
            if let Some((statement, own)) = own {
                script.insert_before(range.start, statement);
                self.expect(Awaited::Own(own));
            }
            self.send(prepared, &Way::Covered);
        }
        if self.predicted == Block::None {
            if let Some((statement, own)) = self.ticket_statement() {
                script.append(statement);
                self.expect(Awaited::Own(own));
            }
            self.unsettled.trusted |= self.is_trusted();
        }
        frontend::query(out, script.text());
        self.script = Some(script);
    }

    fn fail_query(&mut self, failure: &Failure, out: &mut BytesMut) {
        frontend::query(out, failing_statement(failure));
        self.expect(Awaited::Own(Own::Statement));
        self.expect(Awaited::Ready(Ending::Query));
    }

    /// Decides how a statement runs. `is_whole` says that it does not share a Query with others.
    fn way(&mut self, statement: &Statement, is_whole: bool) -> Result<Way, Step> {
        let can_commit = is_whole && self.predicted == Block::None;
        let is_alone = can_commit && !self.work.ran_code;
        let refuse = |what, hint| Way::Failing(Refusal { what, hint }.into());
        let way = match &statement.kind {
            Kind::Refused(refusal) => Way::Failing((*refusal).into()),
            Kind::Database(_) | Kind::SelfCommitting if is_alone => Way::Alone,
            Kind::Database(DatabaseCommand::Rename(_)) => {
                refuse("renaming a database inside a transaction", "Send ALTER DATABASE by itself.")
            }
            Kind::Database(_) | Kind::SelfCommitting if can_commit => Way::Uncovered,
            Kind::Routine if can_commit => match self.effects(statement).flags {
                flags if flags.contains(Flags::COMMITS | Flags::REASSIGNS) => {
                    refuse("REASSIGN OWNED in a procedure that commits", "Run it by itself.")
                }
                flags if flags.contains(Flags::COMMITS) || statement.mentions.calls && self.is_blind() => {
                    Way::Uncovered
                }
                _ => Way::Covered,
            },
            _ => Way::Covered,
        };
        match (way, &self.refusal, &statement.kind) {
            (Way::Alone | Way::Uncovered, Some(refusal), _) => Ok(Way::Failing(refusal.clone())),
            (Way::Alone, _, Kind::Database(command)) => {
                match self.permit.take().ok_or_else(|| Step::Permit(command.clone()))? {
                    Ok(()) => {
                        self.unsettled.permit = true;
                        Ok(Way::Alone)
                    }
                    Err(failure) => Ok(Way::Failing(failure)),
                }
            }
            (Way::Uncovered, _, Kind::Database(_)) => {
                Ok(refuse("a change of databases in the middle of a pipeline", "Send the statement by itself."))
            }
            (way, ..) => Ok(way),
        }
    }

    /// Takes note of a statement that has been sent, and says whether it closes a transaction.
    fn send(&mut self, prepared: Arc<Prepared>, way: &Way) -> bool {
        let statement = &prepared.statement;
        let mut uncovered =
            matches!(way, Way::Uncovered) || matches!(way, Way::Alone) && statement.kind == Kind::SelfCommitting;
        let (mut closes, mut trusted) = (!matches!(way, Way::Covered), false);
        match statement.kind {
            Kind::Begin(_) if self.predicted == Block::None => self.predicted = Block::Open,
            Kind::RollbackToSavepoint if self.predicted == Block::Failed => self.predicted = Block::Open,
            Kind::Commit { chain } | Kind::Rollback { chain } => {
                let commits = matches!(statement.kind, Kind::Commit { .. }) && self.predicted != Block::Failed;
                (closes, uncovered, trusted) = (true, commits && self.needs_ticket(), commits && self.is_trusted());
                self.predicted = if chain { Block::Open } else { Block::None };
                self.work = Work::default();
            }
            _ if matches!(way, Way::Alone) => {}
            _ => self.account(statement),
        }
        self.committing |= uncovered || !matches!(way, Way::Covered);
        self.expect(Awaited::Statement(Sent { prepared, closes, uncovered, trusted }));
        closes
    }
}
