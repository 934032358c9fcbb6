//! Images: dumps of all databases at known positions, from which a node or another server is rebuilt.
//!
//! An image is a folder under `images`, with one plain pg_dump for each database and a manifest that
//! holds the roles, the positions and each dump's checksum. It gets its name only once it is whole.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io::Read;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::SystemTime;

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::globals::{Globals, Past};
use super::setbacks::Setbacks;
use super::snapshot::Cut;
use super::stamp::Stamp;
use super::{BoxFuture, Checkpoint, Component, Job, Provenance, Result, Service, Site, components, dump, provenance};
use crate::apply::Applier;
use crate::journal::record::Verb;
use crate::journal::{self, Cursor, block};
use crate::node::{HOME, install};
use crate::position::{Index, Position};

const MAGIC: &[u8; 8] = b"LSTPIMAG";
const MANIFEST: &str = "manifest";
const DRAFT: &str = "draft";
const RAISE_COUNTER: &str = "INSERT INTO lockstep.id_segments AS s (namespace, name, last_max_id) VALUES ($1, $2, $3)
    ON CONFLICT (namespace, name) DO UPDATE SET last_max_id = greatest(s.last_max_id, $3)";

/// Takes an image at a checkpoint when one is due. In a recovery it makes the node what the newest one holds.
pub struct Image;

/// The images in a data folder.
pub(crate) struct Images<'a>(pub &'a Site);

/// The moment as of which a server is rebuilt.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Until {
    Time(SystemTime),
    Position(Position),
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    journal: String,
    /// Every dump holds the journal's records up to the first, and none holds any after the second.
    span: (Index, Index),
    /// No dump holds a commit after this.
    taken: SystemTime,
    globals: Globals,
    /// The dumps are numbered in this order. Each has its checksum here.
    databases: BTreeMap<String, (Stamp, u32)>,
}

impl FromStr for Until {
    type Err = String;

    fn from_str(text: &str) -> Result<Until, String> {
        let time = || {
            text.parse::<jiff::Timestamp>()
                .map(|time| Until::Time(SystemTime::UNIX_EPOCH + time.as_duration().unsigned_abs()))
        };
        text.parse().map(Until::Position).or_else(|_| time()).map_err(|_| {
            format!("\"{text}\" is neither a time with its zone, such as 2030-01-31T12:00:00Z, nor a position, such as 3-0/16B3748")
        })
    }
}

impl Component for Image {
    fn name(&self) -> &str {
        "image"
    }

    fn on_checkpoint<'a>(&'a self, service: &'a Service, checkpoint: &'a Checkpoint) -> BoxFuture<'a, Result> {
        Box::pin(async {
            let (images, Some(interval)) = (Images(&service.site), service.site.config.recovery.image_interval) else {
                return Ok(());
            };
            let newest = images.folders()?.pop().map(|folder| fs::metadata(folder)?.modified()).transpose()?;
            if newest.is_none_or(|taken| taken + interval <= checkpoint.at) {
                images.take().await?;
            }
            Ok(())
        })
    }

    fn needs_recovery<'a>(&'a self, job: &'a Job) -> BoxFuture<'a, Result<bool>> {
        Box::pin(async { Images(&job.site).newest(|_| true).await.map(|_| true) })
    }

    fn recover<'a>(&'a self, job: &'a Job) -> BoxFuture<'a, Result> {
        Box::pin(async {
            let (folder, manifest) = Images(&job.site).newest(|_| true).await?;
            components::wipe(job, [job.databases(), manifest.globals.database_names()].concat()).await?;
            manifest.put(job, &folder, &Past { renames: Vec::new(), ..Past::read(job).await? }).await?;
            job.release().await
        })
    }
}

impl Images<'_> {
    fn root(&self) -> PathBuf {
        self.0.config.data_dir.join("images")
    }

    /// The oldest first.
    fn folders(&self) -> Result<Vec<PathBuf>> {
        DirBuilder::new().recursive(true).mode(0o700).create(self.root())?;
        let mut folders = fs::read_dir(self.root())?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
        folders.retain(|folder| !folder.ends_with(DRAFT) && folder.join(MANIFEST).exists());
        folders.sort();
        Ok(folders)
    }

    /// Takes one, and deletes the oldest beyond the number that is kept. Gives its folder.
    pub async fn take(&self) -> Result<PathBuf> {
        static ALONE: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
        let (_alone, draft, mut setbacks) = (ALONE.lock().await, self.root().join(DRAFT), Setbacks::default());
        let taken = loop {
            let outcome = self.write(&draft).await;
            match outcome.inspect_err(|_| _ = fs::remove_dir_all(&draft)) {
                Ok(taken) => break taken,
                Err(error) => setbacks.bear(error).await?,
            }
        };
        let folder = self.root().join(humantime::format_rfc3339_millis(taken).to_string());
        fs::rename(draft, &folder)?;
        block::sync_folder(&self.root())?;
        for old in self.folders()?.into_iter().rev().skip(self.0.config.recovery.images_kept.get().into()) {
            spawn_blocking(|| fs::remove_dir_all(old)).await??;
        }
        tracing::info!("an image is in {}", folder.display());
        Ok(folder)
    }

    async fn write(&self, draft: &Path) -> Result<SystemTime> {
        DirBuilder::new().recursive(true).mode(0o700).create(draft)?;
        let cut = Cut::take(self.0).await?;
        let (taken, names) = (SystemTime::now(), cut.0.keys().cloned().collect::<Vec<_>>());
        let span = (cut.floor(), cut.0.values().map(|snapshot| snapshot.index).max().unwrap_or(0));
        let (globals, mut databases) =
            (Globals::read(&mut cut.0[HOME].connect().await?, &names).await?, BTreeMap::new());
        for (number, (name, source)) in cut.0.into_iter().enumerate() {
            let (stamp, file) = (Stamp::read(self.0, &source).await?, dump_file(draft, number));
            block::create(&file)?;
            dump::dump(self.0, &source, &[], Some(&file)).await?;
            source.require_only(self.0, &[Verb::Create]).await?;
            databases.insert(name, (stamp, checksum(file).await?));
        }
        let manifest = serde_json::to_vec(&Manifest {
            journal: self.0.journal.lineage.branch.clone(),
            span,
            taken,
            globals,
            databases,
        })?;
        let draft = draft.to_owned();
        spawn_blocking(move || block::write_whole(&draft.join(MANIFEST), MAGIC, &manifest)).await??;
        Ok(taken)
    }

    /// The newest suitable image from which the journal still leads on, with its files checked.
    async fn newest(&self, suits: impl Fn(&Manifest) -> bool) -> Result<(PathBuf, Manifest)> {
        let (journal, mut too_late) = (&self.0.journal, None);
        for folder in self.folders()?.into_iter().rev() {
            let manifest: Manifest = block::read_whole(&folder.join(MANIFEST), MAGIC)?;
            if journal.lineage.shared(&manifest.journal, manifest.span.1) != Some(manifest.span.1) {
                continue;
            }
            if !suits(&manifest) {
                too_late = Some(manifest.taken);
                continue;
            }
            ensure!(
                Cursor::after(journal, manifest.span.0).index() == manifest.span.0,
                "the journal no longer reaches back to the image {}: take images more often, or raise journal.max_size",
                folder.display()
            );
            for (number, (_, expected)) in manifest.databases.values().enumerate() {
                let file = dump_file(&folder, number);
                ensure!(checksum(file.clone()).await? == *expected, journal::Error::Damaged { file, offset: 0 });
            }
            return Ok((folder, manifest));
        }
        if let Some(taken) = too_late {
            bail!("the oldest image is of {}", humantime::format_rfc3339_seconds(taken));
        }
        bail!("there is no image to start from: run \"lockstep image\", or set recovery.image_interval")
    }

    /// Makes an empty server what the cluster was at some moment, and leaves it as plain PostgreSQL.
    /// Its ID counters do not go back: each stands at its mark in `issued`. Gives each database's position.
    pub async fn restore(
        &self,
        job: &Job,
        until: Until,
        issued: &[([String; 2], i64)],
    ) -> Result<BTreeMap<String, String>> {
        ensure!(
            provenance(self.0, &job.node).await? == Provenance::Blank,
            "the server is not empty: run initdb for a new one"
        );
        if let Until::Position(position) = until {
            let is_reached = self.0.journal.heads().1.values().any(|head| *head >= position);
            ensure!(is_reached, "the cluster has not come to the position {position}");
        }
        let is_early = |manifest: &Manifest| match until {
            Until::Time(time) => manifest.taken <= time,
            Until::Position(position) => manifest.databases.values().all(|(stamp, _)| stamp.position <= position),
        };
        let (folder, manifest) = self.newest(is_early).await.context("cannot go back to that moment")?;
        let last = self.last_before(manifest.span.1, until).await?;
        install::install(&mut job.connect(HOME).await?).await?;
        manifest.put(job, &folder, &Past::default()).await?;
        let mut applier = Applier::open(&job.node, &self.0.journal, 0).await?;
        applier.advance_to(last).await?;
        let positions =
            applier.positions().into_iter().map(|(database, position)| (database, position.to_string())).collect();
        drop(applier);
        let mut home = job.connect(HOME).await?;
        for ([namespace, name], highest) in issued {
            home.query(RAISE_COUNTER, &[namespace, name, &highest.to_string()]).await?;
        }
        install::uninstall(&job.node).await.map(|_| positions).map_err(Into::into)
    }

    /// The index of the last record that is not after a moment.
    async fn last_before(&self, after: Index, until: Until) -> Result<Index> {
        let (mut cursor, end, mut first_later) = (Cursor::after(&self.0.journal, after), self.0.journal.last(), None);
        while cursor.index() < end {
            for record in cursor.read().await? {
                let is_later = match until {
                    Until::Position(position) if record.position == position => return Ok(record.index),
                    Until::Position(position) => record.position > position,
                    Until::Time(time) => record.time() > time,
                };
                first_later = first_later.or(is_later.then_some(record.index));
            }
        }
        Ok(first_later.map_or(cursor.index(), |index| index - 1))
    }
}

impl Manifest {
    /// Fills a node whose databases are empty.
    async fn put(&self, job: &Job, folder: &Path, past: &Past) -> Result {
        self.globals.put_databases(job, past).await?;
        self.globals.put_states(job).await?;
        self.globals.remove_other_roles(job).await?;
        for (number, (database, (stamp, _))) in self.databases.iter().enumerate() {
            let script =
                tokio::io::BufReader::with_capacity(1 << 20, tokio::fs::File::open(dump_file(folder, number)).await?);
            if let Some(error) = dump::restore(job, database, script).await? {
                return Err(error.context(format!("cannot restore the image of \"{database}\"")));
            }
            stamp.refresh_views(job, database).await?;
            stamp.put(job, database, self.span.0).await?;
        }
        Ok(())
    }
}

fn dump_file(folder: &Path, number: usize) -> PathBuf {
    folder.join(format!("{number}.sql"))
}

async fn checksum(path: PathBuf) -> Result<u32> {
    let read = move || {
        let mut reader =
            crc32c::Crc32cReader::new(File::open(&path).with_context(|| format!("cannot read {}", path.display()))?);
        std::io::copy(&mut std::io::BufReader::with_capacity(1 << 20, reader.by_ref()), &mut std::io::sink())?;
        Ok(reader.crc32c())
    };
    spawn_blocking(read).await?
}
