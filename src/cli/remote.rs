//! The commands that a running proxy carries out, through its admin port.

use std::io::Write;

use anyhow::{bail, ensure};
use comfy_table::{Table, presets};
use serde_json::{Value, json};

use super::{Remote, cdc, ids, recover};
use crate::admin::client::Client;
use crate::cluster::NodeStatus;
use crate::config::{self, Config};
use crate::ids::Listing;

pub fn run(config: &Config, command: Remote) -> anyhow::Result<()> {
    let client = Client::new(&config.admin);
    let path = |node: &str| {
        ensure!(config::Node::is_name(node), "there is no node {node:?}");
        Ok(format!("/v1/nodes/{node}"))
    };
    let act = |node: &str, action: &str| client.post(&format!("{}/{action}", path(node)?), &Value::Null);
    let text = match command {
        Remote::Status { json: true } => client.get::<Value>("/v1/nodes", &[])?.to_string(),
        Remote::Status { json: false } => {
            let refused = client
                .get::<Vec<Listing>>("/v1/ids", &[])
                .unwrap_or_default()
                .into_iter()
                .filter(|counter| counter.refused);
            let warn = |Listing { namespace, name, .. }| {
                format!("\n\nThe ID counter {namespace}/{name} was rolled back: run \"lockstep ids repair\"")
            };
            let consumers: Vec<_> = client.get("/v1/consumers", &[])?;
            let consumers =
                if consumers.is_empty() { String::new() } else { format!("\n\n{}", cdc::describe(&consumers)) };
            status(client.get("/v1/nodes", &[])?) + &consumers + &refused.map(warn).collect::<String>()
        }
        Remote::Activate { node, how, dry_run } => recover::activate(
            &client,
            &node,
            &format!("{}/activate?dry_run={dry_run}&", path(&node)?),
            &how,
            &Value::Null,
        )?,
        Remote::Cdc { command, json } => return cdc::run(config, &client, command, json),
        Remote::Ids { command, json } => ids::run(&client, command, json)?,
        Remote::Verify { json } => return recover::verify(&client, json),
        Remote::Image => format!("the image is in {}", cell(&client.post("/v1/images", &Value::Null)?["folder"])),
        Remote::Restore { until, host, port } => {
            let answer = client.post("/v1/restore", &json!({ "host": host, "port": port, "until": until }))?;
            table(
                ["database", "position"],
                answer["positions"]
                    .as_object()
                    .into_iter()
                    .flatten()
                    .map(|(name, position)| [cell(&json!(name)), cell(position)]),
            )
        }
        Remote::Deactivate { node, force } => {
            act(&node, &format!("deactivate?force={force}")).map(|_| format!("{node} is inactive"))?
        }
        Remote::Promote { node, force } => match &act(&node, &format!("promote?force={force}"))?["lost"] {
            Value::String(loss) => format!("{node} leads. That loses {loss}"),
            _ => format!("{node} leads"),
        },
        Remote::Add { node, host, port, how } => {
            recover::activate(&client, &node, "/v1/nodes?", &how, &json!({ "name": node, "host": host, "port": port }))?
        }
        Remote::Remove { node, force } => {
            client.call("DELETE", &format!("{}?force={force}", path(&node)?)).map(|_| format!("{node} is removed"))?
        }
        Remote::Names { database, node, compare, json } => {
            let log = |node: &Option<String>| {
                let query: Vec<_> =
                    node.iter().map(|node| ("node", node.as_str())).chain([("database", database.as_str())]).collect();
                client.get::<Vec<Value>>("/v1/names", &query)
            };
            match (log(&node)?, compare.is_some(), json) {
                (entries, true, _) => comparison(&entries, &log(&compare)?)?,
                (entries, _, true) => entries.iter().map(Value::to_string).collect::<Vec<_>>().join("\n"),
                (entries, ..) => {
                    let columns = ["position", "operation", "kind", "name", "old_name", "role"];
                    table(columns, entries.iter().map(|entry| columns.map(|column| cell(&entry[column]))))
                }
            }
        }
    };
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

fn status(nodes: Vec<NodeStatus>) -> String {
    let rows = nodes.into_iter().map(|node| {
        let state = match (node.lead, &node.progress) {
            (true, _) => format!("{}, lead", node.state),
            (_, Some(report)) => format!(
                "{} by {}, {} of {} tables",
                node.state, report.strategy, report.tables_done, report.tables_total
            ),
            _ => node.state.to_string(),
        };
        [node.name, format!("{}:{}", node.host, node.port), state, cell(&json!(node.behind)), cell(&json!(node.reason))]
    });
    table(["node", "address", "state", "behind", "reason"], rows)
}

fn comparison(left: &[Value], right: &[Value]) -> anyhow::Result<String> {
    match left.iter().zip(right).find(|(left, right)| left != right) {
        Some((left, right)) => bail!("the logs differ:\n{left}\n{right}"),
        None if left.len() != right.len() => bail!("one log has {} entries, and the other {}", left.len(), right.len()),
        None => Ok(format!("the logs are equal, with {} entries", left.len())),
    }
}

/// Text for a part of a URL.
pub fn encoded(text: &str) -> String {
    percent_encoding::utf8_percent_encode(text, percent_encoding::NON_ALPHANUMERIC).to_string()
}

/// A value for the terminal. Names come from users, so control characters are spelt out.
pub fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text
            .chars()
            .map(|letter| if letter.is_control() { letter.escape_default().to_string() } else { letter.into() })
            .collect(),
        other => other.to_string(),
    }
}

pub fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header.map(str::to_uppercase)).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}
