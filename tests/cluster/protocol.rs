//! Promise 6: on the wire, Lockstep is one PostgreSQL server.

use std::io::Write;

use postgres::fallible_iterator::FallibleIterator;

use crate::harness::wire::*;
use crate::harness::*;

const SCHEMA: &str = "CREATE TABLE t (id int PRIMARY KEY, note text);
    CREATE TABLE late (id int REFERENCES t DEFERRABLE INITIALLY DEFERRED);
    CREATE PROCEDURE twice(n int) LANGUAGE plpgsql AS $$ BEGIN INSERT INTO t VALUES (n); COMMIT; INSERT INTO t VALUES (n); END $$;
    CREATE FUNCTION seen() RETURNS text LANGUAGE sql AS 'SELECT current_query()'";

/// What to send, and the tag and number of the frames that end the answer.
type Exchange = (Vec<Vec<u8>>, u8, usize);

fn simple(sql: &str) -> Exchange {
    (vec![query(sql)], b'Z', 1)
}

fn rounds(frames: Vec<Vec<u8>>) -> Exchange {
    let count = frames.iter().filter(|frame| b"SQF".contains(&frame[0])).count();
    (frames, b'Z', count)
}

/// Has the same conversation with the proxy and with a plain server, and compares every frame.
/// That must hold with shared backends too, and however the network cuts up the nodes' replies.
fn assert_same_replies(exchanges: &[Exchange]) {
    Cluster::in_each_pool_mode().for_each(|cluster| assert_same_replies_through(&cluster, exchanges));

    let mut cluster = Cluster::unstarted("", "");
    cluster.nodes.iter_mut().for_each(Node::put_behind_a_link);
    cluster.configure(CALM);
    cluster.serve();
    cluster.nodes.iter().for_each(Node::drip);
    assert_same_replies_through(&cluster, exchanges);
}

fn assert_same_replies_through(cluster: &Cluster, exchanges: &[Exchange]) {
    let plain = Node::new(&cluster.sandbox, "plain", &cluster.nodes[0].server.programs, "");
    let (mut ours, mut theirs) = (Raw::log_in(cluster.port), Raw::log_in(plain.server.port));
    for (frames, last, count) in
        [simple(SCHEMA)].iter().chain(exchanges).chain(&[simple("SELECT * FROM t ORDER BY id")])
    {
        ours.send(frames);
        theirs.send(frames);
        assert_eq!(
            ours.read_until(*last, *count),
            theirs.read_until(*last, *count),
            "after {}",
            frames.concat().escape_ascii()
        );
    }
    cluster.assert_in_lockstep();
}

#[test]
fn simple_queries_get_the_replies_that_one_server_gives() {
    let queries = [
        "",
        " ; -- nothing",
        "INSERT INTO t VALUES (1, seen()) RETURNING *",
        "INSERT INTO t VALUES (1)",
        "INSERT INTO t VALUES ($1)",
        "UPDATE t SET",
        "INSERT INTO t VALUES (2); UPDATE t SET",
        "INSERT INTO t VALUES (2); INSERT INTO t VALUES ('unclosed",
        "INSERT INTO t VALUES (2, 'é'); CREATE TABLE \"ü\" (a int); CREATE TABLE u (a nosuchtype)",
        "INSERT INTO t VALUES (2); COMMIT; INSERT INTO t VALUES (3); SELECT 1/0",
        "BEGIN; INSERT INTO t VALUES (4); COMMIT AND CHAIN; INSERT INTO t VALUES (5); ROLLBACK; SELECT 1 -- the end",
        "INSERT INTO late VALUES (99)",
        "INSERT INTO t VALUES (6); INSERT INTO late VALUES (99)",
        "BEGIN",
        "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE",
        "INSERT INTO late VALUES (99)",
        "COMMIT",
        "BEGIN",
        "INSERT INTO t VALUES (7); SAVEPOINT s; SELECT 1/0",
        "SELECT 1",
        "ROLLBACK TO s; COMMIT",
        "BEGIN; INSERT INTO t VALUES (8); SELECT 1/0",
        "COMMIT",
        "COMMIT",
        "LOCK t",
        "DECLARE c CURSOR FOR DELETE FROM t",
        "LOCK t; INSERT INTO t VALUES (9)",
        "VACUUM t; SELECT 1",
        "VACUUM t",
        "CALL twice(10)",
        "DO $$ BEGIN INSERT INTO t VALUES (11); COMMIT; RAISE NOTICE 'between'; INSERT INTO t VALUES (12); END $$",
        "CALL twice(13); SELECT 1",
        "CREATE INDEX CONCURRENTLY ON t (note)",
        "PREPARE p AS INSERT INTO t VALUES ($1); EXECUTE p(14)",
        "EXECUTE p(15)",
        "CREATE TABLE gone (n int)",
        "PREPARE outlives_its_table AS INSERT INTO gone VALUES (1)",
        "DROP TABLE gone",
        "EXECUTE outlives_its_table",
        "SELECT name FROM pg_prepared_statements ORDER BY name",
        "COPY (DELETE FROM t WHERE id = 15 RETURNING id) TO STDOUT",
        "SET TimeZone = 'Asia/Tokyo'; INSERT INTO t VALUES (16)",
        "SET standard_conforming_strings = off",
        "INSERT INTO t VALUES (17, 'a\\'; b'); INSERT INTO t VALUES (18)",
        "DISCARD ALL",
    ];
    assert_same_replies(&queries.map(simple));
}

#[test]
fn extended_queries_and_pipelines_get_the_replies_that_one_server_gives() {
    let describe = |name: &str| frame(b'D', &[b"S", name.as_bytes(), b"\0"]);
    let close = |name: &str| frame(b'C', &[b"S", name.as_bytes(), b"\0"]);
    let insert = |id: u32| run(&format!("INSERT INTO t VALUES ({id})"));
    assert_same_replies(&[
        // Parse, Describe and Flush with no Sync, and a Close after a failed Parse.
        (vec![parse("p", "INSERT INTO t VALUES (1) RETURNING id"), describe("p"), flush()], b'T', 1),
        (vec![bind("p"), execute(0), flush()], b'C', 1),
        rounds(vec![sync()]),
        (vec![parse("q", "SELEC"), describe("q"), flush()], b'E', 1),
        rounds(vec![close("q"), sync(), close("q"), sync()]),
        // An error in the middle of a pipeline.
        rounds(vec![insert(2), insert(1), insert(3), sync(), insert(4), sync()]),
        rounds(vec![run("BEGIN"), insert(5), insert(1), sync(), run("COMMIT"), sync()]),
        rounds(vec![
            run("BEGIN"),
            sync(),
            run("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"),
            insert(6),
            run("COMMIT"),
            insert(7),
            insert(1),
            sync(),
        ]),
        rounds(vec![run("BEGIN"), run("INSERT INTO late VALUES (99)"), run("COMMIT"), insert(8), sync()]),
        rounds(vec![run("INSERT INTO late VALUES (99)"), sync()]),
        rounds(vec![insert(9), run("COMMIT"), insert(1), sync()]),
        rounds(vec![run("BEGIN"), insert(10), query("INSERT INTO t VALUES (11); COMMIT")]),
        (vec![insert(1), query("INSERT INTO t VALUES (12)"), sync()], b'Z', 1),
        // The unnamed statement outlives a ticket, and a portal can be left half read.
        rounds(vec![
            parse("", "UPDATE t SET note = concat(note, 'x') RETURNING note"),
            bind(""),
            execute(1),
            execute(1),
            sync(),
            bind(""),
            execute(0),
            sync(),
        ]),
        rounds(vec![query("INSERT INTO t VALUES (13)"), bind(""), sync()]),
        rounds(vec![run("CALL twice(14)"), insert(15), sync()]),
        rounds(vec![run("CREATE UNIQUE INDEX CONCURRENTLY same ON t ((1))"), insert(16), sync()]),
        rounds(vec![run("CREATE INDEX CONCURRENTLY ON t (note)"), insert(17), sync()]),
        rounds(vec![run(""), sync(), sync()]),
        rounds((100..5100).map(insert).chain([sync()]).collect()),
        // A migration under a prepared statement fails it once, as it does on one server.
        rounds(vec![
            parse("all", "SELECT * FROM late"),
            sync(),
            query("ALTER TABLE late ADD more int"),
            bind("all"),
            execute(0),
            sync(),
        ]),
        rounds(vec![close("all"), parse("all", "SELECT * FROM late"), bind("all"), execute(0), sync()]),
    ]);
}

#[test]
fn copy_works_in_both_protocols_with_syncs_and_errors_inside_it() {
    let data = |text: &str| frame(b'd', &[text.as_bytes()]);
    let (done, start) = (|| frame(b'c', &[]), || run("COPY t (id) FROM STDIN"));
    let flood = || (0..200).map(|_| data(&"x".repeat(100_000)));
    assert_same_replies(&[
        (vec![start(), sync()], b'G', 1),
        (vec![data("1\n2"), flush(), sync(), data("\n"), done(), sync()], b'Z', 1),
        (vec![start(), sync()], b'G', 1),
        (vec![data("3\n"), frame(b'f', &[b"changed my mind\0"]), sync()], b'Z', 1),
        rounds(vec![run("COPY missing FROM STDIN"), sync()]),
        (
            vec![query("COPY t (id) FROM STDIN; COPY t (id) FROM STDIN;"), data("4\n"), done(), data("5\n"), done()],
            b'Z',
            1,
        ),
        // A large COPY that fails at its start, while the client keeps sending.
        (vec![query("COPY t FROM STDIN (FORMAT binary)")], b'G', 1),
        (flood().chain([done()]).collect(), b'Z', 1),
        (vec![query("COPY t FROM STDIN"), data(&format!("6\t{}\n", "y".repeat(300_000))), done()], b'Z', 1),
        simple("COPY t TO STDOUT"),
    ]);
}

/// Has a COPY fail while a long frame of its data is under way, and sends the frame's end after `meanwhile`.
fn fail_a_copy_mid_frame(cluster: &Cluster, meanwhile: impl FnOnce()) {
    // The first row is slow, so that the long frame has begun before the second row fails.
    cluster.sql("CREATE TABLE t (id int PRIMARY KEY, slow text DEFAULT pg_sleep(0.2))");
    let (mut raw, end) = (Raw::log_in(cluster.port), [frame(b'X', &[]), query("INSERT INTO t VALUES (1)")].concat());
    let long = frame(b'd', &[&[b'x'; 100_000], &end]);
    raw.send(&[query("COPY t (id) FROM STDIN")]);
    raw.read_until(b'G', 1);
    let replies = raw.exchange(&[frame(b'd', &[b"3\nno number\n"]), long[..long.len() - end.len()].into()]);
    assert_contains(&replies[0], "C22P02");
    meanwhile();
    let mut replies = raw.exchange(&[end, frame(b'c', &[]), query("INSERT INTO t VALUES (2)")]);
    // A new lead's parameters are reported.
    replies.retain(|reply| !reply.starts_with("S "));
    assert_eq!(replies, ["C INSERT 0 1", "Z I"]);
    assert_eq!(cluster.on_every_node("SELECT id FROM t"), "2");
}

#[test]
fn a_copy_that_fails_mid_frame_leaves_its_backend_fit_for_the_next_client() {
    for cluster in Cluster::in_each_pool_mode() {
        fail_a_copy_mid_frame(&cluster, || {
            assert_eq!(Raw::log_in(cluster.port).exchange(&[query("DELETE FROM t")]), ["C DELETE 0", "Z I"]);
        });
    }
}

#[test]
fn the_rest_of_a_failed_copys_frame_is_not_taken_for_messages_after_the_lead_changes() {
    for cluster in Cluster::in_each_pool_mode() {
        fail_a_copy_mid_frame(&cluster, || {
            cluster.admin("POST", "/v1/nodes/b/promote");
            cluster.settle();
        });
    }
}

#[test]
fn a_client_that_leaves_in_the_middle_of_a_copy_leaves_no_backend_behind() {
    let cluster = Cluster::start();
    cluster.sql(SCHEMA);
    let mut raw = Raw::log_in_with(cluster.port, 3 << 16, b"application_name\0leaver\0");
    raw.send(&[query("COPY t (id) FROM STDIN"), frame(b'd', &[b"1\n"])]);
    raw.read_until(b'G', 1);
    drop(raw);
    until("its backend is gone", || {
        cluster.sql("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'leaver'") == "0"
    });
    assert_eq!(cluster.on_every_node("SELECT count(*) FROM t"), "0");
}

#[test]
fn a_client_that_leaves_without_reading_still_has_its_writes_made() {
    let cluster = Cluster::start();
    cluster.sql(SCHEMA);
    Raw::log_in(cluster.port).send(&[
        query("INSERT INTO t SELECT 1 FROM pg_sleep(0.2)"),
        query("INSERT INTO t VALUES (2)"),
        frame(b'X', &[]),
    ]);
    until("both rows are there", || cluster.nodes[2].sql("SELECT count(*) FROM t") == "2");
}

#[test]
fn a_function_call_outside_a_transaction_is_replicated() {
    let cluster = Cluster::start();
    let lo_create = frame(b'F', &[&715u32.to_be_bytes(), b"\0\0\0\x01\0\0\0\x044242\0\0"]);
    assert_eq!(Raw::log_in(cluster.port).exchange(&[lo_create]), ["V |||\\x044242", "Z I"]);
    assert_eq!(cluster.on_every_node("SELECT oid FROM pg_largeobject_metadata"), "4242");
}

#[test]
fn a_cancel_stops_the_running_query_and_never_the_next() {
    let cluster = Cluster::start();
    cluster.sql(SCHEMA);
    let mut raw = Raw::log_in_with(cluster.port, (3 << 16) + 2, b"");
    assert_eq!((raw.key.len(), &raw.negotiated), (36, &None));
    raw.send(&[query("SELECT pg_sleep(600)")]);
    until("it sleeps", || cluster.sql("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'") == "1");
    Raw::cancel(cluster.port, &[&raw.key[..35], &[!raw.key[35]]].concat());
    assert_eq!(cluster.sql("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'"), "1");
    Raw::cancel(cluster.port, &raw.key);
    assert_contains(&raw.read_until(b'Z', 1).concat(), "C57014");

    let mut succeeded = 0;
    for id in 0..150 {
        raw.send(&[query(format!("INSERT INTO t SELECT {id} FROM pg_sleep({})", f64::from(id % 10) / 2000.0))]);
        Raw::cancel(cluster.port, &raw.key);
        let replies = raw.read_until(b'Z', 1);
        assert!(
            replies == ["C INSERT 0 1", "Z I"] || replies.len() == 2 && replies[0].contains("C57014"),
            "{replies:?}"
        );
        succeeded += usize::from(replies[0].starts_with('C'));
        assert_eq!(
            raw.exchange(&[query("SELECT 7 AS n FROM pg_sleep(0.002)")]),
            ["T n", "D |\\x01|||\\x017", "C SELECT 1", "Z I"]
        );
    }
    assert_eq!(cluster.on_every_node("SELECT count(*) FROM t"), succeeded.to_string());
}

#[test]
fn a_notification_comes_only_once_its_commit_is_safe() {
    let cluster = Cluster::start();
    let (mut listener, mut writer) = (cluster.connect(), cluster.connect());
    writer.run(SCHEMA);
    listener.run("LISTEN news");
    let before = cluster.metric("lockstep_journal_records_total");
    let writing = std::thread::spawn(move || writer.run("INSERT INTO t VALUES (1); NOTIFY news, 'one'"));
    assert_eq!(listener.0.notifications().blocking_iter().next().unwrap().unwrap().payload(), "one");
    assert_eq!(cluster.metric("lockstep_journal_records_total"), before + 1.0);
    writing.join().unwrap();
    listener.run("NOTIFY news, 'own'");
    assert_eq!(listener.0.notifications().iter().next().unwrap().unwrap().payload(), "own");
}

#[test]
fn start_up_options_and_client_encodings_reach_the_server() {
    let cluster = Cluster::start();
    let parameters = b"options\0-c work_mem=7MB --search-path=pg_catalog,public\0client_encoding\0SJIS\0backslash_quote\0on\0_pq_.x\0y\0";
    let mut raw = Raw::log_in_with(cluster.port, (3 << 16) + 9, parameters);
    assert_eq!(raw.negotiated.as_deref(), Some(b"\0\x03\0\x02\0\0\0\x01_pq_.x\0".as_slice()));
    assert_contains(&raw.exchange(&[query("SHOW work_mem")]).concat(), "7MB");
    // The second byte of this character is a backslash in ASCII.
    raw.exchange(&[query(
        b"CREATE TABLE public.\"\x95\\\" (a text DEFAULT E'\x95\\'); INSERT INTO \"\x95\\\" DEFAULT VALUES",
    )]);
    assert_eq!(cluster.on_every_node("SELECT a FROM 表"), "表");
    cluster.assert_in_lockstep();
}

#[test]
fn a_broken_packet_ends_only_its_own_connection() {
    let cluster = Cluster::start();
    let mut bystander = cluster.connect();
    for garbage in [
        b"GET / HTTP/1.1\r\n\r\n".to_vec(),
        packet(&[b"\0\x03\0\0user"]),
        packet(&[b"\0\x02\0\0"]),
        packet(&[b"\0\x03\0\0\0"]),
    ] {
        let mut raw = Raw::open(cluster.port);
        raw.send(&[garbage]);
        assert_contains(&raw.read_until(b'Z', 1).concat(), "FATAL");
    }
    for garbage in [
        frame(b'?', &[]),
        b"Q\0\0\0\x01".to_vec(),
        b"Q\x7f\xff\xff\xff".to_vec(),
        frame(b'Q', &[b"no end"]),
        frame(b'B', &[b"x"]),
        frame(b'D', &[]),
    ] {
        let mut raw = Raw::log_in(cluster.port);
        raw.stream.write_all(&garbage).unwrap();
        assert_contains(&raw.read_until(b'Z', 1).concat(), "C08P01");
    }
    assert_eq!(bystander.run("SELECT 1"), "1");
}

#[test]
fn ending_a_backend_ends_its_session_and_nothing_else() {
    let cluster = Cluster::start();
    cluster.sql(SCHEMA);
    let mut victim = Raw::log_in(cluster.port);
    cluster.sql(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = 'postgres' AND pid <> pg_backend_pid()",
    );
    assert_contains(&victim.read_until(b'Z', 1).concat(), "C57P01");
    cluster.sql("INSERT INTO t VALUES (1)");
    cluster.assert_in_lockstep();
}
