//! Runs the member list and the gate through seeded histories of commits, faults and restarts.
//!
//! Nodes and the journal are only numbers here: how many records each holds. A change of the list
//! takes two steps, as it does in `roster`, so that anything can happen between them.

use std::collections::BTreeMap;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::gate::Gate;
use super::members::{Member, Members, Standing, State};
use crate::config;
use crate::journal::record::Heads;
use crate::position::{Index, Lsn, Position};

const NAMES: [&str; 3] = ["a", "b", "c"];

/// A rule of the proxy's that a run can break, to show that the checks would notice.
#[derive(Clone, Copy, PartialEq)]
enum Shortcut {
    None,
    LiftDutyBeforeItIsDurable,
    ActivateWithoutJoining,
    PromoteBeforeCatchingUp,
}

#[derive(Default)]
struct Server {
    holds: Index,
    is_down: bool,
    /// The list that it has stored.
    list: Option<Members>,
}

struct World {
    random: StdRng,
    shortcut: Shortcut,
    min_active: usize,
    servers: BTreeMap<&'static str, Server>,
    written: Index,
    flushed: Index,
    acknowledged: Index,
    has_lead: bool,
    gate: Gate,
    durable: Members,
    in_force: Members,
    /// A list that is being written.
    pending: Option<Members>,
    /// Nodes that are joining, and the index that each must reach.
    joining: BTreeMap<String, Index>,
}

fn heads(index: Index) -> Heads {
    [("d".into(), Position { epoch: 1, lsn: Lsn(index) })].into()
}

impl World {
    fn new(seed: u64, shortcut: Shortcut) -> World {
        let address =
            |name: &str| config::Node { weight: 1, name: name.into(), host: name.into(), port: 1.try_into().unwrap() };
        let mut members =
            Members { nodes: NAMES.map(|name| Member::failed(&address(name), "")).into(), ..Members::default() };
        members.found("a", String::new(), 1);
        NAMES.iter().for_each(|name| members.set(name, State::Active, None));
        let min_active = 1 + seed as usize % 2;
        let mut world = World {
            random: StdRng::seed_from_u64(seed),
            shortcut,
            min_active,
            servers: NAMES.map(|name| (name, Server { list: Some(members.clone()), ..Server::default() })).into(),
            written: 0,
            flushed: 0,
            acknowledged: 0,
            has_lead: true,
            gate: Gate::new(min_active, false, 0),
            durable: members.clone(),
            in_force: members,
            pending: None,
            joining: BTreeMap::new(),
        };
        world.assign();
        world
    }

    fn assign(&mut self) {
        self.joining.retain(|name, _| matches!(self.in_force.state(name), Some(State::Syncing | State::Lagging)));
        self.gate.assign(self.in_force.duties(&self.joining.keys().cloned().collect::<Vec<_>>()));
    }

    fn change(&mut self, alter: impl FnOnce(&mut Members)) {
        let mut members = self.in_force.clone();
        alter(&mut members);
        members.generation += 1;
        if self.shortcut == Shortcut::LiftDutyBeforeItIsDurable {
            self.in_force = members.clone();
            self.assign();
        }
        self.pending = Some(members);
    }

    fn step(&mut self) {
        let name = *NAMES.choose(&mut self.random).unwrap();
        let (state, is_lead) = (self.in_force.state(name).unwrap(), name == self.in_force.lead);
        let server = self.servers.get_mut(name).unwrap();
        match self.random.random_range(0..100) {
            0..20 if is_lead && self.has_lead && !server.is_down => {
                (self.written, server.holds) = (self.written + 1, self.written + 1)
            }
            20..30 => {
                self.flushed = self.written;
                self.gate.flushed(self.flushed);
            }
            30..55 if !server.is_down && state != State::Failed => {
                server.holds = self.random.random_range(server.holds..=self.written.max(server.holds));
                self.gate.progressed(name, server.holds, server.holds);
            }
            55 => server.is_down = true,
            56..62 => server.is_down = false,
            62 => self.restart_proxy(),
            63..75 => {
                let Some(members) = self.pending.take() else { return };
                self.servers
                    .values_mut()
                    .filter(|server| !server.is_down)
                    .for_each(|server| server.list = Some(members.clone()));
                (self.durable, self.in_force) = (members.clone(), members);
                self.assign();
            }
            75..100 if self.pending.is_none() => self.decide(name, state),
            _ => {}
        }
    }

    /// What `tend`, `roster` and `election` would do next about a node.
    fn decide(&mut self, name: &'static str, state: State) {
        let (holds, is_down) = (self.servers[name].holds, self.servers[name].is_down);
        match state {
            _ if is_down && state != State::Failed => {
                self.has_lead &= name != self.in_force.lead;
                self.change(|members| members.fail(name, "down"));
            }
            _ if !self.has_lead && self.random.random() => self.elect(),
            State::Failed if !is_down => self.change(|members| members.set(name, State::Syncing, None)),
            State::Syncing | State::Lagging
                if self.shortcut == Shortcut::ActivateWithoutJoining && holds == self.written =>
            {
                self.change(|members| members.set(name, State::Active, None));
            }
            State::Syncing | State::Lagging => match self.joining.get(name) {
                Some(&index) if holds >= index => self.change(|members| members.set(name, State::Active, None)),
                Some(_) => {}
                None => {
                    self.joining.insert(name.into(), 0);
                    self.assign();
                    self.joining.insert(name.into(), self.gate.marks().active.max(self.acknowledged));
                }
            },
            State::Active if self.random.random_ratio(1, 8) => {
                let (slow, min_active) = (self.gate.holding_up(self.flushed), self.min_active);
                self.joining.retain(|name, _| !slow.contains(name));
                self.change(|members| members.let_lag(&slow, min_active));
            }
            _ => {}
        }
    }

    fn elect(&mut self) {
        let standing =
            |server: &Server| if server.is_down { Standing::Down } else { Standing::Ready(heads(server.holds)) };
        let standings = self.servers.iter().map(|(name, server)| (name.to_string(), standing(server))).collect();
        let Some(name) = self.in_force.successor(&standings, &heads(self.written)).map(String::from) else { return };
        let holds = self.servers[name.as_str()].holds;
        if holds < self.written && self.shortcut != Shortcut::PromoteBeforeCatchingUp {
            return;
        }
        self.change(|members| members.promote(&name, members.next_tenure(String::new())));
        (self.durable, self.in_force) = (self.pending.clone().unwrap(), self.pending.clone().unwrap());
        self.has_lead = true;
        self.assign();
    }

    /// The proxy keeps only its files. A list that was being written may or may not be in them.
    fn restart_proxy(&mut self) {
        if let Some(members) = self.pending.take().filter(|_| self.random.random()) {
            self.durable = members;
        }
        (self.in_force, self.flushed, self.has_lead) = (self.durable.clone(), self.written, false);
        self.gate = Gate::new(self.min_active, false, self.flushed);
        self.joining.clear();
        self.assign();
    }

    fn check(&mut self) -> Result<(), &'static str> {
        let marks = self.gate.marks();
        if self.has_lead && marks.active > self.acknowledged {
            self.acknowledged = marks.active;
            if self.servers.values().filter(|server| server.holds >= marks.active).count() < self.min_active {
                return Err("a commit was acknowledged on too few nodes");
            }
        }
        let lacks = |name: &&str| self.servers[name].holds < self.acknowledged;
        if self.acknowledged > self.flushed {
            return Err("a commit was acknowledged before the journal had it");
        }
        if NAMES.iter().any(|name| self.durable.state(name) == Some(State::Active) && lacks(name)) {
            return Err("a node that is active on disk lacks an acknowledged commit");
        }
        // Were the data folder lost now, the nodes that are up must not settle on an old list.
        let found = self
            .servers
            .iter()
            .filter(|(_, server)| !server.is_down)
            .map(|(name, server)| (name.to_string(), server.list.clone()))
            .collect();
        match Members::newest(&found) {
            Some((list, missing))
                if missing.is_empty()
                    && self
                        .servers
                        .values()
                        .flat_map(|server| &server.list)
                        .any(|other| other.generation > list.generation) =>
            {
                Err("an old list was taken for the newest")
            }
            _ => Ok(()),
        }
    }
}

/// Gives the number of commits that were acknowledged.
fn simulate(seed: u64, shortcut: Shortcut) -> Result<Index, &'static str> {
    let mut world = World::new(seed, shortcut);
    for _ in 0..2000 {
        world.step();
        world.check()?;
    }
    Ok(world.acknowledged)
}

#[test]
fn no_history_leaves_an_active_node_without_an_acknowledged_commit() {
    let acknowledged: Index =
        (0..300).map(|seed| simulate(seed, Shortcut::None).map_err(|broken| (seed, broken)).unwrap()).sum();
    assert!(acknowledged > 300 * 40, "only {acknowledged} commits went through");
}

#[test]
fn each_shortcut_breaks_that() {
    for shortcut in
        [Shortcut::LiftDutyBeforeItIsDurable, Shortcut::ActivateWithoutJoining, Shortcut::PromoteBeforeCatchingUp]
    {
        assert!((0..300).any(|seed| simulate(seed, shortcut).is_err()));
    }
}
