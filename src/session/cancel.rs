//! Passes a client's cancel request on to whichever backend its session has at the time.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;

use crate::node::Node;

/// A node that does not take a cancel request within this time has other troubles.
const DELIVERY_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Registry(Mutex<HashMap<Bytes, Arc<Target>>>);

/// One session, as cancel requests see it.
#[derive(Default)]
pub struct Target {
    backend: Mutex<Option<(Node, Bytes)>>,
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
        let Some((node, key)) = target.backend.lock().clone() else { return };
        let _ = tokio::time::timeout(DELIVERY_PATIENCE, node.cancel(key)).await;
    }
}

impl Target {
    pub fn aim_at(&self, node: &Node, key: &Bytes) {
        *self.backend.lock() = Some((node.clone(), key.clone()));
    }
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        self.registry.0.lock().remove(&self.key);
    }
}
