//! What admins change while the cluster runs: weights, the pause, and the configuration.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::history::Kind;
use super::members::Members;
use super::{Cluster, CommandError, health};
use crate::config::{Config, Timeouts};
use crate::node::{Access, HOME, Node};

impl Cluster {
    pub fn timeouts(&self) -> Timeouts {
        *self.commits.timeouts.lock()
    }

    pub async fn set_weight(&self, name: &str, weight: u16) -> Result<(), CommandError> {
        self.member(name)?;
        self.reweigh(|members| {
            members
                .nodes
                .iter_mut()
                .filter(|member| member.name() == name)
                .for_each(|member| member.given_weight = Some(weight))
        })
        .await?;
        self.history.record(Kind::Admin, Some(name), format!("node {name} has the weight {weight}"));
        Ok(())
    }

    async fn reweigh(&self, alter: impl FnOnce(&mut Members)) -> Result<(), CommandError> {
        // A list that is not settled must not be stored.
        if self.roster.current().cluster.is_empty() || self.waiting.lock().is_some() {
            return Err(CommandError::Conflict(
                "the proxy is still waiting for its nodes: try again once it serves".into(),
            ));
        }
        self.roster.change(alter).await;
        self.apply_weights();
        Ok(())
    }

    pub(super) fn apply_weights(&self) {
        for member in &self.roster.members.borrow().nodes {
            let hosts = self.hosts.all();
            let own = hosts.iter().filter(|host| host.pool.node.name() == member.name());
            own.for_each(|host| host.weight.store(member.weight(), Ordering::Relaxed));
        }
    }

    pub fn is_paused(&self) -> bool {
        self.hosts.is_paused.load(Ordering::SeqCst)
    }

    pub async fn await_resumption(&self) {
        loop {
            let resumed = self.hosts.resumed.notified();
            if !self.is_paused() {
                return;
            }
            resumed.await;
        }
    }

    /// Holds new transactions back. Gives how many are still open once they have had time to finish.
    pub async fn pause(&self) -> usize {
        if !self.hosts.is_paused.swap(true, Ordering::SeqCst) {
            self.history.record(Kind::Admin, None, "an admin has paused all transactions".into());
        }
        let Some(lead) = self.current_lead() else { return 0 };
        if lead.await_quiet(self.timeouts().drain).await { 0 } else { lead.open_transactions.load(Ordering::SeqCst) }
    }

    pub fn resume(&self) {
        if self.hosts.is_paused.swap(false, Ordering::SeqCst) {
            self.history.record(Kind::Admin, None, "an admin has resumed transactions".into());
        }
        self.hosts.resumed.notify_waiters();
    }

    /// Takes on a new configuration, as far as that needs no restart. If this fails, nothing has changed.
    pub async fn reconfigure(&self, mut config: Config) -> anyhow::Result<()> {
        // Another user takes a restart, and its password goes with it.
        if config.backend.user != self.config.backend.user {
            config.backend.clone_from(&self.live.load().backend);
        }
        if let Some(lead) =
            self.current_lead().filter(|_| config.backend.password.expose() != self.access.password.load().expose())
        {
            let node = Node::new(&lead.node.address, &Access::new(&config)?);
            let login = health::within(config.timeouts.node, node.connect(HOME)).await;
            login.map_err(|error| anyhow::anyhow!("the lead does not take the new backend.password: {error}"))?;
        }
        let weigh = |members: &mut Members| {
            for member in &mut members.nodes {
                if let Some(node) = config.nodes().find(|node| node.name == member.name()) {
                    member.configure_weight(node.weight);
                }
            }
        };
        if config.nodes().map(|node| node.weight).ne(self.live.load_full().nodes().map(|node| node.weight)) {
            self.reweigh(weigh).await?;
        }
        self.access.password.store(Arc::new(config.backend.password.clone()));
        *self.commits.timeouts.lock() = config.timeouts;
        self.live.store(Arc::new(config));
        Ok(())
    }
}
