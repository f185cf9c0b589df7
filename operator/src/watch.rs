//! Follows one kind of object.

use std::collections::HashSet;

use futures::StreamExt;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Resource, ResourceExt};
use tokio::sync::watch;

/// How far a watch has come: `None` until its first list is in, then the latest version seen.
#[derive(Default)]
pub struct WatchProgress(watch::Sender<Option<u64>>);

impl WatchProgress {
    pub fn is_synced(&self) -> bool {
        self.0.borrow().is_some()
    }

    pub async fn synced(&self) {
        self.reached(0).await;
    }

    /// Waits until the watch has shown the write that gave an object this version.
    pub async fn reached(&self, version: u64) {
        let _ = self.0.subscribe().wait_for(|seen| seen.is_some_and(|seen| seen >= version)).await;
    }
}

/// An object's version. Those of one kind grow with each write.
pub fn version(object: &impl Resource) -> u64 {
    object.resource_version().and_then(|version| version.parse().ok()).unwrap_or(0)
}

/// Calls `set` with each object's `key` and its new state, or `None` once it is gone. Never returns.
pub async fn follow<K>(
    api: Api<K>,
    config: watcher::Config,
    progress: &WatchProgress,
    key: impl Fn(&K) -> String,
    set: impl Fn(&str, Option<K>),
) where
    K: Resource + Clone + serde::de::DeserializeOwned + std::fmt::Debug + Send + 'static,
{
    let mut events = std::pin::pin!(watcher(api, config).default_backoff());
    let (mut known, mut unconfirmed, mut latest) = (HashSet::new(), HashSet::new(), 0);
    while let Some(event) = events.next().await {
        let is_whole = matches!(event, Ok(Event::Apply(_) | Event::Delete(_) | Event::InitDone));
        match event {
            Ok(Event::Init) => unconfirmed = known.clone(),
            Ok(Event::InitApply(object) | Event::Apply(object)) => {
                let key = key(&object);
                latest = latest.max(version(&object));
                set(&key, Some(object));
                unconfirmed.remove(&key);
                known.insert(key);
            }
            Ok(Event::Delete(object)) => {
                latest = latest.max(version(&object));
                if let Some(key) = known.take(&key(&object)) {
                    set(&key, None);
                }
            }
            // These were deleted while the watch was down.
            Ok(Event::InitDone) => {
                for key in unconfirmed.drain().filter(|key| known.remove(key)) {
                    set(&key, None);
                }
            }
            Err(error) => tracing::warn!("a watch failed, and will be tried again: {error}"),
        }
        if is_whole {
            progress.0.send_replace(Some(latest));
        }
    }
}
