//! The `[[access]]` tables: who may log in from where.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::Deserialize;

/// One rule. What it leaves out matches anything.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    from: Option<Origin>,
    users: Option<Vec<String>>,
    databases: Option<Vec<String>>,
    tls: Option<bool>,
    #[serde(default = "super::yes")]
    allow: bool,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
enum Origin {
    /// The Unix socket.
    Local,
    Network(IpNet),
}

impl TryFrom<String> for Origin {
    type Error = String;

    fn try_from(text: String) -> Result<Origin, String> {
        let network = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)).map(Origin::Network);
        network
            .ok()
            .or((text == "local").then_some(Origin::Local))
            .ok_or(format!("{text:?} is not an address, a network such as 10.0.0.0/8, or local"))
    }
}

impl super::Config {
    /// Whether the first rule that matches lets a client in. With no rules at all, any may try its password.
    pub fn admits(&self, address: Option<IpAddr>, has_tls: bool, user: &str, database: &str) -> bool {
        let lists = |names: &Option<Vec<String>>, name: &str| {
            names.as_ref().is_none_or(|names| names.iter().any(|one| one == name))
        };
        let is_from = |origin: &Origin| match origin {
            Origin::Local => address.is_none(),
            Origin::Network(network) => address.is_some_and(|address| network.contains(&address.to_canonical())),
        };
        let matches = |rule: &&Rule| {
            rule.from.as_ref().is_none_or(is_from)
                && rule.tls.is_none_or(|tls| tls == has_tls)
                && lists(&rule.users, user)
                && lists(&rule.databases, database)
        };
        self.access.iter().find(matches).map_or(self.access.is_empty(), |rule| rule.allow)
    }
}
