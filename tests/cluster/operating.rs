//! The four faces of the admin's commands, and what can change while the proxy runs.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::*;

fn weights(cluster: &Cluster) -> Vec<Value> {
    cluster.status().iter().map(|node| node["weight"].clone()).collect()
}

fn exit_code(cluster: &Cluster, arguments: &[&str]) -> i32 {
    cluster.command(arguments).output().unwrap().status.code().unwrap()
}

#[test]
fn every_described_call_is_there_and_the_read_only_token_changes_nothing() {
    let mut cluster = Cluster::unstarted(CALM, "");
    cluster.edit("[admin]", "[admin]\nread_token = 'look'");
    cluster.serve();
    let description = cluster.admin("GET", "/v1/openapi.json");
    assert_eq!(
        description["paths"]["/v1/nodes"]["post"]["requestBody"]["content"]["application/json"]["schema"]["required"],
        json!(["name"])
    );
    for (path, methods) in description["paths"].as_object().unwrap() {
        for method in methods.as_object().unwrap().keys().map(|method| method.to_uppercase()) {
            let url = path.replace(['{', '}'], "");
            let (status, body) = cluster.try_http(&method, &url, Some("look")).unwrap();
            assert_eq!(status == 200, method == "GET" && path != "/v1/changes", "{method} {path}: {body}");
            if path.starts_with("/v1/nodes") && method != "GET" {
                let (status, body) = cluster.http(&method, &url);
                assert!([400, 404].contains(&status) && !body.contains("no such call"), "{method} {path}: {body}");
            }
        }
    }
    assert_eq!(cluster.http("PUT", "/v1/nodes").0, 405);
    assert_contains(&cluster.cli(&["cancel", "b"]).unwrap_err(), "not syncing");

    let metrics = cluster
        .cli(&["verify"])
        .map(|_| cluster.sql("CREATE TABLE t ()"))
        .map(|_| cluster.http("GET", "/metrics").1)
        .unwrap();
    let alerts =
        include_str!("../../deploy/alerts.yaml").split(|letter: char| letter != '_' && !letter.is_alphabetic());
    alerts
        .filter(|word| word.starts_with("lockstep_") && !word.contains("consumer"))
        .for_each(|name| assert_contains(&metrics, name));
    for name in metrics.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert_contains(&metrics, &format!("# HELP {name} "));
    }
}

#[test]
fn the_console_toggles_nodes_for_superusers_even_while_none_leads() {
    let cluster = Cluster::start();
    let mut application = cluster.connect();
    application.run("CREATE ROLE ann LOGIN PASSWORD 'secret'; CREATE ROLE bob LOGIN SUPERUSER PASSWORD 'secret'");
    application.run("BEGIN");
    assert_eq!(
        Session::open(cluster.port, "ann", "lockstep").err().map(|error| code(&error).to_owned()).unwrap(),
        "42501"
    );
    let mut console = Session::open(cluster.port, "bob", "lockstep").unwrap();
    assert!(
        console.run("SHOW CLIENTS").starts_with("postgres|postgres|")
            && console.run("show clients").contains("|active|a|")
    );
    application.run("COMMIT");
    assert_eq!(console.run("DEACTIVATE b"), "inactive");
    assert_contains(&console.run("SHOW PROBLEMS"), "lockstep activate b");
    assert!(console.run("activate 'b' strategy differential;").starts_with("b|active|differential"));
    console.run("WEIGHT c 7; PROMOTE c; CREATE ID shop 'my order' OFFSET 5; RELOAD");
    assert_eq!((cluster.lead().name(), weights(&cluster)), ("c", vec![json!(1), json!(1), json!(7)]));
    assert_eq!(application.run("SELECT lockstep.next_id('shop', 'my order')"), "6");
    for line in console.run("SHOW HELP").lines().filter(|line| line.starts_with("SHOW")) {
        console.run(line.split([' ', '|']).take(2).collect::<Vec<_>>().join(" ").as_str());
    }
    for (command, state) in [
        ("SELECT 1", "42601"),
        ("PROMOTE", "42601"),
        ("PROMOTE z", "22023"),
        ("WEIGHT c many", "22023"),
        ("CANCEL c", "55000"),
    ] {
        assert_eq!(console.fails(command), state, "{command}");
    }
    assert_contains(console.attempt("WEIGHT c -1").unwrap_err().as_db_error().unwrap().message(), "from 0 to 65535");
    assert_eq!(code(&console.0.query("SHOW NODES", &[]).unwrap_err()), "0A000");
    application.run("ALTER ROLE bob NOSUPERUSER");
    assert!(console.attempt("SHOW NODES").is_err());

    cluster.nodes.iter().for_each(|node| _ = node.kill());
    until("none leads", || !cluster.is_healthy());
    assert_contains(&cluster.run("psql", &["-X", "lockstep", "-c", "SHOW PROBLEMS"]), "no node leads");
    let guess =
        cluster.program("psql").env("PGPASSWORD", "guess").args(["-X", "lockstep", "-c", "SHOW NODES"]).output();
    assert_contains(&printed(&guess.unwrap()), "password authentication failed");
}

#[test]
fn a_pause_holds_transactions_through_a_failover_until_it_ends_or_they_are_cancelled() {
    for mode in ["session", "transaction"] {
        let cluster = Cluster::with(&format!("pool_mode = '{mode}'\n{CALM}"));
        let (mut session, mut impatient) = (cluster.connect(), cluster.connect());
        session.run("CREATE TABLE t (id int)");
        assert_contains(&cluster.cli(&["pause"]).unwrap(), "with 0 transactions");
        let (cancel, waiting) =
            (impatient.0.cancel_token(), || cluster.http("GET", "/v1/clients").1.matches("waiting").count());
        let held = std::thread::spawn(move || session.run("INSERT INTO t VALUES (1) RETURNING id"));
        let cancelled = std::thread::spawn(move || (impatient.fails("INSERT INTO t VALUES (2)"), impatient));
        until("both wait", || waiting() == 2);
        assert!(cluster.admin("GET", "/v1/pools").as_array().unwrap().iter().all(|pool| pool["busy"] == 0));
        cancel.cancel_query(postgres::NoTls).unwrap();
        let (state, mut impatient) = cancelled.join().unwrap();
        assert_eq!(state, "57014");

        cluster.node("a").kill();
        cluster.await_state("a", "failed");
        assert_eq!(cluster.lead().sql("SELECT count(*) FROM t"), "0");
        assert_contains(&cluster.cli(&["problems"]).unwrap(), "lockstep resume");
        cluster.cli(&["resume"]).unwrap();
        assert_eq!([held.join().unwrap(), impatient.run("TABLE t")], ["1", "1"]);
    }
}

#[test]
fn a_reload_takes_a_good_file_whole_and_nothing_of_a_bad_one() {
    let (mut cluster, hook) = (Cluster::start(), Webhook::start());
    cluster.cli(&["weight", "b", "9"]).unwrap();
    cluster.weigh("c", 3);
    cluster.edit(
        "[admin]",
        &format!(
            "[events]\nwebhook = {{ url = '{}', token = 'sesame' }}\n[pool]\nsize = 5\n[admin]\nread_token = 'look'",
            hook.url
        ),
    );
    let good = fs::read_to_string(&cluster.config).unwrap();
    for (from, to, words) in [
        ("[backend]", "[backend]\nusr = 1", "unknown field `usr`"),
        ("password = \"secret\"", "password = 'wrong'", "does not take"),
        ("[pool]", "[tls]\ncertificate = 'no'\nkey = 'no'\n[pool]", "cannot read certificates"),
    ] {
        cluster.edit(from, to);
        cluster.signal_proxy(Signal::SIGHUP);
        until(words, || cluster.admin("GET", "/v1/events?last=1")[0]["message"].to_string().contains(words));
        assert_eq!(cluster.try_http("GET", "/v1/nodes", Some("look")).unwrap().0, 401);
        assert_eq!(weights(&cluster), [1, 9, 1]);
        fs::write(&cluster.config, &good).unwrap();
    }
    assert_eq!(cluster.cli(&["reload"]).unwrap(), "reloaded\npool.size takes a restart\n");
    assert_eq!(cluster.try_http("GET", "/v1/nodes", Some("look")).unwrap().0, 200);
    assert_eq!(weights(&cluster), [1, 9, 3]);

    hook.refusals.store(2, std::sync::atomic::Ordering::SeqCst);
    cluster.cli(&["deactivate", "b"]).unwrap();
    until("the webhook hears of it", || {
        hook.events().iter().any(|event| event["kind"] == "inactive" && event["node"] == "b")
    });
    assert_eq!(
        [&["status"][..], &["health"], &["promote", "z"], &["promote"]].map(|command| exit_code(&cluster, command)),
        [3, 0, 1, 2]
    );
    cluster.stop_proxy(Signal::SIGTERM);
    assert_eq!(exit_code(&cluster, &["status"]), 4);
    cluster.launch();
    assert_eq!(weights(&cluster), [1, 9, 3]);
    assert_contains(&cluster.cli(&["events"]).unwrap(), "node b is inactive: an admin deactivated it");

    // A new password for the superuser needs no restart.
    cluster.admin("POST", "/v1/nodes/b/activate");
    cluster.sql("ALTER ROLE postgres PASSWORD 'other'");
    cluster.edit("password = \"secret\"", "password = 'other'");
    cluster.cli(&["reload"]).unwrap();
    cluster.cli(&["verify"]).unwrap();
}

#[test]
fn init_writes_a_private_file_that_serves_and_the_log_can_be_json() {
    let mut cluster = Cluster::unstarted(CALM, "");
    let mut arguments =
        vec!["init".to_owned(), format!("postgres://127.0.0.1:{}/postgres", cluster.nodes[0].address())];
    arguments.extend(cluster.nodes[1..].iter().map(|node| format!("127.0.0.1:{}", node.address())));
    let init = |cluster: &Cluster| {
        printed(&cluster.command(&[]).args(&arguments).env("PGPASSWORD", PASSWORD).output().unwrap())
    };
    assert_contains(&init(&cluster), "File exists");
    fs::remove_file(&cluster.config).unwrap();
    assert_contains(&init(&cluster), "Wrote");
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&fs::metadata(&cluster.config).unwrap()) & 0o777, 0o600);
    assert_eq!(cluster.cli(&["check"]).unwrap().matches(": ready").count(), 3);
    assert_contains(&cluster.cli(&["completions", "bash"]).unwrap(), "deactivate");

    for (usual, own) in [(6432, cluster.port), (6480, cluster.admin_port)] {
        cluster.edit(&format!(":{usual}\""), &format!(":{own}\""));
    }
    let _proxy = cluster.spawn(&["serve", "--log-format", "json"], "nothing");
    until("it serves", || cluster.log().contains("serving on"));
    assert!(events(&cluster.log()).iter().any(|line| line["event"] == "lead" && line["node"] == "a"));

    let token = lockstep::config::Config::load(&cluster.config).unwrap().admin.token;
    cluster.proxy.config = "/nowhere".into();
    let mut status =
        cluster.command(&["status", "--json", "--admin", &format!("http://127.0.0.1:{}", cluster.admin_port)]);
    let answer: Value =
        serde_json::from_slice(&status.env("LOCKSTEP_TOKEN", token.expose()).output().unwrap().stdout).unwrap();
    assert_eq!(answer[2]["name"], "c");
}

#[test]
fn the_page_shows_the_cluster_keeps_names_as_text_and_asks_before_it_toggles() {
    const NAME: &str = "<img src=x onerror=alert(1)>";
    let cluster = Cluster::start();
    cluster.connect().each(&[&format!("CREATE TABLE \"{NAME}\" ()"), &format!("CREATE DATABASE \"{NAME}\"")]);
    let page = Browser::open(&cluster);
    page.enter("#login input", "guess");
    page.await_text("#verdict", "wrong");
    page.enter("#login input", PASSWORD);
    page.await_text("#verdict", "All is well, 3 of 3");
    page.await_text("#node-a", "active, lead");
    page.await_text("#names", NAME);
    assert_eq!(page.evaluate("document.images.length"), 0);
    until("a commit shows in the plot", || {
        cluster.sql("COMMENT ON SCHEMA public IS 'x'");
        page.evaluate("parseFloat(document.querySelector('#commits-now').value) > 0") == true
    });

    page.click("#node-c .toggle");
    page.click("#no");
    page.click("#node-b .toggle");
    page.await_text("dialog", "Deactivate node b?");
    page.click("#yes");
    page.await_text("#problems", "lockstep activate b");
    assert_eq!(cluster.states(), ["active", "inactive", "active"]);
    page.await_text("#events", "an admin deactivated it");
    page.await_text("#node-b .toggle", "Activate");
    page.click("#node-b .toggle");
    page.click("#yes");
    page.await_text("#verdict", "All is well");
    assert_eq!(
        page.evaluate("performance.getEntriesByType('resource').every(({ name }) => name.startsWith(location.origin))"),
        true
    );
}
