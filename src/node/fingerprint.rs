//! Everything in a database but its rows, in a form that two nodes can be compared by.

use std::collections::BTreeMap;

use super::{Connection, Result};
use crate::sql;

/// What the fingerprints of two nodes must agree on to be comparable.
#[derive(Clone)]
pub struct Scope {
    /// The nodes run one major version, and so print views and rules alike.
    pub is_same_version: bool,
    pub databases: Vec<String>,
    /// The node is about to be admitted as it is. Then the values of sequences count, and the salts
    /// of passwords do not.
    pub is_admission: bool,
}

/// One object, or one aspect of it.
pub struct Line {
    pub definition: String,
    /// Takes it out of the node that the line is from.
    pub removal: Option<String>,
    /// Makes it so on another node, where a dump would not.
    pub remedy: Option<String>,
}

/// The lines, by the words that name each to an operator.
pub struct Fingerprint(pub BTreeMap<String, Line>);

impl Fingerprint {
    pub async fn read(connection: &mut Connection, scope: &Scope) -> Result<Fingerprint> {
        let parameters =
            [scope.is_same_version.to_string(), sql::array(&scope.databases), scope.is_admission.to_string()];
        let rows =
            connection.query(include_str!("sql/fingerprint.sql"), &parameters.each_ref().map(String::as_str)).await?;
        let lines = rows.iter().map(|row| {
            let [removal, remedy] = [2, 3].map(|column| row.optional(column).map(String::from));
            (row.text(0).into(), Line { definition: row.text(1).into(), removal, remedy })
        });
        Ok(Fingerprint(lines.collect()))
    }

    /// The names of the lines on which `other` disagrees with this one, which is the lead's.
    pub fn differences<'a>(&'a self, other: &'a Fingerprint) -> impl Iterator<Item = &'a str> {
        // An invalid index may be in the middle of being built or dropped.
        let settled =
            self.0.iter().filter(|(name, line)| !(name.starts_with("index ") && line.definition.ends_with(" invalid")));
        let wrong =
            settled.filter(|(name, line)| other.0.get(*name).is_none_or(|theirs| theirs.definition != line.definition));
        let extra = other.0.iter().filter(|(name, _)| !self.0.contains_key(*name));
        wrong.chain(extra).map(|(name, _)| name.as_str())
    }

    /// Whether it shows no more than initdb makes.
    pub fn is_blank(&self) -> bool {
        let is_standard = |name: &str| name.ends_with("schema public") || name == "extension plpgsql";
        self.0.iter().all(|(name, line)| line.removal.is_none() || is_standard(name))
    }
}
