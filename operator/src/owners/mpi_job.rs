//! Kubeflow's MPIJob, of mpi-operator. A Job runs the launcher pod, whose mpirun starts the ranks
//! over SSH in worker pods that the MPIJob controls itself.

use k8s_openapi::api::core::v1::Pod;
use rankwarden_coordinator::Workload;
use serde_json::Value;

use super::adapter::{
    LabelledJob, OwnerAdapter, OwnerKind, PodOwnership, RestartQuery, Termination, label, replicas,
};
use crate::api::{Owner, WATCH_LABEL};

pub struct MpiJob;

impl OwnerAdapter for MpiJob {
    fn kind(&self) -> OwnerKind {
        OwnerKind { api_version: "kubeflow.org/v2beta1", kind: "MPIJob", short_names: &[] }
    }

    /// The training operator's `kubeflow.org/v1` MPIJob works differently.
    fn matches(&self, owner: &Owner) -> bool {
        owner.kind == self.kind().kind && owner.api_version == self.kind().api_version
    }

    fn pod_count(&self, object: &Value) -> Option<i64> {
        Some(replicas(object["spec"]["mpiReplicaSpecs"].as_object()?.values()))
    }

    fn find_by_labels(&self, pod: &Pod, _: Option<&str>) -> Option<LabelledJob> {
        label(pod, "training.kubeflow.org/operator-name").filter(|it| it == "mpi-operator")?;
        Some(LabelledJob { name: label(pod, "training.kubeflow.org/job-name")?, group: None })
    }

    /// A worker's readiness probe is for sshd, and does not make it a server.
    fn workload(&self) -> Option<Workload> {
        Some(Workload::Training)
    }

    /// New workers cost nothing. The new launcher counts against `backoffLimit`, and so does one more
    /// if mpirun exits before its pod is terminated, or starts before the new workers are up.
    fn check_restart(&self, query: &RestartQuery) -> Option<Result<(), String>> {
        let Some(job) = query.object() else { return Some(query.would_fail("it cannot be read")) };
        let launcher = &job["spec"]["mpiReplicaSpecs"]["Launcher"]["template"];
        let is_watched = matches!(
            launcher["metadata"]["labels"][WATCH_LABEL].as_str(),
            Some("observe" | "enforce")
        );
        let (failed, limit) = launcher_failures(job);
        let name = &query.owner.name;
        Some(if self.success(job) == Some(false) {
            Err(format!("MPIJob {name} has failed"))
        } else if !is_watched {
            Err(format!(
                "the launcher of MPIJob {name} lacks the label {WATCH_LABEL}, and would not be restarted"
            ))
        } else if failed + 2 > limit {
            query.would_fail(&format!(
                "a restart can cost two failures of its launcher, and its backoffLimit is {limit}"
            ))
        } else {
            Ok(())
        })
    }

    fn budget(&self, query: &RestartQuery) -> Option<(i64, i64)> {
        query.object().map(launcher_failures).map(|(failed, limit)| (failed, limit - 1))
    }

    /// The launcher is left to its Job.
    fn termination(&self, pod: &PodOwnership) -> Option<Termination> {
        self.matches(pod.controller.as_ref()?).then_some(Termination::DeleteEvenIfEnded)
    }

    fn is_suspended(&self, job: &Value) -> bool {
        job["spec"]["runPolicy"]["suspend"] == true
    }
}

/// How many there have been, and how many are allowed.
fn launcher_failures(job: &Value) -> (i64, i64) {
    let failed = job["status"]["replicaStatuses"]["Launcher"]["failed"].as_i64().unwrap_or(0);
    (failed, job["spec"]["runPolicy"]["backoffLimit"].as_i64().unwrap_or(6))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::owners::job::BatchJob;
    use crate::owners::tests::{pod_of, restart, sample};

    fn pod(controller: &dyn OwnerAdapter, operator: &str) -> PodOwnership {
        let labels = json!({"training.kubeflow.org/operator-name": operator, "training.kubeflow.org/job-name": "it"});
        pod_of(&sample(controller, json!({})).0, labels)
    }

    #[test]
    fn the_launcher_and_the_workers_are_one_job_and_only_workers_are_deleted() {
        let (launcher, worker) = (pod(&BatchJob, "mpi-operator"), pod(&MpiJob, "mpi-operator"));
        assert_eq!([&launcher.labelled_owner, &worker.labelled_owner], [&worker.controller; 2]);
        assert_eq!(
            [launcher.termination(), worker.termination()],
            [Termination::Fail, Termination::DeleteEvenIfEnded]
        );
        assert_eq!(pod(&BatchJob, "mpijob-controller").labelled_owner, None);
        assert!(!MpiJob.matches(&Owner {
            api_version: "kubeflow.org/v1".into(),
            ..worker.controller.unwrap()
        }));
    }

    #[test]
    fn it_restarts_if_its_launcher_is_watched_and_can_fail_twice_more() {
        for (mode, limit, failed, condition, want) in [
            ("enforce", None, 4, "Running", true),
            ("enforce", None, 5, "Running", false),
            ("enforce", Some(1), 0, "Running", false),
            ("enforce", None, 0, "Failed", false),
            ("off", None, 0, "Running", false),
        ] {
            let launcher = json!({"template": {"metadata": {"labels": {WATCH_LABEL: mode}}}});
            let spec = json!({"runPolicy": {"backoffLimit": limit}, "mpiReplicaSpecs": {"Launcher": launcher}});
            let status = json!({"replicaStatuses": {"Launcher": {"failed": failed}},
                "conditions": [{"type": condition, "status": "True"}]});
            let job = sample(&MpiJob, json!({"spec": spec, "status": status}));
            for pod in [pod(&BatchJob, "mpi-operator"), pod(&MpiJob, "mpi-operator")] {
                assert_eq!(restart(&job, &pod, true).is_ok(), want, "{}", job.1.data);
            }
        }
    }
}
