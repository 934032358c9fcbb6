//! The admin port: HTTP and JSON, behind a bearer token.

mod changes;
pub mod client;
mod ids;
mod metrics;

use std::sync::Arc;

use axum::extract::rejection::{JsonRejection, QueryRejection};
use axum::extract::{Path, Query, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post};
use axum::{Json, Router};
pub use changes::INDEX_HEADER;
use serde::Deserialize;
use serde_json::{Value, json};
use subtle::ConstantTimeEq;

use crate::cdc::Consumers;
use crate::cluster::{Cluster, CommandError, NodeStatus};
use crate::config;
use crate::ids::Counters;
use crate::node::HOME;
use crate::recovery::{Order, Report};

type Answer<T = Value> = Result<Json<T>, CommandError>;
type Shared = State<Arc<Cluster>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Force {
    #[serde(default)]
    force: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Activation {
    strategy: Option<String>,
    #[serde(default)]
    force: bool,
    #[serde(default)]
    dry_run: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Restoration {
    host: String,
    port: std::num::NonZeroU16,
    until: String,
}

impl Activation {
    fn order(self) -> Order {
        Order { strategy: self.strategy.filter(|strategy| strategy != "auto"), force: self.force }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Log {
    database: Option<String>,
    node: Option<String>,
}

pub fn router(cluster: Arc<Cluster>, counters: Arc<Counters>, consumers: Arc<Consumers>) -> anyhow::Result<Router> {
    let exporter = metrics::Exporter::install()?;
    let router = Router::new()
        .merge(changes::router(consumers.clone()))
        .merge(ids::segments(counters.clone()))
        .merge(ids::administration(counters.clone()))
        .route("/metrics", get(async move |State(cluster): Shared| exporter.render(&cluster, &counters, &consumers)))
        .route("/v1/nodes", get(nodes).post(add))
        .route("/v1/nodes/{name}", delete(remove))
        .route("/v1/nodes/{name}/activate", post(activate))
        .route("/v1/nodes/{name}/deactivate", post(deactivate))
        .route("/v1/nodes/{name}/promote", post(promote))
        .route("/v1/verify", post(async |State(cluster): Shared| cluster.verify().await.map(Json)))
        .route("/v1/images", post(image))
        .route("/v1/restore", post(restore))
        .route("/v1/databases", get(async |State(cluster): Shared| Json(cluster.databases())))
        .route("/v1/names", get(names))
        .fallback(async || CommandError::NotFound("there is no such call: docs/operations.md lists them".into()))
        .layer(middleware::from_fn_with_state(cluster.clone(), authorize))
        .route("/health", get(health));
    Ok(router.with_state(cluster))
}

async fn authorize(State(cluster): Shared, request: Request, next: Next) -> Response {
    let credentials =
        request.headers().get(header::AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(7));
    let given =
        credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"Bearer ")).map_or(&[][..], |(_, given)| given);
    let (config, draws) = (&cluster.config, request.uri().path().starts_with("/segments/"));
    let mut tokens = config.ids.token.iter().filter(|_| draws).chain([&config.admin.token]);
    if tokens.any(|token| given.ct_eq(token.expose().as_bytes()).into()) {
        return next.run(request).await;
    }
    if draws {
        return ids::failure(StatusCode::UNAUTHORIZED, "401", "send a token as \"Authorization: Bearer TOKEN\"");
    }
    let body = Json(json!({ "error": "send the admin token as \"Authorization: Bearer TOKEN\"" }));
    (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], body).into_response()
}

async fn health(State(cluster): Shared) -> (StatusCode, Json<Value>) {
    let takes_writes = cluster.current_lead().is_some() && cluster.write_refusal().is_none();
    (
        if takes_writes { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE },
        Json(json!({ "writable": takes_writes })),
    )
}

async fn nodes(State(cluster): Shared) -> Json<Vec<NodeStatus>> {
    Json(cluster.nodes())
}

async fn add(
    State(cluster): Shared,
    query: Result<Query<Activation>, QueryRejection>,
    node: Result<Json<config::Node>, JsonRejection>,
) -> Answer {
    let (Json(node), Query(activation)) = (node?, query?);
    if activation.dry_run {
        return Err(CommandError::Invalid("only activate has a dry run".into()));
    }
    to_the_end(async move { cluster.add(node, activation.order()).await.map(activated) }).await
}

async fn remove(
    State(cluster): Shared,
    Path(name): Path<String>,
    query: Result<Query<Force>, QueryRejection>,
) -> Answer {
    let force = query?.force;
    to_the_end(async move { cluster.remove(&name, force).await.map(|()| json!({ "state": "removed" })) }).await
}

async fn activate(
    State(cluster): Shared,
    Path(name): Path<String>,
    query: Result<Query<Activation>, QueryRejection>,
) -> Answer {
    let Query(activation) = query?;
    if activation.dry_run {
        return cluster.rehearse(&name, activation.order()).await.map(|report| Json(json!(report)));
    }
    to_the_end(async move { cluster.activate(&name, activation.order()).await.map(activated) }).await
}

fn activated(report: Report) -> Value {
    let mut answer = json!(report);
    answer["state"] = "active".into();
    answer
}

async fn image(State(cluster): Shared) -> Answer {
    to_the_end(async move { cluster.take_image().await.map(|folder| json!({ "folder": folder })) }).await
}

async fn restore(State(cluster): Shared, body: Result<Json<Restoration>, JsonRejection>) -> Answer {
    let Json(Restoration { host, port, until }) = body?;
    let server = config::Node { name: "restored".into(), host, port, weight: 0 };
    to_the_end(async move { cluster.restore(server, &until).await.map(|positions| json!({ "positions": positions })) })
        .await
}

async fn deactivate(
    State(cluster): Shared,
    Path(name): Path<String>,
    query: Result<Query<Force>, QueryRejection>,
) -> Answer {
    let force = query?.force;
    to_the_end(async move { cluster.deactivate(&name, force).await.map(|()| json!({ "state": "inactive" })) }).await
}

async fn promote(
    State(cluster): Shared,
    Path(name): Path<String>,
    query: Result<Query<Force>, QueryRejection>,
) -> Answer {
    let force = query?.force;
    to_the_end(async move {
        cluster.promote(&name, force).await.map(|lost| json!({ "state": "active", "lead": true, "lost": lost }))
    })
    .await
}

async fn names(State(cluster): Shared, query: Result<Query<Log>, QueryRejection>) -> Answer<Vec<Value>> {
    let Query(Log { database, node }) = query?;
    cluster.names(database.as_deref().unwrap_or(HOME), node.as_deref()).await.map(Json)
}

/// Runs a command in a task of its own, so that a caller who hangs up does not leave it half done.
async fn to_the_end(command: impl Future<Output = Result<Value, CommandError>> + Send + 'static) -> Answer {
    tokio::spawn(command).await.map_err(|error| CommandError::Conflict(error.to_string()))?.map(Json)
}

impl IntoResponse for CommandError {
    fn into_response(self) -> Response {
        let status = match self {
            CommandError::NotFound(_) => StatusCode::NOT_FOUND,
            CommandError::Invalid(_) => StatusCode::BAD_REQUEST,
            CommandError::Conflict(_) => StatusCode::CONFLICT,
            CommandError::Gone(_) => StatusCode::GONE,
        };
        (status, Json(json!({ "error": self.to_string() }))).into_response()
    }
}

impl From<QueryRejection> for CommandError {
    fn from(rejection: QueryRejection) -> CommandError {
        CommandError::Invalid(rejection.body_text())
    }
}

impl From<JsonRejection> for CommandError {
    fn from(rejection: JsonRejection) -> CommandError {
        CommandError::Invalid(rejection.body_text())
    }
}
