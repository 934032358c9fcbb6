//! What clients may take before they have logged in: connections, time, and wrong passwords.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};

/// PostgreSQL's own default for the time that a login may take.
const LOGIN_PATIENCE: Duration = Duration::from_secs(60);
/// Failures are counted for this long at a time.
const WINDOW: Duration = Duration::from_secs(10);
/// From one address: under one name, and under all.
const FAILURES_MAX: [u32; 2] = [100, 1000];
const ADDRESSES_MAX: usize = 50_000;

/// An address, with one name or with all. The Unix socket has no address.
type Origin = (Option<IpAddr>, Option<String>);

pub struct Door {
    /// With this many connections that have not proved a password, the oldest gives way to the next.
    strangers_max: usize,
    strangers: Mutex<BTreeMap<u64, oneshot::Sender<()>>>,
    arrivals: AtomicU64,
    failures: Mutex<(Instant, HashMap<Origin, u32>)>,
}

impl Door {
    pub fn new(strangers_max: usize) -> Door {
        Door {
            strangers_max,
            strangers: Mutex::default(),
            arrivals: AtomicU64::new(0),
            failures: Mutex::new((Instant::now(), HashMap::new())),
        }
    }

    /// Runs a stranger's login, unless that takes too long or has to give way.
    pub async fn admit<T>(&self, login: impl Future<Output = T>) -> Option<T> {
        let (number, (place, eviction)) = (self.arrivals.fetch_add(1, Ordering::Relaxed), oneshot::channel());
        {
            let mut strangers = self.strangers.lock();
            strangers.insert(number, place);
            if strangers.len() > self.strangers_max {
                strangers.pop_first();
            }
        }
        let outcome = tokio::select! {
            outcome = timeout(LOGIN_PATIENCE, login) => outcome.ok(),
            _ = eviction => None,
        };
        self.strangers.lock().remove(&number);
        outcome
    }

    /// Whether an address has given too many wrong passwords of late. Names that do not exist count alike.
    pub fn is_barred(&self, address: Option<IpAddr>, user: &str) -> bool {
        let (since, counts) = &mut *self.failures.lock();
        if since.elapsed() > WINDOW || counts.len() > ADDRESSES_MAX {
            (*since, *counts) = (Instant::now(), HashMap::new());
        }
        origins(address, user).iter().zip(FAILURES_MAX).any(|(origin, limit)| counts.get(origin) >= Some(&limit))
    }

    pub fn count_failure(&self, address: Option<IpAddr>, user: &str) {
        metrics::counter!("lockstep_login_failures_total").increment(1);
        let counts = &mut self.failures.lock().1;
        origins(address, user).into_iter().for_each(|origin| *counts.entry(origin).or_default() += 1);
    }
}

fn origins(address: Option<IpAddr>, user: &str) -> [Origin; 2] {
    [(address, Some(user.into())), (address, None)]
}
