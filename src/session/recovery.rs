//! Carries a session over the loss of its backend: finds out what became of its commit, sets it up
//! again on the lead, and replays its transaction or fails it.

use std::sync::Arc;

use bytes::{BufMut, BytesMut};

use super::driver::Session;
use super::link::{self, Link, exchange, lost_state};
use super::login::{Refused, with_lead};
use super::placing::Excursion;
use super::relay::{Opening, Pipes, Relay, Step};
use crate::cluster::{Arrival, Blame, Flight, Known, Lead};
use crate::wire::backend::{self, Report, code};

/// How a backend was lost.
pub enum Loss {
    /// Its connection or its lead has gone without a word.
    Silent,
    /// It ended with this error.
    Ended(Report),
    /// It is there, but its commit could not be made safe, for this reason.
    Unsettled(String),
    /// It is a follower's, and sound, but the transaction needs the lead.
    Unsuitable,
    /// There was none to be had, and the session ends with this error.
    Refused(Report),
}

/// What became of the commit that was under way.
enum Outcome {
    Committed(Arrival),
    /// There was none, or it is on no node that will serve.
    NotCommitted,
    Unknown(String),
    /// There was none, but what the transaction read may not be safe.
    Unconfirmed(String),
}

impl Session<'_> {
    /// Leaves the session with a new backend, or says why it must end.
    pub async fn recover(&mut self, loss: Loss) -> Result<(), Refused> {
        if self.excursion.is_some() {
            return self.come_back(loss).await;
        }
        let (old, pid) = (self.link.lead.clone(), self.link.pid());
        (self.link.backend, self.link.seat, self.admission, self.abandoned_pid) = (None, None, None, pid);
        let (farewell, trouble) = match loss {
            Loss::Ended(report) => ((!old.is_lost()).then_some(report), None),
            Loss::Refused(report) => return Err(report.into()),
            Loss::Unsettled(reason) => (None, Some(reason)),
            Loss::Silent | Loss::Unsuitable => (None, None),
        };
        // On a server that runs on, the end of a backend is the end of its session.
        let farewell = if old.is_running().await { farewell } else { None };
        if let Some(mut permit) = self.permit.take() {
            // The statement may have got far enough to create, rename or drop its database.
            let record = async { old.end_backend(pid, &old).await.and(permit.finish().await) };
            self.link.loss.run_until_cancelled(record).await;
        }
        if self.relay.is_mid_frame() {
            return Err(Refused(None));
        }

        let outcome = self.outcome(&old, pid, trouble).await?;
        let xid = self.tickets.last().and_then(|ticket| ticket.xid);
        self.tickets.clear();
        let is_over = match &outcome {
            Outcome::Committed(_) => farewell.is_none() && self.relay.complete_commit(&mut self.client.output),
            Outcome::NotCommitted => !self.relay.in_transaction(),
            Outcome::Unknown(_) | Outcome::Unconfirmed(_) => false,
        };
        self.relay.retract(&mut self.client.output);
        if let Some(report) = farewell {
            return Err(report.into());
        }
        if self.client_is_gone {
            return Err(Refused(None));
        }
        let blame = old.blame.get().filter(|_| self.relay.is_committing());
        let error = match outcome {
            _ if is_over => None,
            Outcome::NotCommitted
                if let Some(Blame::Commit(culprit, cause)) = blame
                    && xid == Some(*culprit) =>
            {
                Some(
                    Report::error(
                        code::NOT_SUPPORTED,
                        format!("Lockstep cannot replicate this transaction, and has undone it: {cause}"),
                    )
                    .with(
                        b'H',
                        "The text of a row must be under 1 GB, which allows 500 MB of bytea. Use a large object.",
                    ),
                )
            }
            Outcome::NotCommitted => Some(
                Report::error(
                    code::SERIALIZATION_FAILURE,
                    "the transaction was rolled back because the lead has changed",
                )
                .with(b'H', "Run it again."),
            ),
            Outcome::Committed(_) => Some(unknown(false, "the commit succeeded, but its reply was lost with the lead")),
            Outcome::Unconfirmed(reason) => Some(Report::error(
                code::INSUFFICIENT_RESOURCES,
                format!("the transaction may have seen a commit that is not safe yet: {reason}"),
            )),
            Outcome::Unknown(reason) => Some(unknown(false, &reason)),
        };
        let Some(error) = error else { return self.resume_idle().await };

        let is_innocent = blame
            .is_none_or(|blame| matches!(blame, Blame::Commit(culprit, _) if xid.is_some_and(|xid| xid != *culprit)));
        self.replay_or_fail(error, is_innocent).await
    }

    async fn replay_or_fail(&mut self, error: Report, may_replay: bool) -> Result<(), Refused> {
        let is_rolled_back = error.has_code(code::SERIALIZATION_FAILURE) || error.has_code(code::NOT_SUPPORTED);
        if is_rolled_back && may_replay && !std::mem::replace(&mut self.has_replayed, true) && self.replay().await? {
            metrics::counter!("lockstep_recovered_transactions_total", "outcome" => "replayed").increment(1);
            return Ok(());
        }
        let outcome = if is_rolled_back { "rolled_back" } else { "unknown" };
        metrics::counter!("lockstep_recovered_transactions_total", "outcome" => outcome).increment(1);
        let (requests, is_failed) = self.relay.abandon(error, is_rolled_back, &mut self.client.output);
        self.reconnect(&if is_failed { Opening::failed() } else { Opening::default() }).await?;
        self.put_back(requests.as_slice().into());
        Ok(())
    }

    async fn outcome(
        &mut self,
        old: &Arc<Lead>,
        pid: Option<u32>,
        trouble: Option<String>,
    ) -> Result<Outcome, Refused> {
        match (trouble, self.relay.is_committing()) {
            (None, false) => return Ok(Outcome::NotCommitted),
            (Some(reason), false) => return Ok(Outcome::Unconfirmed(reason)),
            (Some(reason), true) => {
                self.flight.take().into_iter().for_each(Flight::abandon);
                return Ok(Outcome::Unknown(reason));
            }
            (None, true) => {}
        }
        // Another lead exists only once the old one's streams are cut, so the journal is final.
        // On the same server, the backend has to be gone and a fence through.
        let (name, horizon, uncovered) = (&self.identity.database, self.horizon, self.relay.is_uncovered());
        let conclude = |lead: Arc<Lead>| async move {
            if lead.node.name() != old.node.name() {
                return Ok(None);
            }
            lead.end_backend(pid, old).await?;
            let Some(database) = lead.database(name).await else { return Ok(None) };
            let arrival = if uncovered { database.sweep(horizon).await } else { database.fence().await }?;
            lead.commits.journaled(arrival.index).await;
            Ok(Some(arrival))
        };
        let concluded = with_lead(self.server, self.server.cluster.timeouts().failover, conclude).await;
        let fence = concluded.map_err(|report| unknown(true, &report.to_string()))?;
        self.flight = None;
        if self.server.cluster.id() != old.history {
            return Ok(Outcome::Unknown("a node was forced to lead".into()));
        }

        let arrived = self.tickets.iter().rposition(|ticket| ticket.arrived().is_some());
        let outcome = match arrived.and_then(|at| self.tickets[at].arrived()) {
            _ if uncovered => Outcome::Unknown("the lead was lost during a statement that commits by itself".into()),
            Some(_) if arrived != Some(self.tickets.len() - 1) => {
                Outcome::Unknown("the lead was lost between the commits of one query".into())
            }
            Some(arrival) if arrival.needs_sweep || self.relay.has_trusted_in_vain() => {
                Outcome::Unknown("the lead was lost before all that the commit did was recorded".into())
            }
            Some(arrival) => Outcome::Committed(arrival),
            None => return Ok(Outcome::NotCommitted),
        };
        let owed = if let Outcome::Committed(arrival) = outcome { Some(arrival) } else { fence };
        match owed {
            Some(arrival) if !old.commits.replicated(arrival, tokio::time::Instant::now()).await => {
                Ok(Outcome::Unknown("too few nodes are active".into()))
            }
            _ => Ok(outcome),
        }
    }

    /// An idle session takes a new backend only when its client needs one, which spares the new
    /// lead a rush. One that is known to be beyond saving ends at once.
    async fn resume_idle(&mut self) -> Result<(), Refused> {
        while !self.relay.is_mid_request() && self.relay.memory.obstacle(&Known::default(), None).is_none() {
            self.client.flush().await.map_err(|_| Refused(None))?;
            if self.client.input.is_empty() {
                self.client.fill().await.map_err(|_| Refused(None))?;
            }
            if self.client.input[0] == b'X' {
                return Err(Refused(None));
            }
            if !self.draw_alone().await {
                break;
            }
        }
        self.reconnect(&Opening::default()).await
    }

    /// Runs the transaction again up to where the client stands. Says whether that went the same way.
    async fn replay(&mut self) -> Result<bool, Refused> {
        let before = self.relay.clone();
        let Some(requests) = self.relay.rewind() else { return Ok(false) };
        let mut requests = BytesMut::from(requests.as_slice());
        self.reconnect(&Opening::default()).await?;
        let lead = self.link.backend.as_mut().expect("the session has reconnected").socket();
        let run = run_again(&mut self.relay, &mut requests, lead, &mut self.client.output);
        let same = self.link.loss.run_until_cancelled(run).await == Some(true);
        if same {
            self.put_back(requests);
        } else {
            self.relay.retract(&mut self.client.output);
            (self.abandoned_pid, self.relay) = (self.link.pid(), before);
            self.link.backend = None;
        }
        Ok(same)
    }

    /// Puts messages back in front of those that the client has sent since.
    fn put_back(&mut self, mut requests: BytesMut) {
        requests.put_slice(&self.client.input);
        self.client.input = requests;
    }

    /// Leaves the session with a backend on the lead that has its settings, and has run `opening`.
    async fn reconnect(&mut self, opening: &Opening) -> Result<(), Refused> {
        if let Some(backend) = &mut self.link.backend {
            let open = exchange(backend, &opening.queries, opening.counts, None);
            if let Some(Ok(())) = self.link.loss.run_until_cancelled(open).await {
                if opening.counts.1 > 0 {
                    self.relay.memory.held.statements.remove(b"".as_slice());
                }
                if self.relay.in_transaction() {
                    self.enter();
                }
                return Ok(());
            }
            self.abandoned_pid = self.link.pid();
        }
        (self.link.backend, self.link.seat, self.admission) = (None, None, None);

        let (identity, memory, old_known) = (&self.identity, &self.relay.memory, &self.link.database.last_known());
        let (config, shares) = (&self.server.cluster.config, self.shares() && !memory.is_pinned());
        let (previous, in_transaction, pid) = (&self.link.lead, self.relay.in_transaction(), self.abandoned_pid.take());
        let patience = self.server.cluster.timeouts().failover;
        let set_up = |lead: Arc<Lead>| async move {
            // It may still hold locks that the replay needs.
            lead.end_backend(pid.filter(|_| in_transaction), previous).await?;
            let mut link = Link::open(lead.clone(), identity).await?;
            let known = match memory.needs_catalog() {
                true => link.database.current_known(patience).await,
                false => link.database.known(),
            };
            let moves = lead.node.name() != previous.node.name();
            if let Some(obstacle) = memory.obstacle(&known, moves.then_some(old_known)) {
                return Err(lost_state(obstacle));
            }
            if shares {
                let seat = tokio::time::timeout(config.pool.wait, link.group.seat()).await;
                link.seat = Some(seat.map_err(|_| lost_state("All pooled connections stayed busy."))?);
            }
            let mut statuses = link::statuses(&link.profile.greeting);
            link.fill(identity, memory, Some(&mut statuses)).await?;
            let backend = link.backend.as_mut().expect("it has just been filled");
            let mut statements = BytesMut::new();
            let count = if shares { 0 } else { memory.put_statements(&mut backend.holdings, &mut statements) };
            exchange(backend, &statements, (0, count), None).await?;
            exchange(backend, &opening.queries, opening.counts, Some(&mut statuses)).await?;
            let admission = if in_transaction { Some(lead.admit().await) } else { None };
            Ok((link, statuses, admission))
        };
        let statuses;
        (self.link, statuses, self.admission) =
            with_lead(self.server, patience, set_up).await.inspect_err(|report| {
                if report.has_code(code::ADMIN_SHUTDOWN) {
                    metrics::counter!("lockstep_sessions_ended_total").increment(1);
                }
            })?;
        self.attach();
        for (name, value) in statuses {
            self.relay.observe(&name, &value);
            backend::parameter_status(&mut self.client.output, &name, &value);
        }
        if self.relay.in_transaction() {
            self.enter();
        }
        Ok(())
    }

    /// Moves a transaction from its follower to the lead.
    async fn come_back(&mut self, loss: Loss) -> Result<(), Refused> {
        let (excursion, may_be_in_block) = (self.end_excursion(), self.relay.may_be_in_block());
        match (loss, excursion) {
            _ if self.relay.is_mid_frame() || self.client_is_gone => return Err(Refused(None)),
            (Loss::Ended(report), _)
                if !report.has_code(code::ADMIN_SHUTDOWN) && !report.has_code(code::CRASH_SHUTDOWN) =>
            {
                return Err(report.into());
            }
            (Loss::Unsuitable, Some(Excursion { backend, group, seat })) => {
                link::recycle(group, backend, Some(seat), may_be_in_block)
            }
            _ => {}
        }
        self.relay.retract(&mut self.client.output);
        self.visit = Some(self.link.lead.host.visit());
        let redo = self.relay.come_back();
        if self.relay.in_transaction() {
            self.server.stays[super::Reason::Retry as usize].increment(1);
        }
        let Some((requests, opening)) = redo else {
            let message = "the transaction was rolled back because it could not go on where it began";
            return self
                .replay_or_fail(Report::error(code::SERIALIZATION_FAILURE, message).with(b'H', "Run it again."), true)
                .await;
        };
        match opening {
            Some(opening) => self.reconnect(&opening).await?,
            None => self.has_come_back = true,
        }
        self.put_back(requests.as_slice().into());
        Ok(())
    }
}

fn unknown(is_fatal: bool, reason: &str) -> Report {
    let report = if is_fatal { Report::fatal } else { Report::error };
    report(code::OUTCOME_UNKNOWN, format!("the outcome of the transaction is not certain: {reason}"))
        .with(b'H', "Check whether its changes are there before running it again.")
}

async fn run_again(
    relay: &mut Relay,
    requests: &mut BytesMut,
    lead: &mut crate::net::Socket,
    to_client: &mut BytesMut,
) -> bool {
    while relay.is_replaying() {
        let mut pipes =
            Pipes { from_client: requests, to_client, from_lead: &mut lead.input, to_lead: &mut lead.output };
        let moved = match relay.advance(&mut pipes) {
            Ok(Step::Transfer) if lead.output.len() >= super::relay::BUFFER_LENGTH => lead.flush().await,
            Ok(Step::Transfer) => lead.fill().await,
            Ok(Step::Replayed { same }) => return same,
            _ => return false,
        };
        if moved.is_err() {
            return false;
        }
    }
    true
}
