//! The member list: who leads, in which epoch, and what state each node is in.
//!
//! These are values and pure decisions. A changed list takes effect only once it is durable.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::gate::Duty;
use crate::config;
use crate::journal::record::Heads;
use crate::position::{Epoch, Index};

/// The version of the stored list, in the data folder and on the nodes.
pub const VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// It holds every acknowledged commit.
    Active,
    /// It is applying something long, and ordinary commits do not wait for it.
    Lagging,
    /// It is catching up after being away.
    Syncing,
    /// An admin took it out.
    Inactive,
    Failed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    #[serde(flatten)]
    pub address: config::Node,
    pub state: State,
    pub reason: Option<String>,
    /// It was added on the admin port, so it stays although the configuration does not list it.
    pub added: bool,
    /// It has been part of the cluster at some time.
    pub joined: bool,
    /// Set while its rows cannot be taken on trust.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seal: Option<Seal>,
    /// The weight that an admin gave it. It holds until its weight in the configuration changes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub given_weight: Option<u16>,
}

/// What is known of a node that has been out of the proxy's hands.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Seal {
    /// Nothing else has written to it while this is its next transaction id.
    Intact(String),
    Broken,
    /// It has been seen to differ from the lead, and may be the one that is right.
    Drifted,
}

/// One node's unbroken time as the lead. It spans an epoch for each of that node's restarts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tenure {
    pub id: String,
    pub first_epoch: Epoch,
    /// When the lead's server had started, as of the present epoch.
    pub server_start: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Members {
    pub version: u32,
    pub cluster: String,
    /// Rises with every change.
    pub generation: u64,
    pub epoch: Epoch,
    pub lead: String,
    pub tenure: Tenure,
    pub nodes: Vec<Member>,
    /// Nodes that were removed on the admin port while the configuration still lists them.
    pub removed: Vec<String>,
    /// Names the serving proxy's time in office. It is empty without etcd.
    pub term: String,
    /// While the journal may lack commits that clients have seen: the nodes that are sure to have them.
    pub heirs: Option<Vec<String>>,
    /// While no node leads: a branch of the journal, and an index up to which a copy of it is whole.
    pub journal_end: Option<(String, Index)>,
}

/// What is known of a node that is meant to serve.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Standing {
    #[default]
    Unknown,
    /// It could not be reached, or its content could not be trusted.
    Down,
    /// It has been seen to hold all that the journal held at that time, at these positions.
    Ready(Heads),
}

impl State {
    /// Whether commits, of some kind, wait for a node in this state.
    pub fn is_serving(self) -> bool {
        matches!(self, State::Active | State::Lagging)
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl Member {
    pub fn failed(address: &config::Node, reason: &str) -> Member {
        Member {
            address: address.clone(),
            state: State::Failed,
            reason: Some(reason.into()),
            added: false,
            joined: false,
            seal: None,
            given_weight: None,
        }
    }

    pub fn name(&self) -> &str {
        &self.address.name
    }

    pub fn weight(&self) -> u16 {
        self.given_weight.unwrap_or(self.address.weight)
    }

    pub fn configure_weight(&mut self, weight: u16) {
        if std::mem::replace(&mut self.address.weight, weight) != weight {
            self.given_weight = None;
        }
    }
}

pub fn random_id() -> String {
    format!("{:016x}", rand::random::<u64>())
}

impl Members {
    /// Starts a new history on one node. The others are not part of it until they are adopted.
    ///
    /// The generation starts from the time, to outrank any list on nodes that cannot be asked.
    pub fn found(&mut self, lead: &str, server_start: String, unix_milliseconds: u64) {
        (self.version, self.cluster, self.generation) = (VERSION, random_id(), self.generation.max(unix_milliseconds));
        for member in &mut self.nodes {
            *member = Member {
                added: member.added,
                ..Member::failed(&member.address, &format!("the cluster was started anew from node {lead}"))
            };
        }
        self.promote(lead, self.next_tenure(server_start));
    }

    pub fn get(&self, name: &str) -> Option<&Member> {
        self.nodes.iter().find(|member| member.name() == name)
    }

    pub fn state(&self, name: &str) -> Option<State> {
        self.get(name).map(|member| member.state)
    }

    pub fn active_count(&self) -> usize {
        self.nodes.iter().filter(|member| member.state == State::Active).count()
    }

    pub fn set(&mut self, name: &str, state: State, reason: Option<String>) {
        if let Some(member) = self.nodes.iter_mut().find(|member| member.name() == name) {
            (member.state, member.reason) = (state, reason);
            member.joined |= state.is_serving();
        }
    }

    pub fn set_seal(&mut self, name: &str, seal: Option<Seal>) {
        self.nodes.iter_mut().filter(|member| member.name() == name).for_each(|member| member.seal.clone_from(&seal));
    }

    /// Shows that a node is being mended, beside the reason for which it had failed.
    pub fn begin_repair(&mut self, name: &str) {
        let reason =
            self.get(name).filter(|member| member.state == State::Failed).and_then(|member| member.reason.clone());
        self.set(name, State::Syncing, reason);
    }

    /// Takes a node out, unless an admin already has.
    pub fn fail(&mut self, name: &str, reason: &str) {
        if self.state(name) != Some(State::Inactive) {
            self.set(name, State::Failed, Some(reason.into()));
        }
    }

    /// Lets commits go on without these followers, as far as `min_active` allows.
    pub fn let_lag(&mut self, followers: &[String], min_active: usize) {
        for name in followers {
            if *name != self.lead && self.state(name) == Some(State::Active) && self.active_count() > min_active {
                self.set(name, State::Lagging, Some("it held commits up".into()));
            }
        }
    }

    /// The tenure that the next lead will have.
    pub fn next_tenure(&self, server_start: String) -> Tenure {
        Tenure { id: random_id(), first_epoch: self.epoch + 1, server_start }
    }

    /// Hands the lead to a node. The old lead must show that it has nothing extra before it is back.
    pub fn promote(&mut self, name: &str, tenure: Tenure) {
        let old = std::mem::replace(&mut self.lead, name.into());
        if self.state(&old).is_some_and(State::is_serving) {
            self.set(&old, State::Syncing, None);
        }
        self.set(name, State::Active, None);
        self.set_seal(name, None);
        (self.epoch, self.tenure) = (tenure.first_epoch, tenure);
        (self.heirs, self.journal_end) = (None, None);
    }

    /// Lets the lead go on, in a new epoch if its server has restarted. Gives the epoch.
    pub fn resume(&mut self, server_start: &str) -> Epoch {
        if self.tenure.server_start != server_start {
            self.tenure.server_start = server_start.into();
            self.epoch += 1;
        }
        self.set(&self.lead.clone(), State::Active, None);
        (self.heirs, self.journal_end) = (None, None);
        self.epoch
    }

    /// Notes that the journal may not be whole. Heirs that have been named stay the same.
    pub fn name_heirs(&mut self) {
        let active = self.nodes.iter().filter(|member| member.state == State::Active);
        self.heirs.get_or_insert(active.map(|member| member.name().into()).collect());
    }

    pub fn is_heir(&self, name: &str) -> bool {
        self.heirs.iter().flatten().any(|heir| heir == name)
    }

    /// Has the followers show anew that they hold all of the journal, since that has skipped commits.
    pub fn doubt_followers(&mut self) {
        let followers = self.nodes.iter_mut().filter(|member| member.state.is_serving() && member.name() != self.lead);
        followers.for_each(|member| member.state = State::Syncing);
    }

    pub fn add(&mut self, member: Member) {
        self.removed.retain(|name| name != member.name());
        self.nodes.push(member);
    }

    pub fn remove(&mut self, name: &str, is_configured: bool) {
        self.nodes.retain(|member| member.name() != name);
        self.removed.extend(is_configured.then(|| name.into()));
    }

    /// Brings the list in line with the configuration, which says where the nodes are.
    pub fn configure<'a>(&mut self, configured: impl Iterator<Item = &'a config::Node>) {
        let configured: Vec<&config::Node> = configured.collect();
        let listed = |name: &str| configured.iter().any(|node| node.name == name);
        self.removed.retain(|name| listed(name));
        self.nodes.retain(|member| member.added || listed(member.name()));
        for &node in configured.iter().filter(|node| !self.removed.contains(&node.name)) {
            match self.nodes.iter_mut().find(|member| member.name() == node.name) {
                Some(member) => {
                    member.configure_weight(node.weight);
                    (member.address, member.added) = (node.clone(), false);
                }
                None => self.nodes.push(Member::failed(node, "it is new")),
            }
        }
    }

    /// The same where each proxy has a configuration of its own, so that none of them adds or removes a node.
    pub fn configure_shared<'a>(&mut self, configured: impl Iterator<Item = &'a config::Node>) {
        for node in configured {
            for member in self.nodes.iter_mut().filter(|member| member.name() == node.name) {
                member.configure_weight(node.weight);
                member.address = node.clone();
            }
        }
    }

    /// What commits must wait for. `joining` nodes are waited for before the list calls them active.
    pub fn duties<'a>(&'a self, joining: &'a [String]) -> impl Iterator<Item = (&'a str, Duty)> {
        self.nodes.iter().map(move |member| {
            let duty = match member.state {
                State::Active if member.name() == self.lead => Duty::Lead,
                State::Active => Duty::Follower,
                State::Lagging | State::Syncing if joining.iter().any(|name| name == member.name()) => Duty::Follower,
                State::Lagging => Duty::Lagging,
                State::Syncing | State::Inactive | State::Failed => Duty::None,
            };
            (member.name(), duty)
        })
    }

    /// Who should lead when nobody does, or `None` to wait.
    ///
    /// The last lead goes on if it can, since it may hold commits that no other node has. Failing
    /// that, the journal has every acknowledged commit, and any node that holds all of it will do.
    /// One that is ahead of the journal, which can lose its unflushed tail, comes first.
    /// After a takeover the journal is no such proof, and only heirs will do.
    pub fn successor(&self, standings: &BTreeMap<String, Standing>, journal: &Heads) -> Option<&str> {
        let standing = |name: &str| standings.get(name).filter(|_| self.state(name) != Some(State::Inactive));
        match standing(&self.lead) {
            Some(Standing::Ready(_)) => return Some(&self.lead),
            Some(Standing::Unknown) => return None,
            Some(Standing::Down) | None => {}
        }
        let candidates =
            self.nodes.iter().rev().filter(|member| self.heirs.is_none() || self.is_heir(member.name())).filter_map(
                |member| {
                    let Some(Standing::Ready(positions)) = standing(member.name()) else { return None };
                    let beyond = positions
                        .iter()
                        .filter(|(name, position)| journal.get(*name).is_some_and(|head| *position > head))
                        .map(|(_, position)| *position)
                        .max();
                    Some(((beyond, member.state == State::Active), member.name()))
                },
            );
        candidates.max_by_key(|candidate| candidate.0).map(|candidate| candidate.1)
    }

    /// Given the lists found on the nodes that answered, the newest one, and the nodes that must
    /// still answer before it is certain that none is newer.
    ///
    /// Any node that was ever a member could have come back and gone on alone, unless an admin
    /// had taken it out: activating it needs a lead, which would then have the newer list.
    pub fn newest(found: &BTreeMap<String, Option<Members>>) -> Option<(&Members, Vec<&str>)> {
        let newest = found.values().flatten().max_by_key(|members| members.generation)?;
        let witnesses = newest.nodes.iter().filter(|member| member.joined && member.state != State::Inactive);
        let has_list = |name: &&str| found.get(*name).is_some_and(Option::is_some);
        Some((newest, witnesses.map(Member::name).filter(|name| !has_list(name)).collect()))
    }
}
