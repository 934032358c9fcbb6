//! What has happened to the cluster lately, and why. Each event also goes to the log.
//!
//! The list is stored in the background, so nothing waits for it, and a crash can lose its end.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::members::{Members, State};
use crate::journal::block;

const MAGIC: &[u8; 8] = b"LSTPEVNT";
const EVENTS_MAX: usize = 1000;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Event {
    /// Rises by one with each event.
    pub id: u64,
    pub time: String,
    pub kind: Kind,
    pub node: Option<String>,
    pub message: String,
}

/// A node's new state, or what else an event is about.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Kind {
    Active,
    Lagging,
    Syncing,
    Inactive,
    Failed,
    Removed,
    Lead,
    Admin,
    Proxy,
    Journal,
    Drift,
    Consumer,
}

pub struct History {
    file: PathBuf,
    /// The oldest first.
    pub events: watch::Sender<VecDeque<Event>>,
    storing: tokio::sync::Mutex<()>,
}

impl History {
    pub(super) fn open(data_dir: &Path) -> History {
        let file = data_dir.join("events");
        let stored = file.exists().then(|| block::read_whole(&file, MAGIC)).transpose();
        let stored = stored.inspect_err(|error| tracing::warn!("the history of events starts anew: {error}"));
        History {
            file,
            events: watch::Sender::new(stored.ok().flatten().unwrap_or_default()),
            storing: Default::default(),
        }
    }

    pub fn record(&self, kind: Kind, node: Option<&str>, message: String) {
        let event = <&str>::from(kind);
        match kind {
            Kind::Lagging | Kind::Failed | Kind::Journal | Kind::Drift | Kind::Consumer => {
                tracing::warn!(event, node, "{message}")
            }
            _ => tracing::info!(event, node, "{message}"),
        }
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        self.events.send_modify(|events| {
            let id = events.back().map_or(1, |last| last.id + 1);
            events.push_back(Event { id, time, kind, node: node.map(Into::into), message });
            events.drain(..events.len().saturating_sub(EVENTS_MAX));
        });
    }

    /// Records how one member list differs from the one before.
    pub(super) fn compare(&self, before: &Members, after: &Members) {
        for member in &after.nodes {
            let (name, state) = (member.name(), member.state);
            if before.get(name).is_some_and(|old| (old.state, &old.reason) == (state, &member.reason)) {
                continue;
            }
            metrics::counter!("lockstep_node_changes_total", "node" => name.to_owned(), "state" => state.to_string())
                .increment(1);
            let kind = match state {
                State::Active => Kind::Active,
                State::Lagging => Kind::Lagging,
                State::Syncing => Kind::Syncing,
                State::Inactive => Kind::Inactive,
                State::Failed => Kind::Failed,
            };
            let reason = member.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
            self.record(kind, Some(name), format!("node {name} is {state}{reason}"));
        }
        for name in before.nodes.iter().map(|member| member.name()).filter(|name| after.get(name).is_none()) {
            self.record(Kind::Removed, Some(name), format!("node {name} is removed"));
        }
        if before.epoch != after.epoch {
            self.record(Kind::Lead, Some(&after.lead), format!("node {} leads in epoch {}", after.lead, after.epoch));
        }
    }

    /// Stores the list whenever it changes.
    pub(super) async fn keep(&self) -> anyhow::Error {
        let mut events = self.events.subscribe();
        loop {
            self.store().await;
            let _ = events.changed().await;
        }
    }

    pub(super) async fn store(&self) {
        let _alone = self.storing.lock().await;
        let (file, list) = (self.file.clone(), self.events.borrow().clone());
        let store = move || block::write_whole(&file, MAGIC, &serde_json::to_vec(&list)?);
        if let Ok(Err(error)) = tokio::task::spawn_blocking(store).await {
            tracing::warn!("cannot store the history of events: {error}");
        }
    }
}
