//! A table in a snapshot, and the statements that hash and read its rows.
//!
//! Two values hash alike exactly if they print alike: by their own bits where those decide the
//! text, and otherwise by the text. The salt is new for each comparison, so no collision lasts.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::Deserialize;

use super::Result;
use crate::journal::change;
use crate::node::{Connection, Row};
use crate::sql;

const TABLES: &str = "SELECT json_build_object('oid', c.oid::bigint, 'name', format('%I.%I', nspname, relname), 'schema', nspname, 'own_name', relname,
        'file', relfilenode::bigint, 'pages', relpages, 'density', CASE WHEN relpages > 0 AND reltuples > 0 THEN reltuples / relpages ELSE 60 END,
        'is_superusers', (SELECT bool_and(rolsuper) FROM pg_authid WHERE oid IN (relowner,
            CASE nspowner WHEN 'pg_database_owner'::regrole THEN (SELECT datdba FROM pg_database WHERE datname = current_database()) ELSE nspowner END)),
        'columns', ARRAY(
            SELECT json_build_object('name', attname, 'is_generated', attgenerated <> '', 'type', format_type(atttypid, atttypmod), 'base', (
                WITH RECURSIVE up (oid, next) AS (SELECT t.oid, t.typbasetype UNION ALL SELECT b.oid, b.typbasetype FROM up JOIN pg_type b ON b.oid = next)
                SELECT CASE WHEN oid < 16384 THEN oid::bigint ELSE 0 END FROM up WHERE next = 0),
                'is_key', attnum = ANY (key[0 : count - 1]) IS TRUE, 'form', CASE
                WHEN typbyval AND typoutput = ANY ('{int2out, int4out, int8out, oidout, boolout, date_out, time_out, timestamp_out, timestamptz_out}'::regproc[]) THEN 'word'
                WHEN typoutput = ANY ('{textout, varcharout, bpcharout, byteaout, json_out}'::regproc[]) THEN 'bytes'
                WHEN atttypid = 'uuid'::regtype THEN 'uuid' ELSE 'text' END)
            FROM pg_attribute JOIN pg_type t ON t.oid = atttypid WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attgenerated <> 'v' ORDER BY attnum))
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace LEFT JOIN LATERAL (
        SELECT indkey, indnkeyatts FROM pg_index WHERE indrelid = c.oid AND indisvalid AND (indisprimary OR indisreplident)
            AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attnum = ANY (indkey) AND attgenerated <> '')
        ORDER BY indisprimary DESC LIMIT 1) i (key, count) ON true
    WHERE c.oid >= 16384 AND relkind = 'r' AND relpersistence = 'p' AND (nspname <> 'lockstep' OR relname = ANY ($1))";

/// Whether a table still is what the snapshot shows, and its size. The functions read the present catalog.
pub const UNCHANGED: &str = "SELECT to_regclass($1) = $2::oid AND pg_relation_filenode($2) = $3::oid AND NOT EXISTS (
        SELECT FROM pg_attribute WHERE attrelid = $2 AND attnum > 0 AND NOT attisdropped
        AND (pg_identify_object_as_address('pg_class'::regclass, $2, attnum)).object_names[3] IS DISTINCT FROM attname::text),
    pg_relation_size($2) / current_setting('block_size')::int";

#[derive(Deserialize)]
pub struct Table {
    pub oid: u32,
    /// Qualified, and quoted where it must be.
    pub name: String,
    pub schema: String,
    pub own_name: String,
    pub file: u32,
    pub pages: u64,
    /// Rows on a page.
    pub density: f64,
    /// Only superusers can add an index to it, or give its name to another.
    pub is_superusers: bool,
    /// Those whose values are copied.
    pub columns: Vec<Column>,
    /// Those whose values each node computes and stores.
    #[serde(skip)]
    pub generated: Vec<Column>,
}

#[derive(Deserialize, PartialEq)]
pub struct Column {
    pub name: String,
    #[serde(rename = "type")]
    type_name: String,
    /// The OID of its built-in type under any domains, or 0.
    base: u32,
    pub is_key: bool,
    is_generated: bool,
    form: Form,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Form {
    Word,
    Bytes,
    Uuid,
    Text,
}

impl Table {
    /// The tables whose rows are replicated, by name.
    pub async fn all(connection: &mut Connection) -> Result<BTreeMap<String, Table>> {
        let rows = connection.query(TABLES, &[&sql::array(change::OWN_REPLICATED_TABLES)]).await?;
        let read = |row: &Row| {
            let mut table: Table = serde_json::from_str(row.text(0))?;
            table.generated = table.columns.extract_if(.., |column| column.is_generated).collect();
            Ok((table.name.clone(), table))
        };
        rows.iter().map(read).collect()
    }

    pub fn has_key(&self) -> bool {
        self.columns.iter().any(|column| column.is_key)
    }

    /// The key's column, quoted, if the key is one plain integer.
    pub fn integer_key(&self) -> Option<String> {
        let column = self.columns.iter().filter(|column| column.is_key).exactly_one().ok()?;
        ["smallint", "integer", "bigint"].contains(&column.type_name.as_str()).then(|| sql::identifier(&column.name))
    }

    /// Whether a column is among those that tell rows apart.
    pub fn identifies(&self, column: &Column) -> bool {
        column.is_key || !self.has_key()
    }

    pub fn for_loading(&self) -> change::Table {
        let columns = self.columns.iter().map(|column| column.name.clone()).collect();
        let types = self.columns.iter().map(|column| column.base).collect();
        change::Table {
            id: self.oid,
            schema: self.schema.clone(),
            name: self.own_name.clone(),
            columns,
            types,
            identity: Vec::new(),
        }
    }

    fn column_list(&self) -> String {
        self.columns.iter().map(|column| sql::identifier(&column.name)).collect::<Vec<_>>().join(", ")
    }

    /// Reads every row, without the planner.
    pub fn copy_all(&self) -> String {
        format!("COPY {} TO STDOUT", self.name)
    }

    pub fn copy_where(&self, condition: &str) -> String {
        format!(
            "SET LOCAL enable_seqscan = off; COPY (SELECT {} FROM ONLY {} WHERE {condition}) TO STDOUT; RESET enable_seqscan",
            self.column_list(),
            self.name
        )
    }

    /// Holds for any row whose text PostgreSQL cannot make, or cannot escape for COPY.
    pub fn is_oversized(&self) -> String {
        let lengths =
            self.columns.iter().map(|column| format!(" + lockstep.text_length({})", sql::identifier(&column.name)));
        format!("0{} >= 2 ^ 29", lengths.collect::<String>())
    }

    pub fn row_hash(&self, salt: i32) -> String {
        hash(self.columns.iter().chain(&self.generated), salt)
    }

    pub fn key_hash(&self, salt: i32) -> String {
        hash(self.columns.iter().filter(|column| self.identifies(column)), salt)
    }
}

fn hash<'a>(columns: impl Iterator<Item = &'a Column>, salt: i32) -> String {
    let term = |(column, salt): (&Column, i32)| {
        let name = sql::identifier(&column.name);
        match column.form {
            Form::Word if column.is_key => format!("lockstep.hash_word({salt}, {name})"),
            Form::Word => format!("coalesce(lockstep.hash_word({salt}, {name}), {salt})"),
            Form::Bytes => format!("coalesce(lockstep.hash_bytes({name}, {salt}), {salt})"),
            Form::Uuid => format!("coalesce(uuid_hash_extended({name}, {salt}), {salt})"),
            Form::Text => format!("lockstep.hash_bytes(concat({name}), {salt} + num_nulls({name}))"),
        }
    };
    // Each column's salt is a large number of its own, so that no set of NULLs cancels out.
    let salts = (1..).map(|number| (xxhash_rust::xxh3::xxh3_64_with_seed(&salt.to_be_bytes(), number) >> 34) as i32);
    match columns.zip(salts).map(term).collect::<Vec<_>>().as_slice() {
        [] => "1::bigint".into(),
        // Without a last mixing, values that two rows have swapped would cancel in a bucket.
        terms => format!("lockstep.hash_word(0, ({})::bigint)", terms.join(" # ")),
    }
}
