//! A proxy before it serves. With etcd it stands by: it mirrors whoever serves, and takes the office
//! when that is vacant or is given to it.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use super::members::Members;
use super::store::{self, Folder};
use super::{copying, takeover};
use crate::config::{self, Config};
use crate::etcd::{self, Candidate, Office, Roll};
use crate::journal::record::Heads;
use crate::journal::{self, Journal, Lineage};
use crate::node::Access;

/// How often etcd is asked who serves: while the mirror shows that one is alive, and while it does not.
const CALM_INTERVAL: Duration = Duration::from_millis(500);
const ALERT_INTERVAL: Duration = Duration::from_millis(50);
const RECONNECT_PAUSE: Duration = Duration::from_millis(100);
const RECONNECT_PAUSE_MAX: Duration = Duration::from_secs(2);
/// A proxy whose journal may be far behind leaves a vacant office to the others for this long.
const DEFERENCE: Duration = Duration::from_secs(1);

/// What a proxy begins to serve with.
pub struct Term {
    pub(super) folder: Folder,
    pub(super) journal: Journal,
    pub(super) office: Option<Arc<Office>>,
    /// How far the last lead's log had been read when the mirror last said so. The journal has all before that.
    pub(super) reached: Heads,
    /// The member list, if that came from etcd.
    pub(super) inherited: Option<Members>,
}

/// What a standby knows of the others.
#[derive(Default)]
pub struct Outlook {
    /// The roll, or why there is none.
    pub roll: watch::Sender<Option<Result<Roll, String>>>,
    /// When the mirror was last seen to work.
    heard_at: Mutex<Option<Instant>>,
    mirror_ended: Notify,
}

impl Outlook {
    pub fn is_mirroring(&self) -> bool {
        self.has_heard_within(2 * CALM_INTERVAL)
    }

    fn has_heard_within(&self, time: Duration) -> bool {
        self.heard_at.lock().is_some_and(|at| at.elapsed() < time)
    }

    /// Keeps what etcd said, and logs it if it is news.
    fn note(&self, roll: Result<Roll, String>) {
        let headline = |roll: &Result<Roll, String>| roll.clone().map(|roll| roll.serving.map(|card| card.address));
        let (new, old) = (headline(&roll), self.roll.send_replace(Some(roll)).as_ref().map(headline));
        match new {
            _ if old.as_ref() == Some(&new) => {}
            Ok(Some(address)) => tracing::info!("the proxy {address} serves"),
            Ok(None) => tracing::info!("no proxy serves"),
            Err(cause) => tracing::warn!("{cause}"),
        }
    }
}

impl Term {
    /// Opens the data folder.
    pub fn open(config: &Config) -> anyhow::Result<Term> {
        let folder = Folder::lock(&config.data_dir)?;
        let mut journal = Journal::open(&config.data_dir.join(journal::FOLDER), config.journal.max_size())?;
        if config.etcd.is_none() && journal.lineage.is_copy {
            journal.relabel(journal.lineage.fork(journal.last()))?;
        }
        Ok(Term { folder, journal, office: None, reached: Heads::new(), inherited: None })
    }

    /// Returns once this proxy has the office, and is ready to serve.
    pub async fn stand_by(
        &mut self,
        config: &Config,
        settings: &config::Etcd,
        outlook: &Outlook,
    ) -> anyhow::Result<()> {
        let mut candidate = Candidate::new(config, settings)?;
        let (members, lineage) = loop {
            match tokio::try_join!(
                candidate.get::<Members>(store::MEMBERS_KEY),
                candidate.get::<Lineage>(store::LINEAGE_KEY)
            ) {
                Err(error @ etcd::Error::Unavailable(_)) => outlook.note(Err(error.to_string())),
                found => break found?,
            }
            sleep(CALM_INTERVAL).await;
        };
        if let Some((members, lineage)) = members.as_ref().zip(lineage.as_ref()) {
            takeover::check_belonging(self, config, members, lineage).await?;
        }
        let served_last = self.folder.load()?.is_some()
            && lineage.is_none_or(|lineage| lineage.branch == self.journal.lineage.branch);
        let access = Access::to_proxies(config)?;
        loop {
            let office = tokio::select! {
                office = await_office(&mut candidate, outlook, served_last, settings.lease) => office?,
                never = self.follow(&access, &settings.advertise, outlook) => match never {},
            };
            match takeover::begin(self, config, &office).await {
                Ok(()) => return Ok(()),
                Err(error) if office.lease.is_held() => {
                    office.resign(None).await;
                    return Err(error);
                }
                Err(error) => tracing::warn!("this proxy could not take over: {error:#}"),
            }
        }
    }

    /// Mirrors whichever other proxy serves.
    async fn follow(&mut self, access: &Arc<Access>, own: &str, outlook: &Outlook) -> Infallible {
        let (mut rolls, mut serving) = (outlook.roll.subscribe(), None);
        let (mut complaint, mut pause) = (String::new(), RECONNECT_PAUSE);
        loop {
            let before = serving.clone();
            let successor = async {
                loop {
                    match &*rolls.borrow_and_update() {
                        Some(Ok(Roll { serving: Some(card), .. })) if Some(card) != before.as_ref() => {
                            break card.clone();
                        }
                        _ => {}
                    }
                    let _ = rolls.changed().await;
                }
            };
            let attempt = async {
                let Some(card) = before.as_ref().filter(|card| card.address != own) else {
                    return std::future::pending().await;
                };
                let on_beat = || *outlook.heard_at.lock() = Some(Instant::now());
                let copy = async {
                    let mut proxy = copying::connect(access, &card.address, own).await?;
                    copying::copy(&mut proxy.socket, self, on_beat).await
                };
                let Err(error) = copy.await;
                outlook.mirror_ended.notify_one();
                pause = if outlook.is_mirroring() { RECONNECT_PAUSE } else { RECONNECT_PAUSE_MAX.min(2 * pause) };
                // A proxy that has just taken over needs a moment before it listens.
                let news = format!("cannot mirror the proxy {}: {error:#}", card.address);
                if pause == RECONNECT_PAUSE_MAX && std::mem::replace(&mut complaint, news) != complaint {
                    tracing::warn!("{complaint}");
                }
                sleep(pause).await;
            };
            tokio::select! {
                card = successor => (serving, pause) = (Some(card), RECONNECT_PAUSE / 2),
                () = attempt => {}
            }
        }
    }
}

async fn await_office(
    candidate: &mut Candidate,
    outlook: &Outlook,
    mut served_last: bool,
    lease: Duration,
) -> etcd::Result<Arc<Office>> {
    let mut vacant_since = None;
    loop {
        let mut interval = if outlook.has_heard_within(CALM_INTERVAL) { CALM_INTERVAL } else { ALERT_INTERVAL };
        match candidate.attend().await {
            Err(error @ etcd::Error::Unavailable(_)) => {
                outlook.note(Err(error.to_string()));
                interval = CALM_INTERVAL / 2;
            }
            Err(error) => return Err(error),
            Ok(roll) => {
                if let Some(office) = candidate.office(&roll) {
                    return Ok(office);
                }
                served_last &= roll.serving.as_ref().is_none_or(|card| card.address == candidate.card.address);
                vacant_since = roll.serving.is_none().then(|| vacant_since.unwrap_or_else(Instant::now));
                let is_fit = served_last || outlook.has_heard_within(2 * lease) || roll.standbys.len() == 1;
                outlook.note(Ok(roll));
                if vacant_since.is_some_and(|since| is_fit || since.elapsed() > DEFERENCE) {
                    match candidate.apply().await {
                        Ok(()) => continue,
                        Err(etcd::Error::Unavailable(_)) => {}
                        Err(error) => return Err(error),
                    }
                }
            }
        }
        let _ = timeout(interval, outlook.mirror_ended.notified()).await;
    }
}
