//! Changes for a caller on the admin port, who keeps its own position.

use std::io::{self, BufWriter, Write};
use std::str::FromStr;
use std::sync::Arc;

use anyhow::bail;
use bytes::Bytes;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, mpsc};

use super::filter::{self, Filter};
use super::live::Live;
use super::snapshot::{OnLead, Request, Taken};
use super::{Result, event, service, worker};
use crate::cluster::{Cluster, CommandError};

use crate::journal::{self, Place};
use crate::position::{Index, Position};

const STREAMS_MAX: usize = 64;
/// A caller that does not read holds this many pieces.
const PIECES_MAX: usize = 4;
const RESEND: &str = "Start again with from=snapshot";

static STREAMS: Semaphore = Semaphore::const_new(STREAMS_MAX);

#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum Start {
    #[default]
    Now,
    Earliest,
    Snapshot,
    After(Position),
}

/// Pieces of JSON Lines. An error is a last line `{"error": …}`.
pub(crate) type Pieces = mpsc::Receiver<Bytes>;

struct Channel(mpsc::Sender<Bytes>);

impl FromStr for Start {
    type Err = CommandError;

    fn from_str(text: &str) -> Result<Start, CommandError> {
        match text {
            "now" => Ok(Start::Now),
            "earliest" => Ok(Start::Earliest),
            "snapshot" => Ok(Start::Snapshot),
            _ => text
                .parse()
                .map(Start::After)
                .map_err(|error| CommandError::Invalid(format!("{error}, nor one of now, earliest and snapshot"))),
        }
    }
}

impl Write for Channel {
    fn write(&mut self, piece: &[u8]) -> io::Result<usize> {
        self.0
            .blocking_send(Bytes::copy_from_slice(piece))
            .map(|()| piece.len())
            .map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn conflict(error: impl Into<anyhow::Error>) -> CommandError {
    CommandError::Conflict(format!("{:#}", error.into()))
}

/// Fails for a database or a table that is not there.
pub(super) async fn check_names(
    cluster: &Cluster,
    database: Option<&str>,
    tables: &[String],
) -> Result<(), CommandError> {
    let Some(database) = database else {
        return if tables.is_empty() {
            Ok(())
        } else {
            Err(CommandError::Invalid("say which database the tables are in".into()))
        };
    };
    cluster.require_database(database)?;
    let existing = if tables.is_empty() { Vec::new() } else { cluster.tables(database).await? };
    match tables.iter().find(|pattern| !existing.iter().any(|name| filter::matches(pattern, name))) {
        None => Ok(()),
        Some(unknown) => Err(CommandError::NotFound(format!(
            "\"{database}\" has no table \"{unknown}\" with rows of its own: write SCHEMA.TABLE without quotes, and name partitions as PREFIX*"
        ))),
    }
}

fn spawn(produce: impl FnOnce(&mut BufWriter<Channel>) -> Result + Send + 'static) -> Result<Pieces, CommandError> {
    let seat = STREAMS
        .try_acquire()
        .map_err(|_| CommandError::Conflict(format!("{STREAMS_MAX} streams of changes are open already")))?;
    let (sender, pieces) = mpsc::channel(PIECES_MAX);
    let run = move || {
        let (mut out, _seat) = (BufWriter::with_capacity(64 * 1024, Channel(sender)), seat);
        if let Err(error) = produce(&mut out) {
            let _ = writeln!(out, "{}", serde_json::json!({ "error": format!("{error:#}") }));
        }
    };
    service::spawn_thread(run).map(|_| pieces).map_err(conflict)
}

/// A snapshot by itself, and the index that it stands at.
pub(crate) async fn snapshot(cluster: &Arc<Cluster>, request: Request) -> Result<(Index, Pieces), CommandError> {
    cluster.require_database(&request.database)?;
    let taken = Box::new(OnLead::take(cluster, request).await.map_err(conflict)?);
    Ok((taken.index(), spawn(move |out| taken.write(out))?))
}

pub(crate) async fn changes(
    cluster: Arc<Cluster>,
    database: Option<String>,
    tables: Vec<String>,
    start: Start,
    follows: bool,
) -> Result<Pieces, CommandError> {
    check_names(&cluster, database.as_deref(), &tables).await?;
    if cluster.commits.flushed() == 0 {
        cluster.commits.journaled(cluster.commits.journal.flushed()).await;
    }
    let (folder, only) = (cluster.commits.journal.folder().to_owned(), database.clone());
    let (mut index, taken) = match (start, database.clone()) {
        (Start::Now, _) => (cluster.commits.flushed(), None),
        (Start::Earliest, _) => (journal::start(&folder).map_err(conflict)?.0, None),
        (Start::Snapshot, None) => {
            return Err(CommandError::Invalid("a snapshot is of one database: say which".into()));
        }
        (Start::Snapshot, Some(database)) => {
            let taken =
                OnLead::take(&cluster, Request { database, tables: [tables.clone(), Vec::new()], resets: false })
                    .await
                    .map_err(conflict)?;
            (taken.index(), Some(Box::new(taken)))
        }
        (Start::After(position), _) => {
            let folder = folder.clone();
            match tokio::task::spawn_blocking(move || journal::locate(&folder, position, only.as_deref()))
                .await
                .map_err(conflict)?
                .map_err(conflict)?
            {
                Place::After(index) => (index, None),
                Place::Trimmed => {
                    return Err(CommandError::Gone(format!(
                        "there is a gap: the journal no longer holds what follows {position}. {RESEND}"
                    )));
                }
                Place::Unknown => {
                    return Err(CommandError::NotFound(format!(
                        "no commit of this cluster has the position {position}"
                    )));
                }
            }
        }
    };
    let last = if follows { Index::MAX } else { cluster.commits.flushed() };
    let filter = Filter { databases: database.into_iter().collect(), tables, ..Filter::default() };
    let mut live = Live::new(cluster, Handle::current());
    spawn(move |out| {
        let mut heads = journal::heads_after(&folder, index)?.1;
        taken.map_or(Ok(()), |taken| taken.write(out))?;
        while index < last && !out.get_ref().0.is_closed() {
            out.flush()?;
            let records = live.read(index).map_err(|error| match error {
                journal::Error::Trimmed(_) => anyhow::anyhow!("there is a gap: {error}. {RESEND}"),
                error => error.into(),
            })?;
            for record in records.iter().filter(|record| record.is_commit() && record.index <= last) {
                if !worker::continues(&mut heads, record) && filter.wants_database(&record.database) {
                    bail!(
                        "there is a gap: the history of \"{}\" goes on from {}. {RESEND}",
                        record.database,
                        record.previous
                    );
                }
                event::write_commit(record, &folder, &filter, out)?;
            }
            index = records.last().map_or(index, |record| record.index);
        }
        Ok(())
    })
}
