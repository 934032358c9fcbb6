//! What a server needs before it can be a node, and the statement that gives it each thing.

use std::fmt;
use std::ops::RangeInclusive;

use super::{Error, HOME, Node, Result};
use crate::sql;
use crate::wire::backend::code;

const MAJOR_VERSIONS: RangeInclusive<u32> = 15..=18;
/// Slots and senders that are suggested beyond those needed now, for databases to come.
const SPARE_SLOTS: u32 = 10;

/// One thing that is missing.
#[derive(Debug)]
pub struct Problem {
    pub what: String,
    pub fix: String,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}. Fix: {}", self.what, self.fix)
    }
}

const FACTS: &str = r"
    SELECT current_setting('server_version_num')::int / 10000, pg_is_in_recovery(),
           (SELECT count(*) FROM pg_database WHERE datallowconn),
           (SELECT count(*) FROM pg_replication_slots WHERE slot_name !~ '^lockstep_\d+$'),
           current_setting('max_replication_slots'), current_setting('max_wal_senders'),
           current_setting('wal_level'), current_setting('track_counts'),
           current_setting('output_plugin_libraries', true) !~ '\mpgoutput\M'";
const DATABASES: &str = "SELECT datname, pg_encoding_to_char(encoding), datallowconn FROM pg_database WHERE datname <> 'template0' AND datconnlimit <> -2";

/// Everything that the node lacks. A node that cannot be asked has that as its one problem.
pub async fn problems(node: &Node) -> Vec<Problem> {
    inspect(node).await.unwrap_or_else(|error| {
        let user = sql::identifier(&node.access.backend.user);
        let (what, fix) = match &error {
            // The proxy's own settings are refused to anyone else.
            _ if error.has_code("42501") => {
                (format!("the backend user {user} is not a superuser"), format!("ALTER ROLE {user} SUPERUSER;"))
            }
            _ if error.has_code(code::NO_SUCH_DATABASE) => {
                (format!("it has no database \"{HOME}\""), format!("CREATE DATABASE {HOME};"))
            }
            _ if error.has_code(code::INVALID_PASSWORD) => {
                (error.to_string(), format!("correct [backend] password, or ALTER ROLE {user} PASSWORD '…';"))
            }
            Error::Io(_) => {
                (format!("cannot connect: {error}"), "start the server, or correct its host and port".into())
            }
            _ => (error.to_string(), "see the server's log and its pg_hba.conf".into()),
        };
        vec![Problem { what, fix }]
    })
}

/// Fails with all the node's problems in one message.
pub async fn require(node: &Node) -> Result<()> {
    let problems: Vec<String> = problems(node).await.iter().map(Problem::to_string).collect();
    if problems.is_empty() { Ok(()) } else { Err(Error::Unfit(problems.join(" "))) }
}

async fn inspect(node: &Node) -> Result<Vec<Problem>> {
    let mut connection = node.connect(HOME).await?;
    let facts = connection.row(FACTS, &[]).await?;
    let mut problems = Vec::new();
    let mut lacks = |what: String, fix: String| problems.push(Problem { what, fix });
    let restart_with = |setting: String| format!("ALTER SYSTEM SET {setting}; then restart the server");

    let version: u32 = facts.parse(0)?;
    if !MAJOR_VERSIONS.contains(&version) {
        lacks(
            format!("it runs PostgreSQL {version}"),
            format!("use a version from {} to {}", MAJOR_VERSIONS.start(), MAJOR_VERSIONS.end()),
        );
    }
    if facts.is_true(1) {
        lacks("it is a standby".into(), "SELECT pg_promote();".into());
    }
    if facts.text(6) != "logical" {
        lacks(format!("wal_level is {}", facts.text(6)), restart_with("wal_level = logical".into()));
    }
    if facts.is_true(8) {
        lacks(
            "output_plugin_libraries lacks pgoutput".into(),
            "add pgoutput to that setting; then reload the server".into(),
        );
    }
    if facts.text(7) != "on" {
        lacks("track_counts is off".into(), "ALTER SYSTEM SET track_counts = on; SELECT pg_reload_conf();".into());
    }
    let needed = facts.parse::<u32>(2)? + facts.parse::<u32>(3)?;
    for (column, setting) in [(4, "max_replication_slots"), (5, "max_wal_senders")] {
        if facts.parse::<u32>(column)? < needed {
            let what = format!("{setting} is {}, and its databases and other slots need {needed}", facts.text(column));
            lacks(what, restart_with(format!("{setting} = {}", needed + SPARE_SLOTS)));
        }
    }
    for database in connection.query(DATABASES, &[]).await? {
        let name = sql::identifier(database.text(0));
        if database.text(1) == "SQL_ASCII" {
            lacks(
                format!("database {name} has the encoding SQL_ASCII"),
                "dump it, and restore it into one made with CREATE DATABASE … ENCODING 'UTF8' TEMPLATE template0;"
                    .into(),
            );
        }
        if !database.is_true(2) {
            lacks(
                format!("database {name} allows no connections"),
                format!("ALTER DATABASE {name} ALLOW_CONNECTIONS true CONNECTION LIMIT 0;"),
            );
        }
    }
    Ok(problems)
}

/// Fails unless the node has a slot and a sender to spare for one more database.
pub async fn require_room_for_database(node: &Node) -> Result<()> {
    let facts = node.connect(HOME).await?.row(FACTS, &[]).await?;
    let used = facts.parse::<u32>(2)? + facts.parse::<u32>(3)?;
    if used < facts.parse::<u32>(4)?.min(facts.parse(5)?) {
        return Ok(());
    }
    Err(Error::Unfit(format!("node {} has no replication slot left for another database", node.name())))
}
