//! Runs one session: moves bytes between its two sockets, and does the waiting that its relay asks for.
//!
//! A session whose client has gone still sees a commit through, since readers wait for it.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bytes::{BufMut, Bytes};
use metrics::{Counter, Histogram};
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

use super::Server;
use super::cancel::Target;
use super::login::Refused;
use super::recovery::Loss;
use super::relay::{Context, Pipes, Relay, Settlement, Step};
use crate::cluster::{Admission, Arrival, Flight, Lead, Lease, Permit, Ticket};
use crate::net::Socket;
use crate::node::{self, Greeting};
use crate::wire::backend::{self, Report, code};
use crate::wire::scram::{Credential, Keys};
use crate::wire::startup::Parameters;
use crate::wire::{self, Fields, HEADER_LENGTH, Header, Malformed, frontend};

/// A database's first session waits this long at most for its catalog to be read.
const CATALOG_PATIENCE: Duration = Duration::from_millis(500);

/// Who the client is, and all that is needed to log in as that again.
pub struct Identity {
    pub user: String,
    pub database: String,
    pub parameters: Parameters,
    pub keys: Keys,
    pub long_cancel_key: bool,
}

/// A backend on the lead.
pub struct Link {
    pub lead: Arc<Lead>,
    pub database: Lease,
    /// Gone once the backend has been given up.
    pub socket: Option<Socket>,
    pub key: Bytes,
    pub loss: CancellationToken,
    lost: Pin<Box<WaitForCancellationFutureOwned>>,
}

impl Link {
    /// Logs in, and gives the frames that the server greeted with.
    pub async fn open(lead: Arc<Lead>, identity: &Identity) -> node::Result<(Link, Bytes)> {
        let database = lead.database(&identity.database).await;
        let Greeting { socket, frames, key } =
            lead.node.login(identity.parameters.clone(), Credential::Keys(&identity.keys)).await?;
        let Some(database) = database else {
            let message =
                format!("database \"{}\" was not created through Lockstep, so only the lead has it", identity.database);
            return Err(node::Error::Refused(
                Report::fatal(code::NOT_SUPPORTED, message)
                    .with(b'H', "Drop it on that node, and create it through Lockstep."),
            ));
        };
        let loss = lead.loss();
        Ok((
            Link { lead, database, socket: Some(socket), key, lost: Box::pin(loss.clone().cancelled_owned()), loss },
            frames.freeze(),
        ))
    }

    pub fn pid(&self) -> u32 {
        Fields(&self.key).u32().unwrap_or_default()
    }

    pub fn socket(&mut self) -> &mut Socket {
        self.socket.as_mut().expect("a backend that was given up is replaced before the session goes on")
    }
}

pub struct Session<'a> {
    pub server: &'a Server,
    pub client: &'a mut Socket,
    pub client_is_gone: bool,
    pub identity: Identity,
    pub link: Link,
    pub relay: Relay,
    pub cancel: Arc<Target>,
    pub admission: Option<Admission>,
    /// A transaction id older than any that the open transaction has.
    pub horizon: u32,
    pub flight: Option<Flight>,
    pub tickets: Vec<Ticket>,
    pub permit: Option<Permit>,
    /// The open transaction has been replayed once. One that brings servers down gets no third.
    pub has_replayed: bool,
    commits: Counter,
    commit_waits: Histogram,
}

impl Session<'_> {
    pub async fn run(server: &Server, client: &mut Socket, identity: Identity, link: Link, greeting: Bytes) -> Refused {
        let registration = server.cancels.register(link.pid(), if identity.long_cancel_key { 32 } else { 4 });
        registration.target.aim_at(&link.lead.node, &link.key);
        client.output.put_slice(&greeting);
        wire::frame(&mut client.output, b'K', |out| out.put_slice(&registration.key));
        backend::ready_for_query(&mut client.output, b'I');
        link.database.first_known(CATALOG_PATIENCE).await;
        let mut session = Session {
            server,
            client,
            client_is_gone: false,
            identity,
            link,
            relay: Relay::default(),
            cancel: registration.target.clone(),
            admission: None,
            horizon: 0,
            flight: None,
            tickets: Vec::new(),
            permit: None,
            has_replayed: false,
            commits: metrics::counter!("lockstep_commits_total"),
            commit_waits: metrics::histogram!("lockstep_commit_wait_seconds"),
        };
        parameter_statuses(&greeting).for_each(|(name, value)| session.relay.observe(name, value));

        let clients = metrics::gauge!("lockstep_clients");
        clients.increment(1);
        let stopped = Report::fatal(code::ADMIN_SHUTDOWN, "terminating connection because Lockstep is stopping");
        let farewell =
            server.stopping.child_token().run_until_cancelled(session.relay_all()).await.unwrap_or(stopped.into());
        clients.decrement(1);
        session.close(farewell).await
    }

    async fn relay_all(&mut self) -> Refused {
        loop {
            let loss = match self.advance() {
                Ok(Step::Transfer) if self.client_is_gone && !self.has_work_left() => return Refused(None),
                Ok(Step::Transfer) => self.transfer().await.err(),
                Ok(Step::Begin) => self.begin().await.err(),
                Ok(Step::Settle(settlement)) => self.settle(settlement).await.err(),
                Ok(Step::Permit(command)) => {
                    let (lead, user) = (&self.link.lead, &self.identity.user);
                    match self
                        .link
                        .loss
                        .run_until_cancelled(Box::pin(self.server.cluster.permit(lead, &command, user)))
                        .await
                    {
                        Some(answer) => self.relay.permit(answer.map(|permit| self.permit = Some(permit))),
                        None => {
                            self.relay
                                .permit(Err([code::SERIALIZATION_FAILURE, "the lead has changed", "Try again."]
                                    .map(String::from)))
                        }
                    }
                    None
                }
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

    /// Whether a commit is under way, or could follow from what a client sent before it left.
    fn has_work_left(&self) -> bool {
        self.relay.is_busy()
            && (self.relay.is_committing() || self.client.input.first().is_some_and(|&tag| tag != b'X'))
    }

    /// Advances the relay, and announces its commits before they can be sent.
    fn advance(&mut self) -> Result<Step, Malformed> {
        if self.link.loss.is_cancelled() && !self.relay.is_busy() && self.relay.may_flush() {
            // Nothing more is sent to a lead that is lost, so nothing more can be in doubt.
            return Ok(Step::Fatal(Report::fatal(code::ADMIN_SHUTDOWN, "the lead has changed")));
        }
        self.relay.refusal = self.server.cluster.write_refusal();
        let lead = self.link.socket();
        let mut pipes = Pipes {
            from_client: &mut self.client.input,
            to_client: &mut self.client.output,
            from_lead: &mut lead.input,
            to_lead: &mut lead.output,
        };
        let step = self.relay.advance(&mut pipes);

        if !self.relay.is_committing() {
            self.tickets.clear();
            self.flight = None;
            self.permit = None;
        } else if self.flight.is_none() {
            self.flight = Some(self.link.database.take_off());
        }
        self.tickets.extend(self.relay.tokens.drain(..).map(|token| self.link.lead.commits.expect(token)));
        if !self.relay.in_transaction() {
            (self.admission, self.has_replayed) = (None, false);
        }
        step
    }

    /// Starts a transaction, once the lead admits one.
    async fn begin(&mut self) -> Result<(), Loss> {
        let Link { lead, loss, .. } = &self.link;
        self.admission = lead.try_admit();
        if self.admission.is_none() {
            // The last transaction's replies do not wait for a pause.
            let _ = loss.run_until_cancelled(self.client.flush()).await;
            self.admission = Some(loss.run_until_cancelled(lead.admit()).await.ok_or(Loss::Silent)?);
        }
        self.enter();
        Ok(())
    }

    /// Tells the relay what it needs to know of the lead for one transaction.
    pub fn enter(&mut self) {
        let database = &self.link.database;
        self.horizon = database.horizon();
        self.relay.begin(Context { known: database.known(), ticket_function: database.ticket_function });
    }

    /// Waits until the relay has something new to work with.
    async fn transfer(&mut self) -> Result<(), Loss> {
        let Session { client, client_is_gone, link, relay, cancel, .. } = self;
        let lead = link.socket.as_mut().ok_or(Loss::Silent)?;
        if !lead.output.is_empty() && cancel.delivering.try_lock().is_err() {
            drop(cancel.delivering.lock().await);
        }
        let (client_limit, lead_limit) = relay.read_limits();
        let were_full =
            (client.output.len() >= super::relay::BUFFER_LENGTH, lead.output.len() >= super::relay::BUFFER_LENGTH);
        poll_fn(|cx| {
            let sent = lead.poll_flush(cx);
            let mut progress = were_full.1 && sent.is_ready();
            let mut leaves = false;
            if *client_is_gone && relay.may_flush() {
                client.output.clear();
                progress |= were_full.0;
            } else if relay.may_flush() {
                let flushed = client.poll_flush(cx);
                leaves = matches!(flushed, Poll::Ready(Err(_)));
                progress |= were_full.0 && flushed.is_ready();
            }
            if !*client_is_gone
                && client.input.len() < client_limit
                && let Poll::Ready(read) = client.poll_read(cx)
            {
                (leaves, progress) = (leaves || read.is_err(), true);
            }
            if leaves {
                // The replies that show how a commit ended may still be in the server's buffer.
                if relay.is_busy() {
                    frontend::flush(&mut lead.output);
                }
                (*client_is_gone, progress) = (true, true);
            }
            // What the server said before it went is read before a failure to write counts.
            match if lead.input.len() < lead_limit { lead.poll_read(cx) } else { Poll::Pending } {
                Poll::Ready(Ok(())) => Poll::Ready(Ok(())),
                Poll::Ready(Err(_)) if !were_full.0 => Poll::Ready(Err(Loss::Silent)),
                _ if progress => Poll::Ready(Ok(())),
                _ if matches!(sent, Poll::Ready(Err(_))) && !were_full.0 => Poll::Ready(Err(Loss::Silent)),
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
                && !self.link.loss.is_cancelled()
            {
                self.relay.settled();
                return Ok(());
            }
        }
        let (loss, started) = (self.link.loss.clone(), Instant::now());
        let arrival = match loss.run_until_cancelled(self.capture(settlement)).await {
            Some(Ok(arrival)) if !loss.is_cancelled() => arrival,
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

    async fn close(mut self, Refused(mut farewell): Refused) -> Refused {
        if self.relay.is_mid_frame() {
            farewell = None;
        }
        self.relay.retract(&mut self.client.output);
        if let Some(flight) = self.flight.take() {
            flight.abandon();
        }
        self.admission = None;
        if let Some(mut socket) =
            self.link.socket.take().filter(|_| !self.relay.is_busy() && !self.link.loss.is_cancelled())
        {
            // Waiting for the server to close first keeps a reset out of its log.
            frontend::terminate(&mut socket.output);
            let lease = self.link.database;
            tokio::spawn(tokio::time::timeout(
                Duration::from_secs(1),
                async move { drop((socket.fill().await, lease)) },
            ));
        }
        if farewell.is_none() && !self.client_is_gone {
            let _ = tokio::time::timeout(Duration::from_secs(1), self.client.flush()).await;
        }
        Refused(farewell)
    }
}

/// The names and values of the ParameterStatus frames among these.
pub fn parameter_statuses(mut frames: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    let all = std::iter::from_fn(move || {
        let header = Header::peek(frames).ok()??;
        Some((header.tag, Fields(&frames.split_off(..header.length)?[HEADER_LENGTH..])))
    });
    all.filter(|(tag, _)| *tag == b'S').filter_map(|(_, mut fields)| Some((fields.text().ok()?, fields.text().ok()?)))
}
