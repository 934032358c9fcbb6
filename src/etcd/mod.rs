//! What proxies agree on through etcd: which of them serves, and the state that only that one may change.
//!
//! Under the prefix, `proxies/` has a key for each running proxy and one for the serving one, each on
//! its proxy's lease. All other keys are written by compare-and-set, as long as the writer still serves.

mod client;
mod lease;
mod office;

pub use client::Client;
pub use lease::Lease;
pub use office::{Candidate, Card, Office, Roll};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Trying again may help.
    #[error("etcd does not answer: {0}")]
    Unavailable(String),
    #[error("etcd refuses: {0}")]
    Refused(String),
    #[error("etcd's key {key} cannot be read: {cause}")]
    Unreadable { key: String, cause: String },
    #[error("this proxy no longer serves")]
    Deposed,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;
