//! ID counters over HTTP: the calls of CosId's proxy protocol, and those for admins.

use axum::Json;
use axum::body::Bytes;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, RawQuery, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Call, Shared};
use crate::cluster::CommandError;
use crate::ids::{Error, Key, Listing, Period, Settings, Step};

type Names = Result<Path<(String, String)>, PathRejection>;

#[derive(Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
struct Parameters {
    offset: Option<i64>,
    step: Option<i64>,
    period: Option<Period>,
}

pub fn calls() -> Vec<Call> {
    vec![
        Call::new("GET /v1/ids", "List the ID counters", list).console("SHOW IDS").gives::<Vec<Listing>>(),
        Call::new("POST /v1/ids/{namespace}/{name}/repair", "Move a counter past all that it has granted", repair)
            .console("REPAIR ID {namespace} {name}"),
        Call::new("POST /segments/distributor/{namespace}/{name}", "Make a counter, unless it exists", create)
            .console("CREATE ID {namespace} {name}")
            .query::<Parameters>(),
        Call::new("PATCH /segments/{namespace}/{name}", "Draw a segment of `step` IDs, and give its last", advance)
            .query::<Parameters>()
            .gives::<i64>(),
    ]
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

async fn create(State(proxy): Shared, names: Names, RawQuery(query): RawQuery, body: Bytes) -> Result<(), Error> {
    let Parameters { offset, step, period } = parameters(query, &body)?;
    let settings = Settings { offset: offset.unwrap_or(0), step: step.map_or(Ok(Step::default()), Step::new)?, period };
    proxy.counters.create(&key(names)?, settings).await.map(drop)
}

async fn advance(
    State(proxy): Shared,
    names: Names,
    RawQuery(query): RawQuery,
    body: Bytes,
) -> Result<Json<i64>, Error> {
    // The answer is only the segment's end, so the caller must know its length.
    let step =
        parameters(query, &body)?.step.ok_or_else(|| Error::Invalid("say how many IDs to grant, as step".into()))?;
    Ok(Json(*proxy.counters.next_segment(&key(names)?, Some(Step::new(step)?)).await?.end()))
}

async fn list(State(proxy): Shared) -> Result<Json<Vec<Listing>>, CommandError> {
    Ok(Json(proxy.counters.list().await?))
}

async fn repair(State(proxy): Shared, names: Names) -> Result<Json<Value>, CommandError> {
    Ok(Json(json!({ "last_max_id": proxy.counters.repair(key(names)?).await? })))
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
