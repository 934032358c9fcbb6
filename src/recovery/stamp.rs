//! What makes a database that equals a snapshot a part of the journal's history: its sequences, its
//! name log, its ID counters, what Lockstep keeps about its tables, and its position.

use serde::{Deserialize, Serialize};

use super::snapshot::Snapshot;
use super::{Job, Result, Site};
use crate::node::progress::Progress;
use crate::position::{Index, Position};
use crate::sql;

const NAMES_AT_ONCE: usize = 2000;
const STATEMENTS: &str = "SELECT lockstep.sequence_settings() UNION ALL SELECT lockstep.keyless_settings()
    UNION ALL SELECT 'DELETE FROM lockstep.id_segments'
    UNION ALL SELECT format('INSERT INTO lockstep.id_segments SELECT (%L::lockstep.id_segments).*', s) FROM lockstep.id_segments s
    UNION ALL SELECT format('SELECT lockstep.put_privileges(%L, NULL, %L, %L, %L, %L)', type, object_names, object_args, proowner::regrole, proacl)
        FROM pg_proc, pg_identify_object_as_address(tableoid, oid, 0) WHERE oid IN ('lockstep.next_id'::regproc, 'lockstep.next_segment'::regproc)
    UNION ALL SELECT format('SELECT lockstep.put(%L, %L, %L)', kind, name, state) FROM lockstep.states WHERE kind IN ('invalid index', 'pending detach')";
const VIEWS: &str = "SELECT oid::regclass FROM pg_class WHERE relkind = 'm' AND relispopulated";

/// Images store this.
#[derive(Serialize, Deserialize)]
pub struct Stamp {
    pub position: Position,
    statements: Vec<String>,
    /// The entries of the name log, as JSON.
    names: Vec<String>,
    /// The materialized views that have rows.
    pub views: Vec<String>,
}

impl Stamp {
    /// Sequences are read as they are now. Replay takes them through their values since the snapshot.
    pub async fn read(site: &Site, source: &Snapshot) -> Result<Stamp> {
        let mut reader = source.connect().await?;
        let (statements, views) = (reader.column(STATEMENTS, &[]).await?, reader.column(VIEWS, &[]).await?);
        site.source.catch_up(&source.database).await?;
        let Position { epoch, lsn } = source.position;
        let names = source
            .present
            .query(
                "SELECT to_json(n) FROM lockstep.names n WHERE (epoch, lsn) <= ($1, $2)",
                &[&epoch.to_string(), &lsn.to_string()],
            )
            .await?;
        Ok(Stamp {
            position: source.position,
            statements,
            names: names.iter().map(|row| row.text(0).into()).collect(),
            views,
        })
    }

    /// `floor` is the journal's last record that every database's stamp includes.
    pub async fn put(&self, job: &Job, database: &str, floor: Index) -> Result {
        let mut connection = job.connect(database).await?;
        connection
            .script("BEGIN; SELECT lockstep.mute_event_triggers(true), lockstep.retire(); TRUNCATE lockstep.names")
            .await?;
        for statements in self.statements.chunks(NAMES_AT_ONCE) {
            connection.script(&statements.join(";")).await?;
        }
        for names in self.names.chunks(NAMES_AT_ONCE) {
            let insert = "INSERT INTO lockstep.names SELECT * FROM json_populate_recordset(NULL::lockstep.names, $1)";
            connection.query(insert, &[&format!("[{}]", names.join(","))]).await?;
        }
        let progress = Progress {
            position: self.position,
            journal: job.site.journal.lineage.branch.clone(),
            floor,
            ..Progress::default()
        };
        progress.write(&mut connection).await?;
        Ok(connection.script("SELECT lockstep.mute_event_triggers(false); COMMIT").await.map(drop)?)
    }

    pub async fn refresh_views(&self, job: &Job, database: &str) -> Result {
        let sql = format!(
            "SELECT lockstep.refresh_views(ARRAY(SELECT to_regclass(name) FROM unnest($1::text[]) name UNION {VIEWS}))"
        );
        Ok(job.connect(database).await?.query(&sql, &[&sql::array(&self.views)]).await.map(drop)?)
    }
}
