//! Folders that are slow to make, and so are made once for each build of the programs that make them.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use lockstep::sandbox;

pub fn copy(from: &Path, to: &Path) {
    sandbox::run(Command::new("cp").arg("-aT").args([from, to])).unwrap();
}

/// Gives the folder that `make` has filled, now or in an earlier test. One that holds Lockstep's
/// work names the program of the `tests`, which is built anew with the product and with the harness.
pub fn kept(name: &str, postgres: &Path, tests: Option<&Path>, make: impl FnOnce(&Path)) -> PathBuf {
    let build = |program: &Path| fs::metadata(program).map(|file| format!("{}-{}", file.ino(), file.ctime())).unwrap();
    let home = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}-{}", build(&postgres.join("postgres"))));
    let (folder, draft) = (home.join(tests.map_or("any".into(), build)), home.join("draft"));
    fs::create_dir_all(&home).unwrap();
    let turn = File::open(&home).unwrap();
    turn.lock().unwrap();
    if !folder.exists() {
        fs::read_dir(&home).unwrap().for_each(|outdated| fs::remove_dir_all(outdated.unwrap().path()).unwrap());
        fs::create_dir(&draft).unwrap();
        make(&draft);
        fs::rename(draft, &folder).unwrap();
    }
    folder
}
