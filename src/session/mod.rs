//! Clients: accepting them, logging them in, and relaying for each.

pub mod console;
mod drawing;
mod driver;
mod link;
mod login;
mod placing;
mod recovery;
mod registry;
mod relay;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use arc_swap::ArcSwapOption;
use metrics::{Counter, Gauge};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use strum::IntoEnumIterator;
use tokio::net::{TcpListener, UnixListener};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::cluster::Cluster;
use crate::config::{Config, PoolMode};
use crate::ids::Counters;
use crate::net::{self, ServerTls};
use console::Console;
use login::Incoming;
pub use registry::ClientStatus;
use relay::Reason;

/// A listener pauses this long when it runs out of file descriptors or the like.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const BACKLOG: u32 = 4096;
/// File descriptors that clients must leave for the journal and the nodes.
const RESERVED_DESCRIPTORS: u64 = 512;

/// What all sessions share.
pub struct Server {
    cluster: Arc<Cluster>,
    counters: Arc<Counters>,
    pub tls: ArcSwapOption<ServerTls>,
    pub registry: registry::Registry,
    /// Makes the salts of users who do not exist.
    mock_secret: Vec<u8>,
    /// Tells sessions that the proxy is stopping.
    stopping: CancellationToken,
    sessions: TaskTracker,
    clients_max: usize,
    /// Counts the transactions that stayed on the lead, by reason.
    stays: Vec<Counter>,
    /// The clients that are waiting for a shared backend.
    waiting: Gauge,
}

/// Counts as one in a gauge, until it is dropped.
struct Counted(Gauge);

impl Counted {
    fn new(gauge: Gauge) -> Counted {
        gauge.increment(1);
        Counted(gauge)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.decrement(1);
    }
}

/// The sockets that clients connect to.
pub struct Listeners {
    tcp: TcpListener,
    unix: Option<(UnixListener, PathBuf)>,
}

impl Server {
    pub fn new(cluster: Arc<Cluster>, counters: Arc<Counters>) -> anyhow::Result<Arc<Server>> {
        let config = &cluster.config;
        let tls = Server::load_tls(config)?.into();
        let mock_secret = [config.admin.token.expose(), config.backend.password.expose()].concat().into_bytes();
        let clients_max = spare_descriptors()? / if config.pool_mode == PoolMode::Session { 2 } else { 1 };
        Ok(Arc::new(Server {
            cluster,
            counters,
            tls,
            registry: registry::Registry::default(),
            mock_secret,
            stopping: CancellationToken::new(),
            sessions: TaskTracker::new(),
            clients_max,
            stays: Reason::iter()
                .map(|reason| metrics::counter!("lockstep_lead_transactions_total", "reason" => <&str>::from(reason)))
                .collect(),
            waiting: metrics::gauge!("lockstep_clients_waiting"),
        }))
    }

    pub fn load_tls(config: &Config) -> anyhow::Result<Option<Arc<ServerTls>>> {
        config
            .tls
            .as_ref()
            .map(|tls| ServerTls::load(&tls.certificate, &tls.key, "postgresql").map(Arc::new))
            .transpose()
    }

    pub fn listen(&self) -> anyhow::Result<Listeners> {
        let config = &self.cluster.config;
        let bind = || {
            let socket = if config.listen.is_ipv4() {
                tokio::net::TcpSocket::new_v4()
            } else {
                tokio::net::TcpSocket::new_v6()
            }?;
            socket.set_reuseaddr(true)?;
            socket.bind(config.listen)?;
            socket.listen(BACKLOG)
        };
        let tcp = bind().with_context(|| format!("cannot listen on {}", config.listen))?;
        let unix = config.socket_dir.as_ref().map(|folder| {
            // The port is ours, so a socket of that name was left by a proxy that was killed.
            let path = folder.join(format!(".s.PGSQL.{}", config.listen.port()));
            let _ = std::fs::remove_file(&path);
            let listener = UnixListener::bind(&path).with_context(|| format!("cannot listen on {}", path.display()))?;
            std::fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o777))?;
            anyhow::Ok((listener, path))
        });
        Ok(Listeners { tcp, unix: unix.transpose()? })
    }

    /// Accepts clients until the future is dropped. Their sessions go on.
    pub async fn accept(self: &Arc<Self>, listeners: Listeners, console: Arc<dyn Console>) -> std::convert::Infallible {
        loop {
            let incoming = tokio::select! {
                accepted = listeners.tcp.accept() => accepted.and_then(|(stream, _)| net::tune(&stream).map(|()| Incoming::Tcp(stream))),
                Some(accepted) = async { Some(listeners.unix.as_ref()?.0.accept().await) } => accepted.map(|(stream, _)| Incoming::Unix(stream)),
            };
            match incoming {
                Ok(incoming) if self.sessions.len() >= self.clients_max => incoming.turn_away(),
                Ok(incoming) => drop(self.sessions.spawn(login::serve(self.clone(), incoming, console.clone()))),
                Err(error) => {
                    tracing::warn!("cannot accept a client: {error}");
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }

    /// Ends every session, with a word to its client if that takes it in time.
    pub async fn stop(&self) {
        // Some drivers drop a reply if the farewell comes in the same read.
        tokio::time::sleep(Duration::from_millis(100)).await;
        self.stopping.cancel();
        self.sessions.close();
        let _ = tokio::time::timeout(Duration::from_secs(1), self.sessions.wait()).await;
    }
}

/// Takes all the file descriptors that the process may have, and says how many clients can use.
fn spare_descriptors() -> anyhow::Result<usize> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let limit = setrlimit(Resource::RLIMIT_NOFILE, hard, hard).map_or(soft, |()| hard);
    Ok(usize::try_from(limit - RESERVED_DESCRIPTORS.min(limit / 2)).unwrap_or(usize::MAX))
}

impl Drop for Listeners {
    fn drop(&mut self) {
        if let Some((_, path)) = &self.unix {
            let _ = std::fs::remove_file(path);
        }
    }
}
