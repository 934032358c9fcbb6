//! Unique, rising 64-bit IDs, from counters that move a *segment* at a time.
//!
//! A [`Store`] advances a counter. A [`Distributor`] checks each answer against the counter's *mark*,
//! the highest value ever handed out, which it keeps outside the store. A [`Generator`] hands out single
//! IDs from segments that it fetches ahead. A crash wastes IDs, and never repeats one.
//!
//! ```
//! use std::sync::Arc;
//! use std::sync::atomic::{AtomicI64, Ordering};
//!
//! use lockstep::ids::{BoxFuture, Distributor, Error, Generator, Key, Marks, Step, Store};
//!
//! struct InMemory(AtomicI64);
//!
//! impl Store for InMemory {
//!     fn advance<'a>(&'a self, _: &'a Key, step: i64) -> BoxFuture<'a, Result<i64, Error>> {
//!         Box::pin(async move { Ok(self.0.fetch_add(step, Ordering::SeqCst) + step) })
//!     }
//! }
//!
//! # tokio::runtime::Runtime::new().unwrap().block_on(async {
//! # let folder = tempfile::tempdir()?;
//! let marks = Marks::open(folder.path())?;
//! let orders = Distributor::new(Arc::new(InMemory(0.into())), &marks, Key::new("shop", "order")?);
//! assert_eq!(orders.next_segment(Step::new(10)?).await?, 1..=10);
//! assert_eq!(Generator::new(orders, Step::default()).next().await?, 11);
//! # anyhow::Ok(()) }).unwrap();
//! ```

mod counters;
mod distributor;
mod generator;
mod marks;
mod period;

use std::fmt;

pub(crate) use counters::{Counters, Listing, Settings};
pub use distributor::{Distributor, Store};
pub use futures_util::future::BoxFuture;
pub use generator::Generator;
pub use marks::Marks;
pub(crate) use period::Period;
use serde::{Deserialize, Serialize};

const NAME_LENGTH_MAX: usize = 128;
const STEP_MAX: i64 = 1_000_000_000_000;

/// The IDs that one advance grants.
pub type Segment = std::ops::RangeInclusive<i64>;

/// A counter's namespace and name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key {
    namespace: String,
    name: String,
}

/// How many IDs a segment has: from 1 to 10^12.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step(i64);

/// Why no ID was handed out.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// An argument is wrong.
    #[error("{0}")]
    Invalid(String),
    /// The store has gone back, and the counter is refused until it is repaired.
    #[error(
        "the counter {key} was rolled back to {found}, and IDs up to {mark} have been handed out: run \"lockstep ids repair\" for it"
    )]
    Rollback {
        /// The counter.
        key: Key,
        /// Where it stood.
        found: i64,
        /// The highest ID that it has granted.
        mark: i64,
    },
    /// The counter would pass the largest 64-bit number.
    #[error("the counter {0} has too few IDs left")]
    Overflow(Key),
    /// There is no room for another counter.
    #[error("there are {0} counters already, which is what ids.max_counters allows")]
    TooMany(u32),
    /// The store or the marks cannot be written at present.
    #[error("{0}")]
    Unavailable(String),
}

impl Key {
    /// Both parts have 1 to 128 bytes, are not blank, and hold no control character.
    pub fn new(namespace: &str, name: &str) -> Result<Key, Error> {
        for (what, text) in [("namespace", namespace), ("name", name)] {
            if text.trim().is_empty() || text.len() > NAME_LENGTH_MAX || text.contains(char::is_control) {
                return Err(Error::Invalid(format!(
                    "a counter's {what} must have 1 to {NAME_LENGTH_MAX} bytes, not be blank, and hold no control character"
                )));
            }
        }
        Ok(Key { namespace: namespace.into(), name: name.into() })
    }

    /// Its namespace and its name.
    pub fn parts(&self) -> [&str; 2] {
        [&self.namespace, &self.name]
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

impl Step {
    /// Checks the range.
    pub fn new(count: i64) -> Result<Step, Error> {
        (1..=STEP_MAX)
            .contains(&count)
            .then_some(Step(count))
            .ok_or_else(|| Error::Invalid(format!("a step must be from 1 to {STEP_MAX}, not {count}")))
    }
}

impl Default for Step {
    fn default() -> Step {
        Step(100)
    }
}
