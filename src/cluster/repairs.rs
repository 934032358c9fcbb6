//! Runs recoveries: those that admins order, and those that failed nodes start by themselves.
//!
//! A node's own tender runs its job, before it attends the node again. So one thing at a time writes
//! to a node, and deactivating it cancels whatever that is.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::commands::CommandError;
use super::health::{self, Hold};
use super::members::{Member, Seal, State};
use super::{Cluster, lead};
use crate::config;
use crate::node::{self, HOME, Lazy, Node, requirements, slots};
use crate::recovery::{self, Facts, Images, Job, Order, Provenance, Report, Result, Until};

/// The next transaction id, which any write moves, and whether none is under way.
const NEXT_TRANSACTION: &str = "SELECT pg_snapshot_xmax(pg_current_snapshot()) WHERE NOT EXISTS (SELECT FROM pg_stat_activity WHERE backend_xid IS NOT NULL)";

#[derive(Default)]
pub struct Repairs {
    orders: Mutex<BTreeMap<String, Request>>,
    jobs: Mutex<BTreeMap<String, Arc<Job>>>,
}

pub struct Request {
    order: Order,
    reply: oneshot::Sender<Result<Report, String>>,
}

/// Lists a job while it runs.
struct Listed<'a>(&'a Repairs, Arc<Job>);

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        self.0.jobs.lock().remove(self.1.node());
    }
}

impl Repairs {
    pub fn order(&self, name: &str, order: Order) -> oneshot::Receiver<Result<Report, String>> {
        let (reply, answer) = oneshot::channel();
        self.orders.lock().insert(name.into(), Request { order, reply });
        answer
    }

    pub fn take_order(&self, name: &str) -> Option<Request> {
        self.orders.lock().remove(name)
    }

    pub fn progress(&self, name: &str) -> Option<Report> {
        self.jobs.lock().get(name).map(|job| Report { tables: Vec::new(), schema: Vec::new(), ..job.report() })
    }
}

/// What tells later whether anything has written to a node that the proxy has let go of.
pub async fn seal(node: &Node) -> node::Result<Seal> {
    let mut home = node.connect(HOME).await?;
    while slots::end_connections(&mut home, None).await? > 0 {
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
    Ok(home.column(NEXT_TRANSACTION, &[]).await?.pop().map_or(Seal::Broken, Seal::Intact))
}

impl Cluster {
    async fn facts(&self, member: &Member, node: &Node, is_damaged: bool, force: bool) -> Result<Facts> {
        let is_untouched = match &member.seal {
            Some(Seal::Intact(next)) => {
                node.connect(HOME).await?.column(NEXT_TRANSACTION, &[]).await? == [next.as_str()]
            }
            seal => seal.is_none(),
        };
        Ok(Facts {
            provenance: recovery::provenance(&self.site, node).await?,
            is_suspect: is_damaged || !is_untouched,
            force,
        })
    }

    pub(super) fn check_order(&self, order: &Order) -> Result<(), CommandError> {
        let strategy = order.strategy.iter().map(|name| self.site.catalogue.strategy(name, &self.config.recovery));
        strategy.filter_map(Result::err).next().map_or(Ok(()), |error| Err(CommandError::Invalid(error.to_string())))
    }

    /// Recovers a node if an admin has ordered that, or if it needs it and can have it. Says whether it did.
    pub(super) async fn recover(&self, member: &Member, request: Option<Request>, is_damaged: bool) -> Result<bool> {
        let is_needed = member.joined && self.config.recovery.automatic && (is_damaged || member.seal.is_some());
        let (order, reply) = match request {
            Some(Request { order, reply }) => (order, Some(reply)),
            None if is_needed && self.current_lead().is_some() => (Order::default(), None),
            None => return Ok(false),
        };
        let outcome = Box::pin(self.run_job(member, &order, reply.is_some(), is_damaged)).await;
        if let Some(reply) = reply {
            let _ = reply.send(
                outcome.as_ref().map(|report| report.clone().unwrap_or_default()).map_err(|error| format!("{error:#}")),
            );
        }
        outcome.map(|report| report.is_some())
    }

    async fn run_job(
        &self,
        member: &Member,
        order: &Order,
        is_ordered: bool,
        is_damaged: bool,
    ) -> Result<Option<Report>> {
        let (name, node, limit) = (member.name(), self.node(&member.address), self.timeouts().node);
        let mut hold = health::within(limit, Hold::require(&node)).await?;
        health::within(10 * limit, requirements::require(&node)).await?;
        let facts = tokio::time::timeout(100 * limit, self.facts(member, &node, is_damaged, order.force)).await??;
        let begins = |members: &mut super::members::Members| {
            let begins = members.lead != name && members.state(name) != Some(State::Inactive);
            begins.then(|| members.begin_repair(name))
        };
        if facts.provenance == Provenance::Foreign && !is_ordered || self.roster.change(begins).await.is_none() {
            return Ok(None);
        }

        let job = Listed(
            &self.repairs,
            Arc::new(Job::new(&self.site, node.clone(), order.force, is_damaged || member.seal == Some(Seal::Drifted))),
        );
        self.repairs.jobs.lock().insert(name.into(), job.1.clone());
        slots::end_connections(&mut hold.connection, None).await?;
        let recover = async {
            if facts.provenance == Provenance::Member
                && node::progress::Progress::read(&node, HOME)
                    .await?
                    .is_some_and(|progress| !progress.tenure.is_empty())
            {
                lead::end_orphans(&Lazy::new(&node, HOME), true).await?;
            }
            let mut outcome = Ok(());
            for strategy in
                order.strategy.as_ref().map_or_else(|| recovery::auto(facts).into(), |strategy| vec![strategy.as_str()])
            {
                outcome = self.site.catalogue.strategy(strategy, &self.config.recovery)?.recover(&job.1).await;
                match &outcome {
                    Ok(()) => break,
                    Err(error) => tracing::warn!("the strategy {strategy} does not bring node {name} back: {error:#}"),
                }
            }
            outcome
        };
        tokio::select! {
            Err(error) = hold.watch(&node, || limit) => return Err(error.into()),
            outcome = recover => outcome?,
        }
        self.roster.change(|members| members.set_seal(name, None)).await;
        let report = job.1.report();
        let Report { strategy, inserted, updated, deleted, .. } = &report;
        tracing::info!(
            "node {name} is recovered by {strategy}: {inserted} rows inserted, {updated} updated, {deleted} deleted"
        );
        metrics::counter!("lockstep_recoveries_total", "strategy" => strategy.clone()).increment(1);
        Ok(Some(report))
    }

    /// Says what activating a node would change, and changes nothing.
    pub async fn rehearse(&self, name: &str, order: Order) -> Result<Report, CommandError> {
        self.check_order(&order)?;
        let member = self.member(name)?;
        if member.state.is_serving() {
            return Err(CommandError::Conflict(format!("node {name} is in service: \"lockstep verify\" compares it")));
        }
        let (node, _lead) = (self.node(&member.address), self.require_lead().await?);
        let rehearse = async {
            let facts = self.facts(&member, &node, member.state == State::Failed, order.force).await?;
            let strategy = order.strategy.as_deref().unwrap_or(recovery::auto(facts)[0]);
            let job = Job::new(&self.site, node.clone(), false, false);
            let needed = self.site.catalogue.strategy(strategy, &self.config.recovery)?.needs_recovery(&job).await?;
            anyhow::Ok(Report { needed: Some(needed), ..job.report() })
        };
        rehearse.await.map_err(|error| CommandError::Conflict(format!("node {name} cannot be compared: {error:#}")))
    }

    /// Takes an image, and gives its folder.
    pub async fn take_image(&self) -> Result<String, CommandError> {
        self.require_lead().await?;
        let folder = Images(&self.site).take().await.context("cannot take an image");
        folder.map(|folder| folder.display().to_string()).map_err(|error| CommandError::Conflict(format!("{error:#}")))
    }

    /// Rebuilds an empty server that is no member, as of some moment. Gives each database's position.
    pub async fn restore(
        &self,
        address: config::Node,
        until: &str,
        issued: &[([String; 2], i64)],
    ) -> Result<BTreeMap<String, String>, CommandError> {
        let until: Until = until.parse().map_err(CommandError::Invalid)?;
        if let Some(member) = self.roster.current().nodes.iter().find(|member| member.address.is_at(&address)) {
            return Err(CommandError::Conflict(format!("that server is node {}: restore into another", member.name())));
        }
        let job = Job::new(&self.site, self.node(&address), false, false);
        let restored = Images(&self.site).restore(&job, until, issued).await;
        restored.map_err(|error| {
            CommandError::Conflict(format!("cannot restore into {}:{}: {error:#}", address.host, address.port))
        })
    }
}
