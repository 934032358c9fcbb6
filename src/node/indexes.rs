//! The one case in which a follower's constraint may refuse what the lead has committed.
//!
//! DROP INDEX CONCURRENTLY stops enforcing a unique index some time before its last commit, which
//! is the first that the stream shows of it. Duplicates can get to a follower in between.

use super::{Error, Node, Result};
use crate::sql;

/// The unique indexes that are enforced, each with its definition apart from its name.
const ENFORCED: &str =
    "SELECT indexrelid, relname, replace(pg_get_indexdef(indexrelid), format('INDEX %I ON', relname), '') shape
    FROM pg_index JOIN pg_class c ON c.oid = indexrelid JOIN pg_namespace n ON n.oid = relnamespace
    WHERE nspname = $1 AND indisunique AND indisready AND NOT indisprimary";

/// Stops the follower, too, from enforcing the index that `violation` names, if the lead enforces
/// none like it under any name. Otherwise the violation stands, and is given back.
pub async fn release_if_being_dropped(follower: &Node, lead: &Node, database: &str, violation: Error) -> Result<()> {
    let Error::Server(report) = &violation else { return Err(violation) };
    let [schema, index] = [report.text(b's'), report.text(b'n')];
    let kept = lead.connect(database).await?.column(&format!("SELECT shape FROM ({ENFORCED}) e"), &[&schema]).await?;
    let release = format!(
        "UPDATE pg_index i SET indisvalid = false, indisready = false FROM ({ENFORCED}) e
         WHERE e.indexrelid = i.indexrelid AND relname = $2 AND shape <> ALL ($3) RETURNING true"
    );
    let released = follower.connect(database).await?.query(&release, &[&schema, &index, &sql::array(&kept)]).await?;
    if released.is_empty() { Err(violation) } else { Ok(()) }
}
