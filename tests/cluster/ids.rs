//! IDs by SQL and HTTP, and counters that have been rolled back.

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::harness::wire::*;
use crate::harness::*;

const NEXT: &str = "SELECT lockstep.next_id('shop', 'order')";

fn advance(cluster: &Cluster, name: &str, step: i64) -> (u16, String) {
    cluster.http("PATCH", &format!("/segments/shop/{name}?step={step}"))
}

#[test]
fn ids_come_in_every_protocol_and_state_as_from_a_function() {
    for cluster in Cluster::in_each_pool_mode() {
        cluster.until_balanced();
        let mut session = cluster.connect();
        assert_eq!([(); 3].map(|()| session.run(NEXT)), ["1", "2", "3"]);
        let by_parameters = session.0.prepare("SELECT lockstep.next_id($1, $2) AS id").unwrap();
        assert_eq!(session.0.query_one(&by_parameters, &[&"shop", &"order"]).unwrap().get::<_, i64>("id"), 4);
        let segment = session.0.prepare("SELECT * FROM lockstep.next_segment($1, 'it''s', $2)").unwrap();
        for first in [1i64, 1001] {
            let row = session.0.query_one(&segment, &[&"é", &1000i64]).unwrap();
            assert_eq!((row.get("first_id"), row.get("last_id")), (first, first + 999));
        }
        assert_eq!(cluster.on_every_node("SELECT last_max_id FROM lockstep.id_segments WHERE namespace = 'é'"), "2000");

        // The first of each goes through a backend, and the second does not.
        for frames in [vec![query(NEXT)], vec![parse("", NEXT), bind(""), frame(b'D', &[b"P\0"]), execute(0), sync()]] {
            let mut raw = Raw::log_in(cluster.port);
            let [slow, fast] = [(); 2].map(|()| {
                raw.send(&frames);
                let replies: Vec<_> = std::iter::from_fn(|| raw.read().filter(|reply| reply.0 != b'Z')).collect();
                replies
                    .into_iter()
                    .map(|(tag, body)| (tag, if tag == b'D' { body[..6].to_vec() } else { body }))
                    .collect::<Vec<_>>()
            });
            assert_eq!(slow, fast);
        }

        let mut raw = Raw::log_in(cluster.port);
        let replies = raw.exchange(&[run("BEGIN"), run(NEXT), run("SELECT 1 / 0"), run(NEXT), sync()]).join(" ");
        assert!(replies.matches("C SELECT 1").count() == 1 && replies.ends_with("Z E"), "{replies}");
        assert_contains(&raw.exchange(&[query(NEXT)]).join(" "), "C25P02");
        raw.exchange(&[query("ROLLBACK")]);
        let replies =
            raw.exchange(&[run("SELECT lockstep.next_id(' ', 'x')"), run("CREATE TABLE skipped ()"), sync()]).join(" ");
        assert!(replies.contains("C22023") && !replies.contains("CREATE"), "{replies}");
        let error = session.attempt("SELECT lockstep.next_id('shop', 'order') + 1").unwrap_err();
        assert_contains(error.as_db_error().unwrap().hint().unwrap(), "by itself");
        let error = session.attempt("SELECT lockstep.next_id('shop', NULL)").unwrap_err();
        assert_contains(error.as_db_error().unwrap().message(), "is NULL");
        cluster.assert_in_lockstep();
    }
}

#[test]
fn only_superusers_and_roles_with_the_grant_draw() {
    let cluster = Cluster::with(&format!("{CALM}\n[ids]\ntoken = 'only ids'"));
    cluster.sql("CREATE ROLE app LOGIN PASSWORD 'secret'; CREATE ROLE drawers; GRANT EXECUTE ON FUNCTION lockstep.next_id TO drawers");
    cluster.until_balanced();
    let (mut app, mut admin) = (cluster.connect_as("app"), cluster.connect());
    assert_eq!(app.fails(NEXT), "42501");
    assert_eq!(cluster.sql("SELECT count(*) FROM lockstep.id_segments"), "0");
    cluster.sql("GRANT drawers TO app");
    app.each(&[NEXT; 2]);
    assert_eq!(app.fails("SELECT * FROM lockstep.next_segment('shop', 'order', 1)"), "42501");
    cluster.sql("REVOKE drawers FROM app");
    assert_eq!(app.fails(NEXT), "42501");
    admin.each(&[NEXT, NEXT, "SET ROLE app"]);
    assert_eq!(admin.fails(NEXT), "42501");

    let call = |method, path, token| cluster.try_http(method, path, token).unwrap();
    assert_eq!(call("PATCH", "/segments/shop/other?step=5", Some("only ids")), (200, "5".into()));
    assert_eq!(call("GET", "/v1/nodes", Some("only ids")).0, 401);
    let (status, body) = call("PATCH", "/segments/shop/other?step=5", Some("wrong"));
    assert_eq!((status, &serde_json::from_str::<Value>(&body).unwrap()["code"]), (401, &Value::from("401")));

    // A rebuilt node has the counters and the grant.
    cluster.admin("POST", "/v1/nodes/c/activate?strategy=full");
    cluster.on_every_node("SELECT sum(last_max_id), has_function_privilege('drawers', 'lockstep.next_id(text, text)', 'EXECUTE') FROM lockstep.id_segments");
}

#[test]
fn cosids_calls_work_and_bad_input_moves_nothing() {
    let cluster = Cluster::with(&format!("{CALM}\n[ids]\nmax_counters = 3"));
    for offset in [500, 9] {
        assert_eq!(
            cluster.http("POST", &format!("/segments/distributor/shop/a?offset={offset}&step=10")),
            (200, String::new())
        );
    }
    assert_eq!(advance(&cluster, "a", 10), (200, "510".into()));
    let url = format!("http://127.0.0.1:{}/segments/shop/a", cluster.admin_port);
    let agent: ureq::Agent = ureq::Agent::config_builder().proxy(None).build().into();
    assert_eq!(
        agent
            .patch(url)
            .header("Authorization", "Bearer secret")
            .send_form([("step", "5")])
            .unwrap()
            .body_mut()
            .read_to_string()
            .unwrap(),
        "515"
    );

    cluster.cli(&["ids", "create", "shop", "daily", "--period=day", "--offset=7"]).unwrap();
    assert_eq!(cluster.sql("SELECT lockstep.next_id('shop', 'daily')"), "8");
    assert_contains(&cluster.cli(&["ids"]).unwrap(), "daily@2");
    cluster.cli(&["ids", "create", "shop", "last", "--offset", &(i64::MAX - 3).to_string()]).unwrap();

    let others = "SELECT array_agg(s ORDER BY name) FROM lockstep.id_segments s WHERE name !~ 'daily'";
    let (before, long) = (cluster.sql(others), format!("/segments/shop/{}?step=1", "x".repeat(129)));
    for (method, path, words) in [
        ("PATCH", "/segments/shop/%20?step=1", "blank"),
        ("PATCH", &long, "128 bytes"),
        ("PATCH", "/segments/shop/a?step=0", "from 1 to"),
        ("PATCH", "/segments/shop/a?step=1000000000001", "from 1 to"),
        ("PATCH", "/segments/shop/a?step=x", "whole numbers"),
        ("PATCH", "/segments/shop/a", "step"),
        ("POST", "/segments/distributor/shop/b?offset=-1", "negative"),
        ("PATCH", "/segments/shop/last?step=4", "too few IDs"),
        ("PATCH", "/segments/shop/b?step=1", "max_counters"),
    ] {
        let (status, body) = cluster.http(method, path);
        assert!(status == 400 && body.contains(words) && body.contains("\"code\":\"400\""), "{path}: {status} {body}");
    }
    assert_eq!(cluster.connect().fails("SELECT * FROM lockstep.next_segment('shop', 'last', 4)"), "2200H");
    assert_eq!(cluster.on_every_node(others), before);
}

#[test]
fn a_counter_with_a_period_takes_one_place_and_is_refused_once_its_rows_are_lost() {
    let mut cluster = Cluster::with(&format!("[ids]\nmax_counters = 1\n{CALM}"));
    let next = "SELECT lockstep.next_id('shop', 'yearly')";
    cluster.cli(&["ids", "create", "shop", "yearly", "--period=year"]).unwrap();
    assert_eq!(cluster.sql(next), "1");
    assert_eq!(cluster.connect().fails("SELECT lockstep.next_id('shop', 'other@2030')"), "22023");
    cluster.sql("DELETE FROM lockstep.id_segments");
    cluster.stop_proxy(Signal::SIGKILL);
    cluster.serve();
    assert_eq!(cluster.connect().fails(next), "55000");
}

#[test]
fn every_kind_of_rollback_is_refused_until_it_is_repaired() {
    let mut cluster = Cluster::start();
    let refuse_then_repair = |cluster: &mut Cluster, mark: i64| {
        for _ in 0..3 {
            let (status, body) = advance(cluster, "order", 1000);
            assert!(status == 409 && body.contains("\"S-01\""), "{body}");
        }
        cluster.stop_proxy(Signal::SIGKILL);
        cluster.launch();
        cluster.lead();
        assert_eq!(cluster.connect().fails(NEXT), "55000");
        assert_eq!(cluster.metric("lockstep_id_counters_refused"), 1.0);
        assert_contains(&cluster.cli(&["status"]).unwrap_err(), "shop/order");
        cluster.cli(&["ids", "repair"]).unwrap();
        let last: i64 = advance(cluster, "order", 10).1.parse().unwrap();
        assert!(last - 10 >= mark);
        last
    };
    let mut mark = advance(&cluster, "order", 100).1.parse().unwrap();
    for edit in ["UPDATE lockstep.id_segments SET last_max_id = last_max_id - 1", "DELETE FROM lockstep.id_segments"] {
        cluster.sql(edit);
        mark = refuse_then_repair(&mut cluster, mark);
        cluster.stop_proxy(Signal::SIGTERM);
        cluster.node("a").sql(edit);
        cluster.serve();
        mark = refuse_then_repair(&mut cluster, mark);
    }
    // All nodes go back to a backup, and an admin accepts the loss.
    for is_proxy_down in [false, true] {
        let backup = cluster.node("a").back_up("backup");
        mark = advance(&cluster, "order", 10).1.parse().unwrap();
        if is_proxy_down {
            cluster.stop_proxy(Signal::SIGTERM);
        }
        cluster.nodes[1..].iter().for_each(|node| _ = node.kill());
        cluster.node("a").replace_with(&backup);
        cluster.node("a").start();
        if is_proxy_down {
            cluster.launch();
        }
        cluster.await_failure("a", "replication slot");
        cluster.admin("POST", "/v1/nodes/a/promote?force=true");
        refuse_then_repair(&mut cluster, mark);
    }
}

#[test]
fn draws_go_on_without_a_lead_and_a_replayed_transaction_keeps_its_ids() {
    let cluster = Cluster::start();
    cluster.sql("CREATE TABLE t (id bigint)");
    cluster.until_balanced();
    let (mut idle, mut open) = (cluster.connect(), cluster.connect());
    open.run("BEGIN");
    let id = open.run(NEXT);
    open.run(&format!("INSERT INTO t VALUES ({id})"));
    idle.each(&[NEXT; 2]);
    // The lead goes last, so that no other leads for a moment and has sessions start moving to it.
    cluster.nodes.iter().rev().for_each(|node| _ = node.kill());
    until("no node leads", || !cluster.is_healthy());
    assert_eq!(idle.run(NEXT), "4");
    cluster.node("b").start();
    open.run("COMMIT");
    assert_eq!(cluster.sql("TABLE t"), id);
}

#[test]
fn counters_go_on_after_an_uninstall_and_in_a_restored_server() {
    let mut cluster = Cluster::start();
    let draw = |cluster: &Cluster, name| {
        cluster.sql(&format!("SELECT lockstep.next_id('shop', '{name}')")).parse::<i64>().unwrap()
    };
    draw(&cluster, "old");
    cluster.cli(&["image"]).unwrap();
    let moment = humantime::format_rfc3339_micros(std::time::SystemTime::now()).to_string();
    let highest = ["old", "new"].map(|name| (0..300).map(|_| draw(&cluster, name)).max().unwrap());
    let restored = Node::new(&cluster.sandbox, "restored", &cluster.nodes[0].server.programs, "");
    let restore = |until| cluster.cli(&["restore", "--until", until, "127.0.0.1", &restored.server.port.to_string()]);
    assert_contains(&restore("2020-01-01T00:00:00Z").unwrap_err(), "the oldest image is of");
    assert_contains(&restore("9-0/1").unwrap_err(), "has not come to");
    restore(&moment).unwrap();
    assert_eq!(restored.sql("SELECT count(*) FROM lockstep.id_segments WHERE last_max_id > 300"), "2");

    assert!(cluster.stop_proxy(Signal::SIGTERM));
    cluster.cli(&["uninstall"]).unwrap();
    std::fs::remove_dir_all(cluster.data_dir()).unwrap();
    cluster.serve();
    assert!(draw(&cluster, "old") > highest[0] && draw(&cluster, "new") > highest[1]);
    cluster.assert_in_lockstep();
}
