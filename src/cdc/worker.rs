//! Delivers one consumer's changes to a manager, and moves its position. The proxy and the utility
//! both run this, each in surroundings of its own.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};

use super::filter::{Filter, Pending};
use super::snapshot::{Request, Taken};
use super::state::{Folder, Resend, State};
use super::{Manager, Record, Result};
use crate::journal;
use crate::journal::record::{self, DatabaseChange, Heads, Verb};
use crate::position::{Index, Lsn};

const COMMIT_INTERVAL: Duration = Duration::from_millis(500);
const SNAPSHOT_RETRY_PAUSE: Duration = Duration::from_millis(500);

/// Where a worker gets its records and its snapshots.
pub trait Surroundings {
    /// The durable records after `index`. It waits briefly if there are none.
    fn read(&mut self, index: Index) -> Result<Vec<Arc<record::Record>>, journal::Error>;
    /// The databases as of the record with this index.
    fn databases(&self) -> Result<(Vec<String>, Index)>;
    fn snapshot(&self, request: Request) -> Result<Box<dyn Taken>>;
    /// Is told of each state that has been stored.
    fn committed(&self, _state: &State) -> Result {
        Ok(())
    }
    /// Is told why a snapshot has to start again.
    fn set_back(&self, _cause: &anyhow::Error) {}
    /// Whether the work should end.
    fn must_yield(&self) -> bool;
}

/// Changes that a consumer has not had are no longer in the journal.
#[derive(Debug, thiserror::Error)]
#[error("there is a gap in its changes: {why}. Run \"lockstep cdc resend {consumer}\" to go on with a snapshot")]
pub struct Gap {
    pub consumer: String,
    pub why: String,
}

pub struct Worker<'a> {
    pub name: &'a str,
    pub folder: &'a Folder,
    pub journal: &'a Path,
    pub filter: Filter,
    pub manager: &'a mut dyn Manager,
    pub surroundings: &'a mut dyn Surroundings,
    pub state: State,
    /// Records up to here were written before it started.
    pub missed_up_to: Index,
}

/// Passes a snapshot on, and tells the manager's failures from the snapshot's.
struct Relay<'a> {
    manager: &'a mut dyn Manager,
    surroundings: &'a dyn Surroundings,
    failure: Option<anyhow::Error>,
}

impl std::io::Write for Relay<'_> {
    fn write(&mut self, events: &[u8]) -> std::io::Result<usize> {
        self.failure = self.manager.collect_snapshot(events).err();
        if self.failure.is_none() && !self.surroundings.must_yield() {
            Ok(events.len())
        } else {
            Err(std::io::ErrorKind::BrokenPipe.into())
        }
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

impl Worker<'_> {
    /// Works until its surroundings want it to yield, and commits then.
    pub fn run(&mut self) -> Result {
        let journal = journal::id(self.journal)?;
        if self.state.journal != journal {
            (self.state.index, self.state.beyond_gap) = (0, None);
        }
        self.manager.resume(self.state.mark.as_deref())?;
        self.take_requests()?;
        if self.state.journal != journal {
            self.gap("the journal that it was following is gone".into())?;
            self.state.journal = journal;
        }
        self.commit()?;
        let (mut committed_at, mut is_dirty) = (Instant::now(), false);
        while !self.surroundings.must_yield() {
            if self.state.needs_all || !self.state.pending.is_empty() {
                self.send_snapshot()?;
                continue;
            }
            is_dirty |= self.deliver(Index::MAX)?;
            if committed_at.elapsed() >= COMMIT_INTERVAL {
                self.take_requests()?;
                if std::mem::take(&mut is_dirty) {
                    self.commit()?;
                }
                committed_at = Instant::now();
            }
        }
        self.commit()
    }

    fn commit(&mut self) -> Result {
        self.state.mark = Some(self.manager.commit()?);
        self.folder.save(&self.state)?;
        self.surroundings.committed(&self.state)
    }

    /// Fails, unless an admin has since asked for everything to be sent again.
    fn gap(&mut self, why: String) -> Result<bool> {
        let beyond = self.state.beyond_gap.take().filter(|(index, _)| *index > self.state.index);
        (self.state.index, self.state.heads) = beyond.ok_or(Gap { consumer: self.name.into(), why })?;
        self.state.needs_all = true;
        Ok(true)
    }

    /// Delivers the next records, up to the one at `last`. Says whether there was a commit among them.
    fn deliver(&mut self, last: Index) -> Result<bool> {
        let mut records = match self.surroundings.read(self.state.index) {
            Err(journal::Error::Trimmed(_)) => {
                return self.gap("it fell further behind than journal.max_size holds".into());
            }
            records => records?,
        };
        let (is_missed, mut heads) = (self.state.index < self.missed_up_to, self.state.heads.clone());
        records.retain(|record| record.index <= if is_missed { last.min(self.missed_up_to) } else { last });
        let Some(index) = records.last().map(|record| record.index) else { return Ok(false) };
        records.retain(|record| record.is_commit());
        for record in &records {
            if !continues(&mut heads, record) && self.filter.wants_database(&record.database) {
                return self.gap(format!(
                    "the history of \"{}\" goes on from {}, where it has not been",
                    record.database, record.previous
                ));
            }
        }

        for record in &records {
            self.follow_renames(record);
            self.follow_outdated(record);
        }
        self.state.keeps_changes &= !self.state.pending.is_empty();
        self.filter.pending = if self.state.keeps_changes { Pending::new() } else { self.state.pending.clone() };
        let wanted = records.iter().filter(|record| self.filter.wants(record));
        let wanted: Vec<_> =
            wanted.map(|record| Record { record, journal: self.journal, filter: &self.filter }).collect();
        match is_missed {
            _ if wanted.is_empty() => {}
            true => self.manager.after_restart(&wanted)?,
            false => self.manager.collect(&wanted)?,
        }
        self.state.has_begun |= !wanted.is_empty() && self.state.pending.is_empty();
        (self.state.index, self.state.heads) = (index, heads);
        self.state.position = records.last().map(|record| record.position).or(self.state.position);
        Ok(!records.is_empty())
    }

    /// Keeps what is due to be sent whole due under its new name.
    fn follow_renames(&mut self, record: &record::Record) {
        let pending = &mut self.state.pending;
        if record
            .operations
            .iter()
            .flat_map(|operation| &operation.entries)
            .any(|entry| entry.operation == Verb::Rename)
        {
            pending.get_mut(&record.database).into_iter().for_each(Vec::clear);
        }
        for change in record.database_changes() {
            if let DatabaseChange::Rename { from, to } = change
                && (pending.contains_key(from) || !self.filter.wants_database(from))
                && self.filter.wants_database(to)
            {
                pending.insert(to.clone(), Vec::new());
            }
        }
    }

    /// Has tables sent whole whose rows DDL has changed, copied or brought under a wanted name, all without events.
    fn follow_outdated(&mut self, record: &record::Record) {
        for (database, tables) in self.filter.outdated_by(record) {
            self.state.keeps_changes |= self.state.pending.is_empty();
            self.state.resend(database, tables);
        }
    }

    fn take_requests(&mut self) -> Result {
        for (file, Resend { database, tables, after }) in self.folder.requests()? {
            match database {
                None => (self.state.beyond_gap, self.state.needs_all) = (Some(after), true),
                Some(database) => self.state.resend(database, tables),
            }
            self.state.has_begun = true;
            self.commit()?;
            std::fs::remove_file(file)?;
        }
        Ok(())
    }

    /// Sends the tables of one database that are due, at their place among the records. If the snapshot
    /// fails, they stay due.
    fn send_snapshot(&mut self) -> Result {
        // A failure goes back to the last commit, so nothing may have been delivered since.
        self.commit()?;
        let mut failure = None;
        if let Err(error) = self.try_snapshot(&mut failure) {
            failure.map_or(Ok(()), Err)?;
            tracing::warn!("a snapshot for the consumer {} starts again: {error:#}", self.name);
            self.surroundings.set_back(&error);
            std::thread::sleep(SNAPSHOT_RETRY_PAUSE);
            return self.manager.resume(self.state.mark.as_deref());
        }
        Ok(())
    }

    /// `failure` gets an error that is not the snapshot's own.
    fn try_snapshot(&mut self, failure: &mut Option<anyhow::Error>) -> Result {
        let mut vital = |outcome: Result| outcome.map_err(|error| anyhow!("{:#}", failure.insert(error)));
        let (existing, last) = self.surroundings.databases()?;
        ensure!(!existing.is_empty(), "the cluster has not started yet");
        if std::mem::take(&mut self.state.needs_all) {
            self.state.pending = existing
                .iter()
                .filter(|name| self.filter.wants_database(name))
                .map(|name| (name.clone(), Vec::new()))
                .collect();
        }
        // The records up to `last` say whether a database that is gone was renamed.
        while self.state.pending.keys().any(|database| !existing.contains(database)) && self.state.index < last {
            vital(self.deliver(last).map(drop))?;
            if self.surroundings.must_yield() || self.state.needs_all {
                return Ok(());
            }
        }
        self.state.pending.retain(|database, _| existing.contains(database));
        let Some((database, tables)) = self.state.pending.first_key_value() else { return vital(self.commit()) };
        let (database, resets) = (database.clone(), self.state.has_begun);
        let request =
            Request { database: database.clone(), tables: [self.filter.tables.clone(), tables.clone()], resets };
        vital(self.commit())?;
        let (due, snapshot) = (self.state.pending.clone(), self.surroundings.snapshot(request)?);
        ensure!(snapshot.index() >= self.state.index, "the lead does not show its latest commit yet");

        while self.state.index < snapshot.index() {
            vital(self.deliver(snapshot.index()).map(drop))?;
            if self.surroundings.must_yield() || self.state.needs_all || self.state.pending != due {
                return Ok(());
            }
        }
        self.state.has_begun = true;
        vital(self.commit())?;

        let mut relay = Relay { manager: self.manager, surroundings: self.surroundings, failure: None };
        let written = snapshot.write(&mut relay).context("its snapshot broke off");
        vital(relay.failure.map_or(Ok(()), Err)).and(written)?;
        self.state.pending.remove(&database);
        self.state.has_begun = resets || self.state.pending.is_empty();
        vital(self.commit())
    }
}

/// Moves the heads past a record, and says whether it follows from where they stood.
/// With no head, only a history's very beginning does.
pub fn continues(heads: &mut Heads, record: &record::Record) -> bool {
    let head = heads.insert(record.database.clone(), record.previous);
    let continues = head.map_or(record.previous.lsn == Lsn(0), |head| head == record.previous);
    record.advance(heads);
    continues
}
