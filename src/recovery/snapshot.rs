//! One database of one node, as it was at a known position.
//!
//! A snapshot holds no lock between tables, and its connections are ended as soon as anything waits
//! for one of them. Comparing therefore never holds up DDL, and has to be ready to start a table again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures_util::future::try_join_all;
use tokio_util::task::AbortOnDropHandle;

use super::setbacks::Disturbed;
use super::{BoxFuture, Result, Site};
use crate::journal::Cursor;
use crate::journal::record::{Record, Verb};
use crate::node::{Connection, HOME, Lazy, Node, install};
use crate::position::{Index, Position};
use crate::sql;

const YIELD_INTERVAL: Duration = Duration::from_millis(100);
const GIVE_WAY: &str = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = $1
    AND pid IN (SELECT unnest(pg_blocking_pids(pid)) FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND application_name !~ '^lockstep proxy \\w+ reading ')";

/// The cluster, as the place that good data comes from.
pub(crate) trait Source: Send + Sync {
    fn lead(&self) -> BoxFuture<'_, Result<Node>>;
    /// A snapshot on the lead, with its position.
    fn snapshot<'a>(&'a self, database: &'a str) -> BoxFuture<'a, Result<Snapshot>>;
    /// Waits until the journal and the lead's name log have all that has committed in a database.
    fn catch_up<'a>(&'a self, database: &'a str) -> BoxFuture<'a, Result>;
    /// Whether a node has this cluster's member list.
    fn knows<'a>(&'a self, node: &'a Node) -> BoxFuture<'a, Result<bool>>;
    /// Gives it that list.
    fn enrol<'a>(&'a self, node: &'a Node) -> BoxFuture<'a, Result>;
    /// The generation of the list, and the id of the present tenure.
    fn term(&self) -> (u64, String);
}

pub(crate) struct Snapshot {
    pub node: Node,
    pub database: String,
    /// The last commit that it shows.
    pub position: Position,
    /// It shows this database's records up to here, and none after.
    pub index: Index,
    pub(super) id: String,
    pub(super) application: String,
    pub(super) is_installed: bool,
    /// Sees the present, and not the snapshot.
    pub(super) present: Arc<Lazy>,
    /// Keeps the snapshot alive, and takes no lock.
    holder: Connection,
    _giving_way: AbortOnDropHandle<()>,
}

/// Which transactions a snapshot shows, by their 32-bit ids.
pub(crate) struct Visibility {
    next: u32,
    running: Vec<u32>,
}

/// Snapshots of every database on the lead, with no change to a role or a database between them.
pub(super) struct Cut(pub BTreeMap<String, Snapshot>);

impl Visibility {
    pub fn shows(&self, xid: u32) -> bool {
        self.next.wrapping_sub(xid).cast_signed() > 0 && !self.running.contains(&xid)
    }
}

impl Snapshot {
    /// Does the slow part of taking one, which [`Snapshot::take`] completes.
    pub async fn prepare(node: &Node, database: &str) -> Result<Snapshot> {
        let application = format!("{} reading {:08x}", node.application(), rand::random::<u32>());
        let mut holder = node.connect_with(database, &[("application_name", &application)]).await?;
        let present = Arc::new(Lazy::new(node, database));
        let (watcher, name) = (present.clone(), application.clone());
        let give_way = async move {
            loop {
                tokio::time::sleep(YIELD_INTERVAL).await;
                let _ = watcher.query(GIVE_WAY, &[&name]).await;
            }
        };
        Ok(Snapshot {
            node: node.clone(),
            database: database.into(),
            position: Position::default(),
            index: 0,
            id: String::new(),
            application,
            is_installed: install::is_installed(&mut holder).await?,
            present,
            holder,
            _giving_way: AbortOnDropHandle::new(tokio::spawn(give_way)),
        })
    }

    /// Takes it now, in place of an earlier one.
    pub async fn take(&mut self) -> Result<Visibility> {
        let sql = format!(
            "{}BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;
             SELECT pg_export_snapshot(), xid(pg_snapshot_xmax(s)), ARRAY(SELECT xid(pg_snapshot_xip(s))) FROM pg_current_snapshot() s",
            if self.id.is_empty() { "" } else { "ROLLBACK;" }
        );
        let row = self.holder.script(&sql).await?.pop().context("the node gave no snapshot")?;
        self.id = row.text(0).into();
        Ok(Visibility {
            next: row.parse(1)?,
            running: row.text(2).split([',', '{', '}']).filter_map(|xid| xid.parse().ok()).collect(),
        })
    }

    /// A snapshot of a node on which nothing commits, or whose position does not matter.
    pub async fn of(node: &Node, database: &str) -> Result<Snapshot> {
        let mut snapshot = Snapshot::prepare(node, database).await?;
        snapshot.take().await.map(|_| snapshot)
    }

    /// The position that a follower's own row gives.
    pub async fn stored_position(&mut self) -> Result<Position> {
        let row = self.holder.row("SELECT epoch, lsn FROM lockstep.progress", &[]).await?;
        Ok(Position { epoch: row.parse(0)?, lsn: row.parse(1)? })
    }

    /// A new connection, in a transaction that sees this snapshot.
    pub(super) async fn connect(&self) -> Result<Connection> {
        let settings = [
            ("application_name", self.application.as_str()),
            ("work_mem", "64MB"),
            ("max_parallel_workers_per_gather", "0"),
            ("constraint_exclusion", "off"),
            ("lock_timeout", "500ms"),
        ];
        let mut connection = self.node.connect_with(&self.database, &settings).await?;
        connection
            .script(&format!(
                "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT {}",
                sql::literal(&self.id)
            ))
            .await?;
        Ok(connection)
    }

    /// Fails if DDL has altered or dropped anything since. The server prints definitions from the
    /// present catalog, so what has been read of them holds only if none has.
    pub async fn require_same_schema(&self, site: &Site) -> Result {
        self.require_only(site, &[Verb::Create, Verb::Truncate]).await
    }

    /// Fails if its database has had any other operation since. An old snapshot reads a truncated table as empty.
    pub async fn require_only(&self, site: &Site, allowed: &[Verb]) -> Result {
        site.source.catch_up(&self.database).await?;
        let alters = |record: &Record| {
            let mut entries = record.operations.iter().flat_map(|operation| &operation.entries);
            record.database == self.database && entries.any(|entry| !allowed.contains(&entry.operation))
        };
        ensure!(
            !has_record(site, self.index, alters).await?,
            Disturbed(format!("the schema of \"{}\"", self.database))
        );
        Ok(())
    }
}

impl Cut {
    pub async fn take(site: &Site) -> Result<Cut> {
        let (before, heads) = site.journal.heads();
        let others = heads.keys().filter(|name| *name != HOME);
        let mut snapshots = try_join_all(others.map(|name| site.source.snapshot(name))).await?;
        // Roles are read in the last one, so they include all that the others depend on.
        snapshots.push(site.source.snapshot(HOME).await?);
        let is_global = |record: &Record| record.changes_access() || record.database_changes().next().is_some();
        ensure!(!has_record(site, before, is_global).await?, Disturbed("roles or databases".into()));
        Ok(Cut(snapshots.into_iter().map(|snapshot| (snapshot.database.clone(), snapshot)).collect()))
    }

    /// Every database shows all records up to here.
    pub fn floor(&self) -> Index {
        self.0.values().map(|snapshot| snapshot.index).min().unwrap_or(0)
    }
}

pub(super) async fn has_record(site: &Site, after: Index, wanted: impl Fn(&Record) -> bool) -> Result<bool> {
    let (mut cursor, last) = (Cursor::after(&site.journal, after), site.journal.last());
    while cursor.index() < last {
        if cursor.read().await?.iter().any(|record| wanted(record)) {
            return Ok(true);
        }
    }
    Ok(false)
}
