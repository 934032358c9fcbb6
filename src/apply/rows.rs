//! Gathers row changes into runs that one statement can apply.
//!
//! No trigger or foreign key acts on a follower, so tables do not depend on each other, and each
//! has a run of its own. A run holds changes of one shape to different rows. It ends at a change of
//! another shape, or one that depends on a change already in it.

use std::collections::hash_map::Entry;
use std::fmt::Write;
use std::sync::Arc;

use bytes::{BufMut, BytesMut};
use rustc_hash::FxHashMap;

use super::Result;
use super::pipeline::{Expect, Pipeline};
use super::plan::{Column, NEW, OLD, Plan};
use crate::journal::change::{RowChange, Tuple, Value};
use crate::wire::{self, Malformed};

/// Shorter runs are cheaper row by row, with prepared statements.
const SET_WISE_ROWS_MIN: usize = 24;
/// All runs end once they hold this much together.
const HELD_SIZE_MAX: usize = 4 * 1024 * 1024;

#[derive(PartialEq)]
enum Shape {
    Insert,
    Delete,
    Update { unchanged: Vec<usize>, moves: bool },
}

struct Run {
    plan: Arc<Plan>,
    shape: Shape,
    /// Old and new tuples. Where only one of them is needed, the other is empty.
    rows: Vec<(Tuple, Tuple)>,
    /// The row of `rows` that gave each identity, for updates.
    produced: FxHashMap<Vec<Value>, usize>,
}

#[derive(Default)]
pub struct Rows {
    /// By the table's name: one table can have two plans if the lead changed.
    runs: FxHashMap<String, Run>,
    held_size: usize,
}

impl Rows {
    pub fn add(&mut self, plan: &Arc<Plan>, change: RowChange, pipeline: &mut Pipeline) -> Result<()> {
        let (shape, old, new) = shape(plan, change)?;
        let is_broken = old.iter().chain(&new).filter_map(Value::text).any(|text| str::from_utf8(text).is_err());
        let plan = if is_broken { &Arc::new(plan.for_broken_text()) } else { plan };
        // With a key, the old tuple has nulls in place of all other values.
        let is_null = |at: usize| [new.get(at), old.get(at).filter(|_| !plan.keyed)].contains(&Some(&Value::Null));
        let plan = if plan.forbids(is_null) { &Arc::new(Plan { guarded: true, ..Plan::clone(plan) }) } else { plan };
        self.held_size += old
            .iter()
            .chain(&new)
            .map(|value| size_of::<Value>() + value.text().map_or(0, |text| text.len()))
            .sum::<usize>();
        if !self.runs.contains_key(&plan.relation) {
            self.runs.insert(
                plan.relation.clone(),
                Run { plan: plan.clone(), shape: Shape::Insert, rows: Vec::new(), produced: FxHashMap::default() },
            );
        }
        let run = self.runs.get_mut(&plan.relation).expect("it was just inserted");
        if run.shape != shape || !Arc::ptr_eq(&run.plan, plan) {
            run.flush(pipeline)?;
            (run.shape, run.plan) = (shape, plan.clone());
        }
        run.add(old, new, pipeline)?;
        if self.held_size > HELD_SIZE_MAX { self.flush(pipeline) } else { Ok(()) }
    }

    pub fn flush(&mut self, pipeline: &mut Pipeline) -> Result<()> {
        self.held_size = 0;
        self.runs.drain().try_for_each(|(_, mut run)| run.flush(pipeline))
    }
}

fn shape(plan: &Plan, change: RowChange) -> Result<(Shape, Tuple, Tuple)> {
    let (old, mut new) = match change {
        RowChange::Insert(new) if new.len() == plan.width => return Ok((Shape::Insert, Tuple::new(), new)),
        RowChange::Delete(old) if old.len() == plan.width => return Ok((Shape::Delete, old, Tuple::new())),
        RowChange::Update(old, new)
            if new.len() == plan.width && old.as_ref().is_none_or(|old| old.len() == plan.width) =>
        {
            (old, new)
        }
        _ => return Err(Malformed("a row of another width than its table").into()),
    };
    if let Some(old) = &old {
        for column in plan.identity() {
            if new[column.at] == Value::Unchanged {
                new[column.at] = old[column.at].clone();
            }
        }
    }
    let moves =
        old.as_ref().is_some_and(|old| !plan.keyed || plan.identity().any(|column| old[column.at] != new[column.at]));
    let unchanged = (0..new.len()).filter(|&at| new[at] == Value::Unchanged).collect();
    Ok((Shape::Update { unchanged, moves }, old.filter(|_| moves).unwrap_or_default(), new))
}

/// The tuple that holds a changed row's identity before the change.
fn before((old, new): &(Tuple, Tuple)) -> &Tuple {
    if old.is_empty() { new } else { old }
}

impl Run {
    fn add(&mut self, old: Tuple, new: Tuple, pipeline: &mut Pipeline) -> Result<()> {
        let row = (old, new);
        if let Shape::Update { moves, .. } = self.shape {
            let identity =
                |plan: &Plan, tuple: &Tuple| plan.identity().map(|column| tuple[column.at].clone()).collect::<Vec<_>>();
            if let Entry::Occupied(earlier) = self.produced.entry(identity(&self.plan, before(&row))) {
                if !moves && !self.plan.other_unique {
                    self.rows[*earlier.get()] = row;
                    return Ok(());
                }
                self.flush(pipeline)?;
            }
            self.produced.insert(identity(&self.plan, &row.1), self.rows.len());
        }
        self.rows.push(row);
        Ok(())
    }

    fn flush(&mut self, pipeline: &mut Pipeline) -> Result<()> {
        let plan = &self.plan;
        let singly = !plan.guarded && !plan.raw && self.rows.len() < SET_WISE_ROWS_MIN;
        match &self.shape {
            _ if self.rows.is_empty() => {}
            // With no trigger or rule in force, an insert adds its rows or fails.
            Shape::Insert if singly => self.rows.iter().for_each(|(_, new)| {
                pipeline.prepared(&plan.insert_one, values(plan.columns.iter(), new), Expect::Anything)
            }),
            Shape::Insert => self.insert(pipeline)?,
            Shape::Delete if singly && plan.keyed => self
                .rows
                .iter()
                .for_each(|(old, _)| pipeline.change_one(plan, &plan.delete_one, values(plan.identity(), old))),
            Shape::Delete => self.delete(pipeline)?,
            Shape::Update { .. } if !plan.keyed => self.delete(pipeline).and_then(|()| self.insert(pipeline))?,
            Shape::Update { unchanged, moves: false } if singly && plan.can_update_in_place(unchanged) => {
                let special = (!unchanged.is_empty()).then(|| plan.update_one_except(unchanged));
                for (_, new) in &self.rows {
                    pipeline.change_one(
                        plan,
                        special.as_ref().unwrap_or(&plan.update_one),
                        values(plan.identity().chain(plan.settable(unchanged)), new),
                    );
                }
            }
            Shape::Update { unchanged, moves } => {
                let in_place =
                    !moves && (!plan.other_unique || self.rows.len() == 1) && plan.can_update_in_place(unchanged);
                self.set_wise(
                    &if in_place { plan.update_many(unchanged) } else { plan.replace_many(unchanged) },
                    true,
                    true,
                    pipeline,
                )?;
            }
        }
        self.rows.clear();
        self.produced.clear();
        Ok(())
    }

    fn insert(&self, pipeline: &mut Pipeline) -> Result<()> {
        let plan = &self.plan;
        if !plan.takes_copy() {
            return self.set_wise(&plan.insert_many(), false, true, pipeline);
        }
        pipeline.copy(&plan.copy(), Expect::Anything, |out| {
            for (_, new) in &self.rows {
                for value in values(plan.columns.iter(), new) {
                    put_copy_text(out, value);
                    out.put_u8(b'\t');
                }
                *out.last_mut().expect("a tab was just written") = b'\n';
            }
        });
        Ok(())
    }

    fn delete(&self, pipeline: &mut Pipeline) -> Result<()> {
        let is_filled = |column: &Column| self.rows.iter().all(|row| before(row)[column.at].text().is_some());
        self.set_wise(&self.plan.delete_many(self.rows.len(), is_filled), true, false, pipeline)
    }

    /// Runs a statement over all the rows, as JSON with their old values, their new ones, or both.
    fn set_wise(&self, sql: &str, with_old: bool, with_new: bool, pipeline: &mut Pipeline) -> Result<()> {
        let plan = &self.plan;
        let mut json = String::from("[");
        for row in &self.rows {
            let olds = plan.identity().filter(|_| with_old).map(|column| (OLD, column, before(row)));
            let news = plan.columns.iter().filter(|_| with_new).map(|column| (NEW, column, &row.1));
            let mut separator = "";
            json.push_str(if json.len() == 1 { "{" } else { ",{" });
            for (age, column, text) in
                olds.chain(news).filter_map(|(age, column, tuple)| Some((age, column, tuple[column.at].text()?)))
            {
                let text = if column.raw { format!("{text:x}") } else { wire::utf8(text)?.into() };
                let _ = write!(json, "{separator}\"{age}{}\":{}", column.at, serde_json::Value::String(text));
                separator = ",";
            }
            json.push('}');
        }
        json.push(']');
        if plan.guarded {
            pipeline.once(
                "SELECT lockstep.change_rows($1, $2, $3)",
                &[&plan.relation, sql, &json],
                Expect::Returns(plan.clone(), self.rows.len()),
            );
            pipeline.forget_statements();
        } else {
            pipeline.once(sql, &[&json], Expect::Rows(plan.clone(), self.rows.len()));
        }
        Ok(())
    }
}

fn values<'a>(columns: impl Iterator<Item = &'a Column>, tuple: &'a Tuple) -> impl Iterator<Item = Option<&'a [u8]>> {
    columns.map(|column| tuple[column.at].text().map(|text| &text[..]))
}

fn put_copy_text(out: &mut BytesMut, value: Option<&[u8]>) {
    let Some(mut text) = value else { return out.put_slice(b"\\N") };
    while let Some(at) = text.iter().position(|byte| matches!(byte, b'\\' | b'\t' | b'\n' | b'\r')) {
        out.put_slice(&text[..at]);
        out.put_slice(match text[at] {
            b'\t' => b"\\t",
            b'\n' => b"\\n",
            b'\r' => b"\\r",
            _ => b"\\\\",
        });
        text = &text[at + 1..];
    }
    out.put_slice(text);
}
