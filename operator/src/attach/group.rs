//! Which pods form one job. Pure.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use ring::digest::{SHA256, digest};

use crate::api::{Owner, WatchedJobSpec};
use crate::owners;

const GROUP_LABEL: &str = "rankwarden.dev/group";
const INDEXES: [&str; 2] =
    ["apps.kubernetes.io/pod-index", "batch.kubernetes.io/job-completion-index"];
const MAX_NAME: usize = 100;

/// One job, as derived from any of its pods.
#[derive(Clone, Debug, PartialEq)]
pub struct PodGroup {
    pub namespace: String,
    /// Its `WatchedJob`'s.
    pub name: String,
    pub spec: WatchedJobSpec,
    /// Its owner's, if the pod knows that.
    pub owner_uid: Option<String>,
}

impl PodGroup {
    pub fn of(pod: &Pod, pods_per_group: Option<u32>) -> Self {
        let part = part(pod, pods_per_group);
        let (owner, owner_uid, group) = if let Some(group) = owners::label(pod, GROUP_LABEL) {
            (None, None, Some(group))
        } else if let Some((owner, group)) = owners::find_by_labels(pod, part.as_deref()) {
            (Some(owner), None, group)
        } else if let Some((owner, uid)) = owners::controller(pod.owner_references()) {
            (Some(owner), Some(uid), part)
        } else {
            let itself =
                Owner { api_version: "v1".into(), kind: "Pod".into(), name: pod.name_any() };
            (Some(itself), pod.uid(), None)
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
    let hash = digest(&SHA256, name.as_bytes());
    let hash = hex::encode(&hash.as_ref()[..4]);
    format!("{:.MAX_NAME$}-{hash}", stem.trim_matches('-'))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pod::object;

    const LWS_NAME: &str = "leaderworkerset.sigs.k8s.io/name";
    const LWS_GROUP: &str = "leaderworkerset.sigs.k8s.io/group-index";
    const JOBSET_NAME: &str = "jobset.sigs.k8s.io/jobset-name";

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
            assert_eq!(PodGroup::of(&object(pod), size).name, want);
        }
    }

    #[test]
    fn names_that_no_object_can_have_stay_apart() {
        let [one, other] = ["Run_1-group", "run.1-group"].map(legal);
        assert!(one != other && [&one, &other].iter().all(|it| it.starts_with("run-1-group-")));
        assert_eq!(legal(&"a".repeat(300)).len(), MAX_NAME + 9);
    }
}
