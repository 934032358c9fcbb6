//! Checks what a node committed as the lead against what the journal has of that time.
//!
//! The slot is never confirmed past the node's stored position. So either that position is the
//! journal's last, or the slot still holds that commit. If neither is so, the node was rewound.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::try_join_all;

use crate::apply::{self, Error};
use crate::capture::{Delivery, Event, Stream};
use crate::journal::record::Heads;
use crate::journal::{Cursor, Journal};
use crate::node::progress::Progress;
use crate::node::{self, Node};
use crate::position::Position;

/// Fails if the node lacks a commit of its own tenure. If that tenure is over, it also fails if
/// the node has a commit that the journal never got. `heads` is how far the current tenure is known to have come.
pub async fn audit(
    node: &Node,
    stored: &BTreeMap<String, Progress>,
    journal: &Arc<Journal>,
    (current_tenure, heads): (&str, Heads),
) -> Result<(), Error> {
    let Some(led) = stored.values().find(|progress| !progress.tenure.is_empty()) else { return Ok(()) };
    let is_over = led.tenure != current_tenure;
    let last = if is_over { last_of_tenure(stored, led, journal).await? } else { heads };
    let checks = stored.iter().filter(|(_, progress)| !progress.tenure.is_empty()).map(async |(database, progress)| {
        let Some(&last) = last.get(database) else { return Ok(()) };
        let last = last.max(progress.position);
        if last == progress.position && !is_over {
            // Opening the stream shows that the slot is still there.
            return Ok(Stream::open(node, database, journal, Delivery::Early).await.map(drop)?);
        }
        let own = format!("its database \"{database}\"");
        match read_slot(node, database, journal, last, led, is_over).await {
            Ok((false, _)) if last > progress.position => {
                Err(format!("{own} lacks commits that it once had, up to {last}: it was restored or rewound"))
            }
            Ok((_, extra @ 1..)) if is_over => {
                Err(format!("{own} has {extra} commits that were never acknowledged and that no other node has"))
            }
            Ok(_) => Ok(()),
            Err(error) if error.is_disconnect() => return Err(error.into()),
            Err(error) => Err(format!("it has led, and what it committed in \"{database}\" cannot be read: {error}")),
        }
        .map_err(Error::Diverged)
    });
    try_join_all(checks).await.map(drop)
}

/// Each database's position at the end of a tenure that is over.
async fn last_of_tenure(
    stored: &BTreeMap<String, Progress>,
    led: &Progress,
    journal: &Arc<Journal>,
) -> Result<Heads, Error> {
    let mut last: Heads = stored.iter().map(|(database, progress)| (database.clone(), progress.position)).collect();
    let (mut cursor, end) = (Cursor::after(journal, apply::floor(stored.values(), journal)), journal.last());
    while cursor.index() < end {
        for record in cursor.read().await? {
            if record.tenure == led.tenure {
                last.entry(record.database.clone()).and_modify(|position| *position = record.position.max(*position));
            } else if record.position.epoch >= led.tenure_epoch {
                return Ok(last);
            }
        }
    }
    Ok(last)
}

/// Whether the slot holds the commit at `last`, and, if they are to be counted, how many with changes follow it.
async fn read_slot(
    node: &Node,
    database: &str,
    journal: &Arc<Journal>,
    last: Position,
    led: &Progress,
    counts: bool,
) -> node::Result<(bool, usize)> {
    let known = last.lsn_since(led.tenure_epoch);
    let mut stream = Stream::open(node, database, journal, Delivery::Early).await?;
    let (mut found, mut extra) = (false, 0);
    loop {
        match stream.event().await? {
            // A sequence that is further on than the cluster's does no harm.
            Some(Event::Commit(commit)) if commit.end > known => extra += usize::from(!commit.spool.is_empty()),
            Some(Event::Commit(commit)) if commit.end == known && !counts => return Ok((true, 0)),
            Some(Event::Commit(commit)) => found |= commit.end == known,
            Some(Event::Reached(lsn)) if lsn >= stream.opened_at => return Ok((found, extra)),
            Some(Event::Reached(_)) => {}
            None => stream.fill_asking().await?,
        }
    }
}
