//! Each counter's highest granted value, in a file of its own outside the store.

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
use crate::journal::block;

const MAGIC: &[u8; 8] = b"LSTPMARK";
const EXTENSION: &str = "mark";

/// A folder of marks. Only one process may use it at a time.
pub struct Marks {
    folder: PathBuf,
    all: Mutex<BTreeMap<Key, Arc<Mark>>>,
}

pub(super) struct Mark {
    pub key: Key,
    file: PathBuf,
    state: Mutex<State>,
    /// Held from before the store is asked until its answer is stored.
    pub turn: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct State {
    pub highest: i64,
    /// Where the store was found to stand, if that was below `highest`.
    pub rolled_back_to: Option<i64>,
}

impl Marks {
    /// Reads all marks. A damaged one is an error, since its counter could repeat itself.
    pub fn open(folder: &Path) -> anyhow::Result<Marks> {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let marks = Marks { folder: folder.into(), all: Mutex::default() };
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
                state: Mutex::default(),
                turn: Arc::default(),
            })
        };
        self.all.lock().entry(key).or_insert_with_key(new).clone()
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
        let (file, text) =
            (self.file.clone(), serde_json::to_vec(&(&self.key, state)).expect("names and numbers always encode"));
        let write = tokio::task::spawn_blocking(move || block::write_whole(&file, MAGIC, &text).map(|()| drop(turn)));
        let written = write.await.unwrap_or_else(|error| Err(error.into()));
        written
            .map_err(|error| Error::Unavailable(format!("cannot store the mark of the counter {}: {error}", self.key)))
    }
}
