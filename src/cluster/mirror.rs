//! The serving proxy's side of a standby's copy: the journal as it is written, and the consumers' files.
//!
//! No commit waits for a standby. The lead's slots do, for a while, so that a standby which takes over
//! can read from them what its copy lacks.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use bytes::{BufMut, Bytes};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{Instant, MissedTickBehavior, timeout};

use super::Cluster;
use crate::journal::record::{Body, Heads, Record};
use crate::journal::{Cursor, Journal, Lineage};
use crate::net::Socket;
use crate::position::{Epoch, Index, Lsn};
use crate::wire::{self, FRAME_LENGTH_MAX};

/// The start-up parameter with which a standby logs in. Its value is the standby's address.
pub const PARAMETER: &str = "lockstep.standby";
/// The frames' tag, which is the version of these messages.
const VERSION: u8 = 1;
const BEAT_INTERVAL: Duration = Duration::from_millis(250);
/// A standby that is silent for this long is forgotten.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
pub enum Message {
    /// What the standby has.
    Hello {
        branch: String,
        first: Index,
        last: Index,
    },
    /// It keeps the records up to `last`. With `anew` it keeps none, and that is the journal's id.
    Welcome {
        lineage: Lineage,
        last: Index,
        anew: Option<String>,
    },
    /// Where the databases stand before the next record.
    Heads(Heads),
    /// Some changes of the next record.
    Block(Bytes),
    Record(Arc<Record>),
    /// Every file of [`companions`], with its content if that is new.
    Files(BTreeMap<PathBuf, Option<Bytes>>),
    /// How far the lead's log has been read for each database. Every commit up to there has been sent.
    Reached(Heads),
    /// All that there was when this round was asked for has been sent.
    Beat {
        round: u64,
    },
    /// The answer to that.
    Stored {
        round: u64,
        last: Index,
        reached: Heads,
    },
}

struct Copy {
    last: Index,
    reached: Heads,
    round: u64,
    heard_at: Instant,
    is_connected: bool,
}

/// How far the standbys have come.
#[derive(Default)]
pub struct Mirrors {
    copies: watch::Sender<BTreeMap<String, Copy>>,
    round: watch::Sender<u64>,
}

impl Message {
    pub fn put(&self, socket: &mut Socket) {
        wire::frame(&mut socket.output, VERSION, |out| {
            out.put_slice(&postcard::to_vec(self).expect("records and names always encode"))
        });
    }

    pub async fn take(socket: &mut Socket) -> anyhow::Result<Message> {
        match socket.frame(FRAME_LENGTH_MAX).await? {
            (VERSION, body) => Ok(postcard::from_bytes(&body)?),
            (other, _) => bail!("it mirrors by version {other}, and this release by version {VERSION}"),
        }
    }
}

/// The small files that go with the journal, by their paths in the data folder.
pub fn companions(data_dir: &Path) -> BTreeMap<PathBuf, Bytes> {
    let list = |folder: PathBuf| std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let all = list(data_dir.join("consumers")).flat_map(list).chain([data_dir.join("events")]);
    let read = |file: PathBuf| {
        let name = file.strip_prefix(data_dir).ok().filter(|name| is_companion(name))?;
        Some((name.into(), std::fs::read(&file).ok()?.into()))
    };
    all.filter_map(read).collect()
}

pub fn is_companion(name: &Path) -> bool {
    match name.to_str().unwrap_or_default().split('/').collect::<Vec<_>>().as_slice() {
        ["consumers", consumer, file] => {
            crate::config::Node::is_name(consumer) && (*file == "state" || file.ends_with(".resend"))
        }
        other => other == ["events"],
    }
}

impl Mirrors {
    /// How far a database's slot may go, so that every standby knows its copy to lack nothing before that.
    pub(super) fn everywhere(&self, database: &str, first_epoch: Epoch) -> Option<Lsn> {
        let copies = self.copies.borrow();
        let present = copies.values().filter(|copy| copy.heard_at.elapsed() < PATIENCE);
        present.map(|copy| copy.reached.get(database).map_or(Lsn(0), |reached| reached.lsn_since(first_epoch))).min()
    }

    /// The last record that a standby has, while it is mirroring.
    pub(super) fn last_of(&self, address: &str) -> Option<Index> {
        let copies = self.copies.borrow();
        copies.get(address).filter(|copy| copy.is_connected && copy.heard_at.elapsed() < PATIENCE).map(|copy| copy.last)
    }

    /// Waits until a standby has all that there is now. Says `false` if it has gone.
    pub(super) async fn catch_up(&self, address: &str) -> bool {
        self.round.send_modify(|round| *round += 1);
        let (round, mut copies) = (*self.round.borrow(), self.copies.subscribe());
        let _ = copies
            .wait_for(|copies| copies.get(address).is_none_or(|copy| copy.round >= round || !copy.is_connected))
            .await;
        self.last_of(address).is_some()
    }
}

impl Cluster {
    /// Feeds a standby that has logged in, until either of the two goes.
    pub async fn mirror(&self, address: &str, socket: &mut Socket) {
        let (Some(office), copies) = (&self.office, &self.commits.mirrors.copies) else { return };
        let mut heard_at = None;
        let outcome = tokio::select! {
            outcome = self.feed_standby(address, socket, &mut heard_at) => outcome,
            () = self.resigned.cancelled() => Ok(()),
        };
        if let Some(error) = outcome.err().filter(|_| office.lease.is_held()) {
            tracing::info!("the standby {address} has stopped mirroring: {error:#}");
        }
        copies.send_modify(|copies| {
            copies.retain(|_, copy| copy.heard_at.elapsed() < PATIENCE);
            // It may have a new connection by now.
            copies
                .get_mut(address)
                .filter(|copy| Some(copy.heard_at) == heard_at)
                .into_iter()
                .for_each(|copy| copy.is_connected = false);
        });
    }

    async fn feed_standby(
        &self,
        address: &str,
        socket: &mut Socket,
        heard_at: &mut Option<Instant>,
    ) -> anyhow::Result<()> {
        let (journal, mirrors) = (&self.commits.journal, &self.commits.mirrors);
        let mut cursor = timeout(PATIENCE, welcome(journal, socket)).await??;
        let (mut rounds, mut beats) = (mirrors.round.subscribe(), tokio::time::interval(BEAT_INTERVAL));
        beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        // Files wait for the records that they speak of, but for the first: a copy must never be without them.
        let (mut sent, mut done) = (BTreeMap::new(), 0);
        let mut due = Some((0, 0, companions(&self.config.data_dir), Heads::new()));
        loop {
            if let Some((_, round, files, reached)) = due.take_if(|(index, ..)| *index <= cursor.index()) {
                let news = files
                    .iter()
                    .map(|(name, content)| (name.clone(), (sent.get(name) != Some(content)).then(|| content.clone())));
                Message::Files(news.collect()).put(socket);
                if let (last, heads) = journal.heads()
                    && last == cursor.index()
                {
                    Message::Heads(heads).put(socket);
                }
                (sent, done) = (files, round);
                Message::Reached(reached).put(socket);
                Message::Beat { round }.put(socket);
            }
            flush(socket).await?;
            tokio::select! {
                biased;
                message = Message::take(socket) => {
                    let Message::Stored { round, last, reached } = message? else { bail!("it sent a message out of place") };
                    let copy = Copy { last, reached, round, heard_at: *heard_at.insert(Instant::now()), is_connected: true };
                    mirrors.copies.send_modify(|copies| _ = copies.insert(address.into(), copy));
                }
                () = async { tokio::select! { _ = beats.tick() => {}, _ = rounds.changed() => {} } } => {
                    if due.is_some() {
                        Message::Beat { round: done }.put(socket);
                    }
                    due.get_or_insert_with(|| {
                        let (round, files) = (*rounds.borrow(), companions(&self.config.data_dir));
                        let reached = self.current_lead().map(|lead| lead.reached()).unwrap_or_default();
                        (journal.last(), round, files, reached)
                    });
                }
                () = cursor.ready() => for record in cursor.read().await? {
                    send_record(journal, record, socket).await?;
                },
            }
        }
    }
}

/// Agrees with a standby on what it keeps, and gives a cursor after that.
async fn welcome(journal: &Arc<Journal>, socket: &mut Socket) -> anyhow::Result<Cursor> {
    let Message::Hello { branch, first, last } = Message::take(socket).await? else {
        bail!("it did not say what it has")
    };
    let kept = journal.lineage.shared(&branch, last).filter(|&kept| kept >= first);
    let cursor = Cursor::after(journal, kept.unwrap_or(0));
    let anew = (Some(cursor.index()) != kept).then(|| journal.id.clone());
    let cursor = if anew.is_some() { Cursor::after(journal, 0) } else { cursor };
    Message::Welcome { lineage: journal.lineage.clone(), last: cursor.index(), anew }.put(socket);
    Ok(cursor)
}

async fn send_record(journal: &Journal, record: Arc<Record>, socket: &mut Socket) -> anyhow::Result<()> {
    if let Some(heads) = journal.heads_before(record.index)? {
        Message::Heads(heads).put(socket);
    }
    if let Body::Bulk(_) = record.body {
        let mut changes = journal.changes(&record)?;
        while let Some(block) = changes.take_block()? {
            Message::Block(block).put(socket);
            flush(socket).await?;
        }
    }
    Message::Record(record).put(socket);
    Ok(())
}

async fn flush(socket: &mut Socket) -> anyhow::Result<()> {
    Ok(timeout(PATIENCE, socket.flush()).await.context("it does not read")??)
}
