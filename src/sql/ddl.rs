//! Turns the text that a DDL statement came in into the one statement that a follower repeats.

use std::ops::Range;

use super::effects::DEFINING_WORDS;
use super::identifier;
use super::lexer::{Dialect, Lexer, Token, split};

/// Finds the statements of a string in the order in which they fire event triggers.
///
/// An EXECUTE or a SQL function can hold several statements, and a trigger sees only the whole
/// text. Such a string runs whole or not at all, so counting the firings finds the statement.
pub struct Firings {
    text: String,
    statements: Vec<Range<usize>>,
    next: usize,
}

impl Firings {
    pub fn new(text: String, dialect: Dialect) -> Firings {
        let mut statements = split(text.as_bytes(), dialect).statements;
        if statements.len() > 1 {
            statements.retain(|range| fires(&text[range.clone()], dialect));
        }
        Firings { text, statements, next: 0 }
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// Whether more of the string's statements are still to fire.
    pub fn is_under_way(&self) -> bool {
        self.next < self.statements.len()
    }

    /// The next statement that can have fired with this command tag.
    pub fn next(&mut self, tag: &str) -> Option<&str> {
        let count = self.statements.len();
        let verb = tag.split(' ').next()?.as_bytes();
        let matches = |at: &usize| {
            let start = self.text[self.statements[*at].clone()].as_bytes().get(..verb.len());
            count == 1 || verb == b"SELECT" || start.is_some_and(|start| start.eq_ignore_ascii_case(verb))
        };
        let at = (0..count).map(|step| (self.next + step) % count).find(matches)?;
        self.next = at + 1;
        Some(&self.text[self.statements[at].clone()])
    }
}

/// Whether a statement fires event triggers. Those on roles, databases and the like do not.
fn fires(statement: &str, dialect: Dialect) -> bool {
    const SHARED: &[&str] = &["role", "user", "group", "database", "tablespace", "parameter", "system"];
    let tokens: Vec<Token> = Lexer::new(statement.as_bytes(), dialect).collect();
    let is = |at: usize, words: &[&str]| tokens.get(at).is_some_and(|token| token.is_any(words));
    let object_fires = |at: usize| {
        let shared = is(at, SHARED) && !is(at + 1, &["mapping"]) && !is(at + 1, &[".", ","]);
        !(shared || is(at, &["event"]) && is(at + 1, &["trigger"]))
    };
    let on = tokens.iter().position(|token| token.is("on"));
    if is(0, &["grant", "revoke"]) {
        on.is_some_and(|on| object_fires(on + 1) || is(on + 2, &["to", "from"]))
    } else if is(0, &["comment", "security"]) {
        on.is_some_and(|on| object_fires(on + 1))
    } else if is(0, &["select", "with"]) {
        tokens.windows(2).any(|pair| pair[1].is("into") && !pair[0].is_any(&["insert", "merge"]))
    } else {
        is(0, DEFINING_WORDS) && !is(0, &["reassign"]) && object_fires(1)
    }
}

/// What a follower runs in place of `statement`: inside a transaction, and in another session.
pub fn for_replay(
    statement: &str,
    tag: &str,
    session_user: &str,
    partition_bound: Option<&str>,
    dialect: Dialect,
) -> String {
    let tokens: Vec<Token> = Lexer::new(statement.as_bytes(), dialect).collect();
    let is = |at: usize, words: &[&str]| tokens.get(at).is_some_and(|token| token.is_any(words));
    let is_routine = ["FUNCTION", "PROCEDURE", "ROUTINE"].iter().any(|kind| tag.ends_with(kind));
    let mut text = String::new();
    let (mut copied, mut depth, mut in_query) = (0, 0, false);
    for (at, token) in tokens.iter().enumerate() {
        depth += i32::from(token.is("(")) - i32::from(token.is(")"));
        in_query |= depth == 0 && tag.starts_with("CREATE") && (token.is_any(&["select", "return", "atomic"]));
        let follows = |words: &[&str]| at > 0 && is(at - 1, words);
        let is_last = at + 1 == tokens.len();
        let end_of = |count: usize| tokens[(at + count).min(tokens.len() - 1)].end();
        let (end, replacement) = match partition_bound {
            _ if depth > 0 || token.start < copied => continue,
            _ if tag == "CREATE MATERIALIZED VIEW"
                && token.is("with")
                && at + 3 >= tokens.len()
                && is(tokens.len() - 1, &["data"]) =>
            {
                (statement.len(), String::new())
            }
            _ if in_query => continue,
            // Something that rested on a temporary object was the lead's alone.
            _ if tag.starts_with("DROP")
                && tag != "DROP OWNED"
                && at == tag.split(' ').count() - 1
                && !token.is("procedural") =>
            {
                let skipped = usize::from(is(at + 1, &["concurrently"]));
                let has_it = is(at + skipped + 1, &["if"]) && is(at + skipped + 2, &["exists"]);
                (
                    end_of(skipped + 2 * usize::from(has_it)),
                    format!("{} IF EXISTS", &statement[token.start..token.end()]),
                )
            }
            _ if token.is("session_user")
                && follows(&["to", "from", "authorization", "for", "by", "role", "user", "group", ","]) =>
            {
                (token.end(), identifier(session_user))
            }
            _ if token.is("concurrently") && (follows(&["index", "view"]) || is_last) => (token.end(), String::new()),
            _ if token.is("finalize") && is_last && tokens.iter().any(|token| token.is("detach")) => {
                (token.end(), String::new())
            }
            // A routine's settings are copied from the lead afterwards.
            _ if is_routine && token.is("set") && is(at + 2, &["from"]) => (end_of(3), "RESET ALL".into()),
            _ if is_routine
                && token.is("set")
                && is(at + 1, &["role", "\"role\"", "session", "session_authorization"]) =>
            {
                (end_of(2 + usize::from(is(at + 2, &["to", "=", "authorization"]))), "RESET ALL".into())
            }
            Some(bound) if token.is("for") && is(at + 1, &["values"]) => (bound_end(&tokens[at..]), bound.into()),
            _ => continue,
        };
        text.extend([&statement[copied..token.start], &replacement]);
        copied = end;
    }
    text + &statement[copied..] + if tag == "CREATE MATERIALIZED VIEW" { " WITH NO DATA" } else { "" }
}

/// The same statement, with the checks of a table or a domain left unvalidated.
pub fn without_validation(statement: &str, tag: &str, dialect: Dialect) -> String {
    if !matches!(tag, "ALTER TABLE" | "ALTER DOMAIN") {
        return statement.into();
    }
    let tokens: Vec<Token> = Lexer::new(statement.as_bytes(), dialect).collect();
    // For a table this does nothing once the check is marked as valid, but a domain's is run again.
    if tag == "ALTER DOMAIN"
        && matches!(&*tokens, [.., validate, constraint, _] if validate.is("validate") && constraint.is("constraint"))
    {
        return "SELECT".into();
    }
    let (mut text, mut copied, mut depth, mut is_in_check) = (String::new(), 0, 0, false);
    for (at, token) in tokens.iter().enumerate() {
        depth += i32::from(token.is("(")) - i32::from(token.is(")"));
        is_in_check |= depth == 0
            && token.is("check")
            && match &tokens[..at] {
                [.., add] if add.is("add") => true,
                [.., add, constraint, _] => add.is("add") && constraint.is("constraint"),
                _ => false,
            };
        if is_in_check && depth == 0 && token.is(")") {
            text.extend([&statement[copied..token.end()], " NOT VALID "]);
            (copied, is_in_check) = (token.end(), false);
        }
    }
    text + &statement[copied..]
}

/// The same statement for a table whose rows will come from the lead, with no `USING` that calls a temporary function.
pub fn without_temporary_conversions(statement: &str, dialect: Dialect) -> String {
    let tokens: Vec<Token> = Lexer::new(statement.as_bytes(), dialect).collect();
    let (mut text, mut copied, mut depth, mut using) = (String::new(), 0, 0, None);
    for (at, token) in tokens.iter().enumerate() {
        depth += i32::from(token.is_any(&["(", "["])) - i32::from(token.is_any(&[")", "]"]));
        if depth > 0 {
            continue;
        }
        using = using.or(token.is("using").then_some(at));
        if tokens.get(at + 1).is_none_or(|next| next.is_any(&[",", ";"]))
            && let Some(using) = using.take()
            && tokens[using..at].iter().any(|token| token.is_name() && token.value().starts_with(b"pg_temp"))
        {
            text.extend([&statement[copied..tokens[using].end()], " NULL"]);
            copied = token.end();
        }
    }
    text + &statement[copied..]
}

/// Where a `FOR VALUES` clause ends.
fn bound_end(clause: &[Token]) -> usize {
    let mut depth = 0;
    let mut tokens = clause.iter().peekable();
    while let Some(token) = tokens.next() {
        depth += i32::from(token.is("(")) - i32::from(token.is(")"));
        if depth == 0 && token.is(")") && !tokens.peek().is_some_and(|next| next.is("to")) {
            return token.end();
        }
    }
    clause[0].start
}

/// The identifier that a RENAME takes away from its object, or `None` for any other statement.
pub fn renamed_from(statement: &str, tag: &str, dialect: Dialect) -> Option<String> {
    let tokens: Vec<Token> = Lexer::new(statement.as_bytes(), dialect).collect();
    let old = match tokens.as_slice() {
        [.., rename, to, _] if rename.is("rename") && to.is("to") => {
            let skipped = tokens
                .iter()
                .skip(tag.split(' ').count())
                .skip_while(|token| token.is_any(&["if", "exists", "only", "language"]));
            let path: Vec<&Token> = skipped.collect();
            let dots = path.iter().skip(1).step_by(2).take_while(|token| token.is(".")).count();
            *path.get(2 * dots)?
        }
        [before @ .., old, to, _]
            if to.is("to") && before.iter().rev().take(2).any(|token| token.is("rename")) && old.is_name() =>
        {
            old
        }
        _ => return None,
    };
    String::from_utf8(old.value().into_owned()).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn firings_skip_what_fires_nothing_and_start_again_when_the_string_does() {
        let text = "create role r password 'x'; create table a (); grant connect on database d to r; \
                    grant r to s; grant select on a to r; insert into a default values; create user mapping for r server s";
        let mut firings = Firings::new(text.into(), Dialect::default());
        for _ in 0..2 {
            assert_eq!(firings.next("CREATE TABLE"), Some("create table a ()"));
            assert_eq!(firings.next("GRANT"), Some("grant select on a to r"));
            assert_eq!(firings.next("CREATE USER MAPPING"), Some("create user mapping for r server s"));
        }
    }

    #[test]
    fn a_replay_needs_neither_the_session_nor_the_top_level() {
        for (statement, tag, expected) in [
            ("drop index concurrently i", "DROP INDEX", "drop index IF EXISTS i"),
            ("drop foreign table if exists t", "DROP FOREIGN TABLE", "drop foreign table IF EXISTS t"),
            ("alter function f() set role = r stable", "ALTER FUNCTION", "alter function f() RESET ALL stable"),
            ("alter table p detach partition c finalize", "ALTER TABLE", "alter table p detach partition c "),
            ("alter table t owner to session_user", "ALTER TABLE", "alter table t owner to \"al\""),
            (
                "create table t (a name default session_user)",
                "CREATE TABLE",
                "create table t (a name default session_user)",
            ),
            ("create view v as select 1, session_user", "CREATE VIEW", "create view v as select 1, session_user"),
            (
                "create materialized view m as select 1 with data",
                "CREATE MATERIALIZED VIEW",
                "create materialized view m as select 1  WITH NO DATA",
            ),
            (
                "create table c partition of p for values from (now()) to (f(1)) using heap",
                "CREATE TABLE",
                "create table c partition of p BOUND using heap",
            ),
        ] {
            assert_eq!(for_replay(statement, tag, "al", Some("BOUND"), Dialect::default()), expected);
        }
    }

    #[test]
    fn a_rename_gives_up_its_old_name() {
        for (statement, tag, expected) in [
            ("alter table if exists s.\"Old\" rename to new", "ALTER TABLE", Some("Old")),
            ("alter table t rename column a to b", "ALTER TABLE", Some("a")),
            ("alter table t rename a to b", "ALTER TABLE", Some("a")),
            ("alter function s.f(int) rename to g", "ALTER FUNCTION", Some("f")),
            ("alter trigger x on s.t rename to y", "ALTER TRIGGER", Some("x")),
            ("alter type e rename value 'a' to 'b'", "ALTER TYPE", None),
            ("alter table t owner to b", "ALTER TABLE", None),
        ] {
            assert_eq!(renamed_from(statement, tag, Dialect::default()).as_deref(), expected, "{statement}");
        }
    }
}
