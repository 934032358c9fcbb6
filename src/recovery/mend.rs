//! Makes a node's rows the lead's, table by table, while the node follows the journal.
//!
//! At first every table is *dirty*, and the journal's changes to it are passed over. Each round takes
//! a snapshot on the lead, replays the node to exactly that position, and mends dirty tables, which are
//! replayed like any other from then on.
//!
//! No constraint is ever dropped. Foreign keys and triggers do not act in the replica role, and all
//! of a table's wrong rows are deleted before any is inserted, so no unique value stands in the way.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, ensure};

use super::difference::{Delta, Selection, Side, take_places};
use super::rounds::{Handler, Round};
use super::setbacks::{Disturbed, Setbacks};
use super::snapshot::{Snapshot, has_record};
use super::table::Table;
use super::{Job, Result, TableReport};
use crate::apply::{Applier, Loader};

impl Handler for Job {
    type Tools = Option<Loader>;

    async fn handle(
        &self,
        tools: &mut Option<Loader>,
        [source, target]: [&mut Side<'_>; 2],
        table: &Table,
        delta: Delta,
    ) -> Result {
        let loader = match tools {
            Some(loader) => loader,
            vacant => vacant.insert(Loader::connect(&self.node, source.database()).await?),
        };
        let (destination, tuning) = (loader.destination(&table.for_loading()).await?, self.tuning());
        let (fetch_size, batch_size) = (tuning.fetch_size.get() as usize, tuning.max_batch_size.get() as usize);
        let Delta { mut missing, mut surplus, .. } = delta;
        self.discarded.keep(target, table, surplus.clone()).await?;

        match &mut surplus {
            Selection::All => loader.delete_where(&destination, "true").await?,
            Selection::Places(places) => {
                while !places.is_empty() {
                    loader.delete_where(&destination, &take_places(places, batch_size)).await?;
                }
            }
            _ => {
                while let lines @ [_, ..] = target.fetch(table, &mut surplus, batch_size).await?.as_slice() {
                    loader.delete(&destination, lines).await?;
                }
            }
        }
        // The source reads on while the target writes.
        let mut lines = source.fetch(table, &mut missing, fetch_size).await?;
        while !lines.is_empty() {
            let write = async {
                for batch in lines.chunks(batch_size) {
                    loader
                        .insert(&destination, batch)
                        .await
                        .with_context(|| format!("cannot write to its table {}", table.name))?;
                }
                Ok(())
            };
            lines = tokio::try_join!(source.fetch(table, &mut missing, fetch_size), write)?.0;
        }
        Ok(())
    }

    /// A former lead may have been given up for rows that cannot be printed, and so cannot be kept either.
    async fn clear(&self, database: &str, table: &Table) -> Result {
        if !self.discarded.is_keeping() {
            return Ok(());
        }
        tracing::warn!(
            "node {} cannot read its table {}: rows that are too large are deleted there",
            self.node.name(),
            table.name
        );
        let mut loader = Loader::connect(&self.node, database).await?;
        let destination = loader.destination(&table.for_loading()).await?;
        Ok(loader.delete_where(&destination, &table.is_oversized()).await?)
    }

    fn done(&self, report: TableReport, bytes_read: u64) {
        let mut tally = self.tally();
        tally.bytes_read += bytes_read;
        tally.add(report);
    }
}

/// Mends every table of a node whose schemas are the lead's as of its stored positions.
pub async fn rows(job: &Job) -> Result {
    let site = &job.site;
    let mut applier = Applier::open_for_repair(&job.node, &site.journal, site.source.term().0).await?;
    let (mut dirty, start) = (BTreeMap::new(), applier.applied());
    let ours = job.databases();
    for database in applier.positions().into_keys().filter(|database| ours.contains(database)) {
        let tables: BTreeSet<u32> =
            Table::all(&mut job.connect(&database).await?).await?.values().map(|table| table.oid).collect();
        applier.pass_over(&database, &tables);
        dirty.insert(database, tables);
    }
    let total = dirty.values().map(|tables| tables.len() as u64).sum();
    job.tally().begin_tables(total);

    let mut checked = start;
    for (database, tables) in &mut dirty {
        let mut setbacks = Setbacks::default();
        while !tables.is_empty() {
            let source = site.source.snapshot(database).await?;
            // A copy of a database would take its wrong rows along.
            let changes_databases = has_record(site, checked, |record| record.database_changes().next().is_some());
            ensure!(!changes_databases.await?, Disturbed("the list of databases".into()));
            checked = source.index;
            applier.advance_to(source.index).await?;

            let attempt = async {
                ensure!(
                    applier.positions().get(database) == Some(&source.position),
                    "it did not come to the lead's position"
                );
                let target = Snapshot::of(&job.node, database).await?;
                let round = Round::open([&source, &target], job.tuning()).await?;
                *tables = &*tables & &round.tables[1].values().map(|table| table.oid).collect();
                let (finished, outcome) = round.run(|name| tables.contains(&round.tables[1][name].oid), job).await;
                finished.iter().for_each(|name| _ = tables.remove(&round.tables[1][name].oid));
                Ok((finished, outcome))
            };
            let (finished, outcome) = attempt.await.unwrap_or_else(|error| (BTreeSet::new(), Err(error)));
            applier.pass_over(database, tables);
            if !tables.is_empty() {
                setbacks.after(&finished, outcome).await?;
            }
        }
    }
    Ok(applier.checkpoint().await?)
}
