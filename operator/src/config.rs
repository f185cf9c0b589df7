//! How the operator is installed.

use std::net::IpAddr;
use std::path::PathBuf;

use crate::settings::Settings;

/// Its flags, and the chart's values.
#[derive(Clone, Debug)]
pub struct Config {
    /// The namespace that it runs in.
    pub namespace: String,
    /// The name of its Service, on port 443, of its Lease, and of the Secret that holds its authority.
    pub name: String,
    /// The name of this replica's pod.
    pub pod: String,
    /// The address of its Service.
    pub service_address: Option<IpAddr>,
    /// The port that it listens on.
    pub port: u16,
    /// The port of its metrics, if it serves any.
    pub metrics_port: Option<u16>,
    /// The image of the containers that it adds to pods.
    pub image: String,
    /// Their pull policy.
    pub image_pull_policy: String,
    /// Its own volume, for evidence.
    pub volume: PathBuf,
    /// Whether that volume ends with its pod.
    pub is_volume_temporary: bool,
    /// What the administrator has set.
    pub settings: Settings,
}

impl Config {
    pub(crate) fn host(&self) -> String {
        format!("{}.{}.svc", self.name, self.namespace)
    }
}
