//! Three nodes and a proxy, and the means to break and to check them.

mod browser;
mod consumer;
mod disk;
mod failure;
mod link;
mod node;
mod pair;
mod session;
pub mod template;
pub mod wire;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::{Duration, Instant};

pub use browser::Browser;
pub use consumer::{Webhook, events};
pub use disk::SmallDisk;
use lockstep::sandbox::{self, Sandbox};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
pub use node::Node;
pub use pair::{Member, Pair};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::Value;
pub use session::{Session, code};

pub const EXECUTABLE: &str = env!("CARGO_BIN_EXE_lockstep");
const NAMES: [&str; 3] = ["a", "b", "c"];
const DATA_DIR: &str = "lockstep-data";
pub const PASSWORD: &str = "secret";
/// Nothing that a test waits for takes this long, even on a busy machine.
const PATIENCE: Duration = Duration::from_secs(90);
/// Tests share a busy machine, where a follower can be slow without a fault.
pub const HEALING: &str = "[timeouts]\nlag = '60s'\nnode = '20s'";
/// The same, where a node that replay cannot bring back stays out, so that its reason can be seen.
pub const CALM: &str = "[recovery]\nautomatic = false\n[timeouts]\nlag = '60s'\nnode = '20s'";

pub struct Cluster {
    executable: PathBuf,
    pub proxy: Proxy,
    pub nodes: Vec<Node>,
    pub sandbox: Sandbox,
    /// A second proxy's, to show after a failure.
    other_log: Option<PathBuf>,
    /// The limit on open files that the proxy is started with.
    pub open_files: Option<u32>,
}

/// One proxy. Its data folder and its log are beside its configuration.
pub struct Proxy {
    process: Option<consumer::Process>,
    pub port: u16,
    pub admin_port: u16,
    pub config: PathBuf,
}

impl Proxy {
    fn new(folder: &Path) -> Proxy {
        let [port, admin_port] = [(); 2].map(|()| sandbox::free_port().unwrap());
        Proxy { process: None, port, admin_port, config: folder.join("lockstep.toml") }
    }

    fn log_file(&self) -> PathBuf {
        self.config.with_file_name("proxy.log")
    }
}

fn agent() -> ureq::Agent {
    ureq::Agent::config_builder().proxy(None).http_status_as_error(false).timeout_global(Some(PATIENCE)).build().into()
}

/// Polls until `probe` gives something.
#[track_caller]
pub fn eventually<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(what, || holds().then_some(()));
}

#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}

pub fn printed(output: &Output) -> String {
    format!("{}{}", String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr))
}

/// Writes `NAME.ca`, and `NAME.crt` and `NAME.key` for a host, into the cluster's folder.
pub fn certify(cluster: &Cluster, name: &str, host: &str) {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, name);
    let (authority, key) =
        (CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap(), KeyPair::generate().unwrap());
    let mut certificate = CertificateParams::new([host.into()]).unwrap();
    certificate.distinguished_name.remove(DnType::CommonName);
    certificate.distinguished_name.push(DnType::OrganizationName, name);
    let certificate = certificate.signed_by(&key, &authority).unwrap();
    for (extension, pem) in [("ca", authority.pem()), ("crt", certificate.pem()), ("key", key.serialize_pem())] {
        cluster.sandbox.write(&format!("{name}.{extension}"), &pem).unwrap();
    }
}

impl Cluster {
    pub fn start() -> Cluster {
        Cluster::with(CALM)
    }

    pub fn in_each_pool_mode() -> impl Iterator<Item = Cluster> {
        ["session", "transaction"].into_iter().map(|mode| Cluster::with(&format!("pool_mode = '{mode}'\n{CALM}")))
    }

    /// A serving cluster. A first start is slow, so it goes on from a copy of one that has had it.
    pub fn with(settings: &str) -> Cluster {
        let (sandbox, programs) = (Sandbox::new(PASSWORD).unwrap(), sandbox::programs().unwrap());
        let copy = |from: &Path, to: &Path| {
            NAMES.iter().chain([&DATA_DIR]).for_each(|name| template::copy(&from.join(name), &to.join(name)))
        };
        let founded = template::kept("cluster", &programs, Some(&std::env::current_exe().unwrap()), |draft| {
            let mut first = Cluster::first_start(CALM, "");
            assert!(first.stop_proxy(Signal::SIGTERM));
            first.nodes.iter().for_each(|node| node.server.stop("fast").unwrap());
            copy(first.sandbox.path(), draft);
        });
        copy(&founded, sandbox.path());
        let nodes = NAMES.map(|name| Node::open(&sandbox, name, &programs, ""));
        let mut cluster = Cluster::over(sandbox, nodes.into(), settings);
        cluster.serve();
        cluster
    }

    /// A cluster that serves for the first time, and so in epoch 1.
    pub fn first_start(settings: &str, node_settings: &str) -> Cluster {
        let mut cluster = Cluster::unstarted(settings, node_settings);
        cluster.serve();
        cluster
    }

    /// Running nodes, and a configuration for them.
    pub fn unstarted(settings: &str, node_settings: &str) -> Cluster {
        let programs = sandbox::programs().unwrap();
        Cluster::of([&programs; 3].map(PathBuf::as_path), settings, node_settings)
    }

    pub fn of(programs: [&Path; 3], settings: &str, node_settings: &str) -> Cluster {
        let sandbox = Sandbox::new(PASSWORD).unwrap();
        let nodes = NAMES
            .iter()
            .zip(programs)
            .map(|(name, programs)| Node::new(&sandbox, name, programs, node_settings))
            .collect();
        Cluster::over(sandbox, nodes, settings)
    }

    fn over(sandbox: Sandbox, nodes: Vec<Node>, settings: &str) -> Cluster {
        failure::watch();
        let cluster = Cluster {
            executable: EXECUTABLE.into(),
            proxy: Proxy::new(sandbox.path()),
            nodes,
            sandbox,
            other_log: None,
            open_files: None,
        };
        cluster.configure(settings);
        cluster
    }

    pub fn configure(&self, settings: &str) {
        let nodes: Vec<_> = self.nodes.iter().map(|node| (node.name(), node.address())).collect();
        fs::write(&self.config, self.sandbox.configuration(self.port, self.admin_port, &nodes, settings)).unwrap();
    }

    /// Gives a node a weight in the configuration.
    pub fn weigh(&self, name: &str, weight: u16) {
        let line = format!("name = \"{name}\"\n");
        self.edit(&line, &format!("{line}weight = {weight}\n"));
    }

    /// Replaces a part of the configuration.
    pub fn edit(&self, from: &str, to: &str) {
        fs::write(&self.config, fs::read_to_string(&self.config).unwrap().replace(from, to)).unwrap();
    }

    /// Runs one of the examples in place of `lockstep`. A plain `cargo test` builds them.
    pub fn use_example(&mut self, name: &str) {
        self.executable = self.executable.with_file_name("examples").join(name);
    }

    pub fn data_dir(&self) -> PathBuf {
        self.config.with_file_name(DATA_DIR)
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.executable);
        command.arg("--config").arg(&self.config).args(arguments);
        command
    }

    /// Runs `lockstep`, and gives what it printed as a success or a failure.
    pub fn cli(&self, arguments: &[&str]) -> Result<String, String> {
        let output = self.command(arguments).output().unwrap();
        if output.status.success() { Ok(printed(&output)) } else { Err(printed(&output)) }
    }

    /// Starts the proxy, and waits only for its admin port.
    pub fn launch(&mut self) {
        let log = File::options().create(true).append(true).open(self.log_file()).unwrap();
        let mut command = self.command(&["serve"]);
        if let Some(limit) = self.open_files {
            let serve = std::mem::replace(&mut command, Command::new("prlimit"));
            command.arg(format!("--nofile={limit}")).arg(serve.get_program()).args(serve.get_args());
        }
        self.proxy.process = Some(consumer::Process(command.stderr(log).spawn().unwrap()));
        until("the admin port answers", || {
            assert!(
                self.proxy.process.as_mut().unwrap().0.try_wait().unwrap().is_none(),
                "the proxy has stopped: {}",
                self.log()
            );
            self.try_http("GET", "/health", None).is_some()
        });
    }

    /// Starts the proxy, and waits until every node is active.
    pub fn serve(&mut self) {
        self.launch();
        self.settle();
    }

    pub fn settle(&self) {
        until("every node is active", || self.states().iter().all(|state| state == "active") && self.is_healthy());
    }

    /// The most memory that the proxy has had, in bytes.
    pub fn peak_memory(&self) -> usize {
        self.memory("VmHWM")
    }

    pub fn memory(&self, field: &str) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.proxy_pid())).unwrap();
        status
            .lines()
            .find_map(|line| line.strip_prefix(field)?[1..].trim().strip_suffix(" kB")?.parse::<usize>().ok())
            .unwrap()
            * 1024
    }

    pub fn is_healthy(&self) -> bool {
        self.try_http("GET", "/health", None).is_some_and(|(status, _)| status == 200)
    }

    pub fn proxy_pid(&self) -> u32 {
        self.proxy.process.as_ref().unwrap().0.id()
    }

    pub fn signal_proxy(&self, signal: Signal) {
        kill(Pid::from_raw(self.proxy_pid() as i32), signal).unwrap();
    }

    /// Signals the proxy, and says whether it then exited with success.
    pub fn stop_proxy(&mut self, signal: Signal) -> bool {
        self.signal_proxy(signal);
        self.proxy.process.take().unwrap().0.wait().unwrap().success()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.log_file()).unwrap_or_default()
    }

    pub fn try_http(&self, method: &str, path: &str, token: Option<&str>) -> Option<(u16, String)> {
        let mut request =
            ureq::http::Request::builder().method(method).uri(format!("http://127.0.0.1:{}{path}", self.admin_port));
        if let Some(token) = token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let mut response = agent().run(request.body("").unwrap()).ok()?;
        Some((response.status().as_u16(), response.body_mut().read_to_string().ok()?))
    }

    pub fn http(&self, method: &str, path: &str) -> (u16, String) {
        self.try_http(method, path, Some(PASSWORD)).expect("the admin port answers")
    }

    /// An admin call that must succeed.
    #[track_caller]
    pub fn admin(&self, method: &str, path: &str) -> Value {
        let (status, body) = self.http(method, path);
        assert_eq!(status, 200, "{method} {path}: {body}");
        serde_json::from_str(&body).unwrap()
    }

    pub fn status(&self) -> Vec<Value> {
        self.admin("GET", "/v1/nodes").as_array().unwrap().clone()
    }

    pub fn states(&self) -> Vec<String> {
        self.status().iter().map(|node| node["state"].as_str().unwrap().to_owned()).collect()
    }

    /// Waits until a node is in a state, and gives the reason shown.
    #[track_caller]
    pub fn await_state(&self, name: &str, state: &str) -> String {
        let find = || self.status().into_iter().find(|node| node["name"] == name && node["state"] == state);
        eventually(&format!("{name} is {state}"), find)["reason"].as_str().unwrap_or_default().to_owned()
    }

    /// Waits until a node has failed for a reason with these words in it.
    #[track_caller]
    pub fn await_failure(&self, name: &str, words: &str) {
        until(&format!("{name} has failed with {words:?}"), || self.await_state(name, "failed").contains(words));
    }

    pub fn lead(&self) -> &Node {
        self.node(
            eventually("a node leads", || self.status().into_iter().find(|node| node["lead"] == true))["name"]
                .as_str()
                .unwrap(),
        )
    }

    pub fn node(&self, name: &str) -> &Node {
        self.nodes.iter().find(|node| node.name() == name).unwrap()
    }

    pub fn metric(&self, name: &str) -> f64 {
        let text = self.http("GET", "/metrics").1;
        text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok()).unwrap_or(0.0)
    }

    /// Repeats a write until the proxy has read the catalog anew, and knows the write to be plain.
    pub fn until_plain(&self, write: &str) {
        until("the write gets a plain ticket", || {
            let before = self.metric("lockstep_opaque_commits_total");
            self.sql(write);
            self.metric("lockstep_opaque_commits_total") == before
        });
    }

    /// Reads until the proxy has read the catalog and the followers' OIDs anew.
    pub fn until_balanced(&self) {
        let stays = || {
            ["catalog", "behind"]
                .map(|reason| self.metric(&format!("lockstep_lead_transactions_total{{reason=\"{reason}\"}}")))
        };
        until("reads are balanced", || {
            let (mut session, before) = (self.connect(), stays());
            session.each(&["SELECT 1"; 6]);
            stays() == before
        });
    }

    pub fn connect(&self) -> Session {
        self.connect_to("postgres")
    }

    pub fn connect_to(&self, database: &str) -> Session {
        Session::open(self.port, "postgres", database).unwrap()
    }

    /// Logs in as a role whose password is [`PASSWORD`].
    pub fn connect_as(&self, user: &str) -> Session {
        Session::open(self.port, user, "postgres").unwrap()
    }

    /// Runs statements in a session of their own, and gives the last result.
    #[track_caller]
    pub fn sql(&self, sql: &str) -> String {
        self.connect().run(sql)
    }

    /// One of PostgreSQL's client programs, aimed at the proxy.
    pub fn program(&self, name: &str) -> Command {
        let mut command = self.sandbox.command(self.nodes[0].server.programs.join(name));
        command.env("PGPORT", self.port.to_string());
        command
    }

    #[track_caller]
    pub fn run(&self, name: &str, arguments: &[&str]) -> String {
        sandbox::run(self.program(name).args(arguments)).unwrap()
    }

    /// Asks every node itself, and gives the answer that they must all give.
    #[track_caller]
    pub fn on_every_node(&self, sql: &str) -> String {
        let answers: Vec<String> = self.nodes.iter().map(|node| node.sql(sql)).collect();
        assert!(answers.iter().all(|answer| *answer == answers[0]), "the nodes disagree on {sql}: {answers:?}");
        answers[0].clone()
    }

    /// Checks that no node has ever been out, and that all hold the same.
    #[track_caller]
    pub fn assert_in_lockstep(&self) {
        assert!(!self.log().contains("is failed"), "a node failed");
        self.assert_identical(&self.nodes.iter().collect::<Vec<_>>());
    }

    /// Compares the nodes' own dumps: roles, databases, schemas, rows and name logs.
    #[track_caller]
    pub fn assert_identical(&self, nodes: &[&Node]) {
        let dumps: Vec<Vec<String>> = nodes.iter().map(|node| node.dump()).collect();
        for (node, dump) in nodes.iter().zip(&dumps).skip(1) {
            let (ours, theirs): (BTreeSet<_>, BTreeSet<_>) = (dumps[0].iter().collect(), dump.iter().collect());
            let only = |left: &BTreeSet<&String>, right| {
                left.difference(right)
                    .take(6)
                    .map(|line| line.chars().take(300).collect::<String>())
                    .collect::<Vec<_>>()
            };
            assert!(
                *dump == dumps[0],
                "only on {}: {:#?}\nonly on {}: {:#?}",
                nodes[0].name(),
                only(&ours, &theirs),
                node.name(),
                only(&theirs, &ours)
            );
        }
    }
}

impl std::ops::Deref for Cluster {
    type Target = Proxy;

    fn deref(&self) -> &Proxy {
        &self.proxy
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.proxy.process = None;
        if std::thread::panicking() {
            let others = self.other_log.iter().map(|log| ("other proxy".into(), log.clone()));
            let nodes = self.nodes.iter().map(|node| (format!("node {}", node.name()), node.server.log()));
            failure::show([("proxy".into(), self.log_file())].into_iter().chain(others).chain(nodes));
        }
    }
}
