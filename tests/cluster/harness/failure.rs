//! What a failed test prints: the ends of the logs, and then its cause once more, since a long
//! output is read from its end.

use std::cell::RefCell;
use std::path::PathBuf;
use std::sync::Once;
use std::{fs, panic};

const LOG_LINES: usize = 25;
const CAUSE_LINES: usize = 6;

thread_local!(static CAUSE: RefCell<String> = RefCell::default());

/// Has each thread keep the message of its panic.
pub fn watch() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            CAUSE.set(panic.to_string());
            usual(panic);
        }));
    });
}

pub fn show(logs: impl Iterator<Item = (String, PathBuf)>) {
    for (title, file) in logs {
        let text = fs::read_to_string(file).unwrap_or_default();
        section(&title, text.lines().skip(text.lines().count().saturating_sub(LOG_LINES)));
    }
    CAUSE.with_borrow(|cause| section("cause", cause.lines().take(CAUSE_LINES)));
}

fn section<'a>(title: &str, lines: impl Iterator<Item = &'a str>) {
    eprintln!("--- {title}");
    lines.for_each(|line| eprintln!("{line:.400}"));
}
