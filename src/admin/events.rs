//! Tells the configured webhook of the cluster's events, in order, for as long as the history holds them.

use std::sync::Arc;

use crate::cluster::Cluster;
use crate::net::Courier;

/// Begins with the next event.
pub fn deliver(cluster: Arc<Cluster>) -> impl Future<Output = ()> {
    let mut events = cluster.history.events.subscribe();
    let mut last = events.borrow().back().map_or(0, |event| event.id);
    async move {
        loop {
            let next = events.borrow_and_update().iter().find(|event| event.id > last).cloned();
            let Some(event) = next else {
                let _ = events.changed().await;
                continue;
            };
            let (id, config, cluster) = (event.id, cluster.live.load_full(), cluster.clone());
            let post = move || {
                let Some(webhook) = &config.events.webhook else { return Ok(()) };
                let is_reloaded = |_: &str| !Arc::ptr_eq(&config, &cluster.live.load());
                Courier::new(webhook, "the cluster's events".into()).post(
                    "application/json",
                    &serde_json::to_vec(&event)?,
                    &is_reloaded,
                )
            };
            if let Ok(Ok(())) = tokio::task::spawn_blocking(post).await {
                last = id;
            }
        }
    }
}
