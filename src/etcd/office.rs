//! The *office*, which is the right to serve: standing for it, holding it, and passing it on.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::client::{self, Client};
use super::{Error, Lease, Result};
use crate::config::{self, Config};

const PROXIES: &str = "proxies/";
const SERVING: &str = "proxies/serving";
/// The revision of a key that is not there.
const ABSENT: &str = "0";
const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// What a proxy tells the others of itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Card {
    /// Where they reach it, as `HOST:PORT`. This is its name too.
    pub address: String,
    /// The URL of its admin port.
    pub admin: String,
    lease: String,
}

/// The running proxies, at one moment.
#[derive(Clone, Debug, Default)]
pub struct Roll {
    pub serving: Option<Card>,
    /// By their addresses.
    pub standbys: BTreeMap<String, Card>,
    /// The revision at which the serving one began.
    since: String,
}

/// A proxy that may come to serve.
pub struct Candidate {
    client: Arc<Client>,
    pub card: Card,
    lease: Option<Arc<Lease>>,
}

/// One proxy's unbroken time as the serving one.
pub struct Office {
    client: Arc<Client>,
    pub card: Card,
    pub lease: Arc<Lease>,
    since: String,
    roll: Mutex<Roll>,
    /// The revision of each key as this proxy last read or wrote it.
    revisions: Mutex<BTreeMap<String, String>>,
}

fn is_at(key: String, revision: &str) -> Value {
    json!({ "key": key, "target": "MOD", "result": "EQUAL", "mod_revision": revision })
}

/// A write of a card, which goes when its proxy's lease does.
fn posting(client: &Client, name: &str, card: &Card) -> Value {
    json!({ "key": client.key(name), "value": client::encode(card), "lease": card.lease })
}

async fn call_roll(client: &Arc<Client>) -> Result<Roll> {
    let (mut roll, mut entries) = (Roll::default(), client.range(PROXIES).await?);
    // A proxy that has restarted is there twice for a moment, and the later card counts.
    entries.sort_by_key(|entry| entry.mod_revision.parse::<u64>().ok());
    for entry in entries {
        let card: Card = entry.decode()?;
        match entry.key().ends_with(SERVING) {
            true => (roll.serving, roll.since) = (Some(card), entry.mod_revision),
            false => drop(roll.standbys.insert(card.address.clone(), card)),
        }
    }
    roll.standbys.retain(|_, card| roll.serving.as_ref() != Some(card));
    Ok(roll)
}

impl Candidate {
    pub fn new(config: &Config, settings: &config::Etcd) -> anyhow::Result<Candidate> {
        let address = settings.advertise.clone();
        let admin = config.admin.url(address.rsplit_once(':').map_or("", |(host, _)| host));
        Ok(Candidate {
            client: Client::new(settings)?,
            card: Card { address, admin, lease: String::new() },
            lease: None,
        })
    }

    pub async fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.client.range(name).await?.first().map(|entry| entry.decode()).transpose()
    }

    /// Sees to it that this proxy is on the roll, and reads that.
    pub async fn attend(&mut self) -> Result<Roll> {
        if self.lease.as_ref().is_none_or(|lease| !lease.is_held()) {
            let lease = Lease::grant(&self.client).await?;
            self.card.lease.clone_from(&lease.id);
            let card = posting(&self.client, &format!("{PROXIES}{}", lease.id), &self.card);
            self.client.call("kv/put", card).await.inspect_err(|_| lease.give_up())?;
            self.lease = Some(lease);
        }
        call_roll(&self.client).await
    }

    /// Takes the office if it is vacant. The next roll shows how that went.
    pub async fn apply(&self) -> Result<()> {
        let request = json!({
            "compare": [is_at(self.client.key(SERVING), ABSENT)],
            "success": [{ "request_put": posting(&self.client, SERVING, &self.card) }],
        });
        self.client.call("kv/txn", request).await.map(drop)
    }

    /// The office, if the roll gives it to this proxy.
    pub fn office(&self, roll: &Roll) -> Option<Arc<Office>> {
        let lease = self.lease.clone().filter(|_| roll.serving.as_ref() == Some(&self.card))?;
        Some(Arc::new(Office {
            client: self.client.clone(),
            card: self.card.clone(),
            lease,
            since: roll.since.clone(),
            roll: Mutex::new(roll.clone()),
            revisions: Mutex::default(),
        }))
    }
}

impl Office {
    /// Tries for as long as the lease lasts.
    async fn insist<T, F: Future<Output = Result<T>>>(&self, attempt: impl Fn() -> F) -> Result<T> {
        while self.lease.is_held() {
            match attempt().await {
                Err(Error::Unavailable(_)) => tokio::time::sleep(RETRY_PAUSE).await,
                outcome => return outcome,
            }
        }
        Err(Error::Deposed)
    }

    /// One value, or all under a name that ends in a slash.
    pub async fn load<T: DeserializeOwned>(&self, name: &str) -> Result<Vec<T>> {
        let entries = self.insist(|| self.client.range(name)).await?;
        self.revisions.lock().extend(entries.iter().map(|entry| (entry.key(), entry.mod_revision.clone())));
        entries.iter().map(|entry| entry.decode()).collect()
    }

    /// Replaces what this proxy last read or wrote under a name. Each name takes one call at a time,
    /// which must run to its end. After a failure the proxy no longer serves.
    pub async fn store(&self, name: &str, content: &impl Serialize) -> Result<()> {
        let (path, key, value) =
            (format!("{}{name}", self.client.settings.prefix), self.client.key(name), client::encode(content));
        let known = self.revisions.lock().get(&path).cloned().unwrap_or(ABSENT.into());
        let read = json!({ "request_range": { "key": key } });
        let request = json!({
            "compare": [is_at(self.client.key(SERVING), &self.since), is_at(key.clone(), &known)],
            "success": [{ "request_put": { "key": key, "value": value } }, read],
            "failure": [read],
        });
        let stored = self.insist(|| self.client.call("kv/txn", request.clone())).await.and_then(|answer| {
            // An attempt whose answer was lost may have written it already.
            let last = answer["responses"].as_array().and_then(|responses| responses.last()).ok_or(Error::Deposed)?;
            let entry = client::entries(&last["response_range"]).pop();
            entry.filter(|entry| entry.value == value && entry.mod_revision != known).ok_or(Error::Deposed)
        });
        self.revisions.lock().insert(path, stored.inspect_err(|_| self.lease.give_up())?.mod_revision);
        Ok(())
    }

    /// The roll as it was last read.
    pub fn roll(&self) -> Roll {
        self.roll.lock().clone()
    }

    /// Reads the roll again, and ends the lease if that no longer gives this proxy the office.
    pub async fn refresh(&self) {
        let Ok(roll) = call_roll(&self.client).await else { return };
        if roll.since != self.since {
            self.lease.give_up();
        }
        *self.roll.lock() = roll;
    }

    /// Stops serving, and then gives the office to `heir`, or else leaves it vacant.
    /// If etcd does not take that, the lease runs out by itself.
    pub async fn resign(&self, heir: Option<&Card>) {
        self.lease.give_up();
        if let Some(heir) = heir {
            let request = json!({
                "compare": [is_at(self.client.key(SERVING), &self.since)],
                "success": [{ "request_put": posting(&self.client, SERVING, heir) }],
            });
            let _ = self.client.call("kv/txn", request).await;
        }
        let _ = self.client.call("lease/revoke", json!({ "ID": self.lease.id })).await;
    }
}
