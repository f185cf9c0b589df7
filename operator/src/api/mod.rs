//! The custom resources.

#![allow(missing_docs, reason = "doc comments here are the CRDs' descriptions")]

mod crd;
mod incident;
mod job;
mod quarantine;
mod recovery;
mod status;
mod watched;
mod whole_number;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::crd::crds;
pub use self::incident::*;
pub use self::job::NcclJob;
pub use self::quarantine::*;
pub use self::recovery::{CAUSES, Recovery};
pub use self::status::*;
pub use self::watched::*;

/// On a pod of another owner: `observe`, `enforce` or `off`.
pub const WATCH_LABEL: &str = "rankwarden.dev/watch";
/// A new value of either annotation asks a job for that, once.
pub const RESTART_ANNOTATION: &str = "rankwarden.dev/restart";
/// A request to restart whose value begins with this asks for a check of the nodes too.
pub const CHECK_PREFIX: &str = "check:";
pub const DUMP_ANNOTATION: &str = "rankwarden.dev/dump";

/// The value with this name. Resources hold names as text, so that a new one is no error.
pub fn word<T: DeserializeOwned + Default>(name: &str) -> T {
    serde_json::from_value(name.into()).unwrap_or_default()
}

/// The name that [`word`] reads.
pub fn name(word: impl Serialize) -> String {
    serde_json::json!(word).as_str().unwrap_or_default().into()
}

/// Kubernetes keeps whole seconds.
pub fn time(unix: f64) -> Time {
    Time(Timestamp::from_second(unix as i64).unwrap_or_default())
}

pub fn seconds(time: &Time) -> f64 {
    time.0.as_second() as f64
}
