//! What a client can have the proxy keep for it. Past a limit the lead raises the error, so that the
//! transaction fails as with any other.

use bytes::BytesMut;

use super::ticket::failing_statement;
use super::{Own, Relay};
use crate::sql::statement::Failure;
use crate::wire::backend::code;

/// A session's named statements may take this much together, each with [`STATEMENT_OVERHEAD`].
pub const PREPARED_SIZE_MAX: usize = 256 * 1024 * 1024;
pub const STATEMENT_OVERHEAD: usize = 2048;
pub const PORTALS_MAX: usize = 100_000;

pub fn excess(what: &str, hint: &str) -> Failure {
    [code::PROGRAM_LIMIT.into(), format!("Lockstep allows no more than {what}"), hint.into()]
}

impl Relay {
    /// Fails the round in place of a named Parse, if there is no room for that. Says whether it has.
    pub(super) fn refuses_statement(&mut self, length: usize, out: &mut BytesMut) -> bool {
        let refusal = (!self.memory.has_room_for_statement(length)).then(|| {
            excess(
                &format!("{} MiB of prepared statements in a session", PREPARED_SIZE_MAX >> 20),
                "Close those that are no longer used.",
            )
        });
        self.fail_round(refusal, out)
    }

    /// The same for a Bind.
    pub(super) fn refuses_portal(&mut self, out: &mut BytesMut) -> bool {
        let refusal = (self.memory.portal_count() >= PORTALS_MAX).then(|| {
            excess(&format!("{PORTALS_MAX} portals in a transaction"), "Close those that are no longer used.")
        });
        self.fail_round(refusal, out)
    }

    fn fail_round(&mut self, refusal: Option<Failure>, out: &mut BytesMut) -> bool {
        refusal.map(|refusal| self.run_own(&failing_statement(&refusal), Own::Statement, out)).is_some()
    }
}
