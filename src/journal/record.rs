//! What the journal holds: one record for each commit, and a few for the managers of change consumers.
//!
//! These types are a stored format (postcard), under the version in each file's header.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::position::{Index, Position};

/// Roughly the memory of a name, or of a text's place in a list.
const ITEM_SIZE: usize = 64;

/// The last position of each database.
pub type Heads = BTreeMap<String, Position>;

/// One committed transaction.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub index: Index,
    pub database: String,
    pub position: Position,
    /// The database's position before this commit. A node applies a record only on top of that.
    pub previous: Position,
    /// The tenure of the lead on which it committed.
    pub tenure: String,
    pub xid: u32,
    /// Microseconds since the year 2000, by the lead's clock.
    pub committed_at: i64,
    /// The body says where each of these stands among the rows.
    pub operations: Vec<Operation>,
    pub sequences: Vec<Sequence>,
    pub body: Body,
    /// With this it is no commit, and has no database.
    pub manager: Option<ManagerRecord>,
}

/// What a change consumer's manager in the proxy has done.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ManagerRecord {
    pub consumer: String,
    pub event: ManagerEvent,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum ManagerEvent {
    Start,
    /// The consumer has all records up to this index, of which the last commit is at that position.
    Commit {
        index: Index,
        position: Option<Position>,
    },
    Stop,
}

/// A transaction's changes, in order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Body {
    Inline(Bytes),
    /// In a file of their own, of this length, named for the record's index.
    Bulk(u64),
}

impl Default for Body {
    fn default() -> Body {
        Body::Inline(Bytes::new())
    }
}

/// A database-level operation, and all that a node needs to repeat it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Operation {
    /// One for each object that it names.
    pub entries: Vec<NameEntry>,
    /// What the name log shows. Unlike the steps, it holds no secret.
    pub definition: String,
    pub role: Option<String>,
    pub settings: BTreeMap<String, String>,
    pub database: Option<DatabaseChange>,
    pub steps: Vec<Step>,
    /// A table whose rows come before this operation, which must run before them.
    pub creates: Option<u32>,
    /// Tables whose rows before this operation are void.
    pub replaces: Vec<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NameEntry {
    pub operation: Verb,
    pub kind: String,
    pub name: String,
    pub old_name: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verb {
    Create,
    Rename,
    Truncate,
    Remove,
    UpdateConfig,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Step {
    /// Lockstep's own SQL.
    Superuser(String),
    /// A user's statement, for the operation's role and settings.
    Statement(String),
    /// The same, where the result is the lead's alone and a failure does no harm.
    Optional(String),
    /// SQL that Lockstep wrote from the lead's catalog, for the operation's role.
    Amendment(String),
}

/// What has to happen outside any transaction, before the steps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DatabaseChange {
    Create { name: String, statement: String },
    Rename { from: String, to: String },
    Remove { name: String },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sequence {
    /// Qualified and quoted.
    pub name: String,
    pub value: i64,
    pub called: bool,
}

impl Operation {
    fn size(&self) -> usize {
        let steps = self
            .steps
            .iter()
            .map(|(Step::Superuser(sql) | Step::Statement(sql) | Step::Optional(sql) | Step::Amendment(sql))| sql);
        let names = self.entries.iter().flat_map(|entry| [&entry.kind, &entry.name]);
        let settings = self.settings.iter().flat_map(|(name, value)| [name, value]);
        let texts = steps.chain(names).chain(settings).chain([&self.definition]);
        size_of::<Operation>() + texts.map(|text| ITEM_SIZE + text.len()).sum::<usize>()
    }

    /// One of its entries, as the name log and change events show it.
    pub fn show(&self, NameEntry { operation, kind, name, old_name }: &NameEntry) -> serde_json::Value {
        let Operation { definition, role, .. } = self;
        serde_json::json!({
            "operation": operation, "kind": kind, "name": name, "old_name": old_name, "definition": definition, "role": role,
        })
    }
}

impl Record {
    pub fn is_commit(&self) -> bool {
        self.manager.is_none()
    }

    /// When it committed, by the lead's clock.
    pub fn time(&self) -> SystemTime {
        const YEAR_2000: Duration = Duration::from_secs(946_684_800);
        SystemTime::UNIX_EPOCH + YEAR_2000 + Duration::from_micros(self.committed_at.unsigned_abs())
    }

    /// Whether it is DDL or bulk work, which gets a batch of its own and waits for lagging nodes too.
    pub fn is_heavy(&self) -> bool {
        !self.operations.is_empty() || matches!(self.body, Body::Bulk(_))
    }

    /// Roughly the memory that it takes.
    pub fn size(&self) -> usize {
        let body = if let Body::Inline(bytes) = &self.body { bytes.len() } else { 0 };
        let operations: usize = self.operations.iter().map(Operation::size).sum();
        size_of::<Record>() + body + operations + ITEM_SIZE * self.sequences.len()
    }

    /// Whether it may change who can log in, or what a new session starts with.
    pub fn changes_access(&self) -> bool {
        const KINDS: [&str; 8] =
            ["privileges", "ownership", "role", "membership", "database", "setting", "parameter", "event trigger"];
        let mut entries = self.operations.iter().flat_map(|operation| &operation.entries);
        entries.any(|entry| KINDS.contains(&entry.kind.as_str()))
    }

    pub fn database_changes(&self) -> impl Iterator<Item = &DatabaseChange> {
        self.operations.iter().filter_map(|operation| operation.database.as_ref())
    }

    /// Moves the heads past this record.
    pub fn advance(&self, heads: &mut Heads) {
        if let Some(head) = heads.get_mut(&self.database) {
            *head = self.position;
        }
        for change in self.database_changes() {
            match change {
                DatabaseChange::Create { name, .. } => heads.extend([(name.clone(), self.position)]),
                DatabaseChange::Rename { from, to } => {
                    let moved = heads.remove(from).map(|head| (to.clone(), head));
                    heads.extend(moved);
                }
                DatabaseChange::Remove { name } => drop(heads.remove(name)),
            }
        }
    }
}
