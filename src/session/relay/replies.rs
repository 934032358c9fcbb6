//! The lead's replies, on their way to the client.

use bytes::{Buf, BytesMut};

use super::{Awaited, BUFFER_LENGTH, Block, Ending, Flow, Own, Pipes, Relay, Sent, Settlement, Step, Work};
use crate::cluster::Token;
use crate::sql::statement::Kind;
use crate::wire::backend::{self, Report, code};
use crate::wire::{self, Fields, HEADER_LENGTH, Header, Malformed};

/// Notices that come while a commit is held are dropped once this much waits.
const HELD_LENGTH_MAX: usize = 16 * 1024 * 1024;
const UNEXPECTED: Malformed = Malformed("the server sent a reply that nothing asked for");

impl Relay {
    pub(super) fn replies(&mut self, pipes: &mut Pipes) -> Result<Option<Step>, Malformed> {
        let (input, out) = (&mut *pipes.from_lead, &mut *pipes.to_client);
        while !input.is_empty() && (out.len() < BUFFER_LENGTH || self.holding) {
            if self.holding && out.len() > 2 * HELD_LENGTH_MAX {
                return Err(Malformed(
                    "the server has run text that seemed broken, and its replies are too long to hold",
                ));
            }
            if self.reply_rest > 0 {
                let count = self.reply_rest.min(input.len());
                self.transcript.pass_piece(&input[..count], out);
                input.advance(count);
                self.reply_rest -= count;
                continue;
            }
            let Some(Header { tag, length }) = Header::peek(input)? else { break };
            if length > BUFFER_LENGTH && matches!(tag, b'D' | b'd') {
                if self.transcript.is_replaying() {
                    return Ok(Some(Step::Replayed { same: false }));
                }
                self.reply_rest = length;
                continue;
            }
            self.needs.1 = length;
            let Some(frame) = input.get_mut(..length) else { break };
            if !self.accepts_reply(frame) {
                return Ok(Some(Step::Leave));
            }
            if let Some(step) = self.reply(tag, frame, out)? {
                return Ok(Some(step));
            }
            input.advance(length);
            self.needs.1 = 0;
            if let Some(same) = self.transcript.take_verdict() {
                return Ok(Some(Step::Replayed { same }));
            }
        }
        Ok(None)
    }

    /// Acts on a frame. With a step, the frame has not been taken, and comes again.
    fn reply(&mut self, tag: u8, frame: &[u8], out: &mut BytesMut) -> Result<Option<Step>, Malformed> {
        let body = &frame[HEADER_LENGTH..];
        match (tag, self.awaited.front()) {
            (b'D', Some(&Awaited::Own(Own::Ticket(token)))) => {
                self.receipt(token, backend::data_row(body)?.pop().flatten())?
            }
            (b'V', Some(&Awaited::Own(Own::TicketCall(token)))) => self.receipt(token, Fields(body).value()?)?,
            (b'T' | b'D', Some(Awaited::Own(Own::Ticket(_) | Own::Statement))) => {}
            (b'D' | b'd' | b'c' | b'H', _) => self.transcript.pass(frame, out),
            (b'N', _) => self.notice(body, out),
            (b'S', _) => {
                let mut fields = Fields(body);
                self.observe(fields.text()?, fields.text()?);
                self.transcript.pass_unrecorded(frame, out);
            }
            (b'A', _) => {
                self.unsettled.notified |= self.holding;
                if !self.holding && !std::mem::take(&mut self.is_settled) {
                    return Ok(Some(Step::Settle(Settlement::default())));
                }
                self.transcript.pass_unrecorded(frame, out);
            }
            (b'E', _) => return Ok(self.error(Report::from_body(body), out)),
            (b'Z', _) => return self.ready(frame, out),
            (b'G', _) => {
                self.flow = Flow::Copying;
                self.transcript.pass(frame, out);
            }
            (b't', Some(Awaited::Check(_))) => {}
            (b'T' | b'n', Some(Awaited::Check(prepared))) => {
                self.check(&prepared.clone(), body);
                self.pop();
            }
            (b'T', Some(Awaited::Own(Own::Probe))) => drop(self.pop()),
            (b't', front) => {
                if let Some(Awaited::Describe(_, Some(prepared))) = front {
                    prepared.fix_parameters(body);
                }
                self.memory.see_types(backend::type_list(body));
                self.transcript.pass(frame, out);
            }
            (b'T', front) => {
                if matches!(front, Some(Awaited::Describe(..) | Awaited::Own(Own::Describe)))
                    && let Some(Awaited::Describe(_, Some(prepared))) = self.pop()
                {
                    prepared.keeps_shape(body);
                }
                self.memory.see_types(backend::row_description(body).map(|column| column.type_oid));
                self.transcript.pass(frame, out);
            }
            (b'C' | b'I' | b's', Some(Awaited::Statement(_))) => return Ok(self.complete(frame, out)),
            // Text that looked broken has run after all.
            (b'C' | b'I', Some(Awaited::Ready(_))) => {
                (self.unsettled.sweep, self.is_due, self.holding) = (self.unsettled.sweep || tag == b'C', true, true);
                self.transcript.pass(frame, out);
            }
            _ => {
                match self.pop().ok_or(UNEXPECTED)? {
                    Awaited::Own(_) => return Ok(None),
                    Awaited::Supply(name, source) => {
                        self.memory.hold(name, source, self.version());
                        return Ok(None);
                    }
                    Awaited::Parse(name, prepared) => {
                        prepared.set_fit(self.version());
                        self.memory.confirm(name, Some(prepared), self.version())
                    }
                    Awaited::Close(Some(name)) => self.memory.confirm(name, None, 0),
                    Awaited::Call => self.holding = true,
                    _ => {}
                }
                self.transcript.pass(frame, out);
            }
        }
        Ok(None)
    }

    fn receipt(&mut self, token: Token, value: Option<&[u8]>) -> Result<(), Malformed> {
        let value: u64 =
            wire::utf8(value.unwrap_or_default())?.parse().map_err(|_| Malformed("a ticket gave no number"))?;
        self.unsettled.ticket = (value > 1).then_some((token, (value >> 1) as u32));
        self.unsettled.sweep |= value & 1 == 1;
        Ok(())
    }

    fn notice(&mut self, body: &[u8], out: &mut BytesMut) {
        let notice = Report::from_body(body);
        // A server that is going down says so to sessions that will not notice.
        let is_farewell = notice.has_code(code::ADMIN_SHUTDOWN) || notice.has_code(code::CRASH_SHUTDOWN);
        let is_farewell = is_farewell && notice.field(b'R') != Some(b"exec_stmt_raise");
        if !is_farewell && !self.transcript.is_replaying() && out.len() < HELD_LENGTH_MAX {
            self.transcript.pass_unrecorded(&self.in_clients_terms(notice, b'N'), out);
        }
    }

    /// A report as a frame, with its position in the text that the client sent.
    fn in_clients_terms(&self, report: Report, tag: u8) -> BytesMut {
        let mut frame = BytesMut::new();
        self.script.as_ref().map_or(report.clone(), |script| script.locate(&report)).put_as(tag, &mut frame);
        frame
    }

    /// Asks for the settlement unless it has been done, in which case it is over.
    fn settle(&mut self, more: Settlement) -> Option<Step> {
        let own = self.unsettled;
        let last = self.commits_awaited == usize::from(self.awaited.front().is_some_and(Awaited::commits));
        if !std::mem::take(&mut self.is_settled) {
            return Some(Step::Settle(Settlement {
                sweep: own.sweep || more.sweep,
                trusted: own.trusted || more.trusted,
                last,
                ..own
            }));
        }
        if own.ticket.is_some() || own.sweep || more.sweep || own.permit || self.statements_awaited > 0 {
            self.transcript.forbid_replay();
        }
        self.unsettled = Settlement { trusted: own.trusted && self.statements_awaited > 0, ..Settlement::default() };
        (self.is_due, self.holding, self.committing) = (false, false, !last);
        None
    }

    fn complete(&mut self, frame: &[u8], out: &mut BytesMut) -> Option<Step> {
        let Some(Awaited::Statement(sent)) = self.awaited.front().cloned() else { return None };
        let is_commit = matches!(sent.prepared.statement.kind, Kind::Commit { .. });
        let rolled_back = frame[HEADER_LENGTH..] == *b"ROLLBACK\0";
        if !is_commit || rolled_back {
            self.unsettled.ticket = None;
        }
        if let Some(substitute) = self.substitute.take_if(|_| is_commit && rolled_back) {
            self.pop();
            self.memory.roll_back();
            (self.errored, self.is_due, self.holding) = (true, true, self.round_is_closed());
            if !self.round_is_closed() {
                self.flow = Flow::Skipping;
            }
            self.transcript.pass(&self.in_clients_terms(substitute, b'E'), out);
            return None;
        }

        let owed = Settlement { sweep: sent.uncovered, trusted: sent.trusted, ..Settlement::default() };
        let is_last = self.statements_awaited == 1
            && matches!(self.awaited.back(), Some(Awaited::Ready(_) | Awaited::Own(Own::Sync)));
        if is_last {
            self.unsettled.sweep |= owed.sweep;
            self.unsettled.trusted |= owed.trusted;
            (self.is_due, self.holding) = (self.is_due || sent.closes, true);
            self.transcript.mark_last_completion();
        } else if sent.closes {
            if let Some(step) = self.settle(owed) {
                return Some(step);
            }
            if is_commit && !rolled_back {
                self.memory.commit();
            }
        }
        self.pop();
        if frame[0] == b'C' {
            self.memory.complete(&sent.prepared, rolled_back);
            self.note_opening(&sent.prepared);
        }
        self.transcript.pass(frame, out);
        if sent.closes && !is_last {
            // No later failure may take back the news of this commit.
            self.release();
        }
        None
    }

    fn error(&mut self, report: Report, out: &mut BytesMut) -> Option<Step> {
        if report.is_fatal() {
            return Some(Step::Fatal(report));
        }
        let front = self.awaited.front();
        // Where in the proxy's own SQL an error arose is nothing to the client.
        let is_ours = matches!(front, Some(Awaited::Own(Own::Statement | Own::Ticket(_) | Own::TicketCall(_))));
        let report = if is_ours && report.field(b'P').is_none() { report.without(b'W') } else { report };
        if let Some(Awaited::Own(Own::TicketCall(_))) = front {
            self.substitute = Some(report);
            return None;
        }

        let uncovered = matches!(front, Some(Awaited::Statement(Sent { uncovered: true, .. })));
        let owed = Settlement { sweep: uncovered, ..Settlement::default() };
        // After an error in an extended message, the server skips even a Query, up to a Sync.
        let is_extended = self.awaited.len() > self.simple_length;
        let resumes_at = self.awaited.iter().position(|awaited| match awaited {
            Awaited::Ready(Ending::Query) => !is_extended,
            Awaited::Ready(_) | Awaited::Own(Own::Sync) => true,
            _ => false,
        });
        self.owes_sync =
            matches!((front, self.awaited.back()), (Some(Awaited::Supply(..)), Some(Awaited::Ready(Ending::Query))))
                && !is_extended;
        self.owes_sync |= std::mem::take(&mut self.draws.withholds_sync);
        // A Parse drops the unnamed statement even if it fails.
        if matches!(front, Some(Awaited::Parse(name, _) | Awaited::Supply(name, _)) if name.is_empty()) {
            self.memory.forget_unnamed();
        }
        self.unsettled.ticket = None;
        if resumes_at.is_none()
            && uncovered
            && let Some(step) = self.settle(owed)
        {
            return Some(step);
        }

        // A simple Query whose commit fails gets the error in place of its last command tag.
        if self.holding && !matches!(self.awaited.back(), Some(Awaited::Ready(Ending::Sync))) {
            self.transcript.retract_last_completion(out);
        }
        for _ in 0..resumes_at.unwrap_or(self.awaited.len()) {
            self.pop();
        }
        self.unsettled.sweep |= uncovered && resumes_at.is_some();
        self.flow = if self.round_is_closed() { Flow::Open } else { Flow::Skipping };
        (self.errored, self.holding) = (true, resumes_at.is_some());
        let report = self.substitute.take().unwrap_or(report);
        self.transcript.pass(&self.in_clients_terms(report, b'E'), out);
        None
    }

    fn ready(&mut self, frame: &[u8], out: &mut BytesMut) -> Result<Option<Step>, Malformed> {
        let block = match Fields(&frame[HEADER_LENGTH..]).u8()? {
            b'I' => Block::None,
            b'T' => Block::Open,
            _ => Block::Failed,
        };
        if let Some(Awaited::Own(Own::TicketCall(_))) = self.awaited.front() {
            self.pop();
            return Ok(None);
        }
        // Text that held fewer statements than it seemed to.
        while self.round_is_closed()
            && !matches!(self.awaited.front(), Some(Awaited::Ready(_) | Awaited::Own(Own::Sync)))
        {
            self.pop();
            self.unsettled.sweep = true;
        }
        let ends = block == Block::None || self.is_due;
        if ends && let Some(step) = self.settle(Settlement::default()) {
            return Ok(Some(step));
        }
        self.holding = false;
        if let Awaited::Own(_) = self.pop().ok_or(UNEXPECTED)? {
            return Ok(None);
        }

        self.transcript.pass(frame, out);
        match (ends, std::mem::take(&mut self.errored)) {
            (true, false) => self.memory.commit(),
            (true, true) => self.memory.roll_back(),
            (false, _) => {}
        }
        (self.confirmed, self.predicted) = (block, block);
        (self.unsettled, self.committing, self.script, self.work.ticketed) =
            (Settlement::default(), false, None, false);
        self.foreseen.clear();
        (self.vetted, self.misfit) = (0, false);
        self.mark_resumable();
        if self.transcript.is_spoiled() {
            self.memory.forget_undo();
        }
        self.memory.end_round(block == Block::None);
        self.transcript.end_round(block == Block::None);
        if block == Block::None {
            self.draws.rewind(false);
            (self.in_transaction, self.work, self.substitute, self.away) = (false, Work::default(), None, None);
        }
        Ok(None)
    }
}
