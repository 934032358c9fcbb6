//! The `lockstep` command.

mod cdc;
mod demo;
mod ids;
mod init;
mod nodes;
mod output;
mod recover;
mod remote;
mod serve;

use std::collections::BTreeMap;
use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::{CommandFactory, Parser, Subcommand};
use output::{Output, Unwell};
use serve::Hangup;
use tracing_subscriber::EnvFilter;

use crate::admin::client::{Client, Unreachable};
use crate::cdc::Manager;
use crate::config::{Admin, Config};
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
#[command(
    version,
    about,
    after_help = "Exit codes: 0 done, 1 failed, 2 wrong usage, 3 the cluster needs attention, 4 no proxy answers"
)]
struct Arguments {
    /// The configuration file
    #[arg(long, short, global = true, env = "LOCKSTEP_CONFIG", default_value = "lockstep.toml", value_name = "FILE")]
    config: PathBuf,
    /// Call this admin port, with the token in LOCKSTEP_TOKEN, and not the configured one
    #[arg(long, global = true, env = "LOCKSTEP_ADMIN", value_name = "URL")]
    admin: Option<String>,
    /// Print the proxy's answer as JSON
    #[arg(long, global = true)]
    json: bool,
    /// How the log is written to standard error
    #[arg(long, global = true, env = "LOCKSTEP_LOG_FORMAT", default_value = "text", value_name = "FORMAT")]
    log_format: LogFormat,
    #[command(subcommand)]
    command: Command,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

#[derive(Subcommand)]
enum Command {
    /// Write a configuration for these servers
    Init(init::Arguments),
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
    Remote(remote::Command),
    /// Print a script that completes these commands in a shell
    Completions { shell: clap_complete::Shell },
}

/// Runs the command that the process was started with.
pub fn main() -> ExitCode {
    main_with(Extensions::default())
}

/// The same, for a program that adds to the proxy.
pub fn main_with(extensions: Extensions) -> ExitCode {
    let Arguments { config: file, admin, json, log_format, command } = Arguments::parse();
    let filter = EnvFilter::try_from_env("LOCKSTEP_LOG").unwrap_or_else(|_| EnvFilter::new("info"));
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_target(false).with_writer(std::io::stderr);
    match log_format {
        LogFormat::Text => log.with_ansi(std::io::stderr().is_terminal()).init(),
        LogFormat::Json => log.json().flatten_event(true).init(),
    }
    let config = || anyhow::Ok(Config::load(&file)?);
    let client = || match &admin {
        Some(url) => Client::new(
            url,
            &std::env::var("LOCKSTEP_TOKEN").ok().context("put the admin token in LOCKSTEP_TOKEN")?,
            None,
        ),
        None => Client::of(&Admin::load(&file)?),
    };
    let outcome = match command {
        Command::Init(arguments) => init::run(&file, arguments),
        Command::Serve => config().and_then(|config| serve::run(config, extensions, Hangup::Reloads, |_| {})),
        Command::Demo => demo::run(extensions),
        Command::Check => config().and_then(|config| nodes::check(&config)),
        Command::Uninstall { nodes } => config().and_then(|config| nodes::uninstall(&config, &nodes)),
        Command::Remote(command) => {
            client().and_then(|client| remote::run(&client, command, Output { is_json: json }, config))
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "lockstep", &mut script);
            std::io::stdout().write_all(&script).map_err(Into::into)
        }
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    // Whoever was reading the output has all that they wanted.
    if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    eprintln!("lockstep: {error:#}");
    ExitCode::from(if error.is::<Unwell>() {
        3
    } else if error.is::<Unreachable>() {
        4
    } else {
        1
    })
}
