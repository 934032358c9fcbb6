//! The nodes as places where sessions run: their pools, their loads, and how far each has come.
//!
//! A read may start on a follower that has applied all that the journal had flushed when the read
//! arrived. No transaction finishes before all that it made or saw is flushed, so that is enough
//! never to go back in time. It is also why a read, in turn, finishes only once the journal has
//! flushed all that its follower may have shown it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use arc_swap::ArcSwap;
use metrics::Counter;
use smallvec::SmallVec;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use super::balance::{self, Candidate};
use crate::apply::Leash;
use crate::config::{Balancer, Config};
use crate::node::pool::Pool;
use crate::node::{self, Lazy, Node};
use crate::position::Index;
use crate::sql;

/// A read waits this long for a follower to catch up, and then goes to the lead.
const CATCH_UP_PATIENCE: Duration = Duration::from_millis(50);
/// Under `load`, a session whose reads come this fast sends them to one node for this long, which
/// keeps fewer backends warm. Its first reads show no pace yet, and are each placed by themselves.
const STREAK: Duration = Duration::from_millis(50);
const READS_BEFORE_STREAKS: u32 = 300;
/// Reads that keep a follower from applying DDL get about this long to finish.
const CONFLICT_PATIENCE: Duration = Duration::from_millis(100);
const END_BLOCKERS: &str =
    "SELECT pg_terminate_backend(blocker) FROM pg_stat_activity, unnest(pg_blocking_pids(pid)) blocker
    WHERE application_name = current_setting('application_name') AND wait_event_type = 'Lock' AND blocker = ANY ($1)";

/// One node, for as long as the proxy holds it.
pub struct Host {
    pub pool: Arc<Pool>,
    /// Counts the reads that were free to run anywhere, and ran here.
    pub reads: Counter,
    pub(super) major_version: u32,
    pub(super) weight: AtomicU16,
    /// It is an active follower.
    pub(super) is_reader: AtomicBool,
    pub(super) leads: AtomicBool,
    pub(super) applied: watch::Sender<Index>,
    pub(super) leash: Leash,
    /// A read has waited in vain for it to get past this index.
    stalled_at: AtomicU64,
    is_draining: AtomicBool,
    load: AtomicUsize,
}

/// One open transaction, as part of a node's load.
pub struct Visit(pub Arc<Host>);

/// Where one session's reads have been going.
#[derive(Default)]
pub struct Streak {
    reads: u32,
    last: Option<(Instant, Arc<Host>)>,
}

#[derive(Default)]
pub struct Hosts {
    all: ArcSwap<Vec<Arc<Host>>>,
    turn: AtomicUsize,
    renewals: AtomicU64,
    /// An admin holds new transactions back, whichever node leads.
    pub(super) is_paused: AtomicBool,
    /// Told when that ends, or a lead's own pause does.
    pub(super) resumed: Notify,
}

impl Host {
    pub(super) fn new(node: &Node, major_version: u32, config: &Config) -> Arc<Host> {
        Arc::new(Host {
            pool: Pool::new(node, config.pool, Default::default()),
            reads: metrics::counter!("lockstep_reads_total", "node" => node.name().to_owned()),
            major_version,
            weight: AtomicU16::new(node.address.weight),
            is_reader: AtomicBool::new(false),
            leads: AtomicBool::new(false),
            applied: watch::Sender::new(0),
            leash: Leash::up_to(Index::MAX),
            stalled_at: AtomicU64::new(Index::MAX),
            is_draining: AtomicBool::new(false),
            load: AtomicUsize::new(0),
        })
    }

    pub fn visit(self: &Arc<Self>) -> Visit {
        self.load.fetch_add(1, Ordering::Relaxed);
        Visit(self.clone())
    }

    pub fn load(&self) -> usize {
        self.load.load(Ordering::Relaxed)
    }

    /// The last record that a read here may have seen.
    pub fn shown(&self) -> Index {
        self.leash.begun()
    }

    pub fn has_reached(&self, index: Index) -> bool {
        *self.applied.borrow() >= index
    }

    pub(super) async fn await_applied(&self, index: Index) {
        let _ = self.applied.subscribe().wait_for(|&applied| applied >= index).await;
    }

    /// Waits briefly until it has applied the record at `index`, and says whether it has.
    pub async fn reaches(&self, index: Index) -> bool {
        let has_reached = timeout(CATCH_UP_PATIENCE, self.await_applied(index)).await.is_ok();
        if !has_reached {
            self.stalled_at.store(*self.applied.borrow(), Ordering::Relaxed);
        }
        has_reached
    }

    /// Whether it takes new reads, in the same version of SQL as the lead.
    fn serves(&self, lead: &Host) -> bool {
        self.is_reader.load(Ordering::Relaxed)
            && !self.is_draining.load(Ordering::Relaxed)
            && self.major_version == lead.major_version
            && self.stalled_at.load(Ordering::Relaxed) != *self.applied.borrow()
    }

    /// Takes no more reads, and waits up to `limit` for those that it has.
    pub(super) async fn drain(&self, limit: Duration) {
        self.is_draining.store(true, Ordering::Relaxed);
        let deadline = Instant::now() + limit;
        while self.load() > 0 && Instant::now() < deadline {
            sleep(Duration::from_millis(2)).await;
        }
    }

    /// Closes backends that are idle too long, and ends the reads that hold the applier up.
    pub(super) async fn keep_house(&self, home: &Lazy) -> node::Result<std::convert::Infallible> {
        let mut before = Index::MAX;
        loop {
            sleep(CONFLICT_PATIENCE).await;
            self.pool.trim();
            let (applied, is_stuck) = (*self.applied.borrow(), !self.has_reached(self.shown()));
            if is_stuck && applied == before && self.load() > 0 && !self.leads.load(Ordering::Relaxed) {
                match home.query(END_BLOCKERS, &[&sql::array(&self.pool.pids())]).await {
                    Err(error) if error.is_outage() => return Err(error),
                    _ => {}
                }
            }
            before = if is_stuck { applied } else { Index::MAX };
        }
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.0.load.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Hosts {
    pub fn all(&self) -> Arc<Vec<Arc<Host>>> {
        self.all.load_full()
    }

    pub(super) fn add(&self, host: &Arc<Host>) {
        self.all.rcu(|all| all.iter().chain([host]).cloned().collect::<Vec<_>>());
    }

    pub(super) fn remove(&self, host: &Arc<Host>) {
        host.is_reader.store(false, Ordering::Relaxed);
        host.pool.close();
        self.all.rcu(|all| all.iter().filter(|other| !Arc::ptr_eq(other, host)).cloned().collect::<Vec<_>>());
    }

    /// Rises whenever a role, a database or the lead may have changed.
    pub fn renewals(&self) -> u64 {
        self.renewals.load(Ordering::SeqCst)
    }

    /// Has every backend replaced before another session gets it.
    pub(super) fn renew(&self) {
        self.renewals.fetch_add(1, Ordering::SeqCst);
        self.all.load().iter().for_each(|host| host.pool.renew());
    }

    /// The follower for a read, or `None` for the lead.
    pub fn choose(&self, balancer: Balancer, lead: &Arc<Host>, streak: &mut Streak) -> Option<Visit> {
        match &streak.last {
            Some((since, host)) if since.elapsed() < STREAK && Arc::ptr_eq(host, lead) => return None,
            Some((since, host)) if since.elapsed() < STREAK && host.serves(lead) => return Some(host.visit()),
            _ => streak.reads = streak.reads.saturating_add(1),
        }
        let all = self.all.load();
        let followers = all.iter().filter(|host| !Arc::ptr_eq(host, lead) && host.serves(lead));
        let hosts: SmallVec<_, 8> = std::iter::once(lead).chain(followers).collect();
        let candidates: SmallVec<_, 8> = hosts
            .iter()
            .map(|host| Candidate { weight: host.weight.load(Ordering::Relaxed), load: host.load() })
            .collect();
        let chosen = balance::choose(balancer, &candidates, self.turn.fetch_add(1, Ordering::Relaxed))?;
        streak.last = (balancer == Balancer::Load && streak.reads > READS_BEFORE_STREAKS)
            .then(|| (Instant::now(), hosts[chosen].clone()));
        (chosen > 0).then(|| hosts[chosen].visit())
    }
}
