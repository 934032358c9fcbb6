//! A database's tables as of one position, as events.

use std::io::Write;
use std::sync::Arc;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;

use super::Result;
use super::event::Events;
use super::filter::matches_any;
use crate::cluster::Cluster;
use crate::journal::change::Value;
use crate::position::Index;
use crate::recovery::{Export, Snapshot};
use crate::wire::copy_text;

/// What is to be sent whole.
#[derive(Clone, Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Request {
    pub database: String,
    /// A table must match both lists, of which an empty one matches all.
    pub tables: [Vec<String>; 2],
    /// Each table begins with an event that empties it.
    pub resets: bool,
}

/// A snapshot that has been taken, and has yet to be read.
pub trait Taken {
    /// It shows its database's records up to here.
    fn index(&self) -> Index;
    fn write(self: Box<Self>, out: &mut dyn Write) -> Result;
}

pub struct OnLead {
    runtime: Handle,
    snapshot: Snapshot,
    request: Request,
}

impl OnLead {
    pub async fn take(cluster: &Arc<Cluster>, request: Request) -> Result<OnLead> {
        let snapshot = cluster.snapshot(&request.database).await?;
        cluster.commits.journaled(snapshot.index).await;
        Ok(OnLead { runtime: Handle::current(), snapshot, request })
    }
}

impl Taken for OnLead {
    fn index(&self) -> Index {
        self.snapshot.index
    }

    fn write(self: Box<Self>, out: &mut dyn Write) -> Result {
        let OnLead { runtime, snapshot, request } = *self;
        let _context = runtime.enter();
        let is_wanted = |schema: &str, table: &str| {
            schema != "lockstep" && request.tables.iter().all(|list| matches_any(list, &format!("{schema}.{table}")))
        };
        let (mut export, mut events) = (
            runtime.block_on(Export::open(&snapshot, is_wanted))?,
            Events::new(out, &request.database, snapshot.position, None),
        );
        while let Some(table) = runtime.block_on(export.next_table())? {
            let layout = events.layout(&table);
            if request.resets {
                events.truncate(&layout)?;
            }
            while let lines @ [_, ..] = runtime
                .block_on(export.next_rows())
                .with_context(|| format!("cannot read {}.{}", table.schema, table.name))?
                .as_slice()
            {
                for line in lines {
                    let row: Vec<_> = copy_text::fields(line)
                        .map(copy_text::value)
                        .map(|value| value.map_or(Value::Null, |text| Value::Text(text.into())))
                        .collect();
                    events.row(&layout, b'r', None, Some(&row))?;
                }
            }
        }
        events.finish()
    }
}
