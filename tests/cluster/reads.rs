//! Reads on followers: which go there, and that a client cannot tell.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};

use postgres::types::{FromSql, Type};

use crate::harness::wire::*;
use crate::harness::*;

const WHERE: &str = "SELECT node FROM here";

/// A cluster whose followers take every read that may leave the lead. The table `here` holds each
/// node's own name.
fn start(schema: &str) -> Cluster {
    start_with(Cluster::unstarted(CALM, ""), &[("a", 0)], schema)
}

fn start_with(mut cluster: Cluster, weights: &[(&str, u16)], schema: &str) -> Cluster {
    weights.iter().for_each(|(name, weight)| cluster.weigh(name, *weight));
    cluster.serve();
    cluster.sql(&format!(
        "CREATE TABLE here (node text); INSERT INTO here VALUES ('a'); GRANT SELECT ON here TO PUBLIC; {schema}"
    ));
    cluster.nodes[1..].iter().for_each(|node| _ = node.sql(&format!("UPDATE here SET node = '{}'", node.name())));
    cluster.until_balanced();
    cluster
}

#[test]
fn only_pure_reads_of_replicated_tables_leave_the_lead() {
    let cluster = start(
        "CREATE EXTENSION hstore; CREATE TABLE orders (id serial PRIMARY KEY, version int, at timestamptz, data jsonb); CREATE UNLOGGED TABLE scratch ();
         CREATE VIEW recent AS SELECT * FROM orders WHERE at > now() - interval '1 day'; CREATE MATERIALIZED VIEW kept AS TABLE orders;
         CREATE VIEW places AS SELECT ctid place FROM orders; CREATE VIEW relations AS SELECT relname FROM pg_class;
         CREATE VIEW pids AS SELECT pg_backend_pid(); CREATE VIEW over_scratch AS TABLE scratch;
         CREATE FUNCTION total() RETURNS bigint LANGUAGE plpgsql AS 'BEGIN RETURN (SELECT count(*) FROM recent); END';
         CREATE FUNCTION sneak() RETURNS int LANGUAGE plpgsql AS 'BEGIN INSERT INTO orders DEFAULT VALUES; RETURN 1; EXCEPTION WHEN OTHERS THEN RETURN 0; END';
         CREATE FUNCTION guard() RETURNS int LANGUAGE plpgsql AS 'BEGIN LOCK orders; RETURN 1; END'",
    );
    let runs_on_lead =
        |part: &str| cluster.sql(&format!("SELECT node FROM here WHERE (SELECT count(*) FROM ({part}) x) >= 0")) == "a";
    for part in [
        r#"SELECT "orders"."id", "orders"."version" FROM "orders" WHERE "orders"."id" IN (1, 2) ORDER BY 1 DESC LIMIT 21"#,
        "WITH RECURSIVE r AS (SELECT id FROM recent UNION SELECT id FROM r) SELECT row_number() OVER (), total() FROM r",
        "SELECT lower('A'), now(), random(), gen_random_uuid(), to_char(at, 'YYYY'), data->>'a', to_tsvector('english', 'x') FROM orders",
        "SELECT current_user, current_setting('app.tenant', true), current_database()",
    ] {
        assert!(!runs_on_lead(part), "{part}");
    }
    for part in [
        "SELECT nextval('orders_id_seq')",
        "TABLE orders_id_seq",
        "SELECT FROM orders FOR NO KEY UPDATE",
        "SELECT FROM orders FOR KEY SHARE",
        "TABLE scratch",
        "TABLE kept",
        "TABLE places",
        "TABLE relations",
        "TABLE pids",
        "TABLE over_scratch",
        "SELECT xmin FROM orders",
        "TABLE information_schema.tables",
        "SELECT 'orders'::regclass::int",
        "SELECT sneak()",
        "SELECT guard()",
        "SELECT version()",
        "SELECT txid_current_snapshot()",
        "SELECT inet_server_port()",
        "SELECT pg_advisory_xact_lock(1)",
        "SELECT pg_notify('a', 'b')",
        "SELECT current_setting('port')",
        "SELECT set_config('a.b', 'c', true)",
        "SELECT /* lockstep: lead */ 1",
    ] {
        assert!(runs_on_lead(part), "{part}");
    }
    for reason in ["function", "local", "hint", "write"] {
        assert!(cluster.metric(&format!("lockstep_lead_transactions_total{{reason=\"{reason}\"}}")) > 0.0, "{reason}");
    }

    // What DDL does to a function counts from its commit on.
    cluster.sql("CREATE OR REPLACE FUNCTION total() RETURNS bigint LANGUAGE sql AS 'SELECT pg_backend_pid()'");
    assert!(runs_on_lead("SELECT total()"));
    cluster.until_balanced();
    assert!(runs_on_lead("SELECT total()"));
}

#[test]
fn a_session_stays_on_the_lead_if_it_asks_to_or_has_state_there() {
    let cluster = start("CREATE ROLE strict LOGIN PASSWORD 'secret'; ALTER ROLE strict SET lockstep.route = lead");
    assert_eq!(cluster.connect_as("strict").run(WHERE), "a");
    for (away, back) in [
        ("SET lockstep.route = 'lead'", "RESET lockstep.route"),
        ("SET default_transaction_isolation = serializable", "RESET ALL"),
        (
            "SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL SERIALIZABLE",
            "SET default_transaction_isolation TO 'read committed'",
        ),
        ("SELECT set_config('app.tenant', node, false) FROM here", "DISCARD ALL"),
        ("CREATE TEMP TABLE mine ()", "DISCARD ALL"),
        ("BEGIN", "COMMIT"),
        ("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY", "COMMIT"),
    ] {
        let mut session = cluster.connect();
        session.run(away);
        assert_eq!(session.run(WHERE), "a", "{away}");
        session.run(back);
        until(&format!("{back} frees the session"), || session.run(WHERE) != "a");
    }
}

#[test]
fn weights_give_the_shares_of_each_balancer() {
    for (balancer, expected) in [("load", [10, 20, 30]), ("round-robin", [10, 20, 30]), ("simple", [0, 0, 60])] {
        let cluster =
            start_with(Cluster::unstarted(&format!("balancer = '{balancer}'\n{CALM}"), ""), &[("b", 2), ("c", 3)], "");
        let mut session = cluster.connect();
        until("the shares are exact, with every follower warmed up", || {
            let places: Vec<String> = (0..60).map(|_| session.run(WHERE)).collect();
            ["a", "b", "c"].map(|name| places.iter().filter(|place| *place == name).count()) == expected
        });
    }
}

#[test]
fn a_read_never_goes_back_in_time() {
    let cluster = start("CREATE TABLE counter (n int); INSERT INTO counter VALUES (0)");
    let is_done = AtomicBool::new(false);
    let read = |in_block: bool| {
        let (mut session, mut last, mut places) = (cluster.connect(), 0, BTreeSet::new());
        let statement = session.0.prepare("SELECT n, node FROM counter, here").unwrap();
        for turn in (0..).take_while(|_| !is_done.load(Ordering::Relaxed)) {
            if in_block && turn % 5 == 0 {
                session.each(&["ROLLBACK", "BEGIN READ ONLY"]);
            }
            let row = session.0.query_one(&statement, &[]).unwrap();
            assert!(std::mem::replace(&mut last, row.get(0)) <= row.get::<_, i32>(0));
            places.insert(row.get::<_, String>(1));
        }
        assert!(places.contains("b") && places.contains("c"));
    };
    std::thread::scope(|scope| {
        let readers = [false, true].map(|in_block| scope.spawn(move || read(in_block)));
        let (mut writer, mut block) = (cluster.connect(), cluster.connect());
        block.run("BEGIN READ ONLY");
        let is_fresh = |_| {
            let written = writer.run("UPDATE counter SET n = n + 1 RETURNING n");
            [writer.run("TABLE counter"), block.run("TABLE counter")] == [written.as_str(); 2]
        };
        let all_fresh = (0..500).all(is_fresh);
        is_done.store(true, Ordering::Relaxed);
        assert!(all_fresh && readers.into_iter().all(|reader| reader.join().is_ok()));
    });
}

#[test]
fn settings_roles_and_policies_hold_on_a_follower_and_pass_to_nobody() {
    let cluster = Cluster::unstarted(CALM, "");
    cluster.nodes[0].server.configure("timezone = 'Asia/Tokyo'").unwrap();
    cluster.nodes[0].sql("SELECT pg_reload_conf()");
    let cluster = start_with(
        cluster,
        &[("a", 0), ("c", 0)],
        "CREATE ROLE clerk; CREATE TABLE notes (tenant text); INSERT INTO notes VALUES ('x'), ('y'); GRANT SELECT ON notes TO clerk;
         ALTER TABLE notes ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON notes USING (tenant = current_setting('app.tenant'))",
    );
    let look = "SELECT node, current_user, timestamptz 'epoch', current_setting('app.tenant', true) IS NULL, string_agg(tenant, '') FROM here, notes GROUP BY 1";
    let (mut x, mut y, mut plain) = (cluster.connect(), cluster.connect(), cluster.connect());
    x.each(&["SET ROLE clerk", "SET app.tenant = x", "SET TIME ZONE 'UTC'", "BEGIN", "SET app.tenant = y", "ROLLBACK"]);
    y.each(&[
        "SET ROLE clerk",
        "SELECT set_config('app.tenant', 'y', false)",
        "SET session.a = 1",
        "SET session.b = 2",
    ]);
    assert_eq!(y.run("SELECT node, current_setting('session.a') FROM here"), "b|1");
    for _ in 0..2 {
        assert_eq!(x.run(look), "b|clerk|1970-01-01 00:00:00+00|f|x");
        assert_eq!(y.run(look), "b|clerk|1970-01-01 09:00:00+09|f|y");
        assert_eq!(plain.run(look), "b|postgres|1970-01-01 09:00:00+09|t|xy");
    }
    plain.each(&["SET datestyle = sql", "SET datestyle = ymd", "SET datestyle = dmy"]);
    assert_eq!(plain.run("SELECT node, date '1-2-2030' FROM here"), "b|01/02/2030");
    x.each(&["BEGIN READ ONLY", "SET LOCAL app.tenant = y"]);
    assert_eq!(x.run(look), "b|clerk|1970-01-01 00:00:00+00|f|y");
    // A catalog query moves the transaction to the lead, as it stands.
    assert_eq!(x.run("SELECT current_setting('transaction_read_only')"), "on");
    assert_eq!(x.run(look), "a|clerk|1970-01-01 00:00:00+00|f|y");
    assert_eq!(x.fails("DELETE FROM here"), "25006");
}

/// A value's bytes, whatever its type.
struct Binary(Vec<u8>);

impl FromSql<'_> for Binary {
    fn from_sql(_: &Type, raw: &[u8]) -> Result<Binary, Box<dyn std::error::Error + Sync + Send>> {
        Ok(Binary(raw.into()))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

#[test]
fn a_client_sees_only_the_leads_oids() {
    let cluster = Cluster::unstarted(CALM, "");
    cluster.nodes[1..].iter().for_each(|node| _ = node.sql("CREATE TABLE gone (a int, b text); DROP TABLE gone"));
    let cluster = start_with(
        cluster,
        &[("a", 0)],
        "CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE TYPE pair AS (mood mood, n int);
         CREATE TABLE t (mood mood, pairs pair[]); INSERT INTO t VALUES ('glad', '{\"(sad,1)\"}')",
    );
    assert_ne!(
        cluster.nodes[0].sql("SELECT 'mood'::regtype::oid"),
        cluster.nodes[1].sql("SELECT 'mood'::regtype::oid")
    );
    let (mut ours, mut leads) = (cluster.connect(), cluster.nodes[0].connect_to("postgres"));
    for (sql, may_leave) in [
        ("SELECT mood, node FROM t, here", true),
        ("SELECT pairs, node FROM t, here", false),
        ("SELECT ROW(mood), node FROM t, here", false),
    ] {
        let [(value, node), (expected, _)] = [&mut ours, &mut leads].map(|session| {
            let row = session.0.query_one(sql, &[]).unwrap();
            (row.get::<_, Binary>(0).0, row.get::<_, String>(1))
        });
        assert_eq!((value, node != "a"), (expected, may_leave), "{sql}");
    }

    let mood: u32 = leads.run("SELECT 'mood'::regtype::oid").parse().unwrap();
    let typed = frame(b'P', &[b"\0SELECT mood, pairs, $1, node FROM t, here\0\0\x01", &mood.to_be_bytes()]);
    let with_value = frame(b'B', &[b"\0\0\0\0\0\x01\0\0\0\x03sad\0\0"]);
    let [ours, leads] = [cluster.port, cluster.nodes[0].server.port].map(|port| {
        let mut raw = Raw::log_in(port);
        raw.send(&[typed.clone(), frame(b'D', &[b"S\0"]), with_value.clone(), execute(0), sync()]);
        [(); 7].map(|()| raw.read().unwrap())
    });
    assert_eq!(ours[..4], leads[..4]);
    assert!(ours[4].0 == b'D' && ours[4].1.last() != Some(&b'a'));
}

#[test]
fn a_read_outlives_its_follower_and_gives_way_to_ddl() {
    let cluster = start_with(
        Cluster::unstarted(CALM, ""),
        &[("a", 0), ("c", 0)],
        "CREATE TABLE t (n int); INSERT INTO t VALUES (1)",
    );
    let mut block = cluster.connect();
    assert_eq!(block.run("BEGIN READ ONLY; SET LOCAL app.mark = kept; SELECT node, t.* FROM here, t"), "b|1");
    cluster.sql("ALTER TABLE t ADD m int DEFAULT 2");
    assert_eq!(block.run("SELECT node, t.*, current_setting('app.mark') FROM here, t"), "a|1|2|kept");
    block.run("COMMIT");
    cluster.until_balanced();

    let mut snapshot = cluster.connect();
    snapshot.each(&["SET lockstep.route = 'any'", "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"]);
    assert_eq!(snapshot.run("SELECT node, n FROM here, t"), "b|1");
    cluster.sql("UPDATE t SET n = 5");
    assert_eq!(snapshot.run("SELECT n FROM t"), "1");

    let slow_on_b =
        "SELECT node FROM here WHERE node = 'a' OR (SELECT count(*) FROM (SELECT generate_series(1, 1e11)) x) > 0";
    std::thread::scope(|scope| {
        let read = scope.spawn(|| cluster.sql(slow_on_b));
        until("the read runs on b", || {
            cluster.node("b").sql("SELECT count(*) FROM pg_stat_activity WHERE query LIKE 'SELECT node%1e11%'") == "1"
        });
        cluster.node("b").kill();
        assert_eq!(read.join().unwrap(), "a");
    });
    assert_eq!(snapshot.fails("SELECT n FROM t"), "40001");
}

#[test]
fn errors_and_cancels_are_those_of_one_server() {
    let cluster = start("");
    let mut raw = Raw::log_in(cluster.port);
    let direct = |sql: &str| Raw::log_in(cluster.nodes[0].server.port).exchange(&[query(sql)]);
    for sql in ["SELECT 1 / (length(node) - 1) FROM here", "SELECT nothing FROM here", "BEGIN READ ONLY; SELECT 1 / 0"]
    {
        assert_eq!(raw.exchange(&[query(sql)]), direct(sql));
    }
    raw.exchange(&[query("ROLLBACK")]);

    raw.send(&[query("SELECT count(*) FROM (SELECT generate_series(1, 1e11)) x")]);
    let is_running = |node: &Node| {
        node.sql("SELECT count(*) FROM pg_stat_activity WHERE query LIKE '%1e11)) x' AND state = 'active'") == "1"
    };
    until("a follower runs it", || cluster.nodes[1..].iter().any(is_running));
    Raw::cancel(cluster.port, &raw.key);
    assert_contains(&raw.read_until(b'Z', 1).join(" "), "C57014");
}

#[test]
fn a_block_keeps_its_portal_and_its_time_when_it_moves_to_the_lead() {
    let cluster = start("");
    let mut raw = Raw::log_in(cluster.port);
    raw.exchange(&[query("BEGIN READ ONLY")]);
    raw.exchange(&[parse("", "SELECT generate_series(1, 3)"), bind(""), sync()]);
    assert_contains(&raw.exchange(&[execute(100), sync()]).join(" "), "C SELECT 3");

    let mut session = cluster.connect();
    let began = session.run("BEGIN READ ONLY; SELECT now()");
    assert_eq!(session.run("SELECT now() FROM pg_class LIMIT 1"), began);
    let (Session(mut client), many) = (cluster.connect(), vec![7i64; 6_000]);
    let statement = client.prepare("SELECT cardinality($1::bigint[])").unwrap();
    (0..20).for_each(|_| assert_eq!(client.query_one(&statement, &[&many]).unwrap().get::<_, i32>(0), 6_000));
}

#[test]
fn each_job_of_a_queue_is_claimed_once() {
    let cluster = start(
        "CREATE TABLE jobs (id int PRIMARY KEY); INSERT INTO jobs SELECT generate_series(1, 200); CREATE TABLE done (id int)",
    );
    let work = || {
        let mut session = cluster.connect();
        loop {
            let id = session.run("BEGIN; SELECT id FROM jobs ORDER BY id LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED");
            if id.is_empty() {
                return;
            }
            session.run(&format!("DELETE FROM jobs WHERE id = {id}; INSERT INTO done VALUES ({id}); COMMIT"));
        }
    };
    std::thread::scope(|scope| drop([(); 4].map(|()| scope.spawn(work))));
    assert_eq!(cluster.on_every_node("SELECT count(*), count(DISTINCT id) FROM done"), "200|200");
}
