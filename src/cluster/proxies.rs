//! The serving proxy among the others: keeping the office, listing them, and handing over.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};

use super::history::Kind;
use super::members::{Members, State};
use super::{Cluster, CommandError, copying};
use crate::etcd::{Card, Roll};
use crate::node::Access;
use crate::position::Index;

const ROLL_INTERVAL: Duration = Duration::from_secs(1);
/// Before a hand-over a standby gets this long to catch up, and after it to begin to serve.
const PATIENCE: Duration = Duration::from_secs(30);
/// The same for the last of the journal, while clients wait.
const LAST_PATIENCE: Duration = Duration::from_secs(2);

/// One proxy, as the admin port shows it.
#[derive(Serialize, Deserialize, schemars::JsonSchema)]
pub struct ProxyStatus {
    pub address: String,
    /// The URL of its admin port.
    pub admin: String,
    pub serving: bool,
    /// How many of the journal's records a standby lacks, while it mirrors. Only the serving proxy knows.
    pub behind: Option<u64>,
}

impl ProxyStatus {
    pub fn all(roll: Roll, behind: impl Fn(&str) -> Option<Index>) -> Vec<ProxyStatus> {
        let cards = roll
            .serving
            .map(|card| (card, true))
            .into_iter()
            .chain(roll.standbys.into_values().map(|card| (card, false)));
        let status = |(card, serving): (Card, bool)| ProxyStatus {
            behind: behind(&card.address),
            address: card.address,
            admin: card.admin,
            serving,
        };
        cards.map(status).collect()
    }
}

impl Cluster {
    /// Returns once this proxy may no longer serve, which without etcd is never.
    pub async fn deposition(&self) {
        let Some(office) = &self.office else { return std::future::pending().await };
        let watch_roll = async {
            loop {
                sleep(ROLL_INTERVAL).await;
                office.refresh().await;
            }
        };
        tokio::select! {
            () = office.lease.lapse() => {}
            () = watch_roll => {}
        }
    }

    /// Returns once this proxy has lost its lead and found no other, and a standby may do better.
    /// One that has never had a lead stays, so that the office does not go round while the nodes are down.
    pub async fn isolation(&self) -> Card {
        let mut led_at = None;
        loop {
            sleep(ROLL_INTERVAL).await;
            if self.current_lead().is_some() {
                led_at = Some(Instant::now());
            } else if self.office.is_some()
                && let Some(led_at) = led_at
            {
                let (journal, is_final) =
                    (&self.commits.journal, self.lead.borrow().iter().all(|lead| lead.tasks.is_empty()));
                let note_end = |members: &mut Members| {
                    if is_final && members.heirs.is_none() && members.state(&members.lead) == Some(State::Failed) {
                        members.journal_end = Some((journal.lineage.branch.clone(), journal.last_commit()));
                    }
                };
                self.roster.change(note_end).await;
                if led_at.elapsed() > 2 * self.timeouts().node
                    && self.roster.attendances.lock().is_empty()
                    && let Ok(standby) = self.choose_standby(None).await
                {
                    return standby;
                }
            }
        }
    }

    /// All proxies, the serving one first. Without etcd there are none.
    pub fn proxies(&self) -> Vec<ProxyStatus> {
        let behind =
            |address: &str| Some(self.commits.journal.last().saturating_sub(self.commits.mirrors.last_of(address)?));
        self.office.as_ref().map_or(Vec::new(), |office| ProxyStatus::all(office.roll(), behind))
    }

    /// Whether there should be a standby, and none mirrors the journal.
    pub fn lacks_standby(&self) -> bool {
        self.office.is_some() && self.proxies().iter().all(|proxy| proxy.behind.is_none())
    }

    /// The standby at an address, or else the one that has come furthest.
    pub async fn choose_standby(&self, address: Option<&str>) -> Result<Card, CommandError> {
        let refusal = |why: String| CommandError::Conflict(why);
        let office = self
            .office
            .as_ref()
            .ok_or_else(|| refusal("there are no standbys without [etcd] in the configuration".into()))?;
        office.refresh().await;
        let (standbys, mirrors) = (office.roll().standbys, &self.commits.mirrors);
        let chosen = match address {
            Some(address) => standbys.get(address).ok_or_else(|| {
                CommandError::NotFound(format!("there is no standby {address}: \"lockstep proxies\" lists them"))
            })?,
            None => standbys
                .values()
                .max_by_key(|card| mirrors.last_of(&card.address))
                .ok_or_else(|| refusal("no proxy stands by".into()))?,
        };
        match mirrors.last_of(&chosen.address) {
            Some(_) => Ok(chosen.clone()),
            None => Err(refusal(format!("the standby {} does not mirror the journal: see its log", chosen.address))),
        }
    }

    /// Waits, while clients go on, until a standby has all that there is now.
    pub async fn await_standby(&self, standby: &Card) -> Result<(), CommandError> {
        match timeout(PATIENCE, self.commits.mirrors.catch_up(&standby.address)).await {
            Ok(true) => Ok(()),
            _ => Err(CommandError::Conflict(format!(
                "the standby {} has not caught up with the journal yet",
                standby.address
            ))),
        }
    }

    /// Stops serving, and gives the office to a standby once that has the last of the journal.
    pub async fn resign(&self, mut heir: Option<&Card>) {
        let Some(office) = &self.office else { return };
        if let Some(card) = heir {
            self.history.record(
                Kind::Proxy,
                None,
                format!("the proxy {} hands over to {}", office.card.address, card.address),
            );
            self.history.store().await;
            let has_all = timeout(LAST_PATIENCE, self.commits.mirrors.catch_up(&card.address)).await == Ok(true);
            heir = heir.filter(|_| has_all);
        }
        office.resign(heir).await;
        self.abdicate();
    }

    /// Stops capture and the mirrors, once the lease has ended.
    pub fn abdicate(&self) {
        self.lead.borrow().iter().for_each(|lead| lead.stopped.cancel());
        self.resigned.cancel();
    }

    /// Waits until another proxy takes logins, and gives its address.
    pub async fn await_successor(&self) -> Result<String, CommandError> {
        let wait = async {
            let (office, access) = (self.office.as_ref()?, Access::to_proxies(&self.live.load()).ok()?);
            loop {
                office.refresh().await;
                if let Some(card) = office.roll().serving.filter(|card| *card != office.card)
                    && copying::connect(&access, &card.address, &office.card.address).await.is_ok()
                {
                    return Some(card.address);
                }
                sleep(Duration::from_millis(100)).await;
            }
        };
        let address = timeout(PATIENCE / 3, wait).await.ok().flatten();
        address.ok_or_else(|| {
            CommandError::Conflict("no other proxy has taken over: see their logs. This one stands by again".into())
        })
    }
}
