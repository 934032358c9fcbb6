//! Mends a node while writes go on.
//!
//! A [`Component`] has a *backup side*, which runs in normal service, and a *recovery side*. A
//! [`Strategy`] is a named list of components with its settings. A [`Job`] is one run of a strategy
//! on one node, which is out of service meanwhile.
//!
//! The lead is only ever read. Before a job changes anything, it marks the node as under repair, and
//! only a finished comparison takes that mark away. So a job can be dropped at any point.

mod audit;
mod comparison;
mod components;
mod difference;
mod discarded;
mod dump;
mod export;
mod globals;
mod image;
mod job;
mod mend;
mod ranges;
mod report;
mod rounds;
mod schema;
mod setbacks;
mod snapshot;
mod stamp;
mod strategy;
mod table;

use std::sync::Arc;
use std::time::SystemTime;

pub(crate) use audit::audit;
pub(crate) use comparison::{Comparer, Difference, summary};
pub(crate) use export::Export;
pub use futures_util::future::BoxFuture;
pub(crate) use globals::{Provenance, provenance};
pub(crate) use image::{Images, Until};
pub use job::Job;
pub(crate) use job::{Order, Site};
pub use report::{Report, TableReport};
pub(crate) use snapshot::{Snapshot, Source};
pub use strategy::{Catalogue, Strategy};
pub(crate) use strategy::{Facts, auto};

/// What a component's work can fail with.
pub type Result<T = (), E = anyhow::Error> = std::result::Result<T, E>;

/// One step of a strategy. Every method but the name has a default that does nothing.
pub trait Component: Send + Sync {
    /// What strategies and the progress report call it.
    fn name(&self) -> &str;

    /// The backup side. It starts with the proxy, and may run for as long as that does.
    fn back_up<'a>(&'a self, _service: &'a Service) -> BoxFuture<'a, Result> {
        Box::pin(async { Ok(()) })
    }

    /// Is told of each checkpoint. The next one waits for this to finish.
    fn on_checkpoint<'a>(&'a self, _service: &'a Service, _checkpoint: &'a Checkpoint) -> BoxFuture<'a, Result> {
        Box::pin(async { Ok(()) })
    }

    /// Says, without changing the node, whether [`Component::recover`] would have work to do there.
    fn needs_recovery<'a>(&'a self, _job: &'a Job) -> BoxFuture<'a, Result<bool>> {
        Box::pin(async { Ok(false) })
    }

    /// The recovery side. Its future may be dropped at any point.
    fn recover<'a>(&'a self, _job: &'a Job) -> BoxFuture<'a, Result> {
        Box::pin(async { Ok(()) })
    }
}

/// A point up to which the journal is durable.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    /// When it was taken.
    pub at: SystemTime,
    /// Each database's position, as `EPOCH-LSN`.
    pub positions: std::collections::BTreeMap<String, String>,
}

/// The running cluster, as backup sides see it.
pub struct Service {
    pub(crate) site: Arc<Site>,
}

impl Service {
    /// The proxy's data folder.
    pub fn folder(&self) -> &std::path::Path {
        &self.site.config.data_dir
    }

    /// Tells every component of a checkpoint.
    pub async fn announce(&self, checkpoint: &Checkpoint) {
        for component in self.site.catalogue.components() {
            if let Err(error) = component.on_checkpoint(self, checkpoint).await {
                tracing::warn!("the recovery component {} failed at a checkpoint: {error:#}", component.name());
            }
        }
    }

    /// Runs every component's backup side to its end.
    pub(crate) async fn run(&self) {
        let sides = self.site.catalogue.components().map(|component| async move {
            if let Err(error) = component.back_up(self).await {
                tracing::error!(
                    "the backup side of the recovery component {} has stopped: {error:#}",
                    component.name()
                );
            }
        });
        futures_util::future::join_all(sides).await;
    }
}
