//! The commands that a running proxy carries out, through its admin port.

use std::num::NonZeroU16;

use anyhow::{Context, bail, ensure};
use clap::Subcommand;
use serde_json::{Value, json};

use super::output::{Output, Unwell, cell, table, with_spinner};
use super::{cdc, ids, recover};
use crate::admin::Problem;
use crate::admin::client::{Client, encoded};
use crate::cluster::NodeStatus;
use crate::config::Config;

#[derive(Subcommand)]
pub enum Command {
    /// Show the state of each node, and what is wrong. It exits with 3 if anything is
    Status,
    /// List what is wrong, and what to do about it
    Problems,
    /// Exit with 0 if the proxy takes writes
    Health {
        /// Or if it stands by, and another proxy serves
        #[arg(long)]
        or_standby: bool,
    },
    /// List the cluster's recent events
    Events {
        /// How many
        #[arg(long, short = 'n', default_value = "30")]
        last: u32,
    },
    /// List the clients
    Clients,
    /// List the pools of connections
    Pools,
    /// List the serving proxy and the standbys
    Proxies,
    /// Have a standby serve in this proxy's place
    HandOver {
        /// Its address, as "lockstep proxies" shows it
        #[arg(long, value_name = "HOST:PORT")]
        to: Option<String>,
    },
    /// Show how far the syncing nodes have come
    Syncs,
    /// Stop a node's sync, and leave it inactive
    Cancel { node: String },
    /// Set a node's share of the reads
    Weight { node: String, weight: u16 },
    /// Hold new transactions back, and wait for the open ones
    Pause,
    /// End a pause
    Resume,
    /// Read the configuration again
    Reload,
    /// Bring a node back into service, and mend it if need be
    Activate {
        node: String,
        #[command(flatten)]
        how: recover::How,
        /// Say what would change, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Compare the rows and schemas of the active nodes. It exits with 3 if they differ
    Verify,
    /// Show the change consumers, follow changes, or deliver them
    Cdc {
        #[command(subcommand)]
        command: Option<cdc::Command>,
    },
    /// List, create and repair ID counters
    Ids {
        #[command(subcommand)]
        command: Option<ids::Command>,
    },
    /// Take an image of all databases, for rollback and restore
    Image,
    /// Rebuild an empty server as the cluster was at some moment
    Restore {
        /// A time with its zone, or a position
        #[arg(long, value_name = "TIME|POSITION")]
        until: String,
        host: String,
        #[arg(default_value = "5432")]
        port: NonZeroU16,
    },
    /// Take a node out of service, until it is activated
    Deactivate {
        node: String,
        /// Even if writes then stop
        #[arg(long)]
        force: bool,
    },
    /// Make a node the lead
    Promote {
        node: String,
        /// Even if it lacks commits, which are then lost
        #[arg(long)]
        force: bool,
    },
    /// Add a node that is empty, identical to the lead, or a base backup of a member
    Add {
        node: String,
        host: String,
        #[arg(default_value = "5432")]
        port: NonZeroU16,
        #[command(flatten)]
        how: recover::How,
    },
    /// Take a node out of the cluster
    Remove {
        node: String,
        /// Even if writes then stop
        #[arg(long)]
        force: bool,
    },
    /// List a database's name entries: its creates, renames, truncates, removes and other changes
    Names {
        #[arg(long, short, default_value = "postgres")]
        database: String,
        /// Read this node's log, and not the lead's
        #[arg(long)]
        node: Option<String>,
        /// Say whether this node's log is the same
        #[arg(long, value_name = "NODE")]
        compare: Option<String>,
    },
}

/// `config` is for the one command that reads the data folder.
pub fn run(
    client: &Client,
    command: Command,
    output: Output,
    config: impl FnOnce() -> anyhow::Result<Config>,
) -> anyhow::Result<()> {
    let (get, post) = (|path: &str| client.call("GET", path), |path: &str| client.call("POST", path));
    let path = |node: &str| format!("/v1/nodes/{}", encoded(node));
    let act = |node: &str, action: &str, result: &str| {
        output.show(&post(&format!("{}/{action}", path(node)))?, format!("{node} {result}"))
    };
    match command {
        Command::Status => status(client, output),
        Command::Problems => output.list(&get("/v1/problems")?, ["what", "fix"]),
        Command::Health { or_standby } => match client.is_healthy()? {
            true => output.show(&json!({ "writable": true }), "the proxy takes writes"),
            false if or_standby && get("/v1/proxies")?[0]["serving"] == true && get("/v1/nodes").is_err() => {
                output.show(&json!({ "writable": false }), "the proxy stands by")
            }
            false => bail!(Unwell("the proxy takes no writes: run \"lockstep status\"")),
        },
        Command::Events { last } => output.list(&get(&format!("/v1/events?last={last}"))?, ["time", "message"]),
        Command::Clients => output.list(
            &get("/v1/clients")?,
            ["user", "database", "application", "address", "since", "state", "node", "pid"],
        ),
        Command::Pools => output.list(&get("/v1/pools")?, ["database", "user", "node", "busy", "idle"]),
        Command::Proxies => output.list(&get("/v1/proxies")?, ["address", "serving", "behind", "admin"]),
        Command::HandOver { to } => {
            let answer = post(&format!("/v1/hand-over?{}", serde_urlencoded::to_string([("to", to)])?))?;
            output.show(&answer, format!("{} serves", cell(&answer["serving"])))
        }
        Command::Syncs => output.list(
            &get("/v1/syncs")?,
            ["node", "strategy", "component", "tables_done", "tables_total", "inserted", "updated", "deleted"],
        ),
        Command::Cancel { node } => act(&node, "cancel", "is inactive"),
        Command::Weight { node, weight } => {
            act(&node, &format!("weight?weight={weight}"), &format!("has the weight {weight}"))
        }
        Command::Pause => {
            let answer = post("/v1/pause")?;
            output.show(&answer, format!("paused, with {} transactions still open", answer["open_transactions"]))
        }
        Command::Resume => output.show(&post("/v1/resume")?, "resumed"),
        Command::Reload => {
            let answer = post("/v1/reload")
                .context("cannot reload (after a change of the admin port's token or TLS, send the proxy SIGHUP)")?;
            let left = answer["needs_restart"]
                .as_array()
                .into_iter()
                .flatten()
                .map(|name| format!("\n{} takes a restart", cell(name)));
            output.show(&answer, format!("reloaded{}", left.collect::<String>()))
        }
        Command::Activate { node, how, dry_run } => recover::activate(
            client,
            &node,
            &format!("{}/activate?dry_run={dry_run}&", path(&node)),
            &how,
            &Value::Null,
            output,
        ),
        Command::Add { node, host, port, how } => {
            let body = json!({ "name": node, "host": host, "port": (!host.contains("://")).then_some(port) });
            recover::activate(client, &node, "/v1/nodes?", &how, &body, output)
        }
        Command::Deactivate { node, force } => act(&node, &format!("deactivate?force={force}"), "is inactive"),
        Command::Promote { node, force } => {
            let answer = post(&format!("{}/promote?force={force}", path(&node)))?;
            output.show(
                &answer,
                answer["lost"]
                    .as_str()
                    .map_or(format!("{node} leads"), |loss| format!("{node} leads. That loses {loss}")),
            )
        }
        Command::Remove { node, force } => output
            .show(&client.call("DELETE", &format!("{}?force={force}", path(&node)))?, format!("{node} is removed")),
        Command::Cdc { command } => cdc::run(config, client, command, output),
        Command::Ids { command } => ids::run(client, command, output),
        Command::Verify => recover::verify(client, output),
        Command::Image => with_spinner("taking an image", || post("/v1/images"))
            .and_then(|answer| output.show(&answer, format!("the image is in {}", cell(&answer["folder"])))),
        Command::Restore { until, host, port } => {
            let answer = with_spinner("restoring", || {
                client.post("/v1/restore", &json!({ "host": host, "port": port, "until": until }))
            })?;
            let positions = answer["positions"].as_object().into_iter().flatten();
            output.show(
                &answer,
                table(["database", "position"], positions.map(|(name, position)| [cell(&json!(name)), cell(position)])),
            )
        }
        Command::Names { database, node, compare } => {
            let log = |node: &Option<String>| {
                let query: Vec<_> =
                    node.iter().map(|node| ("node", node.as_str())).chain([("database", database.as_str())]).collect();
                client.get::<Vec<Value>>("/v1/names", &query)
            };
            match log(&node)? {
                entries if compare.is_some() => {
                    output.show(&json!({ "equal": true }), comparison(&entries, &log(&compare)?)?)
                }
                entries if output.is_json => entries.iter().try_for_each(|entry| output.show(entry, "")),
                entries => output.list(&entries.into(), ["position", "operation", "kind", "name", "old_name", "role"]),
            }
        }
    }
}

fn status(client: &Client, output: Output) -> anyhow::Result<()> {
    let answer = client.call("GET", "/v1/nodes")?;
    let rows = serde_json::from_value::<Vec<NodeStatus>>(answer.clone())?.into_iter().map(|node| {
        let state = match (node.lead, &node.progress) {
            (true, _) => format!("{}, lead", node.state),
            (_, Some(report)) => format!(
                "{} by {}, {} of {} tables",
                node.state, report.strategy, report.tables_done, report.tables_total
            ),
            _ => node.state.to_string(),
        };
        [
            node.name,
            format!("{}:{}", node.host, node.port),
            state,
            cell(&json!(node.behind)),
            node.load.to_string(),
            node.weight.to_string(),
        ]
    });
    let mut parts = vec![table(["node", "address", "state", "behind", "load", "weight"], rows)];
    let (consumers, problems): (Vec<_>, Vec<Problem>) =
        (client.get("/v1/consumers", &[])?, client.get("/v1/problems", &[])?);
    parts.extend((!consumers.is_empty()).then(|| cdc::describe(&consumers)));
    parts.extend(problems.iter().map(|Problem { what, fix }| format!("! {}\n  {fix}", cell(&json!(what)))));
    output.show(&answer, parts.join("\n\n"))?;
    ensure!(problems.is_empty(), Unwell("the cluster needs attention"));
    Ok(())
}

fn comparison(left: &[Value], right: &[Value]) -> anyhow::Result<String> {
    match left.iter().zip(right).find(|(left, right)| left != right) {
        Some((left, right)) => bail!("the logs differ:\n{left}\n{right}"),
        None if left.len() != right.len() => bail!("one log has {} entries, and the other {}", left.len(), right.len()),
        None => Ok(format!("the logs are equal, with {} entries", left.len())),
    }
}
