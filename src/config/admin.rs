//! The `[admin]` and `[events]` tables, and webhooks.

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;
use ureq::http::Uri;

use super::{Error, Secret, loopback, positive_duration};

/// The `[admin]` table.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Admin {
    /// Where the admin port listens.
    #[serde(default = "loopback::<6480>")]
    pub listen: SocketAddr,
    /// Where commands find it, if not at that address.
    pub url: Option<String>,
    /// The bearer token.
    pub token: Secret,
    /// A token that shows the cluster's state and changes nothing.
    pub read_token: Option<Secret>,
    /// With this, it speaks only HTTPS.
    pub tls: Option<AdminTls>,
}

/// The `[admin.tls]` table.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AdminTls {
    /// A PEM file with the certificate chain.
    pub certificate: PathBuf,
    /// A PEM file with its private key.
    pub key: PathBuf,
    /// A PEM file of the authorities that commands trust, in place of the system's.
    pub ca: Option<PathBuf>,
}

/// The `[events]` table.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Events {
    /// It gets each event in a request of its own.
    pub webhook: Option<Webhook>,
}

/// An HTTP server that takes events by POST.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = r#"a table such as { url = "…" }"#)]
pub struct Webhook {
    /// It can hold a secret of its own.
    pub url: Secret,
    /// A bearer token.
    pub token: Option<Secret>,
    pub(super) batch_size: Option<toml::Spanned<NonZeroU32>>,
    /// How long one request may take.
    #[serde(default = "default_timeout", deserialize_with = "positive_duration")]
    pub timeout: Duration,
}

impl Admin {
    /// Reads this table alone, so that commands need none of the proxy's other secrets.
    pub fn load(file: &Path) -> Result<Admin, Error> {
        #[derive(Deserialize)]
        struct Part {
            admin: Admin,
        }
        let text = super::read(file)?;
        let resolve = |Part { mut admin }| admin.resolve(file.parent().unwrap_or(Path::new(""))).map(|()| admin);
        super::decode(&text).and_then(resolve).map_err(|fault| super::invalid(&text, file, fault))
    }

    /// The port's URL. `host` is where to find it if it listens on every address.
    pub fn url(&self, host: &str) -> String {
        let address = match self.listen.ip().is_unspecified() {
            true => format!("{host}:{}", self.listen.port()),
            false => self.listen.to_string(),
        };
        self.url.clone().unwrap_or(format!("{}://{address}", if self.tls.is_some() { "https" } else { "http" }))
    }

    /// Fetches the admin token, and has paths start at `folder`.
    pub(super) fn resolve(&mut self, folder: &Path) -> Result<(), (usize, String)> {
        let files =
            self.tls.iter_mut().flat_map(|tls| [&mut tls.certificate, &mut tls.key].into_iter().chain(&mut tls.ca));
        files.for_each(|path| *path = folder.join(&*path));
        self.token.read(folder)
    }
}

impl Webhook {
    /// The most change events in one request.
    pub fn batch_size(&self) -> usize {
        self.batch_size.as_ref().map_or(1000, |size| size.get_ref().get() as usize)
    }

    pub(super) fn read_secrets(&mut self, folder: &Path) -> Result<(), (usize, String)> {
        self.token.iter_mut().chain([&mut self.url]).try_for_each(|secret| secret.read(folder))?;
        match self.url.expose().parse::<Uri>() {
            Ok(uri) if matches!(uri.scheme_str(), Some("http" | "https")) => Ok(()),
            _ => Err(self.url.fault("a webhook's address must be a whole http:// or https:// URL")),
        }
    }
}

fn default_timeout() -> Duration {
    Duration::from_secs(10)
}
