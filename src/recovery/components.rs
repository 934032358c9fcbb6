//! The built-in components, but for the image.

use std::time::SystemTime;

use anyhow::{bail, ensure};

use super::comparison::{Comparer, Difference, summary};
use super::globals::{Globals, Past};
use super::setbacks::Setbacks;
use super::snapshot::{Cut, Snapshot};
use super::stamp::Stamp;
use super::{BoxFuture, Checkpoint, Component, Job, Result, Service, audit, mend, schema};
use crate::apply::Applier;
use crate::node::{HOME, install};

/// Announces checkpoints in normal service. In a recovery it finds the node's own, which is the
/// position that each of its databases stores.
pub struct Checkpointing;

/// Recognises the commits that a former lead made itself, which must not be applied again, and
/// objects if it has any that the journal lacks.
pub struct Duplicates;

/// Applies the journal from the node's positions on.
pub struct Replay;

/// Compares the node with the lead, and changes what differs.
pub struct Diff;

/// Drops all that the cluster's databases hold on the node.
pub struct Wipe;

/// Admits the node as it is, if it is identical to the lead.
pub struct Admission;

impl Component for Checkpointing {
    fn name(&self) -> &str {
        "checkpointing"
    }

    fn back_up<'a>(&'a self, service: &'a Service) -> BoxFuture<'a, Result> {
        Box::pin(async {
            loop {
                tokio::time::sleep(service.site.config.recovery.checkpoint_interval).await;
                let (index, heads) = service.site.journal.heads();
                service.site.journal.await_flushed(index).await;
                let positions =
                    heads.into_iter().map(|(database, position)| (database, position.to_string())).collect();
                service.announce(&Checkpoint { at: SystemTime::now(), positions }).await;
            }
        })
    }

    fn recover<'a>(&'a self, job: &'a Job) -> BoxFuture<'a, Result> {
        Box::pin(async {
            ensure!(
                job.site.source.knows(&job.node).await?,
                "it is empty, or has no position in this cluster's history to replay from"
            );
            open(job).await.map(drop)
        })
    }
}

async fn open(job: &Job) -> Result<Applier> {
    Ok(Applier::open(&job.node, &job.site.journal, job.site.source.term().0).await?)
}

impl Component for Duplicates {
    fn name(&self) -> &str {
        "duplicates"
    }

    fn recover<'a>(&'a self, job: &'a Job) -> BoxFuture<'a, Result> {
        Box::pin(async {
            let (journal, tenure) = (&job.site.journal, job.site.source.term().1);
            Ok(audit(&job.node, &open(job).await?.stored(), journal, (&tenure, journal.heads().1)).await?)
        })
    }
}

impl Component for Replay {
    fn name(&self) -> &str {
        "replay"
    }

    fn needs_recovery<'a>(&'a self, job: &'a Job) -> BoxFuture<'a, Result<bool>> {
        Box::pin(async {
            let existing = job.node.databases().await?;
            for (database, head) in job.site.journal.heads().1 {
                let read = || crate::node::progress::Progress::read(&job.node, &database);
                if !existing.contains(&database) || read().await?.is_none_or(|progress| progress.position != head) {
                    return Ok(true);
                }
            }
            Ok(false)
        })
    }

    fn recover<'a>(&'a self, job: &'a Job) -> BoxFuture<'a, Result> {
        Box::pin(async {
            let (mut applier, (index, heads)) = (open(job).await?, job.site.journal.heads());
            applier.advance_to(index).await?;
            applier.checkpoint().await?;
            applier.shortfall(&heads).map_or(Ok(()), |shortfall| bail!(shortfall))
        })
    }
}

impl Component for Wipe {
    fn name(&self) -> &str {
        "wipe"
    }

    fn recover<'a>(&'a self, job: &'a Job) -> BoxFuture<'a, Result> {
        Box::pin(wipe(job, job.databases()))
    }
}

pub async fn wipe(job: &Job, databases: Vec<String>) -> Result {
    job.take_over().await?;
    let scope = job.scope(false).await?;
    for database in job.node.databases().await? {
        if databases.contains(&database) {
            install::install(&mut job.connect(&database).await?).await?;
            schema::wipe(job, &database, &scope).await?;
        }
    }
    Ok(())
}

impl Component for Diff {
    fn name(&self) -> &str {
        "diff"
    }

    fn needs_recovery<'a>(&'a self, job: &'a Job) -> BoxFuture<'a, Result<bool>> {
        Box::pin(async { Ok(!survey(job, false).await?.1.is_empty()) })
    }

    fn recover<'a>(&'a self, job: &'a Job) -> BoxFuture<'a, Result> {
        Box::pin(async {
            job.take_over().await?;
            let mut setbacks = Setbacks::default();
            while let Err(error) = synchronize(job).await {
                setbacks.bear(error).await?;
            }
            job.release().await
        })
    }
}

async fn synchronize(job: &Job) -> Result {
    let (cut, scope) = (Cut::take(&job.site).await?, job.scope(false).await?);
    let globals = Globals::read(&mut cut.0[HOME].connect().await?, &scope.databases).await?;
    globals.put_databases(job, &Past::read(job).await?).await?;
    globals.put_states(job).await?;
    let (floor, mut stamps) = (cut.floor(), Vec::new());
    for (database, source) in cut.0 {
        schema::mend(job, &source, &scope).await?;
        let stamp = Stamp::read(&job.site, &source).await?;
        stamp.put(job, &database, floor).await?;
        stamps.push((database, stamp));
    }
    globals.remove_other_roles(job).await?;
    mend::rows(job).await?;
    for (database, stamp) in stamps {
        stamp.refresh_views(job, &database).await?;
    }
    Ok(())
}

/// Compares the node, as it is, with one cut of the lead.
async fn survey(job: &Job, is_admission: bool) -> Result<(Cut, Vec<Difference>)> {
    let mut setbacks = Setbacks::default();
    loop {
        let attempt = async {
            let (cut, existing, mut found) = (Cut::take(&job.site).await?, job.node.databases().await?, Vec::new());
            let comparer = Comparer {
                site: &job.site,
                scope: job.scope(is_admission).await?,
                tuning: job.tuning(),
                is_background: false,
            };
            job.tally().restart();
            let progress = |report, bytes_read| super::rounds::Handler::done(job, report, bytes_read);
            for (database, source) in cut.0.iter().filter(|(database, _)| existing.contains(database)) {
                found.extend(comparer.once([source, &Snapshot::of(&job.node, database).await?], &progress).await?);
            }
            let others = found.iter().filter(|difference| difference.table.is_none());
            others.for_each(|difference| job.tally().note(&difference.database, &difference.what));
            Ok((cut, found))
        };
        match attempt.await {
            Err(error) => setbacks.bear(error).await?,
            outcome => return outcome,
        }
    }
}

impl Component for Admission {
    fn name(&self) -> &str {
        "admission"
    }

    fn needs_recovery<'a>(&'a self, job: &'a Job) -> BoxFuture<'a, Result<bool>> {
        Box::pin(async { Ok(!survey(job, true).await?.1.is_empty()) })
    }

    fn recover<'a>(&'a self, job: &'a Job) -> BoxFuture<'a, Result> {
        Box::pin(async {
            let (cut, mut differences) = survey(job, true).await?;
            differences.sort_by_key(|difference| difference.database != HOME);
            ensure!(
                differences.is_empty(),
                "it differs from node {} {}",
                cut.0[HOME].node.name(),
                summary(&differences)
            );
            job.mark().await?;
            // A client's key opens a node only if the role's salt is the same there.
            Globals::read(&mut cut.0[HOME].connect().await?, &job.databases()).await?.put_states(job).await?;
            for (database, source) in &cut.0 {
                install::install(&mut job.connect(database).await?).await?;
                Stamp::read(&job.site, source).await?.put(job, database, cut.floor()).await?;
            }
            job.release().await
        })
    }
}
