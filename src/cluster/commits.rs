//! Where sessions wait: for their ticket to come through the stream, and then for the gate.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout_at};

use super::gate::{Gate, Marks};
use super::mirror::Mirrors;
use crate::config::{Config, Timeouts};
use crate::journal::Journal;
use crate::position::Index;

/// What a ticket or a fence says. It is random and used once, so nobody else can write it first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Token(u128);

/// A ticket's commit, as the journal has it.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    pub xid: u32,
    /// The journal's last record as of that commit, which is the commit's own if it changed anything.
    pub index: Index,
    /// It waits for lagging nodes too.
    pub heavy: bool,
    /// Its ticket said that it left something for a sweep to record.
    pub needs_sweep: bool,
}

/// A token that is being looked out for, until this is dropped.
pub struct Ticket {
    pub token: Token,
    /// Its transaction, once the lead has answered.
    pub xid: Option<u32>,
    arrival: watch::Receiver<Option<Arrival>>,
    commits: Arc<Commits>,
}

pub struct Commits {
    pub journal: Arc<Journal>,
    pub(super) mirrors: Mirrors,
    has_standbys: bool,
    pub(super) timeouts: parking_lot::Mutex<Timeouts>,
    gate: Mutex<Gate>,
    marks: watch::Sender<Marks>,
    short: AtomicBool,
    tickets: Mutex<FxHashMap<Token, watch::Sender<Option<Arrival>>>>,
    /// The highest index that a commit has waited too long for.
    overdue: AtomicU64,
    complaints: Notify,
}

impl Token {
    pub fn new() -> Token {
        Token(rand::random())
    }

    fn parse(text: &[u8]) -> Option<Token> {
        u128::from_str_radix(str::from_utf8(text).ok()?, 16).ok().map(Token)
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}", self.0)
    }
}

impl Ticket {
    pub fn arrived(&self) -> Option<Arrival> {
        *self.arrival.borrow()
    }

    pub async fn arrival(&mut self) -> Arrival {
        let arrival = self.arrival.wait_for(Option::is_some).await.ok().and_then(|arrival| *arrival);
        arrival.expect("the sender lives until it has sent, or the ticket is dropped")
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if self.arrived().is_none() {
            self.commits.tickets.lock().remove(&self.token);
        }
    }
}

impl Commits {
    /// Starts the thread that flushes the journal.
    pub fn start(journal: Arc<Journal>, config: &Config) -> Arc<Commits> {
        let gate = Gate::new(config.min_active_nodes(), config.etcd.is_some(), journal.last());
        let commits = Arc::new(Commits {
            journal,
            mirrors: Mirrors::default(),
            has_standbys: config.etcd.is_some(),
            timeouts: config.timeouts.into(),
            marks: watch::Sender::new(gate.marks()),
            short: AtomicBool::new(true),
            gate: Mutex::new(gate),
            tickets: Mutex::default(),
            overdue: AtomicU64::new(0),
            complaints: Notify::new(),
        });
        let flushing = commits.clone();
        std::thread::spawn(move || flushing.journal.flush_forever(|index| flushing.gate(|gate| gate.flushed(index))));
        commits
    }

    /// Reads or moves the gate, and wakes whoever that releases.
    pub(super) fn gate<T>(&self, action: impl FnOnce(&mut Gate) -> T) -> T {
        let mut gate = self.gate.lock();
        let before = gate.marks();
        let result = action(&mut gate);
        if gate.marks() != before {
            self.short.store(gate.marks().short, Ordering::Relaxed);
            self.marks.send_replace(gate.marks());
        }
        result
    }

    pub(super) fn marks(&self) -> Marks {
        *self.marks.borrow()
    }

    /// The last record that no failover can lose.
    pub fn flushed(&self) -> Index {
        self.marks.borrow().journaled
    }

    pub(super) fn is_short(&self) -> bool {
        self.short.load(Ordering::Relaxed)
    }

    /// Looks out for a token. This must come before the token is sent to the lead.
    pub fn expect(self: &Arc<Self>, token: Token) -> Ticket {
        let (sender, arrival) = watch::channel(None);
        self.tickets.lock().insert(token, sender);
        Ticket { token, xid: None, arrival, commits: self.clone() }
    }

    pub(super) fn arrive(&self, message: &[u8], xid: u32, index: Index, heavy: bool) {
        let token = message.strip_suffix(b"+").unwrap_or(message);
        let arrival = Arrival { xid, index, heavy, needs_sweep: token.len() < message.len() };
        if let Some(sender) = Token::parse(token).and_then(|token| self.tickets.lock().remove(&token)) {
            sender.send_replace(Some(arrival));
        }
    }

    pub(super) async fn reach(&self, mark: fn(&Marks) -> Index, index: Index) {
        let _ = self.marks.subscribe().wait_for(|marks| mark(marks) >= index).await;
    }

    /// Waits until no failover can lose the record at `index`.
    pub async fn journaled(&self, index: Index) {
        let lag = self.timeouts.lock().lag;
        while tokio::time::timeout(lag, self.reach(|marks| marks.journaled, index)).await.is_err() {
            if self.has_standbys && index <= self.journal.flushed() {
                self.complain(index);
            }
        }
    }

    /// Waits until a commit may be acknowledged. Says `false` if too few nodes are left for that.
    /// The time that followers may hold it up counts from `since`.
    pub async fn replicated(&self, Arrival { index, heavy, .. }: Arrival, since: Instant) -> bool {
        let mark: fn(&Marks) -> Index = if heavy { |marks| marks.everywhere } else { |marks| marks.active };
        let mut enough_at = Instant::now();
        // Where capture has used that time up, followers still get a little.
        let timeouts = *self.timeouts.lock();
        let mut deadline = (since + timeouts.lag).max(enough_at + timeouts.lag / 4);
        while timeout_at(deadline, self.reach(mark, index)).await.is_err() {
            deadline = Instant::now() + timeouts.lag;
            if !self.is_short() {
                enough_at = Instant::now();
            } else if enough_at.elapsed() >= timeouts.node {
                return false;
            }
            if !heavy {
                self.complain(index);
            }
        }
        true
    }

    fn complain(&self, index: Index) {
        self.overdue.fetch_max(index, Ordering::Relaxed);
        self.complaints.notify_one();
    }

    /// Waits for a commit to have been held up, and gives its index.
    pub(super) async fn complaint(&self) -> Index {
        self.complaints.notified().await;
        self.overdue.load(Ordering::Relaxed)
    }
}
