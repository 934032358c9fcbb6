//! What clients see when a node is lost.

use std::thread::spawn;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::harness::wire::{self, Raw};
use crate::harness::*;

const TABLE: &str = "CREATE TABLE t (id serial PRIMARY KEY, n int); CREATE SEQUENCE s";
const QUICK: &str = "[timeouts]\nnode = '2s'\nlag = '60s'";

#[test]
fn losing_a_follower_costs_clients_nothing_and_it_comes_back_by_itself() {
    let cluster = Cluster::start();
    let mut session = cluster.connect();
    session.each(&[TABLE, "BEGIN", "INSERT INTO t (n) VALUES (1)"]);
    cluster.node("b").kill();
    session.each(&[
        "COMMIT",
        "ALTER TABLE t ADD u uuid DEFAULT gen_random_uuid()",
        "INSERT INTO t (n) SELECT generate_series(1, 20000)",
    ]);
    cluster.await_state("b", "failed");
    cluster.node("b").start();
    cluster.settle();
    cluster.assert_identical(&cluster.nodes.iter().collect::<Vec<_>>());
}

#[test]
fn a_row_missing_on_one_follower_fails_that_follower_and_no_other() {
    let cluster = Cluster::start();
    cluster.sql(&format!("{TABLE}; INSERT INTO t (n) VALUES (1)"));
    cluster.node("c").sql("DELETE FROM t");
    cluster.sql("UPDATE t SET n = 2");
    cluster.await_failure("c", "its table \"public\".\"t\" has 0 of 1 rows");
    assert_eq!(cluster.http("POST", "/v1/nodes/c/activate?strategy=replay").0, 409);
    assert_eq!(cluster.states(), ["active", "active", "failed"]);
}

#[test]
fn sessions_outlive_the_lead_with_their_settings_statements_and_sequences() {
    let cluster = Cluster::start();
    let mut session = cluster.connect();
    session.each(&[
        TABLE,
        "CREATE ROLE ann; GRANT ALL ON t, s TO ann",
        "SET app.tenant = 'x'; SET ROLE ann",
        "BEGIN; SET app.tenant = 'undone'; ROLLBACK",
    ]);
    session.each(&["PREPARE by_sql AS SELECT current_setting('app.tenant'), current_user", "SELECT nextval('s')"]);
    let by_protocol = session.0.prepare("SELECT nextval('s')").unwrap();
    for expected in [2, 3] {
        cluster.lead().kill();
        assert_eq!(session.0.query_one(&by_protocol, &[]).unwrap().get::<_, i64>(0), expected);
        assert_eq!(session.run("EXECUTE by_sql"), "x|ann");
    }
    cluster.node("a").start();
    cluster.node("b").start();
    cluster.settle();
    cluster.assert_identical(&cluster.nodes.iter().collect::<Vec<_>>());
}

#[test]
fn an_open_transaction_goes_on_if_its_replies_are_the_same_and_gets_40001_if_not() {
    let cluster = Cluster::start();
    cluster.sql(TABLE);
    let [mut same, mut waiting, mut differs, mut commits, mut rolls_back, mut external] =
        [(); 6].map(|()| cluster.connect());
    same.each(&[
        "INSERT INTO t VALUES (1, 0)",
        "BEGIN",
        "SET LOCAL work_mem = '9MB'",
        "UPDATE t SET n = n + 1 RETURNING *",
    ]);
    same.0.query("SELECT n FROM t WHERE id = $1", &[&1i32]).unwrap();
    for session in [&mut differs, &mut commits, &mut rolls_back] {
        session.each(&["BEGIN", "INSERT INTO t (id) VALUES (1000 + pg_backend_pid()) RETURNING clock_timestamp()"]);
    }
    external.each(&["BEGIN", "SELECT pg_reload_conf()"]);
    let waiter = spawn(move || waiting.run("UPDATE t SET n = n WHERE id = 1 RETURNING id"));
    until("it waits for the row", || cluster.sql("SELECT count(*) FROM pg_locks WHERE NOT granted") == "1");
    cluster.lead().kill();

    assert_eq!(same.run("SELECT n, current_setting('work_mem') FROM t"), "1|9MB");
    same.run("COMMIT");
    assert_eq!(waiter.join().unwrap(), "1");
    assert_eq!([differs.fails("SELECT 1"), differs.fails("SELECT 1")], ["40001", "25P02"]);
    assert_eq!([commits.fails("COMMIT"), external.fails("SELECT 1")], ["40001", "40001"]);
    for session in [&mut differs, &mut commits, &mut rolls_back] {
        session.run("ROLLBACK");
        assert_eq!(session.run("SELECT * FROM t"), "1|1");
    }
}

/// Stops the lead's stream, so that commits from now on are on the lead alone.
fn stop_the_stream(cluster: &Cluster) {
    let sender = cluster.lead().sql("SELECT active_pid FROM pg_replication_slots WHERE database = 'postgres'");
    kill(Pid::from_raw(sender.parse().unwrap()), Signal::SIGSTOP).unwrap();
}

#[test]
fn a_commit_that_only_the_dead_lead_has_is_made_once_or_fails_and_that_node_stays_out() {
    let cluster = Cluster::start();
    cluster.sql(&format!(
        "{TABLE}; CREATE PROCEDURE p() LANGUAGE plpgsql AS 'BEGIN INSERT INTO t VALUES (3, 3); COMMIT; END'"
    ));
    cluster.until_plain("INSERT INTO t VALUES (9); DELETE FROM t");
    let [mut replayed, mut differs, mut procedure] = [(); 3].map(|()| cluster.connect());
    differs.each(&["BEGIN", "INSERT INTO t VALUES (2, 2) RETURNING clock_timestamp()"]);
    stop_the_stream(&cluster);
    let outcomes = [
        spawn(move || replayed.run("INSERT INTO t VALUES (1, 1) RETURNING n")),
        spawn(move || differs.fails("COMMIT")),
        spawn(move || procedure.fails("CALL p()") + &procedure.run("SELECT ' and open'")),
    ];
    until("the lead has all three", || cluster.node("a").sql("SELECT count(*) FROM t") == "3");
    cluster.node("a").kill();
    assert_eq!(outcomes.map(|outcome| outcome.join().unwrap()), ["1", "40001", "08007 and open"]);
    assert_eq!(cluster.sql("SELECT * FROM t"), "1|1");

    cluster.node("a").start();
    cluster.await_failure("a", "has 3 commits that were never acknowledged");
}

#[test]
fn a_commit_that_reached_the_journal_succeeds_although_its_reply_died_with_the_lead() {
    let cluster = Cluster::start();
    cluster.sql(TABLE);
    let mut raw = Raw::log_in(cluster.port);
    raw.exchange(&[wire::query(
        "BEGIN; INSERT INTO t (n) VALUES (1) RETURNING clock_timestamp(); SET synchronous_commit = on",
    )]);
    // The backend now waits, after its commit is flushed, for a standby that does not exist.
    cluster
        .node("a")
        .connect_to("postgres")
        .each(&["ALTER SYSTEM SET synchronous_standby_names = 'nobody'", "SELECT pg_reload_conf(), pg_sleep(0.5)"]);
    raw.send(&[wire::run("COMMIT"), wire::sync()]);
    until("it waits with its commit on the followers", || {
        cluster.node("c").sql("SELECT count(*) FROM t") == "1"
            && cluster.node("a").sql("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'") == "1"
    });
    cluster.node("a").kill();
    assert_eq!(raw.read_until(b'Z', 1), ["1", "2", "C COMMIT", "Z I"]);
    assert_contains(&raw.exchange(&[wire::query("SELECT count(*) FROM t")]).concat(), "\\x011C SELECT 1");
}

#[test]
fn an_earlier_commit_of_the_same_query_is_never_reported_as_rolled_back() {
    let cluster = Cluster::start();
    cluster.sql(TABLE);
    let (mut raw, mut blocker) = (Raw::log_in(cluster.port), cluster.node("a").connect_to("postgres"));
    blocker.run("SELECT pg_advisory_lock(1)");
    let waits = "DO 'BEGIN RAISE NOTICE ''flush''; PERFORM pg_advisory_xact_lock(1); END'";
    raw.send(&[wire::query(format!("INSERT INTO t VALUES (1); COMMIT; INSERT INTO t VALUES (2); {waits}"))]);
    assert_eq!(raw.read_until(b'C', 2).last().unwrap(), "C COMMIT");
    cluster.node("a").kill();
    assert_contains(&raw.read_until(b'Z', 1).concat(), "C40001");
    assert_eq!(cluster.sql("SELECT id FROM t"), "1");
}

#[test]
fn clients_that_take_every_connection_do_not_fail_the_lead() {
    let cluster = Cluster::first_start(CALM, "max_connections = 25");
    let mut session = cluster.connect();
    cluster.node("a").sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE query LIKE '%lockstep.progress%' AND pid <> pg_backend_pid()");
    let crowd: Vec<Session> = std::iter::from_fn(|| Session::open(cluster.port, "postgres", "postgres").ok()).collect();
    let creating = spawn(move || session.run(TABLE));
    until("the followers have it", || cluster.node("c").sql("SELECT to_regclass('t') IS NULL") == "f");
    drop(crowd);
    creating.join().unwrap();
    cluster.assert_in_lockstep();
}

#[test]
fn a_session_whose_state_cannot_be_rebuilt_ends_with_57p01() {
    let cluster = Cluster::start();
    cluster.node("a").sql("SELECT lo_unlink(lo_creat(-1))");
    cluster.sql("CREATE TYPE mood AS ENUM ('ok'); CREATE FUNCTION log_in() RETURNS void LANGUAGE plpgsql AS 'BEGIN SET app.user_id = 1; END'");
    let states = [
        "SELECT log_in()",
        "CREATE TEMP TABLE scratch ()",
        "SELECT pg_advisory_lock(1)",
        "DECLARE c CURSOR WITH HOLD FOR SELECT 1",
        "LISTEN news",
        "SELECT set_config('app.x', current_user, false)",
        "SELECT 'ok'::mood",
    ];
    let mut sessions = states.map(|state| {
        let mut raw = Raw::log_in(cluster.port);
        raw.exchange(&[wire::query(state)]);
        raw
    });
    let mut discarded = cluster.connect();
    discarded.each(&["CREATE TEMP TABLE scratch ()", "DISCARD ALL"]);
    cluster.node("a").kill();
    for (raw, state) in sessions.iter_mut().zip(states) {
        let replies = raw.exchange(&[wire::query("SELECT 1")]);
        assert!(replies.len() == 1 && replies[0].contains("C57P01"), "{state}: {replies:?}");
    }
    assert_eq!(discarded.run("SELECT 1"), "1");
}

#[test]
fn a_frozen_lead_and_a_cut_off_follower_are_left_behind_and_return() {
    let mut cluster = Cluster::unstarted("", "");
    cluster.nodes[2].put_behind_a_link();
    cluster.configure(QUICK);
    cluster.serve();
    let mut session = cluster.connect();
    session.each(&[TABLE, "BEGIN", "INSERT INTO t VALUES (1, 1)"]);
    cluster.node("a").freeze();
    session.run("INSERT INTO t VALUES (2, 2)");
    cluster.node("c").cut_off(true);
    session.run("COMMIT");
    assert_eq!(cluster.states(), ["failed", "active", "failed"]);

    cluster.node("a").thaw();
    cluster.node("c").cut_off(false);
    cluster.settle();
    assert_eq!(cluster.on_every_node("SELECT sum(n) FROM t"), "3");
}

#[test]
fn a_stall_of_the_proxy_itself_evicts_nobody() {
    let cluster = Cluster::with(QUICK);
    cluster.signal_proxy(Signal::SIGSTOP);
    cluster.node("a").sql("SELECT pg_sleep(5)");
    cluster.signal_proxy(Signal::SIGCONT);
    cluster.sql(TABLE);
    cluster.assert_in_lockstep();
}

#[test]
fn a_lead_that_answers_but_has_a_full_disk_is_replaced() {
    let mut cluster = Cluster::unstarted(CALM, "");
    let (tables, moved) = (cluster.nodes[0].server.folder.join("base"), cluster.sandbox.path().join("disk"));
    let disk = SmallDisk::mount(&moved, 64);
    cluster.node("a").kill();
    lockstep::sandbox::run(cluster.sandbox.command("mv").arg(&tables).arg(&moved)).unwrap();
    std::os::unix::fs::symlink(moved.join("base"), tables).unwrap();
    cluster.node("a").start();
    cluster.serve();
    let mut session = cluster.connect();
    session.run(TABLE);

    until("a has failed", || {
        disk.fill();
        cluster.states()[0] == "failed"
    });
    cluster.await_failure("a", "No space left on device");
    session.run("INSERT INTO t (n) VALUES (1)");
    disk.make_room();
    cluster.settle();
    assert_eq!(cluster.on_every_node("SELECT n FROM t"), "1");
}

#[test]
fn a_lead_that_restarts_with_nobody_to_replace_it_goes_on_in_a_new_epoch() {
    let cluster = Cluster::first_start(CALM, "");
    let mut session = cluster.connect();
    session.run(TABLE);
    cluster.cli(&["deactivate", "b"]).and(cluster.cli(&["deactivate", "c"])).unwrap();
    session.each(&["BEGIN", "INSERT INTO t VALUES (1, 1)"]);
    cluster.node("a").server.stop("fast").unwrap();
    until("it is unhealthy", || !cluster.is_healthy());
    cluster.node("a").start();
    session.run("COMMIT");
    assert_eq!(cluster.status()[0]["epoch"], 2);
    cluster.cli(&["activate", "b"]).and(cluster.cli(&["activate", "c"])).unwrap();
    assert_eq!(cluster.on_every_node("SELECT n FROM t"), "1");
}

#[test]
fn a_slow_follower_lags_while_the_ddl_that_slows_it_still_waits() {
    let cluster = Cluster::with("[timeouts]\nnode = '20s'");
    let (mut migrator, mut blocker) = (cluster.connect(), cluster.node("c").connect_to("postgres"));
    migrator.run(&format!("{TABLE}; CREATE TABLE other (n int)"));
    blocker.run("BEGIN; LOCK t");
    let migrating = spawn(move || migrator.run("CREATE INDEX ON t (n)"));
    until("b has the index", || cluster.node("b").sql("SELECT to_regclass('t_n_idx') IS NULL") == "f");
    cluster.sql("INSERT INTO other VALUES (1)");
    assert_eq!(cluster.states()[2], "lagging");
    assert!(!migrating.is_finished());
    assert_contains(&cluster.node("b").sql("SELECT list FROM lockstep.members"), "lagging");

    blocker.run("COMMIT");
    migrating.join().unwrap();
    cluster.settle();
    cluster.assert_in_lockstep();
}

#[test]
fn writes_are_refused_below_min_active_nodes_and_reads_go_on() {
    let cluster = Cluster::with(&format!("min_active_nodes = 3\n{CALM}"));
    let mut session = cluster.connect();
    session.run(TABLE);
    cluster.node("c").kill();
    until("it is unhealthy", || !cluster.is_healthy());
    for write in
        ["INSERT INTO t (n) VALUES (1)", "DO 'BEGIN INSERT INTO t (n) VALUES (1); COMMIT; END'", "CREATE DATABASE d"]
    {
        assert_eq!(session.fails(write), "25006", "{write}");
    }
    session.each(&["BEGIN", "INSERT INTO t (n) VALUES (1)"]);
    assert_eq!(session.fails("COMMIT"), "25006");
    assert_eq!(session.run("SELECT count(*) FROM t"), "0");

    cluster.node("c").start();
    cluster.settle();
    session.run("INSERT INTO t (n) VALUES (1)");
    assert_eq!(cluster.on_every_node("SELECT count(*) FROM t"), "1");
}
