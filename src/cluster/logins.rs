//! What recent logins have learnt from the lead, so that the next ones need not ask.
//!
//! All of it is forgotten when a change to a role or a database comes through the stream, which is
//! before that change is acknowledged. The lifetimes are for changes made on the node directly.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::time::Instant;

use crate::node::profile::Profile;
use crate::wire::scram::Verifier;
use crate::wire::startup::Parameters;

const VERIFIER_LIFETIME: Duration = Duration::from_secs(1);
const PROFILE_LIFETIME: Duration = Duration::from_secs(10);
const ENTRIES_MAX: usize = 1024;

#[derive(Default)]
pub struct Logins {
    verifiers: Memo<String, Option<(Verifier, Instant)>>,
    profiles: Memo<Parameters, Arc<Profile>>,
}

/// Logins that come at the same time share one cell, and the first of them fills it.
type Cell<V> = Arc<OnceCell<V>>;

struct Memo<K, V>(Mutex<HashMap<K, (Instant, Cell<V>)>>);

impl Logins {
    /// The role's verifier, and when its password expires.
    pub fn verifier(&self, user: &str) -> Cell<Option<(Verifier, Instant)>> {
        self.verifiers.cell(user.into(), VERIFIER_LIFETIME)
    }

    pub fn profile(&self, parameters: &Parameters) -> Cell<Arc<Profile>> {
        self.profiles.cell(parameters.clone(), PROFILE_LIFETIME)
    }

    pub fn forget(&self) {
        self.verifiers.0.lock().clear();
        self.profiles.0.lock().clear();
    }
}

impl<K, V> Default for Memo<K, V> {
    fn default() -> Self {
        Memo(Mutex::default())
    }
}

impl<K: Eq + Hash, V> Memo<K, V> {
    fn cell(&self, key: K, lifetime: Duration) -> Cell<V> {
        let (mut entries, now) = (self.0.lock(), Instant::now());
        if entries.len() >= ENTRIES_MAX {
            entries.clear();
        }
        let entry = entries.entry(key).or_insert_with(|| (now, Cell::default()));
        if now - entry.0 > lifetime {
            *entry = (now, Cell::default());
        }
        entry.1.clone()
    }
}
