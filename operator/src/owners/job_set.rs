//! JobSet, whose pods belong to its Jobs.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::Value;

use super::adapter::{
    LabelledJob, OwnerAdapter, OwnerKind, PodOwnership, RestartQuery, controller, label, list,
};
use super::job::{self, BatchJob};

const NAME: &str = "jobset.sigs.k8s.io/jobset-name";
const REPLICATED_JOB: &str = "jobset.sigs.k8s.io/replicatedjob-name";

pub struct JobSet;

impl OwnerAdapter for JobSet {
    fn kind(&self) -> OwnerKind {
        OwnerKind { api_version: "jobset.x-k8s.io/v1alpha2", kind: "JobSet", short_names: &["js"] }
    }

    fn pod_metadata(&self) -> &'static [&'static str] {
        &[REPLICATED_JOB]
    }

    fn find_by_labels(&self, pod: &Pod, part: Option<&str>) -> Option<LabelledJob> {
        let name = label(pod, NAME)?;
        // The indexes of its pods start again in each of its Jobs.
        let job = controller(pod.owner_references()).map(|(job, _)| job.name);
        Some(LabelledJob { name, group: job.zip(part).map(|(job, part)| format!("{job}-{part}")) })
    }

    /// Has no answer if the pod's Job would not fail, and so would recreate the pod itself.
    fn check_restart(&self, query: &RestartQuery) -> Option<Result<(), String>> {
        let owner = query.pod.controller.as_ref().filter(|it| BatchJob.matches(it))?;
        let (reason, _) = job::failure(RestartQuery { owner, ..*query }.object(), query.pod)?;
        if query.object().is_some_and(|set| restarts(set, query.pod, reason)) {
            return Some(Ok(()));
        }
        let name = &query.owner.name;
        Some(Err(format!("the failurePolicy of JobSet {name} allows no restart for {reason}")))
    }
}

/// Whether a JobSet recreates its Jobs when the pod's Job fails for `reason`.
fn restarts(set: &Value, pod: &PodOwnership, reason: &str) -> bool {
    let (policy, status) = (&set["spec"]["failurePolicy"], &set["status"]);
    let allows = |names: &Value, name: &str| {
        list(names).next().is_none() || list(names).any(|it| it == name)
    };
    let job = pod.metadata.get(REPLICATED_JOB).map_or("", String::as_str);
    let rule = list(&policy["rules"]).find(|rule| {
        allows(&rule["onJobFailureReasons"], reason) && allows(&rule["targetReplicatedJobs"], job)
    });
    let of_jobs = list(&status["replicatedJobsStatus"])
        .flat_map(|it| list(&it["jobRestartsCountTowardsMax"]));
    let used: i64 =
        of_jobs.chain([&status["restartsCountTowardsMax"]]).filter_map(Value::as_i64).sum();
    match rule.and_then(|rule| rule["action"].as_str()).unwrap_or_default() {
        "FailJobSet" => false,
        action => {
            action.ends_with("IgnoreMaxRestarts")
                || used < policy["maxRestarts"].as_i64().unwrap_or(0)
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_job_set_restarts_by_its_first_rule_that_applies() {
        let metadata = [(REPLICATED_JOB, "workers".into())].into();
        let pod = PodOwnership { metadata, ..PodOwnership::default() };
        let fail = |target| json!([{"action": "FailJobSet", "targetReplicatedJobs": [target]}]);
        for (policy, want) in [
            (json!(null), false),
            (json!({"maxRestarts": 2}), false),
            (json!({"maxRestarts": 3}), true),
            (json!({"maxRestarts": 3, "rules": fail("workers")}), false),
            (json!({"maxRestarts": 3, "rules": fail("leader")}), true),
            (json!({"rules": [{"action": "RestartJobSetAndIgnoreMaxRestarts"}]}), true),
        ] {
            let set = json!({"spec": {"failurePolicy": policy}, "status": {"restartsCountTowardsMax": 2}});
            assert_eq!(restarts(&set, &pod, "BackoffLimitExceeded"), want, "{set}");
        }
        let rules = json!([{"action": "FailJobSet", "onJobFailureReasons": ["PodFailurePolicy"]}]);
        let set = json!({"spec": {"failurePolicy": {"maxRestarts": 3, "rules": rules}}});
        let reasons = ["PodFailurePolicy", "BackoffLimitExceeded"];
        assert_eq!(reasons.map(|reason| restarts(&set, &pod, reason)), [false, true]);
    }
}
