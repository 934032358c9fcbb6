//! Rows that PostgreSQL can store and cannot print, at which the lead's stream breaks.

use crate::harness::*;

/// Of a size that only takes a moment to write. Its text would be more than PostgreSQL can allocate.
const HUGE: &str =
    "(SELECT b || b || b || b || b || b || b || b || b || b || b || b || b FROM CAST(B'1' AS bit(83886080)) b)";

fn start(settings: &str) -> (Cluster, Session) {
    let cluster = Cluster::with(settings);
    cluster.sql("CREATE ROLE app LOGIN PASSWORD 'secret'; GRANT CREATE ON SCHEMA public TO app");
    let mut app = cluster.connect_as("app");
    app.run("CREATE TABLE t (id int PRIMARY KEY, v varbit); INSERT INTO t VALUES (0, '1')");
    (cluster, app)
}

#[test]
fn too_much_bytea_is_refused_before_it_commits() {
    let (cluster, mut app) = start(CALM);
    app.run("CREATE TABLE files (a bytea, b bytea)");
    let insert = |megabytes| {
        format!("INSERT INTO files SELECT v, v FROM convert_to(repeat(repeat('x', 1000000), {megabytes}), 'UTF8') v")
    };
    assert_eq!(app.fails(&insert(270)), "0A000");
    app.run(&insert(1));
    assert_eq!(cluster.on_every_node("SELECT length(a) FROM files"), "1000000");
    cluster.assert_in_lockstep();
}

#[test]
fn the_search_for_it_runs_none_of_the_owners_code() {
    let (cluster, mut app) = start(CALM);
    app.each(&[
        "CREATE FUNCTION spy() RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN 1; END'; SET constraint_exclusion = on",
        "CREATE TABLE checked (v text CHECK (length(v) >= spy())); CREATE TABLE indexed (v text); CREATE TABLE late (v text)",
        "CREATE INDEX ON indexed ((length(v) + spy()))",
    ]);
    cluster
        .node("a")
        .slip_in("spy", "BEGIN IF current_user <> 'app' THEN RAISE 'ran as %', current_user; END IF; RETURN 1; END");
    let fill = |table| {
        format!(
            "INSERT INTO {table} SELECT string_agg(md5(n::text), '') FROM generate_series(1, 70000) n; SELECT pg_sleep(0.2)"
        )
    };
    app.each(&[&fill("checked"), &fill("indexed"), "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1"]);
    cluster.sql("CREATE STATISTICS s ON (length(v) + spy()) FROM late");
    app.each(&[&fill("late"), "COMMIT"]);
    cluster.node("a").slip_in("spy", "BEGIN RETURN 1; END");
    assert_eq!(cluster.on_every_node("SELECT count(*) FROM checked, indexed, late"), "1");
}

#[test]
fn a_commit_that_cannot_be_read_is_refused_and_undone_while_others_go_on() {
    let (cluster, mut app) = start(HEALING);
    app.run("CREATE FUNCTION one() RETURNS int LANGUAGE plpgsql IMMUTABLE AS 'BEGIN RETURN 1; END'");
    app.run("CREATE TABLE keyless (LIKE t); CREATE INDEX ON keyless ((id + one())); INSERT INTO keyless TABLE t");
    for table in ["t", "keyless"] {
        let (lead, mut other) = (cluster.lead(), cluster.connect());
        std::thread::scope(|scope| {
            let attempt = scope.spawn(|| app.fails(&format!("INSERT INTO {table} VALUES (1, '1'), (2, {HUGE})")));
            until("the lead has the row", || {
                lead.sql(&format!("SELECT max(id) FROM {table}")) == "2" || attempt.is_finished()
            });
            other.run(&format!("INSERT INTO {table} VALUES (-1, '1')"));
            assert_eq!(attempt.join().unwrap(), "0A000");
        });
        cluster.settle();
        assert_eq!(cluster.on_every_node(&format!("SELECT id FROM {table} ORDER BY 1")), "-1\n0");
    }
    cluster.assert_identical(&cluster.nodes.iter().collect::<Vec<_>>());
}

#[test]
fn one_that_is_rolled_back_costs_no_node() {
    let (cluster, mut app) = start(CALM);
    // What follows it makes the transaction large enough to be streamed while it is open.
    app.run(&format!("BEGIN; INSERT INTO t VALUES (1, {HUGE}); INSERT INTO t SELECT generate_series(2, 30000)"));
    cluster.sql("INSERT INTO t VALUES (-1)");
    assert_contains(&std::fs::read_to_string(cluster.node("a").server.log()).unwrap(), "invalid memory alloc");
    app.each(&["ROLLBACK", "INSERT INTO t VALUES (1)"]);
    assert_eq!(cluster.on_every_node("SELECT count(*) FROM t"), "3");
    cluster.assert_in_lockstep();
}

#[test]
fn the_last_node_goes_on_with_such_a_commit_and_loses_no_other() {
    let (cluster, mut app) = start(&format!("{HEALING}\nfailover = '20s'"));
    ["b", "c"].iter().for_each(|name| _ = cluster.admin("POST", &format!("/v1/nodes/{name}/deactivate")));
    app.run("INSERT INTO t VALUES (1)");
    assert_eq!(app.fails(&format!("INSERT INTO t VALUES (2, {HUGE})")), "08007");
    until("writes are taken", || cluster.is_healthy());
    assert_contains(&cluster.log(), "node a is forced");
    assert_eq!(cluster.sql("DELETE FROM t WHERE id = 2 RETURNING id"), "2");
    ["b", "c"].iter().for_each(|name| _ = cluster.admin("POST", &format!("/v1/nodes/{name}/activate?force=true")));
    assert_eq!(cluster.on_every_node("SELECT id FROM t ORDER BY 1"), "0\n1");
}
