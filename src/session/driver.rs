//! Runs one session: moves bytes between its two sockets, and does the waiting that its relay asks for.
//!
//! A session whose client has gone still sees a commit through, since readers wait for it.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bytes::{BufMut, BytesMut};
use metrics::{Counter, Histogram};
use tokio::time::Instant;

use super::link::{self, Identity, Link};
use super::login::Refused;
use super::placing::Excursion;
use super::recovery::Loss;
use super::registry::{Activity, Target};
use super::relay::{BUFFER_LENGTH, Context, Memory, Pipes, Relay, Settlement, Step};
use super::{Counted, Server};
use crate::cluster::{Admission, Arrival, Flight, Permit, Streak, Ticket, Visit};
use crate::net::Socket;
use crate::node;
use crate::node::pool::Group;
use crate::sql::statement::DatabaseCommand;
use crate::wire::backend::{self, Report, code};
use crate::wire::{self, Malformed, frontend};

/// A database's first session waits this long at most for its catalog to be read.
const CATALOG_PATIENCE: Duration = Duration::from_millis(500);

pub struct Session<'a> {
    pub server: &'a Server,
    pub client: &'a mut Socket,
    pub client_is_gone: bool,
    pub identity: Identity,
    pub link: Link,
    pub excursion: Option<Excursion>,
    /// Its groups in the followers' pools.
    pub groups: Vec<Arc<Group>>,
    pub visit: Option<Visit>,
    pub streak: Streak,
    /// The backend on the lead that it has given up last, which may still be running.
    pub abandoned_pid: Option<u32>,
    /// The next transaction has been tried on a follower.
    pub has_come_back: bool,
    /// When a follower last refused its login.
    pub refused_at: Option<Instant>,
    pub relay: Relay,
    pub cancel: Arc<Target>,
    pub admission: Option<Admission>,
    /// A transaction id older than any that the open transaction has.
    pub horizon: u32,
    /// The version of the roles when it began.
    pub roles: u64,
    pub flight: Option<Flight>,
    pub tickets: Vec<Ticket>,
    pub permit: Option<Permit>,
    /// The open transaction has been replayed once. One that brings servers down gets no third.
    pub has_replayed: bool,
    commits: Counter,
    commit_waits: Histogram,
}

impl Session<'_> {
    pub async fn run(server: &Server, client: &mut Socket, identity: Identity, link: Link) -> Refused {
        let pid = link.pid().unwrap_or_else(|| rand::random::<u32>() >> 1);
        let registration = match server.registry.register(pid, &identity, link.profile.limits) {
            Ok(registration) => registration,
            Err(refusal) => return refusal.into(),
        };
        client.output.put_slice(&link.profile.greeting);
        wire::frame(&mut client.output, b'K', |out| out.put_slice(&registration.key));
        backend::ready_for_query(&mut client.output, b'I');
        let mut session = Session {
            server,
            client,
            client_is_gone: false,
            identity,
            relay: Relay::new(Memory::new(link.profile.habits)),
            link,
            excursion: None,
            groups: Vec::new(),
            visit: None,
            streak: Streak::default(),
            abandoned_pid: None,
            has_come_back: false,
            refused_at: None,
            cancel: registration.target.clone(),
            admission: None,
            horizon: 0,
            roles: 0,
            flight: None,
            tickets: Vec::new(),
            permit: None,
            has_replayed: false,
            commits: metrics::counter!("lockstep_commits_total"),
            commit_waits: metrics::histogram!("lockstep_commit_wait_seconds"),
        };
        session.attach();
        link::statuses(&session.link.profile.greeting)
            .iter()
            .for_each(|(name, value)| session.relay.observe(name, value));
        if session.shares() {
            session.client.be_frugal();
        }
        Box::pin(session.link.database.first_known(CATALOG_PATIENCE)).await;

        let _counted = Counted::new(metrics::gauge!("lockstep_clients"));
        let stopped =
            || Report::fatal(code::ADMIN_SHUTDOWN, "terminating connection because Lockstep is stopping").into();
        let farewell =
            server.stopping.child_token().run_until_cancelled(session.relay_all()).await.unwrap_or_else(stopped);
        Box::pin(session.close(farewell)).await
    }

    async fn relay_all(&mut self) -> Refused {
        loop {
            let loss = match self.advance() {
                Ok(Step::Transfer) if self.client_is_gone && !self.has_work_left() => return Refused(None),
                Ok(Step::Transfer) if self.is_in_doubt() => Box::pin(self.await_catalog()).await.err(),
                Ok(Step::Transfer) => self.transfer().await.err(),
                Ok(Step::Begin) if self.draw_alone().await => None,
                Ok(Step::Begin) => self.begin().await.err(),
                Ok(Step::Draw(call)) => Box::pin(self.draw(*call)).await,
                Ok(Step::Vet) => self.go_on().await.err(),
                Ok(Step::Leave) => Some(Loss::Unsuitable),
                Ok(Step::Settle(_)) if self.excursion.is_some() => self.settle_excursion().await.err(),
                Ok(Step::Settle(settlement)) => self.settle(settlement).await.err(),
                Ok(Step::Permit(command)) => Box::pin(self.ask_permit(command)).await,
                Ok(Step::Fatal(report)) => Some(Loss::Ended(report)),
                Ok(Step::Terminate | Step::Replayed { .. }) => return Refused(None),
                Err(malformed) => return malformed.into(),
            };
            if let Some(loss) = loss
                && let Err(farewell) = Box::pin(self.recover(loss)).await
            {
                return farewell;
            }
        }
    }

    async fn ask_permit(&mut self, command: DatabaseCommand) -> Option<Loss> {
        // Others wait for a permit, so its replies must not wait for a client that has stopped reading.
        if self.relay.may_flush() && self.client.flush().await.is_err() {
            self.client_is_gone = true;
        }
        let permit = self.server.cluster.permit(&self.link.lead, &command, &self.identity.user);
        let lost = || Err([code::SERIALIZATION_FAILURE, "the lead has changed", "Try again."].map(String::from));
        let answer = self.link.loss.run_until_cancelled(permit).await.unwrap_or_else(lost);
        self.relay.permit(answer.map(|permit| self.permit = Some(permit)));
        None
    }

    /// Whether a commit is under way, or could follow from what a client sent before it left.
    fn has_work_left(&self) -> bool {
        self.relay.is_busy()
            && (self.relay.is_committing() || self.client.input.first().is_some_and(|&tag| tag != b'X'))
    }

    /// Advances the relay, and announces its commits before they can be sent.
    fn advance(&mut self) -> Result<Step, Malformed> {
        if self.link.lead.is_lost() && !self.relay.is_busy() && self.relay.may_flush() {
            // Nothing more is sent to a lead that is lost, so nothing more can be in doubt.
            return Ok(Step::Fatal(Report::fatal(code::ADMIN_SHUTDOWN, "the lead has changed")));
        }
        self.relay.refusal = self.server.cluster.write_refusal();
        let step = self.with_pipes(Relay::advance);

        if !self.relay.is_committing() {
            self.tickets.clear();
            self.flight = None;
            self.permit = None;
        } else if self.flight.is_none() {
            self.flight = Some(self.link.database.take_off());
        }
        self.tickets.extend(self.relay.tokens.drain(..).map(|token| self.link.lead.commits.expect(token)));
        if !self.relay.in_transaction() {
            self.release();
        }
        step
    }

    pub fn with_pipes<T>(&mut self, action: impl FnOnce(&mut Relay, &mut Pipes) -> T) -> T {
        let mut unused = (BytesMut::new(), BytesMut::new());
        let backend = self.excursion.as_mut().map(|excursion| &mut excursion.backend).or(self.link.backend.as_mut());
        let (from_lead, to_lead) = match backend.map(|backend| backend.socket()) {
            Some(node) => (&mut node.input, &mut node.output),
            None => (&mut unused.0, &mut unused.1),
        };
        let mut pipes =
            Pipes { from_client: &mut self.client.input, to_client: &mut self.client.output, from_lead, to_lead };
        action(&mut self.relay, &mut pipes)
    }

    /// Tells the relay what it needs to know of the lead for one transaction.
    pub fn enter(&mut self) {
        self.cancel.show(Activity::Active);
        let database = &self.link.database;
        (self.horizon, self.roles) = (database.horizon(), self.server.cluster.hosts.renewals());
        self.relay.begin(Context { known: database.known(), ticket_function: database.ticket_function });
    }

    /// Waits until the relay has something new to work with.
    pub async fn transfer(&mut self) -> Result<(), Loss> {
        let Session { client, client_is_gone, link, excursion, relay, cancel, .. } = self;
        let backend = excursion.as_mut().map(|excursion| &mut excursion.backend).or(link.backend.as_mut());
        let (mut node, mut gone) = backend.map(|backend| backend.parts()).unzip();
        let unsent = node.as_ref().map_or(0, |node| node.output.len());
        if unsent > 0 && cancel.delivering.try_lock().is_err() {
            drop(Box::pin(cancel.delivering.lock()).await);
        }
        let (client_limit, node_limit) = relay.read_limits();
        let (client_was_full, is_away) = (client.output.len() >= BUFFER_LENGTH, relay.is_away());
        poll_fn(|cx| {
            let sent = node.as_mut().map_or(Poll::Pending, |node| node.poll_flush(cx));
            let mut progress = unsent >= BUFFER_LENGTH && sent.is_ready();
            let mut leaves = false;
            if *client_is_gone && relay.may_flush() {
                client.output.clear();
                progress |= client_was_full;
            } else if relay.may_flush() {
                let flushed = client.poll_flush(cx);
                leaves = matches!(flushed, Poll::Ready(Err(_)));
                progress |= client_was_full && flushed.is_ready();
            }
            if !*client_is_gone
                && client.input.len() < client_limit
                && let Poll::Ready(read) = client.poll_read(cx)
            {
                (leaves, progress) = (leaves || read.is_err(), true);
            }
            if leaves {
                // The replies that show how a commit ended may still be in the server's buffer.
                if let Some(node) = node.as_mut().filter(|_| relay.is_busy()) {
                    frontend::flush(&mut node.output);
                }
                (*client_is_gone, progress) = (true, true);
            }
            // What the server said before it went is read before a failure to write counts.
            match node
                .as_mut()
                .filter(|node| node.input.len() < node_limit)
                .map_or(Poll::Pending, |node| node.poll_read(cx))
            {
                Poll::Ready(Ok(())) => Poll::Ready(Ok(())),
                Poll::Ready(Err(_)) if !client_was_full => Poll::Ready(Err(Loss::Silent)),
                _ if progress => Poll::Ready(Ok(())),
                _ if matches!(sent, Poll::Ready(Err(_))) && !client_was_full => Poll::Ready(Err(Loss::Silent)),
                _ if is_away && gone.as_mut().is_some_and(|gone| gone.as_mut().poll(cx).is_ready()) => {
                    Poll::Ready(Err(Loss::Silent))
                }
                _ => link.lost.as_mut().poll(cx).map(|()| Err(Loss::Silent)),
            }
        })
        .await
    }

    async fn settle(&mut self, settlement: Settlement) -> Result<(), Loss> {
        let Settlement { ticket, sweep, permit, trusted, last, .. } = settlement;
        if ticket.is_none() && !sweep && !permit {
            self.flight.take_if(|_| last);
            // The order matters: a lost lead's flights end unsettled.
            if !self.link.database.has_flights()
                && (!trusted || self.relay.context.known.is_current())
                && !self.link.lead.is_lost()
            {
                self.relay.settled();
                return Ok(());
            }
        }
        Box::pin(self.await_safety(settlement)).await
    }

    async fn await_safety(&mut self, settlement: Settlement) -> Result<(), Loss> {
        let Settlement { ticket, trusted, last, .. } = settlement;
        let (loss, started) = (self.link.loss.clone(), Instant::now());
        let arrival = match loss.run_until_cancelled(self.capture(settlement)).await {
            Some(Ok(arrival)) if !self.link.lead.is_lost() => arrival,
            Some(Err(error)) if self.link.lead.is_running().await => return Err(Loss::Unsettled(error.to_string())),
            _ => return Err(Loss::Silent),
        };
        if let Some(arrival) = arrival {
            let commits = &self.link.lead.commits;
            if arrival.heavy {
                // Readers need only the journal, and the followers may take long.
                commits.journaled(arrival.index).await;
                self.flight.take_if(|_| last);
                self.permit = None;
            }
            if !commits.replicated(arrival, started).await {
                return Err(Loss::Unsettled("too few nodes are active".into()));
            }
            self.commits.increment(1);
            if !trusted {
                metrics::counter!("lockstep_opaque_commits_total").increment(1);
            }
            self.commit_waits.record(started.elapsed());
        }
        if let Some(at) =
            self.tickets.iter().position(|waiting| ticket.is_some_and(|(token, _)| token == waiting.token))
        {
            self.tickets.drain(..=at);
        }
        self.relay.settled();
        Ok(())
    }

    /// Waits until all that a settlement covers has come through the stream. Gives what the
    /// followers must have, if the session may have written.
    async fn capture(&mut self, settlement: Settlement) -> node::Result<Option<Arrival>> {
        let database = &self.link.database;
        let (mut arrival, mut sweep) = (None, settlement.sweep);
        if let Some((token, xid)) = settlement.ticket
            && let Some(ticket) = self.tickets.iter_mut().find(|ticket| ticket.token == token)
        {
            ticket.xid = Some(xid);
            arrival = Some(database.while_open(async { Ok(ticket.arrival().await) }).await?)
                .filter(|arrival| arrival.xid == xid);
            // Someone who saw the token in the statement's text has used it first.
            sweep |= arrival.is_none();
        }
        if let Some(permit) = self.permit.as_mut().filter(|_| settlement.permit) {
            return Box::pin(permit.finish()).await.map(Some);
        }
        if !sweep && (arrival.is_none() || settlement.notified) {
            Box::pin(database.await_visible()).await?;
        }
        // All DDL that the work could have met has come through by now.
        if sweep || settlement.trusted && !self.relay.context.known.is_current() {
            let swept = Box::pin(database.sweep(self.horizon)).await?;
            arrival =
                Some(Arrival { heavy: settlement.sweep || arrival.is_some_and(|arrival| arrival.heavy), ..swept });
        }
        Ok(arrival)
    }

    async fn close(&mut self, Refused(mut farewell): Refused) -> Refused {
        if self.relay.is_mid_frame() {
            farewell = None;
        }
        self.relay.retract(&mut self.client.output);
        if let Some(flight) = self.flight.take() {
            flight.abandon();
        }
        self.admission = None;
        self.hand_back();
        if farewell.is_none() && !self.client_is_gone {
            let _ = tokio::time::timeout(Duration::from_secs(1), self.client.flush()).await;
        }
        Refused(farewell)
    }
}
