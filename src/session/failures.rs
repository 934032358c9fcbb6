//! Counts wrong passwords, and bars an address that gives too many. Names that do not exist count alike.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// They are counted for this long at a time.
const WINDOW: Duration = Duration::from_secs(10);
/// From one address: under one name, and under all.
const FAILURES_MAX: [u32; 2] = [100, 1000];
const ORIGINS_MAX: usize = 50_000;

/// An address, with one name or with all. The Unix socket has no address.
type Origin = (Option<IpAddr>, Option<String>);

pub struct Failures(Mutex<(Instant, HashMap<Origin, u32>)>);

impl Failures {
    pub fn new() -> Failures {
        Failures(Mutex::new((Instant::now(), HashMap::new())))
    }

    pub fn bar(&self, address: Option<IpAddr>, user: &str) -> bool {
        let (since, counts) = &mut *self.0.lock();
        if since.elapsed() > WINDOW || counts.len() > ORIGINS_MAX {
            (*since, *counts) = (Instant::now(), HashMap::new());
        }
        origins(address, user).iter().zip(FAILURES_MAX).any(|(origin, limit)| counts.get(origin) >= Some(&limit))
    }

    pub fn count(&self, address: Option<IpAddr>, user: &str) {
        metrics::counter!("lockstep_login_failures_total").increment(1);
        let counts = &mut self.0.lock().1;
        origins(address, user).into_iter().for_each(|origin| *counts.entry(origin).or_default() += 1);
    }
}

fn origins(address: Option<IpAddr>, user: &str) -> [Origin; 2] {
    [(address, Some(user.into())), (address, None)]
}
