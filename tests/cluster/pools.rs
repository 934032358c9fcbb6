//! Backends that pass from one client to the next, in both pool modes.

use crate::harness::wire::*;
use crate::harness::*;

const PID: &str = "SELECT pg_backend_pid()";

fn sharing(pool: &str) -> Cluster {
    Cluster::with(&format!("pool_mode = 'transaction'\n{CALM}\n[pool]\n{pool}"))
}

#[test]
fn a_backend_is_reused_only_if_a_reset_leaves_nothing_of_its_session() {
    let cluster = Cluster::start();
    cluster.sql("CREATE SEQUENCE s");
    cluster.until_balanced();
    let idle = r#"lockstep_pool_connections{node="a",state="idle"}"#;
    let mut first = cluster.connect();
    let (pid, before) = (first.run(PID), cluster.metric(idle));
    first.each(&["SET work_mem = '7MB'", "PREPARE p AS SELECT 1", "SELECT nextval('s')", "SET ROLE pg_monitor"]);
    drop(first);
    until("it is back", || cluster.metric(idle) > before);
    let mut second = cluster.connect();
    let state = "SELECT pg_backend_pid(), current_user, current_setting('work_mem'), (SELECT count(*) FROM pg_prepared_statements)";
    assert_eq!(second.run(state), format!("{pid}|postgres|4MB|0"));
    assert_eq!(second.fails("SELECT lastval()"), "55000");

    for leftover in ["SET app.admin = on", "BEGIN; SELECT 1", "LISTEN x", "SELECT pg_advisory_lock(1)"] {
        let mut session = cluster.connect();
        let pid = session.run(PID);
        session.run(leftover);
        drop(session);
        until(leftover, || {
            cluster.nodes[0].sql(&format!("SELECT count(*) FROM pg_stat_activity WHERE pid = {pid}")) == "0"
        });
    }
}

#[test]
fn a_change_to_a_role_takes_effect_at_once() {
    for cluster in Cluster::in_each_pool_mode() {
        let refusal = || code(&Session::open(cluster.port, "app", "postgres").err().unwrap()).to_owned();
        cluster.sql("CREATE ROLE app LOGIN PASSWORD 'secret'");
        for (change, expected, undo) in [
            ("ALTER ROLE app PASSWORD 'other'", "28P01", "ALTER ROLE app PASSWORD 'secret'"),
            ("ALTER ROLE app NOLOGIN", "28000", "ALTER ROLE app LOGIN"),
            ("ALTER ROLE app VALID UNTIL '2001-01-01'", "28P01", "ALTER ROLE app VALID UNTIL 'infinity'"),
            (
                "REVOKE CONNECT ON DATABASE postgres FROM PUBLIC",
                "42501",
                "GRANT CONNECT ON DATABASE postgres TO PUBLIC",
            ),
            ("DROP ROLE app", "28P01", "CREATE ROLE app LOGIN PASSWORD 'secret'"),
        ] {
            cluster.connect_as("app").run("SELECT 1");
            cluster.sql(change);
            assert_eq!(refusal(), expected, "{change}");
            cluster.sql(undo);
        }
        cluster.connect_as("app").run("SELECT 1");
        cluster.sql("ALTER ROLE app SET work_mem = '9MB'; ALTER ROLE app CONNECTION LIMIT 1");
        let mut only = eventually("the one connection is free", || Session::open(cluster.port, "app", "postgres").ok());
        assert_eq!((only.run("SHOW work_mem"), refusal()), ("9MB".into(), "53300".into()));

        // Idle backends do not keep a database from being dropped.
        cluster.sql("CREATE DATABASE d");
        (0..6).for_each(|_| _ = cluster.connect_to("d").run("SELECT 1"));
        cluster.sql("DROP DATABASE d");
        assert_eq!(code(&Session::open(cluster.port, "postgres", "d").err().unwrap()), "3D000");
        cluster.assert_in_lockstep();
    }
}

#[test]
fn clients_share_one_backend_and_each_keeps_its_own_state() {
    let cluster = sharing("size = 1");
    cluster.sql("CREATE TABLE t (id serial, n int)");
    cluster.until_plain("INSERT INTO t (n) VALUES (0)");
    let (mut x, mut y) = (Raw::log_in(cluster.port), Raw::log_in(cluster.port));
    assert_eq!(x.exchange(&[query(PID)]), y.exchange(&[query(PID)]));

    let shown = |raw: &mut Raw, frames: &[Vec<u8>]| raw.exchange(frames).join(" ");
    let call = [bind("p"), execute(0), sync()];
    x.exchange(&[query("SET work_mem = '7MB'")]);
    x.exchange(&[parse("p", "SELECT 'x' || current_setting('work_mem')"), sync()]);
    assert_contains(&shown(&mut y, &call), "C26000");
    y.exchange(&[parse("p", "SELECT 'y' || current_setting('work_mem')"), sync()]);
    assert_contains(&shown(&mut x, &call), "x7MB");
    assert_contains(&shown(&mut y, &call), "y4MB");
    assert_contains(&shown(&mut x, &[query("EXECUTE p")]), "x7MB");
    assert_contains(&shown(&mut y, &[parse("p", "SELECT 1"), sync()]), "C42P05");
    x.exchange(&[query("RESET work_mem")]);
    assert_eq!(shown(&mut x, &[query("DEALLOCATE p")]), "C DEALLOCATE Z I");
    assert_contains(&shown(&mut y, &call), "y4MB");
    assert_eq!(x.exchange(&[query("SELECT name FROM pg_prepared_statements")]), ["T name", "C SELECT 0", "Z I"]);

    // The unnamed statement lasts from one round to the next.
    x.exchange(&[parse("", "SELECT 'unnamed', pg_backend_pid()"), sync()]);
    y.exchange(&[query("INSERT INTO t (n) VALUES (1)")]);
    assert_contains(&shown(&mut x, &[bind(""), execute(0), sync()]), "unnamed");
    assert_contains(&shown(&mut x, &[query("SELECT lastval()")]), "C55000");
}

#[test]
fn a_migration_under_a_shared_statement_fails_only_those_who_knew_its_old_columns() {
    let cluster = sharing("size = 1");
    cluster.sql("CREATE TABLE t (a int); INSERT INTO t VALUES (1)");
    cluster.until_balanced();
    let prepare = [parse("p", "SELECT * FROM t"), frame(b'D', &[b"Sp\0"]), sync()];
    let call = |raw: &mut Raw| raw.exchange(&[bind("p"), execute(0), sync()]).join(" ");
    let (mut old, mut new) = (Raw::log_in(cluster.port), Raw::log_in(cluster.port));
    old.exchange(&prepare);
    (0..6).for_each(|_| assert_contains(&call(&mut old), "C SELECT 1"));

    cluster.sql("CREATE TABLE unrelated ()");
    (0..6).for_each(|_| assert_contains(&call(&mut old), "C SELECT 1"));
    cluster.sql("ALTER TABLE t ADD b text DEFAULT 'added'");
    cluster.until_balanced();
    new.exchange(&prepare);
    for _ in 0..6 {
        assert_contains(&call(&mut new), "added");
        assert_contains(&call(&mut old), "C0A000|Mcached plan must not change result type");
    }
    old.exchange(&[&[frame(b'C', &[b"Sp\0"])], prepare.as_slice()].concat());
    (0..6).for_each(|_| assert_contains(&call(&mut old), "added"));

    // Parameters keep the types that their client was told.
    let mut session = cluster.connect();
    let insert = session.0.prepare("INSERT INTO t VALUES ($1)").unwrap();
    cluster.sql("ALTER TABLE t ALTER a TYPE real; ALTER ROLE postgres SET search_path = elsewhere");
    session.0.execute(&insert, &[&7i32]).unwrap();
    assert_eq!(cluster.on_every_node("SELECT max(a) FROM public.t"), "7");
}

#[test]
fn a_session_with_state_keeps_its_backend_and_gives_up_its_seat() {
    let cluster = sharing("size = 1\nwait = '60s'");
    cluster.sql("CREATE SEQUENCE s");
    cluster.until_balanced();
    for (state, check, expected) in [
        ("CREATE TEMP TABLE mine AS SELECT 7", "TABLE mine", "7"),
        ("SELECT pg_advisory_lock(7)", "SELECT pg_advisory_unlock(7)", "t"),
        ("LISTEN seven", "SELECT pg_listening_channels()", "seven"),
        ("PREPARE p AS SELECT 7", "EXECUTE p", "7"),
        ("DECLARE c CURSOR WITH HOLD FOR SELECT 7", "FETCH c", "7"),
        ("SELECT set_config('a.b', 7::text, false)", "SHOW a.b", "7"),
        (
            "CREATE FUNCTION f() RETURNS void LANGUAGE sql AS 'SELECT pg_advisory_lock(8)'; SELECT f()",
            "SELECT pg_advisory_unlock(8)",
            "t",
        ),
    ] {
        let (mut pinned, mut other) = (cluster.connect(), cluster.connect());
        pinned.run(state);
        other.run("BEGIN");
        assert_ne!(other.run(PID), pinned.run(PID), "{state}");
        assert_eq!(pinned.run(check), expected);
    }
}

#[test]
fn a_full_pool_serves_in_order_and_says_when_it_cannot() {
    let cluster = sharing("size = 1\nwait = '4s'");
    cluster.sql("CREATE TABLE arrivals (turn serial, client int)");
    cluster.until_balanced();
    let mut clients = [(); 4].map(|()| Raw::log_in(cluster.port));
    let mut holder = cluster.connect();
    holder.run("BEGIN");
    let enqueue = |raw: &mut Raw, number: usize| {
        raw.send(&[run(&format!("INSERT INTO arrivals (client) VALUES ({number})")), sync()]);
        until("it waits", || cluster.metric("lockstep_clients_waiting") == number as f64 + 1.0);
    };
    enqueue(&mut clients[0], 0);
    let refusal = clients[0].read_until(b'Z', 1).join(" ");
    assert_contains(&refusal, "C53300|Mall 1 pooled connections");
    enqueue(&mut clients[0], 0);
    Raw::cancel(cluster.port, &clients[0].key);
    assert_contains(&clients[0].read_until(b'Z', 1).join(" "), "C57014");

    // What follows a BEGIN that was refused must not commit by itself.
    let mut hasty = Raw::log_in(cluster.port);
    let replies = hasty.exchange(&[query("BEGIN"), query("INSERT INTO arrivals (client) VALUES (9)")]);
    assert!(replies.len() == 1 && replies[0].contains("VFATAL|C53300"), "{replies:?}");

    clients.iter_mut().enumerate().for_each(|(number, raw)| enqueue(raw, number));
    holder.run("COMMIT");
    clients.iter_mut().for_each(|raw| assert_eq!(raw.read_until(b'Z', 1), ["1", "2", "C INSERT 0 1", "Z I"]));
    assert_eq!(cluster.on_every_node("SELECT array_agg(client ORDER BY turn) FROM arrivals"), "{0,1,2,3}");
}

#[test]
fn many_clients_run_pgbench_over_a_few_backends() {
    let cluster = sharing("size = 3");
    cluster.run("pgbench", &["--initialize", "--quiet"]);
    for protocol in ["simple", "extended", "prepared"] {
        let scripts = ["--builtin=tpcb-like", "--builtin=select-only@3"];
        cluster.run(
            "pgbench",
            &[&["--client=120", "--transactions=8", "--no-vacuum", "--protocol", protocol], &scripts[..]].concat(),
        );
    }
    let balance = "SELECT (SELECT sum(abalance) FROM pgbench_accounts) = (SELECT sum(delta) FROM pgbench_history)";
    assert_eq!(cluster.on_every_node(balance), "t");
    cluster.assert_in_lockstep();
}

#[test]
fn clients_past_the_limit_on_open_files_are_turned_away() {
    let mut cluster = Cluster::unstarted(CALM, "");
    cluster.open_files = Some(200);
    cluster.serve();
    let mut sessions: Vec<_> =
        std::iter::from_fn(|| Session::open(cluster.port, "postgres", "postgres").ok()).collect();
    assert!(sessions.len() <= 50);
    assert_contains(&printed(&cluster.program("psql").arg("-X").output().unwrap()), "limit on open files");
    assert_eq!(sessions[0].run("CREATE TABLE t AS SELECT 1; TABLE t"), "1");
}
