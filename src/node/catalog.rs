//! Reads from a database what its tables and functions lead to.

use rustc_hash::FxHashMap;

use super::{Node, Result};
use crate::sql::effects::{Catalog, Effects, Fact, Flags, Form, Mentions, Reference, Use};
use crate::sql::lexer::Dialect;

/// The names of users' types by OID, but for the row types of tables.
pub type Types = FxHashMap<u32, String>;

const TYPES: &str = "SELECT t.oid, t.oid::regtype FROM pg_type t JOIN pg_type e ON e.oid = CASE t.typcategory WHEN 'A' THEN t.typelem ELSE t.oid END
                       LEFT JOIN pg_class c ON c.oid = e.typrelid WHERE t.oid >= 16384 AND coalesce(relkind, 'c') = 'c'";

pub async fn load(node: &Node, database: &str) -> Result<(Catalog, Types)> {
    let mut connection = node.connect_with(database, &[("lock_timeout", "200ms")]).await?;
    let rows = connection.script(include_str!("sql/facts.sql")).await?;
    let types = connection
        .script(TYPES)
        .await?
        .iter()
        .map(|row| Ok((row.parse(0)?, row.text(1).into())))
        .collect::<Result<_>>()?;
    let build = move || {
        let facts = rows.iter().map(|row| {
            let usage = match row.text(0) {
                "write" => Use::Write,
                "insert" => Use::Insert,
                "target" => Use::Target,
                "draw" => Use::Draw,
                "call" => Use::Call,
                _ => Use::Mention,
            };
            let flags = match row.text(2) {
                "writes" => Flags::WRITES,
                "opaque" => Flags::OPAQUE,
                "state" => Flags::KEEPS_STATE,
                "rows" => Flags::ADDS_ROWS,
                "clock" => Flags::READS_CLOCK,
                "local" => Flags::LOCAL,
                "impure" => Flags::IMPURE,
                "types" => Flags::READS_TYPES,
                "external" => Flags::EXTERNAL,
                "catalog" => Flags::OPAQUE | Flags::EDITS_CATALOG,
                "unknown" => Flags::UNKNOWN,
                "procedure" => Flags::UNKNOWN | Flags::COMMITS,
                _ => Flags::empty(),
            };
            Fact {
                subject: Reference::new(usage, row.text(1).as_bytes()),
                effects: Effects { flags, sequences: row.parse(3).into_iter().filter(|&oid| oid != 0).collect() },
                runs: Mentions::of(row.text(4).as_bytes(), Dialect::default(), Form::Body),
                deferred: row.text(2) == "deferred",
            }
        });
        Catalog::new(facts.collect())
    };
    Ok((tokio::task::spawn_blocking(build).await.map_err(std::io::Error::other)?, types))
}
