//! The configuration file: its shape, its defaults, and errors that name the file and the line.

mod access;
mod admin;
mod consumers;
mod etcd;
mod node;
mod recovery;
mod reload;
mod secret;

use std::collections::HashSet;

use std::net::{Ipv4Addr, SocketAddr};
use std::num::{NonZeroU16, NonZeroU32, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use admin::{Admin, AdminTls, Events, Webhook};
use bytesize::ByteSize;
pub use consumers::{Beginning, Consumer, Destination};
pub use etcd::Etcd;
pub use node::{Node, NodeEntry};
pub use recovery::{Recovery, Strategy, Tuning, Verify};
pub use secret::Secret;
use serde::Deserialize;
use toml::Spanned;

/// The journal needs room for the segment in use, the one before it, and a spare.
const JOURNAL_SIZE_MIN: ByteSize = ByteSize::mib(1);

/// Everything in the configuration file.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// Where clients connect.
    #[serde(default = "loopback::<6432>")]
    pub listen: SocketAddr,
    /// A folder in which to offer a Unix socket as well.
    pub socket_dir: Option<PathBuf>,
    /// Where the journal and the member list are kept.
    #[serde(default = "default_data_dir")]
    pub data_dir: PathBuf,
    /// Writes are refused while fewer nodes than this are active.
    #[serde(default = "default_min_active_nodes")]
    min_active_nodes: Spanned<NonZeroUsize>,
    /// Threads that relay, capture and apply. The default is half of the processors.
    pub threads: Option<NonZeroUsize>,
    /// How a node is chosen for a read.
    #[serde(default)]
    pub balancer: Balancer,
    /// How long a client has a connection to the lead.
    #[serde(default)]
    pub pool_mode: PoolMode,
    /// The limits of the pools.
    #[serde(default)]
    pub pool: Pool,
    /// TLS towards clients.
    pub tls: Option<ClientTls>,
    #[serde(default)]
    access: Vec<access::Rule>,
    /// The admin port.
    pub admin: Admin,
    /// Who is told of the cluster's events.
    #[serde(default)]
    pub events: Events,
    /// How the proxy logs in to the nodes.
    pub backend: Backend,
    /// How several proxies agree on the one that serves.
    pub etcd: Option<Etcd>,
    /// The journal's size.
    #[serde(default)]
    pub journal: Journal,
    /// Those that changes are delivered to.
    #[serde(skip)]
    pub consumers: Vec<Consumer>,
    #[serde(default, rename = "consumers")]
    consumer_entries: Vec<Spanned<Consumer>>,
    /// ID counters.
    #[serde(default)]
    pub ids: Ids,
    /// How nodes are mended.
    #[serde(default)]
    pub recovery: Recovery,
    /// The comparison of the nodes in the background.
    #[serde(default)]
    pub verify: Verify,
    /// How long to wait for what.
    #[serde(default)]
    pub timeouts: Timeouts,
    nodes: Spanned<Vec<Spanned<Node>>>,
    /// The file that it came from.
    #[serde(skip)]
    pub file: PathBuf,
    #[serde(skip)]
    fixed: reload::Fixed,
}

/// How a node is chosen for a read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Balancer {
    /// The one with the fewest open transactions for its weight.
    #[default]
    Load,
    /// Each in turn, as often as its weight says.
    RoundRobin,
    /// By chance, in proportion to the weights.
    Random,
    /// Always the heaviest.
    Simple,
}

/// How long a client has a connection to the lead.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PoolMode {
    /// Until it leaves.
    #[default]
    Session,
    /// For one transaction, unless it has state that only that connection holds.
    Transaction,
}

/// The `[pool]` table.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Pool {
    /// The most shared connections that one role has to one database on one node.
    pub size: NonZeroU16,
    /// How long a transaction waits for one of them.
    #[serde(deserialize_with = "positive_duration")]
    pub wait: Duration,
    /// One that is unused for this long is closed.
    #[serde(deserialize_with = "positive_duration")]
    pub idle: Duration,
}

/// The `[ids]` table.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Ids {
    /// A bearer token that draws IDs and does nothing else.
    pub token: Option<Secret>,
    /// How many counters there can be.
    pub max_counters: NonZeroU32,
}

/// The `[tls]` table.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClientTls {
    /// A PEM file with the proxy's certificate chain.
    pub certificate: PathBuf,
    /// A PEM file with its private key.
    pub key: PathBuf,
    /// A PEM file of the authorities that sign the other proxies' certificates.
    pub ca: Option<PathBuf>,
    /// Whether TCP clients must use TLS.
    #[serde(default = "yes")]
    pub required: bool,
}

/// The `[backend]` table.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Backend {
    /// A superuser on every node.
    #[serde(deserialize_with = "role_name")]
    pub user: String,
    /// That user's password.
    pub password: Secret,
    /// A PEM file of authorities. With it, nodes are reached by TLS and their names are verified.
    pub tls_ca: Option<PathBuf>,
}

/// The `[journal]` table.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Journal {
    max_size: Spanned<ByteSize>,
}

/// The `[timeouts]` table.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Timeouts {
    /// A node that is silent for this long has failed.
    #[serde(deserialize_with = "positive_duration")]
    pub node: Duration,
    /// A follower that holds a commit up for this long becomes `lagging`.
    #[serde(deserialize_with = "positive_duration")]
    pub lag: Duration,
    /// How long a client waits for a lead before its connection ends.
    #[serde(deserialize_with = "positive_duration")]
    pub failover: Duration,
    /// How long open transactions get to finish at a switchover or a shutdown.
    #[serde(deserialize_with = "positive_duration")]
    pub drain: Duration,
}

/// A configuration that cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The file could not be read as text.
    #[error("cannot read {}: {cause}", file.display())]
    Unreadable {
        /// The file.
        file: PathBuf,
        /// What the system said.
        cause: std::io::Error,
    },
    /// A setting is wrong. The line itself is not quoted, since it may hold a secret.
    #[error("{}, line {line}: {cause}", file.display())]
    Invalid {
        /// The file.
        file: PathBuf,
        /// The line, from 1.
        line: usize,
        /// What is wrong.
        cause: String,
    },
}

impl Config {
    /// Reads and checks a file. Relative paths in it start at the file's folder.
    pub fn load(file: &Path) -> Result<Config, Error> {
        Config::parse(&read(file)?, file)
    }

    /// Checks `text` as if it were the content of `file`.
    pub fn parse(text: &str, file: &Path) -> Result<Config, Error> {
        let invalid = |fault| invalid(text, file, fault);
        let mut config: Config = decode(text).map_err(invalid)?;
        let folder = file.parent().unwrap_or(Path::new(""));
        config.validate(folder).map_err(invalid)?;

        config.consumers = config.consumer_entries.drain(..).map(Spanned::into_inner).collect();
        config.read_secrets(folder).map_err(invalid)?;
        (config.file, config.fixed) = (file.into(), reload::Fixed::of(text));
        let sinks = config
            .consumers
            .iter_mut()
            .filter_map(|consumer| if let Destination::File(path) = &mut consumer.sink { Some(path) } else { None });
        let tls_files =
            config.tls.iter_mut().flat_map(|tls| [&mut tls.certificate, &mut tls.key].into_iter().chain(&mut tls.ca));
        for path in tls_files
            .chain(sinks)
            .chain(&mut config.backend.tls_ca)
            .chain(&mut config.socket_dir)
            .chain(&mut config.recovery.programs)
            .chain([&mut config.data_dir])
        {
            *path = folder.join(&*path);
        }
        Ok(config)
    }

    fn read_secrets(&mut self, folder: &Path) -> Result<(), (usize, String)> {
        let sinks = self.consumers.iter_mut().filter_map(|consumer| {
            if let Destination::Webhook(webhook) = &mut consumer.sink { Some(webhook) } else { None }
        });
        sinks.chain(&mut self.events.webhook).try_for_each(|webhook| webhook.read_secrets(folder))?;
        self.admin.resolve(folder)?;
        self.etcd.iter_mut().try_for_each(|etcd| etcd.resolve(folder, self.listen))?;
        let others = self.admin.read_token.iter_mut().chain(&mut self.ids.token);
        others.chain([&mut self.backend.password]).try_for_each(|secret| secret.read(folder))
    }

    fn validate(&self, folder: &Path) -> Result<(), (usize, String)> {
        let nodes = self.nodes.get_ref();
        if nodes.is_empty() {
            return Err((self.nodes.span().start, "list at least one server under [[nodes]]".into()));
        }
        let (mut names, mut addresses) = (HashSet::new(), HashSet::new());
        for entry in nodes {
            let (offset, node) = (entry.span().start, entry.get_ref());
            if !names.insert(&node.name) {
                return Err((offset, format!("two nodes are named \"{}\"", node.name)));
            }
            if !addresses.insert((&node.host, node.port)) {
                return Err((offset, format!("two nodes have the address {}:{}", node.host, node.port)));
            }
        }
        let (mut names, mut files) = (HashSet::new(), HashSet::new());
        for entry in &self.consumer_entries {
            let Consumer { name, sink, .. } = entry.get_ref();
            let shares_file =
                matches!(sink, Destination::File(path) if !files.insert(std::path::absolute(folder.join(path)).ok()));
            if !Node::is_name(name) || !names.insert(name) || shares_file {
                return Err((
                    entry.span().start,
                    format!(
                        "the consumer {name:?} needs a file of its own, and a name of its own of letters, digits, - or _"
                    ),
                ));
            }
        }
        if let Some(size) = self.events.webhook.as_ref().and_then(|webhook| webhook.batch_size.as_ref()) {
            return Err((size.span().start, "the cluster's events are sent one at a time: remove batch_size".into()));
        }
        if let Some(etcd) = self.etcd.as_ref().filter(|_| self.tls.as_ref().is_some_and(|tls| tls.ca.is_none())) {
            return Err(etcd.fault("proxies reach each other by TLS as clients do: set ca under [tls]"));
        }
        if self.min_active_nodes() > nodes.len() {
            let cause = format!("min_active_nodes is more than the {} nodes that are listed", nodes.len());
            return Err((self.min_active_nodes.span().start, cause));
        }
        if *self.journal.max_size.get_ref() < JOURNAL_SIZE_MIN {
            return Err((self.journal.max_size.span().start, format!("max_size must be at least {JOURNAL_SIZE_MIN}")));
        }
        Ok(())
    }

    /// The consumer with this name, or what to tell someone who asked for it.
    pub fn consumer(&self, name: &str) -> Result<&Consumer, String> {
        let names = || self.consumers.iter().map(|consumer| consumer.name.as_str()).collect::<Vec<_>>();
        self.consumers
            .iter()
            .find(|consumer| consumer.name == name)
            .ok_or_else(|| format!("there is no consumer {name:?}: those under [[consumers]] are {:?}", names()))
    }

    /// The nodes, in the file's order.
    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes.get_ref().iter().map(Spanned::get_ref)
    }

    /// Writes are refused while fewer nodes than this are active.
    pub fn min_active_nodes(&self) -> usize {
        self.min_active_nodes.get_ref().get()
    }
}

impl Journal {
    /// How many bytes of history to keep for nodes that are away.
    pub fn max_size(&self) -> u64 {
        self.max_size.get_ref().as_u64()
    }
}

impl Default for Journal {
    fn default() -> Self {
        Journal { max_size: Spanned::new(0..0, ByteSize::gib(1)) }
    }
}

impl Default for Ids {
    fn default() -> Self {
        Ids { token: None, max_counters: const { NonZeroU32::new(10_000).unwrap() } }
    }
}

impl Default for Pool {
    fn default() -> Self {
        Pool {
            size: const { NonZeroU16::new(20).unwrap() },
            wait: Duration::from_secs(30),
            idle: Duration::from_secs(30),
        }
    }
}

impl Default for Timeouts {
    fn default() -> Self {
        let seconds = Duration::from_secs;
        Timeouts { node: seconds(3), lag: seconds(1), failover: seconds(30), drain: seconds(5) }
    }
}

fn read(file: &Path) -> Result<String, Error> {
    std::fs::read_to_string(file).map_err(|cause| Error::Unreadable { file: file.into(), cause })
}

/// A text where something else belongs is not quoted in the error, since it may be a secret.
fn decode<T: serde::de::DeserializeOwned>(text: &str) -> Result<T, (usize, String)> {
    toml::from_str(text).map_err(|error| {
        let message = error.message();
        let expected = message
            .rsplit_once(", expected ")
            .filter(|_| message.starts_with("invalid type: string") || message.contains("://"));
        let span = error.span().unwrap_or_default();
        let cause = match expected {
            _ if text.lines().nth(line_at(text, span.start) - 1).is_some_and(|line| line.contains('\u{a0}')) => {
                format!("{message}. The line has a no-break space")
            }
            Some((_, what)) => format!("found text, expected {what}"),
            None => message.into(),
        };
        (span.start, cause)
    })
}

fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
}

fn invalid(text: &str, file: &Path, (offset, cause): (usize, String)) -> Error {
    Error::Invalid { file: file.into(), line: line_at(text, offset), cause }
}

fn positive_duration<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let duration: Duration = humantime_serde::deserialize(deserializer)?;
    if duration.is_zero() { Err(serde::de::Error::custom("a time-out must be longer than zero")) } else { Ok(duration) }
}

fn role_name<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let name = String::deserialize(deserializer)?;
    if name.is_empty() { Err(serde::de::Error::custom("the user must not be empty")) } else { Ok(name) }
}

fn loopback<const PORT: u16>() -> SocketAddr {
    (Ipv4Addr::LOCALHOST, PORT).into()
}

fn default_data_dir() -> PathBuf {
    "lockstep-data".into()
}

fn default_min_active_nodes() -> Spanned<NonZeroUsize> {
    Spanned::new(0..0, NonZeroUsize::MIN)
}

fn yes() -> bool {
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    const SMALLEST: &str =
        "[admin]\ntoken = 't'\n[backend]\nuser = 'u'\npassword = 'hunter2'\n[[nodes]]\nname = 'a'\nhost = 'h'\n";

    fn parse(text: &str) -> Result<Config, String> {
        Config::parse(text, Path::new("/etc/l.toml")).map_err(|error| error.to_string())
    }

    #[test]
    fn the_defaults_listen_on_loopback_and_keep_data_beside_the_file() {
        let config = parse(SMALLEST).unwrap();
        assert_eq!(config.listen.to_string(), "127.0.0.1:6432");
        assert_eq!(config.admin.listen.to_string(), "127.0.0.1:6480");
        assert_eq!(config.data_dir, Path::new("/etc/lockstep-data"));
        assert!(!format!("{config:?}").contains("hunter2"));
    }

    #[test]
    fn the_example_file_is_valid_even_as_windows_saves_it() {
        let text = include_str!("../../config.example.toml");
        assert_eq!(parse(text).unwrap().nodes().count(), 3);
        assert_eq!(parse(&format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap().nodes().count(), 3);
    }

    #[test]
    fn a_wrong_setting_is_named_with_its_file_and_line() {
        for (text, expected) in [
            (format!("lisen = 'x'\n{SMALLEST}"), "/etc/l.toml, line 1: unknown field `lisen`"),
            (format!("{SMALLEST}port = 70000"), "/etc/l.toml, line 9: invalid value"),
            (format!("{SMALLEST}[[nodes]]\nname = 'a'\nhost = 'i'"), "/etc/l.toml, line 9: two nodes are named \"a\""),
            (format!("{SMALLEST}[[nodes]]\nname = 'b'\nhost = 'h'"), "/etc/l.toml, line 9: two nodes have the address"),
            (format!("\nmin_active_nodes = 2\n{SMALLEST}"), "/etc/l.toml, line 2: min_active_nodes is more"),
            (format!("{SMALLEST}[timeouts]\nnode = '0s'"), "/etc/l.toml, line 10: a time-out must be longer"),
            (
                SMALLEST.replace("'t'", "{ env = 'NOT_SET_ANYWHERE' }"),
                "/etc/l.toml, line 2: cannot read the variable NOT_SET_ANYWHERE",
            ),
            (
                format!("{SMALLEST}[events.webhook]\nurl = 'http://h'\nbatch_size = 1"),
                "/etc/l.toml, line 11: the cluster's events",
            ),
            (
                format!(
                    "{SMALLEST}[[consumers]]\nname = 'a'\nsink.file = 'f'\n[[consumers]]\nname = 'b'\nsink.file = '/etc/./f'"
                ),
                "/etc/l.toml, line 12: ",
            ),
            (format!("{SMALLEST}[etcd]\nendpoints = []"), "/etc/l.toml, line 10: under [etcd], list at least one"),
            (format!("{SMALLEST}[etcd]\nendpoints = ['a:1,b:1']"), "/etc/l.toml, line 10: under [etcd], write each"),
            (
                format!("{SMALLEST}[etcd]\nendpoints = ['http://a:1']\nca = 'f'"),
                "/etc/l.toml, line 10: under [etcd], write each",
            ),
            (
                format!("{SMALLEST}[etcd]\nendpoints = ['a:1']\nadvertise = 'p'"),
                "/etc/l.toml, line 10: under [etcd], write advertise",
            ),
            (SMALLEST.replace("'u'", "''"), "/etc/l.toml, line 4: the user must not be empty"),
            (SMALLEST.replace("'t'", "12345"), "/etc/l.toml, line 2: write a secret as"),
            (
                SMALLEST.replace("host = 'h'", "url = 'postgres://u:hunter2@h'"),
                "/etc/l.toml, line 6: write a node's url as",
            ),
            (SMALLEST.replace("'t'", "''"), "/etc/l.toml, line 2: a token or password must not be empty"),
        ] {
            let error = parse(&text).unwrap_err();
            assert!(error.starts_with(expected), "{error}");
        }
    }

    #[test]
    fn a_no_break_space_is_named() {
        let error = parse(&SMALLEST.replace("user = ", "user =\u{a0}")).unwrap_err();
        assert!(error.contains("line 4") && error.ends_with("no-break space"), "{error}");
    }

    #[test]
    fn a_node_can_be_a_url_and_a_secret_a_file() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("token"), "\u{feff}sesame\r\n").unwrap();
        let text = SMALLEST
            .replace("'t'", "{ file = 'token' }")
            .replace("host = 'h'", "url = 'postgresql://[::1]:5433/postgres'");
        let config = Config::parse(&text, &folder.path().join("l.toml")).unwrap();
        let node = config.nodes().next().unwrap();
        assert_eq!((config.admin.token.expose(), node.host.as_str(), node.port.get()), ("sesame", "::1", 5433));
    }

    #[test]
    fn a_reload_names_the_changes_that_take_a_restart() {
        let changed =
            format!("balancer = 'random'\nthreads = 3\n{SMALLEST}weight = 5\n[timeouts]\nlag = '2s'\n[pool]\nsize = 3");
        assert_eq!(parse(SMALLEST).unwrap().needs_restart_for(&parse(&changed).unwrap()), ["pool.size", "threads"]);
    }

    #[test]
    fn a_secret_in_a_broken_line_is_not_quoted() {
        let error = parse(&SMALLEST.replace("'hunter2'", "'hunter2")).unwrap_err();
        assert!(error.contains("line 5") && !error.contains("hunter2"), "{error}");
        for line in ["[events]\nwebhook = 'https://h/hunter2'", "[[consumers]]\nname = 'c'\nsink = 'https://h/hunter2'"]
        {
            let error = parse(&format!("{SMALLEST}{line}")).unwrap_err();
            assert!(error.contains("found text, expected") && !error.contains("hunter2"), "{error}");
        }
    }
}
