//! Each counter's highest granted value, outside the store: in a file of its own, and in etcd if that is used.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::OwnedMutexGuard;

use super::{Error, Key};
use crate::etcd::Office;
use crate::journal::block;

const MAGIC: &[u8; 8] = b"LSTPMARK";
const EXTENSION: &str = "mark";
const KEYS: &str = "ids/";

/// A folder of marks. Only one process may use it at a time.
pub struct Marks {
    folder: PathBuf,
    office: Option<Arc<Office>>,
    all: Mutex<BTreeMap<Key, Arc<Mark>>>,
}

pub(super) struct Mark {
    pub key: Key,
    file: PathBuf,
    /// Where it is in etcd.
    shared: Option<(Arc<Office>, String)>,
    state: Mutex<State>,
    /// Held from before the store is asked until its answer is stored.
    pub turn: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct State {
    pub highest: i64,
    /// Where the store was found to stand, if that was below `highest`.
    pub rolled_back_to: Option<i64>,
}

impl Marks {
    /// Reads all marks. A damaged one is an error, since its counter could repeat itself.
    pub fn open(folder: &Path) -> anyhow::Result<Marks> {
        Marks::read(folder, None)
    }

    /// Reads them from etcd too. Those of the folder that are further on move there.
    pub(super) async fn share(folder: &Path, office: &Arc<Office>) -> anyhow::Result<Marks> {
        let marks = Marks::read(folder, Some(office.clone()))?;
        let (mut own, mut outdated) = (marks.states(), Vec::new());
        for (key, state) in office.load::<(Key, State)>(KEYS).await? {
            if own.get(&key).is_none_or(|own| own.highest <= state.highest) {
                let (was, mark) = (own.remove(&key), marks.of(key));
                *mark.state.lock() = state;
                outdated.extend((was != Some(state)).then_some(mark));
            }
        }
        for (key, state) in own {
            let mark = marks.of(key);
            mark.store(state, mark.turn.clone().lock_owned().await).await?;
        }
        // The folder must be able to stand in for etcd, but a takeover need not wait for that.
        tokio::spawn(async move {
            for mark in outdated {
                let turn = mark.turn.clone().lock_owned().await;
                mark.store(mark.state(), turn).await.unwrap_or_else(|error| tracing::warn!("{error}"));
            }
        });
        Ok(marks)
    }

    fn read(folder: &Path, office: Option<Arc<Office>>) -> anyhow::Result<Marks> {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let marks = Marks { folder: folder.into(), office, all: Mutex::default() };
        for entry in fs::read_dir(folder)? {
            let file = entry?.path();
            if file.extension().is_some_and(|extension| extension == EXTENSION) {
                let (key, state) = block::read_whole(&file, MAGIC)?;
                *marks.of(key).state.lock() = state;
            }
        }
        Ok(marks)
    }

    pub(super) fn of(&self, key: Key) -> Arc<Mark> {
        let new = |key: &Key| {
            let name = bytes::Bytes::copy_from_slice(digest(&SHA256, key.parts().join("\0").as_bytes()).as_ref());
            Arc::new(Mark {
                key: key.clone(),
                file: self.folder.join(format!("{name:x}.{EXTENSION}")),
                shared: self.office.clone().map(|office| (office, format!("{KEYS}{name:x}"))),
                state: Mutex::default(),
                turn: Arc::default(),
            })
        };
        self.all.lock().entry(key).or_insert_with_key(new).clone()
    }

    /// What follows the separator, in the names that start with this key's and with that.
    pub(super) fn after(&self, key: &Key, separator: &str) -> Vec<String> {
        let (start, all) = (Key { name: key.name.clone() + separator, ..key.clone() }, self.all.lock());
        let rest = |other: &Key| {
            other.name.strip_prefix(&start.name).filter(|_| other.namespace == key.namespace).map(String::from)
        };
        all.range(&start..).map_while(|(other, _)| rest(other)).collect()
    }

    pub(super) fn states(&self) -> BTreeMap<Key, State> {
        self.all.lock().iter().map(|(key, mark)| (key.clone(), mark.state())).collect()
    }
}

impl Mark {
    pub fn state(&self) -> State {
        *self.state.lock()
    }

    /// Makes a state durable. The turn lasts until then, even if this future is dropped.
    pub async fn store(&self, state: State, turn: OwnedMutexGuard<()>) -> Result<(), Error> {
        *self.state.lock() = state;
        let (file, shared, content) = (self.file.clone(), self.shared.clone(), (self.key.clone(), state));
        let write = async move {
            if let Some((office, name)) = shared {
                office.store(&name, &content).await?;
            }
            let text = serde_json::to_vec(&content)?;
            tokio::task::spawn_blocking(move || block::write_whole(&file, MAGIC, &text).map(|()| drop(turn))).await??;
            anyhow::Ok(())
        };
        let written = tokio::spawn(write).await.unwrap_or_else(|error| Err(error.into()));
        written
            .map_err(|error| Error::Unavailable(format!("cannot store the mark of the counter {}: {error}", self.key)))
    }
}
