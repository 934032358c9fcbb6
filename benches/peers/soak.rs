//! Half an hour of mixed load, DDL, IDs, a consumer and faults, in which nothing may keep growing.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::harness::{Cluster, Session, events};
use crate::pgbench;

const PERIODS: u32 = 6;
const PERIOD: Duration = Duration::from_secs(5 * 60);
const FAULT_INTERVAL: Duration = Duration::from_secs(15);
const SETTINGS: &str = "[journal]\nmax_size = '16 MiB'\n[verify]\ninterval = '2m'\n[[consumers]]\nname = 'all'\nin_proxy = true\nsink = { file = 'all.jsonl' }";
const CHURN: [&str; 7] = [
    "DROP TABLE IF EXISTS churn; DROP ROLE IF EXISTS churn",
    "CREATE ROLE churn; CREATE TABLE churn (id serial PRIMARY KEY, note text)",
    "INSERT INTO churn (note) SELECT repeat('x', 100) FROM generate_series(1, 2500)",
    "ALTER TABLE churn ADD at timestamptz DEFAULT now(), OWNER TO churn",
    "SELECT * FROM lockstep.next_segment('soak', 'segments', 10)",
    "SELECT lockstep.next_id('soak', 'ids')",
    "SELECT pg_sleep(1)",
];
/// Each with the growth that is no more than noise.
const GAUGES: [(&str, f64); 5] = [
    ("Memory, MiB", 16.0),
    ("Open files", 16.0),
    ("Journal, MiB", 2.0),
    ("WAL, MiB", 48.0),
    ("Own tables but the name log, MiB", 4.0),
];

fn measure(cluster: &Cluster) -> [f64; 5] {
    let most = |sql: &str| cluster.nodes.iter().map(|node| node.sql(sql).parse().unwrap()).fold(0.0, f64::max);
    let own = "SELECT sum(pg_total_relation_size(oid)) FROM pg_class WHERE relnamespace = 'lockstep'::regnamespace AND relkind = 'r' AND relname <> 'names'";
    let [memory, journal, wal, tables] = [
        cluster.memory("VmRSS") as f64,
        cluster.metric("lockstep_journal_bytes"),
        most("SELECT sum(size) FROM pg_ls_waldir()"),
        most(own),
    ]
    .map(|bytes| bytes / 1024.0 / 1024.0);
    [
        memory,
        std::fs::read_dir(format!("/proc/{}/fd", cluster.proxy_pid())).unwrap().count() as f64,
        journal,
        wal,
        tables,
    ]
}

fn disturb(cluster: &Cluster, number: usize) {
    let (node, outage) = (&cluster.nodes[number % 3], || sleep(Duration::from_secs(4)));
    let act = |action: &str| drop(cluster.http("POST", &format!("/v1/nodes/{}/{action}", node.name())));
    match number % 4 {
        0 => {
            node.kill();
            outage();
            node.start();
        }
        1 => {
            node.freeze();
            outage();
            node.thaw();
        }
        2 => act("promote"),
        _ => {
            act("deactivate");
            outage();
            act("activate?strategy=differential");
        }
    }
    cluster.settle();
}

pub fn soak() {
    let mut cluster = Cluster::unstarted(SETTINGS, "max_wal_size = 96MB\ncheckpoint_timeout = 30s");
    cluster.serve();
    pgbench(&cluster, cluster.port, &["--initialize", "--quiet"]);
    cluster.sql("CREATE TABLE log (id bigserial PRIMARY KEY)");
    let script = cluster.sandbox.write("log.sql", "INSERT INTO log DEFAULT VALUES;\n").unwrap();
    let (cluster, is_done, mut faults) = (&cluster, &AtomicBool::new(false), 0);
    let repeat = |work: &dyn Fn()| {
        while !is_done.load(Ordering::Relaxed) {
            work();
        }
    };
    // A fault can end a run of pgbench, and the next one takes its place.
    let load = |options: &[&str]| {
        repeat(&|| drop(cluster.program("pgbench").args(["--no-vacuum", "--time=20"]).args(options).output()))
    };
    let churn = || {
        let _ = Session::open(cluster.port, "postgres", "postgres")
            .map(|mut session| CHURN.map(|sql| session.attempt(sql)));
    };
    println!("| Minutes | {} |\n{}|", GAUGES.map(|(name, _)| name).join(" | "), "|---".repeat(6));
    let peaks = std::thread::scope(|scope| {
        let mixed = [
            "--client=6",
            "--rate=200",
            "--protocol=prepared",
            "-btpcb-like",
            "-bselect-only",
            "--file",
            script.to_str().unwrap(),
        ];
        scope.spawn(move || load(&mixed));
        scope.spawn(|| load(&["--client=2", "--rate=10", "--select-only", "--connect"]));
        scope.spawn(|| repeat(&churn));
        let period = |number: u32| {
            let (started, mut peak) = (Instant::now(), [0.0f64; 5]);
            while started.elapsed() < PERIOD {
                disturb(cluster, faults);
                faults += 1;
                sleep(FAULT_INTERVAL);
                peak.iter_mut().zip(measure(cluster)).for_each(|(peak, now)| *peak = peak.max(now));
            }
            println!(
                "| to {} | {} |",
                number * PERIOD.as_secs() as u32 / 60,
                peak.map(|figure| format!("{figure:.1}")).join(" | ")
            );
            peak
        };
        let peaks =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| (1..=PERIODS).map(period).collect::<Vec<_>>()));
        is_done.store(true, Ordering::Relaxed);
        peaks.unwrap()
    });

    cluster.connect().each(&["INSERT INTO log DEFAULT VALUES", "DROP TABLE IF EXISTS churn"]);
    cluster.await_consumer("all", "manager");
    // The other tables' events are millions, which would not fit in memory.
    let file = BufReader::new(File::open(cluster.sandbox.path().join("all.jsonl")).unwrap());
    let own = file.lines().map(Result::unwrap).filter(|line| line.contains(r#""table":"log""#));
    cluster.assert_rebuilt("log", &own.flat_map(|line| events(&line)).collect::<Vec<_>>(), true);
    cluster.assert_identical(&cluster.nodes.iter().collect::<Vec<_>>());
    println!("\n{faults} faults, {} commits, and the nodes are identical.", cluster.metric("lockstep_commits_total"));
    for (at, (name, noise)) in GAUGES.into_iter().enumerate() {
        assert!(peaks[peaks.len() - 1][at] <= peaks[1][at].max(peaks[2][at]) + noise, "{name} has kept growing");
    }
}
