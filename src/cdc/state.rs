//! A consumer's files in the data folder: its position, its locks, and what admins have asked of it.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::Result;
use super::filter::Pending;
use crate::journal::block;
use crate::journal::record::Heads;
use crate::position::{Index, Position};

const STATE_MAGIC: &[u8; 8] = b"LSTPCONS";
const REQUEST_MAGIC: &[u8; 8] = b"LSTPSEND";

/// How far a consumer has come. Once it is set up, only the holder of its work lock stores this.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    pub journal: String,
    /// All records up to here have been delivered.
    pub index: Index,
    /// The last commit among them, and the last in each database.
    pub position: Option<Position>,
    pub heads: Heads,
    /// What its manager or its sink gave at that commit.
    pub mark: Option<String>,
    /// It has yet to begin with a snapshot of all that it wants.
    pub needs_all: bool,
    pub pending: Pending,
    /// What is pending became so by DDL, so the changes before its snapshot are wanted too.
    #[serde(default)]
    pub keeps_changes: bool,
    /// Where the journal ended when an admin last asked for everything. A gap before that is passed over.
    pub beyond_gap: Option<(Index, Heads)>,

    /// It may have been given rows, which a snapshot must take back first.
    pub has_begun: bool,
    /// A manager has the work, as of the last manager record up to `index`.
    pub is_managed: bool,
}

impl State {
    /// Makes tables of a database due to be sent whole, or with none all of them.
    pub fn resend(&mut self, database: String, tables: Vec<String>) {
        let pending = self.pending.entry(database).or_insert_with(|| tables.clone());
        *pending = match pending.is_empty() || tables.is_empty() {
            true => Vec::new(),
            false => pending.iter().cloned().chain(tables).unique().collect(),
        };
        self.has_begun = true;
    }
}

/// Tables to send again: some of one database, or with no database everything, from now on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Resend {
    pub database: Option<String>,
    pub tables: Vec<String>,
    /// Where the journal ended when it was asked for.
    pub after: (Index, Heads),
}

#[derive(Clone)]
pub struct Folder(PathBuf);

#[derive(Clone, Copy)]
pub enum Lock {
    /// Held by whoever delivers.
    Work,
    /// Held by the utility, for as long as it runs.
    Utility,
    /// Held by a manager that waits for the work.
    Claim,
}

impl Folder {
    pub fn new(data_dir: &Path, consumer: &str) -> Folder {
        Folder(data_dir.join("consumers").join(consumer))
    }

    pub fn load(&self) -> Result<Option<State>> {
        let file = self.0.join("state");
        Ok(file.exists().then(|| block::read_whole(&file, STATE_MAGIC)).transpose()?)
    }

    pub fn save(&self, state: &State) -> Result {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        block::write_whole(&self.0.join("state"), STATE_MAGIC, &serde_json::to_vec(state)?)
            .context("cannot store the consumer's position")
    }

    fn lock_file(&self, lock: Lock) -> Result<File> {
        let name = ["work.lock", "utility.lock", "claim.lock"][lock as usize];
        block::create(&self.0.join(name)).with_context(|| format!("cannot use {}", self.0.display()))
    }

    /// Takes a lock, unless another has it. A look by [`Folder::is_locked`] is waited out.
    pub fn try_lock(&self, lock: Lock) -> Result<Option<File>> {
        let file = self.lock_file(lock)?;
        let is_taken = (0..5)
            .any(|_| file.try_lock().inspect_err(|_| std::thread::sleep(std::time::Duration::from_millis(4))).is_ok());
        Ok(is_taken.then_some(file))
    }

    pub fn is_locked(&self, lock: Lock) -> bool {
        self.lock_file(lock).is_ok_and(|file| file.try_lock_shared().is_err())
    }

    pub fn request(&self, resend: &Resend) -> Result {
        let file = self.0.join(format!("{:020}-{:08x}.resend", resend.after.0, rand::random::<u32>()));
        Ok(block::write_whole(&file, REQUEST_MAGIC, &serde_json::to_vec(resend)?)?)
    }

    /// The requests in order, each with its file, which goes once the state has taken it in.
    pub fn requests(&self) -> Result<Vec<(PathBuf, Resend)>> {
        let mut files = fs::read_dir(&self.0)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
        files.retain(|file| file.extension().is_some_and(|extension| extension == "resend"));
        files.sort();
        files.into_iter().map(|file| Ok((file.clone(), block::read_whole(&file, REQUEST_MAGIC)?))).collect()
    }
}
