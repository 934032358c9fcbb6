//! From the journal to a node, exactly once.
//!
//! Whatever has arrived while the last batch was applied is the next batch: one transaction in each
//! database that it touches, all at the same time. That transaction also moves the database's
//! position, and a record is applied only on top of the position that it names as its predecessor.
//! An applier can therefore be dropped at any point, and a new one goes on where the node really is.
//!
//! The lead has an applier too. For the records of its own tenure it writes only the name log and,
//! now and then, its position.

mod leash;
mod loader;
mod pipeline;
mod plan;
mod rows;
mod target;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use futures_util::future::try_join_all;
pub use leash::Leash;
pub use loader::Loader;
use target::{Stamp, Target};

use crate::journal::record::{DatabaseChange, Heads, Record};
use crate::journal::{self, Cursor, Journal};
use crate::node::progress::Progress;
use crate::node::{self, HOME, Node, install, slots};
use crate::position::{Index, Position};
use crate::sql;
use crate::wire::backend::code;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Node(#[from] node::Error),
    #[error(transparent)]
    Journal(#[from] journal::Error),
    /// The node's content is not what the journal builds on. Trying again will not help.
    #[error("{0}")]
    Diverged(String),
    /// A unique index in this database refused what the lead has committed.
    #[error("{1}")]
    Duplicate(String, node::Error),
}

impl Error {
    /// Whether only a repair can get the node past it.
    pub fn shows_damage(&self) -> bool {
        match self {
            Error::Node(error) => error.shows_damage(),
            Error::Journal(error) => !matches!(error, journal::Error::Io(_)),
            Error::Diverged(_) | Error::Duplicate(..) => true,
        }
    }
}

type Result<T, E = Error> = std::result::Result<T, E>;

impl From<crate::wire::Malformed> for Error {
    fn from(cause: crate::wire::Malformed) -> Error {
        Error::Journal(cause.into())
    }
}

pub struct Applier {
    node: Node,
    journal: Arc<Journal>,
    cursor: Cursor,
    pending: VecDeque<Arc<Record>>,
    targets: BTreeMap<String, Target>,
    writer: String,
    generation: u64,
    /// The node holds every record up to here.
    applied: Index,
    /// Its stored positions say so up to here.
    recorded: Index,
}

impl Applier {
    /// Finds out where the node stands, and shuts out any earlier applier.
    pub async fn open(node: &Node, journal: &Arc<Journal>, generation: u64) -> Result<Applier> {
        let applier = Applier::open_for_repair(node, journal, generation).await?;
        match applier.targets.values().any(|target| target.stored.is_under_repair) {
            true => Err(Error::Diverged("a repair has begun on it and has not finished".into())),
            false => Ok(applier),
        }
    }

    pub async fn open_for_repair(node: &Node, journal: &Arc<Journal>, generation: u64) -> Result<Applier> {
        let writer = format!("{:016x}", rand::random::<u64>());
        let open = async |name: String| {
            Ok::<_, Error>(Target::open(node, &name, &writer, generation).await?.map(|target| (name, target)))
        };
        let targets: BTreeMap<_, _> =
            try_join_all(node.databases().await?.into_iter().map(open)).await?.into_iter().flatten().collect();
        let floor = floor(targets.values().map(|target| &target.stored), journal);
        let cursor = Cursor::after(journal, floor);
        let applied = cursor.index();
        Ok(Applier {
            node: node.clone(),
            journal: journal.clone(),
            cursor,
            pending: VecDeque::new(),
            targets,
            writer,
            generation,
            applied,
            recorded: applied,
        })
    }

    pub fn applied(&self) -> Index {
        self.applied
    }

    pub fn recorded(&self) -> Index {
        self.recorded
    }

    /// Where each of the node's databases stands.
    pub fn positions(&self) -> Heads {
        self.targets.iter().map(|(name, target)| (name.clone(), target.position)).collect()
    }

    /// What each of the node's databases has stored.
    pub fn stored(&self) -> BTreeMap<String, Progress> {
        self.targets.iter().map(|(name, target)| (name.clone(), target.stored.clone())).collect()
    }

    /// Takes the records of this tenure for the node's own from now on.
    pub fn lead(&mut self, tenure: &str) {
        self.targets.values_mut().for_each(|target| tenure.clone_into(&mut target.stored.tenure));
    }

    /// Waits until there is something to apply. It can be cancelled.
    pub async fn ready(&mut self, leash: &Leash) {
        match self.pending.front() {
            Some(next) => leash.allows(next.index).await,
            None => self.cursor.ready().await,
        }
    }

    /// Leaves these tables of a database alone, in place of those named before.
    pub fn pass_over(&mut self, database: &str, tables: &BTreeSet<u32>) {
        self.targets.get_mut(database).into_iter().for_each(|target| target.dirty.clone_from(tables));
    }

    /// Applies all records up to the one at `index`, and none after it.
    pub async fn advance_to(&mut self, index: Index) -> Result<()> {
        let leash = Leash::up_to(index);
        while self.applied < index {
            self.advance(&leash).await?;
        }
        Ok(())
    }

    /// What the node lacks of `heads`, among the databases that still exist.
    pub fn shortfall(&self, heads: &Heads) -> Option<String> {
        let now = self.journal.heads().1;
        let position = |name: &str| self.targets.get(name).map(|target| target.position);
        // Databases come and go in the history of the home database.
        let is_ahead = position(HOME) > now.get(HOME).copied();
        heads.iter().filter(|(name, _)| now.contains_key(*name)).find_map(|(name, head)| match position(name) {
            None if !is_ahead => Some(format!("it lacks the database \"{name}\"")),
            Some(position) if position < *head => Some(format!(
                "its database \"{name}\" is at {position}, and the journal no longer holds what leads from there to {head}"
            )),
            _ => None,
        })
    }

    /// Applies the next batch, if there is one that the leash allows.
    pub async fn advance(&mut self, leash: &Leash) -> Result<()> {
        if self.pending.is_empty() {
            self.pending = self.cursor.read().await?.into();
        }
        let limit = leash.limit();
        let Some(first) = self.pending.front().filter(|first| first.index <= limit).cloned() else { return Ok(()) };
        if self.tenure().is_some_and(|own| own != first.tenure && self.is_new(&first)) {
            self.retire().await?;
        }
        let count = if first.is_heavy() {
            1
        } else {
            self.pending
                .iter()
                .take_while(|record| !record.is_heavy() && record.tenure == first.tenure && record.index <= limit)
                .count()
        };
        let batch: Vec<Arc<Record>> = self.pending.drain(..count).collect();
        leash.begin(batch[count - 1].index);
        let mut floor = self.floor();
        if first.database_changes().next().is_some() && self.is_new(&first) {
            self.change_databases(&first).await?;
            floor = first.index;
        }
        // A lead may already have dropped or renamed the database of one of its own records.
        if let Some(stray) = batch.iter().find(|record| {
            record.is_commit() && !self.targets.contains_key(&record.database) && self.tenure() != Some(&record.tenure)
        }) {
            return Err(Error::Diverged(format!("it lacks the database \"{}\"", stray.database)));
        }

        let stamp = Stamp { journal: &self.journal, floor };
        let work = self.targets.iter_mut().filter(|(name, _)| batch.iter().any(|record| record.database == **name));
        let apply = async |(name, target): (&String, &mut Target)| match target.apply(&batch, stamp).await {
            Err(Error::Node(error)) if error.has_code(code::UNIQUE_VIOLATION) => {
                Err(Error::Duplicate(name.clone(), error))
            }
            outcome => outcome,
        };
        try_join_all(work.map(apply)).await?;
        self.applied = batch[count - 1].index;
        if self.targets.values().all(Target::is_recorded) {
            self.recorded = self.applied;
        }
        metrics::counter!("lockstep_apply_batches_total").increment(1);
        Ok(())
    }

    /// Stores the positions that have moved only in memory, and closes connections that are idle.
    pub async fn checkpoint(&mut self) -> Result<()> {
        let stamp = Stamp { journal: &self.journal, floor: self.floor() };
        try_join_all(self.targets.values_mut().map(|target| target.checkpoint(stamp))).await?;
        self.recorded = self.applied;
        Ok(())
    }

    /// The tenure in which the node led, if it has not followed since.
    pub fn tenure(&self) -> Option<&str> {
        self.targets.values().map(|target| target.stored.tenure.as_str()).find(|tenure| !tenure.is_empty())
    }

    /// Turns a former lead, whose own records have all been passed, into a follower.
    pub async fn retire(&mut self) -> Result<()> {
        let stamp = Stamp { journal: &self.journal, floor: self.floor() };
        try_join_all(self.targets.values_mut().map(|target| target.retire(stamp))).await?;
        Ok(slots::drop_all(&mut self.node.connect(HOME).await?).await?)
    }

    /// What a transaction may store as the floor: no record up to it is held only in memory.
    fn floor(&self) -> Index {
        self.recorded.min(self.journal.flushed())
    }

    fn is_new(&self, record: &Record) -> bool {
        self.targets.get(&record.database).is_some_and(|target| target.position < record.position)
    }

    /// Creates, renames or drops databases. That cannot share a transaction with the position, so
    /// the position first shows that it has begun, and each step can be done again.
    async fn change_databases(&mut self, record: &Record) -> Result<()> {
        self.journal.await_flushed(record.index).await;
        self.checkpoint().await?;
        let own = self.tenure() == Some(&record.tenure);
        let existing = self.node.databases().await?;
        let home =
            self.targets.get_mut(HOME).ok_or_else(|| Error::Diverged(format!("it lacks the database \"{HOME}\"")))?;
        let begun = home.stored.floor == record.index - 1;
        let clash = record.database_changes().find_map(|change| match change {
            DatabaseChange::Create { name, .. } | DatabaseChange::Rename { to: name, .. } => {
                existing.contains(name).then_some(name)
            }
            DatabaseChange::Remove { .. } => None,
        });
        if let Some(name) = clash.filter(|_| !own && !begun) {
            return Err(Error::Diverged(format!(
                "it has a database \"{name}\" that the cluster did not make: drop it there"
            )));
        }
        home.check_continuity(record)?;
        home.store(Stamp { journal: &self.journal, floor: record.index - 1 }).await?;

        // No connection of ours may be left in a database that is copied, renamed or dropped.
        self.targets.values_mut().for_each(Target::close);
        let mut connection = self.node.connect(HOME).await?;
        for change in record.database_changes() {
            let (statement, old, new) = match change {
                DatabaseChange::Create { name, statement } => (statement.clone(), None, Some(name)),
                DatabaseChange::Rename { from, to } => (
                    format!("ALTER DATABASE {} RENAME TO {}", sql::identifier(from), sql::identifier(to)),
                    Some(from),
                    Some(to),
                ),
                DatabaseChange::Remove { name } => {
                    (format!("DROP DATABASE IF EXISTS {} WITH (FORCE)", sql::identifier(name)), Some(name), None)
                }
            };
            if !own && !new.is_some_and(|new| existing.contains(new)) {
                let evict = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
                              WHERE backend_type = 'client backend' AND (datname = $2 OR strpos($1, format(' TEMPLATE %I ', coalesce(datname, ''))) > 0)";
                connection.query(evict, &[&statement, old.map_or("", String::as_str)]).await?;
                connection.script(&statement).await?;
            }
            let moved = old.and_then(|old| self.targets.remove(old)).map(|target| target.position);
            if let Some(name) = new {
                self.adopt_database(name, if old.is_some() { moved } else { Some(record.position) }, own).await?;
            }
        }
        Ok(())
    }

    /// Takes in a database under a new name, and sets its position if one is given.
    async fn adopt_database(&mut self, name: &str, position: Option<Position>, own: bool) -> Result<()> {
        if !own {
            install::install(&mut self.node.connect(name).await?).await?;
        }
        let mut target = Target::open(&self.node, name, &self.writer, self.generation)
            .await?
            .ok_or_else(|| Error::Diverged(format!("it lacks the database \"{name}\"")))?;
        target.position = position.unwrap_or(target.position);
        target.store(Stamp { journal: &self.journal, floor: 0 }).await?;
        self.targets.insert(name.into(), target);
        Ok(())
    }
}

/// The index after which a node with these positions may lack records.
pub fn floor<'a>(progress: impl Iterator<Item = &'a Progress>, journal: &Journal) -> Index {
    progress.filter_map(|progress| journal.lineage.shared(&progress.journal, progress.floor)).max().unwrap_or(0)
}
