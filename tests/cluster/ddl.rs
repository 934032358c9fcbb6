//! DDL, wherever it runs, and the name log that it leaves.

use serde_json::Value;

use crate::harness::*;

/// Runs each statement as a Query of its own, and checks that the nodes end identical.
fn replicates(statements: &[&str]) -> Cluster {
    let cluster = Cluster::start();
    cluster.connect().each(statements);
    cluster.assert_in_lockstep();
    cluster
}

#[test]
fn ddl_is_found_in_strings_blocks_functions_and_savepoints() {
    let cluster = replicates(&[
        "CREATE SCHEMA app; SET search_path = app; CREATE TABLE a (id int); INSERT INTO a VALUES (1); ALTER TABLE a ADD b int DEFAULT 2; INSERT INTO a VALUES (3)",
        "BEGIN; CREATE TABLE m1 (); SAVEPOINT s; CREATE TABLE m2 (); ROLLBACK TO s; CREATE TABLE m3 (); COMMIT",
        "DO $$ BEGIN FOR n IN 1..2 LOOP
           EXECUTE 'CREATE TEMP TABLE IF NOT EXISTS scratch (); GRANT CONNECT ON DATABASE postgres TO PUBLIC; DROP TABLE IF EXISTS e; CREATE TABLE e (n int)';
           INSERT INTO e VALUES (n);
           BEGIN EXECUTE 'CREATE TABLE lost (); SELECT 1/0'; EXCEPTION WHEN division_by_zero THEN NULL; END;
         END LOOP; END $$",
        "DO $$ BEGIN COMMENT ON TABLE a IS 'x\"\nPL/pgSQL function f() line 1'; END $$",
        "CREATE FUNCTION two() RETURNS void LANGUAGE sql AS 'CREATE TABLE f1 (); CREATE TABLE f2 ()'",
        "DO 'BEGIN PERFORM two(); END'",
        "DO $$ DECLARE v int := 7; BEGIN CREATE TABLE from_variable AS SELECT v, random() r; END $$",
        "CREATE FUNCTION at_commit() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN CREATE TABLE made_at_commit (); RETURN NULL; END'",
        "CREATE CONSTRAINT TRIGGER late AFTER INSERT ON a INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION at_commit()",
        "INSERT INTO a VALUES (4)",
        "SET session_replication_role = replica; CREATE TABLE as_replica AS SELECT 1; RESET session_replication_role",
        "/*lockstep*/ CREATE TABLE prefixed ()",
    ]);
    let tables = cluster
        .on_every_node("SELECT string_agg(tablename, ' ' ORDER BY tablename) FROM pg_tables WHERE schemaname = 'app'");
    assert_eq!(tables, "a as_replica e f1 f2 from_variable m1 m3 made_at_commit prefixed");
}

#[test]
fn tables_made_by_queries_hold_the_leads_rows() {
    replicates(&[
        "CREATE TABLE log (n int); CREATE TEMP TABLE scratch AS SELECT random() r, 'x'::varchar(3) COLLATE \"POSIX\" v FROM generate_series(1, 50)",
        "CREATE TABLE a WITH (fillfactor = 70) AS WITH w AS (INSERT INTO log VALUES (1) RETURNING n) SELECT * FROM scratch, w",
        "SELECT now() INTO b",
        "PREPARE p AS SELECT gen_random_uuid(); CREATE TABLE c AS EXECUTE p",
        "BEGIN; EXPLAIN ANALYZE CREATE TABLE d AS SELECT random(); ALTER TABLE d ADD e int; UPDATE d SET e = 1; COMMIT",
        "CREATE ROLE ann; GRANT CREATE ON SCHEMA public TO ann; SET ROLE ann; EXPLAIN ANALYZE CREATE MATERIALIZED VIEW hers AS SELECT 1; RESET ROLE",
        "EXPLAIN ANALYZE CREATE MATERIALIZED VIEW m AS TABLE log; EXPLAIN ANALYZE CREATE UNLOGGED TABLE quiet AS SELECT 1",
        "CREATE UNLOGGED TABLE u AS SELECT 1 n; ALTER TABLE u SET LOGGED; ALTER TABLE a SET UNLOGGED",
        "CREATE TABLE like_scratch (LIKE scratch); GRANT SELECT ON scratch, log TO PUBLIC; DROP TABLE scratch, b",
    ]);
}

#[test]
fn new_columns_and_rewrites_end_with_the_leads_values() {
    let cluster = replicates(&[
        "CREATE TABLE t (id int PRIMARY KEY, note text); INSERT INTO t SELECT g, E'a\\tb\\\\' || repeat('é', g) FROM generate_series(1, 2000) g",
        "CREATE TABLE child (id int REFERENCES t); INSERT INTO child VALUES (1), (1)",
        "ALTER TABLE t ADD made timestamptz DEFAULT now(), ADD who text DEFAULT session_user",
        "ALTER TABLE child ADD made timestamptz NOT NULL DEFAULT 'now'; DELETE FROM child WHERE ctid = '(0,1)'",
        "ALTER TABLE t ADD token uuid UNIQUE DEFAULT gen_random_uuid(), ADD n serial, ADD i int GENERATED ALWAYS AS IDENTITY",
        "ALTER TABLE t ADD CHECK (id < 0) NOT VALID; ALTER TABLE t ALTER id TYPE bigint, ALTER note TYPE text USING note || random()",
        "SET app.tenant = 'x'; ALTER TABLE child ADD tenant text DEFAULT current_setting('app.tenant')",
        "CREATE FUNCTION tenant() RETURNS text LANGUAGE plpgsql STABLE AS 'BEGIN RETURN current_setting(''app.tenant''); END'",
        "ALTER TABLE child ADD again text NOT NULL DEFAULT tenant()",
        "CREATE FUNCTION logged() RETURNS int LANGUAGE sql AS 'INSERT INTO child (id) VALUES (2) RETURNING id'",
        "CREATE TABLE p (k int) PARTITION BY HASH (k); CREATE TABLE p0 PARTITION OF p FOR VALUES WITH (MODULUS 1, REMAINDER 0); INSERT INTO p VALUES (1), (2)",
        "ALTER TABLE p ADD r float8 DEFAULT random() + logged()",
        "SET TimeZone = 'Asia/Tokyo'; SET DateStyle = 'SQL, DMY'; ALTER TABLE child ALTER made TYPE timestamp, ADD d date DEFAULT '01/02/2020'",
        "CREATE VIEW frozen AS SELECT 'now'::timestamptz",
    ]);
    assert_eq!(cluster.sql("SELECT count(*) FROM lockstep.names WHERE settings ? 'app.tenant'"), "0");
}

#[test]
fn partitions_and_the_concurrent_forms_replicate_even_when_they_fail() {
    let cluster = replicates(&[
        "CREATE TABLE p (at timestamptz, n serial) PARTITION BY RANGE (at)",
        "CREATE TABLE old PARTITION OF p FOR VALUES FROM (MINVALUE) TO ('2020-01-01'); CREATE TABLE recent PARTITION OF p FOR VALUES FROM ('2020-01-01') TO (now())",
        "CREATE TABLE rest PARTITION OF p FOR VALUES FROM ('2100-01-01') TO (MAXVALUE)",
        "INSERT INTO p VALUES ('2019-01-01'), ('2019-01-01'), ('2021-01-01'); UPDATE p SET at = '2101-01-01' WHERE n = 3",
        "CREATE INDEX CONCURRENTLY good ON old (n)",
        "REINDEX INDEX CONCURRENTLY good",
        "ALTER TABLE p DETACH PARTITION recent CONCURRENTLY",
        "DROP INDEX CONCURRENTLY good",
    ]);
    let (mut session, mut blocker) = (cluster.connect(), cluster.connect());
    let indexes = || {
        cluster.on_every_node(
            "SELECT pg_get_indexdef(indexrelid), indisvalid FROM pg_index WHERE indrelid = 'old'::regclass",
        )
    };
    assert_eq!(session.fails("CREATE UNIQUE INDEX CONCURRENTLY bad ON old (at)"), "23505");
    assert_eq!(indexes(), "CREATE UNIQUE INDEX bad ON public.old USING btree (at)|f");
    session.each(&["DELETE FROM old WHERE n = 1", "REINDEX INDEX bad"]);
    assert!(indexes().ends_with("|t"));

    blocker.run("BEGIN; SELECT FROM p");
    session.run("SET statement_timeout = 300");
    assert_eq!(session.fails("ALTER TABLE p DETACH PARTITION rest CONCURRENTLY"), "57014");
    assert_eq!(cluster.on_every_node("SELECT count(*) FROM pg_inherits WHERE inhdetachpending"), "1");
    blocker.run("COMMIT");
    session.each(&[
        "RESET statement_timeout",
        "ALTER TABLE p DETACH PARTITION rest FINALIZE",
        "TRUNCATE p RESTART IDENTITY",
    ]);
    cluster.assert_in_lockstep();
}

#[test]
fn duplicates_that_overtake_the_concurrent_drop_of_a_unique_index_fail_no_follower() {
    let cluster = replicates(&[
        "CREATE TABLE t (id serial PRIMARY KEY, n int); CREATE UNIQUE INDEX i ON t (n); INSERT INTO t (n) VALUES (1)",
    ]);
    let [mut dropper, mut first, mut second] = [(); 3].map(|()| cluster.connect());
    let index_is = |state: &str| {
        until("the drop waits", || {
            cluster.sql(&format!("SELECT {state} AND EXISTS (SELECT FROM pg_locks WHERE NOT granted) FROM pg_index WHERE indexrelid = 'i'::regclass")) == "t"
        })
    };
    first.run("BEGIN; LOCK t IN ACCESS SHARE MODE");
    let dropping = std::thread::spawn(move || dropper.run("DROP INDEX CONCURRENTLY i"));
    index_is("NOT indisvalid");
    second.run("BEGIN; LOCK t IN ACCESS SHARE MODE");
    first.run("COMMIT");
    index_is("NOT indisready");
    first.run("INSERT INTO t (n) VALUES (1)");
    second.run("COMMIT");
    dropping.join().unwrap();
    cluster.assert_in_lockstep();
}

#[test]
fn extensions_views_and_users_event_triggers_act_once() {
    let cluster = replicates(&[
        "CREATE TABLE seen (n serial, tag text, at timestamptz DEFAULT clock_timestamp())",
        "CREATE FUNCTION watch() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO public.seen (tag) VALUES (tg_tag); END'",
        "CREATE EVENT TRIGGER watch ON ddl_command_end EXECUTE FUNCTION watch()",
        "ALTER EVENT TRIGGER watch ENABLE ALWAYS",
        "CREATE EXTENSION citext; CREATE EXTENSION earthdistance CASCADE",
        "CREATE TABLE users (name citext PRIMARY KEY, n int); INSERT INTO users VALUES ('Ann', 1); UPDATE users SET n = 2 WHERE name = 'ANN'",
        "CREATE MATERIALIZED VIEW m AS SELECT * FROM users; CREATE UNIQUE INDEX ON m (name)",
        "INSERT INTO users VALUES ('Bob', 3)",
        "REFRESH MATERIALIZED VIEW CONCURRENTLY m",
        "CREATE TYPE mood AS ENUM ('a'); CREATE TABLE moods (m mood)",
        "ALTER TYPE mood ADD VALUE 'b'",
        "INSERT INTO moods VALUES ('b')",
        "CREATE FUNCTION f() RETURNS int LANGUAGE sql SET role = postgres SET work_mem FROM CURRENT RETURN 1",
        "ALTER EVENT TRIGGER watch RENAME TO watcher",
        "DROP EXTENSION earthdistance",
    ]);
    assert_eq!(cluster.on_every_node("SELECT count(*) FROM m"), "2");
    assert_eq!(
        cluster
            .on_every_node("SELECT count(*) FROM seen WHERE tag = 'ALTER TYPE' AND n > (SELECT max(n) - 4 FROM seen)"),
        "1"
    );
}

#[test]
fn a_table_stays_updatable_as_its_key_comes_and_goes() {
    let cluster = Cluster::start();
    let mut session = cluster.connect();
    session.run("CREATE DOMAIN id AS int; CREATE TABLE t (a id NOT NULL, b int NOT NULL, n int); INSERT INTO t VALUES (1, 1, 0)");
    for (change, identity) in [
        ("ALTER TABLE t ADD PRIMARY KEY (b)", "d"),
        ("ALTER TABLE t DROP CONSTRAINT t_pkey", "f"),
        ("CREATE UNIQUE INDEX i ON t (b); ALTER TABLE t REPLICA IDENTITY USING INDEX i", "i"),
        ("DROP INDEX i", "f"),
        ("ALTER TABLE t REPLICA IDENTITY DEFAULT, ADD PRIMARY KEY (a)", "d"),
        ("DROP DOMAIN id CASCADE", "f"),
        ("ALTER TABLE t REPLICA IDENTITY FULL; ALTER TABLE t ADD PRIMARY KEY (b)", "f"),
    ] {
        session.each(&[change, "UPDATE t SET n = n + 1"]);
        assert_eq!(
            cluster.on_every_node("SELECT relreplident FROM pg_class WHERE relname = 't'"),
            identity,
            "{change}"
        );
    }
    cluster.assert_in_lockstep();
}

#[test]
fn the_name_log_follows_an_object_through_its_life() {
    let cluster = replicates(&[
        "CREATE TABLE a (id serial PRIMARY KEY)",
        "ALTER TABLE a ADD b int",
        "ALTER TABLE a RENAME TO \"B\"",
        "BEGIN; DROP TABLE \"B\"; ROLLBACK",
        "TRUNCATE \"B\"",
        "CREATE SCHEMA s; ALTER TABLE \"B\" SET SCHEMA s",
        "DROP TABLE s.\"B\"",
    ]);
    let log = cluster.admin("GET", "/v1/names?database=postgres");
    let entries: Vec<&Value> = log.as_array().unwrap().iter().filter(|entry| entry["kind"] == "table").collect();
    let shown: Vec<String> = entries
        .iter()
        .map(|entry| ["operation", "name", "old_name"].map(|field| entry[field].as_str().unwrap_or("-")).join(" "))
        .collect();
    let expected = [
        "create public.a -",
        "update_config public.a -",
        "rename public.\"B\" public.a",
        "truncate public.\"B\" -",
        "rename s.\"B\" public.\"B\"",
        "remove s.\"B\" -",
    ];
    assert_eq!(shown, expected);
    assert_eq!(
        (&entries[0]["definition"], &entries[0]["role"]),
        (&"CREATE TABLE a (id serial PRIMARY KEY)".into(), &"postgres".into())
    );
    let ids: Vec<&Value> = entries.iter().map(|entry| &entry["id"]).collect();
    assert_eq!(ids, [ids[0], ids[0], ids[0], ids[3], ids[3], ids[3]]);
    assert!(ids[0] != ids[3] && entries[3]["old_id"] == *ids[0]);

    assert_eq!(cluster.cli(&["names", "--json"]).unwrap().lines().count(), 7);
    assert_contains(&cluster.cli(&["names"]).unwrap(), "update_config");
    assert_contains(&cluster.cli(&["names", "--node", "b", "--compare", "c"]).unwrap(), "equal");
    // Logging an entry a second time does nothing.
    cluster.nodes[2].sql("SELECT lockstep.log_name(epoch, lsn, ordinal, to_jsonb(n)) FROM lockstep.names n");
    assert_contains(&cluster.cli(&["names", "--compare", "c"]).unwrap(), "equal");
    cluster.nodes[2].sql("DELETE FROM lockstep.names WHERE operation = 'truncate'");
    assert_contains(&cluster.cli(&["names", "--compare", "c"]).unwrap_err(), "differ");
}

#[test]
fn what_cannot_be_replicated_is_refused_with_a_hint_and_changes_nothing() {
    let cluster = replicates(&["CREATE TABLE t (n int)", "CREATE DATABASE other"]);
    let before = cluster.nodes[0].dump();
    for statement in [
        "BEGIN; INSERT INTO t VALUES (1); PREPARE TRANSACTION 'x'",
        "ALTER SYSTEM SET work_mem = '9MB'",
        "CREATE TABLESPACE s LOCATION '/nowhere'",
        "CREATE SUBSCRIPTION s CONNECTION '' PUBLICATION p WITH (connect = false)",
        "ALTER TABLE t ADD CHECK (n::text = current_setting('app.tenant'))",
        "ALTER TABLE t ADD d date CHECK (d > 'today')",
        "UPDATE pg_class SET relname = 'u' WHERE relname = 't'",
        "ALTER DATABASE other ALLOW_CONNECTIONS false",
        "BEGIN; ALTER DATABASE other RENAME TO another",
        "CREATE DATABASE raw ENCODING 'SQL_ASCII' TEMPLATE template0",
        "CREATE DATABASE home TEMPLATE postgres",
        "CREATE TEMP SEQUENCE s; ALTER TABLE t ALTER n SET DEFAULT nextval('s')",
        "CREATE TABLE stats AS SELECT stxdndistinct FROM pg_statistic_ext_data",
        "ALTER PUBLICATION lockstep SET (publish = 'insert')",
        "ALTER EVENT TRIGGER \"!lockstep_end\" DISABLE",
        "DROP EXTENSION plpgsql CASCADE",
    ] {
        let error = cluster.connect().attempt(statement).expect_err(statement);
        assert!(code(&error) == "0A000" && error.as_db_error().unwrap().hint().is_some(), "{statement}: {error:?}");
    }
    let mut session = cluster.connect();
    session.each(&["BEGIN", "UPDATE pg_class SET relname = 'u' WHERE relname = 't'"]);
    assert_eq!(code(&session.0.execute("COMMIT", &[]).unwrap_err()), "0A000");
    assert_eq!(code(&session.0.execute("ALTER SYSTEM RESET ALL", &[]).unwrap_err()), "0A000");
    assert_eq!(session.run("SELECT count(*) FROM t"), "0");
    let replication = cluster.program("psql").args(["replication=database", "-c", "IDENTIFY_SYSTEM"]).output().unwrap();
    assert_contains(&printed(&replication), "does not pass on replication connections");
    assert_eq!(cluster.nodes[0].dump(), before);
    cluster.assert_in_lockstep();
}
