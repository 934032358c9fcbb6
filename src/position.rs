//! Where a commit stands: in a lead's log, in a database's history, and in the journal.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A byte offset in one server's write-ahead log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Lsn(pub u64);

/// A number that rises whenever the lead changes or restarts.
pub type Epoch = u32;

/// The place of a record in the journal. The first record has index 1, so an index also counts
/// the records up to it.
pub type Index = u64;

/// Where a commit stands in one database's history. The default precedes every commit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    /// The epoch in which the commit was captured.
    pub epoch: Epoch,
    /// Where its commit record ends on that epoch's lead.
    pub lsn: Lsn,
}

impl Position {
    /// How far this is in the log of the lead that began at `first_epoch`: nowhere, if it is older.
    pub fn lsn_since(self, first_epoch: Epoch) -> Lsn {
        if self.epoch >= first_epoch { self.lsn } else { Lsn(0) }
    }
}

/// Text that is not a log offset.
#[derive(Debug, thiserror::Error)]
#[error("\"{0}\" is not a log sequence number such as 0/16B3748")]
pub struct InvalidLsn(String);

impl FromStr for Lsn {
    type Err = InvalidLsn;

    fn from_str(text: &str) -> Result<Self, InvalidLsn> {
        let half = |digits| u32::from_str_radix(digits, 16).ok().map(u64::from);
        text.split_once('/')
            .and_then(|(high, low)| Some(Lsn(half(high)? << 32 | half(low)?)))
            .ok_or_else(|| InvalidLsn(text.to_owned()))
    }
}

impl FromStr for Position {
    type Err = InvalidPosition;

    fn from_str(text: &str) -> Result<Self, InvalidPosition> {
        let position = text
            .split_once('-')
            .and_then(|(epoch, lsn)| Some(Position { epoch: epoch.parse().ok()?, lsn: lsn.parse().ok()? }));
        position.ok_or_else(|| InvalidPosition(text.to_owned()))
    }
}

/// Text that is not a position.
#[derive(Debug, thiserror::Error)]
#[error("\"{0}\" is not a position such as 3-0/16B3748")]
pub struct InvalidPosition(String);

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 as u32)
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.epoch, self.lsn)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_lsn_reads_and_prints_as_postgresql_writes_it() {
        let lsn: Lsn = "1A/16B3748".parse().unwrap();
        assert_eq!(lsn, Lsn(0x1A_016B_3748));
        assert_eq!(lsn.to_string(), "1A/16B3748");
        assert!("16B3748".parse::<Lsn>().is_err());
    }

    #[test]
    fn a_later_epoch_outranks_any_lsn() {
        assert!(Position { epoch: 2, lsn: Lsn(1) } > Position { epoch: 1, lsn: Lsn(u64::MAX) });
    }
}
