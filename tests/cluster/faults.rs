//! Transactions run while nodes and the proxy are killed, frozen and cut off at seeded moments.
//! A checker then holds the recorded history against what the nodes contain.
//!
//! `LOCKSTEP_FAULTS` sets the number of faults, and `LOCKSTEP_SEED` the seed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::harness::*;

const SCHEMA: &str = "
    CREATE TABLE accounts (id int PRIMARY KEY, balance int); INSERT INTO accounts SELECT generate_series(0, 9), 100;
    CREATE TABLE transfers (id bigint PRIMARY KEY, source int, target int, amount int, serial bigserial);
    CREATE TABLE lists (id bigint PRIMARY KEY, items bigint[]);
    CREATE SEQUENCE s";
const DAMAGE: &str = "UPDATE accounts SET balance = 0 WHERE id = 3; DELETE FROM transfers WHERE id % 7 = 0; INSERT INTO lists VALUES (-1); SELECT setval('s', 1)";
const CLIENTS: u64 = 6;
const RECONNECT_PAUSE: Duration = Duration::from_millis(20);
/// Clients move to a new list this often, which keeps lists short.
const LIST_LIFETIME: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, PartialEq)]
enum Action {
    Transfer {
        id: u64,
    },
    /// It returns the list as it leaves it.
    Append {
        list: u64,
        item: u64,
    },
    Read {
        list: u64,
    },
    Total,
    Draw,
    NextId,
    NextSegment,
}

#[derive(Clone, Debug, PartialEq)]
enum Outcome {
    Committed(Vec<u64>),
    Failed,
    Unknown,
    /// An ID counter has gone back, and is refused.
    RolledBack,
}

struct Event {
    action: Action,
    outcome: Outcome,
    began: Instant,
    ended: Instant,
}

fn numbers(text: &str) -> Vec<u64> {
    text.split(|letter: char| !letter.is_ascii_digit()).filter_map(|digits| digits.parse().ok()).collect()
}

fn perform(session: &mut Session, action: &Action, random: &mut StdRng) -> Result<String, postgres::Error> {
    match action {
        Action::Transfer { id } => {
            let (source, amount) = (random.random_range(0..9), random.random_range(-20..20));
            let target = random.random_range(source + 1..10);
            let mut open = session.0.transaction()?;
            open.execute("UPDATE accounts SET balance = balance - $2 WHERE id = $1", &[&source, &amount])?;
            open.execute("UPDATE accounts SET balance = balance + $2 WHERE id = $1", &[&target, &amount])?;
            let insert = "INSERT INTO transfers VALUES ($1, $2, $3, $4) RETURNING serial";
            let serial: i64 = open.query_one(insert, &[&(*id as i64), &source, &target, &amount])?.get(0);
            open.commit().map(|()| serial.to_string())
        }
        Action::Append { list, item } => session.attempt(&format!(
            "INSERT INTO lists VALUES ({list}, '{{{item}}}')
             ON CONFLICT (id) DO UPDATE SET items = lists.items || excluded.items RETURNING items"
        )),
        Action::Read { list } => session.attempt(&format!("SELECT items FROM lists WHERE id = {list}")),
        Action::Total => {
            let mut open = session.0.build_transaction().read_only(true).start()?;
            let total: i64 = open.query_one("SELECT sum(balance) FROM accounts", &[])?.get(0);
            open.commit().map(|()| total.to_string())
        }
        Action::Draw => session.attempt("SELECT nextval('s')"),
        Action::NextId => session.attempt("SELECT lockstep.next_id('bank', 'ids')"),
        Action::NextSegment => session.attempt("SELECT * FROM lockstep.next_segment('bank', 'ids', 3)"),
    }
}

fn client(port: u16, number: u64, seed: u64, start: Instant, is_done: &AtomicBool) -> Vec<Event> {
    let (mut random, mut history, mut connection) = (StdRng::seed_from_u64(seed + number), Vec::new(), None);
    while !is_done.load(Ordering::Relaxed) {
        sleep(Duration::from_millis(2));
        let Some(session) = &mut connection else {
            connection = Session::open(port, "postgres", "postgres").inspect_err(|_| sleep(RECONNECT_PAUSE)).ok();
            continue;
        };
        let (id, list) =
            (history.len() as u64 * CLIENTS + number, (start.elapsed().as_millis() / LIST_LIFETIME.as_millis()) as u64);
        let action = match random.random_range(0..12) {
            0..3 => Action::Transfer { id },
            3..6 => Action::Append { list, item: id },
            6..8 => Action::Read { list: list.saturating_sub(random.random_range(0..8) / 2) },
            8 => Action::Total,
            9 => Action::Draw,
            10 => Action::NextId,
            _ => Action::NextSegment,
        };
        let began = Instant::now();
        let outcome = match perform(session, &action, &mut random) {
            Ok(result) => Outcome::Committed(numbers(&result)),
            Err(error) => match code(&error) {
                "40001" | "40P01" => Outcome::Failed,
                "closed" | "08007" | "57P01" | "57P03" => {
                    connection = None;
                    Outcome::Unknown
                }
                "55000" => Outcome::RolledBack,
                _ => panic!("{action:?}: {error:?}"),
            },
        };
        history.push(Event { action, outcome, began, ended: Instant::now() });
    }
    history
}

/// Everything in the history that breaks a promise, given what a node holds at the end.
fn violations(history: &[Event], node: &Node) -> Vec<String> {
    let transfers: BTreeSet<u64> = numbers(&node.sql("SELECT id FROM transfers")).into_iter().collect();
    let lists: BTreeMap<u64, Vec<u64>> =
        node.sql("SELECT id, items FROM lists").lines().map(numbers).map(|row| (row[0], row[1..].to_vec())).collect();
    let (mut found, mut drawn, mut attempted) = (Vec::new(), BTreeSet::new(), 0);
    let mut ids = BTreeSet::new();
    let mut views: BTreeMap<u64, Vec<(&Event, usize)>> = BTreeMap::new();
    for event in history {
        let Event { action, outcome, .. } = event;
        let copies = match action {
            Action::Transfer { id } => Some(usize::from(transfers.contains(id))),
            Action::Append { list, item } => {
                Some(lists.get(list).map_or(0, |items| items.iter().filter(|&other| other == item).count()))
            }
            _ => None,
        };
        attempted += copies.unwrap_or(0);
        match (copies, outcome) {
            (_, Outcome::RolledBack) => found.push("refused counter".into()),
            (Some(2..), _) => found.push(format!("doubled: {action:?}")),
            (Some(0), Outcome::Committed(_)) => found.push(format!("lost: {action:?}")),
            (Some(1), Outcome::Failed) => found.push(format!("phantom: {action:?}")),
            _ => {}
        }
        let Outcome::Committed(seen) = outcome else { continue };
        match action {
            Action::Transfer { .. } | Action::Draw if !drawn.insert((*action == Action::Draw, seen[0])) => {
                found.push(format!("repeated value: {action:?} {seen:?}"))
            }
            Action::NextId | Action::NextSegment if !(seen[0]..=seen[seen.len() - 1]).all(|id| ids.insert(id)) => {
                found.push(format!("repeated ID: {seen:?}"))
            }
            Action::Total if *seen != [1000] => found.push(format!("torn read: {seen:?}")),
            Action::Append { list, .. } | Action::Read { list }
                if !lists.get(list).map_or(&[][..], |items| items).starts_with(seen) =>
            {
                found.push(format!("read of what was lost: {action:?}"));
            }
            Action::Append { list, .. } | Action::Read { list } => {
                views.entry(*list).or_default().push((event, seen.len()))
            }
            _ => {}
        }
    }
    for views in views.values() {
        let is_stale = |(later, length): &&(&Event, usize)| {
            views.iter().any(|(earlier, longer)| earlier.ended < later.began && longer > length)
        };
        found.extend(views.iter().filter(is_stale).map(|(event, _)| format!("stale read: {:?}", event.action)));
    }
    if attempted != transfers.len() + lists.values().map(Vec::len).sum::<usize>() {
        found.push("phantom: rows that no client wrote".into());
    }
    let unbalanced = "SELECT id FROM accounts a WHERE balance <> 100 + (SELECT coalesce(sum(amount * ((target = a.id)::int - (source = a.id)::int)), 0) FROM transfers)";
    found.extend(node.sql(unbalanced).lines().map(|account| format!("partial transfer: account {account}")));
    found
}

fn unstarted(pool_mode: &str) -> Cluster {
    let mut cluster = Cluster::unstarted("", "max_wal_size = 64MB");
    cluster.nodes.iter_mut().for_each(Node::put_behind_a_link);
    cluster
        .configure(&format!("pool_mode = '{pool_mode}'\n[pool]\nsize = 4\n[timeouts]\nnode = '1500ms'\nlag = '500ms'"));
    cluster
}

fn start(pool_mode: &str) -> Cluster {
    let mut cluster = unstarted(pool_mode);
    cluster.serve();
    cluster.sql(SCHEMA);
    cluster
}

/// Runs the clients for as long as `disturb` takes. Each keeps to one of the ports, so that a proxy
/// which is frozen or cut off still has some.
fn record(ports: &[u16], seed: u64, disturb: impl FnOnce()) -> Vec<Event> {
    struct Finish<'a>(&'a AtomicBool);
    impl Drop for Finish<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let (start, is_done) = (Instant::now(), &AtomicBool::new(false));
    std::thread::scope(|scope| {
        let finish = Finish(is_done);
        let clients: Vec<_> = (0..CLIENTS)
            .map(|number| {
                scope.spawn(move || client(ports[number as usize % ports.len()], number, seed, start, is_done))
            })
            .collect();
        disturb();
        drop(finish);
        clients.into_iter().flat_map(|client| client.join().unwrap()).collect()
    })
}

fn await_commits(cluster: &Cluster, count: f64) {
    let before = cluster.metric("lockstep_commits_total");
    until("clients commit", || cluster.metric("lockstep_commits_total") >= before + count);
}

#[test]
fn no_fault_breaks_a_promise_in_session_mode() {
    run_faults("session");
}

#[test]
fn no_fault_breaks_a_promise_in_transaction_mode() {
    run_faults("transaction");
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

fn run_faults(pool_mode: &str) {
    let (faults, seed) = (setting("LOCKSTEP_FAULTS", 12), setting("LOCKSTEP_SEED", 1));
    let (mut cluster, mut random) = (start(pool_mode), StdRng::seed_from_u64(seed));
    let mut counts: BTreeMap<&str, u32> = BTreeMap::new();
    let history = record(&[cluster.port], seed, || {
        let cluster = &mut cluster;
        for number in 0..faults {
            await_commits(cluster, 20.0);
            sleep(Duration::from_millis(random.random_range(0..100)));
            let (lead, any) = (
                cluster.nodes.iter().position(|node| node.name() == cluster.lead().name()).unwrap(),
                random.random_range(0..3),
            );
            let target = if random.random() { lead } else { any };
            // Some outages end before the proxy has given up on the node, and some after.
            let outage = Duration::from_millis(
                [random.random_range(0..300), random.random_range(0..2200)][random.random_range(0..2)],
            );
            let fault =
                ["kill", "freeze", "cut off", "kill the proxy", "kill with the proxy", "switch over", "damage", "wipe"]
                    [if number < 8 { number as usize } else { random.random_range(0..8) }];
            *counts.entry(fault).or_default() += 1;
            let node = |cluster: &Cluster, action: &dyn Fn(&Node)| action(&cluster.nodes[target]);
            match fault {
                "kill" => node(cluster, &|node| {
                    node.kill();
                    sleep(outage / 4);
                    node.start();
                }),
                "freeze" => node(cluster, &|node| {
                    node.freeze();
                    sleep(outage);
                    node.thaw();
                }),
                "cut off" => node(cluster, &|node| {
                    node.cut_off(true);
                    sleep(outage);
                    node.cut_off(false);
                }),
                "wipe" => node(cluster, &Node::wipe),
                "damage" => {
                    let path = format!("/v1/nodes/{}", cluster.nodes[target].name());
                    cluster.admin("POST", &format!("{path}/deactivate"));
                    cluster.nodes[target].sql(DAMAGE);
                    cluster.admin("POST", &format!("{path}/activate"));
                }
                "switch over" => {
                    drop(cluster.http("POST", &format!("/v1/nodes/{}/promote", cluster.nodes[any].name())))
                }
                "kill the proxy" => {
                    cluster.stop_proxy(Signal::SIGKILL);
                    cluster.launch();
                }
                _ => {
                    cluster.nodes[target].kill();
                    sleep(outage / 30);
                    cluster.stop_proxy(Signal::SIGKILL);
                    cluster.launch();
                    node(cluster, &Node::start);
                }
            }
            await_commits(cluster, 5.0);
            cluster.settle();
        }
    });
    judge(&cluster, &history, &counts);
}

#[test]
fn no_fault_breaks_a_promise_with_two_proxies() {
    const FAULTS: [&str; 10] = [
        "kill the proxy",
        "freeze the proxy",
        "cut the proxy off",
        "cut the proxy off from etcd",
        "kill the proxy and the lead",
        "hand over",
        "kill the standby and a node",
        "disturb a member of etcd",
        "freeze etcd",
        "freeze or cut off a node",
    ];
    let (faults, seed) = (setting("LOCKSTEP_FAULTS", 10), setting("LOCKSTEP_SEED", 1));
    let (mut pair, mut random) =
        (Pair::start(unstarted("session"), 3, "lease = '2s'", true), StdRng::seed_from_u64(seed));
    pair.cluster.sql(SCHEMA);
    let mut counts: BTreeMap<&str, u32> = BTreeMap::new();
    let history = record(&pair.ports(), seed, || {
        for number in 0..faults as usize {
            let fault = FAULTS[if number < FAULTS.len() { number } else { random.random_range(0..FAULTS.len()) }];
            *counts.entry(fault).or_default() += 1;
            sleep(Duration::from_millis(random.random_range(200..500)));
            // Most outages outlast the lease, and some end around it.
            let outage = || sleep(Duration::from_millis([3500, 3500, 2200, 1500][number % 4]));
            let (any, is_heads) = (random.random_range(0..3), random.random());
            let cluster = pair.settle();
            match fault {
                "kill the proxy" | "kill the proxy and the lead" => {
                    let lead = cluster
                        .nodes
                        .iter()
                        .position(|node| !node.sql("SELECT tenure FROM lockstep.progress").is_empty());
                    let lead = lead.filter(|_| fault.ends_with("lead")).inspect(|&lead| cluster.nodes[lead].freeze());
                    cluster.stop_proxy(Signal::SIGKILL);
                    lead.iter().for_each(|&lead| _ = cluster.nodes[lead].kill());
                    pair.serving();
                    pair.turn().launch();
                    lead.iter().for_each(|&lead| pair.cluster.nodes[lead].start());
                }
                "freeze the proxy" => {
                    cluster.signal_proxy(Signal::SIGSTOP);
                    outage();
                    cluster.signal_proxy(Signal::SIGCONT);
                }
                "cut the proxy off" | "cut the proxy off from etcd" => {
                    pair.cut_off(true, !fault.ends_with("etcd"));
                    outage();
                    pair.cut_off(false, false);
                }
                "hand over" => drop(cluster.try_http("POST", "/v1/hand-over", Some(PASSWORD))),
                "kill the standby and a node" => {
                    let standby = pair.turn();
                    standby.stop_proxy(Signal::SIGKILL);
                    standby.nodes[any].kill();
                    standby.nodes[any].start();
                    standby.launch();
                }
                "disturb a member of etcd" if is_heads => {
                    pair.etcd[any].kill();
                    outage();
                    pair.etcd[any].start();
                }
                "disturb a member of etcd" | "freeze etcd" => {
                    let members = if fault == "freeze etcd" { &pair.etcd[..] } else { &pair.etcd[any..=any] };
                    members.iter().for_each(|member| member.signal(Signal::SIGSTOP));
                    outage();
                    members.iter().for_each(|member| member.signal(Signal::SIGCONT));
                }
                _ => {
                    let node = &cluster.nodes[any];
                    if is_heads {
                        node.freeze()
                    } else {
                        node.cut_off(true)
                    }
                    outage();
                    node.thaw();
                    node.cut_off(false);
                }
            }
            until("clients commit", || {
                let metrics = pair.settle().try_http("GET", "/metrics", Some(PASSWORD)).unwrap_or_default().1;
                metrics
                    .lines()
                    .any(|line| line.strip_prefix("lockstep_commits_total ").is_some_and(|count| count.len() > 1))
            });
        }
    });
    judge(pair.settle(), &history, &counts);
}

fn judge(cluster: &Cluster, history: &[Event], counts: &BTreeMap<&str, u32>) {
    cluster.settle();
    // One commit more, so that those whose clients were cut off have been applied too.
    cluster.sql("SELECT nextval('s'), nextval('transfers_serial_seq')");

    let count = |wanted: fn(&Outcome) -> bool| history.iter().filter(|event| wanted(&event.outcome)).count();
    let (failed, unknown) =
        (count(|outcome| *outcome == Outcome::Failed), count(|outcome| *outcome == Outcome::Unknown));
    println!(
        "{counts:?}; {} recoveries; {} transactions, {failed} failed, {unknown} unknown",
        cluster.log().matches("is recovered by").count(),
        history.len()
    );
    assert_eq!(violations(history, &cluster.nodes[0]), [""; 0]);
    cluster.assert_identical(&cluster.nodes.iter().collect::<Vec<_>>());
}

/// The safeguard that is switched off here is the rule that a stale node never leads.
#[test]
fn the_checker_notices_when_a_stale_node_is_forced_to_lead() {
    let cluster = start("session");
    let history = record(&[cluster.port], 1, || {
        let cluster = &cluster;
        await_commits(cluster, 20.0);
        cluster.admin("POST", "/v1/nodes/c/deactivate");
        await_commits(cluster, 300.0);
        cluster.admin("POST", "/v1/nodes/c/promote?force=true");
        await_commits(cluster, 300.0);
    });
    let found = violations(&history, cluster.node("c")).join("\n");
    for kind in ["lost: Transfer", "lost: Append", "repeated value", "read of what was lost", "refused counter"] {
        assert_contains(&found, kind);
    }
    assert!(!found.contains("repeated ID"));
}
