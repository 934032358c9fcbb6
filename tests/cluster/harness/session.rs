//! A tokio-postgres connection, with results as text.

use postgres::{Client, Error, NoTls, SimpleQueryMessage};

use super::PASSWORD;

pub struct Session(pub Client);

/// An error's SQLSTATE, or "closed" if the connection ended without one.
pub fn code(error: &Error) -> &str {
    error.code().map_or("closed", |state| state.code())
}

impl Session {
    pub fn open(port: u16, user: &str, database: &str) -> Result<Session, Error> {
        postgres::Config::new()
            .host("127.0.0.1")
            .port(port)
            .user(user)
            .password(PASSWORD)
            .dbname(database)
            .connect(NoTls)
            .map(Session)
    }

    /// Sends one simple Query. Gives the last rows that it returned, a line each, with `|` between columns.
    pub fn attempt(&mut self, sql: &str) -> Result<String, Error> {
        let mut rows = Vec::new();
        for message in self.0.simple_query(sql)? {
            match message {
                SimpleQueryMessage::RowDescription(_) => rows.clear(),
                SimpleQueryMessage::Row(row) => rows.push(
                    (0..row.len()).map(|column| row.get(column).unwrap_or_default()).collect::<Vec<_>>().join("|"),
                ),
                _ => {}
            }
        }
        Ok(rows.join("\n"))
    }

    #[track_caller]
    pub fn run(&mut self, sql: &str) -> String {
        self.attempt(sql).map_err(|error| format!("{sql}: {error:?}")).unwrap()
    }

    /// Sends each statement as a Query of its own.
    #[track_caller]
    pub fn each(&mut self, statements: &[&str]) {
        for statement in statements {
            self.run(statement);
        }
    }

    /// Gives the SQLSTATE of a statement that must fail.
    #[track_caller]
    pub fn fails(&mut self, sql: &str) -> String {
        code(&self.attempt(sql).expect_err(sql)).to_owned()
    }
}
