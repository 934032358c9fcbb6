//! What a standby proxy costs, and how long writes stop when it takes over.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use crate::harness::{Cluster, Pair, Session};
use crate::{SETTINGS, assert_undisturbed, median, pgbench};

const ROUNDS: usize = 7;

/// The time from an event until a client, which tries both proxies, has written again after losing its own.
fn outage(pair: &mut Pair, event: impl FnOnce(&mut Cluster) + Send) -> f64 {
    const WRITE: &str = "INSERT INTO beats VALUES (now())";
    let (ports, mut session, cluster) = (pair.ports(), pair.settle().connect(), &mut pair.cluster);
    std::thread::scope(|scope| {
        let mut written_at = Instant::now();
        scope.spawn(|| event(cluster));
        while session.attempt(WRITE).is_ok() {
            written_at = Instant::now();
        }
        while !ports.iter().any(|&port| {
            Session::open(port, "postgres", "postgres").is_ok_and(|mut session| session.attempt(WRITE).is_ok())
        }) {
            std::thread::sleep(Duration::from_millis(5));
        }
        written_at.elapsed().as_secs_f64()
    })
}

pub fn standby() {
    let mut pair = Pair::start(Cluster::unstarted("", SETTINGS), 3, "", false);
    pair.cluster.sql("CREATE TABLE beats (at timestamptz)");
    let mut waits = [const { Vec::new() }; 2];
    for _ in 0..ROUNDS {
        waits[0].push(outage(&mut pair, |cluster| _ = cluster.stop_proxy(Signal::SIGKILL)));
        pair.cluster.launch();
        waits[1].push(outage(&mut pair, |cluster| _ = cluster.admin("POST", "/v1/hand-over")));
    }
    println!("| Event | Time without writes: median | Worst of {ROUNDS} |\n|---|---|---|");
    for (event, waits) in ["The serving proxy is killed", "A planned hand-over"].iter().zip(waits) {
        println!("| {event} | {:.2} s | {:.2} s |", median(waits.clone()), waits.into_iter().fold(0.0, f64::max));
    }

    let rate = |cluster: &Cluster| {
        pgbench(cluster, cluster.port, &["--client=16", "--jobs=2", "--protocol=prepared", "--time=3"])
    };
    let cluster = pair.settle();
    pgbench(cluster, cluster.port, &["--initialize", "--scale=10", "--quiet"]);
    // Each run without the standby lies between two with it.
    let mut before = rate(cluster);
    let mut round = || {
        pair.turn().stop_proxy(Signal::SIGTERM);
        let alone = rate(pair.turn());
        pair.turn().launch();
        pair.settle();
        pair.await_mirror();
        let after = rate(&pair.cluster);
        (std::mem::replace(&mut before, after) + after) / 2.0 / alone
    };
    println!(
        "\nWith a standby, TPC-B runs at {:.2}x the rate without.",
        median((0..ROUNDS).map(|_| round()).collect())
    );
    assert_undisturbed(&pair.cluster);
}
