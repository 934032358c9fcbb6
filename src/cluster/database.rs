//! One database on the lead: its fence, the commits under way in it, and what is known of its catalog.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use super::commits::{Arrival, Commits, Token};
use super::feed::Control;
use super::known::Known;
use super::lead::Lead;
use crate::journal::Blockage;
use crate::node::catalog;
use crate::node::{self, Lazy, Node, slots};

use crate::position::Index;
use crate::wire::backend::code;

/// A reader waits this long for the commits under way before it takes a fence instead.
const FLIGHT_PATIENCE: Duration = Duration::from_millis(5);
/// The catalog is read again once no DDL has committed for this long, or for a few times as long
/// as the last reading took.
const CATALOG_QUIET: Duration = Duration::from_millis(20);
const SWEEP_ATTEMPTS: u32 = 60;

pub struct Database {
    pub name: String,
    /// The OID of `lockstep.ticket`.
    pub ticket_function: u32,
    pub(super) node: Node,
    pub(super) commits: Arc<Commits>,
    pub(super) control: watch::Sender<Control>,
    /// Held while one of its commits does not fit on the journal's disk.
    pub(super) blockage: watch::Sender<Option<Blockage>>,
    /// It was dropped or renamed, or its lead has stopped.
    pub(super) closed: CancellationToken,
    /// A transaction id that is older than any assigned from now on.
    pub(super) horizon: AtomicU32,
    /// One that is older than any which was running when the stream was last confirmed.
    pub(super) first_horizon: u32,
    pub(super) fencer: Lazy,
    fences_begun: AtomicU64,
    /// The number and the arrival of the last fence. Whoever holds the lock is making the next.
    last_fence: tokio::sync::Mutex<Option<(u64, Arrival)>>,
    sweeping: tokio::sync::Mutex<()>,
    flights: Mutex<Flights>,
    flight_count: AtomicUsize,
    landed: Notify,
    known: ArcSwap<Known>,
    /// Counts the commits that changed the schema.
    schema_changes: watch::Sender<u64>,
    refreshing: AtomicBool,
}

#[derive(Default)]
struct Flights {
    next: u64,
    /// When each began, and how far the journal was flushed then.
    since: BTreeMap<u64, (Instant, Index)>,
}

/// Keeps a database's stream open.
pub struct Lease(Arc<Database>);

/// A commit that may become visible on the lead before the journal has it.
pub struct Flight {
    database: Arc<Database>,
    number: u64,
}

impl Database {
    pub(super) async fn open(lead: &Lead, name: &str) -> node::Result<Arc<Database>> {
        let fencer = Lazy::new(&lead.node, name);
        let sql = format!(
            "SELECT 'lockstep.ticket'::regproc::oid, catalog_xmin FROM pg_replication_slots WHERE slot_name = {}",
            slots::NAME
        );
        let row = fencer
            .query(&sql, &[])
            .await?
            .pop()
            .ok_or_else(|| node::Error::Unfit(format!("its replication slot for \"{name}\" is gone")))?;
        Ok(Arc::new(Database {
            name: name.into(),
            ticket_function: row.parse(0)?,
            node: lead.node.clone(),
            commits: lead.commits.clone(),
            control: watch::Sender::default(),
            blockage: watch::Sender::default(),
            closed: lead.stopped.child_token(),
            horizon: AtomicU32::new(row.parse(1)?),
            first_horizon: row.parse(1)?,
            fencer,
            fences_begun: AtomicU64::new(0),
            last_fence: tokio::sync::Mutex::new(None),
            sweeping: tokio::sync::Mutex::new(()),
            flights: Mutex::default(),
            flight_count: AtomicUsize::new(0),
            landed: Notify::new(),
            known: ArcSwap::default(),
            schema_changes: watch::Sender::new(0),
            refreshing: AtomicBool::new(false),
        }))
    }

    pub fn lease(self: &Arc<Self>) -> Lease {
        self.control.send_modify(Control::add_user);
        Lease(self.clone())
    }

    pub(super) fn is_suspended(&self) -> bool {
        self.control.borrow().suspended
    }

    pub fn is_closed(&self) -> bool {
        self.closed.is_cancelled()
    }

    pub fn horizon(&self) -> u32 {
        self.horizon.load(Ordering::Relaxed)
    }

    /// Runs `work` unless the database is closed first, or its commits cannot be journaled.
    pub async fn while_open<T>(&self, work: impl Future<Output = node::Result<T>>) -> node::Result<T> {
        let mut blockage = self.blockage.subscribe();
        tokio::select! {
            biased;
            outcome = work => outcome,
            () = self.closed.cancelled() => Err(node::Error::Unfit(format!("the database \"{}\" is gone", self.name))),
            _ = blockage.wait_for(Option::is_some) => Err(node::Error::Unfit("the disk of Lockstep's journal is full".into())),
        }
    }

    /// Waits until everything that has committed in this database is written to the journal.
    /// Callers that come at the same time share one marker.
    pub async fn fence(self: &Arc<Self>) -> node::Result<Arrival> {
        let _lease = self.lease();
        let wanted = self.fences_begun.load(Ordering::SeqCst) + 1;
        self.while_open(async {
            let mut last = self.last_fence.lock().await;
            if let Some((_, arrival)) = last.filter(|&(number, _)| number >= wanted) {
                return Ok(arrival);
            }
            let _ = self.control.subscribe().wait_for(|control| !control.suspended).await;
            let number = self.fences_begun.fetch_add(1, Ordering::SeqCst) + 1;
            let mut ticket = self.commits.expect(Token::new());
            self.fencer
                .query("SELECT pg_logical_emit_message(true, 'lockstep', $1::text)", &[&ticket.token.to_string()])
                .await?;
            metrics::counter!("lockstep_fences_total").increment(1);
            Ok(last.insert((number, ticket.arrival().await)).1)
        })
        .await
    }

    /// A fence that also records what has changed without a trace since the transaction `horizon`.
    pub async fn sweep(self: &Arc<Self>, horizon: u32) -> node::Result<Arrival> {
        metrics::counter!("lockstep_sweeps_total").increment(1);
        self.while_open(async {
            let _alone = self.sweeping.lock().await;
            let mut connection = self.node.connect(&self.name).await?;
            let mut attempts = 1..SWEEP_ATTEMPTS;
            loop {
                match connection.query("SELECT lockstep.sweep($1)", &[&horizon.to_string()]).await {
                    Err(error) if error.has_code(code::LOCK_NOT_AVAILABLE) && attempts.next().is_some() => {}
                    outcome => return outcome,
                }
            }
        })
        .await?;
        self.fence().await
    }

    /// Has `lockstep.readings` emptied in the background. If it is in use for long, the next call does it.
    pub(super) fn forget_readings(self: &Arc<Self>) {
        let database = self.clone();
        tokio::spawn(self.closed.clone().run_until_cancelled_owned(async move {
            if let Err(error) = database.fencer.query("SELECT lockstep.forget_readings()", &[]).await {
                tracing::debug!("cannot empty lockstep.readings in \"{}\" now: {error}", database.name);
            }
        }));
    }

    /// Announces a commit. This must come before the commit is sent to the lead.
    pub fn take_off(self: &Arc<Self>) -> Flight {
        let mut flights = self.flights.lock();
        let number = flights.next;
        flights.next += 1;
        flights.since.insert(number, (Instant::now(), self.commits.flushed()));
        self.flight_count.fetch_add(1, Ordering::SeqCst);
        Flight { database: self.clone(), number }
    }

    /// A snapshot that is taken from now on shows all of this database's records up to here.
    pub(super) fn visible_up_to(&self) -> Index {
        let last = self.commits.journal.last();
        self.flights.lock().since.first_key_value().map_or(last, |(_, &(_, index))| index)
    }

    /// Whether any commit is under way, which a reader could have seen.
    pub fn has_flights(&self) -> bool {
        self.flight_count.load(Ordering::SeqCst) > 0
    }

    /// Waits until every commit that is visible now is safe in the journal.
    ///
    /// A commit that has been announced may be waiting for a lock, even for the caller's, so this
    /// waits for those only briefly.
    pub async fn await_visible(self: &Arc<Self>) -> node::Result<()> {
        let newest = self.flights.lock().next;
        loop {
            let landed = self.landed.notified();
            let oldest = self
                .flights
                .lock()
                .since
                .first_key_value()
                .filter(|&(&number, _)| number < newest)
                .map(|(_, &(since, _))| since);
            let Some(since) = oldest else { return Ok(()) };
            if since.elapsed() >= FLIGHT_PATIENCE || timeout_at(since + FLIGHT_PATIENCE, landed).await.is_err() {
                let arrival = self.fence().await?;
                self.commits.journaled(arrival.index).await;
                return Ok(());
            }
        }
    }

    /// The catalog as last read. If DDL has outdated it, a new reading is on its way.
    pub fn known(self: &Arc<Self>) -> Arc<Known> {
        let known = self.known.load_full();
        if !known.is_current() && !self.refreshing.swap(true, Ordering::SeqCst) {
            tokio::spawn(self.closed.clone().run_until_cancelled_owned(self.clone().refresh()));
        }
        known
    }

    /// The catalog as last read, without a new reading.
    pub fn last_known(&self) -> Arc<Known> {
        self.known.load_full()
    }

    /// Waits, up to `patience`, until the catalog has been read once.
    pub async fn first_known(self: &Arc<Self>, patience: Duration) {
        if self.last_known().catalog.is_empty() {
            self.current_known(patience).await;
        }
    }

    /// A catalog that is current, or the last one if that takes longer than `patience`.
    pub async fn current_known(self: &Arc<Self>, patience: Duration) -> Arc<Known> {
        let deadline = Instant::now() + patience;
        while !self.known().is_current() && Instant::now() < deadline && !self.closed.is_cancelled() {
            sleep(Duration::from_millis(2)).await;
        }
        self.known()
    }

    pub(super) fn outdate_catalog(&self) {
        self.schema_changes.send_modify(|count| {
            *count += 1;
            self.known.load().outdate();
        });
    }

    async fn refresh(self: Arc<Self>) {
        let mut changes = self.schema_changes.subscribe();
        let mut quiet = if *changes.borrow() == 0 { Duration::ZERO } else { CATALOG_QUIET };
        loop {
            while timeout(quiet, changes.changed()).await.is_ok() {}
            let _ = self.control.subscribe().wait_for(|control| !control.suspended).await;
            let (read_after, started) = (*changes.borrow_and_update(), Instant::now());
            match catalog::load(&self.node, &self.name).await {
                Ok((catalog, types)) => {
                    // The borrow keeps a change from slipping between the comparison and the store.
                    let count = changes.borrow();
                    let current = *count == read_after;
                    self.known.store(Known::new(catalog, types, current));
                    if current {
                        return self.refreshing.store(false, Ordering::SeqCst);
                    }
                }
                Err(error) => tracing::debug!("cannot read the catalog of \"{}\" yet: {error}", self.name),
            }
            quiet = CATALOG_QUIET.max(3 * started.elapsed());
        }
    }
}

impl Deref for Lease {
    type Target = Arc<Database>;

    fn deref(&self) -> &Arc<Database> {
        &self.0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.control.send_modify(Control::remove_user);
    }
}

impl Flight {
    /// Keeps readers waiting for a commit that its session no longer waits for, until it is safe.
    pub fn abandon(self) {
        tokio::spawn(async move {
            while !self.database.closed.is_cancelled() {
                match self.database.fence().await {
                    Ok(arrival) => return self.database.commits.journaled(arrival.index).await,
                    Err(_) => sleep(Duration::from_millis(100)).await,
                }
            }
        });
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        let mut flights = self.database.flights.lock();
        flights.since.remove(&self.number);
        self.database.flight_count.fetch_sub(1, Ordering::SeqCst);
        if flights.since.first_key_value().is_none_or(|(&oldest, _)| oldest > self.number) {
            self.database.landed.notify_waiters();
        }
    }
}
