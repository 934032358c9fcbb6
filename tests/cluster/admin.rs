//! The admin port, and toggling nodes while clients work.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::harness::*;

#[test]
fn everything_but_health_is_behind_the_token() {
    let cluster = Cluster::start();
    assert_eq!(cluster.try_http("GET", "/health", None).unwrap().0, 200);
    for (method, path) in [
        ("GET", "/metrics"),
        ("GET", "/v1/nodes"),
        ("GET", "/v1/names"),
        ("POST", "/v1/nodes/b/deactivate"),
        ("GET", "/nowhere"),
    ] {
        for token in [None, Some("secre"), Some("secret2")] {
            assert_eq!(cluster.try_http(method, path, token).unwrap().0, 401, "{path}");
        }
    }
    cluster.sql("CREATE TABLE t ()");
    assert_eq!(cluster.metric("lockstep_commits_total"), 1.0);
    assert_eq!(cluster.metric("lockstep_node_state{node=\"c\",state=\"active\"}"), 1.0);
    assert_contains(&cluster.cli(&["status"]).unwrap(), "active, lead");
    for (method, path, status, words) in [
        ("POST", "/v1/nodes/z/promote", 404, "the nodes are a, b, c"),
        ("POST", "/v1/nodes/b/activate?strategy=magic", 400, "use auto"),
        ("POST", "/v1/nodes/b/deactivate?forse=true", 400, "unknown field"),
        ("GET", "/v1/names?database=none", 404, "the databases are postgres, template1"),
    ] {
        let answer = cluster.http(method, path);
        assert_eq!(answer.0, status);
        assert_contains(&answer.1, words);
    }
}

#[test]
fn toggling_and_switching_under_load_costs_no_error_and_leaves_no_gap() {
    let cluster = Cluster::start();
    cluster.sql("CREATE TABLE t (id serial PRIMARY KEY, at timestamptz DEFAULT now())");
    let (is_done, mut idle) = (AtomicBool::new(false), cluster.connect());
    idle.run("SET work_mem = '9MB'");
    let written: usize = std::thread::scope(|scope| {
        let write = || {
            let mut session = cluster.connect();
            let insert = session.0.prepare("INSERT INTO t DEFAULT VALUES RETURNING id, at").unwrap();
            let rounds = (0..).take_while(|_| !is_done.load(Ordering::Relaxed));
            rounds
                .map(|_| {
                    session.0.transaction().and_then(|mut open| open.query(&insert, &[]).and(open.commit())).unwrap()
                })
                .count()
        };
        let writers = [scope.spawn(write), scope.spawn(write), scope.spawn(write)];
        let steps = ["b/deactivate", "b/activate", "c/promote", "c/deactivate", "c/activate", "b/promote", "a/promote"];
        let answers = steps.map(|step| cluster.http("POST", &format!("/v1/nodes/{step}")));
        is_done.store(true, Ordering::Relaxed);
        assert!(answers.iter().all(|answer| answer.0 == 200), "{answers:?}");
        writers.into_iter().map(|writer| writer.join().unwrap()).sum()
    });
    assert_eq!(
        idle.run("SELECT count(*), max(id), current_setting('work_mem') FROM t"),
        format!("{written}|{written}|9MB")
    );
    assert_eq!(cluster.nodes[2].sql("SELECT count(*) FROM pg_replication_slots"), "0");
    cluster.assert_in_lockstep();
}

#[test]
fn a_lead_that_has_just_written_in_two_databases_hands_over_cleanly() {
    let cluster = Cluster::start();
    cluster.sql("CREATE DATABASE other");
    let (mut home, mut other) = (cluster.connect(), cluster.connect_to("other"));
    other.run("CREATE TABLE t (n int)");
    for next in ["b", "c", "a"] {
        other.run("INSERT INTO t VALUES (1)");
        home.run(&format!("CREATE TABLE {next} ()"));
        cluster.admin("POST", &format!("/v1/nodes/{next}/promote"));
    }
    cluster.assert_in_lockstep();
}

#[test]
fn a_switchover_waits_for_an_open_transaction_only_up_to_a_limit() {
    let cluster = Cluster::with(&format!("{CALM}\ndrain = '300ms'"));
    let mut session = cluster.connect();
    session.each(&["CREATE TABLE t (n int)", "BEGIN", "INSERT INTO t VALUES (1)"]);
    cluster.admin("POST", "/v1/nodes/b/promote");
    session.each(&["INSERT INTO t VALUES (2)", "COMMIT"]);
    assert_eq!(cluster.on_every_node("SELECT sum(n) FROM t"), "3");
}

#[test]
fn a_deactivated_node_stays_out_and_catches_up_on_migrations_when_activated() {
    let mut cluster = Cluster::start();
    cluster.cli(&["deactivate", "c"]).unwrap();
    cluster.connect().each(&[
        "CREATE DATABASE shop",
        "CREATE ROLE ann",
        "CREATE TABLE t AS SELECT generate_series(1, 50000) n",
        "ALTER TABLE t OWNER TO ann",
    ]);
    cluster.connect_to("shop").run("CREATE TABLE s (id serial); INSERT INTO s DEFAULT VALUES");
    cluster.connect().each(&[
        "ALTER DATABASE shop RENAME TO store",
        "CREATE DATABASE shop TEMPLATE store",
        "DROP DATABASE store",
    ]);
    cluster.stop_proxy(nix::sys::signal::Signal::SIGKILL);
    cluster.launch();
    cluster.sql("DELETE FROM t WHERE n = 1");
    assert_eq!(cluster.await_state("c", "inactive"), "an admin deactivated it");
    assert_eq!(cluster.nodes[2].sql("SELECT to_regclass('t')"), "");

    assert_eq!(cluster.admin("POST", "/v1/nodes/c/activate?strategy=replay")["strategy"], "replay");
    cluster.assert_in_lockstep();
}

#[test]
fn the_last_active_node_cannot_be_deactivated() {
    let cluster = Cluster::start();
    cluster.cli(&["deactivate", "a"]).unwrap();
    cluster.cli(&["deactivate", "b"]).unwrap();
    assert_contains(&cluster.cli(&["deactivate", "c"]).unwrap_err(), "writes would stop");
    assert_contains(&cluster.cli(&["remove", "c", "--force"]).unwrap_err(), "last active node");
    assert_eq!(cluster.sql("CREATE TABLE t AS SELECT 1; TABLE t"), "1");
}

#[test]
fn nodes_are_added_and_removed_without_a_restart_and_that_lasts() {
    let mut cluster = Cluster::start();
    cluster.sql("CREATE TABLE t AS SELECT 1 n");
    let copy = cluster.node("b").clone_as("d");
    let other = Node::new(&cluster.sandbox, "e", &copy.server.programs, "");
    other.sql("CREATE TABLE theirs ()");
    cluster.sql("INSERT INTO t VALUES (2)");
    cluster.cli(&["add", "d", "127.0.0.1", &copy.address().to_string()]).unwrap();
    assert_contains(&cluster.cli(&["add", "e", "127.0.0.1", &other.address().to_string()]).unwrap_err(), "differs");
    cluster.cli(&["remove", "a"]).unwrap();

    cluster.stop_proxy(nix::sys::signal::Signal::SIGTERM);
    cluster.serve();
    cluster.sql("INSERT INTO t VALUES (3)");
    assert_eq!(cluster.status().iter().map(|node| node["name"].as_str().unwrap()).collect::<String>(), "bcd");
    cluster.assert_identical(&[cluster.node("b"), cluster.node("c"), &copy]);
    assert_eq!(cluster.node("a").sql("SELECT sum(n) FROM t"), "3");
}
