//! A client's way in: TLS, the start-up packet, the password, and its first backend.
//!
//! The proxy checks the password itself, against the lead's verifier, whatever the nodes' own
//! `pg_hba.conf` says: they see only the proxy's address.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use tokio::time::timeout;

use super::Server;
use super::console::{self, Console};
use super::driver::Session;
use super::link::{Identity, Link};
use super::listeners::Incoming;
use super::relay::Memory;
use crate::cluster::{Lead, STANDBY_PARAMETER};
use crate::config::PoolMode;
use crate::net::{ServerTls, Socket};
use crate::node;
use crate::wire::backend::{self, Report, authentication, code};
use crate::wire::scram::{self, Challenge, Keys, Verifier};
use crate::wire::startup::{PACKET_LENGTH_MAX, Packet, Parameters, VERSION_3_0, VERSION_3_2};
use crate::wire::{self, Fields, Malformed};

/// A login waits for a lead this much longer than it takes to notice that one is frozen.
const TAKEOVER_TIME: Duration = Duration::from_secs(2);
const SASL_FRAME_LENGTH_MAX: usize = 2048;
/// The first byte of a TLS handshake, for a client that starts one without asking.
const TLS_HANDSHAKE: u8 = 0x16;

/// Why a connection ends: with a word to the client, or without.
pub struct Refused(pub Option<Report>);

impl<T: Into<Report>> From<T> for Refused {
    fn from(report: T) -> Refused {
        Refused(Some(report.into()))
    }
}

pub fn broken(error: std::io::Error) -> Refused {
    Refused(error.get_ref().and_then(|cause| cause.downcast_ref::<Malformed>()).map(|&cause| cause.into()))
}

struct Client {
    socket: Socket,
    /// With none, it came by the Unix socket.
    peer: Option<SocketAddr>,
    tls: Option<Arc<ServerTls>>,
}

/// Where a client has logged in to.
enum Entry {
    Database(Box<Identity>),
    Console(String),
    /// It is the standby at this address.
    Mirror(String),
}

pub async fn serve(server: Arc<Server>, incoming: Incoming, console: Arc<dyn Console>) {
    let enter = async {
        let (mut client, packet) = open(server.tls.load_full(), incoming).await?;
        let entry = log_in(&server, &mut client, packet).await;
        Some((client.socket, entry))
    };
    let Some(Some((mut socket, entry))) = Box::pin(server.lobby.admit(enter)).await else { return };
    let Refused(farewell) = match entry {
        Ok(Entry::Database(identity)) => match (server.seats.try_acquire(), *identity) {
            (Err(_), _) => Report::fatal(
                code::TOO_MANY_CONNECTIONS,
                "sorry, too many clients already for Lockstep's limit on open files",
            )
            .into(),
            (Ok(_seat), identity) => match Box::pin(open_link(&server, &identity)).await {
                Ok(link) => Session::run(&server, &mut socket, identity, link).await,
                Err(report) => report.into(),
            },
        },
        Ok(Entry::Console(user)) => Box::pin(console::run(&server, &*console, &mut socket, &user)).await,
        Ok(Entry::Mirror(address)) => {
            backend::ready_for_query(&mut socket.output, b'I');
            return Box::pin(server.cluster.mirror(&address, &mut socket)).await;
        }
        Err(refused) => refused,
    };
    if let Some(report) = farewell {
        report.put(&mut socket.output);
        let _ = timeout(Duration::from_secs(1), socket.flush()).await;
    }
}

/// Tells a client of a standby to go on. This error, at this point, has drivers try their next host.
pub async fn turn_away(tls: Option<Arc<ServerTls>>, incoming: Incoming) {
    if let Some((Client { mut socket, .. }, Ok(Packet::Start { .. }))) = open(tls, incoming).await {
        let refusal = Report::fatal(code::CANNOT_CONNECT_NOW, "this proxy stands by");
        refusal.with(b'H', "List all proxies in the connection string.").put(&mut socket.output);
        let _ = socket.flush().await;
    }
}

/// Negotiates TLS, and reads the packet that follows.
async fn open(tls: Option<Arc<ServerTls>>, incoming: Incoming) -> Option<(Client, Result<Packet, Malformed>)> {
    let mut client = match incoming {
        Incoming::Unix(stream) => Client { socket: Socket::new(stream), peer: None, tls: None },
        Incoming::Tcp(stream) => {
            let (mut first, peer) = ([0], Some(stream.peer_addr().ok()?));
            match &tls {
                Some(tls) if stream.peek(&mut first).await.is_ok() && first == [TLS_HANDSHAKE] => {
                    let stream = tls.acceptor.accept(stream).await.ok()?;
                    // Only a client that named the protocol in the handshake may start this way.
                    stream.get_ref().1.alpn_protocol()?;
                    Client { socket: Socket::new(stream), peer, tls: Some(tls.clone()) }
                }
                _ => Client { socket: Socket::new(stream), peer, tls: None },
            }
        }
    };
    // A client may ask for GSS and for TLS once each.
    for _ in 0..3 {
        let length = client.socket.take(4).await.ok()?.get_u32() as usize;
        if !(8..=4 + PACKET_LENGTH_MAX).contains(&length) {
            return Some((client, Err(Malformed("invalid length of startup packet"))));
        }
        match (Packet::parse(&client.socket.take(length - 4).await.ok()?), &tls) {
            (Ok(Packet::Tls), Some(tls)) if client.peer.is_some() && client.tls.is_none() => {
                client.socket.output.put_u8(b'S');
                client.socket.flush().await.ok()?;
                client.socket = Socket::new(tls.acceptor.accept(client.socket.into_stream().ok()?).await.ok()?);
                client.tls = Some(tls.clone());
            }
            (Ok(Packet::Tls | Packet::Gss), _) => client.socket.output.put_u8(b'N'),
            (packet, _) => return Some((client, packet)),
        }
    }
    None
}

async fn log_in(server: &Server, client: &mut Client, packet: Result<Packet, Malformed>) -> Result<Entry, Refused> {
    let (version, mut parameters) = match packet? {
        Packet::Start { version, parameters } => (version, parameters),
        Packet::Cancel(key) => {
            server.registry.cancel(&key).await;
            return Err(Refused(None));
        }
        Packet::Tls | Packet::Gss => return Err(Refused(None)),
    };
    let version = negotiate(version, &mut parameters, &mut client.socket)?;
    let find = |name: &str| {
        parameters
            .iter()
            .rfind(|(key, _)| key == name)
            .map(|(_, value)| value.clone())
            .filter(|value| !value.is_empty())
    };
    let user = find("user").ok_or_else(|| {
        Report::fatal(code::INVALID_AUTHORIZATION, "no PostgreSQL user name specified in startup packet")
    })?;
    let database = find("database").unwrap_or(user.clone());
    if find("replication")
        .is_some_and(|mode| !matches!(&*mode.to_ascii_lowercase(), [b'f' | b'n' | b'0', ..] | [b'o', b'f', ..]))
    {
        return Err(Report::fatal(code::NOT_SUPPORTED, "Lockstep does not pass on replication connections")
            .with(b'H', "Connect to a node directly.")
            .into());
    }
    if server.cluster.live.load().tls.as_ref().is_some_and(|tls| tls.required)
        && client.tls.is_none()
        && client.peer.is_some()
    {
        return Err(
            Report::fatal(code::INVALID_AUTHORIZATION, "this server accepts only connections that use TLS").into()
        );
    }

    let (name, address) = (cut_to_name(&user), client.peer.map(|peer| peer.ip()));
    let database = cut_to_name(&database);
    if !server.cluster.live.load().admits(address, client.tls.is_some(), &name, &database) {
        let host = address.map_or("[local]".into(), |address| address.to_string());
        let message =
            format!("Lockstep's access rules do not allow host \"{host}\", user \"{name}\", database \"{database}\"");
        return Err(Report::fatal(code::INVALID_AUTHORIZATION, message).into());
    }
    let check_bar = || match server.failures.bar(address, &name) {
        true => Err(Report::fatal(code::INVALID_AUTHORIZATION, "too many failed logins from this address")
            .with(b'H', "Try again in 10 seconds.")),
        false => Ok(()),
    };
    check_bar()?;

    let is_console = database == console::DATABASE && server.cluster.require_database(console::DATABASE).is_err();
    let is_backend = name == server.cluster.config.backend.user;
    let standby = find(STANDBY_PARAMETER).filter(|_| is_backend);
    let verifier = if is_console && is_backend || standby.is_some() {
        // These must open even while no node can be asked.
        Some(server.backend_verifier())
    } else {
        let name = &name;
        with_lead(server, patience(server), |lead| async move { lead.verifier(name).await }).await?
    };
    // The cluster's id is random, and the same after a restart and on every proxy.
    let verifier = verifier.unwrap_or_else(|| Verifier::mock(name.as_bytes(), server.cluster.id().as_bytes()));
    let Some(keys) = check_password(client, verifier, check_bar).await? else {
        server.failures.count(address, &name);
        let message = [b"password authentication failed for user \"", &*user, b"\""].concat();
        return Err(Report::fatal(code::INVALID_PASSWORD, message).into());
    };
    backend::authentication(&mut client.socket.output, authentication::OK, b"");
    Ok(match standby {
        Some(address) => Entry::Mirror(String::from_utf8_lossy(&address).into_owned()),
        None if is_console => Entry::Console(name),
        None => {
            let long_cancel_key = version == VERSION_3_2;
            Entry::Database(
                Identity { user: name, database, parameters, keys, long_cancel_key, peer: client.peer }.into(),
            )
        }
    })
}

fn patience(server: &Server) -> Duration {
    server.cluster.timeouts().failover.min(server.cluster.timeouts().node + TAKEOVER_TIME)
}

async fn open_link(server: &Server, identity: &Identity) -> Result<Link, Report> {
    let open = |lead| async {
        let mut link = Link::open(lead, identity).await?;
        if server.cluster.config.pool_mode == PoolMode::Session {
            link.fill(identity, &Memory::default(), None).await?;
        }
        Ok(link)
    };
    with_lead(server, patience(server), open).await
}

/// A name as the server will take it.
pub fn cut_to_name(name: &[u8]) -> String {
    String::from_utf8_lossy(&name[..name.len().min(63)]).into_owned()
}

/// Settles on protocol 3.0 or 3.2, with no extensions.
fn negotiate(wanted: u32, parameters: &mut Parameters, socket: &mut Socket) -> Result<u32, Report> {
    if wanted >> 16 != 3 {
        let message =
            format!("unsupported frontend protocol {}.{}: server supports 3.0 to 3.2", wanted >> 16, wanted & 0xFFFF);
        return Err(Report::fatal(code::NOT_SUPPORTED, message));
    }
    let version = if wanted >= VERSION_3_2 { VERSION_3_2 } else { VERSION_3_0 };
    let unknown: Parameters = parameters.extract_if(.., |(name, _)| name.starts_with(b"_pq_.")).collect();
    if version != wanted || !unknown.is_empty() {
        wire::frame(&mut socket.output, b'v', |out| {
            out.put_u32(version);
            out.put_u32(unknown.len() as u32);
            unknown.iter().for_each(|(name, _)| wire::put_text(out, name));
        });
    }
    Ok(version)
}

/// Does something with the lead, and with the next one if that one is lost meanwhile.
pub async fn with_lead<T, F>(
    server: &Server,
    patience: Duration,
    mut action: impl FnMut(Arc<Lead>) -> F,
) -> Result<T, Report>
where
    F: Future<Output = node::Result<T>>,
{
    const ATTEMPTS: usize = 10;
    let unavailable = |why: String| {
        Report::fatal(code::CANNOT_CONNECT_NOW, why)
            .with(b'H', "Run \"lockstep status\" to see the state of the nodes.")
    };
    for _ in 0..ATTEMPTS {
        let lead = server
            .cluster
            .lead(patience)
            .await
            .ok_or_else(|| unavailable("Lockstep has no node that can lead".into()))?;
        match lead.loss().run_until_cancelled(action(lead.clone())).await {
            Some(Ok(value)) => return Ok(value),
            Some(Err(node::Error::Refused(report))) => return Err(report),
            Some(Err(error)) if lead.is_running().await => match error {
                node::Error::Server(report) if !report.has_code(code::ADMIN_SHUTDOWN) => return Err(report),
                error if error.is_disconnect() => {}
                error => return Err(unavailable(format!("node {} cannot be used: {error}", lead.node.name()))),
            },
            _ => {}
        }
    }
    Err(unavailable("Lockstep cannot reach the lead".into()))
}

async fn check_password(
    client: &mut Client,
    verifier: Verifier,
    check_bar: impl Fn() -> Result<(), Report>,
) -> Result<Option<Keys>, Refused> {
    let binding = client.tls.as_ref().map(|tls| tls.binding.as_slice());
    let socket = &mut client.socket;
    let mechanisms = [
        binding.map_or(String::new(), |_| format!("{}\0", scram::MECHANISM_WITH_BINDING)),
        format!("{}\0\0", scram::MECHANISM),
    ]
    .concat();
    backend::authentication(&mut socket.output, authentication::SASL, mechanisms.as_bytes());

    let first = sasl_response(socket).await?;
    let mut fields = Fields(&first);
    let (mechanism, opening) = (fields.text()?, fields.value()?);
    let opening = match opening {
        Some(opening) => first.slice_ref(opening),
        None => {
            backend::authentication(&mut socket.output, authentication::SASL_CONTINUE, b"");
            sasl_response(socket).await?
        }
    };
    let (challenge, reply) = Challenge::new(verifier, mechanism, &opening, binding)?;
    backend::authentication(&mut socket.output, authentication::SASL_CONTINUE, reply.as_bytes());

    let proof = sasl_response(socket).await?;
    // Exchanges that were opened together must not each get a guess.
    check_bar()?;
    let Some((keys, last)) = challenge.verify(&proof)? else { return Ok(None) };
    backend::authentication(&mut socket.output, authentication::SASL_FINAL, last.as_bytes());
    Ok(Some(keys))
}

async fn sasl_response(socket: &mut Socket) -> Result<Bytes, Refused> {
    match socket.frame(SASL_FRAME_LENGTH_MAX).await.map_err(broken)? {
        (b'p', body) => Ok(body),
        _ => Err(Malformed("expected SASL response").into()),
    }
}
