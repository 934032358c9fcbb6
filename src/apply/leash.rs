//! What ties an applier to those who read its node: how far it has got, and how far it may go.

use std::sync::atomic::{AtomicU64, Ordering};

use tokio::sync::{Mutex, MutexGuard, watch};

use crate::position::Index;

pub struct Leash {
    begun: AtomicU64,
    limit: watch::Sender<Index>,
    holder: Mutex<()>,
}

/// Keeps the applier from starting another batch, until it is dropped.
pub struct Held<'a> {
    leash: &'a Leash,
    _alone: MutexGuard<'a, ()>,
}

impl Leash {
    pub fn up_to(limit: Index) -> Leash {
        Leash { begun: AtomicU64::new(0), limit: watch::Sender::new(limit), holder: Mutex::new(()) }
    }

    /// No record after this one can be seen on the node.
    pub fn begun(&self) -> Index {
        self.begun.load(Ordering::SeqCst)
    }

    pub async fn hold(&self) -> Held<'_> {
        let held = Held { leash: self, _alone: self.holder.lock().await };
        held.allow(0);
        held
    }

    pub(super) fn begin(&self, index: Index) {
        self.begun.store(index, Ordering::SeqCst);
    }

    pub(super) fn limit(&self) -> Index {
        *self.limit.borrow()
    }

    pub(super) async fn allows(&self, index: Index) {
        let _ = self.limit.subscribe().wait_for(|&limit| limit >= index).await;
    }
}

impl Held<'_> {
    pub fn allow(&self, limit: Index) {
        self.leash.limit.send_replace(limit);
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.allow(Index::MAX);
    }
}
