//! The pods of an `NcclJob` as one of Kueue's pod groups, whose name is that of its Workload. Pure.
//!
//! Kueue admits a group as a whole, and evicts it by deleting its pods.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::api::NcclJob;

const PREFIXES: [&str; 2] = ["kueue.x-k8s.io/", "provreq.kueue.x-k8s.io/"];
const QUEUE_LABEL: &str = "kueue.x-k8s.io/queue-name";
const REQUEST_LABELS: [&str; 3] =
    [QUEUE_LABEL, "kueue.x-k8s.io/priority-class", "kueue.x-k8s.io/max-exec-time-seconds"];
const GROUP_LABEL: &str = "kueue.x-k8s.io/pod-group-name";
const MANAGED_LABEL: &str = "kueue.x-k8s.io/managed";
const SIZE_ANNOTATION: &str = "kueue.x-k8s.io/pod-group-total-count";
/// Says that another controller answers for the pods. Kueue then gives them no finalizer, which would
/// keep those of a deleted job, and their quota, for ever.
const PARENT_ANNOTATION: &str = "kueue.x-k8s.io/pod-suspending-parent";
/// If one pod has this as `false`, Kueue finishes the Workload once no pod runs.
const RETRIABLE_ANNOTATION: &str = "kueue.x-k8s.io/retriable-in-group";
/// Otherwise a replacement that avoids a node would count as another kind of pod.
const ROLE_ANNOTATION: &str = "kueue.x-k8s.io/role-hash";
const ROLE: &str = "trainer";
const ASKED_ANNOTATION: &str = "rankwarden.dev/queue-request";

/// The labels on which all pods of a group must agree.
pub type QueueRequest = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct KueueGroup {
    pub name: String,
    pub size: usize,
    pub request: QueueRequest,
    /// What the job had asked for. An admission policy may have added to that.
    pub asked: Option<String>,
    /// Whether the pod has said that no other will follow it.
    pub is_last: bool,
}

/// Whether the job or its template names a queue, and leaves the grouping to us.
pub fn is_queued(job: &NcclJob) -> bool {
    let has = |label| job.template_labels().any(|(key, _)| key == label);
    (job.labels().contains_key(QUEUE_LABEL) || has(QUEUE_LABEL)) && !has(GROUP_LABEL)
}

/// The merge patch that lets Kueue finish the pod's group.
pub fn last_pod_patch() -> Value {
    json!({"metadata": {"annotations": {RETRIABLE_ANNOTATION: "false"}}})
}

/// The merge patch after which a pod no longer takes up a place in its group.
pub fn without_role() -> Value {
    json!({"metadata": {"annotations": {ROLE_ANNOTATION: "replaced"}}})
}

fn request<'a>(labels: impl Iterator<Item = (&'a String, &'a String)>) -> QueueRequest {
    let labels = labels.filter(|(key, _)| REQUEST_LABELS.contains(&key.as_str()));
    labels.map(|(key, value)| (key.clone(), value.clone())).collect()
}

impl KueueGroup {
    /// As the job asks for it now. Its own labels override its template's.
    pub fn new(name: &str, job: &NcclJob) -> Self {
        let request = request(job.template_labels().chain(job.labels()));
        let asked = Some(json!(request).to_string());
        Self { name: name.into(), size: job.spec.size(), request, asked, is_last: false }
    }

    /// Whether the job now asks for something else.
    pub fn is_outdated(&self, job: &NcclJob) -> bool {
        self.asked.is_some() && self.asked != Self::new("", job).asked
    }

    pub fn of(pod: &Pod) -> Option<Self> {
        let annotation = |name| pod.annotations().get(name);
        annotation(ROLE_ANNOTATION).filter(|role| *role == ROLE)?;
        Some(Self {
            name: pod.labels().get(GROUP_LABEL)?.clone(),
            size: annotation(SIZE_ANNOTATION)?.parse().ok()?,
            request: request(pod.labels().iter()),
            asked: annotation(ASKED_ANNOTATION).cloned(),
            is_last: annotation(RETRIABLE_ANNOTATION).is_some_and(|it| it == "false"),
        })
    }

    /// Also gives the pod whatever else the job has for Kueue.
    pub fn enrol(&self, pod: &mut Pod, job: &NcclJob) {
        let for_kueue = |all: &BTreeMap<String, String>| {
            let mut all = all.clone();
            all.retain(|key, _| PREFIXES.iter().any(|prefix| key.starts_with(prefix)));
            all
        };
        let labels = pod.labels_mut();
        labels.extend(for_kueue(job.labels()));
        labels.retain(|key, _| !REQUEST_LABELS.contains(&key.as_str()));
        labels.extend(self.request.clone());
        labels.insert(GROUP_LABEL.into(), self.name.clone());
        labels.insert(MANAGED_LABEL.into(), "true".into());
        let annotations = pod.annotations_mut();
        annotations.extend(for_kueue(job.annotations()));
        annotations.extend(self.asked.clone().map(|it| (ASKED_ANNOTATION.into(), it)));
        annotations.remove(RETRIABLE_ANNOTATION);
        annotations.extend([
            (SIZE_ANNOTATION.into(), self.size.to_string()),
            (PARENT_ANNOTATION.into(), "rankwarden.dev/nccljob".into()),
            (ROLE_ANNOTATION.into(), ROLE.into()),
        ]);
    }
}
