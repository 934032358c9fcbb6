//! The row in each database that says how far that database has come.

use super::{Connection, Error, Node, Result, Row, install};
use crate::position::{Epoch, Index, Position};

const WRITTEN: &str = "epoch, lsn, journal, floor, tenure, tenure_epoch";
const COLUMNS: &str = "epoch, lsn, journal, floor, tenure, tenure_epoch, repair <> ''";

#[derive(Clone, Debug, Default)]
pub struct Progress {
    pub position: Position,
    /// The node holds every record of this branch of the journal up to `floor`, in all its databases.
    pub journal: String,
    pub floor: Index,
    /// The tenure in which the node led, until it follows again. Empty otherwise.
    pub tenure: String,
    pub tenure_epoch: Epoch,
    /// A repair has begun and not finished. [`Progress::write`] leaves this alone.
    pub is_under_repair: bool,
}

impl Progress {
    /// Gives `None` for a database that has no Lockstep in it.
    pub async fn read(node: &Node, database: &str) -> Result<Option<Progress>> {
        Progress::read_on(&mut node.connect(database).await?).await
    }

    pub async fn read_on(connection: &mut Connection) -> Result<Option<Progress>> {
        if !install::is_installed(connection).await? {
            return Ok(None);
        }
        Progress::from_row(&connection.row(&format!("SELECT {COLUMNS} FROM lockstep.progress"), &[]).await?).map(Some)
    }

    /// Makes `writer` the only one that can move the row, and reads it. This waits for a batch
    /// that an earlier connection left open, and fails for a proxy that has been deposed.
    pub async fn claim(connection: &mut Connection, writer: &str, generation: u64) -> Result<Progress> {
        let sql = format!(
            "UPDATE lockstep.progress SET writer = $1, generation = $2 WHERE generation <= $2 RETURNING {COLUMNS}"
        );
        match connection.query(&sql, &[writer, &generation.to_string()]).await?.first() {
            Some(row) => Progress::from_row(row),
            None => Err(Error::Unfit("a proxy with a newer member list has written to it".into())),
        }
    }

    /// Notes that the node leads from now on, and reads the row.
    pub async fn begin_tenure(connection: &mut Connection, tenure: &str, first_epoch: Epoch) -> Result<Progress> {
        let sql = format!("UPDATE lockstep.progress SET tenure = $1, tenure_epoch = $2 RETURNING {COLUMNS}");
        Progress::from_row(&connection.row(&sql, &[tenure, &first_epoch.to_string()]).await?)
    }

    /// Overwrites the row, for a database that is new or adopted.
    pub async fn write(&self, connection: &mut Connection) -> Result<()> {
        let Progress { position, journal, floor, tenure, tenure_epoch, .. } = self;
        let values = [
            &position.epoch.to_string(),
            &position.lsn.to_string(),
            journal,
            &floor.to_string(),
            tenure,
            &tenure_epoch.to_string(),
        ];
        let sql = format!("UPDATE lockstep.progress SET ({WRITTEN}, generation) = ($1, $2, $3, $4, $5, $6, 0)");
        connection.query(&sql, &values.map(String::as_str)).await.map(drop)
    }

    fn from_row(row: &Row) -> Result<Progress> {
        Ok(Progress {
            position: Position { epoch: row.parse(0)?, lsn: row.parse(1)? },
            journal: row.text(2).into(),
            floor: row.parse(3)?,
            tenure: row.text(4).into(),
            tenure_epoch: row.parse(5)?,
            is_under_repair: row.is_true(6),
        })
    }
}
