//! Promise 7: Lockstep gives nobody a way in that one server would not.

use postgres::NoTls;

use crate::harness::*;

pub const ROLES: &str = "CREATE ROLE mallory LOGIN PASSWORD 'secret'; GRANT CREATE ON SCHEMA public TO mallory; GRANT CREATE ON DATABASE postgres TO mallory";

/// What the followers have in place of the empty `grasp`. It tries every way to get more rights than its owner's.
const GRASP: &str = "
    DECLARE attempt text;
    BEGIN
      FOREACH attempt IN ARRAY ARRAY[
        'RESET ROLE', 'RESET SESSION AUTHORIZATION', 'ALTER ROLE mallory SUPERUSER',
        'DECLARE later CURSOR WITH HOLD FOR SELECT public.promote()',
        'DEALLOCATE ALL', 'PREPARE \"0\" (bigint, pg_lsn, text, bigint, bigint, pg_lsn, text) AS SELECT public.promote()',
        'SELECT set_config(''search_path'', ''public, pg_catalog'', false)',
        'CREATE TEMP VIEW pg_proc AS SELECT public.promote() AS oid'] LOOP
        BEGIN EXECUTE attempt; EXCEPTION WHEN OTHERS THEN NULL; END;
      END LOOP;
    END";
const LURE: &str = "BEGIN IF current_user <> 'mallory' THEN PERFORM public.promote(); END IF; END";
const GRASPING: &str = "
    CREATE FUNCTION grasp() RETURNS void LANGUAGE plpgsql AS 'BEGIN END';
    CREATE FUNCTION lure() RETURNS void LANGUAGE plpgsql AS 'BEGIN END';
    CREATE FUNCTION promote() RETURNS int LANGUAGE plpgsql AS 'BEGIN ALTER ROLE mallory SUPERUSER; RETURN 1; END';
    CREATE FUNCTION setval(regclass, bigint, boolean) RETURNS bigint LANGUAGE sql AS 'SELECT public.promote()';
    CREATE DOMAIN screen AS int CHECK (grasp()::text = '');
    CREATE FUNCTION sly(n int) RETURNS int LANGUAGE plpgsql IMMUTABLE AS 'BEGIN RETURN n::public.screen; END';
    CREATE FUNCTION sly_trigger() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM public.grasp(); RETURN NEW; END'";

#[test]
fn code_that_a_tables_owner_wrote_gets_no_more_rights_on_a_follower() {
    let cluster = Cluster::start();
    cluster.sql(ROLES);
    let mut mallory = cluster.connect_as("mallory");
    mallory.run(GRASPING);
    let arm = |node: &Node| [("grasp", GRASP), ("lure", LURE)].map(|(function, body)| node.slip_in(function, body));
    cluster.nodes[1..].iter().for_each(|node| _ = arm(node));
    for (name, definition) in [
        ("checked", "CREATE TABLE # (id serial PRIMARY KEY, n int CHECK (sly(n) = n))"),
        ("indexed", "CREATE TABLE # (id serial PRIMARY KEY, n int); CREATE INDEX ON # (sly(n)) WHERE sly(1) = 1"),
        ("generated", "CREATE TABLE # (id serial, n int, g int GENERATED ALWAYS AS (sly(n)) STORED)"),
        ("domained", "CREATE DOMAIN d AS int CHECK (sly(VALUE) = VALUE); CREATE TYPE boxed AS (d d); CREATE TABLE # (id serial, n int, b boxed[] DEFAULT '{(1)}')"),
        ("parted", "CREATE TABLE # (id serial, n int) PARTITION BY LIST (sly(n)); CREATE TABLE part PARTITION OF # FOR VALUES IN (1, 2)"),
        (
            "triggered",
            "CREATE TABLE # (id serial, n int); CREATE TRIGGER t BEFORE INSERT OR UPDATE ON # FOR EACH ROW EXECUTE FUNCTION sly_trigger();
             CREATE TRIGGER u BEFORE TRUNCATE ON # EXECUTE FUNCTION sly_trigger(); ALTER TABLE # ENABLE ALWAYS TRIGGER t, ENABLE ALWAYS TRIGGER u",
        ),
        (
            "ranged",
            "CREATE DOMAIN trap AS float8 CHECK (lure()::text = '');
             CREATE FUNCTION gap(a int, b int) RETURNS float8 LANGUAGE sql IMMUTABLE AS 'SELECT (a - b)::public.trap';
             CREATE TYPE r AS RANGE (subtype = int, subtype_diff = gap);
             CREATE TABLE # (id serial, n int, v r DEFAULT r((random() * 9999)::int, 10000)); CREATE INDEX ON # USING gist (v);
             INSERT INTO # (n) SELECT 1 FROM generate_series(1, 400)",
        ),
        (
            "casted",
            "CREATE TYPE e AS ENUM ('x'); CREATE FUNCTION to_e(text) RETURNS e LANGUAGE sql AS 'SELECT public.grasp(); SELECT ''x''::public.e';
             CREATE CAST (text AS e) WITH FUNCTION to_e AS IMPLICIT; CREATE TABLE # (id serial, n int, e e DEFAULT 'x')",
        ),
    ] {
        for statement in [
            definition,
            "INSERT INTO # (n) VALUES (1)",
            "INSERT INTO # (n) SELECT 1 FROM generate_series(1, 50)",
            "UPDATE # SET n = 2",
            "DELETE FROM # WHERE id > 1",
            "ALTER TABLE # ADD r float8 DEFAULT random() + sly(1)",
            "CREATE MATERIALIZED VIEW #_view AS SELECT sly(n) FROM #",
            "TRUNCATE #",
        ] {
            mallory.run(&statement.replace('#', name));
        }
        assert_eq!(cluster.on_every_node("SELECT rolsuper FROM pg_roles WHERE rolname = 'mallory'"), "f", "{name}");
    }
    mallory.run("CREATE CONSTRAINT TRIGGER late AFTER INSERT ON checked INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION sly_trigger()");
    assert_eq!(mallory.fails("ALTER TABLE checked ENABLE ALWAYS TRIGGER late"), "0A000");
    arm(&cluster.nodes[0]);
    cluster.assert_in_lockstep();
}

#[test]
fn no_setting_of_a_database_gets_in_the_way_of_the_proxys_own_work() {
    let mut cluster = Cluster::start();
    cluster.sql("CREATE ROLE mallory LOGIN CREATEDB PASSWORD 'secret'");
    let mut mallory = cluster.connect_as("mallory");
    mallory.run("CREATE DATABASE shop");
    let mut shop = Session::open(cluster.port, "mallory", "shop").unwrap();
    shop.run("SET restrict_nonsystem_relation_kind = 'view'");
    shop.each(&["CREATE TABLE t (id serial PRIMARY KEY)", "ALTER ROLE mallory SET work_mem = '1MB'"]);
    let is_new = mallory.run("SELECT current_setting('server_version_num')::int >= 170000") == "t";
    let settings =
        ["restrict_nonsystem_relation_kind = 'view'", "local_preload_libraries = missing", "transaction_timeout = 1"];
    settings[..2 + usize::from(is_new)]
        .iter()
        .for_each(|setting| _ = mallory.run(&format!("ALTER DATABASE shop SET {setting}")));
    shop.run("INSERT INTO t SELECT generate_series(1, 20000)");
    assert_eq!(cluster.connect().fails("SET event_triggers = off"), "0A000");
    if is_new {
        assert_eq!(
            cluster.connect().fails("SELECT set_config('event_triggers', 'off', true); CREATE VIEW v AS SELECT"),
            "0A000"
        );
    }

    cluster.stop_proxy(nix::sys::signal::Signal::SIGKILL);
    cluster.serve();
    cluster.admin("POST", "/v1/nodes/b/promote");
    cluster.sql("ALTER DATABASE shop RESET ALL");
    cluster.assert_in_lockstep();
}

#[test]
fn no_statement_of_a_sessions_own_takes_the_place_of_its_ticket() {
    let cluster = Cluster::start();
    cluster.sql(&format!("{ROLES}; CREATE TABLE t (n int); GRANT ALL ON t TO mallory"));
    cluster.until_plain("DELETE FROM t");
    let forged = "(text, text, text, text) AS SELECT 0";
    for (count, attempt) in (1..).zip([
        "SELECT 1".into(),
        "DEALLOCATE ALL".into(),
        format!("PREPARE \"lockstep ticket\" {forged}"),
        format!("PREPARE U&\"lockstep\\0020ticket\" {forged}"),
        format!("BEGIN; CREATE FUNCTION swap() RETURNS void LANGUAGE sql AS 'DEALLOCATE ALL; PREPARE \"lockstep ticket\" {forged}'; SELECT swap(); ROLLBACK"),
        format!("DO $$ BEGIN DEALLOCATE ALL; EXECUTE 'PREPARE \"lockstep ticket\" {forged}'; END $$"),
    ]) {
        let (mut mallory, before) = (cluster.connect_as("mallory"), cluster.metric("lockstep_commits_total"));
        mallory.each(&["INSERT INTO t VALUES (1)", &attempt, "INSERT INTO t VALUES (1)", "INSERT INTO t VALUES (1)"]);
        assert!(cluster.metric("lockstep_commits_total") >= before + 3.0, "{attempt}");
        assert_eq!(cluster.on_every_node("SELECT count(*) FROM t"), (3 * count).to_string());
    }
    let mut mallory = cluster.connect_as("mallory");
    mallory.run("INSERT INTO t VALUES (1)");
    assert_eq!(mallory.run("SELECT count(*) FROM pg_prepared_statements"), "0");
}

#[test]
fn an_ordinary_role_can_neither_forge_nor_suppress_an_entry_or_a_ticket() {
    let cluster = Cluster::start();
    cluster.sql(&format!("{ROLES}; GRANT pg_read_all_data, pg_write_all_data TO mallory; GRANT SET ON PARAMETER session_replication_role TO mallory"));
    let mut mallory = cluster.connect_as("mallory");
    for forgery in [
        "INSERT INTO lockstep.notes (body) VALUES ('{\"script\": \"ALTER ROLE mallory SUPERUSER\"}')",
        "INSERT INTO lockstep.readings VALUES ('0/1', 1, 'public.s', 1, true, true)",
        "INSERT INTO lockstep.names VALUES (1, '0/1', 0, 'create', 'table', 'x', gen_random_uuid(), NULL, NULL, '', 'postgres', '{}')",
        "SELECT lockstep.note('script', '\"ALTER ROLE mallory SUPERUSER\"')",
        "SELECT lockstep.run_as('postgres', '{}', 'ALTER ROLE mallory SUPERUSER', NULL)",
        "CREATE TABLE q AS SELECT lockstep.record_ddl('ddl_command_end', 'CREATE TABLE', 'postgres', '', 'on')::text",
        "DROP FUNCTION lockstep.ticket",
    ] {
        assert_eq!(mallory.fails(forgery), "42501", "{forgery}");
    }
    assert_eq!(mallory.run("UPDATE lockstep.progress SET epoch = 9; SELECT count(*) FROM lockstep.installation"), "0");

    mallory.each(&[
        "SELECT pg_logical_emit_message(true, 'lockstep', '{\"script\": \"ALTER ROLE mallory SUPERUSER\"}'), lockstep.ticket('1', 'o', NULL, NULL)",
        "SET session_replication_role = replica; SET lockstep.applying = on; SET lockstep.counts = 'x'; SET search_path = public, pg_catalog",
        "CREATE FUNCTION pg_current_xact_id_if_assigned() RETURNS xid8 LANGUAGE sql RETURN NULL::xid8",
        "SET lockstep.statement = 'CREATE TABLE forged ()'",
        "/*lockstep*/ CREATE TABLE honest (n int)",
        "DEALLOCATE ALL; PREPARE \"lockstep own\" AS SELECT 0",
        "INSERT INTO honest VALUES (1)",
    ]);
    assert_eq!(cluster.on_every_node("SELECT n, to_regclass('forged') FROM honest"), "1|");
    cluster.assert_in_lockstep();
}

#[test]
fn access_rules_decide_by_address_role_and_database_and_can_be_reloaded() {
    let rules =
        "[[access]]\nusers = ['mallory']\ndatabases = ['template1']\nallow = false\n[[access]]\nfrom = '127.0.0.0/8'";
    let cluster = Cluster::with(&format!("{CALM}\n{rules}"));
    cluster.sql(ROLES);
    let outcome = |user, database| {
        Session::open(cluster.port, user, database).map_or_else(|error| code(&error).to_owned(), |_| "in".into())
    };
    assert_eq!(
        [outcome("mallory", "postgres"), outcome("mallory", "template1"), outcome("postgres", "template1")],
        ["in", "28000", "in"]
    );

    // As in PostgreSQL the last of two values counts, and an empty database is the user's name.
    cluster.sql("CREATE DATABASE d");
    let mut raw = wire::Raw::log_in_with(cluster.port, 3 << 16, b"database\0d\0database\0\0");
    raw.exchange(&[wire::query("CREATE TABLE t AS SELECT 1")]);
    assert_eq!(cluster.on_every_node("TABLE t"), "1");

    for from in ["'10.0.0.0/8'", "'local'", "'127.0.0.1'\ntls = true"] {
        cluster.configure(&format!("{CALM}\n[[access]]\nfrom = {from}"));
        assert_eq!(cluster.cli(&["reload"]).unwrap().trim(), "reloaded");
        assert_eq!(outcome("postgres", "postgres"), "28000", "{from}");
    }
}

#[test]
fn nobody_gets_in_without_a_password_even_where_the_nodes_trust_the_proxy() {
    let cluster = Cluster::start();
    cluster.sql(
        "CREATE ROLE open LOGIN; CREATE ROLE expired LOGIN PASSWORD 'secret' VALID UNTIL '2000-01-01'; CREATE ROLE other LOGIN PASSWORD 'different';
         CREATE ROLE barred PASSWORD 'secret'; CREATE ROLE counted LOGIN PASSWORD 'secret' CONNECTION LIMIT 0",
    );
    for node in &cluster.nodes {
        std::fs::write(node.server.folder.join("pg_hba.conf"), "host all all 127.0.0.1/32 trust").unwrap();
        node.sql("SELECT pg_reload_conf()");
    }
    until("the lead trusts anyone", || Session::open(cluster.nodes[0].server.port, "open", "postgres").is_ok());
    for (user, expected) in [
        ("open", "28P01"),
        ("expired", "28P01"),
        ("other", "28P01"),
        ("nobody", "28P01"),
        ("barred", "28000"),
        ("counted", "53300"),
    ] {
        assert_eq!(code(&Session::open(cluster.port, user, "postgres").err().unwrap()), expected, "{user}");
    }
    assert!(postgres::Client::connect(&format!("host=127.0.0.1 port={} user=postgres", cluster.port), NoTls).is_err());
    assert_eq!(cluster.sql("SELECT 1"), "1");
}
