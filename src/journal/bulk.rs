//! Transactions too large for memory. Capture spools one to a file while it is still open on the
//! lead, and at its commit the file is renamed into the journal, so no commit waits for a copy.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use bytes::{Bytes, BytesMut};

use super::change::Change;
use super::record::{Body, Record};
use super::{Blockage, Error, block};
use crate::position::Index;

const MAGIC: &[u8; 8] = b"LSTPBULK";
pub const EXTENSION: &str = "bulk";
pub const SPOOL_EXTENSION: &str = "spool";
/// A transaction moves to a file, block by block, once it has this much.
const BLOCK_LENGTH: usize = 256 * 1024;
/// The file is flushed in the background this often, to leave little for the commit.
const FLUSH_INTERVAL: u64 = 16 * 1024 * 1024;

pub fn path(folder: &Path, index: Index) -> PathBuf {
    folder.join(format!("{index:020}.{EXTENSION}"))
}

/// The changes of a transaction that has not committed yet. Dropping it removes its file.
pub struct Spool {
    folder: Arc<Path>,
    block: BytesMut,
    file: Option<(Arc<File>, tempfile::TempPath)>,
    /// Where the block in memory will go.
    offset: u64,
    blockages: Weak<()>,
    /// The disk had no room for it. It has let its file go, and writes are refused until it ends.
    overflow: Option<(io::Error, Option<Blockage>)>,
}

/// A point that a spool can be rolled back to.
#[derive(Clone, Copy)]
pub struct Mark {
    offset: u64,
    within: usize,
}

impl Spool {
    pub(super) fn new(folder: Arc<Path>, blockages: Weak<()>) -> Spool {
        Spool { folder, block: BytesMut::new(), file: None, offset: block::PREAMBLE_LENGTH, blockages, overflow: None }
    }

    pub fn is_empty(&self) -> bool {
        self.block.is_empty() && self.offset == block::PREAMBLE_LENGTH && self.overflow.is_none()
    }

    /// A failure shows only if the transaction commits. Until then other commits go on.
    pub fn push(&mut self, tag: u8, payload: &[u8]) {
        self.fill(|block| Change::put(block, tag, payload));
    }

    /// Adds whole changes, as [`Changes::take_block`] gives them.
    pub fn push_block(&mut self, changes: &[u8]) {
        self.fill(|block| block.extend_from_slice(changes));
    }

    fn fill(&mut self, add: impl FnOnce(&mut BytesMut)) {
        if self.overflow.is_none() {
            add(&mut self.block);
        }
        if self.block.len() >= BLOCK_LENGTH
            && let Err(error) = self.spill()
        {
            self.give_up(error);
        }
    }

    fn give_up(&mut self, error: io::Error) {
        (self.block, self.file, self.overflow) = (BytesMut::new(), None, Some((error, self.blockages.upgrade())));
    }

    pub(super) fn held_length(&self) -> usize {
        self.block.len()
    }

    pub fn mark(&self) -> Mark {
        Mark { offset: self.offset, within: self.block.len() }
    }

    pub fn roll_back(&mut self, mark: Mark) {
        if let Err(error) = self.truncate(mark) {
            self.give_up(error);
        }
    }

    fn truncate(&mut self, mark: Mark) -> io::Result<()> {
        if let Some((file, _)) = self.file.as_ref().filter(|_| mark.offset < self.offset) {
            let block = block::read(file, &mut { mark.offset }, self.offset)?;
            self.block = block.ok_or_else(|| io::Error::other("a spool file was damaged"))?.into();
            self.offset = mark.offset;
            file.set_len(self.offset)?;
        }
        self.block.truncate(mark.within);
        Ok(())
    }

    fn spill(&mut self) -> io::Result<()> {
        let (file, _) = match &mut self.file {
            Some(file) => file,
            vacant => {
                let (file, path) = tempfile::Builder::new()
                    .suffix(&format!(".{SPOOL_EXTENSION}"))
                    .tempfile_in(&self.folder)?
                    .into_parts();
                block::write_preamble(&file, MAGIC)?;
                vacant.insert((Arc::new(file), path))
            }
        };
        let end = block::write(file, self.offset, &self.block)?;
        if end / FLUSH_INTERVAL > self.offset / FLUSH_INTERVAL {
            // Through a handle of its own, so that the flush at the commit still sees any error.
            let path = self.file.as_ref().map(|(_, path)| path.to_path_buf()).unwrap_or_default();
            std::thread::spawn(move || File::open(path).and_then(|file| file.sync_data()));
        }
        self.offset = end;
        self.block = BytesMut::new();
        Ok(())
    }

    /// Becomes the body of the record at `index`. A file, if there is one, has yet to be flushed.
    pub(super) fn finish(mut self, index: Index) -> io::Result<(Body, Option<Arc<File>>)> {
        if let Some((error, _)) = self.overflow {
            return Err(error);
        }
        if self.file.is_some() && !self.block.is_empty() {
            self.spill()?;
        }
        // A copy has no spare capacity, which the record's size would not show.
        let Some((file, spooled)) = self.file else {
            return Ok((Body::Inline(Bytes::copy_from_slice(&self.block)), None));
        };
        spooled.persist(path(&self.folder, index))?;
        Ok((Body::Bulk(self.offset), Some(file)))
    }
}

/// Reads a record's changes, holding one block at a time.
pub struct Changes {
    block: Bytes,
    file: Option<(File, PathBuf)>,
    offset: u64,
    end: u64,
}

impl Changes {
    pub fn open(folder: &Path, record: &Record) -> Result<Changes, Error> {
        match &record.body {
            Body::Inline(block) => Ok(Changes { block: block.clone(), file: None, offset: 0, end: 0 }),
            &Body::Bulk(end) => {
                let path = path(folder, record.index);
                let file = File::open(&path).map_err(|_| Error::Damaged { file: path.clone(), offset: 0 })?;
                block::check_preamble(&file, MAGIC, &path)?;
                Ok(Changes { block: Bytes::new(), file: Some((file, path)), offset: block::PREAMBLE_LENGTH, end })
            }
        }
    }

    pub fn take(&mut self) -> Result<Option<Change>, Error> {
        Ok(self.load()?.then(|| Change::take(&mut self.block)).transpose()?)
    }

    /// Takes the next changes undecoded.
    pub fn take_block(&mut self) -> Result<Option<Bytes>, Error> {
        Ok(self.load()?.then(|| std::mem::take(&mut self.block)))
    }

    /// Says whether there is more.
    fn load(&mut self) -> Result<bool, Error> {
        if let Some((file, path)) = self.file.as_ref().filter(|_| self.block.is_empty() && self.offset < self.end) {
            let block = block::read(file, &mut self.offset, self.end).ok().flatten();
            self.block = block.ok_or_else(|| Error::Damaged { file: path.clone(), offset: self.offset })?;
        }
        Ok(!self.block.is_empty())
    }
}
