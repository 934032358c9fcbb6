//! How one proxy's journal relates to the others'.
//!
//! A proxy that takes over goes on from the end of its own copy, which can be short of the original.
//! From there the same index means different records in the two, so each time of service is a *branch*,
//! and an index that is stored outside the journal is stored with the name of its branch.

use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Error, block};
use crate::position::Index;

const MAGIC: &[u8; 8] = b"LSTPLINE";
const FILE: &str = "lineage";
/// A branch that is older than this many counts as unrelated.
const BRANCHES_MAX: usize = 100;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Lineage {
    pub branch: String,
    /// Other branches, the newest first, each with the last index at which it is the same as this one.
    earlier: Vec<(String, Index)>,
    /// Another proxy wrote the branch, and may have written more of it.
    pub is_copy: bool,
}

impl Lineage {
    /// A journal that has never been copied has none on disk.
    pub fn load(folder: &Path) -> Result<Option<Lineage>, Error> {
        let file = folder.join(FILE);
        file.exists().then(|| block::read_whole(&file, MAGIC)).transpose()
    }

    pub(super) fn save(&self, folder: &Path) -> io::Result<()> {
        block::write_whole(&folder.join(FILE), MAGIC, &serde_json::to_vec(self)?)
    }

    pub(super) fn root(branch: String) -> Lineage {
        Lineage { branch, ..Lineage::default() }
    }

    /// How many of a branch's records up to `index` are this one's too, unless it is unrelated.
    pub fn shared(&self, branch: &str, index: Index) -> Option<Index> {
        let earlier = self.earlier.iter().find(|(name, _)| name == branch);
        (branch == self.branch).then_some(index).or(earlier.map(|(_, last)| index.min(*last)))
    }

    pub fn copied(self) -> Lineage {
        Lineage { is_copy: true, ..self }
    }

    /// A new branch that has this one's records up to `last`.
    pub fn fork(&self, last: Index) -> Lineage {
        let all = [(self.branch.clone(), last)].into_iter().chain(self.earlier.iter().cloned());
        let earlier = all.map(|(name, index)| (name, index.min(last))).take(BRANCHES_MAX).collect();
        Lineage { branch: super::random_name(), earlier, is_copy: false }
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    /// Proxies serve, mirror and take over at random. Each record is the name of the branch that wrote it.
    #[test]
    fn what_two_branches_are_said_to_share_is_the_same_in_both() {
        let (mut random, root) = (StdRng::seed_from_u64(1), Lineage::root("root".into()));
        let mut proxies = [(); 3].map(|()| (root.clone(), Vec::<String>::new()));
        let (mut serving, mut shared_in_all) = (0, 0);
        for _ in 0..2000 {
            let (current, records) = proxies[serving].clone();
            let other = random.random_range(0..3);
            let (lineage, copy) = &mut proxies[other];
            let kept = current.shared(&lineage.branch, copy.len() as Index).unwrap_or(0) as usize;
            assert_eq!(copy[..kept], records[..kept]);
            shared_in_all += kept;
            match random.random_range(0..8) {
                0 => (*lineage, *copy, serving) = (current.fork(kept as Index), copy[..kept].into(), other),
                _ if other == serving => copy.push(current.branch),
                _ => (*lineage, *copy) = (current, records[..random.random_range(kept..=records.len())].into()),
            }
        }
        assert!(shared_in_all > 100_000);
    }
}
