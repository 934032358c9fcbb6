//! Blocking HTTP calls: to the admin port, to etcd, and to webhooks.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use tokio_rustls::rustls::crypto::aws_lc_rs::default_provider;
use ureq::Agent;
use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig};

use crate::config::Webhook;

const PAUSE_MIN: Duration = Duration::from_millis(100);
const PAUSE_MAX: Duration = Duration::from_secs(30);

/// Delivers to one webhook. Its URL and its token reach no message.
pub struct Courier {
    pub settings: Webhook,
    owner: String,
    agent: Agent,
}

/// A client that goes straight to its server, follows no redirect, and takes any status.
fn agent(timeout: Option<Duration>, roots: RootCerts, identity: Option<ClientCert>) -> Agent {
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(Arc::new(default_provider()))
        .root_certs(roots)
        .client_cert(identity);
    let config = Agent::config_builder().proxy(None).max_redirects(0).http_status_as_error(false);
    config.timeout_global(timeout).timeout_connect(Some(Duration::from_secs(10))).tls_config(tls.build()).build().into()
}

/// One that waits for any length of time, and trusts these authorities or else the system's.
/// `identity` is its own certificate and key.
pub fn http_agent(authorities: Option<&Path>, identity: Option<(&Path, &Path)>) -> anyhow::Result<Agent> {
    let read = |file: &Path| -> anyhow::Result<Vec<_>> {
        Ok(super::certificates(file)?.iter().map(|der| Certificate::from_der(der).to_owned()).collect())
    };
    let identity = identity.map(|(certificate, key)| {
        let private = std::fs::read(key).map_err(ureq::Error::Io).and_then(|pem| PrivateKey::from_pem(&pem));
        let private = private.with_context(|| format!("cannot read a private key from {}", key.display()))?;
        anyhow::Ok(ClientCert::new_with_certs(&read(certificate)?, private))
    });
    let roots = authorities.map(read).transpose()?.map_or(RootCerts::PlatformVerifier, Into::into);
    Ok(agent(None, roots, identity.transpose()?))
}

impl Courier {
    pub fn new(settings: &Webhook, owner: String) -> Courier {
        Courier {
            settings: settings.clone(),
            owner,
            agent: agent(Some(settings.timeout), RootCerts::PlatformVerifier, None),
        }
    }

    /// Tries until the receiver has taken the body, with longer and longer pauses, or until it should give up.
    pub fn post(&self, content_type: &str, body: &[u8], gives_up: &dyn Fn(&str) -> bool) -> io::Result<()> {
        let mut pause = PAUSE_MIN;
        loop {
            let mut request = self.agent.post(self.settings.url.expose()).content_type(content_type);
            if let Some(token) = &self.settings.token {
                request = request.header("Authorization", format!("Bearer {}", token.expose()));
            }
            let failure = match request.send(body) {
                Ok(response) if response.status().is_success() => {
                    let _ = response.into_body().read_to_vec();
                    return Ok(());
                }
                Ok(response) => format!("it answered {}", response.status()),
                Err(ureq::Error::BadUri(_)) => "its URL cannot be used".into(),
                Err(error) => error.to_string(),
            };
            tracing::warn!("the webhook of {} is tried again in {pause:?}: {failure}", self.owner);
            let deadline = Instant::now() + pause;
            while Instant::now() < deadline {
                if gives_up(&failure) {
                    return Err(io::Error::other(format!("its webhook had not taken a batch yet: {failure}")));
                }
                std::thread::sleep(PAUSE_MIN);
            }
            pause = PAUSE_MAX.min(2 * pause);
        }
    }
}
