//! A superuser's session with the proxy itself: the protocol's side of the SQL console.

use bytes::BytesMut;
use futures_util::future::BoxFuture;

use super::Server;
use super::login::{Refused, with_lead};
use crate::net::Socket;
use crate::sql::lexer::{Dialect, Kind, Lexer};
use crate::wire::backend::{self, Report, code};
use crate::wire::{self, Fields};

/// The console answers under this name, unless the cluster has a database of that name.
pub const DATABASE: &str = "lockstep";
const QUERY_LENGTH_MAX: usize = 64 * 1024;
const PARAMETERS: [(&str, &str); 6] = [
    ("server_version", "15.0 (Lockstep console)"),
    ("server_encoding", "UTF8"),
    ("client_encoding", "UTF8"),
    ("DateStyle", "ISO"),
    ("integer_datetimes", "on"),
    ("standard_conforming_strings", "on"),
];

/// Carries out the console's commands.
pub trait Console: Send + Sync {
    fn execute<'a>(&'a self, words: &'a [String]) -> BoxFuture<'a, Result<Rows, Report>>;
}

pub struct Rows {
    /// Each with the OID of its type.
    pub columns: Vec<(String, u32)>,
    pub values: Vec<Vec<Option<String>>>,
}

pub(super) async fn run(server: &Server, console: &dyn Console, socket: &mut Socket, user: &str) -> Refused {
    let conversation = server.stopping.run_until_cancelled(converse(server, console, socket, user)).await;
    conversation.and_then(Result::err).unwrap_or(Refused(None))
}

async fn converse(server: &Server, console: &dyn Console, socket: &mut Socket, user: &str) -> Result<(), Refused> {
    require_superuser(server, user).await?;
    for (name, value) in PARAMETERS {
        backend::parameter_status(&mut socket.output, name.as_bytes(), value.as_bytes());
    }
    wire::frame(&mut socket.output, b'K', |out| out.extend([0; 8]));
    backend::ready_for_query(&mut socket.output, b'I');
    let mut awaits_sync = false;
    loop {
        socket.flush().await.map_err(|_| Refused(None))?;
        match socket.frame(QUERY_LENGTH_MAX).await.map_err(super::login::broken)? {
            (b'X', _) => return Ok(()),
            (b'Q', body) => {
                require_superuser(server, user).await?;
                answer(console, Fields(&body).text()?, &mut socket.output)
                    .await
                    .unwrap_or_else(|error| error.put(&mut socket.output));
            }
            (b'S', _) => awaits_sync = false,
            _ if std::mem::replace(&mut awaits_sync, true) => continue,
            _ => {
                Report::error(code::NOT_SUPPORTED, "the console takes only simple queries").put(&mut socket.output);
                continue;
            }
        }
        backend::ready_for_query(&mut socket.output, b'I');
    }
}

async fn require_superuser(server: &Server, user: &str) -> Result<(), Report> {
    let ask = |lead: std::sync::Arc<crate::cluster::Lead>| async move { lead.is_superuser(user).await };
    if user == server.cluster.config.backend.user || with_lead(server, server.cluster.timeouts().node, ask).await? {
        return Ok(());
    }
    Err(Report::fatal(code::INSUFFICIENT_PRIVILEGE, "only superusers may use Lockstep's console"))
}

async fn answer(console: &dyn Console, query: &[u8], out: &mut BytesMut) -> Result<(), Report> {
    let commands = commands(query);
    if commands.is_empty() {
        wire::frame(out, b'I', |_| {});
    }
    for words in commands {
        // Drivers begin by setting things that mean nothing here.
        if !words[0].eq_ignore_ascii_case("set") {
            let Rows { columns, values } = console.execute(&words).await?;
            backend::describe_columns(out, columns.iter().map(|(name, type_oid)| (name.as_str(), *type_oid, false)));
            values
                .into_iter()
                .for_each(|row| backend::put_row(out, row.into_iter().map(|value| value.map(Into::into))));
        }
        wire::frame(out, b'C', |out| wire::put_text(out, words[0].to_uppercase()));
    }
    Ok(())
}

/// The words of each command. A word is in quotes or ends at a space, so that `db-1.example` needs none.
fn commands(query: &[u8]) -> Vec<Vec<String>> {
    let (mut commands, mut words, mut end) = (Vec::new(), Vec::<String>::new(), None);
    for token in Lexer::new(query, Dialect::default()) {
        let text = if token.is_string() || token.kind == Kind::Quoted { token.value() } else { token.text.into() };
        match words.last_mut() {
            _ if token.is(";") => commands.push(std::mem::take(&mut words)),
            Some(word) if end == Some(token.start) => *word += &String::from_utf8_lossy(&text),
            _ => words.push(String::from_utf8_lossy(&text).into()),
        }
        end = Some(token.end());
    }
    commands.into_iter().chain([words]).filter(|words| !words.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn words_keep_their_case_and_their_punctuation() {
        let commands = super::commands(b"add East-1 db.example 5432;; /* next */ show names database 'it''s; here'");
        assert_eq!(commands, [["add", "East-1", "db.example", "5432"], ["show", "names", "database", "it's; here"]]);
    }
}
