//! The `[[consumers]]` tables.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;

use super::{Secret, positive_duration};

/// One entry of `[[consumers]]`.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Consumer {
    /// What admins call it. Its position is kept under this name.
    pub name: String,
    /// Where its events go.
    pub sink: Destination,
    /// With none, all.
    #[serde(default)]
    pub databases: Vec<String>,
    /// With none, all.
    #[serde(default)]
    pub tables: Vec<String>,
    /// Where it begins, the first time.
    #[serde(default)]
    pub start: Beginning,
    /// Whether the proxy itself delivers, and not only `lockstep cdc run`.
    #[serde(default)]
    pub in_proxy: bool,
}

/// Where a consumer's events go.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Destination {
    /// To the end of a file.
    File(PathBuf),
    /// To standard output.
    Stdout,
    /// To an HTTP server.
    Webhook(Webhook),
}

/// An HTTP server that takes events by POST.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Webhook {
    /// It can hold a secret of its own.
    #[serde(deserialize_with = "http_url")]
    pub url: Secret,
    /// A bearer token.
    pub token: Option<Secret>,
    /// The most events in one request.
    #[serde(default = "default_batch_size")]
    pub batch_size: NonZeroU32,
    /// How long one request may take.
    #[serde(default = "default_timeout", deserialize_with = "positive_duration")]
    pub timeout: Duration,
}

/// Where a new consumer begins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Beginning {
    /// With the next commit.
    #[default]
    Now,
    /// With the oldest commit that the journal holds.
    Earliest,
    /// With all rows, and then the commits after those.
    Snapshot,
}

pub(super) fn http_url<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Secret, D::Error> {
    let url = Secret::deserialize(deserializer)?;
    let is_http =
        url.expose().parse::<ureq::http::Uri>().is_ok_and(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
    if is_http {
        Ok(url)
    } else {
        Err(serde::de::Error::custom("a webhook's address must be a whole http:// or https:// URL"))
    }
}

fn default_batch_size() -> NonZeroU32 {
    const { NonZeroU32::new(1000).unwrap() }
}

fn default_timeout() -> Duration {
    Duration::from_secs(10)
}
