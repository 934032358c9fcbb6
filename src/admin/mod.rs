//! What admins can ask of the proxy, written once as HTTP calls.
//!
//! Each [`Call`] says what it takes and gives, and how the SQL console spells it. The routes, the OpenAPI
//! description and the console come from that list. The CLI and the web page are clients of the port.

mod call;
mod changes;
pub mod client;
mod console;
mod events;
mod ids;
mod metrics;
mod nodes;
mod port;
mod proxies;
mod proxy;

use std::sync::Arc;

use arc_swap::ArcSwapOption;
use axum::extract::State;
use axum::extract::rejection::{JsonRejection, QueryRejection};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use call::Call;
pub use changes::INDEX_HEADER;
pub use events::deliver as deliver_events;
pub use metrics::Exporter;
pub use port::load_tls;
pub use proxies::{HandOver, open_on_standby};
pub use proxy::Problem;
use serde_json::{Value, json};

use crate::cdc::Consumers;
use crate::cluster::{Cluster, CommandError};
use crate::ids::Counters;
use crate::net::ServerTls;
use crate::session::Server;
use crate::session::console::Console;

type Answer<T = Value> = Result<Json<T>, CommandError>;
type Shared = State<Arc<Proxy>>;
type Options<T> = Result<axum::extract::Query<T>, QueryRejection>;
type Content<T> = Result<Json<T>, JsonRejection>;

/// The running parts that the calls act on.
pub struct Proxy {
    pub cluster: Arc<Cluster>,
    pub counters: Arc<Counters>,
    pub consumers: Arc<Consumers>,
    pub server: Arc<Server>,
    pub exporter: Exporter,
    /// TLS on the admin port.
    pub tls: Arc<ArcSwapOption<ServerTls>>,
    pub hand_overs: tokio::sync::mpsc::Sender<HandOver>,
}

impl Proxy {
    /// Opens the admin port, and gives the console.
    pub async fn start(self: &Arc<Self>) -> anyhow::Result<Arc<dyn Console>> {
        let calls: Vec<Call> = [nodes::calls(), proxy::calls(), proxies::calls(), ids::calls(), changes::calls()]
            .into_iter()
            .flatten()
            .collect();
        let description = call::openapi(&calls);
        let router = calls.iter().fold(Router::new(), |router, call| router.route(call.path, call.handler.clone()));
        let router = router
            .route("/v1/openapi.json", get(async move || Json(description)))
            .fallback(async || CommandError::NotFound("there is no such call: /v1/openapi.json lists them".into()))
            .method_not_allowed_fallback(async || {
                failure(StatusCode::METHOD_NOT_ALLOWED, "this path takes another method: see /v1/openapi.json")
            })
            .with_state(self.clone());
        port::open(self.cluster.live.clone(), self.tls.clone(), router.clone()).await?;
        Ok(Arc::new(console::Commands { calls, router }))
    }
}

/// Runs a command in a task of its own, so that a caller who hangs up does not leave it half done.
async fn to_the_end<T: Send + 'static>(
    command: impl Future<Output = Result<T, CommandError>> + Send + 'static,
) -> Answer<T> {
    tokio::spawn(command).await.map_err(|error| CommandError::Conflict(error.to_string()))?.map(Json)
}

fn failure(status: StatusCode, message: &str) -> Response {
    (status, Json(json!({ "error": message }))).into_response()
}

impl IntoResponse for CommandError {
    fn into_response(self) -> Response {
        let status = match self {
            CommandError::NotFound(_) => StatusCode::NOT_FOUND,
            CommandError::Invalid(_) => StatusCode::BAD_REQUEST,
            CommandError::Conflict(_) => StatusCode::CONFLICT,
            CommandError::Gone(_) => StatusCode::GONE,
        };
        failure(status, &self.to_string())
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
