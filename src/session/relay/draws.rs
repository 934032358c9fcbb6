//! Answers the statements that draw IDs.
//!
//! The backend parses and binds such a statement, which checks the types, the session's right and the
//! state of its transaction. Only the Execute is answered here, once all before it has succeeded. After
//! that, a round that holds nothing else needs no backend for as long as the right is sure to last.

use std::sync::Arc;

use bytes::{BufMut, Bytes, BytesMut};
use smallvec::SmallVec;

use super::prepared::Prepared;
use super::ticket::failing_statement;
use super::{Awaited, Block, Ending, Flow, Own, Pipes, Relay, Sent};
use crate::ids::{Error, Key, Segment, Step};
use crate::sql::draw::{Argument, Draw};
use crate::sql::lexer::Encoding;
use crate::sql::statement::Kind;
use crate::wire::backend::{self, INT8, code};
use crate::wire::frontend::{self, Bind};
use crate::wire::{self, Fields, HEADER_LENGTH};

/// A transaction that draws more often than this is not replayed.
const DRAWS_MAX: usize = 10_000;

/// One draw, with its arguments known.
#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    /// The counter, and for a segment its length.
    pub wish: Result<(Key, Option<Step>), Error>,
    is_segment: bool,
    /// For each column.
    is_binary: [bool; 2],
}

/// What a session's right to draw depends on: the catalog, the roles, and its own settings.
pub type Standing = (u64, u64, u128);

#[derive(Clone, Default)]
pub(super) struct Draws {
    /// The portals that have been bound and not executed.
    portals: rustc_hash::FxHashMap<Bytes, Call>,
    /// What this transaction has drawn, and how much of that it has been given since it last began.
    drawn: Vec<Segment>,
    given: usize,
    /// When the backend last allowed `next_id`, and `next_segment`.
    allowed: [Option<Standing>; 2],
    /// A Query has been sent as messages, without their Sync.
    pub withholds_sync: bool,
}

/// A whole round that only draws.
pub struct Alone {
    pub call: Call,
    length: usize,
    /// The unnamed statement that it leaves, if it changes that.
    unnamed: Option<Option<Arc<Prepared>>>,
    tags: SmallVec<u8, 5>,
}

impl Draws {
    /// Starts the transaction again, with the same IDs or with new ones.
    pub fn rewind(&mut self, keeps_ids: bool) {
        self.portals.clear();
        self.drawn.truncate(if keeps_ids { DRAWS_MAX } else { 0 });
        (self.given, self.withholds_sync) = (0, false);
    }
}

impl Call {
    fn new(draw: &Draw, bind: Option<&Bind>, encoding: Encoding) -> Call {
        let invalid = |what: &str| Error::Invalid(format!("an argument of a draw {what}"));
        let value = |at: usize| match &draw.arguments[at] {
            Argument::Literal(text) => Ok((&text[..], false)),
            Argument::Null => Err(invalid("is NULL")),
            Argument::Parameter(number) => {
                bind.and_then(|bind| bind.parameter(*number)).ok_or_else(|| invalid("is NULL"))
            }
        };
        let text = |at| {
            let text = str::from_utf8(value(at)?.0).ok().filter(|text| encoding == Encoding::Utf8 || text.is_ascii());
            text.ok_or_else(|| invalid("is not ASCII, which needs the client encoding UTF8"))
        };
        let step = || {
            let count = match value(2)? {
                (bytes, true) => Some(
                    bytes
                        .iter()
                        .fold(-i64::from(bytes.first() > Some(&127)), |number, &byte| number << 8 | i64::from(byte)),
                ),
                _ => text(2)?.trim().parse().ok(),
            };
            Step::new(count.ok_or_else(|| invalid("is not a whole number"))?)
        };
        let wish = || Ok((Key::new(text(0)?, text(1)?)?, draw.is_segment().then(step).transpose()?));
        Call {
            wish: wish(),
            is_segment: draw.is_segment(),
            is_binary: [0, 1].map(|column| bind.is_some_and(|bind| bind.is_result_binary(column))),
        }
    }

    fn columns(&self) -> &'static [&'static str] {
        if self.is_segment { &["first_id", "last_id"] } else { &["next_id"] }
    }

    fn put_description(&self, out: &mut BytesMut) {
        backend::describe_columns(
            out,
            self.columns().iter().zip(self.is_binary).map(|(name, is_binary)| (*name, INT8, is_binary)),
        );
    }

    fn put_result(&self, segment: &Segment, out: &mut BytesMut) {
        let ids = [*segment.start(), *segment.end()].into_iter().zip(self.is_binary).take(self.columns().len());
        backend::put_row(
            out,
            ids.map(|(id, is_binary)| {
                Some(if is_binary { id.to_be_bytes().into() } else { id.to_string().into_bytes() })
            }),
        );
        wire::frame(out, b'C', |out| out.put_slice(b"SELECT 1\0"));
    }
}

impl Relay {
    pub(super) fn bind_draw(&mut self, prepared: &Prepared, portal: &[u8], rest: Fields) {
        self.draws.portals.remove(portal);
        if let Kind::Draw(draw) = &prepared.statement.kind
            && let Ok(bind) = Bind::parse(rest)
        {
            self.draws
                .portals
                .insert(Bytes::copy_from_slice(portal), Call::new(draw, Some(&bind), self.dialect.encoding));
        }
    }

    /// Takes the place of an Execute, if that is of a draw.
    pub(super) fn execute_draw(&mut self, portal: &[u8], out: &mut BytesMut) -> bool {
        let Some(call) = self.draws.portals.remove(portal) else { return false };
        self.await_draw(self.memory.portal(portal), call, out);
        self.flow = Flow::Stalled;
        true
    }

    /// Takes the place of a Query, if that is a draw and nothing before it needs a ticket.
    pub(super) fn query_draw(&mut self, prepared: &Arc<Prepared>, text: &[u8], out: &mut BytesMut) -> bool {
        let Kind::Draw(draw) = &prepared.statement.kind else { return false };
        if draw.has_parameters() || !self.awaited.is_empty() || self.predicted == Block::None && self.work.ran_code {
            return false;
        }
        self.open_unnamed(text, out);
        frontend::close(out, b'S', "");
        self.expect(Awaited::Own(Own::Step));
        self.await_draw(prepared.clone(), Call::new(draw, None, self.dialect.encoding), out);
        self.expect(Awaited::Ready(Ending::Converted));
        self.draws.withholds_sync = true;
        true
    }

    fn await_draw(&mut self, prepared: Arc<Prepared>, call: Call, out: &mut BytesMut) {
        frontend::flush(out);
        self.expect(Awaited::Draw(prepared, Box::new(call)));
    }

    /// The draw whose turn has come, with the IDs that it got the first time if this is a replay.
    pub(super) fn due_draw(&self) -> Option<(&Call, Option<Segment>)> {
        let Awaited::Draw(_, call) = self.awaited.front()? else { return None };
        Some((call, self.draws.drawn.get(self.draws.given).cloned()))
    }

    /// Answers the draw that is due. `roles` is the version of the roles as of the transaction's start.
    pub fn drawn(&mut self, outcome: Result<Segment, Error>, roles: Option<u64>, pipes: &mut Pipes) {
        let Some(Awaited::Draw(prepared, call)) = self.awaited.pop_front() else { return };
        let rest = std::mem::take(&mut self.awaited);
        if self.predicted == Block::None && !self.work.ran_code {
            self.draws.allowed[usize::from(call.is_segment)] = roles.and_then(|roles| self.standing(roles));
        }
        match outcome {
            Ok(segment) => {
                let mut replies = BytesMut::new();
                call.put_result(&segment, &mut replies);
                replies.put_slice(pipes.from_lead);
                *pipes.from_lead = replies;
                self.expect(Awaited::Statement(Sent { prepared, closes: false, uncovered: false, trusted: false }));
                match self.draws.drawn.len() {
                    DRAWS_MAX => self.transcript.forbid_replay(),
                    count if count == self.draws.given => self.draws.drawn.push(segment),
                    _ => {}
                }
                self.draws.given += 1;
            }
            Err(error) => {
                let code = match error {
                    Error::Invalid(_) => code::INVALID_ARGUMENT,
                    Error::Rollback { .. } => code::WRONG_STATE,
                    Error::Overflow(_) => code::SEQUENCE_EXHAUSTED,
                    Error::TooMany(_) => code::LIMIT_EXCEEDED,
                    Error::Unavailable(_) => code::INSUFFICIENT_RESOURCES,
                };
                self.run_own(
                    &failing_statement(&[code.into(), error.to_string(), "See docs/ids.md.".into()]),
                    Own::Statement,
                    pipes.to_lead,
                );
                frontend::flush(pipes.to_lead);
            }
        }
        self.awaited.extend(rest);
        self.owes_sync = std::mem::take(&mut self.draws.withholds_sync);
    }

    fn standing(&self, roles: u64) -> Option<Standing> {
        Some((self.context.known.version(), roles, self.memory.settings_digest()?)).filter(|standing| standing.0 != 0)
    }

    /// The round at the start of `input`, if it only draws and needs no backend. No transaction may be open.
    pub fn draws_alone(&self, input: &[u8], roles: u64) -> Option<Alone> {
        if self.draws.allowed == [None; 2] {
            return None;
        }
        let (mut tags, mut length, mut unnamed, mut call) = (SmallVec::new(), 0, None, None);
        for frame in wire::frames(input).take(5) {
            let mut fields = Fields(&frame[HEADER_LENGTH..]);
            let plain = |prepared: &Prepared, bind: Option<&Bind>| match &prepared.statement.kind {
                Kind::Draw(draw) if !draw.has_alias => Some(Call::new(draw, bind, self.dialect.encoding)),
                _ => None,
            };
            match (tags.as_slice(), frame[0]) {
                ([], b'Q') => {
                    let text = fields
                        .text()
                        .ok()
                        .filter(|text| crate::sql::lexer::split_if_several(text, self.dialect).is_none())?;
                    (call, unnamed) = (plain(&Prepared::from_query(text, self.dialect), None), Some(None));
                }
                ([], b'P') if fields.u8() == Ok(0) => {
                    unnamed = Some(Some(Prepared::from_parse(frame, self.dialect).ok()?))
                }
                ([] | b"P", b'B') if fields.u8() == Ok(0) => {
                    let name = fields.text().ok()?;
                    let prepared =
                        unnamed.iter().flatten().find(|_| name.is_empty()).or_else(|| self.memory.statement(name))?;
                    call = Some(plain(prepared, Some(&Bind::parse(fields).ok()?))?);
                }
                ([.., b'B'], b'D') if fields.0 == b"P\0" => {}
                ([.., b'B' | b'D'], b'E') if fields.u8() == Ok(0) => {}
                ([.., b'E'], b'S') => {}
                _ => return None,
            }
            tags.push(frame[0]);
            length += frame.len();
            if matches!(frame[0], b'Q' | b'S') {
                let is_allowed = |call: &Call| {
                    self.draws.allowed[usize::from(call.is_segment)]
                        .is_some_and(|allowed| Some(allowed) == self.standing(roles))
                };
                return call.filter(is_allowed).map(|call| Alone { call, length, unnamed, tags });
            }
        }
        None
    }

    /// Takes such a round, and writes all of its replies.
    pub fn answer_alone(
        &mut self,
        round: Alone,
        segment: &Segment,
        from_client: &mut BytesMut,
        to_client: &mut BytesMut,
    ) {
        for tag in round.tags {
            match tag {
                b'P' => wire::frame(to_client, b'1', |_| {}),
                b'B' => wire::frame(to_client, b'2', |_| {}),
                b'Q' | b'D' => round.call.put_description(to_client),
                _ => {}
            }
            if matches!(tag, b'Q' | b'E') {
                round.call.put_result(segment, to_client);
            }
        }
        backend::ready_for_query(to_client, b'I');
        round.unnamed.into_iter().for_each(|unnamed| self.memory.replace_unnamed(unnamed));
        bytes::Buf::advance(from_client, round.length);
    }
}
