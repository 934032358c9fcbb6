//! Notices a node that is dead, frozen, cut off or unable to write.
//!
//! Silence is judged on a query that needs no disk, so a node that is only busy stays in. Time is
//! counted in the proxy's own ticks, so a stall of the proxy is not blamed on the node.

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::{MissedTickBehavior, sleep, timeout};

use crate::node::{Connection, Error, HOME, Lazy, Node, Result, slots};
use crate::wire::backend::code;

const TICK: Duration = Duration::from_millis(50);
const PING_INTERVAL: Duration = Duration::from_millis(200);
const WRITE_INTERVAL: Duration = Duration::from_secs(1);
/// A write may take this many times as long as a ping before the node counts as unwritable.
const WRITE_PATIENCE: u32 = 10;
/// Needs new blocks beside the tables, in a file that backups skip, and a flush of the log.
const WRITE: &str = "DO $$ BEGIN
    IF (SELECT setting::boolean FROM pg_file_settings WHERE name = 'default_transaction_read_only' AND applied) THEN
      RAISE read_only_sql_transaction USING MESSAGE = 'default_transaction_read_only is on';
    END IF;
    EXECUTE format('COPY (SELECT repeat(''x'', 32768)) TO %1$L; COPY (SELECT WHERE false) TO %1$L',
                   current_setting('data_directory') || '/base/pgsql_tmp_lockstep');
    PERFORM pg_logical_emit_message(true, 'lockstep', '');
  END $$";

/// Runs `work` until the proxy has been awake for `limit`.
pub async fn within<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    let awake = async {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        for _ in 0..=limit.as_millis().div_ceil(TICK.as_millis()) {
            ticks.tick().await;
        }
    };
    tokio::select! {
        biased;
        outcome = work => outcome,
        () = awake => Err(std::io::Error::new(std::io::ErrorKind::TimedOut, format!("no answer for {limit:?}")).into()),
    }
}

/// The connection that holds a node for this proxy.
pub struct Hold {
    pub connection: Connection,
    /// When the server started.
    pub server_start: String,
    pub major_version: u32,
}

impl Hold {
    /// Gives `None` if another proxy holds the node.
    pub async fn take(node: &Node) -> Result<Option<Hold>> {
        let mut connection = node.connect(HOME).await?;
        let server_start = server_start(&mut connection).await?;
        let major_version = connection.major_version().await?;
        Ok(slots::lock(&mut connection).await?.then_some(Hold { connection, server_start, major_version }))
    }

    pub async fn require(node: &Node) -> Result<Hold> {
        Hold::take(node).await?.ok_or_else(|| Error::Unfit("another proxy is using it".into()))
    }

    /// Watches the node, and ends with what is wrong once something is.
    pub async fn watch(mut self, node: &Node, limit: impl Fn() -> Duration) -> Result<Infallible> {
        let pings = async {
            loop {
                // Listening between pings shows a closed connection at once.
                let closed = timeout(PING_INTERVAL, self.connection.socket.fill()).await.is_ok();
                within(limit(), self.ping(node, closed)).await?;
            }
        };
        let writes = async {
            let home = Lazy::new(node, HOME);
            loop {
                sleep(WRITE_INTERVAL).await;
                write(&home, limit()).await?;
            }
        };
        tokio::select! {
            failure = pings => failure,
            failure = writes => failure,
        }
    }

    async fn ping(&mut self, node: &Node, closed: bool) -> Result<()> {
        if !closed && self.connection.script("").await.is_ok() {
            return Ok(());
        }
        // Someone may only have ended this one connection.
        let again = Hold::require(node).await?;
        if again.server_start != self.server_start {
            return Err(Error::Unfit("it has restarted".into()));
        }
        *self = again;
        Ok(())
    }
}

pub async fn server_start(connection: &mut Connection) -> Result<String> {
    Ok(connection.row("SELECT pg_postmaster_start_time()", &[]).await?.text(0).into())
}

/// Fails if the node cannot write.
pub async fn write(home: &Lazy, limit: Duration) -> Result<()> {
    match within(limit * WRITE_PATIENCE, home.query(WRITE, &[])).await {
        Err(Error::Server(report))
            if report.has_code(code::QUERY_CANCELED) || report.has_code(code::TOO_MANY_CONNECTIONS) =>
        {
            Ok(())
        }
        Err(Error::Server(report)) if !report.is_fatal() => Err(Error::Unfit(format!("it cannot write: {report}"))),
        outcome => outcome.map(drop),
    }
}
