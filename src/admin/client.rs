//! Calls the admin port of a running proxy.

use std::path::Path;

use anyhow::{Context, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;
use ureq::Agent;
use ureq::http::{Request, Response};

use crate::config::Admin;
use crate::net;

pub struct Client {
    agent: Agent,
    url: String,
    authorization: String,
}

#[derive(Debug, thiserror::Error)]
#[error("no proxy answers on the admin port {0}")]
pub struct Unreachable(String);

/// Text for a part of a URL.
pub fn encoded(text: &str) -> String {
    percent_encoding::utf8_percent_encode(text, percent_encoding::NON_ALPHANUMERIC).to_string()
}

/// The message in an answer that is an error.
pub fn complaint(answer: &Value) -> Option<&str> {
    answer["error"].as_str().or(answer["msg"].as_str())
}

impl Client {
    pub fn new(url: &str, token: &str, authorities: Option<&Path>) -> anyhow::Result<Client> {
        ensure!(
            url.starts_with("http://") || url.starts_with("https://"),
            "write the admin port's address as http://HOST:PORT or https://HOST:PORT"
        );
        Ok(Client {
            agent: net::http_agent(authorities, None)?,
            url: url.trim_end_matches('/').into(),
            authorization: format!("Bearer {token}"),
        })
    }

    pub fn of(admin: &Admin) -> anyhow::Result<Client> {
        let url = admin.url(if admin.listen.is_ipv4() { "127.0.0.1" } else { "[::1]" });
        Client::new(&url, admin.token.expose(), admin.tls.as_ref().and_then(|tls| tls.ca.as_deref()))
    }

    pub fn is_healthy(&self) -> anyhow::Result<bool> {
        Ok(self.send("GET", "/health", &Value::Null)?.status().is_success())
    }

    pub fn get<T: DeserializeOwned>(&self, path: &str, query: &[(&str, &str)]) -> anyhow::Result<T> {
        read(self.open("GET", &format!("{path}?{}", serde_urlencoded::to_string(query)?), &Value::Null)?)
    }

    pub fn post(&self, path: &str, body: &Value) -> anyhow::Result<Value> {
        read(self.open("POST", path, body)?)
    }

    /// A call without a body.
    pub fn call(&self, method: &str, path: &str) -> anyhow::Result<Value> {
        read(self.open(method, path, &Value::Null)?)
    }

    fn send(&self, method: &str, path: &str, body: &Value) -> anyhow::Result<Response<ureq::Body>> {
        let request = Request::builder().method(method).uri(format!("{}{path}", self.url));
        let request = request.header("Authorization", &self.authorization).header("Content-Type", "application/json");
        let response = self.agent.run(request.body(if body.is_null() { String::new() } else { body.to_string() })?);
        response.with_context(|| Unreachable(self.url.clone()))
    }

    /// Makes a call, and gives its answer if that is a success.
    pub fn open(&self, method: &str, path: &str, body: &Value) -> anyhow::Result<Response<ureq::Body>> {
        let response = self.send(method, path, body)?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let answer: Value = read(response).with_context(|| format!("the admin port answered {status}"))?;
        bail!("{}", complaint(&answer).unwrap_or(status.as_str()));
    }
}

fn read<T: DeserializeOwned>(response: Response<ureq::Body>) -> anyhow::Result<T> {
    let body = response.into_body().into_with_config().limit(u64::MAX).read_to_vec()?;
    Ok(serde_json::from_slice(if body.is_empty() { b"null" } else { &body })?)
}
