//! JobSet, whose pods belong to its Jobs.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use regex::Regex;
use serde_json::Value;

use super::adapter::{
    LabelledJob, OwnerAdapter, OwnerKind, PodOwnership, RestartQuery, controller, label, list,
    replicas,
};
use super::job::{self, BatchJob, JobFailure};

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

    fn pod_count(&self, object: &Value) -> Option<i64> {
        let pods = |job: &Value| {
            replicas([job].into_iter())
                .saturating_mul(BatchJob.pod_count(&job["template"]).unwrap_or(1))
        };
        Some(list(&object["spec"]["replicatedJobs"]).map(pods).fold(0, i64::saturating_add))
    }

    fn find_by_labels(&self, pod: &Pod, part: Option<&str>) -> Option<LabelledJob> {
        let name = label(pod, NAME)?;
        // The indexes of its pods start again in each of its Jobs.
        let job = controller(pod.owner_references()).map(|(job, _)| job.name);
        Some(LabelledJob { name, group: job.zip(part).map(|(job, part)| format!("{job}-{part}")) })
    }

    /// Has no answer if the pod's Job would not fail, and so would recreate the pod itself.
    fn check_restart(&self, query: &RestartQuery) -> Option<Result<(), String>> {
        let (failure, name) = (job_failure(query)?, &query.owner.name);
        if query.object().is_some_and(|set| restarts(set, query.pod, &failure)) {
            return Some(Ok(()));
        }
        let reason = failure.reason;
        Some(Err(format!("the failurePolicy of JobSet {name} allows no restart for {reason}")))
    }

    fn budget(&self, query: &RestartQuery) -> Option<(i64, i64)> {
        let (set, failure) = (query.object()?, job_failure(query)?);
        actions(set, query.pod, &failure).any(is_counted).then(|| counted_restarts(set))
    }
}

/// How the pod's Job would fail.
fn job_failure(query: &RestartQuery) -> Option<JobFailure> {
    let owner = query.pod.controller.as_ref().filter(|it| BatchJob.matches(it))?;
    job::failure(RestartQuery { owner, ..*query }.object(), query.pod)
}

/// Whether a JobSet recreates its Jobs when the pod's Job fails so.
fn restarts(set: &Value, pod: &PodOwnership, failure: &JobFailure) -> bool {
    let (used, max) = counted_restarts(set);
    actions(set, pod, failure).all(|it| it != "FailJobSet" && (!is_counted(it) || used < max))
}

/// For each message that the failure could have, the action of the first rule that applies.
fn actions<'a>(
    set: &'a Value,
    pod: &'a PodOwnership,
    failure: &'a JobFailure,
) -> impl Iterator<Item = &'a str> {
    fn allows(wanted: &Value, matches: impl Fn(&str) -> bool) -> bool {
        list(wanted).next().is_none() || list(wanted).filter_map(Value::as_str).any(matches)
    }
    let job = pod.metadata.get(REPLICATED_JOB).map_or("", String::as_str);
    failure.messages.iter().map(move |message| {
        let is_found = |pattern: &str| Regex::new(pattern).is_ok_and(|it| it.is_match(message));
        let rule = list(&set["spec"]["failurePolicy"]["rules"]).find(|rule| {
            allows(&rule["onJobFailureReasons"], |it| it == failure.reason)
                && allows(&rule["targetReplicatedJobs"], |it| it == job)
                && allows(&rule["onJobFailureMessagePatterns"], is_found)
        });
        rule.and_then(|rule| rule["action"].as_str()).unwrap_or_default()
    })
}

fn is_counted(action: &str) -> bool {
    !action.ends_with("IgnoreMaxRestarts")
}

/// How many there have been, and how many are allowed.
fn counted_restarts(set: &Value) -> (i64, i64) {
    let status = &set["status"];
    let of_jobs = list(&status["replicatedJobsStatus"])
        .flat_map(|it| list(&it["jobRestartsCountTowardsMax"]));
    let used = of_jobs.chain([&status["restartsCountTowardsMax"]]).filter_map(Value::as_i64).sum();
    (used, set["spec"]["failurePolicy"]["maxRestarts"].as_i64().unwrap_or(0))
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
        let on =
            |pattern| json!([{"action": "FailJobSet", "onJobFailureMessagePatterns": [pattern]}]);
        let failure = |reason| JobFailure { reason, ..job::failure(None, &pod).unwrap() };
        for (policy, want) in [
            (json!({"maxRestarts": 3, "rules": on("exit code 42")}), true),
            (json!({"maxRestarts": 3, "rules": on("(?i)BACKOFF l.mit")}), false),
            (json!(null), false),
            (json!({"maxRestarts": 2}), false),
            (json!({"maxRestarts": 3}), true),
            (json!({"maxRestarts": 3, "rules": fail("workers")}), false),
            (json!({"maxRestarts": 3, "rules": fail("leader")}), true),
            (json!({"rules": [{"action": "RestartJobSetAndIgnoreMaxRestarts"}]}), true),
        ] {
            let set = json!({"spec": {"failurePolicy": policy}, "status": {"restartsCountTowardsMax": 2}});
            assert_eq!(restarts(&set, &pod, &failure("BackoffLimitExceeded")), want, "{set}");
        }
        let rules = json!([{"action": "FailJobSet", "onJobFailureReasons": ["PodFailurePolicy"]}]);
        let set = json!({"spec": {"failurePolicy": {"maxRestarts": 3, "rules": rules}}});
        let reasons = ["PodFailurePolicy", "BackoffLimitExceeded"];
        assert_eq!(reasons.map(|reason| restarts(&set, &pod, &failure(reason))), [false, true]);
    }
}
