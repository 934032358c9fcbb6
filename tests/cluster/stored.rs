//! The files of a data folder: those of earlier releases open, and damaged ones are named.
//!
//! `tests/fixtures/VERSION` is the folder of a cluster that took an image of the table `t` with one row,
//! and then got two more rows, one of them in a bulk file, a new column, and a counter that was rolled back.
//! `VERSION.sql.gz` beside it makes that version's `lockstep` schema, with a counter and an entry in it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;

use crate::changes::consumer;
use crate::harness::*;

fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { [files(&path), vec![path]].concat() } else { vec![path] }).collect()
}

/// Three empty servers, which the folder's cluster takes for wiped nodes, and a spare one.
fn start() -> (Cluster, Node) {
    let cluster =
        Cluster::unstarted(&format!("{CALM}{}", consumer("feed", "{ file = 'feed.jsonl' }", "in_proxy = true")), "");
    let spare = Node::new(&cluster.sandbox, "spare", &cluster.nodes[0].server.programs, "");
    (cluster, spare)
}

fn put_fixture(cluster: &Cluster) {
    let _ = fs::remove_dir_all(cluster.data_dir());
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/1");
    lockstep::sandbox::run(Command::new("cp").args(["-rT", fixture]).arg(cluster.data_dir())).unwrap();
}

fn restore(cluster: &Cluster, into: &Node) -> Result<String, String> {
    cluster.cli(&["restore", "--until", "2999-01-01T00:00:00Z", "127.0.0.1", &into.server.port.to_string()])
}

#[test]
fn a_folder_of_format_1_opens_whole() {
    let (mut cluster, spare) = start();
    put_fixture(&cluster);
    cluster.launch();
    assert_eq!(cluster.status()[2]["reason"], "an admin deactivated it");
    assert_contains(&cluster.cli(&["events"]).unwrap(), "node a leads in epoch 1");
    assert_contains(&cluster.cli(&["problems"]).unwrap(), "shop/order was rolled back");
    let consumer = cluster.consumer("feed");
    assert!(consumer["snapshot_pending"] == true && consumer["position"].is_string(), "{consumer}");
    let changes = events(&cluster.http("GET", "/v1/changes?from=earliest&follow=false").1);
    assert_eq!(changes.iter().filter_map(|event| event["after"]["n"].as_i64()).collect::<Vec<_>>(), [1, 2, 3]);
    restore(&cluster, &spare).unwrap();
    assert_eq!(spare.sql("TABLE t ORDER BY n"), "1|new\n2|new\n3|new");
}

#[test]
fn nodes_with_a_schema_of_format_1_serve_and_keep_what_it_holds() {
    let mut cluster = Cluster::unstarted(CALM, "");
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/1.sql.gz");
    let schema = lockstep::sandbox::run(Command::new("zcat").arg(fixture)).unwrap();
    cluster.nodes.iter().for_each(|node| _ = node.sql(&schema));
    cluster.serve();
    assert_eq!(cluster.sql("SELECT lockstep.next_id('shop', 'order')"), "501");
    cluster.sql("CREATE TABLE t (id serial PRIMARY KEY); INSERT INTO t DEFAULT VALUES; CREATE ROLE r");
    cluster.admin("POST", "/v1/nodes/b/promote");
    assert_eq!(cluster.sql("INSERT INTO t DEFAULT VALUES RETURNING id"), "2");
    assert_eq!(cluster.admin("GET", "/v1/names?database=postgres")[0]["name"], "public.old");
    assert_eq!(cluster.admin("POST", "/v1/verify")["identical"], true);
    cluster.assert_in_lockstep();

    cluster.stop_proxy(Signal::SIGTERM);
    cluster.node("c").sql("UPDATE lockstep.installation SET version = 2");
    cluster.launch();
    cluster.await_failure("c", "version 2 of the lockstep schema");
}

#[test]
fn a_file_that_is_flipped_cut_or_newer_is_named_and_not_used() {
    let (mut cluster, spare) = start();
    let flip: fn(&mut Vec<u8>) = |bytes| bytes[30] ^= 1;
    let cut: fn(&mut Vec<u8>) = |bytes| bytes.truncate(30);
    let renew: fn(&mut Vec<u8>) = |bytes| bytes[11] = 2;
    for (damage, words) in [(flip, "is damaged"), (cut, "is damaged"), (renew, "has format version 2")] {
        for name in ["2.segment", "members.0", ".mark", "lineage", "state", "manifest", "0.sql", ".bulk"] {
            put_fixture(&cluster);
            let file =
                files(&cluster.data_dir()).into_iter().find(|file| file.to_str().unwrap().ends_with(name)).unwrap();
            let mut bytes = fs::read(&file).unwrap();
            damage(&mut bytes);
            fs::write(&file, bytes).unwrap();
            let complaint = if ["2.segment", "members.0", ".mark", "lineage"].contains(&name) {
                cluster.cli(&["serve"]).unwrap_err()
            } else {
                cluster.launch();
                let complaint = match name {
                    "state" => cluster.consumer("feed")["error"].to_string(),
                    ".bulk" => cluster.http("GET", "/v1/changes?from=earliest&follow=false").1,
                    _ => restore(&cluster, &spare).unwrap_err(),
                };
                cluster.stop_proxy(Signal::SIGKILL);
                complaint
            };
            assert_contains(&complaint, &format!("{name} {}", if name == "0.sql" { "is damaged" } else { words }));
        }
    }
    assert_eq!(spare.sql("SELECT to_regclass('t')"), "");
}

#[test]
fn all_that_the_proxy_stores_is_private() {
    let (mut cluster, _) = start();
    cluster.serve();
    cluster
        .connect()
        .each(&["CREATE TABLE t AS SELECT generate_series(1, 50000)", "SELECT lockstep.next_id('shop', 'order')"]);
    cluster.cli(&["image"]).unwrap();
    cluster.await_consumer("feed", "manager");
    for file in
        [files(&cluster.data_dir()), vec![cluster.data_dir(), cluster.sandbox.path().join("feed.jsonl")]].concat()
    {
        assert!(fs::metadata(&file).map_or(0, |found| found.permissions().mode() & 0o77) == 0, "{}", file.display());
    }
}
