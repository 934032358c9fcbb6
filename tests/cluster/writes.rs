//! Promises 1 and 2: an acknowledged commit is on every node, with the same values.

use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::signal::Signal;

use crate::harness::*;

fn concurrently(cluster: &Cluster, writers: usize, rounds: usize, work: impl Fn(&mut Session, usize, usize) + Sync) {
    std::thread::scope(|scope| {
        for writer in 0..writers {
            let (mut session, work) = (cluster.connect(), &work);
            scope.spawn(move || (0..rounds).for_each(|round| work(&mut session, writer, round)));
        }
    });
}

#[test]
fn pgbench_leaves_identical_nodes_in_every_mode() {
    let cluster = Cluster::start();
    cluster.run("pgbench", &["--initialize", "--foreign-keys", "--quiet"]);
    for mode in ["simple", "extended", "prepared"] {
        cluster.run("pgbench", &["--client=16", "--transactions=25", "--no-vacuum", "--protocol", mode]);
    }
    assert_eq!(cluster.on_every_node("SELECT count(*) FROM pgbench_history"), "1200");
    cluster.assert_in_lockstep();
}

#[test]
fn a_commit_is_on_every_node_by_the_time_that_its_client_hears() {
    let cluster = Cluster::start();
    let mut session = cluster.connect();
    session.run("CREATE TABLE t (n int); CREATE PROCEDURE p(n int) LANGUAGE plpgsql AS 'BEGIN INSERT INTO t VALUES (n); COMMIT; END'");
    let mut followers = [1, 2].map(|node| cluster.nodes[node].connect_to("postgres"));
    let forms = [
        "INSERT INTO t VALUES (#)",
        "BEGIN; INSERT INTO t VALUES (#); COMMIT",
        "SET synchronous_commit = off; INSERT INTO t VALUES (#)",
        "CALL p(#)",
        ";INSERT INTO t VALUES (#)",
        "DO 'BEGIN CALL p(#); PERFORM 1/0; END'",
        "INSERT INTO t VALUES (#); COMMIT; SELECT 1/0",
    ];
    for (n, form) in forms.iter().cycle().take(60).enumerate() {
        assert_eq!(session.attempt(&form.replace('#', &n.to_string())).is_err(), form.contains("1/0"));
        followers
            .iter_mut()
            .for_each(|follower| assert_eq!(follower.run("SELECT max(n) FROM t"), n.to_string(), "{form}"));
    }
}

#[test]
fn volatile_defaults_and_triggers_come_out_identical_under_concurrent_writers() {
    let cluster = Cluster::start();
    cluster.sql(
        "CREATE TABLE orders (id serial PRIMARY KEY, token uuid UNIQUE DEFAULT gen_random_uuid(), made timestamptz DEFAULT now(),
                              luck float8 DEFAULT random(), touched timestamptz, total int NOT NULL DEFAULT 0);
         CREATE TABLE audit (n bigint GENERATED ALWAYS AS IDENTITY, what json, at timestamptz DEFAULT clock_timestamp());
         CREATE FUNCTION watch() RETURNS trigger LANGUAGE plpgsql AS $$
           BEGIN NEW.touched := clock_timestamp(); INSERT INTO audit (what) VALUES (to_json(NEW)); RETURN NEW; END $$;
         CREATE TRIGGER watch BEFORE INSERT OR UPDATE ON orders FOR EACH ROW EXECUTE FUNCTION watch();
         INSERT INTO orders DEFAULT VALUES",
    );
    cluster.until_plain("UPDATE orders SET total = 0; DELETE FROM audit");
    concurrently(&cluster, 8, 40, |session, writer, _| {
        session.run("INSERT INTO orders DEFAULT VALUES");
        session
            .run(&format!("UPDATE orders SET total = (total * 7 + {writer}) % 1000003, luck = random() WHERE id = 1"));
    });
    assert_eq!(cluster.on_every_node("SELECT count(*), (SELECT count(*) FROM audit) FROM orders"), "321|640");
    cluster.assert_in_lockstep();
}

#[test]
fn tables_without_a_key_keep_their_duplicates_and_their_odd_values_apart() {
    let cluster = Cluster::start();
    let mut session = cluster.connect();
    session.each(&[
        "CREATE TABLE k (j json, p point, f float8, n numeric, i interval, big text)",
        "INSERT INTO k SELECT '{\"a\": 1}', '(1,2)', f, n, i, repeat(md5(f::text), 4000)
           FROM unnest('{0,-0,NaN}'::float8[]) f, unnest('{1.0,1.00}'::numeric[]) n, unnest('{1 day,24 hours}'::interval[]) i, generate_series(1, 3)",
        "DELETE FROM k WHERE ctid IN (SELECT ctid FROM k WHERE f::text = '-0' AND n::text = '1.00' LIMIT 4)",
        "UPDATE k SET p = '(3,4)' WHERE ctid IN (SELECT ctid FROM k WHERE i::text = '24:00:00' ORDER BY ctid DESC LIMIT 5)",
        "BEGIN; UPDATE k SET n = n + 1; UPDATE k SET n = n + 1; DELETE FROM k WHERE f = 'NaN' AND i::text = '1 day'; COMMIT",
        "CREATE TABLE indexed AS SELECT g % 50 AS a, NULL::int AS b FROM generate_series(1, 500) g",
        "CREATE INDEX ON indexed (a)",
        "UPDATE indexed SET b = 1 WHERE a < 10",
        "CREATE TABLE nothing (); INSERT INTO nothing SELECT FROM generate_series(1, 40); DELETE FROM nothing WHERE ctid = '(0,1)'",
    ]);
    assert_eq!(cluster.on_every_node("SELECT count(*) FROM nothing"), "39");
    cluster.assert_in_lockstep();
}

#[test]
fn keys_and_unique_values_can_change_hands_and_large_values_stay() {
    let cluster = Cluster::start();
    let mut session = cluster.connect();
    session.each(&[
        "CREATE TABLE u (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, rank int UNIQUE, twice int GENERATED ALWAYS AS (rank * 2) STORED, big text)",
        "ALTER TABLE u ALTER big SET STORAGE EXTERNAL",
        "INSERT INTO u (rank, big) SELECT g, repeat(md5(g::text), 100) FROM generate_series(100, 1, -1) g",
        "UPDATE u SET rank = rank + 1",
        "UPDATE u SET id = DEFAULT WHERE rank % 2 = 0",
        "BEGIN; UPDATE u SET rank = -1 WHERE rank = 2; UPDATE u SET rank = 2 WHERE rank = 3; UPDATE u SET rank = 3 WHERE rank = -1; COMMIT",
        "CREATE TABLE d (id int PRIMARY KEY DEFERRABLE); INSERT INTO d SELECT generate_series(1, 50)",
        "UPDATE d SET id = 51 - id",
        "CREATE TYPE pair AS (a int, b text); CREATE TYPE mood AS ENUM ('x', 'y'); CREATE DOMAIN feeling AS mood",
        "CREATE TABLE odd (p pair, c char(3), b bit(2), m mood, f feeling, v int, PRIMARY KEY (p, c, b, m, f))",
        "INSERT INTO odd SELECT (g, NULL)::pair, 'a', '01', 'x', 'y', 0 FROM generate_series(1, 40) g",
        "UPDATE odd SET v = 1",
        "UPDATE odd SET v = 2 WHERE (p).a = 1",
        "DELETE FROM odd WHERE (p).a = 2",
        "CREATE TABLE copy_of_a_catalog AS SELECT oid, proargdefaults FROM pg_proc WHERE pronargdefaults > 0",
    ]);
    cluster.assert_in_lockstep();
}

#[test]
fn a_reader_is_not_kept_waiting_by_a_writer_that_waits_for_it() {
    let cluster = Cluster::start();
    let (mut reader, mut writer) = (cluster.connect(), cluster.connect());
    reader.run("CREATE TABLE t (n int); SELECT pg_advisory_lock(1)");
    let writing = std::thread::spawn(move || writer.run("INSERT INTO t SELECT 1 FROM pg_advisory_xact_lock(1)"));
    until("the writer waits", || reader.run("SELECT count(*) FROM pg_locks WHERE NOT granted") == "1");
    reader.run("SELECT pg_advisory_unlock(1)");
    writing.join().unwrap();
    assert_eq!(cluster.on_every_node("SELECT count(*) FROM t"), "1");
}

#[test]
fn a_reader_does_not_finish_having_seen_a_commit_that_the_journal_lacks() {
    let cluster = Cluster::start();
    let (mut reader, mut writer) = (cluster.connect(), cluster.connect());
    writer.run("CREATE TABLE t (n int)");
    let sender = cluster.nodes[0].sql("SELECT active_pid FROM pg_replication_slots WHERE database = 'postgres'");
    let sender = nix::unistd::Pid::from_raw(sender.parse().unwrap());
    nix::sys::signal::kill(sender, Signal::SIGSTOP).unwrap();
    let (is_let_go, before) = (AtomicBool::new(false), cluster.metric("lockstep_fences_total"));
    std::thread::scope(|scope| {
        scope.spawn(|| writer.run("INSERT INTO t VALUES (1)"));
        until("the lead has committed", || cluster.nodes[0].sql("SELECT count(*) FROM t") == "1");
        let reading = scope.spawn(|| (reader.run("SELECT count(*) FROM t"), is_let_go.load(Ordering::SeqCst)));
        until("the reader has asked for a fence", || {
            cluster.metric("lockstep_fences_total") > before || reading.is_finished()
        });
        is_let_go.store(true, Ordering::SeqCst);
        nix::sys::signal::kill(sender, Signal::SIGCONT).unwrap();
        assert_eq!(reading.join().unwrap(), ("1".into(), true));
    });
}

#[test]
fn killing_the_proxy_under_load_loses_nothing_and_doubles_nothing() {
    let mut cluster = Cluster::start();
    cluster.sql("CREATE TABLE t (id serial, writer int, n int)");
    let mut acknowledged = Vec::new();
    for round in 0..4 {
        let writers: Vec<_> = (round * 4..round * 4 + 4)
            .map(|writer| {
                let mut session = cluster.connect();
                std::thread::spawn(move || {
                    (
                        writer,
                        (0..)
                            .take_while(|n| {
                                session.attempt(&format!("INSERT INTO t (writer, n) VALUES ({writer}, {n})")).is_ok()
                            })
                            .count(),
                    )
                })
            })
            .collect();
        let before = cluster.metric("lockstep_commits_total");
        until("they have written", || cluster.metric("lockstep_commits_total") > before + 100.0);
        cluster.stop_proxy(Signal::SIGKILL);
        acknowledged.extend(writers.into_iter().map(|writer| writer.join().unwrap()));
        cluster.serve();
    }
    cluster.sql("INSERT INTO t DEFAULT VALUES");
    for (writer, count) in acknowledged {
        assert_eq!(
            cluster.on_every_node(&format!("SELECT count(*) FROM t WHERE writer = {writer} AND n < {count}")),
            count.to_string()
        );
    }
    cluster.assert_in_lockstep();
}

#[test]
fn the_slots_keep_moving_in_databases_that_nobody_uses() {
    let cluster = Cluster::start();
    let written = cluster.sql("CREATE TABLE t AS SELECT generate_series(1, 1000); SELECT pg_current_wal_lsn()");
    until("every slot has passed it", || {
        cluster.nodes[0]
            .sql(&format!("SELECT count(*) FROM pg_replication_slots WHERE confirmed_flush_lsn > '{written}'"))
            == "2"
    });
}
