//! A standby's side of the mirror. It writes its files without yielding, so its future can be
//! dropped at any point, and leaves a journal that is whole up to some record.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use tokio::time::timeout;

use super::mirror::{self, Message};
use super::standby::Term;
use crate::config::{self, Etcd};
use crate::journal::block;
use crate::journal::record::Body;
use crate::net::Socket;
use crate::node::{Access, Connection, HOME, Node};

/// The serving proxy sends something several times a second.
const PATIENCE: Duration = Duration::from_secs(2);

/// Logs in to the proxy at `address`, as the standby `own`.
pub async fn connect(access: &Arc<Access>, address: &str, own: &str) -> anyhow::Result<Connection> {
    let (host, port) = Etcd::split(address).context("its address cannot be used")?;
    let proxy = Node::new(&config::Node { name: address.into(), host, port, weight: 0 }, access);
    let login = timeout(PATIENCE, proxy.connect_with(HOME, &[(mirror::PARAMETER, own)])).await;
    login.context("it does not answer")?.map_err(|error| anyhow::anyhow!("{error}"))
}

/// Copies until the connection ends. `on_beat` is called each time that all which came is on the disk.
pub async fn copy(
    socket: &mut Socket,
    Term { folder, journal, reached, .. }: &mut Term,
    on_beat: impl Fn(),
) -> anyhow::Result<std::convert::Infallible> {
    Message::Hello { branch: journal.lineage.branch.clone(), first: journal.first(), last: journal.last() }.put(socket);
    let Message::Welcome { lineage, last, anew } = next(socket).await? else { bail!("it sent a message out of place") };
    // A member list is of no use without the whole journal, and would pass this copy off as that.
    folder.forget()?;
    if anew.is_some() || lineage.branch != journal.lineage.branch {
        reached.clear();
    }
    match anew {
        Some(id) => journal.reset(id, last + 1)?,
        None if lineage.branch != journal.lineage.branch => journal.truncate(last)?,
        None => {}
    }
    journal.relabel(lineage.copied())?;

    let mut spool = journal.spool();
    loop {
        match next(socket).await? {
            Message::Heads(heads) if heads == journal.heads().1 => {}
            Message::Heads(heads) => journal.rebase(heads)?,
            Message::Block(changes) => spool.push_block(&changes),
            Message::Record(record) => {
                ensure!(record.index == journal.last() + 1, "it sent record {} after {}", record.index, journal.last());
                if let Body::Inline(changes) = &record.body {
                    spool.push_block(changes);
                }
                journal.append(Arc::unwrap_or_clone(record), std::mem::replace(&mut spool, journal.spool()))?;
            }
            Message::Files(files) => put_files(folder.path(), files)?,
            Message::Reached(heads) if heads.is_empty() => {}
            Message::Reached(heads) => *reached = heads,
            Message::Beat { round } => {
                let last = journal.flush();
                Message::Stored { round, last, reached: reached.clone() }.put(socket);
                socket.flush().await?;
                journal.maintain(last)?;
                on_beat();
            }
            Message::Hello { .. } | Message::Welcome { .. } | Message::Stored { .. } => {
                bail!("it sent a message out of place")
            }
        }
    }
}

async fn next(socket: &mut Socket) -> anyhow::Result<Message> {
    loop {
        let before = socket.input.len();
        match timeout(PATIENCE, Message::take(socket)).await {
            Ok(message) => return message,
            Err(_) => ensure!(socket.input.len() > before, "it has gone silent"),
        }
    }
}

fn put_files(data_dir: &Path, files: std::collections::BTreeMap<PathBuf, Option<Bytes>>) -> anyhow::Result<()> {
    for (name, content) in files.iter().filter_map(|(name, content)| Some((name, content.as_ref()?))) {
        ensure!(mirror::is_companion(name), "it sent the file {}", name.display());
        let file = data_dir.join(name);
        file.parent().map_or(Ok(()), |folder| DirBuilder::new().recursive(true).mode(0o700).create(folder))?;
        block::replace(&file, |mut draft| std::io::Write::write_all(&mut draft, content))?;
    }
    let mut gone = mirror::companions(data_dir).into_keys().filter(|name| !files.contains_key(name));
    Ok(gone.try_for_each(|name| fs::remove_file(data_dir.join(name)))?)
}
