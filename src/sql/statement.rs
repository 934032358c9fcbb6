//! Tells what kind of statement a client sent, as far as the session has to act on it.

use bytes::Bytes;

use super::draw::Draw;
use super::effects::{DEFINING_WORDS, Flags, Form, Mentions};
use super::lexer::{Dialect, Kind as TokenKind, Lexer, Token};

/// The kind of a statement shows within this many tokens.
const LEADING_TOKENS: usize = 24;

#[derive(Clone, Debug)]
pub struct Statement {
    pub kind: Kind,
    pub mentions: Mentions,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    Begin(Modes),
    Commit {
        chain: bool,
    },
    Rollback {
        chain: bool,
    },
    RollbackToSavepoint,
    /// SET or RESET for the session, with the words that name the setting.
    Set(Bytes),
    SetLocal(Bytes),
    Prepare(Bytes),
    Execute(Bytes),
    /// DEALLOCATE, of one statement or of all.
    Deallocate(Option<Bytes>),
    DiscardAll,
    CopyFromClient,
    /// CALL or DO, which can commit where no transaction block is open.
    Routine,
    /// DDL and its kin.
    Define,
    /// REINDEX and the CONCURRENTLY forms, which commit by themselves.
    SelfCommitting,
    Database(DatabaseCommand),
    Refused(Refusal),
    Draw(Draw),
    /// What changes nothing that is replicated: SHOW, SAVEPOINT, VACUUM.
    Inert,
    Other,
}

/// What BEGIN says of its transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Modes {
    pub read_only: bool,
    pub isolation: Option<Isolation>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Isolation {
    #[default]
    ReadCommitted,
    RepeatableRead,
    Serializable,
}

impl Isolation {
    /// The strictest level that a text names.
    pub fn named_in(text: &[u8]) -> Option<Isolation> {
        let has = |word: &[u8]| text.windows(word.len()).any(|part| part.eq_ignore_ascii_case(word));
        [
            (b"serializable".as_slice(), Isolation::Serializable),
            (b"repeatable", Isolation::RepeatableRead),
            (b"committed", Isolation::ReadCommitted),
        ]
        .into_iter()
        .find_map(|(word, level)| has(word).then_some(level))
    }
}

/// A statement that needs every connection to one database closed, Lockstep's own included.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DatabaseCommand {
    Create { name: String, template: String },
    Drop(String),
    Rename(String),
}

impl DatabaseCommand {
    /// The database that must be left alone.
    pub fn subject(&self) -> &str {
        let (DatabaseCommand::Create { template: name, .. }
        | DatabaseCommand::Drop(name)
        | DatabaseCommand::Rename(name)) = self;
        name
    }
}

/// Something that cannot be replicated, and what to do instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub what: &'static str,
    pub hint: &'static str,
}

/// A SQLSTATE, a message and a hint, for an error that the lead raises on the proxy's behalf.
pub type Failure = [String; 3];

impl From<Refusal> for Failure {
    fn from(Refusal { what, hint }: Refusal) -> Failure {
        ["0A000".into(), format!("Lockstep cannot replicate {what}"), hint.into()]
    }
}

const ON_EACH_NODE: &str = "Run it on each node directly.";

const fn refused(what: &'static str, hint: &'static str) -> Kind {
    Kind::Refused(Refusal { what, hint })
}

impl Statement {
    /// Classifies the text of one statement.
    pub fn new(text: &[u8], dialect: Dialect) -> Statement {
        let (is_hinted, text) = (asks_for_the_lead(text), from_first_word(text, dialect));
        let lexer = Lexer::new(text, dialect);
        let first = lexer.clone().next();
        let kind = match first {
            Some(first) if first.is("select") => {
                let mut rest = lexer.clone();
                rest.next();
                set_config(rest.clone()).or_else(|| Draw::parse(rest).map(Kind::Draw)).unwrap_or(Kind::Other)
            }
            Some(first) if first.is_any(&["insert", "update", "delete", "with", "values"]) => Kind::Other,
            _ => {
                kind(&lexer.clone().take_while(|token| !token.is(";")).take(LEADING_TOKENS).collect::<Vec<_>>(), &lexer)
            }
        };
        let mut mentions = match kind {
            Kind::Begin(_) | Kind::Commit { .. } | Kind::Rollback { .. } | Kind::RollbackToSavepoint | Kind::Inert => {
                Mentions::default()
            }
            Kind::Deallocate(_)
            | Kind::DiscardAll
            | Kind::Refused(_)
            | Kind::Set(_)
            | Kind::SetLocal(_)
            | Kind::Draw(_) => Mentions::default(),
            _ => Mentions::of(text, dialect, Form::Statement),
        };
        mentions.flags.set(Flags::HINTED, is_hinted);
        match &kind {
            Kind::Other if !first.is_some_and(|first| first.is_any(&["select", "with", "values", "table", "("])) => {
                mentions.flags |= Flags::LOCAL
            }
            Kind::Set(name) if name == "seed" => mentions.flags |= Flags::KEEPS_STATE,
            Kind::Routine => include_block(&mut mentions, lexer, dialect),
            Kind::SelfCommitting => mentions.flags |= Flags::OPAQUE,
            // With pg_temp first on the path, a plain CREATE TABLE makes a temporary table.
            Kind::Set(_)
                if lexer
                    .clone()
                    .skip_while(|token| !token.is_any(&["to", "=", ","]))
                    .nth(1)
                    .is_some_and(|first| first.value().starts_with(b"pg_temp")) =>
            {
                mentions.flags |= Flags::KEEPS_STATE | Flags::HIDES_CODE;
            }
            _ => {}
        }
        Statement { kind, mentions }
    }

    /// Stands for what the proxy has not seen the text of.
    pub fn unknown(flags: Flags) -> Statement {
        let mut mentions = Mentions::default();
        mentions.flags = flags;
        Statement { kind: Kind::Other, mentions }
    }

    /// Whether the names in it can lead to code.
    pub fn runs_code(&self) -> bool {
        matches!(
            self.kind,
            Kind::Other | Kind::CopyFromClient | Kind::Routine | Kind::Define | Kind::Execute(_) | Kind::SelfCommitting
        )
    }
}

/// Whether a text has the hint `lockstep: lead`, which belongs in a comment.
pub fn asks_for_the_lead(text: &[u8]) -> bool {
    let is_hint = |colon: usize| {
        text[..colon].ends_with(b"lockstep") && text[colon + 1..].trim_ascii_start().starts_with(b"lead")
    };
    memchr::memchr_iter(b':', text).any(is_hint)
}

/// A statement can come after empty ones.
fn from_first_word(text: &[u8], dialect: Dialect) -> &[u8] {
    &text[Lexer::new(text, dialect).find(|token| !token.is(";")).map_or(0, |token| token.start)..]
}

/// Adds what the body of a DO block mentions.
fn include_block(mentions: &mut Mentions, mut lexer: Lexer, dialect: Dialect) {
    if !lexer.next().is_some_and(|first| first.is("do")) {
        return;
    }
    for token in lexer {
        match token.kind {
            _ if token.is_any(&["language", "plpgsql", "'plpgsql'", ";"]) => {}
            TokenKind::DollarString | TokenKind::String => {
                mentions.include(Mentions::of(&token.value(), dialect, Form::Body))
            }
            _ => mentions.flags |= Flags::UNKNOWN | Flags::COMMITS,
        }
    }
}

/// Whether a statement would behave differently in the extended protocol, where `$1` is a parameter,
/// FETCH ignores BINARY, and the statement's own portal shows as a cursor.
pub fn needs_simple_protocol(text: &[u8], dialect: Dialect) -> bool {
    Lexer::new(from_first_word(text, dialect), dialect).any(|token| {
        token.kind == TokenKind::Parameter
            || token.is("pg_cursors")
            || token.start == 0 && token.is_any(&["fetch", "execute"])
    })
}

fn kind(leading: &[Token], whole: &Lexer) -> Kind {
    let lowered: Vec<_> = leading.iter().map(|token| token.text.to_ascii_lowercase()).collect();
    let words: Vec<&str> = lowered.iter().map(|word| str::from_utf8(word).unwrap_or("?")).collect();
    let name = |at: usize| leading.get(at).map(|token| Bytes::from(token.value().into_owned())).unwrap_or_default();
    let has = |word: &str| whole.clone().any(|token| token.is(word));
    let chain = words.ends_with(&["and", "chain"]);

    match *words.as_slice() {
        [] => Kind::Inert,
        ["begin", ..] | ["start", "transaction", ..] => Kind::Begin(Modes {
            read_only: has("only") && !has("write"),
            isolation: Isolation::named_in(&lowered.concat()),
        }),
        ["prepare", "transaction", _] | ["commit" | "rollback", "prepared", ..] => {
            refused("two-phase commit", "Use COMMIT: it is durable on every node.")
        }
        ["commit" | "end", ..] => Kind::Commit { chain },
        ["rollback", ..] if words.contains(&"to") => Kind::RollbackToSavepoint,
        ["rollback" | "abort", ..] => Kind::Rollback { chain },
        ["set", "event_triggers", .., value] | ["set", "local" | "session", "event_triggers", .., value]
            if !["on", "true", "default"].contains(&value) =>
        {
            refused("DDL while event_triggers is off", "Disable your own with ALTER EVENT TRIGGER.")
        }
        ["set", _, ".", ..] => Kind::Set(setting(&words[1..])),
        ["set", "local", ..] => Kind::SetLocal(setting(&words[2..])),
        ["set", "transaction", ..] | ["show" | "savepoint" | "release" | "close" | "unlisten" | "checkpoint", ..] => {
            Kind::Inert
        }
        ["set", "constraints", ..] => Kind::Other,
        ["set" | "reset", ..] => Kind::Set(setting(&words[1..])),
        ["prepare", ..] => Kind::Prepare(name(1)),
        ["execute", ..] => Kind::Execute(name(1)),
        ["deallocate", .., "all"] => Kind::Deallocate(None),
        ["deallocate", ..] => Kind::Deallocate(Some(name(words.len() - 1))),
        ["discard", "all"] => Kind::DiscardAll,
        ["copy", ..]
            if whole
                .clone()
                .zip(whole.clone().skip(1))
                .any(|(a, b)| a.is("from") && b.is_any(&["stdin", "stdout"]))
                && words.get(1) != Some(&"(") =>
        {
            Kind::CopyFromClient
        }
        ["call" | "do", ..] => Kind::Routine,
        ["alter", "system", ..] => refused("ALTER SYSTEM", ON_EACH_NODE),
        ["create" | "drop", "tablespace", ..] => refused("a change to a tablespace", ON_EACH_NODE),
        ["alter", "database", _, "set", "tablespace", ..] => {
            refused("moving a database to another tablespace", "Move its tables with ALTER TABLE ALL IN TABLESPACE.")
        }
        ["create" | "alter" | "drop", "subscription", ..] => {
            refused("a subscription", "Copy the rows with a client that writes through Lockstep.")
        }
        ["create", "database", ..] => create_database(whole.clone()),
        ["drop", "database", "if", "exists", _, ..] => database_name(leading[4], DatabaseCommand::Drop),
        ["drop", "database", _, ..] => database_name(leading[2], DatabaseCommand::Drop),
        ["alter", "database", _, "rename", ..] => database_name(leading[2], DatabaseCommand::Rename),
        ["vacuum" | "cluster" | "analyze" | "analyse", ..] => Kind::Inert,
        ["reindex", ..] => Kind::SelfCommitting,
        ["create" | "drop", "index", "concurrently", ..] | ["create", "unique", "index", "concurrently", ..] => {
            Kind::SelfCommitting
        }
        ["alter", "table", ..] if words.contains(&"detach") && has("concurrently") => Kind::SelfCommitting,
        ["explain", ..] => {
            words.iter().position(|&word| word == "execute").map_or(Kind::Other, |at| Kind::Execute(name(at + 1)))
        }
        [first, ..] if DEFINING_WORDS.contains(&first) => Kind::Define,
        _ => Kind::Other,
    }
}

/// `SELECT set_config('name', 'value', false)` is a SET in other words, and frameworks send it at the start.
fn set_config(lexer: Lexer) -> Option<Kind> {
    let mut tokens = lexer.skip_while(|token| token.is_any(&["pg_catalog", "."])).filter(|token| !token.is(";"));
    tokens.next().filter(|token| token.is("set_config"))?;
    let [open, name, _, value, _, local, close] = *tokens.take(8).collect::<Vec<_>>() else { return None };
    let is_plain =
        open.is("(") && name.kind == TokenKind::String && value.is_string() && local.is("false") && close.is(")");
    is_plain.then(|| Kind::Set(name.value().to_ascii_lowercase().into()))
}

/// The words that tell one setting from another, so that a later SET can replace an earlier one.
fn setting(words: &[&str]) -> Bytes {
    match words {
        [first, ".", rest @ ..] => {
            let rest = if rest.get(1) == Some(&".") { rest } else { &rest[..rest.len().min(1)] };
            [first.trim_matches('"').as_bytes(), b".", &setting(rest)].concat().into()
        }
        ["session", "characteristics", ..] => words.join(" ").into(),
        ["session", "authorization", ..] => "session_authorization".into(),
        ["time", "zone", ..] => "timezone".into(),
        ["session", rest @ ..] if !rest.is_empty() => setting(rest),

        _ => words.first().map(|word| Bytes::copy_from_slice(word.trim_matches('"').as_bytes())).unwrap_or_default(),
    }
}

fn database_name(token: Token, command: impl FnOnce(String) -> DatabaseCommand) -> Kind {
    match String::from_utf8(token.value().into_owned()) {
        Ok(name) => Kind::Database(command(name)),
        Err(_) => refused("a database name in another encoding than UTF-8", "Run SET client_encoding = 'UTF8' first."),
    }
}

fn create_database(lexer: Lexer) -> Kind {
    let tokens: Vec<Token> = lexer.skip(2).filter(|token| !token.is("=")).collect();
    let option = |key: &str| {
        tokens.windows(2).skip(1).find(|pair| pair[0].is(key) && !pair[1].is("default")).map(|pair| pair[1])
    };
    let plain = |token: Token| {
        token
            .value()
            .iter()
            .filter(|byte| byte.is_ascii_alphanumeric())
            .map(u8::to_ascii_lowercase)
            .collect::<Vec<u8>>()
    };
    if option("encoding").is_some_and(|encoding| matches!(&*plain(encoding), b"sqlascii" | b"0")) {
        return refused("a database with the encoding SQL_ASCII", "Choose a real encoding, such as UTF8.");
    }
    if option("allow_connections").is_some_and(|allowed| !matches!(&*plain(allowed), b"true" | b"on" | b"1")) {
        return refused("a database that allows no connections", "Use CONNECTION LIMIT 0.");
    }
    let template =
        option("template").map_or("template1".into(), |token| String::from_utf8_lossy(&token.value()).into_owned());
    tokens.first().map_or(Kind::Other, |&name| database_name(name, |name| DatabaseCommand::Create { name, template }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn statement(text: &str) -> Statement {
        Statement::new(text.as_bytes(), Dialect::default())
    }

    #[test]
    fn statements_are_told_apart_by_their_leading_words() {
        let create = |name: &str, template: &str| {
            Kind::Database(DatabaseCommand::Create { name: name.into(), template: template.into() })
        };
        for (text, expected) in [
            ("; /* x */ END;", Kind::Commit { chain: false }),
            ("commit and no chain", Kind::Commit { chain: false }),
            ("ROLLBACK WORK AND CHAIN", Kind::Rollback { chain: true }),
            ("rollback transaction to s", Kind::RollbackToSavepoint),
            ("set session.user_id = 1", Kind::Set("session.user_id".into())),
            ("set transaction.session to 1", Kind::Set("transaction.session".into())),
            ("set local local.x = 1", Kind::SetLocal("local.x".into())),
            ("SELECT pg_catalog.set_config('TimeZone', 'UTC', false);", Kind::Set("timezone".into())),
            ("select set_config('a.b', 'c', false), f()", Kind::Other),
            ("set session app.tenant = 1", Kind::Set("app.tenant".into())),
            ("set local \"App.x\" = 1", Kind::SetLocal("app.x".into())),
            (
                "begin isolation level repeatable read, read only",
                Kind::Begin(Modes { read_only: true, isolation: Some(Isolation::RepeatableRead) }),
            ),
            ("begin read only, read write", Kind::Begin(Modes { read_only: false, isolation: None })),
            ("prepare transaction as select 1", Kind::Prepare("transaction".into())),
            ("explain (costs off) execute \"P\"(1)", Kind::Execute("P".into())),
            ("copy t (a) from stdin", Kind::CopyFromClient),
            ("copy (select * from stdin) to stdout", Kind::Other),
            ("create unique index concurrently on t (a)", Kind::SelfCommitting),
            ("alter table p detach partition c concurrently", Kind::SelfCommitting),
            ("alter table p detach partition c", Kind::Define),
            ("create database Template", create("template", "template1")),
            ("create database a with template = 'B' owner c", create("a", "B")),
            ("drop database if exists \"A\" with (force)", Kind::Database(DatabaseCommand::Drop("A".into()))),
        ] {
            assert_eq!(statement(text).kind, expected, "{text}");
        }
    }

    #[test]
    fn what_cannot_be_replicated_is_refused() {
        for text in ["PREPARE TRANSACTION 'x'", "alter system set a = 1", "create database d encoding 'SQL_ASCII'"] {
            assert!(matches!(statement(text).kind, Kind::Refused(_)), "{text}");
        }
    }

    #[test]
    fn a_block_commits_only_if_its_body_says_so() {
        let commits = |text| statement(text).mentions.flags.contains(Flags::COMMITS);
        assert!(!commits("do $$ begin raise notice 'commit'; end $$"));
        assert!(commits("do 'begin insert into t values (1); commit; end'"));
        assert!(commits("do language plperl $$ spi_commit(); $$"));
    }
}
