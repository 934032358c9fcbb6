//! What a proxy does on coming to serve after another, whose journal it may not have to the end.
//!
//! With etcd nobody sees a commit before every active node has it. So the nodes that were active, the
//! *heirs*, hold all that must be kept, and only they can lead until the journal has caught up.
//!
//! | The last lead | What the copy lacks | What happens |
//! |---|---|---|
//! | Answers | Is in its slots | It is read again, and nobody notices |
//! | Answers | Is not | The journal goes on from the heirs' positions, after a gap |
//! | Is gone | Is on the heir that leads next, or was never seen | The journal goes on from that node's positions |

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{bail, ensure};
use futures_util::future::join_all;
use itertools::Itertools;

use super::bootstrap::{self, GLANCE};
use super::history::Kind;
use super::members::{Member, Members, State};
use super::standby::Term;
use super::{Cluster, health, lead, store};
use crate::config::Config;
use crate::etcd::Office;
use crate::journal::Lineage;
use crate::journal::record::{Heads, Record};
use crate::node::progress::Progress;
use crate::node::{self, APPLICATION, Access, HOME, Lazy, Node, slots};
use crate::position::{Lsn, Position};
use crate::{apply, recovery};

/// Whether the data folder's list is further on than etcd's, as it is after a time without etcd.
fn outranks(own: &Members, shared: &Members) -> bool {
    own.cluster == shared.cluster && own.generation > shared.generation
}

/// Fails for a proxy whose configuration, data folder or nodes are not those of the cluster in etcd.
pub async fn check_belonging(term: &Term, config: &Config, shared: &Members, lineage: &Lineage) -> anyhow::Result<()> {
    let advice = "Mend that, or give this cluster an etcd.prefix of its own";
    let folder = config.data_dir.display();
    match term.folder.load()?.filter(|_| lineage.shared(&term.journal.lineage.branch, 0).is_none()) {
        Some(own) if outranks(&own, shared) => return Ok(()),
        Some(own) if own.cluster != shared.cluster => {
            bail!(
                "the data folder {folder} belongs to the cluster {}, and etcd holds the cluster {}. {advice}",
                own.cluster,
                shared.cluster
            )
        }
        Some(own) if own.term.is_empty() => {
            bail!("another proxy has gone on without the journal in {folder}. Move that folder away, and start again")
        }
        _ => {}
    }
    let is_listed = |name: &str| config.nodes().any(|node| node.name == name);
    let is_known = |name: &String| shared.get(name).is_some() || shared.removed.contains(name);
    ensure!(
        config.nodes().all(|node| is_known(&node.name))
            && shared.nodes.iter().all(|member| member.added || is_listed(member.name())),
        "the configuration has the nodes {}, and the cluster in etcd has {}. {advice}. Nodes join and leave by \"lockstep add\" and \"lockstep remove\"",
        config.nodes().map(|node| &node.name).join(", "),
        shared.nodes.iter().map(Member::name).join(", ")
    );
    let mut members = shared.clone();
    members.configure_shared(config.nodes());
    let found = survey(config, &members).await?;
    let is_active = |name: &str| members.state(name) == Some(State::Active);
    let foreign = found
        .iter()
        .find(|(name, list)| is_active(name) && list.as_ref().is_some_and(|list| list.cluster != shared.cluster));
    let has_none = found.len() == members.nodes.len() && found.values().all(Option::is_none);
    match foreign.or(found.first_key_value().filter(|_| has_none)) {
        Some((name, _)) => {
            bail!("node {name} does not belong to the cluster {} that etcd holds. {advice}", shared.cluster)
        }
        None => Ok(()),
    }
}

/// The list on each node that answers at once. Fails if an active node is not the one that it is taken for.
async fn survey(config: &Config, members: &Members) -> anyhow::Result<BTreeMap<String, Option<Members>>> {
    let access = Access::new(config)?;
    let ask = async |member: &Member| {
        let mut home = Node::new(&member.address, &access).connect(HOME).await?;
        let list = store::fetch(&mut home).await?;
        let is_checked =
            member.state == State::Active && list.as_ref().is_some_and(|list| list.cluster == members.cluster);
        Ok((list, if is_checked { home.column("SELECT name FROM lockstep.members", &[]).await?.pop() } else { None }))
    };
    let mut found = BTreeMap::new();
    for (member, answer) in
        members.nodes.iter().zip(join_all(members.nodes.iter().map(|member| health::within(GLANCE, ask(member)))).await)
    {
        let (Ok((list, called)), name) = (answer, member.name()) else { continue };
        if let Some(called) = called.filter(|called| called != name) {
            bail!(
                "the server at {}:{} is node {called}, and the configuration calls it {name}",
                member.address.host,
                member.address.port
            );
        }
        found.insert(name.into(), list);
    }
    Ok(found)
}

/// Takes the member list from etcd if that has one, and begins a new branch of the journal.
pub async fn begin(term: &mut Term, config: &Config, office: &std::sync::Arc<Office>) -> anyhow::Result<()> {
    let (mut shared, mut lineage) =
        tokio::try_join!(office.load::<Members>(store::MEMBERS_KEY), office.load::<Lineage>(store::LINEAGE_KEY))?;
    let (own, journal) = (term.folder.load()?, &mut term.journal);
    let shared = shared.pop().filter(|shared| !own.is_some_and(|own| outranks(&own, shared)));
    let (mut members, lineage) = shared.zip(lineage.pop()).unzip();
    if let Some((members, lineage)) = members.as_mut().zip(lineage.as_ref()) {
        members.configure_shared(config.nodes());
        let found = survey(config, members).await?;
        if let Some((name, _)) =
            found.iter().find(|(_, list)| list.as_ref().is_some_and(|list| outranks(list, members)))
        {
            bail!(
                "node {name} has a newer member list than etcd. Start the proxy that served last, or if its data folder is gone, delete the keys under etcd.prefix"
            );
        }
        if journal.lineage.branch != lineage.branch {
            journal.truncate(lineage.shared(&journal.lineage.branch, journal.last()).unwrap_or(0))?;
            term.reached.clear();
        }
        let has = |(branch, index): &(String, u64)| lineage.shared(branch, journal.last()) >= Some(*index);
        members.journal_end = members.journal_end.take().filter(has);
        if members.journal_end.is_none() {
            members.name_heirs();
        }
    }
    let lineage = lineage.as_ref().unwrap_or(&journal.lineage).fork(journal.last());
    if let Some(members) = &mut members {
        (members.generation, members.term) = (members.generation + 1, lineage.branch.clone());
        office.store(store::MEMBERS_KEY, members).await?;
    }
    office.store(store::LINEAGE_KEY, &lineage).await?;
    journal.relabel(lineage)?;
    members.iter().try_for_each(|members| term.folder.save(members))?;
    (term.office, term.inherited) = (Some(office.clone()), members);
    Ok(())
}

impl Cluster {
    /// Ends what an earlier proxy has open on a node: its own connections, and its clients'.
    pub(super) async fn evict_predecessor(&self, node: &Node) -> node::Result<()> {
        let (own, mut connection) = (self.roster.current(), node.connect(HOME).await?);
        let address = match store::fetch(&mut connection).await? {
            Some(list) if list.cluster != own.cluster || outranks(&list, &own) => return Ok(()),
            Some(_) => connection
                .column("SELECT holder_address FROM lockstep.members WHERE holder <> $1", &[node.application()])
                .await?
                .pop(),
            None => None,
        };
        // A Unix socket has no address, and a dash stands for no proxy.
        let theirs = "starts_with(application_name, $1) AND usename = session_user OR backend_type = 'client backend' AND coalesce(client_addr, '::') = nullif($2, '-')::inet";
        let address = address.map_or("-".into(), |address| if address.is_empty() { "::".into() } else { address });
        lead::end_backends(&Lazy::with(node, HOME, connection), theirs, &[APPLICATION, &address]).await
    }

    /// Checks the last lead against the heirs, and has the journal go on after a gap where the lead's
    /// slots have moved past its end.
    pub(super) async fn bridge_gap(&self, lead: &Node) -> Result<(), apply::Error> {
        let (members, journal) = (self.roster.current(), &self.commits.journal);
        let (heads, lsn) = (journal.heads().1, |position: &Position| position.lsn_since(members.tenure.first_epoch));
        let (mut stored, mut gaps) = (BTreeMap::new(), BTreeSet::new());
        for database in lead.databases().await? {
            let mut connection = lead.connect(&database).await?;
            let sql = format!("SELECT confirmed_flush_lsn FROM pg_replication_slots WHERE slot_name = {}", slots::NAME);
            let slot = connection.query(&sql, &[]).await?.pop();
            let Some((slot, progress)) = slot.zip(Progress::read_on(&mut connection).await?) else { continue };
            // A slot passes a commit only once the node's stored position has. One that is read again
            // gets the present epoch, which must be the one that it had.
            if let Some(head) = heads.get(&database).filter(|head| progress.position > **head)
                && (slot.parse::<Lsn>(0)? > lsn(head).max(self.mirrored.get(&database).map_or(Lsn(0), lsn))
                    || members.tenure.first_epoch < members.epoch && head.epoch < members.epoch)
            {
                gaps.insert(database.clone());
            }
            stored.insert(database, progress);
        }

        let followers =
            members.nodes.iter().filter(|member| member.state == State::Active && member.name() != lead.name());
        let ask = async |member: &Member| {
            let positions =
                health::within(self.timeouts().node, bootstrap::positions(&self.node(&member.address))).await;
            positions.map_err(|error| (member.name().to_owned(), error.to_string()))
        };
        let (found, silent): (Vec<_>, Vec<_>) = join_all(followers.map(ask)).await.into_iter().partition_result();
        self.roster.change(|members| silent.iter().for_each(|(name, reason)| members.fail(name, reason))).await;
        recovery::audit(lead, &stored, journal, (&members.tenure.id, bootstrap::merge(&found, Ord::max))).await?;

        let mut positions = match found.is_empty() {
            true => stored.iter().map(|(name, progress)| (name.clone(), progress.position)).collect(),
            false => bootstrap::merge(&found, Ord::min),
        };
        // Databases come and go in the home database's history, and one that is gone cannot be read again.
        if !heads.is_empty() && !gaps.contains(HOME) && heads.keys().all(|name| stored.contains_key(name)) {
            positions = heads.iter().map(|(name, head)| (name.clone(), *positions.get(name).unwrap_or(head))).collect();
        }
        for (name, position) in &mut positions {
            *position = heads
                .get(name)
                .map_or(*position, |head| if gaps.contains(name) { (*head).max(*position) } else { *head });
        }
        Ok(self.skip_to(positions)?)
    }

    /// Has the journal go on from these positions, without the commits that lead there. An empty commit
    /// at each of them shows nodes and consumers at once that they have missed something.
    pub(super) fn skip_to(&self, positions: Heads) -> node::Result<()> {
        let (journal, tenure) = (&self.commits.journal, self.roster.current().tenure.id);
        let heads = journal.heads().1;
        if positions == heads {
            return Ok(());
        }
        self.history.record(
            Kind::Journal,
            None,
            "the journal lacks commits that the nodes have, and goes on after a gap".into(),
        );
        journal.rebase(positions.clone())?;
        for (database, position) in positions.into_iter().filter(|(name, position)| heads.get(name) != Some(position)) {
            journal
                .append(Record { database, position, tenure: tenure.clone(), ..Record::default() }, journal.spool())?;
        }
        journal.publish();
        Ok(())
    }
}
