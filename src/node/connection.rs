//! The proxy's own queries. Parameters and results are text.

use std::str::FromStr;

use bytes::Bytes;
use tokio::sync::Mutex;

use super::{Error, Node, Result};
use crate::net::Socket;
use crate::wire::backend::{self, Report};
use crate::wire::{self, FRAME_LENGTH_MAX, Fields, Malformed, frontend};

const UNEXPECTED: Malformed = Malformed("a result of the wrong shape");

/// A connection of the proxy's own. After a dropped future it must not be used again.
pub struct Connection {
    pub socket: Socket,
}

/// The replies that the proxy acts on.
pub enum Reply {
    Row(Row),
    /// A statement is done, and touched this many rows.
    Complete(u64),
    CopyData(Bytes),
    Ready,
}

/// One row of a result.
pub struct Row(Vec<Option<String>>);

impl Row {
    pub fn optional(&self, column: usize) -> Option<&str> {
        self.0.get(column)?.as_deref()
    }

    /// A column's text, which is empty for NULL.
    pub fn text(&self, column: usize) -> &str {
        self.optional(column).unwrap_or_default()
    }

    pub fn is_true(&self, column: usize) -> bool {
        self.text(column) == "t"
    }

    pub fn parse<T: FromStr>(&self, column: usize) -> Result<T> {
        self.text(column).parse().map_err(|_| UNEXPECTED.into())
    }
}

impl Connection {
    pub fn new(socket: Socket) -> Connection {
        Connection { socket }
    }

    /// Sends what is queued, and waits for the next reply. An ErrorResponse is an error.
    pub async fn reply(&mut self) -> Result<Reply> {
        loop {
            let (tag, body) = self.socket.frame(FRAME_LENGTH_MAX).await?;
            return Ok(match tag {
                b'D' => {
                    let values = backend::data_row(&body)?
                        .into_iter()
                        .map(|value| value.map(|text| wire::utf8(text).map(String::from)).transpose());
                    Reply::Row(Row(values.collect::<Result<_, _>>()?))
                }
                b'C' => Reply::Complete(
                    Fields(&body).str()?.rsplit(' ').next().and_then(|count| count.parse().ok()).unwrap_or(0),
                ),
                b'd' => Reply::CopyData(body),
                b'Z' => Reply::Ready,
                b'E' => return Err(Error::Server(Report::from_body(&body))),
                _ => continue,
            });
        }
    }

    /// Reads up to ReadyForQuery, so that the connection is usable even after an error.
    pub async fn finish(&mut self) -> Result<Vec<Row>> {
        let mut outcome = Ok(Vec::new());
        loop {
            match (self.reply().await, &mut outcome) {
                (Ok(Reply::Ready), _) => return outcome,
                (Ok(Reply::Row(row)), Ok(rows)) => rows.push(row),
                (Ok(_), _) => {}
                (Err(Error::Server(report)), _) if !report.is_fatal() => outcome = Err(Error::Server(report)),
                (Err(error), _) => return Err(error),
            }
        }
    }

    /// Runs statements without parameters, as one transaction.
    pub async fn script(&mut self, sql: &str) -> Result<Vec<Row>> {
        frontend::query(&mut self.socket.output, sql);
        self.finish().await
    }

    /// Queues one statement without waiting for it.
    pub fn send(&mut self, sql: &str, parameters: &[&str]) {
        frontend::parse(&mut self.socket.output, "", sql);
        frontend::run(&mut self.socket.output, "", "", parameters.iter().map(Some));
    }

    pub async fn query(&mut self, sql: &str, parameters: &[&str]) -> Result<Vec<Row>> {
        self.send(sql, parameters);
        frontend::sync(&mut self.socket.output);
        self.finish().await
    }

    /// Runs a query that gives a row.
    pub async fn row(&mut self, sql: &str, parameters: &[&str]) -> Result<Row> {
        Ok(self.query(sql, parameters).await?.pop().ok_or(UNEXPECTED)?)
    }

    pub async fn major_version(&mut self) -> Result<u32> {
        self.row("SELECT current_setting('server_version_num')::int / 10000", &[]).await?.parse(0)
    }

    /// The first column of a query.
    pub async fn column(&mut self, sql: &str, parameters: &[&str]) -> Result<Vec<String>> {
        Ok(self.query(sql, parameters).await?.iter().map(|row| row.text(0).to_owned()).collect())
    }
}

/// Says goodbye if the socket takes it at once, which keeps the server's log free of complaints.
impl Drop for Connection {
    fn drop(&mut self) {
        if self.socket.output.is_empty() {
            frontend::terminate(&mut self.socket.output);
            let _ = self.socket.poll_flush(&mut std::task::Context::from_waker(std::task::Waker::noop()));
        }
    }
}

/// A shared connection that opens when it is needed, for queries that can safely run twice.
/// Its futures can be dropped at any point.
pub struct Lazy {
    node: Node,
    database: String,
    connection: Mutex<Option<Connection>>,
}

impl Lazy {
    pub fn new(node: &Node, database: &str) -> Lazy {
        Lazy { node: node.clone(), database: database.into(), connection: Mutex::new(None) }
    }

    /// One that begins with a connection which is open already.
    pub fn with(node: &Node, database: &str, connection: Connection) -> Lazy {
        Lazy { connection: Mutex::new(Some(connection)), ..Lazy::new(node, database) }
    }

    pub async fn query(&self, sql: &str, parameters: &[&str]) -> Result<Vec<Row>> {
        let mut slot = self.connection.lock().await;
        loop {
            let reused = slot.is_some();
            let mut connection = match slot.take() {
                Some(connection) => connection,
                None => self.node.connect(&self.database).await?,
            };
            match connection.query(sql, parameters).await {
                Err(error) if error.is_disconnect() && reused => {}
                Err(error) if error.is_disconnect() => return Err(error),
                outcome => {
                    *slot = Some(connection);
                    return outcome;
                }
            }
        }
    }

    pub fn node(&self) -> &Node {
        &self.node
    }

    /// Closes the connection, unless a query is using it.
    pub fn close(&self) {
        if let Ok(mut slot) = self.connection.try_lock() {
            *slot = None;
        }
    }
}
