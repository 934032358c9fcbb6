//! Mending a node, beside copying it whole.

use std::time::Instant;

use lockstep::sandbox;

use crate::availability::longest_wait;
use crate::harness::{Cluster, Node};
use crate::{SETTINGS, assert_same_rows, lockstep, median, pgbench, timed};

const HEADER: &str = "| Case | Repair | pg_basebackup | pg_dump into psql | Read, of the data | Longest wait of a write | The proxy's memory |\n|---|---|---|---|---|---|---|";

/// Damages node c, and times its repair and the two ways to copy the lead.
fn compare(cluster: &Cluster, case: &str, damage: &str, rounds: usize) {
    let (lead, size): (_, f64) = (
        cluster.node("a"),
        cluster.sql("SELECT sum(pg_relation_size(relid)) FROM pg_stat_user_tables").parse().unwrap(),
    );
    let round = || {
        cluster.admin("POST", "/v1/nodes/c/deactivate");
        cluster.node("c").connect_to("postgres").each(&[damage, "VACUUM"]);
        cluster.nodes.iter().for_each(|node| _ = node.sql("CHECKPOINT"));
        let (mut repair, mut read) = (0.0, 0.0);
        let wait = longest_wait(cluster, 1, || {
            let since = Instant::now();
            repair = timed(|| {
                read =
                    cluster.admin("POST", "/v1/nodes/c/activate?strategy=differential")["bytes_read"].as_f64().unwrap()
            });
            since
        });
        let folder = cluster.sandbox.path().join("copy");
        let backup = timed(|| {
            _ = cluster.run(
                "pg_basebackup",
                &["--checkpoint=fast", "--port", &lead.server.port.to_string(), "--pgdata", folder.to_str().unwrap()],
            )
        });
        std::fs::remove_dir_all(&folder).unwrap();

        let empty = Node::new(&cluster.sandbox, "copy", &lead.server.programs, SETTINGS);
        let pipe = format!(
            "{0}/pg_dump -p {1} | {0}/psql -Xqp {2}",
            lead.server.programs.display(),
            lead.server.port,
            empty.server.port
        );
        let dump = timed(|| _ = sandbox::run(cluster.sandbox.command("sh").args(["-c", &pipe])).unwrap());
        drop(empty);
        std::fs::remove_dir_all(&folder).unwrap();
        [repair, backup, dump, 100.0 * read / size, wait]
    };
    let rounds: Vec<_> = (0..rounds).map(|_| round()).collect();
    let [repair, backup, dump, read, wait] =
        [0, 1, 2, 3, 4].map(|at| median(rounds.iter().map(|round| round[at]).collect()));
    println!(
        "| {case} | {repair:.1} s | {backup:.1} s | {dump:.1} s | {read:.1}% | {wait:.3} s | {} MiB |",
        cluster.peak_memory() >> 20
    );
}

/// Each node is filled by itself, which is quicker, and they are adopted together.
fn with_accounts(scale: u32) -> Cluster {
    let mut cluster = Cluster::unstarted("", SETTINGS);
    for node in &cluster.nodes {
        pgbench(&cluster, node.server.port, &["--initialize", &format!("--scale={scale}"), "--quiet"]);
        node.sql("CREATE TABLE beats (at timestamptz)");
    }
    cluster.launch();
    while !cluster.is_healthy() {
        std::thread::sleep(std::time::Duration::from_secs(1));
    }
    cluster.settle();
    cluster
}

const SCATTERED: &str = "UPDATE pgbench_accounts SET abalance = -1 WHERE random() < 0.001";

pub fn repair() {
    println!("{HEADER}");
    let cluster = with_accounts(50);
    compare(&cluster, "5 million rows, 0.1% damaged", SCATTERED, 3);
    compare(&cluster, "5 million rows, 50% damaged", "UPDATE pgbench_accounts SET abalance = -1 WHERE aid % 2 = 0", 1);
    println!("\nVerifying both followers takes {:.1} s.\n", timed(|| _ = cluster.cli(&["verify"]).unwrap()));
    drop(cluster);

    let cluster = lockstep();
    cluster.sql("CREATE TABLE beats (at timestamptz)");
    for hundred in 0..20 {
        let table = |n| {
            format!(
                "CREATE TABLE t{n} (id int PRIMARY KEY, note text); INSERT INTO t{n} SELECT g, md5(g::text) FROM generate_series(1, 100) g;"
            )
        };
        cluster.sql(&(100 * hundred..100 * hundred + 100).map(table).collect::<String>());
    }
    let damage: String = (0..2000).step_by(10).map(|n| format!("DELETE FROM t{n} WHERE id = 7;")).collect();
    compare(&cluster, "2,000 tables of 100 rows, 200 rows missing", &damage, 1);
    assert_eq!(cluster.admin("POST", "/v1/verify")["identical"], true);
}

pub fn tenfold() {
    println!("{HEADER}");
    let cluster = with_accounts(500);
    compare(&cluster, "50 million rows, 0.1% damaged", SCATTERED, 1);
    assert_same_rows(&cluster);
}
