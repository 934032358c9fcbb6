//! What commands print: tables for people, or the proxy's own answer for programs.

use std::io::Write;
use std::time::Duration;

use comfy_table::{Table, presets};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::Value;

#[derive(Clone, Copy)]
pub struct Output {
    pub is_json: bool,
}

/// The command has worked, and has found something wrong with the cluster.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unwell(pub &'static str);

impl Output {
    pub fn show(self, answer: &Value, text: impl AsRef<str>) -> anyhow::Result<()> {
        let mut out = std::io::stdout();
        Ok(if self.is_json { writeln!(out, "{answer}") } else { writeln!(out, "{}", text.as_ref()) }?)
    }

    /// Shows these fields of each object in a list.
    pub fn list<const N: usize>(self, answer: &Value, columns: [&str; N]) -> anyhow::Result<()> {
        let rows = answer.as_array().into_iter().flatten().map(|item| columns.map(|column| cell(&item[column])));
        self.show(answer, table(columns, rows))
    }
}

/// Shows on a terminal that work of unknown length goes on.
pub fn with_spinner<T>(what: &'static str, work: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
    let spinner = ProgressBar::new_spinner()
        .with_style(ProgressStyle::with_template("{spinner} {msg}, {elapsed}")?)
        .with_message(what);
    spinner.enable_steady_tick(Duration::from_millis(100));
    let outcome = work();
    spinner.finish_and_clear();
    outcome
}

/// A value for the terminal. Names come from users, so control characters are spelt out.
pub fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text
            .chars()
            .map(|letter| if letter.is_control() { letter.escape_default().to_string() } else { letter.into() })
            .collect(),
        other => other.to_string(),
    }
}

pub fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header.map(str::to_uppercase)).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}
