//! Tokens and passwords: in the file itself, in the environment, or in a file of their own.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use toml::Spanned;

/// Text that must not reach a log. It is never empty.
#[derive(Clone, Deserialize)]
#[serde(transparent)]
pub struct Secret {
    source: Spanned<Source>,
    #[serde(skip)]
    text: String,
}

#[derive(Clone, Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = r#"write a secret as "TEXT", { env = "NAME" } or { file = "PATH" }"#
)]
enum Source {
    Text(String),
    Variable { env: String },
    File { file: PathBuf },
}

impl Secret {
    /// The text itself.
    pub fn expose(&self) -> &str {
        &self.text
    }

    /// Fetches the text. An error comes with its place in the configuration.
    pub(super) fn read(&mut self, folder: &Path) -> Result<(), (usize, String)> {
        let text = match self.source.get_ref() {
            Source::Text(text) => Ok(text.clone()),
            Source::Variable { env } => {
                std::env::var(env).map_err(|_| format!("cannot read the variable {env}: it is not set, or not text"))
            }
            Source::File { file } => std::fs::read_to_string(folder.join(file))
                .map(|text| text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned())
                .map_err(|cause| format!("cannot read {}: {cause}", folder.join(file).display())),
        };
        self.text = text.map_err(|cause| self.fault(&cause))?;
        if self.text.is_empty() { Err(self.fault("a token or password must not be empty")) } else { Ok(()) }
    }

    pub(super) fn fault(&self, cause: &str) -> (usize, String) {
        (self.source.span().start, cause.into())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}
