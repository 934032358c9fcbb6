//! Reads the journal in order: from memory while the reader keeps up, and from the files when not.

use std::sync::Arc;

use tokio::sync::watch;

use super::record::Record;
use super::{Error, Journal, READ_SIZE_MAX, segment};
use crate::position::Index;

pub struct Cursor {
    journal: Arc<Journal>,
    published: watch::Receiver<Index>,
    next: Index,
    /// The open segment, which may stand before `next` but never after it.
    reader: Option<segment::Reader>,
}

impl Cursor {
    /// A cursor after the record at `index`, or at the oldest record if that one is gone.
    pub fn after(journal: &Arc<Journal>, index: Index) -> Cursor {
        let state = journal.state.lock();
        let oldest = *state.segments.first_key_value().expect("there is a segment").0;
        Cursor {
            journal: journal.clone(),
            published: journal.published.subscribe(),
            next: (index + 1).clamp(oldest, state.last + 1),
            reader: None,
        }
    }

    /// The index of the last record that has been read.
    pub fn index(&self) -> Index {
        self.next - 1
    }

    /// Waits until there is something to read.
    pub async fn ready(&mut self) {
        let _ = self.published.wait_for(|&published| published >= self.next).await;
    }

    /// The next records, which are none at the journal's end.
    pub async fn read(&mut self) -> Result<Vec<Arc<Record>>, Error> {
        loop {
            let (first, last) = {
                let state = self.journal.state.lock();
                if let Some(unread) = state.recent.newest(state.last + 1 - self.next) {
                    let mut size = 0;
                    let fits = |record: &&Arc<Record>| {
                        size += record.size();
                        size - record.size() < READ_SIZE_MAX
                    };
                    let records: Vec<_> = unread.take_while(fits).cloned().collect();
                    self.next += records.len() as Index;
                    self.reader = None;
                    return Ok(records);
                }
                let first = *state.segments.range(..=self.next).next_back().ok_or(Error::Trimmed(self.next))?.0;
                (
                    first,
                    state.segments.range(self.next + 1..).next().map_or(state.last, |(&following, _)| following - 1),
                )
            };
            let (folder, reader) =
                (self.journal.folder.clone(), self.reader.take().filter(|reader| reader.header.first == first));
            let read = move || {
                let mut reader = reader.map_or_else(|| segment::Reader::open(&folder, first), Ok)?;
                reader.read(last, READ_SIZE_MAX).map(|records| (reader, records))
            };
            let (reader, records) = tokio::task::spawn_blocking(read).await.map_err(std::io::Error::other)??;
            self.reader = Some(reader);
            let records: Vec<_> =
                records.into_iter().filter(|record| record.index >= self.next).map(Arc::new).collect();
            if !records.is_empty() {
                self.next += records.len() as Index;
                return Ok(records);
            }
        }
    }
}
