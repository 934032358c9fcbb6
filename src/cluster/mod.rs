//! The cluster: its members, their health, the lead, and the gate that commits wait at.
//!
//! Three kinds of task keep it going. One tends each node (`tend`), one sees to it that there is a
//! lead (`election`), and one for each of the lead's databases fills the journal (`feed`). They
//! meet in the member list, which only `Roster::change` alters.

mod balance;
mod bootstrap;
mod commands;
mod commits;
mod copying;
mod database;
mod database_commands;
mod election;
mod feed;
mod gate;
mod health;
pub mod history;
mod hosts;
mod known;
mod lead;
mod logins;
mod members;
mod mirror;
mod pace;
mod proxies;
mod repairs;
mod roster;
mod settings;
#[cfg(test)]
mod simulation;
mod source;
mod standby;
mod store;
mod takeover;
mod tend;
mod verification;
mod writes;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
pub use commands::{CommandError, NodeStatus};
pub use commits::{Arrival, Commits, Ticket, Token};
pub use database::{Flight, Lease};
pub use database_commands::Permit;
use history::History;
pub use hosts::{Hosts, Streak, Visit};
pub use known::Known;
pub use lead::{Admission, Blame, Lead};
use members::Standing;
pub use members::State;
pub use mirror::PARAMETER as STANDBY_PARAMETER;
pub use proxies::ProxyStatus;
use roster::Roster;
pub use standby::{Outlook, Term};
pub use store::stored_nodes;
use tokio::sync::{Mutex, Notify, mpsc, watch};
use tokio_util::sync::CancellationToken;
pub use verification::Verdict;

use crate::config::{self, Config};
use crate::etcd::Office;
use crate::journal::record::Heads;
use crate::node::{Access, Node};
use crate::recovery::{Catalogue, Service, Site, Snapshot};
use crate::sql::statement::Failure;
use crate::wire::backend::code;

/// How often the journal is trimmed and its next segment prepared.
const MAINTENANCE_INTERVAL: Duration = Duration::from_millis(100);

pub struct Cluster {
    /// The configuration as of the start.
    pub config: Config,
    /// The same as of the last reload, for the settings that one can change.
    pub live: Arc<ArcSwap<Config>>,
    pub history: Arc<History>,
    /// With etcd, this proxy's right to serve.
    pub office: Option<Arc<Office>>,
    /// Its member list came from etcd, so another proxy may have served before it.
    pub has_inherited: bool,
    /// How far its copy of the journal was known to be whole, in the last lead's log, when it took over.
    mirrored: Heads,
    resigned: CancellationToken,
    pub commits: Arc<Commits>,
    pub hosts: Arc<Hosts>,
    access: Arc<Access>,
    roster: Arc<Roster>,
    site: Arc<Site>,
    repairs: repairs::Repairs,
    /// The nodes that their tenders are doing something to.
    tended: watch::Sender<BTreeSet<String>>,
    lead: watch::Sender<Option<Arc<Lead>>>,
    standings: watch::Sender<BTreeMap<String, Standing>>,
    requests: mpsc::Sender<election::Request>,
    /// How many times tending each node has failed.
    attempts: watch::Sender<BTreeMap<String, u64>>,
    /// What keeps the member list from being settled, at the start.
    waiting: parking_lot::Mutex<Option<String>>,
    /// Makes failed nodes be tried again at once.
    retry: Notify,
    /// Admins' commands run one at a time.
    commanding: Mutex<()>,
}

impl Cluster {
    /// The future runs the cluster, and ends only if it cannot go on.
    pub fn open(
        config: Config,
        Term { folder, journal, office, reached, inherited }: Term,
        catalogue: Catalogue,
    ) -> anyhow::Result<(Arc<Cluster>, impl Future<Output = anyhow::Error>)> {
        journal.publish();
        let (commits, has_inherited) = (Commits::start(Arc::new(journal), &config), inherited.is_some());
        let history = Arc::new(History::open(&config.data_dir));
        let roster = Roster::open(folder, office.clone(), inherited, &config, commits.clone(), history.clone())?;
        let (requests, inbox) = mpsc::channel(1);
        let access = Access::under(&config, office.as_ref().map(|office| office.lease.clone()))?;
        let cluster = Arc::new_cyclic(|cluster| Cluster {
            access,
            site: Arc::new(Site {
                config: config.clone(),
                journal: commits.journal.clone(),
                catalogue,
                source: Box::new(source::Serving(cluster.clone())),
            }),
            repairs: repairs::Repairs::default(),
            tended: watch::Sender::default(),
            live: Arc::new(ArcSwap::from_pointee(config.clone())),
            history,
            office,
            has_inherited,
            mirrored: reached,
            resigned: CancellationToken::new(),
            config,
            commits,
            hosts: Arc::default(),
            roster,
            lead: watch::Sender::new(None),
            standings: watch::Sender::default(),
            requests,
            attempts: watch::Sender::default(),
            waiting: parking_lot::Mutex::default(),
            retry: Notify::new(),
            commanding: Mutex::new(()),
        });
        let running = cluster.clone();
        let run = async move {
            let service = Service { site: running.site.clone() };
            let back_up = async {
                service.run().await;
                std::future::pending().await
            };
            tokio::select! {
                error = election::run(&running, inbox) => error,
                never = running.let_followers_lag() => never,
                never = running.maintain_journal() => never,
                never = running.history.keep() => never,
                never = running.verify_forever(), if running.config.verify.enabled => never,
                never = back_up => never,
            }
        };
        Ok((cluster, run))
    }

    fn node(&self, address: &config::Node) -> Node {
        Node::new(address, &self.access)
    }

    /// The lead, if one is serving now.
    pub fn current_lead(&self) -> Option<Arc<Lead>> {
        self.lead.borrow().clone().filter(|lead| !lead.is_lost())
    }

    /// Waits for a lead, for this long at most.
    pub async fn lead(&self, patience: Duration) -> Option<Arc<Lead>> {
        let mut leads = self.lead.subscribe();
        let serving = leads.wait_for(|lead| lead.as_ref().is_some_and(|lead| !lead.is_lost()));
        tokio::time::timeout(patience, serving).await.ok()?.ok()?.clone()
    }

    pub fn id(&self) -> String {
        self.roster.members.borrow().cluster.clone()
    }

    pub fn databases(&self) -> Vec<String> {
        self.commits.journal.heads().1.into_keys().collect()
    }

    /// A snapshot of a database on the lead, with its place in the journal.
    pub async fn snapshot(&self, database: &str) -> anyhow::Result<Snapshot> {
        self.site.source.snapshot(database).await
    }

    pub fn is_writable(&self) -> bool {
        self.current_lead().is_some() && self.write_refusal().is_none()
    }

    /// Why writes are refused at present, if they are.
    pub fn write_refusal(&self) -> Option<Failure> {
        let refusal = if self.commits.journal.is_full() {
            Some([
                code::DISK_FULL,
                "Lockstep takes no writes: the disk of its journal is full",
                "Free space in its data folder, or lower journal.max_size.",
            ])
        } else if self.commits.is_short() {
            Some([
                code::READ_ONLY,
                "Lockstep takes no writes: fewer nodes are active than min_active_nodes",
                "Run \"lockstep status\" to see which are out, and why.",
            ])
        } else {
            None
        };
        refusal.map(|parts| parts.map(String::from))
    }

    /// Lets open transactions finish and the followers catch up, as far as the time allows.
    pub async fn drain(&self) {
        let Some(lead) = self.current_lead() else { return };
        let limit = self.timeouts().drain;
        lead.pause(limit).await.keep();
        let _ =
            tokio::time::timeout(limit, self.commits.reach(|marks| marks.active, self.commits.journal.last())).await;
    }

    async fn let_followers_lag(&self) -> anyhow::Error {
        loop {
            let index = self.commits.complaint().await;
            self.roster.let_lag(index, self.config.min_active_nodes()).await;
        }
    }

    async fn maintain_journal(&self) -> anyhow::Error {
        let (mut was_well, mut marked) = (true, 0);
        loop {
            let (journal, needed) = (self.commits.journal.clone(), self.commits.gate(|gate| gate.needed_after()));
            let safe = Some(self.commits.flushed()).filter(|&safe| self.office.is_some() && safe > marked);
            let maintain = move || journal.maintain(needed).and(safe.map_or(Ok(()), |index| journal.mark_safe(index)));
            let outcome = tokio::task::spawn_blocking(maintain).await.unwrap_or_else(|error| Err(error.into()));
            match &outcome {
                Err(error) if was_well => self.history.record(
                    history::Kind::Journal,
                    None,
                    format!("writes are refused until there is room in {}: {error}", self.config.data_dir.display()),
                ),
                Ok(()) if !was_well => {
                    self.history.record(history::Kind::Journal, None, "the journal has room again".into())
                }
                _ => {}
            }
            (was_well, marked) = (outcome.is_ok(), safe.filter(|_| outcome.is_ok()).unwrap_or(marked));
            let _ = tokio::time::timeout(MAINTENANCE_INTERVAL, self.commits.journal.rolled.notified()).await;
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.commits.journal.close();
    }
}
