//! The one case in which a follower's constraint may refuse what the lead has committed.
//!
//! DROP INDEX CONCURRENTLY stops enforcing a unique index some time before its last commit, which
//! is the first that the stream shows of it. Duplicates can get to a follower in between.

use super::{Error, Node, Result};

const ENFORCED: &str = "FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
                         WHERE c.oid = indexrelid AND nspname = $1 AND relname = $2 AND indisunique AND indisready AND NOT indisprimary";

/// Stops the follower, too, from enforcing the index that `violation` names, if the lead has.
/// Otherwise the violation stands, and is given back.
pub async fn release_if_being_dropped(follower: &Node, lead: &Node, violation: Error) -> Result<()> {
    let Error::Server(report) = &violation else { return Err(violation) };
    let [schema, index] =
        [b's', b'n'].map(|field| String::from_utf8_lossy(report.field(field).unwrap_or_default()).into_owned());
    let is_enforced = async |node: &Node, database: &str| {
        let sql = format!("SELECT FROM pg_index WHERE EXISTS (SELECT {ENFORCED})");
        Ok::<_, Error>(!node.connect(database).await?.query(&sql, &[&schema, &index]).await?.is_empty())
    };
    for database in follower.databases().await? {
        if is_enforced(follower, &database).await? && !is_enforced(lead, &database).await? {
            let sql = format!("UPDATE pg_index SET indisvalid = false, indisready = false {ENFORCED}");
            return follower.connect(&database).await?.query(&sql, &[&schema, &index]).await.map(drop);
        }
    }
    Err(violation)
}
