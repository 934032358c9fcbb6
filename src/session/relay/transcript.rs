//! What the client has sent and seen since its transaction began, so that the transaction can be
//! run again on another backend, and known to have gone the same way.

use bytes::{BufMut, BytesMut};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::wire::{HEADER_LENGTH, backend};

/// A transaction that sends or receives more than this is not replayed.
const LENGTH_MAX: usize = 1024 * 1024;
/// The buffer for requests is given back between transactions if it has grown past this.
const IDLE_CAPACITY_MAX: usize = 1024;

/// The replies up to some point.
#[derive(Clone, Copy, Default, PartialEq)]
struct Seen {
    frames: usize,
    length: usize,
    digest: u64,
}

#[derive(Clone, Default)]
pub struct Transcript {
    requests: Vec<u8>,
    /// The transaction cannot be run again from its start.
    spoiled: bool,
    /// Where the round begins in `requests`, and how many frames came before it.
    round: (usize, usize),
    round_is_spoiled: bool,
    seen: Seen,
    /// What the client may have seen. The rest is the end of its buffer, of this length.
    released: Seen,
    unreleased_length: usize,
    /// The replies before the round's last CommandComplete, and where that is in the unreleased bytes.
    last_completion: Option<(Seen, usize)>,
    /// During a replay, what the client saw the first time.
    target: Option<Seen>,
    verdict: Option<bool>,
}

impl Transcript {
    pub fn record_request(&mut self, frame: &[u8], is_whole: bool) {
        if self.spoiled || self.requests.len() + frame.len() > LENGTH_MAX {
            self.requests.drain(..self.round.0);
            (self.spoiled, self.round.0) = (true, 0);
        }
        if !is_whole || self.requests.len() + frame.len() > LENGTH_MAX {
            (self.spoiled, self.round_is_spoiled) = (true, true);
        }
        if !self.round_is_spoiled {
            self.requests.extend(frame);
        }
    }

    /// Something has happened that must not happen twice.
    pub fn forbid_replay(&mut self) {
        (self.spoiled, self.round_is_spoiled) = (true, true);
    }

    /// Passes a reply on, unless this is a replay and the client has had it.
    pub fn pass(&mut self, frame: &[u8], out: &mut BytesMut) {
        let seen = &mut self.seen;
        (seen.frames, seen.length) = (seen.frames + 1, seen.length + frame.len());
        self.spoiled |= seen.length > LENGTH_MAX;
        if frame[0] == b'T' {
            let columns = backend::row_description(&frame[HEADER_LENGTH..]);
            seen.digest = columns.fold(seen.digest, |digest, column| {
                xxh3_64_with_seed(column.shape, xxh3_64_with_seed(column.name, digest ^ u64::from(column.type_oid)))
            });
        } else if !self.spoiled {
            seen.digest = xxh3_64_with_seed(frame, seen.digest);
        }
        match self.target {
            None => self.pass_unrecorded(frame, out),
            Some(target) if target.frames == seen.frames => {
                (self.verdict, self.target, self.released) = (Some(target.digest == seen.digest), None, *seen)
            }
            Some(_) => {}
        }
    }

    /// Passes on what may come at any time, and need not come again in a replay.
    pub fn pass_unrecorded(&mut self, bytes: &[u8], out: &mut BytesMut) {
        out.put_slice(bytes);
        self.unreleased_length += bytes.len();
    }

    /// Passes on part of a frame that is too long to keep.
    pub fn pass_piece(&mut self, piece: &[u8], out: &mut BytesMut) {
        self.pass_unrecorded(piece, out);
        self.seen.frames += 1;
        self.spoiled = true;
    }

    pub fn mark_last_completion(&mut self) {
        self.last_completion = Some((self.seen, self.unreleased_length));
    }

    pub fn retract_last_completion(&mut self, out: &mut BytesMut) {
        let Some((before, offset)) = self.last_completion.take().filter(|_| self.target.is_none()) else { return };
        let (start, length) = (out.len() - self.unreleased_length + offset, self.seen.length - before.length);
        out.copy_within(start + length.., start);
        out.truncate(out.len() - length);
        (self.seen, self.unreleased_length) = (before, self.unreleased_length - length);
    }

    pub fn release(&mut self) {
        if self.target.is_none() {
            self.released = self.seen;
        }
        (self.unreleased_length, self.last_completion) = (0, None);
    }

    /// Takes back the replies that the client cannot have seen.
    pub fn retract(&mut self, out: &mut BytesMut) {
        out.truncate(out.len() - self.unreleased_length);
        (self.seen, self.unreleased_length, self.last_completion) = (self.released, 0, None);
    }

    pub fn start_round(&mut self) {
        (self.round, self.round_is_spoiled) = ((self.requests.len(), self.seen.frames), false);
    }

    pub fn end_round(&mut self, ends_transaction: bool) {
        self.release();
        self.start_round();
        if ends_transaction {
            let mut requests = std::mem::take(&mut self.requests);
            requests.clear();
            requests.shrink_to(IDLE_CAPACITY_MAX);
            let verdict = self.verdict.or(self.target.map(|_| false));
            *self = Transcript { requests, verdict, ..Transcript::default() };
        }
    }

    pub fn is_spoiled(&self) -> bool {
        self.spoiled
    }

    pub fn is_replaying(&self) -> bool {
        self.target.is_some()
    }

    /// Whether a replay that has just come to its end went the same way.
    pub fn take_verdict(&mut self) -> Option<bool> {
        self.verdict.take()
    }

    /// Starts over, and gives the requests to send again, if the whole transaction can be.
    pub fn replay(&mut self) -> Option<Vec<u8>> {
        let Transcript { requests, released, .. } =
            std::mem::take(Some(&mut *self).filter(|transcript| !transcript.spoiled)?);
        self.target = Some(released).filter(|released| released.frames > 0);
        Some(requests)
    }

    /// Gives up all before this round, and gives its requests if the client has seen nothing of it.
    pub fn restart_round(&mut self) -> Option<Vec<u8>> {
        let old = std::mem::replace(self, Transcript { spoiled: true, ..Transcript::default() });
        old.can_restart_round().then(|| old.requests[old.round.0..].to_vec())
    }

    pub fn can_restart_round(&self) -> bool {
        !self.round_is_spoiled && self.released.frames == self.round.1
    }
}
