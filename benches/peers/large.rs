//! Large transactions and large results.

use std::io::{BufWriter, Write};
use std::time::Instant;

use crate::{assert_undisturbed, in_turns, lockstep, median, pgbench, timed};

pub fn results() {
    let cluster = lockstep();
    pgbench(&cluster, cluster.port, &["--initialize", "--scale=20", "--quiet"]);
    println!("| 2 million rows | Lockstep | A bare server | Ratio of the rates |\n|---|---|---|---|");
    for sql in ["SELECT * FROM pgbench_accounts", "COPY pgbench_accounts TO STDOUT"] {
        let ports = [cluster.port, cluster.nodes[0].server.port].map(|port| port.to_string());
        let read = |at: usize| {
            timed(|| _ = cluster.run("psql", &["-XAt", "--output=/dev/null", "--port", &ports[at], "-c", sql]))
        };
        let rounds = [in_turns(2, read), in_turns(2, read), in_turns(2, read)].concat();
        let of = |figure: fn(&Vec<f64>) -> f64| median(rounds.iter().map(figure).collect());
        println!(
            "| `{sql}` | {:.2} s | {:.2} s | {:.2}x |",
            of(|round| round[0]),
            of(|round| round[1]),
            of(|round| round[1] / round[0])
        );
    }
}

pub fn large() {
    let cluster = lockstep();
    let mut session = cluster.connect();
    session.run("CREATE TABLE t (id int PRIMARY KEY, n int, note text)");
    println!("| One transaction | Time | The proxy's peak memory so far |\n|---|---|---|");
    let report = |what: &str, started: Instant| {
        println!("| {what} | {:.1} s | {} MiB |", started.elapsed().as_secs_f64(), cluster.peak_memory() >> 20)
    };

    let started = Instant::now();
    let mut writer = BufWriter::new(session.0.copy_in("COPY t FROM STDIN").unwrap());
    (0..10_000_000).for_each(|id| writeln!(writer, "{id}\t0\trow number {id}").unwrap());
    writer.into_inner().ok().unwrap().finish().unwrap();
    report("COPY of 10 million rows", started);

    let started = Instant::now();
    session.run("UPDATE t SET n = n + 1");
    report("UPDATE of 10 million rows", started);

    let started = Instant::now();
    session.0.execute("INSERT INTO t VALUES (-1, 0, $1)", &[&"0123456789".repeat(20_000_000)]).unwrap();
    report("INSERT of one 200 MB value", started);
    assert_undisturbed(&cluster);
}
