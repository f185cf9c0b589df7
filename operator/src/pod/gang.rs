//! The PodGroup with which a batch scheduler places all of a job's pods or none. Pure.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Pod;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::{Resource, ResourceExt};
use serde::Deserialize;
use serde_json::json;

use crate::api::NcclJob;
use crate::kueue::is_queued;

const VOLCANO_GROUP: &str = "scheduling.k8s.io/group-name";
const VOLCANO_QUEUE: &str = "scheduling.volcano.sh/queue-name";
const KAI_GROUP: &str = "pod-group-name";
const KAI_QUEUE: &str = "kai.scheduler/queue";
const KAI_NODE_POOL: &str = "kai.scheduler/node-pool";
/// Otherwise KAI gives each pod a PodGroup of its own.
const KAI_SKIP_GROUPER: &str = "kai.scheduler/skip-podgrouper";
const COSCHEDULING_GROUP: &str = "scheduling.x-k8s.io/pod-group";
/// A template with one of these has a PodGroup of the user's.
const OWN_GROUP: [&str; 4] =
    [VOLCANO_GROUP, "scheduling.volcano.sh/group-name", KAI_GROUP, COSCHEDULING_GROUP];

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum GangScheduler {
    Volcano,
    Kai,
    Coscheduling,
}

impl GangScheduler {
    /// `known` gives the kind of each scheduler by its name.
    pub fn of(job: &NcclJob, known: &BTreeMap<String, Self>) -> Option<Self> {
        let name = job.spec.template.spec.as_ref()?.scheduler_name.as_ref()?;
        let has_own = OWN_GROUP.iter().any(|key| of_template(job, key).is_some());
        known.get(name).copied().filter(|_| !has_own && !is_queued(job))
    }

    pub fn resource(self) -> ApiResource {
        let (group, version) = match self {
            Self::Volcano => ("scheduling.volcano.sh", "v1beta1"),
            Self::Kai => ("scheduling.run.ai", "v2alpha2"),
            Self::Coscheduling => ("scheduling.x-k8s.io", "v1alpha1"),
        };
        ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, "PodGroup"))
    }

    /// Spares are members too, but the job does not wait for them.
    pub fn pod_group(self, job: &NcclJob) -> DynamicObject {
        let setting = |key| {
            job.labels().get(key).or(job.annotations().get(key)).or(of_template(job, key)).cloned()
        };
        let priority =
            job.spec.template.spec.as_ref().and_then(|it| it.priority_class_name.clone());
        let (queue, priority) = match self {
            Self::Volcano => (setting(VOLCANO_QUEUE), priority),
            // KAI's own defaults for a training job.
            Self::Kai => (
                setting(KAI_QUEUE).or(Some("default-queue".into())),
                priority.or(Some("train".into())),
            ),
            Self::Coscheduling => (None, None),
        };
        let mut spec = json!({});
        let least = job.spec.size_range().map_or(job.spec.slots(), |range| range.min);
        let fields = json!({"minMember": least, "queue": queue, "priorityClassName": priority});
        json_patch::merge(&mut spec, &fields);
        let mut group =
            DynamicObject::new(&name(job), &self.resource()).data(json!({"spec": spec}));
        group.owner_references_mut().extend(job.controller_owner_ref(&()));
        group.labels_mut().extend(setting(KAI_NODE_POOL).map(|pool| (KAI_NODE_POOL.into(), pool)));
        group
    }

    pub fn enrol(self, pod: &mut Pod, job: &NcclJob) {
        match self {
            Self::Volcano => pod.annotations_mut().insert(VOLCANO_GROUP.into(), name(job)),
            Self::Kai => {
                pod.annotations_mut().insert(KAI_SKIP_GROUPER.into(), "true".into());
                pod.annotations_mut().insert(KAI_GROUP.into(), name(job))
            }
            Self::Coscheduling => pod.labels_mut().insert(COSCHEDULING_GROUP.into(), name(job)),
        };
    }
}

/// Whether the pod names a PodGroup of ours. A scheduler may give the others one of its own.
pub fn is_in_gang(pod: &Pod, job: &str, uid: &str) -> bool {
    let ours = name_of(job, uid);
    pod.labels().values().chain(pod.annotations().values()).any(|value| *value == ours)
}

/// That of an earlier job of the same name may not be deleted yet.
fn name(job: &NcclJob) -> String {
    name_of(&job.name_any(), &job.uid().unwrap_or_default())
}

fn name_of(job: &str, uid: &str) -> String {
    format!("{job}-{uid:.8}")
}

/// A label or an annotation.
fn of_template<'a>(job: &'a NcclJob, key: &str) -> Option<&'a String> {
    let metadata = job.spec.template.metadata.as_ref()?;
    metadata.labels.iter().chain(&metadata.annotations).find_map(|all| all.get(key))
}
