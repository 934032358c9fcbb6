//! The commands for changes and their consumers.

use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Context;
use serde_json::{Value, json};

use super::output::{Output, cell, table};
use crate::admin::INDEX_HEADER;
use crate::admin::client::{Client, encoded};
use crate::cdc::utility::{self, Proxy};
use crate::cdc::{SnapshotRequest, Status};
use crate::config::Config;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print changes as JSON Lines
    Tail {
        #[command(flatten)]
        scope: Scope,
        /// now, earliest, snapshot, or the position to go on after
        #[arg(long, default_value = "now")]
        from: String,
        /// Stop at the journal's present end
        #[arg(long)]
        no_follow: bool,
    },
    /// Deliver a consumer's changes from the journal's files, whenever its manager in the proxy does not
    Run { consumer: String },
    /// Give a consumer's work back to its manager in the proxy
    HandBack { consumer: String },
    /// Have tables sent whole again. With none named that is everything, which also gets over a gap
    Resend {
        consumer: String,
        #[command(flatten)]
        scope: Scope,
    },
}

#[derive(clap::Args)]
pub struct Scope {
    /// Only this database
    #[arg(long, short)]
    database: Option<String>,
    /// Only these tables, as SCHEMA.TABLE or PREFIX*
    #[arg(long, short, value_delimiter = ',')]
    table: Vec<String>,
}

impl Scope {
    fn query(&self) -> String {
        let tables = (!self.table.is_empty()).then(|| ("table", self.table.join(",")));
        self.database
            .iter()
            .map(|name| ("database", name.clone()))
            .chain(tables)
            .map(|(name, value)| format!("{name}={}&", encoded(&value)))
            .collect()
    }
}

impl Proxy for Client {
    fn snapshot(&self, request: &SnapshotRequest) -> anyhow::Result<(u64, Box<dyn Read>)> {
        let response = self.open("POST", "/v1/snapshots", &json!(request))?;
        let index = response.headers().get(INDEX_HEADER).and_then(|index| index.to_str().ok()?.parse().ok());
        Ok((index.context("the snapshot came without its index")?, Box::new(response.into_body().into_reader())))
    }
}

pub fn describe(consumers: &[Status]) -> String {
    let row = |status: &Status| {
        let note = status.error.clone().or(status.snapshot_pending.then(|| "a snapshot is due".into()));
        [json!(status.name), json!(status.worker), json!(status.position), json!(status.behind), json!(note)]
            .each_ref()
            .map(cell)
    };
    table(["consumer", "worker", "position", "behind", "note"], consumers.iter().map(row))
}

pub fn run(
    config: impl FnOnce() -> anyhow::Result<Config>,
    client: &Client,
    command: Option<Command>,
    output: Output,
) -> anyhow::Result<()> {
    let act = |consumer: &str, action: &str, result: &str| {
        output.show(
            &client.call("POST", &format!("/v1/consumers/{}/{action}", encoded(consumer)))?,
            format!("{result} {consumer}"),
        )
    };
    match command {
        None => {
            client.get::<Vec<Status>>("/v1/consumers", &[]).and_then(|all| output.show(&json!(all), describe(&all)))
        }
        Some(Command::Tail { scope, from, no_follow }) => {
            let response = client.open(
                "GET",
                &format!("/v1/changes?{}from={}&follow={}", scope.query(), encoded(&from), !no_follow),
                &Value::Null,
            )?;
            utility::copy_events(response.into_body().into_reader(), &mut std::io::BufWriter::new(std::io::stdout()))
        }
        Some(Command::Run { consumer }) => {
            let is_stopping = Arc::new(AtomicBool::new(false));
            for signal in [signal_hook::consts::SIGINT, signal_hook::consts::SIGTERM] {
                signal_hook::flag::register_conditional_shutdown(signal, 1, is_stopping.clone())?;
                signal_hook::flag::register(signal, is_stopping.clone())?;
            }
            utility::run(&config()?, &consumer, client, is_stopping)
        }
        Some(Command::HandBack { consumer }) => act(&consumer, "hand-back", "the proxy delivers for"),
        Some(Command::Resend { consumer, scope }) => {
            act(&consumer, &format!("resend?{}", scope.query()), "a snapshot is due for")
        }
    }
}
