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

pub struct Exporter(PrometheusHandle);

impl Exporter {
    pub fn install() -> anyhow::Result<Exporter> {
        let handle = PrometheusBuilder::new().set_buckets(SECONDS)?.install_recorder()?;
        metrics::describe_counter!("lockstep_commits_total", "Commits that waited for the followers.");
        metrics::describe_histogram!("lockstep_commit_wait_seconds", "How long a commit's reply was held.");
        metrics::describe_gauge!("lockstep_clients", "Clients that are logged in.");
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
        text
    }
}
