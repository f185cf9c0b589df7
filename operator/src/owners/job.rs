//! Kubernetes' own Job.

use serde_json::Value;

use super::adapter::{
    OwnerAdapter, OwnerKind, PodOwnership, RestartQuery, TERMINATED_WITH, list, true_conditions,
};

const FAILURE_COUNT: &str = "batch.kubernetes.io/job-index-failure-count";

pub struct BatchJob;

impl OwnerAdapter for BatchJob {
    fn kind(&self) -> OwnerKind {
        OwnerKind { api_version: "batch/v1", kind: "Job", short_names: &[] }
    }

    fn pod_metadata(&self) -> &'static [&'static str] {
        &[FAILURE_COUNT]
    }

    fn check_restart(&self, query: &RestartQuery) -> Option<Result<(), String>> {
        Some(match failure(query.object(), query.pod) {
            Some((_, why)) => query.would_fail(&why),
            None => query.unless_partly_finished(),
        })
    }

    fn is_removing_pods(&self, job: &Value) -> bool {
        let ends = ["FailureTarget", "SuccessCriteriaMet"];
        job["spec"]["suspend"] == true || true_conditions(job).any(|type_| ends.contains(&type_))
    }
}

/// The reason with which the Job would fail, and why. Each pod that we terminate counts as a failure.
pub fn failure(job: Option<&Value>, pod: &PodOwnership) -> Option<(&'static str, String)> {
    let Some(job) = job else { return Some(("BackoffLimitExceeded", "it cannot be read".into())) };
    let (spec, count) = (&job["spec"], |name: &str| job["status"][name].as_i64().unwrap_or(0));
    let is_fatal = |rule: &&Value| {
        let codes = &rule["onExitCodes"];
        let matches =
            |code: &i64| list(&codes["values"]).any(|it| it == code) == (codes["operator"] == "In");
        rule["action"].as_str().is_some_and(|it| it.starts_with("Fail"))
            && codes.is_object()
            && TERMINATED_WITH.iter().any(matches)
    };
    if let Some(rule) = list(&spec["podFailurePolicy"]["rules"]).find(is_fatal) {
        let reason = if rule["action"] == "FailJob" { "PodFailurePolicy" } else { "FailedIndexes" };
        let why = "its podFailurePolicy fails it for the exit code of a terminated pod";
        return Some((reason, why.into()));
    }
    let failures_of_index =
        pod.metadata.get(FAILURE_COUNT).and_then(|it| it.parse().ok()).unwrap_or(0);
    if spec["backoffLimitPerIndex"].as_i64().is_some_and(|limit| limit <= failures_of_index) {
        return Some(("FailedIndexes", "its backoffLimitPerIndex is spent".into()));
    }
    let limit = spec["backoffLimit"].as_i64().unwrap_or(6);
    (count("failed") + count("active") > limit)
        .then(|| ("BackoffLimitExceeded", limit_too_low(limit)))
}

pub fn limit_too_low(limit: i64) -> String {
    format!("a restart counts as a failure of each pod, and its backoffLimit is {limit}")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_job_restarts_only_if_it_can_afford_to_lose_every_pod() {
        let rule = |operator, code| {
            let codes = json!({"operator": operator, "values": [code]});
            json!({"podFailurePolicy": {"rules": [{"action": "FailJob", "onExitCodes": codes}]}})
        };
        let pod = PodOwnership {
            metadata: [(FAILURE_COUNT, "1".into())].into(),
            ..PodOwnership::default()
        };
        for (spec, failed, want) in [
            (json!({}), 2, true),
            (json!({}), 3, false),
            (json!({"backoffLimit": 0}), 0, false),
            (json!({"backoffLimit": i32::MAX, "backoffLimitPerIndex": 2}), 99, true),
            (json!({"backoffLimit": i32::MAX, "backoffLimitPerIndex": 1}), 0, false),
            (rule("In", 42), 0, true),
            (rule("In", 137), 0, false),
            (rule("NotIn", 42), 0, false),
        ] {
            let job = json!({"spec": spec, "status": {"active": 4, "failed": failed}});
            assert_eq!(failure(Some(&job), &pod).is_none(), want, "{job}");
        }
    }
}
