//! Volcano's Job. Its lifecycle policies say what it does when a pod fails.

use serde_json::Value;

use super::adapter::{OwnerAdapter, OwnerKind, RestartQuery, TERMINATED_WITH, list, replicas};

const TASK: &str = "volcano.sh/task-spec";

pub struct VolcanoJob;

impl OwnerAdapter for VolcanoJob {
    fn kind(&self) -> OwnerKind {
        OwnerKind {
            api_version: "batch.volcano.sh/v1alpha1",
            kind: "Job",
            short_names: &["vcjob", "vj"],
        }
    }

    fn pod_count(&self, object: &Value) -> Option<i64> {
        Some(replicas(list(&object["spec"]["tasks"])))
    }

    fn pod_metadata(&self) -> &'static [&'static str] {
        &[TASK]
    }

    /// `RestartJob` recreates all pods for one retry. Deleting them instead could complete the job,
    /// as a task whose pods exit with 0 on SIGTERM counts as completed.
    fn check_restart(&self, query: &RestartQuery) -> Option<Result<(), String>> {
        let Some(job) = query.object() else { return Some(query.would_fail("it cannot be read")) };
        let task = query.pod.metadata.get(TASK).map_or("", String::as_str);
        let restarts = |code| action_on_failure(&job["spec"], task, code) == Some("RestartJob");
        let (used, allowed) = self.budget(query)?;
        Some(if !TERMINATED_WITH.into_iter().all(restarts) {
            let name = &query.owner.name;
            Err(format!(
                "the policies of Job {name} do not set the action RestartJob for the event \
                 PodFailed in the task {task}"
            ))
        } else if used >= allowed {
            let limit = allowed + 1;
            query.would_fail(&format!("its maxRetry of {limit} allows no further restart"))
        } else {
            Ok(())
        })
    }

    /// It fails as soon as the count reaches the limit.
    fn budget(&self, query: &RestartQuery) -> Option<(i64, i64)> {
        let job = query.object()?;
        let limit = job["spec"]["maxRetry"].as_i64().filter(|limit| *limit > 0).unwrap_or(3);
        Some((job["status"]["retryCount"].as_i64().unwrap_or(0), limit - 1))
    }

    fn is_suspended(&self, job: &Value) -> bool {
        job["status"]["state"]["phase"] == "Aborted"
    }

    /// One that is `Aborted` can be resumed.
    fn success(&self, job: &Value) -> Option<bool> {
        match job["status"]["state"]["phase"].as_str()? {
            "Completed" => Some(true),
            "Failed" | "Terminated" => Some(false),
            _ => None,
        }
    }

    fn is_removing_pods(&self, job: &Value) -> bool {
        let phase = job["status"]["state"]["phase"].as_str();
        matches!(phase, Some("Restarting" | "Aborting" | "Completing" | "Terminating"))
    }
}

/// The action of the first policy for a pod that fails with this code. The task's policies come first.
fn action_on_failure<'a>(spec: &'a Value, task: &str, exit_code: i64) -> Option<&'a str> {
    let own =
        list(&spec["tasks"]).filter(|it| it["name"] == task).flat_map(|it| list(&it["policies"]));
    let applies = |policy: &&Value| {
        let mut events = list(&policy["events"]).chain([&policy["event"]]);
        events.any(|event| event == "PodFailed" || event == "*") || policy["exitCode"] == exit_code
    };
    own.chain(list(&spec["policies"])).find(applies)?["action"].as_str()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::owners::tests::{pod_of, restart, sample};

    #[test]
    fn it_restarts_if_its_first_policy_for_a_failed_pod_says_so_and_a_retry_is_left() {
        let on = |event, action| json!([{"event": event, "action": action}]);
        let (none, restarts) = (json!(null), on("PodFailed", "RestartJob"));
        for (of_task, of_job, retries, want) in [
            (&none, &none, 0, false),
            (&none, &on("PodEvicted", "RestartJob"), 0, false),
            (&none, &restarts, 1, true),
            (&none, &restarts, 2, false),
            (&none, &json!([{"events": ["PodEvicted", "*"], "action": "RestartJob"}]), 0, true),
            (&on("TaskCompleted", "CompleteJob"), &restarts, 0, true),
            (&on("PodFailed", "AbortJob"), &restarts, 0, false),
            (&json!([{"exitCode": 137, "action": "TerminateJob"}]), &restarts, 0, false),
            (&restarts, &on("*", "AbortJob"), 0, true),
        ] {
            let tasks = json!([{"name": "other", "policies": on("*", "AbortJob")}, {"name": "worker", "policies": of_task}]);
            let spec = json!({"tasks": tasks, "policies": of_job});
            let job = sample(&VolcanoJob, json!({"spec": spec, "status": {"retryCount": retries}}));
            let pod = pod_of(&job.0, json!({TASK: "worker"}));
            assert_eq!(restart(&job, &pod, true).is_ok(), want, "{}", job.1.data);
        }
    }

    #[test]
    fn its_end_and_its_intent_are_read_from_its_phase() {
        for (phase, success, is_removing) in [
            ("Running", None, false),
            ("Restarting", None, true),
            ("Aborted", None, true),
            ("Completed", Some(true), true),
            ("Terminated", Some(false), true),
        ] {
            let (owner, job) = sample(&VolcanoJob, json!({"status": {"state": {"phase": phase}}}));
            let found = (
                crate::owners::success(&owner, &job),
                crate::owners::is_removing_pods(&owner, &job),
            );
            assert_eq!(found, (success, is_removing), "{phase}");
        }
    }
}
