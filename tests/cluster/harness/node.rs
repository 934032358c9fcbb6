//! One server: killing, freezing, copying and reading it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use lockstep::sandbox::{self, Sandbox, Server};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::link::{Condition, Link};
use super::{PASSWORD, Session, template, until};

/// A test kills processes, not the machine, so what is written need not be flushed.
const SETTINGS: &str =
    "wal_level = logical\nfsync = off\nshared_buffers = 32MB\nmax_connections = 100\ndynamic_shared_memory_type = mmap";

pub struct Node {
    pub server: Server,
    /// The proxy's way to the node, if the test can cut it.
    pub link: Option<Link>,
    sandbox: Sandbox,
}

/// Makes a data directory. Each name has a system identifier of its own.
fn initialise(sandbox: &Sandbox, name: &str, programs: &Path) {
    let fresh = template::kept(&format!("initdb-{name}"), programs, None, |draft| {
        let scratch = Sandbox::new(PASSWORD).unwrap();
        scratch.initialise(name, programs).unwrap();
        template::copy(&scratch.path().join(name), draft);
    });
    template::copy(&fresh, &sandbox.path().join(name));
}

impl Node {
    pub fn new(sandbox: &Sandbox, name: &str, programs: &Path, settings: &str) -> Node {
        initialise(sandbox, name, programs);
        Node::open(sandbox, name, programs, &format!("{SETTINGS}\n{settings}"))
    }

    /// Starts a data directory of this name that is in the sandbox.
    pub(super) fn open(sandbox: &Sandbox, name: &str, programs: &Path, settings: &str) -> Node {
        Node { server: sandbox.start(name, programs, settings).unwrap(), link: None, sandbox: sandbox.clone() }
    }

    pub fn name(&self) -> &str {
        &self.server.name
    }

    /// The port at which the proxy finds it.
    pub fn address(&self) -> u16 {
        self.link.as_ref().map_or(self.server.port, |link| link.port)
    }

    pub fn put_behind_a_link(&mut self) {
        self.link = Some(Link::to(self.server.port));
    }

    pub fn cut_off(&self, is_cut: bool) {
        self.link.as_ref().unwrap().set(if is_cut { Condition::Cut } else { Condition::Good });
    }

    /// Has each of its frames reach the proxy by itself.
    pub fn drip(&self) {
        self.link.as_ref().unwrap().set(Condition::Dripping);
    }

    /// Has what is sent to it take a millisecond longer, if it is behind a link.
    #[allow(dead_code, reason = "the benchmarks use it")]
    pub fn delay(&self) {
        self.link.iter().for_each(|link| link.set(Condition::Slow));
    }

    pub fn connect_to(&self, database: &str) -> Session {
        Session::open(self.server.port, "postgres", database).unwrap()
    }

    #[track_caller]
    pub fn sql(&self, sql: &str) -> String {
        self.connect_to("postgres").run(sql)
    }

    /// Gives a function another body unseen, as if it had had that before Lockstep came.
    pub fn slip_in(&self, function: &str, body: &str) {
        self.sql(&format!("UPDATE pg_proc SET prosrc = $body${body}$body$ WHERE oid = '{function}'::regproc"));
    }

    /// All its processes. The postmaster is left stopped.
    pub fn processes(&self) -> Vec<Pid> {
        let pid_file = fs::read_to_string(self.server.folder.join("postmaster.pid")).unwrap_or_default();
        let Some(postmaster) = pid_file.lines().next().and_then(|pid| pid.parse().ok()).map(Pid::from_raw) else {
            return Vec::new();
        };
        // It is stopped first, so that it starts no process after the list is made.
        let _ = kill(postmaster, Signal::SIGSTOP);
        let children = Command::new("pgrep").args(["-P", &postmaster.to_string()]).output().unwrap().stdout;
        String::from_utf8(children)
            .unwrap()
            .lines()
            .map(|pid| Pid::from_raw(pid.parse().unwrap()))
            .chain([postmaster])
            .collect()
    }

    fn signal(&self, signal: Signal) {
        self.processes().into_iter().for_each(|pid| _ = kill(pid, signal));
    }

    pub fn freeze(&self) {
        self.signal(Signal::SIGSTOP);
    }

    pub fn thaw(&self) {
        self.signal(Signal::SIGCONT);
    }

    /// Ends all its processes at once, with no goodbye to anyone. Gives the moment of that.
    pub fn kill(&self) -> Instant {
        self.freeze();
        let is_alive =
            |pid: &Pid| fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "));
        let (killed, moment) = (self.processes(), Instant::now());
        killed.iter().for_each(|&pid| _ = kill(pid, Signal::SIGKILL));
        until("its processes are gone", || !killed.iter().any(is_alive));
        let _ = fs::remove_file(self.server.folder.join("postmaster.pid"));
        moment
    }

    pub fn start(&self) {
        self.server.start().unwrap();
    }

    /// Takes a base backup, under a name that no other has.
    pub fn back_up(&self, name: &str) -> PathBuf {
        let folder = self.sandbox.path().join(name);
        let options = ["--no-sync", "--checkpoint=fast", "--wal-method=fetch", "--port", &self.server.port.to_string()];
        sandbox::run(
            self.sandbox.command(self.server.programs.join("pg_basebackup")).args(options).arg("--pgdata").arg(&folder),
        )
        .unwrap();
        folder
    }

    /// Kills it, and moves another data directory in. It stays down.
    pub fn replace_with(&self, folder: &Path) {
        self.kill();
        fs::remove_dir_all(&self.server.folder).unwrap();
        fs::rename(folder, &self.server.folder).unwrap();
        self.server.configure("").unwrap();
    }

    /// Kills it, and starts a new, empty server in its place.
    pub fn wipe(&self) {
        initialise(&self.sandbox, "blank", &self.server.programs);
        self.replace_with(&self.sandbox.path().join("blank"));
        self.server.configure(SETTINGS).unwrap();
        self.start();
    }

    /// Starts a copy of it as another node.
    pub fn clone_as(&self, name: &str) -> Node {
        self.back_up(name);
        self.start_copy(name, "")
    }

    /// Starts a backup that has been taken under this name.
    pub fn start_copy(&self, name: &str, settings: &str) -> Node {
        Node::open(&self.sandbox, name, &self.server.programs, settings)
    }

    /// Everything that is replicated, as sorted lines that each say what they belong to.
    pub fn dump(&self) -> Vec<String> {
        let options = ["--no-unlogged-table-data", "--port", &self.server.port.to_string()];
        let text = sandbox::run(self.sandbox.command(self.server.programs.join("pg_dumpall")).args(options)).unwrap();
        let (mut lines, mut database, mut object) = (Vec::new(), "", "");
        for line in text.lines().filter(|line| !line.starts_with("\\restrict") && !line.starts_with("\\unrestrict")) {
            match line {
                _ if line.starts_with("\\connect") => database = line,
                _ if line.starts_with("-- Name: ") || line.starts_with("-- Data for Name: ") => object = line,
                _ => {}
            }
            lines.push(format!("{database} {object}: {line}"));
        }
        for database in self.sql("SELECT datname FROM pg_database WHERE datallowconn").lines() {
            lines.extend(
                self.connect_to(database)
                    .run("SELECT n FROM lockstep.names n")
                    .lines()
                    .map(|entry| format!("{database} names: {entry}")),
            );
        }
        lines.sort();
        lines
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.thaw();
    }
}
