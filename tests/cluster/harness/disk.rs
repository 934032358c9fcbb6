//! A small file system that a test can fill. Mounting it takes root, or sudo.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use lockstep::sandbox;

pub struct SmallDisk(PathBuf);

fn as_root(program: &str) -> Command {
    let mut command = Command::new(if nix::unistd::Uid::effective().is_root() { "env" } else { "sudo" });
    command.arg(program);
    command
}

impl SmallDisk {
    pub fn mount(folder: &Path, megabytes: u32) -> SmallDisk {
        fs::create_dir(folder).unwrap();
        sandbox::run(as_root("mount").args(["-t", "tmpfs", "-o", &format!("size={megabytes}m"), "none"]).arg(folder))
            .unwrap();
        SmallDisk(folder.into())
    }

    /// Takes all the room that is left.
    pub fn fill(&self) {
        let mut filler = File::options().create(true).append(true).open(self.0.join("filler")).unwrap();
        while filler.write_all(&[0; 4096]).is_ok() {}
    }

    pub fn make_room(&self) {
        fs::remove_file(self.0.join("filler")).unwrap();
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = as_root("umount").arg("--lazy").arg(&self.0).status();
    }
}
