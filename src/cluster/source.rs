//! The lead as the source of recoveries: its snapshots, and where each stands in the journal.
//!
//! A snapshot needs no slot and waits for no transaction. It says which transactions it shows, and
//! the journal's records have their ids. Commits become visible in nearly the order of the log, and
//! the rare snapshot that falls between two out of order is taken again.

use std::sync::{Arc, Weak};

use anyhow::{Context, bail, ensure};

use super::database::Lease;
use super::lead::Lead;
use super::{Cluster, store};
use crate::journal::{Cursor, Journal};
use crate::node::{HOME, Lazy, Node};
use crate::recovery::{BoxFuture, Result, Snapshot, Source};

const ATTEMPTS_MAX: usize = 20;

pub struct Serving(pub Weak<Cluster>);

/// The first node of a new history, before anything can commit on it.
pub struct Founding {
    pub node: Node,
    pub journal: Arc<Journal>,
}

impl Lead {
    pub(super) async fn lease(&self, database: &str) -> Result<Lease> {
        self.database(database).await.with_context(|| format!("the database \"{database}\" is gone"))
    }

    /// Takes a snapshot that has been prepared on this node, and gives it its position.
    pub(super) async fn locate(&self, database: &Lease, snapshot: &mut Snapshot) -> Result {
        let journal = &self.commits.journal;
        'attempts: for _ in 0..ATTEMPTS_MAX {
            let mut cursor = Cursor::after(journal, database.visible_up_to());
            let visibility = snapshot.take().await?;
            database.fence().await?;
            let ((last, heads), mut first_hidden) = (journal.heads(), None);
            ensure!(!self.is_lost(), "the lead has changed");
            while cursor.index() < last {
                for record in cursor
                    .read()
                    .await?
                    .iter()
                    .filter(|record| record.database == database.name && record.index <= last)
                {
                    match visibility.shows(record.xid) {
                        true if first_hidden.is_some() => continue 'attempts,
                        true => {}
                        false => _ = first_hidden.get_or_insert((record.index - 1, record.previous)),
                    }
                }
            }
            (snapshot.index, snapshot.position) =
                first_hidden.or_else(|| Some((last, *heads.get(&database.name)?))).context("the database is gone")?;
            return Ok(());
        }
        bail!("no snapshot of \"{}\" fell between two commits", database.name)
    }
}

impl Serving {
    fn cluster(&self) -> Result<Arc<Cluster>> {
        self.0.upgrade().context("the proxy is stopping")
    }

    async fn serving(&self) -> Result<Arc<Lead>> {
        let cluster = self.cluster()?;
        cluster.lead(cluster.timeouts().failover).await.context("no node leads")
    }
}

/// Fails if the lead is lost first.
async fn while_leading<T>(lead: &Lead, work: impl Future<Output = Result<T>>) -> Result<T> {
    lead.loss().run_until_cancelled(work).await.context("the lead has changed")?
}

impl Source for Serving {
    fn lead(&self) -> BoxFuture<'_, Result<Node>> {
        Box::pin(async { Ok(self.serving().await?.node.clone()) })
    }

    fn snapshot<'a>(&'a self, database: &'a str) -> BoxFuture<'a, Result<Snapshot>> {
        Box::pin(async {
            let lead = self.serving().await?;
            let take = async {
                let (lease, mut snapshot) =
                    (lead.lease(database).await?, Snapshot::prepare(&lead.node, database).await?);
                lead.locate(&lease, &mut snapshot).await.map(|()| snapshot)
            };
            while_leading(&lead, take).await
        })
    }

    fn catch_up<'a>(&'a self, database: &'a str) -> BoxFuture<'a, Result> {
        Box::pin(async {
            let lead = self.serving().await?;
            let wait = async {
                let arrival = lead.lease(database).await?.fence().await?;
                lead.host.await_applied(arrival.index).await;
                Ok(())
            };
            while_leading(&lead, wait).await
        })
    }

    fn knows<'a>(&'a self, node: &'a Node) -> BoxFuture<'a, Result<bool>> {
        Box::pin(async {
            let (list, own) = (store::fetch(&mut node.connect(HOME).await?).await?, self.cluster()?.roster.current());
            let list = list.filter(|list| list.cluster == own.cluster);
            ensure!(list.as_ref().is_none_or(|list| list.generation <= own.generation + 1), super::tend::SUPERSEDED);
            Ok(list.is_some())
        })
    }

    fn enrol<'a>(&'a self, node: &'a Node) -> BoxFuture<'a, Result> {
        Box::pin(async {
            let (home, members) = (Lazy::new(node, HOME), self.cluster()?.roster.current());
            home.query("DELETE FROM lockstep.members WHERE list::json->>'cluster' <> $1", &[&members.cluster]).await?;
            Ok(store::send(&home, &members).await?)
        })
    }

    fn term(&self) -> (u64, String) {
        let members = self.cluster().map(|cluster| cluster.roster.current()).unwrap_or_default();
        (members.generation, members.tenure.id)
    }
}

impl Source for Founding {
    fn lead(&self) -> BoxFuture<'_, Result<Node>> {
        Box::pin(async { Ok(self.node.clone()) })
    }

    fn snapshot<'a>(&'a self, database: &'a str) -> BoxFuture<'a, Result<Snapshot>> {
        Box::pin(async {
            let (mut snapshot, (last, heads)) = (Snapshot::of(&self.node, database).await?, self.journal.heads());
            (snapshot.index, snapshot.position) = (last, heads[database]);
            Ok(snapshot)
        })
    }

    fn catch_up<'a>(&'a self, _: &'a str) -> BoxFuture<'a, Result> {
        Box::pin(async { Ok(()) })
    }

    fn knows<'a>(&'a self, _: &'a Node) -> BoxFuture<'a, Result<bool>> {
        Box::pin(async { Ok(false) })
    }

    /// The list is sent once all nodes have been compared, and any other must not stand in its way.
    fn enrol<'a>(&'a self, node: &'a Node) -> BoxFuture<'a, Result> {
        Box::pin(async { Ok(node.connect(HOME).await?.script("DELETE FROM lockstep.members").await.map(drop)?) })
    }

    fn term(&self) -> (u64, String) {
        Default::default()
    }
}
