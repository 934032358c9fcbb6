//! Where connections are until they have shown a password or a token. Silent ones cannot fill it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;

/// PostgreSQL's own default for the time that a login may take.
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Lobby {
    /// With this many in it, the oldest gives way to the next.
    size: usize,
    strangers: Mutex<BTreeMap<u64, oneshot::Sender<()>>>,
    arrivals: AtomicU64,
}

impl Lobby {
    pub fn new(size: usize) -> Lobby {
        Lobby { size, strangers: Mutex::default(), arrivals: AtomicU64::new(0) }
    }

    /// Runs a stranger's login, unless that takes too long or has to give way.
    pub async fn admit<T>(&self, login: impl Future<Output = T>) -> Option<T> {
        let (number, (place, eviction)) = (self.arrivals.fetch_add(1, Ordering::Relaxed), oneshot::channel());
        {
            let mut strangers = self.strangers.lock();
            strangers.insert(number, place);
            if strangers.len() > self.size {
                strangers.pop_first();
            }
        }
        let outcome = tokio::select! {
            outcome = tokio::time::timeout(PATIENCE, login) => outcome.ok(),
            _ = eviction => None,
        };
        self.strangers.lock().remove(&number);
        outcome
    }
}
