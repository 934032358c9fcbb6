//! Promise 2 across restarts: a node that may lack a commit never serves.

use std::fs;

use nix::sys::signal::Signal;

use crate::harness::*;

/// A cluster with two commits, of which node c has only the first.
fn with_a_stale_node(settings: &str) -> Cluster {
    let cluster = Cluster::first_start(settings, "");
    cluster.sql("CREATE TABLE t AS SELECT 1 n");
    cluster.node("c").kill();
    cluster.sql("INSERT INTO t VALUES (2)");
    cluster
}

fn assert_refuses_clients(cluster: &Cluster) {
    assert!(!cluster.is_healthy());
    assert_eq!(code(&Session::open(cluster.port, "postgres", "postgres").err().unwrap()), "57P03");
}

#[test]
fn after_everything_stops_a_stale_node_leads_only_once_the_journal_has_mended_it() {
    let mut cluster = with_a_stale_node(CALM);
    cluster.stop_proxy(Signal::SIGKILL);
    cluster.node("a").kill();
    cluster.node("b").kill();
    cluster.node("c").start();
    cluster.launch();
    assert_eq!(cluster.lead().name(), "c");
    assert_eq!(cluster.sql("INSERT INTO t VALUES (3); SELECT sum(n) FROM t"), "6");
    cluster.node("a").start();
    cluster.node("b").start();
    cluster.settle();
    assert_eq!(cluster.on_every_node("SELECT sum(n) FROM t"), "6");
}

#[test]
fn with_the_data_folder_lost_a_stale_node_never_serves() {
    let mut cluster = with_a_stale_node(&format!("{CALM}\nfailover = '1s'"));
    cluster.stop_proxy(Signal::SIGKILL);
    fs::remove_dir_all(cluster.data_dir()).unwrap();
    cluster.node("a").kill();
    cluster.node("b").kill();
    cluster.node("c").start();
    cluster.launch();
    cluster.await_failure("c", "waiting for node a");
    assert_refuses_clients(&cluster);

    cluster.node("b").start();
    cluster.node("a").start();
    cluster.await_failure("c", "the journal no longer holds");
    cluster.lead();
    cluster.await_state("b", "active");
    assert_eq!(cluster.sql("INSERT INTO t VALUES (3); SELECT sum(n) FROM t"), "6");
    cluster.assert_identical(&[cluster.node("a"), cluster.node("b")]);
}

#[test]
fn forcing_a_stale_node_to_lead_is_explicit_and_says_what_is_lost() {
    let mut cluster = with_a_stale_node(CALM);
    cluster.cli(&["deactivate", "c"]).unwrap();
    cluster.node("a").kill();
    cluster.node("b").kill();
    cluster.node("c").start();
    let refusal = cluster.cli(&["promote", "c"]).unwrap_err();
    assert_contains(&refusal, "Forcing it loses the commits in \"postgres\" after 1-0/");
    assert_contains(&cluster.cli(&["promote", "c", "--force"]).unwrap(), "That loses the commits");
    assert_eq!(cluster.sql("INSERT INTO t VALUES (5); SELECT sum(n) FROM t"), "6");

    cluster.node("a").start();
    cluster.node("b").start();
    cluster.stop_proxy(Signal::SIGKILL);
    cluster.launch();
    cluster.await_failure("a", "before a node was forced to lead");
    assert_eq!(cluster.lead().name(), "c");
}

#[test]
fn a_command_waits_for_a_takeover_that_outlasts_the_node_timeout() {
    const SLOW_LIST: &str = "
        CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(2.5); RETURN NULL; END';
        CREATE TRIGGER dawdle BEFORE INSERT ON lockstep.members EXECUTE FUNCTION dawdle();
        ALTER TABLE lockstep.members ENABLE ALWAYS TRIGGER dawdle";
    let cluster = Cluster::with("[recovery]\nautomatic = false\n[timeouts]\nnode = '2s'\nfailover = '60s'");
    cluster.admin("POST", "/v1/nodes/c/deactivate");
    for name in ["b", "c"] {
        cluster
            .node(name)
            .sql(&format!("SET session_replication_role = replica; SET lockstep.applying = on; {SLOW_LIST}"));
    }

    cluster.node("a").kill();
    until("a no longer leads", || cluster.status()[0]["lead"] == false);
    cluster.admin("GET", "/v1/names?database=postgres");
    assert_eq!(cluster.lead().name(), "b");

    cluster.node("b").kill();
    cluster.await_state("b", "failed");
    assert_contains(&cluster.cli(&["deactivate", "a"]).unwrap_err(), "no node leads at present");
    assert_contains(&cluster.cli(&["promote", "c", "--force"]).unwrap(), "That loses");
    assert!(cluster.is_healthy());
}

#[test]
fn a_follower_restored_from_a_backup_is_replayed_and_an_empty_one_stays_out() {
    let mut cluster = Cluster::start();
    cluster.sql("CREATE TABLE t AS SELECT 1 n");
    let backup = cluster.node("b").back_up("backup");
    cluster.sql("INSERT INTO t VALUES (2)");
    let empty = Node::new(&cluster.sandbox, "empty", &cluster.nodes[0].server.programs, "");
    cluster.stop_proxy(Signal::SIGTERM);
    cluster.node("b").replace_with(&backup);
    cluster.node("c").replace_with(&empty.back_up("nothing"));
    cluster.node("b").start();
    cluster.node("c").start();

    cluster.launch();
    cluster.await_failure("c", "it is empty");
    cluster.sql("INSERT INTO t VALUES (3)");
    cluster.await_state("b", "active");
    cluster.assert_identical(&[cluster.node("a"), cluster.node("b")]);
}

#[test]
fn a_lead_that_was_rewound_or_swapped_is_noticed() {
    let mut cluster = Cluster::start();
    cluster.sql("CREATE TABLE t AS SELECT 1 n");
    // A copy of the files, slots and all, as a disk snapshot would take it.
    let snapshot = cluster.sandbox.path().join("snapshot");
    cluster.node("a").freeze();
    template::copy(&cluster.node("a").server.folder, &snapshot);
    cluster.node("a").thaw();
    fs::remove_file(snapshot.join("postmaster.pid")).unwrap();
    cluster.sql("INSERT INTO t VALUES (2)");
    cluster.stop_proxy(Signal::SIGKILL);
    cluster.node("a").replace_with(&snapshot);
    cluster.node("a").start();
    cluster.launch();
    cluster.await_failure("a", "restored or rewound");
    assert_eq!(cluster.sql("SELECT sum(n) FROM t"), "3");

    let empty = Node::new(&cluster.sandbox, "empty", &cluster.nodes[0].server.programs, "");
    let lead = cluster.lead().name().to_owned();
    cluster.stop_proxy(Signal::SIGKILL);
    cluster.node(&lead).replace_with(&empty.back_up("nothing"));
    cluster.node(&lead).start();
    cluster.launch();
    assert_eq!(cluster.sql("SELECT sum(n) FROM t"), "3");
    cluster.await_failure(&lead, "it is empty");
}

#[test]
fn a_second_proxy_is_refused_even_if_it_reaches_only_a_node_that_the_first_does_not() {
    let mut cluster = Cluster::unstarted("", "");
    cluster.nodes[2].put_behind_a_link();
    cluster.configure(&format!("{CALM}\nfailover = '1s'"));
    cluster.serve();
    let (port, admin_port, nowhere) = [(); 3].map(|()| lockstep::sandbox::free_port().unwrap()).into();
    let second = |nodes: &[(&str, u16)]| {
        let text =
            cluster.sandbox.configuration(port, admin_port, nodes, "data_dir = 'second'\n[timeouts]\nfailover = '1s'");
        let mut command = std::process::Command::new(EXECUTABLE);
        command
            .args(["serve", "--config"])
            .arg(cluster.sandbox.write("second.toml", &text).unwrap())
            .stderr(std::process::Stdio::piped());
        command
    };
    let direct: Vec<_> = cluster.nodes.iter().map(|node| (node.name(), node.server.port)).collect();
    assert_contains(&printed(&second(&direct).output().unwrap()), "another proxy is using node");
    assert_contains(&cluster.cli(&["serve"]).unwrap_err(), "another proxy is using the data folder");

    // Node c restarts where only the second proxy can reach it.
    cluster.node("c").kill();
    cluster.await_state("c", "failed");
    cluster.node("c").cut_off(true);
    cluster.node("c").start();
    cluster.sql("CREATE TABLE t ()");
    let mut other = second(&[("a", nowhere), ("b", 1), direct[2]]).spawn().unwrap();
    let refusal = eventually("the second proxy answers", || {
        Session::open(port, "postgres", "postgres").err().filter(|error| error.code().is_some())
    });
    other.kill().unwrap();
    assert_eq!(code(&refusal), "57P03");
    assert_contains(&printed(&other.wait_with_output().unwrap()), "waiting for node a");
}

#[test]
fn an_old_copy_of_the_data_folder_is_refused() {
    let mut cluster = Cluster::start();
    let copy = cluster.sandbox.path().join("copy");
    template::copy(&cluster.data_dir(), &copy);
    cluster.cli(&["deactivate", "a"]).unwrap();
    cluster.stop_proxy(Signal::SIGTERM);
    fs::remove_dir_all(cluster.data_dir()).and(fs::rename(copy, cluster.data_dir())).unwrap();
    assert_contains(&cluster.cli(&["serve"]).unwrap_err(), "an old copy");
}

#[test]
fn sigterm_lets_an_open_transaction_finish() {
    let mut cluster = Cluster::with(&format!("{CALM}\ndrain = '60s'"));
    let mut session = cluster.connect();
    session.each(&["CREATE TABLE t (n int)", "BEGIN", "INSERT INTO t VALUES (1)"]);
    cluster.signal_proxy(Signal::SIGTERM);
    until("it takes no new clients", || std::net::TcpStream::connect(("127.0.0.1", cluster.port)).is_err());
    session.each(&["INSERT INTO t VALUES (2)", "COMMIT"]);
    assert!(session.attempt("INSERT INTO t VALUES (4)").is_err());
    assert!(cluster.stop_proxy(Signal::SIGCONT));
    assert_eq!(cluster.on_every_node("SELECT sum(n) FROM t"), "3");
}

const FILLER: &str = "INSERT INTO t SELECT length(string_agg(md5(random()::text), '')), string_agg(md5(random()::text), '') FROM generate_series(1, 1500)";

#[test]
fn the_journal_keeps_to_its_size_and_a_node_that_it_has_left_behind_stays_out() {
    let cluster = with_a_stale_node(&format!("{CALM}\n[journal]\nmax_size = '1 MiB'"));
    let mut session = cluster.connect();
    session.run("ALTER TABLE t ADD filler text");
    (0..100).for_each(|_| drop(session.run(FILLER)));
    let size = || {
        fs::read_dir(cluster.data_dir().join("journal"))
            .unwrap()
            .filter_map(|entry| Some(entry.ok()?.metadata().ok()?.len()))
            .sum::<u64>()
    };
    until("the journal is trimmed", || size() <= 1 << 20);
    cluster.node("c").start();
    cluster.await_failure("c", "the journal goes on from");
    assert_eq!(cluster.states()[..2], ["active", "active"]);
}

#[test]
fn a_full_journal_disk_stops_writes_with_a_clear_error_and_loses_nothing() {
    let mut cluster = Cluster::unstarted(&format!("{CALM}\n[journal]\nmax_size = '8 MiB'"), "");
    let disk = SmallDisk::mount(&cluster.data_dir(), 16);
    cluster.serve();
    let mut session = cluster.connect();
    session.run("CREATE TABLE t (n int, filler text)");
    disk.fill();
    let written = (0..)
        .take_while(|_| session.attempt(FILLER).inspect_err(|error| assert_eq!(code(error), "53100")).is_ok())
        .count();
    assert!(!cluster.is_healthy());
    assert_eq!(session.run("SELECT count(*) FROM t"), written.to_string());

    disk.make_room();
    cluster.settle();
    session.run(FILLER);

    // A large commit that is already on its way has no room, and is replicated once there is some.
    session.run("BEGIN; INSERT INTO t SELECT 0, repeat(md5(g::text), 20) FROM generate_series(1, 2000) g");
    disk.fill();
    assert_eq!(session.fails("COMMIT"), "08007");
    assert_eq!(session.fails("SELECT count(*) FROM t -- lockstep: lead"), "53000");
    disk.make_room();
    cluster.settle();
    session.run(FILLER);
    assert_eq!(cluster.on_every_node("SELECT count(*) FROM t"), (written + 2002).to_string());
}
