//! Single IDs, at the cost of one atomic addition, from a chain of segments that is fetched ahead.
//!
//! The chain is refilled when half of it is used. It doubles if that half lasted less than
//! [`LEAD_TIME`], and shrinks if it lasted much longer. So it soon covers a failover at any rate.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::{Distributor, Error, STEP_MAX, Segment, Step};

const LEAD_TIME: Duration = Duration::from_secs(10);
/// The chain is looked after this many times while it is used up.
const PIECES: i64 = 16;

/// Hands out one counter's IDs, in rising order. It needs a tokio runtime.
#[derive(Clone)]
pub struct Generator(Arc<Shared>);

struct Shared {
    next: AtomicU64,
    /// The last ID of the piece in use.
    limit: AtomicU64,
    chain: Mutex<Chain>,
    refilled: Notify,
    distributor: Distributor,
    step: Step,
}

struct Chain {
    segments: VecDeque<Segment>,
    /// How many steps a refill fetches.
    length: i64,
    is_refilling: bool,
    refilled_at: Option<Instant>,
    failure: Option<Error>,
}

impl Generator {
    /// It fetches whole multiples of `step`.
    pub fn new(distributor: Distributor, step: Step) -> Generator {
        let chain =
            Chain { segments: VecDeque::new(), length: 1, is_refilling: false, refilled_at: None, failure: None };
        Generator(Arc::new(Shared {
            next: AtomicU64::new(1),
            limit: AtomicU64::new(0),
            chain: Mutex::new(chain),
            refilled: Notify::new(),
            distributor,
            step,
        }))
    }

    /// The next ID, unless that needs the store.
    #[inline]
    pub fn try_next(&self) -> Option<i64> {
        self.0.draw().or_else(|| self.next_piece())
    }

    /// The next ID. It waits only if the chain has run out.
    pub async fn next(&self) -> Result<i64, Error> {
        loop {
            let refilled = self.0.refilled.notified();
            if let Some(id) = self.try_next() {
                return Ok(id);
            }
            refilled.await;
            if let Some(failure) = self.0.chain.lock().failure.clone() {
                return Err(failure);
            }
        }
    }

    #[cold]
    fn next_piece(&self) -> Option<i64> {
        let (shared, mut chain) = (&self.0, self.0.chain.lock());
        if let Some(id) = shared.draw() {
            return Some(id);
        }
        let full = chain.length * shared.step.0;
        let piece = chain.segments.pop_front().map(|segment| {
            let (first, last) = segment.into_inner();
            let end = last.min(first.saturating_add(full / PIECES));
            if end < last {
                chain.segments.push_front(end + 1..=last);
            }
            // In this order, and with the limit read first, no draw pairs an old number with the new limit.
            shared.next.store(first.cast_unsigned() + 1, Ordering::SeqCst);
            shared.limit.store(end.cast_unsigned(), Ordering::SeqCst);
            first
        });
        let left: i64 = chain.segments.iter().map(|segment| segment.end() - segment.start() + 1).sum();
        if left <= full / 2 && !std::mem::replace(&mut chain.is_refilling, true) {
            chain.length =
                next_length(chain.length, chain.refilled_at.map(|at| at.elapsed())).min(STEP_MAX / shared.step.0);
            tokio::spawn(shared.clone().refill(chain.length));
        }
        piece
    }
}

fn next_length(length: i64, lasted: Option<Duration>) -> i64 {
    match lasted {
        Some(lasted) if lasted < LEAD_TIME => 2 * length,
        Some(lasted) => length.min((4.0 * length as f64 * LEAD_TIME.div_duration_f64(lasted)) as i64).max(1),
        None => length,
    }
}

impl Shared {
    #[inline]
    fn draw(&self) -> Option<i64> {
        let limit = self.limit.load(Ordering::Acquire);
        let id = self.next.fetch_add(1, Ordering::AcqRel);
        (id <= limit).then_some(id.cast_signed())
    }

    async fn refill(self: Arc<Self>, length: i64) {
        let fetched = match self.distributor.next_segment(Step(length * self.step.0)).await {
            Err(Error::Overflow(_)) if length > 1 => self.distributor.next_segment(self.step).await,
            fetched => fetched,
        };
        let mut chain = self.chain.lock();
        chain.refilled_at = fetched.is_ok().then(Instant::now);
        (chain.is_refilling, chain.failure) = (false, fetched.clone().err());
        chain.segments.extend(fetched);
        self.refilled.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use super::super::distributor::tests::{InMemory, distributor};
    use super::*;

    #[test]
    fn the_chain_grows_with_demand_and_shrinks_when_idle() {
        let after = |seconds| next_length(64, Some(Duration::from_secs(seconds)));
        assert_eq!([1, 20, 80, 86_400].map(after), [128, 64, 32, 1]);
    }

    #[tokio::test(flavor = "multi_thread", worker_threads = 4)]
    async fn concurrent_callers_get_rising_ids_that_nobody_else_has() {
        let (store, folder) = (Arc::<InMemory>::default(), tempfile::tempdir().unwrap());
        let counter = distributor(&store, &folder);
        let generators = [(); 2].map(|()| Generator::new(counter.clone(), Step(3)));
        let draw = async |generator: Generator| {
            let mut ids = Vec::new();
            for _ in 0..50_000 {
                ids.push(generator.next().await.unwrap());
            }
            ids
        };
        let callers = generators.iter().cycle().take(6).map(|generator| tokio::spawn(draw(generator.clone())));
        let drawn = futures_util::future::try_join_all(callers).await.unwrap();
        assert!(drawn.iter().all(|ids| ids.is_sorted()));
        assert_eq!(drawn.concat().into_iter().collect::<std::collections::HashSet<_>>().len(), 300_000);
        assert!(store.calls.load(Ordering::SeqCst) < 100);
    }

    #[tokio::test]
    async fn the_last_ids_are_handed_out_before_an_overflow() {
        let (store, folder) = (Arc::<InMemory>::default(), tempfile::tempdir().unwrap());
        store.value.store(i64::MAX - 4, Ordering::SeqCst);
        let generator = Generator::new(distributor(&store, &folder), Step(1));
        for id in i64::MAX - 3..=i64::MAX {
            assert_eq!(generator.next().await, Ok(id));
        }
        std::assert_matches!(generator.next().await, Err(Error::Overflow(_)));
    }
}
