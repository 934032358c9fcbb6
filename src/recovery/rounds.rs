//! Works through a database's tables, several at a time, under one pair of snapshots.
//!
//! A *round* ends after a while, so that no snapshot grows old and the journal need not keep much. A
//! table that DDL has touched since its snapshots is left for the next one.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::future::{join_all, try_join};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::difference::{self, Delta, Side};
use super::snapshot::Snapshot;
use super::table::Table;
use super::{Result, TableReport};
use crate::config::Tuning;

const ROUND_TIME: Duration = Duration::from_secs(20);

/// What a round does with each table's difference.
pub trait Handler: Sync {
    /// What one worker keeps from table to table.
    type Tools: Default + Send;

    fn handle(
        &self,
        tools: &mut Self::Tools,
        sides: [&mut Side<'_>; 2],
        table: &Table,
        delta: Delta,
    ) -> impl Future<Output = Result> + Send;

    /// Is told of a table that the target cannot read, before the round ends with that error.
    fn clear(&self, _database: &str, _table: &Table) -> impl Future<Output = Result> + Send {
        async { Ok(()) }
    }

    /// Is told of each table that has been finished, and of the bytes that it took to read.
    fn done(&self, report: TableReport, bytes_read: u64);
}

pub struct Round<'a> {
    /// The source's snapshot, and the target's.
    pub snapshots: [&'a Snapshot; 2],
    pub tables: [BTreeMap<String, Table>; 2],
    pub tuning: Tuning,
    /// Nobody is waiting for it, so autovacuum comes first.
    pub is_background: bool,
    /// There will be no other, so it goes on for as long as it takes.
    pub is_last: bool,
}

impl<'a> Round<'a> {
    pub async fn open(snapshots: [&'a Snapshot; 2], tuning: Tuning) -> Result<Round<'a>> {
        let list = async |snapshot: &Snapshot| Table::all(&mut snapshot.connect().await?).await;
        let tables = try_join(list(snapshots[0]), list(snapshots[1])).await?.into();
        Ok(Round { snapshots, tables, tuning, is_background: false, is_last: false })
    }

    /// The names of the tables that both sides have, with the same columns.
    pub fn comparable(&self) -> impl Iterator<Item = &String> {
        let [source, target] = &self.tables;
        source
            .iter()
            .filter(|(name, table)| {
                target
                    .get(*name)
                    .is_some_and(|other| other.columns == table.columns && other.generated == table.generated)
            })
            .map(|(name, _)| name)
    }

    /// Compares those of the wanted tables that it can. Gives the ones that it has finished, and its first error.
    pub async fn run(&self, is_wanted: impl Fn(&str) -> bool, handler: &impl Handler) -> (BTreeSet<String>, Result) {
        let mut queue: Vec<&String> = self.comparable().filter(|name| is_wanted(name)).collect();
        queue.sort_by_key(|name| self.tables[0][*name].pages);
        let count = queue.len().min(self.tuning.parallel_tables.get().into());
        let (queue, finished, deadline) = (Mutex::new(queue), Mutex::default(), Instant::now() + ROUND_TIME);
        let next = || queue.lock().pop().filter(|_| self.is_last || Instant::now() < deadline);
        let rate = self.tuning.rows_per_second.map(|rate| (rate.get() / count.max(1) as u32).max(1));
        let outcomes = join_all((0..count).map(|_| self.work(&next, rate, &finished, handler))).await;
        (finished.into_inner(), outcomes.into_iter().collect())
    }

    async fn work<'n, H: Handler>(
        &self,
        next: &(impl Fn() -> Option<&'n String> + Sync),
        rate: Option<u32>,
        finished: &Mutex<BTreeSet<String>>,
        handler: &H,
    ) -> Result {
        let [source, target] = self.snapshots.map(|snapshot| Side::open(snapshot, !self.is_background));
        let ((mut source, mut target), mut tools) = (try_join(source, target).await?, H::Tools::default());
        while let Some(name) = next() {
            let (table, started) = (&self.tables[0][name], Instant::now());
            let (Some(ours), Some(theirs)) = try_join(source.lock(table), target.lock(&self.tables[1][name])).await?
            else {
                continue;
            };
            let compare = async {
                let delta = difference::find([&mut source, &mut target], table, [ours, theirs], rate).await?;
                let (counts, size) = (delta.counts, delta.size);
                if counts.0 + counts.1 > 0 {
                    handler.handle(&mut tools, [&mut source, &mut target], table, delta).await?;
                }
                anyhow::Ok((counts, size))
            };
            let outcome = compare.await;
            if target.is_unreadable {
                handler.clear(source.database(), table).await?;
            }
            let ((missing, surplus, updated), size) = outcome?;
            let database = self.snapshots[0].database.clone();
            let bytes_read = std::mem::take(&mut source.bytes_read) + std::mem::take(&mut target.bytes_read);
            handler.done(
                TableReport {
                    database,
                    table: name.clone(),
                    inserted: missing - updated,
                    updated,
                    deleted: surplus - updated,
                },
                bytes_read,
            );
            finished.lock().insert(name.clone());
            if let Some(rate) = rate {
                try_join(source.unlock(), target.unlock()).await?;
                sleep_until(started + Duration::from_secs(size) / rate).await;
            }
        }
        Ok(())
    }
}
