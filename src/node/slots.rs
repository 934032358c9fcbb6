//! What a proxy holds on a node: its replication slots, and the lock that keeps other proxies out.

use std::time::Duration;

use super::{APPLICATION, Connection, Error, Result};
use crate::wire::backend::code;

/// An expression for the name of the current database's slot.
pub const NAME: &str = "(SELECT 'lockstep_' || oid FROM pg_database WHERE datname = current_database())";
/// The advisory lock: "lockstep" in ASCII.
const LOCK_KEY: &str = "7813573191660758384";
/// How long a slot or the lock may stay with a backend whose proxy has just gone.
const RELEASE_ATTEMPTS: u32 = 100;
const RELEASE_PAUSE: Duration = Duration::from_millis(20);

/// Takes the node for this process, for as long as the connection lasts. Says `false` if another
/// proxy has it.
pub async fn lock(home: &mut Connection) -> Result<bool> {
    // A connection of ours that was cut off can still hold it.
    let attempt = "SELECT pg_try_advisory_lock($1::bigint), (
                     SELECT count(pg_terminate_backend(pid)) FROM pg_locks JOIN pg_stat_activity USING (pid)
                      WHERE locktype = 'advisory' AND (classid::bigint << 32 | objid::bigint) = $1::bigint
                        AND pid <> pg_backend_pid() AND application_name = current_setting('application_name'))";
    for _ in 0..RELEASE_ATTEMPTS {
        if home.row(attempt, &[LOCK_KEY]).await?.is_true(0) {
            return Ok(true);
        }
        tokio::time::sleep(RELEASE_PAUSE).await;
    }
    Ok(false)
}

/// Ends the connections that this proxy or an earlier one left on the node, in one database or in all.
/// Gives how many there were.
pub async fn end_connections(home: &mut Connection, database: Option<&str>) -> Result<usize> {
    let sql = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
                WHERE starts_with(application_name, $1) AND usename = session_user AND pid <> pg_backend_pid() AND $2::name IN ('', datname)";
    home.query(sql, &[APPLICATION, database.unwrap_or_default()]).await.map(|ended| ended.len())
}

/// Creates the current database's slot. This waits for every open writer on the node.
pub async fn create(connection: &mut Connection) -> Result<()> {
    connection.script(&format!("SELECT pg_create_logical_replication_slot({NAME}, 'pgoutput')")).await.map(drop)
}

/// Creates the current database's slot as a copy of the home database's, which waits for nobody.
pub async fn copy_from_home(connection: &mut Connection) -> Result<()> {
    let sql = format!(
        "SELECT pg_copy_logical_replication_slot('lockstep_' || oid, {NAME}) FROM pg_database
          WHERE datname = $1 AND NOT EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = {NAME})"
    );
    connection.query(&sql, &[super::HOME]).await.map(drop)
}

pub async fn drop_all(connection: &mut Connection) -> Result<()> {
    let sql = r"SELECT pg_terminate_backend(active_pid), pg_drop_replication_slot(slot_name)
                  FROM pg_replication_slots WHERE slot_name ~ '^lockstep_\d+$'";
    let mut patience = Patience::default();
    loop {
        match connection.script(sql).await {
            Err(error) => patience.wait_for_slot(error).await?,
            Ok(_) => return Ok(()),
        }
    }
}

/// Counts the attempts on a slot that a connection which is ending still uses.
#[derive(Default)]
pub struct Patience(u32);

impl Patience {
    /// Pauses if another attempt may succeed, and gives the error back if not.
    pub async fn wait_for_slot(&mut self, error: Error) -> Result<()> {
        self.0 += 1;
        if self.0 == RELEASE_ATTEMPTS || !error.has_code(code::OBJECT_IN_USE) {
            return Err(error);
        }
        tokio::time::sleep(RELEASE_PAUSE).await;
        Ok(())
    }
}
