//! Which pods make one job. Pure.

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;
use ring::digest::{SHA256, digest};

use crate::api::{Owner, WatchedJobSpec};

const GROUP_LABEL: &str = "rankwarden.dev/group";
pub const LWS_NAME: &str = "leaderworkerset.sigs.k8s.io/name";
const LWS_GROUP: &str = "leaderworkerset.sigs.k8s.io/group-index";
const JOBSET_NAME: &str = "jobset.sigs.k8s.io/jobset-name";
const INDEXES: [&str; 2] =
    ["apps.kubernetes.io/pod-index", "batch.kubernetes.io/job-completion-index"];
const MAX_NAME: usize = 100;

/// One job, as each of its pods can tell it.
#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    pub namespace: String,
    /// Its `WatchedJob`'s.
    pub name: String,
    pub spec: WatchedJobSpec,
    /// Its owner's, if the pod knows that.
    pub owner_uid: Option<String>,
}

pub fn controller(references: &[OwnerReference]) -> Option<(Owner, String)> {
    let OwnerReference { api_version, kind, name, uid, .. } =
        references.iter().find(|it| it.controller == Some(true))?.clone();
    Some((Owner { api_version, kind, name }, uid))
}

impl Group {
    pub fn of(pod: &Pod, pods_per_group: Option<u32>) -> Self {
        let label = |name| pod.labels().get(name).filter(|it| !it.is_empty()).cloned();
        let owner = |api_version: &str, kind: &str, name| {
            Some(Owner { api_version: api_version.into(), kind: kind.into(), name })
        };
        let (owner, owner_uid, group) = if let Some(group) = label(GROUP_LABEL) {
            (None, None, Some(group))
        } else if let Some(name) = label(LWS_NAME) {
            (owner("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", name), None, label(LWS_GROUP))
        } else if let Some(name) = label(JOBSET_NAME) {
            // The indexes of its pods begin anew in each of its Jobs.
            let job =
                pods_per_group.and(controller(pod.owner_references())).map(|(job, _)| job.name);
            (
                owner("jobset.x-k8s.io/v1alpha2", "JobSet", name),
                None,
                job.zip(part(pod, pods_per_group)).map(|(job, part)| format!("{job}-{part}")),
            )
        } else if let Some((owner, uid)) = controller(pod.owner_references()) {
            (Some(owner), Some(uid), part(pod, pods_per_group))
        } else {
            (owner("v1", "Pod", pod.name_any()), pod.uid(), None)
        };
        let words = match &owner {
            Some(owner) => {
                [Some(owner.name.clone()), Some(owner.kind.to_lowercase()), group.clone()]
            }
            None => [group.clone(), Some("group".into()), None],
        };
        let name = legal(&words.into_iter().flatten().collect::<Vec<_>>().join("-"));
        let namespace = pod.namespace().unwrap_or_default();
        Self { namespace, name, spec: WatchedJobSpec { owner, group }, owner_uid }
    }
}

/// Pods without an index can only be taken one by one.
fn part(pod: &Pod, size: Option<u32>) -> Option<String> {
    let index = INDEXES.iter().find_map(|name| pod.labels().get(*name)?.parse::<u32>().ok());
    match (index, size?) {
        (Some(index), size) => Some((index / size).to_string()),
        (None, size) => (size == 1).then(|| pod.name_any()),
    }
}

/// The name itself if an object can have it, and otherwise one that no other name gets.
fn legal(name: &str) -> String {
    let is_legal = |it: char| it.is_ascii_lowercase() || it.is_ascii_digit() || it == '-';
    if name.len() <= MAX_NAME && name.chars().all(is_legal) {
        return name.into();
    }
    let stem = name.to_lowercase().replace(|it| !is_legal(it), "-");
    let hash: String = digest(&SHA256, name.as_bytes()).as_ref()[..4]
        .iter()
        .map(|it| format!("{it:02x}"))
        .collect();
    format!("{:.MAX_NAME$}-{hash}", stem.trim_matches('-'))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pod::object;

    #[test]
    fn pods_are_grouped_by_their_outermost_owner_unless_told_otherwise() {
        let index = json!({INDEXES[0]: "5"});
        for (kind, labels, size, want) in [
            ("Job", json!({}), None, "it-job"),
            ("PyTorchJob", json!({}), None, "it-pytorchjob"),
            ("Job", json!({JOBSET_NAME: "set"}), None, "set-jobset"),
            ("Job", json!({JOBSET_NAME: "set", INDEXES[1]: "3"}), Some(2), "set-jobset-it-1"),
            (
                "StatefulSet",
                json!({LWS_NAME: "llm", LWS_GROUP: "2"}),
                None,
                "llm-leaderworkerset-2",
            ),
            ("StatefulSet", index.clone(), None, "it-statefulset"),
            ("StatefulSet", index, Some(2), "it-statefulset-2"),
            ("ReplicaSet", json!({}), Some(1), "it-replicaset-pod"),
            ("Job", json!({JOBSET_NAME: "set", GROUP_LABEL: "run-7"}), None, "run-7-group"),
            ("", json!({}), None, "pod-pod"),
        ] {
            let owner = json!({"apiVersion": "x/v1", "kind": kind, "name": "it", "uid": "1", "controller": !kind.is_empty()});
            let pod =
                json!({"metadata": {"name": "pod", "labels": labels, "ownerReferences": [owner]}});
            assert_eq!(Group::of(&object(pod), size).name, want);
        }
    }

    #[test]
    fn names_that_no_object_can_have_stay_apart() {
        let [one, other] = ["Run_1-group", "run.1-group"].map(legal);
        assert!(one != other && [&one, &other].iter().all(|it| it.starts_with("run-1-group-")));
        assert_eq!(legal(&"a".repeat(300)).len(), MAX_NAME + 9);
    }
}
