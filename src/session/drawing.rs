//! Gets a session the IDs that its statements draw.

use super::driver::Session;
use super::recovery::Loss;
use super::relay::{BUFFER_LENGTH, Call};
use crate::ids::{Counters, Error, Segment};

async fn fulfil(counters: &Counters, call: &Call) -> Result<Segment, Error> {
    match call.wish.as_ref().map_err(Error::clone)? {
        (key, None) => counters.next_id(key).await.map(|id| id..=id),
        (key, step) => Box::pin(counters.next_segment(key, *step)).await,
    }
}

impl Session<'_> {
    /// Answers the draw that a backend has allowed.
    pub async fn draw(&mut self, call: Call) -> Option<Loss> {
        let Some(outcome) = self.link.loss.run_until_cancelled(fulfil(&self.server.counters, &call)).await else {
            return Some(Loss::Silent);
        };
        let roles = Some(self.roles);
        self.with_pipes(|relay, pipes| relay.drawn(outcome, roles, pipes));
        None
    }

    /// Answers the client's next round, if that only draws and needs no backend. A draw that fails is
    /// left to go through a backend, which then gives the error.
    pub async fn draw_alone(&mut self) -> bool {
        let Some(round) = self.relay.draws_alone(&self.client.input, self.server.cluster.hosts.renewals()) else {
            return false;
        };
        if self.client.output.len() >= BUFFER_LENGTH && self.client.flush().await.is_err() {
            return false;
        }
        let Ok(segment) = fulfil(&self.server.counters, &round.call).await else { return false };
        self.relay.answer_alone(round, &segment, &mut self.client.input, &mut self.client.output);
        true
    }
}
