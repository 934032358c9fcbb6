//! Keeps sequences from going back on the followers.
//!
//! Transactions can commit in another order than they read a sequence in. A reading carries the
//! lead's log position as a stamp, and one with an older stamp than the last is dropped.

use rustc_hash::FxHashMap;

use super::note::SequenceState;
use crate::journal::record::Sequence;
use crate::position::Lsn;

/// The newest reading of each sequence, by its OID on the lead.
#[derive(Default)]
pub struct Sequences(FxHashMap<u32, (Lsn, i64)>);

impl Sequences {
    /// Those of a commit's readings that no earlier commit has overtaken.
    pub fn newest(&mut self, readings: Vec<(Lsn, SequenceState)>) -> Vec<Sequence> {
        let if_newest = |(stamp, SequenceState(id, name, value, called, rising))| {
            // Most values are drawn without writing to the log, so equal stamps are common.
            let reading = (stamp, if rising { value } else { !value });
            let newest = self.0.entry(id).or_insert(reading);
            *newest = reading.max(*newest);
            (*newest == reading).then_some(Sequence { name, value, called })
        };
        readings.into_iter().filter_map(if_newest).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_later_stamp_takes_a_sequence_back() {
        for (rising, sign) in [(true, 1), (false, -1)] {
            let mut sequences = Sequences::default();
            let is_kept = |(stamp, value): (u64, i64)| {
                !sequences
                    .newest(vec![(Lsn(stamp), SequenceState(1, String::new(), sign * value, true, rising))])
                    .is_empty()
            };
            assert_eq!([(5, 20), (5, 10), (4, 30), (5, 21), (6, 1)].map(is_kept), [true, false, false, true, true]);
        }
    }
}
