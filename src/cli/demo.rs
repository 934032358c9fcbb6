//! The proxy over three throwaway servers.

use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::config::Config;
use crate::sandbox::{self, Sandbox};

pub fn run(extensions: super::Extensions) -> anyhow::Result<()> {
    // Ctrl-C while the servers start must not leave them behind.
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [signal_hook::consts::SIGINT, signal_hook::consts::SIGTERM, signal_hook::consts::SIGHUP] {
        signal_hook::flag::register(signal, interrupted.clone())?;
    }
    let password = format!("{:016x}", rand::random::<u64>());
    let sandbox = Sandbox::new(&password)?;
    eprintln!("Starting three PostgreSQL servers in {}", sandbox.path().display());
    let programs = sandbox::programs()?;
    let servers = ["a", "b", "c"]
        .map(|name| sandbox.server(name, &programs, "wal_level = logical"))
        .into_iter()
        .collect::<anyhow::Result<Vec<_>>>()?;
    if interrupted.load(Ordering::Relaxed) {
        return Ok(());
    }

    let port = |usual: u16| {
        TcpListener::bind((Ipv4Addr::LOCALHOST, usual)).map_or_else(|_| sandbox::free_port(), |_| Ok(usual))
    };
    let file = sandbox.path().join("lockstep.toml");
    let nodes: Vec<_> = servers.iter().map(|server| (server.name.as_str(), server.port)).collect();
    std::fs::write(&file, sandbox.configuration(port(6432)?, port(6480)?, &nodes, ""))?;
    let (program, pg_ctl, folder) = (std::env::current_exe()?, programs.join("pg_ctl"), servers[0].folder.clone());
    let as_owner = sandbox.owner().map_or(String::new(), |owner| format!("runuser -u {owner} -- "));
    super::serve::run(Config::load(&file)?, extensions, super::Hangup::Stops, move |config| {
        println!(
            "\nLockstep is ready. Connect with:\n\n  psql postgres://postgres:{password}@{}/postgres\n",
            config.listen
        );
        println!("See the nodes:    {} status --config {}", program.display(), file.display());
        println!("Watch them:       http://{}/#token={password}", config.admin.listen);
        println!("Stop the lead:    {as_owner}{} stop -D {}", pg_ctl.display(), folder.display());
        println!("\nCtrl-C stops everything and deletes the data.\n");
    })
}
