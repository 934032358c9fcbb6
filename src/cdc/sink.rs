//! Where a consumer's events go: a file, standard output or a webhook. Each is a manager.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;

use super::{Manager, Record, Result};
use crate::config::{self, Destination};
use crate::journal::block;
use crate::net::Courier;

const BUFFER_LENGTH: usize = 256 * 1024;

/// Is told why a sink is waiting to try again, and says whether it should give up.
pub type Interrupt = Arc<dyn Fn(&str) -> bool + Send + Sync>;

/// Gathers whole events, and passes them on in batches.
pub struct Sink {
    outlet: Outlet,
    buffer: Vec<u8>,
}

enum Outlet {
    /// Exactly once: what it was given after the last commit is cut off when the work resumes.
    File(PathBuf, Option<File>),
    Output,
    Webhook(Box<Courier>, Interrupt),
}

impl Sink {
    pub fn new(consumer: &config::Consumer, interrupt: Interrupt) -> Sink {
        let outlet = match &consumer.sink {
            Destination::File(path) => Outlet::File(path.clone(), None),
            Destination::Stdout => Outlet::Output,
            Destination::Webhook(settings) => {
                Outlet::Webhook(Courier::new(settings, format!("the consumer {}", consumer.name)).into(), interrupt)
            }
        };
        Sink { outlet, buffer: Vec::new() }
    }
}

impl Write for Sink {
    fn write(&mut self, events: &[u8]) -> io::Result<usize> {
        self.buffer.extend(events);
        if self.buffer.len() >= BUFFER_LENGTH {
            self.flush()?;
        }
        Ok(events.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        match &mut self.outlet {
            Outlet::File(_, file) => file.as_mut().ok_or(io::ErrorKind::NotConnected)?.write_all(&self.buffer)?,
            Outlet::Output => io::stdout().write_all(&self.buffer)?,
            Outlet::Webhook(courier, interrupt) => {
                let (mut rest, size) = (self.buffer.as_slice(), courier.settings.batch_size());
                while !rest.is_empty() {
                    let end = memchr::memchr_iter(b'\n', rest).nth(size - 1).map_or(rest.len(), |at| at + 1);
                    courier.post("application/x-ndjson", rest.split_off(..end).unwrap_or_default(), &**interrupt)?;
                }
            }
        }
        self.buffer.clear();
        self.buffer.shrink_to(2 * BUFFER_LENGTH);
        Ok(())
    }
}

impl Manager for Sink {
    fn resume(&mut self, mark: Option<&str>) -> Result {
        self.buffer.clear();
        let Outlet::File(path, slot) = &mut self.outlet else { return Ok(()) };
        let file = File::options()
            .create(true)
            .append(true)
            .mode(0o600)
            .open(&path)
            .with_context(|| format!("cannot open {}", path.display()))?;
        *path = path.canonicalize()?;
        // Another file under the same name, as after a rotation, is only added to.
        let (found, committed) =
            (file.metadata()?, mark.and_then(|mark| serde_json::from_str::<(PathBuf, u64, u64)>(mark).ok()));
        if let Some((_, _, length)) =
            committed.filter(|(name, inode, length)| name == path && *inode == found.ino() && *length < found.len())
        {
            file.set_len(length)?;
        }
        path.parent().map_or(Ok(()), block::sync_folder)?;
        *slot = Some(file);
        Ok(())
    }

    fn collect(&mut self, records: &[Record]) -> Result {
        records.iter().try_for_each(|record| record.write_events(self))?;
        Ok(self.flush()?)
    }

    fn collect_snapshot(&mut self, events: &[u8]) -> Result {
        Ok(self.write_all(events)?)
    }

    fn commit(&mut self) -> Result<String> {
        self.flush()?;
        let Outlet::File(path, Some(file)) = &self.outlet else { return Ok(String::new()) };
        file.sync_data()?;
        Ok(serde_json::to_string(&(path, file.metadata()?.ino(), file.metadata()?.len()))?)
    }
}
