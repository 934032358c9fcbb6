//! A Query string with the proxy's own statements put between the client's.
//!
//! The server still parses all of it first and runs it as one implicit block, as it would have.
//! Only the positions in its reports move, and they are moved back.

use std::borrow::Cow;

use bytes::Bytes;

use crate::sql::lexer::{Dialect, Encoding};
use crate::wire::backend::{Report, code};
use crate::wire::{Fields, Malformed};

/// Tells the event triggers that `lockstep.statement` holds the running statement. A client's own
/// text must never start this way.
const PREFIX: &[u8] = b"/*lockstep*/";

#[derive(Clone)]
pub struct Script {
    original: Bytes,
    encoding: Encoding,
    /// Text, and the offset in the original before which it goes.
    insertions: Vec<(usize, Vec<u8>)>,
}

impl Script {
    pub fn new(original: &[u8], dialect: Dialect) -> Script {
        Script { original: Bytes::copy_from_slice(original), encoding: dialect.encoding, insertions: Vec::new() }
    }

    pub fn insert_before(&mut self, offset: usize, statement: Vec<u8>) {
        if self.insertions.is_empty() {
            self.insertions.push((0, PREFIX.into()));
        }
        self.insertions.push((offset, [&statement, b";".as_slice()].concat()));
    }

    pub fn append(&mut self, statement: Vec<u8>) {
        self.insertions.push((self.original.len(), [b"\n;".as_slice(), &statement].concat()));
    }

    pub fn text(&self) -> Vec<u8> {
        let (mut text, mut copied) = (Vec::with_capacity(self.original.len()), 0);
        for (offset, inserted) in &self.insertions {
            text.extend([&self.original[copied..*offset], inserted].concat());
            copied = *offset;
        }
        text.extend(&self.original[copied..]);
        text
    }

    /// The report as the server would have made it for the original.
    pub fn locate(&self, report: &Report) -> Report {
        let Some(position) = report.field(b'P').and_then(|digits| str::from_utf8(digits).ok()?.parse::<usize>().ok())
        else {
            return report.clone();
        };
        let (mut left, mut characters, mut copied) = (position.saturating_sub(1), 0, 0);
        for (offset, inserted) in &self.insertions {
            let kept = self.encoding.count(&self.original[copied..*offset]);
            let Some(beyond) = left.checked_sub(kept) else { break };
            (characters, copied) = (characters + kept, *offset);
            if *offset == self.original.len() {
                // Any other position past the end is in the text of a prepared statement.
                if !report.has_code(code::SYNTAX_ERROR) {
                    return report.clone();
                }
                return report.with(b'P', (characters + 1).to_string()).with(b'M', "syntax error at end of input");
            }
            left = beyond.saturating_sub(self.encoding.count(inserted));
        }
        report.with(b'P', (characters + left + 1).to_string())
    }
}

/// A client's text, changed just enough if it starts like the proxy's own.
pub fn disarmed_text(text: &[u8]) -> Cow<'_, [u8]> {
    text.strip_prefix(PREFIX).map_or(text.into(), |rest| [&PREFIX.to_ascii_uppercase(), rest].concat().into())
}

/// A copy of a Parse frame, whose `body` is given, with its text disarmed.
pub fn disarmed(frame: &[u8], mut body: Fields) -> Result<Bytes, Malformed> {
    body.text()?;
    let (start, mut copy) = (frame.len() - body.0.len(), frame.to_vec());
    if body.0.starts_with(PREFIX) {
        copy[start..start + PREFIX.len()].make_ascii_uppercase();
    }
    Ok(copy.into())
}
