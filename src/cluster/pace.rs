//! Decides when the commits that have come in make a batch.
//!
//! A batch costs a flush and a transaction on every node, whatever its size. When many clients are
//! committing, waiting a moment for more of them costs less than that. A lone client never waits.

use std::time::Duration;

use tokio::time::Instant;

/// A commit is kept back no longer than this.
const DELAY_MAX: Duration = Duration::from_millis(5);
/// Commits that are further apart than this are not gathered.
const GAP_MAX: Duration = Duration::from_millis(1);
/// A batch is large enough with this percentage of the open transactions.
const SHARE: usize = 40;

pub struct Pace {
    waiting: usize,
    first: Instant,
    last: Instant,
    /// The usual time between two commits of late.
    gap: Duration,
}

impl Pace {
    pub fn new(now: Instant) -> Pace {
        Pace { waiting: 0, first: now, last: now, gap: 2 * GAP_MAX }
    }

    pub fn add(&mut self, now: Instant) {
        self.gap = (7 * self.gap + (now - self.last).min(4 * GAP_MAX)) / 8;
        self.first = if self.waiting == 0 { now } else { self.first };
        (self.waiting, self.last) = (self.waiting + 1, now);
    }

    /// When the waiting commits must go, if there are any.
    pub fn deadline(&self) -> Option<Instant> {
        (self.waiting > 0).then_some(self.first + DELAY_MAX)
    }

    /// Says whether the waiting commits go now, and if so forgets them.
    pub fn take(&mut self, open_transactions: usize, now: Instant) -> bool {
        let is_due = self.deadline().is_some_and(|deadline| {
            now >= deadline || self.gap > GAP_MAX || self.waiting * 100 >= open_transactions * SHARE
        });
        if is_due {
            self.waiting = 0;
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Adds commits at even gaps, and counts the batches that they make.
    fn batches(gap: Duration, open_transactions: usize) -> usize {
        let start = Instant::now();
        let mut pace = Pace::new(start);
        let goes = |number: &u32| {
            pace.add(start + gap * *number);
            pace.take(open_transactions, start + gap * *number)
        };
        (0..1000).filter(goes).count()
    }

    #[test]
    fn only_a_crowd_that_commits_often_is_gathered() {
        assert_eq!(batches(Duration::from_micros(100), 1), 1000);
        assert_eq!(batches(Duration::from_millis(5), 100), 1000);
        assert!(batches(Duration::from_micros(100), 30) < 120);
        assert!(batches(Duration::from_micros(500), 10_000) > 80);
    }
}
