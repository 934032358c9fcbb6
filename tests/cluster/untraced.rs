//! What leaves no trace in the stream: sequences, large objects and roles.

use std::process::Command;

use crate::harness::*;

#[test]
fn the_readings_of_sequences_do_not_pile_up_on_the_lead() {
    let cluster = Cluster::start();
    cluster.sql("DO $$ BEGIN FOR n IN 1..500 LOOP EXECUTE 'CREATE SEQUENCE s' || n; END LOOP; END $$");
    let mut session = cluster.connect();
    let draws = "SELECT sum(nextval('s' || n)) FROM generate_series(1, 500) n";
    session.each(&[draws; 50]);
    until("the table has been emptied", || {
        session.run(draws);
        cluster.lead().sql("SELECT count(*) < 20000 FROM lockstep.readings") == "t"
    });
    assert_eq!(cluster.on_every_node("SELECT last_value FROM s500"), session.run("SELECT currval('s500')"));
}

#[test]
fn a_sequence_is_on_every_node_before_the_acknowledgement_however_it_moved() {
    let cluster = Cluster::start();
    let mut session = cluster.connect();
    session.run(
        "CREATE SEQUENCE s; CREATE SEQUENCE down INCREMENT -1; CREATE SEQUENCE cached CACHE 10;
         CREATE TABLE t (id serial PRIMARY KEY, label text DEFAULT 'n' || nextval('down'));
         CREATE TABLE whole (id int GENERATED ALWAYS AS IDENTITY, k int) PARTITION BY LIST (k);
         CREATE TABLE part PARTITION OF whole FOR VALUES IN (1);
         DO 'BEGIN ALTER TABLE part ALTER id SET DEFAULT 0; EXCEPTION WHEN syntax_error THEN /* 17 and later */ END';
         CREATE TABLE fired (n int); CREATE TABLE deferred (n int); CREATE VIEW drawing AS SELECT nextval('s');
         CREATE FUNCTION draw() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN EXECUTE 'SELECT next' || 'val(''s'')'; RETURN NULL; END $$;
         CREATE FUNCTION quiet() RETURNS bigint LANGUAGE plpgsql STABLE AS 'BEGIN RETURN nextval(''cached''); END';
         CREATE TRIGGER draw AFTER INSERT ON fired EXECUTE FUNCTION draw();
         CREATE CONSTRAINT TRIGGER draw AFTER INSERT ON deferred INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION draw()",
    );
    let statements = [
        "SELECT nextval('s')",
        "SELECT nextval(name) FROM (VALUES ('s')) v (name)",
        "SELECT * FROM drawing",
        "SELECT quiet()",
        "; SELECT nextval('s')",
        "INSERT INTO part (k) VALUES (1)",
        "SELECT setval('s', 5, false)",
        "INSERT INTO t DEFAULT VALUES",
        "INSERT INTO t (label) VALUES ('x') ON CONFLICT DO NOTHING; DELETE FROM t",
        "BEGIN; SAVEPOINT s; INSERT INTO t DEFAULT VALUES; ROLLBACK TO s; COMMIT",
        "INSERT INTO fired VALUES (1)",
        "INSERT INTO deferred VALUES (1)",
        "BEGIN; DECLARE held CURSOR WITH HOLD FOR SELECT nextval('s'); COMMIT; CLOSE held",
        "BEGIN; SELECT nextval('s'); SET TRANSACTION READ ONLY; COMMIT",
        "DO 'BEGIN PERFORM nextval(''s''); COMMIT; END'",
        "TRUNCATE t RESTART IDENTITY",
    ];
    let values = "SELECT s.last_value, s.is_called, down.last_value, cached.last_value, t.last_value, t.is_called, w.last_value, w.is_called
 FROM s, down, cached, t_id_seq t, whole_id_seq w";
    // First right after DDL, when the proxy does not trust its catalog, and then once it does.
    for _ in 0..2 {
        for statement in statements {
            session.run(statement);
            cluster.on_every_node(values);
        }
        cluster.until_plain("INSERT INTO t DEFAULT VALUES");
    }
    session.run("SELECT setval('s', 60); ALTER SEQUENCE s MINVALUE 60 START 60");
    session.run("ALTER SEQUENCE s RESTART 77");
    assert_eq!(cluster.on_every_node("SELECT last_value, is_called FROM s"), "77|f");
    cluster.assert_in_lockstep();
}

#[test]
fn a_trigger_that_is_added_while_a_statement_waits_is_not_missed() {
    let cluster = Cluster::start();
    let (mut migrator, mut writer) = (cluster.connect(), cluster.connect());
    migrator.run("CREATE TABLE t (n int); CREATE SEQUENCE s; CREATE FUNCTION draw() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM nextval(''s''); RETURN NULL; END'");
    cluster.until_plain("INSERT INTO t VALUES (1)");
    migrator.run("BEGIN; CREATE TRIGGER draw AFTER INSERT ON t EXECUTE FUNCTION draw()");
    let writing = std::thread::spawn(move || writer.run("INSERT INTO t VALUES (2)"));
    until("the writer waits", || cluster.sql("SELECT count(*) FROM pg_locks WHERE NOT granted") == "1");
    migrator.run("COMMIT");
    writing.join().unwrap();
    assert_eq!(cluster.on_every_node("SELECT is_called FROM s"), "t");
}

#[test]
fn large_objects_are_made_changed_cut_and_removed_everywhere() {
    let cluster = Cluster::start();
    let mut session = cluster.connect();
    session.run("CREATE ROLE keeper");
    for statement in [
        "SELECT lo_from_bytea(1, repeat('abc', 400000)::bytea), lo_create(2), lo_creat(-1)",
        "SELECT lo_put(1, 5000, 'changed'), lo_put(2, 100000, 'sparse')",
        "BEGIN; SELECT lo_truncate(lo_open(1, 131072), 3000); COMMIT",
        "BEGIN; SET LOCAL ROLE keeper; SELECT lo_from_bytea(3, 'x'); GRANT SELECT ON LARGE OBJECT 3 TO PUBLIC; COMMENT ON LARGE OBJECT 3 IS 'y'; COMMIT",
        "BEGIN; SAVEPOINT s; SELECT lo_unlink(1), lo_create(4); ROLLBACK TO s; SELECT lo_unlink(2); COMMIT",
        "DO 'BEGIN PERFORM lo_from_bytea(5, ''z''), lo_put(1, 0, ''new''); COMMIT; PERFORM lo_unlink(3); COMMIT; END'",
    ] {
        session.run(statement);
        cluster.on_every_node(
            "SELECT oid, lomowner::regrole, lomacl, md5(lo_get(oid)) FROM pg_largeobject_metadata ORDER BY oid",
        );
    }
    assert_eq!(cluster.on_every_node("SELECT count(*), length(lo_get(1)) FROM pg_largeobject_metadata"), "3|3000");
    cluster.assert_in_lockstep();
}

#[test]
fn roles_with_their_grants_and_settings_replicate_from_anywhere() {
    let cluster = Cluster::start();
    let mut session = cluster.connect();
    for statement in [
        "CREATE ROLE ann LOGIN CREATEROLE PASSWORD 'secret' VALID UNTIL '2999-01-01'; CREATE ROLE staff; GRANT staff TO ann WITH ADMIN OPTION",
        "DO $$ BEGIN CREATE ROLE bob CONNECTION LIMIT 3; CREATE TABLE b (id serial); ALTER TABLE b OWNER TO bob; GRANT staff TO bob; END $$",
        "ALTER ROLE bob SET work_mem = '9MB'; ALTER ROLE bob IN DATABASE postgres SET app.x = 'y'; ALTER DATABASE postgres SET app.z = 1",
        "COMMENT ON ROLE bob IS 'hi'; GRANT CREATE ON DATABASE postgres TO bob; GRANT SET ON PARAMETER log_statement TO staff",
        "ALTER ROLE bob RENAME TO x; ALTER ROLE staff RENAME TO bob; ALTER ROLE x RENAME TO staff",
        "REVOKE ADMIN OPTION FOR bob FROM ann; ALTER ROLE staff RESET work_mem; COMMENT ON ROLE staff IS NULL",
        "DO $$ BEGIN CREATE ROLE heir; REASSIGN OWNED BY staff TO heir; DROP OWNED BY staff; DROP ROLE staff; END $$",
        "REASSIGN OWNED BY heir TO postgres",
        "REVOKE bob FROM ann; REVOKE SET ON PARAMETER log_statement FROM bob; DROP ROLE bob, heir",
    ] {
        session.run(statement);
        cluster.assert_in_lockstep();
    }
    assert_eq!(session.fails("DO $$ BEGIN CREATE ROLE survivor; COMMIT; PERFORM 1/0; END $$"), "22012");
    cluster.connect_as("ann").run("CREATE ROLE helper; GRANT helper TO ann");
    cluster.assert_in_lockstep();
    assert_eq!(
        cluster.on_every_node("SELECT string_agg(rolname, ' ' ORDER BY rolname) FROM pg_roles WHERE oid >= 16384"),
        "ann helper survivor"
    );
}

#[test]
fn a_password_has_one_verifier_everywhere_and_is_stored_nowhere() {
    let cluster = Cluster::start();
    cluster.connect().each(&[
        "CREATE ROLE ann LOGIN PASSWORD 'hunter-one'; CREATE TABLE a ()",
        "DO $$ BEGIN EXECUTE 'ALTER ROLE ann PASSWORD ''hunter-two''; CREATE TABLE b ()'; END $$",
        "ALTER ROLE ann PASSWORD 'secret'",
        "CHECKPOINT",
    ]);
    let verifier = cluster.on_every_node("SELECT rolpassword FROM pg_authid WHERE rolname = 'ann'");
    let found = Command::new("grep").args(["-rl", "hunter-"]).arg(cluster.sandbox.path()).output().unwrap();
    assert_eq!(printed(&found), "");
    assert!(!cluster.http("GET", "/v1/names").1.contains(&verifier[20..40]));

    cluster.admin("POST", "/v1/nodes/b/promote");
    assert_eq!(cluster.connect_as("ann").run("SELECT current_user"), "ann");
}
