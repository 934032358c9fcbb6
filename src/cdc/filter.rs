//! Which databases and tables a consumer wants.

use std::collections::BTreeMap;

use crate::config;
use crate::journal::record::{DatabaseChange, NameEntry, Record, Verb};
use crate::sql::lexer::{Dialect, Lexer};

/// For some databases, the tables that are yet to be sent whole. No tables stand for all.
pub type Pending = BTreeMap<String, Vec<String>>;

#[derive(Clone, Debug, Default)]
pub(crate) struct Filter {
    /// With none, all.
    pub databases: Vec<String>,
    /// Each is `SCHEMA.TABLE` or a table in `public`, and may end in `*`. With none, all.
    pub tables: Vec<String>,
    /// Their changes are left out, since a snapshot will follow.
    pub pending: Pending,
}

/// Whether a pattern names a table, whose name is given as `SCHEMA.TABLE`.
pub fn matches(pattern: &str, name: &str) -> bool {
    let name = if pattern.contains('.') { Some(name) } else { name.strip_prefix("public.") };
    name.is_some_and(|name| pattern.strip_suffix('*').map_or(name == pattern, |start| name.starts_with(start)))
}

pub fn matches_any(patterns: &[String], name: &str) -> bool {
    patterns.is_empty() || patterns.iter().any(|pattern| matches(pattern, name))
}

/// The schema and the table that a name entry is about, if it is about a table or a part of one.
pub fn table_of(kind: &str, name: &str) -> Option<[String; 2]> {
    let tokens: Vec<_> = Lexer::new(name.as_bytes(), Dialect::default()).collect();
    let start = tokens.iter().position(|token| token.is("on")).map_or(0, |on| on + 1);
    let [schema, _, table, ..] = tokens.get(start..)? else { return None };
    (kind.starts_with("table") || start > 0)
        .then(|| [schema, table].map(|token| String::from_utf8_lossy(&token.value()).into_owned()))
}

impl Filter {
    pub fn of(consumer: &config::Consumer) -> Filter {
        Filter { databases: consumer.databases.clone(), tables: consumer.tables.clone(), pending: Pending::new() }
    }

    pub fn wants_database(&self, database: &str) -> bool {
        self.databases.is_empty() || self.databases.iter().any(|wanted| wanted == database)
    }

    /// A database comes and goes in the history of another.
    pub fn wants(&self, record: &Record) -> bool {
        self.wants_database(&record.database) || record.database_changes().any(|change| self.wants_change(change))
    }

    pub fn wants_change(&self, change: &DatabaseChange) -> bool {
        match change {
            DatabaseChange::Create { name, .. } | DatabaseChange::Remove { name } => self.wants_database(name),
            DatabaseChange::Rename { from, to } => self.wants_database(from) || self.wants_database(to),
        }
    }

    /// The wanted tables whose rows a commit has changed without events, by database. No tables stand for all.
    pub fn outdated_by(&self, record: &Record) -> Vec<(String, Vec<String>)> {
        let copies = record.database_changes().filter_map(|change| match change {
            DatabaseChange::Create { name, statement } if self.wants_database(name) => {
                let template = Lexer::new(statement.as_bytes(), Dialect::default()).nth(4)?;
                (!template.is_any(&["template0", "template1"])).then(|| (name.clone(), Vec::new()))
            }
            _ => None,
        });
        let entries = record.operations.iter().flat_map(|operation| &operation.entries);
        let tables = entries.filter(|_| self.wants_database(&record.database)).filter_map(|entry| self.outdated(entry));
        copies.chain(tables.map(|pattern| (record.database.clone(), vec![pattern]))).collect()
    }

    fn outdated(&self, NameEntry { operation, kind, name, old_name }: &NameEntry) -> Option<String> {
        let wanted =
            |name: &String| Some(table_of(kind, name)?.join(".")).filter(|name| matches_any(&self.tables, name));
        match (operation, kind.as_str()) {
            (_, "table values") => wanted(name),
            (Verb::Rename, "table") if old_name.as_ref().and_then(wanted).is_none() => wanted(name),
            (Verb::Rename, "schema") => {
                let schema = Lexer::new(name.as_bytes(), Dialect::default()).next()?;
                let schema = String::from_utf8_lossy(&schema.value()).into_owned();
                let is_in_it = |pattern: &String| pattern.split_once('.').map_or("public", |(own, _)| own) == schema;
                self.tables.iter().any(is_in_it).then(|| format!("{schema}.*"))
            }
            _ => None,
        }
    }

    pub fn wants_rows(&self, database: &str, schema: &str, table: &str) -> bool {
        let name = format!("{schema}.{table}");
        schema != "lockstep"
            && self.wants_database(database)
            && matches_any(&self.tables, &name)
            && self.pending.get(database).is_none_or(|pending| !matches_any(pending, &name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bare_name_is_in_public_and_a_star_ends_a_prefix() {
        for (pattern, name, expected) in [
            ("t", "public.t", true),
            ("t", "other.t", false),
            ("t", "public.t2", false),
            ("s.log_*", "s.log_7", true),
            ("s.*", "s2.t", false),
        ] {
            assert_eq!(matches(pattern, name), expected, "{pattern} {name}");
        }
    }
}
