//! Keeps the rows that a repair takes out of a node which may hold their only copy.
//!
//! The file is JSON Lines: a header with the format's version, then one object for each row, with
//! its values as text. It is flushed before the rows are deleted.

use std::fs::{DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use serde_json::{Map, Value, json};

use super::Result;
use super::difference::{Selection, Side};
use super::table::Table;
use crate::config::Config;
use crate::journal::block;
use crate::wire::copy_text;

const VERSION: u32 = 1;
const ROWS_AT_ONCE: usize = 10_000;

pub struct Discarded {
    path: PathBuf,
    /// The file shares a disk with the journal, which must not fill up.
    length_max: u64,
    /// Past that length the repair fails. Otherwise it goes on without keeping more.
    must_keep: AtomicBool,
    is_keeping: AtomicBool,
    file: Mutex<Option<File>>,
}

impl Discarded {
    pub fn new(config: &Config, node: &str) -> Discarded {
        let name = format!("{node}-{}.jsonl", humantime::format_rfc3339_millis(SystemTime::now()));
        let path = config.data_dir.join("discarded").join(name);
        Discarded {
            path,
            length_max: config.journal.max_size(),
            must_keep: AtomicBool::new(false),
            is_keeping: AtomicBool::new(false),
            file: Mutex::new(None),
        }
    }

    pub fn set_keeping(&self, is_keeping: bool, must_keep: bool) {
        self.must_keep.store(must_keep, Ordering::Relaxed);
        self.is_keeping.store(is_keeping, Ordering::Relaxed);
    }

    pub fn is_keeping(&self) -> bool {
        self.is_keeping.load(Ordering::Relaxed)
    }

    pub fn path(&self) -> Option<String> {
        self.file.lock().as_ref().map(|_| self.path.display().to_string())
    }

    pub async fn keep(&self, side: &mut Side<'_>, table: &Table, mut rows: Selection) -> Result {
        let mut written = None;
        while self.is_keeping()
            && let lines @ [_, ..] = side.fetch(table, &mut rows, ROWS_AT_ONCE).await?.as_slice()
        {
            let mut text = Vec::new();
            for line in lines {
                let value =
                    |field| copy_text::value(field).map_or(Value::Null, |text| String::from_utf8_lossy(&text).into());
                let row: Map<_, _> = table
                    .columns
                    .iter()
                    .map(|column| column.name.clone())
                    .zip(copy_text::fields(line).map(value))
                    .collect();
                writeln!(text, "{}", json!({ "database": side.database(), "table": table.name, "row": row }))?;
            }
            written =
                Some(self.append(&text).with_context(|| format!("cannot keep its rows in {}", self.path.display()))?);
        }
        side.sample(table, Selection::Nothing, 1).await?;
        if let Some(file) = written {
            tokio::task::spawn_blocking(move || file.sync_data()).await??;
        }
        Ok(())
    }

    fn append(&self, text: &[u8]) -> Result<File> {
        let mut slot = self.file.lock();
        let file = match &mut *slot {
            Some(file) => file,
            vacant => {
                let folder = self.path.parent().expect("it was joined to one");
                DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
                let file = vacant.insert(block::create(&self.path)?);
                writeln!(file, "{}", json!({ "format": "lockstep discarded rows", "version": VERSION }))?;
                block::sync_folder(folder)?;
                tracing::warn!("the rows that a repair takes out of a node are kept in {}", self.path.display());
                file
            }
        };
        if file.metadata()?.len() + text.len() as u64 > self.length_max {
            ensure!(
                !self.must_keep.load(Ordering::Relaxed),
                "they take more than journal.max_size. Copy the node elsewhere, and activate it with force"
            );
            tracing::warn!("{} has reached journal.max_size, and gets no more rows", self.path.display());
            self.set_keeping(false, false);
        } else {
            file.write_all(text)?;
        }
        Ok(file.try_clone()?)
    }
}
