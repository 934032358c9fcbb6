//! The calls about nodes: listing, toggling, comparing and mending them.

use std::num::NonZeroU16;

use axum::Json;
use axum::extract::{Path, State};
use schemars::JsonSchema;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, json};

use super::{Answer, Call, Content, Options, Shared, to_the_end};
use crate::cluster::{self, CommandError, NodeStatus, Verdict};
use crate::config;
use crate::node::HOME;
use crate::recovery::{Order, Report};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Force {
    #[serde(default)]
    force: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Activation {
    /// auto, replay, differential, full, rollback, passive, or one from the configuration.
    strategy: Option<String>,
    /// Even if that overwrites data which was never the cluster's.
    #[serde(default)]
    force: bool,
    /// Only say what would change.
    #[serde(default)]
    dry_run: bool,
}

#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Weight {
    #[serde(deserialize_with = "weight")]
    weight: u16,
}

fn weight<'de, D: Deserializer<'de>>(text: D) -> Result<u16, D::Error> {
    u16::deserialize(text).map_err(|_| D::Error::custom(format_args!("give a whole number from 0 to {}", u16::MAX)))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Restoration {
    host: String,
    port: NonZeroU16,
    /// A time with its zone, or a position.
    until: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Log {
    database: Option<String>,
    /// Another than the lead.
    node: Option<String>,
    /// Only this many of the newest entries.
    last: Option<u32>,
}

/// A node's recovery, under way or done.
#[derive(Serialize, JsonSchema)]
struct Recovery {
    node: String,
    state: cluster::State,
    #[serde(flatten)]
    report: Report,
}

impl Activation {
    fn order(self) -> Order {
        Order { strategy: self.strategy.filter(|strategy| strategy != "auto"), force: self.force }
    }
}

pub fn calls() -> Vec<Call> {
    vec![
        Call::new("GET /v1/nodes", "List the nodes", async |State(proxy): Shared| Json(proxy.cluster.nodes()))
            .console("SHOW NODES")
            .gives::<Vec<NodeStatus>>(),
        Call::new("POST /v1/nodes", "Add a node, and activate it", add)
            .console("ADD {name} {host} {port}")
            .query::<Activation>()
            .body::<config::NodeEntry>()
            .gives::<Recovery>(),
        Call::new("DELETE /v1/nodes/{name}", "Take a node out of the cluster", remove)
            .console("REMOVE {name}")
            .query::<Force>(),
        Call::new("POST /v1/nodes/{name}/activate", "Bring a node into service, and mend it if need be", activate)
            .console("ACTIVATE {name}")
            .query::<Activation>()
            .gives::<Recovery>(),
        Call::new("POST /v1/nodes/{name}/deactivate", "Take a node out of service", deactivate)
            .console("DEACTIVATE {name}")
            .query::<Force>(),
        Call::new("POST /v1/nodes/{name}/promote", "Make a node the lead", promote)
            .console("PROMOTE {name}")
            .query::<Force>(),
        Call::new("POST /v1/nodes/{name}/weight", "Set a node's share of the reads", weigh)
            .console("WEIGHT {name} {weight}")
            .query::<Weight>()
            .gives::<Weight>(),
        Call::new("GET /v1/syncs", "Show how far the syncing nodes have come", syncs)
            .console("SHOW SYNCS")
            .gives::<Vec<Recovery>>(),
        Call::new("POST /v1/nodes/{name}/cancel", "Stop a node's sync, and leave it inactive", cancel)
            .console("CANCEL {name}"),
        Call::new("POST /v1/verify", "Compare the active nodes", async |State(proxy): Shared| {
            proxy.cluster.verify().await.map(Json)
        })
        .console("VERIFY")
        .gives::<Verdict>(),
        Call::new("POST /v1/images", "Take an image of all databases", image).console("IMAGE"),
        Call::new("POST /v1/restore", "Rebuild an empty server as the cluster once was", restore)
            .console("RESTORE {host} {port} UNTIL {until}")
            .body::<Restoration>(),
        Call::new("GET /v1/names", "List a database's name entries", names)
            .console("SHOW NAMES")
            .query::<Log>()
            .gives::<Vec<Value>>(),
        Call::new("GET /v1/databases", "List the databases", async |State(proxy): Shared| {
            Json(proxy.cluster.databases())
        })
        .console("SHOW DATABASES")
        .gives::<Vec<String>>(),
    ]
}

async fn add(State(proxy): Shared, options: Options<Activation>, node: Content<config::Node>) -> Answer<Recovery> {
    let (Json(address), activation) = (node?, options?.0);
    if activation.dry_run {
        return Err(CommandError::Invalid("only activate has a dry run".into()));
    }
    let (node, state) = (address.name.clone(), cluster::State::Active);
    to_the_end(async move {
        proxy.cluster.add(address, activation.order()).await.map(|report| Recovery { node, state, report })
    })
    .await
}

async fn remove(State(proxy): Shared, Path(name): Path<String>, options: Options<Force>) -> Answer {
    let force = options?.force;
    to_the_end(async move { proxy.cluster.remove(&name, force).await.map(|()| json!({ "state": "removed" })) }).await
}

async fn activate(State(proxy): Shared, Path(node): Path<String>, options: Options<Activation>) -> Answer<Recovery> {
    let activation = options?.0;
    if activation.dry_run {
        let report = proxy.cluster.rehearse(&node, activation.order()).await?;
        return Ok(Json(Recovery { state: proxy.cluster.state(&node)?, node, report }));
    }
    let state = cluster::State::Active;
    to_the_end(async move {
        proxy.cluster.activate(&node, activation.order()).await.map(|report| Recovery { node, state, report })
    })
    .await
}

async fn deactivate(State(proxy): Shared, Path(name): Path<String>, options: Options<Force>) -> Answer {
    let force = options?.force;
    to_the_end(async move { proxy.cluster.deactivate(&name, force).await.map(|()| json!({ "state": "inactive" })) })
        .await
}

async fn promote(State(proxy): Shared, Path(name): Path<String>, options: Options<Force>) -> Answer {
    let force = options?.force;
    to_the_end(async move {
        proxy.cluster.promote(&name, force).await.map(|lost| json!({ "state": "active", "lead": true, "lost": lost }))
    })
    .await
}

async fn weigh(State(proxy): Shared, Path(name): Path<String>, options: Options<Weight>) -> Answer<Weight> {
    let weight = options?.weight;
    to_the_end(async move { proxy.cluster.set_weight(&name, weight).await.map(|()| Weight { weight }) }).await
}

async fn syncs(State(proxy): Shared) -> Json<Vec<Recovery>> {
    let syncing = proxy.cluster.nodes().into_iter().filter(|node| node.state == cluster::State::Syncing);
    let replay = || Report { strategy: "replay".into(), ..Report::default() };
    Json(
        syncing
            .map(|node| Recovery { node: node.name, state: node.state, report: node.progress.unwrap_or_else(replay) })
            .collect(),
    )
}

async fn cancel(State(proxy): Shared, Path(name): Path<String>) -> Answer {
    to_the_end(async move { proxy.cluster.cancel(&name).await.map(|()| json!({ "state": "inactive" })) }).await
}

async fn image(State(proxy): Shared) -> Answer {
    to_the_end(async move { proxy.cluster.take_image().await.map(|folder| json!({ "folder": folder })) }).await
}

async fn restore(State(proxy): Shared, body: Content<Restoration>) -> Answer {
    let Json(Restoration { host, port, until }) = body?;
    let server = config::Node { name: "restored".into(), host, port, weight: 0 };
    to_the_end(async move {
        let positions = proxy.cluster.restore(server, &until, &proxy.counters.issued()).await?;
        Ok(json!({ "positions": positions }))
    })
    .await
}

async fn names(State(proxy): Shared, options: Options<Log>) -> Answer<Vec<Value>> {
    let Log { database, node, last } = options?.0;
    proxy.cluster.names(database.as_deref().unwrap_or(HOME), node.as_deref(), last).await.map(Json)
}
