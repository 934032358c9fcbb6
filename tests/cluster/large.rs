//! Transactions and values that are too large to hold in memory many times over.

use crate::harness::*;

const MIB: usize = 1 << 20;

#[test]
fn a_large_transaction_streams_through_disk_with_its_savepoints() {
    let cluster = Cluster::start();
    let before = cluster.peak_memory();
    let rows = |first: u32, last: u32| {
        format!("INSERT INTO t SELECT g, repeat(md5(g::text), 30) FROM generate_series({first}, {last}) g")
    };
    let mut session = cluster.connect();
    session.each(&["BEGIN", "CREATE TABLE t (id int PRIMARY KEY, filler text)", &rows(1, 100_000)]);
    session.each(&[
        "SAVEPOINT s",
        "CREATE TABLE undone AS SELECT 1",
        "CREATE ROLE undone",
        &rows(200_001, 220_000),
        "ROLLBACK TO s",
    ]);
    cluster.sql("CREATE TABLE meanwhile AS SELECT 1");
    session.each(&["UPDATE t SET filler = upper(filler)", "COMMIT", "BEGIN", &rows(300_001, 320_000), "ROLLBACK"]);

    assert_eq!(
        cluster.on_every_node("SELECT count(*), to_regclass('undone'), to_regrole('undone') FROM t"),
        "100000||"
    );
    cluster.on_every_node("SELECT sum(hashtext(t::text)) FROM t");
    assert!(cluster.peak_memory() - before < 100 * MIB, "200 MB of changes took {} MiB", cluster.peak_memory() / MIB);
}

/// PostgreSQL does not tell of the rollback of a subtransaction that it has streamed only from its disk.
#[test]
fn rows_that_were_rolled_back_stay_out_after_the_stream_has_reopened() {
    let cluster = Cluster::start();
    let (mut session, lead) = (cluster.connect(), cluster.lead());
    let insert = |n: u32| format!("INSERT INTO t SELECT {n} FROM generate_series(1, 40000)");
    session.each(&[
        "CREATE TABLE t (n int)",
        "BEGIN; SAVEPOINT outermost",
        &insert(1),
        "SELECT pg_logical_emit_message(true, '', '')",
    ]);
    let passed = format!(
        "SELECT confirmed_flush_lsn >= '{}' FROM pg_replication_slots WHERE database = 'postgres'",
        lead.sql("SELECT pg_current_wal_insert_lsn()")
    );
    until("the slot has passed those rows", || lead.sql(&passed) == "t");
    lead.sql("SELECT pg_terminate_backend(active_pid, 10000) FROM pg_replication_slots WHERE database = 'postgres'");
    session.each(&["SAVEPOINT innermost", &insert(2), "ROLLBACK TO outermost", "INSERT INTO t VALUES (3)", "COMMIT"]);
    assert_eq!(cluster.on_every_node("SELECT count(*), sum(n) FROM t"), "1|3");
}

#[test]
fn a_large_value_takes_a_small_multiple_of_its_size() {
    const SIZE: usize = 40 * MIB;
    let cluster = Cluster::start();
    let (mut session, before) = (cluster.connect(), cluster.peak_memory());
    session.run("CREATE TABLE t (id int PRIMARY KEY, big text, n int)");
    let value = "0123456789abcdef".repeat(SIZE / 16);
    session.0.execute("INSERT INTO t VALUES (1, $1)", &[&value]).unwrap();
    session.run("UPDATE t SET n = 1");
    assert!(session.0.query_one("SELECT big FROM t", &[]).unwrap().get::<_, &str>(0) == value);
    assert_eq!(cluster.on_every_node("SELECT length(big), n FROM t"), format!("{SIZE}|1"));
    assert!(cluster.peak_memory() - before < 5 * SIZE, "it took {} MiB", cluster.peak_memory() / MIB);
}
