//! The journal: every commit, of all databases, in one order, in checksummed segment files.
//!
//! A record can be read as soon as it is *written*, which outlives the process. It is *flushed* a
//! little later, by a thread that flushes all that has been written meanwhile at once. Nothing is
//! acknowledged before that. A failed flush ends the process, since the file's content is then unknown.

pub mod block;
mod bulk;
pub mod change;
mod copy;
mod cursor;
mod lineage;
mod recent;
pub mod record;
mod segment;
mod tail;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

pub use bulk::{Changes, Mark, Spool};
pub use cursor::Cursor;
pub use lineage::Lineage;
use parking_lot::{Condvar, Mutex};
use recent::Recent;
use record::{Body, Heads, Record};
pub use tail::{Place, Tail, heads_after, id, locate, safe, start};
use tokio::sync::{Notify, watch};

use crate::position::Index;
use crate::wire::Malformed;

/// The journal's folder within the data folder.
pub const FOLDER: &str = "journal";
const SEGMENT_LENGTH_MAX: u64 = 16 * 1024 * 1024;
/// The size limit is at least this many segments, so that trimming one loses little history.
const SEGMENTS_MIN: u64 = 8;
/// One read of records gives about this much at most.
const READ_SIZE_MAX: usize = 4 * 1024 * 1024;
const SPARE: &str = "spare";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the journal's disk: {0}")]
    Io(#[from] io::Error),
    #[error("{} is damaged at byte {offset}", file.display())]
    Damaged { file: PathBuf, offset: u64 },
    #[error("{} has format version {version}, and this release reads version {}", file.display(), block::VERSION)]
    Version { file: PathBuf, version: u32 },
    #[error("the journal holds {0}")]
    Malformed(#[from] Malformed),
    #[error("the journal no longer holds record {0}")]
    Trimmed(Index),
}

pub struct Journal {
    /// Tells this journal from one that was started after a data folder was lost.
    pub id: String,
    pub lineage: Lineage,
    folder: Arc<Path>,
    size_max: u64,
    segment_length: u64,
    state: Mutex<State>,
    unflushed: Condvar,
    published: watch::Sender<Index>,
    /// Signalled when the spare segment has been taken.
    pub rolled: Notify,
    lacks_spare: AtomicBool,
    blockages: Arc<()>,
}

/// The journal counts as full for as long as one of these is held.
pub type Blockage = Arc<()>;

struct State {
    file: Arc<File>,
    offset: u64,
    last: Index,
    /// The last record that is no manager record, or `last` as of the opening.
    last_commit: Index,
    flushed: Index,
    heads: Heads,
    /// Each segment's first index, and its size with its bulk files.
    segments: BTreeMap<Index, u64>,
    spare: Option<File>,
    unflushed_bulk: Vec<Arc<File>>,
    recent: Recent,
    closed: bool,
}

impl Journal {
    /// Opens the journal in `folder`, or starts one with no databases. Cuts off a torn tail.
    pub fn open(folder: &Path, size_max: u64) -> Result<Journal, Error> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let segment_length = SEGMENT_LENGTH_MAX.min(size_max / SEGMENTS_MIN);
        let mut segments = files(folder, segment::EXTENSION)?;
        if segments.is_empty() {
            let header = segment::Header { journal: random_name(), first: 1, heads: Heads::new() };
            start_segment(folder, None, &header)?;
            segments.insert(1, 0);
        }
        let first = *segments.last_key_value().expect("there is a segment").0;
        let reader = segment::Reader::open(folder, first)?;
        let id = reader.header.journal.clone();
        let (heads, last, offset) = reader.recover(folder)?;

        let file = OpenOptions::new().write(true).open(segment::path(folder, first))?;
        file.set_len(offset)?;
        file.sync_all()?;
        // On a full disk the journal still opens, so that reads go on.
        let _ = segment::preallocate(&file, offset..segment_length);
        segments.insert(first, offset);
        for (index, size) in files(folder, bulk::EXTENSION)? {
            match segments.range_mut(..=index).next_back().filter(|_| index <= last) {
                Some((_, total)) => *total += File::open(bulk::path(folder, index))?.sync_data().map(|()| size)?,
                None => fs::remove_file(bulk::path(folder, index))?,
            }
        }
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == bulk::SPOOL_EXTENSION) {
                fs::remove_file(path)?;
            }
        }
        block::sync_folder(folder)?;

        let state = State {
            file: Arc::new(file),
            offset,
            last,
            last_commit: last,
            flushed: last,
            heads,
            segments,
            spare: None,
            unflushed_bulk: Vec::new(),
            recent: Recent::default(),
            closed: false,
        };
        Ok(Journal {
            lineage: Lineage::load(folder)?.unwrap_or(Lineage::root(id.clone())),
            id,
            folder: folder.into(),
            size_max,
            segment_length,
            state: Mutex::new(state),
            unflushed: Condvar::new(),
            published: watch::Sender::new(last),
            rolled: Notify::new(),
            lacks_spare: AtomicBool::new(false),
            blockages: Arc::default(),
        })
    }

    /// The index of the newest record.
    pub fn last(&self) -> Index {
        self.state.lock().last
    }

    pub fn last_commit(&self) -> Index {
        self.state.lock().last_commit
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The newest record's index, and where each database stands after it.
    pub fn heads(&self) -> (Index, Heads) {
        let state = self.state.lock();
        (state.last, state.heads.clone())
    }

    /// The index up to which records are on the disk.
    pub fn flushed(&self) -> Index {
        self.state.lock().flushed
    }

    pub async fn await_flushed(&self, index: Index) {
        while self.flushed() < index {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    pub fn size(&self) -> u64 {
        self.state.lock().segments.values().sum()
    }

    /// Whether the disk has no room for the next segment or for a transaction, so that writes should stop.
    pub fn is_full(&self) -> bool {
        self.lacks_spare.load(Ordering::Relaxed) || Arc::strong_count(&self.blockages) > 1
    }

    pub fn block(&self) -> Blockage {
        self.blockages.clone()
    }

    pub fn spool(&self) -> Spool {
        Spool::new(self.folder.clone(), Arc::downgrade(&self.blockages))
    }

    pub fn changes(&self, record: &Record) -> Result<Changes, Error> {
        Changes::open(&self.folder, record)
    }

    /// Gives a record its index, its predecessor and its body, and writes it. After an error the
    /// journal is as it was.
    pub fn append(&self, mut record: Record, spool: Spool) -> io::Result<Arc<Record>> {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        // A record that stays within the zeros needs no free space.
        let room = self.segment_length.saturating_sub((record.size() + spool.held_length()) as u64);
        if state.segments.last_key_value().is_some_and(|(&first, &size)| size > room && first <= state.last) {
            self.roll(state, state.heads.clone())?;
        }
        record.index = state.last + 1;
        record.previous = state.heads.get(&record.database).copied().unwrap_or_default();
        let bulk;
        (record.body, bulk) = spool.finish(record.index)?;
        let end = segment::append(&state.file, state.offset, &record, state.flushed)?;

        let bulk_size = if let Body::Bulk(size) = record.body { size } else { 0 };
        *state.segments.last_entry().expect("there is a segment").get_mut() += end - state.offset + bulk_size;
        (state.offset, state.last) = (end, record.index);
        if record.is_commit() {
            state.last_commit = record.index;
        }
        state.unflushed_bulk.extend(bulk);
        record.advance(&mut state.heads);
        let record = Arc::new(record);
        state.recent.push(record.clone(), Instant::now());
        Ok(record)
    }

    /// Has what was appended flushed, and wakes the readers. Records that are published together
    /// make one batch.
    pub fn publish(&self) {
        let state = self.state.lock();
        self.published.send_if_modified(|published| std::mem::replace(published, state.last) < state.last);
        drop(state);
        self.unflushed.notify_one();
    }

    /// Goes on from other positions: a history that was adopted, or that an admin chose.
    pub fn rebase(&self, heads: Heads) -> io::Result<()> {
        self.roll(&mut self.state.lock(), heads)
    }

    fn roll(&self, state: &mut State, heads: Heads) -> io::Result<()> {
        // Recovery looks for a torn tail in the last segment only.
        self.flush_or_exit(&state.file, &std::mem::take(&mut state.unflushed_bulk));
        state.file.set_len(state.offset)?;
        let header = segment::Header { journal: self.id.clone(), first: state.last + 1, heads };
        let had_spare = state.spare.is_some();
        let (file, offset) = start_segment(&self.folder, state.spare.take(), &header)?;
        if !had_spare {
            let _ = segment::preallocate(&file, offset..self.segment_length);
        }
        self.rolled.notify_one();
        state.segments.insert(header.first, offset);
        (state.file, state.offset, state.heads) = (Arc::new(file), offset, header.heads);
        Ok(())
    }

    /// Flushes until the journal is closed, and reports each index reached. It needs a thread.
    pub fn flush_forever(&self, mut report: impl FnMut(Index)) {
        loop {
            let mut state = self.state.lock();
            self.unflushed.wait_while(&mut state, |state| !state.closed && state.flushed >= *self.published.borrow());
            if state.closed {
                return;
            }
            drop(state);
            report(self.flush());
        }
    }

    /// Flushes all that has been written, and gives its last index. It blocks.
    pub fn flush(&self) -> Index {
        let state = self.state.lock();
        let (file, bulk, last) = (state.file.clone(), state.unflushed_bulk.clone(), state.last);
        drop(state);
        self.flush_or_exit(&file, &bulk);
        let mut state = self.state.lock();
        state.flushed = last;
        state.unflushed_bulk.retain(|waiting| !bulk.iter().any(|done| Arc::ptr_eq(done, waiting)));
        last
    }

    fn flush_or_exit(&self, segment: &File, bulk: &[Arc<File>]) {
        let flush = || {
            for file in bulk {
                file.sync_data()?;
                block::sync_folder(&self.folder)?;
            }
            segment.sync_data()
        };
        if let Err(error) = flush() {
            tracing::error!(
                "cannot flush the journal in {}: {error}. Mend the disk and start again.",
                self.folder.display()
            );
            std::process::exit(1);
        }
    }

    pub fn close(&self) {
        self.state.lock().closed = true;
        self.unflushed.notify_one();
    }

    /// Trims the journal to its size and prepares the next segment. It blocks, and is for one
    /// thread at a time.
    ///
    /// Records after `needed` are kept beyond the size, since one transaction can be larger than
    /// that, but not for a node that is more segments behind than the size allows.
    pub fn maintain(&self, needed: Index) -> io::Result<()> {
        while let Some(records) = self.take_oldest(needed) {
            fs::remove_file(segment::path(&self.folder, records.start))?;
            for index in files(&self.folder, bulk::EXTENSION)?.into_keys().filter(|index| records.contains(index)) {
                fs::remove_file(bulk::path(&self.folder, index))?;
            }
        }
        if self.state.lock().spare.is_some() {
            return Ok(());
        }
        let path = self.folder.join(SPARE);
        let spare =
            block::create(&path).and_then(|file| segment::preallocate(&file, 0..self.segment_length).map(|()| file));
        self.lacks_spare.store(spare.is_err(), Ordering::Relaxed);
        match spare {
            Ok(file) => self.state.lock().spare = Some(file),
            // The commits that are under way need what room is left.
            Err(error) => return fs::remove_file(path).and(Err(error)),
        }
        Ok(())
    }

    fn take_oldest(&self, needed: Index) -> Option<std::ops::Range<Index>> {
        let mut state = self.state.lock();
        let mut firsts = state.segments.keys().copied();
        let records = firsts.next()?..firsts.next()?;
        let oversized = state.segments.values().sum::<u64>() + 2 * self.segment_length > self.size_max;
        let spared = records.end > needed + 1 && state.segments.len() as u64 <= self.size_max / self.segment_length;
        (oversized && !spared).then(|| state.segments.pop_first()).map(|_| records)
    }
}

fn random_name() -> String {
    format!("{:016x}", rand::random::<u64>())
}

/// Makes a segment appear whole, header and all, in the spare file if there is one.
fn start_segment(folder: &Path, spare: Option<File>, header: &segment::Header) -> io::Result<(File, u64)> {
    let path = folder.join(if spare.is_some() { SPARE } else { "next" });
    let file = spare.map_or_else(|| block::create(&path), Ok)?;
    let offset = segment::start(&file, header)?;
    file.sync_data()?;
    fs::rename(path, segment::path(folder, header.first))?;
    block::sync_folder(folder)?;
    Ok((file, offset))
}

/// The sizes of the files with this extension, by the index in their names.
fn files(folder: &Path, extension: &str) -> io::Result<BTreeMap<Index, u64>> {
    let mut found = BTreeMap::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name();
        if let Some(index) =
            name.to_str().and_then(|name| name.strip_suffix(extension)?.strip_suffix('.')?.parse().ok())
        {
            found.insert(index, entry.metadata()?.len());
        }
    }
    Ok(found)
}
