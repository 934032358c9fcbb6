//! What admins ask of the cluster. Each command returns when it is done.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::election::Request;
use super::health;
use super::history::Kind;
use super::members::{Member, Members, Seal, Standing, State};
use super::{Cluster, repairs};
use crate::config;
use crate::node::progress::Progress;
use crate::node::{self, Node};
use crate::recovery::{Order, Report};

#[derive(Debug, thiserror::Error)]
pub enum CommandError {
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Invalid(String),
    /// It was there once.
    #[error("{0}")]
    Gone(String),
    /// The cluster is not in a state for it.
    #[error("{0}")]
    Conflict(String),
}

type Result<T, E = CommandError> = std::result::Result<T, E>;

/// One node, as the admin port shows it.
#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct NodeStatus {
    pub name: String,
    pub host: String,
    pub port: u16,
    pub state: State,
    pub lead: bool,
    pub epoch: u32,
    /// How many of the journal's records it lacks, while it is being fed.
    pub behind: Option<u64>,
    pub reason: Option<String>,
    pub weight: u16,
    /// Its open transactions.
    pub load: usize,
    /// How far its recovery has come, while one runs.
    pub progress: Option<Report>,
}

impl Cluster {
    pub fn nodes(&self) -> Vec<NodeStatus> {
        let (members, waiting, last) =
            (self.roster.current(), self.waiting.lock().clone(), self.commits.journal.last());
        let lead = self.current_lead();
        let status = |member: &Member| NodeStatus {
            name: member.name().into(),
            host: member.address.host.clone(),
            port: member.address.port.get(),
            state: member.state,
            lead: lead.as_ref().is_some_and(|lead| lead.node.name() == member.name()),
            epoch: members.epoch,
            behind: self
                .roster
                .attendance(member.name())
                .map(|_| last.saturating_sub(self.commits.gate(|gate| gate.applied_by(member.name())))),
            reason: waiting.clone().or(member.reason.clone()),
            weight: member.weight(),
            load: self.roster.attendance(member.name()).map_or(0, |attendance| attendance.host.load()),
            progress: self.repairs.progress(member.name()),
        };
        members.nodes.iter().map(status).collect()
    }

    pub fn state(&self, name: &str) -> Result<State> {
        self.member(name).map(|member| member.state)
    }

    pub(super) fn member(&self, name: &str) -> Result<Member> {
        let members = self.roster.current();
        let names = || members.nodes.iter().map(Member::name).collect::<Vec<_>>().join(", ");
        members
            .get(name)
            .cloned()
            .ok_or_else(|| CommandError::NotFound(format!("there is no node \"{name}\": the nodes are {}", names())))
    }

    /// Waits for a lead as long as a session would, unless no node is left that could take over.
    pub(super) async fn require_lead(&self) -> Result<Arc<super::Lead>> {
        let (began, timeouts) = (Instant::now(), self.timeouts());
        let trouble = loop {
            if let Some(lead) = self.lead(timeouts.node).await {
                return Ok(lead);
            }
            if self.roster.current().nodes.iter().all(|member| matches!(member.state, State::Failed | State::Inactive))
            {
                break "no node leads at present: bring the last lead back, or promote another with force";
            }
            if began.elapsed() >= timeouts.failover {
                break "no node has finished taking over yet: see \"lockstep status\"";
            }
        };
        Err(CommandError::Conflict(trouble.into()))
    }

    /// Takes a node out until an admin activates it. A lead hands over first. Without `force`,
    /// it refuses if that would stop writes.
    pub async fn deactivate(&self, name: &str, force: bool) -> Result<()> {
        let _alone = self.commanding.lock().await;
        self.take_out(name, force).await
    }

    /// Stops a node's recovery, and leaves it inactive.
    pub async fn cancel(&self, name: &str) -> Result<()> {
        let _alone = self.commanding.lock().await;
        match self.state(name)? {
            State::Syncing => self.take_out(name, false).await,
            state => Err(CommandError::Conflict(format!(
                "node {name} is {state}, not syncing: to take it out, deactivate it"
            ))),
        }
    }

    async fn take_out(&self, name: &str, force: bool) -> Result<()> {
        let member = self.member(name)?;
        let lead = self.require_lead().await?;
        let members = self.roster.current();
        if member.state == State::Active && members.active_count() <= self.config.min_active_nodes() && !force {
            return Err(CommandError::Conflict(format!(
                "writes would stop without node {name}: activate another first, or use force"
            )));
        }
        if lead.node.name() == name {
            let other = members.nodes.iter().find(|other| other.state == State::Active && other.name() != name);
            let other = other.ok_or_else(|| {
                CommandError::Conflict(format!("node {name} is the last active node: stop the proxy instead"))
            })?;
            self.switch_over(other.name(), name).await?;
        }
        if let Some(attendance) = self.roster.attendance(name) {
            attendance.host.drain(self.timeouts().drain).await;
        }
        let seal = member.seal.clone().or(Some(Seal::Broken));
        self.stand_down(name, Some("an admin deactivated it".into()), seal).await?;
        if (member.state.is_serving() || member.state == State::Syncing && member.reason.is_none())
            && member.seal.is_none()
            && let Ok(seal) = health::within(self.timeouts().node, repairs::seal(&self.node(&member.address))).await
        {
            self.roster.change(|members| members.set_seal(name, Some(seal))).await;
        }
        Ok(())
    }

    /// Makes a node inactive, and waits until nothing is being done to it.
    async fn stand_down(&self, name: &str, reason: Option<String>, seal: Option<Seal>) -> Result<()> {
        let deactivate = |members: &mut Members| {
            (members.lead != name).then(|| {
                members.set(name, State::Inactive, reason);
                members.set_seal(name, seal);
            })
        };
        let taken_over = || CommandError::Conflict(format!("node {name} has just taken over as the lead: try again"));
        self.roster.change(deactivate).await.ok_or_else(taken_over)?;
        let _ = self.tended.subscribe().wait_for(|tended| !tended.contains(name)).await;
        drop(self.repairs.take_order(name));
        Ok(())
    }

    /// Brings a node back, and says what that took. Deactivating the node meanwhile cancels it.
    pub async fn activate(&self, name: &str, order: Order) -> Result<Report> {
        self.check_order(&order)?;
        let alone = self.commanding.lock().await;
        self.require_lead().await?;
        match self.member(name)? {
            member if member.state.is_serving() && order.strategy.is_none() => {
                drop(alone);
                return self
                    .finish_activation(name, Ok(Report { strategy: "replay".into(), ..Report::default() }))
                    .await;
            }
            member if member.state.is_serving() => self.take_out(name, false).await?,
            member => self.stand_down(name, member.reason, member.seal).await?,
        }
        let answer = self.repairs.order(name, order);
        self.roster.change(|members| members.set(name, State::Syncing, None)).await;
        self.retry.notify_waiters();
        drop(alone);
        self.finish_activation(name, answer.await.unwrap_or_else(|_| Err("an admin has cancelled that".into()))).await
    }

    async fn finish_activation(&self, name: &str, outcome: Result<Report, String>) -> Result<Report> {
        let outcome = match outcome {
            Ok(report) => self.await_active(name).await.map(|()| report),
            failure => {
                // The reason comes first, and the state that goes with it a moment later.
                let mut members = self.roster.members.subscribe();
                let shown = members.wait_for(|members| members.state(name) != Some(State::Syncing));
                drop(tokio::time::timeout(self.timeouts().node, shown).await);
                failure
            }
        };
        outcome.map_err(|reason| CommandError::Conflict(format!("node {name} cannot be activated: {reason}")))
    }

    /// Waits until a node is active, or has failed in an attempt that began after this call.
    async fn await_active(&self, name: &str) -> Result<(), String> {
        let (mut members, mut attempts) = (self.roster.members.subscribe(), self.attempts.subscribe());
        let count = |attempts: &BTreeMap<String, u64>| attempts.get(name).copied().unwrap_or(0);
        let before = count(&attempts.borrow());
        loop {
            self.retry.notify_waiters();
            let member = members.borrow_and_update().get(name).cloned().ok_or("it was removed")?;
            match member.state {
                State::Active => return Ok(()),
                State::Inactive => return Err("an admin has deactivated it".into()),
                State::Failed if count(&attempts.borrow_and_update()) >= before + 2 => {
                    return Err(member.reason.unwrap_or_default());
                }
                _ => {}
            }
            tokio::select! {
                _ = members.changed() => {}
                _ = attempts.changed() => {}
            }
        }
    }

    /// Makes a node the lead. With `force`, even one that lacks commits: the cluster then goes on
    /// from what that node holds. Gives what was lost, if anything.
    pub async fn promote(&self, name: &str, force: bool) -> Result<Option<String>> {
        let _alone = self.commanding.lock().await;
        let member = self.member(name)?;
        let is_ready = matches!(self.standings.borrow().get(name), Some(Standing::Ready(_)));
        if is_ready && member.state == State::Active {
            let lead = self.require_lead().await?;
            if lead.node.name() != name {
                self.switch_over(name, lead.node.name()).await?;
            }
            return Ok(None);
        }
        if matches!(member.state, State::Lagging | State::Syncing) {
            return Err(CommandError::Conflict(format!(
                "node {name} is {}: promote it when it is active",
                member.state
            )));
        }
        let loss = health::within(self.timeouts().node, self.loss(&self.node(&member.address))).await;
        let loss = loss.map_err(|error| CommandError::Conflict(format!("node {name} cannot lead: {error}")))?;
        if !force {
            return Err(CommandError::Conflict(format!(
                "node {name} is {}. Activate it first, or force it to lead. Forcing it loses {loss}",
                member.state
            )));
        }
        self.history.record(
            Kind::Admin,
            Some(name),
            format!("an admin forces node {name} to lead, which loses {loss}"),
        );
        self.request(name, true).await?;
        self.require_lead().await.map_err(|error| {
            CommandError::Conflict(format!("node {name} was forced to lead, which loses {loss}, but {error}"))
        })?;
        Ok(Some(loss))
    }

    /// What the cluster has that a node lacks, in words.
    async fn loss(&self, node: &Node) -> node::Result<String> {
        let (existing, heads) = (node.databases().await?, self.commits.journal.heads().1);
        let mut losses = Vec::new();
        for (database, head) in &heads {
            let progress = if existing.contains(database) { Progress::read(node, database).await? } else { None };
            if progress.as_ref().is_some_and(|progress| progress.is_under_repair) {
                losses.push("whatever its unfinished repair has not put back".into());
            }
            match progress.map(|progress| progress.position) {
                Some(position) if position >= *head => {}
                Some(position) => {
                    losses.push(format!("the commits in \"{database}\" after {position} and up to {head}"))
                }
                None => losses.push(format!("all that the cluster has in \"{database}\"")),
            }
        }
        if losses.is_empty() {
            losses.push(
                if heads.is_empty() {
                    "any commit that only the nodes which do not answer have"
                } else {
                    "no commit that the journal knows of"
                }
                .into(),
            );
        }
        Ok(format!("{}, and takes every other node out", losses.join(", ")))
    }

    async fn switch_over(&self, to: &str, from: &str) -> Result<()> {
        self.request(to, false).await?;
        self.await_active(from).await.map_err(|reason| {
            CommandError::Conflict(format!("node {to} leads now, but node {from} could not follow it: {reason}"))
        })
    }

    async fn request(&self, node: &str, force: bool) -> Result<()> {
        let (reply, answer) = oneshot::channel();
        let _ = self.requests.send(Request { node: node.into(), force, reply }).await;
        answer.await.unwrap_or_else(|_| Err(CommandError::Conflict("the proxy is stopping".into())))
    }

    /// Makes a server a member, and activates it. If it cannot be activated, it is not added.
    pub async fn add(&self, address: config::Node, order: Order) -> Result<Report> {
        self.check_order(&order)?;
        let alone = self.commanding.lock().await;

        self.require_lead().await?;
        let same = |member: &Member| member.name() == address.name || member.address.is_at(&address);
        if let Some(member) = self.roster.current().nodes.iter().find(|member| same(member)) {
            return Err(CommandError::Conflict(format!("node {} already has that name or address", member.name())));
        }
        let member = Member {
            state: State::Inactive,
            added: true,
            seal: Some(Seal::Broken),
            ..Member::failed(&address, "it is being added")
        };
        self.roster.change(|members| members.add(member)).await;
        drop(alone);
        let outcome = self.activate(&address.name, order).await;
        if outcome.is_err() && self.stand_down(&address.name, None, None).await.is_ok() {
            self.forget(&address.name).await;
        }
        outcome
    }

    /// Takes a node out, and off the list.
    pub async fn remove(&self, name: &str, force: bool) -> Result<()> {
        let _alone = self.commanding.lock().await;
        self.take_out(name, force).await?;
        self.forget(name).await;
        Ok(())
    }

    async fn forget(&self, name: &str) {
        // Other proxies have configurations of their own, which may list it.
        let is_configured = self.office.is_some() || self.config.nodes().any(|node| node.name == name);
        self.roster.change(|members| members.remove(name, is_configured)).await;
    }

    pub fn require_database(&self, database: &str) -> Result<()> {
        let known = self.databases();
        let unknown = || {
            CommandError::NotFound(format!(
                "there is no database \"{database}\": the databases are {}",
                known.join(", ")
            ))
        };
        known.iter().any(|name| name == database).then_some(()).ok_or_else(unknown)
    }

    /// The tables whose rows are replicated, each as `SCHEMA.TABLE` without quotes.
    pub async fn tables(&self, database: &str) -> Result<Vec<String>> {
        let sql = "SELECT nspname || '.' || relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE c.oid >= 16384 AND relkind = 'r' AND relpersistence = 'p' AND nspname <> 'lockstep'";
        let lead = self.require_lead().await?;
        let read =
            health::within(self.timeouts().node, async { lead.node.connect(database).await?.column(sql, &[]).await });
        read.await.map_err(|error| CommandError::Conflict(format!("cannot list the tables: {error}")))
    }

    /// A database's name log, or its last entries, as JSON objects, from the lead or from another node.
    pub async fn names(&self, database: &str, node: Option<&str>, last: Option<u32>) -> Result<Vec<serde_json::Value>> {
        let node = match node {
            Some(name) => self.node(&self.member(name)?.address),
            None => self.require_lead().await?.node.clone(),
        };
        self.require_database(database)?;
        let sql = "SELECT jsonb_build_object('position', concat(epoch, '-', lsn)) || to_jsonb(n) - 'epoch' - 'lsn'
            FROM (TABLE lockstep.names ORDER BY epoch DESC, lsn DESC, ordinal DESC LIMIT $1) n ORDER BY epoch, lsn, ordinal";
        let read = async {
            node.connect(database)
                .await?
                .column(sql, &[&last.unwrap_or(u32::MAX).to_string()])
                .await?
                .iter()
                .map(|entry| Ok(serde_json::from_str(entry)?))
                .collect()
        };
        health::within(10 * self.timeouts().node, read)
            .await
            .map_err(|error| CommandError::Conflict(format!("cannot read the log of node {}: {error}", node.name())))
    }
}
