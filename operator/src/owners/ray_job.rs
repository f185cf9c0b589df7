//! KubeRay's RayJob, and the RayCluster that it creates for each try and that controls the pods.

use rankwarden_coordinator::Workload;
use serde_json::Value;

use super::adapter::{OwnerAdapter, OwnerKind, PodOwnership, RestartQuery, Termination};
use crate::api::Owner;

const NODE_TYPE: &str = "ray.io/node-type";

pub struct RayJob;

impl OwnerAdapter for RayJob {
    fn kind(&self) -> OwnerKind {
        OwnerKind { api_version: "ray.io/v1", kind: "RayJob", short_names: &[] }
    }

    fn represents(&self, controlled: &Owner) -> bool {
        RayCluster.matches(controlled)
    }

    /// KubeRay gives every pod a readiness probe, which says nothing. A RayJob may train, or run an
    /// inference engine whose ranks wait for batches.
    fn workload(&self) -> Option<Workload> {
        Some(Workload::Endless)
    }

    /// Ray Train may recover on the new workers. If not, the entrypoint fails and costs one retry.
    fn check_restart(&self, query: &RestartQuery) -> Option<Result<(), String>> {
        let Some(job) = query.object() else { return Some(query.would_fail("it cannot be read")) };
        let limit = job["spec"]["backoffLimit"].as_i64().unwrap_or(0);
        Some(if query.has_ranks && is_head(query.pod) {
            Err("ranks run in the head pod, which cannot be replaced without losing the Ray job"
                .into())
        } else if job["status"]["failed"].as_i64().unwrap_or(0) >= limit {
            query.would_fail(&format!("its backoffLimit of {limit} allows no further retry"))
        } else {
            Ok(())
        })
    }

    fn budget(&self, query: &RestartQuery) -> Option<(i64, i64)> {
        let job = query.object()?;
        Some((job["status"]["failed"].as_i64().unwrap_or(0), job["spec"]["backoffLimit"].as_i64()?))
    }

    /// A job that was stopped is `Complete` too.
    fn success(&self, job: &Value) -> Option<bool> {
        match job["status"]["jobDeploymentStatus"].as_str()? {
            "Complete" => Some(job["status"]["jobStatus"] == "SUCCEEDED"),
            "Failed" | "ValidationFailed" => Some(false),
            _ => None,
        }
    }

    /// It deletes its cluster to suspend or retry, and may be starting the next before the pods are gone.
    fn is_removing_pods(&self, job: &Value) -> bool {
        job["status"]["jobDeploymentStatus"] != "Running"
    }
}

pub struct RayCluster;

impl OwnerAdapter for RayCluster {
    fn kind(&self) -> OwnerKind {
        OwnerKind { api_version: "ray.io/v1", kind: "RayCluster", short_names: &[] }
    }

    fn pod_metadata(&self) -> &'static [&'static str] {
        &[NODE_TYPE]
    }

    fn check_restart(&self, query: &RestartQuery) -> Option<Result<(), String>> {
        Some(Err(format!(
            "no RayJob controls RayCluster {}, so nothing would submit the job again",
            query.owner.name
        )))
    }

    /// The head holds the driver and the state of the job.
    fn termination(&self, pod: &PodOwnership) -> Option<Termination> {
        Some(if is_head(pod) { Termination::Keep } else { Termination::Delete })
    }
}

fn is_head(pod: &PodOwnership) -> bool {
    pod.metadata.get(NODE_TYPE).is_some_and(|node_type| node_type == "head")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::owners::tests::{pod_of, restart, sample};

    #[test]
    fn only_workers_are_replaced_and_only_while_a_ray_job_has_a_retry_left() {
        let cluster = sample(&RayCluster, json!({}));
        let [head, worker] =
            ["head", "worker"].map(|it| pod_of(&cluster.0, json!({NODE_TYPE: it})));
        assert_eq!(
            [head.termination(), worker.termination()],
            [Termination::Keep, Termination::Delete]
        );
        assert!(restart(&cluster, &worker, true).is_err());
        for (limit, failed, pod, has_ranks, want) in [
            (None, None, &worker, true, false),
            (Some(2), Some(1), &worker, true, true),
            (Some(2), Some(2), &worker, true, false),
            (Some(2), None, &head, false, true),
            (Some(2), None, &head, true, false),
        ] {
            let job = sample(
                &RayJob,
                json!({"spec": {"backoffLimit": limit}, "status": {"failed": failed}}),
            );
            assert_eq!(restart(&job, pod, has_ranks).is_ok(), want, "{} {has_ranks}", job.1.data);
        }
    }

    #[test]
    fn its_end_and_its_intent_are_read_from_its_deployment_status() {
        for (deployment, status, success, is_removing) in [
            ("Running", "RUNNING", None, false),
            ("Retrying", "FAILED", None, true),
            ("Initializing", "", None, true),
            ("Complete", "SUCCEEDED", Some(true), true),
            ("Complete", "STOPPED", Some(false), true),
            ("Failed", "FAILED", Some(false), true),
        ] {
            let job = json!({"status": {"jobDeploymentStatus": deployment, "jobStatus": status}});
            assert_eq!(
                (RayJob.success(&job), RayJob.is_removing_pods(&job)),
                (success, is_removing),
                "{job}"
            );
        }
    }
}
