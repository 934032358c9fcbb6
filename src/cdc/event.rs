//! Writes commits and snapshots as JSON Lines, in the shape of Debezium's envelope.

use std::io::Write;
use std::path::Path;
use std::time::SystemTime;

use anyhow::Context;
use rustc_hash::FxHashMap;
use serde_json::Value as Json;

use super::Result;
use super::filter::{self, Filter};
use super::value::{Form, put_string};
use crate::journal::Changes;
use crate::journal::change::{Change, RowChange, Table, Value};
use crate::journal::record::{Operation, Record, Verb};
use crate::position::Position;

/// Events are passed on in pieces of about this size.
const PIECE_LENGTH: usize = 256 * 1024;
/// Stands for a large value that an update left alone.
const UNCHANGED: &str = "\"__debezium_unavailable_value\"";
const NOT_LAST: &[u8] = b"false}}\n";

/// Writes the events of one commit, or of one snapshot.
pub struct Events<'a> {
    out: &'a mut dyn Write,
    buffer: Vec<u8>,
    database: &'a str,
    position: Position,
    /// With none, this is a snapshot.
    commit: Option<&'a Record>,
    /// All that follows an event's `op`, up to its number.
    tail: String,
    count: u64,
}

/// A table, with all that its events share already encoded.
pub struct Layout {
    source: Vec<u8>,
    /// Each column's name with its colon, its form, and whether the identity of a row has it.
    columns: Vec<(Vec<u8>, Form, bool)>,
}

fn unix_milliseconds(time: SystemTime) -> u128 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis()
}

impl<'a> Events<'a> {
    pub fn new(
        out: &'a mut dyn Write,
        database: &'a str,
        position: Position,
        commit: Option<&'a Record>,
    ) -> Events<'a> {
        let tail = format!(
            "\",\"ts_ms\":{},\"transaction\":{{\"id\":\"{position}\",\"total_order\":",
            unix_milliseconds(SystemTime::now())
        );
        Events { out, buffer: Vec::new(), database, position, commit, tail, count: 0 }
    }

    fn source(&self, schema: Option<&str>, table: Option<&str>) -> Vec<u8> {
        let (time, transaction) =
            self.commit.map_or((SystemTime::now(), Json::Null), |commit| (commit.time(), commit.xid.into()));
        let [database, schema, table] = [Some(self.database), schema, table].map(Json::from);
        let (position, lsn, time, snapshot) =
            (self.position, self.position.lsn.0, unix_milliseconds(time), self.commit.is_none());
        format!(r#","source":{{"db":{database},"schema":{schema},"table":{table},"txId":{transaction},"lsn":{lsn},"position":"{position}","ts_ms":{time},"snapshot":{snapshot}}}"#).into()
    }

    pub fn layout(&self, table: &Table) -> Layout {
        let column = |(at, name): (usize, &String)| {
            let mut label = Vec::new();
            put_string(name.as_bytes(), &mut label);
            label.push(b':');
            (label, Form::of(table.types.get(at).copied().unwrap_or(0)), table.identity.get(at) == Some(&true))
        };
        Layout {
            source: self.source(Some(&table.schema), Some(&table.name)),
            columns: table.columns.iter().enumerate().map(column).collect(),
        }
    }

    pub fn row(&mut self, layout: &Layout, op: u8, before: Option<&[Value]>, after: Option<&[Value]>) -> Result {
        self.begin()?;
        self.tuple(layout, before, None, true);
        self.buffer.extend(b",\"after\":");
        self.tuple(layout, after, before, false);
        self.end(&layout.source, op);
        Ok(())
    }

    /// The table has no rows from here on.
    pub fn truncate(&mut self, layout: &Layout) -> Result {
        self.row(layout, b't', None, None)
    }

    fn operation(&mut self, operation: &Operation, filter: &Filter) -> Result {
        for entry in &operation.entries {
            let [new, old] =
                [Some(&entry.name), entry.old_name.as_ref()].map(|name| filter::table_of(&entry.kind, name?));
            let (schema, table) = new.as_ref().map(|[schema, table]| (schema.as_str(), table.as_str())).unzip();
            if let (Verb::Truncate, Some(schema), Some(table)) = (entry.operation, schema, table) {
                if filter.wants_rows(self.database, schema, table) {
                    self.truncate(&Layout { source: self.source(Some(schema), Some(table)), columns: Vec::new() })?;
                }
            } else if filter.tables.is_empty()
                || entry.kind == "schema" && matches!(entry.operation, Verb::Rename | Verb::Remove)
                || operation.database.as_ref().is_some_and(|change| filter.wants_change(change))
                || [&new, &old].into_iter().flatten().any(|parts| filter::matches_any(&filter.tables, &parts.join(".")))
            {
                self.begin()?;
                let entry = operation.show(entry);
                write!(self.buffer, "null,\"after\":null,\"entry\":{entry}")?;
                self.end(&self.source(schema, table), b'n');
            }
        }
        Ok(())
    }

    fn begin(&mut self) -> Result {
        if self.buffer.len() >= PIECE_LENGTH {
            self.out.write_all(&self.buffer)?;
            self.buffer.clear();
        }
        self.buffer.extend(b"{\"before\":");
        Ok(())
    }

    fn tuple(&mut self, layout: &Layout, values: Option<&[Value]>, old: Option<&[Value]>, only_identity: bool) {
        let (out, Some(values)) = (&mut self.buffer, values) else { return self.buffer.extend(b"null") };
        out.push(b'{');
        for (at, ((label, form, is_identity), value)) in layout.columns.iter().zip(values).enumerate() {
            if only_identity && !is_identity {
                continue;
            }
            out.extend(label);
            match if *value == Value::Unchanged && *is_identity {
                old.and_then(|old| old.get(at)).unwrap_or(value)
            } else {
                value
            } {
                Value::Null => out.extend(b"null"),
                Value::Unchanged => out.extend(UNCHANGED.as_bytes()),
                Value::Text(text) => form.put(text, out),
            }
            out.push(b',');
        }
        out.pop_if(|last| *last == b',');
        out.push(b'}');
    }

    fn end(&mut self, source: &[u8], op: u8) {
        self.count += 1;
        let mut number = itoa::Buffer::new();
        let parts = [
            source,
            b",\"op\":\"",
            &[op],
            self.tail.as_bytes(),
            number.format(self.count).as_bytes(),
            b",\"last\":",
            NOT_LAST,
        ];
        parts.iter().for_each(|part| self.buffer.extend_from_slice(part));
    }

    /// Marks the last event as such, and passes the rest on.
    pub fn finish(mut self) -> Result {
        if self.count > 0 {
            self.buffer.truncate(self.buffer.len() - NOT_LAST.len());
            self.buffer.extend(b"true}}\n");
            self.out.write_all(&self.buffer)?;
        }
        Ok(())
    }
}

pub fn write_commit(record: &Record, journal: &Path, filter: &Filter, out: &mut dyn Write) -> Result {
    const UNDESCRIBED: &str = "the journal holds a change that its record does not describe";
    if !record.is_commit() || !filter.wants(record) {
        return Ok(());
    }
    let mut events = Events::new(out, &record.database, record.position, Some(record));
    let mut layouts: FxHashMap<u32, Option<Layout>> = FxHashMap::default();
    // A table that a query made has its rows before its entry, and a consumer needs them the other way round.
    let mut operations: Vec<Option<&Operation>> = record.operations.iter().map(Some).collect();
    let mut early: FxHashMap<u32, usize> = record
        .operations
        .iter()
        .enumerate()
        .filter_map(|(number, operation)| Some((operation.creates?, number)))
        .collect();
    let mut changes = Changes::open(journal, record)?;
    while let Some(change) = changes.take()? {
        let mut announce = |number: usize, events: &mut Events| {
            operations
                .get_mut(number)
                .and_then(Option::take)
                .map_or(Ok(()), |operation| events.operation(operation, filter))
        };
        match change {
            Change::Table(encoded) => {
                let table = Table::decode(&encoded)?;
                early.remove(&table.id).map_or(Ok(()), |number| announce(number, &mut events))?;
                layouts.insert(
                    table.id,
                    filter.wants_rows(&record.database, &table.schema, &table.name).then(|| events.layout(&table)),
                );
            }
            Change::Row(table, change) => match (layouts.get(&table).context(UNDESCRIBED)?, &change) {
                (None, _) => {}
                (Some(layout), RowChange::Insert(new)) => events.row(layout, b'c', None, Some(new))?,
                (Some(layout), RowChange::Update(old, new)) => {
                    events.row(layout, b'u', Some(old.as_deref().unwrap_or(new)), Some(new))?
                }
                (Some(layout), RowChange::Delete(old)) => events.row(layout, b'd', Some(old), None)?,
            },
            Change::Reload(table) => {
                layouts.get(&table).context(UNDESCRIBED)?.iter().try_for_each(|layout| events.truncate(layout))?
            }
            Change::Operation(number) => announce(number, &mut events)?,
            Change::Script(_) => {}
        }
    }
    events.finish()
}
