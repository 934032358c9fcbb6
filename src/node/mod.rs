//! Talking to one PostgreSQL server: logging in, the proxy's own queries, and what it installs there.

pub mod catalog;
mod connection;
pub mod fingerprint;
pub mod indexes;
pub mod install;
pub mod oids;
pub mod pool;
pub mod profile;
pub mod progress;
pub mod requirements;
pub mod slots;

use std::collections::HashMap;
use std::ffi::OsString;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytes::{BufMut, Bytes, BytesMut};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;

pub use connection::{Connection, Lazy, Reply, Row};

use crate::config::{self, Config};
use crate::etcd::Lease;
use crate::net::{self, Socket};
use crate::wire::backend::{Report, authentication, code};
use crate::wire::scram::{self, Credential};
use crate::wire::startup::{Packet, Parameters, VERSION_3_0};
use crate::wire::{self, FRAME_LENGTH_MAX, Fields, Malformed};

/// The database that holds the member list, and in whose history databases come and go.
pub const HOME: &str = "postgres";
/// The `application_name` of the proxy's own connections starts with this.
pub const APPLICATION: &str = "lockstep proxy";

/// A name and a value.
type Setting = (&'static str, &'static str);

/// The settings of the proxy's own connections. They make values read and print one way, and keep
/// what admins set for a database or a role from reaching the proxy.
const SETTINGS: &[Setting] = &[
    ("client_encoding", "UTF8"),
    ("search_path", "pg_catalog, pg_temp"),
    ("DateStyle", "ISO"),
    ("IntervalStyle", "postgres"),
    ("TimeZone", "UTC"),
    ("extra_float_digits", "3"),
    ("bytea_output", "hex"),
    ("lc_monetary", "C"),
    ("xmloption", "content"),
    ("array_nulls", "on"),
    ("standard_conforming_strings", "on"),
    ("quote_all_identifiers", "off"),
    ("role", "none"),
    ("default_transaction_isolation", "read committed"),
    ("default_transaction_read_only", "off"),
    ("synchronous_commit", "local"),
    ("statement_timeout", "0"),
    ("lock_timeout", "0"),
    ("idle_session_timeout", "0"),
    ("idle_in_transaction_session_timeout", "0"),
    // With no time-out at all, the sender would take its slow path for every row.
    ("wal_sender_timeout", "24d"),
    ("tcp_keepalives_idle", "10"),
    ("tcp_keepalives_interval", "2"),
    ("tcp_user_timeout", "0"),
    ("local_preload_libraries", ""),
    ("exit_on_error", "off"),
    ("plpgsql.extra_errors", "none"),
    ("transform_null_equals", "off"),
    ("constraint_exclusion", "partition"),
    ("client_min_messages", "error"),
    ("log_parameter_max_length", "0"),
    ("check_function_bodies", "off"),
    ("jit", "off"),
    ("session_replication_role", "replica"),
    ("lockstep.applying", "on"),
];

/// More of them, each with the releases that know it, as `server_version_num` counts.
const NEWER_SETTINGS: &[(Setting, &[Range<u32>])] = &[
    (("restrict_nonsystem_relation_kind", ""), &[150_008..160_000, 160_004..u32::MAX]),
    (("transaction_timeout", "0"), SINCE_17),
    (("event_triggers", "on"), SINCE_17),
];
const SINCE_17: &[Range<u32>] = std::slice::from_ref(&(170_000..u32::MAX));

/// Why a node did not do what was asked.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("{0}")]
    Server(Report),
    /// The proxy itself turns a client's session away from it.
    #[error("{0}")]
    Refused(Report),
    #[error("it sent something unexpected: {0}")]
    Protocol(#[from] Malformed),
    /// The node works, but is not what the cluster needs.
    #[error("{0}")]
    Unfit(String),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub fn has_code(&self, code: &str) -> bool {
        matches!(self, Error::Server(report) if report.has_code(code))
    }

    /// Whether the connection ended, so that a new one may do better.
    pub fn is_disconnect(&self) -> bool {
        matches!(self, Error::Io(_)) || matches!(self, Error::Server(report) if report.is_fatal())
    }

    /// Whether a server has refused a statement for what it holds, and not for the state that it is in.
    pub fn shows_damage(&self) -> bool {
        const PASSING: [&[u8]; 9] = [b"08", b"25", b"28", b"3D", b"40", b"53", b"55", b"57", b"58"];
        let class = |report: &Report| {
            report.field(b'C').is_some_and(|code| !PASSING.iter().any(|class| code.starts_with(class)))
        };
        matches!(self, Error::Server(report) if !report.is_fatal() && class(report))
    }

    /// Whether a failed login shows that the server is down or going down.
    pub fn is_outage(&self) -> bool {
        use io::ErrorKind::{ConnectionRefused, NotFound};
        matches!(self, Error::Io(error) if matches!(error.kind(), ConnectionRefused | NotFound))
            || self.has_code(code::CANNOT_CONNECT_NOW)
    }
}

impl From<serde_json::Error> for Error {
    fn from(_: serde_json::Error) -> Error {
        Malformed("JSON of the wrong shape").into()
    }
}

/// How the proxy gets into any node.
pub struct Access {
    backend: config::Backend,
    /// The backend's, as of the last reload.
    pub password: arc_swap::ArcSwap<config::Secret>,
    tls: Option<TlsConnector>,
    /// Tells this process's connections from another proxy's.
    application: String,
    /// No connection is opened once this has ended.
    lease: Option<Arc<Lease>>,
    /// The release that each server had at the last login.
    releases: parking_lot::Mutex<HashMap<(String, u16), u32>>,
}

impl Access {
    pub fn new(config: &Config) -> anyhow::Result<Arc<Access>> {
        Access::under(config, None)
    }

    pub fn under(config: &Config, lease: Option<Arc<Lease>>) -> anyhow::Result<Arc<Access>> {
        Access::trusting(config.backend.tls_ca.as_deref(), config, lease)
    }

    /// For logging in to another proxy as if it were a node.
    pub fn to_proxies(config: &Config) -> anyhow::Result<Arc<Access>> {
        Access::trusting(config.tls.as_ref().and_then(|tls| tls.ca.as_deref()), config, None)
    }

    fn trusting(authorities: Option<&Path>, config: &Config, lease: Option<Arc<Lease>>) -> anyhow::Result<Arc<Access>> {
        let tls = authorities.map(net::connector).transpose()?;
        let application = format!("{APPLICATION} {:08x}", rand::random::<u32>());
        Ok(Arc::new(Access {
            backend: config.backend.clone(),
            password: Arc::new(config.backend.password.clone()).into(),
            tls,
            application,
            lease,
            releases: Default::default(),
        }))
    }
}

/// One server, and the means to reach it.
#[derive(Clone)]
pub struct Node {
    pub address: Arc<config::Node>,
    access: Arc<Access>,
}

/// A connection that has logged in, and what the server said on the way.
pub struct Greeting {
    pub socket: Socket,
    /// Every ParameterStatus and notice, as frames.
    pub frames: BytesMut,
    /// The body of BackendKeyData.
    pub key: Bytes,
}

impl Greeting {
    /// The server's release as `server_version_num` counts, or 0 if it named none.
    fn release(&self) -> u32 {
        let status =
            |frame: &'_ [u8]| frame[wire::HEADER_LENGTH..].strip_prefix(b"server_version\0").map(<[u8]>::to_vec);
        let version = wire::frames(&self.frames).find_map(status).unwrap_or_default();
        let mut numbers =
            version.split(|byte| !byte.is_ascii_digit()).map(|digits| wire::utf8(digits).ok()?.parse::<u8>().ok());
        let mut next = || u32::from(numbers.next().flatten().unwrap_or(0));
        next() * 10_000 + next()
    }
}

impl Node {
    pub fn new(address: &config::Node, access: &Arc<Access>) -> Node {
        Node { address: Arc::new(address.clone()), access: access.clone() }
    }

    pub fn name(&self) -> &str {
        &self.address.name
    }

    /// What this process's own connections are called.
    pub fn application(&self) -> &str {
        &self.access.application
    }

    /// Whether this proxy's lease has ended, so that another may be using the node.
    pub fn is_forfeit(&self) -> bool {
        self.access.lease.as_ref().is_some_and(|lease| !lease.is_held())
    }

    /// The variables with which one of PostgreSQL's programs connects as [`Node::connect`] does.
    pub fn environment(&self, database: &str) -> Vec<(&'static str, OsString)> {
        let (backend, config::Node { host, port, .. }) = (&self.access.backend, &*self.address);
        let options = SETTINGS
            .iter()
            .map(|(name, value)| format!("-c {name}={} ", value.replace(' ', "\\ ")))
            .collect::<String>();
        let mode = if backend.tls_ca.is_some() { "verify-full" } else { "disable" };
        let password = self.access.password.load();
        let texts = [
            ("PGHOST", host.as_str()),
            ("PGPORT", &port.to_string()),
            ("PGDATABASE", database),
            ("PGUSER", &backend.user),
            ("PGPASSWORD", password.expose()),
            ("PGOPTIONS", &options),
            ("PGSSLMODE", mode),
        ];
        let authorities = backend.tls_ca.iter().map(|file| ("PGSSLROOTCERT", file.into()));
        texts.into_iter().map(|(name, value)| (name, value.into())).chain(authorities).collect()
    }

    /// Connects as the proxy's superuser.
    pub async fn connect(&self, database: &str) -> Result<Connection> {
        self.connect_with(database, &[]).await
    }

    pub async fn connect_with(&self, database: &str, more: &[(&str, &str)]) -> Result<Connection> {
        let (Access { backend, application, .. }, password) = (&*self.access, self.access.password.load_full());
        let identity = [("user", backend.user.as_str()), ("database", database), ("application_name", application)];
        let bytes = |text: &str| Bytes::copy_from_slice(text.as_bytes());
        let place = (self.address.host.clone(), self.address.port.get());
        let mut expected = self.access.releases.lock().get(&place).copied().unwrap_or(0);
        loop {
            let newer =
                NEWER_SETTINGS.iter().filter(|(_, releases)| releases.iter().any(|range| range.contains(&expected)));
            let all = identity.iter().chain(SETTINGS).chain(newer.map(|(setting, _)| setting)).chain(more);
            let parameters = all.map(|&(name, value)| (bytes(name), bytes(value))).collect();
            match self.login(parameters, Credential::Password(password.expose())).await {
                Ok(greeting) if greeting.release() == expected => return Ok(Connection::new(greeting.socket)),
                Ok(greeting) => {
                    expected = greeting.release();
                    drop(Connection::new(greeting.socket));
                }
                // An older server has taken its place.
                Err(error) if error.has_code(code::UNDEFINED_OBJECT) && expected > 0 => expected = 0,
                Err(error) => return Err(error),
            }
            self.access.releases.lock().insert(place.clone(), expected);
        }
    }

    /// The names of the databases that can be connected to, with the home database first.
    pub async fn databases(&self) -> Result<Vec<String>> {
        let sql =
            "SELECT datname FROM pg_database WHERE datallowconn AND datconnlimit <> -2 ORDER BY datname <> $1, datname";
        self.connect(HOME).await?.column(sql, &[HOME]).await
    }

    pub async fn login(&self, parameters: Parameters, credential: Credential<'_>) -> Result<Greeting> {
        let (mut socket, binding) = self.open(parameters.iter().any(|(name, _)| name == "replication")).await?;
        Packet::Start { version: VERSION_3_0, parameters }.put(&mut socket.output);
        let login = scram::Login::new(binding);
        let (mut frames, mut key, mut awaited_signature) = (BytesMut::new(), Bytes::new(), None);
        loop {
            let (tag, body) = socket.frame(FRAME_LENGTH_MAX).await?;
            let mut fields = Fields(&body);
            match tag {
                b'R' => match fields.u32()? {
                    authentication::SASL => wire::frame(&mut socket.output, b'p', |out| {
                        wire::put_text(out, login.mechanism());
                        out.put_u32(login.first().len() as u32);
                        out.put_slice(login.first().as_bytes());
                    }),
                    authentication::SASL_CONTINUE => {
                        let (proof, signature) = login.answer(fields.0, credential)?;
                        wire::frame(&mut socket.output, b'p', |out| out.put_slice(proof.as_bytes()));
                        awaited_signature = Some(signature);
                    }
                    authentication::SASL_FINAL
                        if awaited_signature.take().is_some_and(|signature| signature.as_bytes() == fields.0) => {}
                    authentication::OK if awaited_signature.is_none() => {}
                    authentication::SASL_FINAL | authentication::OK => {
                        return Err(Malformed("a wrong SCRAM signature").into());
                    }
                    _ => return Err(Error::Unfit("its pg_hba.conf must let the proxy in with scram-sha-256".into())),
                },
                b'K' => key = Bytes::copy_from_slice(&body),
                b'E' => return Err(Error::Server(Report::from_body(&body))),
                b'Z' => return Ok(Greeting { socket, frames, key }),
                _ => wire::frame(&mut frames, tag, |out| out.put_slice(&body)),
            }
        }
    }

    /// Cancels what a backend is running, and returns once the server has passed that on.
    pub async fn cancel(&self, key: Bytes) -> Result<()> {
        let (mut socket, _) = self.open(false).await?;
        Packet::Cancel(key).put(&mut socket.output);
        while socket.fill().await.is_ok() {}
        Ok(())
    }

    /// Opens a socket, with the hash for channel binding if it is TLS.
    async fn open(&self, is_stream: bool) -> Result<(Socket, Option<Vec<u8>>)> {
        let config::Node { host, port, .. } = &*self.address;
        if self.is_forfeit() {
            return Err(io::Error::other("this proxy no longer serves").into());
        }
        if host.starts_with('/') {
            return Ok((Socket::new(UnixStream::connect(format!("{host}/.s.PGSQL.{port}")).await?), None));
        }
        let started = std::time::Instant::now();
        let stream = TcpStream::connect((host.as_str(), port.get())).await?;
        if is_stream {
            net::narrow(&stream, started.elapsed())?;
        }
        net::tune(&stream)?;
        // A commit that was given up on must not be delivered later, when a cut-off node is back.
        stream.set_zero_linger()?;
        let mut socket = Socket::new(stream);
        let Some(connector) = &self.access.tls else { return Ok((socket, None)) };

        Packet::Tls.put(&mut socket.output);
        if socket.take(1).await? != "S" {
            return Err(Error::Unfit("it does not offer TLS: set ssl = on there".into()));
        }
        let name = ServerName::try_from(host.clone()).map_err(io::Error::other)?;
        let stream = connector.connect(name, socket.into_stream()?).await?;
        let binding = stream
            .get_ref()
            .1
            .peer_certificates()
            .and_then(<[_]>::first)
            .map(|certificate| net::channel_binding(certificate));
        Ok((Socket::new(stream), binding))
    }
}
