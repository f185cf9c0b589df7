//! What every job's task needs during one term as leader.

use std::sync::Arc;

use tokio::sync::watch;

use crate::certificate::Credentials;
use crate::config::Config;
use crate::evidence::EvidenceSink;
use crate::history::History;
use crate::monitor::Monitor;
use crate::nodes::Nodes;
use crate::quarantine::QuarantineController;
use crate::watch::WatchProgress;

pub struct Context {
    pub client: kube::Client,
    pub config: Arc<Config>,
    pub credentials: watch::Receiver<Credentials>,
    pub sink: Arc<EvidenceSink>,
    pub monitor: Arc<Monitor>,
    pub quarantines: Arc<QuarantineController>,
    pub history: History,
    /// Of the watch on the pods of `NcclJob`s.
    pub pods_seen: WatchProgress,
}

impl Context {
    pub fn nodes(&self) -> Arc<Nodes> {
        self.quarantines.nodes()
    }
}
