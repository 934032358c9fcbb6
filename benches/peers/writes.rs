//! Write loads, beside Pgpool-II and synchronous streaming replication.

use std::process::Command;

use lockstep::sandbox;

use crate::harness::{Cluster, Node, PASSWORD, Session, certify};
use crate::peers::Peer;
use crate::{
    ROUNDS, SETTINGS, assert_undisturbed, figure_after, in_turns, lockstep, median, pgbench, pgbench_counted,
    processor_time, timed,
};

const TIME: &str = "--time=4";
const TABLES: usize = 500;
const LOG: &str = "CREATE TABLE log (id bigserial PRIMARY KEY, at timestamptz DEFAULT now(), n int)";
const INSERT: &str = "\\set n random(1, 1000)\nINSERT INTO log (n) VALUES (:n)";

/// A load's rate, and how many transactions it made.
type Run = (f64, f64);

/// Lockstep and its peers.
struct Rivals {
    cluster: Cluster,
    peers: Vec<Peer>,
}

impl Rivals {
    fn new(cluster: Cluster, peers: Vec<Peer>) -> Rivals {
        let names = |title: &str| peers.iter().map(|peer| format!(" {title}{} |", peer.name)).collect::<String>();
        println!(
            "| Load | Lockstep |{}{} Proxy CPU |\n{}|",
            names(""),
            names("To "),
            "|---".repeat(3 + 2 * peers.len())
        );
        Rivals { cluster, peers }
    }

    fn start() -> Rivals {
        Rivals::new(lockstep(), vec![Peer::pgpool(false), Peer::streaming(false)])
    }

    fn ports(&self) -> Vec<u16> {
        [self.cluster.port].into_iter().chain(self.peers.iter().map(|peer| peer.port)).collect()
    }

    fn fill(&self) {
        self.ports()
            .into_iter()
            .for_each(|port| _ = pgbench(&self.cluster, port, &["--initialize", "--scale=10", "--quiet"]));
    }

    fn set_up(&self, statements: &[String]) {
        for port in self.ports() {
            let mut session = Session::open(port, "postgres", "postgres").unwrap();
            statements.iter().for_each(|statement| _ = session.run(statement));
        }
    }

    fn compare(&self, title: &str, load: impl Fn(u16) -> Run) {
        let (ports, before) = (self.ports(), processor_time(self.cluster.proxy_pid()));
        let rounds = in_turns(ports.len(), |at| load(ports[at]));
        let cost =
            (processor_time(self.cluster.proxy_pid()) - before) / rounds.iter().map(|round| round[0].1).sum::<f64>();
        let of = |figure: &dyn Fn(&[Run]) -> f64| median(rounds.iter().map(|round| figure(round)).collect());
        let rates: String = (0..ports.len()).map(|at| format!(" {:.0} |", of(&|round| round[at].0))).collect();
        let ratios: String =
            (1..ports.len()).map(|at| format!(" {:.2}x |", of(&|round| round[0].0 / round[at].0))).collect();
        println!("| {title} |{rates}{ratios} {cost:.precision$} µs |", precision = usize::from(cost < 10.0));
    }

    fn compare_pgbench(&self, name: &str, clients: u32, protocol: &str, options: &[&str]) {
        let (title, clients) = (format!("{name}, {clients}, {protocol}"), clients.to_string());
        let options = [&["--client", &clients, "--protocol", protocol, "--jobs=2", TIME], options].concat();
        self.compare(&title, |port| pgbench_counted(&self.cluster, port, &options));
    }

    fn compare_script(&self, name: &str, protocol: &str, script: &str) {
        let file = self.cluster.sandbox.write("load.sql", &format!("{script};\n")).unwrap();
        self.compare_pgbench(name, 16, protocol, &["--no-vacuum", "--file", file.to_str().unwrap()]);
    }
}

impl Drop for Rivals {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_undisturbed(&self.cluster);
        }
    }
}

pub fn tpcb() {
    let rivals = Rivals::start();
    rivals.fill();
    for (name, options) in [("TPC-B", &[][..]), ("`-N`", &["--skip-some-updates"])] {
        for (clients, protocol) in [16, 64]
            .into_iter()
            .flat_map(|clients| ["simple", "extended", "prepared"].map(|protocol| (clients, protocol)))
        {
            rivals.compare_pgbench(name, clients, protocol, options);
        }
    }
    rivals.compare_pgbench("TPC-B", 1, "prepared", &[]);
}

/// Where the processor time of a transaction goes, also with no copies and with no proxy.
pub fn parts() {
    let (cluster, streaming, pooled) = (lockstep(), Peer::streaming(false), Peer::pgbouncer("session"));
    let rivals = [
        ("Lockstep", cluster.port, Some(cluster.proxy_pid()), &cluster.nodes),
        (streaming.name, streaming.port, Some(streaming.pid()), &streaming.nodes),
        ("PgBouncer alone", pooled.port, Some(pooled.pid()), &pooled.nodes),
        ("one bare server", pooled.nodes[0].address(), None, &pooled.nodes),
    ];
    for (_, port, ..) in &rivals[..3] {
        pgbench(&cluster, *port, &["--initialize", "--scale=10", "--quiet"]);
        Session::open(*port, "postgres", "postgres").unwrap().run(LOG);
    }
    let inserts = cluster.sandbox.write("load.sql", INSERT).unwrap();
    for (title, options) in [
        ("TPC-B, 64, prepared", &["--client=64"][..]),
        ("Single inserts, 16", &["--client=16", "--file", inserts.to_str().unwrap()]),
    ] {
        let options = [options, &["--jobs=2", "--protocol=prepared", "--no-vacuum", "--time=6"]].concat();
        let rounds = in_turns(rivals.len(), |at| {
            let (_, port, proxy, nodes) = rivals[at];
            let (before, (rate, count)) = (times(proxy, nodes), pgbench_counted(&cluster, port, &options));
            (
                rate,
                times(proxy, nodes)
                    .iter()
                    .zip(before)
                    .map(|(after, before)| (after - before) / count)
                    .collect::<Vec<_>>(),
            )
        });
        println!(
            "\n| {title} | Rate | Proxy | Lead's sessions | Lead's WAL senders | Each follower |\n{}|",
            "|---".repeat(6)
        );
        for (at, (name, ..)) in rivals.iter().enumerate() {
            let cost =
                |part: usize| format!(" {:.0} µs |", median(rounds.iter().map(|round| round[at].1[part]).collect()));
            let rate = median(rounds.iter().map(|round| round[at].0).collect());
            println!("| {name} | {rate:.0} |{}", (0..4).map(cost).collect::<String>());
        }
    }
    assert_undisturbed(&cluster);
}

/// The processor time so far of a proxy, the lead's sessions, its WAL senders, and each follower.
fn times(proxy: Option<u32>, nodes: &[Node]) -> [f64; 4] {
    let of_node = |node: &Node| {
        let time = node.processes().into_iter().map(|pid| processor_time(pid.as_raw() as u32)).sum::<f64>();
        node.thaw();
        time
    };
    let senders = nodes[0].sql("SELECT pid FROM pg_stat_replication JOIN pg_stat_activity USING (pid) WHERE datname IS DISTINCT FROM 'template1'");
    let sending = senders.lines().map(|pid| processor_time(pid.parse().unwrap())).sum::<f64>();
    [
        proxy.map_or(0.0, processor_time),
        of_node(&nodes[0]) - sending,
        sending,
        nodes[1..].iter().map(of_node).sum::<f64>() / 2.0,
    ]
}

pub fn others() {
    let rivals = Rivals::new(lockstep(), vec![Peer::streaming(false)]);
    let wide: String = (0..40).map(|number| format!(", c{number} text DEFAULT md5('{number}')")).collect();
    let schema = [
        LOG,
        "CREATE TABLE items (id int PRIMARY KEY, n int, updated_at timestamptz); INSERT INTO items SELECT generate_series(1, 100000), 0",
        "CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN new.updated_at := now(); INSERT INTO log (n) VALUES (new.id); RETURN new; END'",
        "CREATE TRIGGER touch BEFORE UPDATE ON items FOR EACH ROW EXECUTE FUNCTION touch()",
        &format!(
            "CREATE TABLE wide (id int PRIMARY KEY, n int DEFAULT 0{wide}); INSERT INTO wide SELECT generate_series(1, 20000)"
        ),
    ];
    let many = (1..=TABLES).map(|n| {
        format!("CREATE TABLE t{n} (id int PRIMARY KEY, n int); INSERT INTO t{n} SELECT generate_series(1, 100), 0")
    });
    rivals.set_up(&schema.map(String::from).into_iter().chain(many).collect::<Vec<_>>());
    rivals.compare_script("Single inserts", "prepared", INSERT);
    rivals.compare_script(
        "Updates with a trigger",
        "prepared",
        "\\set id random(1, 100000)\nUPDATE items SET n = n + 1 WHERE id = :id",
    );
    rivals.compare_script(
        "Updates of 42 columns' rows",
        "prepared",
        "\\set id random(1, 20000)\nUPDATE wide SET n = n + 1 WHERE id = :id",
    );
    let spread =
        format!("\\set t random(1, {TABLES})\n\\set id random(1, 100)\nUPDATE t:t SET n = n + 1 WHERE id = :id");
    rivals.compare_script(&format!("Updates in {TABLES} tables"), "simple", &spread);

    let sysbench = |port: u16, step: &str| {
        let login = ["--db-driver=pgsql", "--pgsql-host=127.0.0.1", "--pgsql-user=postgres", "--pgsql-db=postgres"];
        let mut command = Command::new("sysbench");
        command.args(login).args([format!("--pgsql-port={port}"), format!("--pgsql-password={PASSWORD}")]);
        command.args([
            "--tables=4",
            "--table-size=50000",
            "--threads=16",
            "--rand-type=uniform",
            TIME,
            "oltp_read_write",
            step,
        ]);
        let report = sandbox::run(&mut command).unwrap();
        let count = figure_after(&report, "transactions:");
        (count / figure_after(&report, "total time:"), count)
    };
    rivals.ports().into_iter().for_each(|port| _ = sysbench(port, "prepare"));
    rivals.compare("sysbench oltp_read_write, 16", |port| sysbench(port, "run"));
}

pub fn copy() {
    const ROWS: f64 = 5e6;
    let rivals = Rivals::start();
    rivals.compare("`pgbench -i -s 50`, rows", |port| {
        (ROWS / timed(|| _ = pgbench(&rivals.cluster, port, &["--initialize", "--scale=50", "--quiet"])), ROWS)
    });
}

pub fn migration() {
    const STATEMENTS: f64 = 500.0;
    let rivals = Rivals::new(lockstep(), vec![Peer::pgpool(false)]);
    let step = |n| {
        format!(
            "CREATE TABLE m{n} (id serial PRIMARY KEY, name text NOT NULL);\nALTER TABLE m{n} ADD note text;\nCREATE INDEX ON m{n} (name);\n\
             ALTER TABLE m{n} RENAME note TO remark;\nDROP TABLE m{n};\n"
        )
    };
    let file = rivals.cluster.sandbox.write("migration.sql", &(0..100).map(step).collect::<String>()).unwrap();
    let migrate = |port: u16| {
        let options = ["-Xq", "--set=ON_ERROR_STOP=1", "--port", &port.to_string(), "--file", file.to_str().unwrap()];
        (STATEMENTS / timed(|| _ = rivals.cluster.run("psql", &options)), STATEMENTS)
    };
    rivals.compare("500 DDL statements", migrate);
    let hundred = |n| {
        format!(
            "DO $$ BEGIN FOR i IN 1..100 LOOP EXECUTE format('CREATE TABLE t{n}_%s (id int PRIMARY KEY)', i); END LOOP; END $$"
        )
    };
    rivals.set_up(&(0..50).map(hundred).collect::<Vec<_>>());
    rivals.compare("The same, beside 5,000 tables", migrate);
}

/// TPC-B where things are less than ideal.
pub fn conditions() {
    let mut cluster = Cluster::unstarted("", SETTINGS);
    cluster.nodes.iter_mut().for_each(Node::put_behind_a_link);
    cluster.configure("");
    cluster.serve();
    let rivals = Rivals::new(cluster, vec![Peer::pgpool(true), Peer::streaming(true)]);
    rivals.fill();
    rivals.cluster.nodes.iter().chain(rivals.peers.iter().flat_map(|peer| &peer.nodes)).for_each(Node::delay);
    rivals.compare_pgbench("1 ms to each node", 16, "prepared", &[]);
    drop(rivals);

    let mut cluster = Cluster::unstarted(
        "[tls]\ncertificate = 'proxy.crt'\nkey = 'proxy.key'\nrequired = false",
        &format!("{SETTINGS}\nmax_replication_slots = 30\nmax_wal_senders = 30"),
    );
    certify(&cluster, "proxy", "127.0.0.1");
    cluster.serve();
    let rivals = Rivals::new(cluster, vec![Peer::streaming(false)]);
    let (cluster, databases) = (&rivals.cluster, (0..20).map(|number| format!("d{number}")).collect::<Vec<_>>());
    rivals.set_up(&databases.iter().map(|name| format!("CREATE DATABASE {name}")).collect::<Vec<_>>());
    let in_each = |port, options: &[&str]| {
        let run = |name: &String| {
            pgbench_counted(cluster, port, &[options, &[&format!("dbname={name} sslmode=disable")]].concat())
        };
        std::thread::scope(|scope| {
            let runs: Vec<_> = databases.iter().map(|name| scope.spawn(|| run(name))).collect();
            runs.into_iter().map(|run| run.join().unwrap()).fold((0.0, 0.0), |sum, one| (sum.0 + one.0, sum.1 + one.1))
        })
    };
    rivals.ports().into_iter().for_each(|port| _ = in_each(port, &["--initialize", "--quiet"]));
    rivals
        .compare("20 databases, a client in each", |port| in_each(port, &["--protocol=prepared", "--no-vacuum", TIME]));

    pgbench(cluster, cluster.port, &["--initialize", "--scale=10", "--quiet"]);
    let modes = ["sslmode=require", "sslmode=disable"];
    let load = |at: usize| {
        pgbench(cluster, cluster.port, &["--client=16", "--jobs=2", "--protocol=prepared", "--time=15", modes[at]])
    };
    // The first run shares the processors with the senders of the other databases, until those are parked.
    load(0);
    let rounds = in_turns(2, load);
    println!(
        "\nClients with TLS get {:.2}x the rate of those without (median of {ROUNDS}).",
        median(rounds.iter().map(|round| round[0] / round[1]).collect())
    );
}
