//! The admin port's door: its limits, TLS, the tokens, and the web page, which holds no data and needs no token.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use arc_swap::{ArcSwap, ArcSwapOption};
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::{Method, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use subtle::ConstantTimeEq;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::CancellationToken;
use tower::Layer;

use super::{failure, ids};
use crate::config::{Config, Secret};
use crate::net::{self, Lobby, ServerTls, Stream};

const HEAD_PATIENCE: Duration = Duration::from_secs(30);
/// Connections that have not shown a token.
const STRANGERS_MAX: usize = 512;
/// The same holds for a request's head.
const BODY_LENGTH_MAX: usize = 64 * 1024;
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'";
const PAGE: [(&str, &str, &str); 3] = [
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/page.css", "text/css", include_str!("page/page.css")),
    ("/page.js", "text/javascript; charset=utf-8", include_str!("page/page.js")),
];

/// Is cancelled once a connection has shown a token.
#[derive(Clone, Default)]
struct Trust(CancellationToken);

pub fn load_tls(config: &Config) -> anyhow::Result<Option<Arc<ServerTls>>> {
    config
        .admin
        .tls
        .as_ref()
        .map(|tls| ServerTls::load(&tls.certificate, &tls.key, "http/1.1").map(Arc::new))
        .transpose()
}

pub async fn open(live: Arc<ArcSwap<Config>>, tls: Arc<ArcSwapOption<ServerTls>>, calls: Router) -> anyhow::Result<()> {
    let (config, mut router) = (live.load_full(), calls.layer(middleware::from_fn_with_state(live, authorize)));
    for (path, media_type, text) in PAGE {
        let headers = [
            (header::CONTENT_TYPE, media_type),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router = router.route(path, get(async move || (headers, text)));
    }
    tls.store(load_tls(&config)?);
    let listener = TcpListener::bind(config.admin.listen)
        .await
        .with_context(|| format!("cannot listen on {}", config.admin.listen))?;
    tokio::spawn(accept(listener, tls, router.layer(DefaultBodyLimit::max(BODY_LENGTH_MAX))));
    Ok(())
}

async fn accept(listener: TcpListener, tls: Arc<ArcSwapOption<ServerTls>>, router: Router) {
    let lobby = Arc::new(Lobby::new(STRANGERS_MAX.min(net::descriptors() / 8)));
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let (lobby, trust) = (lobby.clone(), Trust::default());
        let mut serve = Box::pin(serve(stream, tls.load_full(), router.clone(), trust.clone()));
        tokio::spawn(async move {
            if let Some(None) = lobby.admit(trust.0.run_until_cancelled(&mut serve)).await {
                drop(serve.await);
            }
        });
    }
}

async fn serve(stream: TcpStream, tls: Option<Arc<ServerTls>>, router: Router, trust: Trust) -> anyhow::Result<()> {
    net::tune(&stream)?;
    let stream: Box<dyn Stream> = match tls {
        Some(tls) => Box::new(tls.acceptor.accept(stream).await?),
        None => Box::new(stream),
    };
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_PATIENCE).max_buf_size(BODY_LENGTH_MAX);
    let service = TowerToHyperService::new(Extension(trust).layer(router));
    Ok(http.serve_connection(TokioIo::new(stream), service).await?)
}

async fn authorize(State(live): State<Arc<ArcSwap<Config>>>, request: Request, next: Next) -> Response {
    let credentials =
        request.headers().get(header::AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(7));
    let given =
        credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"Bearer ")).map_or(&[][..], |(_, given)| given);
    let is = |token: Option<&Secret>| token.is_some_and(|token| given.ct_eq(token.expose().as_bytes()).into());
    let (config, path) = (live.load_full(), request.uri().path());
    let (is_reader, draws) = (is(config.admin.read_token.as_ref()), path.starts_with("/segments/"));
    // The feed of changes shows rows, and not the cluster's state.
    let only_looks = request.method() == Method::GET && path != "/v1/changes";
    if is(Some(&config.admin.token)) || is_reader && only_looks || draws && is(config.ids.token.as_ref()) {
        request.extensions().get::<Trust>().iter().for_each(|trust| trust.0.cancel());
        next.run(request).await
    } else if path == "/health" {
        next.run(request).await
    } else if draws {
        ids::failure(StatusCode::UNAUTHORIZED, "401", "send a token as \"Authorization: Bearer TOKEN\"")
    } else if is_reader {
        failure(StatusCode::FORBIDDEN, "this token only shows the cluster's state: use the admin token")
    } else {
        let refusal = failure(StatusCode::UNAUTHORIZED, "send the admin token as \"Authorization: Bearer TOKEN\"");
        ([(header::WWW_AUTHENTICATE, "Bearer")], refusal).into_response()
    }
}
