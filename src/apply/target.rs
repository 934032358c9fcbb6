//! One database of one node, as something that records are applied to.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde_json::json;

use super::pipeline::{Expect, Pipeline};
use super::plan::Plan;
use super::rows::Rows;
use super::{Error, Result};
use crate::journal::Journal;
use crate::journal::change::{Change, Table};
use crate::journal::record::{Operation, Record, Sequence, Step};
use crate::node::progress::Progress;
use crate::node::{Node, install};
use crate::position::{Index, Position};
use crate::wire::backend::code;
use crate::wire::{self, Malformed};

/// A connection is closed after this many checkpoints without work.
const IDLE_CHECKPOINTS_MAX: u32 = 60;
/// A lone record of at most this size has only a few rows.
const SHORT_SIZE_MAX: usize = 2048;
/// It fails by itself if the row is no longer ours, since the epoch must not be null.
const ADVANCE: &str = "UPDATE lockstep.progress SET lsn = $2, journal = $3, floor = $4,
    epoch = CASE WHEN (epoch, lsn, writer) = ($5, $6, $7) THEN $1::bigint END";

/// What is stored beside a position, to tell a later applier where in the journal to start.
#[derive(Clone, Copy)]
pub struct Stamp<'a> {
    pub journal: &'a Journal,
    pub floor: Index,
}

pub struct Target {
    node: Node,
    name: String,
    writer: String,
    pipeline: Option<Pipeline>,
    idle_checkpoints: u32,
    /// What the node's own row says.
    pub stored: Progress,
    /// Ahead of that on a lead, which passes its own records without writing.
    pub position: Position,
    /// The OIDs of tables whose changes are passed over, since their rows are yet to be mended.
    pub dirty: BTreeSet<u32>,
}

impl Target {
    /// Gives `None` for a database that has no Lockstep in it, or has just been dropped.
    pub async fn open(node: &Node, name: &str, writer: &str, generation: u64) -> Result<Option<Target>> {
        let mut pipeline = match Pipeline::connect(node, name, &[]).await {
            Err(error) if error.has_code(code::NO_SUCH_DATABASE) => return Ok(None),
            connected => connected?,
        };
        if !install::is_installed(pipeline.connection()).await? {
            return Ok(None);
        }
        let stored = Progress::claim(pipeline.connection(), writer, generation).await?;
        let position = stored.position;
        Ok(Some(Target {
            node: node.clone(),
            name: name.into(),
            writer: writer.into(),
            pipeline: Some(pipeline),
            idle_checkpoints: IDLE_CHECKPOINTS_MAX,
            stored,
            position,
            dirty: BTreeSet::new(),
        }))
    }

    pub fn is_recorded(&self) -> bool {
        self.position == self.stored.position
    }

    pub fn close(&mut self) {
        self.pipeline = None;
    }

    pub fn check_continuity(&self, record: &Record) -> Result<()> {
        if record.previous == self.position || record.tenure == self.stored.tenure {
            return Ok(());
        }
        let (name, position, previous) = (&self.name, self.position, record.previous);
        Err(Error::Diverged(format!(
            "its database \"{name}\" is at {position}, and the journal goes on from {previous}"
        )))
    }

    /// Applies those of the records that are this database's and new to it, as one transaction.
    pub async fn apply(&mut self, batch: &[Arc<Record>], stamp: Stamp<'_>) -> Result<()> {
        let mut records = Vec::with_capacity(batch.len());
        for record in batch {
            if record.database == self.name && record.position > self.position {
                self.check_continuity(record)?;
                self.position = record.position;
                records.push(&**record);
            }
        }
        let own = records.first().is_some_and(|record| record.tenure == self.stored.tenure);
        if records.iter().all(|record| own && record.operations.is_empty()) {
            return Ok(());
        }

        self.begin(stamp).await?;
        let pipeline = self.pipeline.as_mut().expect("a transaction has begun");
        pipeline.is_short = matches!(*records, [only] if only.size() <= SHORT_SIZE_MAX);
        if !own {
            let mut writer = Writer {
                pipeline,
                dirty: &self.dirty,
                rows: Rows::default(),
                journal: stamp.journal,
                has_muted: false,
            };
            for record in &records {
                writer.record(record).await?;
            }
            writer.finish(records.iter().flat_map(|record| &record.sequences)).await?;
        }
        records.iter().for_each(|record| log_names(pipeline, record));
        self.commit(stamp).await
    }

    pub async fn checkpoint(&mut self, stamp: Stamp<'_>) -> Result<()> {
        self.idle_checkpoints += 1;
        if !self.is_recorded() {
            return match self.store(stamp).await {
                // Only a lead has positions left to store, and it drops its databases itself.
                Err(Error::Node(error)) if error.has_code(code::NO_SUCH_DATABASE) => Ok(()),
                outcome => outcome,
            };
        }
        if self.idle_checkpoints > IDLE_CHECKPOINTS_MAX {
            self.close();
        }
        Ok(())
    }

    pub async fn store(&mut self, stamp: Stamp<'_>) -> Result<()> {
        self.begin(stamp).await?;
        self.commit(stamp).await
    }

    pub async fn retire(&mut self, stamp: Stamp<'_>) -> Result<()> {
        self.begin(stamp).await?.once("SELECT lockstep.retire()", &[], Expect::Anything);
        self.stored.tenure.clear();
        self.commit(stamp).await
    }

    async fn begin(&mut self, stamp: Stamp<'_>) -> Result<&mut Pipeline> {
        self.idle_checkpoints = 0;
        self.pipeline.take_if(Pipeline::has_ended);
        let pipeline = match &mut self.pipeline {
            Some(pipeline) => pipeline,
            vacant => vacant.insert(Pipeline::connect(&self.node, &self.name, &[]).await?),
        };
        let (new, old) = (self.position, self.stored.position);
        let values = [
            &new.epoch.to_string(),
            &new.lsn.to_string(),
            &stamp.journal.lineage.branch,
            &stamp.floor.to_string(),
            &old.epoch.to_string(),
            &old.lsn.to_string(),
            &self.writer,
        ];
        pipeline.prepared(ADVANCE, values.map(Some), Expect::Position);
        Ok(pipeline)
    }

    async fn commit(&mut self, stamp: Stamp<'_>) -> Result<()> {
        self.pipeline.as_mut().expect("a transaction has begun").commit().await?;
        (self.stored.position, self.stored.floor) = (self.position, stamp.floor);
        Ok(())
    }
}

fn log_names(pipeline: &mut Pipeline, record: &Record) {
    let entries =
        record.operations.iter().flat_map(|operation| operation.entries.iter().map(move |entry| (operation, entry)));
    for (ordinal, (operation, entry)) in entries.enumerate() {
        // An application's own settings can hold its keys.
        let settings: BTreeMap<_, _> = operation.settings.iter().filter(|(name, _)| !name.contains('.')).collect();
        let mut entry = operation.show(entry);
        entry["settings"] = json!(settings);
        let values = [
            record.position.epoch.to_string(),
            record.position.lsn.to_string(),
            ordinal.to_string(),
            entry.to_string(),
        ];
        pipeline.prepared("SELECT lockstep.log_name($1, $2, $3, $4)", values.map(Some), Expect::Anything);
    }
}

/// Writes records' changes into one open transaction.
struct Writer<'a> {
    pipeline: &'a mut Pipeline,
    dirty: &'a BTreeSet<u32>,
    rows: Rows,
    journal: &'a Journal,
    has_muted: bool,
}

impl Writer<'_> {
    async fn record(&mut self, record: &Record) -> Result<()> {
        const UNDESCRIBED: Malformed = Malformed("a change that its record does not describe");
        let numbered = || record.operations.iter().enumerate();
        let mut early: FxHashMap<u32, usize> =
            numbered().filter_map(|(number, operation)| Some((operation.creates?, number))).collect();
        let void_until: FxHashMap<u32, usize> = numbered()
            .flat_map(|(number, operation)| operation.replaces.iter().map(move |&table| (table, number)))
            .collect();
        let mut done = vec![false; record.operations.len()];
        // A table without a plan is one whose rows are void.
        let mut plans: FxHashMap<u32, Option<Arc<Plan>>> = FxHashMap::default();

        let mut changes = self.journal.changes(record)?;
        while let Some(change) = changes.take()? {
            match change {
                Change::Row(table, change) => {
                    if let Some(plan) = plans.get(&table).ok_or(UNDESCRIBED)? {
                        self.rows.add(plan, change, self.pipeline)?;
                    }
                }
                Change::Table(encoded) => {
                    let id = Table::id_of(&encoded)?;
                    if let Some(number) = early.remove(&id) {
                        self.operation(&record.operations[number], &mut done[number])?;
                    }
                    let void = void_until.get(&id).is_some_and(|&number| !done[number]);
                    let plan = if void { None } else { Some(self.pipeline.plan(encoded).await?) };
                    plans.insert(id, plan.filter(|plan| !self.dirty.contains(&plan.oid)));
                }
                Change::Operation(number) => {
                    self.operation(record.operations.get(number).ok_or(UNDESCRIBED)?, &mut done[number])?
                }
                Change::Reload(_) => {}
                Change::Script(sql) => {
                    self.keep_muted();
                    self.pipeline.once(wire::utf8(&sql)?, &[], Expect::Anything);
                }
            }
            self.pipeline.keep_bounded().await?;
        }
        Ok(())
    }

    fn operation(&mut self, operation: &Operation, done: &mut bool) -> Result<()> {
        if std::mem::replace(done, true) {
            return Ok(());
        }
        self.rows.flush(self.pipeline)?;
        self.keep_muted();
        let role = operation.role.as_deref().unwrap_or_default();
        let mut settings = operation.settings.clone();
        settings.insert("enable_seqscan".into(), "on".into());
        let settings = json!(settings).to_string();
        for step in &operation.steps {
            let run_as = "SELECT lockstep.run_as($1, $2, $3, NULL)";
            match step {
                Step::Superuser(sql) => self.pipeline.once(sql, &[], Expect::Anything),
                Step::Statement(sql) => self.pipeline.once(run_as, &[role, &settings, sql], Expect::Anything),
                Step::Optional(sql) => {
                    self.pipeline.once("SELECT lockstep.try_as($1, $2, $3)", &[role, &settings, sql], Expect::Anything)
                }
                Step::Amendment(sql) => self.pipeline.once(run_as, &[role, "{}", sql], Expect::Anything),
            }
        }
        // The operation may have made or enabled an event trigger.
        self.mute(true);
        self.pipeline.forget_statements();
        self.pipeline.forget_plans();
        Ok(())
    }

    fn keep_muted(&mut self) {
        if !self.has_muted {
            self.mute(true);
        }
    }

    fn mute(&mut self, muted: bool) {
        self.has_muted = muted;
        self.pipeline.once("SELECT lockstep.mute_event_triggers($1)", &[&muted.to_string()], Expect::Anything);
    }

    async fn finish(mut self, sequences: impl Iterator<Item = &Sequence>) -> Result<()> {
        self.rows.flush(self.pipeline)?;
        if self.has_muted {
            self.mute(false);
        }
        let newest: BTreeMap<&str, &Sequence> = sequences.map(|sequence| (sequence.name.as_str(), sequence)).collect();
        for Sequence { name, value, called } in newest.into_values() {
            let values = [name, &value.to_string(), &called.to_string()];
            self.pipeline.prepared("SELECT setval(to_regclass($1), $2, $3)", values.map(Some), Expect::Anything);
            self.pipeline.keep_bounded().await?;
        }
        Ok(())
    }
}
