//! Calls to etcd's version 3 API, by the JSON gateway on its client port.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Error, Result};
use crate::{config, net};

/// The version of every value that Lockstep stores in etcd.
const VERSION: u32 = 1;
/// A member that has not begun to answer by then is passed over. It may be waiting for a frozen leader.
const ANSWER_PATIENCE: Duration = Duration::from_millis(700);
const PATIENCE: Duration = Duration::from_secs(5);
/// gRPC's status codes.
const INVALID_ARGUMENT: i64 = 3;
const PERMISSION_DENIED: i64 = 7;
const FAILED_PRECONDITION: i64 = 9;
const UNAUTHENTICATED: i64 = 16;

pub struct Client {
    pub settings: config::Etcd,
    agent: ureq::Agent,
    token: Mutex<Option<String>>,
    /// The member that answered last.
    preferred: AtomicUsize,
}

/// One key as etcd holds it. Numbers stay the text that the gateway makes of them.
#[derive(Deserialize)]
pub struct Entry {
    key: String,
    #[serde(default)]
    pub value: String,
    pub mod_revision: String,
}

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    version: u32,
    content: T,
}

/// A value as it is sent.
pub fn encode(content: &impl Serialize) -> String {
    BASE64.encode(serde_json::to_vec(&Stored { version: VERSION, content }).expect("names and numbers always encode"))
}

/// The keys in the answer to a range.
pub fn entries(answer: &Value) -> Vec<Entry> {
    Vec::deserialize(&answer["kvs"]).unwrap_or_default()
}

impl Entry {
    pub fn key(&self) -> String {
        String::from_utf8_lossy(&BASE64.decode(&self.key).unwrap_or_default()).into_owned()
    }

    pub fn decode<T: DeserializeOwned>(&self) -> Result<T> {
        let read = || {
            let stored: Stored<Value> = serde_json::from_slice(&BASE64.decode(&self.value)?)?;
            anyhow::ensure!(
                stored.version == VERSION,
                "it has format version {}, and this release reads version {VERSION}",
                stored.version
            );
            Ok(T::deserialize(stored.content)?)
        };
        read().map_err(|cause| Error::Unreadable { key: self.key(), cause: cause.to_string() })
    }
}

impl Client {
    pub fn new(settings: &config::Etcd) -> anyhow::Result<Arc<Client>> {
        let identity = settings.certificate.as_deref().zip(settings.key.as_deref());
        Ok(Arc::new(Client {
            agent: net::http_agent(settings.ca.as_deref(), identity)?,
            settings: settings.clone(),
            token: Mutex::default(),
            preferred: AtomicUsize::default(),
        }))
    }

    /// A key under the prefix, as it is sent.
    pub fn key(&self, name: &str) -> String {
        BASE64.encode(format!("{}{name}", self.settings.prefix))
    }

    /// One key, or all that start with a name which ends in a slash.
    pub async fn range(self: &Arc<Self>, name: &str) -> Result<Vec<Entry>> {
        let end = name.strip_suffix('/').map(|folder| self.key(&format!("{folder}0")));
        let request = json!({ "key": self.key(name), "range_end": end.unwrap_or_default() });
        self.call("kv/range", request).await.map(|answer| entries(&answer))
    }

    /// Asks the members in turn, so a request may take effect more than once, or after its error.
    pub async fn call(self: &Arc<Self>, path: &'static str, request: Value) -> Result<Value> {
        let client = self.clone();
        let ask = move || {
            let (first, count) = (client.preferred.load(Ordering::Relaxed), client.settings.endpoints().len());
            let mut causes = Vec::new();
            for member in (first..first + count).map(|member| member % count) {
                match client.call_member(member, path, &request) {
                    Err(Error::Unavailable(cause)) => causes.push(cause),
                    outcome => return outcome.inspect(|_| client.preferred.store(member, Ordering::Relaxed)),
                }
            }
            causes.sort();
            Err(Error::Unavailable(causes.join("; ")))
        };
        tokio::task::spawn_blocking(ask).await.unwrap_or(Err(Error::Deposed))
    }

    /// It blocks.
    pub fn call_member(&self, member: usize, path: &str, request: &Value) -> Result<Value> {
        let mut token = self.token.lock().clone();
        if let (None, Some(name), Some(password)) = (&token, &self.settings.user, &self.settings.password) {
            let login = json!({ "name": name, "password": password.expose() });
            token = match self.post(member, "auth/authenticate", &login, None, 3 * ANSWER_PATIENCE) {
                // Clients get their passwords before it is enabled.
                Err(Error::Refused(message)) if message.contains("authentication is not enabled") => None,
                answer => answer?["token"].as_str().map(String::from),
            };
            self.token.lock().clone_from(&token);
        }
        self.post(member, path, request, token, ANSWER_PATIENCE)
    }

    fn post(
        &self,
        member: usize,
        path: &str,
        body: &Value,
        token: Option<String>,
        patience: Duration,
    ) -> Result<Value> {
        let endpoint = &self.settings.endpoints()[member];
        let unavailable = |cause: &dyn std::fmt::Display| Error::Unavailable(format!("{endpoint}: {cause}"));
        let mut request = self.agent.post(format!("{endpoint}/v3/{path}"));
        if let Some(token) = &token {
            request = request.header("Authorization", token);
        }
        let limits = request.config().timeout_connect(Some(patience)).timeout_recv_response(Some(patience));
        let response =
            limits.timeout_global(Some(PATIENCE)).build().send_json(body).map_err(|error| unavailable(&error))?;
        let status = response.status();
        let text = response.into_body().into_with_config().read_to_string().map_err(|error| unavailable(&error))?;
        let answer: Value = serde_json::from_str(&text).map_err(|_| {
            let said = format!("{status} {:.200}", text.trim());
            let needs =
                "It needs enable-grpc-gateway, and with users enabled, a client certificate without a common name";
            if status.is_client_error() {
                Error::Refused(format!("{endpoint} answers {said}. {needs}"))
            } else {
                unavailable(&said)
            }
        })?;
        let message = answer["message"].as_str().unwrap_or(status.as_str());
        match answer["code"].as_i64() {
            _ if status.is_success() => Ok(answer),
            // The token has expired, or is older than a change of etcd's users.
            Some(UNAUTHENTICATED | INVALID_ARGUMENT) if token.is_some() => {
                self.token.lock().take_if(|current| Some(&*current) == token.as_ref());
                Err(unavailable(&message))
            }
            // Authentication has been enabled since the login was tried.
            _ if message.contains("user name is empty") && self.settings.user.is_some() => Err(unavailable(&message)),
            Some(INVALID_ARGUMENT | PERMISSION_DENIED | FAILED_PRECONDITION | UNAUTHENTICATED) => {
                Err(Error::Refused(message.into()))
            }
            _ if message.contains("space exceeded") => Err(Error::Refused(format!("{message}. Compact it"))),
            _ => Err(unavailable(&message)),
        }
    }
}
