//! Writes rows that come as COPY text, and not from the journal, with the same care for rights.

use std::sync::Arc;

use bytes::Bytes;

use super::Result;
use super::pipeline::{Expect, Pipeline};
use super::plan::Plan;
use super::rows::Rows;
use crate::journal::change::{RowChange, Table, Tuple, Value};
use crate::node::Node;
use crate::wire::copy_text;

/// One connection to a node that is out of service. Each call is a transaction, which is not flushed.
pub struct Loader {
    pipeline: Pipeline,
}

/// A table as the loader's node has it, for rows with certain columns.
pub struct Destination(Arc<Plan>);

impl Loader {
    pub async fn connect(node: &Node, database: &str) -> Result<Loader> {
        Ok(Loader {
            pipeline: Pipeline::connect(node, database, &[("synchronous_commit", "off"), ("lock_timeout", "10s")])
                .await?,
        })
    }

    pub async fn destination(&mut self, table: &Table) -> Result<Destination> {
        self.pipeline.forget_plans();
        let plan = self.pipeline.plan(table.encode()).await?;
        self.pipeline.commit().await.map(|()| Destination(plan))
    }

    pub async fn insert(&mut self, Destination(plan): &Destination, lines: &[Bytes]) -> Result<()> {
        let is_in_order = plan.columns.iter().map(|column| column.at).eq(0..plan.width);
        let is_sound = |line: &Bytes| {
            str::from_utf8(line).is_ok()
                && !plan.forbids(|at| copy_text::fields(line).nth(at).and_then(copy_text::value).is_none())
        };
        if plan.takes_copy() && is_in_order && lines.iter().all(is_sound) {
            self.pipeline
                .copy(&plan.copy(), Expect::Rows(plan.clone(), lines.len()), |out| out.extend(lines.iter().cloned()));
            return self.pipeline.commit().await;
        }
        self.change(plan, lines, RowChange::Insert).await
    }

    pub async fn delete(&mut self, Destination(plan): &Destination, lines: &[Bytes]) -> Result<()> {
        self.change(plan, lines, RowChange::Delete).await
    }

    /// Deletes the rows that meet a condition on system columns.
    pub async fn delete_where(&mut self, Destination(plan): &Destination, condition: &str) -> Result<()> {
        let statement = format!("DELETE FROM ONLY {} WHERE {condition}", plan.relation);
        if plan.guarded {
            self.pipeline.once(
                "SELECT lockstep.change_rows($1, $2, NULL)",
                &[&plan.relation, &statement],
                Expect::Anything,
            );
            self.pipeline.forget_statements();
        } else {
            self.pipeline.once(&statement, &[], Expect::Anything);
        }
        self.pipeline.commit().await
    }

    async fn change(&mut self, plan: &Arc<Plan>, lines: &[Bytes], change: fn(Tuple) -> RowChange) -> Result<()> {
        let mut rows = Rows::default();
        for line in lines {
            let values = copy_text::fields(line).take(plan.width).map(copy_text::value);
            rows.add(
                plan,
                change(values.map(|value| value.map_or(Value::Null, |text| Value::Text(text.into()))).collect()),
                &mut self.pipeline,
            )?;
        }
        rows.flush(&mut self.pipeline)?;
        self.pipeline.commit().await
    }
}
