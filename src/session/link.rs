//! A session's tie to one lead, and how it gets a backend on any node into its own state.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

use super::relay::Memory;
use crate::cluster::{Lead, Lease};
use crate::node::pool::{Backend, Group, Holdings, Seat};
use crate::node::profile::Profile;
use crate::node::{self, Greeting};
use crate::wire::backend::{Report, code};
use crate::wire::scram::{Credential, Keys};
use crate::wire::startup::Parameters;
use crate::wire::{self, FRAME_LENGTH_MAX, Fields, HEADER_LENGTH, frontend};

/// A backend that is not clean after this long is closed.
const RESET_PATIENCE: Duration = Duration::from_secs(1);

/// Who the client is, and all that is needed to log in as that again.
pub struct Identity {
    pub user: String,
    pub database: String,
    pub parameters: Parameters,
    pub keys: Keys,
    pub long_cancel_key: bool,
    /// With none, it came by the Unix socket.
    pub peer: Option<std::net::SocketAddr>,
}

pub struct Link {
    pub lead: Arc<Lead>,
    pub database: Lease,
    pub profile: Arc<Profile>,
    pub group: Arc<Group>,
    /// The backend on the lead, while the session has one.
    pub backend: Option<Box<Backend>>,
    /// Held while that backend counts as a shared one.
    pub seat: Option<Seat>,
    pub loss: CancellationToken,
    pub lost: Pin<Box<WaitForCancellationFutureOwned>>,
}

/// The last value of each parameter that a server has reported.
pub type Statuses = BTreeMap<Vec<u8>, Vec<u8>>;

impl Identity {
    async fn log_in(&self, group: &Group, parameters: &[(Bytes, Bytes)]) -> node::Result<(Greeting, u64)> {
        group
            .pool
            .open([&self.user, &self.database], || {
                group.pool.node.login(parameters.into(), Credential::Keys(&self.keys))
            })
            .await
    }

    /// A backend from the group, or a new one, in the state that `memory` describes. With
    /// `statuses` it is set up from scratch, so that they show all of that state.
    pub async fn obtain(
        &self,
        group: &Group,
        (profile, is_lead): (&Profile, bool),
        memory: &Memory,
        mut statuses: Option<&mut Statuses>,
    ) -> node::Result<Box<Backend>> {
        // A follower's backends are read-only, so they never serve a session on the lead.
        let tag = profile.tag.map(|byte| if is_lead { byte } else { !byte });
        while let Some(mut backend) = group.take(memory.wish(&tag)) {
            match align(&mut backend, memory, statuses.as_deref_mut()).await {
                Err(error) if error.is_disconnect() => {}
                outcome => return outcome.map(|()| backend),
            }
        }
        let parameters = match profile.follower_parameters.as_slice() {
            _ if is_lead && profile.generation == group.pool.generation() => &self.parameters,
            // The role's defaults may have changed since the session began.
            [defaults @ .., _] if is_lead => defaults,
            all => all,
        };
        let mut backend = group.pool.adopt(Box::pin(self.log_in(group, parameters)).await?, tag);
        align(&mut backend, memory, statuses).await.map(|()| backend)
    }
}

impl Link {
    /// Logs in on the lead, unless a recent login shows how that would go. Then there is no backend yet.
    pub async fn open(lead: Arc<Lead>, identity: &Identity) -> node::Result<Link> {
        let database = lead.database(&identity.database).await;
        let group = lead.host.pool.group(&identity.user, &identity.database);
        let log_in = async || {
            let mut opened = identity.log_in(&group, &identity.parameters).await?;
            let profile = Arc::new(Profile::read(&mut opened, &identity.parameters).await?);
            Ok::<_, node::Error>((Some(group.pool.adopt(opened, profile.tag)), profile))
        };
        let Some(database) = database else {
            log_in().await?.0.into_iter().for_each(Backend::dismiss);
            let message =
                format!("database \"{}\" was not created through Lockstep, so only the lead has it", identity.database);
            let hint = "Drop it on that node, and create it through Lockstep.";
            return Err(node::Error::Refused(Report::fatal(code::NOT_SUPPORTED, message).with(b'H', hint)));
        };

        let (cell, mut backend) = (lead.logins.profile(&identity.parameters), None);
        let first = async {
            let (opened, profile) = log_in().await?;
            backend = opened;
            Ok::<_, node::Error>(profile)
        };
        let mut profile = cell.get_or_try_init(|| first).await?.clone();
        if profile.is_private && backend.is_none() {
            (backend, profile) = log_in().await?;
        }
        let loss = lead.loss();
        Ok(Link {
            lead,
            database,
            profile,
            group,
            backend,
            seat: None,
            lost: Box::pin(loss.clone().cancelled_owned()),
            loss,
        })
    }

    /// Sees to it that there is a backend, in the state that `memory` describes.
    pub async fn fill(
        &mut self,
        identity: &Identity,
        memory: &Memory,
        statuses: Option<&mut Statuses>,
    ) -> node::Result<()> {
        match &mut self.backend {
            Some(backend) => align(backend, memory, statuses).await?,
            vacant => *vacant = Some(identity.obtain(&self.group, (&self.profile, true), memory, statuses).await?),
        }
        Ok(())
    }

    pub fn pid(&self) -> Option<u32> {
        self.backend.as_ref().map(|backend| backend.pid())
    }
}

/// Gives a backend the session's settings, and takes away what other sessions must not pass on.
/// Prepared statements follow when they are used.
async fn align(backend: &mut Backend, memory: &Memory, statuses: Option<&mut Statuses>) -> node::Result<()> {
    let wish = memory.wish(&[0; 32]);
    let (held, mut queries, mut count) = (&mut *backend.holdings, BytesMut::new(), 0);
    if held.settings != wish.settings || statuses.is_some() {
        if held.settings != 0 || held.has_drawn || !held.statements.is_empty() {
            frontend::query(&mut queries, "DISCARD ALL");
            count += 1;
        }
        count += memory.put_settings(&mut queries);
        *held = Holdings { settings: wish.settings, custom_names: wish.custom_names.into(), ..Holdings::default() };
    } else if held.has_drawn && held.last_use != wish.last_use {
        frontend::query(&mut queries, "DISCARD SEQUENCES");
        (count, held.has_drawn) = (1, false);
    }
    if count > 0 { Box::pin(exchange(backend, &queries, (count, count), statuses)).await } else { Ok(()) }
}

/// Sends messages that bring `all` ReadyForQuery frames, of which the first `needed` must follow a success.
pub async fn exchange(
    backend: &mut Backend,
    messages: &[u8],
    (needed, all): (usize, usize),
    mut statuses: Option<&mut Statuses>,
) -> node::Result<()> {
    if all > 0 {
        backend.holdings.statements.remove(b"".as_slice());
    }
    let (socket, gone) = backend.parts();
    socket.output.put_slice(messages);
    let mut ready = 0;
    while ready < all {
        let frame = tokio::select! {
            frame = socket.frame(FRAME_LENGTH_MAX) => frame?,
            () = gone.as_mut() => return Err(node::Error::Io(std::io::ErrorKind::ConnectionAborted.into())),
        };
        match (frame, &mut statuses) {
            ((b'Z', _), _) => ready += 1,
            ((b'S', body), Some(statuses)) => statuses.extend(status(&body)),
            ((b'E', body), _) if Report::from_body(&body).is_fatal() => {
                return Err(node::Error::Server(Report::from_body(&body)));
            }
            ((b'E', _), _) if ready < needed => return Err(lost_state("One of its settings cannot be made again.")),
            _ => {}
        }
    }
    Ok(())
}

/// Has a backend finish what it was sent and forget its session, and then puts it back.
pub fn recycle(group: Arc<Group>, mut backend: Box<Backend>, seat: Option<Seat>, may_be_in_block: bool) {
    let reset = async move {
        let socket = backend.socket();
        frontend::sync(&mut socket.output);
        let queries = ["ROLLBACK", "DISCARD ALL"].into_iter().skip(usize::from(!may_be_in_block));
        queries.for_each(|query| frontend::query(&mut socket.output, query));
        while socket.frame(FRAME_LENGTH_MAX).await.ok()? != (b'C', "DISCARD ALL\0".into()) {}
        while socket.frame(FRAME_LENGTH_MAX).await.ok()?.0 != b'Z' {}
        *backend.holdings =
            Holdings { custom_names: std::mem::take(&mut backend.holdings.custom_names), ..Holdings::default() };
        group.put(backend);
        seat
    };
    tokio::spawn(async move { drop(tokio::time::timeout(RESET_PATIENCE, reset).await) });
}

pub fn lost_state(detail: &str) -> node::Error {
    let message = "terminating connection because the session's state cannot be rebuilt on another backend";
    node::Error::Refused(Report::fatal(code::ADMIN_SHUTDOWN, message).with(b'D', detail))
}

fn status(body: &[u8]) -> Option<(Vec<u8>, Vec<u8>)> {
    let mut fields = Fields(body);
    Some((fields.text().ok()?.into(), fields.text().ok()?.into()))
}

/// The ParameterStatus frames among these.
pub fn statuses(frames: &[u8]) -> Statuses {
    wire::frames(frames).filter(|frame| frame[0] == b'S').filter_map(|frame| status(&frame[HEADER_LENGTH..])).collect()
}
