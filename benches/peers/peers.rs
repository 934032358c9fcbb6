//! The other ways to keep three copies, set up as their own manuals say.

use std::fs::File;
use std::process::Child;

use lockstep::sandbox::{self, Sandbox};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use crate::SETTINGS;
use crate::harness::{Node, PASSWORD, Session, until};

pub struct Peer {
    pub name: &'static str,
    pub port: u16,
    proxy: Child,
    pub nodes: Vec<Node>,
}

fn node(sandbox: &Sandbox, name: &str, is_linked: bool) -> Node {
    let mut node = Node::new(sandbox, name, &sandbox::programs().unwrap(), &format!("{SETTINGS}\nwal_level = replica"));
    if is_linked {
        node.put_behind_a_link();
    }
    node
}

impl Peer {
    /// Pgpool-II sending every write statement to three servers. With `is_linked` they can be delayed.
    pub fn pgpool(is_linked: bool) -> Peer {
        let sandbox = Sandbox::new(PASSWORD).unwrap();
        let nodes: Vec<Node> = ["a", "b", "c"].map(|name| node(&sandbox, name, is_linked)).into();
        let (port, folder) = (sandbox::free_port().unwrap(), sandbox.path().display());
        let mut settings = format!(
            "backend_clustering_mode = 'native_replication'\nlisten_addresses = '127.0.0.1'\nport = {port}\n\
             pcp_listen_addresses = '127.0.0.1'\npcp_port = {}\npid_file_name = '{folder}/pgpool.pid'\npool_passwd = '{folder}/passwords'\n\
             num_init_children = 70\nmax_pool = 2\nload_balance_mode = on\nsr_check_period = 0\n",
            sandbox::free_port().unwrap()
        );
        settings.extend(
            ["socket_dir", "pcp_socket_dir", "wd_ipc_socket_dir", "logdir"]
                .map(|name| format!("{name} = '{folder}'\n")),
        );
        settings.extend(nodes.iter().enumerate().map(|(n, node)| {
            format!("backend_hostname{n} = '127.0.0.1'\nbackend_port{n} = {}\nbackend_weight{n} = 1\n", node.address())
        }));
        for (name, content) in [
            ("pgpool.conf", settings),
            ("pcp.conf", String::new()),
            ("passwords", format!("postgres:TEXT{PASSWORD}\n")),
        ] {
            sandbox.write(name, &content).unwrap();
        }
        let (pcp, conf) = (format!("{folder}/pcp.conf"), format!("{folder}/pgpool.conf"));
        Peer::start("Pgpool-II", &sandbox, &["pgpool", "-n", "-D", "-F", &pcp, "-f", &conf], port, nodes)
    }

    /// PgBouncer before a primary whose commits wait until two physical standbys have applied them.
    pub fn streaming(is_linked: bool) -> Peer {
        let sandbox = Sandbox::new(PASSWORD).unwrap();
        let mut nodes = vec![node(&sandbox, "a", is_linked)];
        let primary = nodes[0].address();
        for name in ["b", "c"] {
            nodes[0].back_up(name);
            sandbox.write(&format!("{name}/standby.signal"), "").unwrap();
            let standby = nodes[0].start_copy(
                name,
                &format!(
                    "cluster_name = {name}\nprimary_conninfo = 'host=127.0.0.1 port={primary} password={PASSWORD}'"
                ),
            );
            nodes.push(standby);
        }
        nodes[0].server.configure("synchronous_standby_names = '2 (b, c)'\nsynchronous_commit = remote_apply").unwrap();
        nodes[0].sql("SELECT pg_reload_conf()");
        until("both standbys are synchronous", || {
            nodes[0].sql("SELECT count(*) FROM pg_stat_replication WHERE sync_state = 'sync'") == "2"
        });

        Peer::pool("streaming", &sandbox, "session", nodes)
    }

    /// PgBouncer before one server.
    pub fn pgbouncer(mode: &str) -> Peer {
        let sandbox = Sandbox::new(PASSWORD).unwrap();
        Peer::pool("PgBouncer", &sandbox, mode, vec![node(&sandbox, "a", false)])
    }

    pub fn pid(&self) -> u32 {
        self.proxy.id()
    }

    fn pool(name: &'static str, sandbox: &Sandbox, mode: &str, nodes: Vec<Node>) -> Peer {
        let (port, primary, size) =
            (sandbox::free_port().unwrap(), nodes[0].address(), if mode == "session" { 280 } else { 20 });
        let settings = format!(
            "[databases]\n* = host=127.0.0.1 port={primary}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n\
             auth_type = scram-sha-256\nauth_file = users\npool_mode = {mode}\nmax_client_conn = 300\ndefault_pool_size = {size}\nlog_connections = 0\nlog_disconnections = 0\n"
        );
        sandbox
            .write("users", &format!("\"postgres\" \"{PASSWORD}\"\n"))
            .and(sandbox.write("pgbouncer.ini", &settings))
            .unwrap();
        Peer::start(name, sandbox, &["pgbouncer", "pgbouncer.ini"], port, nodes)
    }

    fn start(name: &'static str, sandbox: &Sandbox, command: &[&str], port: u16, nodes: Vec<Node>) -> Peer {
        let log = File::create(sandbox.path().join("proxy.log")).unwrap();
        let peer = Peer {
            name,
            port,
            proxy: sandbox.command(command[0]).args(&command[1..]).stderr(log).spawn().unwrap(),
            nodes,
        };
        until("the peer serves", || Session::open(port, "postgres", "postgres").is_ok());
        peer
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = killpg(Pid::from_raw(self.proxy.id() as i32), Signal::SIGINT);
        let _ = self.proxy.wait();
    }
}
