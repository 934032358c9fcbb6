//! One run of a strategy on one node, and all that its components work with.

use std::sync::Arc;

use anyhow::{Context, ensure};
use parking_lot::{Mutex, MutexGuard};

use super::discarded::Discarded;
use super::snapshot::Source;
use super::{Catalogue, Provenance, Report, Result, Strategy, globals};
use crate::config::{Config, Tuning};
use crate::journal::Journal;
use crate::node::fingerprint::Scope;
use crate::node::{Connection, HOME, Node, install, slots};

/// What all jobs of a proxy share.
pub(crate) struct Site {
    pub config: Config,
    pub journal: Arc<Journal>,
    pub catalogue: Catalogue,
    pub source: Box<dyn Source>,
}

/// What an admin asks of a recovery.
#[derive(Clone, Debug, Default)]
pub(crate) struct Order {
    /// With none, it is `auto`.
    pub strategy: Option<String>,
    /// Data that was never the cluster's may be overwritten, and discarded rows need not be kept.
    pub force: bool,
}

/// One run of a strategy on one node.
pub struct Job {
    pub(crate) site: Arc<Site>,
    pub(crate) node: Node,
    pub(super) force: bool,
    pub(super) discarded: Discarded,
    /// The node's rows may be the only good copy, so they are kept whatever its history says.
    is_precious: bool,
    tuning: Mutex<Tuning>,
    report: Mutex<Report>,
}

impl Job {
    pub(crate) fn new(site: &Arc<Site>, node: Node, force: bool, is_precious: bool) -> Job {
        let discarded = Discarded::new(&site.config, node.name());
        let tuning = Mutex::new(site.config.recovery.tuning(None));
        Job { site: site.clone(), node, force, discarded, is_precious, tuning, report: Mutex::default() }
    }

    /// The name of the node.
    pub fn node(&self) -> &str {
        self.node.name()
    }

    /// The cluster's databases.
    pub fn databases(&self) -> Vec<String> {
        self.site.journal.heads().1.into_keys().collect()
    }

    /// Runs statements on the node as a superuser, and gives the first column of their rows. They are
    /// not replicated, so they must leave its rows and its schema as they are.
    pub async fn execute(&self, database: &str, sql: &str) -> Result<Vec<String>> {
        Ok(self.connect(database).await?.script(sql).await?.iter().map(|row| row.text(0).to_owned()).collect())
    }

    /// What it has done so far.
    pub fn report(&self) -> Report {
        Report { discarded: self.discarded.path(), ..self.report.lock().clone() }
    }

    pub(super) fn tally(&self) -> MutexGuard<'_, Report> {
        self.report.lock()
    }

    pub(super) fn tuning(&self) -> Tuning {
        *self.tuning.lock()
    }

    pub(super) fn enter(&self, strategy: &Strategy, component: &str) {
        *self.tuning.lock() = strategy.tuning;
        let mut report = self.report.lock();
        (report.strategy, report.component) = (strategy.name().into(), component.into());
    }

    /// Someone's forgotten transaction on the node ends the job with a reason, and does not hang it.
    pub(super) async fn connect(&self, database: &str) -> Result<Connection> {
        Ok(self.node.connect_with(database, &[("lock_timeout", "10s"), ("synchronous_commit", "off")]).await?)
    }

    pub(super) async fn scope(&self, is_admission: bool) -> Result<Scope> {
        let version = async |node: &Node| node.connect(HOME).await?.major_version().await;
        let is_same_version = version(&self.site.source.lead().await?).await? == version(&self.node).await?;
        Ok(Scope { is_same_version, databases: self.databases(), is_admission })
    }

    /// Marks the node as under repair and as the cluster's own, unless it holds data that is not.
    pub(super) async fn take_over(&self) -> Result {
        let provenance = globals::provenance(&self.site, &self.node).await?;
        ensure!(
            provenance != Provenance::Foreign || self.force,
            "it holds data that was never part of this cluster. Use force to overwrite it"
        );
        self.mark().await
    }

    pub(super) async fn mark(&self) -> Result {
        let mut home = self.node.connect(HOME).await?;
        install::install(&mut home).await?;
        // What a former lead has that no other node has is worth keeping, also in a later attempt.
        let mark =
            "UPDATE lockstep.progress SET repair = CASE WHEN repair = 'former lead' OR tenure <> '' THEN 'former lead'
            WHEN repair = 'keeping' OR $1 THEN 'keeping' ELSE 'begun' END RETURNING repair";
        let mark = home.row(mark, &[&self.is_precious.to_string()]).await?;
        self.discarded.set_keeping(mark.text(0) != "begun", mark.text(0) == "former lead" && !self.force);
        slots::drop_all(&mut home).await?;
        self.site.source.enrol(&self.node).await.context("cannot store the member list on it")
    }

    /// Takes the mark away, once the node is what its positions say.
    pub(super) async fn release(&self) -> Result {
        Ok(self.node.connect(HOME).await?.script("UPDATE lockstep.progress SET repair = ''").await.map(drop)?)
    }
}
