//! A connection on which statements are sent without waiting, and their row counts checked later.
//!
//! Everything up to [`Pipeline::commit`] is one transaction. Dropping the pipeline rolls it back.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Waker};

use bytes::{Bytes, BytesMut};
use rustc_hash::FxHashMap;

use super::plan::Plan;
use super::{Error, Result};
use crate::journal::change::Table;
use crate::node::{self, Connection, Node, Reply, Row};
use crate::sql;
use crate::wire::backend::code;
use crate::wire::{self, frontend};

/// Replies are collected once this much is waiting to be sent.
const UNSENT_LENGTH_MAX: usize = 256 * 1024;
/// Prepared statements are all dropped when there are this many.
const STATEMENTS_MAX: usize = 2000;

/// What a statement must report.
pub enum Expect {
    Anything,
    /// The row in `lockstep.progress` was still ours.
    Position,
    /// It changed this many rows of a table.
    Rows(Arc<Plan>, usize),
    /// The same, as the value that it returns.
    Returns(Arc<Plan>, usize),
    /// It divides by the number of rows that it changed, which is one or none.
    Quotient(Arc<Plan>),
}

pub struct Pipeline {
    connection: Connection,
    expected: VecDeque<Expect>,
    /// The name of each prepared statement, by its text.
    statements: FxHashMap<String, String>,
    plans: FxHashMap<Bytes, Arc<Plan>>,
    /// The transaction is so short that a round trip costs more than having the node check its rows.
    pub is_short: bool,
}

impl Pipeline {
    pub async fn connect(node: &Node, database: &str, settings: &[(&str, &str)]) -> node::Result<Pipeline> {
        // A plan that is prepared while a table is small must still be good when it has grown.
        let connection = node.connect_with(database, &[&[("enable_seqscan", "off")], settings].concat()).await?;
        Ok(Pipeline {
            connection,
            expected: VecDeque::new(),
            statements: FxHashMap::default(),
            plans: FxHashMap::default(),
            is_short: false,
        })
    }

    pub fn connection(&mut self) -> &mut Connection {
        &mut self.connection
    }

    /// Whether the node has closed this connection while it was idle.
    pub fn has_ended(&mut self) -> bool {
        self.connection.socket.poll_read(&mut Context::from_waker(Waker::noop())).is_ready()
    }

    /// Queues a statement that is not worth preparing.
    pub fn once(&mut self, sql: &str, parameters: &[&str], expect: Expect) {
        self.connection.send(sql, parameters);
        self.expected.push_back(expect);
    }

    pub fn prepared<V: AsRef<[u8]>>(
        &mut self,
        sql: &str,
        parameters: impl IntoIterator<Item = Option<V>>,
        expect: Expect,
    ) {
        if self.statements.len() >= STATEMENTS_MAX {
            self.forget_statements();
        }
        let output = &mut self.connection.socket.output;
        match self.statements.get(sql) {
            Some(name) => frontend::run(output, "", name, parameters),
            None => {
                let name = self.statements.len().to_string();
                frontend::parse(output, &name, sql);
                frontend::run(output, "", &name, parameters);
                self.statements.insert(sql.into(), name);
            }
        }
        self.expected.push_back(expect);
    }

    /// Queues an UPDATE or a DELETE that must find one row by its key.
    pub fn change_one<'a>(&mut self, plan: &Arc<Plan>, sql: &str, parameters: impl Iterator<Item = Option<&'a [u8]>>) {
        match self.is_short {
            true => self.prepared(
                &format!("WITH done AS ({sql} RETURNING 1) SELECT 1 / count(*) FROM done"),
                parameters,
                Expect::Quotient(plan.clone()),
            ),
            false => self.prepared(sql, parameters, Expect::Rows(plan.clone(), 1)),
        }
    }

    /// Queues a COPY FROM STDIN with the data that `fill` writes.
    pub fn copy(&mut self, sql: &str, expect: Expect, fill: impl FnOnce(&mut BytesMut)) {
        self.once(sql, &[], expect);
        wire::frame(&mut self.connection.socket.output, b'd', fill);
        wire::frame(&mut self.connection.socket.output, b'c', |_| {});
    }

    /// Drops all prepared statements. Users' code, once it has run, may have replaced any of them.
    pub fn forget_statements(&mut self) {
        self.statements.clear();
        self.once("DEALLOCATE ALL", &[], Expect::Anything);
    }

    pub fn forget_plans(&mut self) {
        self.plans.clear();
    }

    /// How to write to a table, as the node has it at this point of the transaction.
    pub async fn plan(&mut self, encoded: Bytes) -> Result<Arc<Plan>> {
        if let Some(plan) = self.plans.get(&encoded) {
            return Ok(plan.clone());
        }
        let table = Table::decode(&encoded)?;
        self.prepared(
            "SELECT lockstep.describe($1)",
            [Some(sql::qualified(&table.schema, &table.name))],
            Expect::Anything,
        );
        let description = self.settle().await?.ok_or(wire::Malformed("no description of a table"))?;
        let plan = Arc::new(Plan::new(&table, description.text(0))?);
        self.plans.insert(Bytes::copy_from_slice(&encoded), plan.clone());
        Ok(plan)
    }

    pub async fn keep_bounded(&mut self) -> Result<()> {
        if self.connection.socket.output.len() > UNSENT_LENGTH_MAX {
            self.settle().await?;
        }
        Ok(())
    }

    /// Commits, once every statement has reported what it must.
    pub async fn commit(&mut self) -> Result<()> {
        // Where the node itself refuses all that can go wrong, the commit need not wait for the replies.
        if self.expected.iter().any(|expect| matches!(expect, Expect::Rows(..) | Expect::Returns(..))) {
            self.settle().await?;
        }
        frontend::sync(&mut self.connection.socket.output);
        self.check_replies().await?;
        self.connection.finish().await?;
        Ok(())
    }

    /// Sends what is queued and checks every reply. Gives the last statement's last row.
    async fn settle(&mut self) -> Result<Option<Row>> {
        frontend::flush(&mut self.connection.socket.output);
        self.check_replies().await
    }

    async fn check_replies(&mut self) -> Result<Option<Row>> {
        let (mut last, moved) = (None, || Error::Diverged("something else has moved its position".into()));
        while let Some(next) = self.expected.front() {
            let reply = match (self.connection.reply().await, next) {
                (Err(error), Expect::Position) if error.has_code(code::NOT_NULL_VIOLATION) => return Err(moved()),
                (Err(error), Expect::Quotient(plan)) if error.has_code(code::DIVISION_BY_ZERO) => {
                    return Err(miscount(plan, 1, 0));
                }
                (reply, _) => reply?,
            };
            match reply {
                Reply::Row(row) => last = Some(row),
                Reply::Complete(count) => match self.expected.pop_front() {
                    Some(Expect::Position) if count != 1 => return Err(moved()),
                    Some(Expect::Rows(plan, wanted)) => check(&plan, wanted, count)?,
                    Some(Expect::Returns(plan, wanted)) => {
                        check(&plan, wanted, last.take().map_or(Ok(0), |row| row.parse(0))?)?
                    }
                    _ => {}
                },
                Reply::CopyData(_) | Reply::Ready => {}
            }
        }
        Ok(last)
    }
}

fn check(plan: &Plan, wanted: usize, found: u64) -> Result<()> {
    if found == wanted as u64 { Ok(()) } else { Err(miscount(plan, wanted, found)) }
}

fn miscount(plan: &Plan, wanted: usize, found: u64) -> Error {
    Error::Diverged(format!("its table {} has {found} of {wanted} rows that the lead changed", plan.relation))
}
