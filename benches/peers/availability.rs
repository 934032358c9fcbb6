//! How long writes stop when something happens to a node.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::harness::Cluster;
use crate::{assert_same_rows, assert_undisturbed, lockstep, median, pgbench};

const WRITERS: usize = 4;
const ROUNDS: usize = 7;

/// Has clients insert rows during `event`. Gives the longest time, in seconds, that one insert took
/// after the instant which the event returns.
pub fn longest_wait(cluster: &Cluster, writers: usize, event: impl FnOnce() -> Instant) -> f64 {
    let failovers = || cluster.metric("lockstep_failovers_total");
    let (is_done, failovers_before) = (AtomicBool::new(false), failovers());
    let write = || {
        let mut session = cluster.connect();
        let insert = session.0.prepare("INSERT INTO beats VALUES (now())").unwrap();
        let mut beat = || {
            sleep(Duration::from_millis(2));
            let began = Instant::now();
            // The row count of a commit can be lost with the lead.
            if let Err(error) = session.0.execute(&insert, &[]) {
                let has_committed =
                    error.as_db_error().is_some_and(|error| error.message().contains("the commit succeeded"));
                assert!(has_committed && failovers() > failovers_before, "{error:?}");
            }
            (began, Instant::now())
        };
        std::iter::from_fn(|| (!is_done.load(Ordering::Relaxed)).then(&mut beat)).collect::<Vec<_>>()
    };
    std::thread::scope(|scope| {
        let writers: Vec<_> = (0..writers).map(|_| scope.spawn(write)).collect();
        sleep(Duration::from_millis(700));
        let since = event();
        sleep(Duration::from_millis(300));
        is_done.store(true, Ordering::Relaxed);
        let beats = writers.into_iter().flat_map(|writer| writer.join().unwrap());
        beats.map(|(began, ended)| ended.saturating_duration_since(began.max(since)).as_secs_f64()).fold(0.0, f64::max)
    })
}

pub fn failover() {
    let cluster = lockstep();
    cluster.sql("CREATE TABLE beats (at timestamptz)");
    let mut waits = [const { Vec::new() }; 3];
    for _ in 0..ROUNDS {
        let lead = cluster.lead();
        waits[0].push(longest_wait(&cluster, WRITERS, || lead.kill()));
        lead.start();
        cluster.settle();

        let lead = cluster.lead();
        waits[1].push(longest_wait(&cluster, WRITERS, || {
            lead.freeze();
            Instant::now()
        }));
        lead.thaw();
        cluster.settle();

        let other = cluster.nodes.iter().find(|node| node.name() != cluster.lead().name()).unwrap();
        waits[2].push(longest_wait(&cluster, WRITERS, || {
            let since = Instant::now();
            cluster.admin("POST", &format!("/v1/nodes/{}/promote", other.name()));
            since
        }));
    }
    println!("| Event | Longest wait of any write: median | Worst of {ROUNDS} |\n|---|---|---|");
    for (event, waits) in ["The lead is killed", "The lead freezes", "A planned switchover"].iter().zip(waits) {
        println!("| {event} | {:.3} s | {:.3} s |", median(waits.clone()), waits.into_iter().fold(0.0, f64::max));
    }
    assert_same_rows(&cluster);
}

pub fn replay() {
    const MISSED_SECONDS: u32 = 15;
    let cluster = lockstep();
    pgbench(&cluster, cluster.port, &["--initialize", "--scale=10", "--quiet"]);
    let round = || {
        cluster.admin("POST", "/v1/nodes/c/deactivate");
        pgbench(
            &cluster,
            cluster.port,
            &["--client=16", "--jobs=2", "--protocol=prepared", &format!("--time={MISSED_SECONDS}")],
        );
        let started = Instant::now();
        cluster.admin("POST", "/v1/nodes/c/activate?strategy=replay");
        f64::from(MISSED_SECONDS) / started.elapsed().as_secs_f64()
    };
    println!(
        "A node that missed {MISSED_SECONDS} s of TPC-B at full speed replays it {:.1}x as fast.",
        median(vec![round(), round(), round()])
    );
    assert_undisturbed(&cluster);
}

pub fn lagging() {
    let cluster = lockstep();
    pgbench(&cluster, cluster.port, &["--initialize", "--scale=50", "--quiet"]);
    cluster.sql("CREATE TABLE beats (at timestamptz)");
    println!("| Statement, on 5 million rows | Its time | Longest wait of any other write |\n|---|---|---|");
    for statement in
        ["UPDATE pgbench_accounts SET abalance = abalance + 1", "CREATE INDEX ON pgbench_accounts (md5(aid::text))"]
    {
        let mut took = Duration::ZERO;
        let wait = longest_wait(&cluster, WRITERS, || {
            let since = Instant::now();
            cluster.sql(statement);
            took = since.elapsed();
            since
        });
        println!("| `{statement}` | {:.1} s | {wait:.2} s |", took.as_secs_f64());
        cluster.settle();
    }
    assert_undisturbed(&cluster);
}
