//! The commands for ID counters.

use serde_json::{Value, json};

use super::output::{Output, cell};
use crate::admin::client::{Client, encoded};
use crate::ids::{Key, Listing, Period};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a counter, unless it exists
    Create {
        namespace: String,
        name: String,
        /// The first ID is the one after this
        #[arg(long, default_value = "0", allow_negative_numbers = true)]
        offset: i64,
        /// The least that next_id fetches at a time
        #[arg(long, default_value = "100", allow_negative_numbers = true)]
        step: i64,
        /// Start again from the offset this often, in UTC
        #[arg(long)]
        period: Option<Period>,
    },
    /// Move a counter that was rolled back past all that it has granted, or every counter that needs it
    Repair {
        #[arg(requires = "name")]
        namespace: Option<String>,
        name: Option<String>,
    },
}

pub fn run(client: &Client, command: Option<Command>, output: Output) -> anyhow::Result<()> {
    let path = |namespace: &str, name: &str| anyhow::Ok(Key::new(namespace, name)?.parts().map(encoded).join("/"));
    match command {
        None => output.list(
            &client.call("GET", "/v1/ids")?,
            ["namespace", "name", "last_max_id", "mark", "step", "period", "refused"],
        ),
        Some(Command::Create { namespace, name, offset, step, period }) => {
            let period = period.map(|period| format!("&period={period}")).unwrap_or_default();
            client.call(
                "POST",
                &format!("/segments/distributor/{}?offset={offset}&step={step}{period}", path(&namespace, &name)?),
            )?;
            output.show(&json!({}), format!("the counter {} is there", cell(&json!(format!("{namespace}/{name}")))))
        }
        Some(Command::Repair { namespace, name }) => {
            let is_behind = |counter: &Listing| counter.refused || counter.last_max_id.unwrap_or(0) < counter.mark;
            let names: Vec<(String, String)> = match namespace.zip(name) {
                Some(one) => vec![one],
                None => client
                    .get::<Vec<Listing>>("/v1/ids", &[])?
                    .into_iter()
                    .filter(is_behind)
                    .map(|counter| (counter.namespace, counter.name))
                    .collect(),
            };
            let repair = |(namespace, name): (String, String)| {
                let answer = client.call("POST", &format!("/v1/ids/{}/repair", path(&namespace, &name)?))?;
                anyhow::Ok(json!({ "namespace": namespace, "name": name, "last_max_id": answer["last_max_id"] }))
            };
            let repaired = names.into_iter().map(repair).collect::<anyhow::Result<Vec<_>>>()?;
            let line = |one: &Value| {
                format!("{}/{} goes on after {}", cell(&one["namespace"]), cell(&one["name"]), one["last_max_id"])
            };
            let lines: Vec<_> = repaired.iter().map(line).collect();
            output.show(
                &repaired.into(),
                if lines.is_empty() { "no counter needs repair".into() } else { lines.join("\n") },
            )
        }
    }
}
