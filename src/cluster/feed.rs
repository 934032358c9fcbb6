//! Moves one database's commits from its stream into the journal, and its slot along behind them.
//!
//! Every open stream costs the lead a process that reads all of its log. A database that nobody
//! uses is therefore *parked*, and its stream opened only now and then, to move its slot.
//!
//! PostgreSQL can store a row that it cannot print, and the stream then breaks there every time. If that
//! transaction is still open, the stream takes none before its commit for a while. If it has committed,
//! it is *unreadable*, and the lead is given up, so that the commit is on no node that serves.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::{Instant, MissedTickBehavior, sleep, sleep_until, timeout};

use super::database::Database;
use super::lead::{Blame, Lead};
use super::pace::Pace;
use crate::capture::{Commit, Delivery, Event, Sequences, Stream};
use crate::journal::record::{Heads, Record};
use crate::node;
use crate::position::{Index, Lsn, Position};
use crate::wire::backend::code;

const CONFIRM_INTERVAL: Duration = Duration::from_millis(250);
/// A stream stays open this long after its last user, and a parked one rests this long.
const LINGER: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// The lead has failed if its stream breaks this often in a row without getting anywhere.
const BREAKS_MAX: u32 = 10;
/// The same for a commit that cannot be read. Each try can take seconds, and sessions are waiting.
const READS_MAX: u32 = 2;
/// After an open transaction has broken the stream, only committed ones are read for this long.
const CAUTION: Duration = Duration::from_secs(60);
/// `lockstep.readings` is emptied after this many rows, and after the first, since older ones may be there.
const READINGS_KEPT: usize = 20_000;

/// What a feed and the rest of the proxy tell each other.
#[derive(Default)]
pub struct Control {
    users: usize,
    last_used: Option<Instant>,
    /// All connections to the database must stay closed.
    pub suspended: bool,
    parked: bool,
    /// A large transaction is open in the database.
    streams_bulk: bool,
    /// Another feed waits for this one to reach that point.
    awaited: Lsn,
    /// Every commit up to here is in the journal. It is kept up with each tick, and closely while it is awaited.
    reached: Lsn,
}

impl Control {
    pub fn add_user(&mut self) {
        self.users += 1;
        self.parked = false;
    }

    pub fn remove_user(&mut self) {
        self.users -= 1;
        self.last_used = Some(Instant::now());
    }

    pub fn is_parked(&self) -> bool {
        self.parked
    }

    fn is_idle(&self) -> bool {
        self.users == 0 && self.last_used.is_none_or(|used| used.elapsed() > LINGER)
    }
}

impl Lead {
    /// For each database, a point in this lead's log up to which every commit is in the journal.
    pub(super) fn reached(&self) -> Heads {
        let reached =
            |database: &Database| Position { epoch: self.tenure.first_epoch, lsn: database.control.borrow().reached };
        self.all_databases().iter().map(|database| (database.name.clone(), reached(database))).collect()
    }
}

/// What ends a stream.
#[derive(Debug, thiserror::Error)]
enum Broken {
    #[error(transparent)]
    Node(#[from] node::Error),
    #[error(transparent)]
    Journal(std::io::Error),
    /// The changes of this transaction cannot be read.
    #[error("{2}")]
    Transaction(u32, Delivery, node::Error),
}

impl Broken {
    fn at(stream: &Stream, error: node::Error) -> Broken {
        match stream.current().filter(|_| error.shows_damage() || matches!(error, node::Error::Protocol(_))) {
            Some((xid, delivery)) => Broken::Transaction(xid, delivery, error),
            None => Broken::Node(error),
        }
    }
}

pub async fn run(lead: Arc<Lead>, database: Arc<Database>) {
    let head = lead.commits.journal.heads().1.get(&database.name).copied().unwrap_or_default();
    let mut control = database.control.subscribe();
    let reached = head.lsn_since(lead.tenure.first_epoch);
    let mut feed = Feed {
        lead: &lead,
        database: &database,
        journaled: reached,
        reached,
        last_index: lead.commits.journal.last(),
        unconfirmed: VecDeque::new(),
        pace: Pace::new(Instant::now()),
        sequences: Sequences::default(),
        readings_left: 0,
        cautious_until: None,
    };
    let mut breaks = 0;
    loop {
        let _ = control.wait_for(|control| !control.suspended).await;
        let before = feed.reached;
        let outcome = feed.stream().await;
        lead.commits.journal.publish();
        match outcome {
            Ok(()) => {
                database.fencer.close();
                // A stream that has to keep up with a large transaction needs the processor more,
                // and that transaction holds the log back anyway.
                let is_needed_elsewhere =
                    || lead.all_databases().iter().any(|other| other.control.borrow().streams_bulk);
                while timeout(LINGER, control.wait_for(|control| !control.parked)).await.is_err()
                    && is_needed_elsewhere()
                {}
            }
            Err(_) if database.is_suspended() => {}
            Err(Broken::Journal(error)) => {
                if database.blockage.send_replace(Some(lead.commits.journal.block())).is_none() {
                    tracing::error!(
                        "\"{}\" cannot be used until there is room in the data folder: {error}",
                        database.name
                    );
                }
                sleep(20 * RETRY_PAUSE).await;
            }
            // Backups have taken every sender, which is no fault of the lead's.
            Err(Broken::Node(error)) if error.has_code(code::TOO_MANY_CONNECTIONS) => sleep(RETRY_PAUSE).await,
            Err(Broken::Transaction(_, Delivery::Early, _)) => feed.cautious_until = Some(Instant::now() + CAUTION),
            Err(broken) => {
                breaks = if feed.reached > before { 1 } else { breaks + 1 };
                let is_final = match &broken {
                    Broken::Node(error) => breaks >= BREAKS_MAX || error.is_outage(),
                    _ => breaks >= READS_MAX,
                };
                if is_final {
                    match &broken {
                        Broken::Transaction(xid, _, error) => {
                            _ = lead.blame.set(Blame::Commit(*xid, error.to_string()))
                        }
                        Broken::Node(error) if !error.is_disconnect() => _ = lead.blame.set(Blame::Unknown),
                        _ => {}
                    }
                    return lead.lose(&format!("the commits in \"{}\" cannot be read: {broken}", database.name));
                }
                sleep(RETRY_PAUSE * (breaks - 1)).await;
            }
        }
    }
}

struct Feed<'a> {
    lead: &'a Lead,
    database: &'a Arc<Database>,
    /// The end of the last commit that the journal has.
    journaled: Lsn,
    reached: Lsn,
    /// The journal holds none of this database's records after this one.
    last_index: Index,
    /// Points in the stream, each with the index that must be recorded before the slot may go there.
    unconfirmed: VecDeque<(Index, Lsn)>,
    pace: Pace,
    sequences: Sequences,
    readings_left: usize,
    cautious_until: Option<Instant>,
}

impl Feed<'_> {
    /// Streams until the database is parked or suspended, or a time of caution is over.
    async fn stream(&mut self) -> Result<(), Broken> {
        let (commits, database) = (&self.lead.commits, self.database);
        let delivery = self.cautious_until.map_or(Delivery::Early, |_| Delivery::Late);
        let mut stream = Stream::open(&self.lead.node, &database.name, &commits.journal, delivery).await?;
        let mut control = database.control.subscribe();
        let mut ticks = tokio::time::interval(CONFIRM_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut confirmed = Lsn(0);
        loop {
            while let Some(event) = stream.event().await.map_err(|error| Broken::at(&stream, error))? {
                match event {
                    Event::Commit(commit) => self.commit(*commit).await?,
                    Event::Reached(lsn) => self.reached = self.reached.max(lsn),
                }
            }
            if self.pace.take(self.lead.open_transactions.load(Ordering::Relaxed), Instant::now()) {
                commits.journal.publish();
            }
            let (suspended, awaited) = {
                let control = control.borrow_and_update();
                (control.suspended, control.awaited > control.reached)
            };
            if suspended {
                return Ok(());
            }
            let deadline = self.pace.deadline();
            let asks = awaited && !self.publish(self.reached);
            tokio::select! {
                biased;
                _ = ticks.tick() => {
                    database.control.send_modify(|control| {
                        (control.streams_bulk, control.reached) = (stream.has_large_transaction(), self.reached);
                    });
                    // The slot has had the time since the last tick to take what it was told.
                    if self.cautious_until.take_if(|end| *end < Instant::now()).is_some() || confirmed >= stream.opened_at && self.park() {
                        return Ok(());
                    }
                    confirmed = self.confirmable().map_or(confirmed, |lsn| lsn.max(confirmed));
                    stream.confirm(confirmed);
                }
                filled = async { if asks { stream.fill_asking().await } else { stream.fill().await } } => filled?,
                _ = control.changed() => {}
                () = async { sleep_until(deadline.unwrap_or_else(Instant::now)).await }, if deadline.is_some() => {}
            }
        }
    }

    fn park(&self) -> bool {
        self.database.control.send_if_modified(|control| {
            control.parked = control.is_idle() && !control.streams_bulk;
            control.parked
        })
    }

    /// Tells waiting feeds how far this one is, if that is as far as they want.
    fn publish(&self, reached: Lsn) -> bool {
        let mut satisfied = false;
        self.database.control.send_if_modified(|control| {
            satisfied = reached >= control.awaited;
            std::mem::replace(&mut control.reached, reached) < reached
        });
        satisfied
    }

    fn confirmable(&mut self) -> Option<Lsn> {
        self.unconfirmed.pop_back_if(|(index, _)| *index == self.last_index);
        self.unconfirmed.push_back((self.last_index, self.reached));
        let (commits, first_epoch) = (&self.lead.commits, self.lead.tenure.first_epoch);
        let recorded = commits.marks().recorded;
        let (_, lsn) = std::iter::from_fn(|| self.unconfirmed.pop_front_if(|(index, _)| *index <= recorded)).last()?;
        Some(commits.mirrors.everywhere(&self.database.name, first_epoch).map_or(lsn, |mirrored| mirrored.min(lsn)))
    }

    async fn commit(&mut self, commit: Commit) -> Result<(), Broken> {
        let commits = &self.lead.commits;
        let Commit { end, mut record, readings, spool, tokens, changes_schema } = commit;
        self.readings_left = self.readings_left.checked_sub(readings.len()).unwrap_or_else(|| {
            self.database.forget_readings();
            READINGS_KEPT
        });
        record.sequences = self.sequences.newest(readings);
        let is_new = end > self.journaled && !(spool.is_empty() && record.sequences.is_empty());
        let (xid, mut heavy) = (record.xid, false);
        if is_new {
            if !record.operations.is_empty() {
                self.await_other_databases(Lsn(end.0 - 1)).await;
            }
            let position = Position { epoch: self.lead.epoch.load(Ordering::SeqCst), lsn: end };
            let record = Record {
                database: self.database.name.clone(),
                position,
                tenure: self.lead.tenure.id.clone(),
                ..record
            };
            let record = commits.journal.append(record, spool).map_err(Broken::Journal)?;
            self.database.blockage.send_if_modified(|blockage| blockage.take().is_some());
            (self.journaled, self.last_index, heavy) = (end, record.index, record.is_heavy());
            self.pace.add(Instant::now());
            if record.changes_access() {
                self.lead.renew_logins();
            }
            if changes_schema {
                self.database.outdate_catalog();
            }
        }
        self.reached = self.reached.max(end);
        self.database.horizon.store(xid, Ordering::Relaxed);
        for token in tokens {
            commits.arrive(&token, xid, self.last_index, heavy);
        }
        Ok(())
    }

    /// Roles are shared by all databases, so DDL goes into the journal only after everything that
    /// committed before it anywhere. Of two feeds that wait for each other, the earlier goes on.
    async fn await_other_databases(&self, lsn: Lsn) {
        self.lead.commits.journal.publish();
        self.publish(lsn);
        let others = self.lead.all_databases().into_iter().filter(|other| other.name != self.database.name);
        let waits = others.map(async |other| {
            other.control.send_if_modified(|control| {
                let is_further = lsn > control.awaited;
                control.awaited = lsn.max(control.awaited);
                is_further
            });
            let mut control = other.control.subscribe();
            let passed = control.wait_for(|control| control.reached >= lsn || control.parked || control.suspended);
            other.closed.run_until_cancelled(async { drop(passed.await) }).await;
        });
        futures_util::future::join_all(waits).await;
    }
}
