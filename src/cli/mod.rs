//! The `lockstep` command.

mod cdc;
mod demo;
mod ids;
mod nodes;
mod recover;
mod remote;
mod serve;

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tracing_subscriber::EnvFilter;

use crate::cdc::Manager;
use crate::config::Config;
use crate::recovery::Catalogue;

/// What a program that embeds the proxy can add to it.
#[derive(Default)]
pub struct Extensions {
    /// Recovery components and strategies.
    pub recovery: Catalogue,
    /// Managers, by the name of their consumer in the configuration.
    pub managers: BTreeMap<String, Box<dyn Manager>>,
}

#[derive(Parser)]
#[command(version, about)]
struct Arguments {
    /// The configuration file
    #[arg(long, short, global = true, env = "LOCKSTEP_CONFIG", default_value = "lockstep.toml", value_name = "FILE")]
    config: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the proxy
    Serve,
    /// Run the proxy over three throwaway PostgreSQL servers, until Ctrl-C
    Demo,
    /// Say what each node lacks, and how to fix it
    Check,
    /// Take Lockstep out of nodes, and leave them as plain PostgreSQL
    Uninstall {
        /// The nodes; all of them if none is named
        nodes: Vec<String>,
    },
    #[command(flatten)]
    Remote(Remote),
}

/// The commands that a running proxy carries out.
#[derive(Subcommand)]
enum Remote {
    /// Show the state of each node
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Bring a node back into service, and mend it if need be
    Activate {
        node: String,
        #[command(flatten)]
        how: recover::How,
        /// Say what would change, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Compare the rows and schemas of the active nodes. It fails if they differ
    Verify {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show the change consumers, follow changes, or deliver them
    Cdc {
        #[command(subcommand)]
        command: Option<cdc::Command>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// List, create and repair ID counters
    Ids {
        #[command(subcommand)]
        command: Option<ids::Command>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Take an image of all databases, for rollback and restore
    Image,
    /// Rebuild an empty server as the cluster was at some moment
    Restore {
        /// A time with its zone, or a position
        #[arg(long, value_name = "TIME|POSITION")]
        until: String,
        host: String,
        #[arg(default_value = "5432")]
        port: NonZeroU16,
    },
    /// Take a node out of service, until it is activated
    Deactivate {
        node: String,
        /// Even if writes then stop
        #[arg(long)]
        force: bool,
    },
    /// Make a node the lead
    Promote {
        node: String,
        /// Even if it lacks commits, which are then lost
        #[arg(long)]
        force: bool,
    },
    /// Add a node that is empty, identical to the lead, or a base backup of a member
    Add {
        node: String,
        host: String,
        #[arg(default_value = "5432")]
        port: NonZeroU16,
        #[command(flatten)]
        how: recover::How,
    },
    /// Take a node out of the cluster
    Remove {
        node: String,
        /// Even if writes then stop
        #[arg(long)]
        force: bool,
    },
    /// List a database's name entries: its creates, renames, truncates, removes and other changes
    Names {
        #[arg(long, short, default_value = "postgres")]
        database: String,
        /// Read this node's log, and not the lead's
        #[arg(long)]
        node: Option<String>,
        /// Say whether this node's log is the same
        #[arg(long, value_name = "NODE", conflicts_with = "json")]
        compare: Option<String>,
        /// Dump the entries whole, as JSON Lines
        #[arg(long)]
        json: bool,
    },
}

/// Runs the command that the process was started with.
pub fn main() -> ExitCode {
    main_with(Extensions::default())
}

/// The same, for a program that adds to the proxy.
pub fn main_with(extensions: Extensions) -> ExitCode {
    let Arguments { config: file, command } = Arguments::parse();
    let filter = EnvFilter::try_from_env("LOCKSTEP_LOG").unwrap_or_else(|_| EnvFilter::new("info"));
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .with_ansi(std::io::stderr().is_terminal())
        .with_writer(std::io::stderr)
        .init();
    let config = || anyhow::Ok(Config::load(&file)?);
    let outcome = match command {
        Command::Serve => config().and_then(|config| serve::run(config, extensions, |_| {})),
        Command::Demo => demo::run(extensions),
        Command::Check => config().and_then(|config| nodes::check(&config)),
        Command::Uninstall { nodes } => config().and_then(|config| nodes::uninstall(&config, &nodes)),
        Command::Remote(command) => config().and_then(|config| remote::run(&config, command)),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever was reading the output has all that they wanted.
        Err(error)
            if error
                .downcast_ref::<std::io::Error>()
                .is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("lockstep: {error:#}");
            ExitCode::FAILURE
        }
    }
}
