//! The statements that write one table's rows on a follower.
//!
//! A value always goes from its text straight to its type's input function, as a parameter or
//! through `json_to_recordset`. A cast from text would run whatever cast the type's owner defined.

use serde::Deserialize;

use super::{Error, Result};
use crate::journal::change::Table;
use crate::{node, sql};

/// A copy of a system catalog has columns of this type, whose input function takes nothing.
const NODE_TREE: &str = "pg_node_tree";

/// What `lockstep.describe` says.
#[derive(Deserialize)]
struct Description {
    oid: u32,
    guarded: bool,
    other_unique: bool,
    columns: Vec<Column>,
}

#[derive(Clone, Deserialize)]
pub struct Column {
    name: String,
    #[serde(rename = "type")]
    type_name: String,
    /// The type under any domains.
    base: String,
    generated: bool,
    /// GENERATED ALWAYS AS IDENTITY, which UPDATE cannot set.
    always: bool,
    /// Set for `json` and `jsonb`, which would take a JSON string for a value of their own.
    json: Option<String>,
    key: bool,
    /// Its type is, or holds, a domain that is NOT NULL.
    forbids_null: bool,
    /// It is an array or a composite.
    is_nested: bool,
    /// The operator of an index that can find rows by this column.
    equals: Option<String>,
    /// Its values travel as hexadecimal bytes.
    #[serde(skip)]
    pub raw: bool,
    /// Its place in a tuple.
    #[serde(skip)]
    pub at: usize,
}

#[derive(Clone)]
pub struct Plan {
    /// The table's OID on this node.
    pub oid: u32,
    /// The table's name, quoted.
    pub relation: String,
    /// Writing runs code that a user wrote, and must happen with the owner's rights.
    pub guarded: bool,
    /// The order of updates matters, since a unique value can pass from one row to another.
    pub other_unique: bool,
    /// Without a key, a row is found by all its values.
    pub keyed: bool,
    /// The columns that are written, which are all but the generated ones.
    pub columns: Vec<Column>,
    pub width: usize,
    /// Some columns bypass their input functions, which only set-wise statements can write.
    pub raw: bool,
    pub insert_one: String,
    pub update_one: String,
    pub delete_one: String,
}

impl Plan {
    pub fn new(table: &Table, description: &str) -> Result<Plan> {
        let Description { oid, mut guarded, other_unique, mut columns } =
            serde_json::from_str(description).map_err(node::Error::from)?;
        let relation = sql::qualified(&table.schema, &table.name);
        let keyed =
            columns.iter().any(|column| column.key) && !columns.iter().any(|column| column.key && column.generated);
        let differs = || Error::Diverged(format!("its table {relation} has other columns than the lead's"));
        if !table.columns.iter().all(|name| columns.iter().any(|column| column.name == *name)) {
            return Err(differs());
        }
        columns.retain(|column| !column.generated);
        for column in &mut columns {
            column.at = table.columns.iter().position(|name| *name == column.name).ok_or_else(differs)?;
            column.name = sql::identifier(&column.name);
            column.raw = column.base == NODE_TREE;
        }
        guarded |= columns.iter().any(|column| column.forbids_null && column.is_nested);
        let raw = columns.iter().any(|column| column.raw);
        let (insert_one, update_one, delete_one) = Default::default();
        let mut plan = Plan {
            oid,
            relation,
            guarded,
            other_unique,
            keyed,
            columns,
            width: table.columns.len(),
            raw,
            insert_one,
            update_one,
            delete_one,
        };
        plan.insert_one = format!(
            "{} SELECT {}",
            plan.insert_into(),
            list(plan.columns.iter().enumerate(), |(n, column)| format!("${}::{}", n + 1, column.type_name))
        );
        plan.update_one = plan.update_one_except(&[]);
        plan.delete_one =
            format!("DELETE FROM ONLY {} t WHERE {}", plan.relation, plan.same_key(|n, _| format!("${}", n + 1)));
        Ok(plan)
    }

    /// The plan for a row whose text is not valid in its encoding. A C function can store such
    /// text, and no input function takes it.
    pub fn for_broken_text(&self) -> Plan {
        let mut plan = Plan { raw: true, ..self.clone() };
        for column in &mut plan.columns {
            column.raw |= ["text", "character varying", "bpchar"].contains(&column.base.as_str());
        }
        plan
    }

    /// Whether a domain would refuse one of these nulls, unless the row is written as a guarded one.
    pub fn forbids(&self, is_null: impl Fn(usize) -> bool) -> bool {
        !self.guarded && self.columns.iter().any(|column| column.forbids_null && is_null(column.at))
    }

    /// The columns by which a row is found.
    pub fn identity(&self) -> impl Iterator<Item = &Column> + Clone {
        self.columns.iter().filter(|column| column.key || !self.keyed)
    }

    /// The columns that an update in place sets, when those at `unchanged` are left alone.
    pub fn settable(&self, unchanged: &[usize]) -> impl Iterator<Item = &Column> + Clone {
        self.columns.iter().filter(move |column| !column.key && !unchanged.contains(&column.at))
    }

    pub fn can_update_in_place(&self, unchanged: &[usize]) -> bool {
        self.keyed && self.settable(unchanged).next().is_some() && !self.settable(unchanged).any(|column| column.always)
    }

    /// Its parameters are the key, and then the settable columns.
    pub fn update_one_except(&self, unchanged: &[usize]) -> String {
        let first = self.identity().count() + 1;
        let settings =
            list(self.settable(unchanged).enumerate(), |(n, column)| format!("{} = ${}", column.name, first + n));
        format!("UPDATE ONLY {} t SET {settings} WHERE {}", self.relation, self.same_key(|n, _| format!("${}", n + 1)))
    }

    pub fn takes_copy(&self) -> bool {
        !self.guarded && !self.raw && !self.columns.is_empty()
    }

    pub fn copy(&self) -> String {
        format!("COPY {} ({}) FROM STDIN", self.relation, list(&self.columns, |column| column.name.clone()))
    }

    pub fn insert_many(&self) -> String {
        format!(
            "{} SELECT {} FROM {}",
            self.insert_into(),
            list(&self.columns, |column| column.value(NEW)),
            self.source(false, Some(&[]))
        )
    }

    pub fn update_many(&self, unchanged: &[usize]) -> String {
        let settings = list(self.settable(unchanged), |column| format!("{} = {}", column.name, column.value(NEW)));
        format!(
            "UPDATE ONLY {} t SET {settings} FROM {} WHERE {}",
            self.relation,
            self.source(true, Some(unchanged)),
            self.same_old_key()
        )
    }

    /// Updates by deleting all the rows and then inserting them all, which no key or unique value can trip.
    pub fn replace_many(&self, unchanged: &[usize]) -> String {
        let values = list(&self.columns, |column| match unchanged.contains(&column.at) {
            true => format!("t.{} AS {NEW}{}", column.name, column.at),
            false => format!("{} AS {NEW}{}", column.value(NEW), column.at),
        });
        format!(
            "WITH gone AS (DELETE FROM ONLY {} t USING {} WHERE {} RETURNING {values}) {} SELECT * FROM gone WHERE (SELECT count(*) FROM gone) > 0",
            self.relation,
            self.source(true, Some(unchanged)),
            self.same_old_key(),
            self.insert_into()
        )
    }

    /// `is_filled` says whether a column is non-null in every row, so that its index can find them.
    pub fn delete_many(&self, count: usize, is_filled: impl Fn(&Column) -> bool) -> String {
        let (relation, source) = (&self.relation, self.source(true, None));
        if self.keyed {
            return format!("DELETE FROM ONLY {relation} t USING {source} WHERE {}", self.same_old_key());
        }
        // Rows are compared as text, since `=` is missing for some types and too loose for others,
        // and duplicates are paired by number. The first `count` matches nearly always are the
        // right ones, which ends the scan early.
        let indexed = self
            .columns
            .iter()
            .filter(|column| !column.raw && is_filled(column))
            .find_map(|column| Some((column, column.equals.as_ref()?)));
        let narrowed =
            indexed.map_or("true".into(), |(Column { name, base, at, .. }, equals)| match base.ends_with("[]") {
                true => "true".into(),
                false => format!("t.{name}::{base} {equals} ANY (ARRAY(SELECT {OLD}{at}::{base} FROM wanted))"),
            });
        let (old, current) = (
            list(&self.columns, |column| column.value(OLD)),
            list(&self.columns, |column| format!("t.{}", column.name)),
        );
        let paired = |limit: &str| {
            format!(
                "ARRAY(SELECT place FROM (SELECT *, row_number() OVER (PARTITION BY image) n FROM (
                   SELECT * FROM (SELECT t.ctid place, ROW({current})::text COLLATE \"C\" image FROM ONLY {relation} t WHERE {narrowed}) x
                    WHERE (image IN (SELECT image FROM wanted)) IS TRUE LIMIT {limit}) y) z JOIN wanted USING (image, n))"
            )
        };
        format!(
            "WITH wanted AS MATERIALIZED (SELECT *, row_number() OVER (PARTITION BY image) n FROM (SELECT *, ROW({old})::text COLLATE \"C\" image FROM {source}) w),
                  quick AS MATERIALIZED (SELECT {} places)
             DELETE FROM ONLY {relation} WHERE ctid = ANY ((SELECT CASE cardinality(places) WHEN {count} THEN places ELSE {} END FROM quick)::tid[])",
            paired(&count.to_string()),
            paired("ALL")
        )
    }

    fn insert_into(&self) -> String {
        match self.columns.is_empty() {
            true => format!("INSERT INTO {}", self.relation),
            false => format!(
                "INSERT INTO {} ({}) OVERRIDING SYSTEM VALUE",
                self.relation,
                list(&self.columns, |column| column.name.clone())
            ),
        }
    }

    /// The rows of the JSON parameter: with old values, and with new ones but for those given.
    fn source(&self, old: bool, new_except: Option<&[usize]>) -> String {
        let olds = self.identity().filter(|_| old).map(|column| (OLD, column));
        let news = self
            .columns
            .iter()
            .filter(|column| new_except.is_some_and(|except| !except.contains(&column.at)))
            .map(|column| (NEW, column));
        let fields = olds.chain(news).map(|(age, column)| {
            format!(
                "{age}{} {}",
                column.at,
                if column.json.is_some() || column.raw { "text" } else { &column.type_name }
            )
        });
        format!("json_to_recordset($1::json) u ({})", list(fields.chain(["nothing int".into()]), |field| field))
    }

    fn same_old_key(&self) -> String {
        self.same_key(|_, column| column.value(OLD))
    }

    fn same_key(&self, value: impl Fn(usize, &Column) -> String) -> String {
        let terms = self.identity().enumerate().map(|(n, column)| {
            let Column { name, base, equals, .. } = column;
            format!("t.{name}::{base} {} {}::{base}", equals.as_deref().unwrap_or("="), value(n, column))
        });
        terms.collect::<Vec<_>>().join(" AND ")
    }
}

/// The letters that start the JSON names of old and new values.
pub const OLD: char = 'o';
pub const NEW: char = 'n';

impl Column {
    fn value(&self, age: char) -> String {
        match &self.json {
            _ if self.base == NODE_TREE => format!("lockstep.raw_tree(decode(u.{age}{}, 'hex'))", self.at),
            _ if self.raw => format!("lockstep.raw_text(decode(u.{age}{}, 'hex'))::{}", self.at, self.type_name),
            Some(json) => format!("u.{age}{}::{json}", self.at),
            None => format!("u.{age}{}", self.at),
        }
    }
}

fn list<T>(items: impl IntoIterator<Item = T>, text: impl FnMut(T) -> String) -> String {
    items.into_iter().map(text).collect::<Vec<_>>().join(", ")
}
