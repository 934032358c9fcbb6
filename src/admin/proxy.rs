//! The calls about the proxy as a whole: what is wrong, who is connected, pausing and reloading.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Answer, Call, Options, Proxy, Shared, port, to_the_end};
use crate::cluster::history::{Event, Kind};
use crate::cluster::{self, CommandError, NodeStatus};
use crate::config::Config;
use crate::node::pool::Usage;
use crate::session::{ClientStatus, Server};

#[derive(Serialize, JsonSchema)]
struct Health {
    writable: bool,
    /// Transactions wait for an admin. Clients can connect all the same.
    paused: bool,
}

/// Something that needs an admin's eye.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Problem {
    pub what: String,
    pub fix: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Last {
    /// Only this many of the newest.
    last: Option<u32>,
}

#[derive(Serialize, JsonSchema)]
pub struct Reloaded {
    /// Settings that have changed in the file, and stay as they were until a restart.
    needs_restart: Vec<String>,
}

pub fn calls() -> Vec<Call> {
    vec![
        Call::new("GET /health", "200 while writes are taken, or else 503", health).gives::<Health>(),
        Call::new("GET /metrics", "Prometheus metrics", async |State(proxy): Shared| {
            proxy.exporter.render(&proxy.cluster, &proxy.counters, &proxy.consumers)
        })
        .gives_text("text/plain"),
        Call::new("GET /v1/problems", "Say what is wrong, and what to do about it", async |State(proxy): Shared| {
            Json(proxy.problems())
        })
        .console("SHOW PROBLEMS")
        .gives::<Vec<Problem>>(),
        Call::new("GET /v1/events", "List the cluster's recent events", events)
            .console("SHOW EVENTS")
            .query::<Last>()
            .gives::<Vec<Event>>(),
        Call::new("GET /v1/clients", "List the clients", async |State(proxy): Shared| {
            Json(proxy.server.registry.clients())
        })
        .console("SHOW CLIENTS")
        .gives::<Vec<ClientStatus>>(),
        Call::new("GET /v1/pools", "List the pools of connections", pools).console("SHOW POOLS").gives::<Vec<Usage>>(),
        Call::new("POST /v1/pause", "Hold new transactions back, and wait for the open ones", pause).console("PAUSE"),
        Call::new("POST /v1/resume", "End a pause", resume).console("RESUME"),
        Call::new("POST /v1/reload", "Read the configuration again", async |State(proxy): Shared| {
            to_the_end(async move { proxy.reload().await }).await
        })
        .console("RELOAD")
        .gives::<Reloaded>(),
    ]
}

async fn health(State(proxy): Shared) -> (StatusCode, Json<Health>) {
    let writable = proxy.cluster.is_writable();
    (
        if writable { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE },
        Json(Health { writable, paused: proxy.cluster.is_paused() }),
    )
}

async fn events(State(proxy): Shared, options: Options<Last>) -> Answer<Vec<Event>> {
    let (count, events) = (options?.last.unwrap_or(u32::MAX), proxy.cluster.history.events.borrow());
    Ok(Json(events.iter().skip(events.len().saturating_sub(count as usize)).cloned().collect()))
}

async fn pools(State(proxy): Shared) -> Json<Vec<Usage>> {
    let mut pools: Vec<_> = proxy.cluster.hosts.all().iter().flat_map(|host| host.pool.usage()).collect();
    pools.sort_by_cached_key(|usage| [&usage.database, &usage.user, &usage.node].map(String::clone));
    Json(pools)
}

async fn pause(State(proxy): Shared) -> Answer {
    Ok(Json(json!({ "paused": true, "open_transactions": proxy.cluster.pause().await })))
}

async fn resume(State(proxy): Shared) -> Answer {
    proxy.cluster.resume();
    Ok(Json(json!({ "paused": false })))
}

impl Proxy {
    /// The worst first. It asks no node, so it answers at once in any state.
    fn problems(&self) -> Vec<Problem> {
        let (cluster, mut problems) = (&self.cluster, Vec::new());
        let mut note = |what: String, fix: &str| problems.push(Problem { what, fix: fix.into() });
        if cluster.current_lead().is_none() {
            note(
                "no node leads".into(),
                "Start the nodes. If the last lead is gone for good, \"lockstep promote NODE\" says what another lacks.",
            );
        } else if let Some([_, message, hint]) = cluster.write_refusal() {
            note(message, &hint);
        }
        if cluster.is_paused() {
            note("all transactions are paused".into(), "Run \"lockstep resume\".");
        }
        for NodeStatus { name, state, reason, .. } in cluster.nodes() {
            let fix = match state {
                cluster::State::Active | cluster::State::Lagging => continue,
                cluster::State::Syncing if reason.is_some() => {
                    "It is being mended: see \"lockstep syncs\". If it fails for this reason again, remove the cause."
                        .into()
                }
                cluster::State::Syncing => "Wait for it. \"lockstep syncs\" shows how far it has come.".into(),
                cluster::State::Inactive => format!("Run \"lockstep activate {name}\"."),
                cluster::State::Failed => {
                    format!("Start its server if that is down. If it then stays out, run \"lockstep activate {name}\".")
                }
            };
            note(
                format!("node {name} is {state}{}", reason.map(|reason| format!(": {reason}")).unwrap_or_default()),
                &fix,
            );
        }
        if cluster.lacks_standby() {
            note(
                "no standby mirrors the journal".into(),
                "Start another proxy. If one runs, its log says what is wrong.",
            );
        }
        for key in self.counters.refused() {
            note(format!("the ID counter {} was rolled back", key.parts().join("/")), "Run \"lockstep ids repair\".");
        }
        for status in self.consumers.statuses() {
            match (status.name, status.error) {
                (name, Some(error)) if error.contains("lockstep cdc resend") => {
                    note(format!("the consumer {name}: {error}"), "Do so.")
                }
                (name, Some(error)) => note(
                    format!("the consumer {name}: {error}"),
                    &format!(
                        "Mend the cause. If it has stopped, run \"lockstep cdc hand-back {name}\" or \"lockstep cdc run {name}\"."
                    ),
                ),
                (name, None) if status.worker == "nobody" && status.behind > 0 => note(
                    format!("nothing delivers for the consumer {name}"),
                    &format!("Run \"lockstep cdc run {name}\"."),
                ),
                _ => {}
            }
        }
        problems
    }

    /// Reads the configuration and the certificates again. If any of it is wrong, nothing changes.
    pub async fn reload(&self) -> Result<Reloaded, CommandError> {
        let cluster = &self.cluster;
        let attempt = async {
            let config = Config::load(&cluster.config.file)?;
            let (needs_restart, for_clients, for_admins) =
                (cluster.config.needs_restart_for(&config), Server::load_tls(&config)?, port::load_tls(&config)?);
            cluster.reconfigure(config).await?;
            self.server.tls.store(for_clients);
            self.tls.store(for_admins);
            anyhow::Ok(needs_restart)
        };
        let outcome = attempt.await;
        let message = match &outcome {
            Ok(left) if left.is_empty() => "the configuration is reloaded".into(),
            Ok(left) => format!("the configuration is reloaded, but these take a restart: {}", left.join(", ")),
            Err(error) => format!("the configuration is not reloaded, and the old one stays: {error:#}"),
        };
        cluster.history.record(Kind::Proxy, None, message.clone());
        outcome.map(|needs_restart| Reloaded { needs_restart }).map_err(|_| CommandError::Conflict(message))
    }
}
