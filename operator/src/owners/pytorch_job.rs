//! Kubeflow's PyTorchJob.

use serde_json::Value;

use super::adapter::{OwnerAdapter, OwnerKind, RestartQuery, replicas};
use super::job::limit_too_low;

pub struct PyTorchJob;

impl OwnerAdapter for PyTorchJob {
    fn kind(&self) -> OwnerKind {
        OwnerKind { api_version: "kubeflow.org/v1", kind: "PyTorchJob", short_names: &[] }
    }

    fn pod_count(&self, object: &Value) -> Option<i64> {
        Some(replicas(object["spec"]["pytorchReplicaSpecs"].as_object()?.values()))
    }

    fn check_restart(&self, query: &RestartQuery) -> Option<Result<(), String>> {
        let spec = &query.object()?["spec"];
        let pods = self.pod_count(query.object()?).unwrap_or(0);
        Some(match spec["runPolicy"]["backoffLimit"].as_i64() {
            _ if !query.pod.restarts_containers => {
                query.would_fail("its restartPolicy is not OnFailure or Always")
            }
            Some(limit) if limit < pods.max(1) => query.would_fail(&limit_too_low(limit)),
            _ => query.unless_partly_finished(),
        })
    }

    fn is_suspended(&self, job: &Value) -> bool {
        job["spec"]["runPolicy"]["suspend"] == true
    }
}
