//! What every job's task needs during one term as leader.

use std::sync::Arc;

use tokio::sync::watch;

use crate::certificate::Credentials;
use crate::config::Config;
use crate::evidence::Sink;
use crate::monitor::Monitor;
use crate::quarantine::Warden;
use crate::watch::Progress;

pub struct Context {
    pub client: kube::Client,
    pub config: Arc<Config>,
    pub credentials: watch::Receiver<Credentials>,
    pub sink: Arc<Sink>,
    pub monitor: Arc<Monitor>,
    pub warden: Arc<Warden>,
    /// Of the watch on the pods of `NcclJob`s.
    pub pods_seen: Progress,
}
