//! The `lockstep` command with a manager of its own, for the consumer named "tally".
//!
//! It counts each database's commits, and keeps the counts in the mark of each commit, so that they
//! are exact across restarts. A table named `poison` makes it panic, which shows the hand-over to
//! `lockstep cdc run tally`.

use std::collections::BTreeMap;
use std::process::ExitCode;

use lockstep::cdc::{Manager, Record, Result};
use lockstep::cli::Extensions;

#[derive(Default)]
struct Tally(BTreeMap<String, u64>);

impl Manager for Tally {
    fn resume(&mut self, mark: Option<&str>) -> Result {
        self.0 = mark.and_then(|mark| serde_json::from_str(mark).ok()).unwrap_or_default();
        Ok(())
    }

    fn collect(&mut self, records: &[Record]) -> Result {
        for record in records {
            let mut events = Vec::new();
            record.write_events(&mut events)?;
            assert!(!String::from_utf8(events)?.contains(r#""table":"poison""#), "poisoned at {}", record.position());
            *self.0.entry(record.database().into()).or_default() += 1;
        }
        Ok(())
    }

    fn commit(&mut self) -> Result<String> {
        eprintln!("commits so far: {:?}", self.0);
        Ok(serde_json::to_string(&self.0)?)
    }
}

fn main() -> ExitCode {
    let mut extensions = Extensions::default();
    extensions.managers.insert("tally".into(), Box::new(Tally::default()));
    lockstep::cli::main_with(extensions)
}
