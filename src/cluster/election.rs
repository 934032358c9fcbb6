//! Sees to it that there is a lead: at the start, after a failure, and when an admin asks.
//!
//! The order is what makes a change safe. The old lead's streams are cut, so the journal is final.
//! The successor applies all of it and gets its slots. The new epoch is made durable. Only then do
//! sessions reach the new lead, and learn from the journal what became of their commits.
//!
//! A lead that is *stuck* at an unreadable commit never gets past it. If no other node comes to take its
//! place, it is forced to lead, which keeps that commit and every acknowledged one.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::commands::CommandError;
use super::history::Kind;
use super::lead::{self, Blame, Lead};
use super::members::{Members, Standing, Tenure};
use super::tend::Attendance;
use super::{Cluster, bootstrap, database_commands, health, tend};
use crate::journal::record::Heads;
use crate::node::progress::Progress;
use crate::node::{self, Connection, HOME, Node, slots};

/// After a restart of the proxy, a statement that the old process sent can still commit unannounced.
/// Readers take a fence for this long.
const ORPHAN_TIME: Duration = Duration::from_secs(1);

/// An admin's wish for a node to lead.
pub struct Request {
    pub node: String,
    /// Start a new history from whatever that node holds.
    pub force: bool,
    pub reply: oneshot::Sender<Result<(), CommandError>>,
}

/// Why a node has not become the lead.
enum Unfit {
    Stuck,
    Failed,
}

pub async fn run(cluster: &Arc<Cluster>, mut requests: mpsc::Receiver<Request>) -> anyhow::Error {
    let mut forced = None;
    loop {
        if let Err(error) = bootstrap::run(cluster, forced.take(), &mut requests).await {
            return error;
        }
        let unknown =
            cluster.roster.current().nodes.iter().map(|member| (member.name().into(), Default::default())).collect();
        cluster.standings.send_replace(unknown);
        forced = tokio::select! {
            never = tend::all(cluster) => match never {},
            request = keep_a_lead(cluster, &mut requests) => Some(request),
        };
        cluster.roster.attendances.lock().clear();
        cluster.tended.send_replace(Default::default());
        cluster.hosts.all().iter().for_each(|host| cluster.hosts.remove(host));
    }
}

/// Returns only for a forced request, with no lead left.
async fn keep_a_lead(cluster: &Arc<Cluster>, requests: &mut mpsc::Receiver<Request>) -> Request {
    let (mut wish, mut stuck_since): (Option<Request>, _) = (None, None);
    loop {
        let name = match &wish {
            Some(request) => request.node.clone(),
            None => tokio::select! {
                name = successor(cluster) => name,
                Some(request) = requests.recv() => match request.force {
                    true => return request,
                    false => wish.insert(request).node.clone(),
                },
            },
        };
        let lead = match install(cluster, &name).await {
            Ok(lead) => Some(lead).inspect(|_| stuck_since = None),
            // Sessions wait twice as long.
            Err(Unfit::Stuck)
                if cluster.config.recovery.automatic
                    && stuck_since.get_or_insert_with(Instant::now).elapsed() > cluster.timeouts().failover / 2 =>
            {
                let message = format!(
                    "no other node can lead, so node {name} is forced to, with a commit that cannot be read. Delete the rows that are too large, and activate the other nodes with force"
                );
                cluster.history.record(Kind::Lead, Some(&name), message);
                return Request { node: name, force: true, reply: oneshot::channel().0 };
            }
            Err(_) => None,
        };
        cluster.lead.send_replace(lead.clone());
        if let Some(request) = wish.take() {
            let failure = || {
                CommandError::Conflict(format!("node {name} failed while it was taking over: see \"lockstep status\""))
            };
            let _ = request.reply.send(lead.as_ref().map(drop).ok_or_else(failure));
        }
        let Some(lead) = lead else {
            // Its tender needs a moment to say that it is down.
            tokio::time::sleep(Duration::from_millis(10)).await;
            continue;
        };

        wish = tokio::select! {
            () = lead.stopped.cancelled() => None,
            request = requests.recv() => request,
        };
        if wish.as_ref().is_some_and(|request| !request.force) {
            lead.stopped.run_until_cancelled(hand_over(cluster, &lead)).await;
        }
        if let Some(reason) = lead.stop().await {
            metrics::counter!("lockstep_failovers_total").increment(1);
            cluster.fail_attendance(&name, reason);
        }
        cluster.commits.journal.publish();
        if let Some(request) = wish.take_if(|request| request.force) {
            return request;
        }
    }
}

async fn successor(cluster: &Cluster) -> String {
    let (mut standings, mut members) = (cluster.standings.subscribe(), cluster.roster.members.subscribe());
    loop {
        let heads = cluster.commits.journal.heads().1;
        let chosen = members.borrow_and_update().successor(&standings.borrow_and_update(), &heads).map(String::from);
        if let Some(name) = chosen {
            return name;
        }
        tokio::select! {
            _ = standings.changed() => {}
            _ = members.changed() => {}
        }
    }
}

/// Lets open transactions finish, and gets every commit of the lead into the journal.
async fn hand_over(cluster: &Cluster, lead: &Lead) {
    let pause = lead.pause(cluster.timeouts().drain).await;
    lead.dismiss();
    let finish = async {
        if !pause.drained {
            lead::end_orphans(&lead.home, false).await?;
        }
        let in_use = lead.all_databases().into_iter().filter(|database| !database.control.borrow().is_parked());
        try_join_all(in_use.map(async |database| database.fence().await)).await
    };
    if let Err(error) = finish.await {
        lead.lose(&error.to_string());
    }
    pause.keep();
}

/// Makes a node the lead. If that fails, so does the node.
async fn install(cluster: &Cluster, name: &str) -> Result<Arc<Lead>, Unfit> {
    let attendance = cluster.roster.attendance(name).ok_or(Unfit::Failed)?;
    let resumes = cluster.roster.current().lead == name;
    if !resumes {
        let (tenure, has_skipped) =
            attendance.run(prepare_successor(cluster, &attendance)).await.ok_or(Unfit::Failed)?;
        attendance.tenure.send_replace(Some(tenure.id.clone()));
        let promote = |members: &mut Members| {
            members.promote(name, tenure);
            if has_skipped {
                members.doubt_followers();
            }
        };
        cluster.roster.change(promote).await;
    } else if cluster.roster.current().heirs.is_some() {
        attendance.run(cluster.bridge_gap(&attendance.node)).await.ok_or(Unfit::Failed)?;
    }
    attendance.host.leads.store(true, Ordering::Relaxed);
    cluster.hosts.renew();
    let lead = Lead::new(cluster, &attendance);
    let open = async {
        lead.open_databases().await?;
        if !resumes {
            return Ok(());
        }
        // What its feeds found says more than that they have gone.
        resume(cluster, &lead).await.map_err(|error| lead.failure.get().cloned().map_or(error, node::Error::Unfit))
    };
    // A failure while it was not published yet has gone past the tender.
    if attendance.run(open).await.is_none() || attendance.has_ended() {
        lead.stop().await;
        return Err(if let Some(Blame::Commit(..)) = lead.blame.get() { Unfit::Stuck } else { Unfit::Failed });
    }
    Ok(lead)
}

/// Lets the successor finish the journal, and readies it. Also says whether it was ahead of the journal.
async fn prepare_successor(cluster: &Cluster, attendance: &Attendance) -> node::Result<(Tenure, bool)> {
    let (node, journal) = (&attendance.node, &cluster.commits.journal);
    let (last, heads) = journal.heads();
    while cluster.commits.gate(|gate| gate.applied_by(node.name())) < last {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    cluster.commits.journaled(last).await;
    let tenure = cluster.roster.current().next_tenure(attendance.server_start.clone());
    let databases: Vec<String> = match cluster.standings.borrow().get(node.name()) {
        Some(Standing::Ready(own)) if own.get(HOME) > heads.get(HOME) => own.keys().cloned().collect(),
        _ => heads.keys().cloned().collect(),
    };
    let positions = health::within(10 * cluster.timeouts().node, prepare(node, databases.iter(), &tenure)).await?;
    if positions.iter().any(|(database, position)| Some(position) < heads.get(database)) {
        return Err(node::Error::Unfit("it lacks commits that the journal has".into()));
    }
    let has_skipped = positions != heads;
    cluster.skip_to(positions).map(|()| (tenure, has_skipped))
}

/// Gives a node what a lead needs in each of these databases, and returns where they stand.
pub(super) async fn prepare(
    node: &Node,
    databases: impl Iterator<Item = &String>,
    tenure: &Tenure,
) -> node::Result<Heads> {
    let connect = async |name: &String| Ok::<_, node::Error>((name.clone(), node.connect(name).await?));
    let mut connections: Vec<(String, Connection)> = try_join_all(databases.map(connect)).await?;
    if let Some((_, home)) = connections.iter_mut().find(|(name, _)| name == HOME) {
        slots::drop_all(home).await?;
        slots::create(home).await?;
    }
    let ready = connections.iter_mut().map(async |(name, connection)| {
        slots::copy_from_home(connection).await?;
        connection.query("SELECT lockstep.baseline($1)", &[&(name == HOME).to_string()]).await?;
        let progress = Progress::begin_tenure(connection, &tenure.id, tenure.first_epoch).await?;
        Ok::<_, node::Error>((name.clone(), progress.position))
    });
    Ok(try_join_all(ready).await?.into_iter().collect())
}

/// Takes up a lead that has led before: records what it did meanwhile, and begins a new epoch if
/// its server has restarted.
async fn resume(cluster: &Cluster, lead: &Arc<Lead>) -> node::Result<()> {
    lead::end_orphans(&lead.home, false).await?;
    let sweeps = lead.all_databases().into_iter().map(async |database| {
        database.sweep(database.first_horizon).await?;
        let flight = database.take_off();
        tokio::spawn(async move { drop((tokio::time::sleep(ORPHAN_TIME).await, flight)) });
        Ok::<_, node::Error>(())
    });
    try_join_all(sweeps).await?;
    let arrival = database_commands::reconcile(lead).await?;
    cluster.commits.journaled(arrival.index.max(cluster.commits.journal.last())).await;
    let epoch = cluster.roster.change(|members| members.resume(&lead.server_start)).await;
    lead.epoch.store(epoch, Ordering::SeqCst);
    Ok(())
}

impl Cluster {
    /// Takes a node out for something that its own tender has not seen.
    pub(super) fn fail_attendance(&self, name: &str, reason: &str) {
        if let Some(attendance) = self.roster.attendance(name) {
            attendance.fail(reason);
        }
        self.standings.send_modify(|standings| drop(standings.insert(name.into(), Standing::Down)));
    }
}
