//! One file of records, and what a crash can leave of it.
//!
//! A segment is a header block and then one block for each record, followed by zeros. A block that
//! cannot be read is one of two things:
//!
//! | Evidence | Verdict |
//! |---|---|
//! | A later segment exists, or a later block says that this index had been flushed | Damage: refuse |
//! | Neither | A torn tail, which nobody was told of: cut it off |

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::bulk::Changes;
use super::record::{Body, Heads, Record};
use super::{Error, block};
use crate::position::Index;

const MAGIC: &[u8; 8] = b"LSTPJRNL";
pub const EXTENSION: &str = "segment";

#[derive(Serialize, Deserialize)]
pub struct Header {
    pub journal: String,
    pub first: Index,
    /// Where each database stood before the first record.
    pub heads: Heads,
}

pub fn path(folder: &Path, first: Index) -> PathBuf {
    folder.join(format!("{first:020}.{EXTENSION}"))
}

/// Writes the header into a file, and returns where the records start.
pub fn start(file: &File, header: &Header) -> io::Result<u64> {
    block::write_preamble(file, MAGIC)?;
    block::write(file, block::PREAMBLE_LENGTH, &postcard::to_vec(header).map_err(io::Error::other)?)
}

/// Writes a record, with the index up to which the journal is known to be flushed.
pub fn append(file: &File, offset: u64, record: &Record, flushed: Index) -> io::Result<u64> {
    let mut payload = Vec::with_capacity(record.size());
    postcard::to_extend(&(flushed, record), &mut payload).map_err(io::Error::other)?;
    block::write(file, offset, &payload)
}

/// Writes zeros, so that flushing a record there changes no metadata and needs no free space.
pub fn preallocate(file: &File, range: std::ops::Range<u64>) -> io::Result<()> {
    // Small writes keep the page cache's units small, and with them what each flush writes.
    const ZEROS: [u8; 8192] = [0; 8192];
    range.step_by(ZEROS.len()).try_for_each(|offset| file.write_all_at(&ZEROS, offset))?;
    file.sync_all()
}

pub struct Reader {
    pub header: Header,
    path: PathBuf,
    file: File,
    offset: u64,
    next: Index,
}

impl Reader {
    pub fn open(folder: &Path, first: Index) -> Result<Reader, Error> {
        let path = path(folder, first);
        let file = File::open(&path)?;
        block::check_preamble(&file, MAGIC, &path)?;
        let mut offset = block::PREAMBLE_LENGTH;
        let header = block::read(&file, &mut offset, file.metadata()?.len())?
            .and_then(|block| postcard::from_bytes::<Header>(&block).ok());
        match header.filter(|header| header.first == first) {
            Some(header) => Ok(Reader { header, path, file, offset, next: first }),
            None => Err(Error::Damaged { file: path, offset: block::PREAMBLE_LENGTH }),
        }
    }

    /// Reads the next records, up to and with `last`, or until they fill `size_max`.
    pub fn read(&mut self, last: Index, size_max: usize) -> Result<Vec<Record>, Error> {
        let (end, mut size, mut records) = (self.file.metadata()?.len(), 0, Vec::new());
        while self.next <= last && size < size_max {
            let (_, record) = self.entry(end)?.ok_or_else(|| self.damage())?;
            size += record.size();
            records.push(record);
        }
        Ok(records)
    }

    /// Reads the records that are whole at present, while another process writes the file.
    pub fn read_available(&mut self, size_max: usize) -> Result<Vec<Record>, Error> {
        let (end, mut size, mut records) = (self.file.metadata()?.len(), 0, Vec::new());
        while size < size_max {
            match self.entry(end) {
                Ok(Some((_, record))) => size += records.push_mut(record).size(),
                // The zeros at its end are cut off when the next segment begins.
                Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => return Err(error.into()),
                _ => break,
            }
        }
        Ok(records)
    }

    /// Passes over the records before the one at `index`.
    pub fn skip_to(&mut self, index: Index) -> Result<(), Error> {
        while self.next < index {
            self.read(index - 1, 1)?;
        }
        Ok(())
    }

    /// Whether the file is still the one that records are added to.
    pub fn is_last(&self, folder: &Path) -> io::Result<bool> {
        let is_replaced = self.file.metadata()?.nlink() == 0;
        Ok(!is_replaced
            && super::files(folder, EXTENSION)?.last_key_value().is_some_and(|(&first, _)| first == self.header.first))
    }

    /// Where the next record starts.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    pub fn flush(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    fn entry(&mut self, end: u64) -> io::Result<Option<(Index, Record)>> {
        let mut offset = self.offset;
        let entry = block::read(&self.file, &mut offset, end)?
            .and_then(|block| postcard::from_bytes::<(Index, Record)>(&block).ok());
        let entry = entry.filter(|(_, record)| record.index == self.next);
        if entry.is_some() {
            (self.offset, self.next) = (offset, self.next + 1);
        }
        Ok(entry)
    }

    fn damage(&self) -> Error {
        Error::Damaged { file: self.path.clone(), offset: self.offset }
    }

    /// Reads the last segment to its end. Gives the heads there, the last index, and the offset
    /// from which the file is void.
    pub fn recover(mut self, folder: &Path) -> Result<(Heads, Index, u64), Error> {
        let end = self.file.metadata()?.len();
        let (mut records, mut flushed) = (Vec::new(), 0);
        let mut offset = self.offset;
        while let Some((known, record)) = self.entry(end)? {
            flushed = known;
            records.push((std::mem::replace(&mut offset, self.offset), record));
        }
        if self.flushed_according_to_later_blocks(end)? >= self.next {
            return Err(self.damage());
        }

        let mut heads = self.header.heads;
        for (offset, record) in records {
            // A record can reach the disk before its bulk file does.
            if record.index > flushed && matches!(record.body, Body::Bulk(_)) && read_through(folder, &record).is_err()
            {
                return Ok((heads, record.index - 1, offset));
            }
            record.advance(&mut heads);
        }
        Ok((heads, self.next - 1, self.offset))
    }

    fn flushed_according_to_later_blocks(&self, end: u64) -> io::Result<Index> {
        let mut rest = vec![0; (end - self.offset) as usize];
        self.file.read_exact_at(&mut rest, self.offset)?;
        let mut flushed = 0;
        for found in memchr::memmem::find_iter(&rest, &block::MARK) {
            let block = block::read(&self.file, &mut (self.offset + found as u64), end)?;
            flushed = block
                .and_then(|block| postcard::from_bytes::<(Index, Record)>(&block).ok())
                .map_or(flushed, |entry| flushed.max(entry.0));
        }
        Ok(flushed)
    }
}

fn read_through(folder: &Path, record: &Record) -> Result<(), Error> {
    let mut changes = Changes::open(folder, record)?;
    while changes.take()?.is_some() {}
    Ok(())
}
