//! The named consumers, as the proxy runs their managers and shows them to admins.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep};

use super::filter::{self, Filter};
use super::live::Live;
use super::sink::Sink;
use super::snapshot::{OnLead, Request, Taken};
use super::state::{Folder, Lock, Resend, State};
use super::worker::{Gap, Surroundings, Worker};
use super::{Disabled, Manager, Result, stream};
use crate::cluster::history::Kind;
use crate::cluster::{Cluster, CommandError};
use crate::config::{self, Beginning};
use crate::journal::record::{ManagerEvent, ManagerRecord, Record};
use crate::journal::{self, Cursor};
use crate::position::Index;

/// A panic on a thread of this name ends only that thread's work.
pub(crate) const THREAD_NAME: &str = "cdc";
const NAME_CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// A manager with fewer records than this before it lets more gather, so that it does not wake for each batch.
const GATHERED_MAX: Index = 100;
const GATHERING_TIME: Duration = Duration::from_millis(10);
const HAND_OVER_PATIENCE: Duration = Duration::from_secs(60);

pub(crate) struct Consumers {
    cluster: Arc<Cluster>,
    all: BTreeMap<String, Arc<Consumer>>,
}

struct Consumer {
    cluster: Arc<Cluster>,
    settings: config::Consumer,
    folder: Folder,
    is_enabled: bool,
    /// Locked by the thread that runs it.
    manager: Mutex<Box<dyn Manager>>,
    thread: Mutex<Option<JoinHandle<()>>>,
    is_active: AtomicBool,
    is_stopping: Arc<AtomicBool>,
    failure: Mutex<Option<String>>,
    /// Why its sink or its snapshot has had to try again since its last commit.
    setback: Arc<Mutex<Option<String>>>,
    /// A database or a table in its settings that does not exist.
    unknown_name: Mutex<Option<String>>,
}

/// One consumer, as the admin port shows it.
#[derive(Serialize, Deserialize, schemars::JsonSchema)]
pub(crate) struct Status {
    pub name: String,
    /// "manager", "utility" or "nobody".
    pub worker: String,
    pub position: Option<String>,
    /// How many of the journal's records it has yet to commit.
    pub behind: u64,
    pub snapshot_pending: bool,
    pub error: Option<String>,
}

struct Inside<'a> {
    consumer: &'a Consumer,
    live: Live,
}

pub(super) fn spawn_thread(run: impl FnOnce() + Send + 'static) -> std::io::Result<JoinHandle<()>> {
    std::thread::Builder::new().name(THREAD_NAME.into()).spawn(run)
}

impl Consumers {
    /// Sets new consumers up, before anything can commit, and starts the managers.
    pub fn start(cluster: &Arc<Cluster>, mut managers: BTreeMap<String, Box<dyn Manager>>) -> Result<Arc<Consumers>> {
        let mut all = BTreeMap::new();
        managers.keys().try_for_each(|name| cluster.config.consumer(name).map(drop).map_err(anyhow::Error::msg))?;
        for settings in &cluster.config.consumers {
            let folder = Folder::new(&cluster.config.data_dir, &settings.name);
            let is_stopping = Arc::new(AtomicBool::new(false));
            let setback = Arc::new(Mutex::new(None));
            let (interrupt, noted) = (is_stopping.clone(), setback.clone());
            let gives_up = move |cause: &str| {
                *noted.lock() = Some(format!("its webhook takes no events: {cause}"));
                interrupt.load(Ordering::Relaxed)
            };
            let manager = managers.remove(&settings.name).unwrap_or_else(|| match settings.in_proxy {
                true => Box::new(Sink::new(settings, Arc::new(gives_up))),
                false => Box::new(Disabled),
            });
            let consumer = Arc::new(Consumer {
                cluster: cluster.clone(),
                settings: settings.clone(),
                folder,
                is_enabled: manager.is_enabled(),
                manager: Mutex::new(manager),
                thread: Mutex::new(None),
                is_active: AtomicBool::new(false),
                is_stopping,
                failure: Mutex::new(None),
                setback,
                unknown_name: Mutex::new(None),
            });
            // A utility that has the work keeps it, until an admin hands it back.
            let is_ours = consumer.is_enabled && !consumer.folder.is_locked(Lock::Work);
            let outcome = consumer.set_up().and_then(|()| if is_ours { consumer.start() } else { Ok(()) });
            if !is_ours || outcome.is_err() {
                consumer.note(ManagerEvent::Stop);
            }
            outcome.unwrap_or_else(|error| consumer.fail(&error));
            tokio::spawn(consumer.clone().check_names());
            all.insert(settings.name.clone(), consumer);
        }
        Ok(Arc::new(Consumers { cluster: cluster.clone(), all }))
    }

    /// Lets the managers commit and write their stop records.
    pub async fn stop(&self) {
        self.all.values().for_each(|consumer| consumer.is_stopping.store(true, Ordering::Relaxed));
        let deadline = Instant::now() + self.cluster.timeouts().drain;
        while self.all.values().any(|consumer| consumer.is_running()) && Instant::now() < deadline {
            sleep(Duration::from_millis(5)).await;
        }
        self.all
            .values()
            .filter(|consumer| consumer.is_running())
            .for_each(|consumer| consumer.note(ManagerEvent::Stop));
        self.cluster.commits.journal.publish();
        self.cluster.commits.journal.await_flushed(self.cluster.commits.journal.last()).await;
    }

    fn get(&self, name: &str) -> Result<&Arc<Consumer>, CommandError> {
        self.cluster.config.consumer(name).map(|_| &self.all[name]).map_err(CommandError::NotFound)
    }

    pub fn statuses(&self) -> Vec<Status> {
        self.all.values().map(|consumer| consumer.status()).collect()
    }

    /// Has the manager take the work, from the utility or after a failure.
    pub async fn hand_back(&self, name: &str) -> Result<(), CommandError> {
        let consumer = self.get(name)?;
        let refusal =
            |why: String| CommandError::Conflict(format!("the consumer {name} cannot go to its manager: {why}"));
        if !consumer.is_enabled {
            return Err(refusal("it has none. Set in_proxy = true for it, and restart the proxy".into()));
        }
        consumer.start().map_err(|error| refusal(error.to_string()))?;
        let deadline = Instant::now() + HAND_OVER_PATIENCE;
        while !consumer.is_active.load(Ordering::SeqCst) {
            match consumer.failure.lock().clone() {
                Some(failure) => return Err(refusal(failure)),
                None if Instant::now() > deadline => {
                    return Err(refusal("the utility has not let go yet. Stop it".into()));
                }
                None => {}
            }
            sleep(Duration::from_millis(5)).await;
        }
        Ok(())
    }

    /// Has tables sent whole again. With no database that is everything, which also gets a consumer over a gap.
    pub async fn resend(&self, name: &str, database: Option<String>, tables: Vec<String>) -> Result<(), CommandError> {
        let consumer = self.get(name)?;
        let only = Some(&consumer.settings.databases)
            .filter(|all| all.len() == 1 && !tables.is_empty())
            .map(|all| all[0].clone());
        let database = database.or(only);
        stream::check_names(&self.cluster, database.as_deref(), &tables).await?;
        if database.as_ref().is_some_and(|database| !Filter::of(&consumer.settings).wants_database(database)) {
            return Err(CommandError::Invalid(format!("the consumer {name} does not follow that database")));
        }
        let is_unwanted = |name: &&String| {
            let qualified = if name.contains('.') { name.to_string() } else { format!("public.{name}") };
            !name.ends_with('*') && !filter::matches_any(&consumer.settings.tables, &qualified)
        };
        if let Some(table) = tables.iter().find(is_unwanted) {
            return Err(CommandError::Invalid(format!("the consumer {name} does not follow the table {table:?}")));
        }
        let resend = Resend { database, tables, after: self.cluster.commits.journal.heads() };
        self.cluster.commits.journaled(resend.after.0).await;
        let folder = consumer.folder.clone();
        let stored = tokio::task::spawn_blocking(move || folder.request(&resend))
            .await
            .unwrap_or_else(|error| Err(error.into()));
        stored
            .and_then(|()| {
                if consumer.is_enabled && !consumer.folder.is_locked(Lock::Work) { consumer.start() } else { Ok(()) }
            })
            .map_err(|error| CommandError::Conflict(format!("{error:#}")))
    }
}

impl Consumer {
    fn set_up(&self) -> Result {
        let (journal, start) = (&self.cluster.commits.journal, self.settings.start);
        let (last, heads) = journal.heads();
        match self.folder.load()? {
            // After a takeover it can be further on than the journal, and gets those commits again.
            Some(state) if state.index > last => return self.folder.save(&State { index: last, heads, ..state }),
            Some(_) => return Ok(()),
            // A proxy that has never mirrored cannot tell a new consumer from one that has missed changes.
            None if self.cluster.has_inherited && heads.is_empty() => {
                return self.folder.save(&State { has_begun: true, ..State::default() });
            }
            None => {}
        }
        let (index, heads) =
            if start == Beginning::Earliest { journal::start(journal.folder())? } else { (last, heads) };
        self.folder.save(&State {
            journal: journal.id.clone(),
            index,
            heads,
            needs_all: start == Beginning::Snapshot,
            ..State::default()
        })
    }

    /// Shows a name that matches nothing, until it does. It may be mistyped, or not be made yet.
    async fn check_names(self: Arc<Self>) {
        let (cluster, config::Consumer { databases, tables, .. }) = (&self.cluster, &self.settings);
        while cluster.lead(NAME_CHECK_INTERVAL).await.is_none() {}
        loop {
            let (all, mut existing) = (cluster.databases(), Vec::new());
            for database in
                all.iter().filter(|name| !tables.is_empty() && (databases.is_empty() || databases.contains(name)))
            {
                existing.extend(cluster.tables(database).await.unwrap_or_default());
            }
            let table = tables.iter().find(|pattern| !existing.iter().any(|name| filter::matches(pattern, name)));
            let unknown = databases
                .iter()
                .find(|name| !all.contains(name))
                .map(|name| ("database", name))
                .or(table.map(|name| ("table", name)));
            *self.unknown_name.lock() = unknown.map(|(kind, name)| {
                let other = if kind == "table" { " or has its rows in partitions, which must be named" } else { "" };
                format!("its settings name the {kind} {name:?}, which does not exist{other}")
            });
            if unknown.is_none() {
                return;
            }
            sleep(NAME_CHECK_INTERVAL).await;
        }
    }

    fn fail(&self, error: &anyhow::Error) {
        let name = &self.settings.name;
        self.cluster.history.record(Kind::Consumer, None, format!("the consumer {name} has stopped: {error:#}"));
        metrics::counter!("lockstep_consumer_failures_total", "consumer" => name.clone()).increment(1);
        *self.failure.lock() = Some(format!("{error:#}"));
    }

    fn is_running(&self) -> bool {
        self.thread.lock().as_ref().is_some_and(|thread| !thread.is_finished())
    }

    fn start(self: &Arc<Self>) -> Result {
        let mut thread = self.thread.lock();
        if thread.as_ref().is_none_or(JoinHandle::is_finished) {
            // The claim is in place before any utility can see a lock that is free.
            let (consumer, runtime, claim) = (self.clone(), Handle::current(), self.folder.try_lock(Lock::Claim)?);
            *self.failure.lock() = None;
            *thread = Some(spawn_thread(move || consumer.manage(runtime, claim))?);
        }
        Ok(())
    }

    fn manage(&self, runtime: Handle, claim: Option<std::fs::File>) {
        let (name, journal) = (&self.settings.name, &self.cluster.commits.journal);
        let mut lock = None;
        let work = || {
            while lock.is_none() && !self.is_stopping.load(Ordering::Relaxed) {
                lock = self.folder.try_lock(Lock::Work)?;
            }
            ensure!(lock.is_some(), "the proxy stopped before the utility let go");
            self.note(ManagerEvent::Start);
            drop(claim);
            let state = State { is_managed: true, ..self.folder.load()?.context("its position is gone")? };
            let (manager, surroundings) = (
                &mut **self.manager.lock(),
                &mut Inside { consumer: self, live: Live::new(self.cluster.clone(), runtime) },
            );
            let filter = Filter::of(&self.settings);
            Worker {
                name,
                folder: &self.folder,
                journal: journal.folder(),
                filter,
                manager,
                surroundings,
                state,
                missed_up_to: journal.last(),
            }
            .run()
        };
        let outcome = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(anyhow!("its manager has panicked")));
        outcome.unwrap_or_else(|error| self.fail(&error));
        if let (Some(_), Ok(Some(state))) = (&lock, self.folder.load()) {
            let _ = self.folder.save(&State { is_managed: false, ..state });
        }
        self.is_active.store(false, Ordering::SeqCst);
        self.note(ManagerEvent::Stop);
    }

    /// Writes a manager record. On a full disk it is left out: the consumer's own state says as much.
    fn note(&self, event: ManagerEvent) {
        let (journal, consumer) = (&self.cluster.commits.journal, self.settings.name.clone());
        if journal
            .append(Record { manager: Some(ManagerRecord { consumer, event }), ..Record::default() }, journal.spool())
            .is_ok()
        {
            journal.publish();
        }
    }

    fn status(&self) -> Status {
        let (journal, name) = (&self.cluster.commits.journal, self.settings.name.clone());
        let (state, damage) = self.folder.load().map_or_else(
            |error| (State::default(), Some(error.to_string())),
            |state| (state.unwrap_or_default(), None),
        );
        let has_requests = self.folder.requests().is_ok_and(|requests| !requests.is_empty());
        let has_gap =
            state.journal == journal.id && Cursor::after(journal, state.index).index() > state.index && !has_requests;
        let gap = has_gap.then(|| {
            Gap { consumer: name.clone(), why: "it fell further behind than journal.max_size holds".into() }.to_string()
        });
        let worker = match self.is_active.load(Ordering::SeqCst) {
            true => "manager",
            false if self.folder.is_locked(Lock::Utility) => "utility",
            false => "nobody",
        };
        Status {
            name,
            worker: worker.into(),
            position: state.position.map(|position| position.to_string()),
            behind: journal.last_commit().saturating_sub(state.index),
            snapshot_pending: state.needs_all || !state.pending.is_empty() || has_requests,
            error: damage
                .or(gap)
                .or(self.failure.lock().clone().or(self.setback.lock().clone()).filter(|_| worker != "utility"))
                .or(self.unknown_name.lock().clone()),
        }
    }
}

impl Surroundings for Inside<'_> {
    fn read(&mut self, index: Index) -> Result<Vec<Arc<Record>>, journal::Error> {
        if self.live.cluster.commits.flushed() < index + GATHERED_MAX {
            std::thread::sleep(GATHERING_TIME);
        }
        self.live.read(index)
    }

    fn databases(&self) -> Result<(Vec<String>, Index)> {
        self.live.runtime.block_on(self.live.cluster.lead(Duration::from_secs(1))).context("no node leads")?;
        let (index, heads) = self.live.cluster.commits.journal.heads();
        Ok((heads.into_keys().collect(), index))
    }

    fn snapshot(&self, request: Request) -> Result<Box<dyn Taken>> {
        Ok(Box::new(self.live.runtime.block_on(OnLead::take(&self.live.cluster, request))?))
    }

    fn committed(&self, state: &State) -> Result {
        self.consumer.is_active.store(true, Ordering::SeqCst);
        *self.consumer.setback.lock() = None;
        self.consumer.note(ManagerEvent::Commit { index: state.index, position: state.position });
        Ok(())
    }

    fn set_back(&self, cause: &anyhow::Error) {
        *self.consumer.setback.lock() = Some(format!("its snapshot starts again: {cause:#}"));
    }

    fn must_yield(&self) -> bool {
        self.consumer.is_stopping.load(Ordering::Relaxed)
    }
}
