//! Looks after one node for as long as it is a member: holds it, watches it, applies the journal to
//! it, takes it out when it fails, and brings it back when it can be.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior};
use tokio_util::sync::CancellationToken;

use super::health::{self, Hold};
use super::hosts::Host;
use super::members::{Members, Standing, State};
use super::{Cluster, lead, store};
use crate::apply::{Applier, Error};
use crate::journal::record::Heads;
use crate::node::{self, HOME, Lazy, Node, indexes, requirements, slots};
use crate::position::Index;
use crate::recovery;
use crate::wire::backend::code;

const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(1);
/// A node that cannot be reached is tried this often. One that fails again when reached is tried
/// less and less often, up to the maximum.
const RETRY_PAUSE: Duration = Duration::from_millis(200);
const RETRY_PAUSE_MAX: Duration = Duration::from_secs(5);
/// The same for a node whose repair fails.
const REPAIR_PAUSE_MAX: Duration = Duration::from_secs(600);
/// An applier whose connection was ended is replaced this many times in a row.
const RECONNECTS_MAX: u32 = 3;
const UNCOMPARED: &str = "it must be compared with the lead: activate it";
pub const SUPERSEDED: &str = "another proxy has written a newer member list to it";
const STRANGER: &str = "it is empty, or belongs to no cluster";

/// One unbroken time during which the proxy holds a node.
pub struct Attendance {
    pub node: Node,
    pub home: Lazy,
    pub host: Arc<Host>,
    pub server_start: String,
    /// Set when the node is made the lead.
    pub tenure: watch::Sender<Option<String>>,
    ended: CancellationToken,
    failure: OnceLock<String>,
}

impl Attendance {
    pub fn has_ended(&self) -> bool {
        self.ended.is_cancelled()
    }

    pub fn fail(&self, reason: impl ToString) {
        self.failure.get_or_init(|| reason.to_string());
        self.ended.cancel();
    }

    /// Does something on the node. If that fails, so does the node, and the other way round.
    pub async fn run<T, E: ToString>(&self, work: impl Future<Output = Result<T, E>>) -> Option<T> {
        self.ended.run_until_cancelled(work).await?.map_err(|error| self.fail(error)).ok()
    }
}

/// Tends every member, those to come included.
pub async fn all(cluster: &Arc<Cluster>) -> Infallible {
    let (mut tended, mut tasks) = (BTreeSet::new(), JoinSet::new());
    let mut members = cluster.roster.members.subscribe();
    loop {
        for member in &members.borrow_and_update().nodes {
            if tended.insert(member.name().to_owned()) {
                tasks.spawn(tend(cluster.clone(), member.name().to_owned()));
            }
        }
        tokio::select! {
            _ = members.changed() => {}
            Some(ended) = tasks.join_next() => drop(tended.remove(&ended.expect("tending a node does not panic"))),
        }
    }
}

/// Returns the node's name once it has been removed.
async fn tend(cluster: Arc<Cluster>, name: String) -> String {
    let mut members = cluster.roster.members.subscribe();
    let (mut pause, mut after_failure, mut is_damaged) = (RETRY_PAUSE, true, false);
    loop {
        let wanted = members.wait_for(|members| members.state(&name) != Some(State::Inactive)).await;
        let Some(member) = wanted.ok().and_then(|members| members.get(&name).cloned()) else { return name };
        cluster.tended.send_modify(|tended| _ = tended.insert(name.clone()));
        let (retry, started, request) = (cluster.retry.notified(), Instant::now(), cluster.repairs.take_order(&name));
        let mut pause_max = RETRY_PAUSE_MAX;
        let bring_back = async {
            if cluster.has_inherited {
                health::within(cluster.timeouts().node, cluster.evict_predecessor(&cluster.node(&member.address)))
                    .await?;
            }
            let recovered = cluster.recover(&member, request, is_damaged).await.map_err(|error| {
                match error.downcast::<node::Error>() {
                    Ok(error) if error.is_disconnect() => error,
                    error => {
                        pause_max = REPAIR_PAUSE_MAX;
                        node::Error::Unfit(format!("{:#}", error.map_or_else(|error| error, Into::into)))
                    }
                }
            })?;
            if member.seal.is_some() && !recovered {
                return Err(node::Error::Unfit(member.reason.clone().unwrap_or(UNCOMPARED.into())).into());
            }
            is_damaged = false;
            attend(&cluster, cluster.node(&member.address), after_failure).await
        };
        let unwanted = members.wait_for(|members| members.state(&name).is_none_or(|state| state == State::Inactive));
        let outcome = tokio::select! {
            biased;
            () = async { drop(unwanted.await) } => Ok(()),
            outcome = bring_back => outcome,
        };

        if let Some(attendance) = cluster.roster.attendances.lock().remove(&name) {
            attendance.ended.cancel();
            cluster.hosts.remove(&attendance.host);
        }
        cluster.standings.send_modify(|standings| drop(standings.insert(name.clone(), Standing::Down)));
        after_failure = outcome.is_err();
        if let Err(error) = &outcome {
            let reason = error.to_string();
            if let Some(lead) = cluster.lead.borrow().as_ref().filter(|lead| lead.node.name() == name) {
                lead.lose(&reason);
            }
            // A node that was never admitted keeps the reason for that.
            if member.joined || reason != STRANGER {
                cluster.roster.change(|members| members.fail(&name, &reason)).await;
            }
            cluster.attempts.send_modify(|attempts| *attempts.entry(name.clone()).or_default() += 1);
            is_damaged |= error.shows_damage() || reason == STRANGER;
        }
        cluster.tended.send_modify(|tended| _ = tended.remove(&name));
        let Err(error) = outcome else { continue };

        let is_news =
            member.state.is_serving() || pause_max == RETRY_PAUSE_MAX && started.elapsed() > 4 * RETRY_PAUSE_MAX;
        let unreachable = matches!(&error, Error::Node(error) if error.is_disconnect());
        pause = if unreachable || is_news { RETRY_PAUSE } else { pause_max.min(pause * 2) };
        let _ = tokio::time::timeout(pause, retry).await;
    }
}

/// Holds the node until it fails, or has to be looked at afresh.
async fn attend(cluster: &Arc<Cluster>, node: Node, after_failure: bool) -> Result<(), Error> {
    let limit = cluster.timeouts().node;
    let hold = health::within(limit, claim(cluster, &node)).await?;
    let attendance = Arc::new(Attendance {
        home: Lazy::new(&node, HOME),
        node: node.clone(),
        host: Host::new(&node, hold.major_version, &cluster.config),
        server_start: hold.server_start.clone(),
        tenure: watch::Sender::new(None),
        ended: CancellationToken::new(),
        failure: OnceLock::new(),
    });
    cluster.roster.attendances.lock().insert(node.name().into(), attendance.clone());
    cluster.hosts.add(&attendance.host);
    cluster.apply_weights();
    let housekeeper = Lazy::new(&node, HOME);
    let follow = async {
        health::write(&attendance.home, limit).await?;
        store::send(&attendance.home, &cluster.roster.current()).await?;
        follow(cluster, &attendance, after_failure).await
    };
    tokio::select! {
        Err(error) = hold.watch(&node, || cluster.timeouts().node) => Err(error.into()),
        outcome = follow => outcome,
        Err(error) = attendance.host.keep_house(&housekeeper) => Err(error.into()),
        () = attendance.ended.cancelled() => {
            let reason = attendance.failure.get().cloned().unwrap_or_default();
            Err(node::Error::Io(std::io::Error::other(reason)).into())
        }
    }
}

/// Takes the node's lock, and checks that it belongs to this cluster.
async fn claim(cluster: &Cluster, node: &Node) -> node::Result<Hold> {
    let mut hold = Hold::require(node).await?;
    let list = store::fetch(&mut hold.connection).await?;
    let members = cluster.roster.current();
    let unfit = match list {
        None => STRANGER,
        Some(list) if list.cluster != members.cluster => {
            "it belongs to another cluster, or to this one before a node was forced to lead"
        }
        // One change can be on its way to the nodes.
        Some(list) if list.generation > members.generation + 1 => SUPERSEDED,
        Some(_) => {
            slots::end_connections(&mut hold.connection, None).await?;
            return requirements::require(node).await.map(|()| hold);
        }
    };
    Err(node::Error::Unfit(unfit.into()))
}

async fn follow(cluster: &Arc<Cluster>, attendance: &Attendance, after_failure: bool) -> Result<(), Error> {
    let (node, journal) = (&attendance.node, &cluster.commits.journal);
    let members = cluster.roster.current();
    let applier = Applier::open(node, journal, members.generation).await?;
    let leads = applier.tenure() == Some(&members.tenure.id);
    if applier.tenure().is_some() {
        if after_failure {
            lead::end_orphans(&attendance.home, !leads).await?;
        }
        recovery::audit(node, &applier.stored(), journal, (&members.tenure.id, journal.heads().1)).await?;
    } else {
        // A promotion or a retirement that was cut short leaves slots, which would hold its log.
        slots::drop_all(&mut node.connect(HOME).await?).await?;
    }
    if node.name() == members.lead && !leads {
        return Err(Error::Diverged("it does not know that it led: it was restored from a backup, or replaced".into()));
    }

    let mut follower =
        Follower { cluster, attendance, led: leads.then_some(members.tenure.id), verified_in: None, goal: None };
    if !leads && applier.shortfall(&journal.heads().1).is_some() {
        follower.set_if(State::is_serving, State::Syncing).await;
    }
    let (mut opened, mut reconnects) = (Ok(applier), 0);
    loop {
        let error = match opened {
            Ok(mut applier) => {
                let before = applier.applied();
                let Err(error) = follower.run(&mut applier).await else { return Ok(()) };
                reconnects = if applier.applied() > before { 0 } else { reconnects };
                error
            }
            Err(error) => error,
        };
        match error {
            // Clients have taken every connection, which is no fault of the node's.
            Error::Node(error) if error.has_code(code::TOO_MANY_CONNECTIONS) => tokio::time::sleep(RETRY_PAUSE).await,
            Error::Node(error) if error.is_disconnect() && reconnects < RECONNECTS_MAX => reconnects += 1,
            Error::Duplicate(database, error) if reconnects < RECONNECTS_MAX => {
                let lead = cluster.current_lead().ok_or_else(|| node::Error::Unfit(error.to_string()))?;
                indexes::release_if_being_dropped(node, &lead.node, &database, error).await?;
                reconnects += 1;
            }
            error => return Err(error),
        }
        opened = Applier::open(node, journal, cluster.roster.current().generation).await;
    }
}

/// Drives a node's applier, and moves the node towards `active` as it catches up.
struct Follower<'a> {
    cluster: &'a Arc<Cluster>,
    attendance: &'a Attendance,
    /// The tenure in which it is the lead.
    led: Option<String>,
    /// The tenure in which it was last seen to hold all of the journal and nothing else.
    verified_in: Option<String>,
    goal: Option<Goal>,
}

enum Goal {
    /// Where the journal ended at that time.
    CatchUp { index: Index, heads: Heads, since: Instant },
    /// Commits wait for the node, and have been acknowledged up to here without it.
    Join { index: Index, tenure: String },
}

impl Follower<'_> {
    fn name(&self) -> &str {
        self.attendance.node.name()
    }

    /// Returns `Ok` when the node has stopped being the lead, and must be audited.
    async fn run(&mut self, applier: &mut Applier) -> Result<(), Error> {
        let mut members = self.cluster.roster.members.subscribe();
        let mut current = members.borrow_and_update().clone();
        let mut tenure = self.attendance.tenure.subscribe();
        tenure.mark_changed();
        let mut checkpoints = tokio::time::interval(CHECKPOINT_INTERVAL);
        checkpoints.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            if tenure.has_changed().unwrap_or(false)
                && let Some(id) = tenure.borrow_and_update().clone()
            {
                applier.lead(&id);
            }
            if members.has_changed().unwrap_or(false) {
                let before = std::mem::replace(&mut current, members.borrow_and_update().clone());
                // At these changes the journal may have skipped commits.
                if (&before.tenure.id, &before.heirs) != (&current.tenure.id, &current.heirs) {
                    (self.goal, self.verified_in) = (None, None);
                }
            }
            if self.led.as_ref().is_some_and(|led| *led != current.tenure.id) {
                return Ok(());
            }
            if applier.tenure() == Some(&current.tenure.id) {
                self.led.get_or_insert_with(|| current.tenure.id.clone());
            }

            let host = &self.attendance.host;
            applier.advance(&host.leash).await?;
            host.applied.send_if_modified(|applied| std::mem::replace(applied, applier.applied()) < applier.applied());
            let is_verified = self.verified_in.as_ref() == Some(&current.tenure.id);
            let is_active = is_verified && current.state(self.name()) == Some(State::Active);
            host.is_reader.store(is_active, Ordering::Relaxed);
            self.cluster.commits.gate(|gate| gate.progressed(self.name(), applier.applied(), applier.recorded()));
            if !is_active {
                self.pursue(applier, &current).await?;
                if applier.applied() >= self.goal_index() || !is_verified && self.goal.is_none() {
                    continue;
                }
            }
            tokio::select! {
                biased;
                _ = checkpoints.tick() => applier.checkpoint().await?,
                () = applier.ready(&host.leash) => {}
                _ = members.changed() => members.mark_changed(),
            }
        }
    }

    fn goal_index(&self) -> Index {
        self.goal.as_ref().map_or(Index::MAX, |(Goal::CatchUp { index, .. } | Goal::Join { index, .. })| *index)
    }

    async fn pursue(&mut self, applier: &mut Applier, members: &Members) -> Result<(), Error> {
        let (roster, journal) = (&self.cluster.roster, &self.cluster.commits.journal);
        let reached = applier.applied() >= self.goal_index();
        match self.goal.take_if(|_| reached) {
            None if self.goal.is_some() => self.set_if(|state| state == State::Failed, State::Syncing).await,
            None => {
                let (index, heads) = journal.heads();
                self.goal = Some(Goal::CatchUp { index, heads, since: Instant::now() });
            }
            Some(Goal::CatchUp { heads, since, .. }) => {
                self.verify(applier, &heads, members).await?;
                self.set_if(|state| state == State::Failed, State::Syncing).await;
                if since.elapsed() > self.cluster.timeouts().lag / 4 {
                    let (index, heads) = journal.heads();
                    self.goal = Some(Goal::CatchUp { index, heads, since: Instant::now() });
                } else if members.heirs.is_none() && roster.members.borrow().state(self.name()) != Some(State::Active) {
                    self.goal = Some(Goal::Join {
                        index: roster.begin_joining(self.name()).await,
                        tenure: members.tenure.id.clone(),
                    });
                }
            }
            Some(Goal::Join { tenure, .. }) => roster.finish_joining(self.name(), &tenure).await,
        }
        Ok(())
    }

    /// Checks that the node holds all that the journal held at `heads`, and nothing foreign to it.
    async fn verify(&mut self, applier: &mut Applier, heads: &Heads, members: &Members) -> Result<(), Error> {
        let positions = applier.positions();
        if self.led.is_none() && self.attendance.tenure.borrow().is_none() {
            if let Some(shortfall) = applier.shortfall(heads) {
                return Err(Error::Diverged(shortfall));
            }
            // It may be ahead of a journal that lost its tail, while the same lead can fill that in.
            let now = self.cluster.commits.journal.heads().1;
            let foreign = positions.iter().find(|&(name, position)| {
                now.get(name).is_some_and(|head| position > head) && position.epoch < members.tenure.first_epoch
            });
            if let Some((name, position)) = foreign.filter(|_| members.heirs.is_none()) {
                return Err(Error::Diverged(format!(
                    "its database \"{name}\" is at {position}, which is not in the cluster's history"
                )));
            }
            if applier.tenure().is_some() {
                applier.retire().await?;
            }
        }
        self.verified_in = Some(members.tenure.id.clone());
        self.cluster
            .standings
            .send_modify(|standings| drop(standings.insert(self.name().into(), Standing::Ready(positions))));
        Ok(())
    }

    async fn set_if(&self, from: fn(State) -> bool, to: State) {
        let applies = |members: &Members| members.state(self.name()).is_some_and(from);
        if applies(&self.cluster.roster.members.borrow()) {
            self.cluster.roster.change(|members| applies(members).then(|| members.set(self.name(), to, None))).await;
        }
    }
}
