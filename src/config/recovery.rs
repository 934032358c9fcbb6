//! The `[recovery]` and `[verify]` tables.

use std::collections::BTreeMap;
use std::num::{NonZeroU16, NonZeroU32};
use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;

use super::positive_duration;

/// The `[recovery]` table.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Recovery {
    /// Whether a failed node that replay cannot bring back is mended without being asked.
    pub automatic: bool,
    /// The folder with pg_dump, if it is not in a usual place.
    pub programs: Option<PathBuf>,
    /// How often components are told of a checkpoint.
    #[serde(deserialize_with = "positive_duration")]
    pub checkpoint_interval: Duration,
    /// An image is taken at the first checkpoint at which the newest is this old.
    #[serde(with = "humantime_serde")]
    pub image_interval: Option<Duration>,
    /// How many images are kept.
    pub images_kept: NonZeroU16,
    /// Strategies of the admin's own, and other settings for the built-in ones.
    pub strategies: BTreeMap<String, Strategy>,
    fetch_size: NonZeroU32,
    max_batch_size: NonZeroU32,
    parallel_tables: NonZeroU16,
    rows_per_second: Option<NonZeroU32>,
}

/// One table under `[recovery.strategies]`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Strategy {
    /// Its components, in order.
    pub components: Option<Vec<String>>,
    fetch_size: Option<NonZeroU32>,
    max_batch_size: Option<NonZeroU32>,
    parallel_tables: Option<NonZeroU16>,
    rows_per_second: Option<NonZeroU32>,
}

/// The settings that a strategy runs with.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// How many rows are read from the lead at a time.
    pub fetch_size: NonZeroU32,
    /// How many are written in one transaction.
    pub max_batch_size: NonZeroU32,
    /// How many tables are compared at once.
    pub parallel_tables: NonZeroU16,
    /// How fast rows are scanned, at most.
    pub rows_per_second: Option<NonZeroU32>,
}

/// The `[verify]` table.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Verify {
    /// Whether the nodes are compared in the background.
    pub enabled: bool,
    /// The pause before each pass.
    #[serde(deserialize_with = "positive_duration")]
    pub interval: Duration,
    /// How fast a pass scans rows, at most.
    pub rows_per_second: NonZeroU32,
}

impl Recovery {
    /// The general settings, overridden by a strategy's own.
    pub fn tuning(&self, own: Option<&Strategy>) -> Tuning {
        let own = own.cloned().unwrap_or_default();
        Tuning {
            fetch_size: own.fetch_size.unwrap_or(self.fetch_size),
            max_batch_size: own.max_batch_size.unwrap_or(self.max_batch_size),
            parallel_tables: own.parallel_tables.unwrap_or(self.parallel_tables),
            rows_per_second: own.rows_per_second.or(self.rows_per_second),
        }
    }
}

impl Default for Recovery {
    fn default() -> Self {
        let (two, many) = const { (NonZeroU16::new(2).unwrap(), NonZeroU32::new(10_000).unwrap()) };
        Recovery {
            automatic: true,
            programs: None,
            checkpoint_interval: Duration::from_secs(60),
            image_interval: None,
            images_kept: two,
            strategies: BTreeMap::new(),
            fetch_size: many,
            max_batch_size: many,
            parallel_tables: two,
            rows_per_second: None,
        }
    }
}

impl Default for Verify {
    fn default() -> Self {
        Verify {
            enabled: true,
            interval: Duration::from_secs(3600),
            rows_per_second: const { NonZeroU32::new(200_000).unwrap() },
        }
    }
}
