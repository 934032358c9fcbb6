//! What the relay does when its backend is gone, once the driver knows what became of the commit.
//!
//! | The commit that was under way | What the client gets |
//! |---|---|
//! | Is in the journal | The reply that it would have got, or 08007 if that cannot be rebuilt |
//! | Had no ticket | 08007 |
//! | Is not in the journal, or there was none | A replay if every reply matches, or else 40001 |

use bytes::BytesMut;

use super::{Awaited, Block, Flow, Own, Passage, Pipes, Relay, Sent, Settlement, Step, Work};
use crate::sql::statement::Kind;
use crate::wire;
use crate::wire::backend::{self, Report};

impl Relay {
    /// Whether the client has been given part of a frame, which nothing can follow.
    pub fn is_mid_frame(&self) -> bool {
        self.reply_rest > 0
    }

    /// Whether something may have committed that no ticket will tell of.
    pub fn is_uncovered(&self) -> bool {
        self.unsettled.sweep
            || self.unsettled.permit
            || self.awaited.iter().any(|awaited| matches!(awaited, Awaited::Statement(Sent { uncovered: true, .. })))
    }

    /// Whether the commit under way was taken for plain by a catalog that DDL has since outdated.
    pub fn has_trusted_in_vain(&self) -> bool {
        let is_trusted = |awaited: &Awaited| matches!(awaited, Awaited::Statement(Sent { trusted: true, .. }));
        !self.context.known.is_current() && (self.unsettled.trusted || self.awaited.iter().any(is_trusted))
    }

    /// Takes back the replies that were being held.
    pub fn retract(&mut self, to_client: &mut BytesMut) {
        self.transcript.retract(to_client);
        self.memory.rewind(false);
        self.holding = false;
    }

    /// Gives the rest of the replies to a commit that is known to have succeeded, if they are known.
    pub fn complete_commit(&mut self, to_client: &mut BytesMut) -> bool {
        let mut replies = BytesMut::new();
        let mut reply = |tag, body: &[u8]| wire::frame(&mut replies, tag, |out| out.extend_from_slice(body));
        for awaited in &self.awaited {
            match awaited {
                Awaited::Parse(..) => reply(b'1', b""),
                Awaited::Bind => reply(b'2', b""),
                Awaited::Close(_) => reply(b'3', b""),
                Awaited::Describe(false, _) if self.statements_awaited == 1 => reply(b'n', b""),
                Awaited::Statement(sent)
                    if self.statements_awaited == 1
                        && sent.prepared.statement.kind == (Kind::Commit { chain: false }) =>
                {
                    reply(b'C', b"COMMIT\0")
                }
                Awaited::Ready(_) if self.predicted == Block::None => reply(b'Z', b"I"),
                Awaited::Own(own) if *own != Own::Describe => {}
                Awaited::Supply(..) => {}
                _ => return false,
            }
        }
        self.awaited.retain(|awaited| !matches!(awaited, Awaited::Own(_) | Awaited::Supply(..)));
        self.commits_awaited = self.awaited.iter().filter(|awaited| awaited.commits()).count();
        let mut pipes = Pipes {
            from_client: &mut BytesMut::new(),
            to_client,
            from_lead: &mut replies,
            to_lead: &mut BytesMut::new(),
        };
        self.holding = true;
        while let Ok(Step::Settle(_)) = self.advance(&mut pipes) {
            self.settled();
        }
        (self.confirmed, self.flow) = (Block::None, Flow::Open);
        if self.in_transaction {
            self.transcript.forbid_replay();
        }
        true
    }

    /// Goes back to the start of the transaction, and gives the client's messages since then.
    pub fn rewind(&mut self) -> Option<Vec<u8>> {
        let requests = self.transcript.replay()?;
        self.memory.rewind(true);
        self.draws.rewind(true);
        self.reset(Block::None);
        Some(requests)
    }

    pub fn is_replaying(&self) -> bool {
        self.transcript.is_replaying()
    }

    /// Fails the transaction with an error. Gives the client's messages to go through again, and
    /// whether the new backend has to be in a failed transaction block for them.
    ///
    /// Where `may_resend`, the error comes as the answer to the client's next statement, so a
    /// ROLLBACK still succeeds.
    pub fn abandon(&mut self, error: Report, may_resend: bool, to_client: &mut BytesMut) -> (Vec<u8>, bool) {
        self.draws.rewind(false);
        let requests = self.transcript.restart_round().filter(|_| may_resend && self.confirmed != Block::None);
        if let Some(requests) = requests {
            self.reset(Block::Failed);
            self.substitute = Some(error);
            return (requests, true);
        }
        let (was_closed, was_skipping) = (self.round_is_closed(), self.flow == Flow::Skipping);
        let block = if self.predicted == Block::None { Block::None } else { Block::Failed };
        self.reset(block);
        self.request_rest.1 = Passage::Dropped;
        if !was_skipping {
            error.put(to_client);
        }
        if was_closed {
            backend::ready_for_query(to_client, if block == Block::None { b'I' } else { b'E' });
            self.in_transaction = block != Block::None;
            self.memory.end_round(block == Block::None);
            self.transcript.end_round(block == Block::None);
        } else {
            self.flow = Flow::Skipping;
        }
        (Vec::new(), block == Block::Failed)
    }

    pub(super) fn reset(&mut self, block: Block) {
        self.foreseen.clear();
        (self.misfit, self.owes_sync) = (false, false);
        self.awaited.clear();
        self.commits_awaited = 0;
        self.tokens.clear();
        (self.confirmed, self.predicted, self.flow, self.work) = (block, block, Flow::Open, Work::default());
        (self.statements_awaited, self.needs, self.script, self.substitute) = (0, (0, 0), None, None);
        (self.unsettled, self.is_due, self.is_settled, self.committing, self.errored) =
            (Settlement::default(), false, false, false, false);
    }
}
