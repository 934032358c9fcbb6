//! Gives the journal's commits to consumers, as events.
//!
//! A named consumer has one durable position, and at any time one *worker* that holds its lock and
//! delivers from there. That is either a [`Manager`] on a thread inside the proxy, or the *utility*,
//! `lockstep cdc run`, which reads the journal's files. The proxy writes to the journal when a manager
//! starts, commits and stops, and the utility works exactly while the last of those records is a stop.
//!
//! Commits wait for none of this. All of it is blocking code, on threads of its own.

mod event;
mod filter;
mod live;
mod service;
mod sink;
mod snapshot;
mod state;
pub(crate) mod stream;
pub(crate) mod utility;
mod value;
mod worker;

use std::io::Write;
use std::path::Path;

use filter::Filter;
pub(crate) use service::{Consumers, Status, THREAD_NAME};
pub(crate) use snapshot::Request as SnapshotRequest;

use crate::journal::record;

/// What a manager's work can fail with.
pub type Result<T = (), E = anyhow::Error> = std::result::Result<T, E>;

/// Takes one consumer's changes inside the proxy.
///
/// An error or a panic stops the manager and nothing else. The utility then takes over from the last
/// commit, so what came after that is delivered again.
pub trait Manager: Send {
    /// One that is not enabled hands over to the utility at once.
    fn is_enabled(&self) -> bool {
        true
    }

    /// Is called before anything else, and whenever the work comes back to it. `mark` is what the last
    /// [`Manager::commit`] gave, of this manager or of the utility's sink.
    fn resume(&mut self, _mark: Option<&str>) -> Result {
        Ok(())
    }

    /// Gets, in batches, the records that were written while it was not running.
    fn after_restart(&mut self, missed: &[Record]) -> Result {
        self.collect(missed)
    }

    /// Gets the journal's records in order, each whole and durable.
    fn collect(&mut self, records: &[Record]) -> Result;

    /// Gets the events of a snapshot, as whole JSON Lines, at their place among the records.
    fn collect_snapshot(&mut self, _events: &[u8]) -> Result {
        anyhow::bail!("this manager takes no snapshots")
    }

    /// Makes all that it has got durable. The consumer's position then moves there, with this mark.
    fn commit(&mut self) -> Result<String>;
}

/// The manager of a consumer that is given no other, and does not run in the proxy.
pub struct Disabled;

impl Manager for Disabled {
    fn is_enabled(&self) -> bool {
        false
    }

    fn collect(&mut self, _: &[Record]) -> Result {
        Ok(())
    }

    fn commit(&mut self) -> Result<String> {
        Ok(String::new())
    }
}

/// One committed transaction.
pub struct Record<'a> {
    record: &'a record::Record,
    journal: &'a Path,
    filter: &'a Filter,
}

impl Record<'_> {
    /// Its database.
    pub fn database(&self) -> &str {
        &self.record.database
    }

    /// Its position, as `EPOCH-LSN`.
    pub fn position(&self) -> String {
        self.record.position.to_string()
    }

    /// Writes those of its events that the consumer wants. Each call of `out` gets whole JSON Lines.
    pub fn write_events(&self, out: &mut dyn Write) -> Result {
        event::write_commit(self.record, self.journal, self.filter, out)
    }
}
