//! Two proxies and an etcd cluster. The [`Cluster`]'s methods go to one proxy at a time.

use std::fs::{self, File};
use std::mem::swap;
use std::process::Command;

use lockstep::sandbox;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::consumer::Process;
use super::link::{Condition, Link};
use super::{Cluster, Proxy, until};

pub struct Member {
    pub port: u16,
    command: Command,
    process: Option<Process>,
}

pub struct Pair {
    pub cluster: Cluster,
    /// The proxy that the cluster's methods do not go to.
    other: Proxy,
    pub etcd: Vec<Member>,
    /// For each proxy, by its port: its ways to etcd's members, and its ways to and from all else.
    links: Vec<(u16, Vec<Link>, Vec<Link>)>,
}

impl Member {
    /// Starts a cluster. `flags` go to each member.
    pub fn start_all(cluster: &Cluster, count: usize, scheme: &str, flags: &[&str]) -> Vec<Member> {
        let peers: Vec<_> = (0..count).map(|_| format!("http://127.0.0.1:{}", sandbox::free_port().unwrap())).collect();
        let all: Vec<_> = peers.iter().enumerate().map(|(number, peer)| format!("etcd{number}={peer}")).collect();
        let start = |(number, peer): (usize, &String)| {
            let (port, mut command) = (sandbox::free_port().unwrap(), Command::new("etcd"));
            let (name, url) = (format!("etcd{number}"), format!("{scheme}://127.0.0.1:{port}"));
            command.current_dir(cluster.sandbox.path()).env_clear().env("PATH", std::env::var_os("PATH").unwrap());
            command.args(["--name", &name, "--listen-client-urls", &url, "--advertise-client-urls", &url]).args(flags);
            command.args([
                "--listen-peer-urls",
                peer,
                "--initial-advertise-peer-urls",
                peer,
                "--initial-cluster",
                &all.join(","),
            ]);
            command.stderr(File::create(cluster.sandbox.path().join(name).with_extension("log")).unwrap());
            let mut member = Member { port, command, process: None };
            member.start();
            member
        };
        peers.iter().enumerate().map(start).collect()
    }

    pub fn start(&mut self) {
        self.process = Some(Process(self.command.spawn().expect("etcd is installed")));
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.process.as_ref().unwrap().0.id() as i32), signal).unwrap();
    }

    /// Runs etcdctl against it.
    pub fn control(&self, arguments: &[&str]) -> anyhow::Result<String> {
        sandbox::run(Command::new("etcdctl").arg(format!("--endpoints=127.0.0.1:{}", self.port)).args(arguments))
    }
}

impl Pair {
    /// Gives a cluster's configuration to a second proxy too, and both an `[etcd]` table with these lines.
    /// With `can_be_cut`, each has links of its own to the nodes, etcd and the other.
    pub fn unstarted(mut cluster: Cluster, etcd: Vec<Member>, lines: &str, can_be_cut: bool) -> Pair {
        let folder = cluster.sandbox.path().join("second");
        fs::create_dir(&folder).unwrap();
        let other = Proxy::new(&folder);
        let text = fs::read_to_string(&cluster.proxy.config).unwrap();
        let moved = [(cluster.proxy.port, other.port), (cluster.proxy.admin_port, other.admin_port)];
        let text = moved.iter().fold(text, |text, (from, to)| text.replace(&format!(":{from}\""), &format!(":{to}\"")));
        fs::write(&other.config, text).unwrap();
        cluster.other_log = Some(other.log_file());
        let mut pair = Pair { cluster, other, etcd, links: Vec::new() };
        for _ in 0..2 {
            let (cluster, mut to_etcd, mut to_others) = (&pair.cluster, Vec::new(), Vec::new());
            let through =
                |links: &mut Vec<Link>, port| if can_be_cut { links.push_mut(Link::to(port)).port } else { port };
            for node in &cluster.nodes {
                let [from, to] =
                    [node.address(), through(&mut to_others, node.address())].map(|port| format!("port = {port}\n"));
                cluster.edit(&from, &to);
            }
            let endpoints: Vec<_> =
                pair.etcd.iter().map(|member| format!("127.0.0.1:{}", through(&mut to_etcd, member.port))).collect();
            let advertise = through(&mut to_others, cluster.proxy.port);
            cluster.edit(
                "[admin]",
                &format!("[etcd]\nendpoints = {endpoints:?}\nadvertise = '127.0.0.1:{advertise}'\n{lines}\n[admin]"),
            );
            pair.links.push((cluster.proxy.port, to_etcd, to_others));
            pair.turn();
        }
        pair
    }

    /// The first proxy serves, and the second mirrors it.
    pub fn start(cluster: Cluster, members: usize, lines: &str, can_be_cut: bool) -> Pair {
        let etcd = Member::start_all(&cluster, members, "http", &[]);
        let mut pair = Pair::unstarted(cluster, etcd, lines, can_be_cut);
        pair.serve();
        pair
    }

    pub fn serve(&mut self) {
        self.cluster.launch();
        until("the first proxy serves", || self.cluster.is_healthy());
        self.turn().launch();
        self.settle();
    }

    pub fn ports(&self) -> [u16; 2] {
        [self.cluster.proxy.port, self.other.port]
    }

    /// Has the cluster's methods go to the other proxy.
    pub fn turn(&mut self) -> &mut Cluster {
        swap(&mut self.cluster.proxy, &mut self.other);
        self.cluster.other_log = Some(self.other.log_file());
        &mut self.cluster
    }

    /// Waits until one of the two takes writes, and turns to that one.
    pub fn serving(&mut self) -> &mut Cluster {
        until("a proxy serves", || self.turn().is_healthy());
        &mut self.cluster
    }

    /// Waits until one serves over active nodes, and the other mirrors it.
    pub fn settle(&mut self) -> &mut Cluster {
        until("nothing is wrong", || {
            self.serving().try_http("GET", "/v1/problems", Some(super::PASSWORD)) == Some((200, "[]".into()))
        });
        &mut self.cluster
    }

    /// Waits until the standby has all of the journal.
    pub fn await_mirror(&self) {
        until("the standby has caught up", || self.cluster.admin("GET", "/v1/proxies")[1]["behind"] == 0);
    }

    /// Cuts this proxy off from etcd, and from all else but its clients. With `false` it is joined again.
    pub fn cut_off(&self, from_etcd: bool, from_others: bool) {
        let condition = |is_cut| if is_cut { Condition::Cut } else { Condition::Good };
        for (port, to_etcd, to_others) in &self.links {
            let is_own = *port == self.cluster.proxy.port;
            to_etcd.iter().for_each(|link| link.set(condition(from_etcd && is_own)));
            to_others
                .iter()
                .rev()
                .enumerate()
                .for_each(|(at, link)| link.set(condition(from_others && (is_own || at == 0))));
        }
    }
}
