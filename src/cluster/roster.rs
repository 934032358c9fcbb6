//! Changes the member list, durably and one change at a time, and keeps the gate in step with it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::commits::Commits;
use super::history::History;
use super::members::{Members, State};
use super::store::{self, Folder};
use super::tend::Attendance;
use crate::config::Config;
use crate::etcd::Office;
use crate::position::Index;

/// Once one node has a new list, the others get this long before the change goes ahead.
const STRAGGLER_PATIENCE: Duration = Duration::from_millis(100);

pub struct Roster {
    folder: Arc<Folder>,
    office: Option<Arc<Office>>,
    commits: Arc<Commits>,
    history: Arc<History>,
    pub members: watch::Sender<Members>,
    /// The nodes that the proxy holds at present.
    pub attendances: Mutex<BTreeMap<String, Arc<Attendance>>>,
    /// Nodes that commits already wait for, although the list does not call them active yet.
    /// Holding this lock is the right to change the list.
    joining: Arc<tokio::sync::Mutex<Vec<String>>>,
}

impl Roster {
    /// Loads the list. Its cluster id is empty if the folder has none, or has no journal to go with it.
    pub fn open(
        folder: Folder,
        office: Option<Arc<Office>>,
        inherited: Option<Members>,
        config: &Config,
        commits: Arc<Commits>,
        history: Arc<History>,
    ) -> anyhow::Result<Arc<Roster>> {
        let has_journal = !commits.journal.heads().1.is_empty();
        let mut own = folder.load()?.filter(|_| has_journal).unwrap_or_default();
        own.configure(config.nodes());
        let members = inherited.unwrap_or(own);
        commits.gate(|gate| gate.assign(members.duties(&[])));
        Ok(Arc::new(Roster {
            folder: Arc::new(folder),
            office,
            commits,
            history,
            members: watch::Sender::new(members),
            attendances: Mutex::default(),
            joining: Arc::default(),
        }))
    }

    pub fn current(&self) -> Members {
        self.members.borrow().clone()
    }

    pub fn attendance(&self, name: &str) -> Option<Arc<Attendance>> {
        self.attendances.lock().get(name).filter(|attendance| !attendance.has_ended()).cloned()
    }

    /// Alters the list, and returns once that is durable and in force. Once it has altered the
    /// list it completes even if its future is dropped.
    pub async fn change<T>(self: &Arc<Self>, alter: impl FnOnce(&mut Members) -> T) -> T {
        self.change_with_joining(|members, _| alter(members)).await
    }

    /// Makes commits wait for a node, and gives the index that it must reach to be active.
    pub async fn begin_joining(self: &Arc<Self>, name: &str) -> Index {
        self.change_with_joining(|_, joining| joining.push(name.into())).await;
        self.commits.marks().journaled
    }

    /// Calls a joining node active, unless it has since held commits up or the lead has changed.
    pub async fn finish_joining(self: &Arc<Self>, name: &str, tenure: &str) {
        self.change_with_joining(|members, joining| {
            if joining.iter().any(|joiner| joiner == name) && members.tenure.id == tenure {
                members.set(name, State::Active, None);
            }
            joining.retain(|joiner| joiner != name);
        })
        .await;
    }

    /// Stops ordinary commits from waiting for the followers that have not reached `index`.
    pub async fn let_lag(self: &Arc<Self>, index: Index, min_active: usize) {
        self.change_with_joining(|members, joining| {
            let slow = self.commits.gate(|gate| gate.holding_up(index));
            joining.retain(|name| !slow.contains(name));
            members.let_lag(&slow, min_active);
        })
        .await;
    }

    async fn change_with_joining<T>(self: &Arc<Self>, alter: impl FnOnce(&mut Members, &mut Vec<String>) -> T) -> T {
        let mut joining = self.joining.clone().lock_owned().await;
        let mut members = self.current();
        let result = alter(&mut members, &mut joining);
        joining.retain(|name| matches!(members.state(name), Some(State::Syncing | State::Lagging)));
        let roster = self.clone();
        let enact = async move {
            if members != *roster.members.borrow() {
                members.generation += 1;
                roster.persist(&members).await;
                roster.history.compare(&roster.members.borrow(), &members);
            }
            roster.commits.gate(|gate| gate.assign(members.duties(&joining)));
            roster.members.send_if_modified(|current| std::mem::replace(current, members) != *current);
        };
        let _ = tokio::spawn(enact).await;
        result
    }

    /// Writes the list to etcd, the folder, and then the nodes. If none of those takes it, no lead is left to
    /// acknowledge anything either, and a node that comes back is given the list first.
    async fn persist(&self, members: &Members) {
        if let Some(office) = &self.office
            && let Err(error) = office.store(store::MEMBERS_KEY, members).await
        {
            tracing::debug!("the member list stays as it is: {error}");
            return std::future::pending().await;
        }
        let (folder, members) = (self.folder.clone(), Arc::new(members.clone()));
        let saved = members.clone();
        if let Ok(Err(error)) = tokio::task::spawn_blocking(move || folder.save(&saved)).await {
            tracing::error!("cannot store the member list in the data folder: {error}. Mend the disk and start again.");
            std::process::exit(1);
        }
        let mut sends = JoinSet::new();
        for attendance in self.attendances.lock().values().cloned() {
            let members = members.clone();
            sends.spawn(async move { attendance.run(store::send(&attendance.home, &members)).await.is_some() });
        }
        while sends.join_next().await.is_some_and(|sent| !sent.unwrap_or(false)) {}
        let _ = tokio::time::timeout(STRAGGLER_PATIENCE, async { while sends.join_next().await.is_some() {} }).await;
        sends.detach_all();
    }
}
