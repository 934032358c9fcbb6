//! The first start, `check`, `demo` and `uninstall`.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use nix::sys::signal::{Signal, kill};

use crate::harness::*;

const EXISTING: &str =
    "CREATE ROLE ann LOGIN PASSWORD 'secret'; CREATE TABLE t (id serial, note text); ALTER TABLE t OWNER TO ann;
                        INSERT INTO t (note) VALUES ('one'), ('two'); SELECT lo_from_bytea(7, 'x')";

#[test]
fn existing_data_is_adopted_and_a_node_that_differs_stays_out_untouched() {
    let mut cluster = Cluster::unstarted(CALM, "");
    cluster.nodes.iter().for_each(|node| drop(node.sql(EXISTING)));
    cluster.nodes[2].sql("UPDATE t SET note = 'other' WHERE id = 2");
    cluster.launch();
    cluster.await_failure("c", "it differs from node a in database \"postgres\": the rows of public.t");
    cluster.await_state("b", "active");
    assert_eq!(cluster.lead().name(), "a");
    assert_eq!(cluster.nodes[2].sql("SELECT to_regnamespace('lockstep') IS NULL"), "t");

    cluster.connect_as("ann").run("UPDATE t SET note = 'changed' WHERE id = 1");
    cluster.assert_identical(&[cluster.node("a"), cluster.node("b")]);
    assert_contains(&cluster.cli(&["activate", "c"]).unwrap_err(), "differs");
    cluster.nodes[2].sql("UPDATE t SET note = CASE id WHEN 1 THEN 'changed' ELSE 'two' END");
    assert_contains(&cluster.cli(&["activate", "c"]).unwrap(), "passive");
    cluster.admin("POST", "/v1/nodes/c/promote");
    assert_eq!(cluster.connect_as("ann").run("INSERT INTO t DEFAULT VALUES RETURNING id"), "3");
    cluster.assert_identical(&cluster.nodes.iter().collect::<Vec<_>>());
}

#[test]
fn check_names_what_each_node_lacks_and_the_statement_that_fixes_it() {
    let cluster = Cluster::unstarted("", "");
    assert_eq!(cluster.cli(&["check"]).unwrap().matches(": ready").count(), 3);
    cluster.nodes[0].server.configure("wal_level = replica\nmax_replication_slots = 1").unwrap();
    cluster.nodes[0].sql("CREATE DATABASE raw ENCODING 'SQL_ASCII' TEMPLATE template0");
    cluster.nodes[0].kill();
    cluster.nodes[0].start();
    cluster.nodes[1].sql("CREATE ROLE boss SUPERUSER; ALTER ROLE postgres PASSWORD 'other'");
    cluster.nodes[2].kill();

    let report = cluster.cli(&["check"]).unwrap_err();
    for part in [
        "ALTER SYSTEM SET wal_level = logical",
        "SET max_replication_slots = 13",
        "\"raw\" has the encoding SQL_ASCII",
        "password",
        "cannot connect",
        "3 of 3",
    ] {
        assert_contains(&report, part);
    }
}

#[test]
fn a_first_node_that_cannot_lead_stops_the_start_with_the_fix() {
    let cluster = Cluster::unstarted("", "wal_level = replica");
    assert_contains(
        &cluster.cli(&["serve"]).unwrap_err(),
        "node a cannot lead: wal_level is replica. Fix: ALTER SYSTEM SET wal_level = logical",
    );

    cluster.nodes[0].sql("CREATE ROLE plain LOGIN PASSWORD 'secret'");
    std::fs::write(
        &cluster.config,
        std::fs::read_to_string(&cluster.config).unwrap().replace("\"postgres\"", "\"plain\""),
    )
    .unwrap();
    assert_contains(&cluster.cli(&["serve"]).unwrap_err(), "ALTER ROLE \"plain\" SUPERUSER");
    cluster.configure("lisen = 1");
    assert_contains(&cluster.cli(&["serve"]).unwrap_err(), "lockstep.toml, line 2: unknown field `lisen`");
}

#[test]
fn the_demo_serves_and_cleans_up_on_ctrl_c() {
    let mut demo = Command::new(EXECUTABLE).arg("demo").stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let printed: Vec<String> = BufReader::new(demo.stdout.as_mut().unwrap())
        .lines()
        .map(Result::unwrap)
        .take_while(|line| !line.contains("Ctrl-C"))
        .collect();
    let word = |part: &str| {
        printed.iter().flat_map(|line| line.split(' ')).find(|word| word.contains(part)).unwrap().to_owned()
    };
    let mut session = Session(postgres::Client::connect(&word("postgres://"), postgres::NoTls).unwrap());
    let port: u16 = session.run("CREATE TABLE t AS SELECT 1; SHOW port").parse().unwrap();

    kill(nix::unistd::Pid::from_raw(demo.id() as i32), Signal::SIGINT).unwrap();
    assert!(demo.wait().unwrap().success());
    assert!(!std::path::Path::new(&word("lockstep.toml")).parent().unwrap().exists());
    assert!(std::net::TcpStream::connect(("127.0.0.1", port)).is_err());
}

#[test]
fn an_owners_dump_restores_into_plain_postgresql_and_through_lockstep() {
    let cluster = Cluster::start();
    cluster.connect().each(&[
        "CREATE ROLE ann LOGIN CREATEDB PASSWORD 'secret'",
        "CREATE DATABASE shop OWNER ann",
        "CREATE DATABASE again OWNER ann",
    ]);
    Session::open(cluster.port, "ann", "shop").unwrap().run(
        "CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE t (id serial PRIMARY KEY, m mood DEFAULT 'ok'); CREATE TABLE keyless (id int REFERENCES t);
         INSERT INTO t SELECT FROM generate_series(1, 100); INSERT INTO keyless VALUES (1), (1); CREATE MATERIALIZED VIEW v AS TABLE t;
         SELECT lo_from_bytea(9, 'large')",
    );
    let dump = cluster.sandbox.path().join("shop.dump").display().to_string();
    cluster.run("pg_dump", &["--username=ann", "--format=custom", "--file", &dump, "shop"]);
    assert_eq!(cluster.run("pg_restore", &["--file=-", &dump]).lines().find(|line| line.contains("lockstep")), None);

    let plain = Node::new(&cluster.sandbox, "plain", &cluster.nodes[0].server.programs, "");
    plain.sql("CREATE ROLE ann");
    cluster
        .run("pg_restore", &["--exit-on-error", "--dbname=postgres", "--port", &plain.server.port.to_string(), &dump]);
    cluster.run("pg_restore", &["--exit-on-error", "--username=ann", "--dbname=again", "--jobs=2", &dump]);
    cluster.run(
        "pg_restore",
        &[
            "--exit-on-error",
            "--username=ann",
            "--dbname=again",
            "--clean",
            "--if-exists",
            "--single-transaction",
            &dump,
        ],
    );
    let summary = "SELECT (SELECT count(*) FROM v), (SELECT last_value FROM t_id_seq), encode(lo_get(9), 'escape')";
    assert_eq!([plain.sql(summary), cluster.nodes[2].connect_to("again").run(summary)], ["100|100|large"; 2]);
    cluster.assert_in_lockstep();
}

#[test]
fn uninstall_leaves_plain_postgresql() {
    let mut cluster = Cluster::start();
    cluster.sql(EXISTING);
    assert_contains(&cluster.cli(&["uninstall"]).unwrap_err(), "a running proxy is using it");
    assert!(cluster.stop_proxy(Signal::SIGTERM));
    // The member list knows a node that the file does not.
    let file = std::fs::read_to_string(&cluster.config).unwrap();
    cluster.edit(&file[file.rfind("[[nodes]]").unwrap()..], "");
    assert_contains(&cluster.cli(&["uninstall"]).unwrap(), "c: removed from postgres, template1");

    let left = "SELECT (SELECT count(*) FROM pg_replication_slots) + (SELECT count(*) FROM pg_publication) + (SELECT count(*) FROM pg_event_trigger)
                     + (SELECT count(*) FROM pg_shseclabel) + (SELECT count(*) FROM pg_namespace WHERE nspname = 'lockstep'),
                       (SELECT relreplident FROM pg_class WHERE relname = 't')";
    assert_eq!(cluster.on_every_node(left), "0|d");
    assert_eq!(cluster.on_every_node("DO 'BEGIN UPDATE t SET note = id; END'; SELECT count(*) FROM t"), "2");
}

#[test]
fn nodes_of_two_major_versions_lead_and_follow_each_other() {
    let ours = lockstep::sandbox::programs().unwrap();
    let other = std::env::var_os("PG_BIN_OTHER").map_or(ours.clone(), Into::into);
    let mut cluster = Cluster::of([&ours, &other, &ours], CALM, "");
    cluster.nodes.iter().for_each(|node| {
        drop(node.sql(&format!(
            "{EXISTING}; CREATE VIEW v AS TABLE t;
         CREATE TABLE whole (id int GENERATED ALWAYS AS IDENTITY) PARTITION BY HASH (id);
         CREATE TABLE part PARTITION OF whole FOR VALUES WITH (MODULUS 1, REMAINDER 0)"
        )))
    });
    cluster.serve();
    for (round, next) in ["b", "c", "a"].iter().enumerate() {
        cluster.connect().each(&[
            &format!("CREATE TABLE k{round} (a int NOT NULL, twice int GENERATED ALWAYS AS (a * 2) STORED); INSERT INTO k{round} SELECT generate_series(1, 40)"),
            &format!("UPDATE k{round} SET a = -a; ALTER TABLE k{round} ADD r float8 DEFAULT random(); INSERT INTO t DEFAULT VALUES"),
            &format!("CREATE ROLE r{round}; GRANT r{round} TO ann WITH ADMIN OPTION; GRANT SELECT ON k{round} TO r{round}"),
            &format!("CREATE DATABASE d{round} OWNER ann"),
        ]);
        cluster.admin("POST", &format!("/v1/nodes/{next}/promote"));
    }
    cluster.on_every_node("SELECT * FROM k0, k1, k2 WHERE k0.a = k1.a AND k1.a = k2.a ORDER BY 1");
    assert_eq!(
        cluster.on_every_node("SELECT max(id), pg_has_role('ann', 'r1', 'MEMBER WITH ADMIN OPTION') FROM t"),
        "5|t"
    );
    assert!(!cluster.log().contains("is failed"));
}
