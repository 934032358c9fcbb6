//! The calls about standby proxies, and the little that a standby's own admin port answers.

use std::sync::Arc;

use arc_swap::{ArcSwap, ArcSwapOption};
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::oneshot;

use super::{Answer, Call, Options, Shared, failure, port};
use crate::cluster::{CommandError, Outlook, ProxyStatus};
use crate::config::Config;
use crate::etcd::{Card, Roll};

/// An admin's wish for a standby to serve, and where to say which one then does.
pub type HandOver = (Card, oneshot::Sender<Result<String, CommandError>>);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Heir {
    /// The standby's address. By default, the one that has come furthest.
    to: Option<String>,
}

pub fn calls() -> Vec<Call> {
    vec![
        Call::new("GET /v1/proxies", "List the serving proxy and the standbys", async |State(proxy): Shared| {
            Json(proxy.cluster.proxies())
        })
        .console("SHOW PROXIES")
        .gives::<Vec<ProxyStatus>>(),
        Call::new("POST /v1/hand-over", "Have a standby serve in this proxy's place", hand_over).query::<Heir>(),
    ]
}

async fn hand_over(State(proxy): Shared, options: Options<Heir>) -> Answer {
    if proxy.cluster.is_paused() {
        return Err(CommandError::Conflict(
            "a pause would end with the hand-over: run \"lockstep resume\" first".into(),
        ));
    }
    let standby = proxy.cluster.choose_standby(options?.to.as_deref()).await?;
    proxy.cluster.await_standby(&standby).await?;
    let (reply, answer) = oneshot::channel();
    let _ = proxy.hand_overs.try_send((standby, reply));
    let serving = answer.await.map_err(|_| CommandError::Conflict("this proxy is leaving already".into()))??;
    Ok(Json(json!({ "serving": serving })))
}

/// Opens a standby's admin port. `reload` is called when an admin asks for that.
pub async fn open_on_standby(
    config: &Config,
    outlook: Arc<Outlook>,
    reload: impl Fn() -> anyhow::Result<()> + Clone + Send + Sync + 'static,
) -> anyhow::Result<()> {
    let roll = |outlook: &Outlook| outlook.roll.borrow().clone().unwrap_or(Err("etcd has not answered yet".into()));
    let unavailable = |message: &str| failure(StatusCode::SERVICE_UNAVAILABLE, message);
    let router = Router::new()
        .route(
            "/health",
            get(async || (StatusCode::SERVICE_UNAVAILABLE, Json(json!({ "writable": false, "paused": false })))),
        )
        .route(
            "/metrics",
            get(async |State(outlook): State<Arc<Outlook>>| {
                let gauges = [("serving", false), ("writable", false), ("mirroring", outlook.is_mirroring())];
                super::metrics::explain(
                    &gauges
                        .map(|(name, is_so)| {
                            format!("# TYPE lockstep_{name} gauge\nlockstep_{name} {}\n", u8::from(is_so))
                        })
                        .concat(),
                )
            }),
        )
        .route(
            "/v1/proxies",
            get(async move |State(outlook): State<Arc<Outlook>>| {
                roll(&outlook).map(|roll| Json(ProxyStatus::all(roll, |_| None))).map_err(|cause| unavailable(&cause))
            }),
        )
        .route(
            "/v1/reload",
            post(async move || -> Answer {
                reload().map_err(|error| CommandError::Conflict(format!("the old configuration stays: {error:#}")))?;
                Ok(Json(json!({ "needs_restart": [] })))
            }),
        )
        .fallback(async move |State(outlook): State<Arc<Outlook>>| {
            unavailable(&match roll(&outlook) {
                Ok(Roll { serving: Some(Card { address, admin, .. }), .. }) => {
                    format!("this proxy stands by. The proxy {address} serves, with its admin port at {admin}")
                }
                Ok(_) => "this proxy stands by, and none serves at present".into(),
                Err(cause) => format!("this proxy stands by, and {cause}"),
            })
        });
    let live = Arc::new(ArcSwap::from_pointee(config.clone()));
    port::open(live, Arc::new(ArcSwapOption::empty()), router.with_state(outlook)).await
}
