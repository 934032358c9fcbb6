//! Runs the proxy until it is told to stop, or cannot go on.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::serve::ListenerExt;
use tokio::net::TcpListener;
use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};

use super::Extensions;
use crate::admin;
use crate::cdc::{self, Consumers};
use crate::cluster::Cluster;
use crate::config::Config;
use crate::ids::Counters;
use crate::session::Server;

/// `on_ready` is called once there is a lead.
pub fn run(
    config: Config,
    extensions: Extensions,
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
    let outcome = runtime.block_on(runtime.spawn(serve(config, extensions, on_ready)))?;
    runtime.shutdown_timeout(Duration::from_secs(1));
    outcome
}

async fn serve(
    config: Config,
    extensions: Extensions,
    on_ready: impl FnOnce(&Config) + Send + 'static,
) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt, mut hangup) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?, signal(SignalKind::hangup())?);
    let (cluster, running) = Cluster::open(config, extensions.recovery)?;
    let counters = Counters::open(cluster.clone())?;
    let consumers = Consumers::start(&cluster, extensions.managers)?;
    // It installs the recorder that the server takes its counters from.
    let router = admin::router(cluster.clone(), counters.clone(), consumers.clone())?;
    let server = Server::new(cluster.clone(), counters)?;
    let listeners = server.listen()?;
    let address = cluster.config.admin.listen;
    let admin_port = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
    tokio::spawn(axum::serve(admin_port.tap_io(|stream| drop(crate::net::tune(stream))), router).into_future());
    let mut running = tokio::spawn(running);
    tokio::spawn(announce(cluster.clone(), on_ready));

    tokio::select! {
        error = &mut running => return Err(error?),
        never = server.accept(listeners) => match never {},
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        _ = hangup.recv() => {}
    }
    tracing::info!("stopping, once open transactions have finished");
    tokio::select! {
        () = cluster.drain() => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    tokio::join!(server.stop(), consumers.stop());
    Ok(())
}

async fn announce(cluster: Arc<Cluster>, on_ready: impl FnOnce(&Config)) {
    while cluster.lead(Duration::from_secs(60)).await.is_none() {}
    tracing::info!("serving on {}, with the admin port on {}", cluster.config.listen, cluster.config.admin.listen);
    on_ready(&cluster.config);
}
