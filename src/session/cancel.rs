//! Passes a client's cancel request on to whichever backend its session has at the time.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;

use crate::node::pool::{Address, Backend};

/// A node that does not take a cancel request within this time has other troubles.
const DELIVERY_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Registry(Mutex<HashMap<Bytes, Arc<Target>>>);

/// One session, as cancel requests see it.
#[derive(Default)]
pub struct Target {
    backend: Mutex<Option<Arc<Address>>>,
    /// Told of a request that comes while the session has no backend.
    pub unaimed: tokio::sync::Notify,
    /// Held while a request is on its way. The session starts nothing new meanwhile, so a request
    /// that comes too late for one statement cannot hit the next.
    pub delivering: tokio::sync::Mutex<()>,
}

/// Keeps a session in the registry.
pub struct Registration<'a> {
    registry: &'a Registry,
    pub key: Bytes,
    pub target: Arc<Target>,
}

impl Registry {
    /// Makes a key from the first backend's process id, so that it matches `pg_backend_pid()`, and
    /// a new secret of this length.
    pub fn register(&self, pid: u32, secret_length: usize) -> Registration<'_> {
        let key: Bytes = pid.to_be_bytes().into_iter().chain(rand::random_iter().take(secret_length)).collect();
        let target = Arc::<Target>::default();
        self.0.lock().insert(key.clone(), target.clone());
        Registration { registry: self, key, target }
    }

    pub async fn cancel(&self, key: &[u8]) {
        let Some(target) = self.0.lock().get(key).cloned() else { return };
        let _delivering = target.delivering.lock().await;
        let Some(address) = target.backend.lock().clone() else { return target.unaimed.notify_waiters() };
        let _ = tokio::time::timeout(DELIVERY_PATIENCE, address.node.cancel(address.key.clone())).await;
    }
}

impl Target {
    /// Says whether the backend that it was aimed at is safe from a request that is on its way.
    pub fn aim_at(&self, backend: Option<&Backend>) -> bool {
        *self.backend.lock() = backend.map(|backend| backend.address.clone());
        self.delivering.try_lock().is_ok()
    }
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        self.registry.0.lock().remove(&self.key);
    }
}
