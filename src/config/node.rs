//! The `[[nodes]]` tables.

use std::num::NonZeroU16;

use serde::{Deserialize, Serialize};
use ureq::http::Uri;

const NAME_LENGTH_MAX: usize = 63;
const DEFAULT_PORT: NonZeroU16 = NonZeroU16::new(5432).unwrap();

/// One server.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "NodeEntry")]
pub struct Node {
    /// What admins call it.
    pub name: String,
    /// A host name, an address, or the folder of a Unix socket.
    pub host: String,
    /// Its port.
    pub port: NonZeroU16,
    /// Its share of the reads. With 0 it gets them only when no other node can.
    pub weight: u16,
}

/// A node as admins write it.
#[derive(Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a node with a name and a host")]
pub struct NodeEntry {
    name: String,
    /// A host name, an address, or the folder of a Unix socket.
    host: Option<String>,
    port: Option<NonZeroU16>,
    /// `postgres://HOST:PORT`, in place of the host and the port.
    url: Option<String>,
    /// Its share of the reads.
    weight: Option<u16>,
}

impl TryFrom<NodeEntry> for Node {
    type Error = String;

    fn try_from(NodeEntry { name, host, port, url, weight }: NodeEntry) -> Result<Node, String> {
        if !Node::is_name(&name) {
            return Err(format!("the node name {name:?} must be 1 to {NAME_LENGTH_MAX} letters, digits, - or _"));
        }
        let (host, port) = match (host, port, url) {
            (None, None, Some(url)) => Node::address_in(&url)?,
            (Some(url), None, None) if url.contains("://") => Node::address_in(&url)?,
            (Some(host), port, None) if !host.contains("://") => (host, port.unwrap_or(DEFAULT_PORT)),
            _ => return Err(format!("give node {name} either a host, with or without a port, or a url")),
        };
        if host.is_empty() || host.trim() != host {
            return Err(format!("the host {host:?} of node {name} is blank or has spaces around it"));
        }
        Ok(Node { name, host, port, weight: weight.unwrap_or(1) })
    }
}

impl Node {
    /// Whether it has the same host and port.
    pub fn is_at(&self, other: &Node) -> bool {
        (&self.host, self.port) == (&other.host, other.port)
    }

    /// Whether a node can be called this. Such a name needs no quoting in a URL or a metric.
    pub fn is_name(name: &str) -> bool {
        (1..=NAME_LENGTH_MAX).contains(&name.len())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
    }

    /// The host and the port in a `postgres://` URL. Its database does not matter, since all are replicated.
    pub fn address_in(url: &str) -> Result<(String, NonZeroU16), &'static str> {
        let read = || {
            let uri =
                url.parse::<Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("postgres" | "postgresql")))?;
            let host = uri.host().filter(|host| uri.query().is_none() && !host.contains(',') && !url.contains('@'))?;
            let port = uri.authority()?.as_str().strip_prefix(host)?.strip_prefix(':');
            Some((host.trim_matches(['[', ']']).to_owned(), port.map_or(Some(DEFAULT_PORT), |port| port.parse().ok())?))
        };
        read().ok_or("write a node's url as postgres://HOST:PORT. The user, the password and TLS go under [backend]")
    }
}
