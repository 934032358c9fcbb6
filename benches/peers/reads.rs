//! Reads, new connections and idle clients.

use std::fs;
use std::path::PathBuf;

use crate::harness::wire::{Raw, query};
use crate::harness::{Cluster, Node};
use crate::peers::Peer;
use crate::{
    SETTINGS, assert_undisturbed, in_turns, lockstep, lockstep_with, median, pgbench, pgbench_counted, processor_time,
};

/// A row of rates, their ratio, and the processor time that each proxy takes for a transaction.
fn compare(title: &str, cluster: &Cluster, peer: &Peer, options: &[&str]) {
    // The time includes that in which pgbench logs its clients in.
    let time = format!("--time={}", if title.starts_with("256") { 7 } else { 3 });
    let options = [options, &["--select-only", "--no-vacuum", "--jobs=2", &time]].concat();
    let run = |(port, pid)| {
        let before = processor_time(pid);
        let (rate, count) = pgbench_counted(cluster, port, &options);
        (rate, (processor_time(pid) - before) / count)
    };
    let rounds = in_turns(2, |at| run([(cluster.port, cluster.proxy_pid()), (peer.port, peer.pid())][at]));
    let of = |figure: fn(&Vec<(f64, f64)>) -> f64| median(rounds.iter().map(figure).collect());
    println!(
        "| {title} | {:.0} | {:.0} | {:.2}x | {:.0} µs | {:.0} µs |",
        of(|round| round[0].0),
        of(|round| round[1].0),
        of(|round| round[0].0 / round[1].0),
        of(|round| round[0].1),
        of(|round| round[1].1)
    );
}

pub fn select() {
    println!("| Load | Lockstep | PgBouncer | Ratio | Lockstep's CPU | PgBouncer's |\n{}|", "|---".repeat(6));
    let (cluster, peer) = (lockstep(), Peer::pgbouncer("session"));
    for port in [cluster.port, peer.port] {
        pgbench(&cluster, port, &["--initialize", "--scale=10", "--quiet"]);
        pgbench(&cluster, port, &["--select-only", "--client=16", "--time=8"]);
    }
    for clients in ["1", "16", "256"] {
        for protocol in ["simple", "extended", "prepared"] {
            compare(
                &format!("{clients} clients, {protocol}"),
                &cluster,
                &peer,
                &["--client", clients, "--protocol", protocol],
            );
        }
    }
    compare("4 clients, a new connection each time", &cluster, &peer, &["--client=4", "--connect"]);
    assert_undisturbed(&cluster);
    drop((cluster, peer));

    let (cluster, peer) = (lockstep_with("pool_mode = 'transaction'"), Peer::pgbouncer("transaction"));
    for port in [cluster.port, peer.port] {
        pgbench(&cluster, port, &["--initialize", "--scale=10", "--quiet"]);
        pgbench(&cluster, port, &["--select-only", "--client=16", "--time=8"]);
    }
    compare("256 clients, extended, transaction mode", &cluster, &peer, &["--client=256", "--protocol=extended"]);
}

pub fn crowd() {
    const CLIENTS: usize = 10_000;
    let limit = nix::sys::resource::getrlimit(nix::sys::resource::Resource::RLIMIT_NOFILE).unwrap().1;
    nix::sys::resource::setrlimit(nix::sys::resource::Resource::RLIMIT_NOFILE, limit, limit).unwrap();
    let cluster = lockstep_with("pool_mode = 'transaction'\n[pool]\nsize = 16");
    cluster.sql("CREATE TABLE t (n int)");
    cluster.until_balanced();
    let before = cluster.memory("VmRSS");
    let mut clients: Vec<Raw> = (0..CLIENTS).map(|_| Raw::log_in(cluster.port)).collect();
    for sql in ["INSERT INTO t VALUES (1)", "SELECT repeat('x', 20000) FROM t LIMIT 1"] {
        clients.iter_mut().for_each(|client| client.send(&[query(sql)]));
        assert!(
            clients.iter_mut().all(|client| client.read_until(b'Z', 1).iter().any(|frame| frame.starts_with("C ")))
        );
    }
    let backends = |node: &Node| {
        node.sql("SELECT count(*) FROM pg_stat_activity WHERE application_name = '' AND client_port > 0 AND pid <> pg_backend_pid()")
    };
    println!(
        "{CLIENTS} clients each wrote and read at once, over {} node connections. Idle, each takes {:.1} KiB.",
        cluster.nodes.iter().map(|node| backends(node).parse::<usize>().unwrap()).sum::<usize>(),
        (cluster.memory("VmRSS") - before) as f64 / 1024.0 / CLIENTS as f64
    );
    assert_eq!(cluster.on_every_node("SELECT count(*) FROM t"), CLIENTS.to_string());
}

/// A control group that gives a node's processes a fixed part of one processor. Making one takes root.
struct Share(PathBuf, PathBuf);

impl Share {
    fn of(node: &Node, percent: u32) -> Share {
        let is_unified = fs::exists("/sys/fs/cgroup/cgroup.controllers").unwrap();
        let root = PathBuf::from(if is_unified { "/sys/fs/cgroup" } else { "/sys/fs/cgroup/cpu" });
        let group = root.join(format!("lockstep-{}-{}", std::process::id(), node.name()));
        fs::create_dir(&group).unwrap();
        fs::write(group.join(if is_unified { "cpu.max" } else { "cpu.cfs_quota_us" }), (percent * 1000).to_string())
            .unwrap();
        for pid in node.processes() {
            fs::write(group.join("cgroup.procs"), pid.to_string()).unwrap();
        }
        node.thaw();
        Share(root, group)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        for pid in fs::read_to_string(self.1.join("cgroup.procs")).unwrap_or_default().lines() {
            let _ = fs::write(self.0.join("cgroup.procs"), pid);
        }
        let _ = fs::remove_dir(&self.1);
    }
}

pub fn scaling() {
    const PERCENT: u32 = 40;
    let mut cluster = Cluster::unstarted("", &format!("{SETTINGS}\nmax_parallel_workers_per_gather = 0"));
    cluster.serve();
    pgbench(&cluster, cluster.port, &["--initialize", "--quiet"]);
    let _shares: Vec<_> = cluster.nodes.iter().map(|node| Share::of(node, PERCENT)).collect();
    let heavy = "SELECT bid, sum(abalance), count(DISTINCT aid % 100) FROM pgbench_accounts GROUP BY 1";
    let rate = |hint: &str| {
        let script = cluster.sandbox.write("heavy.sql", &format!("{heavy} {hint}")).unwrap();
        pgbench(&cluster, cluster.port, &["--client=12", "--time=6", "--no-vacuum", "--file", script.to_str().unwrap()])
    };
    let ratio = median((0..3).map(|_| rate("") / rate("/* lockstep: lead */")).collect());
    println!("With {PERCENT}% of a processor each, three nodes serve {ratio:.2}x the heavy reads of one.");
}
