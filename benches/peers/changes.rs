//! Change data capture: its rate beside wal2json's, its delay, and what it costs the writers.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::{Instant, SystemTime};

use nix::sys::signal::Signal;

use crate::harness::{Cluster, until};
use crate::{assert_undisturbed, lockstep, median, pgbench};

const EVENTS: usize = 500_000;

fn restart_with(cluster: &mut Cluster, settings: &str) {
    cluster.stop_proxy(Signal::SIGTERM);
    cluster.configure(settings);
    cluster.serve();
}

pub fn changes() {
    let mut cluster = lockstep();
    cluster
        .sql("CREATE TABLE t (id bigserial PRIMARY KEY, n int, note text, at timestamptz DEFAULT clock_timestamp())");
    rate(&mut cluster);
    delay(&cluster);
    cost(&mut cluster);
    assert_undisturbed(&cluster);
}

fn rate(cluster: &mut Cluster) {
    restart_with(cluster, "[[consumers]]\nname = 'rate'\nsink = { file = 'rate.jsonl' }");
    let (lead, theirs) = (cluster.lead(), cluster.sandbox.write("wal2json.jsonl", "").unwrap());
    // Newer servers load only the plugins that are listed, and older ones have no such setting.
    let _ = lead.connect_to("postgres").attempt("ALTER SYSTEM SET output_plugin_libraries = pgoutput, wal2json");
    lead.sql("SELECT pg_reload_conf(), pg_sleep(0.5)");
    let rounds = [(); 3].map(|()| {
        lead.sql("SELECT pg_create_logical_replication_slot('peer', 'wal2json')");
        let insert = "INSERT INTO t (n, note) SELECT n, md5(n::text) FROM generate_series(1, 100) n";
        cluster.connect().each(&[insert; EVENTS / 100]);
        let end = lead.sql("SELECT pg_current_wal_flush_lsn()");

        let (started, before) = (Instant::now(), cluster.consumer("rate")["position"].clone());
        let utility = cluster.spawn(&["cdc", "run", "rate"], "nothing");
        cluster.await_consumer("rate", "utility");
        assert_ne!(cluster.consumer("rate")["position"], before);
        let ours = started.elapsed().as_secs_f64();
        drop(utility);

        let (started, port) = (Instant::now(), lead.server.port.to_string());
        let file = theirs.to_str().unwrap();
        cluster.run(
            "pg_recvlogical",
            &["-p", &port, "-d", "postgres", "-S", "peer", "--start", "-o", "format-version=2", "-E", &end, "-f", file],
        );
        let theirs = started.elapsed().as_secs_f64();
        until("the slot is free", || {
            lead.connect_to("postgres").attempt("SELECT pg_drop_replication_slot('peer')").is_ok()
        });
        (EVENTS as f64 / ours, theirs / ours)
    });
    let lines = BufReader::new(std::fs::File::open(cluster.sandbox.path().join("rate.jsonl")).unwrap()).lines();
    assert_eq!(lines.count(), 3 * EVENTS);
    let [rate, ratio] =
        [rounds.map(|round| round.0), rounds.map(|round| round.1)].map(|figures| median(figures.into()));
    println!("To a file: {rate:.0} events a second, {ratio:.2}x pg_recvlogical with wal2json.");
}

fn delay(cluster: &Cluster) {
    const COUNT: usize = 3000;
    let now = || SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs_f64();
    let mut tail =
        cluster.command(&["cdc", "tail", "-d", "postgres", "-t", "t"]).stdout(Stdio::piped()).spawn().unwrap();
    let events = BufReader::new(tail.stdout.take().unwrap()).lines();
    let reader = std::thread::spawn(move || {
        let delay = |line: String| {
            let event: serde_json::Value = serde_json::from_str(&line).unwrap();
            now() - event["after"]["note"].as_str().unwrap().parse::<f64>().unwrap()
        };
        events.take(COUNT).map(|line| delay(line.unwrap())).collect::<Vec<_>>()
    });
    let script = cluster
        .sandbox
        .write("beat.sql", "INSERT INTO t (note) VALUES (extract(epoch FROM clock_timestamp()))")
        .unwrap();
    pgbench(
        cluster,
        cluster.port,
        &["--no-vacuum", "--client=4", "--rate=500", "--time=8", "--file", script.to_str().unwrap()],
    );
    let mut delays = reader.join().unwrap();
    tail.kill().and_then(|()| tail.wait()).unwrap();
    delays.sort_by(f64::total_cmp);
    let [half, most] = [50, 99].map(|percent| 1000.0 * delays[COUNT * percent / 100]);
    println!("From an insert to its event, at 500 a second: {half:.1} ms, and {most:.1} ms at the 99th percentile.");
}

fn cost(cluster: &mut Cluster) {
    pgbench(cluster, cluster.port, &["--initialize", "--scale=10", "--quiet"]);
    let ratios = (0..7).map(|round| {
        let consumer =
            format!("[[consumers]]\nname = 'cost{round}'\nin_proxy = true\nsink = {{ file = 'cost.jsonl' }}");
        let mut turns = [consumer.as_str(), ""];
        turns.rotate_left(round % 2);
        let mut rates = turns.map(|settings| {
            restart_with(cluster, settings);
            pgbench(cluster, cluster.port, &["--client=16", "--jobs=2", "--protocol=prepared", "--time=4"])
        });
        rates.rotate_left(round % 2);
        rates[0] / rates[1]
    });
    println!("TPC-B with one consumer runs at {:.2}x its rate with none.", median(ratios.collect()));
}
