//! Headless Chromium, driven over WebDriver.

use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::consumer::Process;
use super::{Cluster, agent, eventually, until};

pub struct Browser {
    session: String,
    _driver: Process,
    /// Apart from the sandbox, where Chromium's processes may not write once they drop root's powers.
    _scratch: TempDir,
}

/// Gives nothing if the command fails.
fn command(url: &str, body: Value) -> Option<Value> {
    let mut response = agent().post(url).send_json(body).ok().filter(|response| response.status() == 200)?;
    Some(response.body_mut().read_json::<Value>().unwrap()["value"].take())
}

impl Browser {
    pub fn open(cluster: &Cluster) -> Browser {
        let port = lockstep::sandbox::free_port().unwrap();
        let scratch = TempDir::new().unwrap();
        let driver = Command::new("chromedriver")
            .arg(format!("--port={port}"))
            .env("TMPDIR", scratch.path())
            .stdout(Stdio::null())
            .spawn();
        let (driver, url) =
            (Process(driver.expect("chromedriver is installed")), format!("http://127.0.0.1:{port}/session"));
        let flags = [
            "--headless",
            "--no-sandbox",
            "--disable-dev-shm-usage",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ];
        let wishes = json!({ "capabilities": { "alwaysMatch": { "goog:chromeOptions": { "args": flags } } } });
        let session = eventually("Chromium starts", || command(&url, wishes.clone()));
        let browser = Browser {
            session: format!("{url}/{}", session["sessionId"].as_str().unwrap()),
            _driver: driver,
            _scratch: scratch,
        };
        browser.call("url", json!({ "url": format!("http://127.0.0.1:{}/", cluster.admin_port) })).unwrap();
        browser
    }

    fn call(&self, path: &str, body: Value) -> Option<Value> {
        command(&format!("{}/{path}", self.session), body)
    }

    /// Waits until an element is there and takes the action.
    #[track_caller]
    fn act(&self, selector: &str, action: &str, body: Value) {
        eventually(&format!("{selector} takes a {action}"), || {
            let found = self.call("element", json!({ "using": "css selector", "value": selector }))?;
            self.call(&format!("element/{}/{action}", found.as_object()?.values().next()?.as_str()?), body.clone())
        });
    }

    pub fn click(&self, selector: &str) {
        self.act(selector, "click", json!({}));
    }

    pub fn enter(&self, selector: &str, text: &str) {
        self.act(selector, "value", json!({ "text": format!("{text}\n") }));
    }

    pub fn evaluate(&self, expression: &str) -> Value {
        self.call("execute/sync", json!({ "script": format!("return {expression}"), "args": [] })).unwrap()
    }

    #[track_caller]
    pub fn await_text(&self, selector: &str, words: &str) {
        let text = || self.evaluate(&format!("document.querySelector({selector:?})?.innerText"));
        until(&format!("{selector} shows {words:?}"), || text().as_str().is_some_and(|text| text.contains(words)));
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = agent().delete(&self.session).call();
    }
}
