//! The `[etcd]` table.

use std::net::SocketAddr;
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;
use ureq::http::Uri;

use super::{Node, Secret, positive_duration};

/// etcd grants no shorter lease with its default settings.
const LEASE_MIN: Duration = Duration::from_secs(2);

/// The `[etcd]` table, with which several proxies stand by for each other.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Etcd {
    endpoints: Spanned<Vec<String>>,
    /// What this cluster's keys start with.
    #[serde(default = "default_prefix")]
    pub prefix: String,
    /// `HOST:PORT`, at which the other proxies reach this one's `listen`.
    #[serde(default)]
    pub advertise: String,
    /// How long a proxy may be silent before another takes over.
    #[serde(default = "default_lease", deserialize_with = "positive_duration")]
    pub lease: Duration,
    /// A user of etcd's.
    pub user: Option<String>,
    /// That user's password.
    pub password: Option<Secret>,
    /// A PEM file of the authorities that sign etcd's certificates, in place of the system's.
    pub ca: Option<PathBuf>,
    /// A PEM file with a client certificate.
    pub certificate: Option<PathBuf>,
    /// A PEM file with its private key.
    pub key: Option<PathBuf>,
}

impl Etcd {
    /// The members' URLs, each with no slash at its end.
    pub fn endpoints(&self) -> &[String] {
        self.endpoints.get_ref()
    }

    /// The host and the port of a proxy, from what it advertises.
    pub fn split(address: &str) -> Option<(String, NonZeroU16)> {
        Node::address_in(&format!("postgres://{address}"))
            .ok()
            .filter(|(_, port)| address.ends_with(&format!(":{port}")))
    }

    pub(super) fn fault(&self, cause: &str) -> (usize, String) {
        (self.endpoints.span().start, format!("under [etcd], {cause}"))
    }

    /// Checks the table, and fills in what follows from the rest of the file.
    pub(super) fn resolve(&mut self, folder: &Path, listen: SocketAddr) -> Result<(), (usize, String)> {
        let scheme = if self.ca.is_some() || self.certificate.is_some() { "https" } else { "http" };
        for endpoint in self.endpoints.get_mut() {
            let bare = endpoint.trim_end_matches('/');
            *endpoint = if bare.contains("://") { bare.into() } else { format!("{scheme}://{bare}") };
        }
        if !self.prefix.ends_with('/') {
            self.prefix.push('/');
        }
        if self.advertise.is_empty() {
            let own_name = nix::unistd::gethostname().ok().filter(|_| listen.ip().is_unspecified());
            self.advertise =
                own_name.map_or(listen.to_string(), |name| format!("{}:{}", name.display(), listen.port()));
        }
        let is_url = |endpoint: &String| {
            let uri = endpoint.parse::<Uri>().ok().filter(|_| !endpoint.contains(['@', ',']));
            uri.is_some_and(|uri| uri.path() == "/" && [Some(scheme), Some("https")].contains(&uri.scheme_str()))
        };
        let rules = [
            (!self.endpoints().is_empty(), "list at least one endpoint"),
            (
                self.endpoints().iter().all(is_url),
                "write each endpoint as \"http://HOST:PORT\", or with TLS as \"https://HOST:PORT\"",
            ),
            (Etcd::split(&self.advertise).is_some(), "write advertise as \"HOST:PORT\""),
            (
                self.lease >= LEASE_MIN && self.lease.subsec_nanos() == 0,
                "the lease must be whole seconds, and at least 2",
            ),
            (self.user.is_some() == self.password.is_some(), "a user and a password go together"),
            (self.certificate.is_some() == self.key.is_some(), "a certificate and a key go together"),
        ];
        rules.into_iter().try_for_each(|(holds, cause)| holds.then_some(()).ok_or_else(|| self.fault(cause)))?;
        [&mut self.ca, &mut self.certificate, &mut self.key]
            .into_iter()
            .flatten()
            .for_each(|path| *path = folder.join(&*path));
        self.password.iter_mut().try_for_each(|password| password.read(folder))
    }
}

fn default_prefix() -> String {
    "/lockstep/".into()
}

fn default_lease() -> Duration {
    Duration::from_secs(3)
}
