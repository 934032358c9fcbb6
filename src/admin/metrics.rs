//! The Prometheus text at `/metrics`.

use std::fmt::Write;
use std::time::Duration;

use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};

use crate::cdc::Consumers;
use crate::cluster::{Cluster, State};
use crate::ids::Counters;

const SECONDS: &[f64] = &[0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0];
/// Samples are folded into their buckets this often, whether or not anyone reads them.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

/// By each metric's name, without `lockstep_`.
const MEANINGS: &[(&str, &str)] = &[
    ("apply_batches_total", "Batches of records that nodes have applied."),
    ("clients", "Clients that are logged in."),
    ("clients_waiting", "Clients that wait for a pooled connection."),
    ("commit_wait_seconds", "How long a commit's reply was held."),
    ("commits_total", "Commits that waited for the followers."),
    ("consumer_behind_records", "Journal records that a consumer has yet to commit."),
    ("consumer_failed", "Whether a consumer shows an error."),
    ("consumer_failures_total", "How often a consumer's manager has stopped with an error."),
    ("epoch", "Rises when the lead changes or restarts."),
    ("failovers_total", "Leads that were lost."),
    ("fences_total", "Markers that the proxy committed, to wait for earlier commits."),
    ("id_counters_refused", "ID counters that were rolled back, and are not repaired."),
    ("id_rollbacks_total", "Rollbacks of ID counters that were detected."),
    ("journal_bytes", "The size of the journal's files."),
    ("journal_records_total", "The index of the journal's last record."),
    ("lacks_standby", "Whether there should be a standby, and none mirrors this proxy."),
    ("lead_transactions_total", "Transactions that stayed on the lead, by reason."),
    ("login_failures_total", "Wrong passwords."),
    ("mirroring", "Whether this standby mirrors the serving proxy."),
    ("node_behind_records", "Journal records that a node has yet to apply."),
    ("node_changes_total", "How often a node has come into a state."),
    ("node_lead", "Whether a node leads."),
    ("node_state", "Whether a node is in a state."),
    ("opaque_commits_total", "Commits that needed the full ticket."),
    ("paused", "Whether new transactions are held back."),
    ("pool_connections", "Connections to a node for clients' use."),
    ("reads_total", "Balanced reads, by the node that ran them."),
    ("recovered_transactions_total", "Transactions that met a failover, by outcome."),
    ("recoveries_total", "Recoveries of nodes, by strategy."),
    ("serving", "Whether this proxy serves, and does not stand by."),
    ("sessions_ended_total", "Sessions whose state could not be rebuilt."),
    ("sweeps_total", "Fences that also looked for changes which leave no trace."),
    ("verify_differences", "Differences that the last comparison of the nodes found."),
    ("verify_passes_total", "Comparisons of the nodes."),
    ("writable", "Whether this proxy takes writes."),
];

pub struct Exporter(PrometheusHandle);

/// Puts each metric's meaning before its type.
pub fn explain(text: &str) -> String {
    let explained = |line: &str| {
        let name = line.strip_prefix("# TYPE lockstep_")?.split(' ').next()?;
        let (_, meaning) = MEANINGS.iter().find(|(known, _)| *known == name)?;
        Some(format!("# HELP lockstep_{name} {meaning}\n{line}"))
    };
    text.split_inclusive('\n').map(|line| explained(line).unwrap_or_else(|| line.into())).collect()
}

impl Exporter {
    pub fn install() -> anyhow::Result<Exporter> {
        let handle = PrometheusBuilder::new().set_buckets(SECONDS)?.install_recorder()?;
        for name in [
            "commits",
            "opaque_commits",
            "failovers",
            "fences",
            "sweeps",
            "apply_batches",
            "login_failures",
            "sessions_ended",
            "id_rollbacks",
            "verify_passes",
        ] {
            metrics::counter!(format!("lockstep_{name}_total")).increment(0);
        }
        let kept = handle.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(UPKEEP_INTERVAL).await;
                kept.run_upkeep();
            }
        });
        Ok(Exporter(handle))
    }

    pub fn render(&self, cluster: &Cluster, counters: &Counters, consumers: &Consumers) -> String {
        for status in consumers.statuses() {
            metrics::gauge!("lockstep_consumer_behind_records", "consumer" => status.name.clone())
                .set(status.behind as f64);
            metrics::gauge!("lockstep_consumer_failed", "consumer" => status.name)
                .set(u8::from(status.error.is_some()));
        }
        metrics::gauge!("lockstep_lacks_standby").set(u8::from(cluster.lacks_standby()));
        metrics::gauge!("lockstep_serving").set(1);
        metrics::gauge!("lockstep_writable").set(u8::from(cluster.is_writable()));
        metrics::gauge!("lockstep_paused").set(u8::from(cluster.is_paused()));
        metrics::gauge!("lockstep_id_counters_refused").set(counters.refused().len() as f64);
        let nodes = cluster.nodes();
        metrics::gauge!("lockstep_epoch").set(nodes.first().map_or(0, |node| node.epoch));
        metrics::gauge!("lockstep_journal_bytes").set(cluster.commits.journal.size() as f64);
        metrics::counter!("lockstep_journal_records_total").absolute(cluster.commits.journal.last());

        // Nodes come and go, so theirs are written afresh. Their names need no escaping.
        let mut text = self.0.render() + "# TYPE lockstep_node_state gauge\n";
        for node in &nodes {
            for state in [State::Active, State::Lagging, State::Syncing, State::Inactive, State::Failed] {
                let _ = writeln!(
                    text,
                    "lockstep_node_state{{node=\"{}\",state=\"{state}\"}} {}",
                    node.name,
                    u8::from(node.state == state)
                );
            }
        }
        text += "# TYPE lockstep_node_lead gauge\n";
        text.extend(
            nodes.iter().map(|node| format!("lockstep_node_lead{{node=\"{}\"}} {}\n", node.name, u8::from(node.lead))),
        );
        text += "# TYPE lockstep_node_behind_records gauge\n";
        text.extend(nodes.iter().filter_map(|node| {
            Some(format!("lockstep_node_behind_records{{node=\"{}\"}} {}\n", node.name, node.behind?))
        }));
        text += "# TYPE lockstep_pool_connections gauge\n";
        for host in cluster.hosts.all().iter() {
            let (name, usage) = (host.pool.node.name(), host.pool.usage());
            let (busy, idle) = usage.iter().fold((0, 0), |(busy, idle), group| (busy + group.busy, idle + group.idle));
            for (state, count) in [("busy", busy), ("idle", idle)] {
                let _ = writeln!(text, "lockstep_pool_connections{{node=\"{name}\",state=\"{state}\"}} {count}");
            }
        }
        explain(&text)
    }
}
