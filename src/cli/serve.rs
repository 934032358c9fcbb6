//! Runs the proxy until it is told to stop, or cannot go on.
//!
//! A proxy that stops serving and should stand by again replaces its process with a new one, so that
//! no task, connection or cached answer outlives its time in office.

use std::num::NonZeroUsize;
use std::os::unix::process::CommandExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::runtime::Builder;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{Notify, mpsc, oneshot};

use super::Extensions;
use crate::admin::{self, Exporter, Proxy};
use crate::cdc::{self, Consumers};
use crate::cluster::history::Kind;
use crate::cluster::{Cluster, Outlook, Term};
use crate::config::{self, Config};
use crate::etcd;
use crate::ids::Counters;
use crate::node::Access;
use crate::recovery::Catalogue;
use crate::session::{self, Listeners, Server};

/// An admin's answer gets this long to go out before the process is replaced.
const ANSWER_TIME: Duration = Duration::from_millis(50);

/// What SIGHUP does.
#[derive(Clone, Copy, PartialEq)]
pub enum Hangup {
    Reloads,
    Stops,
}

enum Ending {
    Stop,
    Restart,
}

/// SIGTERM and SIGINT.
struct Stops([Signal; 2]);

impl Stops {
    fn new() -> std::io::Result<Stops> {
        Ok(Stops([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    /// A restart, unless one has come meanwhile.
    async fn or_restart(&mut self) -> Ending {
        tokio::time::timeout(ANSWER_TIME, self.next()).await.map_or(Ending::Restart, |()| Ending::Stop)
    }

    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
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
    check(&config, &extensions.recovery)?;
    // An upgrade may put another file in its place meanwhile, which is the one to run next.
    let program = std::env::current_exe();
    let threads = config.threads.map_or_else(
        || std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2)),
        NonZeroUsize::get,
    );
    let mut builder = if threads == 1 { Builder::new_current_thread() } else { Builder::new_multi_thread() };
    let runtime = builder.worker_threads(threads).enable_all().build()?;
    // Once it has been listened for, a SIGHUP no longer ends the process.
    let mut stops = runtime.block_on(async { signal(SignalKind::hangup()).and_then(|_| Stops::new()) })?;

    let mut term = Term::open(&config)?;
    let ending = match config
        .etcd
        .as_ref()
        .map(|etcd| stand_by(&config, etcd, &extensions.recovery, &mut term, &mut stops))
        .transpose()?
        .flatten()
    {
        Some(ending) => Ok(ending),
        None => runtime.block_on(runtime.spawn(serve(config, term, extensions, (stops, hangup), on_ready)))?,
    };
    if let Ok(Ending::Restart) = ending {
        runtime.shutdown_background();
        let error = std::process::Command::new(program?).args(std::env::args_os().skip(1)).exec();
        return Err(error).context("cannot start again as a standby");
    }
    runtime.shutdown_timeout(Duration::from_secs(1));
    ending.map(drop)
}

/// Finds what would stop a start, beyond the file's own text.
fn check(config: &Config, catalogue: &Catalogue) -> anyhow::Result<()> {
    config.recovery.strategies.keys().try_for_each(|name| catalogue.strategy(name, &config.recovery).map(drop))?;
    config.etcd.iter().try_for_each(|etcd| etcd::Client::new(etcd).map(drop))?;
    Server::load_tls(config)
        .and(admin::load_tls(config))
        .and(Access::new(config))
        .and(Access::to_proxies(config))
        .map(drop)
}

/// Gives `None` once this proxy is to serve. Its tasks and its admin port end with its runtime.
fn stand_by(
    config: &Config,
    etcd: &config::Etcd,
    catalogue: &Catalogue,
    term: &mut Term,
    stops: &mut Stops,
) -> anyhow::Result<Option<Ending>> {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let ending = runtime.block_on(async {
        let (outlook, reload) = (Arc::new(Outlook::default()), Arc::new(Notify::new()));
        let mut hangups = signal(SignalKind::hangup())?;
        let (file, catalogue) = (config.file.clone(), catalogue.clone());
        let ask_for_restart = {
            let reload = reload.clone();
            move || check(&Config::load(&file)?, &catalogue).map(|()| reload.notify_one())
        };
        admin::open_on_standby(config, outlook.clone(), ask_for_restart.clone()).await?;
        let hung_up = async {
            while hangups.recv().await.is_some()
                && let Err(error) = ask_for_restart()
            {
                tracing::warn!("the configuration is not reloaded, and the old one stays: {error:#}");
            }
        };
        tokio::select! {
            Err(error) = session::turn_away(config) => return Err(error),
            outcome = term.stand_by(config, etcd, &outlook) => return outcome.map(|()| None),
            () = stops.next() => return Ok(Some(Ending::Stop)),
            () = hung_up => {}
            () = reload.notified() => {}
        }
        Ok(Some(stops.or_restart().await))
    });
    runtime.shutdown_background();
    ending
}

async fn serve(
    config: Config,
    term: Term,
    extensions: Extensions,
    (mut stops, hangup): (Stops, Hangup),
    on_ready: impl FnOnce(&Config) + Send + 'static,
) -> anyhow::Result<Ending> {
    let mut hangups = signal(SignalKind::hangup())?;
    // The other parts take their counters from its recorder.
    let exporter = Exporter::install()?;
    let (cluster, running) = Cluster::open(config, term, extensions.recovery)?;
    tokio::spawn(admin::deliver_events(cluster.clone()));
    let counters = match Counters::open(cluster.clone()).await {
        Err(_) if cluster.office.as_ref().is_some_and(|office| !office.lease.is_held()) => return Ok(Ending::Restart),
        counters => counters?,
    };
    let (hand_overs, mut wishes) = mpsc::channel(1);
    let proxy = Arc::new(Proxy {
        server: Server::new(cluster.clone(), counters.clone())?,
        counters,
        consumers: Consumers::start(&cluster, extensions.managers)?,
        cluster: cluster.clone(),
        exporter,
        tls: Arc::default(),
        hand_overs,
    });
    let accepting = proxy.server.accept(Listeners::open(&cluster.config)?, proxy.start().await?);
    let as_one_of_several = cluster.office.as_ref().map(|office| format!(" to serve as {}", office.card.address));
    cluster.history.record(
        Kind::Proxy,
        None,
        format!("Lockstep {} has started{}", env!("CARGO_PKG_VERSION"), as_one_of_several.unwrap_or_default()),
    );
    let mut running = tokio::spawn(running);
    tokio::spawn(announce(cluster.clone(), on_ready));
    let reloading = async {
        while hangups.recv().await.is_some() && hangup == Hangup::Reloads {
            let _ = proxy.reload().await;
        }
    };

    let wish = tokio::select! {
        error = &mut running => {
            cluster.resign(None).await;
            return Err(error?);
        }
        never = accepting => match never {},
        () = cluster.deposition() => {
            tracing::warn!("this proxy has lost its lease in etcd, and stands by");
            cluster.abdicate();
            proxy.server.stop().await;
            return Ok(stops.or_restart().await);
        }
        wish = wishes.recv() => wish,
        standby = cluster.isolation() => Some((standby, oneshot::channel().0)),
        () = stops.next() => None,
        () = reloading => None,
    };
    drop(wishes);
    let (heir, reply) = wish.unzip();
    let heir = if heir.is_some() { heir } else { cluster.choose_standby(None).await.ok() };
    cluster.history.record(Kind::Proxy, None, "stopping, once open transactions have finished".into());
    let is_hurried = tokio::select! {
        () = cluster.drain() => false,
        () = stops.next() => true,
    };
    let leave = async {
        proxy.consumers.stop().await;
        cluster.resign(heir.as_ref()).await;
    };
    tokio::join!(proxy.server.stop(), leave);
    let Some(reply) = reply.filter(|_| !is_hurried) else { return Ok(Ending::Stop) };
    let _ = reply.send(cluster.await_successor().await);
    Ok(stops.or_restart().await)
}

async fn announce(cluster: Arc<Cluster>, on_ready: impl FnOnce(&Config)) {
    while cluster.lead(Duration::from_secs(60)).await.is_none() {}
    tracing::info!("serving on {}, with the admin port on {}", cluster.config.listen, cluster.config.admin.listen);
    on_ready(&cluster.config);
}
