//! Random schemas, DDL and concurrent DML over the built-in types, from a seed.
//!
//! `LOCKSTEP_SEED` sets the seed.

use std::sync::Mutex;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::harness::*;

/// Each type, with an expression that gives awkward values of it. `#` is a small random number.
const TYPES: &[(&str, &str)] = &[
    ("bool", "# < 9"),
    ("int2", "# * 1000 - 9000"),
    ("int4", "2147483647 - #"),
    ("int8", "-9223372036854775807 + #"),
    ("float4", "('{NaN,-0,Infinity,1e-45}'::float4[] || random()::float4)[# % 5 + 1]"),
    ("float8", "('{NaN,-0,-Infinity,5e-324}'::float8[] || random())[# % 5 + 1]"),
    ("numeric", "('{NaN,1.0,1.00,Infinity}'::numeric[] || random()::numeric)[# % 5 + 1]"),
    ("money", "# * 1234.567"),
    ("text", r#"repeat(E'\\N\t\n\r"''é😀\\.' || md5(random()::text), CASE WHEN # = 0 THEN 3000 ELSE # % 3 END)"#),
    ("varchar(5)", "# || ' '"),
    ("char(4)", "#"),
    ("name", "'N ' || #"),
    ("\"char\"", "# * 9 - 90"),
    ("bytea", "decode(repeat('005c0a' || md5(random()::text), #), 'hex')"),
    ("date", "('{infinity,0044-03-15 BC}'::date[] || current_date)[# % 3 + 1]"),
    ("time", "clock_timestamp()"),
    ("timetz", "clock_timestamp()"),
    ("timestamp", "clock_timestamp() - # * interval '200 years'"),
    ("timestamptz", "clock_timestamp() - # * interval '200 years'"),
    ("interval", "make_interval(0, -#, 0, #, -#, 0, random())"),
    ("uuid", "gen_random_uuid()"),
    ("json", r#"(ARRAY['{"a":  1, "a": [1.0, "\u0000"]}', 'null', '"text"'])[# % 3 + 1]"#),
    ("jsonb", r#"(ARRAY['{"a": 1.50}', 'null', '"te\"xt"'])[# % 3 + 1]"#),
    ("jsonpath", "'$.a[' || # || '] ? (@ > 1.0)'"),
    ("xml", "'a <b>&amp;' || # || '</b>'"),
    ("inet", "'10.0.0.' || # || '/' || (13 + #)"),
    ("cidr", "'2001:db8:' || # || '::/48'"),
    ("macaddr", "'08:00:2b:01:02:' || (10 + #)"),
    ("macaddr8", "'08:00:2b:01:02:03:04:' || (10 + #)"),
    ("bit(5)", "#"),
    ("varbit", "repeat('10', #)"),
    ("point", "point(random(), #)"),
    ("line", "line(point(random(), #), point(2, 30))"),
    ("lseg", "lseg(point(random(), #), point(0, 0))"),
    ("box", "box(point(random(), #), point(0, 0))"),
    ("path", "'[(0,0),(' || random() || ',1)]'"),
    ("polygon", "polygon(3 + #, circle(point(0, 0), 1))"),
    ("circle", "circle(point(random(), 1), #)"),
    ("tsvector", "to_tsvector('it''s ' || # || ' cats')"),
    ("tsquery", "to_tsquery('!cat:* & dog' || #)"),
    ("int4range", "int4range(#, 19)"),
    ("int8range", "int8range(NULL, #)"),
    ("numrange", "numrange(random()::numeric, 2, '[]')"),
    ("daterange", "daterange(current_date, current_date + #)"),
    ("tsrange", "tsrange(clock_timestamp()::timestamp, NULL)"),
    ("tstzrange", "tstzrange(clock_timestamp(), 'infinity')"),
    ("int4multirange", "int4multirange(int4range(#, 20), int4range(30, 40))"),
    ("int8multirange", "int8multirange()"),
    ("nummultirange", "nummultirange(numrange(#, 20.0))"),
    ("datemultirange", "datemultirange(daterange(current_date, NULL))"),
    ("tsmultirange", "tsmultirange(tsrange(localtimestamp, NULL))"),
    ("tstzmultirange", "tstzmultirange(tstzrange(now(), NULL))"),
    ("oid", "# * 100000"),
    ("tid", "'(' || # || ',1)'"),
    ("xid", "#::text"),
    ("xid8", "pg_current_xact_id()"),
    ("cid", "#::text"),
    ("pg_lsn", "pg_current_wal_lsn()"),
    ("pg_snapshot", "pg_current_snapshot()"),
    ("txid_snapshot", "txid_current_snapshot()"),
    ("regclass", "('{-,pair,pg_class}'::regclass[])[# % 3 + 1]"),
    ("regtype", "'pair'"),
    ("regprocedure", "'abs(int)'"),
    ("regoperator", "'+(int,int)'"),
    ("regrole", "'postgres'"),
    ("regnamespace", "'public'"),
    ("regconfig", "'english'"),
    ("regdictionary", "'simple'"),
    ("regcollation", "'\"C\"'"),
    ("aclitem", "'postgres=r/postgres'"),
    ("refcursor", "'c' || #"),
    ("int2vector", "'1 ' || #"),
    ("oidvector", "'1 ' || #"),
    ("int[]", "'[0:1][2:2]={{' || # || '},{NULL}}'"),
    ("text[]", "ARRAY['', 'NULL', NULL, '{\"\\', #::text]"),
    ("jsonb[]", "ARRAY[to_jsonb(random()), '\"x\"']"),
    ("mood", "(enum_range(NULL::mood))[# % 2 + 1]"),
    ("small", "#"),
    ("pair", "ROW(nullif(# % 2, 0), NULL, '{}')"),
    ("pair[]", "ARRAY[ROW(#, 'a \"b\"', '{\"k\": 1}')::pair]"),
];
const SETUP: &str = "CREATE TYPE mood AS ENUM ('so so', ''); CREATE DOMAIN small AS int CHECK (VALUE < 99); CREATE TYPE pair AS (n small, t text, j json)";
/// Settings that change how values print, which must not change what is replicated.
const SESSIONS: [&str; 3] = [
    "",
    "SET DateStyle = 'SQL, DMY'; SET TimeZone = 'Asia/Kathmandu'",
    "SET extra_float_digits = -9; SET IntervalStyle = sql_standard; SET bytea_output = escape",
];
const TABLES: usize = 8;

/// A column's number, and its index in [`TYPES`].
type Columns = Vec<(usize, usize)>;

fn value(kind: usize) -> String {
    let (name, expression) = TYPES[kind];
    format!("CASE WHEN random() < 0.9 THEN ({})::{name} END", expression.replace('#', "(random() * 19)::int"))
}

fn create(table: usize, columns: &Columns, random: &mut StdRng) -> String {
    let key = [
        "",
        "PRIMARY KEY (id),",
        "PRIMARY KEY (id, slot),",
        "PRIMARY KEY (id), UNIQUE (slot, id),",
        "PRIMARY KEY (id) DEFERRABLE,",
    ]
    .choose(random)
    .unwrap();
    let id = ["serial", "bigint GENERATED ALWAYS AS IDENTITY"].choose(random).unwrap();
    let columns: String = columns.iter().map(|&(number, kind)| format!(", c{number} {}", TYPES[kind].0)).collect();
    let create = format!(
        "CREATE TABLE t{table} ({key} id {id}, slot int DEFAULT 0, twice int GENERATED ALWAYS AS (slot * 2) STORED {columns})"
    );
    match key.contains("slot)") {
        true => format!(
            "{create} PARTITION BY HASH (slot); {}",
            [0, 1]
                .map(|n| format!(
                    "CREATE TABLE p{table}_{n} PARTITION OF t{table} FOR VALUES WITH (MODULUS 2, REMAINDER {n});"
                ))
                .concat()
        ),
        false => create,
    }
}

fn change_rows(table: usize, columns: &Columns, random: &mut StdRng) -> String {
    let list = |part: &dyn Fn(&(usize, usize)) -> String| columns.iter().map(part).collect::<String>();
    let (some, &(number, kind)) = (format!("id % {} = 0", random.random_range(1..30)), columns.choose(random).unwrap());
    match random.random_range(0..10) {
        0..4 => {
            let (names, values) =
                (list(&|(number, _)| format!(", c{number}")), list(&|&(_, kind)| format!(", {}", value(kind))));
            format!(
                "INSERT INTO t{table} (slot {names}) SELECT g {values} FROM generate_series(1, {}) g",
                [1, 3, 40].choose(random).unwrap()
            )
        }
        4..7 => format!("UPDATE t{table} SET c{number} = {} WHERE {some}", value(kind)),
        7 => format!("UPDATE t{table} SET slot = slot + 1 WHERE {some}"),
        8 => format!("UPDATE t{table} SET id = DEFAULT WHERE {some}"),
        _ => format!("DELETE FROM t{table} WHERE {some}"),
    }
}

/// DDL, with `columns` changed to match.
fn change_schema(table: usize, columns: &mut Columns, number: usize, random: &mut StdRng) -> String {
    let (at, kind) = (random.random_range(0..columns.len()), random.random_range(0..TYPES.len()));
    let (old, name) = (columns[at].0, TYPES[kind].0);
    match random.random_range(0..9) {
        0 | 1 => {
            columns.push((number, kind));
            format!("ALTER TABLE t{table} ADD c{number} {name} DEFAULT {}", value(kind))
        }
        2 if columns.len() > 2 => format!("ALTER TABLE t{table} DROP c{}", columns.remove(at).0),
        3 => {
            columns[at].0 = number;
            format!("ALTER TABLE t{table} RENAME c{old} TO c{number}")
        }
        4 => {
            columns[at].1 = kind;
            format!("ALTER TABLE t{table} ALTER c{old} DROP DEFAULT, ALTER c{old} TYPE {name} USING {}", value(kind))
        }
        5 => format!("CREATE TABLE copy{number} AS TABLE t{table}; UPDATE copy{number} SET slot = 1 WHERE id % 2 = 0"),
        6 => format!("CREATE INDEX ON t{table} (slot)"),
        7 => format!("TRUNCATE t{table} RESTART IDENTITY"),
        _ => format!("DROP TABLE t{table}; {}", create(table, columns, random)),
    }
}

fn seed() -> u64 {
    std::env::var("LOCKSTEP_SEED").map_or(1, |seed| seed.parse().unwrap())
}

fn create_tables(cluster: &Cluster, seed: u64) -> Vec<Mutex<Columns>> {
    let mut random = StdRng::seed_from_u64(seed);
    // Between them, the tables start with every type.
    let tables: Vec<Columns> = (0..TABLES)
        .map(|table| {
            (0..TYPES.len()).filter(|kind| (kind + seed as usize) % TABLES == table).map(|kind| (kind, kind)).collect()
        })
        .collect();
    cluster.sql(
        &tables.iter().enumerate().fold(SETUP.into(), |sql: String, (table, columns)| {
            format!("{sql}; {}", create(table, columns, &mut random))
        }),
    );
    tables.into_iter().map(Mutex::new).collect()
}

/// Has three sessions each run these rounds of changes. Says how many went through.
fn change(cluster: &Cluster, tables: &[Mutex<Columns>], seed: u64, rounds: std::ops::Range<usize>) -> usize {
    let work = |mut session: Session, worker: usize| {
        let (mut random, mut succeeded) = (StdRng::seed_from_u64(seed * 10 + (worker + 1000 * rounds.start) as u64), 0);
        session.run(&format!("SET deadlock_timeout = 20; {}", SESSIONS[worker]));
        for round in rounds.clone() {
            let table = random.random_range(0..TABLES);
            let mut columns = tables[table].lock().unwrap().clone();
            let mut statements = vec![change_rows(table, &columns, &mut random)];
            let alters = table % SESSIONS.len() == worker && random.random_ratio(1, 3);
            if alters {
                statements.push(change_schema(table, &mut columns, 1000 * (worker + 1) + round, &mut random));
            }
            statements.extend((0..random.random_range(0..3)).map(|_| change_rows(table, &columns, &mut random)));
            statements.push(format!("SAVEPOINT s; {}; ROLLBACK TO s", change_rows(table, &columns, &mut random)));
            match session.attempt(&format!("BEGIN; {}; COMMIT", statements.join("; "))) {
                Ok(_) if alters => (*tables[table].lock().unwrap(), succeeded) = (columns, succeeded + 1),
                Ok(_) => succeeded += 1,
                // It met another worker, or a schema that another had just changed.
                Err(error) if ["40P01", "40001", "42703", "42804", "42P01"].contains(&code(&error)) => {
                    drop(session.run("ROLLBACK"))
                }
                Err(error) => panic!("{statements:?}: {error:?}"),
            }
        }
        succeeded
    };
    let work = &work;
    std::thread::scope(|scope| {
        let workers = [0, 1, 2]
            .map(|worker| (cluster.connect(), worker))
            .map(|(session, worker)| scope.spawn(move || work(session, worker)));
        workers.into_iter().map(|worker| worker.join().unwrap()).sum()
    })
}

#[test]
fn random_schemas_and_concurrent_changes_leave_identical_nodes() {
    let cluster = Cluster::start();
    let succeeded = change(&cluster, &create_tables(&cluster, seed()), seed(), 0..150);
    assert!(succeeded > 350, "only {succeeded} transactions went through");
    // Transactions that rolled back have moved sequences on the lead alone, as is allowed.
    cluster.sql("SELECT nextval(oid) FROM pg_class WHERE relkind = 'S'");
    cluster.assert_in_lockstep();
}

#[test]
fn random_damage_to_random_schemas_is_mended_under_concurrent_changes() {
    let (cluster, mut random) = (Cluster::start(), StdRng::seed_from_u64(seed()));
    let tables = create_tables(&cluster, seed());
    for (strategy, start) in [("auto", 0), ("full", 100)] {
        change(&cluster, &tables, seed(), start..start + 25);
        cluster.admin("POST", "/v1/nodes/c/deactivate");
        let mut vandal = cluster.node("c").connect_to("postgres");
        for number in 0..30 {
            let table = random.random_range(0..TABLES);
            let mut columns = tables[table].lock().unwrap().clone();
            let damage = match number % 10 {
                9 => change_schema(table, &mut columns, 9000 + start + number, &mut random),
                _ => change_rows(table, &columns, &mut random),
            };
            let _ = vandal.attempt(&damage);
        }
        change(&cluster, &tables, seed(), start + 25..start + 35);
        let path = format!("/v1/nodes/c/activate?strategy={strategy}");
        let report = std::thread::scope(|scope| {
            let activation = scope.spawn(|| cluster.admin("POST", &path));
            change(&cluster, &tables, seed(), start + 35..start + 70);
            activation.join().unwrap()
        });
        assert!(report["inserted"].as_u64() > Some(0), "{report}");
        assert_eq!(cluster.admin("POST", "/v1/verify")["differences"].to_string(), "[]");
    }
    cluster.sql("SELECT nextval(oid) FROM pg_class WHERE relkind = 'S'");
    cluster.assert_in_lockstep();
}
