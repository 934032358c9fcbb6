//! The open sessions: listed for admins, and found by cancel requests, which go to whichever backend a
//! session has at the time.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use parking_lot::Mutex;

use super::link::Identity;
use crate::node::pool::{Address, Backend};
use crate::wire::Fields;
use crate::wire::backend::{Report, code};

/// A node that does not take a cancel request within this time has other troubles.
const DELIVERY_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Registry {
    targets: Mutex<HashMap<Bytes, Arc<Target>>>,
    /// How many sessions each role has, and each database.
    counts: Mutex<[HashMap<String, u32>; 2]>,
}

#[derive(Clone, Copy, serde::Serialize, schemars::JsonSchema, strum::FromRepr)]
#[serde(rename_all = "lowercase")]
#[repr(u8)]
pub enum Activity {
    Idle,
    /// For a pooled connection, or for the end of a pause.
    Waiting,
    /// In a transaction.
    Active,
}

/// One client, as the admin port shows it.
#[derive(Clone, serde::Serialize, schemars::JsonSchema)]
pub struct ClientStatus {
    user: String,
    database: String,
    application: Option<String>,
    /// None for the Unix socket.
    address: Option<String>,
    since: String,
    state: Activity,
    /// The node and the process of the connection that it has at present.
    node: Option<String>,
    pid: Option<u32>,
}

/// One session, as others see it.
pub struct Target {
    at_login: ClientStatus,
    activity: AtomicU8,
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
    /// a new secret. `limits` are the role's and the database's, which a node cannot enforce where
    /// sessions share its backends.
    pub fn register(
        &self,
        pid: u32,
        identity: &Identity,
        limits: [Option<u32>; 2],
    ) -> Result<Registration<'_>, Report> {
        let (mut counts, names) = (self.counts.lock(), [&identity.user, &identity.database]);
        for (((counts, name), limit), kind) in counts.iter().zip(names).zip(limits).zip(["role", "database"]) {
            if limit.is_some_and(|limit| counts.get(name).copied().unwrap_or(0) >= limit) {
                return Err(Report::fatal(
                    code::TOO_MANY_CONNECTIONS,
                    format!("too many connections for {kind} \"{name}\""),
                ));
            }
        }
        counts.iter_mut().zip(names).for_each(|(counts, name)| *counts.entry(name.clone()).or_default() += 1);
        let secret_length = if identity.long_cancel_key { 32 } else { 4 };
        let key: Bytes = pid.to_be_bytes().into_iter().chain(rand::random_iter().take(secret_length)).collect();
        let application = identity.parameters.iter().rfind(|(name, _)| name == "application_name");
        let at_login = ClientStatus {
            user: identity.user.clone(),
            database: identity.database.clone(),
            application: application.map(|(_, value)| super::login::cut_to_name(value)),
            address: identity.peer.map(|peer| peer.to_string()),
            since: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            state: Activity::Idle,
            node: None,
            pid: None,
        };
        let target = Arc::new(Target {
            at_login,
            activity: AtomicU8::default(),
            backend: Mutex::default(),
            unaimed: Default::default(),
            delivering: Default::default(),
        });
        self.targets.lock().insert(key.clone(), target.clone());
        Ok(Registration { registry: self, key, target })
    }

    /// The clients, the oldest first.
    pub fn clients(&self) -> Vec<ClientStatus> {
        let status = |target: &Arc<Target>| {
            let backend = target.backend.lock().clone();
            ClientStatus {
                state: Activity::from_repr(target.activity.load(Ordering::Relaxed)).unwrap_or(Activity::Idle),
                node: backend.as_ref().map(|backend| backend.node.name().into()),
                pid: backend.and_then(|backend| Fields(&backend.key).u32().ok()),
                ..target.at_login.clone()
            }
        };
        let mut clients: Vec<_> = self.targets.lock().values().map(status).collect();
        clients.sort_by(|left, right| left.since.cmp(&right.since));
        clients
    }

    pub async fn cancel(&self, key: &[u8]) {
        let Some(target) = self.targets.lock().get(key).cloned() else { return };
        let _delivering = target.delivering.lock().await;
        let Some(address) = target.backend.lock().clone() else { return target.unaimed.notify_waiters() };
        let _ = tokio::time::timeout(DELIVERY_PATIENCE, address.node.cancel(address.key.clone())).await;
    }
}

impl Target {
    pub fn show(&self, activity: Activity) {
        self.activity.store(activity as u8, Ordering::Relaxed);
    }

    /// Says whether the backend that it was aimed at is safe from a request that is on its way.
    pub fn aim_at(&self, backend: Option<&Backend>) -> bool {
        *self.backend.lock() = backend.map(|backend| backend.address.clone());
        self.delivering.try_lock().is_ok()
    }
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        self.registry.targets.lock().remove(&self.key);
        let ClientStatus { user, database, .. } = &self.target.at_login;
        for (counts, name) in self.registry.counts.lock().iter_mut().zip([user, database]) {
            if let Some(others @ 1..) = counts.remove(name).map(|count| count - 1) {
                counts.insert(name.clone(), others);
            }
        }
    }
}
