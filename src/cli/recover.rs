//! The commands that mend and compare nodes, with their progress and their reports.

use std::time::Duration;

use anyhow::ensure;
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::{Value, json};

use super::output::{Output, Unwell, cell, table, with_spinner};
use crate::admin::client::{Client, encoded};
use crate::cluster::{NodeStatus, Verdict};
use crate::recovery::Report;

const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct How {
    /// auto, replay, differential, full, rollback, passive, or one from the configuration
    #[arg(long, default_value = "auto")]
    strategy: String,
    /// Even if that overwrites data which was never the cluster's
    #[arg(long)]
    force: bool,
}

/// Calls `path`, which ends where a parameter can follow, and shows the node's progress meanwhile.
pub fn activate(
    client: &Client,
    node: &str,
    path: &str,
    how: &How,
    body: &Value,
    output: Output,
) -> anyhow::Result<()> {
    let bar = ProgressBar::no_length()
        .with_style(ProgressStyle::with_template("{spinner} {msg} {wide_bar} {pos}/{len} tables, {elapsed}")?);

    let path = format!("{path}strategy={}&force={}", encoded(&how.strategy), how.force);
    let answer = std::thread::scope(|scope| {
        let call = scope.spawn(|| client.post(&path, body));
        while !call.is_finished() && !bar.is_hidden() {
            let nodes: Vec<NodeStatus> = client.get("/v1/nodes", &[]).unwrap_or_default();
            if let Some(report) =
                nodes.into_iter().find(|status| status.name == node).and_then(|status| status.progress)
            {
                bar.set_message(format!(
                    "{}: {}, {} rows",
                    report.strategy,
                    report.component,
                    report.inserted + report.updated + report.deleted
                ));
                bar.set_length(report.tables_total);
                bar.set_position(report.tables_done);
            }
            bar.tick();
            std::thread::sleep(POLL_INTERVAL);
        }
        call.join().expect("the call does not panic")
    });
    bar.finish_and_clear();
    let answer = answer?;
    output.show(&answer, describe(node, serde_json::from_value(answer.clone())?))
}

fn describe(node: &str, report: Report) -> String {
    let mut lines = vec![match report.needed {
        None => format!("{node} is active, by {}", report.strategy),
        Some(true) => format!("{node} needs recovery, by {}. Nothing was changed", report.strategy),
        Some(false) => format!("{node} needs no recovery"),
    }];
    lines.extend(report.schema.iter().map(|note| cell(&json!(note))));
    if !report.tables.is_empty() {
        let rows = report.tables.iter().map(|one| {
            [json!(one.database), json!(one.table), json!(one.inserted), json!(one.updated), json!(one.deleted)]
        });
        lines.push(table(
            ["database", "table", "inserted", "updated", "deleted"],
            rows.map(|row| row.each_ref().map(cell)),
        ));
    }
    lines.extend(report.discarded.map(|file| format!("The rows that were taken out of it are in {file}")));
    lines.join("\n")
}

pub fn verify(client: &Client, output: Output) -> anyhow::Result<()> {
    let answer = with_spinner("comparing the nodes", || client.call("POST", "/v1/verify"))?;
    let Verdict { identical, nodes, differences } = serde_json::from_value(answer.clone())?;
    let text = match identical {
        true if nodes.is_empty() => "no follower is active, so there is nothing to compare".into(),
        true => format!("identical to the lead: {}", nodes.join(", ")),
        false => {
            let rows = differences.into_iter().map(|one| {
                let counts =
                    one.table.map(|_| format!("{} missing, {} changed, {} extra", one.missing, one.changed, one.extra));
                [one.node, one.database, one.what, counts.unwrap_or_default(), one.keys.join(" ")]
                    .map(|text| cell(&json!(text)))
            });
            table(["node", "database", "what", "rows", "keys"], rows)
        }
    };
    output.show(&answer, text)?;
    ensure!(
        identical,
        Unwell("the nodes differ. \"lockstep activate NODE --strategy differential\" makes one like the lead")
    );
    Ok(())
}
