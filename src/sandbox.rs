//! Throwaway PostgreSQL servers on loopback, for the demo, the tests and the benchmarks.
//!
//! PostgreSQL refuses to run as root, so under root they run as `postgres`, or else as `nobody`.

use std::ffi::OsStr;
use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use anyhow::{Context, ensure};
use nix::unistd::{Uid, User};
use tempfile::TempDir;

/// Below the range from which the system picks ports for outgoing connections, so that a port
/// stays free while its server is down.
const PORTS: std::ops::Range<u16> = 10_000..32_000;

/// A private folder, deleted when the last server in it is gone.
#[derive(Clone)]
pub struct Sandbox {
    folder: Arc<TempDir>,
    owner: Option<User>,
    password: String,
}

/// One server. Dropping it stops it.
pub struct Server {
    /// The name of its folder.
    pub name: String,
    /// Its port on 127.0.0.1.
    pub port: u16,
    /// Its data directory.
    pub folder: PathBuf,
    /// The folder of its programs.
    pub programs: PathBuf,
    sandbox: Sandbox,
}

/// The folder with `initdb`: `PG_BIN` if that is set, else the one on the path, else Debian's newest.
pub fn programs() -> anyhow::Result<PathBuf> {
    if let Some(folder) = std::env::var_os("PG_BIN").map(PathBuf::from) {
        ensure!(folder.join("initdb").exists(), "PG_BIN names {}, which has no initdb", folder.display());
        return Ok(folder);
    }
    let mut debian: Vec<PathBuf> = fs::read_dir("/usr/lib/postgresql")
        .into_iter()
        .flatten()
        .flatten()
        .map(|version| version.path().join("bin"))
        .collect();
    debian.sort();
    let path = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&path)
        .chain(debian.into_iter().rev())
        .find_map(|folder| Some(folder.join("initdb").canonicalize().ok()?.parent()?.into()));
    found.context("cannot find initdb: install PostgreSQL 15 to 18, or set PG_BIN to the folder that has it")
}

/// A port that nothing listens on, and that this process has not been given before.
pub fn free_port() -> std::io::Result<u16> {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let _ = NEXT.compare_exchange(0, rand::random_range(1..PORTS.len() as u16), Ordering::Relaxed, Ordering::Relaxed);
    let mut candidates = PORTS.map(|_| PORTS.start + NEXT.fetch_add(1, Ordering::Relaxed) % PORTS.len() as u16);
    candidates
        .find(|&port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok())
        .ok_or(std::io::ErrorKind::AddrInUse.into())
}

impl Sandbox {
    /// Its servers have the superuser `postgres`, with this password.
    pub fn new(password: &str) -> anyhow::Result<Sandbox> {
        let owner = match Uid::effective().is_root() {
            true => Some(
                User::from_name("postgres")?
                    .or(User::from_name("nobody")?)
                    .context("there is no user to run PostgreSQL as")?,
            ),
            false => None,
        };
        let folder =
            tempfile::Builder::new().prefix("lockstep-").permissions(fs::Permissions::from_mode(0o700)).tempdir()?;
        let sandbox = Sandbox { folder: Arc::new(folder), owner, password: password.into() };
        sandbox.give_to_owner(sandbox.path())?;
        Ok(sandbox)
    }

    /// The folder.
    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// The user that the servers run as, if that is not the present one.
    pub fn owner(&self) -> Option<&str> {
        self.owner.as_ref().map(|owner| owner.name.as_str())
    }

    fn give_to_owner(&self, path: &Path) -> std::io::Result<()> {
        self.owner.as_ref().map_or(Ok(()), |owner| chown(path, Some(owner.uid.as_raw()), Some(owner.gid.as_raw())))
    }

    /// Writes a file that only the servers' user can read.
    pub fn write(&self, name: &str, content: &str) -> std::io::Result<PathBuf> {
        let path = self.path().join(name);
        fs::write(&path, content)?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600))?;
        self.give_to_owner(&path).map(|()| path)
    }

    /// A program that runs as the servers' user, logs in as `postgres`, and does not get the terminal's Ctrl-C.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env("HOME", self.path()).current_dir(self.path()).stdin(Stdio::null()).process_group(0);
        command.envs([
            ("PGHOST", "127.0.0.1"),
            ("PGUSER", "postgres"),
            ("PGDATABASE", "postgres"),
            ("PGPASSWORD", &self.password),
        ]);
        if let Some(owner) = &self.owner {
            command.uid(owner.uid.as_raw()).gid(owner.gid.as_raw());
        }
        command
    }

    /// Makes a server with these programs and these lines of `postgresql.conf`, and starts it.
    pub fn server(&self, name: &str, programs: &Path, settings: &str) -> anyhow::Result<Server> {
        self.initialise(name, programs)?;
        self.start(name, programs, settings)
    }

    /// Makes a data directory of this name.
    pub fn initialise(&self, name: &str, programs: &Path) -> anyhow::Result<()> {
        let password = self.write(&format!("{name}.password"), &self.password)?;
        let options = ["--no-sync", "--username=postgres", "--encoding=UTF8", "--locale=C", "--auth=scram-sha-256"];
        run(self
            .command(programs.join("initdb"))
            .args(options)
            .arg("--pwfile")
            .arg(password)
            .arg(self.path().join(name)))
        .map(drop)
    }

    /// Starts a server on a data directory of this name that is already here.
    pub fn start(&self, name: &str, programs: &Path, settings: &str) -> anyhow::Result<Server> {
        let server = Server {
            name: name.into(),
            port: free_port()?,
            folder: self.path().join(name),
            programs: programs.into(),
            sandbox: self.clone(),
        };
        server.configure(settings)?;
        server.start()?;
        Ok(server)
    }

    /// A configuration for a proxy over these nodes. `settings` can end with tables of its own.
    pub fn configuration(&self, port: u16, admin_port: u16, nodes: &[(&str, u16)], settings: &str) -> String {
        let password = toml::Value::from(self.password.as_str());
        let nodes: String = nodes
            .iter()
            .map(|(name, port)| format!("\n[[nodes]]\nname = \"{name}\"\nhost = \"127.0.0.1\"\nport = {port}\n"))
            .collect();
        format!(
            "listen = \"127.0.0.1:{port}\"\n{settings}\n[admin]\nlisten = \"127.0.0.1:{admin_port}\"\ntoken = {password}\n\n\
             [backend]\nuser = \"postgres\"\npassword = {password}\n{nodes}"
        )
    }
}

impl Server {
    /// Adds lines to `postgresql.conf`, and those that keep it on its own port.
    pub fn configure(&self, settings: &str) -> std::io::Result<()> {
        let file = self.folder.join("postgresql.conf");
        let own = format!("listen_addresses = '127.0.0.1'\nunix_socket_directories = ''\nport = {}", self.port);
        fs::write(&file, format!("{}\n{own}\n{settings}\n", fs::read_to_string(&file)?))
    }

    /// Its log file.
    pub fn log(&self) -> PathBuf {
        self.folder.with_extension("log")
    }

    /// Starts it, and waits until it takes connections.
    pub fn start(&self) -> anyhow::Result<()> {
        let started = run(self.pg_ctl().args(["start", "--wait", "--log"]).arg(self.log()));
        started.map(drop).with_context(|| {
            format!("server {} did not start:\n{}", self.name, fs::read_to_string(self.log()).unwrap_or_default())
        })
    }

    /// Stops it in one of pg_ctl's modes: `fast` or `immediate`.
    pub fn stop(&self, mode: &str) -> anyhow::Result<()> {
        run(self.pg_ctl().args(["stop", "--wait", "--mode", mode])).map(drop)
    }

    fn pg_ctl(&self) -> Command {
        let mut command = self.sandbox.command(self.programs.join("pg_ctl"));
        command.arg("--pgdata").arg(&self.folder);
        command
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.stop("immediate");
    }
}

/// Runs a program to its end, and gives what it printed. A failure carries its complaints.
pub fn run(command: &mut Command) -> anyhow::Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("cannot run {program}"))?;
    ensure!(output.status.success(), "{program} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy_owned(output.stdout))
}
