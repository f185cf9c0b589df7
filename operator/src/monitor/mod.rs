//! Metrics, and the webhook that hears of incidents.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::ObjectReference;
use rankwarden_coordinator::{Coordinator, Now, Record};
use rankwarden_transport::Refusal;

use crate::api::JobStatus;
use crate::job::Profile;
use crate::registry::Context;
use crate::{CallError, Config};

/// One for the process.
pub struct Monitor;

/// One job's part, for as long as this replica drives it.
pub struct JobMonitor;

/// A job at one moment. It is taken under the job's lock, up to twenty times a second.
#[allow(dead_code)]
pub struct Sample<'a> {
    pub coordinator: &'a Coordinator,
    pub status: Option<&'a JobStatus>,
    pub profile: &'a dyn Fn() -> Profile,
    pub now: Now,
}

impl Monitor {
    pub fn new(_config: &Config) -> std::io::Result<Self> {
        Ok(Self)
    }

    /// Serves metrics and posts incidents, until that fails.
    pub async fn run(&self) -> std::io::Result<()> {
        std::future::pending().await
    }

    /// A term as leader begins, or ends.
    pub fn lead(&self, _context: Option<&Arc<Context>>) {}

    pub fn follow(&self, _job: ObjectReference) -> JobMonitor {
        JobMonitor
    }

    /// An agent's request has been refused, or its report taken.
    pub fn heard(&self, _refusal: Option<&Refusal>) {}

    /// The admission webhook has answered: `injected`, `skipped` or `failed`.
    #[allow(dead_code)]
    pub fn admitted(&self, _outcome: &'static str) {}
}

impl JobMonitor {
    pub fn observe(&mut self, _sample: Sample) {}

    /// This replica has stored `record`, in `status`.
    pub fn stored(
        &mut self,
        _before: &Record,
        _record: &Record,
        _status: Option<&JobStatus>,
        _profile: &Profile,
    ) {
    }
}

/// A call to the API server has ended.
pub fn called(_error: Option<&CallError>, _took: Duration) {}
