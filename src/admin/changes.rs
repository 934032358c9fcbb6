//! Changes and their consumers over HTTP.

use std::convert::Infallible;

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::{Answer, Call, Content, Options, Shared};
use crate::cdc::stream::{self, Pieces};
use crate::cdc::{SnapshotRequest, Status};
use crate::cluster::CommandError;

const JSON_LINES: &str = "application/x-ndjson";
/// The header with the index in the journal at which a snapshot stands.
pub const INDEX_HEADER: &str = "lockstep-index";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Wanted {
    database: Option<String>,
    /// Separated by commas.
    table: Option<String>,
    /// now, earliest, snapshot, or the position to go on after.
    from: Option<String>,
    /// With false, it ends at the journal's present end.
    follow: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Scope {
    database: Option<String>,
    /// Separated by commas.
    table: Option<String>,
}

pub fn calls() -> Vec<Call> {
    vec![
        Call::new("GET /v1/changes", "Follow changes", changes).query::<Wanted>().gives_text(JSON_LINES),
        Call::new("POST /v1/snapshots", "Send a snapshot to the utility", snapshot)
            .body::<SnapshotRequest>()
            .gives_text(JSON_LINES),
        Call::new("GET /v1/consumers", "List the change consumers", async |State(proxy): Shared| {
            Json(proxy.consumers.statuses())
        })
        .console("SHOW CONSUMERS")
        .gives::<Vec<Status>>(),
        Call::new("POST /v1/consumers/{name}/hand-back", "Give a consumer's work back to its manager", hand_back)
            .console("HAND BACK {name}"),
        Call::new("POST /v1/consumers/{name}/resend", "Send a consumer whole tables again", resend)
            .console("RESEND {name}")
            .query::<Scope>(),
    ]
}

fn tables(list: Option<String>) -> Vec<String> {
    list.iter().flat_map(|list| list.split(',')).map(|table| table.trim().to_owned()).collect()
}

fn lines(mut pieces: Pieces) -> Response {
    let pieces =
        futures_util::stream::poll_fn(move |cx| pieces.poll_recv(cx).map(|piece| piece.map(Ok::<_, Infallible>)));
    ([(header::CONTENT_TYPE, JSON_LINES)], Body::from_stream(pieces)).into_response()
}

async fn changes(State(proxy): Shared, options: Options<Wanted>) -> Result<Response, CommandError> {
    let Wanted { database, table, from, follow } = options?.0;
    let start = from.as_deref().map(str::parse).transpose()?.unwrap_or_default();
    stream::changes(proxy.cluster.clone(), database, tables(table), start, follow.unwrap_or(true)).await.map(lines)
}

async fn snapshot(State(proxy): Shared, request: Content<SnapshotRequest>) -> Result<Response, CommandError> {
    let (index, pieces) = stream::snapshot(&proxy.cluster, request?.0).await?;
    Ok(([(INDEX_HEADER, index.to_string())], lines(pieces)).into_response())
}

async fn hand_back(State(proxy): Shared, Path(name): Path<String>) -> Answer {
    proxy.consumers.hand_back(&name).await.map(|()| Json(json!({ "worker": "manager" })))
}

async fn resend(State(proxy): Shared, Path(name): Path<String>, options: Options<Scope>) -> Answer {
    let Scope { database, table } = options?.0;
    proxy.consumers.resend(&name, database, tables(table)).await.map(|()| Json(json!({ "snapshot_pending": true })))
}
