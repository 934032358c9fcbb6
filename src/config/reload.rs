//! Which settings a reload changes, and which take a restart.

use std::collections::{BTreeMap, BTreeSet};

use toml::{Table, Value};
use xxhash_rust::xxh3::xxh3_64;

use super::Config;

/// Settings and whole tables that are read from the cluster's live configuration. So are the nodes' weights.
const RELOADABLE: [&str; 11] = [
    "access",
    "admin.read_token",
    "admin.tls",
    "admin.token",
    "admin.url",
    "backend.password",
    "balancer",
    "events",
    "ids",
    "timeouts",
    "tls",
];

/// A hash of each other setting that a file has.
#[derive(Clone, Debug, Default)]
pub struct Fixed(BTreeMap<String, u64>);

impl Fixed {
    pub fn of(text: &str) -> Fixed {
        let mut file: Table = toml::from_str(text).unwrap_or_default();
        let nodes = file.get_mut("nodes").and_then(Value::as_array_mut).into_iter().flatten();
        nodes.filter_map(Value::as_table_mut).for_each(|node| drop(node.remove("weight")));
        let settings =
            file.into_iter().filter(|(name, _)| !RELOADABLE.contains(&name.as_str())).flat_map(|(name, value)| {
                match value {
                    Value::Table(table) => {
                        table.into_iter().map(|(key, value)| (format!("{name}.{key}"), value)).collect()
                    }
                    value => vec![(name, value)],
                }
            });
        let fixed = settings.filter(|(name, _)| !RELOADABLE.contains(&name.as_str()));
        Fixed(fixed.map(|(name, value)| (name, xxh3_64(value.to_string().as_bytes()))).collect())
    }
}

impl Config {
    /// The settings that differ in `new`, and that a reload does not change.
    pub fn needs_restart_for(&self, new: &Config) -> Vec<String> {
        let (Fixed(old), Fixed(new)) = (&self.fixed, &new.fixed);
        let names: BTreeSet<_> = old.keys().chain(new.keys()).collect();
        names.into_iter().filter(|&name| old.get(name) != new.get(name)).cloned().collect()
    }
}
