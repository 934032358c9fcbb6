//! Changes as consumers get them.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::*;

pub const TABLE: &str = "CREATE TABLE t (id serial PRIMARY KEY, n int, note text)";

pub fn consumer(name: &str, sink: &str, more: &str) -> String {
    format!("\n[[consumers]]\nname = '{name}'\nsink = {sink}\n{more}\n")
}

fn changes(cluster: &Cluster, query: &str) -> Vec<Value> {
    let (status, body) = cluster.http("GET", &format!("/v1/changes?follow=false&{query}"));
    assert_eq!(status, 200, "{body}");
    events(&body)
}

/// Each event's `op` and table.
fn outline(events: &[Value]) -> String {
    let brief = |event: &Value| format!("{}:{}", event["op"], event["source"]["table"]).replace('"', "");
    events.iter().map(brief).collect::<Vec<_>>().join(" ")
}

/// Does `work` while a client keeps changing `t`, through any failure.
pub fn under_load(ports: &[u16], work: impl FnOnce()) {
    struct Done<'a>(&'a AtomicBool);
    impl Drop for Done<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::SeqCst);
        }
    }
    const WRITE: &str = "INSERT INTO t (n) VALUES (0), (1); UPDATE t SET n = n + 1, note = md5(random()::text) WHERE id % 50 = (SELECT max(id) % 50 FROM t);
        UPDATE t SET id = -id WHERE id = (SELECT max(id) FROM t); DELETE FROM t WHERE id = (SELECT min(id) FROM t) AND n % 2 = 0";
    const PAUSE: std::time::Duration = std::time::Duration::from_millis(10);
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::SeqCst) {
                match ports.iter().find_map(|&port| Session::open(port, "postgres", "postgres").ok()) {
                    Some(mut session) => {
                        while session.attempt(WRITE).is_ok() && !is_done.load(Ordering::SeqCst) {
                            std::thread::sleep(PAUSE)
                        }
                    }
                    None => std::thread::sleep(PAUSE),
                }
            }
        });
        let _done = Done(&is_done);
        work();
    });
}

#[test]
fn events_show_rows_names_and_transactions_and_no_secret() {
    let cluster = Cluster::start();
    let mut session = cluster.connect();
    session.each(&[
        "CREATE TABLE t (id bigint PRIMARY KEY, price numeric, is_on bool, tags text[], doc jsonb, at timestamptz, big text)",
        "ALTER TABLE t ALTER big SET STORAGE EXTERNAL",
        r#"SET timezone = 'Asia/Tokyo'; INSERT INTO t VALUES (9007199254740993, 0.1000000000000000000001, true, '{é,NULL}', '{"a": [1]}', '2030-01-01 09:00', repeat('x', 9000))"#,
        "BEGIN; DELETE FROM t; ROLLBACK",
        "UPDATE t SET is_on = NULL; DELETE FROM t",
        "TRUNCATE t; ALTER TABLE t RENAME TO u; CREATE TABLE copied AS SELECT 1 AS id",
        "CREATE ROLE ann PASSWORD 'hunter2'",
        "SELECT lockstep.next_id('shop', 'order')",
        "CREATE FOREIGN DATA WRAPPER w; CREATE SERVER s FOREIGN DATA WRAPPER w; CREATE USER MAPPING FOR ann SERVER s OPTIONS (password 'hunter2')",
        "CREATE DATABASE other",
    ]);
    cluster.connect_to("other").run("CREATE TABLE elsewhere (id int); INSERT INTO elsewhere VALUES (1)");

    let all = changes(&cluster, "from=earliest");
    let text = Value::from(all.clone()).to_string();
    assert!(!text.contains("hunter2") && !text.contains("SCRAM") && !text.contains("id_segments"), "{text}");
    let rows: Vec<_> = all.iter().filter(|event| event["op"] != "n").cloned().collect();
    assert_eq!(outline(&rows), "c:t u:t d:t t:t c:copied c:elsewhere");
    let row = json!({ "id": 9_007_199_254_740_993_i64, "price": "0.1000000000000000000001", "is_on": true, "tags": ["é", null],
        "doc": { "a": [1] }, "at": "2030-01-01T00:00:00Z", "big": "x".repeat(9000) });
    assert_eq!(rows[0]["after"], row);
    assert_eq!(
        [&rows[1]["after"]["is_on"], &rows[1]["after"]["big"]],
        [&Value::Null, &json!("__debezium_unavailable_value")]
    );
    assert_eq!([&rows[2]["before"], &rows[2]["after"]], [&json!({ "id": row["id"] }), &Value::Null]);
    let position = &rows[1]["source"]["position"];
    assert_eq!(rows[1]["transaction"], json!({ "id": position, "total_order": 1, "last": false }));
    assert_eq!(rows[2]["transaction"], json!({ "id": position, "total_order": 2, "last": true }));
    let rename = &all.iter().find(|event| event["entry"]["operation"] == "rename").unwrap()["entry"];
    assert_eq!([&rename["old_name"], &rename["name"]], ["public.t", "public.u"]);
    assert_eq!(outline(&changes(&cluster, "from=earliest&database=postgres&table=cop*")), "n:copied c:copied");
    assert_eq!(outline(&changes(&cluster, "from=snapshot&database=other")), "r:elsewhere");

    // The position means the same under another lead.
    cluster.lead().kill();
    session.run("INSERT INTO copied VALUES (2)");
    let from = position.as_str().unwrap();
    let tail = cluster.cli(&["cdc", "tail", "--no-follow", "-d", "postgres", "-t", "copied", "--from", from]).unwrap();
    assert_eq!(outline(&events(&tail)), "n:copied c:copied c:copied");

    for (path, status, words) in [
        ("changes?from=yesterday", 400, "now, earliest and snapshot"),
        ("changes?from=1-0/1", 404, "no commit of this cluster"),
        ("changes?database=nowhere", 404, "nowhere"),
        ("changes?database=postgres&table=nothing", 404, "has no table"),
        ("changes?tabel=t", 400, "tabel"),
    ] {
        let answer = cluster.http("GET", &format!("/v1/{path}"));
        assert!(answer.0 == status && answer.1.contains(words), "{path}: {answer:?}");
    }
    assert_eq!(cluster.try_http("GET", "/v1/changes", None).unwrap().0, 401);
    for command in ["run", "resend", "hand-back"] {
        assert_contains(&cluster.cli(&["cdc", command, "nobody"]).unwrap_err(), "nobody");
    }
}

#[test]
fn tables_rebuilt_from_events_equal_the_nodes_through_failovers_and_kills() {
    let (mut cluster, hook) = (Cluster::with(HEALING), Webhook::start());
    cluster.sql(&format!("{TABLE}; INSERT INTO t (n) SELECT generate_series(1, 3000)"));
    cluster.stop_proxy(Signal::SIGTERM);
    let webhook = format!("{{ webhook = {{ url = '{}', token = 'sesame', batch_size = 200 }} }}", hook.url);
    let consumers = [
        consumer("inside", "{ file = 'inside.jsonl' }", "start = 'snapshot'\nin_proxy = true"),
        consumer("outside", "{ file = 'outside.jsonl' }", "start = 'snapshot'"),
        consumer("hook", &webhook, "start = 'snapshot'\nin_proxy = true"),
    ];
    cluster.configure(&format!("{HEALING}{}", consumers.concat()));
    cluster.serve();

    under_load(&[cluster.port], || {
        for round in 0..2 {
            let _utility = cluster.spawn(&["cdc", "run", "outside"], "nothing");
            let await_progress = |cluster: &Cluster| {
                for name in ["inside", "outside", "hook"] {
                    let before = cluster.consumer(name)["position"].clone();
                    until(&format!("{name} goes on"), || cluster.consumer(name)["position"] != before);
                }
            };
            hook.refusals.store(2, Ordering::SeqCst);
            await_progress(&cluster);
            let lead = cluster.lead();
            lead.kill();
            await_progress(&cluster);
            lead.start();
            cluster.settle();
            cluster.cli(&["cdc", "resend", ["inside", "outside"][round], "-d", "postgres", "-t", "t"]).unwrap();
            cluster.stop_proxy(Signal::SIGKILL);
            cluster.serve();
        }
    });
    let _utility = cluster.spawn(&["cdc", "run", "outside"], "nothing");
    for (name, worker) in [("inside", "manager"), ("outside", "utility")] {
        cluster.await_consumer(name, worker);
        let events = cluster.events_in(format!("{name}.jsonl"));
        cluster.assert_rebuilt("t", &events, true);
        let live: Vec<_> = events
            .iter()
            .filter(|event| event["source"]["snapshot"] == false)
            .map(|event| event["transaction"].to_string())
            .collect();
        assert_eq!(BTreeSet::from_iter(&live).len(), live.len(), "an event came twice");
        assert!(events.iter().any(|event| event["op"] == "t"), "the table was not sent again");
    }
    cluster.await_consumer("hook", "manager");
    cluster.assert_rebuilt("t", &hook.events(), false);
    assert_eq!(hook.batches().into_iter().max(), Some(200));
    assert!(!cluster.log().contains("sesame"));
}

#[test]
fn the_utility_takes_over_from_a_failed_manager_and_an_admin_hands_the_work_back() {
    let mut cluster =
        Cluster::with(&format!("{CALM}{}", consumer("feed", "{ file = 'folder/feed.jsonl' }", "in_proxy = true")));
    cluster.sql(TABLE);
    until("the manager has failed", || cluster.consumer("feed")["error"].to_string().contains("cannot open"));
    assert_eq!(cluster.metric("lockstep_consumer_failed{consumer=\"feed\"}"), 1.0);
    assert_contains(&cluster.cli(&["cdc", "hand-back", "feed"]).unwrap_err(), "cannot open");
    std::fs::create_dir(cluster.sandbox.path().join("folder")).unwrap();

    let _utility = cluster.spawn(&["cdc", "run", "feed"], "nothing");
    cluster.await_consumer("feed", "utility");
    assert_contains(&cluster.cli(&["cdc", "run", "feed"]).unwrap_err(), "another");
    under_load(&[cluster.port], || {
        cluster.cli(&["cdc", "hand-back", "feed"]).unwrap();
        let before = cluster.consumer("feed")["position"].clone();
        until("the manager commits", || cluster.consumer("feed")["position"] != before);
        assert_eq!(cluster.consumer("feed")["worker"], "manager");
    });

    // A proxy that stops writes a stop record too.
    let takeovers = |cluster: &Cluster| cluster.log().matches("delivering for the consumer feed").count();
    let before = takeovers(&cluster);
    assert!(cluster.stop_proxy(Signal::SIGTERM));
    until("the utility takes over", || takeovers(&cluster) > before);
    cluster.serve();
    cluster.sql("INSERT INTO t (n) VALUES (1)");
    cluster.await_consumer("feed", "utility");
    cluster.assert_rebuilt("t", &cluster.events_in("folder/feed.jsonl"), true);
}

#[test]
fn a_custom_manager_that_panics_costs_no_commit_and_no_event() {
    let mut cluster = Cluster::unstarted(&format!("{CALM}{}", consumer("tally", "'stdout'", "")), "");
    cluster.use_example("count_changes");
    cluster.serve();
    let _utility = cluster.spawn(&["cdc", "run", "tally"], "printed");
    cluster.connect().each(&[TABLE, "INSERT INTO t (n) VALUES (1)"]);
    cluster.await_consumer("tally", "manager");
    assert_contains(&cluster.log(), r#"commits so far: {"postgres": 2}"#);
    assert_eq!(outline(&cluster.events_in("printed")), "");

    cluster.connect().each(&["CREATE TABLE poison ()", "INSERT INTO t (n) VALUES (2)"]);
    cluster.await_consumer("tally", "utility");
    assert_eq!(outline(&cluster.events_in("printed")), "n:poison c:t");
    cluster.assert_in_lockstep();
}

#[test]
fn a_consumer_that_falls_out_of_the_journal_is_told_and_goes_on_with_a_snapshot() {
    let settings = format!("{CALM}\n[journal]\nmax_size = '1 MiB'{}", consumer("slow", "{ file = 'slow.jsonl' }", ""));
    let cluster = Cluster::with(&settings);
    let mut session = cluster.connect();
    session.each(&[TABLE, "INSERT INTO t (n) VALUES (1)"]);
    let utility = cluster.spawn(&["cdc", "run", "slow"], "nothing");
    cluster.await_consumer("slow", "utility");
    drop(utility);
    let position = cluster.consumer("slow")["position"].as_str().unwrap().to_owned();

    session.run("DELETE FROM t");
    until("the gap shows", || {
        session.run("INSERT INTO t (note) SELECT string_agg(md5(n::text), '') FROM generate_series(1, 3000) n");
        cluster.consumer("slow")["error"].to_string().contains("lockstep cdc resend slow")
    });
    assert!(cluster.metric("lockstep_consumer_behind_records{consumer=\"slow\"}") > 5.0);
    assert_contains(&cluster.cli(&["cdc", "run", "slow"]).unwrap_err(), "there is a gap");
    assert_eq!(cluster.http("GET", &format!("/v1/changes?from={position}")).0, 410);

    cluster.cli(&["cdc", "resend", "slow"]).unwrap();
    let _utility = cluster.spawn(&["cdc", "run", "slow"], "nothing");
    session.run("INSERT INTO t (n) VALUES (2)");
    cluster.await_consumer("slow", "utility");
    cluster.assert_rebuilt("t", &cluster.events_in("slow.jsonl"), true);
}

#[test]
fn a_dead_webhook_costs_bounded_memory_and_holds_up_no_stop() {
    let hook = Webhook::start();
    hook.refusals.store(u32::MAX, Ordering::SeqCst);
    let sink = format!("{{ webhook = {{ url = '{}', token = 'sesame' }} }}", hook.url);
    let mut cluster = Cluster::with(&format!("{CALM}{}", consumer("hook", &sink, "in_proxy = true")));
    let fill = "INSERT INTO t (note) SELECT repeat('x', 1000) FROM generate_series(1, 15000)";
    cluster.connect().each(&[TABLE, fill]);
    let before = cluster.peak_memory();
    cluster.connect().each(&[fill; 3]);
    assert!(cluster.peak_memory() < before + (25 << 20));
    until("the refusal shows", || cluster.consumer("hook")["error"].to_string().contains("takes no events"));
    assert!(cluster.stop_proxy(Signal::SIGTERM));

    hook.refusals.store(0, Ordering::SeqCst);
    cluster.serve();
    cluster.await_consumer("hook", "manager");
    assert_eq!(hook.batches().iter().sum::<usize>(), 1 + 60_000);
}

#[test]
fn a_snapshot_that_cannot_be_taken_shows_until_it_can() {
    let cluster = Cluster::with(&format!("{CALM}{}", consumer("feed", "{ file = 'feed.jsonl' }", "in_proxy = true")));
    cluster.connect().each(&[TABLE, "INSERT INTO t (n) VALUES (1)"]);
    let mut holder = cluster.connect();
    holder.run("BEGIN; LOCK t");
    cluster.cli(&["cdc", "resend", "feed"]).unwrap();
    until("the cause shows", || cluster.consumer("feed")["error"].to_string().contains("public.t"));
    holder.run("COMMIT");
    cluster.await_consumer("feed", "manager");
    assert_eq!(cluster.consumer("feed")["error"], Value::Null);
    assert!(outline(&cluster.events_in("feed.jsonl")).ends_with("t:t r:t"));
}

#[test]
fn a_consumer_hears_of_a_wrong_name_a_swapped_database_and_a_lost_data_folder() {
    let wanted = "in_proxy = true\ndatabases = ['app']\ntables = ['t']";
    let mut cluster = Cluster::with(&format!("{CALM}{}", consumer("feed", "{ file = 'feed.jsonl' }", wanted)));
    until("the name shows", || cluster.consumer("feed")["error"].to_string().contains("does not exist"));
    cluster.connect().each(&["CREATE DATABASE app", "CREATE DATABASE next"]);
    for database in ["app", "next"] {
        cluster.connect_to(database).run(&format!("{TABLE}; INSERT INTO t (note) VALUES ('{database}')"));
    }
    cluster.connect().each(&["DROP DATABASE app WITH (FORCE)", "ALTER DATABASE next RENAME TO app"]);
    cluster.await_consumer("feed", "manager");
    let events = cluster.events_in("feed.jsonl");
    assert_eq!(outline(&events), "n:null n:t c:t n:null n:null t:t r:t");
    assert_eq!(events[6]["after"]["note"], "next");

    cluster.stop_proxy(Signal::SIGTERM);
    std::fs::remove_dir_all(cluster.data_dir()).unwrap();
    cluster.serve();
    cluster.connect_to("app").run("INSERT INTO t (n) VALUES (1)");
    until("the gap shows", || cluster.consumer("feed")["error"].to_string().contains("there is a gap"));
    cluster.cli(&["cdc", "resend", "feed"]).unwrap();
    cluster.await_consumer("feed", "manager");
    assert_eq!(outline(&cluster.events_in("feed.jsonl")[7..]), "t:t r:t r:t");
}

#[test]
fn a_consumer_gets_the_rows_that_ddl_changes_copies_or_moves_under_its_names() {
    let wanted = "in_proxy = true\ntables = ['t']";
    let cluster = Cluster::with(&format!("{CALM}{}", consumer("feed", "{ file = 'feed.jsonl' }", wanted)));
    let mut seen = 0;
    let mut after = |statement: &str| {
        cluster.sql(statement);
        cluster.await_consumer("feed", "manager");
        let events = cluster.events_in("feed.jsonl");
        let own: Vec<_> = events.iter().filter(|event| event["source"]["db"] == "postgres").cloned().collect();
        cluster.assert_rebuilt("t", &own, true);
        outline(&events[std::mem::replace(&mut seen, events.len())..])
    };
    after(
        "CREATE TYPE e AS ENUM ('a'); CREATE TABLE t (id int PRIMARY KEY, n float8, e e); INSERT INTO t VALUES (1, 9.75, 'a')",
    );
    assert_eq!(after("ALTER TABLE t ALTER n TYPE int; UPDATE t SET id = 2"), "n:t n:t u:t t:t r:t");
    assert_eq!(after("ALTER TABLE t ADD who text DEFAULT current_user"), "n:t n:t t:t r:t");
    assert_eq!(after("ALTER TYPE e RENAME VALUE 'a' TO 'b'"), "n:t t:t r:t");
    assert_eq!(after("ALTER TABLE t ADD constant bigint DEFAULT 0; UPDATE t SET id = 3"), "n:t u:t");
    assert_eq!(after("DROP TYPE e CASCADE; UPDATE t SET id = 4"), "n:t u:t");
    let swap = "CREATE TABLE next AS SELECT 7 id; ALTER TABLE t RENAME TO old; ALTER TABLE next RENAME TO t";
    assert_eq!(after(swap), "n:old n:t t:t r:t");
    after(
        "CREATE SCHEMA blue; CREATE TABLE blue.t AS SELECT 8 id; ALTER SCHEMA public RENAME TO green; ALTER SCHEMA blue RENAME TO public",
    );

    cluster.sql("CREATE DATABASE model");
    cluster.connect_to("model").run("CREATE TABLE t AS SELECT 1 id");
    assert_eq!(after("SELECT 1"), "n:null n:t c:t");
    assert_eq!(after("CREATE DATABASE copy TEMPLATE model"), "n:null t:t r:t");
    assert_contains(
        &cluster.cli(&["cdc", "resend", "feed", "-d", "postgres", "-t", "green.t"]).unwrap_err(),
        "does not follow",
    );
}
