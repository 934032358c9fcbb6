//! Cuts a table whose key is one dense integer into equal ranges of that key.

use futures_util::future::try_join;

use super::Result;
use super::table::Table;
use crate::node::Connection;

/// A smaller table is scanned faster than its bounds are asked for.
const ROWS_MIN: u64 = 1000;
/// The keys may span this many times the number of rows.
const SPREAD_MAX: u64 = 8;

pub struct Ranges {
    column: String,
    first: i64,
    /// Each range has two to this power of keys, and there are two to that power of ranges.
    width_bits: u32,
    count_bits: u32,
}

impl Ranges {
    /// `count` ranges, which is a power of two, that hold every row of both sides.
    pub async fn of(
        [ours, theirs]: [&mut Connection; 2],
        table: &Table,
        size: u64,
        count: u64,
    ) -> Result<Option<Ranges>> {
        let Some(column) = table.integer_key().filter(|_| size >= ROWS_MIN) else { return Ok(None) };
        let sql = format!("SELECT min({column}), max({column}) FROM ONLY {}", table.name);
        let (ours, theirs) = try_join(ours.row(&sql, &[]), theirs.row(&sql, &[])).await?;
        let bounds = [ours, theirs].map(|row| [0, 1].map(|at| row.parse::<i64>(at).ok()));
        let [[Some(first), Some(last)], [Some(other_first), Some(other_last)]] = bounds else { return Ok(None) };
        let (first, last) = (first.min(other_first), last.max(other_last));
        let span = last.abs_diff(first);
        // The end of the last range must be a number too, and every key must fit in 32 bits.
        let is_fit = span < (SPREAD_MAX * size).min(1 << 31) && last < i64::MAX - (1 << 32) && first > i64::MIN;
        Ok(is_fit.then(|| Ranges {
            column,
            first,
            width_bits: (span / count + 1).next_power_of_two().ilog2(),
            count_bits: count.ilog2(),
        }))
    }

    fn offset(&self) -> String {
        format!("({}::bigint - ({}))", self.column, self.first)
    }

    /// The number of a row's range.
    pub fn bucket(&self) -> String {
        format!("(({} >> {}) & {})", self.offset(), self.width_bits, (1u64 << self.count_bits) - 1)
    }

    /// A number for each key, with its range in the low bits.
    pub fn key(&self) -> String {
        format!(
            "((({} & {}) << {}) | {})",
            self.offset(),
            (1u64 << self.width_bits) - 1,
            self.count_bits,
            self.bucket()
        )
    }

    /// Holds for the rows in one range, and can use the key's index.
    pub fn condition(&self, bucket: &str) -> String {
        let Ranges { column, first, width_bits, .. } = self;
        format!(
            "{column} >= ({first}) + ({bucket} << {width_bits}) AND {column} < ({first}) + (({bucket} + 1) << {width_bits})"
        )
    }
}
