//! Makes all that a database holds, apart from its tables' rows, what a snapshot of the lead shows.
//!
//! The DDL that the node has missed is run from the name log, which keeps its rows. Whatever still
//! differs after that is dropped, and made again from a dump of the lead's schema.

use std::collections::BTreeSet;

use anyhow::{Context, anyhow};

use super::difference::{Selection, Side};
use super::snapshot::Snapshot;
use super::table::Table;
use super::{Job, Result, dump};
use crate::node::fingerprint::{Fingerprint, Scope};
use crate::node::{self, Connection};
use crate::position::Position;

/// Dropping one thing can take a column from another, which then differs too.
const DROP_PASSES_MAX: usize = 5;
const LARGE_OBJECT: &str = "large object ";
/// A statement with several objects has an entry for each. One that is repeated has the same object again.
const MISSED: &str = "SELECT role, settings, definition FROM (
        SELECT *, (epoch, lsn, definition) IS NOT DISTINCT FROM lag((epoch, lsn, definition)) OVER log AND (kind, name) IS DISTINCT FROM lag((kind, name)) OVER log is_more
        FROM lockstep.names WHERE (epoch, lsn) > ($1, $2) AND (epoch, lsn) <= ($3, $4) WINDOW log AS (ORDER BY epoch, lsn, ordinal)) entries
    WHERE role IS NOT NULL AND is_more IS NOT TRUE AND definition !~* '^refresh' ORDER BY epoch, lsn, ordinal";
const PAGES: &str = "SELECT format('SELECT lockstep.write_large_object(%s, 2147483647, %L, %L)', loid, array_agg(pageno), array_agg(data)), max(pageno)
    FROM (SELECT * FROM pg_largeobject WHERE loid = $1 AND pageno > $2 ORDER BY pageno LIMIT 512) pages GROUP BY loid";

/// One database of a job's node, and the connection that changes it.
struct Workshop<'a> {
    job: &'a Job,
    database: &'a str,
    scope: &'a Scope,
    connection: Connection,
}

/// The position of the last entry in a node's name log, if it has one.
pub async fn last_named(connection: &mut Connection) -> Result<Option<Position>> {
    let last = connection
        .query("SELECT epoch, lsn FROM lockstep.names ORDER BY epoch DESC, lsn DESC LIMIT 1", &[])
        .await?
        .pop();
    Ok(last.map(|row| Ok::<_, node::Error>(Position { epoch: row.parse(0)?, lsn: row.parse(1)? })).transpose()?)
}

/// Keeps all rows of some tables that are about to go, if the job keeps rows.
pub async fn keep_rows(job: &Job, snapshot: &Snapshot, is_doomed: impl Fn(&str) -> bool) -> Result {
    if job.discarded.is_keeping() {
        let mut side = Side::open(snapshot, true).await?;
        for table in Table::all(&mut snapshot.connect().await?).await?.values().filter(|table| is_doomed(&table.name)) {
            job.discarded.keep(&mut side, table, Selection::All).await?;
        }
    }
    Ok(())
}

/// Drops everything in a database but Lockstep.
pub async fn wipe(job: &Job, database: &str, scope: &Scope) -> Result {
    let mut workshop = Workshop::open(job, database, scope).await?;
    let is_standard = |name: &str| name == "schema public" || name == "extension plpgsql";
    workshop
        .drop_all(|found| {
            found
                .0
                .iter()
                .filter(|(name, line)| line.removal.is_some() && !is_standard(name))
                .map(|(name, _)| name.clone())
                .collect()
        })
        .await?;
    Ok(workshop
        .connection
        .script("TRUNCATE lockstep.names; UPDATE lockstep.progress SET epoch = 0, lsn = '0/0'")
        .await
        .map(drop)?)
}

pub async fn mend(job: &Job, source: &Snapshot, scope: &Scope) -> Result {
    let mut reader = source.connect().await?;
    reader.script("SAVEPOINT idle").await?;
    let wanted = Fingerprint::read(&mut reader, scope).await?;
    reader.script("ROLLBACK TO idle").await?;
    source.require_same_schema(&job.site).await?;

    let mut workshop = Workshop::open(job, &source.database, scope).await?;
    let is_caught_up = workshop.catch_up(source).await?;
    let local = |found: &Fingerprint| {
        let is_local =
            |name: &&str| !["role ", "database ", "the password "].iter().any(|global| name.starts_with(global));
        wanted.differences(found).filter(is_local).map(String::from).collect::<BTreeSet<_>>()
    };
    let mut found = workshop.drop_all(local).await?;
    let mut first_error = None;
    let needs_dump =
        |name: &String| !name.starts_with(LARGE_OBJECT) && wanted.0.get(name).is_some_and(|line| line.remedy.is_none());
    if !is_caught_up || local(&found).iter().any(needs_dump) {
        let script = dump::dump(&job.site, source, &["--schema-only"], None).await?;
        source.require_same_schema(&job.site).await?;
        if wanted.0.contains_key("schema public") {
            workshop.connection.script("CREATE SCHEMA IF NOT EXISTS public").await?;
        }
        first_error = dump::restore(job, &source.database, script.as_slice()).await?;
        found = workshop.fingerprint().await?;
        // A partition that is attached gets indexes from its parent, which need not be those that the lead gave it.
        let indexes = |found: &Fingerprint| {
            local(found).into_iter().filter(|name| name.starts_with("index ")).collect::<BTreeSet<_>>()
        };
        if !indexes(&found).is_empty() {
            workshop.drop_all(indexes).await?;
            first_error = dump::restore(job, &source.database, script.as_slice()).await?;
            found = workshop.fingerprint().await?;
        }
    }

    // Large objects come before the privileges on them.
    let differences = local(&found);
    for name in &differences {
        if let Some(oid) = name.strip_prefix(LARGE_OBJECT).filter(|_| wanted.0.contains_key(name)) {
            workshop.copy_large_object(&mut reader, oid).await?;
        } else if let Some(remedy) = wanted.0.get(name).and_then(|line| line.remedy.as_ref()) {
            let outcome = dump::run(job, &source.database, &mut workshop.connection, remedy).await;
            first_error = first_error.or(outcome.err());
        }
    }
    if !differences.is_empty() {
        found = workshop.fingerprint().await?;
    }
    // A view that has just been made from the lead's own text can still print differently.
    let prints_otherwise = |name: &String| {
        ["view ", "materialized view ", "rule "].iter().any(|kind| name.starts_with(kind))
            && found.0.contains_key(name)
            && wanted.0.contains_key(name)
    };
    if let Some(name) = local(&found).into_iter().find(|name| !prints_otherwise(name)) {
        let error = first_error.unwrap_or_else(|| anyhow!("it stays different"));
        return Err(error.context(format!("cannot make {name} in \"{}\" as the lead has it", source.database)));
    }
    Ok(())
}

impl<'a> Workshop<'a> {
    async fn open(job: &'a Job, database: &'a str, scope: &'a Scope) -> Result<Workshop<'a>> {
        let mut connection = job.connect(database).await?;
        // An earlier job may have been cut short.
        connection.script("SELECT lockstep.untame()").await?;
        Ok(Workshop { job, database, scope, connection })
    }

    async fn fingerprint(&mut self) -> Result<Fingerprint> {
        Ok(Fingerprint::read(&mut self.connection, self.scope).await?)
    }

    /// Runs a statement with users' event triggers silent. Says whether it succeeded.
    async fn attempt(&mut self, sql: &str, parameters: &[&str]) -> Result<bool> {
        self.connection.send("SELECT lockstep.mute_event_triggers(true)", &[]);
        self.connection.send(sql, parameters);
        match self.connection.query("SELECT lockstep.mute_event_triggers(false)", &[]).await {
            Err(error) if error.is_disconnect() || error.has_code(crate::wire::backend::code::LOCK_NOT_AVAILABLE) => {
                Err(error.into())
            }
            outcome => {
                Ok(outcome.inspect_err(|error| tracing::debug!("a repair passes over a statement: {error}")).is_ok())
            }
        }
    }

    /// Runs the DDL that the node has missed, if it has a past to build on. Says whether all of it succeeded.
    async fn catch_up(&mut self, source: &Snapshot) -> Result<bool> {
        let row = self.connection.row("SELECT epoch, lsn FROM lockstep.progress", &[]).await?;
        let stored = Position { epoch: row.parse(0)?, lsn: row.parse(1)? };
        if stored == Position::default() {
            return Ok(true);
        }
        let from = stored.max(last_named(&mut self.connection).await?.unwrap_or_default());
        let bounds =
            [from, source.position].map(|position| [position.epoch.to_string(), position.lsn.to_string()]).concat();
        let missed = source.present.query(MISSED, &bounds.iter().map(String::as_str).collect::<Vec<_>>()).await?;
        let mut is_whole = true;
        for entry in &missed {
            is_whole &= self
                .attempt("SELECT lockstep.run_as($1, $2, $3, NULL)", &[0, 1, 2].map(|column| entry.text(column)))
                .await?;
        }
        if !missed.is_empty() {
            self.job.tally().note(self.database, &format!("{} statements from the name log", missed.len()));
        }
        // Another attempt must not run them again.
        self.connection.query("UPDATE lockstep.progress SET epoch = $1, lsn = $2", &[&bounds[2], &bounds[3]]).await?;
        Ok(is_whole)
    }

    /// Drops those of the node's things that `doomed` names, until no more can be. Gives what is left.
    async fn drop_all(&mut self, doomed: impl Fn(&Fingerprint) -> BTreeSet<String>) -> Result<Fingerprint> {
        let mut found = self.fingerprint().await?;
        for _ in 0..DROP_PASSES_MAX {
            let (names, mut has_dropped) = (doomed(&found), false);
            names.iter().for_each(|name| self.job.tally().note(self.database, name));
            if self.job.discarded.is_keeping() && !names.is_empty() {
                let snapshot = Snapshot::of(&self.job.node, self.database).await?;
                keep_rows(self.job, &snapshot, |table| names.contains(&format!("table {table}"))).await?;
            }
            for removal in names.iter().filter_map(|name| found.0.get(name)?.removal.as_ref()) {
                has_dropped |= self.attempt(removal, &[]).await?;
            }
            if !has_dropped {
                break;
            }
            found = self.fingerprint().await?;
        }
        Ok(found)
    }

    async fn copy_large_object(&mut self, reader: &mut Connection, oid: &str) -> Result {
        self.connection.query("SELECT lo_create($1)", &[oid]).await?;
        let mut last = "-1".to_owned();
        while let Some(pages) = reader.query(PAGES, &[oid, &last]).await?.pop() {
            self.connection.script(pages.text(0)).await.context("cannot copy a large object to it")?;
            last = pages.text(1).into();
        }
        Ok(())
    }
}
