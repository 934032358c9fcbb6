//! Lockstep beside its peers, on real servers with the same settings. `scripts/bench` runs it.
//!
//! Arguments choose the benchmarks by name. Every figure is a median, and runs that are compared
//! take turns, since machines are noisy.

mod admin;
mod availability;
mod changes;
#[path = "../../tests/cluster/harness/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the tests use the rest of it")]
mod harness;
mod ids;
mod large;
mod peers;
mod reads;
mod repair;
mod soak;
mod standby;
mod writes;

use harness::Cluster;

/// What every server has, Lockstep's nodes and the peers' alike. Commits are flushed to disk.
const SETTINGS: &str = "fsync = on\nshared_buffers = 512MB\nmax_connections = 300\nmax_wal_size = 8GB\ncheckpoint_timeout = 30min\ndynamic_shared_memory_type = posix";

const ROUNDS: usize = 3;

const BENCHMARKS: &[(&str, fn())] = &[
    ("select", reads::select),
    ("crowd", reads::crowd),
    ("scaling", reads::scaling),
    ("results", large::results),
    ("tpcb", writes::tpcb),
    ("parts", writes::parts),
    ("others", writes::others),
    ("copy", writes::copy),
    ("migration", writes::migration),
    ("conditions", writes::conditions),
    ("large", large::large),
    ("standby", standby::standby),
    ("failover", availability::failover),
    ("replay", availability::replay),
    ("lagging", availability::lagging),
    ("ids", ids::ids),
    ("changes", changes::changes),
    ("admin", admin::admin),
    ("repair", repair::repair),
    ("tenfold", repair::tenfold),
    ("soak", soak::soak),
];

fn main() {
    let wanted: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    for (name, run) in
        BENCHMARKS.iter().filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|part| name.contains(part)))
    {
        println!("\n## {name}\n");
        run();
    }
}

/// Lockstep with its default settings, over three nodes.
fn lockstep() -> Cluster {
    lockstep_with("")
}

fn lockstep_with(settings: &str) -> Cluster {
    let mut cluster = Cluster::unstarted(settings, SETTINGS);
    cluster.serve();
    cluster
}

/// The processor time that a process and its ended children have used, in microseconds.
fn processor_time(pid: u32) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    stat.split(' ').skip(13).take(4).map(|ticks| ticks.parse::<f64>().unwrap() * 10_000.0).sum()
}

fn timed(work: impl FnOnce()) -> f64 {
    let started = std::time::Instant::now();
    work();
    started.elapsed().as_secs_f64()
}

/// Runs each of `count` rivals once in each round, with another one first each time.
fn in_turns<T>(count: usize, run: impl Fn(usize) -> T) -> Vec<Vec<T>> {
    let round = |first: usize| {
        let mut figures: Vec<T> = (first..first + count).map(|at| run(at % count)).collect();
        figures.rotate_right(first % count);
        figures
    };
    (0..ROUNDS).map(round).collect()
}

/// The number after a label in a program's report, or 0.
fn figure_after(report: &str, label: &str) -> f64 {
    let rest = report.split_once(label).map_or("", |(_, rest)| rest.trim_start());
    rest.split(|letter: char| !letter.is_ascii_digit() && letter != '.')
        .next()
        .and_then(|text| text.parse().ok())
        .unwrap_or(0.0)
}

fn median(mut figures: Vec<f64>) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

/// Runs pgbench against a port. Gives its transactions a second, if it reports any.
fn pgbench(cluster: &Cluster, port: u16, options: &[&str]) -> f64 {
    pgbench_counted(cluster, port, options).0
}

/// The same, with the number of transactions.
fn pgbench_counted(cluster: &Cluster, port: u16, options: &[&str]) -> (f64, f64) {
    let report = cluster.run("pgbench", &[&["--port", &port.to_string()], options].concat());
    (figure_after(&report, "tps = "), figure_after(&report, "actually processed: "))
}

/// The load must not have cost a node, even for a moment.
fn assert_undisturbed(cluster: &Cluster) {
    assert!(!cluster.log().contains("is failed"), "a healthy node was taken out");
    assert_same_rows(cluster);
}

fn assert_same_rows(cluster: &Cluster) {
    cluster.settle();
    let digests = "SELECT query_to_xml('SELECT count(*), sum(hashtextextended(whole::text, 1)) FROM ' || tablename || ' whole', false, true, '')
        FROM pg_tables WHERE schemaname = 'public' ORDER BY tablename";
    for database in cluster.sql("SELECT datname FROM pg_database WHERE datallowconn").lines() {
        let found: Vec<_> = cluster.nodes.iter().map(|node| node.connect_to(database).run(digests)).collect();
        assert!(found.iter().all(|one| *one == found[0]), "the nodes differ in {database}");
    }
}
