//! The proxy's own statements on replicated tables, with the promises that a client's have.

use tokio::time::Instant;

use super::Cluster;
use super::lead::Lead;
use crate::node::{Error, HOME, Result, Row};

const ATTEMPTS_MAX: usize = 5;

impl Cluster {
    /// Runs a statement in the home database, and gives its rows once every active node has its commit.
    /// If the lead is lost meanwhile it runs again, so it must do no harm to commit twice.
    pub async fn write(&self, sql: &str, parameters: &[&str]) -> Result<Vec<Row>> {
        for _ in 0..ATTEMPTS_MAX {
            let lead = self.lead(self.timeouts().failover).await.ok_or_else(|| Error::Unfit("no node leads".into()))?;
            if let Some([_, refusal, _]) = self.write_refusal() {
                return Err(Error::Unfit(refusal));
            }
            match lead.loss().run_until_cancelled(write_on(&lead, sql, parameters)).await {
                Some(Err(_)) if !lead.is_running().await => {}
                Some(outcome) => return outcome,
                None => {}
            }
        }
        Err(Error::Unfit("the lead keeps changing".into()))
    }

    /// Runs a query in the home database of the lead.
    pub async fn read(&self, sql: &str) -> Result<Vec<Row>> {
        let lead = self.current_lead().ok_or_else(|| Error::Unfit("no node leads".into()))?;
        super::health::within(self.timeouts().node, lead.home.query(sql, &[])).await
    }
}

async fn write_on(lead: &Lead, sql: &str, parameters: &[&str]) -> Result<Vec<Row>> {
    // A pause does not hold it back, since the open transactions may be waiting for it.
    let home = lead.database(HOME).await.ok_or_else(|| Error::Unfit("it has stopped leading".into()))?;
    let (_flight, started) = (home.take_off(), Instant::now());
    let rows = lead.writer.query(sql, parameters).await?;
    match lead.commits.replicated(home.fence().await?, started).await {
        true => Ok(rows),
        false => Err(Error::Unfit("too few nodes are active".into())),
    }
}
