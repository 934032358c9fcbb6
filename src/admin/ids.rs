//! ID counters over HTTP: the calls of CosId's proxy protocol, and those for admins.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, RawQuery, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, patch, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::cluster::CommandError;
use crate::ids::{Counters, Error, Key, Listing, Period, Settings, Step};

type Shared = State<Arc<Counters>>;
type Names = Result<Path<(String, String)>, PathRejection>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Parameters {
    offset: Option<i64>,
    step: Option<i64>,
    period: Option<Period>,
}

/// What applications call.
pub fn segments<S>(counters: Arc<Counters>) -> Router<S> {
    Router::new()
        .route("/segments/distributor/{namespace}/{name}", post(create))
        .route("/segments/{namespace}/{name}", patch(advance))
        .with_state(counters)
}

pub fn administration<S>(counters: Arc<Counters>) -> Router<S> {
    Router::new()
        .route("/v1/ids", get(list))
        .route("/v1/ids/{namespace}/{name}/repair", post(repair))
        .with_state(counters)
}

fn key(names: Names) -> Result<Key, Error> {
    let Path((namespace, name)) = names.map_err(|rejection| Error::Invalid(rejection.body_text()))?;
    Key::new(&namespace, &name)
}

/// They can come in the query, or as a form.
fn parameters(query: Option<String>, body: &[u8]) -> Result<Parameters, Error> {
    let both = [query.unwrap_or_default().as_bytes(), body.trim_ascii()].join(&b'&');
    serde_urlencoded::from_bytes(&both).map_err(|error| {
        Error::Invalid(format!("the parameters are offset and step, as whole numbers, and period: {error}"))
    })
}

async fn create(State(counters): Shared, names: Names, RawQuery(query): RawQuery, body: Bytes) -> Result<(), Error> {
    let Parameters { offset, step, period } = parameters(query, &body)?;
    let settings = Settings { offset: offset.unwrap_or(0), step: step.map_or(Ok(Step::default()), Step::new)?, period };
    counters.create(&key(names)?, settings).await.map(drop)
}

async fn advance(
    State(counters): Shared,
    names: Names,
    RawQuery(query): RawQuery,
    body: Bytes,
) -> Result<Json<i64>, Error> {
    // The answer is only the segment's end, so the caller must know its length.
    let step =
        parameters(query, &body)?.step.ok_or_else(|| Error::Invalid("say how many IDs to grant, as step".into()))?;
    Ok(Json(*counters.next_segment(&key(names)?, Some(Step::new(step)?)).await?.end()))
}

async fn list(State(counters): Shared) -> Result<Json<Vec<Listing>>, CommandError> {
    Ok(Json(counters.list().await?))
}

async fn repair(State(counters): Shared, names: Names) -> Result<Json<Value>, CommandError> {
    Ok(Json(json!({ "last_max_id": counters.repair(key(names)?).await? })))
}

/// An error in CosId's shape.
pub fn failure(status: StatusCode, code: &str, message: &str) -> Response {
    (status, Json(json!({ "code": code, "msg": message, "errors": [] }))).into_response()
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let (status, code) = match self {
            Error::Rollback { .. } => (StatusCode::CONFLICT, "S-01"),
            Error::Unavailable(_) => (StatusCode::SERVICE_UNAVAILABLE, "503"),
            Error::Invalid(_) | Error::Overflow(_) | Error::TooMany(_) => (StatusCode::BAD_REQUEST, "400"),
        };
        failure(status, code, &self.to_string())
    }
}

impl From<Error> for CommandError {
    fn from(error: Error) -> CommandError {
        match error {
            Error::Invalid(message) => CommandError::Invalid(message),
            other => CommandError::Conflict(other.to_string()),
        }
    }
}
