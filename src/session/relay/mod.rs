//! The protocol between one client and the lead, as a state machine without sockets or clocks.
//!
//! Frames pass through undecoded, and large ones in pieces. The relay adds a ticket before each
//! commit that may have written, drops the replies to its own messages, and stops at the reply that
//! closes a transaction until the driver has *settled* it.
//!
//! It forwards one *round* at a time: the messages up to a Sync, a Query or a FunctionCall. So the
//! transaction's state is known at the start of each round. Within one it can be predicted, since
//! after an error the server skips the rest.
//!
//! "The lead" is a follower while a read is away (`away`).

mod away;
mod draws;
mod failover;
mod limits;
mod memory;
mod prepared;
mod replies;
mod requests;
mod script;
mod supply;
#[cfg(test)]
mod tests;
mod ticket;
mod transcript;

use std::collections::VecDeque;
use std::sync::Arc;

use away::Away;
pub use away::{Opening, Reason};
use bytes::{Bytes, BytesMut};
pub use draws::Call;
use draws::Draws;
pub use memory::Memory;
use prepared::Prepared;
use script::Script;
use transcript::Transcript;

use crate::cluster::{Known, Token};
use crate::sql::effects::Effects;
use crate::sql::lexer::Dialect;
use crate::sql::statement::{DatabaseCommand, Failure};
use crate::wire::Malformed;
use crate::wire::backend::Report;

/// Nothing more is put into a buffer that holds this much. Longer frames pass in pieces, but for
/// the text of a statement and the server's own reports, which are read whole.
pub const BUFFER_LENGTH: usize = 64 * 1024;

pub struct Pipes<'a> {
    pub from_client: &'a mut BytesMut,
    pub to_client: &'a mut BytesMut,
    pub from_lead: &'a mut BytesMut,
    pub to_lead: &'a mut BytesMut,
}

/// What the relay needs from its driver.
#[derive(Debug, PartialEq)]
pub enum Step {
    /// More bytes, or room for them.
    Transfer,
    /// A transaction is about to begin: call [`Relay::begin`].
    Begin,
    /// A transaction on a follower goes on: call [`Relay::vet`].
    Vet,
    /// Draw these IDs, and call [`Relay::drawn`].
    Draw(Box<Call>),
    /// The follower has replied with something that the lead must answer instead.
    Leave,
    /// Call [`Relay::permit`].
    Permit(DatabaseCommand),
    /// Wait as this says, and call [`Relay::settled`].
    Settle(Settlement),
    /// The backend has ended with this error.
    Fatal(Report),
    /// The client has said goodbye.
    Terminate,
    /// A replay has come to where the client stands, with the same replies or with others.
    Replayed { same: bool },
}

/// What has to be safe before the client hears more. With nothing set, that is whatever it could
/// have seen.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Settlement {
    /// The transaction wrote, under this ticket and transaction id.
    pub ticket: Option<(Token, u32)>,
    /// Something may have committed that no ticket covers.
    pub sweep: bool,
    /// A statement that had a permit has ended.
    pub permit: bool,
    /// A notification has come, from a commit that may be later than the ticket's.
    pub notified: bool,
    /// The work was taken for plain on the word of the catalog, which must still be current.
    pub trusted: bool,
    /// No further commit has been sent.
    pub last: bool,
}

/// What the relay is told at the start of each transaction.
#[derive(Clone, Default)]
pub struct Context {
    pub known: Arc<Known>,
    pub ticket_function: u32,
}

/// A reply that the lead owes.
#[derive(Clone)]
enum Awaited {
    Parse(Bytes, Arc<Prepared>),
    Bind,
    /// With the name of a statement, or none for a portal.
    Close(Option<Bytes>),
    /// True for a statement, which is described in two frames. The statement comes along if that can tell something new.
    Describe(bool, Option<Arc<Prepared>>),
    /// To the proxy's own Parse of this frame under a client's name, or to its Close.
    Supply(Bytes, Option<Bytes>),
    /// The description of a statement that has been prepared anew.
    Check(Arc<Prepared>),
    Statement(Sent),
    /// What the proxy answers itself, once all before it has come.
    Draw(Arc<Prepared>, Box<Call>),
    /// The result of the client's FunctionCall.
    Call,
    Ready(Ending),
    Own(Own),
}

/// A statement of the client's.
#[derive(Clone)]
struct Sent {
    prepared: Arc<Prepared>,
    /// It ends a transaction, or may commit inside itself.
    closes: bool,
    /// What it commits has no ticket.
    uncovered: bool,
    trusted: bool,
}

/// What a ReadyForQuery answers.
#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Sync,
    /// A simple Query, or a FunctionCall.
    Query,
    /// A simple Query that was sent as extended messages, to have a ticket follow it.
    Converted,
}

/// A reply to one of the proxy's own messages.
#[derive(Clone, Copy, PartialEq)]
enum Own {
    /// ParseComplete, BindComplete or CloseComplete.
    Step,
    /// The description of a converted query, of which only a RowDescription goes on.
    Describe,
    /// The description of a portal on a follower, which shows whether its binary values hold OIDs.
    Probe,
    Statement,
    /// A ticket sent as a statement.
    Ticket(Token),
    /// A ticket sent as a FunctionCall, up to the ReadyForQuery that follows it.
    TicketCall(Token),
    Sync,
}

/// Which of the client's messages can go on.
#[derive(Clone, Copy, Default, PartialEq)]
enum Flow {
    #[default]
    Open,
    /// A commit was sent. Anything but a Sync must wait for its reply.
    Closing,
    /// None, until every reply is in.
    Stalled,
    Copying,
    /// The server is skipping to the next Sync.
    Skipping,
    /// There is no backend. The round is dropped, up to its Sync if it has one.
    Refusing {
        has_sync: bool,
    },
}

/// How the pieces of a client's long frame go to the lead.
#[derive(Clone, Copy, Default)]
enum Passage {
    #[default]
    Dropped,
    Unchanged,
    /// Each as a CopyData of its own, while the COPY lasts. It can fail and end its transaction at any
    /// moment, and the backend's next user must not find half a frame there.
    Reframed,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Block {
    #[default]
    None,
    Open,
    Failed,
}

/// What the open transaction may have done.
#[derive(Clone, Default)]
struct Work {
    effects: Effects,
    ran_code: bool,
    /// A ticket has been sent, and nothing has run since.
    ticketed: bool,
}

#[derive(Clone, Default)]
pub struct Relay {
    pub context: Context,
    /// Why writes are refused at present.
    pub refusal: Option<Failure>,
    /// Tickets that the driver must look out for before it sends anything more.
    pub tokens: Vec<Token>,
    pub memory: Memory,
    dialect: Dialect,
    /// From [`Relay::begin`] until the transaction's last reply.
    in_transaction: bool,
    /// As of the last ReadyForQuery.
    confirmed: Block,
    /// As it will be after what has been sent, if none of that fails.
    predicted: Block,
    work: Work,
    /// A commit that may write has been sent, and not settled.
    committing: bool,
    permit: Option<Result<(), Failure>>,

    flow: Flow,
    awaited: VecDeque<Awaited>,
    statements_awaited: usize,
    /// How many of the awaited replies are of commits that may have written.
    commits_awaited: usize,
    /// How many of the last awaited replies are to a Query or a FunctionCall.
    simple_length: usize,
    /// What is left of a client's frame that passes in pieces, and how it goes to the lead.
    request_rest: (usize, Passage),
    reply_rest: usize,
    /// The lengths of the frames that are being waited for, from the client and from the lead.
    needs: (usize, usize),
    script: Option<Script>,

    unsettled: Settlement,
    /// A transaction has ended among the held replies.
    is_due: bool,
    is_settled: bool,
    /// The round's last statement has ended, so nothing goes out until its ReadyForQuery.
    holding: bool,
    errored: bool,
    /// The error that the client gets in place of the next one, or of a COMMIT's rollback.
    substitute: Option<Report>,
    transcript: Transcript,

    draws: Draws,
    away: Option<Away>,
    /// How many of the client's next bytes may go to a follower.
    vetted: usize,
    /// The statements among them, in order, which need not be read again.
    foreseen: VecDeque<Arc<Prepared>>,
    /// The block that was vetted last reads from one snapshot.
    is_repeatable: bool,
    /// Hashes of the texts whose binary results hold OIDs.
    unportable: Vec<u64>,
    /// The statement that was supplied last no longer has the columns that the client knows.
    misfit: bool,
    /// The server is skipping to a Sync that the client has no reason to send.
    owes_sync: bool,
}

impl Relay {
    pub fn new(memory: Memory) -> Relay {
        Relay { memory, ..Relay::default() }
    }

    /// Moves all that can be moved.
    pub fn advance(&mut self, pipes: &mut Pipes) -> Result<Step, Malformed> {
        let step = loop {
            let step = match self.replies(pipes)? {
                Some(step) => step,
                None => self.requests(pipes)?.unwrap_or(Step::Transfer),
            };
            match self.due_draw().filter(|_| step == Step::Transfer) {
                Some((_, Some(segment))) => self.drawn(Ok(segment), None, pipes),
                Some((call, None)) => return Ok(Step::Draw(Box::new(call.clone()))),
                None => break step,
            }
        };
        if step == Step::Transfer {
            if self.transcript.is_replaying() && self.awaited.is_empty() && pipes.from_client.is_empty() {
                return Ok(Step::Replayed { same: false });
            }
            if !self.holding {
                self.release();
            }
        }
        Ok(step)
    }

    pub fn begin(&mut self, context: Context) {
        (self.context, self.in_transaction) = (context, true);
    }

    /// Fails the round at the start of `input`, for which there is no backend.
    /// If it begins a block, what follows must not run by itself, so this gives an error to end the session with.
    pub fn refuse(&mut self, error: Report, input: &[u8], to_client: &mut BytesMut) -> Result<(), Report> {
        if self.begins_block(input) {
            return Err(error.with_severity("FATAL"));
        }
        error.with_severity("ERROR").put(to_client);
        self.flow = Flow::Refusing { has_sync: !matches!(input.first(), Some(b'Q' | b'F')) };
        Ok(())
    }

    pub fn permit(&mut self, answer: Result<(), Failure>) {
        self.permit = Some(answer);
    }

    pub fn settled(&mut self) {
        self.is_settled = true;
    }

    /// Takes note of a ParameterStatus.
    pub fn observe(&mut self, name: &[u8], value: &[u8]) {
        match name {
            b"client_encoding" => self.dialect.encoding = crate::sql::lexer::Encoding::named(value),
            b"standard_conforming_strings" => self.dialect.backslash_escapes = value == b"off",
            _ => {}
        }
    }

    pub fn in_transaction(&self) -> bool {
        self.in_transaction
    }

    pub fn is_committing(&self) -> bool {
        self.committing
    }

    /// Whether the lead owes a reply that it can give without more from the client.
    pub fn is_busy(&self) -> bool {
        !self.awaited.is_empty() && self.flow != Flow::Copying && !self.is_mid_request()
    }

    /// Whether the client's next bytes are the rest of a frame.
    pub fn is_mid_request(&self) -> bool {
        self.request_rest.0 > 0
    }

    /// Whether what is in the client's buffer may be written.
    pub fn may_flush(&self) -> bool {
        !self.holding
    }

    /// How full the buffers from the client and from the lead may get.
    pub fn read_limits(&self) -> (usize, usize) {
        (self.needs.0.max(BUFFER_LENGTH), self.needs.1.max(BUFFER_LENGTH))
    }

    /// From here on the client may have seen all replies so far.
    fn release(&mut self) {
        self.transcript.release();
        self.memory.release();
    }

    fn round_is_closed(&self) -> bool {
        matches!(self.awaited.back(), Some(Awaited::Ready(_)))
    }

    fn expect(&mut self, awaited: Awaited) {
        self.statements_awaited += usize::from(matches!(awaited, Awaited::Statement(_) | Awaited::Call));
        self.commits_awaited += usize::from(awaited.commits());
        self.awaited.push_back(awaited);
    }

    fn pop(&mut self) -> Option<Awaited> {
        let awaited = self.awaited.pop_front();
        self.statements_awaited -= usize::from(matches!(awaited, Some(Awaited::Statement(_) | Awaited::Call)));
        self.commits_awaited -= usize::from(awaited.as_ref().is_some_and(Awaited::commits));
        awaited
    }
}

impl Awaited {
    fn commits(&self) -> bool {
        matches!(self, Awaited::Own(Own::Ticket(_)) | Awaited::Statement(Sent { uncovered: true, .. }))
    }
}
