//! Kubernetes' own Job.

use jiff::Timestamp;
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

    fn pod_count(&self, object: &Value) -> Option<i64> {
        object["spec"]["parallelism"].as_i64()
    }

    fn check_restart(&self, query: &RestartQuery) -> Option<Result<(), String>> {
        Some(match failure(query.object(), query.pod) {
            Some(failure) => query.would_fail(&failure.why),
            None => query.unless_partly_finished(),
        })
    }

    fn budget(&self, query: &RestartQuery) -> Option<(i64, i64)> {
        let job = query.object().filter(|job| failure(Some(job), query.pod).is_none())?;
        if let Some(limit) = job["spec"]["backoffLimitPerIndex"].as_i64() {
            return Some((failures_of_index(query.pod), limit));
        }
        let (failed, pods) = (count(job, "failed"), count(job, "active").max(1));
        let used = (failed + pods - 1) / pods;
        Some((used, used + (backoff_limit(job) - failed) / pods))
    }

    /// At its deadline it deletes its pods first, and says so afterwards.
    fn is_removing_pods(&self, job: &Value) -> bool {
        let started =
            job["status"]["startTime"].as_str().and_then(|it| it.parse::<Timestamp>().ok());
        let deadline = started.zip(job["spec"]["activeDeadlineSeconds"].as_i64());
        let is_late = |(started, seconds): (Timestamp, i64)| {
            Timestamp::now().as_second() + 1 >= started.as_second().saturating_add(seconds)
        };
        let ends = ["FailureTarget", "SuccessCriteriaMet"];
        deadline.is_some_and(is_late) || true_conditions(job).any(|type_| ends.contains(&type_))
    }
}

/// How a Job would fail.
pub struct JobFailure {
    /// The reason of its condition `Failed`, and each message that this could have.
    pub reason: &'static str,
    pub messages: Vec<String>,
    /// In our words.
    pub why: String,
}

/// Each pod that we terminate counts as a failure. The messages are those of the Job controller.
pub fn failure(job: Option<&Value>, pod: &PodOwnership) -> Option<JobFailure> {
    let over_limit = |why| JobFailure {
        reason: "BackoffLimitExceeded",
        messages: vec!["Job has reached the specified backoff limit".into()],
        why,
    };
    let of_index = |why| JobFailure {
        reason: "FailedIndexes",
        messages: vec!["Job has failed indexes".into()],
        why,
    };
    let Some(job) = job else { return Some(over_limit("it cannot be read".into())) };
    for (index, rule) in list(&job["spec"]["podFailurePolicy"]["rules"]).enumerate() {
        let (codes, action) = (&rule["onExitCodes"], rule["action"].as_str().unwrap_or_default());
        let matches =
            |code: &i64| list(&codes["values"]).any(|it| it == code) == (codes["operator"] == "In");
        let fatal: Vec<_> = TERMINATED_WITH.into_iter().filter(matches).collect();
        if !action.starts_with("Fail") || !codes.is_object() || fatal.is_empty() {
            continue;
        }
        let why = "its podFailurePolicy treats the exit code of a terminated pod as fatal".into();
        if action != "FailJob" {
            return Some(of_index(why));
        }
        let is_meant =
            |name: &&String| codes["containerName"].as_str().is_none_or(|it| it == *name);
        let exits = pod
            .containers
            .iter()
            .filter(is_meant)
            .flat_map(|it| fatal.iter().map(move |code| (it, code)));
        let messages = exits.map(|(container, code)| {
            let pod = &pod.name;
            format!("Container {container} for pod {pod} failed with exit code {code} matching FailJob rule at index {index}")
        });
        return Some(JobFailure { reason: "PodFailurePolicy", messages: messages.collect(), why });
    }
    if job["spec"]["backoffLimitPerIndex"].as_i64().is_some_and(|it| it <= failures_of_index(pod)) {
        return Some(of_index("its backoffLimitPerIndex is reached".into()));
    }
    let limit = backoff_limit(job);
    (count(job, "failed") + count(job, "active") > limit).then(|| over_limit(limit_too_low(limit)))
}

fn count(job: &Value, name: &str) -> i64 {
    job["status"][name].as_i64().unwrap_or(0)
}

fn backoff_limit(job: &Value) -> i64 {
    job["spec"]["backoffLimit"].as_i64().unwrap_or(6)
}

fn failures_of_index(pod: &PodOwnership) -> i64 {
    pod.metadata.get(FAILURE_COUNT).and_then(|it| it.parse().ok()).unwrap_or(0)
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

    #[test]
    fn a_job_that_is_past_its_deadline_is_removing_its_pods_before_it_says_so() {
        let status = json!({"startTime": "2020-01-01T00:00:00Z"});
        let job =
            |seconds: i64| json!({"spec": {"activeDeadlineSeconds": seconds}, "status": status});
        assert_eq!([60, i64::MAX].map(|it| BatchJob.is_removing_pods(&job(it))), [true, false]);
    }
}
