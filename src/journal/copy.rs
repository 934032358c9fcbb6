//! What a standby does to its copy of the journal, and a serving proxy never does.
//!
//! Files go newest first, so a crash leaves a journal that is only shorter.

use std::fs::{self, OpenOptions};

use super::record::Heads;
use super::{Error, Journal, Lineage, files, segment, start_segment};
use crate::position::Index;

impl Journal {
    /// The index of the oldest record, or of the next one if there is none.
    pub fn first(&self) -> Index {
        *self.state.lock().segments.first_key_value().expect("there is a segment").0
    }

    /// Where each database stood before the record at `index`, if a segment begins there. Only there
    /// can that be other than what the records before it left.
    pub fn heads_before(&self, index: Index) -> Result<Option<Heads>, Error> {
        let begins = self.state.lock().segments.contains_key(&index);
        begins.then(|| Ok(segment::Reader::open(&self.folder, index)?.header.heads)).transpose()
    }

    /// Drops all after the record at `last`. If that is older than all it has, it starts anew.
    pub fn truncate(&mut self, last: Index) -> Result<(), Error> {
        self.flush();
        self.remove_segments_after(last)?;
        if let Some(first) = files(&self.folder, segment::EXTENSION)?.into_keys().next_back() {
            let mut reader = segment::Reader::open(&self.folder, first)?;
            reader.skip_to(last + 1)?;
            OpenOptions::new().write(true).open(segment::path(&self.folder, first))?.set_len(reader.offset())?;
        }
        self.reopen()
    }

    /// Drops everything, to become a copy of the journal `id` from the record at `first` on.
    pub fn reset(&mut self, id: String, first: Index) -> Result<(), Error> {
        self.remove_segments_after(0)?;
        self.relabel(Lineage::root(super::random_name()).copied())?;
        start_segment(&self.folder, None, &segment::Header { journal: id, first, heads: Heads::new() })?;
        self.reopen()
    }

    /// Says which branch it is from now on. All that it holds must be part of that.
    pub fn relabel(&mut self, lineage: Lineage) -> Result<(), Error> {
        self.flush();
        self.mark_safe(0)?;
        lineage.save(&self.folder)?;
        self.lineage = lineage;
        Ok(())
    }

    fn remove_segments_after(&self, last: Index) -> Result<(), Error> {
        let mut newer = files(&self.folder, segment::EXTENSION)?.into_keys().rev().take_while(|&first| first > last);
        Ok(newer.try_for_each(|first| fs::remove_file(segment::path(&self.folder, first)))?)
    }

    fn reopen(&mut self) -> Result<(), Error> {
        *self = Journal::open(&self.folder, self.size_max)?;
        Ok(())
    }
}
