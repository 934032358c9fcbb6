//! Keeps sequences from going back on the followers.
//!
//! Transactions can commit in another order than they read a sequence in. A reading carries the
//! lead's log position as a stamp, and one with an older stamp than the last is dropped.

use rustc_hash::FxHashMap;

use crate::journal::change::Tuple;
use crate::journal::record::Sequence;
use crate::position::Lsn;
use crate::wire;

/// A row of `lockstep.readings`.
pub struct Reading {
    stamp: Lsn,
    oid: u32,
    is_rising: bool,
    state: Sequence,
}

/// The newest reading of each sequence, by its OID on the lead.
#[derive(Default)]
pub struct Sequences(FxHashMap<u32, (Lsn, i64)>);

impl Reading {
    pub(super) fn from_row(row: &Tuple) -> Option<Reading> {
        let text = |at: usize| wire::utf8(row.get(at)?.text()?).ok();
        Some(Reading {
            stamp: text(0)?.parse().ok()?,
            oid: text(1)?.parse().ok()?,
            state: Sequence { name: text(2)?.into(), value: text(3)?.parse().ok()?, called: text(4)? == "t" },
            is_rising: text(5)? == "t",
        })
    }
}

impl Sequences {
    /// Those of a commit's readings that no earlier commit has overtaken.
    pub fn newest(&mut self, readings: Vec<Reading>) -> Vec<Sequence> {
        let if_newest = |Reading { stamp, oid, is_rising, state }| {
            // Most values are drawn without writing to the log, so equal stamps are common.
            let reading = (stamp, if is_rising { state.value } else { !state.value });
            let newest = self.0.entry(oid).or_insert(reading);
            *newest = reading.max(*newest);
            (*newest == reading).then_some(state)
        };
        readings.into_iter().filter_map(if_newest).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_later_stamp_takes_a_sequence_back() {
        for (is_rising, sign) in [(true, 1), (false, -1)] {
            let mut sequences = Sequences::default();
            let is_kept = |(stamp, value): (u64, i64)| {
                let state = Sequence { name: String::new(), value: sign * value, called: true };
                !sequences.newest(vec![Reading { stamp: Lsn(stamp), oid: 1, is_rising, state }]).is_empty()
            };
            assert_eq!([(5, 20), (5, 10), (4, 30), (5, 21), (6, 1)].map(is_kept), [true, false, false, true, true]);
        }
    }
}
