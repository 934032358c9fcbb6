//! The journal's newest records, in memory for the readers that keep up.
//!
//! They are bounded by age as well as by size. Under a light load they would otherwise pile up for
//! hours, scattered over memory that repairs and snapshots have freed.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::record::Record;
use crate::position::Index;

const SIZE_MAX: usize = 8 * 1024 * 1024;
const AGE_MAX: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Recent {
    records: VecDeque<(Instant, Arc<Record>)>,
    size: usize,
}

impl Recent {
    /// Adds the record that follows the newest.
    pub fn push(&mut self, record: Arc<Record>, now: Instant) {
        self.size += record.size();
        self.records.push_back((now, record));
        while let Some((_, oldest)) =
            self.records.pop_front_if(|(added, _)| self.size > SIZE_MAX || now - *added > AGE_MAX)
        {
            self.size -= oldest.size();
        }
    }

    /// The newest `count` records, the oldest first, if they are all here.
    pub fn newest(&self, count: Index) -> Option<impl Iterator<Item = &Arc<Record>>> {
        let skipped = self.records.len().checked_sub(count as usize)?;
        Some(self.records.range(skipped..).map(|(_, record)| record))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::journal::record::{Operation, Step};

    fn held(recent: &Recent) -> Vec<Index> {
        let all = recent.newest(recent.records.len() as Index).unwrap();
        all.map(|record| record.index).collect()
    }

    #[test]
    fn under_a_light_load_only_the_last_few_seconds_stay() {
        let (mut recent, start) = (Recent::default(), Instant::now());
        for index in 1..=100 {
            recent.push(Arc::new(Record { index, ..Record::default() }), start + Duration::from_secs(2 * index));
        }
        assert_eq!(held(&recent), [98, 99, 100]);
        assert!(recent.newest(4).is_none());
    }

    #[test]
    fn every_text_of_an_operation_counts_towards_the_size() {
        let text = "x".repeat(SIZE_MAX / 3);
        for operation in [
            Operation { definition: text.clone(), ..Operation::default() },
            Operation { steps: vec![Step::Superuser(text.clone())], ..Operation::default() },
            Operation { settings: [("search_path".into(), text)].into(), ..Operation::default() },
        ] {
            let (mut recent, now) = (Recent::default(), Instant::now());
            for index in 1..=5 {
                recent.push(Arc::new(Record { index, operations: vec![operation.clone()], ..Record::default() }), now);
            }
            assert_eq!(held(&recent), [4, 5]);
        }
    }
}
