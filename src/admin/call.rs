//! One call of the admin port, and the OpenAPI description of them all.

use std::sync::Arc;

use axum::handler::Handler;
use axum::http::Method;
use axum::routing::{MethodRouter, on};
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use super::Proxy;

/// The schemas are JSON Schema, and null where there is nothing to describe.
pub struct Call {
    pub method: Method,
    pub path: &'static str,
    pub summary: &'static str,
    pub handler: MethodRouter<Arc<Proxy>>,
    /// Its words in the console, where `{name}` stands for a parameter.
    pub phrase: Option<&'static str>,
    pub query: Value,
    pub body: Value,
    pub answer: Value,
    media_type: &'static str,
}

fn schema<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|settings| (settings.inline_subschemas, settings.meta_schema) = (true, None));
    settings.into_generator().into_root_schema_for::<T>().to_value()
}

/// The names and the schemas of an object's fields.
pub fn fields(schema: &Value) -> impl Iterator<Item = (&String, &Value)> {
    schema["properties"].as_object().into_iter().flatten()
}

impl Call {
    /// `line` is a method and a path.
    pub fn new<T: 'static>(line: &'static str, summary: &'static str, handler: impl Handler<T, Arc<Proxy>>) -> Call {
        let (method, path) = line.split_once(' ').expect("a call has a method and a path");
        let method: Method = method.parse().expect("the method is a word");
        let handler = on(method.clone().try_into().expect("the method is a usual one"), handler);
        Call {
            method,
            path,
            summary,
            handler,
            phrase: None,
            query: Value::Null,
            body: Value::Null,
            answer: Value::Null,
            media_type: "application/json",
        }
    }

    pub fn console(self, phrase: &'static str) -> Call {
        Call { phrase: Some(phrase), ..self }
    }

    pub fn query<T: JsonSchema>(self) -> Call {
        Call { query: schema::<T>(), ..self }
    }

    pub fn body<T: JsonSchema>(self) -> Call {
        Call { body: schema::<T>(), ..self }
    }

    pub fn gives<T: JsonSchema>(self) -> Call {
        Call { answer: schema::<T>(), ..self }
    }

    pub fn gives_text(self, media_type: &'static str) -> Call {
        Call { media_type, ..self.gives::<String>() }
    }

    fn operation(&self) -> Value {
        let in_path = self.path.split('/').filter_map(|part| part.strip_circumfix('{', '}'));
        let in_path =
            in_path.map(|name| json!({ "name": name, "in": "path", "required": true, "schema": { "type": "string" } }));
        let in_query = fields(&self.query).map(|(name, schema)| {
            let is_required = self.query["required"].as_array().is_some_and(|names| names.contains(&json!(name)));
            json!({ "name": name, "in": "query", "required": is_required, "schema": schema })
        });
        let answer = if self.answer.is_null() { &json!({}) } else { &self.answer };
        let mut operation = json!({
            "summary": self.summary,
            "parameters": in_path.chain(in_query).collect::<Vec<_>>(),
            "responses": {
                "200": { "description": "Done", "content": { self.media_type: { "schema": answer } } },
                "default": { "description": "Why not, in `error`, or under /segments in `msg`", "content": { "application/json": {} } },
            },
        });
        if !self.body.is_null() {
            operation["requestBody"] =
                json!({ "required": true, "content": { "application/json": { "schema": self.body } } });
        }
        if self.path == "/health" {
            operation["security"] = json!([]);
        }
        operation
    }
}

pub fn openapi(calls: &[Call]) -> Value {
    let mut paths = Value::Object(Map::new());
    for call in calls {
        paths[call.path][call.method.as_str().to_lowercase()] = call.operation();
    }
    json!({
        "openapi": "3.1.0",
        "info": { "title": "Lockstep's admin port", "version": env!("CARGO_PKG_VERSION") },
        "components": { "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } } },
        "security": [{ "token": [] }],
        "paths": paths,
    })
}
