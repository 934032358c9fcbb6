//! Where the member list is kept: in the data folder, on every node, and in etcd if that is used.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};

use super::members::{Members, VERSION};
use crate::journal::{self, block};
use crate::node::{self, Connection, Lazy, install};

/// The keys in etcd of the list, and of the lineage of the journal that goes with it.
pub const MEMBERS_KEY: &str = "members";
pub const LINEAGE_KEY: &str = "lineage";
const MAGIC: &[u8; 8] = b"LSTPMEMB";
/// The list is written in place into two files, each with room to spare. A write that a crash
/// tears leaves the other, and a full disk does not keep a node from being taken out.
const FILES: [&str; 2] = ["members.0", "members.1"];
const FILE_LENGTH_MIN: usize = 16 * 1024;

/// The data folder, which this process holds alone.
pub struct Folder {
    path: PathBuf,
    _lock: File,
}

impl Folder {
    pub fn lock(path: &Path) -> anyhow::Result<Folder> {
        let open = || fs::DirBuilder::new().recursive(true).mode(0o700).create(path).and_then(|()| File::open(path));
        let lock = open().with_context(|| format!("cannot use {} as the data folder", path.display()))?;
        // A proxy that has just been killed needs a moment to let go.
        let is_locked =
            (0..50).any(|_| lock.try_lock().inspect_err(|_| std::thread::sleep(Duration::from_millis(20))).is_ok());
        ensure!(is_locked, "another proxy is using the data folder {}", path.display());
        Ok(Folder { path: path.into(), _lock: lock })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Deletes the list.
    pub fn forget(&self) -> io::Result<()> {
        FILES
            .map(|name| self.path.join(name))
            .into_iter()
            .filter(|path| path.exists())
            .try_for_each(fs::remove_file)?;
        block::sync_folder(&self.path)
    }

    /// The list, unless none was ever stored here.
    pub fn load(&self) -> anyhow::Result<Option<Members>> {
        load(&self.path)
    }

    /// Writes both files, one after the other, so that either alone has the list.
    pub fn save(&self, members: &Members) -> io::Result<()> {
        let mut text = serde_json::to_vec_pretty(members)?;
        text.resize(text.len().max(FILE_LENGTH_MIN), b'\n');
        for path in FILES.map(|name| self.path.join(name)) {
            if path.exists() {
                let file = File::options().write(true).open(&path)?;
                block::write(&file, block::PREAMBLE_LENGTH, &text)?;
                block::write_preamble(&file, MAGIC)?;
                file.sync_data()?;
            } else {
                block::write_whole(&path, MAGIC, &text)?;
            }
        }
        Ok(())
    }
}

fn load(folder: &Path) -> anyhow::Result<Option<Members>> {
    let (mut lists, mut damage) = (Vec::new(), None);
    for path in FILES.map(|name| folder.join(name)).into_iter().filter(|path| path.exists()) {
        match block::read_whole::<Members>(&path, MAGIC) {
            Ok(members) => lists.push(members),
            Err(error @ journal::Error::Damaged { .. }) => damage = Some(error),
            Err(error) => return Err(error.into()),
        }
    }
    match (lists.into_iter().max_by_key(|members| members.generation), damage) {
        (None, Some(damage)) => Err(damage.into()),
        (newest, _) => Ok(newest),
    }
}

/// The members that a data folder lists, whether or not a proxy holds it.
pub fn stored_nodes(folder: &Path) -> anyhow::Result<Vec<crate::config::Node>> {
    Ok(load(folder)?.into_iter().flat_map(|members| members.nodes).map(|member| member.address).collect())
}

/// The list on a node, if it has one.
pub async fn fetch(home: &mut Connection) -> node::Result<Option<Members>> {
    if !install::is_installed(home).await? {
        return Ok(None);
    }
    let Some(text) = home.column("SELECT list FROM lockstep.members", &[]).await?.pop() else { return Ok(None) };
    match serde_json::from_str::<serde_json::Value>(&text)? {
        list if list["version"] == VERSION => Ok(Some(serde_json::from_value(list)?)),
        list => Err(node::Error::Unfit(format!(
            "its member list has format version {}, and this release reads version {VERSION}",
            list["version"]
        ))),
    }
}

/// Stores the list on a node, unless that has a newer one.
pub async fn send(home: &Lazy, members: &Members) -> node::Result<()> {
    let sql = "INSERT INTO lockstep.members AS m (generation, list, name) VALUES ($1, $2, $3) ON CONFLICT (only_row)
               DO UPDATE SET (generation, list, name, holder, holder_address) = ($1, $2, $3, DEFAULT, DEFAULT) WHERE m.generation <= $1";
    home.query(sql, &[&members.generation.to_string(), &serde_json::to_string(members)?, home.node().name()])
        .await
        .map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_damaged_copy_is_survived_and_two_are_named() {
        let path = tempfile::tempdir().unwrap();
        let folder = Folder::lock(path.path()).unwrap();
        assert!(folder.load().unwrap().is_none());
        let members = Members { generation: 7, ..Members::default() };
        folder.save(&Members::default()).unwrap();
        folder.save(&members).unwrap();

        let damage =
            |name: &str| File::options().write(true).open(path.path().join(name)).unwrap().set_len(100).unwrap();
        damage(FILES[0]);
        assert_eq!(folder.load().unwrap(), Some(members));
        damage(FILES[1]);
        assert!(folder.load().unwrap_err().to_string().contains("members.1 is damaged"));
    }

    #[test]
    fn a_data_folder_serves_one_process() {
        let path = tempfile::tempdir().unwrap();
        let _first = Folder::lock(path.path()).unwrap();
        assert!(Folder::lock(path.path()).err().unwrap().to_string().starts_with("another proxy"));
    }
}
