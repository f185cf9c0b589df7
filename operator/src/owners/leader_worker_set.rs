//! LeaderWorkerSet. Each of its groups is one job, whose pods belong to StatefulSets.

use k8s_openapi::api::core::v1::Pod;
use rankwarden_coordinator::Workload;
use serde_json::Value;

use super::adapter::{LabelledJob, OwnerAdapter, OwnerKind, label};

pub struct LeaderWorkerSet;

impl OwnerAdapter for LeaderWorkerSet {
    fn kind(&self) -> OwnerKind {
        OwnerKind {
            api_version: "leaderworkerset.x-k8s.io/v1",
            kind: "LeaderWorkerSet",
            short_names: &["lws"],
        }
    }

    fn pod_count(&self, object: &Value) -> Option<i64> {
        let spec = &object["spec"];
        spec["leaderWorkerTemplate"]["size"].as_i64()?.checked_mul(spec["replicas"].as_i64()?)
    }

    fn find_by_labels(&self, pod: &Pod, _: Option<&str>) -> Option<LabelledJob> {
        let name = label(pod, "leaderworkerset.sigs.k8s.io/name")?;
        Some(LabelledJob { name, group: label(pod, "leaderworkerset.sigs.k8s.io/group-index") })
    }

    fn workload(&self) -> Option<Workload> {
        Some(Workload::Serving)
    }
}
