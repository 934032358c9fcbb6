//! Two proxies that stand by for each other through etcd.

use std::fs;

use nix::sys::signal::Signal;

use crate::changes::{TABLE, consumer, under_load};
use crate::drivers;
use crate::harness::*;

/// On a busy machine a shorter one could run out with nothing wrong.
const LEASE: &str = "lease = '5s'";
const SEGMENT: &str = "SELECT * FROM lockstep.next_segment('shop', 'order', 10)";
const INSERT: &str = "INSERT INTO t (n) VALUES (1)";

/// Both proxies deliver to one file, as they would on a shared disk.
fn with_a_consumer() -> Cluster {
    let cluster = Cluster::unstarted("", "");
    let sink = format!("{{ file = {:?} }}", cluster.sandbox.path().join("feed.jsonl"));
    cluster.configure(&format!("{HEALING}{}", consumer("feed", &sink, "in_proxy = true")));
    cluster
}

fn assert_delivered_once(cluster: &Cluster) {
    cluster.await_consumer("feed", "manager");
    cluster.assert_rebuilt("t", &cluster.events_in("feed.jsonl"), true);
}

fn await_commits(cluster: &Cluster) {
    let before = cluster.metric("lockstep_commits_total");
    until("a client commits", || cluster.metric("lockstep_commits_total") > before + 5.0);
}

#[test]
fn a_single_proxy_gains_a_standby_that_carries_on_with_its_nodes_consumers_and_marks() {
    let mut cluster = with_a_consumer();
    cluster.serve();
    cluster.sql(TABLE);
    assert_eq!(cluster.sql(SEGMENT), "1|10");
    cluster.admin("POST", "/v1/nodes/c/deactivate");
    assert!(cluster.stop_proxy(Signal::SIGTERM));
    let etcd = Member::start_all(&cluster, 1, "http", &[]);
    let mut pair = Pair::unstarted(cluster, etcd, &format!("{LEASE}\nprefix = '/shop'"), false);
    pair.cluster.launch();
    pair.serving();
    let ([first, second], standby) = (pair.ports(), pair.turn());
    standby.launch();
    until("the standby knows who serves", || {
        standby.http("GET", "/v1/nodes").1.contains(&format!("127.0.0.1:{first} serves"))
    });
    assert_eq!(standby.http("GET", "/health").0, 503);
    standby.cli(&["health", "--or-standby"]).unwrap();
    assert_eq!(standby.try_http("GET", "/v1/proxies", None).unwrap().0, 401);
    assert_eq!(code(&Session::open(second, "postgres", "postgres").err().unwrap()), "57P03");
    let both = format!("host=127.0.0.1,127.0.0.1 port={second},{first}");
    standby.run(
        "psql",
        &["-X", &both, "-c", "INSERT INTO t (note) SELECT repeat('x', 100) FROM generate_series(1, 5000)"],
    );
    drivers::run(format!("{second},127.0.0.1:{first}"), "java", &drivers::JDBC);
    assert_contains(&pair.etcd[0].control(&["get", "--prefix", "/shop/"]).unwrap(), "\"lead\":\"a\"");

    pair.serving().sql("UPDATE lockstep.id_segments SET last_max_id = 9");
    pair.await_mirror();
    under_load(&pair.ports(), || {
        await_commits(&pair.cluster);
        pair.cluster.stop_proxy(Signal::SIGKILL);
        await_commits(pair.serving());
    });
    let cluster = &pair.cluster;
    assert_eq!(cluster.states(), ["active", "active", "inactive"]);
    assert_eq!(cluster.admin("POST", "/v1/nodes/c/activate")["strategy"], "replay");
    until("the folder has etcd's marks", || std::fs::read_dir(cluster.data_dir().join("ids")).unwrap().count() == 1);
    assert_eq!(cluster.connect().fails(SEGMENT), "55000");
    assert_contains(&cluster.cli(&["status"]).unwrap_err(), "no standby mirrors");
    cluster.cli(&["ids", "repair"]).unwrap();
    assert_eq!(cluster.sql(SEGMENT), "20|29");
    assert_delivered_once(cluster);

    pair.turn().launch();
    pair.settle();
    under_load(&pair.ports(), || {
        assert_contains(&pair.cluster.cli(&["hand-over", "--to", "nowhere:1"]).unwrap_err(), "no standby nowhere:1");
        assert_contains(&pair.cluster.cli(&["hand-over"]).unwrap(), &format!("127.0.0.1:{first} serves"));
        await_commits(pair.settle());
        assert!(pair.cluster.stop_proxy(Signal::SIGTERM));
        await_commits(pair.serving());
    });
    assert_delivered_once(&pair.cluster);
    pair.cluster.assert_in_lockstep();
    assert_contains(&pair.cluster.cli(&["events", "-n", "100"]).unwrap(), &format!("127.0.0.1:{second} hands over"));
}

#[test]
fn a_proxy_that_wakes_after_its_lease_answers_nothing_and_stands_by() {
    let settings = format!("{CALM}{}", consumer("feed", "'stdout'", "start = 'now'"));
    let mut pair = Pair::start(Cluster::unstarted(&settings, ""), 1, LEASE, false);
    let _utilities = [(); 2].map(|()| pair.turn().spawn(&["cdc", "run", "feed"], "feed.jsonl"));
    pair.cluster.sql("CREATE TABLE t AS SELECT 0 n");
    pair.cluster.await_consumer("feed", "utility");
    let [mut reader, mut writer] = [(); 2].map(|()| wire::Raw::log_in(pair.cluster.port));
    writer.exchange(&[wire::query("BEGIN; UPDATE t SET n = -1")]);
    pair.cluster.signal_proxy(Signal::SIGSTOP);
    reader.send(&[wire::query("TABLE t")]);
    writer.send(&[wire::query("COMMIT")]);

    let cluster = pair.turn();
    until("the standby serves", || cluster.is_healthy());
    cluster.sql("UPDATE t SET n = n + 1");
    pair.turn().signal_proxy(Signal::SIGCONT);
    for replies in [reader, writer].map(|mut client| client.read_until(b'Z', 1)) {
        assert!(replies.iter().all(|reply| reply.starts_with("E SFATAL")), "{replies:?}");
    }
    assert_eq!(pair.settle().on_every_node("TABLE t"), "1");
    pair.cluster.await_consumer("feed", "utility");
    let mut values: Vec<_> =
        pair.cluster.events_in("feed.jsonl").iter().filter_map(|event| event["after"]["n"].as_i64()).collect();
    values.dedup();
    assert_eq!(values, [0, 1]);
    pair.cluster.assert_in_lockstep();
}

#[test]
fn a_standby_that_lacks_part_of_the_journal_loses_nothing_and_tells_of_the_gap() {
    let mut pair = Pair::start(with_a_consumer(), 1, LEASE, false);
    pair.cluster.sql(TABLE);
    pair.await_mirror();
    let miss_commits = |pair: &mut Pair| {
        pair.turn().stop_proxy(Signal::SIGKILL);
        let (cluster, lead) = (pair.turn(), "SELECT pg_current_wal_lsn()");
        cluster.node("c").kill();
        cluster.await_state("c", "failed");
        cluster.connect().each(&[INSERT, "DROP DATABASE IF EXISTS d", "CREATE DATABASE d", INSERT]);
        let passed = format!(
            "SELECT confirmed_flush_lsn >= '{}' FROM pg_replication_slots WHERE database = 'postgres'",
            cluster.node("a").sql(lead)
        );
        until("the slot has moved on", || cluster.node("a").sql(&passed) == "t");
        cluster.stop_proxy(Signal::SIGKILL);
        cluster.node("c").start();
    };
    miss_commits(&mut pair);
    pair.turn().launch();
    let cluster = pair.serving();
    cluster.settle();
    assert_contains(&cluster.log(), "node c is recovered by differential");
    assert!(!cluster.log().contains("node b is failed"));
    until("the consumer is told", || {
        cluster.consumer("feed")["error"].as_str().is_some_and(|error| error.contains("gap"))
    });
    cluster.sql(INSERT);
    cluster.cli(&["cdc", "resend", "feed"]).unwrap();
    cluster.await_consumer("feed", "manager");
    cluster.assert_rebuilt("t", &cluster.events_in("feed.jsonl"), false);

    // Node c now has all of the standby's journal, and still must not lead.
    pair.turn().launch();
    pair.settle();
    pair.await_mirror();
    miss_commits(&mut pair);
    pair.cluster.nodes[..2].iter().for_each(|node| _ = node.kill());
    let cluster = pair.turn();
    cluster.launch();
    until("the standby has taken over", || {
        cluster.try_http("GET", "/v1/nodes", Some(PASSWORD)).is_some_and(|(status, _)| status == 200)
    });
    cluster.await_state("a", "failed");
    cluster.await_state("c", "syncing");
    cluster.await_state("b", "failed");
    assert_contains(&cluster.cli(&["promote", "c"]).unwrap_err(), "node c is syncing");
    cluster.node("b").start();
    assert_eq!(cluster.lead().name(), "b");
    cluster.node("a").start();
    cluster.settle();
    cluster.sql(INSERT);
    assert_eq!(cluster.on_every_node("SELECT count(*) FROM t"), "6");
    cluster.assert_identical(&cluster.nodes.iter().collect::<Vec<_>>());
}

#[test]
fn commits_that_a_stalled_mirror_lacks_are_read_again_with_no_gap() {
    let mut pair = Pair::start(with_a_consumer(), 1, LEASE, true);
    pair.cluster.sql(TABLE);
    // An idle database's slot moves past its last commit.
    pair.cluster.connect_to("template1").run("CREATE TABLE elsewhere ()");
    let (lead, slot) = (pair.cluster.node("a"), "FROM pg_replication_slots WHERE database = 'postgres'");
    let passed = format!("SELECT confirmed_flush_lsn >= '{}' {slot}", lead.sql("SELECT pg_current_wal_lsn()"));
    until("the slot has moved on", || lead.sql(&passed) == "t");

    pair.turn();
    pair.cut_off(false, true);
    let cluster = pair.turn();
    cluster.connect().each(&[INSERT; 3]);
    let last = cluster.node("b").sql("SELECT lsn FROM lockstep.progress");
    until("the lead has stored its position", || cluster.node("a").sql("SELECT lsn FROM lockstep.progress") == last);
    cluster.stop_proxy(Signal::SIGKILL);
    let standby = pair.turn();
    until("the standby has given the mirror up", || standby.log().contains("no proxy serves"));
    pair.cut_off(false, false);

    let cluster = pair.serving();
    cluster.settle();
    cluster.sql(INSERT);
    assert!(!cluster.log().contains("gap"));
    assert_delivered_once(cluster);
}

#[test]
fn a_proxy_that_reaches_no_node_hands_over_and_any_node_with_the_whole_journal_can_lead() {
    let mut pair = Pair::start(Cluster::unstarted("[timeouts]\nnode = '2s'", ""), 1, LEASE, false);
    pair.cluster.connect().each(&[TABLE, INSERT]);
    for name in ["c", "b", "a"] {
        pair.cluster.node(name).kill();
        pair.cluster.await_state(name, "failed");
    }
    let cluster = pair.turn();
    until("the standby has taken over", || cluster.log().contains("has started to serve"));
    cluster.node("c").start();
    assert_eq!((cluster.sql("SELECT count(*) FROM t").as_str(), cluster.lead().name()), ("1", "c"));
}

#[test]
fn one_member_of_etcd_can_be_lost_and_without_etcd_nothing_is_served() {
    let mut pair = Pair::start(Cluster::unstarted(CALM, ""), 3, "lease = '8s'", false);
    let mut session = pair.cluster.connect();
    session.run(TABLE);
    for member in &mut pair.etcd {
        member.kill();
        session.each(&[SEGMENT, INSERT]);
        member.start();
        until("the member is back", || member.control(&["endpoint", "health"]).is_ok());
    }
    pair.etcd[..2].iter_mut().for_each(Member::kill);
    until("the session ends", || session.attempt("SELECT 1").is_err());
    until("the proxy says why", || {
        pair.cluster.cli(&["status"]).is_err_and(|text| text.contains("etcd does not answer"))
    });
    assert!(pair.ports().iter().all(|&port| Session::open(port, "postgres", "postgres").is_err()));

    // The proxy that served last can go on alone, and its state goes back into etcd afterwards.
    pair.turn().stop_proxy(Signal::SIGTERM);
    let cluster = pair.turn();
    let shared = fs::read_to_string(&cluster.config).unwrap();
    assert!(cluster.stop_proxy(Signal::SIGTERM));
    cluster.configure(CALM);
    cluster.serve();
    assert_eq!(cluster.sql(SEGMENT), "31|40");
    cluster.stop_proxy(Signal::SIGTERM);
    fs::write(&cluster.config, shared).unwrap();
    pair.etcd[..2].iter_mut().for_each(Member::start);
    assert_contains(&pair.turn().cli(&["serve"]).unwrap_err(), "has a newer member list than etcd");
    pair.turn();
    pair.serve();
    pair.cluster.cli(&["hand-over"]).unwrap();
    assert_eq!(pair.settle().sql(SEGMENT), "41|50");
    pair.cluster.assert_in_lockstep();
}

#[test]
fn a_proxy_of_other_nodes_or_of_another_cluster_is_refused() {
    let mut pair = Pair::start(Cluster::unstarted(CALM, ""), 1, LEASE, false);
    let endpoint = pair.etcd[0].port;
    let cluster = pair.turn();
    cluster.stop_proxy(Signal::SIGTERM);
    let own = fs::read_to_string(&cluster.config).unwrap();
    let swapped = own.replace("\"b\"", "\"x\"").replace("\"c\"", "\"b\"").replace("\"x\"", "\"c\"");
    for (text, words) in [
        (own.replace("\"c\"", "\"d\""), "has the nodes a, b, d, and the cluster in etcd has a, b, c"),
        (swapped, "is node c, and the configuration calls it b"),
        (own.replace("[etcd]", "[etcd]\nprefix = '/other'"), "another proxy is using node"),
    ] {
        fs::write(&cluster.config, text).unwrap();
        assert_contains(&cluster.cli(&["serve"]).unwrap_err(), words);
    }

    let mut stranger = Cluster::start();
    stranger.stop_proxy(Signal::SIGTERM);
    stranger.edit("[admin]", &format!("[etcd]\nendpoints = ['http://127.0.0.1:{endpoint}/']\n[admin]"));
    assert_contains(&stranger.cli(&["serve"]).unwrap_err(), "lockstep-data belongs to the cluster");
    fs::remove_dir_all(stranger.data_dir()).unwrap();
    assert_contains(&stranger.cli(&["serve"]).unwrap_err(), "node a does not belong to the cluster");
    pair.turn().sql("CREATE TABLE t ()");
    pair.cluster.assert_in_lockstep();
}

#[test]
fn etcd_and_the_mirror_take_tls_and_credentials() {
    let cluster = Cluster::unstarted("", "");
    certify(&cluster, "all", "127.0.0.1");
    let [ca, certificate, key] =
        ["ca", "crt", "key"].map(|kind| format!("{}/all.{kind}", cluster.sandbox.path().display()));
    let files = format!("ca = '{ca}'\ncertificate = '{certificate}'\nkey = '{key}'");
    cluster.configure(&format!("{CALM}\n[tls]\n{files}"));
    let flags = ["--cert-file", &certificate, "--key-file", &key, "--trusted-ca-file", &ca, "--client-cert-auth"];
    let etcd = Member::start_all(&cluster, 1, "https", &flags);
    let control = |words: &str| {
        etcd[0].control(
            &["--cacert", &ca, "--cert", &certificate, "--key", &key]
                .into_iter()
                .chain(words.split(' '))
                .collect::<Vec<_>>(),
        )
    };
    until("etcd answers", || control("user add root:root").is_ok());
    for words in [
        "user add proxy:sesame",
        "role add proxy",
        "role grant-permission proxy --prefix readwrite /lockstep/",
        "user grant-role proxy proxy",
        "auth enable",
    ] {
        control(words).unwrap();
    }
    let mut pair =
        Pair::unstarted(cluster, etcd, &format!("{LEASE}\nuser = 'proxy'\npassword = 'sesame'\n{files}"), false);
    for (from, to, words) in [
        ("'sesame'", "'guess'", "authentication failed"),
        ("user = 'proxy'", "user = 'proxy'\nprefix = '/x'", "permission denied"),
    ] {
        pair.cluster.edit(from, to);
        assert_contains(&pair.cluster.cli(&["serve"]).unwrap_err(), words);
        pair.cluster.edit(to, from);
    }
    // The proxies get their passwords first, and etcd asks for them later.
    let control = |pair: &Pair, words: &[&str]| {
        pair.etcd[0].control(&[&["--cacert", &ca, "--cert", &certificate, "--key", &key], words].concat()).unwrap()
    };
    control(&pair, &["--user=root:root", "auth", "disable"]);
    pair.serve();
    control(&pair, &["auth", "enable"]);
    let standby = pair.turn();
    standby.edit("all.key", "missing.key");
    assert_contains(&standby.http("POST", "/v1/reload").1, "missing.key");
    standby.edit("missing.key", "all.key");
    pair.turn().run("psql", &["-X", "-c", TABLE]);
    pair.cluster.cli(&["hand-over"]).unwrap();
    pair.settle().run("psql", &["-X", "-c", INSERT]);
    assert_eq!(pair.cluster.on_every_node("SELECT count(*) FROM t"), "1");
    assert!(!pair.cluster.log().contains("sesame"));
}
