//! Calls the admin port of a running proxy.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Context, bail};
use serde::de::DeserializeOwned;
use serde_json::Value;
use ureq::Agent;
use ureq::http::Response;

use crate::config::Admin;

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
        let agent = Agent::config_builder().proxy(None).http_status_as_error(false).build().into();
        Client { agent, address, authorization: format!("Bearer {}", admin.token.expose()) }
    }

    pub fn get<T: DeserializeOwned>(&self, path: &str, query: &[(&str, &str)]) -> anyhow::Result<T> {
        self.read(
            self.agent
                .get(self.url(path))
                .header("Authorization", &self.authorization)
                .query_pairs(query.iter().copied())
                .call(),
        )
    }

    pub fn post(&self, path: &str, body: &Value) -> anyhow::Result<Value> {
        self.read(self.agent.post(self.url(path)).header("Authorization", &self.authorization).send_json(body))
    }

    /// A call without a body.
    pub fn call(&self, method: &str, path: &str) -> anyhow::Result<Value> {
        let request = ureq::http::Request::builder()
            .method(method)
            .uri(self.url(path))
            .header("Authorization", &self.authorization);
        self.read(self.agent.run(request.body("")?))
    }

    fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    fn read<T: DeserializeOwned>(&self, response: Result<Response<ureq::Body>, ureq::Error>) -> anyhow::Result<T> {
        let response = response.with_context(|| format!("no proxy answers on the admin port {}", self.address))?;
        let status = response.status();
        let body = response.into_body().into_with_config().limit(u64::MAX).read_to_vec()?;
        let answer: Value = serde_json::from_slice(if body.is_empty() { b"null" } else { &body })
            .with_context(|| format!("the admin port answered {status}"))?;
        if !status.is_success() {
            bail!("{}", answer["error"].as_str().or(answer["msg"].as_str()).unwrap_or(status.as_str()));
        }
        Ok(serde_json::from_value(answer)?)
    }
}
