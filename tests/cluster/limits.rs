//! What a client can make the proxy keep or do, and what it gets past a limit.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::harness::wire::*;
use crate::harness::*;

const MIB: usize = 1 << 20;

/// Caps the proxy's processor time, and what it may add to its memory. Past either it dies.
fn capped() -> Cluster {
    let cluster = Cluster::start();
    let memory = format!("--data={}", cluster.memory("VmData") + 1024 * MIB);
    lockstep::sandbox::run(std::process::Command::new("prlimit").args([
        "--cpu=80",
        &memory,
        "--pid",
        &cluster.proxy_pid().to_string(),
    ]))
    .unwrap();
    cluster
}

fn has_error(replies: &[String], code: &str) -> bool {
    replies.iter().any(|reply| reply.starts_with('E') && reply.contains(&format!("|C{code}|")))
}

#[test]
fn texts_that_are_long_deep_or_many_take_time_in_proportion() {
    let cluster = capped();
    let mut session = cluster.connect();
    for (text, expected) in [
        (format!("SELECT {}1{}", "(".repeat(200_000), ")".repeat(200_000)), "42601"),
        (format!("SELECT 1 {}", "/* ".repeat(200_000)), "42601"),
        (format!("SELECT {}", "create temp ".repeat(50_000)), "42601"),
        (format!("DO $$ {} $$", "explain a; copy b ".repeat(30_000)), "42601"),
        ("a;".repeat(1_000_002), "54000"),
    ] {
        assert_eq!(session.fails(&text), expected, "{text:.30}");
    }
    session.run(&"BEGIN; COMMIT;".repeat(30_000));
    session.run(&(0..2000).map(|number| format!("SET a.k{number} = 1;")).collect::<String>());
    assert_eq!(session.run("SHOW a.k1999"), "1");
    let frames = "\"\nPL/".repeat(30_000);
    session.run(&format!("CREATE TABLE t (); DO $d$ BEGIN EXECUTE $e$COMMENT ON TABLE t IS '{frames}'$e$; END $d$"));
    assert_eq!(cluster.on_every_node("SELECT length(obj_description('t'::regclass))"), frames.len().to_string());
    assert!(cluster.peak_memory() < 200 * MIB, "it took {} MiB", cluster.peak_memory() / MIB);
}

#[test]
fn statements_portals_and_pipelines_are_bounded() {
    let cluster = capped();
    let mut raw = Raw::log_in(cluster.port);
    let long = format!("SELECT 1 /*{}*/", " ".repeat(10 * MIB));
    let close = |name: &str| frame(b'C', &[b"S", name.as_bytes(), b"\0"]);
    raw.exchange(&[query("BEGIN")]);
    for _ in 0..30 {
        assert_eq!(raw.exchange(&[parse("p", &long), close("p"), sync()]), ["1", "3", "Z T"]);
    }
    assert!(cluster.peak_memory() < 200 * MIB, "closed statements took {} MiB", cluster.peak_memory() / MIB);
    let kept = (0..)
        .take_while(|number| !has_error(&raw.exchange(&[parse(&format!("s{number}"), &long), sync()]), "54000"))
        .count();
    assert_eq!(kept, 25);
    raw.exchange(&[query("ROLLBACK")]);
    assert_eq!(raw.exchange(&[close("s0"), parse("p", "SELECT 1"), sync()]), ["3", "1", "Z I"]);

    // The replies are read meanwhile, as PostgreSQL itself would need.
    let bind_as = |number: u32| frame(b'B', &[number.to_string().as_bytes(), b"\0p", &[0; 7]]);
    let pipeline: Vec<u8> = (0..100_001).flat_map(bind_as).chain(sync()).collect();
    let mut stream = raw.stream.try_clone().unwrap();
    let writing = std::thread::spawn(move || stream.write_all(&pipeline).unwrap());
    let replies = raw.read_until(b'Z', 1);
    writing.join().unwrap();
    assert!(replies.len() == 100_002 && has_error(&replies, "54000"));

    raw.send(&[frame(b'E', &[&[b'x'; 20_000]])]);
    assert!(has_error(&raw.read_until(b'Z', 1), "08P01"));
}

#[test]
fn a_client_that_stalls_or_stops_reading_holds_up_nobody() {
    let cluster = Cluster::start();
    cluster.connect().each(&["CREATE TABLE t (n int)", "CREATE DATABASE d"]);
    let [mut deaf, mut mute, mut committer] = [(); 3].map(|()| Raw::log_in(cluster.port));
    let mut greedy = Raw::log_in(cluster.port);
    greedy.send(&[query("SELECT repeat('x', 1000) FROM generate_series(1, 1000000)")]);
    mute.send(&[query("INSERT INTO t VALUES (1)")[..10].to_vec()]);
    committer.send(&[query("BEGIN; INSERT INTO t VALUES (2)"), parse("", "COMMIT"), bind("")]);
    // At some length the reply fills the socket and the proxy's buffer, and still ends.
    let rounds = [query("SELECT repeat('x', 60000)"), query("DROP DATABASE IF EXISTS nothing")].concat();
    deaf.send(&[rounds.repeat(200)]);
    let progress = || {
        cluster.node("a").sql(
            "SELECT max(query_start) FROM pg_stat_activity WHERE query LIKE 'SELECT repeat%' OR query LIKE '%nothing'",
        )
    };
    until("the deaf client's session has come to rest", || {
        let before = progress();
        cluster.connect().each(&[
            "ALTER DATABASE d RENAME TO e",
            "ALTER DATABASE e RENAME TO d",
            "INSERT INTO t VALUES (3)",
            "TABLE t",
        ]);
        progress() == before
    });
    assert_eq!(cluster.on_every_node("SELECT DISTINCT n FROM t"), "3");
    assert!(cluster.peak_memory() < 100 * MIB, "it took {} MiB", cluster.peak_memory() / MIB);
}

#[test]
fn strangers_wrong_passwords_and_http_requests_are_bounded() {
    let mut cluster = Cluster::unstarted(CALM, "");
    cluster.open_files = Some(400);
    cluster.serve();
    let mut silent: Vec<_> = (0..300).map(|_| Raw::open(cluster.port)).collect();
    cluster.sql("CREATE ROLE known LOGIN PASSWORD 'other'");
    assert!(silent[0].read().is_none());

    // These have their challenges before the limit is reached, and answer after that.
    let mut early = [(); 2].map(|()| Raw::open(cluster.port));
    for raw in &mut early {
        raw.send(&[packet(&[&(3u32 << 16).to_be_bytes(), b"user\0unknown\0\0"])]);
        raw.send(&[frame(b'p', &[b"SCRAM-SHA-256\0", &11u32.to_be_bytes(), b"n,,n=,r=abc"])]);
        raw.read_until(b'R', 2);
    }
    let attempt = |user| code(&Session::open(cluster.port, user, "postgres").err().unwrap()).to_owned();
    for user in ["known", "unknown"] {
        let mut outcomes = std::iter::repeat_with(|| attempt(user));
        assert!(outcomes.by_ref().take(100).all(|outcome| outcome == "28P01"));
        assert_eq!(outcomes.take(10_000).find(|outcome| outcome != "28P01").unwrap(), "28000");
    }
    // The count can start anew just before one of them answers.
    assert!(early.iter_mut().any(|raw| {
        (0..10_000).any(|_| attempt("unknown") == "28000")
            && has_error(&raw.exchange(&[frame(b'p', &[b"c=biws"])]), "28000")
    }));
    assert_eq!(cluster.sql("SELECT 1"), "1");

    let answer = |head: &str, body: &str| {
        let (mut stream, mut answer) = (TcpStream::connect(("127.0.0.1", cluster.admin_port)).unwrap(), Vec::new());
        let fixed = format!("Connection: close\r\nAuthorization: Bearer {PASSWORD}\r\nContent-Type: application/json");
        let _ =
            write!(stream, "POST /v1/nodes HTTP/1.1\r\n{fixed}\r\nContent-Length: {}\r\n{head}\r\n{body}", body.len());
        let _ = stream.read_to_end(&mut answer);
        String::from_utf8(answer).unwrap()
    };
    assert_contains(&answer("", &" ".repeat(70_000)), "length limit exceeded");
    assert_contains(&answer(&format!("X: {}\r\n", "x".repeat(200_000)), ""), "431");
    let idle: Vec<_> = (0..300).map(|_| TcpStream::connect(("127.0.0.1", cluster.admin_port)).unwrap()).collect();
    assert_eq!((&idle[0]).read(&mut [0]).unwrap(), 0);
    cluster.sql("CREATE DATABASE d");
    assert!(cluster.is_healthy());
}
