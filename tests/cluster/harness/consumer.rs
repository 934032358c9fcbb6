//! The consumer's end of a change feed: the utility's process, a webhook's server, and a copy of the tables.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use axum::http::{HeaderMap, StatusCode};
use parking_lot::Mutex;
use serde_json::Value;

use super::{Cluster, until};

/// A process that is killed when this is dropped.
pub struct Process(pub Child);

/// An HTTP server that takes events from whoever has the token "sesame".
pub struct Webhook {
    pub url: String,
    batches: Arc<Mutex<Vec<String>>>,
    /// It fails this many of the next requests.
    pub refusals: Arc<AtomicU32>,
    _runtime: tokio::runtime::Runtime,
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl Webhook {
    pub fn start() -> Webhook {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let (batches, refusals) = (Arc::<Mutex<Vec<String>>>::default(), Arc::<AtomicU32>::default());
        let (taken, left) = (batches.clone(), refusals.clone());
        let receive = async move |headers: HeaderMap, batch: String| {
            let is_refused = left.try_update(Ordering::SeqCst, Ordering::SeqCst, |left| left.checked_sub(1)).is_ok();
            if is_refused || headers["authorization"] != "Bearer sesame" {
                return StatusCode::SERVICE_UNAVAILABLE;
            }
            taken.lock().push(batch);
            StatusCode::NO_CONTENT
        };
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("http://{}/hook?key=sesame", listener.local_addr().unwrap());
        runtime.spawn(
            axum::serve(listener, axum::Router::new().route("/hook", axum::routing::post(receive))).into_future(),
        );
        Webhook { url, batches, refusals, _runtime: runtime }
    }

    pub fn events(&self) -> Vec<Value> {
        self.batches.lock().iter().flat_map(|batch| events(batch)).collect()
    }

    /// How many events each request had.
    pub fn batches(&self) -> Vec<usize> {
        self.batches.lock().iter().map(|batch| batch.lines().count()).collect()
    }
}

impl Cluster {
    /// Starts `lockstep` with its standard output in a file of the sandbox, and its log in the proxy's.
    pub fn spawn(&self, arguments: &[&str], output: &str) -> Process {
        let open =
            |name| Stdio::from(File::options().create(true).append(true).open(self.sandbox.path().join(name)).unwrap());
        Process(self.command(arguments).stdout(open(output)).stderr(open("proxy.log")).spawn().unwrap())
    }

    pub fn consumer(&self, name: &str) -> Value {
        self.admin("GET", "/v1/consumers")
            .as_array()
            .unwrap()
            .iter()
            .find(|status| status["name"] == name)
            .unwrap()
            .clone()
    }

    /// Waits until a consumer has committed all that there is, with this worker.
    #[track_caller]
    pub fn await_consumer(&self, name: &str, worker: &str) {
        until(&format!("the {worker} has caught up for {name}"), || {
            let status = self.consumer(name);
            status["worker"] == worker && status["behind"] == 0 && status["snapshot_pending"] == false
        });
    }

    pub fn events_in(&self, file: impl AsRef<Path>) -> Vec<Value> {
        events(&fs::read_to_string(self.sandbox.path().join(file)).unwrap())
    }

    /// Builds a table, whose key is `id`, from events, and compares it with the nodes'. With `is_exact`, no
    /// event may come twice.
    #[track_caller]
    pub fn assert_rebuilt(&self, table: &str, events: &[Value], is_exact: bool) {
        let mut rows = BTreeMap::new();
        for event in events.iter().filter(|event| event["source"]["table"] == table) {
            let ([before, after], op) = (["before", "after"].map(|side| event[side]["id"].as_i64()), &event["op"]);
            if op == "t" {
                rows.clear();
            }
            let was_there = before.is_none_or(|id| rows.remove(&id).is_some());
            let is_new = after.is_none_or(|id| rows.insert(id, event["after"].clone()).is_none());
            assert!(!is_exact || was_there && is_new, "out of place: {event}");
        }
        let expected = self.on_every_node(&format!("SELECT to_json(whole) FROM {table} whole ORDER BY id"));
        assert!(rows.values().eq(&self::events(&expected)), "{} rows for {}", rows.len(), expected.lines().count());
    }
}

pub fn events(lines: &str) -> Vec<Value> {
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}
