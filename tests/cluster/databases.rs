//! Creating, copying, renaming and dropping databases through the proxy.

use nix::sys::signal::Signal;

use crate::harness::*;

#[test]
fn databases_come_and_go_without_waiting_for_other_transactions() {
    let cluster = Cluster::start();
    let (mut session, mut bystander) = (cluster.connect(), cluster.connect());
    session.run("CREATE ROLE ann LOGIN CREATEDB PASSWORD 'secret'; CREATE TABLE t (n int)");
    cluster.connect_to("template1").run("CREATE TABLE inherited AS SELECT random()");
    bystander.run("BEGIN; INSERT INTO t VALUES (1)");

    cluster.connect_as("ann").0.execute("CREATE DATABASE shop CONNECTION LIMIT 20", &[]).unwrap();
    Session::open(cluster.port, "ann", "shop")
        .unwrap()
        .run("CREATE TABLE orders (id serial); INSERT INTO orders DEFAULT VALUES");
    session.each(&[
        "CREATE DATABASE \"Copy of; shop\" TEMPLATE shop",
        "CREATE DATABASE latin ENCODING LATIN1 TEMPLATE template0",
        "ALTER DATABASE shop RENAME TO store",
        "ALTER DATABASE store OWNER TO postgres; ALTER DATABASE store SET work_mem = '9MB'; REVOKE CONNECT ON DATABASE store FROM PUBLIC",
        "CREATE DATABASE shop",
    ]);
    assert_eq!(cluster.connect_to("Copy of; shop").run("INSERT INTO orders DEFAULT VALUES RETURNING id"), "2");
    assert_eq!(cluster.connect_to("store").run("INSERT INTO orders DEFAULT VALUES RETURNING id"), "2");
    assert_eq!(cluster.connect_to("latin").run("CREATE TABLE t AS SELECT chr(233) c; SELECT ascii(c) FROM t"), "233");
    assert_eq!(cluster.nodes[2].connect_to("latin").run("SELECT c FROM t"), "é");
    assert_eq!(session.fails("CREATE DATABASE shop"), "42P04");
    assert_eq!(cluster.connect_as("ann").fails("DROP DATABASE store"), "42501");

    let mut occupant = cluster.connect_to("shop");
    session.each(&["DROP DATABASE shop WITH (FORCE)", "DROP DATABASE latin", "DROP DATABASE IF EXISTS latin"]);
    assert!(occupant.attempt("SELECT 1").is_err());
    assert_eq!(code(&Session::open(cluster.port, "postgres", "shop").err().unwrap()), "3D000");
    bystander.run("COMMIT");
    assert_eq!(cluster.nodes[0].sql("SELECT count(*) FROM pg_replication_slots"), "4");
    cluster.assert_in_lockstep();
}

#[test]
fn running_out_of_slots_is_an_error_before_anything_is_created() {
    let cluster = Cluster::first_start(CALM, "max_replication_slots = 3");
    cluster.sql("CREATE DATABASE third");
    let error = cluster.connect().attempt("CREATE DATABASE fourth").unwrap_err();
    assert_contains(error.as_db_error().unwrap().hint().unwrap(), "max_replication_slots");
    assert_eq!(cluster.on_every_node("SELECT count(*) FROM pg_database WHERE datname = 'fourth'"), "0");
}

#[test]
fn a_database_that_the_proxy_died_in_the_middle_of_making_is_finished_at_the_restart() {
    let mut cluster = Cluster::start();
    let (mut session, mut blocker) = (cluster.connect(), cluster.nodes[0].connect_to("postgres"));
    blocker.run("BEGIN; COMMENT ON DATABASE template0 IS 'held'");
    let creating = std::thread::spawn(move || session.attempt("CREATE DATABASE late TEMPLATE template0").is_err());
    until("it waits", || cluster.nodes[0].sql("SELECT count(*) FROM pg_locks WHERE NOT granted") == "1");
    cluster.stop_proxy(Signal::SIGKILL);
    assert!(creating.join().unwrap());
    blocker.run("ROLLBACK");
    until("the lead has it", || cluster.nodes[0].sql("SELECT count(*) FROM pg_database WHERE datname = 'late'") == "1");

    cluster.serve();
    cluster.connect_to("late").run("CREATE TABLE t AS SELECT random()");
    cluster.assert_in_lockstep();
}

#[test]
fn a_role_made_in_one_database_is_there_for_ddl_in_another() {
    let cluster = Cluster::start();
    cluster.sql("CREATE DATABASE other");
    let (mut home, mut other) = (cluster.connect(), cluster.connect_to("other"));
    std::thread::scope(|scope| {
        scope.spawn(|| (0..40).for_each(|n| drop(home.run(&format!("CREATE ROLE r{n}")))));
        // It does not wait to be told that the role is there.
        (0..40).for_each(|n| while other.attempt(&format!("CREATE SCHEMA AUTHORIZATION r{n}")).is_err() {});
    });
    cluster.assert_in_lockstep();
}

#[test]
fn a_database_made_behind_the_proxys_back_is_not_served() {
    let cluster = Cluster::start();
    cluster.nodes[0].sql("CREATE DATABASE private TEMPLATE template0");
    assert_eq!(code(&Session::open(cluster.port, "postgres", "private").err().unwrap()), "0A000");
}
