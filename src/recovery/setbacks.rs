//! Decides whether work that has failed is tried again.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Result;
use crate::node;
use crate::wire::backend::code;

const FAILURES_MAX: u32 = 5;
/// Work that DDL keeps disturbing is given up after this long.
const PATIENCE: Duration = Duration::from_secs(120);
const PAUSE: Duration = Duration::from_millis(100);

/// Something has changed while it was read. Nothing is wrong with that.
#[derive(Debug, thiserror::Error)]
#[error("{0} kept changing meanwhile")]
pub struct Disturbed(pub String);

/// The attempts in a row that have got nowhere.
#[derive(Default)]
pub struct Setbacks {
    failures: u32,
    since: Option<Instant>,
}

impl Setbacks {
    /// Pauses if another attempt may do better, and otherwise gives the error back.
    pub async fn bear(&mut self, error: anyhow::Error) -> Result {
        let gave_way =
            |error: &node::Error| error.has_code(code::ADMIN_SHUTDOWN) || error.has_code(code::LOCK_NOT_AVAILABLE);
        let is_disturbance = error.is::<Disturbed>() || error.downcast_ref().is_some_and(gave_way);
        self.failures += u32::from(!is_disturbance);
        if self.failures == FAILURES_MAX
            || self.since.get_or_insert_with(Instant::now).elapsed() > PATIENCE && is_disturbance
        {
            return Err(error);
        }
        tracing::debug!("a comparison starts again: {error:#}");
        sleep(PAUSE * (1 + self.failures)).await;
        Ok(())
    }

    /// The same for a round that has finished these tables, and not all.
    pub async fn after(&mut self, finished: &BTreeSet<String>, outcome: Result) -> Result {
        if finished.is_empty() {
            return self.bear(outcome.err().unwrap_or_else(|| Disturbed("a table's definition".into()).into())).await;
        }
        *self = Setbacks::default();
        Ok(())
    }
}
