//! Clients: accepting them, logging them in, and relaying for each.

pub mod console;
mod drawing;
mod driver;
mod failures;
mod link;
mod listeners;
mod login;
mod placing;
mod recovery;
mod registry;
pub mod relay;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use metrics::{Counter, Gauge};
use strum::IntoEnumIterator;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::cluster::Cluster;
use crate::config::{Config, PoolMode};
use crate::ids::Counters;
use crate::net::{self, Lobby, ServerTls};
use crate::wire::scram::Verifier;
use console::Console;
pub use listeners::Listeners;
pub use registry::ClientStatus;
use relay::Reason;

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
    lobby: Lobby,
    failures: failures::Failures,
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
            lobby: lobby(),
            failures: failures::Failures::new(),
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

    /// Accepts clients until the future is dropped. Their sessions go on.
    pub async fn accept(self: &Arc<Self>, listeners: Listeners, console: Arc<dyn Console>) -> Infallible {
        loop {
            self.sessions.spawn(login::serve(self.clone(), listeners.accept().await, console.clone()));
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

/// What a standby does with clients, until the future is dropped.
pub async fn turn_away(config: &Config) -> anyhow::Result<Infallible> {
    let (listeners, tls) = (Listeners::open(config)?, Server::load_tls(config)?);
    let lobby = Arc::new(lobby());
    loop {
        let (lobby, refusal) = (lobby.clone(), login::turn_away(tls.clone(), listeners.accept().await));
        tokio::spawn(async move { lobby.admit(refusal).await });
    }
}

fn lobby() -> Lobby {
    Lobby::new(STRANGERS_MAX.min(net::descriptors() / 4))
}
