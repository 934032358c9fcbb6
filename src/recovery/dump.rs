//! Runs pg_dump on a snapshot, and runs what it wrote on another node.
//!
//! psql would run users' code with the proxy's rights: in checks as rows are loaded, and wherever a
//! constant is folded. So rows go through the loader, and all else runs under `lockstep.tame`.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use tokio::io::{AsyncBufRead, AsyncBufReadExt};
use tokio::process::Command;

use super::snapshot::Snapshot;
use super::{Job, Result, Site};
use crate::apply::Loader;
use crate::journal::change::Table;
use crate::node::{self, Connection};
use crate::sql::lexer::{self, Dialect, Lexer, Token};
use crate::wire::backend::code;

const BATCH_LENGTH: usize = 4 * 1024 * 1024;
/// The errors that say that the node already has what a statement makes, or is older than pg_dump.
const HARMLESS: [&str; 7] = ["42P06", "42P07", "42710", "42723", "42P16", "42701", "42809"];

/// The pg_dump for a server of this major version: the same one if possible, and else a newer one.
async fn program(site: &Site, version: u32) -> Result<PathBuf> {
    let debian = (version..version + 10).map(|version| PathBuf::from(format!("/usr/lib/postgresql/{version}/bin")));
    let beside = std::env::var_os("PG_BIN").map(PathBuf::from);
    let path = std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect::<Vec<_>>();
    let mut found = Vec::new();
    for folder in site.config.recovery.programs.iter().cloned().chain(beside).chain(debian).chain(path) {
        let Ok(output) = Command::new(folder.join("pg_dump")).arg("--version").output().await else { continue };
        let text = String::from_utf8_lossy_owned(output.stdout);
        match text.split(|letter: char| !letter.is_ascii_digit()).find_map(|digits| digits.parse::<u32>().ok()) {
            Some(own) if own == version => return Ok(folder.join("pg_dump")),
            own => found.extend(own.filter(|&own| own > version).map(|own| (own, folder.join("pg_dump")))),
        }
    }
    let oldest = found.into_iter().min().map(|(_, program)| program);
    oldest.with_context(|| format!("this needs pg_dump {version} or newer on the proxy's host: install it, or name its folder in recovery.programs"))
}

/// Dumps a snapshot as plain SQL, into a file if one is given.
pub async fn dump(site: &Site, snapshot: &Snapshot, options: &[&str], file: Option<&Path>) -> Result<Vec<u8>> {
    let version = snapshot.connect().await?.major_version().await?;
    let mut command = Command::new(program(site, version).await?);
    command
        .args(["--no-password", "--encoding=UTF8", "--no-unlogged-table-data", "--lock-wait-timeout=2000"])
        .args(options);
    command
        .arg(format!("--snapshot={}", snapshot.id))
        .args(file.into_iter().flat_map(|file| ["--file".as_ref(), file.as_os_str()]));
    command.env_clear().envs(std::env::var_os("LD_LIBRARY_PATH").map(|path| ("LD_LIBRARY_PATH", path)));
    command.envs(snapshot.node.environment(&snapshot.database)).env("PGAPPNAME", &snapshot.application);
    let output = command.stdin(Stdio::null()).kill_on_drop(true).output().await?;
    // Later lines can quote a row.
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "pg_dump of \"{}\" failed: {}",
        snapshot.database,
        complaint.lines().find(|line| line.contains("error")).unwrap_or_default()
    );
    Ok(output.stdout)
}

/// Runs a dump on a job's node, passing over what that already has. Gives the first other error.
pub async fn restore(
    job: &Job,
    database: &str,
    mut script: impl AsyncBufRead + Unpin,
) -> Result<Option<anyhow::Error>> {
    let (mut connection, mut loader) = (job.connect(database).await?, Loader::connect(&job.node, database).await?);
    let (mut first_error, mut is_tame) = (None, false);
    while let Some(statement) = next_statement(&mut script).await? {
        let tokens: Vec<Token> = Lexer::new(statement.as_bytes(), Dialect::default()).collect();
        let is = |words: &[&[&str]]| {
            tokens.len() > words.len() && tokens.iter().zip(words).all(|(token, any)| token.is_any(any))
        };
        // Functions come in long runs, in which nothing is evaluated.
        let is_function = is(&[&["create", "alter"], &["function", "procedure"]]);
        if !is_function && !std::mem::replace(&mut is_tame, true) {
            connection.script("SELECT lockstep.tame()").await?;
        }
        is_tame &= !is_function && !is(&[&["create", "alter"], &["domain", "extension"]]);

        let outcome = if is(&[&["copy"]]) {
            load(&mut loader, &tokens, &mut script).await?;
            Ok(())
        } else if let Some((function, object)) = checked_object(&tokens, &statement) {
            let as_owner = format!(
                "SELECT lockstep.untame(), lockstep.{function}({}, {}), lockstep.tame()",
                crate::sql::literal(object),
                crate::sql::literal(&statement)
            );
            run(job, database, &mut connection, &as_owner).await
        } else if is(&[&["set"], &["lock_timeout", "transaction_timeout", "client_min_messages"]])
            || is(&[&["refresh"]])
        {
            Ok(())
        } else {
            run(job, database, &mut connection, &as_first_written(&tokens, &statement)).await
        };
        match outcome.map_err(anyhow::Error::downcast::<node::Error>) {
            Err(Ok(error)) if HARMLESS.iter().any(|code| error.has_code(code)) => {}
            Err(Ok(error)) if !error.is_disconnect() => _ = first_error.get_or_insert(error.into()),
            Err(error) => return Err(error.map_or_else(|error| error, Into::into)),
            Ok(()) => {}
        }
    }
    connection.script("SELECT lockstep.untame()").await?;
    Ok(first_error)
}

/// Runs a statement of the lead's schema. Where the node's rows break a constraint that it makes, the table
/// is emptied, and gets its rows again with the rest.
pub async fn run(job: &Job, database: &str, connection: &mut Connection, statement: &str) -> Result {
    let mut emptied = Vec::new();
    loop {
        let Err(error) = connection.script(statement).await else { return Ok(()) };
        let node::Error::Server(report) = &error else { return Err(error.into()) };
        let [schema, table] = [report.text(b's'), report.text(b't')];
        let is_violation = report.field(b'C').is_some_and(|code| code.starts_with(code::INTEGRITY_CLASS.as_bytes()));
        if !is_violation || table.is_empty() || emptied.contains(&(schema.clone(), table.clone())) {
            return Err(error.into());
        }
        // For some kinds of object, a catalog's unique index is what says that the node has it already.
        if schema == "pg_catalog" {
            return Ok(());
        }
        let name =
            connection.row("SELECT $1::regclass", &[&crate::sql::qualified(&schema, &table)]).await?.text(0).to_owned();
        super::schema::keep_rows(job, &Snapshot::of(&job.node, database).await?, |table| table == name).await?;
        connection.query("SELECT lockstep.empty($1)", &[&name]).await?;
        emptied.push((schema, table));
    }
}

async fn next_statement(script: &mut (impl AsyncBufRead + Unpin)) -> Result<Option<String>> {
    let mut statement = String::new();
    loop {
        let start = statement.len();
        if script.read_line(&mut statement).await? == 0 {
            ensure!(statement.is_empty(), "the dump ends in the middle of a statement");
            return Ok(None);
        }
        let line = &statement[start..];
        if start == 0 && (line.starts_with("--") || line.starts_with('\\') || line == "\n") {
            statement.clear();
        } else if line.ends_with(";\n") && lexer::split(statement.as_bytes(), Dialect::default()).balanced {
            return Ok(Some(statement));
        }
    }
}

/// The server prints `x IN ('a')` on a varchar with a cast that it would read as another expression.
/// Without that cast it makes the same one again, so that the nodes' own dumps stay equal.
fn as_first_written(tokens: &[Token], statement: &str) -> String {
    let starts_with = |at: usize, words: &[&str]| {
        tokens.get(at..at + words.len()).is_some_and(|part| part.iter().zip(words).all(|(token, word)| token.is(word)))
    };
    let (mut text, mut copied, mut is_in_list) = (String::new(), 0, false);
    for (at, token) in tokens.iter().enumerate() {
        if token.is("array") {
            is_in_list =
                at >= 3 && (starts_with(at - 3, &["any", "(", "("]) || starts_with(at - 3, &["all", "(", "("]));
        } else if is_in_list && starts_with(at, &["varying", "]", ")", ":", ":", "text", "[", "]", ")"]) {
            text += &statement[copied..tokens[at + 3].start];
            copied = tokens[at + 8].start;
        }
    }
    text + &statement[copied..]
}

/// For a statement that adds a check, which would run on existing rows: the function that runs it as
/// the owner, and the table or the domain.
fn checked_object<'a>(tokens: &[Token], statement: &'a str) -> Option<(&'static str, &'a str)> {
    let start = 2 + usize::from(tokens.get(2)?.is("only"));
    let [schema, _, table, add, constraint, _, check] = tokens.get(start..start + 7)? else { return None };
    (tokens[0].is("alter")
        && tokens[1].is_any(&["table", "domain"])
        && add.is("add")
        && constraint.is("constraint")
        && check.is("check"))
    .then(|| (if tokens[1].is("table") { "as_owner" } else { "as_type_owner" }, &statement[schema.start..table.end()]))
}

/// Loads the rows that follow `COPY schema.table (columns) FROM stdin`.
async fn load(loader: &mut Loader, tokens: &[Token<'_>], script: &mut (impl AsyncBufRead + Unpin)) -> Result {
    let names = tokens[1..tokens.len().saturating_sub(3)].iter().filter(|token| token.is_name());
    let mut names = names.map(|token| String::from_utf8_lossy(&token.value()).into_owned());
    let (Some(schema), Some(name)) = (names.next(), names.next()) else { bail!("the dump has a COPY without a table") };
    let destination = loader.destination(&Table { schema, name, columns: names.collect(), ..Table::default() }).await?;
    let (mut lines, mut length) = (Vec::new(), 0);
    loop {
        let mut line = Vec::new();
        ensure!(script.read_until(b'\n', &mut line).await? > 0, "the dump ends in the middle of a table");
        let is_end = line == b"\\.\n";
        if is_end || length >= BATCH_LENGTH {
            loader.insert(&destination, &std::mem::take(&mut lines)).await?;
            length = 0;
        }
        if is_end {
            return Ok(());
        }
        length += line.len() + size_of::<Bytes>();
        lines.push(Bytes::from(line));
    }
}
