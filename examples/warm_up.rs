//! The `lockstep` command with a recovery component of its own.
//!
//! The component's backup side notes each checkpoint in a file. Its recovery side gathers the planner's
//! statistics on a node, so that the node's first reads get good plans:
//!
//! ```sh
//! cargo run --example warm_up -- serve
//! lockstep activate b --strategy warm
//! ```

use std::process::ExitCode;

use lockstep::cli::Extensions;
use lockstep::recovery::{BoxFuture, Catalogue, Checkpoint, Component, Job, Result, Service};

struct Statistics;

impl Component for Statistics {
    fn name(&self) -> &str {
        "statistics"
    }

    fn on_checkpoint<'a>(&'a self, service: &'a Service, checkpoint: &'a Checkpoint) -> BoxFuture<'a, Result> {
        Box::pin(async {
            Ok(tokio::fs::write(service.folder().join("last-checkpoint"), format!("{:?}\n", checkpoint.positions))
                .await?)
        })
    }

    fn needs_recovery<'a>(&'a self, job: &'a Job) -> BoxFuture<'a, Result<bool>> {
        Box::pin(async {
            for database in job.databases() {
                if !job
                    .execute(&database, "SELECT FROM pg_stat_user_tables WHERE n_mod_since_analyze > 0")
                    .await?
                    .is_empty()
                {
                    return Ok(true);
                }
            }
            Ok(false)
        })
    }

    fn recover<'a>(&'a self, job: &'a Job) -> BoxFuture<'a, Result> {
        Box::pin(async {
            for database in job.databases() {
                job.execute(&database, "ANALYZE").await?;
            }
            Ok(())
        })
    }
}

fn main() -> ExitCode {
    let recovery =
        Catalogue::default().with_component(Statistics).with_strategy("warm", &["diff", "statistics", "replay"]);
    lockstep::cli::main_with(Extensions { recovery, ..Extensions::default() })
}
