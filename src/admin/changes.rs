//! Changes and their consumers over HTTP.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::rejection::{JsonRejection, QueryRejection};
use axum::extract::{Path, Query, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::json;

use super::{Answer, Shared};
use crate::cdc::stream::{self, Pieces};
use crate::cdc::{Consumers, SnapshotRequest};
use crate::cluster::{Cluster, CommandError};

/// The header with the index in the journal at which a snapshot stands.
pub const INDEX_HEADER: &str = "lockstep-index";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Wanted {
    database: Option<String>,
    /// Separated by commas.
    table: Option<String>,
    from: Option<String>,
    follow: Option<bool>,
}

pub fn router(consumers: Arc<Consumers>) -> Router<Arc<Cluster>> {
    let named = Router::new()
        .route("/v1/consumers", get(async |State(consumers): State<Arc<Consumers>>| Json(consumers.statuses())))
        .route("/v1/consumers/{name}/hand-back", post(hand_back))
        .route("/v1/consumers/{name}/resend", post(resend));
    named.with_state(consumers).route("/v1/changes", get(changes)).route("/v1/snapshots", post(snapshot))
}

impl Wanted {
    fn tables(&self) -> Vec<String> {
        self.table.iter().flat_map(|list| list.split(',')).map(|table| table.trim().to_owned()).collect()
    }
}

fn lines(mut pieces: Pieces) -> Response {
    let pieces =
        futures_util::stream::poll_fn(move |cx| pieces.poll_recv(cx).map(|piece| piece.map(Ok::<_, Infallible>)));
    ([(header::CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(pieces)).into_response()
}

async fn changes(
    State(cluster): Shared,
    query: Result<Query<Wanted>, QueryRejection>,
) -> Result<Response, CommandError> {
    let Query(wanted) = query?;
    let (tables, start) = (wanted.tables(), wanted.from.as_deref().map(str::parse).transpose()?.unwrap_or_default());
    stream::changes(cluster, wanted.database, tables, start, wanted.follow.unwrap_or(true)).await.map(lines)
}

async fn snapshot(
    State(cluster): Shared,
    request: Result<Json<SnapshotRequest>, JsonRejection>,
) -> Result<Response, CommandError> {
    let (index, pieces) = stream::snapshot(&cluster, request?.0).await?;
    Ok(([(INDEX_HEADER, index.to_string())], lines(pieces)).into_response())
}

async fn hand_back(State(consumers): State<Arc<Consumers>>, Path(name): Path<String>) -> Answer {
    consumers.hand_back(&name).await.map(|()| Json(json!({ "worker": "manager" })))
}

async fn resend(
    State(consumers): State<Arc<Consumers>>,
    Path(name): Path<String>,
    query: Result<Query<Wanted>, QueryRejection>,
) -> Answer {
    let Query(wanted) = query?;
    consumers
        .resend(&name, wanted.database.clone(), wanted.tables())
        .await
        .map(|()| Json(json!({ "snapshot_pending": true })))
}
