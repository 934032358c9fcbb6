//! The admin port's door: TLS, the tokens, and the web page, which holds no data and needs no token.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::Router;
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::serve::Listener;
use subtle::ConstantTimeEq;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use super::{Proxy, Shared, failure, ids};
use crate::config::{Config, Secret};
use crate::net::{self, ServerTls, Stream};

const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(10);
const HANDSHAKES_MAX: usize = 128;
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'";
const PAGE: [(&str, &str, &str); 3] = [
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/page.css", "text/css", include_str!("page/page.css")),
    ("/page.js", "text/javascript; charset=utf-8", include_str!("page/page.js")),
];

struct Door {
    listener: TcpListener,
    proxy: Arc<Proxy>,
    handshakes: JoinSet<Option<(Box<dyn Stream>, SocketAddr)>>,
}

pub fn load_tls(config: &Config) -> anyhow::Result<Option<Arc<ServerTls>>> {
    config
        .admin
        .tls
        .as_ref()
        .map(|tls| ServerTls::load(&tls.certificate, &tls.key, "http/1.1").map(Arc::new))
        .transpose()
}

pub async fn open(proxy: &Arc<Proxy>, calls: Router) -> anyhow::Result<()> {
    let (config, mut router) =
        (&proxy.cluster.config, calls.layer(middleware::from_fn_with_state(proxy.clone(), authorize)));
    for (path, media_type, text) in PAGE {
        let headers = [
            (header::CONTENT_TYPE, media_type),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router = router.route(path, get(async move || (headers, text)));
    }
    proxy.tls.store(load_tls(config)?);
    let listener = TcpListener::bind(config.admin.listen)
        .await
        .with_context(|| format!("cannot listen on {}", config.admin.listen))?;
    tokio::spawn(
        axum::serve(Door { listener, proxy: proxy.clone(), handshakes: JoinSet::new() }, router).into_future(),
    );
    Ok(())
}

impl Listener for Door {
    type Io = Box<dyn Stream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Box<dyn Stream>, SocketAddr) {
        loop {
            let (stream, peer) = tokio::select! {
                accepted = Listener::accept(&mut self.listener), if self.handshakes.len() < HANDSHAKES_MAX => accepted,
                Some(ended) = self.handshakes.join_next() => match ended {
                    Ok(Some(secured)) => return secured,
                    _ => continue,
                },
            };
            let _ = net::tune(&stream);
            let Some(tls) = self.proxy.tls.load_full() else { return (Box::new(stream), peer) };
            let handshake = tokio::time::timeout(HANDSHAKE_PATIENCE, tls.acceptor.accept(stream));
            self.handshakes.spawn(async move { Some((Box::new(handshake.await.ok()?.ok()?) as _, peer)) });
        }
    }

    fn local_addr(&self) -> std::io::Result<SocketAddr> {
        self.listener.local_addr()
    }
}

async fn authorize(State(proxy): Shared, request: Request, next: Next) -> Response {
    let credentials =
        request.headers().get(header::AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(7));
    let given =
        credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"Bearer ")).map_or(&[][..], |(_, given)| given);
    let is = |token: Option<&Secret>| token.is_some_and(|token| given.ct_eq(token.expose().as_bytes()).into());
    let (config, path) = (proxy.cluster.live.load_full(), request.uri().path());
    let (is_reader, draws) = (is(config.admin.read_token.as_ref()), path.starts_with("/segments/"));
    // The feed of changes shows rows, and not the cluster's state.
    let only_looks = request.method() == Method::GET && path != "/v1/changes";
    if path == "/health"
        || is(Some(&config.admin.token))
        || is_reader && only_looks
        || draws && is(config.ids.token.as_ref())
    {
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
