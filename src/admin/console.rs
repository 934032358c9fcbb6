//! The SQL console's commands. Each is a call of the admin port, made in process.
//!
//! A command is a call's phrase, and then any of its other query parameters: a flag by its name alone,
//! and the rest by name and value, as in `ACTIVATE b STRATEGY differential FORCE`.

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::http::{Request, StatusCode, header};
use futures_util::future::BoxFuture;
use serde_json::{Map, Value, json};
use tower::ServiceExt;

use super::call::{Call, fields};
use super::client::encoded;
use crate::session::console::{Console, Rows};
use crate::wire::backend::{INT8, Report, TEXT, code};

pub struct Commands {
    pub calls: Vec<Call>,
    pub router: Router,
}

fn parameter(word: &str) -> Option<&str> {
    word.strip_circumfix('{', '}')
}

fn has_type(schema: &Value, name: &str) -> bool {
    schema["type"] == name || schema["type"][0] == name
}

fn usage(call: &Call, phrase: &str) -> String {
    let options = fields(&call.query).filter(|(name, _)| !phrase.contains(&format!("{{{name}}}")));
    let option = |(name, schema): (&String, &Value)| {
        format!(" [{}{}]", name.to_uppercase(), if has_type(schema, "boolean") { "" } else { " value" })
    };
    phrase.replace(['{', '}'], "") + &options.map(option).collect::<String>()
}

/// The request that these words stand for, if they are this call's.
fn request(call: &Call, words: &[String]) -> Option<Request<Body>> {
    let (mut words, mut path, mut query, mut body) = (words.iter(), call.path.to_owned(), String::new(), Map::new());
    for part in call.phrase?.split(' ') {
        let word = words.next()?;
        match parameter(part).map(|name| (name, &call.body["properties"][name])) {
            None => word.eq_ignore_ascii_case(part).then_some(())?,
            Some(_) if call.path.contains(part) => path = path.replace(part, &encoded(word)),
            Some((name, Value::Null)) => query += &format!("{name}={}&", encoded(word)),
            Some((name, schema)) => {
                let number = word.parse::<i64>().ok().filter(|_| has_type(schema, "integer"));
                body.insert(name.into(), number.map_or(json!(word), Value::from));
            }
        }
    }
    while let Some(word) = words.next() {
        let (name, schema) = fields(&call.query).find(|(name, _)| name.eq_ignore_ascii_case(word))?;
        query += &format!("{name}={}&", encoded(if has_type(schema, "boolean") { "true" } else { words.next()? }));
    }
    let request = Request::builder().method(&call.method).uri(format!("{path}?{query}"));
    let body = if body.is_empty() { String::new() } else { Value::Object(body).to_string() };
    request.header(header::CONTENT_TYPE, "application/json").body(body.into()).ok()
}

/// A list as rows, and anything else as one row.
fn rows(answer: Value, schema: &Value) -> Rows {
    let (items, schema) =
        if let Value::Array(items) = answer { (items, &schema["items"]) } else { (vec![answer], schema) };
    let items: Vec<_> =
        items.into_iter().map(|item| if item.is_object() { item } else { json!({ "name": item }) }).collect();
    let mut columns: Vec<_> = fields(schema)
        .map(|(name, schema)| (name.clone(), if has_type(schema, "integer") { INT8 } else { TEXT }))
        .collect();
    if columns.is_empty() {
        columns.extend(
            items.first().and_then(Value::as_object).into_iter().flatten().map(|(name, _)| (name.clone(), TEXT)),
        );
    }
    let text =
        |value: &Value| (!value.is_null()).then(|| value.as_str().map_or_else(|| value.to_string(), String::from));
    let values = items.iter().map(|item| columns.iter().map(|(name, _)| text(&item[name])).collect()).collect();
    Rows { columns, values }
}

impl Commands {
    fn phrases(&self) -> impl Iterator<Item = (&Call, &str)> {
        self.calls.iter().filter_map(|call| Some((call, call.phrase?)))
    }

    async fn run(&self, words: &[String]) -> Result<Rows, Report> {
        if words.join(" ").eq_ignore_ascii_case("show help") {
            let help =
                self.phrases().map(|(call, phrase)| json!({ "command": usage(call, phrase), "meaning": call.summary }));
            return Ok(rows(help.collect(), &Value::Null));
        }
        let Some((call, request)) = self.calls.iter().find_map(|call| Some((call, request(call, words)?))) else {
            let similar = self.phrases().filter(|(_, phrase)| {
                phrase.split(' ').next().is_some_and(|first| first.eq_ignore_ascii_case(&words[0]))
            });
            let hint = match similar.collect::<Vec<_>>()[..] {
                [(call, phrase)] => format!("Write {}.", usage(call, phrase)),
                _ => "SHOW HELP lists them.".into(),
            };
            return Err(
                Report::error(code::SYNTAX_ERROR, "this is not a command of Lockstep's console").with(b'H', hint)
            );
        };
        let Ok(response) = self.router.clone().oneshot(request).await;
        let status = response.status();
        let body = to_bytes(response.into_body(), usize::MAX).await.unwrap_or_default();
        let answer: Value = serde_json::from_slice(&body).unwrap_or_else(|_| json!({ "done": status.is_success() }));
        if status.is_success() {
            return Ok(rows(answer, &call.answer));
        }
        let code = if status == StatusCode::CONFLICT { code::WRONG_STATE } else { code::INVALID_ARGUMENT };
        Err(Report::error(code, super::client::complaint(&answer).unwrap_or(status.as_str()).replace('\0', "")))
    }
}

impl Console for Commands {
    fn execute<'a>(&'a self, words: &'a [String]) -> BoxFuture<'a, Result<Rows, Report>> {
        Box::pin(self.run(words))
    }
}
