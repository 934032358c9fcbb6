use super::*;
use crate::sql::effects::Catalog;
use crate::wire::backend::code;
use crate::wire::{self, Header, frontend};

/// A relay and its four buffers. Frames are shown by their tags.
#[derive(Default)]
struct Bench {
    relay: Relay,
    buffers: [BytesMut; 4],
}

impl Bench {
    fn advance(&mut self) -> Step {
        let [from_client, to_client, from_lead, to_lead] = &mut self.buffers;
        loop {
            match self.relay.advance(&mut Pipes { from_client, to_client, from_lead, to_lead }).unwrap() {
                Step::Begin => self.relay.begin(Context {
                    known: Known::new(Catalog::default(), Default::default(), true),
                    ticket_function: 1,
                }),
                step => return step,
            }
        }
    }

    fn tags(&mut self, buffer: usize) -> String {
        let mut frames = self.buffers[buffer].split();
        std::iter::from_fn(|| Header::peek(&frames).unwrap().map(|header| frames.split_to(header.length)[0] as char))
            .collect()
    }

    /// What the lead is sent for a Query.
    fn query(&mut self, sql: &str) -> String {
        frontend::query(&mut self.buffers[0], sql);
        assert_eq!(self.advance(), Step::Transfer);
        self.tags(3)
    }

    fn reply(&mut self, frames: &[(u8, &[u8])]) -> Step {
        frames
            .iter()
            .for_each(|(tag, body)| wire::frame(&mut self.buffers[2], *tag, |out| out.extend_from_slice(body)));
        self.advance()
    }

    /// What the client may be sent now.
    fn delivered(&mut self) -> String {
        if self.relay.may_flush() { self.tags(1) } else { String::new() }
    }

    fn in_a_block_that_has_seen(row: &[u8]) -> Bench {
        let mut bench = Bench::default();
        assert_eq!(bench.query("BEGIN; UPDATE t SET n = 1 RETURNING n"), "Q");
        bench.reply(&block_replies(row));
        assert_eq!(bench.delivered(), "CDCZ");
        bench
    }

    /// Loses the lead, and sends the transaction again.
    fn replay(&mut self) {
        self.relay.retract(&mut self.buffers[1]);
        self.buffers[0] = self.relay.rewind().unwrap().as_slice().into();
        assert_eq!((self.advance(), self.tags(3)), (Step::Transfer, "Q".into()));
    }
}

fn block_replies(row: &[u8]) -> [(u8, &[u8]); 4] {
    [(b'C', b"BEGIN\0"), (b'D', row), (b'C', b"UPDATE 1\0"), (b'Z', b"T")]
}

/// The ticket's result for transaction 7.
const RECEIPT: [(u8, &[u8]); 2] = [(b'V', b"\0\0\0\x0214"), (b'Z', b"T")];
const COMMITTED: [(u8, &[u8]); 2] = [(b'C', b"COMMIT\0"), (b'Z', b"I")];

#[test]
fn a_plain_read_passes_untouched_and_announces_no_commit() {
    let mut bench = Bench::default();
    assert_eq!(bench.query("SELECT 1"), "Q");
    assert!(!bench.relay.is_committing());
    let settlement = Settlement { trusted: true, last: true, ..Settlement::default() };
    assert_eq!(bench.reply(&[(b'C', b"SELECT 0\0"), (b'Z', b"I")]), Step::Settle(settlement));
}

#[test]
fn a_commits_reply_is_held_until_its_ticket_is_settled() {
    let mut bench = Bench::in_a_block_that_has_seen(b"1");
    assert_eq!(bench.query("COMMIT"), "FQ");
    assert!(bench.relay.is_committing());
    bench.reply(&RECEIPT);
    let Step::Settle(settlement) = bench.reply(&COMMITTED) else { panic!("it must be settled") };
    assert_eq!((settlement.ticket, settlement.sweep), (Some((bench.relay.tokens[0], 7)), false));
    assert_eq!(bench.delivered(), "");

    bench.relay.settled();
    assert_eq!((bench.advance(), bench.delivered()), (Step::Transfer, "CZ".into()));
    assert!(!bench.relay.is_committing() && !bench.relay.in_transaction());
}

#[test]
fn a_commit_that_fails_after_its_ticket_is_not_waited_for() {
    let mut bench = Bench::in_a_block_that_has_seen(b"1");
    bench.query("COMMIT");
    bench.reply(&RECEIPT);
    let step = bench.reply(&[(b'E', b"VERROR\0C23503\0\0"), (b'Z', b"I")]);
    assert!(matches!(step, Step::Settle(Settlement { ticket: None, sweep: false, .. })));
}

#[test]
fn a_round_waits_for_the_one_before_it() {
    let mut bench = Bench::default();
    frontend::query(&mut bench.buffers[0], "BEGIN");
    assert_eq!(bench.query("SELECT 1"), "Q");
    bench.reply(&[(b'C', b"BEGIN\0"), (b'Z', b"T")]);
    assert_eq!(bench.tags(3), "Q");
}

#[test]
fn a_long_row_passes_without_being_gathered() {
    let mut bench = Bench::default();
    bench.query("SELECT big FROM t");
    bench.buffers[2].extend_from_slice(b"D\x10\0\0\0 the first of 256 MB");
    bench.advance();
    assert_eq!((bench.buffers[1].len(), bench.relay.read_limits().1), (25, BUFFER_LENGTH));
    assert!(bench.relay.is_mid_frame());
}

#[test]
fn a_replay_sends_its_commit_only_after_the_same_replies() {
    for (row, same) in [(b"1", true), (b"2", false)] {
        let mut bench = Bench::in_a_block_that_has_seen(b"1");
        bench.query("COMMIT");
        bench.replay();
        assert_eq!(bench.reply(&block_replies(row)), Step::Replayed { same });
        assert_eq!((bench.tags(1), bench.tags(3)), (String::new(), String::new()));
    }
}

#[test]
fn a_replay_with_fewer_replies_does_not_reach_its_commit() {
    let mut bench = Bench::in_a_block_that_has_seen(b"1");
    bench.query("COMMIT");
    bench.replay();
    assert_eq!(bench.reply(&[(b'C', b"BEGIN\0"), (b'C', b"UPDATE 0\0"), (b'Z', b"T")]), Step::Replayed { same: false });
}

#[test]
fn the_reply_to_a_commit_in_the_journal_is_rebuilt() {
    let mut bench = Bench::in_a_block_that_has_seen(b"1");
    bench.query("COMMIT");
    assert!(bench.relay.complete_commit(&mut bench.buffers[1]));
    assert_eq!(bench.delivered(), "CZ");

    // How many rows this changed is lost with its reply.
    bench.query("UPDATE t SET n = 2");
    assert!(!bench.relay.complete_commit(&mut bench.buffers[1]));
    bench.relay.abandon(Report::error(code::OUTCOME_UNKNOWN, ""), false, &mut bench.buffers[1]);
    assert_eq!(bench.delivered(), "EZ");
}

#[test]
fn a_sync_that_overtakes_the_proxys_own_gets_a_reply_of_its_own() {
    let mut bench = Bench::default();
    frontend::parse(&mut bench.buffers[0], "", "CREATE INDEX CONCURRENTLY ON t (n)");
    frontend::run::<&str>(&mut bench.buffers[0], "", "", []);
    frontend::sync(&mut bench.buffers[0]);
    assert_eq!((bench.advance(), bench.tags(3)), (Step::Transfer, "PBES".into()));
    bench.reply(&[(b'1', b""), (b'2', b""), (b'E', b"VERROR\0C23505\0\0")]);
    assert_eq!(bench.tags(3), "S");
    for delivered in ["12E", "Z"] {
        assert!(matches!(bench.reply(&[(b'Z', b"I")]), Step::Settle(_)));
        bench.relay.settled();
        assert_eq!((bench.advance(), bench.delivered()), (Step::Transfer, delivered.into()));
    }
}
