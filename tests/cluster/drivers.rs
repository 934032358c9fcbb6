//! Real drivers doing real work. The programs are in `tests/drivers`, and `scripts/test` installs
//! what they need.

use std::io::{Read, Write};
use std::process::Command;

use crate::harness::*;

pub const JDBC: [&str; 3] = ["-cp", "/usr/share/java/postgresql.jar", "Jdbc.java"];

#[track_caller]
pub fn run(port: impl ToString, program: &str, arguments: &[&str]) {
    let mut command = Command::new(program);
    command.args(arguments).current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/drivers"));
    command.envs([
        ("PGHOST", "127.0.0.1"),
        ("PGPORT", &port.to_string()),
        ("PGUSER", "postgres"),
        ("PGPASSWORD", PASSWORD),
    ]);
    command.envs([
        ("PYTHONDONTWRITEBYTECODE", "1"),
        ("PYTHONPATH", "django_project"),
        ("DJANGO_SETTINGS_MODULE", "settings"),
    ]);
    lockstep::sandbox::run(&mut command).unwrap();
}

fn leaves_items(program: &str, script: &str, count: &str) {
    for cluster in Cluster::in_each_pool_mode() {
        run(cluster.port, program, &[script]);
        assert_eq!(cluster.on_every_node("SELECT count(*) FROM items"), count);
        cluster.assert_in_lockstep();
    }
}

#[test]
fn psycopg() {
    leaves_items("python3", "with_psycopg.py", "20510");
}

#[test]
fn asyncpg() {
    leaves_items("python3", "with_asyncpg.py", "9000");
}

#[test]
fn node_postgres() {
    leaves_items("node", "with_node.js", "201");
}

#[test]
fn jdbc_and_its_large_object_after_a_failover() {
    for cluster in Cluster::in_each_pool_mode() {
        run(cluster.port, "java", &JDBC);
        cluster.assert_in_lockstep();
        cluster.lead().kill();
        run(cluster.port, "java", &[&JDBC[..], &["read"]].concat());
    }
}

#[test]
fn django_migrates_and_runs_its_tests_in_databases_that_it_creates() {
    let cluster = Cluster::start();
    cluster.sql("CREATE DATABASE shop");
    run(cluster.port, "python3", &["-m", "django", "migrate"]);
    run(cluster.port, "python3", &["-m", "django", "test", "shop", "--parallel=2", "--noinput"]);
    assert_eq!(cluster.on_every_node("SELECT count(*) FROM pg_database WHERE datname LIKE 'test%'"), "0");
    assert_eq!(cluster.node("c").connect_to("shop").run("SELECT count(token) FROM shop_order"), "1");
    cluster.assert_in_lockstep();
}

#[test]
fn tokio_postgres_and_psql() {
    let cluster = Cluster::start();
    let script = "CREATE TYPE mood AS ENUM ('ok');\nCREATE TABLE items (id int, mood mood) \\; SELECT 1;\nCOPY items FROM stdin;\n1\tok\n\\.\n\\d items\n";
    let script = cluster.sandbox.write("script.sql", script).unwrap().display().to_string();
    assert_contains(
        &cluster.run("psql", &["-X", "--single-transaction", "--set=ON_ERROR_STOP=1", "--file", &script]),
        "COPY 1",
    );

    let Session(mut client) = cluster.connect();
    let mut writer = client.copy_in("COPY items (id) FROM STDIN").unwrap();
    (2..=50_000).for_each(|id| writeln!(writer, "{id}").unwrap());
    assert_eq!(writer.finish().unwrap(), 49_999);
    drop(client.copy_in("COPY items (id) FROM STDIN").unwrap());
    let mut text = String::new();
    client.copy_out("COPY items TO STDOUT").unwrap().read_to_string(&mut text).unwrap();
    assert_eq!(text.lines().count(), 50_000);

    let by_mood = client.prepare("UPDATE items SET id = -id WHERE mood = $1::text::mood RETURNING mood").unwrap();
    assert_eq!(by_mood.columns()[0].type_().name(), "mood");
    assert_eq!(client.execute(&by_mood, &[&"ok"]).unwrap(), 1);
    cluster.assert_in_lockstep();
}
