//! Carries a session over the loss of its backend: finds out what became of its commit, sets it up
//! again on the lead, and replays its transaction or fails it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::{BufMut, Bytes, BytesMut};

use super::driver::{Link, Session, parameter_statuses};
use super::login::{Refused, with_lead};
use super::relay::{Pipes, Relay, Step};
use crate::cluster::{Arrival, Flight, Known, Lead};
use crate::node;
use crate::wire::backend::{Report, code};
use crate::wire::{self, FRAME_LENGTH_MAX, frontend};

/// How a backend was lost.
pub enum Loss {
    /// Its connection or its lead has gone without a word.
    Silent,
    /// It ended with this error.
    Ended(Report),
    /// It is there, but its commit could not be made safe, for this reason.
    Unsettled(String),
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
        let (old, pid) = (self.link.lead.clone(), self.link.pid());
        (self.link.socket, self.admission) = (None, None);
        let (farewell, trouble) = match loss {
            Loss::Ended(report) => (Some(report).filter(|_| !old.is_lost()), None),
            Loss::Unsettled(reason) => (None, Some(reason)),
            Loss::Silent => (None, None),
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
        let error = match outcome {
            _ if is_over => None,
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

        let is_rolled_back = error.has_code(code::SERIALIZATION_FAILURE);
        let is_suspect = self.relay.is_committing() && old.is_poisoned.load(Ordering::SeqCst);
        if is_rolled_back && !is_suspect && !std::mem::replace(&mut self.has_replayed, true) && self.replay().await? {
            metrics::counter!("lockstep_recovered_transactions_total", "outcome" => "replayed").increment(1);
            return Ok(());
        }
        metrics::counter!("lockstep_recovered_transactions_total", "outcome" => if is_rolled_back { "rolled_back" } else { "unknown" }).increment(1);
        let (requests, is_failed) = self.relay.abandon(error, is_rolled_back, &mut self.client.output);
        self.reconnect(is_failed).await?;
        self.put_back(requests.as_slice().into());
        Ok(())
    }

    async fn outcome(&mut self, old: &Arc<Lead>, pid: u32, trouble: Option<String>) -> Result<Outcome, Refused> {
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
        let concluded = with_lead(self.server, self.server.cluster.config.timeouts.failover, conclude).await;
        let fence = concluded.map_err(|report| unknown(true, &report.to_string()))?;
        self.flight = None;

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
        if self.relay.memory.obstacle(&Known::default(), None).is_none() {
            self.client.flush().await.map_err(|_| Refused(None))?;
            if self.client.input.is_empty() {
                self.client.fill().await.map_err(|_| Refused(None))?;
            }
            if self.client.input[0] == b'X' {
                return Err(Refused(None));
            }
        }
        self.reconnect(false).await
    }

    /// Runs the transaction again up to where the client stands. Says whether that went the same way.
    async fn replay(&mut self) -> Result<bool, Refused> {
        let before = self.relay.clone();
        let Some(requests) = self.relay.rewind() else { return Ok(false) };
        let mut requests = BytesMut::from(requests.as_slice());
        self.reconnect(false).await?;
        let loss = self.link.loss.clone();
        let same = loss
            .run_until_cancelled(run_again(&mut self.relay, &mut requests, self.link.socket(), &mut self.client.output))
            .await
            == Some(true);
        if same {
            self.put_back(requests);
        } else {
            self.relay.retract(&mut self.client.output);
            (self.link.socket, self.admission, self.relay) = (None, None, before);
        }
        Ok(same)
    }

    /// Puts messages back in front of those that the client has sent since.
    fn put_back(&mut self, mut requests: BytesMut) {
        requests.put_slice(&self.client.input);
        self.client.input = requests;
    }

    /// Takes a new backend with the session's settings and statements, and if `is_failed` in a
    /// failed transaction block.
    async fn reconnect(&mut self, is_failed: bool) -> Result<(), Refused> {
        let (identity, memory, old_known) = (&self.identity, &self.relay.memory, self.link.database.last_known());
        let (patience, pid) = (self.server.cluster.config.timeouts.failover, self.link.pid());
        let (previous, in_transaction) = (&self.link.lead, self.relay.in_transaction());
        let old_known = &old_known;
        let set_up = |lead: Arc<Lead>| async move {
            // It may still hold locks that the replay needs.
            if in_transaction {
                lead.end_backend(pid, previous).await?;
            }
            let (mut link, greeting) = Link::open(lead.clone(), identity).await?;
            let known = if memory.needs_catalog() {
                link.database.current_known(patience).await
            } else {
                link.database.known()
            };
            let moves = lead.node.name() != previous.node.name();
            if let Some(obstacle) = memory.obstacle(&known, moves.then_some(old_known)) {
                return Err(lost_state(obstacle));
            }
            let (settings, all) = memory.restore(&mut link.socket().output);
            if is_failed {
                frontend::query(
                    &mut link.socket().output,
                    "BEGIN; CALL lockstep.fail('40001', 'the lead has changed', '')",
                );
            }
            let statuses = collect_statuses(&mut link, greeting, settings, all + usize::from(is_failed)).await?;
            let admission = if in_transaction { Some(lead.admit().await) } else { None };
            Ok((link, statuses, admission))
        };
        let statuses;
        (self.link, statuses, self.admission) = with_lead(self.server, patience, set_up).await?;
        self.cancel.aim_at(&self.link.lead.node, &self.link.key);
        for (name, value) in statuses {
            self.relay.observe(&name, &value);
            wire::frame(&mut self.client.output, b'S', |out| {
                [name, value].iter().for_each(|text| wire::put_text(out, text))
            });
        }
        if self.relay.in_transaction() {
            self.enter();
        }
        Ok(())
    }
}

fn unknown(is_fatal: bool, reason: &str) -> Report {
    let report = if is_fatal { Report::fatal } else { Report::error };
    report(code::OUTCOME_UNKNOWN, format!("the outcome of the transaction is not certain: {reason}"))
        .with(b'H', "Check whether its changes are there before running it again.")
}

fn lost_state(detail: &str) -> node::Error {
    metrics::counter!("lockstep_sessions_ended_total").increment(1);
    let report = Report::fatal(
        code::ADMIN_SHUTDOWN,
        "terminating connection because the lead has changed and the session's state cannot be rebuilt",
    );
    node::Error::Refused(report.with(b'D', detail))
}

/// Reads the replies to a restore, of which the first `settings` must succeed. Gives the last value
/// of every parameter that the server has reported.
async fn collect_statuses(
    link: &mut Link,
    greeting: Bytes,
    settings: usize,
    all: usize,
) -> node::Result<BTreeMap<Vec<u8>, Vec<u8>>> {
    let (mut frames, mut ready) = (BytesMut::from(greeting), 0);
    while ready < all {
        match link.socket().frame(FRAME_LENGTH_MAX).await? {
            (b'Z', _) => ready += 1,
            (b'S', body) => wire::frame(&mut frames, b'S', |out| out.put_slice(&body)),
            (b'E', body) if Report::from_body(&body).is_fatal() => {
                return Err(node::Error::Server(Report::from_body(&body)));
            }
            (b'E', _) if ready < settings => return Err(lost_state("One of its settings cannot be made again.")),
            _ => {}
        }
    }
    Ok(parameter_statuses(&frames).map(|(name, value)| (name.into(), value.into())).collect())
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
