//! A job's Kueue Workload: what it says, and the few changes that we make to it.
//!
//! Workloads are read as plain JSON and only when that matters, because Kueue need not be installed.

mod edit;
mod pod_group;

use std::time::Duration;

use kube::ResourceExt;
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use serde_json::Value;

pub use self::edit::{Edit, adoption, avoidance, bans};
pub use self::pod_group::{KueueGroup, is_queued, last_pod_patch, without_role};
use crate::{CallError, call, only};

/// Kueue puts the name of their Workload on the pods that it has admitted.
pub const WORKLOAD_ANNOTATION: &str = "kueue.x-k8s.io/workload";

/// A Workload is read often just after its job has changed, and ever more rarely from then on.
const READ_SOONEST: Duration = Duration::from_millis(500);
const READ_LATEST: Duration = Duration::from_secs(20);

#[derive(Clone, Debug)]
pub struct Workload(DynamicObject);

impl Workload {
    fn condition(&self, name: &str) -> Option<&Value> {
        let mut conditions = self.0.data["status"]["conditions"].as_array()?.iter();
        conditions.find(|it| it["type"] == name && it["status"] == "True")
    }

    fn is_active(&self) -> bool {
        self.0.data["spec"]["active"] != false
    }

    fn holds_quota(&self) -> bool {
        self.condition("QuotaReserved").is_some()
    }

    pub fn is_finished(&self) -> bool {
        self.condition("Finished").is_some()
    }

    /// Whether an administrator or Kueue has taken it out of the queue.
    pub fn is_deactivated(&self) -> bool {
        !self.is_active() && !edit::is_being_requeued(self)
    }

    /// Whether it is deactivated, and needs no pod any more to give its quota back.
    pub fn is_deactivated_without_quota(&self) -> bool {
        self.is_deactivated() && !self.holds_quota()
    }

    /// Kueue's words for why it has taken the quota away.
    pub fn eviction(&self) -> Option<&str> {
        self.condition("Evicted")?["message"].as_str()
    }

    /// Kueue admits such a Workload no more, even if it is activated.
    pub fn is_out_of_time(&self) -> bool {
        let reason = self.condition("Evicted").and_then(|it| it["reason"].as_str());
        reason.is_some_and(|it| it.ends_with("MaximumExecutionTimeExceeded"))
    }

    /// Kueue's words for why it has not given it quota.
    pub fn refusal(&self) -> Option<&str> {
        let mut conditions = self.0.data["status"]["conditions"].as_array()?.iter();
        conditions.find(|it| it["type"] == "QuotaReserved" && it["status"] == "False")?["message"]
            .as_str()
    }

    /// How many pods it has room for.
    pub fn size(&self) -> Option<usize> {
        Some(self.0.data["spec"]["podSets"][0]["count"].as_u64()? as usize)
    }

    pub fn is_owned_by(&self, uid: &str) -> bool {
        self.0.owner_references().iter().any(|it| it.uid == uid)
    }
}

/// What is known of one job's Workload, and when to read it again.
#[derive(Debug, Default)]
pub struct WorkloadCache {
    /// The name that was read, and its Workload if there was one.
    read: Option<(String, Option<Workload>)>,
    tried_at: Option<Duration>,
    changed_at: Duration,
}

impl WorkloadCache {
    pub fn is_read(&self, name: &str) -> bool {
        self.read.as_ref().is_some_and(|(read, _)| read == name)
    }

    pub fn get(&self, name: &str) -> Option<&Workload> {
        self.read.as_ref().filter(|(read, _)| read == name)?.1.as_ref()
    }

    /// Notes that the job's pods have changed, so that the Workload may soon change too.
    pub fn note_change(&mut self, now: Duration) {
        self.changed_at = now;
    }

    pub fn is_due(&self, name: &str, now: Duration) -> bool {
        let latest = if self.is_read(name) { READ_LATEST } else { 2 * READ_SOONEST };
        let pause = (now.saturating_sub(self.changed_at) / 4).clamp(READ_SOONEST, latest);
        self.tried_at.is_none_or(|at| now >= at + pause)
    }

    /// A call that has failed leaves what was known.
    pub fn update(&mut self, name: &str, read: Result<Option<Workload>, CallError>, now: Duration) {
        self.tried_at = Some(now);
        match read {
            Ok(workload) => self.read = Some((name.into(), workload)),
            Err(error) if error.code == Some(409) => {}
            Err(error) => tracing::warn!("cannot read or change the Workload {name}: {error}"),
        }
    }
}

/// Reads the Workload, makes the change that `decide` asks for, and returns it as it is then.
pub async fn reconcile(
    client: &kube::Client,
    namespace: &str,
    name: &str,
    decide: impl FnOnce(&Workload) -> Option<Edit>,
) -> Result<Option<Workload>, CallError> {
    let kind = GroupVersionKind::gvk("kueue.x-k8s.io", "v1beta2", "Workload");
    let api = Api::namespaced_with(client.clone(), namespace, &ApiResource::from_gvk(&kind));
    let found = match call(api.get(name)).await {
        Err(error) if error.is_missing() => return Ok(None),
        found => Workload(found?),
    };
    match decide(&found) {
        None => {}
        Some(Edit::Delete) => {
            return call(api.delete(name, &only(found.0.uid()))).await.map(|_| None);
        }
        Some(Edit::Patch(mut patch)) => {
            patch["metadata"]["resourceVersion"] = found.0.resource_version().into();
            let patched =
                call(api.patch(name, &PatchParams::default(), &Patch::Merge(patch))).await;
            return Ok(Some(Workload(patched?)));
        }
    }
    Ok(Some(found))
}
