//! Gathers pgoutput's messages (protocol 2) into whole transactions.
//!
//! PostgreSQL does not always tell of a rollback to a savepoint: not of a large subtransaction that it
//! has streamed only from its own disk. What was rolled back is always the end of what has come, so
//! before each further piece, and before the commit, the last subtransactions are *in doubt*.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use bytes::{Bytes, BytesMut};
use rustc_hash::{FxHashMap, FxHashSet};

use super::note::{self, Note, Statements};
use super::sequences::Reading;
use crate::journal::change::{self, Change, RowChange, Table, Tuple, tag};
use crate::journal::record::{Operation, Record};
use crate::journal::{Journal, Mark, Spool};
use crate::position::Lsn;
use crate::wire::copy_text::CopyText;
use crate::wire::{Fields, Malformed, types};

const OUT_OF_PLACE: Malformed = Malformed("a replication message out of place");
const UNREADABLE: Malformed = Malformed("a note that cannot be read");
/// The column of `lockstep.notes` that holds the note.
const NOTE_COLUMN: usize = 1;
const TOKEN_LENGTH_MAX: usize = 33;
/// The lead is asked about this many subtransactions at a time.
const DOUBTS_MAX: usize = 100;

/// A transaction that has committed on the lead.
pub struct Commit {
    /// Where its commit record ends.
    pub end: Lsn,
    /// Its operations, id and time. The rest is for the caller and the journal to fill.
    pub record: Record,
    pub readings: Vec<Reading>,
    pub spool: Spool,
    /// The tokens of the tickets and fences in it. Anyone can write one, but only the proxy knows
    /// which it waits for.
    pub tokens: Vec<Bytes>,
    pub changes_schema: bool,
}

struct Relation {
    table: Table,
    encoded: Bytes,
    purpose: Purpose,
}

#[derive(PartialEq)]
enum Purpose {
    Replicated,
    Notes,
    Readings,
    Local,
}

struct Transaction {
    spool: Spool,
    operations: Vec<Operation>,
    readings: Vec<Reading>,
    tokens: Vec<Bytes>,
    changes_schema: bool,
    /// The description of each table that the spool has last been given.
    described: FxHashMap<u32, Bytes>,
    statements: Statements,
    /// The table that `rows` notes fill.
    reload: Option<(u32, CopyText)>,
    /// Where each subtransaction of a streamed transaction began, in that order.
    savepoints: Vec<Savepoint>,
    subtransactions: FxHashSet<u32>,
    is_in_doubt: bool,
}

struct Savepoint {
    subtransaction: u32,
    mark: Mark,
    operations: usize,
    readings: usize,
}

pub struct Assembler {
    journal: Arc<Journal>,
    relations: FxHashMap<u32, Relation>,
    base_types: FxHashMap<u32, u32>,
    open: FxHashMap<u32, Transaction>,
    /// The transaction whose messages are coming, and whether they are a piece of a streamed one.
    pub current: Option<(u32, bool)>,
    /// Rows of a large transaction have come since this was last cleared.
    pub has_poured: bool,
}

impl Assembler {
    pub fn new(journal: Arc<Journal>) -> Assembler {
        Assembler {
            journal,
            relations: FxHashMap::default(),
            base_types: FxHashMap::default(),
            open: FxHashMap::default(),
            current: None,
            has_poured: false,
        }
    }

    pub fn is_busy(&self) -> bool {
        self.current.is_some()
    }

    /// Whether a large transaction, which is streamed while it runs, has yet to end.
    pub fn has_large_transaction(&self) -> bool {
        self.open.values().any(|transaction| !transaction.savepoints.is_empty())
    }

    /// The transaction, and those of its subtransactions, that must be resolved before this message.
    pub fn doubts(&self, message: &[u8]) -> Option<(u32, Vec<u32>)> {
        let xid = Fields(message.strip_prefix(b"S").or(message.strip_prefix(b"c"))?).u32().ok()?;
        let savepoints = self.open.get(&xid).filter(|transaction| transaction.is_in_doubt)?.savepoints.iter();
        let last = savepoints.rev().map(|savepoint| savepoint.subtransaction).filter(|&other| other != xid);
        Some((xid, last.take(DOUBTS_MAX).collect::<Vec<_>>())).filter(|(_, doubts)| !doubts.is_empty())
    }

    /// Takes back those of the doubtful that have aborted.
    pub fn resolve(&mut self, xid: u32, aborted: &[u32]) {
        if let Some(transaction) = self.open.get_mut(&xid) {
            aborted.iter().for_each(|&subtransaction| transaction.roll_back(subtransaction));
            transaction.is_in_doubt = aborted.len() == DOUBTS_MAX;
        }
    }

    pub fn handle(&mut self, message: Bytes) -> Result<Option<Commit>, Malformed> {
        let mut fields = Fields(&message);
        match fields.u8()? {
            b'B' => {
                fields.bytes(16)?;
                self.current = Some((fields.u32()?, false));
            }
            b'S' => self.current = Some((fields.u32()?, true)),
            b'E' => {
                let ended = self.current.take().and_then(|(xid, _)| self.open.get_mut(&xid));
                ended.into_iter().for_each(|transaction| transaction.is_in_doubt = true);
            }
            b'C' => {
                let (xid, _) = self.current.take().ok_or(OUT_OF_PLACE)?;
                return self.commit(xid, fields);
            }
            b'c' => return self.commit(fields.u32()?, fields),
            b'A' => match (fields.u32()?, fields.u32()?) {
                (xid, aborted) if xid == aborted => drop(self.open.remove(&xid)),
                (xid, aborted) => {
                    self.open.get_mut(&xid).into_iter().for_each(|transaction| transaction.roll_back(aborted))
                }
            },
            // A message outside any transaction is nothing of ours.
            b'M' if self.current.is_none() => {}
            b'O' => {}
            kind => self.change(kind, fields, &message)?,
        }
        Ok(None)
    }

    fn change(&mut self, kind: u8, mut fields: Fields, message: &Bytes) -> Result<(), Malformed> {
        let (xid, streamed) = self.current.ok_or(OUT_OF_PLACE)?;
        let transaction = self.open.entry(xid).or_insert_with(|| Transaction::new(self.journal.spool()));
        if streamed {
            self.has_poured = true;
            transaction.enter(fields.u32()?);
        }
        let relation = |fields: &mut Fields| self.relations.get(&fields.u32()?).ok_or(OUT_OF_PLACE);
        match kind {
            b'Y' => {
                // A domain comes with the name of its base type.
                let (oid, schema, name) = (fields.u32()?, fields.str()?, fields.str()?);
                self.base_types.insert(oid, if schema.is_empty() { types::oid_named(name) } else { 0 });
            }
            b'R' => {
                let relation = Relation::parse(fields, &self.base_types)?;
                self.relations.insert(relation.table.id, relation);
            }
            tag::INSERT | tag::UPDATE | tag::DELETE => {
                let relation = relation(&mut fields.clone())?;
                match relation.purpose {
                    Purpose::Replicated => {
                        transaction.describe(relation.table.id, &relation.encoded);
                        transaction.spool.push(kind, fields.0);
                    }
                    Purpose::Notes if kind == tag::INSERT => transaction.note(&inserted(message, fields)?)?,
                    Purpose::Readings if kind == tag::INSERT => {
                        transaction.readings.push(Reading::from_row(&inserted(message, fields)?).ok_or(UNREADABLE)?)
                    }
                    _ => {}
                }
            }
            b'T' => {
                let count = fields.u32()?;
                fields.u8()?;
                let relations = (0..count).map(|_| relation(&mut fields)).collect::<Result<Vec<_>, _>>()?;
                let tables: Vec<_> = relations
                    .iter()
                    .filter(|relation| relation.purpose == Purpose::Replicated)
                    .map(|relation| &relation.table)
                    .collect();
                if !tables.is_empty() {
                    transaction.operation(note::truncate(&tables));
                }
            }
            b'M' => {
                fields.bytes(9)?;
                if fields.text()? == b"lockstep" {
                    transaction.tokens.extend(
                        fields.value()?.filter(|token| token.len() <= TOKEN_LENGTH_MAX).map(Bytes::copy_from_slice),
                    );
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn commit(&mut self, xid: u32, mut fields: Fields) -> Result<Option<Commit>, Malformed> {
        fields.bytes(9)?;
        let (end, committed_at) = (Lsn(fields.u64()?), fields.u64()? as i64);
        let Some(transaction) = self.open.remove(&xid) else { return Ok(None) };
        let Transaction { spool, operations, readings, tokens, changes_schema, .. } = transaction;
        let record = Record { xid, committed_at, operations, ..Record::default() };
        Ok(Some(Commit { end, record, readings, spool, tokens, changes_schema }))
    }
}

/// The row in what is left of an insert's message.
fn inserted(message: &Bytes, rest: Fields) -> Result<Tuple, Malformed> {
    match Change::parse(tag::INSERT, message.slice_ref(rest.0))? {
        Change::Row(_, RowChange::Insert(row)) => Ok(row),
        _ => Err(UNREADABLE),
    }
}

impl Relation {
    fn parse(mut fields: Fields, base_types: &FxHashMap<u32, u32>) -> Result<Relation, Malformed> {
        let (id, schema, name) = (fields.u32()?, fields.str()?, fields.str()?);
        fields.u8()?;
        let (mut columns, mut types, mut identity) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..fields.u16()? {
            identity.push(fields.u8()? & 1 == 1);
            columns.push(fields.str()?.to_owned());
            let oid = fields.u32()?;
            types.push(base_types.get(&oid).copied().unwrap_or(oid));
            fields.u32()?;
        }
        let purpose = match (schema, name) {
            ("lockstep", "notes") => Purpose::Notes,
            ("lockstep", "readings") => Purpose::Readings,
            ("lockstep", _) if !change::OWN_REPLICATED_TABLES.contains(&name) => Purpose::Local,
            _ => Purpose::Replicated,
        };
        let schema = if schema.is_empty() { "pg_catalog" } else { schema };
        let table = Table { id, schema: schema.into(), name: name.into(), columns, types, identity };
        Ok(Relation { encoded: table.encode(), table, purpose })
    }
}

impl Transaction {
    fn new(spool: Spool) -> Transaction {
        Transaction {
            spool,
            operations: Vec::new(),
            readings: Vec::new(),
            tokens: Vec::new(),
            changes_schema: false,
            described: FxHashMap::default(),
            statements: Statements::default(),
            reload: None,
            savepoints: Vec::new(),
            subtransactions: FxHashSet::default(),
            is_in_doubt: false,
        }
    }

    fn enter(&mut self, subtransaction: u32) {
        if self.subtransactions.insert(subtransaction) {
            self.savepoints.push(Savepoint {
                subtransaction,
                mark: self.spool.mark(),
                operations: self.operations.len(),
                readings: self.readings.len(),
            });
        }
    }

    fn roll_back(&mut self, subtransaction: u32) {
        // What began after it is inside it, and goes with it.
        while self.subtransactions.contains(&subtransaction)
            && let Some(savepoint) = self.savepoints.pop()
        {
            self.subtransactions.remove(&savepoint.subtransaction);
            self.operations.truncate(savepoint.operations);
            self.readings.truncate(savepoint.readings);
            self.spool.roll_back(savepoint.mark);
        }
        self.described.clear();
        self.statements = Statements::default();
    }

    fn describe(&mut self, id: u32, encoded: &Bytes) {
        if self.described.get(&id) != Some(encoded) {
            self.described.insert(id, encoded.clone());
            self.spool.push(tag::TABLE, encoded);
        }
    }

    fn operation(&mut self, operation: Operation) {
        // The same description can mean a changed table from here on.
        self.described.clear();
        self.operations.push(operation);
        self.spool.push(tag::OPERATION, &(self.operations.len() as u32 - 1).to_be_bytes());
    }

    fn note(&mut self, row: &Tuple) -> Result<(), Malformed> {
        let text = row.get(NOTE_COLUMN).and_then(change::Value::text).ok_or(UNREADABLE)?;
        match serde_json::from_slice(text).map_err(|_| UNREADABLE)? {
            Note::Script(sql) => self.spool.push(tag::SCRIPT, sql.as_bytes()),
            Note::State(state) => self.operation(state.into()),
            Note::Ddl(ddl) => {
                if let Some(operation) = self.statements.operation(*ddl)? {
                    self.changes_schema = true;
                    self.operation(operation);
                }
            }
            Note::Reload(table) => {
                self.describe(table.id, &table.encode());
                self.spool.push(tag::RELOAD, &table.id.to_be_bytes());
                self.reload = Some((table.id, CopyText::new(table.columns.len())));
            }
            Note::Rows(piece) => {
                let (table, text) = self.reload.as_mut().ok_or(UNREADABLE)?;
                let mut payload = BytesMut::new();
                for row in text.feed(&BASE64.decode(piece).map_err(|_| UNREADABLE)?) {
                    payload.clear();
                    change::insert_payload(&mut payload, *table, &row);
                    self.spool.push(tag::INSERT, &payload);
                }
            }
        }
        Ok(())
    }
}
