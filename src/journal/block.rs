//! The layout that all of Lockstep's binary files share: a magic number, a format version, and then
//! blocks that each carry their length and checksum.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use bytes::Bytes;

use super::Error;

pub const VERSION: u32 = 1;
pub const PREAMBLE_LENGTH: u64 = 12;
pub const HEADER_LENGTH: u64 = 12;
/// Starts every block, so that one can be found again behind damage.
pub const MARK: [u8; 4] = *b"\xf5LSb";

/// Creates a file that only its owner can read.
pub fn create(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).write(true).create(true).truncate(true).mode(0o600).open(path)
}

/// Makes a file's creation, renaming or removal durable.
pub fn sync_folder(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

pub fn write_preamble(file: &File, magic: &[u8; 8]) -> io::Result<()> {
    file.write_all_at(&[magic.as_slice(), &VERSION.to_be_bytes()].concat(), 0)
}

pub fn check_preamble(file: &File, magic: &[u8; 8], path: &Path) -> Result<(), Error> {
    let mut preamble = [0; PREAMBLE_LENGTH as usize];
    if file.read_exact_at(&mut preamble, 0).is_err() || !preamble.starts_with(magic) {
        return Err(Error::Damaged { file: path.into(), offset: 0 });
    }
    match u32::from_be_bytes(*preamble.last_chunk().expect("the preamble ends with the version")) {
        VERSION => Ok(()),
        version => Err(Error::Version { file: path.into(), version }),
    }
}

/// Writes a block, and returns where it ends.
pub fn write(file: &File, offset: u64, payload: &[u8]) -> io::Result<u64> {
    /// Below this, one system call is worth a copy.
    const JOINED_LENGTH_MAX: usize = 64 * 1024;
    let length = u32::try_from(payload.len()).map_err(io::Error::other)?.to_be_bytes();
    let header = [MARK, length, checksum(length, payload).to_be_bytes()];
    if payload.len() <= JOINED_LENGTH_MAX {
        file.write_all_at(&[header.as_flattened(), payload].concat(), offset)?;
    } else {
        file.write_all_at(header.as_flattened(), offset)?;
        file.write_all_at(payload, offset + HEADER_LENGTH)?;
    }
    Ok(offset + HEADER_LENGTH + payload.len() as u64)
}

/// Reads the block at `offset` and moves past it, unless no intact one is there before `end`.
pub fn read(file: &File, offset: &mut u64, end: u64) -> io::Result<Option<Bytes>> {
    let mut header = [[0; 4]; 3];
    if *offset + HEADER_LENGTH > end {
        return Ok(None);
    }
    file.read_exact_at(header.as_flattened_mut(), *offset)?;
    let [mark, length, expected] = header;
    let next = *offset + HEADER_LENGTH + u64::from(u32::from_be_bytes(length));
    if mark != MARK || next > end {
        return Ok(None);
    }
    let mut payload = vec![0; u32::from_be_bytes(length) as usize];
    file.read_exact_at(&mut payload, *offset + HEADER_LENGTH)?;
    if checksum(length, &payload).to_be_bytes() != expected {
        return Ok(None);
    }
    *offset = next;
    Ok(Some(payload.into()))
}

/// Writes a file that is one block, durably.
pub fn write_whole(path: &Path, magic: &[u8; 8], payload: &[u8]) -> io::Result<()> {
    replace(path, |file| write_preamble(file, magic).and_then(|()| write(file, PREAMBLE_LENGTH, payload)).map(drop))
}

/// Gives a file new content, durably and all at once.
pub fn replace(path: &Path, fill: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    let draft = path.with_extension("new");
    let file = create(&draft)?;
    fill(&file)?;
    file.sync_data()?;
    std::fs::rename(draft, path)?;
    path.parent().map_or(Ok(()), sync_folder)
}

/// Reads a file that is one block of JSON.
pub fn read_whole<T: serde::de::DeserializeOwned>(path: &Path, magic: &[u8; 8]) -> Result<T, Error> {
    let file = File::open(path)?;
    check_preamble(&file, magic, path)?;
    let text = read(&file, &mut { PREAMBLE_LENGTH }, file.metadata()?.len())?;
    text.and_then(|text| serde_json::from_slice(&text).ok())
        .ok_or(Error::Damaged { file: path.into(), offset: PREAMBLE_LENGTH })
}

fn checksum(length: [u8; 4], payload: &[u8]) -> u32 {
    crc32c::crc32c_append(crc32c::crc32c(&length), payload)
}
