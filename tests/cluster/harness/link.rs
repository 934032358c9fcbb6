//! A TCP forwarder that can be cut. While it is, bytes and closes wait, as they do in a network.

use std::sync::LazyLock;

use lockstep::sandbox;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio::sync::watch;
use tokio::task::JoinHandle;

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

pub struct Link {
    pub port: u16,
    is_cut: watch::Sender<bool>,
    listening: JoinHandle<()>,
}

impl Link {
    pub fn to(target: u16) -> Link {
        let (port, (is_cut, state)) = (sandbox::free_port().unwrap(), watch::channel(false));
        let listener = RUNTIME.block_on(TcpListener::bind(("127.0.0.1", port))).unwrap();
        let listening = RUNTIME.spawn(async move {
            while let Ok((near, _)) = listener.accept().await {
                tokio::spawn(forward(near, target, state.clone()));
            }
        });
        Link { port, is_cut, listening }
    }

    pub fn cut(&self, is_cut: bool) {
        self.is_cut.send_replace(is_cut);
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.listening.abort();
    }
}

async fn forward(near: TcpStream, target: u16, mut is_cut: watch::Receiver<bool>) -> std::io::Result<()> {
    let _ = is_cut.wait_for(|is_cut| !is_cut).await;
    let far = TcpStream::connect(("127.0.0.1", target)).await?;
    near.set_nodelay(true).and(far.set_nodelay(true))?;
    let ((near_in, near_out), (far_in, far_out)) = (near.into_split(), far.into_split());
    tokio::select! {
        outcome = pump(near_in, far_out, is_cut.clone()) => outcome,
        outcome = pump(far_in, near_out, is_cut) => outcome,
    }
}

async fn pump(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    mut is_cut: watch::Receiver<bool>,
) -> std::io::Result<()> {
    let mut buffer = vec![0; 16 * 1024];
    loop {
        let read = from.read(&mut buffer).await;
        let _ = is_cut.wait_for(|is_cut| !is_cut).await;
        match read? {
            0 => return Ok(()),
            count => to.write_all(&buffer[..count]).await?,
        }
    }
}
