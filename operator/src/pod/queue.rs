//! Kueue's pod groups. Kueue admits a group as a whole, and evicts it by deleting its pods.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use crate::api::NcclJob;

const QUEUE_LABEL: &str = "kueue.x-k8s.io/queue-name";
const PRIORITY_LABEL: &str = "kueue.x-k8s.io/priority-class";
const GROUP_LABEL: &str = "kueue.x-k8s.io/pod-group-name";
const SIZE_ANNOTATION: &str = "kueue.x-k8s.io/pod-group-total-count";
/// With this, a group gives its quota back as soon as none of its pods is left.
const RETRIABLE_ANNOTATION: &str = "kueue.x-k8s.io/retriable-in-group";
/// Otherwise a replacement that avoids a node would count as another kind of pod.
const ROLE_ANNOTATION: &str = "kueue.x-k8s.io/role-hash";

#[derive(Clone, Debug, PartialEq)]
pub struct KueueGroup {
    pub name: String,
    pub size: usize,
}

/// Whether the job or its template names a queue, and leaves the grouping to us.
pub fn is_queued(job: &NcclJob) -> bool {
    let template = job.spec.template.metadata.as_ref().and_then(|it| it.labels.as_ref());
    let has = |label| template.is_some_and(|labels| labels.contains_key(label));
    (job.labels().contains_key(QUEUE_LABEL) || has(QUEUE_LABEL)) && !has(GROUP_LABEL)
}

impl KueueGroup {
    pub fn of(pod: &Pod) -> Option<Self> {
        let size = pod.annotations().get(SIZE_ANNOTATION)?.parse().ok()?;
        Some(Self { name: pod.labels().get(GROUP_LABEL)?.clone(), size })
    }

    pub fn enrol(&self, pod: &mut Pod, job: &NcclJob) {
        for key in [QUEUE_LABEL, PRIORITY_LABEL] {
            pod.labels_mut().extend(job.labels().get(key).map(|value| (key.into(), value.clone())));
        }
        pod.labels_mut().insert(GROUP_LABEL.into(), self.name.clone());
        pod.annotations_mut().extend([
            (SIZE_ANNOTATION.into(), self.size.to_string()),
            (RETRIABLE_ANNOTATION.into(), "false".into()),
            (ROLE_ANNOTATION.into(), "trainer".into()),
        ]);
    }
}
