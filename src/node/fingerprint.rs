//! Compares two nodes that nothing is writing to: roles, databases, schemas, sequences and rows.

use std::collections::BTreeMap;

use futures_util::future::try_join;
use xxhash_rust::xxh3::xxh3_128;

use super::{Connection, HOME, Node, Reply, Result};
use crate::wire::frontend;

/// A reason names this many differences at most.
const DIFFERENCES_SHOWN: usize = 3;

const TABLES: &str = "SELECT c.oid::regclass FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
                       WHERE c.oid >= 16384 AND relkind = 'r' AND relpersistence = 'p' AND nspname <> 'lockstep'";

/// What differs between two nodes, in words, or `None` if they are identical.
pub async fn difference(left: &Node, right: &Node) -> Result<Option<String>> {
    let (left_version, right_version) = try_join(major_version(left), major_version(right)).await?;
    let deparsed = if left_version == right_version { "true" } else { "false" };
    for database in left.databases().await? {
        let (mut ours, mut theirs) = try_join(left.connect(&database), right.connect(&database)).await?;
        let mut differences =
            differing(try_join(definitions(&mut ours, deparsed), definitions(&mut theirs, deparsed)).await?);
        if differences.is_empty() {
            differences = differing(try_join(rows(&mut ours), rows(&mut theirs)).await?);
        }
        if !differences.is_empty() {
            let more = differences.len().saturating_sub(DIFFERENCES_SHOWN);
            differences.truncate(DIFFERENCES_SHOWN);
            let rest = if more > 0 { format!(" and {more} more") } else { String::new() };
            return Ok(Some(format!("in database \"{database}\": {}{rest}", differences.join(", "))));
        }
    }
    Ok(None)
}

type Print = BTreeMap<String, String>;

fn differing((mut left, right): (Print, Print)) -> Vec<String> {
    let changed: Vec<String> = right
        .into_iter()
        .filter(|(name, print)| left.remove(name).as_ref() != Some(print))
        .map(|(name, _)| name)
        .collect();
    left.into_keys().chain(changed).collect()
}

async fn major_version(node: &Node) -> Result<u32> {
    node.connect(HOME).await?.major_version().await
}

async fn definitions(connection: &mut Connection, deparsed: &str) -> Result<Print> {
    let lines = connection.query(include_str!("sql/fingerprint.sql"), &[deparsed]).await?;
    Ok(lines.iter().map(|line| (line.text(0).into(), line.text(1).into())).collect())
}

/// Sums the hashes of each table's rows. COPY reads them, since planning a query could run the
/// table owner's code with a superuser's rights.
async fn rows(connection: &mut Connection) -> Result<Print> {
    let mut print = Print::new();
    for table in connection.column(TABLES, &[]).await? {
        frontend::query(&mut connection.socket.output, format!("COPY {table} TO STDOUT"));
        let mut sum = 0u128;
        loop {
            match connection.reply().await? {
                Reply::CopyData(row) => sum = sum.wrapping_add(xxh3_128(&row)),
                Reply::Ready => break,
                _ => {}
            }
        }
        print.insert(format!("the rows of {table}"), sum.to_string());
    }
    Ok(print)
}
