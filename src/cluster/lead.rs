//! The lead as sessions see it, from the moment that it serves until it is lost or hands over.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::try_join_all;
use parking_lot::Mutex;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::commits::Commits;
use super::database::{Database, Lease};
use super::hosts::{Host, Hosts};
use super::logins::Logins;
use super::members::Tenure;
use super::tend::Attendance;
use super::{Cluster, feed, health};
use crate::node::{self, HOME, Lazy, Node};
use crate::wire::scram::Verifier;

pub struct Lead {
    pub node: Node,
    pub host: Arc<Host>,
    pub commits: Arc<Commits>,
    pub logins: Logins,
    /// The cluster's id, which a forced promotion changes.
    pub history: String,
    hosts: Arc<Hosts>,
    pub(super) tenure: Tenure,
    pub(super) epoch: AtomicU32,
    pub(super) server_start: String,
    pub(super) home: Lazy,
    /// For the proxy's own writes, which can wait for a lock.
    pub(super) writer: Lazy,
    pub(super) databases: Mutex<BTreeMap<String, Arc<Database>>>,
    /// Held while a database is being created, renamed or dropped.
    pub(super) changing_databases: Arc<tokio::sync::Mutex<()>>,
    /// Tells sessions to leave.
    lost: CancellationToken,
    /// The same, for paths on which the token's lock would show.
    is_lost: AtomicBool,
    /// Tells the feeds to stop. In a switchover that comes later.
    pub(super) stopped: CancellationToken,
    pub(super) tasks: TaskTracker,
    pub(super) failure: OnceLock<String>,
    pub blame: OnceLock<Blame>,
    paused: AtomicBool,
    pub(super) open_transactions: AtomicUsize,
}

/// What stopped a lead's stream, where that could stop the next lead's too.
pub enum Blame {
    /// The commit of this transaction cannot be read, for this reason.
    Commit(u32, String),
    Unknown,
}

/// One open transaction, which a pause waits for.
pub struct Admission(Arc<Lead>);

/// Keeps new transactions from starting, until it is dropped.
pub struct Pause<'a> {
    lead: &'a Lead,
    /// No transaction is open any more.
    pub drained: bool,
}

impl Lead {
    pub(super) fn new(cluster: &Cluster, Attendance { node, host, server_start, .. }: &Attendance) -> Arc<Lead> {
        let members = cluster.roster.current();
        let stopped = CancellationToken::new();
        Arc::new(Lead {
            node: node.clone(),
            host: host.clone(),
            commits: cluster.commits.clone(),
            logins: Logins::default(),
            history: members.cluster.clone(),
            hosts: cluster.hosts.clone(),
            tenure: members.tenure.clone(),
            epoch: AtomicU32::new(members.epoch),
            server_start: server_start.into(),
            home: Lazy::new(node, HOME),
            writer: Lazy::new(node, HOME),
            databases: Mutex::default(),
            changing_databases: Arc::default(),
            lost: stopped.child_token(),
            is_lost: AtomicBool::new(false),
            stopped,
            tasks: TaskTracker::new(),
            failure: OnceLock::new(),
            blame: OnceLock::new(),
            paused: AtomicBool::new(false),
            open_transactions: AtomicUsize::new(0),
        })
    }

    /// Starts capturing each of the journal's databases that is on the node and not captured yet.
    pub(super) async fn open_databases(self: &Arc<Self>) -> node::Result<()> {
        let heads = self.commits.journal.heads().1;
        let existing = self.home.query("SELECT datname FROM pg_database WHERE datconnlimit <> -2", &[]).await?;
        let wanted = existing
            .iter()
            .map(|row| row.text(0))
            .filter(|name| heads.contains_key(*name) && !self.databases.lock().contains_key(*name));
        let opened = try_join_all(wanted.map(|name| Database::open(self, name))).await?;
        // All are listed before any is fed, since a feed waits for the others.
        self.databases.lock().extend(opened.iter().map(|database| (database.name.clone(), database.clone())));
        for database in opened {
            self.tasks.spawn(database.closed.clone().run_until_cancelled_owned(feed::run(self.clone(), database)));
        }
        Ok(())
    }

    pub(super) fn all_databases(&self) -> Vec<Arc<Database>> {
        self.databases.lock().values().cloned().collect()
    }

    /// A database that Lockstep replicates, once nothing is being done to it.
    pub async fn database(&self, name: &str) -> Option<Lease> {
        let find = || self.databases.lock().get(name).filter(|database| !database.is_suspended()).map(Database::lease);
        if let Some(lease) = find() {
            return Some(lease);
        }
        let _unchanging = self.changing_databases.lock().await;
        find()
    }

    /// The verifier of a role that may log in with a password at present.
    pub async fn verifier(&self, user: &str) -> node::Result<Option<Verifier>> {
        let sql = "SELECT rolpassword, extract(epoch FROM least(rolvaliduntil, now() + '1 day') - now()) FROM pg_authid
            WHERE rolname = $1::name AND coalesce(rolvaliduntil > now(), true)";
        let ask = || async {
            let (asked_at, rows) = (Instant::now(), self.home.query(sql, &[user]).await?);
            let Some(row) = rows.first() else { return Ok::<_, node::Error>(None) };
            let expiry = asked_at + Duration::from_secs_f64(row.parse(1)?);
            Ok(Verifier::parse(row.text(0)).map(|verifier| (verifier, expiry)))
        };
        let found = self.logins.verifier(user).get_or_try_init(ask).await?.clone();
        Ok(found.filter(|(_, expiry)| Instant::now() < *expiry).map(|(verifier, _)| verifier))
    }

    /// Makes the next sessions log in anew on every node, since a role or a database has changed.
    pub(super) fn renew_logins(&self) {
        self.logins.forget();
        self.hosts.renew();
    }

    pub fn is_lost(&self) -> bool {
        self.is_lost.load(Ordering::SeqCst) || self.node.is_forfeit()
    }

    /// A token of the caller's own, so that polling it takes no shared lock.
    pub fn loss(&self) -> CancellationToken {
        self.lost.child_token()
    }

    /// Gives the lead up. Nothing more of it reaches the journal once its tasks have ended.
    pub fn lose(&self, reason: &str) {
        self.failure.get_or_init(|| reason.into());
        self.dismiss();
        self.stopped.cancel();
    }

    /// Sends the sessions away, while capture goes on.
    pub(super) fn dismiss(&self) {
        self.is_lost.store(true, Ordering::SeqCst);
        self.lost.cancel();
    }

    /// Stops capture and waits for that. Gives the reason if the lead had failed.
    pub(super) async fn stop(&self) -> Option<&String> {
        self.dismiss();
        self.stopped.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        self.databases.lock().clear();
        self.failure.get()
    }

    /// Whether the server is still the one that it was, for a session whose backend has gone.
    pub async fn is_running(&self) -> bool {
        let check = async {
            match async { health::server_start(&mut self.node.connect(HOME).await?).await }.await {
                Ok(start) if start != self.server_start => self.lose("it has restarted"),
                Err(error) if error.is_outage() => self.lose(&error.to_string()),
                // Health checks decide about silence and about resets.
                Err(node::Error::Io(_)) => return false,
                _ => {}
            }
            true
        };
        let answered = self.lost.run_until_cancelled(check).await;
        if answered == Some(false) {
            let _ = tokio::time::timeout(Duration::from_secs(1), self.lost.cancelled()).await;
        }
        !self.is_lost()
    }

    /// Ends a backend of `owner`, if that is the same running server, so that it commits nothing more.
    pub async fn end_backend(&self, pid: Option<u32>, owner: &Lead) -> node::Result<()> {
        if let Some(pid) = pid
            && self.node.name() == owner.node.name()
            && self.server_start == owner.server_start
        {
            self.home
                .query(
                    "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE pid = $1",
                    &[&pid.to_string()],
                )
                .await?;
        }
        Ok(())
    }

    /// Counts a transaction in, unless the lead or the whole cluster is paused.
    pub fn try_admit(self: &Arc<Self>) -> Option<Admission> {
        self.open_transactions.fetch_add(1, Ordering::SeqCst);
        // If it is refused, dropping it takes the count back.
        let admission = Admission(self.clone());
        (!self.paused.load(Ordering::SeqCst) && !self.hosts.is_paused.load(Ordering::SeqCst)).then_some(admission)
    }

    pub async fn admit(self: &Arc<Self>) -> Admission {
        loop {
            let resumed = self.hosts.resumed.notified();
            match self.try_admit() {
                Some(admission) => return admission,
                None => resumed.await,
            }
        }
    }

    /// Holds new transactions back, and waits up to `limit` for the open ones.
    pub(super) async fn pause(&self, limit: Duration) -> Pause<'_> {
        self.paused.store(true, Ordering::SeqCst);
        let mut pause = Pause { lead: self, drained: false };
        pause.drained = self.await_quiet(limit).await;
        pause
    }

    /// Waits up to `limit` until no transaction is open, and says whether none is.
    pub(super) async fn await_quiet(&self, limit: Duration) -> bool {
        let (mut is_quiet, deadline) = (false, Instant::now() + limit);
        while !is_quiet && Instant::now() < deadline && !self.is_lost() {
            tokio::time::sleep(Duration::from_millis(1)).await;
            is_quiet = self.open_transactions.load(Ordering::SeqCst) == 0;
        }
        is_quiet
    }

    pub async fn is_superuser(&self, user: &str) -> node::Result<bool> {
        let sql = "SELECT FROM pg_roles WHERE rolname = $1::name AND rolsuper AND rolcanlogin";
        Ok(!self.home.query(sql, &[user]).await?.is_empty())
    }
}

impl Pause<'_> {
    /// Never lets transactions start on this lead again.
    pub fn keep(self) {
        std::mem::forget(self);
    }
}

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        self.lead.paused.store(false, Ordering::SeqCst);
        self.lead.hosts.resumed.notify_waiters();
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.0.open_transactions.fetch_sub(1, Ordering::SeqCst);
    }
}

/// Ends what is left on a node of sessions that a proxy at this address has given up: the ones
/// that are writing, or all of them. They could otherwise commit, or hold locks, long after.
pub(super) async fn end_orphans(home: &Lazy, all: bool) -> node::Result<()> {
    let orphans = "backend_type = 'client backend' AND client_addr IS NOT DISTINCT FROM inet_client_addr()
        AND ($1 OR backend_xid IS NOT NULL OR wait_event_type = 'Lock')";
    end_backends(home, orphans, &[&all.to_string()]).await
}

/// Ends the backends that meet a condition, but for this proxy's own, and waits until they have gone.
pub(super) async fn end_backends(home: &Lazy, condition: &str, parameters: &[&str]) -> node::Result<()> {
    let sql = format!(
        "SELECT pid, pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name <> current_setting('application_name') AND ({condition})"
    );
    let ended = home.query(&sql, parameters).await?;
    let pids = crate::sql::array(&ended.iter().map(|row| row.text(0)).collect::<Vec<_>>());
    while !ended.is_empty()
        && !home.query("SELECT FROM pg_stat_activity WHERE pid = ANY ($1)", &[&pids]).await?.is_empty()
    {
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
    Ok(())
}
