//! Drawing IDs, beside a sequence and beside a bare atomic counter.

use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Instant;

use lockstep::ids::{BoxFuture, Distributor, Error, Generator, Key, Marks, Step, Store};

use crate::harness::Node;
use crate::{SETTINGS, lockstep, median, pgbench};

struct InMemory(AtomicI64);

impl Store for InMemory {
    fn advance<'a>(&'a self, _: &'a Key, step: i64) -> BoxFuture<'a, Result<i64, Error>> {
        Box::pin(async move { Ok(self.0.fetch_add(step, Ordering::SeqCst) + step) })
    }
}

fn rate(mut draw: impl FnMut() -> i64) -> f64 {
    const COUNT: u32 = 100_000_000;
    let started = Instant::now();
    (0..COUNT).for_each(|_| _ = black_box(draw()));
    f64::from(COUNT) / started.elapsed().as_secs_f64()
}

pub fn ids() {
    let cluster = lockstep();
    let bare = Node::new(&cluster.sandbox, "bare", &cluster.nodes[0].server.programs, SETTINGS);
    bare.sql("CREATE SEQUENCE s");
    let run = |port, sql| {
        let script = cluster.sandbox.write("draw.sql", sql).unwrap();
        pgbench(
            &cluster,
            port,
            &[
                "--client=16",
                "--jobs=2",
                "--protocol=prepared",
                "--time=3",
                "--no-vacuum",
                "--file",
                script.to_str().unwrap(),
            ],
        )
    };
    let rounds = [(); 3].map(|()| {
        (run(cluster.port, "SELECT lockstep.next_id('shop', 'order')"), run(bare.server.port, "SELECT nextval('s')"))
    });
    let of = |figure: fn((f64, f64)) -> f64| median(rounds.map(figure).into());
    println!(
        "next_id: {:.0} a second, nextval on a bare server: {:.0}, ratio {:.2}x.",
        of(|round| round.0),
        of(|round| round.1),
        of(|round| round.0 / round.1)
    );

    let (runtime, counter) = (tokio::runtime::Runtime::new().unwrap(), AtomicI64::new(0));
    let _context = runtime.enter();
    let marks = Marks::open(&cluster.sandbox.path().join("marks")).unwrap();
    let generator = Generator::new(
        Distributor::new(Arc::new(InMemory(0.into())), &marks, Key::new("shop", "order").unwrap()),
        Step::default(),
    );
    let ours = || rate(|| generator.try_next().unwrap_or_else(|| runtime.block_on(generator.next()).unwrap()));
    let ratio = median((0..5).map(|_| ours() / rate(|| black_box(&counter).fetch_add(1, Ordering::SeqCst))).collect());
    println!("In process, a generator runs at {:.0}% of a bare atomic counter's rate.", 100.0 * ratio);
}
