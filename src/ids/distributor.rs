//! The rollback rule: a store that answers with less than the mark plus the step has gone back.

use std::sync::Arc;

use super::marks::{Mark, State};
use super::{BoxFuture, Error, Key, Marks, Segment, Step};

/// Where counters are kept.
pub trait Store: Send + Sync {
    /// Adds `step`, which may be 0, to a counter, and gives the sum once that is durable. A counter
    /// that is not there starts from 0.
    fn advance<'a>(&'a self, key: &'a Key, step: i64) -> BoxFuture<'a, Result<i64, Error>>;
}

/// Grants one counter's segments. All distributors of a counter take turns, so the rule is exact.
#[derive(Clone)]
pub struct Distributor {
    store: Arc<dyn Store>,
    mark: Arc<Mark>,
}

impl Distributor {
    /// For the counter with this key.
    pub fn new(store: Arc<dyn Store>, marks: &Marks, key: Key) -> Distributor {
        Distributor { store, mark: marks.of(key) }
    }

    /// Fails if the counter is refused.
    pub fn check(&self) -> Result<(), Error> {
        let State { highest, rolled_back_to } = self.mark.state();
        rolled_back_to.map_or(Ok(()), |found| Err(Error::Rollback { key: self.mark.key.clone(), found, mark: highest }))
    }

    /// Advances the counter to some M, and grants M-step+1 to M.
    pub async fn next_segment(&self, Step(step): Step) -> Result<Segment, Error> {
        let turn = self.mark.turn.clone().lock_owned().await;
        self.check()?;
        let (last, highest) = (self.store.advance(&self.mark.key, step).await?, self.mark.state().highest);
        let found = last.saturating_sub(step);
        if found >= highest {
            return self
                .mark
                .store(State { highest: last, rolled_back_to: None }, turn)
                .await
                .map(|()| found + 1..=last);
        }
        let rollback = Error::Rollback { key: self.mark.key.clone(), found, mark: highest };
        tracing::error!("{rollback}");
        metrics::counter!("lockstep_id_rollbacks_total").increment(1);
        self.mark.store(State { highest, rolled_back_to: Some(found) }, turn).await.and(Err(rollback))
    }

    /// Moves the counter up to its mark, and lets it grant again. Gives where it stands.
    pub async fn repair(&self) -> Result<i64, Error> {
        let turn = self.mark.turn.clone().lock_owned().await;
        let (mut last, highest) = (self.store.advance(&self.mark.key, 0).await?, self.mark.state().highest);
        if last < highest {
            last = self.store.advance(&self.mark.key, highest.saturating_sub(last)).await?;
        }
        self.mark.store(State { highest, rolled_back_to: None }, turn).await.map(|()| last)
    }
}

#[cfg(test)]
pub(super) mod tests {
    use std::sync::atomic::{AtomicI64, Ordering};

    use super::*;

    #[derive(Default)]
    pub struct InMemory {
        pub value: AtomicI64,
        pub calls: AtomicI64,
    }

    impl Store for InMemory {
        fn advance<'a>(&'a self, key: &'a Key, step: i64) -> BoxFuture<'a, Result<i64, Error>> {
            Box::pin(async move {
                self.calls.fetch_add(1, Ordering::SeqCst);
                let before = self.value.try_update(Ordering::SeqCst, Ordering::SeqCst, |value| value.checked_add(step));
                tokio::task::yield_now().await;
                before.map(|before| before + step).map_err(|_| Error::Overflow(key.clone()))
            })
        }
    }

    pub fn distributor(store: &Arc<InMemory>, folder: &tempfile::TempDir) -> Distributor {
        Distributor::new(store.clone(), &Marks::open(folder.path()).unwrap(), Key::new("shop", "order").unwrap())
    }

    #[tokio::test]
    async fn a_rollback_by_one_is_refused_until_it_is_repaired_even_after_a_restart() {
        let (store, folder) = (Arc::default(), tempfile::tempdir().unwrap());
        let first = distributor(&store, &folder);
        let overlapping =
            futures_util::future::try_join_all([5; 20].map(|step| first.next_segment(Step(step)))).await.unwrap();
        assert!(overlapping.into_iter().flatten().eq(1..=100));

        store.value.store(99, Ordering::SeqCst);
        for _ in 0..3 {
            let refusal = distributor(&store, &folder).next_segment(Step(1000)).await;
            std::assert_matches!(refusal, Err(Error::Rollback { found: 99, mark: 100, .. }));
        }
        store.value.store(7, Ordering::SeqCst);
        assert_eq!(distributor(&store, &folder).repair().await, Ok(100));
        assert_eq!(distributor(&store, &folder).next_segment(Step(2)).await, Ok(101..=102));
    }

    #[tokio::test]
    async fn a_damaged_mark_is_named() {
        let folder = tempfile::tempdir().unwrap();
        distributor(&Arc::default(), &folder).next_segment(Step(1)).await.unwrap();
        let file = std::fs::read_dir(folder.path()).unwrap().next().unwrap().unwrap().path();
        std::fs::File::options().write(true).open(file).unwrap().set_len(30).unwrap();
        assert!(Marks::open(folder.path()).err().unwrap().to_string().contains(".mark is damaged"));
    }
}
