//! What a job has done so far, or in a dry run would do.

use serde::{Deserialize, Serialize};

/// A job's progress while it runs, and its result once it has ended.
#[derive(Clone, Debug, Default, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Report {
    /// The strategy that runs, or ran last.
    pub strategy: String,
    /// The component at work.
    pub component: String,
    /// In a dry run, whether the node needs recovery.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub needed: Option<bool>,
    /// How many tables have been compared.
    pub tables_done: u64,
    /// How many there are.
    pub tables_total: u64,
    /// Rows that the node lacked.
    pub inserted: u64,
    /// Rows that it had with other values.
    pub updated: u64,
    /// Rows that only it had.
    pub deleted: u64,
    /// The tables that differed.
    pub tables: Vec<TableReport>,
    /// The other things that differed, each as `DATABASE: WHAT`.
    pub schema: Vec<String>,
    /// How much the comparison of rows has read from the two nodes.
    pub bytes_read: u64,
    /// The file with the rows that were taken out of the node, if they were worth keeping.
    pub discarded: Option<String>,
}

/// How one table's rows differed.
#[derive(Clone, Debug, Default, Serialize, Deserialize, schemars::JsonSchema)]
pub struct TableReport {
    /// Its database.
    pub database: String,
    /// Its qualified name.
    pub table: String,
    /// Rows that the node lacked.
    pub inserted: u64,
    /// Rows that it had with other values.
    pub updated: u64,
    /// Rows that only it had.
    pub deleted: u64,
}

impl Report {
    /// Forgets what an attempt that changed nothing has found.
    pub(super) fn restart(&mut self) {
        *self = Report { strategy: self.strategy.clone(), component: self.component.clone(), ..Report::default() };
    }

    pub(super) fn begin_tables(&mut self, total: u64) {
        (self.tables_done, self.tables_total) = (0, total);
    }

    pub(super) fn add(&mut self, table: TableReport) {
        self.tables_done += 1;
        (self.inserted, self.updated, self.deleted) =
            (self.inserted + table.inserted, self.updated + table.updated, self.deleted + table.deleted);
        if table.inserted + table.updated + table.deleted > 0 {
            self.tables.push(table);
        }
    }

    pub(super) fn note(&mut self, database: &str, what: &str) {
        const NOTES_MAX: usize = 1000;
        let note = format!("{database}: {what}");
        if self.schema.len() < NOTES_MAX && !self.schema.contains(&note) {
            self.schema.push(note);
        }
    }
}
