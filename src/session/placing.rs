//! Finds each transaction its node and its backend, and gives shared backends back when it ends.
//!
//! The relay always has the holdings of the backend that it is talking to. They are swapped in when
//! a backend is taken, and swapped out when it is given back.

use std::mem::swap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::driver::Session;
use super::link;
use super::recovery::Loss;
use super::registry::Activity;
use super::relay::Reason;
use crate::cluster::Visit;
use crate::config::{self, PoolMode};
use crate::node;
use crate::node::pool::{Backend, Group, Pool, Seat};
use crate::wire;
use crate::wire::backend::{Report, code};

/// A session whose login a follower has refused leaves the followers alone for this long.
const REFUSAL_PAUSE: Duration = Duration::from_secs(1);
/// An idle session that may have taken on state keeps its seat this long, until the catalog tells.
const DOUBT_PATIENCE: Duration = Duration::from_millis(200);

/// A transaction on a follower.
pub struct Excursion {
    pub backend: Box<Backend>,
    pub group: Arc<Group>,
    pub seat: Seat,
}

fn cancellation() -> Report {
    Report::error(code::QUERY_CANCELED, "canceling statement due to user request")
}

fn exhaustion(config::Pool { size, wait, .. }: config::Pool) -> Report {
    let message = format!("all {size} pooled connections of this role and database stayed busy for {wait:?}");
    Report::error(code::TOO_MANY_CONNECTIONS, message)
        .with(b'H', "Look for transactions that stay open, or raise pool.size or pool.wait.")
}

impl Session<'_> {
    /// Whether it gives its backend on the lead back between transactions, when it can.
    pub fn shares(&self) -> bool {
        self.server.cluster.config.pool_mode == PoolMode::Transaction && !self.link.profile.is_private
    }

    /// Starts a transaction, on a follower if it may and the balancer says so.
    pub async fn begin(&mut self) -> Result<(), Loss> {
        if self.link.backend.is_none() && self.link.database.is_closed() {
            return Err(Loss::Silent);
        }
        self.cancel.show(Activity::Waiting);
        if self.server.cluster.is_paused() {
            return Box::pin(self.sit_out_pause()).await;
        }
        self.relay.context.known = self.link.database.known();
        let mut placement = match self.relay.vet(&self.client.input) {
            _ if std::mem::take(&mut self.has_come_back) => Err(Reason::Retry),
            Ok(_) if self.link.profile.is_private => Err(Reason::SessionState),
            Ok(_) if self.refused_at.is_some_and(|at| at.elapsed() < REFUSAL_PAUSE) => Err(Reason::Busy),
            verdict => verdict.map(drop),
        };
        let cluster = &self.server.cluster;
        if let Some(visit) = placement
            .ok()
            .and_then(|()| cluster.hosts.choose(cluster.live.load().balancer, &self.link.lead.host, &mut self.streak))
        {
            placement = self.go_to(visit).await?;
            if placement.is_ok() {
                return Ok(());
            }
        }

        self.visit = Some(self.link.lead.host.visit());
        if self.link.backend.is_none() && !self.borrow_from_lead().await? {
            return Ok(());
        }
        self.admit().await?;
        self.enter();
        match placement {
            Ok(()) => self.link.lead.host.reads.increment(1),
            Err(reason) => self.server.stays[reason as usize].increment(1),
        }
        Ok(())
    }

    /// Waits for the end of an admin's pause, or for a cancel. It takes no seat and is no node's load meanwhile.
    async fn sit_out_pause(&mut self) -> Result<(), Loss> {
        let (cluster, cancel) = (&self.server.cluster, self.cancel.clone());
        let cancelled = cancel.unaimed.notified();
        cancel.aim_at(None);
        let is_cancelled = self
            .queue(async {
                tokio::select! { () = cluster.await_resumption() => false, () = cancelled => true }
            })
            .await;
        cancel.aim_at(self.link.backend.as_deref());
        if is_cancelled? { self.refuse(cancellation()) } else { Ok(()) }
    }

    async fn admit(&mut self) -> Result<(), Loss> {
        self.admission = self.link.lead.try_admit();
        if self.admission.is_none() {
            let lead = self.link.lead.clone();
            self.admission = Some(self.queue(lead.admit()).await?);
        }
        Ok(())
    }

    /// Waits for something that can take long. The last transaction's replies do not wait with it.
    async fn queue<T>(&mut self, wait: impl Future<Output = T>) -> Result<T, Loss> {
        let client = &mut *self.client;
        let flush = async {
            let _ = client.flush().await;
            std::future::pending().await
        };
        let both = async {
            tokio::select! { biased; never = flush => never, value = wait => value }
        };
        Box::pin(self.link.loss.run_until_cancelled(both)).await.ok_or(Loss::Silent)
    }

    /// Waits in line for a seat. Gives the error for the client if none comes.
    async fn await_seat<T>(&mut self, seat: impl Future<Output = T>) -> Result<Result<T, Report>, Loss> {
        let (limits, cancel, waiting) =
            (self.server.cluster.config.pool, self.cancel.clone(), self.server.waiting.clone());
        let wait = async {
            let _counted = super::Counted::new(waiting);
            tokio::select! {
                            seat = timeout(limits.wait, seat) => seat.map_err(|_| exhaustion(limits)),
            () = cancel.unaimed.notified() => Err(cancellation()),
                        }
        };
        self.queue(wait).await
    }

    /// Takes a shared backend on the lead. If there is none to be had, the round fails, and this says `false`.
    async fn borrow_from_lead(&mut self) -> Result<bool, Loss> {
        let group = self.link.group.clone();
        let seat = match self.link.seat.take().or_else(|| group.try_seat()) {
            Some(seat) => Ok(seat),
            None if only_prepares(&self.client.input) => Box::pin(self.await_seat(group.brief_seat())).await?,
            None => Box::pin(self.await_seat(group.seat())).await?,
        };
        let refusal = match seat {
            Err(report) => report,
            Ok(seat) => match self.link.fill(&self.identity, &self.relay.memory, None).await {
                Ok(()) => {
                    self.link.seat = Some(seat);
                    self.attach();
                    return Ok(true);
                }
                Err(node::Error::Server(report)) if report.has_code(code::TOO_MANY_CONNECTIONS) => report,
                Err(_) => return Err(Loss::Silent),
            },
        };
        self.refuse(refusal).map(|()| false)
    }

    fn refuse(&mut self, report: Report) -> Result<(), Loss> {
        self.relay.refuse(report, &self.client.input, &mut self.client.output).map_err(Loss::Refused)
    }

    /// Starts the transaction on a follower, or says why it must run on the lead after all.
    async fn go_to(&mut self, visit: Visit) -> Result<Result<(), Reason>, Loss> {
        let (host, arrival) = (&visit.0, self.link.lead.commits.flushed());
        let Some(oids) = self.relay.context.known.oids(&self.link.database, host).await else {
            return Ok(Err(Reason::Catalog));
        };
        let group = self.group_in(&host.pool);
        let seat = match group.try_seat() {
            Some(seat) => seat,
            // A backend of its own is better than any wait.
            None if self.link.backend.is_some() => return Ok(Err(Reason::Busy)),
            None => {
                let lead = self.link.group.clone();
                let either = async {
                    tokio::select! { biased; seat = group.seat() => Ok(seat), seat = lead.seat() => Err(seat) }
                };
                match Box::pin(self.await_seat(either)).await? {
                    Ok(Ok(seat)) => seat,
                    Ok(Err(seat)) => {
                        self.link.seat = Some(seat);
                        return Ok(Err(Reason::Busy));
                    }
                    Err(report) => return self.refuse(report).map(Ok),
                }
            }
        };
        if !host.has_reached(arrival) && !Box::pin(host.reaches(arrival)).await {
            return Ok(Err(Reason::Behind));
        }
        let mut backend =
            match self.identity.obtain(&group, (&self.link.profile, false), &self.relay.memory, None).await {
                Ok(backend) => backend,
                Err(error) => {
                    tracing::debug!(
                        "node {} does not serve a session of {}: {error}",
                        host.pool.node.name(),
                        self.identity.user
                    );
                    self.refused_at = Some(Instant::now());
                    return Ok(Err(Reason::Busy));
                }
            };
        self.admit().await?;
        self.relay.go_away(oids);
        swap(&mut self.relay.memory.held, &mut backend.holdings);
        self.cancel.aim_at(Some(&backend));
        host.reads.increment(1);
        (self.excursion, self.visit) = (Some(Excursion { backend, group, seat }), Some(visit));
        Ok(Ok(()))
    }

    fn group_in(&mut self, pool: &Arc<Pool>) -> Arc<Group> {
        if let Some(group) = self.groups.iter().find(|group| Arc::ptr_eq(&group.pool, pool)) {
            return group.clone();
        }
        self.groups.retain(|group| !group.pool.closed.is_cancelled());
        self.groups.push_mut(pool.group(&self.identity.user, &self.identity.database)).clone()
    }

    /// Lets a transaction on a follower go on with its next messages, if they may run there.
    pub async fn go_on(&mut self) -> Result<(), Loss> {
        let arrival = self.link.lead.commits.flushed();

        let starts_statement = self.relay.vet(&self.client.input).map_err(|_| Loss::Unsuitable)?;
        let host = &self.visit.as_ref().ok_or(Loss::Silent)?.0;
        let is_fresh = !starts_statement || !self.relay.needs_fresh_snapshots() || host.has_reached(arrival);
        if is_fresh || Box::pin(host.reaches(arrival)).await { Ok(()) } else { Err(Loss::Unsuitable) }
    }

    /// Waits until all that the follower may have shown is safe.
    pub async fn settle_excursion(&mut self) -> Result<(), Loss> {
        let (commits, shown) = (&self.link.lead.commits, self.visit.as_ref().map_or(0, |visit| visit.0.shown()));
        if commits.flushed() < shown {
            Box::pin(commits.journaled(shown)).await;
        }
        // If the follower leads by now, it shows commits before the journal has them.
        if self.link.lead.is_lost() {
            return Err(Loss::Silent);
        }
        self.relay.settled();
        Ok(())
    }

    /// Starts to use the backend that the link has just been given.
    pub fn attach(&mut self) {
        if let Some(backend) = &mut self.link.backend {
            swap(&mut self.relay.memory.held, &mut backend.holdings);
        }
        self.cancel.aim_at(self.link.backend.as_deref());
    }

    /// Takes the backend on the lead away from the session, unless a cancel request may still hit it.
    pub fn detach(&mut self) -> Option<Box<Backend>> {
        let mut backend = self.link.backend.take()?;
        self.relay.memory.sign();
        swap(&mut self.relay.memory.held, &mut backend.holdings);
        self.cancel.aim_at(None).then_some(backend)
    }

    /// The same for the backend on a follower.
    pub fn end_excursion(&mut self) -> Option<Excursion> {
        let mut excursion = self.excursion.take()?;
        swap(&mut self.relay.memory.held, &mut excursion.backend.holdings);
        self.cancel.aim_at(self.link.backend.as_deref()).then_some(excursion)
    }

    /// Gives back what a session does not keep between transactions.
    pub fn release(&mut self) {
        self.cancel.show(Activity::Idle);
        (self.admission, self.visit, self.has_replayed) = (None, None, false);
        if let Some(Excursion { backend, group, seat: _seat }) = self.end_excursion() {
            group.put(backend);
        }
        if self.link.backend.is_none() || !self.shares() {
            self.link.seat = None;
            return;
        }
        if self.relay.memory.has_doubts() {
            self.relay.memory.resolve(&self.link.database.known());
        }
        if self.relay.memory.is_pinned() {
            self.link.seat = None;
        } else if !self.relay.memory.has_doubts() {
            self.detach().into_iter().for_each(|backend| self.link.group.put(backend));
            self.link.seat = None;
        }
    }

    /// Whether the session keeps a shared backend only until the catalog says what it has done there.
    pub fn is_in_doubt(&self) -> bool {
        !self.relay.in_transaction() && self.link.backend.is_some() && self.shares() && !self.relay.memory.is_pinned()
    }

    pub async fn await_catalog(&mut self) -> Result<(), Loss> {
        let database = Arc::clone(&self.link.database);
        tokio::select! {
            outcome = self.transfer() => return outcome,
            known = database.current_known(DOUBT_PATIENCE) => self.link.seat.take_if(|_| !known.is_current()),
        };
        Ok(())
    }

    /// Passes the backend of a session that ends on to the next client, if a reset leaves nothing of it.
    pub fn hand_back(&mut self) {
        self.end_excursion();
        self.relay.memory.resolve(&self.link.database.last_known());
        let is_quiet = !self.relay.is_busy() && !self.relay.is_mid_request() && !self.link.lead.is_lost();
        let is_clean =
            !self.relay.in_transaction() && !self.link.profile.is_private && self.relay.memory.resets_fully();
        match self.detach() {
            Some(backend) if is_quiet && is_clean => {
                link::recycle(self.link.group.clone(), backend, self.link.seat.take(), false)
            }
            Some(backend) if is_quiet => backend.dismiss(),
            _ => {}
        }
    }
}

/// Whether the round at the start of `input` is whole, and runs nothing.
fn only_prepares(input: &[u8]) -> bool {
    wire::frames(input).map(|frame| frame[0]).find(|tag| !b"PDC".contains(tag)) == Some(b'S')
}
