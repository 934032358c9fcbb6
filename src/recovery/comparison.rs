//! Says how two snapshots of a database differ, and changes nothing.

use std::collections::BTreeSet;

use futures_util::future::try_join;
use itertools::Itertools;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::difference::{Delta, Side};
use super::rounds::{Handler, Round};
use super::setbacks::{Disturbed, Setbacks};
use super::snapshot::{Snapshot, has_record};
use super::table::Table;
use super::{BoxFuture, Result, Site, TableReport};
use crate::config::Tuning;
use crate::journal::record::Record;
use crate::node::fingerprint::{Fingerprint, Scope};
use crate::wire::copy_text;

/// A table's difference names this many keys at most.
const KEYS_SHOWN: usize = 10;
const KEY_LENGTH_MAX: usize = 200;

/// One thing that a node has otherwise than the lead.
#[derive(Clone, Debug, Default, Serialize, Deserialize, schemars::JsonSchema)]
pub(crate) struct Difference {
    pub node: String,
    pub database: String,
    /// Such as "index public.i", or "the rows of public.t".
    pub what: String,
    /// For rows: the table, and how many are missing, changed and extra.
    pub table: Option<String>,
    pub missing: u64,
    pub changed: u64,
    pub extra: u64,
    pub keys: Vec<String>,
}

/// Gives a snapshot of the lead and one of the other node, at one position if they are to be equal.
pub(crate) type Pair<'a> = dyn Fn() -> BoxFuture<'a, Result<[Snapshot; 2]>> + Send + Sync + 'a;

pub(crate) struct Comparer<'a> {
    pub site: &'a Site,
    pub scope: Scope,
    pub tuning: Tuning,
    pub is_background: bool,
}

/// Collects the differences in rows.
struct Findings<'a> {
    node: &'a str,
    found: Mutex<Vec<Difference>>,
    progress: &'a (dyn Fn(TableReport, u64) + Sync),
}

impl Handler for Findings<'_> {
    type Tools = ();

    async fn handle(&self, (): &mut (), [source, target]: [&mut Side<'_>; 2], table: &Table, delta: Delta) -> Result {
        let (missing, surplus) =
            try_join(source.sample(table, delta.missing, KEYS_SHOWN), target.sample(table, delta.surplus, KEYS_SHOWN))
                .await?;
        let key = |line: &bytes::Bytes| {
            let parts =
                table.columns.iter().zip(copy_text::fields(line)).filter(|(column, _)| table.identifies(column));
            let (names, values): (Vec<_>, Vec<_>) =
                parts.map(|(column, value)| (column.name.as_str(), String::from_utf8_lossy(value))).unzip();
            format!("({})=({:.KEY_LENGTH_MAX$})", names.join(", "), values.join(", "))
        };
        let (absent, extra, changed) = delta.counts;
        self.found.lock().push(Difference {
            node: self.node.into(),
            database: source.database().into(),
            what: format!("the rows of {}", table.name),
            table: Some(table.name.clone()),
            missing: absent - changed,
            changed,
            extra: extra - changed,
            keys: missing.iter().interleave(&surplus).map(key).unique().take(KEYS_SHOWN).collect(),
        });
        Ok(())
    }

    fn done(&self, report: TableReport, bytes_read: u64) {
        (self.progress)(report, bytes_read);
    }
}

impl Comparer<'_> {
    async fn schemas(&self, [source, target]: [&Snapshot; 2]) -> Result<Vec<Difference>> {
        let read = async |snapshot: &Snapshot| {
            anyhow::Ok(Fingerprint::read(&mut snapshot.connect().await?, &self.scope).await?)
        };
        let (wanted, found) = try_join(read(source), read(target)).await?;
        let difference = |what: &str| Difference {
            node: target.node.name().into(),
            database: target.database.clone(),
            what: what.into(),
            ..Difference::default()
        };
        Ok(wanted.differences(&found).map(difference).collect())
    }

    /// Compares everything under one pair of snapshots.
    pub(super) async fn once(
        &self,
        snapshots: [&Snapshot; 2],
        progress: &(dyn Fn(TableReport, u64) + Sync),
    ) -> Result<Vec<Difference>> {
        let findings =
            Findings { node: snapshots[1].node.name(), found: Mutex::new(self.schemas(snapshots).await?), progress };
        let round = Round { is_last: true, ..Round::open(snapshots, self.tuning).await? };
        let (finished, outcome) = round.run(|_| true, &findings).await;
        outcome?;
        anyhow::ensure!(finished.len() == round.comparable().count(), Disturbed("a table's definition".into()));
        Ok(findings.found.into_inner())
    }

    /// Compares a database in which commits go on. Only what differs under two pairs of snapshots counts,
    /// since DDL can change how the server prints what an older snapshot holds.
    pub async fn under_load(&self, pair: &Pair<'_>) -> Result<Vec<Difference>> {
        let mut found = Vec::new();
        for suspects in [None, Some(())] {
            let first = std::mem::take(&mut found);
            if suspects.is_none() || first.iter().any(|difference: &Difference| difference.table.is_none()) {
                found = self.settled_schemas(pair).await?;
            }
            let tables = suspects.map(|()| first.iter().filter_map(|difference| difference.table.clone()).collect());
            found.extend(self.rows(pair, tables).await?);
            found
                .retain(|difference| suspects.is_none() || first.iter().any(|earlier| earlier.what == difference.what));
        }
        Ok(found)
    }

    async fn settled_schemas(&self, pair: &Pair<'_>) -> Result<Vec<Difference>> {
        let mut setbacks = Setbacks::default();
        loop {
            let attempt = async {
                let (before, snapshots) = (self.site.journal.last(), pair().await?);
                let found = self.schemas(snapshots.each_ref()).await?;
                if !found.is_empty() {
                    // Roles change in any database's history, so one position does not pin them.
                    anyhow::ensure!(
                        !has_record(self.site, before, Record::changes_access).await?,
                        Disturbed("roles".into())
                    );
                    snapshots[0].require_same_schema(self.site).await?;
                }
                Ok(found)
            };
            match attempt.await {
                Err(error) => setbacks.bear(error).await?,
                found => return found,
            }
        }
    }

    /// Compares the rows of these tables, or of all.
    async fn rows(&self, pair: &Pair<'_>, mut left: Option<BTreeSet<String>>) -> Result<Vec<Difference>> {
        let (mut setbacks, mut found) = (Setbacks::default(), Vec::new());
        while left.as_ref().is_none_or(|left| !left.is_empty()) {
            let attempt = async {
                let snapshots = pair().await?;
                let round = Round {
                    is_background: self.is_background,
                    ..Round::open(snapshots.each_ref(), self.tuning).await?
                };
                let wanted: BTreeSet<String> = round
                    .comparable()
                    .filter(|name| left.as_ref().is_none_or(|left| left.contains(*name)))
                    .cloned()
                    .collect();
                let findings =
                    Findings { node: snapshots[1].node.name(), found: Mutex::default(), progress: &|_, _| {} };
                let (finished, outcome) = round.run(|name| wanted.contains(name), &findings).await;
                found.extend(findings.found.into_inner());
                anyhow::Ok((&wanted - &finished, finished, outcome))
            };
            match attempt.await {
                Ok((rest, ..)) if rest.is_empty() => break,
                Ok((rest, finished, outcome)) => {
                    left = Some(rest);
                    setbacks.after(&finished, outcome).await?;
                }
                Err(error) => setbacks.bear(error).await?,
            }
        }
        Ok(found)
    }
}

/// A few differences, in words for an operator. Keys are data, and stay out.
pub(crate) fn summary(differences: &[Difference]) -> String {
    const SHOWN: usize = 3;
    let Some(first) = differences.first() else { return String::new() };
    let shown: Vec<_> = differences
        .iter()
        .filter(|other| other.database == first.database)
        .take(SHOWN)
        .map(|other| other.what.as_str())
        .collect();
    let rest = match differences.len() - shown.len() {
        0 => String::new(),
        more => format!(" and {more} more"),
    };
    format!("in database \"{}\": {}{rest}", first.database, shown.join(", "))
}
