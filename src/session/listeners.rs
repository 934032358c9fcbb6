//! The sockets that clients connect to.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use tokio::net::{TcpListener, TcpSocket, TcpStream, UnixListener, UnixStream};

use crate::config::Config;
use crate::net;

/// A listener pauses this long when it runs out of file descriptors or the like.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const BACKLOG: u32 = 4096;

pub struct Listeners {
    tcp: TcpListener,
    unix: Option<(UnixListener, PathBuf)>,
}

pub enum Incoming {
    Tcp(TcpStream),
    Unix(UnixStream),
}

impl Listeners {
    pub fn open(config: &Config) -> anyhow::Result<Listeners> {
        let bind = || {
            let socket = if config.listen.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(config.listen)?;
            socket.listen(BACKLOG)
        };
        let tcp = bind().with_context(|| format!("cannot listen on {}", config.listen))?;
        let unix = config.socket_dir.as_ref().map(|folder| {
            // The port is ours, so a socket of that name was left by a proxy that was killed.
            let path = folder.join(format!(".s.PGSQL.{}", config.listen.port()));
            let _ = std::fs::remove_file(&path);
            let listener = UnixListener::bind(&path).with_context(|| format!("cannot listen on {}", path.display()))?;
            std::fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o777))?;
            anyhow::Ok((listener, path))
        });
        Ok(Listeners { tcp, unix: unix.transpose()? })
    }

    pub async fn accept(&self) -> Incoming {
        loop {
            let by_unix = async { Some(self.unix.as_ref()?.0.accept().await) };
            let incoming = tokio::select! {
                accepted = self.tcp.accept() => {
                    accepted.and_then(|(stream, _)| net::tune(&stream).map(|()| Incoming::Tcp(stream)))
                }
                Some(accepted) = by_unix => accepted.map(|(stream, _)| Incoming::Unix(stream)),
            };
            match incoming {
                Ok(incoming) => return incoming,
                Err(error) => tracing::warn!("cannot accept a client: {error}"),
            }
            tokio::time::sleep(ACCEPT_PAUSE).await;
        }
    }
}

impl Drop for Listeners {
    fn drop(&mut self) {
        if let Some((_, path)) = &self.unix {
            let _ = std::fs::remove_file(path);
        }
    }
}
