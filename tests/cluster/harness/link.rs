//! A TCP forwarder that can be cut. While it is, bytes and closes wait, as they do in a network.
//! It can also deliver the server's frames one by one, or the client's bytes late.

use std::sync::LazyLock;
use std::time::Duration;

use lockstep::sandbox;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio::sync::watch;
use tokio::task::JoinHandle;

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

#[derive(Clone, Copy, PartialEq)]
pub enum Condition {
    Good,
    Cut,
    Dripping,
    Slow,
}

pub struct Link {
    pub port: u16,
    condition: watch::Sender<Condition>,
    listening: JoinHandle<()>,
}

impl Link {
    pub fn to(target: u16) -> Link {
        let (port, (condition, state)) = (sandbox::free_port().unwrap(), watch::channel(Condition::Good));
        let listener = RUNTIME.block_on(TcpListener::bind(("127.0.0.1", port))).unwrap();
        let listening = RUNTIME.spawn(async move {
            while let Ok((near, _)) = listener.accept().await {
                tokio::spawn(forward(near, target, state.clone()));
            }
        });
        Link { port, condition, listening }
    }

    pub fn set(&self, condition: Condition) {
        self.condition.send_replace(condition);
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.listening.abort();
    }
}

async fn forward(near: TcpStream, target: u16, mut condition: watch::Receiver<Condition>) -> std::io::Result<()> {
    let _ = condition.wait_for(|&condition| condition != Condition::Cut).await;
    let far = TcpStream::connect(("127.0.0.1", target)).await?;
    near.set_nodelay(true).and(far.set_nodelay(true))?;
    let ((near_in, near_out), (far_in, far_out)) = (near.into_split(), far.into_split());
    tokio::select! {
        outcome = pump(near_in, far_out, condition.clone(), false) => outcome,
        outcome = pump(far_in, near_out, condition, true) => outcome,
    }
}

async fn pump(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    mut condition: watch::Receiver<Condition>,
    may_drip: bool,
) -> std::io::Result<()> {
    let mut buffer = vec![0; 16 * 1024];
    loop {
        let read = from.read(&mut buffer).await;
        let _ = condition.wait_for(|&condition| condition != Condition::Cut).await;
        let mut rest = &buffer[..read?];
        if rest.is_empty() {
            return Ok(());
        }
        if !may_drip && *condition.borrow() == Condition::Slow {
            // The runtime's timer is too coarse for this.
            tokio::task::spawn_blocking(|| std::thread::sleep(Duration::from_millis(1))).await?;
        }
        while may_drip
            && *condition.borrow() == Condition::Dripping
            && let Some(&[_, length @ ..]) = rest.first_chunk::<5>()
            && let Some(frame) = rest.split_off(..=u32::from_be_bytes(length) as usize)
        {
            to.write_all(frame).await?;
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        to.write_all(rest).await?;
    }
}
