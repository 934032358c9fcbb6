//! A lease, and the proxy's own account of how long it is sure to last.
//!
//! etcd counts a lease from when a renewal arrives, and the proxy from when it sent that, less a margin
//! for clocks that run at different rates. So the proxy is the first to see it end. It never comes back.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::Result;
use super::client::Client;

const RENEWAL_INTERVAL: Duration = Duration::from_millis(250);
const WATCH_INTERVAL: Duration = Duration::from_millis(20);
const TRUSTED_SHARE: f64 = 0.95;

pub struct Lease {
    pub(super) id: String,
    asked_at: Instant,
    /// In microseconds after `asked_at`.
    ends: AtomicU64,
}

impl Lease {
    /// Each member is asked for renewals by a thread of its own, so that a silent one delays none.
    pub(super) async fn grant(client: &Arc<Client>) -> Result<Arc<Lease>> {
        let (asked_at, wanted) = (Instant::now(), json!({ "TTL": client.settings.lease.as_secs() }));
        let answer = client.call("lease/grant", wanted).await?;
        let id = answer["ID"].as_str().unwrap_or_default().into();
        let lease = Arc::new(Lease { id, asked_at, ends: AtomicU64::new(trusted_time(&answer)) });
        let count = client.settings.endpoints().len();
        for member in 0..count {
            let (client, lease) = (client.clone(), lease.clone());
            std::thread::spawn(move || {
                std::thread::sleep(RENEWAL_INTERVAL * member as u32 / count as u32);
                while lease.is_held() {
                    lease.renew(&client, member);
                    std::thread::sleep(RENEWAL_INTERVAL);
                }
            });
        }
        Ok(lease)
    }

    fn renew(&self, client: &Client, member: usize) {
        let sent = self.now();
        let Ok(answer) = client.call_member(member, "lease/keepalive", &json!({ "ID": self.id })) else { return };
        match answer.get("result").map(trusted_time) {
            Some(0) => self.give_up(),
            Some(time) if self.is_held() => {
                _ = self
                    .ends
                    .try_update(Ordering::SeqCst, Ordering::SeqCst, |ends| (ends > 0).then_some(ends.max(sent + time)))
            }
            _ => {}
        }
    }

    fn now(&self) -> u64 {
        self.asked_at.elapsed().as_micros() as u64
    }

    pub fn is_held(&self) -> bool {
        let is_held = self.now() < self.ends.load(Ordering::SeqCst);
        if !is_held {
            self.give_up();
        }
        is_held
    }

    pub fn give_up(&self) {
        self.ends.store(0, Ordering::SeqCst);
    }

    pub async fn lapse(&self) {
        while self.is_held() {
            tokio::time::sleep(WATCH_INTERVAL).await;
        }
    }
}

/// How many microseconds an answer is good for. A lease that has ended has no time in it.
fn trusted_time(answer: &Value) -> u64 {
    let seconds: f64 = answer["TTL"].as_str().and_then(|seconds| seconds.parse().ok()).unwrap_or(0.0);
    (seconds * TRUSTED_SHARE * 1e6) as u64
}
