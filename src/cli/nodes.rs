//! The commands that go to the nodes themselves, with no proxy running.

use anyhow::{Context, ensure};
use itertools::Itertools;

use crate::cluster;
use crate::config::{self, Config};
use crate::node::requirements::{self, Problem};
use crate::node::{Access, Node, install};

fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

/// The nodes in the file, and those that have been added to the cluster since.
fn all_nodes(config: &Config) -> anyhow::Result<Vec<config::Node>> {
    let added = cluster::stored_nodes(&config.data_dir)?;
    Ok(config.nodes().cloned().chain(added).unique_by(|node| node.name.clone()).collect())
}

pub fn check(config: &Config) -> anyhow::Result<()> {
    let access = Access::new(config)?;
    let (limit, nodes) = (config.timeouts.node, all_nodes(config)?);
    block_on(async {
        let mut unfit = 0;
        for address in &nodes {
            let silent = |_| {
                vec![Problem {
                    what: format!("no answer for {limit:?}"),
                    fix: "check the server, and any firewall before it".into(),
                }]
            };
            let problems = tokio::time::timeout(limit, requirements::problems(&Node::new(address, &access)))
                .await
                .unwrap_or_else(silent);
            println!(
                "{} ({}:{}): {}",
                address.name,
                address.host,
                address.port,
                if problems.is_empty() { "ready" } else { "not ready" }
            );
            problems.iter().for_each(|Problem { what, fix }| println!("  {what}\n    fix: {fix}"));
            unfit += usize::from(!problems.is_empty());
        }
        ensure!(unfit == 0, "{unfit} of {} nodes are not ready", nodes.len());
        Ok(())
    })
}

pub fn uninstall(config: &Config, names: &[String]) -> anyhow::Result<()> {
    let access = Access::new(config)?;
    let nodes = all_nodes(config)?;
    for name in names {
        ensure!(
            nodes.iter().any(|node| node.name == *name),
            "neither the configuration nor the cluster has a node \"{name}\""
        );
    }
    block_on(async {
        for address in nodes.iter().filter(|node| names.is_empty() || names.contains(&node.name)) {
            let databases = install::uninstall(&Node::new(address, &access))
                .await
                .with_context(|| format!("node {}", address.name))?;
            match databases.as_slice() {
                [] => println!("{}: Lockstep was not installed", address.name),
                _ => println!("{}: removed from {}", address.name, databases.join(", ")),
            }
        }
        if names.is_empty() {
            println!("The data folder {} is no longer needed.", config.data_dir.display());
        }
        Ok(())
    })
}
