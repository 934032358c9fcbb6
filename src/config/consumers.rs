//! The `[[consumers]]` tables.

use std::path::PathBuf;

use serde::Deserialize;

use super::Webhook;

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
