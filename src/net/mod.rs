//! Sockets: TCP, Unix and TLS behind one buffered type, which both clients and nodes use.

mod http;
mod lobby;

use std::future::poll_fn;
use std::io;
use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use anyhow::Context as _;
use aws_lc_rs::digest;
use bytes::{Buf, Bytes, BytesMut};
pub use http::{Courier, http_agent};
pub use lobby::Lobby;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::rustls::crypto::aws_lc_rs::default_provider;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use x509_parser::oid_registry as oid;
use x509_parser::signature_algorithm::SignatureAlgorithm;

use crate::wire::{HEADER_LENGTH, Header, Malformed};

/// The least room that a read is given.
const READ_ROOM: usize = 1024;
/// The room that reads grow to while they keep filling it.
const READ_ROOM_MAX: usize = 64 * 1024;
const IDLE_CAPACITY_MAX: usize = 512 * 1024;

pub trait Stream: AsyncRead + AsyncWrite + Send + Sync + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Stream for T {}

/// A connection with a buffer each way. All its futures can be dropped without losing a byte.
pub struct Socket {
    stream: Box<dyn Stream>,
    read_room: usize,
    unflushed: bool,
    /// An empty buffer that has grown past this is given back.
    idle_capacity: usize,
    pub input: BytesMut,
    pub output: BytesMut,
}

impl Socket {
    pub fn new(stream: impl Stream + 'static) -> Socket {
        Socket {
            stream: Box::new(stream),
            read_room: READ_ROOM,
            unflushed: false,
            idle_capacity: IDLE_CAPACITY_MAX,
            input: BytesMut::new(),
            output: BytesMut::new(),
        }
    }

    /// Keeps only small buffers between uses, as one of very many connections must.
    pub fn be_frugal(&mut self) {
        self.idle_capacity = 2 * READ_ROOM;
    }

    /// The bare stream, for a TLS handshake. Bytes that came before it cannot be trusted.
    pub fn into_stream(self) -> Result<Box<dyn Stream>, Malformed> {
        if self.input.is_empty() {
            Ok(self.stream)
        } else {
            Err(Malformed("received unencrypted data after SSL request"))
        }
    }

    /// Reads more into `input`. The end of the stream is an error.
    pub fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        release_if_oversized(&mut self.input, self.idle_capacity.max(2 * self.read_room));
        self.input.reserve(self.read_room);
        let count = ready!(tokio_util::io::poll_read_buf(Pin::new(&mut self.stream), cx, &mut self.input))?;
        if count >= self.read_room {
            self.read_room = READ_ROOM_MAX.min(self.read_room * 2);
        } else if count < READ_ROOM && self.idle_capacity < IDLE_CAPACITY_MAX {
            self.read_room = READ_ROOM;
        }
        Poll::Ready(if count == 0 {
            Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed"))
        } else {
            Ok(())
        })
    }

    /// Writes all of `output`.
    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.output.is_empty() {
            let count = ready!(Pin::new(&mut self.stream).poll_write(cx, &self.output))?;
            self.output.advance(count);
            self.unflushed = true;
        }
        if self.unflushed {
            ready!(Pin::new(&mut self.stream).poll_flush(cx))?;
            self.unflushed = false;
            release_if_oversized(&mut self.output, self.idle_capacity);
        }
        Poll::Ready(Ok(()))
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        poll_fn(|cx| self.poll_flush(cx)).await
    }

    /// Reads more, and writes meanwhile, so that two full buffers cannot wait for each other.
    pub async fn fill(&mut self) -> io::Result<()> {
        poll_fn(|cx| match (self.poll_flush(cx), self.poll_read(cx)) {
            (Poll::Ready(Err(error)), Poll::Pending) => Poll::Ready(Err(error)),
            (_, read) => read,
        })
        .await
    }

    /// Takes the next `count` bytes.
    pub async fn take(&mut self, count: usize) -> io::Result<Bytes> {
        while self.input.len() < count {
            self.fill().await?;
        }
        Ok(self.input.split_to(count).freeze())
    }

    /// Takes the next whole frame, as its tag and its body.
    pub async fn frame(&mut self, length_max: usize) -> io::Result<(u8, Bytes)> {
        loop {
            match Header::peek(&self.input).map_err(io::Error::other)? {
                Some(header) if header.length > length_max => {
                    return Err(io::Error::other(Malformed("invalid message length")));
                }
                Some(header) => return Ok((header.tag, self.take(header.length).await?.split_off(HEADER_LENGTH))),
                None => self.fill().await?,
            }
        }
    }
}

fn release_if_oversized(buffer: &mut BytesMut, capacity: usize) {
    if buffer.is_empty() && buffer.try_reclaim(capacity + 1) {
        *buffer = BytesMut::new();
    }
}

/// Takes all the file descriptors that the process may have, and says how many those are.
pub fn descriptors() -> usize {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap_or((1024, 1024));
    usize::try_from(setrlimit(Resource::RLIMIT_NOFILE, hard, hard).map_or(soft, |()| hard)).unwrap_or(usize::MAX)
}

/// Sends small frames at once, and notices a peer that has vanished.
pub fn tune(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let keepalive = TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10));
    SockRef::from(stream).set_tcp_keepalive(&keepalive)
}

/// Makes the window no wider than a logical stream needs, so that a sender who writes small pieces
/// soon has to gather them. A distant one keeps the window that the system chooses.
pub fn narrow(stream: &TcpStream, round_trip: Duration) -> io::Result<()> {
    const BYTES_IN_A_MILLISECOND: f64 = 64_000.0;
    match (round_trip.as_secs_f64() * 1000.0 * BYTES_IN_A_MILLISECOND) as usize {
        size @ ..200_000 => SockRef::from(stream).set_recv_buffer_size(size.max(32 * 1024)),
        _ => Ok(()),
    }
}

/// TLS towards clients, or on the admin port.
#[derive(Clone)]
pub struct ServerTls {
    pub acceptor: TlsAcceptor,
    pub binding: Vec<u8>,
}

impl ServerTls {
    pub fn load(certificate: &Path, key: &Path, protocol: &str) -> anyhow::Result<ServerTls> {
        let chain = certificates(certificate)?;
        let binding = channel_binding(&chain[0]);
        let private = PrivateKeyDer::from_pem_file(key)
            .with_context(|| format!("cannot read a private key from {}", key.display()))?;
        let mut config = ServerConfig::builder_with_provider(Arc::new(default_provider()))
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, private)
            .with_context(|| format!("{} does not go with {}", key.display(), certificate.display()))?;
        config.alpn_protocols = vec![protocol.into()];
        Ok(ServerTls { acceptor: Arc::new(config).into(), binding })
    }
}

/// TLS towards nodes, which must hold a certificate for their name from one of these authorities.
pub fn connector(authorities: &Path) -> anyhow::Result<TlsConnector> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(authorities)? {
        roots.add(certificate).with_context(|| format!("{} holds an unusable certificate", authorities.display()))?;
    }
    Ok(Arc::new(
        ClientConfig::builder_with_provider(Arc::new(default_provider()))
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth(),
    )
    .into())
}

fn certificates(file: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let read = CertificateDer::pem_file_iter(file).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let chain = read.with_context(|| format!("cannot read certificates from {}", file.display()))?;
    anyhow::ensure!(!chain.is_empty(), "{} holds no PEM certificate", file.display());
    Ok(chain)
}

/// RFC 5929's `tls-server-end-point`: the certificate under its signature's hash, SHA-256 at least.
pub fn channel_binding(certificate: &[u8]) -> Vec<u8> {
    let signature = x509_parser::parse_x509_certificate(certificate).map(|(_, parsed)| {
        match SignatureAlgorithm::try_from(&parsed.signature_algorithm) {
            Ok(SignatureAlgorithm::RSASSA_PSS(parameters)) => parameters.hash_algorithm_oid().to_owned(),
            _ => parsed.signature_algorithm.algorithm.to_owned(),
        }
    });
    let algorithm = match signature {
        Ok(id)
            if [oid::OID_PKCS1_SHA384WITHRSA, oid::OID_SIG_ECDSA_WITH_SHA384, oid::OID_NIST_HASH_SHA384]
                .contains(&id) =>
        {
            &digest::SHA384
        }
        Ok(id)
            if [oid::OID_PKCS1_SHA512WITHRSA, oid::OID_SIG_ECDSA_WITH_SHA512, oid::OID_NIST_HASH_SHA512]
                .contains(&id) =>
        {
            &digest::SHA512
        }
        _ => &digest::SHA256,
    };
    digest::digest(algorithm, certificate).as_ref().to_vec()
}
