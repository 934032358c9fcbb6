//! Reads the journal's files while another process writes them, and finds positions in them.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::record::{Body, Heads, Record};
use super::{Error, READ_SIZE_MAX, block, bulk, files, segment};
use crate::position::{Index, Position};

const SAFE_MAGIC: &[u8; 8] = b"LSTPSAFE";
const SAFE: &str = "safe";

pub struct Tail {
    folder: PathBuf,
    next: Index,
    reader: Option<segment::Reader>,
}

/// Where a position stands in the journal.
#[derive(Debug, PartialEq)]
pub enum Place {
    /// What follows it comes after the record with this index.
    After(Index),
    /// It is older than all that the journal holds.
    Trimmed,
    Unknown,
}

impl Tail {
    pub fn after(folder: &Path, index: Index) -> Tail {
        Tail { folder: folder.into(), next: index + 1, reader: None }
    }

    /// The next records, which are none at the journal's end. They are on the disk when this returns.
    pub fn read(&mut self) -> Result<Vec<Record>, Error> {
        loop {
            let (mut reader, is_new) = match self.reader.take() {
                Some(reader) => (reader, false),
                None => (self.open()?, true),
            };
            let mut records = reader.read_available(READ_SIZE_MAX)?;
            if records.is_empty() && !is_new && !reader.is_last(&self.folder)? {
                continue;
            }
            let is_at_end = records.is_empty();
            records.retain(|record| record.index >= self.next);
            if !records.is_empty() {
                for record in records.iter().filter(|record| matches!(record.body, Body::Bulk(_))) {
                    std::fs::File::open(bulk::path(&self.folder, record.index))
                        .map_err(|_| Error::Trimmed(record.index))?
                        .sync_data()?;
                    block::sync_folder(&self.folder)?;
                }
                reader.flush()?;
            }
            (self.next, self.reader) = (self.next + records.len() as Index, Some(reader));
            if is_at_end || !records.is_empty() {
                return Ok(records);
            }
        }
    }

    fn open(&self) -> Result<segment::Reader, Error> {
        let segments = files(&self.folder, segment::EXTENSION)?;
        let first = *segments.range(..=self.next).next_back().ok_or(Error::Trimmed(self.next))?.0;
        let mut reader = match segment::Reader::open(&self.folder, first) {
            Err(Error::Io(error)) if error.kind() == ErrorKind::NotFound => return Err(Error::Trimmed(self.next)),
            opened => opened?,
        };
        // A segment that has a successor is whole, so a record that cannot be read in it is damaged.
        if segments.range(self.next + 1..).next().is_some() {
            segment::Reader::open(&self.folder, first)?.skip_to(self.next + 1)?;
        }
        reader.skip_to(self.next).map(|()| reader)
    }
}

impl super::Journal {
    /// Tells readers of the files up to where no takeover can lose a record. It need not be durable.
    pub fn mark_safe(&self, index: Index) -> std::io::Result<()> {
        let file = block::create(&self.folder.join(SAFE))?;
        block::write_preamble(&file, SAFE_MAGIC)?;
        block::write(&file, block::PREAMBLE_LENGTH, index.to_string().as_bytes()).map(drop)
    }
}

/// What was last marked safe, or 0 while that is being written.
pub fn safe(folder: &Path) -> Index {
    block::read_whole(&folder.join(SAFE), SAFE_MAGIC).unwrap_or(0)
}

/// The index before the oldest record, and where each database stood then.
pub fn start(folder: &Path) -> Result<(Index, Heads), Error> {
    let first = files(folder, segment::EXTENSION)?.into_keys().next().unwrap_or(1);
    Ok((first - 1, segment::Reader::open(folder, first)?.header.heads))
}

pub fn id(folder: &Path) -> Result<String, Error> {
    let last = files(folder, segment::EXTENSION)?.into_keys().next_back().unwrap_or(1);
    Ok(segment::Reader::open(folder, last)?.header.journal)
}

/// Where each database stood after the record at `index`, or after the last if there are fewer, with that index.
pub fn heads_after(folder: &Path, index: Index) -> Result<(Index, Heads), Error> {
    let Some(first) = files(folder, segment::EXTENSION)?.into_keys().rfind(|&first| first <= index) else {
        return start(folder);
    };
    let (mut last, mut heads) = (first - 1, segment::Reader::open(folder, first)?.header.heads);
    let mut tail = Tail::after(folder, last);
    while last < index
        && let records @ [_, ..] = tail.read()?.as_slice()
    {
        for record in records.iter().take_while(|record| record.index <= index) {
            record.advance(&mut heads);
            last = record.index;
        }
    }
    Ok((last, heads))
}

/// Looks for the commit at a position. If only one database is of interest, it is enough that the
/// journal holds all that follows in that one.
pub fn locate(folder: &Path, position: Position, database: Option<&str>) -> Result<Place, Error> {
    let mut from = None;
    for first in files(folder, segment::EXTENSION)?.into_keys() {
        let heads = segment::Reader::open(folder, first)?.header.heads;
        if database.is_some_and(|name| heads.get(name) == Some(&position)) {
            return Ok(Place::After(first - 1));
        } else if heads.values().all(|head| *head < position) {
            from = Some(first);
        }
    }
    let (mut tail, heads) = match from {
        Some(first) => (Tail::after(folder, first - 1), Heads::new()),
        None => start(folder).map(|(index, heads)| (Tail::after(folder, index), heads))?,
    };
    let is_old = heads.values().any(|head| *head >= position);
    while let records @ [_, ..] = tail.read()?.as_slice() {
        if let Some(record) = records.iter().find(|record| record.is_commit() && record.position == position) {
            return Ok(Place::After(record.index));
        }
    }
    Ok(if is_old { Place::Trimmed } else { Place::Unknown })
}
