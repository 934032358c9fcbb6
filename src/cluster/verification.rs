//! Compares the active followers with the lead while commits go on.
//!
//! For each pair of snapshots, the follower's applier is held for a few milliseconds: until the lead's
//! snapshot has a position, and again at that position until the follower has its own.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures_util::future::try_join;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::Cluster;
use super::commands::CommandError;
use super::hosts::Host;
use super::members::{Seal, State};
use crate::config::Tuning;
use crate::node::fingerprint::Scope;
use crate::recovery::{self, Comparer, Difference, Result, Snapshot};

/// Commits wait for a held follower this long at most.
const HOLD_TIME_MAX: Duration = Duration::from_millis(400);

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
pub struct Verdict {
    pub identical: bool,
    /// The followers that were compared with the lead.
    pub nodes: Vec<String>,
    pub differences: Vec<Difference>,
}

impl Cluster {
    pub async fn verify(&self) -> Result<Verdict, CommandError> {
        self.require_lead().await?;
        let verdict = self.compare(self.config.recovery.tuning(None), false).await;
        verdict.map_err(|error| CommandError::Conflict(format!("the nodes cannot be compared now: {error:#}")))
    }

    async fn compare(&self, tuning: Tuning, is_background: bool) -> Result<Verdict> {
        let (lead, members) = (self.current_lead().context("no node leads")?, self.roster.current());
        let followers =
            members.nodes.iter().filter(|member| member.state == State::Active && member.name() != lead.node.name());
        let databases = self.databases();
        let (mut nodes, mut differences) = (Vec::new(), Vec::new());
        for attendance in followers.filter_map(|member| self.roster.attendance(member.name())).collect::<Vec<_>>() {
            let (host, name) = (&attendance.host, attendance.node.name());
            let scope = Scope {
                is_same_version: host.major_version == lead.host.major_version,
                databases: databases.clone(),
                is_admission: false,
            };
            let comparer = Comparer { site: &self.site, scope, tuning, is_background };
            for database in &databases {
                let pair = || Box::pin(self.pair(host, database)) as recovery::BoxFuture<'_, _>;
                let found = host
                    .pool
                    .closed
                    .run_until_cancelled(lead.loss().run_until_cancelled(comparer.under_load(&pair)))
                    .await;
                match found.flatten().with_context(|| format!("node {name} or the lead has gone out of service"))? {
                    Err(_) if !self.commits.journal.heads().1.contains_key(database) => {}
                    found => differences.extend(found?),
                }
            }
            nodes.push(name.into());
        }
        metrics::gauge!("lockstep_verify_differences").set(differences.len() as f64);
        metrics::counter!("lockstep_verify_passes_total").increment(1);
        Ok(Verdict { identical: differences.is_empty(), nodes, differences })
    }

    /// Snapshots of the lead and of a follower, at one position.
    async fn pair(&self, follower: &Arc<Host>, database: &str) -> Result<[Snapshot; 2]> {
        let lead = self.current_lead().context("no node leads")?;
        let (mut ours, mut theirs) =
            try_join(Snapshot::prepare(&lead.node, database), Snapshot::prepare(&follower.pool.node, database)).await?;
        let lease = lead.lease(database).await?;
        follower.await_applied(lease.fence().await?.index).await;

        let hold = follower.leash.hold().await;
        let take = async {
            lead.locate(&lease, &mut ours).await?;
            hold.allow(ours.index);
            follower.await_applied(ours.index).await;
            theirs.take().await
        };
        timeout(HOLD_TIME_MAX, take).await.context("the follower is too busy to be held")??;
        drop(hold);
        ensure!(theirs.stored_position().await? == ours.position, "the follower did not stop at the lead's position");
        Ok([ours, theirs])
    }

    /// Compares the nodes now and then, slowly, and takes a follower that has drifted out for repair.
    pub(super) async fn verify_forever(&self) -> anyhow::Error {
        let settings = self.config.verify;
        let tuning = Tuning {
            parallel_tables: std::num::NonZeroU16::MIN,
            rows_per_second: Some(settings.rows_per_second),
            ..self.config.recovery.tuning(None)
        };
        loop {
            sleep(settings.interval).await;
            match self.compare(tuning, true).await {
                Ok(verdict) => self.act_on(verdict).await,
                Err(error) => tracing::info!("the comparison of the nodes is put off: {error:#}"),
            }
        }
    }

    async fn act_on(&self, Verdict { nodes, mut differences, .. }: Verdict) {
        // A view that was restored from a dump can print differently for good.
        differences.retain(|difference| {
            !["view ", "materialized view ", "rule "].iter().any(|kind| difference.what.starts_with(kind))
        });
        let sharers = |one: &Difference| {
            differences.iter().filter(|other| (&other.database, &other.what) == (&one.database, &one.what)).count()
        };
        let (shared, own): (Vec<_>, Vec<_>) =
            differences.iter().cloned().partition(|one| nodes.len() > 1 && sharers(one) == nodes.len());
        if !shared.is_empty() {
            let summary = recovery::summary(&shared);
            self.history.record(super::history::Kind::Drift, None, format!("every follower differs from the lead {summary}. The lead may be the one that is wrong: run \"lockstep verify\""));
            return;
        }
        let Some(name) = own.first().map(|difference| difference.node.clone()) else { return };
        let reason = format!(
            "it has drifted from the lead {}",
            recovery::summary(&own.into_iter().filter(|one| one.node == name).collect::<Vec<_>>())
        );
        let take_out = |members: &mut super::members::Members| {
            (members.lead != name).then(|| {
                members.fail(&name, &reason);
                members.set_seal(&name, Some(Seal::Drifted));
            })
        };
        if self.roster.change(take_out).await.is_some() {
            self.fail_attendance(&name, &reason);
        }
    }
}
