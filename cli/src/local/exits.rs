//! Learns for certain that another machine's `run` has exited.
//!
//! A closed port does not show that: a firewall that rejects connections looks the same, and the
//! machine behind it may still be training.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use futures::FutureExt;
use rankwarden_transport::Client;
use tokio::task::JoinHandle;

use super::lock;

/// By the machines' ids.
#[derive(Default)]
pub struct Exits(Mutex<BTreeMap<u64, Watch>>);

enum Watch {
    Open(JoinHandle<bool>),
    Exited,
    Broken,
}

impl Watch {
    fn update(&mut self) -> &Self {
        if let Self::Open(task) = self
            && let Some(result) = task.now_or_never()
        {
            *self = if matches!(result, Ok(true)) { Self::Exited } else { Self::Broken };
        }
        self
    }
}

impl Exits {
    /// Opens a connection to this machine, unless it has one or has exited.
    pub fn watch(&self, id: u64, client: Arc<Client>) {
        let mut watches = lock(&self.0);
        let watch = watches.entry(id).or_insert(Watch::Broken);
        if matches!(watch.update(), Watch::Broken) {
            *watch = Watch::Open(tokio::spawn(async move { client.wait_for_exit().await }));
        }
    }

    pub fn has_exited(&self, id: u64) -> bool {
        lock(&self.0).get_mut(&id).is_some_and(|it| matches!(it.update(), Watch::Exited))
    }
}
