//! What is known of one database's catalog, from when it was read until the next DDL.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::RwLock;
use tokio::sync::SetOnce;
use tokio::time::{sleep, timeout};

use super::database::Database;
use super::hosts::Host;
use crate::node::catalog::Types;
use crate::node::oids::Oids;
use crate::sql::effects::Catalog;

/// The first reads on a follower wait this long for its OIDs, and then go to the lead.
const OIDS_PATIENCE: Duration = Duration::from_millis(100);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Known {
    pub catalog: Catalog,
    pub types: Types,
    version: AtomicU64,
    oids: RwLock<Vec<Arc<Translation>>>,
}

struct Translation {
    host: Weak<Host>,
    deadline: tokio::time::Instant,
    oids: SetOnce<Arc<Oids>>,
}

impl Known {
    pub fn new(catalog: Catalog, types: Types, is_current: bool) -> Arc<Known> {
        static VERSIONS: AtomicU64 = AtomicU64::new(1);
        let version = if is_current { VERSIONS.fetch_add(1, Ordering::Relaxed) } else { 0 };
        Arc::new(Known { catalog, types, version: AtomicU64::new(version), oids: RwLock::default() })
    }

    /// A number that no other reading has, or 0 once DDL has come through the stream since this one.
    pub fn version(&self) -> u64 {
        self.version.load(Ordering::SeqCst)
    }

    pub fn is_current(&self) -> bool {
        self.version() != 0
    }

    pub(super) fn outdate(&self) {
        self.version.store(0, Ordering::SeqCst);
    }

    /// How a follower's OIDs match the lead's, unless that takes too long to find out.
    pub async fn oids(self: &Arc<Self>, database: &Arc<Database>, host: &Arc<Host>) -> Option<Arc<Oids>> {
        let find = |all: &[Arc<Translation>]| all.iter().find(|one| one.host.as_ptr() == Arc::as_ptr(host)).cloned();
        let found = find(&self.oids.read());
        let translation = found.unwrap_or_else(|| {
            let mut all = self.oids.write();
            find(&all).unwrap_or_else(|| {
                let deadline = tokio::time::Instant::now() + OIDS_PATIENCE;
                let new = Arc::new(Translation { host: Arc::downgrade(host), deadline, oids: SetOnce::new() });
                let load = self.clone().load(new.clone(), database.clone(), host.clone());
                tokio::spawn(
                    host.pool
                        .closed
                        .clone()
                        .run_until_cancelled_owned(database.closed.clone().run_until_cancelled_owned(load)),
                );
                all.retain(|one| one.host.strong_count() > 0);
                all.push_mut(new).clone()
            })
        });
        match translation.oids.get() {
            Some(oids) => Some(oids.clone()),
            None => {
                let patience = translation.deadline.checked_duration_since(tokio::time::Instant::now())?;
                Box::pin(timeout(patience, translation.oids.wait())).await.ok().cloned()
            }
        }
    }

    async fn load(self: Arc<Self>, translation: Arc<Translation>, database: Arc<Database>, host: Arc<Host>) {
        let last = database.commits.journal.last();
        host.await_applied(last).await;
        while self.is_current() {
            match Oids::load(&database.node, &host.pool.node, &database.name).await {
                Ok(oids) => return drop(translation.oids.set(Arc::new(oids))),
                Err(error) => tracing::debug!("cannot read the OIDs of node {}: {error}", host.pool.node.name()),
            }
            sleep(RETRY_PAUSE).await;
        }
    }
}
