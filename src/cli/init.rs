//! Writes a first configuration.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, ensure};
use toml::Value;

use crate::config::{Config, Node};

#[derive(clap::Args)]
pub struct Arguments {
    /// The servers, as HOST, HOST:PORT or postgres://HOST:PORT. The first one leads, with the data that it has
    #[arg(required = true, value_name = "ADDRESS")]
    nodes: Vec<String>,
    /// A superuser on all of them
    #[arg(long, short = 'U', default_value = "postgres")]
    user: String,
    /// A file with that user's password. Without it, the password is taken from PGPASSWORD now
    #[arg(long, value_name = "FILE")]
    password_file: Option<String>,
}

pub fn run(file: &Path, Arguments { nodes, user, password_file }: Arguments) -> anyhow::Result<()> {
    ensure!(nodes.len() <= 26, "name at most 26 nodes");
    let password = match password_file {
        Some(name) => format!("{{ file = {} }}", Value::from(std::path::absolute(name)?.display().to_string())),
        None => Value::from(
            std::env::var("PGPASSWORD")
                .ok()
                .context("put the superuser's password in PGPASSWORD, or use --password-file")?,
        )
        .to_string(),
    };
    let mut text = format!(
        "listen = \"127.0.0.1:6432\"\ndata_dir = \"lockstep-data\"\n\n[admin]\nlisten = \"127.0.0.1:6480\"\ntoken = \"{:032x}\"\n\n[backend]\nuser = {}\npassword = {password}\n",
        rand::random::<u128>(),
        Value::from(user)
    );
    for (name, address) in ('a'..).zip(nodes) {
        let url = if address.contains("://") { address } else { format!("postgres://{address}") };
        let (host, port) = Node::address_in(&url).ok().with_context(|| {
            format!("write the address of node {name} as HOST, HOST:PORT or postgres://HOST:PORT, with no user")
        })?;
        text += &format!("\n[[nodes]]\nname = \"{name}\"\nhost = {}\nport = {port}\n", Value::from(host));
    }
    Config::parse(&text, file)?;
    let created = File::options().write(true).create_new(true).mode(0o600).open(file);
    created
        .and_then(|mut created| created.write_all(text.as_bytes()))
        .with_context(|| format!("cannot create {}", file.display()))?;
    println!("Wrote {}. Go on with \"lockstep check\", and then \"lockstep serve\".", file.display());
    Ok(())
}
