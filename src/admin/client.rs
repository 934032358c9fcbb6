//! Calls the admin port of a running proxy.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Context, bail};
use serde::de::DeserializeOwned;
use serde_json::Value;
use ureq::Agent;
use ureq::http::{Request, Response};

use crate::config::Admin;
use crate::net;

pub struct Client {
    agent: Agent,
    address: SocketAddr,
    authorization: String,
}

impl Client {
    pub fn new(admin: &Admin) -> Client {
        let mut address = admin.listen;
        if address.ip().is_unspecified() {
            address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
        }
        Client { agent: net::http_agent(None), address, authorization: format!("Bearer {}", admin.token.expose()) }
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

    /// Makes a call, and gives its answer if that is a success.
    pub fn open(&self, method: &str, path: &str, body: &Value) -> anyhow::Result<Response<ureq::Body>> {
        let request = Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        let request = request.header("Authorization", &self.authorization).header("Content-Type", "application/json");
        let response = self.agent.run(request.body(if body.is_null() { String::new() } else { body.to_string() })?);
        let response = response.with_context(|| format!("no proxy answers on the admin port {}", self.address))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let answer: Value = read(response).with_context(|| format!("the admin port answered {status}"))?;
        bail!("{}", answer["error"].as_str().or(answer["msg"].as_str()).unwrap_or(status.as_str()));
    }
}

fn read<T: DeserializeOwned>(response: Response<ureq::Body>) -> anyhow::Result<T> {
    let body = response.into_body().into_with_config().limit(u64::MAX).read_to_vec()?;
    Ok(serde_json::from_slice(if body.is_empty() { b"null" } else { &body })?)
}
