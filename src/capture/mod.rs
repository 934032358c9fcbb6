//! From the lead to the journal: reads one database's slot, and turns what comes into commits.
//!
//! A stream can be dropped at any point. What it had not confirmed comes again on the next one.

mod assemble;
mod note;
mod sequences;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub use assemble::{Assembler, Commit};
use bytes::{Buf, BufMut};
pub use sequences::Sequences;

use crate::journal::Journal;
use crate::node::{Connection, Error, Lazy, Node, Result, slots};
use crate::position::Lsn;
use crate::sql;
use crate::wire::backend::Report;
use crate::wire::{self, FRAME_LENGTH_MAX, Fields, Header, frontend};

/// A transaction with more changes than this is streamed while it is open, in pieces of this size,
/// so other commits never wait behind more than one piece.
const DECODING_MEMORY: &str = "2MB";
const ASK_INTERVAL: Duration = Duration::from_micros(200);
/// The sender writes each row by itself, which costs it more than making the row cost the lead.
/// While a large transaction pours in, the stream is left unread for this long at a time, so that
/// the rows pile up behind the connection's narrow window, and travel in full packets.
const BULK_REST: Duration = Duration::from_millis(10);
/// A read of this much shows that more has piled up.
const BACKLOG_LENGTH: usize = 4096;
/// XLogData starts with a tag, two offsets and a time.
const DATA_HEADER_LENGTH: usize = 25;

const ABORTED: &str =
    "SELECT xid FROM unnest($1::bigint[]) xid, CAST(pg_snapshot_xmax(pg_current_snapshot())::text AS bigint) latest
    WHERE pg_xact_status((latest + ((xid - latest) << 32 >> 32))::text::xid8) = 'aborted'";

pub enum Event {
    Commit(Box<Commit>),
    /// Every commit up to here has been delivered.
    Reached(Lsn),
}

/// When the changes of a large transaction are sent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Delivery {
    /// While it is still open.
    Early,
    /// At its commit, and so never if it rolls back.
    Late,
}

pub struct Stream {
    connection: Connection,
    assembler: Assembler,
    /// For the questions that the stream leaves open.
    aside: Lazy,
    confirmed: Lsn,
    asked_at: Instant,
    rests_until: Option<Instant>,
    last_read: usize,
    /// How far the node's log had been flushed when the stream opened.
    pub opened_at: Lsn,
}

impl Stream {
    pub async fn open(node: &Node, database: &str, journal: &Arc<Journal>, delivery: Delivery) -> Result<Stream> {
        let settings = [("replication", "database"), ("logical_decoding_work_mem", DECODING_MEMORY)];
        let mut patience = slots::Patience::default();
        loop {
            let mut connection = node.connect_with(database, &settings).await?;
            let rows = connection.script(&format!("SELECT {}, pg_current_wal_flush_lsn()", slots::NAME)).await?;
            let row = rows.first().ok_or(wire::Malformed("no slot name"))?;
            let streaming = delivery == Delivery::Early;
            let options =
                format!("proto_version '2', streaming '{streaming}', messages 'true', publication_names 'lockstep'");
            frontend::query(
                &mut connection.socket.output,
                format!("START_REPLICATION SLOT {} LOGICAL 0/0 ({options})", row.text(0)),
            );
            match connection.socket.frame(FRAME_LENGTH_MAX).await? {
                (b'E', body) => patience.wait_for_slot(Error::Server(Report::from_body(&body))).await?,
                _ => {
                    return Ok(Stream {
                        connection,
                        assembler: Assembler::new(journal.clone()),
                        aside: Lazy::new(node, database),
                        confirmed: Lsn(0),
                        asked_at: Instant::now(),
                        rests_until: None,
                        last_read: 0,
                        opened_at: row.parse(1)?,
                    });
                }
            }
        }
    }

    /// The next event among the bytes that have arrived. It waits only where it has to ask the lead.
    pub async fn event(&mut self) -> Result<Option<Event>> {
        let input = &mut self.connection.socket.input;
        while let Some(header) = Header::peek(input)?.filter(|header| header.length <= input.len()) {
            if let [b'w', data @ ..] = &input[wire::HEADER_LENGTH..header.length]
                && let Some((xid, doubts)) =
                    data.get(DATA_HEADER_LENGTH - 1..).and_then(|message| self.assembler.doubts(message))
            {
                let rows = Box::pin(self.aside.query(ABORTED, &[&sql::array(&doubts)])).await?;
                self.assembler.resolve(xid, &rows.iter().map(|row| row.parse(0)).collect::<Result<Vec<_>>>()?);
                continue;
            }
            let mut body = input.split_to(header.length).freeze();
            body.advance(wire::HEADER_LENGTH);
            match (header.tag, body.first()) {
                (b'd', Some(b'w')) if body.len() > DATA_HEADER_LENGTH => {
                    if let Some(commit) = self.assembler.handle(body.split_off(DATA_HEADER_LENGTH))? {
                        return Ok(Some(Event::Commit(Box::new(commit))));
                    }
                }
                // A keepalive in the middle of a transaction can name that transaction's own end.
                (b'd', Some(b'k')) if !self.assembler.is_busy() => {
                    return Ok(Some(Event::Reached(Lsn(Fields(&body[1..]).u64()?))));
                }
                (b'E', _) => return Err(Error::Server(Report::from_body(&body))),
                _ => {}
            }
        }
        Ok(None)
    }

    /// The transaction whose changes are coming just now, and how.
    pub fn current(&self) -> Option<(u32, Delivery)> {
        self.assembler.current.map(|(xid, is_piece)| (xid, if is_piece { Delivery::Early } else { Delivery::Late }))
    }

    pub fn has_large_transaction(&self) -> bool {
        self.assembler.has_large_transaction()
    }

    /// Waits for more bytes.
    pub async fn fill(&mut self) -> Result<()> {
        if std::mem::take(&mut self.assembler.has_poured) && self.last_read < BACKLOG_LENGTH {
            self.rests_until = Some(Instant::now() + BULK_REST);
        }
        if let Some(end) = self.rests_until {
            tokio::time::sleep_until(end.into()).await;
            self.rests_until = None;
        }
        let (before, socket) = (self.connection.socket.input.len(), &mut self.connection.socket);
        socket.fill().await?;
        self.last_read = socket.input.len() - before;
        Ok(())
    }

    /// Waits for more bytes, and sees to it that an [`Event::Reached`] is soon among them.
    pub async fn fill_asking(&mut self) -> Result<()> {
        if self.asked_at.elapsed() < ASK_INTERVAL
            && let Ok(filled) = tokio::time::timeout(ASK_INTERVAL, self.fill()).await
        {
            return filled;
        }
        self.asked_at = Instant::now();
        self.confirm(self.confirmed);
        self.fill().await
    }

    /// Lets the slot forget everything up to `lsn`, and asks for an [`Event::Reached`].
    pub fn confirm(&mut self, lsn: Lsn) {
        self.confirmed = lsn;
        wire::frame(&mut self.connection.socket.output, b'd', |out| {
            out.put_u8(b'r');
            // Claiming to have received everything stops a keepalive after every flush of the log.
            for lsn in [u64::MAX >> 1, self.confirmed.0, self.confirmed.0, 0] {
                out.put_u64(lsn);
            }
            out.put_u8(1);
        });
    }
}
