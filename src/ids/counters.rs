//! The cluster's own counters: rows of `lockstep.id_segments`, which move by ordinary replicated commits.

use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::RwLock;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::{BoxFuture, Distributor, Error, Generator, Key, Marks, Period, Segment, Step, Store, period};
use crate::cluster::Cluster;
use crate::node::{self, Row};
use crate::wire::backend::code;

const ADVANCE: &str = "INSERT INTO lockstep.id_segments AS s (namespace, name, last_max_id) VALUES ($1, $2, $3)
    ON CONFLICT (namespace, name) DO UPDATE SET last_max_id = s.last_max_id + $3 RETURNING last_max_id";
/// Gives no row if there is no room for a new one. The groups of a period take none.
const CREATE: &str = "WITH old AS (SELECT * FROM lockstep.id_segments WHERE (namespace, name) = ($1, $2)),
    new AS (INSERT INTO lockstep.id_segments SELECT $1, $2, $3, $3, $4, nullif($5, '')
            WHERE NOT EXISTS (TABLE old) AND (SELECT count(*) FROM lockstep.id_segments WHERE name !~ $7) < $6 RETURNING *)
    SELECT start, step, period FROM (TABLE old UNION ALL TABLE new) counter";
const LIST: &str = "SELECT start, step, period, namespace, name, last_max_id FROM lockstep.id_segments";

pub(crate) struct Counters {
    store: Arc<Table>,
    marks: Marks,
    open: RwLock<FxHashMap<Key, Arc<Counter>>>,
    /// Counters are created one at a time, so that their limit is exact.
    creating: tokio::sync::Mutex<()>,
}

struct Table(Arc<Cluster>);

#[derive(Clone, Copy, Default)]
pub(crate) struct Settings {
    /// The first ID is the one after this.
    pub offset: i64,
    pub step: Step,
    pub period: Option<Period>,
}

struct Counter {
    settings: Settings,
    /// For a grouped counter, the day on which its present group was found.
    day: Option<u64>,
    distributor: Distributor,
    generator: Generator,
}

/// One counter, as the admin port shows it. What only the nodes know is missing if its row is.
#[derive(Default, Serialize, Deserialize, schemars::JsonSchema)]
pub(crate) struct Listing {
    pub namespace: String,
    pub name: String,
    pub last_max_id: Option<i64>,
    pub offset: Option<i64>,
    pub step: Option<i64>,
    pub period: Option<Period>,
    pub mark: i64,
    pub refused: bool,
}

fn unavailable(error: node::Error) -> Error {
    Error::Unavailable(format!("the counters cannot be reached: {error}"))
}

fn settings(row: &Row) -> Result<Settings, Error> {
    Ok(Settings {
        offset: row.parse(0).map_err(unavailable)?,
        step: Step::new(row.parse(1).map_err(unavailable)?)?,
        period: row.parse(2).ok(),
    })
}

impl Store for Table {
    fn advance<'a>(&'a self, key: &'a Key, step: i64) -> BoxFuture<'a, Result<i64, Error>> {
        Box::pin(async move {
            match self.0.write(ADVANCE, &[&key.namespace, &key.name, &step.to_string()]).await {
                Err(error) if error.has_code(code::OUT_OF_RANGE) => Err(Error::Overflow(key.clone())),
                rows => rows
                    .and_then(|rows| rows.first().ok_or(node::Error::Unfit("a counter did not move".into()))?.parse(0))
                    .map_err(unavailable),
            }
        })
    }
}

impl Counters {
    pub async fn open(cluster: Arc<Cluster>) -> anyhow::Result<Arc<Counters>> {
        let folder = cluster.config.data_dir.join("ids");
        let marks = match &cluster.office {
            Some(office) => Marks::share(&folder, office).await?,
            None => Marks::open(&folder)?,
        };
        Ok(Arc::new(Counters {
            store: Arc::new(Table(cluster)),
            marks,
            open: RwLock::default(),
            creating: Default::default(),
        }))
    }

    /// Makes a counter with these settings, unless it exists. Gives those that it has.
    pub async fn create(&self, key: &Key, settings: Settings) -> Result<Settings, Error> {
        if settings.offset < 0 {
            return Err(Error::Invalid(format!("an offset must not be negative, as {} is", settings.offset)));
        }
        if key.name.rsplit_once('@').is_some_and(|(_, group)| Period::of(group).is_some()) {
            return Err(Error::Invalid(format!("a counter's name must not end in @ and a date, as {key} does")));
        }
        // A counter whose row was lost must go on in groups, since those have the marks.
        let period = settings.period.or_else(|| self.marks.after(key, "@").iter().find_map(|group| Period::of(group)));
        self.insert(key, Settings { period, ..settings }, self.store.0.live.load().ids.max_counters.get()).await
    }

    async fn insert(
        &self,
        key: &Key,
        Settings { offset, step, period }: Settings,
        limit: u32,
    ) -> Result<Settings, Error> {
        let _alone = self.creating.lock().await;
        let numbers = [
            offset.to_string(),
            step.0.to_string(),
            period.map(|period| period.to_string()).unwrap_or_default(),
            limit.to_string(),
            period::GROUP_PATTERN.into(),
        ];
        let parameters: Vec<&str> = key.parts().into_iter().chain(numbers.iter().map(String::as_str)).collect();
        settings(
            self.store.0.write(CREATE, &parameters).await.map_err(unavailable)?.first().ok_or(Error::TooMany(limit))?,
        )
    }

    /// The counter that a key means at present, which is created if need be.
    async fn find(&self, key: &Key) -> Result<Arc<Counter>, Error> {
        let is_current = |counter: &Arc<Counter>| counter.day.is_none_or(|day| day == period::day(SystemTime::now()));
        let known = self.open.read().get(key).cloned();
        let settings = match known {
            Some(counter) if is_current(&counter) => return Ok(counter),
            Some(counter) => counter.settings,
            None => Box::pin(self.create(key, Settings::default())).await?,
        };
        let (mut own, day) = (key.clone(), period::day(SystemTime::now()));
        if let Some(period) = settings.period {
            own.name = format!("{}@{}", key.name, period.group(day));
            Box::pin(self.insert(&own, Settings { period: None, ..settings }, u32::MAX)).await?;
        }
        let distributor = Distributor::new(self.store.clone(), &self.marks, own);
        let generator = Generator::new(distributor.clone(), settings.step);
        let mut open = self.open.write();
        let counter = open.get(key).cloned().filter(is_current);
        let counter = counter.unwrap_or_else(|| {
            Arc::new(Counter { settings, day: settings.period.map(|_| day), distributor, generator })
        });
        open.insert(key.clone(), counter.clone());
        Ok(counter)
    }

    pub async fn next_id(&self, key: &Key) -> Result<i64, Error> {
        let counter = self.find(key).await?;
        counter.distributor.check()?;
        match counter.generator.try_next() {
            Some(id) => Ok(id),
            None => Box::pin(counter.generator.next()).await,
        }
    }

    /// With no step, it has the counter's own.
    pub async fn next_segment(&self, key: &Key, step: Option<Step>) -> Result<Segment, Error> {
        let counter = self.find(key).await?;
        counter.distributor.next_segment(step.unwrap_or(counter.settings.step)).await
    }

    /// Moves a counter past its mark. Gives where it stands.
    pub async fn repair(&self, key: Key) -> Result<i64, Error> {
        if !self.marks.states().contains_key(&key) {
            return Err(Error::Invalid(format!(
                "the counter {key} has never granted an ID: \"lockstep ids\" lists those that have"
            )));
        }
        Distributor::new(self.store.clone(), &self.marks, key).repair().await
    }

    /// The counters that a rollback has stopped.
    pub fn refused(&self) -> Vec<Key> {
        self.marks
            .states()
            .into_iter()
            .filter(|(_, state)| state.rolled_back_to.is_some())
            .map(|(key, _)| key)
            .collect()
    }

    /// The highest ID that each counter has handed out, by its namespace and name.
    pub fn issued(&self) -> Vec<([String; 2], i64)> {
        let used = self.marks.states().into_iter().filter(|(_, state)| state.highest > 0);
        used.map(|(key, state)| ([key.namespace, key.name], state.highest)).collect()
    }

    pub async fn list(&self) -> Result<Vec<Listing>, Error> {
        let listing =
            |key: &Key| Listing { namespace: key.namespace.clone(), name: key.name.clone(), ..Listing::default() };
        let mut all: std::collections::BTreeMap<_, _> = (self.marks.states().into_iter())
            .map(|(key, state)| {
                (key.clone(), Listing { mark: state.highest, refused: state.rolled_back_to.is_some(), ..listing(&key) })
            })
            .collect();
        for row in self.store.0.read(LIST).await.map_err(unavailable)? {
            let entry =
                all.entry(Key { namespace: row.text(3).into(), name: row.text(4).into() }).or_insert_with_key(listing);
            (entry.offset, entry.step, entry.period, entry.last_max_id) =
                (row.parse(0).ok(), row.parse(1).ok(), row.parse(2).ok(), row.parse(5).ok());
        }
        Ok(all.into_values().collect())
    }
}
