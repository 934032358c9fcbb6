//! Finds out what cluster the nodes are, before anything is done to them.
//!
//! | Data folder | Nodes | What happens |
//! |---|---|---|
//! | Any, and etcd has the list | Any | That holds (`takeover`) |
//! | Has a list | None has a newer one | The list holds |
//! | Has a list | One has a newer one | Refused: the folder is an old copy |
//! | Empty | All answer, and none has a list | A new cluster: the first node leads, and identical ones follow |
//! | Empty | Some have a list | The newest list holds, once every node that could have a newer one has answered |

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail};
use futures_util::future::{join_all, try_join_all};
use tokio::sync::mpsc;

use super::commands::CommandError;
use super::election::{self, Request};
use super::health::{self, Hold};
use super::members::{Members, State};
use super::source::Founding;
use super::{Cluster, store};
use crate::journal::record::Heads;
use crate::node::progress::Progress;
use crate::node::{self, HOME, Lazy, Node, install, requirements, slots};
use crate::position::{Lsn, Position};
use crate::recovery::{Catalogue, Job, Site};

const SURVEY_INTERVAL: Duration = Duration::from_millis(500);
/// With a list of its own, the proxy waits no longer than this for nodes that are silent.
pub const GLANCE: Duration = Duration::from_millis(500);

/// Returns once the member list can be trusted.
pub async fn run(
    cluster: &Cluster,
    mut forced: Option<Request>,
    requests: &mut mpsc::Receiver<Request>,
) -> anyhow::Result<()> {
    loop {
        if let Some(request) = forced.take() {
            let outcome = found(cluster, &request.node, false).await;
            let _ = request.reply.send(outcome.map_err(|error| CommandError::Conflict(format!("{error:#}"))));
        }
        let Some(waiting) = attempt(cluster).await? else {
            let term =
                cluster.office.as_ref().map_or(String::new(), |_| cluster.commits.journal.lineage.branch.clone());
            cluster.roster.change(|members| members.term = term).await;
            return Ok(());
        };
        if cluster.waiting.lock().replace(waiting.clone()).as_ref() != Some(&waiting) {
            tracing::warn!("{waiting}");
        }
        match tokio::time::timeout(SURVEY_INTERVAL, requests.recv()).await {
            Ok(Some(request)) if request.force => forced = Some(request),
            Ok(Some(request)) => drop(request.reply.send(Err(CommandError::Conflict(waiting)))),
            _ => {}
        }
    }
}

/// Gives what it is waiting for, if it cannot settle the list yet.
async fn attempt(cluster: &Cluster) -> anyhow::Result<Option<String>> {
    if cluster.has_inherited {
        return Ok(None);
    }
    let own = cluster.roster.current();
    let (lists, silent) = survey(cluster, &own).await?;
    if !own.cluster.is_empty() {
        let is_newer = |list: &&Members| list.cluster == own.cluster && list.generation > own.generation;
        if lists.values().flatten().any(|list| is_newer(&list)) {
            let folder = cluster.config.data_dir.display();
            bail!(
                "the nodes have a newer member list than {folder}, so that is an old copy. Move it away, and the list will be read from the nodes"
            );
        }
        cluster.waiting.lock().take();
        return Ok(None);
    }

    let waiting_for = |names: Vec<&str>, why: &str| {
        let causes: Vec<String> = names
            .iter()
            .map(|&name| format!("node {name} ({})", silent.get(name).map_or("it has no member list", String::as_str)))
            .collect();
        Ok(Some(format!("waiting for {}: {why}", causes.join(", "))))
    };
    match Members::newest(&lists) {
        None if silent.is_empty() => found(cluster, own.nodes[0].name(), true).await?,
        None => {
            return waiting_for(
                silent.keys().map(String::as_str).collect(),
                "every node must answer at the first start",
            );
        }
        Some((newest, mut missing)) => {
            let mut members = newest.clone();
            members.configure(cluster.config.nodes());
            missing.retain(|name| members.get(name).is_some());
            if missing.iter().any(|name| own.get(name).is_none()) {
                // Nodes that were added on the admin port are asked in the next round.
                cluster
                    .roster
                    .members
                    .send_modify(|own| own.nodes.extend(members.nodes.iter().filter(|member| member.added).cloned()));
            }
            if !missing.is_empty() {
                return waiting_for(
                    missing,
                    "the data folder is new, and they may know of commits that the others lack. If they are gone for good, take them out of the configuration",
                );
            }
            match recover(cluster, members).await {
                Err(error) if error.is_disconnect() => return Ok(Some(format!("waiting for the nodes: {error}"))),
                outcome => outcome?,
            }
        }
    }
    cluster.waiting.lock().take();
    Ok(None)
}

/// The list on each node that answers, and what is wrong with each that does not.
async fn survey(
    cluster: &Cluster,
    own: &Members,
) -> anyhow::Result<(BTreeMap<String, Option<Members>>, BTreeMap<String, String>)> {
    let patience = if own.cluster.is_empty() { cluster.timeouts().node } else { GLANCE };
    let asks = own.nodes.iter().filter(|member| member.state != State::Inactive).map(async |member| {
        let ask = async {
            let mut home = health::within(patience, cluster.node(&member.address).connect(HOME)).await?;
            health::within(cluster.timeouts().node, async {
                Ok((slots::lock(&mut home).await?, store::fetch(&mut home).await?))
            })
            .await
        };
        (member, ask.await)
    });
    let (mut lists, mut silent) = (BTreeMap::new(), BTreeMap::new());
    for (member, answer) in join_all(asks).await {
        let name = member.name().to_owned();
        match answer {
            Ok((false, _)) => {
                bail!("another proxy is using node {name}. Only one can serve a cluster: stop the other first")
            }
            Ok((true, list)) => drop(lists.insert(name, list)),
            Err(error) if own.cluster.is_empty() && !error.is_outage() && !matches!(error, node::Error::Io(_)) => {
                requirements::require(&cluster.node(&member.address))
                    .await
                    .and(Err(error))
                    .with_context(|| format!("node {name} cannot be used"))?
            }
            Err(error) => drop(silent.insert(name, error.to_string())),
        }
    }
    Ok((lists, silent))
}

/// Starts a new journal for a cluster whose data folder was lost. It begins where the active node
/// that is furthest behind stands, since the lead's slots hold everything after that.
async fn recover(cluster: &Cluster, members: Members) -> node::Result<()> {
    let followers: Vec<_> =
        members.nodes.iter().filter(|member| member.state == State::Active && member.name() != members.lead).collect();
    let sources = if followers.is_empty() { members.get(&members.lead).into_iter().collect() } else { followers };
    let found =
        try_join_all(sources.iter().map(async |member| positions(&cluster.node(&member.address)).await)).await?;
    let heads = merge(&found, Ord::min);
    if heads.is_empty() {
        return Err(node::Error::Unfit("no node that was active is in the configuration: list one again".into()));
    }
    tracing::warn!("the data folder was empty: the member list is read from the nodes, and a new journal begins");
    cluster.commits.journal.rebase(heads)?;
    cluster.roster.change(|own| *own = members).await;
    Ok(())
}

pub async fn positions(node: &Node) -> node::Result<Heads> {
    let mut positions = Heads::new();
    for database in node.databases().await? {
        positions.extend(Progress::read(node, &database).await?.map(|progress| (database, progress.position)));
    }
    Ok(positions)
}

/// For each database, one of the nodes' positions.
pub fn merge(nodes: &[Heads], choose: fn(Position, Position) -> Position) -> Heads {
    let mut heads = Heads::new();
    for (database, &position) in nodes.iter().flatten() {
        heads.entry(database.clone()).and_modify(|head| *head = choose(*head, position)).or_insert(position);
    }
    heads
}

/// Begins a history with what one node holds. With `compare`, identical nodes join it at once.
async fn found(cluster: &Cluster, name: &str, compare: bool) -> anyhow::Result<()> {
    let mut members = cluster.roster.current();
    let lead = cluster.node(&members.get(name).context("no such node")?.address);
    let begin = async {
        requirements::require(&lead).await?;
        let mut hold = Hold::require(&lead).await?;
        slots::end_connections(&mut hold.connection, None).await?;
        let list = store::fetch(&mut hold.connection).await?.unwrap_or_default();
        members.epoch = members.epoch.max(list.epoch);
        members.found(
            name,
            hold.server_start.clone(),
            SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64,
        );
        let (databases, position) = (lead.databases().await?, Position { epoch: members.epoch, lsn: Lsn(0) });
        for database in &databases {
            let mut connection = lead.connect(database).await?;
            install::install(&mut connection).await?;
            connection.script("SELECT lockstep.untame(); UPDATE lockstep.progress SET repair = ''").await?;
            Progress {
                position,
                journal: cluster.commits.journal.lineage.branch.clone(),
                floor: cluster.commits.journal.last(),
                ..Progress::default()
            }
            .write(&mut connection)
            .await?;
        }
        election::prepare(&lead, databases.iter(), &members.tenure).await.map(|heads| (hold, heads))
    };
    let (_hold, heads) = begin.await.with_context(|| format!("node {name} cannot lead"))?;
    cluster.commits.journal.rebase(heads)?;

    let others: Vec<Node> = members
        .nodes
        .iter()
        .filter(|member| compare && member.name() != name)
        .map(|member| cluster.node(&member.address))
        .collect();
    for (node, outcome) in others.iter().zip(join_all(others.iter().map(|node| adopt(cluster, &lead, node))).await) {
        match outcome {
            Ok(()) => members.set(node.name(), State::Active, None),
            Err(error) => members.fail(node.name(), &format!("{error:#}")),
        }
    }
    // The nodes come first: a list in the folder alone would make strangers of them after a crash.
    for member in members.nodes.iter().filter(|member| member.joined) {
        store::send(&Lazy::new(&cluster.node(&member.address), HOME), &members).await?;
    }
    cluster.roster.change(|own| *own = members).await;
    Ok(())
}

/// Makes a node part of the new history, if it is identical to the lead. One that differs is left untouched.
async fn adopt(cluster: &Cluster, lead: &Node, node: &Node) -> anyhow::Result<()> {
    requirements::require(node).await?;
    let _hold = Hold::require(node).await?;
    let (config, journal) = (cluster.config.clone(), cluster.commits.journal.clone());
    let source = Box::new(Founding { node: lead.clone(), journal: journal.clone() });
    let site = Arc::new(Site { config, journal, catalogue: Catalogue::default(), source });
    site.catalogue.strategy("passive", &Default::default())?.recover(&Job::new(&site, node.clone(), false, false)).await
}
