//! The backends of one node that clients share, in one *group* for each role and database.
//!
//! A group has a fixed number of seats, given out in the order in which they were asked for. A
//! shared backend is in use only with a seat, and idle ones are closed to stay within that number.
//! A backend that is dropped is closed, so one in an unknown state never comes back.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Waker};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

use super::{Connection, Error, Greeting, Node, Result};
use crate::config;
use crate::net::Socket;
use crate::wire::backend::code;
use crate::wire::{Fields, frontend};

/// A backend that was closed needs a moment before the server counts it as gone.
const ROOM_PAUSE: Duration = Duration::from_millis(10);
const ROOM_ATTEMPTS: u32 = 10;
/// Of a group's idle backends, this many of the newest are weighed against each other.
const CHOICE: usize = 8;

/// Equal for backends that began with the same role, database and settings.
pub type Tag = [u8; 32];

pub struct Pool {
    pub node: Node,
    limits: config::Pool,
    groups: Mutex<FxHashMap<(String, String), Arc<Group>>>,
    /// Backends from before it last rose are not used again.
    generation: AtomicU64,
    pids: Arc<Mutex<FxHashSet<u32>>>,
    /// The node is no longer held.
    pub closed: CancellationToken,
}

pub struct Group {
    pub pool: Arc<Pool>,
    seats: Arc<Semaphore>,
    spare_seat: Arc<Semaphore>,
    /// The longest idle first.
    idle: Mutex<VecDeque<(Instant, Box<Backend>)>>,
}

pub type Seat = OwnedSemaphorePermit;

/// Where a cancel request for a backend goes.
pub struct Address {
    pub node: Node,
    pub key: Bytes,
}

/// A client's connection to a node.
pub struct Backend {
    connection: Connection,
    pub address: Arc<Address>,
    pub holdings: Box<Holdings>,
    gone: Pin<Box<WaitForCancellationFutureOwned>>,
    tag: Tag,
    generation: u64,
    pids: Arc<Mutex<FxHashSet<u32>>>,
}

/// What sessions have left in a backend.
#[derive(Clone, Default)]
pub struct Holdings {
    /// The digest of the SET statements that are in force, or 0.
    pub settings: u128,
    /// Hashes of the custom settings whose names it knows. Such a setting reads as empty after a
    /// reset, where a new backend would not know it.
    pub custom_names: Vec<u64>,
    /// The frame that made each prepared statement, and the version of the catalog at that time.
    pub statements: FxHashMap<Bytes, (Bytes, u64)>,
    /// It may remember a sequence's last value.
    pub has_drawn: bool,
    /// Tells the session that used it last that nobody has come between.
    pub last_use: u64,
}

impl Holdings {
    /// Has a statement count as one whose text is not known, so that it is prepared anew.
    pub fn distrust(&mut self, name: &[u8]) {
        if let Some((source, _)) = self.statements.get_mut(name) {
            *source = Bytes::new();
        }
    }
}

/// What a session asks of an idle backend.
#[derive(Clone, Copy)]
pub struct Wish<'a> {
    pub tag: &'a Tag,
    pub settings: u128,
    pub custom_names: &'a [u64],
    pub last_use: u64,
}

/// One group's connections, as the admin port shows them.
#[derive(serde::Serialize, schemars::JsonSchema)]
pub struct Usage {
    pub node: String,
    pub user: String,
    pub database: String,
    pub busy: usize,
    pub idle: usize,
}

impl Pool {
    pub fn new(node: &Node, limits: config::Pool, closed: CancellationToken) -> Arc<Pool> {
        Arc::new(Pool {
            node: node.clone(),
            limits,
            groups: Mutex::default(),
            generation: AtomicU64::new(0),
            pids: Arc::default(),
            closed,
        })
    }

    pub fn group(self: &Arc<Self>, user: &str, database: &str) -> Arc<Group> {
        let new = || {
            Arc::new(Group {
                pool: self.clone(),
                seats: Arc::new(Semaphore::new(self.limits.size.get().into())),
                spare_seat: Arc::new(Semaphore::new(1)),
                idle: Mutex::default(),
            })
        };
        let mut groups = self.groups.lock();
        if self.closed.is_cancelled() {
            new()
        } else {
            groups.entry((user.into(), database.into())).or_insert_with(new).clone()
        }
    }

    pub fn generation(&self) -> u64 {
        self.generation.load(Ordering::SeqCst)
    }

    /// Closes the idle backends, and those in use as they come back.
    pub fn renew(&self) {
        self.generation.fetch_add(1, Ordering::SeqCst);
        self.groups.lock().values().for_each(|group| _ = dismiss_oldest(&mut group.idle.lock(), usize::MAX));
    }

    pub fn close(&self) {
        self.closed.cancel();
        self.renew();
        self.groups.lock().clear();
    }

    /// Closes the backends that have been idle too long, and forgets the groups that nobody uses.
    pub fn trim(&self) {
        self.groups.lock().retain(|_, group| {
            let mut idle = group.idle.lock();
            let expired = idle.partition_point(|(since, _)| since.elapsed() >= self.limits.idle);
            dismiss_oldest(&mut idle, expired);
            !idle.is_empty() || Arc::strong_count(group) > 1
        });
    }

    /// The process ids of all its backends, in use or not.
    pub fn pids(&self) -> Vec<u32> {
        self.pids.lock().iter().copied().collect()
    }

    pub fn usage(&self) -> Vec<Usage> {
        let usage = |((user, database), group): (&(String, String), &Arc<Group>)| Usage {
            node: self.node.name().into(),
            user: user.clone(),
            database: database.clone(),
            busy: group.busy(),
            idle: group.idle.lock().len(),
        };
        self.groups.lock().iter().map(usage).collect()
    }

    /// Logs in. Idle backends give way if the server, the role or the database has no room.
    pub async fn open<F>(&self, [user, database]: [&str; 2], login: impl Fn() -> F) -> Result<(Greeting, u64)>
    where
        F: Future<Output = Result<Greeting>>,
    {
        let (generation, mut attempts) = (self.generation(), 0..1);
        loop {
            match self
                .closed
                .run_until_cancelled(login())
                .await
                .ok_or_else(|| Error::Io(std::io::Error::other("the node is out")))?
            {
                Err(Error::Server(report)) if report.has_code(code::TOO_MANY_CONNECTIONS) => {
                    // The routine that refused tells whose limit it is, in any language.
                    let makes_room = |(other_user, other_database): &(String, String)| match report.field(b'R') {
                        Some(b"InitializeSessionUserId") => other_user == user,
                        Some(b"CheckMyDatabase") => other_database == database,
                        _ => true,
                    };
                    let dismiss = |(_, group): (_, &Arc<Group>)| dismiss_oldest(&mut group.idle.lock(), usize::MAX);
                    if self.groups.lock().iter().filter(|(key, _)| makes_room(key)).map(dismiss).sum::<usize>() > 0 {
                        attempts.end = ROOM_ATTEMPTS;
                    }
                    attempts.next().ok_or(Error::Server(report))?;
                    tokio::time::sleep(ROOM_PAUSE).await;
                }
                outcome => return outcome.map(|greeting| (greeting, generation)),
            }
        }
    }

    /// Makes a backend of what [`Pool::open`] gave.
    pub fn adopt(&self, (Greeting { socket, key, .. }, generation): (Greeting, u64), tag: Tag) -> Box<Backend> {
        let backend = Box::new(Backend {
            connection: Connection::new(socket),
            address: Arc::new(Address { node: self.node.clone(), key }),
            holdings: Box::default(),
            gone: Box::pin(self.closed.child_token().cancelled_owned()),
            tag,
            generation,
            pids: self.pids.clone(),
        });
        self.pids.lock().insert(backend.pid());
        backend
    }
}

impl Group {
    pub fn try_seat(&self) -> Option<Seat> {
        self.seats.clone().try_acquire_owned().ok()
    }

    pub async fn seat(&self) -> Seat {
        self.seats.clone().acquire_owned().await.expect("the semaphore is never closed")
    }

    /// A seat for a client that only prepares statements, which can also have a spare one. Such a
    /// client often waits in a thread on which the holders of all other seats depend.
    pub async fn brief_seat(&self) -> Seat {
        tokio::select! { biased; seat = self.seat() => seat, Ok(seat) = self.spare_seat.clone().acquire_owned() => seat }
    }

    fn size(&self) -> usize {
        self.pool.limits.size.get().into()
    }

    fn busy(&self) -> usize {
        self.size() - self.seats.available_permits()
    }

    /// The idle backend that needs the least done to it. If none will do, room is made for a new one.
    pub fn take(&self, wish: Wish) -> Option<Box<Backend>> {
        let mut idle = self.idle.lock();
        loop {
            let suitable = idle.iter().map(|(_, backend)| backend).enumerate().rev().filter(|(_, backend)| {
                backend.tag == *wish.tag
                    && backend.holdings.custom_names.iter().all(|name| wish.custom_names.contains(name))
            });
            let effort = |Holdings { settings, last_use, .. }: &Holdings| {
                (*last_use != wish.last_use, *settings != wish.settings)
            };
            let Some((at, _)) = suitable.take(CHOICE).min_by_key(|(_, backend)| effort(&backend.holdings)) else {
                let excess = (idle.len() + self.busy()).saturating_sub(self.size());
                dismiss_oldest(&mut idle, excess);
                return None;
            };
            let (_, mut backend) = idle.remove(at)?;
            // An idle backend speaks only to say that it is ending.
            if backend.socket().poll_read(&mut Context::from_waker(Waker::noop())).is_pending() {
                return Some(backend);
            }
        }
    }

    /// Takes back a backend that is in no transaction and owes no reply.
    pub fn put(&self, mut backend: Box<Backend>) {
        let mut idle = self.idle.lock();
        if backend.generation != self.pool.generation() || !backend.socket().input.is_empty() {
            return backend.dismiss();
        }
        idle.push_back((Instant::now(), backend));
        let excess = idle.len().saturating_sub(self.size());
        dismiss_oldest(&mut idle, excess);
    }
}

/// Says how many it has closed.
fn dismiss_oldest(idle: &mut VecDeque<(Instant, Box<Backend>)>, count: usize) -> usize {
    let count = count.min(idle.len());
    idle.drain(..count).for_each(|(_, backend)| backend.dismiss());
    count
}

impl Backend {
    /// Closes a backend that owes no reply. Waiting for the server to close first keeps a reset out of its log.
    pub fn dismiss(mut self: Box<Self>) {
        frontend::terminate(&mut self.socket().output);
        tokio::spawn(tokio::time::timeout(Duration::from_secs(1), async move { drop(self.socket().fill().await) }));
    }

    /// Its socket, and what is ready once the node is no longer held.
    pub fn parts(&mut self) -> (&mut Socket, &mut Pin<Box<WaitForCancellationFutureOwned>>) {
        (&mut self.connection.socket, &mut self.gone)
    }

    pub fn socket(&mut self) -> &mut Socket {
        &mut self.connection.socket
    }

    pub fn pid(&self) -> u32 {
        Fields(&self.address.key).u32().unwrap_or_default()
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        self.pids.lock().remove(&self.pid());
    }
}
