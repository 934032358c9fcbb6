//! Clients: accepting them, logging them in, and relaying for each.

pub mod console;
mod door;
mod drawing;
mod driver;
mod link;
mod login;
mod placing;
mod recovery;
mod registry;
pub mod relay;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use arc_swap::ArcSwapOption;
use metrics::{Counter, Gauge};
use strum::IntoEnumIterator;
use tokio::net::{TcpListener, TcpSocket, UnixListener};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::cluster::Cluster;
use crate::config::{Config, PoolMode};
use crate::ids::Counters;
use crate::net::{self, ServerTls};
use crate::wire::scram::Verifier;
use console::Console;
use login::Incoming;
pub use registry::ClientStatus;
use relay::Reason;

/// A listener pauses this long when it runs out of file descriptors or the like.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const BACKLOG: u32 = 4096;
/// Connections that have yet to log in.
const STRANGERS_MAX: usize = 4096;
/// File descriptors that clients must leave for those, the admin port, the journal and the nodes.
const RESERVED_DESCRIPTORS: usize = STRANGERS_MAX + 1536;

/// What all sessions share.
pub struct Server {
    cluster: Arc<Cluster>,
    counters: Arc<Counters>,
    pub tls: ArcSwapOption<ServerTls>,
    pub registry: registry::Registry,
    door: door::Door,
    /// For the password that it was last made of.
    backend_verifier: parking_lot::Mutex<Option<(String, Verifier)>>,
    /// Tells sessions that the proxy is stopping.
    stopping: CancellationToken,
    sessions: TaskTracker,
    /// One for each client that the file descriptors allow.
    seats: Semaphore,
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
        let descriptors = net::descriptors();
        let clients_max = (descriptors - RESERVED_DESCRIPTORS.min(descriptors / 2))
            / if config.pool_mode == PoolMode::Session { 2 } else { 1 };
        Ok(Arc::new(Server {
            cluster,
            counters,
            tls,
            registry: registry::Registry::default(),
            door: door::Door::new(STRANGERS_MAX.min(descriptors / 4)),
            backend_verifier: Default::default(),
            stopping: CancellationToken::new(),
            sessions: TaskTracker::new(),
            seats: Semaphore::new(clients_max.min(Semaphore::MAX_PERMITS)),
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

    fn backend_verifier(&self) -> Verifier {
        let (config, mut known) = (self.cluster.live.load(), self.backend_verifier.lock());
        let password = config.backend.password.expose();
        known.take_if(|(old, _)| old != password);
        known.get_or_insert_with(|| (password.into(), Verifier::of(password))).1.clone()
    }

    pub fn listen(&self) -> anyhow::Result<Listeners> {
        let config = &self.cluster.config;
        let tcp = bind(config)?.listen(BACKLOG).with_context(|| format!("cannot listen on {}", config.listen))?;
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

/// Takes the clients' port. Until it is listened on, connections to it are refused.
pub fn bind(config: &Config) -> anyhow::Result<TcpSocket> {
    let bind = || {
        let socket = if config.listen.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(config.listen).map(|()| socket)
    };
    bind().with_context(|| format!("cannot listen on {}", config.listen))
}

impl Drop for Listeners {
    fn drop(&mut self) {
        if let Some((_, path)) = &self.unix {
            let _ = std::fs::remove_file(path);
        }
    }
}
