//! How much gets written, and what that costs the proxy.

use std::io::{BufWriter, Write};
use std::time::Instant;

use crate::peers::Peer;
use crate::{assert_undisturbed, lockstep, median, pgbench, processor_time};

const ROUNDS: usize = 3;
const SECONDS: u32 = 5;

pub fn tpcb() {
    let (cluster, peers) = (lockstep(), [Peer::pgpool(), Peer::streaming()]);
    let ports = [cluster.port, peers[0].port, peers[1].port];
    for port in ports {
        pgbench(&cluster, port, &["--initialize", "--scale=10", "--quiet"]);
    }
    println!(
        "| Clients | Protocol | Lockstep | {0} | {1} | To {0} | To {1} | Proxy CPU |",
        peers[0].name, peers[1].name
    );
    println!("{}|", "|---".repeat(8));
    for (clients, protocol) in [(16, "simple"), (16, "extended"), (16, "prepared"), (64, "prepared"), (1, "prepared")] {
        let options = [
            format!("--client={clients}"),
            format!("--protocol={protocol}"),
            format!("--time={SECONDS}"),
            "--jobs=2".into(),
        ];
        let before = processor_time(cluster.proxy_pid());
        let rounds =
            [(); ROUNDS].map(|()| ports.map(|port| pgbench(&cluster, port, &options.each_ref().map(String::as_str))));
        let cost = (processor_time(cluster.proxy_pid()) - before)
            / rounds.iter().map(|rates| rates[0] * f64::from(SECONDS)).sum::<f64>();
        let [ours, first, second] = [0, 1, 2].map(|at| median(rounds.map(|rates| rates[at]).into()));
        let [to_first, to_second] = [1, 2].map(|at| median(rounds.map(|rates| rates[0] / rates[at]).into()));
        println!(
            "| {clients} | {protocol} | {ours:.0} | {first:.0} | {second:.0} | {to_first:.2}x | {to_second:.2}x | {cost:.0} µs |"
        );
    }
    assert_undisturbed(&cluster);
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
