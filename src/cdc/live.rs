//! The journal's durable records, for threads inside the proxy.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;

use crate::cluster::Cluster;
use crate::journal::record::Record;
use crate::journal::{self, Cursor};
use crate::position::Index;

/// A reading waits this long for a record.
const PATIENCE: Duration = Duration::from_millis(100);

pub struct Live {
    pub cluster: Arc<Cluster>,
    pub runtime: Handle,
    cursor: Option<Cursor>,
    /// What the cursor has read, and nobody has taken yet.
    ahead: VecDeque<Arc<Record>>,
}

impl Live {
    pub fn new(cluster: Arc<Cluster>, runtime: Handle) -> Live {
        Live { cluster, runtime, cursor: None, ahead: VecDeque::new() }
    }

    /// The records after `index`, which must never go back.
    pub fn read(&mut self, index: Index) -> Result<Vec<Arc<Record>>, journal::Error> {
        let Live { cluster, runtime, cursor, ahead } = self;
        let (commits, next) = (&cluster.commits, index + 1);
        runtime.block_on(async {
            if tokio::time::timeout(PATIENCE, commits.journaled(next)).await.is_err() {
                return Ok(Vec::new());
            }
            while ahead.pop_front_if(|record| record.index < next).is_some() {}
            if ahead.is_empty() {
                cursor.take_if(|cursor| cursor.index() != index);
                *ahead = cursor.get_or_insert_with(|| Cursor::after(&commits.journal, index)).read().await?.into();
            }
            let flushed = commits.flushed();
            match ahead.front() {
                Some(first) if first.index == next => {
                    Ok(ahead.iter().take_while(|record| record.index <= flushed).cloned().collect())
                }
                _ => Err(journal::Error::Trimmed(next)),
            }
        })
    }
}
