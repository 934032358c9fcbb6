//! Runs the proxy until it is told to stop, or cannot go on.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};

use super::Extensions;
use crate::admin::{Exporter, Proxy};
use crate::cdc::{self, Consumers};
use crate::cluster::Cluster;
use crate::cluster::history::Kind;
use crate::config::Config;
use crate::ids::Counters;
use crate::session::Server;

/// What SIGHUP does.
#[derive(Clone, Copy, PartialEq)]
pub enum Hangup {
    Reloads,
    Stops,
}

/// `on_ready` is called once there is a lead.
pub fn run(
    config: Config,
    extensions: Extensions,
    hangup: Hangup,
    on_ready: impl FnOnce(&Config) + Send + 'static,
) -> anyhow::Result<()> {
    // A task that has panicked may have left a promise unkept. A restart keeps them all.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        if std::thread::current().name() != Some(cdc::THREAD_NAME) {
            std::process::exit(101);
        }
    }));
    let threads = config.threads.map_or_else(
        || std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2)),
        NonZeroUsize::get,
    );
    let mut builder = if threads == 1 { Builder::new_current_thread() } else { Builder::new_multi_thread() };
    let runtime = builder.worker_threads(threads).enable_all().build()?;
    let outcome = runtime.block_on(runtime.spawn(serve(config, extensions, hangup, on_ready)))?;
    runtime.shutdown_timeout(Duration::from_secs(1));
    outcome
}

async fn serve(
    config: Config,
    extensions: Extensions,
    hangup: Hangup,
    on_ready: impl FnOnce(&Config) + Send + 'static,
) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt, mut hangups) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?, signal(SignalKind::hangup())?);
    // The other parts take their counters from its recorder.
    let exporter = Exporter::install()?;
    let (cluster, running) = Cluster::open(config, extensions.recovery)?;
    let counters = Counters::open(cluster.clone())?;
    let proxy = Arc::new(Proxy {
        server: Server::new(cluster.clone(), counters.clone())?,
        counters,
        consumers: Consumers::start(&cluster, extensions.managers)?,
        cluster: cluster.clone(),
        exporter,
        tls: None.into(),
    });
    let accepting = proxy.server.accept(proxy.server.listen()?, proxy.start().await?);
    cluster.history.record(Kind::Proxy, None, format!("Lockstep {} has started", env!("CARGO_PKG_VERSION")));
    let mut running = tokio::spawn(running);
    tokio::spawn(announce(cluster.clone(), on_ready));
    let reloading = async {
        while hangups.recv().await.is_some() && hangup == Hangup::Reloads {
            let _ = proxy.reload().await;
        }
    };

    tokio::select! {
        error = &mut running => return Err(error?),
        never = accepting => match never {},
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        () = reloading => {}
    }
    cluster.history.record(Kind::Proxy, None, "stopping, once open transactions have finished".into());
    tokio::select! {
        () = cluster.drain() => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    tokio::join!(proxy.server.stop(), proxy.consumers.stop());
    Ok(())
}

async fn announce(cluster: Arc<Cluster>, on_ready: impl FnOnce(&Config)) {
    while cluster.lead(Duration::from_secs(60)).await.is_none() {}
    tracing::info!("serving on {}, with the admin port on {}", cluster.config.listen, cluster.config.admin.listen);
    on_ready(&cluster.config);
}
