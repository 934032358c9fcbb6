//! Decides what may run on a follower, and what the relay does differently there.
//!
//! Every message is *vetted* before a follower gets it. At one that needs the lead, and at an error
//! or a reply that a client must not see, the relay asks to leave. Nothing that it did there has any
//! effect, so the lead can take over at the last point up to which the client has had its replies.
//! At READ COMMITTED that takes only the BEGIN and the SET LOCALs again.

use std::sync::Arc;

use bytes::{BufMut, BytesMut};
use xxhash_rust::xxh3::xxh3_64;

use super::prepared::Prepared;
use super::{Awaited, BUFFER_LENGTH, Block, Relay, Step};
use crate::node::oids::Oids;
use crate::node::profile::Route;
use crate::sql::effects::Flags;
use crate::sql::lexer;
use crate::sql::statement::{self, Isolation, Kind, Statement};
use crate::wire::backend::{Report, code};
use crate::wire::{self, Fields, HEADER_LENGTH, Malformed, frontend};

/// A longer pipeline stays on the lead.
const FRAMES_MAX: usize = 1024;
/// A session remembers this many statements whose binary results hold OIDs.
const UNPORTABLE_MAX: usize = 256;

/// Why a transaction runs on the lead, whatever the balancer would say.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumIter, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Reason {
    Write,
    /// A transaction block that is not READ ONLY.
    Transaction,
    Isolation,
    /// A function that is not known to be a pure read.
    Function,
    /// Catalogs and the like, and statements other than queries.
    Local,
    Hint,
    Setting,
    SessionState,
    /// The catalog is being read again after DDL.
    Catalog,
    /// Messages other than a whole round that runs a statement.
    Protocol,
    /// Binary results that hold OIDs.
    Type,
    /// The chosen follower had not caught up.
    Behind,
    /// The chosen follower had no backend to give.
    Busy,
    /// It began on a follower.
    Retry,
}

/// The state of a transaction on a follower.
#[derive(Clone)]
pub(super) struct Away {
    oids: Arc<Oids>,
    /// The BEGIN and the SET LOCALs that have run.
    opening: Vec<Arc<Prepared>>,
    /// As of the point at which the lead could take over: how many of those had, and the block.
    kept: (usize, Block),
    /// The client has read from a snapshot that only this follower has.
    has_snapshot: bool,
    /// A portal has been bound and has not run to its end.
    has_portal: bool,
    /// It had at that point, and the client may yet go on with it.
    needs_portal: bool,
}

/// Queries that bring a backend into the transaction block that the client believes it is in.
#[derive(Default)]
pub struct Opening {
    pub queries: BytesMut,
    /// How many of them come first and must succeed, and how many there are.
    pub counts: (usize, usize),
}

/// How far the vetting of some messages has come.
#[derive(Default)]
struct Walk {
    in_block: bool,
    has_run: bool,
    has_ended: bool,
}

impl From<Malformed> for Reason {
    fn from(_: Malformed) -> Reason {
        Reason::Protocol
    }
}

impl Opening {
    pub fn failed() -> Opening {
        let mut queries = BytesMut::new();
        frontend::query(&mut queries, "BEGIN; CALL lockstep.fail('40001', 'the transaction has failed', '')");
        Opening { queries, counts: (0, 1) }
    }
}

fn require(holds: bool, reason: Reason) -> Result<(), Reason> {
    if holds { Ok(()) } else { Err(reason) }
}

impl Relay {
    /// Vets the client's next messages, up to the end of their round. Says whether they start a statement.
    pub fn vet(&mut self, input: &[u8]) -> Result<bool, Reason> {
        let was_in_block = self.predicted != Block::None;
        let (mut walk, mut length, mut is_whole) = (Walk { in_block: was_in_block, ..Walk::default() }, 0, false);
        self.foreseen.clear();
        if let Some(away) = &mut self.away {
            away.needs_portal &=
                wire::frames(input).find(|frame| b"BQEP".contains(&frame[0])).is_none_or(|frame| frame[0] == b'E');
        }
        let mut frames = wire::frames(input).take(FRAMES_MAX).take_while(|frame| frame[0] != b'X');
        while !is_whole && let Some(frame) = frames.next() {
            self.vet_frame(frame, &mut walk)?;
            (length, is_whole) = (length + frame.len(), matches!(frame[0], b'Q' | b'S'));
        }
        // Outside a block a write could follow what has come so far, in the same transaction.
        require(length > 0 && (is_whole || walk.in_block) && (walk.has_run || was_in_block), Reason::Protocol)?;
        require(!self.memory.habits.need_the_lead(), Reason::Setting)?;
        require(self.context.known.is_current(), Reason::Catalog)?;
        self.memory.resolve(&self.context.known);
        require(!self.memory.flags.intersects(Flags::KEEPS_STATE | Flags::HIDES_CODE), Reason::SessionState)?;
        self.vetted = length;
        Ok(walk.has_run)
    }

    fn vet_frame(&mut self, frame: &[u8], walk: &mut Walk) -> Result<(), Reason> {
        let mut fields = Fields(&frame[HEADER_LENGTH..]);
        match frame[0] {
            b'Q' => self.vet_query(fields.text()?, walk),
            b'P' => {
                let prepared = Prepared::from_parse(frame, self.dialect)?;
                self.foreseen.push_back(prepared.clone());
                self.judge(&prepared.statement)?;
                // The lead lists a session's named statements, so it makes them where it can.
                require(walk.in_block || prepared.parts().0.is_empty(), Reason::Protocol)
            }
            b'B' => {
                let (portal, prepared) = (fields.text()?, self.foresee(fields.text()?)?);
                self.vet_run(&prepared, walk)?;
                require(frame.len() <= BUFFER_LENGTH, Reason::Protocol)?;
                // An open portal cannot move to the lead.
                require(portal.is_empty() || !walk.in_block || self.is_repeatable, Reason::Protocol)?;
                let is_unportable =
                    !self.unportable.is_empty() && self.unportable.contains(&xxh3_64(prepared.parts().1));
                require(!is_unportable || !frontend::Bind::parse(fields)?.wants_binary(), Reason::Type)
            }
            b'D' if fields.u8()? == b'S' => self.judge(&self.foresee(fields.text()?)?.statement).map(drop),
            b'E' => {
                require(fields.text().and(fields.u32())? <= 1 || !walk.in_block || self.is_repeatable, Reason::Protocol)
            }
            b'D' | b'C' | b'S' => Ok(()),
            b'H' => require(walk.in_block, Reason::Protocol),
            _ => Err(Reason::Protocol),
        }
    }

    fn vet_query(&mut self, text: &[u8], walk: &mut Walk) -> Result<(), Reason> {
        let Some(split) = lexer::split_if_several(text, self.dialect) else {
            let prepared = Prepared::from_query(&super::script::disarmed_text(text), self.dialect);
            self.foreseen.push_back(prepared.clone());
            return self.vet_run(&prepared, walk);
        };
        require(split.balanced && split.statements.len() <= FRAMES_MAX, Reason::Protocol)?;
        require(!statement::asks_for_the_lead(text), Reason::Hint)?;
        split
            .statements
            .into_iter()
            .try_for_each(|range| self.vet_run(&Prepared::from_query(&text[range], self.dialect), walk))
    }

    /// The statement that a name will stand for, once the messages vetted so far have been sent.
    fn foresee(&self, name: &[u8]) -> Result<Arc<Prepared>, Reason> {
        let prepared =
            self.foreseen.iter().rfind(|prepared| prepared.parts().0 == name).or_else(|| self.memory.executed(name));
        prepared.filter(|prepared| prepared.is_parsed()).cloned().ok_or(Reason::Protocol)
    }

    fn vet_run(&mut self, prepared: &Prepared, walk: &mut Walk) -> Result<(), Reason> {
        let flags = self.judge(&prepared.statement)?;
        require(!walk.has_ended, Reason::Transaction)?;
        let mut habits = self.memory.habits;
        match &prepared.statement.kind {
            Kind::Begin(modes) => {
                let isolation = modes.isolation.unwrap_or(habits.isolation);
                require(!walk.in_block && !walk.has_run, Reason::Transaction)?;
                self.is_repeatable = isolation == Isolation::RepeatableRead && habits.route == Route::Any;
                require(isolation == Isolation::ReadCommitted || self.is_repeatable, Reason::Isolation)?;
                walk.in_block = true;
            }
            Kind::SetLocal(name) => {
                habits.observe(name, &prepared.value().unwrap_or_default());
                require(
                    walk.in_block && !habits.need_the_lead() && !name.starts_with(b"transaction"),
                    Reason::Setting,
                )?;
            }
            // A block that has been told when it began could not move to the lead.
            Kind::Other if walk.in_block => require(flags.is_empty() || habits.route == Route::Any, Reason::Function)?,
            Kind::Other => require(habits.isolation != Isolation::Serializable, Reason::Isolation)?,
            _ => {
                require(walk.in_block, Reason::Transaction)?;
                (walk.in_block, walk.has_ended) = (false, true);
                return Ok(());
            }
        }
        walk.has_run = true;
        Ok(())
    }

    /// What a statement may do, if it can ever run on a follower.
    fn judge(&self, statement: &Statement) -> Result<Flags, Reason> {
        let own = statement.mentions.flags;
        let flags = if own.contains(Flags::WRITES) { own } else { self.effects(statement).flags };
        let verdict = match statement.kind {
            _ if flags.contains(Flags::HINTED) => Err(Reason::Hint),
            Kind::Begin(modes) => require(modes.read_only, Reason::Transaction),
            Kind::Commit { chain: false } | Kind::Rollback { chain: false } | Kind::SetLocal(_) => Ok(()),
            Kind::Other if Flags::READS_CLOCK.contains(flags) => Ok(()),
            _ if own.contains(Flags::WRITES) => Err(Reason::Write),
            Kind::Other if !flags.contains(Flags::LOCAL) => Err(Reason::Function),
            _ => Err(Reason::Local),
        };
        verdict.map(|()| flags)
    }

    /// Whether any of these messages may begin a transaction block.
    pub fn begins_block(&self, input: &[u8]) -> bool {
        let begins = |text: &[u8]| {
            lexer::split(text, self.dialect)
                .statements
                .into_iter()
                .any(|range| matches!(Statement::new(&text[range], self.dialect).kind, Kind::Begin(_)))
        };
        wire::frames(input).any(|frame| {
            let mut fields = Fields(&frame[HEADER_LENGTH..]);
            match (frame[0], fields.text(), fields.text()) {
                (b'Q', Ok(text), _) | (b'P', _, Ok(text)) => begins(text),
                (b'B', _, Ok(name)) => {
                    self.memory.executed(name).is_some_and(|prepared| matches!(prepared.statement.kind, Kind::Begin(_)))
                }
                _ => false,
            }
        })
    }

    /// Begins the transaction that has been vetted, on a follower.
    pub fn go_away(&mut self, oids: Arc<Oids>) {
        self.in_transaction = true;
        self.away = Some(Away {
            oids,
            opening: Vec::new(),
            kept: (0, Block::None),
            has_snapshot: false,
            has_portal: false,
            needs_portal: false,
        });
    }

    pub fn is_away(&self) -> bool {
        self.away.is_some()
    }

    /// Whether each statement must see what has committed since the last.
    pub fn needs_fresh_snapshots(&self) -> bool {
        self.away.as_ref().is_none_or(|away| !away.has_snapshot)
    }

    /// Asks for more vetting, at a point where every reply is in and the lead could take over.
    pub(super) fn pause(&mut self) -> Step {
        self.release();
        self.transcript.start_round();
        self.mark_resumable();
        Step::Vet
    }

    pub(super) fn mark_resumable(&mut self) {
        if let Some(away) = &mut self.away {
            away.kept = (away.opening.len(), self.predicted);
            away.has_snapshot = self.is_repeatable && self.work.ran_code;
            away.needs_portal = away.has_portal;
        }
    }

    pub(super) fn note_opening(&mut self, prepared: &Arc<Prepared>) {
        if let (Some(away), Kind::Begin(_) | Kind::SetLocal(_)) = (&mut self.away, &prepared.statement.kind) {
            away.opening.push(prepared.clone());
        }
    }

    pub(super) fn put_parse(&self, name: &[u8], frame: &[u8], out: &mut BytesMut) {
        let start = out.len();
        out.put_slice(frame);
        if let Some(away) = &self.away
            && away.oids.translate_parse(&mut out[start..]).is_none()
        {
            // The error that this brings sends the transaction to the lead.
            out.truncate(start);
            frontend::parse(out, name, "a type that this node has no match for");
        }
    }

    /// Puts a follower's frame into the lead's terms, or says that it must not be passed on.
    pub(super) fn accepts_reply(&mut self, frame: &mut [u8]) -> bool {
        let (Some(away), (&mut [tag, ..], body)) = (&mut self.away, frame.split_at_mut(HEADER_LENGTH)) else {
            return true;
        };
        away.has_portal = tag == b'2' || away.has_portal && !matches!(tag, b'C' | b'E');
        match tag {
            b'T' if away.oids.translate_columns(body).is_none() => {
                let sent = self
                    .awaited
                    .iter()
                    .find_map(|awaited| if let Awaited::Statement(sent) = awaited { Some(sent) } else { None });
                self.unportable.extend(sent.map(|sent| xxh3_64(sent.prepared.parts().1)));
                self.unportable.drain(..self.unportable.len().saturating_sub(UNPORTABLE_MAX));
                false
            }
            b't' => away.oids.translate_parameters(body).is_some(),
            b'E' => {
                let report = Report::from_body(body);
                report.is_fatal() || report.has_code(code::QUERY_CANCELED) || !self.can_redo()
            }
            // DDL has outdated the judgement that it is a pure read.
            b'C' => self.context.known.is_current() || !self.can_redo(),
            _ => true,
        }
    }

    fn can_redo(&self) -> bool {
        self.away.as_ref().is_some_and(|away| !away.has_snapshot && !away.needs_portal)
            && self.transcript.can_restart_round()
    }

    /// Whether the backend may be in a transaction block, once it has worked off what it was sent.
    pub fn may_be_in_block(&self) -> bool {
        self.predicted != Block::None
            || self.confirmed != Block::None
            || self.away.as_ref().is_some_and(|away| !away.opening.is_empty())
    }

    /// Leaves the follower. If the lead can simply take over, this gives the messages to send again,
    /// and the opening that they need if they are inside a block.
    pub fn come_back(&mut self) -> Option<(Vec<u8>, Option<Opening>)> {
        let can_redo = self.can_redo();
        let Away { opening, kept: (count, block), .. } = self.away.take().filter(|_| can_redo)?;
        let requests = self.transcript.restart_round()?;
        self.reset(block);
        let opening = match block {
            Block::None => {
                self.transcript.end_round(true);
                self.memory.end_round(true);
                self.in_transaction = false;
                None
            }
            Block::Failed => Some(Opening::failed()),
            Block::Open => Some(Opening {
                queries: opening[..count].iter().flat_map(|statement| statement.as_query()).collect(),
                counts: (count, count),
            }),
        };
        Some((requests, opening))
    }
}
