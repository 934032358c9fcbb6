//! Nodes in any state are mended while writes go on, and drift is found.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::*;

fn start(settings: &str) -> Cluster {
    // An automatic ANALYZE is a write too, and would make `auto` compare.
    Cluster::first_start(settings, "autovacuum = off")
}

fn activate(cluster: &Cluster, node: &str, query: &str) -> Value {
    cluster.admin("POST", &format!("/v1/nodes/{node}/activate?{query}"))
}

fn counts(report: &Value) -> [u64; 3] {
    ["inserted", "updated", "deleted"].map(|count| report[count].as_u64().unwrap())
}

/// Takes `c` out, and has something done to it by hand.
fn damage(cluster: &Cluster, sql: &str) {
    cluster.admin("POST", "/v1/nodes/c/deactivate");
    cluster.node("c").sql(&format!("SET session_replication_role = replica; {sql}"));
}

#[track_caller]
fn assert_whole(cluster: &Cluster) {
    cluster.settle();
    cluster.assert_identical(&cluster.nodes.iter().collect::<Vec<_>>());
    assert_eq!(cluster.admin("POST", "/v1/verify")["differences"], json!([]));
}

/// Runs `work` while a client repeats a statement, which must never fail.
fn under_load<T>(cluster: &Cluster, statement: &str, work: impl FnOnce() -> T) -> T {
    let (port, is_done) = (cluster.port, AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut session = Session::open(port, "postgres", "postgres").unwrap();
            while !is_done.load(Ordering::Relaxed) {
                session.run(statement);
            }
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        is_done.store(true, Ordering::Relaxed);
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

const AWKWARD: &str = "
    CREATE TABLE pairs (a text, b int, code text UNIQUE, PRIMARY KEY (a, b)); INSERT INTO pairs SELECT 'k' || g % 7, g, 'c' || g FROM generate_series(1, 3000) g;
    CREATE TABLE heap (doc json, at point); INSERT INTO heap SELECT '{\"n\": 1}', '(1,2)' FROM generate_series(1, 5);
    CREATE TABLE made (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, n int, twice int GENERATED ALWAYS AS (n * 2) STORED); INSERT INTO made (n) VALUES (1), (2), (3);
    CREATE TABLE hen (id int PRIMARY KEY, egg int); CREATE TABLE egg (id int PRIMARY KEY, hen int REFERENCES hen);
    INSERT INTO hen VALUES (1, 1); INSERT INTO egg VALUES (1, 1); ALTER TABLE hen ADD FOREIGN KEY (egg) REFERENCES egg;
    CREATE TABLE parts (id int PRIMARY KEY, n int) PARTITION BY HASH (id);
    CREATE TABLE part0 PARTITION OF parts FOR VALUES WITH (MODULUS 2, REMAINDER 0); CREATE TABLE part1 PARTITION OF parts FOR VALUES WITH (MODULUS 2, REMAINDER 1);
    INSERT INTO parts SELECT g, g FROM generate_series(1, 50) g; SELECT lo_from_bytea(7001, 'kept'), lo_from_bytea(7002, 'changed')";

#[test]
fn only_the_rows_that_differ_are_changed_whatever_their_keys() {
    let cluster = start(&format!("{HEALING}\n[recovery]\nfetch_size = 2\nmax_batch_size = 1"));
    cluster.sql(AWKWARD);
    damage(
        &cluster,
        "UPDATE pairs SET code = 'x' WHERE b = 1; UPDATE pairs SET code = 'c1' WHERE b = 2; UPDATE pairs SET code = 'c2' WHERE b = 1;
         DELETE FROM pairs WHERE b IN (10, 11, 12); INSERT INTO pairs VALUES ('new', 0, 'c10');
         DELETE FROM heap WHERE ctid IN ('(0,1)', '(0,2)'); INSERT INTO heap VALUES ('{\"n\":1}', '(1,2)');
         UPDATE made SET n = 9 WHERE id = 2; DELETE FROM hen; DELETE FROM egg; UPDATE parts SET n = 0 WHERE id < 5;
         SELECT lo_put(7002, 0, 'CH'), lo_unlink(7001), lo_create(7003), setval('made_id_seq', 1)",
    );
    let untouched = "SELECT xmin FROM pairs WHERE b = 2000";
    let before = (cluster.node("c").sql(untouched), cluster.node("c").dump());
    let rehearsal = activate(&cluster, "c", "dry_run=true");
    assert_eq!((&rehearsal["needed"], counts(&rehearsal)), (&json!(true), [7, 7, 2]));
    assert_eq!(cluster.node("c").dump(), before.1);

    let printed = cluster.cli(&["activate", "c"]).unwrap();
    let lines: Vec<String> =
        printed.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    for line in [
        "c is active, by differential",
        "postgres public.pairs 3 2 1",
        "postgres public.heap 2 0 1",
        "postgres: large object 7003",
    ] {
        assert!(lines.iter().any(|found| found == line), "{line} is not in {printed}");
    }
    assert_eq!(cluster.node("c").sql(untouched), before.0);
    assert_whole(&cluster);
    assert_eq!(counts(&activate(&cluster, "c", "strategy=differential")), [0; 3]);

    // It goes on alone from the right place.
    ["a", "b"].iter().for_each(|node| _ = cluster.admin("POST", &format!("/v1/nodes/{node}/deactivate")));
    assert_eq!(cluster.sql("INSERT INTO made (n) VALUES (4) RETURNING id"), "4");
}

#[test]
fn values_that_only_equality_confuses_are_told_apart() {
    let cluster = start(CALM);
    let cases = [
        ("numeric", "1.0", "1.00"),
        ("float8", "0", "-0"),
        ("bpchar", "a", "a "),
        ("interval", "1 day", "24 hours"),
        ("bigint", "0", "4294967297"),
        ("bigint", "5", "-4294967291"),
        ("jsonb", "1.0", "1"),
        ("int[]", "{1}", "[0:0]={1}"),
        ("timestamptz", "2000-01-01 00:00+00", "2000-01-01 01:11:34.967297+00"),
    ];
    let each = |form: &dyn Fn(usize, &str, &str, &str) -> String| {
        cases.iter().enumerate().map(|(n, (kind, a, b))| form(n, kind, a, b)).collect::<String>()
    };
    cluster.sql(&each(&|n, kind, a, _| {
        format!("CREATE TABLE t{n} (id int PRIMARY KEY, v {kind}); INSERT INTO t{n} VALUES (1, '{a}');")
    }));
    cluster.sql("CREATE TABLE nulls (id int PRIMARY KEY, a text, b text); INSERT INTO nulls VALUES (1, '', NULL), (2, 'x', 'y'), (3, 'y', 'y')");
    let swaps =
        "UPDATE nulls SET a = b, b = a WHERE id = 1; UPDATE nulls SET a = translate(a, 'xy', 'yx') WHERE id > 1";
    damage(&cluster, &(each(&|n, _, _, b| format!("UPDATE t{n} SET v = '{b}';")) + swaps));
    assert_eq!(counts(&activate(&cluster, "c", "")), [0, cases.len() as u64 + 3, 0]);
    assert_whole(&cluster);
}

#[test]
fn auto_replays_a_node_that_nothing_has_touched_and_compares_any_other() {
    let cluster = start(CALM);
    cluster.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)");
    damage(&cluster, "SELECT count(*) FROM t");
    cluster.sql("INSERT INTO t VALUES (2)");
    assert_eq!(activate(&cluster, "c", "strategy=auto")["strategy"], "replay");

    // Neither an open transaction nor a failed write stands in the way.
    damage(&cluster, "DELETE FROM t WHERE id = 1");
    let (mut idle, mut failed) = (cluster.connect(), cluster.connect());
    idle.run("BEGIN; INSERT INTO t VALUES (3)");
    assert_eq!(failed.fails("BEGIN; INSERT INTO t VALUES (2)"), "23505");
    assert_contains(&cluster.http("POST", "/v1/nodes/c/activate?strategy=passive").1, "the rows of public.t");
    let report = activate(&cluster, "c", "");
    assert_eq!((&report["strategy"], counts(&report)), (&json!("differential"), [1, 0, 0]));
    idle.run("COMMIT");
    assert_whole(&cluster);
}

#[test]
fn missed_migrations_keep_the_rows_and_a_schema_changed_by_hand_is_rebuilt() {
    let cluster = start(CALM);
    cluster.sql(
        "CREATE ROLE app LOGIN PASSWORD 'secret'; CREATE ROLE gone; CREATE TYPE mood AS ENUM ('a'); CREATE TABLE big (id int PRIMARY KEY, n int CHECK (n > 0));
         INSERT INTO big SELECT g, g FROM generate_series(1, 5000) g; CREATE UNIQUE INDEX by_n ON big (n); CREATE TABLE doomed (); GRANT SELECT ON big TO app;
         CREATE TABLE small (id serial PRIMARY KEY, state varchar(9) CHECK (state IN ('on', 'off')), mood mood); INSERT INTO small VALUES (DEFAULT, 'on', 'a');
         CREATE VIEW v AS TABLE small; CREATE MATERIALIZED VIEW m AS TABLE small; CREATE FUNCTION f() RETURNS int RETURN 1; COMMENT ON TABLE big IS 'x';
         CREATE DOMAIN positive AS int CHECK (VALUE > 0); CREATE TYPE pair AS (a int); CREATE STATISTICS stats ON id, n FROM big; CREATE ROLE before;
         ALTER TYPE pair OWNER TO before; ALTER STATISTICS stats OWNER TO before; CREATE POLICY p ON big USING (id > 0 AND (n > 0 OR n < 9))",
    );
    cluster.connect().each(&["CREATE DATABASE old", "CREATE DATABASE dropped"]);
    cluster.connect_to("old").run("CREATE TABLE t AS SELECT generate_series(1, 100) n");
    damage(
        &cluster,
        "DROP INDEX by_n; CREATE INDEX stray ON big (n, id); ALTER TABLE big DROP CONSTRAINT big_n_check; REVOKE ALL ON big FROM app; COMMENT ON TABLE big IS 'y';
         ALTER TABLE small ADD extra int; ALTER TYPE mood ADD VALUE 'z'; CREATE OR REPLACE FUNCTION f() RETURNS int RETURN 2;
         CREATE ROLE intruder SUPERUSER; CREATE TABLE theirs (); ALTER TABLE theirs OWNER TO intruder; ALTER ROLE app PASSWORD 'other'; GRANT gone TO app;
         ALTER DOMAIN positive DROP CONSTRAINT positive_check; ALTER POLICY p ON big USING ((id > 0 AND n > 0) OR n < 9)",
    );
    cluster.connect().each(&[
        "ALTER TABLE big RENAME TO large; ALTER TABLE large ADD note text DEFAULT 'same'; DROP TABLE doomed; CREATE TABLE new AS SELECT 1 n",
        "DROP ROLE gone; CREATE ROLE reader; GRANT reader TO app; ALTER ROLE app SET work_mem = '5MB'; ALTER TABLE new OWNER TO reader",
        "ALTER DATABASE old RENAME TO renamed",
        "DROP DATABASE dropped",
        "CREATE DATABASE fresh", "ALTER ROLE before RENAME TO after",
    ]);
    cluster.connect_to("fresh").run("CREATE TABLE t AS SELECT 1 n");
    cluster.node("c").sql("CREATE DATABASE scratch");
    // The one row of each of `small`, `new` and `t`.
    assert_eq!(counts(&activate(&cluster, "c", "")), [3, 0, 0]);
    // What was never the cluster's is still there.
    cluster.node("c").sql("DROP DATABASE scratch");
    cluster.admin("POST", "/v1/nodes/c/deactivate");
    activate(&cluster, "c", "strategy=replay");
    assert_whole(&cluster);
    assert_eq!(cluster.node("c").sql("SELECT count(*) FROM m"), "1");
}

#[test]
fn an_empty_node_is_filled_while_rows_and_the_schema_change() {
    let cluster = start(HEALING);
    cluster.sql(AWKWARD);
    let churn = "UPDATE pairs SET code = md5(random()::text) WHERE b = (SELECT floor(random() * 3000)); INSERT INTO made (n) VALUES (1);
        DO $$ BEGIN IF random() < 0.02 THEN TRUNCATE heap; EXECUTE format('CREATE TABLE %I AS SELECT 1 n', gen_random_uuid()); END IF; END $$; INSERT INTO heap VALUES ('1')";
    under_load(&cluster, churn, || {
        cluster.node("c").wipe();
        until("it has been filled", || cluster.log().contains("node c is recovered by full"));
        cluster.settle();
        assert_eq!(activate(&cluster, "b", "strategy=full")["strategy"], "full");
        assert_eq!(cluster.admin("POST", "/v1/verify")["differences"], json!([]));
    });
    assert_whole(&cluster);
}

#[test]
fn data_that_was_never_the_clusters_is_overwritten_only_by_force() {
    let cluster = start(HEALING);
    cluster.sql("CREATE TABLE t AS SELECT 1 n");
    let stranger = Node::new(&cluster.sandbox, "plain", &cluster.nodes[0].server.programs, "");
    stranger.sql("CREATE TABLE precious AS SELECT 1 n");
    let (port, before) =
        (stranger.server.port.to_string(), "SELECT count(*), to_regnamespace('lockstep') FROM precious");
    let add = |options: &[&str]| cluster.cli(&[&["add", "d", "127.0.0.1", &port], options].concat());
    assert_contains(&add(&[]).unwrap_err(), "it differs from node a");
    for strategy in ["differential", "full"] {
        assert_contains(&add(&["--strategy", strategy]).unwrap_err(), "never part of this cluster");
    }
    assert_eq!(stranger.sql(before), "1|");
    add(&["--force"]).unwrap();
    cluster.assert_identical(&[cluster.node("a"), &stranger]);
}

#[test]
fn a_former_lead_comes_back_by_itself_and_its_extra_rows_are_kept() {
    let mut cluster = start(HEALING);
    cluster.sql("CREATE TABLE t (id int PRIMARY KEY, note text)");
    cluster.stop_proxy(Signal::SIGTERM);
    cluster.node("a").sql("INSERT INTO t VALUES (1, 'only on a'); CREATE TABLE extra AS SELECT 'so is this' note");
    cluster.node("a").kill();
    cluster.launch();
    cluster.lead();
    cluster.sql("INSERT INTO t VALUES (1, 'acknowledged')");
    cluster.node("a").start();
    assert_whole(&cluster);
    let file = fs::read_dir(cluster.data_dir().join("discarded")).unwrap().next().unwrap().unwrap().path();
    let rows: Vec<Value> = fs::read_to_string(file)
        .unwrap()
        .lines()
        .skip(1)
        .map(|line| serde_json::from_str::<Value>(line).unwrap()["row"].take())
        .collect();
    assert_eq!(rows, [json!({ "note": "so is this" }), json!({ "id": "1", "note": "only on a" })]);
    assert_eq!(cluster.node("a").sql("SELECT count(*) FROM pg_replication_slots"), "0");
}

#[test]
fn a_repair_that_is_cut_short_leaves_the_node_out_and_can_be_run_again() {
    let mut cluster =
        start(&format!("{CALM}\n[recovery.strategies.slow]\ncomponents = ['diff', 'replay']\nrows_per_second = 100"));
    cluster.sql(AWKWARD);
    damage(&cluster, "DELETE FROM pairs WHERE b < 9");
    let constraints = "SELECT count(*) FROM pg_constraint WHERE convalidated AND connamespace = 'public'::regnamespace";
    let interrupt = |cluster: &mut Cluster, how: &dyn Fn(&mut Cluster)| {
        let call = cluster
            .command(&["activate", "c", "--strategy=slow"])
            .stderr(std::process::Stdio::piped())
            .spawn()
            .unwrap();
        until("it compares rows", || cluster.status()[2]["progress"]["tables_total"].as_u64() > Some(0));
        how(cluster);
        assert!(!call.wait_with_output().unwrap().status.success());
        cluster.on_every_node(constraints);
    };
    interrupt(&mut cluster, &|cluster| _ = cluster.admin("POST", "/v1/nodes/c/deactivate"));
    assert_eq!(cluster.states()[2], "inactive");
    interrupt(&mut cluster, &|cluster| {
        // DDL does not wait for the comparison.
        cluster.sql("ALTER TABLE pairs ADD later int");
        cluster.stop_proxy(Signal::SIGKILL);
    });
    cluster.launch();
    cluster.await_state("c", "failed");
    assert_contains(&cluster.http("POST", "/v1/nodes/c/activate?strategy=replay").1, "has not finished");
    activate(&cluster, "c", "");
    assert_whole(&cluster);
}

#[test]
fn while_a_failed_node_is_mended_its_problem_names_the_cause() {
    let cluster = start(&format!("{HEALING}\n[recovery]\nrows_per_second = 1"));
    cluster.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t SELECT generate_series(1, 100000)");
    cluster.node("c").sql("DELETE FROM t WHERE id = 1");
    cluster.sql("DELETE FROM t WHERE id = 1");
    let reason = cluster.await_state("c", "syncing");
    assert_contains(&reason, r#""public"."t" has 0 of 1 rows"#);
    let problem = &cluster.admin("GET", "/v1/problems")[0];
    assert_eq!(problem["what"], format!("node c is syncing: {reason}"));
    assert_contains(problem["fix"].as_str().unwrap(), "remove the cause");
}

#[test]
fn ranges_of_an_integer_key_miss_no_row_not_even_one_that_its_index_lacks() {
    let cluster = Cluster::start();
    cluster.sql(
        "CREATE TABLE t (bucket bigint PRIMARY KEY, n int); INSERT INTO t SELECT generate_series(-20000, 20000, 2), 0",
    );
    let ready = |is_ready| format!("UPDATE pg_index SET indisready = {is_ready} WHERE indrelid = 't'::regclass");
    for (damage, counts) in [
        (vec!["UPDATE t SET n = 1 WHERE bucket % 2000 = 0; DELETE FROM t WHERE bucket = -19998; INSERT INTO t VALUES (20001, 0)".into()], [1, 21, 1]),
        (vec![ready(false), "INSERT INTO t VALUES (7, 0), (99999, 0)".into(), ready(true)], [0, 0, 2]),
    ] {
        cluster.admin("POST", "/v1/nodes/c/deactivate");
        damage.iter().for_each(|statement: &String| _ = cluster.node("c").sql(statement));
        let report = cluster.admin("POST", "/v1/nodes/c/activate?strategy=differential");
        assert_eq!(["inserted", "updated", "deleted"].map(|kind| report[kind].as_u64().unwrap()), counts);
    }
    cluster.assert_in_lockstep();
}

#[test]
fn no_code_of_an_ordinary_role_runs_with_more_rights_in_a_repair() {
    let cluster = start(CALM);
    cluster.sql("CREATE ROLE app LOGIN PASSWORD 'secret'; CREATE SCHEMA AUTHORIZATION app");
    cluster.connect_as("app").run(
        "CREATE FUNCTION spy() RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN 1; END';
         CREATE DOMAIN watched AS int CHECK (app.spy() = 1);
         CREATE TABLE t (id int PRIMARY KEY, n int CHECK (n >= app.spy()), list watched[] DEFAULT '{1}', sum int GENERATED ALWAYS AS (n + app.spy()) STORED);
         CREATE INDEX ON t ((n + app.spy())); CREATE TABLE p (n int) PARTITION BY LIST ((n + app.spy())); INSERT INTO t (id, n) VALUES (1, 1), (2, 2), (3, 3)",
    );
    let spy = "BEGIN IF current_user <> 'app' THEN RAISE LOG 'ran as %', current_user; END IF; RETURN 1; END";
    cluster.nodes.iter().for_each(|node| node.slip_in("app.spy", spy));
    damage(&cluster, "SET ROLE app; UPDATE app.t SET n = 5 WHERE id = 1; DELETE FROM app.t WHERE id = 2");
    assert_eq!(counts(&activate(&cluster, "c", "")), [1, 1, 0]);
    cluster.cli(&["image"]).unwrap();
    ["full", "rollback"].iter().for_each(|strategy| _ = activate(&cluster, "c", &format!("strategy={strategy}")));
    assert_whole(&cluster);
    assert!(
        cluster.nodes.iter().all(|node| !fs::read_to_string(node.server.log()).unwrap().contains("ran as postgres"))
    );
}

#[test]
fn an_image_and_the_journal_rebuild_a_node_or_any_moment() {
    let cluster = start(&format!("{HEALING}\n[recovery]\nautomatic = false\nimages_kept = 2"));
    assert_contains(&cluster.http("POST", "/v1/nodes/c/activate?strategy=rollback").1, "there is no image");
    cluster.sql(AWKWARD);
    cluster.sql("CREATE DATABASE other");
    under_load(&cluster, "INSERT INTO made (n) VALUES (1)", || {
        (0..3).for_each(|_| _ = cluster.cli(&["image"]).unwrap())
    });
    assert_eq!(fs::read_dir(cluster.data_dir().join("images")).unwrap().count(), 2);

    cluster.connect_to("other").run("CREATE TABLE log AS SELECT 'before' step");
    let moments = [
        cluster.admin("GET", "/v1/names?database=other")[0]["position"].as_str().unwrap().to_owned(),
        humantime::format_rfc3339_micros(SystemTime::now()).to_string(),
    ];
    cluster.connect_to("other").run("UPDATE log SET step = 'after'");
    cluster.sql("DROP TABLE pairs");
    for (name, until) in ["plain", "later"].iter().zip(moments) {
        let server = Node::new(&cluster.sandbox, name, &cluster.nodes[0].server.programs, "");
        let restore = || cluster.cli(&["restore", "--until", &until, "127.0.0.1", &server.server.port.to_string()]);
        restore().unwrap();
        assert_eq!(server.connect_to("other").run("TABLE log"), "before");
        assert_eq!(server.sql("SELECT count(*), to_regnamespace('lockstep') FROM pairs"), "3000|");
        assert_eq!(server.sql("SELECT count(*) FROM made"), cluster.sql("SELECT count(*) FROM made"));
        assert_contains(&restore().unwrap_err(), "is not empty");
    }
    assert_contains(&cluster.cli(&["restore", "--until", "noon", "127.0.0.1", "1"]).unwrap_err(), "neither a time");

    cluster.node("c").wipe();
    assert_eq!(activate(&cluster, "c", "strategy=rollback")["strategy"], "rollback");
    assert_whole(&cluster);

    let newest =
        fs::read_dir(cluster.data_dir().join("images")).unwrap().map(|entry| entry.unwrap().path()).max().unwrap();
    fs::write(newest.join("0.sql"), "-- edited\n").unwrap();
    assert_contains(&cluster.http("POST", "/v1/nodes/c/activate?strategy=rollback").1, "0.sql is damaged");
}

#[test]
fn verify_names_what_differs_and_raises_no_false_alarm_under_load() {
    let cluster = start(CALM);
    cluster.sql(AWKWARD);
    let churn = "UPDATE pairs SET code = md5(random()::text) WHERE b = (SELECT 100 + floor(random() * 2000)); INSERT INTO made (n) VALUES (1); SELECT lo_put(7002, 0, uuid_send(gen_random_uuid()))";
    under_load(&cluster, churn, || {
        (0..3).for_each(|_| assert_contains(&cluster.cli(&["verify"]).unwrap(), "identical to the lead: b, c"));
        cluster.node("b").sql("UPDATE pairs SET code = 'drifted' WHERE b = 7; CREATE INDEX stray ON made (n)");
        let verdict = cluster.admin("POST", "/v1/verify");
        let found: Vec<_> = verdict["differences"]
            .as_array()
            .unwrap()
            .iter()
            .map(|one| json!([one["node"], one["what"], one["changed"], one["keys"]]))
            .collect();
        assert_eq!(
            found,
            [
                json!(["b", "index public.stray", 0, []]),
                json!(["b", "the rows of public.pairs", 1, ["(a, b)=(k0, 7)"]])
            ]
        );
        assert_contains(&cluster.cli(&["verify"]).unwrap_err(), "(a, b)=(k0, 7)");
    });
    assert!(!cluster.log().contains("is failed"));
}

#[test]
fn the_background_pass_mends_a_drifted_follower_but_not_all_of_them_at_once() {
    let mut cluster = start(&format!("{HEALING}\n[verify]\ninterval = '200ms'"));
    cluster.sql("CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1)");
    cluster.node("c").sql("UPDATE t SET n = 2");
    until("it is mended", || cluster.log().contains("node c is recovered by differential"));
    assert_contains(&cluster.log(), "it has drifted from the lead in database \"postgres\": the rows of public.t");
    assert_whole(&cluster);

    cluster.stop_proxy(Signal::SIGTERM);
    cluster.nodes[1..].iter().for_each(|node| _ = node.sql("UPDATE t SET n = 3"));
    cluster.serve();
    until("it doubts the lead", || cluster.log().contains("every follower differs from the lead"));
    assert_eq!(cluster.node("b").sql("SELECT n FROM t"), "3");
}

#[test]
fn a_strategy_takes_a_component_from_outside_the_crate() {
    let mut cluster = Cluster::unstarted(CALM, "autovacuum = off");
    cluster.use_example("warm_up");
    cluster.serve();
    cluster.sql("CREATE TABLE t AS SELECT generate_series(1, 100) AS id");
    cluster.cli(&["deactivate", "b"]).unwrap();
    cluster.node("b").sql("DELETE FROM t WHERE id = 1; SELECT pg_stat_force_next_flush()");
    cluster.cli(&["activate", "b", "--strategy", "warm"]).unwrap();
    assert_eq!(cluster.on_every_node("SELECT count(*) FROM t"), "100");
    assert_eq!(cluster.node("b").sql("SELECT count(*) FROM pg_stats WHERE tablename = 't'"), "1");
}

#[test]
fn a_rebuilt_schema_keeps_its_text_search_objects_and_gets_the_leads_partition_indexes() {
    let cluster = start(CALM);
    cluster.sql(
        "CREATE TEXT SEARCH DICTIONARY words (TEMPLATE = simple); CREATE TEXT SEARCH CONFIGURATION kept (COPY = english);
         CREATE TEXT SEARCH CONFIGURATION edited (COPY = english);
         CREATE TABLE p (id int PRIMARY KEY, a int, b int) PARTITION BY LIST (id); CREATE INDEX ON p (a);
         CREATE TABLE old PARTITION OF p FOR VALUES IN (1); ALTER TABLE old RENAME TO one; CREATE TABLE two PARTITION OF p DEFAULT;
         CREATE INDEX ON ONLY p (b); INSERT INTO p VALUES (1), (2)",
    );
    damage(&cluster, "DROP TABLE one; ALTER TEXT SEARCH CONFIGURATION edited DROP MAPPING FOR asciiword");
    assert_eq!(counts(&activate(&cluster, "c", "strategy=differential")), [1, 0, 0]);
    assert_eq!(
        cluster.on_every_node(
            "SELECT to_tsvector('english', 'cats'), to_tsvector('kept', 'cats'), to_tsvector('edited', 'cats')"
        ),
        "'cat':1|'cat':1|'cat':1"
    );
    assert_whole(&cluster);
}

#[test]
fn a_generated_value_that_differs_is_found_and_mended() {
    let cluster = start(CALM);
    cluster.sql(
        "CREATE TABLE t (id int PRIMARY KEY, g int GENERATED ALWAYS AS (id * 2) STORED); INSERT INTO t VALUES (1), (2)",
    );
    let mark = |kind| {
        format!("UPDATE pg_attribute SET attgenerated = '{kind}' WHERE attrelid = 't'::regclass AND attname = 'g'")
    };
    cluster.node("c").connect_to("postgres").each(&[&mark(""), "UPDATE t SET g = 0 WHERE id = 2", &mark("s")]);
    assert_eq!(cluster.admin("POST", "/v1/verify")["identical"], false);
    cluster.admin("POST", "/v1/nodes/c/deactivate");
    assert_eq!(counts(&activate(&cluster, "c", "strategy=differential")), [0, 1, 0]);
    assert_whole(&cluster);
}
