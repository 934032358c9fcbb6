//! Reads whole tables out of a snapshot, for those who are not nodes.

use anyhow::Context;
use bytes::Bytes;

use super::Result;
use super::difference::{Selection, Side};
use super::setbacks::Disturbed;
use super::snapshot::Snapshot;
use super::table::Table;
use crate::journal::change;

const ROWS_AT_ONCE: usize = 2000;

pub(crate) struct Export<'a> {
    side: Side<'a>,
    left: Vec<Table>,
    current: Option<(Table, Selection)>,
}

impl<'a> Export<'a> {
    /// `is_wanted` is asked of each table's schema and name.
    pub async fn open(snapshot: &'a Snapshot, is_wanted: impl Fn(&str, &str) -> bool) -> Result<Export<'a>> {
        let tables = Table::all(&mut snapshot.connect().await?).await?.into_values().rev();
        let left = tables.filter(|table| is_wanted(&table.schema, &table.own_name)).collect();
        Ok(Export { side: Side::open(snapshot, false).await?, left, current: None })
    }

    pub async fn next_table(&mut self) -> Result<Option<change::Table>> {
        let Some(table) = self.left.pop() else { return Ok(None) };
        // COPY plans nothing, so the weak lock will do, whoever owns the table.
        let table = Table { is_superusers: true, ..table };
        self.side.lock(&table).await?.with_context(|| Disturbed(format!("the table {}", table.name)))?;
        Ok(Some(self.current.insert((table, Selection::All)).0.for_loading()))
    }

    /// More of the present table's rows as COPY text, or none at its end.
    pub async fn next_rows(&mut self) -> Result<Vec<Bytes>> {
        let (table, rows) = self.current.as_mut().context("no table is open")?;
        self.side.fetch(table, rows, ROWS_AT_ONCE).await
    }
}
