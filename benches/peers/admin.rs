//! How fast the admin port answers while the proxy is busy.

use std::time::{Duration, Instant};

use crate::{lockstep, pgbench};

/// What `lockstep status` and one refresh of the web page call.
const PATHS: [&str; 7] =
    ["/", "/v1/nodes", "/v1/consumers", "/v1/problems", "/v1/events?last=10", "/metrics", "/v1/names?last=10"];

pub fn admin() {
    let cluster = lockstep();
    pgbench(&cluster, cluster.port, &["--initialize", "--scale=10", "--quiet"]);
    let mut times = PATHS.map(|_| Vec::new());
    std::thread::scope(|scope| {
        let load = scope.spawn(|| {
            pgbench(&cluster, cluster.port, &["--client=16", "--jobs=2", "--protocol=prepared", "--time=10"])
        });
        while !load.is_finished() {
            for (path, times) in PATHS.iter().zip(&mut times) {
                let started = Instant::now();
                assert_eq!(cluster.http("GET", path).0, 200);
                times.push(started.elapsed());
            }
            std::thread::sleep(Duration::from_millis(50));
        }
    });
    println!("| Call | Median | Worst |\n|---|---|---|");
    for (path, mut times) in PATHS.into_iter().zip(times) {
        times.sort();
        println!("| {path} | {:.1?} | {:.1?} |", times[times.len() / 2], times[times.len() - 1]);
    }
}
