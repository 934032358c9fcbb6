//! `lockstep cdc run`: delivers a consumer's changes from the journal's files, while no manager does.
//!
//! It needs the running proxy only for snapshots.

use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};

use super::Result;
use super::filter::Filter;
use super::sink::Sink;
use super::snapshot::{Request, Taken};
use super::state::{Folder, Lock, State};
use super::worker::{Surroundings, Worker};
use crate::config::Config;
use crate::journal::record::{ManagerEvent, Record};
use crate::journal::{self, Tail};
use crate::position::Index;

const POLL_INTERVAL: Duration = Duration::from_millis(4);
const FOLLOW_INTERVAL: Duration = Duration::from_millis(50);
const SET_UP_PATIENCE: Duration = Duration::from_secs(10);

/// The running proxy, as the utility reaches it.
pub(crate) trait Proxy {
    /// The index that a snapshot stands at, and its events.
    fn snapshot(&self, request: &Request) -> Result<(Index, Box<dyn Read>)>;
}

struct Files<'a> {
    journal: &'a Path,
    /// The reader, and the index that it stands after.
    tail: Option<(Tail, Index)>,
    /// A standby could take over without the journal's last records.
    has_standbys: bool,
    proxy: &'a dyn Proxy,
    interrupt: Arc<dyn Fn() -> bool + Send + Sync>,
}

struct Download(Index, Box<dyn Read>);

/// Runs until `is_stopping` is set.
pub(crate) fn run(config: &Config, name: &str, proxy: &dyn Proxy, is_stopping: Arc<AtomicBool>) -> Result {
    let consumer = config.consumer(name).map_err(anyhow::Error::msg)?;
    let (folder, journal) = (Folder::new(&config.data_dir, name), config.data_dir.join(journal::FOLDER));
    let load = || {
        folder.load()?.context("the proxy has not set this consumer up yet: restart the proxy with this configuration")
    };
    // A proxy that was started at the same moment needs a little longer.
    let deadline = Instant::now() + SET_UP_PATIENCE;
    while folder.load()?.is_none() && Instant::now() < deadline && !is_stopping.load(Ordering::Relaxed) {
        sleep(FOLLOW_INTERVAL);
    }
    load()?;
    let _alone = folder
        .try_lock(Lock::Utility)?
        .with_context(|| format!("another \"lockstep cdc run\" is running for the consumer {name}"))?;
    let (stop, claims, own) = (is_stopping.clone(), folder.clone(), journal.clone());
    let interrupt = Arc::new(move || stop.load(Ordering::Relaxed) || claims.is_locked(Lock::Claim) || is_copy(&own));

    while await_stop_record(name, &journal, &load, &is_stopping)? {
        let Some(_work) = (!interrupt()).then(|| folder.try_lock(Lock::Work)).transpose()?.flatten() else {
            sleep(FOLLOW_INTERVAL);
            continue;
        };
        let state = State { is_managed: false, ..load()? };
        tracing::info!("delivering for the consumer {name}");
        let gives_up = interrupt.clone();
        let (manager, surroundings) = (
            &mut Sink::new(consumer, Arc::new(move |_| gives_up())),
            &mut Files {
                journal: &journal,
                tail: None,
                has_standbys: config.etcd.is_some(),
                proxy,
                interrupt: interrupt.clone(),
            },
        );
        let mut worker = Worker {
            name,
            folder: &folder,
            journal: &journal,
            filter: Filter::of(consumer),
            manager,
            surroundings,
            state,
            missed_up_to: 0,
        };
        worker.run().or_else(|error| {
            if interrupt() { Ok(()) } else { Err(error.context(format!("the consumer {name} has stopped"))) }
        })?;
    }
    Ok(())
}

/// Whether the proxy is a standby, and the work is another host's.
fn is_copy(journal: &Path) -> bool {
    journal::Lineage::load(journal).is_ok_and(|lineage| lineage.is_some_and(|lineage| lineage.is_copy))
}

/// Follows a manager's records until the last of them is a stop. Says `false` if the utility stops first.
fn await_stop_record(
    name: &str,
    journal: &Path,
    load: &dyn Fn() -> Result<State>,
    is_stopping: &AtomicBool,
) -> Result<bool> {
    let state = load()?;
    let (mut tail, mut is_managed, mut has_told) = (Tail::after(journal, state.index), state.is_managed, false);
    while !is_stopping.load(Ordering::Relaxed) {
        if is_copy(journal) {
            sleep(FOLLOW_INTERVAL);
            return Ok(true);
        }
        let records = match tail.read() {
            // The worker will say so, if there is a gap and no manager.
            Err(journal::Error::Trimmed(_)) => {
                (tail, is_managed) = (Tail::after(journal, journal::start(journal)?.0), load()?.is_managed);
                continue;
            }
            records => records?,
        };
        let own = records.iter().filter_map(|record| record.manager.as_ref()).rfind(|note| note.consumer == name);
        is_managed = own.map_or(is_managed, |note| note.event != ManagerEvent::Stop);
        match (records.is_empty(), is_managed) {
            (false, _) => {}
            (true, false) => return Ok(true),
            (true, true) => {
                if !std::mem::replace(&mut has_told, true) {
                    tracing::info!("the proxy's manager has the consumer {name}: following its records");
                }
                sleep(FOLLOW_INTERVAL);
            }
        }
    }
    Ok(false)
}

impl Surroundings for Files<'_> {
    fn read(&mut self, index: Index) -> Result<Vec<Arc<Record>>, journal::Error> {
        self.tail.take_if(|(_, at)| *at != index);
        let (tail, at) = self.tail.get_or_insert_with(|| (Tail::after(self.journal, index), index));
        let records = tail.read()?;
        *at += records.len() as Index;
        if records.is_empty() {
            sleep(POLL_INTERVAL);
        }
        while self.has_standbys && !records.is_empty() && journal::safe(self.journal) < *at {
            if (self.interrupt)() {
                return Ok(Vec::new());
            }
            sleep(POLL_INTERVAL);
        }
        Ok(records.into_iter().map(Arc::new).collect())
    }

    fn databases(&self) -> Result<(Vec<String>, Index)> {
        let (index, heads) = journal::heads_after(self.journal, Index::MAX)?;
        Ok((heads.into_keys().collect(), index))
    }

    fn snapshot(&self, request: Request) -> Result<Box<dyn Taken>> {
        self.proxy.snapshot(&request).map(|(index, events)| Box::new(Download(index, events)) as _)
    }

    fn must_yield(&self) -> bool {
        (self.interrupt)()
    }
}

impl Taken for Download {
    fn index(&self) -> Index {
        self.0
    }

    fn write(self: Box<Self>, out: &mut dyn Write) -> Result {
        copy_events(self.1, out)
    }
}

/// Copies a stream of events from the admin port. It fails at the line with which that reports an error.
pub(crate) fn copy_events(stream: impl Read, out: &mut dyn Write) -> Result {
    let (mut lines, mut line) = (BufReader::with_capacity(64 * 1024, stream), Vec::new());
    while lines.read_until(b'\n', &mut line)? > 0 {
        ensure!(
            !line.starts_with(b"{\"error\":"),
            "{}",
            serde_json::from_slice::<serde_json::Value>(&line)?["error"].as_str().unwrap_or_default()
        );
        out.write_all(&line)?;
        line.clear();
        if lines.buffer().is_empty() {
            out.flush()?;
        }
    }
    Ok(())
}
