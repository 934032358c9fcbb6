//! The notes that the SQL in the nodes writes, and the operations that they become.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::journal::change::Table;
use crate::journal::record::{DatabaseChange, NameEntry, Operation, Step, Verb};
use crate::sql::ddl::{self, Firings};
use crate::sql::lexer::{self, Dialect};
use crate::sql::{self};
use crate::wire::Malformed;

/// Strings of statements that are followed at once. They nest only through event triggers.
const OPEN_STRINGS_MAX: usize = 8;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Note {
    Script(String),
    State(State),
    Ddl(Box<Ddl>),
    /// All of this table's rows follow.
    Reload(Table),
    /// A piece of their COPY text, in base 64.
    Rows(String),
}

/// A change to a role, a database or the like, with its steps ready made.
#[derive(Deserialize)]
pub struct State {
    entry: Option<NameEntry>,
    definition: String,
    database: Option<DatabaseChange>,
    steps: Vec<String>,
}

/// A DDL statement. `lockstep.record_statement` says what each part is.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Ddl {
    tag: String,
    source: String,
    definition: Option<String>,
    role: String,
    session_user: String,
    settings: BTreeMap<String, String>,
    objects: Vec<Object>,
    old_name: Option<String>,
    bound: Option<String>,
    optional: bool,
    is_reloaded: bool,
    creates: Option<u32>,
    replaces: Vec<u32>,
    before: Vec<String>,
    around: Vec<String>,
    amend: Vec<String>,
    after: Vec<String>,
}

#[derive(Deserialize)]
struct Object {
    kind: String,
    name: String,
    /// The identifier in the name that is the object's own.
    #[serde(default)]
    last: Option<String>,
}

impl From<State> for Operation {
    fn from(State { entry, definition, database, steps }: State) -> Operation {
        Operation {
            entries: entry.into_iter().collect(),
            definition,
            database,
            steps: steps.into_iter().map(Step::Superuser).collect(),
            ..Operation::default()
        }
    }
}

pub fn truncate(tables: &[&Table]) -> Operation {
    let names: Vec<String> = tables.iter().map(|table| sql::qualified(&table.schema, &table.name)).collect();
    let literals: Vec<String> = names.iter().map(|name| sql::literal(name)).collect();
    Operation {
        definition: format!("TRUNCATE {}", names.join(", ")),
        steps: vec![Step::Superuser(format!("SELECT lockstep.truncate(ARRAY[{}]::regclass[])", literals.join(", ")))],
        entries: names
            .into_iter()
            .map(|name| NameEntry { operation: Verb::Truncate, kind: "table".into(), name, old_name: None })
            .collect(),
        ..Operation::default()
    }
}

/// Follows a transaction through the strings that its DDL statements came in.
#[derive(Default)]
pub struct Statements(Vec<Firings>);

impl Statements {
    /// The operation for a DDL note, unless the statement did nothing that a follower needs.
    pub fn operation(&mut self, ddl: Ddl) -> Result<Option<Operation>, Malformed> {
        let backslash_escapes = ddl.settings.get("standard_conforming_strings").is_some_and(|value| value == "off");
        let dialect = Dialect { backslash_escapes, ..Dialect::default() };
        let statement = self.find(innermost(&ddl.source, dialect), &ddl.tag, dialect);
        if ddl.objects.is_empty() {
            return Ok(None);
        }
        let definition = match (ddl.definition, statement) {
            (Some(definition), _) => definition,
            (None, Some(statement)) => {
                ddl::for_replay(&statement, &ddl.tag, &ddl.session_user, ddl.bound.as_deref(), dialect)
            }
            (None, None) => return Err(Malformed("a DDL note without its statement")),
        };

        let renamed_from = ddl::renamed_from(&definition, &ddl.tag, dialect);
        let entries = ddl.objects.into_iter().map(|Object { kind, name, last }| {
            let old_name =
                ddl.old_name.clone().or_else(|| Some(with_identifier(&name, &last?, renamed_from.as_ref()?)));
            let operation = match ddl.tag.split(' ').next() {
                _ if old_name.is_some() => Verb::Rename,
                Some("CREATE" | "SELECT" | "IMPORT") => Verb::Create,
                Some("DROP") => Verb::Remove,
                _ => Verb::UpdateConfig,
            };
            NameEntry { operation, kind, name, old_name }
        });
        let mut statement = ddl::without_validation(&definition, &ddl.tag, dialect);
        if ddl.is_reloaded {
            statement = ddl::without_temporary_conversions(&statement, dialect);
        }
        let statement = [ddl.around, vec![statement]].concat().join(";");
        let steps = (ddl.before.into_iter().map(Step::Superuser))
            .chain([if ddl.optional { Step::Optional(statement) } else { Step::Statement(statement) }])
            .chain(ddl.amend.into_iter().map(Step::Amendment))
            .chain(ddl.after.into_iter().map(Step::Superuser));
        Ok(Some(Operation {
            entries: entries.collect(),
            steps: steps.collect(),
            // The options of a user mapping hold another server's password.
            definition: if ddl.tag.ends_with("USER MAPPING") { ddl.tag.clone() } else { definition },
            role: Some(ddl.role),
            settings: ddl.settings,
            database: None,
            creates: ddl.creates,
            replaces: ddl.replaces,
        }))
    }

    fn find(&mut self, text: &str, tag: &str, dialect: Dialect) -> Option<String> {
        let mut firings = match self.0.iter().position(|firings| firings.text() == text) {
            Some(at) => self.0.remove(at),
            None => Firings::new(text.to_owned(), dialect),
        };
        let statement = firings.next(tag).map(String::from);
        if firings.is_under_way() {
            self.0.insert(0, firings);
            self.0.truncate(OPEN_STRINGS_MAX);
        }
        statement
    }
}

/// The text of the innermost frame, if `source` is a call stack. It ends at the first quote that
/// closes a frame and is not inside the text's own quotes or comments.
fn innermost(source: &str, dialect: Dialect) -> &str {
    let Some(frames) = source.strip_prefix("SQL statement \"") else { return source };
    let ends_frame = |&end: &usize| {
        ["\"\nPL/", "\"\nSQL "].iter().any(|next| frames[end..].starts_with(next)) || end + 1 == frames.len()
    };
    let mut quoted_until = 0;
    for end in frames.match_indices('"').map(|(end, _)| end).filter(ends_frame) {
        let text = &frames.as_bytes()[..end];
        if end < quoted_until {
            continue;
        } else if lexer::split(text, dialect).balanced {
            return &frames[..end];
        }
        // The other candidates within the same quotes are not tried, which would take quadratic time.
        if let Some(open) = lexer::Lexer::new(text, dialect).last().filter(|last| last.kind == lexer::Kind::Unclosed) {
            let rest = &frames.as_bytes()[open.start..];
            let token = lexer::Lexer::new(rest, dialect).next().filter(|token| token.start == 0 && token.is_string());
            quoted_until = token.map_or(0, |token| open.start + token.end());
        }
    }
    frames
}

/// An object's name with its own identifier exchanged. That stands last before any argument list,
/// or first in names such as "trigger on table".
fn with_identifier(name: &str, own: &str, other: &str) -> String {
    let tokens: Vec<_> = lexer::Lexer::new(name.as_bytes(), Dialect::default())
        .take_while(|token| !token.is_any(&["(", "on", "using"]))
        .collect();
    let plain = other.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'_');
    let other = if plain { other.to_owned() } else { sql::identifier(other) };
    match tokens.iter().rfind(|token| token.text == own.as_bytes()) {
        Some(token) => format!("{}{other}{}", &name[..token.start], &name[token.end()..]),
        None => other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_ends_outside_the_statements_own_quotes() {
        let statement = "comment on table \"t\" is 'x\"\nPL/pgSQL function f()' /* \"\nSQL */";
        let frames =
            format!("SQL statement \"{statement}\"\nPL/pgSQL function g() line 1\nSQL statement \"select g()\"");
        assert_eq!(innermost(&frames, Dialect::default()), statement);
        for statement in ["drop table \"t\"", "drop table t -- old"] {
            let frames = format!("SQL statement \"{statement}\"\nPL/pgSQL function g() line 1");
            assert_eq!(innermost(&frames, Dialect::default()), statement);
        }
    }

    #[test]
    fn the_old_name_keeps_the_rest_of_the_new_one() {
        assert_eq!(with_identifier("t.t", "t", "Old"), "t.\"Old\"");
        assert_eq!(with_identifier("public.g(public.g)", "g", "f"), "public.f(public.g)");
        assert_eq!(with_identifier("b on public.b", "b", "a"), "a on public.b");
    }
}
