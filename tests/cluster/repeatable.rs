//! What followers run again gives them what the lead has, or is refused.

use crate::harness::*;
use crate::rights::ROLES;

#[test]
fn checks_and_policies_that_depend_on_the_session_do_not_fail_a_follower() {
    let cluster = Cluster::start();
    cluster.sql(ROLES);
    cluster.connect_as("mallory").each(&[
        "CREATE SCHEMA app; CREATE SCHEMA helpers; SET search_path = app, helpers; SET app.tenant = 'x'",
        "CREATE FUNCTION helpers.tenant() RETURNS text LANGUAGE sql STABLE AS 'SELECT current_setting(''app.tenant'')'",
        "CREATE FUNCTION is_mine(t text) RETURNS boolean LANGUAGE plpgsql AS 'BEGIN RETURN t = tenant(); END'",
        "CREATE DOMAIN mine AS text CHECK (is_mine(VALUE)); CREATE TABLE t (id int PRIMARY KEY, a text CHECK (is_mine(a)), b mine)",
        "ALTER TABLE t ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY; CREATE POLICY p ON t USING (a = tenant())",
        "INSERT INTO t VALUES (1, 'x', 'x'); UPDATE t SET id = 2; REVOKE ALL ON t FROM mallory",
    ]);
    cluster.sql("REVOKE ALL ON SCHEMA app FROM mallory; DELETE FROM app.t");
    cluster.assert_in_lockstep();
}

#[test]
fn a_check_that_held_on_the_lead_is_not_validated_again() {
    let cluster = Cluster::start();
    cluster.sql(ROLES);
    cluster.connect_as("mallory").each(&[
        "CREATE DOMAIN d AS text; CREATE TABLE t (who d, n int) PARTITION BY LIST (n); CREATE TABLE part PARTITION OF t DEFAULT",
        "INSERT INTO t VALUES ('mallory', 1)",
        "ALTER TABLE t ADD CHECK (who = session_user), ADD m int CHECK (m > 0), ADD CONSTRAINT \"check\" CHECK ((who) = (session_user))",
        "ALTER TABLE t ADD CONSTRAINT later CHECK (who = session_user) NOT VALID, ADD CONSTRAINT never CHECK (false) NOT VALID",
        "ALTER TABLE t VALIDATE CONSTRAINT later",
        "CREATE TABLE u (who text CHECK (who = session_user), other text); INSERT INTO u VALUES ('mallory', 'mallory')",
        "ALTER TABLE u ALTER who TYPE varchar(9)",
        "ALTER DOMAIN d ADD CHECK (VALUE = session_user)",
        "ALTER DOMAIN d ADD CONSTRAINT later CHECK (VALUE = session_user) NOT VALID; ALTER DOMAIN d VALIDATE CONSTRAINT later",
    ]);
    cluster.connect_as("mallory").each(&["ALTER TABLE u DROP who", "ALTER TABLE u ALTER other TYPE d"]);
    assert_eq!(cluster.on_every_node("SELECT DISTINCT conname FROM pg_constraint WHERE NOT convalidated"), "never");
    assert_eq!(cluster.on_every_node("SELECT count(*) FROM lockstep.names WHERE definition ~ 'NOT VALID'"), "2");
    cluster.assert_in_lockstep();
}

#[test]
fn a_function_that_is_immutable_in_name_only_is_refused_where_followers_would_run_it() {
    let cluster = Cluster::start();
    cluster.sql(&format!("{ROLES}; CREATE EXTENSION unaccent"));
    let mut mallory = cluster.connect_as("mallory");
    let define = |name: &str, body: &str| {
        format!(
            "CREATE OR REPLACE FUNCTION {name}(n int) RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$ BEGIN {body}; END $$"
        )
    };
    mallory.each(&[
        "CREATE TABLE t (n int); CREATE TABLE other (); CREATE SCHEMA helpers; SET search_path = public, helpers",
        &define("helpers.far", "RETURN n"),
        &define("inner_one", "RETURN n"),
        &define("outer_one", "RETURN inner_one(n)"),
        "CREATE FUNCTION gap(a int, b int) RETURNS float8 LANGUAGE sql IMMUTABLE RETURN length(outer_one(a - b))",
        "CREATE OPERATOR ### (RIGHTARG = int, FUNCTION = outer_one)",
    ]);
    let uses = [
        "CREATE INDEX ON t (outer_one(n))",
        "CREATE UNIQUE INDEX ON t (n) WHERE ### n = ''",
        "CREATE INDEX CONCURRENTLY ON \"t\" USING hash (outer_one(n))",
        "ALTER TABLE t ADD EXCLUDE (outer_one(n) WITH =)",
        "ALTER TABLE t ADD g text GENERATED ALWAYS AS (outer_one(n)) STORED",
        "CREATE STATISTICS s ON (outer_one(n)), n FROM t",
        "CREATE TYPE r AS RANGE (subtype = int, subtype_diff = gap)",
        "CREATE TABLE p (n int) PARTITION BY LIST (outer_one(n))",
        "CREATE TABLE q (n int, EXCLUDE (outer_one(n) WITH =))",
    ];
    let varying = [
        "RETURN random /* hidden */ ()",
        "RETURN 1 / (inet_server_port() - 1)",
        "RETURN current_setting('session_replication_role')",
        "RETURN SESSION_USER",
        "RETURN 'now'::timestamp",
        "RETURN (SELECT count(*) FROM public.other)",
        "EXECUTE 'SELECT 1'; RETURN n",
        "RETURN far(n)",
    ];
    for body in varying {
        mallory.run(&define("inner_one", body));
        uses.iter().for_each(|statement| assert_eq!(mallory.fails(statement), "0A000", "{statement}: {body}"));
    }
    assert_eq!(cluster.connect().fails(&format!("SET search_path = public, helpers; {}", uses[4])), "0A000");
    assert_eq!(cluster.on_every_node("SELECT count(*) FROM pg_indexes WHERE tablename = 't'"), "0");
    mallory.run("CREATE TEMP TABLE mine (n int); CREATE INDEX ON mine (outer_one(n))");

    // Namesakes in other schemas, and words that only look like calls or tables, do not count.
    mallory.each(&["CREATE SCHEMA apart", &define("apart.log", "RETURN now()"), &define("\"cast\"", "RETURN now()")]);
    let honest = "/* no random() */ DECLARE other text := CAST(log(n) AS text); BEGIN RETURN (WITH t AS (SELECT trim(both ' ' from other) v)
        SELECT public.unaccent(array_to_string(ARRAY['user', helpers.far(n), to_char(n, '9')], ' from t ')) FROM t WHERE v IS DISTINCT FROM other OR true); END";
    mallory.run(&define("inner_one", honest));
    mallory.run(&define("outer_one", "RETURN public.inner_one(n)"));
    mallory.run("INSERT INTO t VALUES (1)");
    mallory.each(&uses);
    varying.iter().for_each(|body| assert_eq!(mallory.fails(&define("inner_one", body)), "0A000", "{body}"));
    mallory.each(&[&define("apart.log", "RETURN random()"), "INSERT INTO t VALUES (2)", "SET TimeZone = 'Asia/Tokyo'"]);
    mallory.run("CREATE FUNCTION day(at timestamptz) RETURNS date LANGUAGE sql IMMUTABLE AS 'SELECT at::date'");
    let days = "CREATE TABLE days (at timestamptz, day date GENERATED ALWAYS AS (day(at)) STORED)";
    assert_eq!(mallory.fails(days), "0A000");
    assert_eq!(cluster.connect().fails(&format!("SET TimeZone = UTC; {days}")), "0A000");
    mallory.each(&[
        "ALTER FUNCTION day SET TimeZone FROM CURRENT",
        days,
        "INSERT INTO days VALUES ('2030-01-01 01:00')",
    ]);
    cluster.assert_in_lockstep();
}

#[test]
fn varying_code_is_found_behind_operators_casts_domains_and_aggregates() {
    let cluster = Cluster::start();
    cluster.sql(&format!("{ROLES}; CREATE EXTENSION citext; CREATE EXTENSION hstore"));
    let mut mallory = cluster.connect_as("mallory");
    mallory.each(&[
        "CREATE TABLE t (n int); INSERT INTO t VALUES (1); CREATE DOMAIN d AS int; CREATE TYPE boxed AS (d d[]); CREATE TYPE e AS ENUM ('x')",
        "CREATE FUNCTION port(int, int) RETURNS int LANGUAGE sql IMMUTABLE RETURN inet_server_port()",
        "CREATE FUNCTION port(e) RETURNS int LANGUAGE sql IMMUTABLE RETURN inet_server_port()",
        "CREATE FUNCTION is_here(int, text) RETURNS boolean LANGUAGE sql IMMUTABLE RETURN inet_server_port() = $1",
    ]);
    let check = "ALTER DOMAIN d ADD CHECK (VALUE < inet_server_port())";
    for (hideout, expression) in [
        ("CREATE OPERATOR ### (LEFTARG = int, RIGHTARG = int, FUNCTION = port)", "n ### 1"),
        ("CREATE OPERATOR ### (RIGHTARG = text, FUNCTION = current_setting)", "length(### 'port')"),
        ("CREATE OPERATOR ~~ (LEFTARG = int, RIGHTARG = text, FUNCTION = is_here)", "n LIKE 'x'"),
        ("CREATE CAST (e AS int) WITH FUNCTION port(e) AS IMPLICIT", "n + 'x'::e"),
        ("CREATE AGGREGATE total (int) (SFUNC = port, STYPE = int)", "(SELECT total(n))"),
        (check, "n::d"),
        (check, "format('({%s})', n)::boxed"),
    ] {
        let function = format!(
            "CREATE FUNCTION f(n int) RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$ BEGIN RETURN {expression}; END $$"
        );
        let (index, column) =
            ("CREATE INDEX ON t (f(n))", "ALTER TABLE t ADD g text GENERATED ALWAYS AS (f(n)) STORED");
        for statements in [[hideout, &function, index], [hideout, &function, column], [&function, index, hideout]] {
            mallory.each(&["BEGIN; TRUNCATE t", statements[0], statements[1]]);
            assert_eq!(mallory.fails(statements[2]), "0A000", "{statements:?}");
            mallory.run("ROLLBACK");
        }
    }
    mallory.run(check);
    assert_eq!(mallory.fails("CREATE INDEX ON t ((n::d + 1))"), "0A000");

    // A column's own domain is not checked on a follower, and extensions' types are no hindrance.
    mallory.each(&[
        "CREATE DOMAIN small AS int CHECK (VALUE < 9)",
        "CREATE FUNCTION f(n int) RETURNS int LANGUAGE sql IMMUTABLE SET search_path = public AS $$ SELECT n::small + (hstore('a', 'B')->'a' = 'b'::citext)::int $$",
        "ALTER TABLE t ADD g d GENERATED ALWAYS AS (f(n)) STORED; CREATE INDEX ON t (f(g)); INSERT INTO t VALUES (2)",
    ]);
    cluster.assert_in_lockstep();
}

#[test]
fn a_value_that_its_own_type_would_not_read_back_is_replicated_and_repaired_or_refused() {
    let cluster = Cluster::start();
    cluster.sql(ROLES);
    let mut mallory = cluster.connect_as("mallory");
    mallory.each(&[
        "CREATE DOMAIN d AS int NOT NULL; CREATE TABLE keyed (id int PRIMARY KEY, v d); CREATE DOMAIN above AS d; CREATE TABLE keyless (id int, v above)",
        "INSERT INTO keyless VALUES (-1, 1)",
        "CREATE TABLE nested (v d[]); INSERT INTO nested VALUES ('{1}'); UPDATE nested SET v[3] = 3",
        "CREATE TABLE documents (v xml); INSERT INTO documents VALUES (xmlelement(name a, E'\\x01')), (NULL), ('<?xml version=\"1.1\"?><b/>'), (E'\\n\\n\\n<c/>')",
        "ALTER TABLE documents ADD CHECK (now() IS NOT NULL)",
        "CREATE DOMAIN round AS circle[]; CREATE TYPE figure AS (c round, x xml[]); CREATE TABLE figures (c circle, f figure[])",
        "INSERT INTO figures SELECT c, ARRAY[(ARRAY[c], ARRAY[v])::figure] FROM documents, circle(point(1e-7, 'NaN'), -0.1) c",
        "DELETE FROM figures WHERE ctid = '(0,2)'",
        "INSERT INTO documents TABLE documents; DELETE FROM documents WHERE ctid = '(0,1)'",
    ]);
    for table in ["keyed", "keyless"] {
        mallory.run(&format!(
            "INSERT INTO {table} SELECT n, (SELECT v FROM {table} WHERE false) FROM generate_series(1, 30) n"
        ));
        mallory.run(&format!("UPDATE {table} SET id = 0 WHERE id = 1; DELETE FROM {table} WHERE id = 2"));
    }
    cluster.sql("CREATE DATABASE latin ENCODING LATIN1 TEMPLATE template0");
    cluster.connect_to("latin").run("CREATE TABLE t AS SELECT '<a>é</a>'::xml");
    for kind in ["regproc", "regoper[]", "aclitem", "regclass", "regtype[]"] {
        assert_eq!(mallory.fails(&format!("CREATE TABLE t (v {kind})")), "0A000");
    }
    cluster.assert_in_lockstep();

    cluster.admin("POST", "/v1/nodes/c/deactivate");
    cluster.node("c").sql("TRUNCATE keyed, keyless, nested, documents, figures");
    cluster.admin("POST", "/v1/nodes/c/activate?strategy=differential");
    cluster
        .nodes
        .iter()
        .for_each(|node| assert_eq!(node.connect_to("postgres").fails("SELECT circle '<(0,0),-1>'"), "22P02"));
    cluster.assert_in_lockstep();
}

#[test]
fn a_setting_that_ddl_reads_through_dynamic_sql_goes_with_it() {
    let cluster = Cluster::start();
    cluster.connect().each(&[
        "CREATE TABLE t AS SELECT 1 n; SET app.tenant = 'x'; SET app.region = 'y'",
        "CREATE FUNCTION tenant() RETURNS text LANGUAGE sql STABLE RETURN current_setting('app.tenant')",
        "CREATE FUNCTION place() RETURNS text LANGUAGE plpgsql STABLE AS $$
         DECLARE place text; BEGIN EXECUTE 'SELECT tenant() || current_setting(''app.region'')' INTO place; RETURN place; END $$",
        "ALTER TABLE t ADD place text DEFAULT place()",
    ]);
    assert_eq!(cluster.on_every_node("TABLE t"), "1|xy");
    cluster.assert_in_lockstep();
}

#[test]
fn followers_that_cannot_repeat_a_statement_are_repaired_and_return_by_themselves() {
    let cluster = Cluster::with(HEALING);
    cluster.sql(ROLES);
    cluster.connect_as("mallory").each(&[
        "CREATE TABLE t AS SELECT 1 n; CREATE TEMP TABLE mine AS SELECT 7 n",
        "CREATE FUNCTION mine() RETURNS int LANGUAGE sql STABLE AS 'TABLE mine'",
        "ALTER TABLE t ADD m int DEFAULT mine()",
    ]);
    cluster.settle();
    assert_eq!(cluster.on_every_node("TABLE t"), "1|7");
}

#[test]
fn a_view_that_a_follower_cannot_refresh_shows_no_old_rows_there() {
    let cluster = Cluster::start();
    cluster.connect().each(&[
        "CREATE TABLE t AS SELECT 1 n; CREATE UNLOGGED TABLE u (n int)",
        "CREATE MATERIALIZED VIEW v AS SELECT 1 / count(*) FROM (TABLE u UNION ALL TABLE t) x",
        "REFRESH MATERIALIZED VIEW v",
    ]);
    assert_eq!(cluster.on_every_node("TABLE v"), "1");
    cluster.connect().each(&["DELETE FROM t; INSERT INTO u VALUES (1), (2)", "REFRESH MATERIALIZED VIEW v"]);
    assert_eq!(cluster.node("b").connect_to("postgres").fails("TABLE v"), "55000");
}

#[test]
fn what_computes_a_stored_column_cannot_change_under_its_rows() {
    let cluster = Cluster::start();
    let mut session = cluster.connect();
    let inner = |sign| {
        format!("CREATE OR REPLACE FUNCTION inner_one(n int) RETURNS int LANGUAGE sql IMMUTABLE AS 'SELECT n {sign} 1'")
    };
    session.each(&[
        "CREATE TYPE mood AS ENUM ('sad'); CREATE TEXT SEARCH DICTIONARY words (TEMPLATE = simple)",
        "CREATE TEXT SEARCH CONFIGURATION mine (COPY = english); ALTER TEXT SEARCH CONFIGURATION mine ALTER MAPPING FOR word WITH words",
        "CREATE TEXT SEARCH CONFIGURATION named (COPY = english); CREATE TEXT SEARCH CONFIGURATION unused (COPY = english)",
        &inner('-'),
        "CREATE FUNCTION f(n int, m mood) RETURNS text LANGUAGE plpgsql IMMUTABLE
         AS $$ BEGIN RETURN public.inner_one(n) || to_tsvector('public.named', m::public.mood::text)::text; END $$",
        "CREATE TABLE t (n int, m mood, s text, g text GENERATED ALWAYS AS (f(n, m)) STORED, v tsvector GENERATED ALWAYS AS (to_tsvector('mine', s)) STORED)",
        &inner('+'),
        "INSERT INTO t VALUES (1, 'sad', 'cats')",
    ]);
    let changes = [
        &inner('*'),
        "ALTER FUNCTION inner_one STRICT",
        "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'",
        "ALTER TEXT SEARCH CONFIGURATION mine ALTER MAPPING FOR asciiword WITH simple",
        "ALTER TEXT SEARCH CONFIGURATION named DROP MAPPING FOR asciiword",
        "ALTER TEXT SEARCH DICTIONARY words (STOPWORDS = english)",
        "DROP FUNCTION inner_one",
    ];
    changes.iter().for_each(|change| assert_eq!(session.fails(change), "0A000", "{change}"));
    session.each(&[
        &inner('+'),
        "CREATE SCHEMA apart; CREATE TYPE apart.mood AS ENUM ('x'); ALTER TYPE apart.mood RENAME VALUE 'x' TO 'y'",
        "ALTER TYPE mood ADD VALUE 'glad'; ALTER FUNCTION f SET search_path = public; ALTER FUNCTION f RENAME TO g",
        "ALTER TEXT SEARCH CONFIGURATION unused DROP MAPPING FOR word; ALTER TEXT SEARCH CONFIGURATION mine RENAME TO ours",
    ]);
    assert_eq!(cluster.on_every_node("TABLE t"), "1|sad|cats|2'sad':1|'cat':1");
    session.run("DROP FUNCTION g CASCADE; ALTER TABLE t DROP v; ALTER TEXT SEARCH CONFIGURATION ours RENAME TO mine");
    session.each(&changes);
    cluster.assert_in_lockstep();
}

#[test]
fn a_stored_column_that_depends_on_a_setting_must_name_its_value() {
    let cluster = Cluster::start();
    let mut session = cluster.connect();
    let table = |from, to| format!("CREATE TABLE t (v {from}, g {to} GENERATED ALWAYS AS (f(v)) STORED)");
    for (setting, from, to, body, value) in [
        ("TimeZone = 'Europe/Berlin'", "timestamptz", "timestamptz", "v + interval '1 day'", "2030-03-30 12:00"),
        (
            "TimeZone = 'Europe/Berlin'",
            "timestamptz",
            "timestamptz",
            "v + make_interval(days => 1)",
            "2030-03-30 12:00",
        ),
        ("TimeZone = 'Asia/Tokyo'", "date", "bigint", "extract(epoch FROM date_trunc('month', v))", "2030-01-02"),
        ("TimeZone = 'Asia/Tokyo'", "date", "timestamp", "v AT TIME ZONE 'UTC'", "2030-01-02"),
        ("TimeZone = 'Asia/Tokyo'", "text", "timestamptz", "to_timestamp(v, 'YYYY')", "2030"),
        ("DateStyle = 'SQL, DMY'", "date", "text", "v::text", "2030-01-02"),
        ("DateStyle = 'ISO, DMY'", "text", "date", "v::date", "01/02/2030"),
        ("IntervalStyle = iso_8601", "interval", "text", "v || ''", "1 day"),
        ("default_text_search_config = simple", "text", "tsvector", "to_tsvector(coalesce(v, ''))", "cats"),
    ] {
        session.run(&format!(
            "SET {setting}; CREATE FUNCTION f(v {from}) RETURNS {to} LANGUAGE sql IMMUTABLE AS $$ SELECT {body} $$"
        ));
        assert_eq!(session.fails(&table(from, to)), "0A000", "{body}");
        session.each(&[
            &format!("ALTER FUNCTION f SET {setting}"),
            &table(from, to),
            &format!("INSERT INTO t VALUES ('{value}')"),
        ]);
        assert_ne!(cluster.on_every_node("SELECT g FROM t"), "");
        session.run("DROP TABLE t; DROP FUNCTION f; RESET ALL");
    }
    session.run(
        "CREATE FUNCTION f(anyarray) RETURNS text LANGUAGE sql IMMUTABLE AS $$ SELECT array_to_string($1, ' ') $$",
    );
    assert_eq!(session.fails(&table("timestamptz[]", "text")), "0A000");
    session.run(&table("text[]", "text"));
    for (setting, kind) in [("bytea_output = escape", "bytea"), ("extra_float_digits = 0", "float8")] {
        let printed = format!("CREATE TABLE {kind}s (v {kind}, g text GENERATED ALWAYS AS (md5(v::text)) STORED)");
        assert_eq!(session.fails(&format!("SET {setting}; {printed}")), "0A000");
        session.run(&printed);
    }

    // Sessions in different zones would disagree on what is unique.
    cluster.sql(ROLES);
    let mut mallory = cluster.connect_as("mallory");
    mallory.each(&[
        "SET TimeZone = UTC; CREATE TABLE visits (at timestamptz)",
        "CREATE FUNCTION day(timestamptz) RETURNS date LANGUAGE sql IMMUTABLE AS 'SELECT $1::date'; CREATE INDEX ON visits (day(at))",
        "CREATE FUNCTION utc(timestamptz) RETURNS timestamptz LANGUAGE sql IMMUTABLE AS $$ SELECT date_trunc('day', $1, 'UTC') $$",
        "CREATE UNIQUE INDEX ON visits (utc(at))",
    ]);
    for how in ["", "CONCURRENTLY"] {
        assert_eq!(mallory.fails(&format!("CREATE UNIQUE INDEX {how} ON visits (day(at))")), "0A000");
    }
    cluster.assert_in_lockstep();
}

#[test]
fn words_that_only_look_like_a_dependence_on_the_node_are_no_hindrance() {
    let cluster = Cluster::start();
    let mut session = cluster.connect();
    session.each(&[
        "CREATE TABLE tags (s text CHECK (s NOT IN ('Now playing', 'today')), day date CHECK (day > '2000-1-1'), at time CHECK (at > '08:00'))",
        "CREATE SCHEMA apart; CREATE FUNCTION apart.pieces() RETURNS int RETURN 1",
    ]);
    assert_eq!(session.fails("SET DateStyle = Postgres; ALTER TABLE tags ADD CHECK (day >= 'today')"), "0A000");
    for (number, body) in [
        "RETURN (SELECT max(x) FROM unnest(ARRAY[s]) WITH ORDINALITY AS pieces(x, n))",
        "RETURN (SELECT max(x) FROM unnest(ARRAY[s]) parts(x))",
        "RETURN (WITH RECURSIVE tags(x) AS (SELECT s) SELECT x FROM tags)",
        "RETURN CASE s WHEN 'now' THEN 'soon' ELSE s END",
        "RETURN s::int; EXCEPTION WHEN OTHERS THEN GET STACKED DIAGNOSTICS s = RETURNED_SQLSTATE; RETURN s",
        "DECLARE show boolean := true; BEGIN RETURN CASE WHEN show THEN s END; END",
        "RETURN replace(s, $$user's$$, $q$ random() from tags $q$)",
        "RETURN to_tsvector('english', coalesce(s, ''))",
    ]
    .iter()
    .enumerate()
    {
        session.run(&format!(
            "CREATE FUNCTION f{number}(s text) RETURNS text LANGUAGE plpgsql IMMUTABLE AS $body$ BEGIN {body}; END $body$;
             ALTER TABLE tags ADD g{number} text GENERATED ALWAYS AS (f{number}(s)) STORED"
        ));
    }
    session.run("INSERT INTO tags VALUES ('now')");
    cluster.assert_in_lockstep();
}

#[test]
fn an_enum_is_no_key_for_hash_partitions() {
    let cluster = Cluster::start();
    let mut session = cluster.connect();
    session.run("CREATE TYPE e AS ENUM ('x'); CREATE TYPE pair AS (e e, n int)");
    let table = |key| format!("CREATE TABLE t (e e, list e[], p pair, n int) PARTITION BY HASH ({key})");
    ["n, e", "list", "p", "(list[1])"].iter().for_each(|key| assert_eq!(session.fails(&table(key)), "0A000", "{key}"));
    session.run(&table(&"n"));
}

#[test]
fn a_column_can_be_converted_by_a_temporary_function() {
    let cluster = Cluster::start();
    cluster.connect().each(&[
        "CREATE TABLE t (id int PRIMARY KEY, a text NOT NULL, b int); INSERT INTO t VALUES (1, 'four', 2)",
        "CREATE FUNCTION pg_temp.f(text) RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN length($1); END'",
        "ALTER TABLE t ALTER a TYPE int[] USING ARRAY[0, pg_temp.f(a)], ALTER b TYPE text USING b + 1, ALTER id TYPE bigint USING pg_temp.f(a)",
    ]);
    assert_eq!(cluster.on_every_node("TABLE t"), "4|{0,4}|3");
    cluster.assert_in_lockstep();
}
