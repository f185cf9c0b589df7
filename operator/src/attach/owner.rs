//! What a pod's owner would do if the pod were ended. The owners are read as plain JSON, as their
//! kinds need not be installed.

use std::collections::HashMap;

use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind};
use serde_json::Value;

use super::Member;
use super::group::controller;
use crate::api::Owner;
use crate::{CallError, call};

/// The codes with which a trainer ends when its pod is ended: torchrun's, SIGKILL's and SIGTERM's.
const ENDED_WITH: [i64; 3] = [1, 137, 143];
/// Of a JobSet's Jobs, this many are read.
const MAX_READS: usize = 64;

/// The owners that have been read.
pub type Owners = HashMap<Owner, DynamicObject>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Job,
    JobSet,
    TrainJob,
    PyTorchJob,
    LeaderWorkerSet,
    /// It makes a pod again whatever has become of it.
    Keeper,
    Other,
}

impl Owner {
    pub(crate) fn class(&self) -> Kind {
        match (self.api_version.split('/').next().unwrap_or_default(), self.kind.as_str()) {
            ("batch", "Job") => Kind::Job,
            ("jobset.x-k8s.io", "JobSet") => Kind::JobSet,
            ("trainer.kubeflow.org", "TrainJob") => Kind::TrainJob,
            ("kubeflow.org", "PyTorchJob") => Kind::PyTorchJob,
            ("leaderworkerset.x-k8s.io", "LeaderWorkerSet") => Kind::LeaderWorkerSet,
            ("apps", "StatefulSet" | "ReplicaSet" | "DaemonSet") => Kind::Keeper,
            _ => Kind::Other,
        }
    }
}

/// `None` if it is gone, or of a kind that there is nothing to learn from.
pub async fn read(
    client: &kube::Client,
    namespace: &str,
    owner: &Owner,
) -> Result<Option<DynamicObject>, CallError> {
    if matches!(owner.class(), Kind::TrainJob | Kind::Keeper | Kind::Other) {
        return Ok(None);
    }
    let (group, version) = owner.api_version.split_once('/').unwrap_or_default();
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, &owner.kind));
    call(Api::namespaced_with(client.clone(), namespace, &resource).get_opt(&owner.name)).await
}

/// The owners of these pods that [`objection`] and [`success`] ask about.
pub fn wanted<'a>(pods: impl Iterator<Item = &'a Member>) -> Vec<Owner> {
    let mut owners = Vec::new();
    for pod in pods {
        let controller = pod.controller.iter().filter(|_| pod.wishes.enforce);
        for owner in pod.group.spec.owner.iter().chain(controller) {
            if owners.len() < MAX_READS && !owners.contains(owner) {
                owners.push(owner.clone());
            }
        }
    }
    owners
}

/// The TrainJob that a JobSet belongs to, with its UID.
pub fn train_job(job_set: &DynamicObject) -> Option<(Owner, String)> {
    controller(job_set.metadata.owner_references.as_deref()?)
        .filter(|(it, _)| it.class() == Kind::TrainJob)
}

/// Whether the owner says that it has succeeded or failed.
pub fn success(owner: &DynamicObject) -> Option<bool> {
    holding(owner).find_map(|type_| match type_ {
        "Complete" | "Completed" | "Succeeded" => Some(true),
        "Failed" => Some(false),
        _ => None,
    })
}

/// Whether the owner is taking its pods away on purpose.
pub fn has_called_off(owner: &DynamicObject) -> bool {
    let (spec, ends) = (&owner.data["spec"], ["FailureTarget", "SuccessCriteriaMet"]);
    owner.metadata.deletion_timestamp.is_some()
        || spec["suspend"] == true
        || spec["runPolicy"]["suspend"] == true
        || success(owner).is_some()
        || holding(owner).any(|type_| ends.contains(&type_))
}

fn holding(owner: &DynamicObject) -> impl Iterator<Item = &str> {
    let holding = list(&owner.data["status"]["conditions"]).filter(|it| it["status"] == "True");
    holding.filter_map(|it| it["type"].as_str())
}

/// Why the job would not come back whole if this pod and the others were ended.
pub fn objection(pod: &Member, owners: &Owners, has_finished_pods: bool) -> Option<String> {
    let Some(controller) = &pod.controller else {
        return Some(format!("nothing would make the pod {} again", pod.name));
    };
    let (Owner { kind, name, .. }, found) = (controller, owners.get(controller).map(|it| &it.data));
    let partly =
        has_finished_pods.then(|| format!("{kind} {name} makes no pod again that has succeeded"));
    match (controller.class(), found) {
        (Kind::Keeper, _) => None,
        (Kind::PyTorchJob, Some(job)) => of_pytorch_job(job, pod)
            .map(|why| format!("{kind} {name} would fail: {why}"))
            .or(partly),
        (Kind::Job, job) => {
            let set = pod.group.spec.owner.iter().find(|it| it.class() == Kind::JobSet);
            let unread = || Some(("BackoffLimitExceeded", "it cannot be read".into()));
            let Some((reason, why)) = job.map_or_else(unread, |job| of_job(job, pod.failures))
            else {
                return partly;
            };
            match set {
                Some(set) if owners.get(set).is_some_and(|it| restarts(&it.data, pod, reason)) => {
                    None
                }
                Some(set) => Some(format!(
                    "the failurePolicy of JobSet {} allows no restart for {reason}",
                    set.name
                )),
                None => Some(format!("{kind} {name} would fail: {why}")),
            }
        }
        _ => Some(format!("it is not known what {kind} {name} does about a lost pod")),
    }
}

/// The reason with which a Job would fail, and why. Each pod that is ended counts as a failure.
fn of_job(job: &Value, failures_of_index: u32) -> Option<(&'static str, String)> {
    let (spec, count) = (&job["spec"], |name: &str| job["status"][name].as_i64().unwrap_or(0));
    let is_fatal = |rule: &&Value| {
        let codes = &rule["onExitCodes"];
        let matches =
            |code: &i64| list(&codes["values"]).any(|it| it == code) == (codes["operator"] == "In");
        rule["action"].as_str().is_some_and(|it| it.starts_with("Fail"))
            && codes.is_object()
            && ENDED_WITH.iter().any(matches)
    };
    if let Some(rule) = list(&spec["podFailurePolicy"]["rules"]).find(is_fatal) {
        let reason = if rule["action"] == "FailJob" { "PodFailurePolicy" } else { "FailedIndexes" };
        return Some((
            reason,
            "its podFailurePolicy fails it for the exit code of a pod that is ended".into(),
        ));
    }
    if spec["backoffLimitPerIndex"]
        .as_i64()
        .is_some_and(|limit| i64::from(failures_of_index) >= limit)
    {
        return Some(("FailedIndexes", "its backoffLimitPerIndex is spent".into()));
    }
    let limit = spec["backoffLimit"].as_i64().unwrap_or(6);
    (count("failed") + count("active") > limit).then(|| ("BackoffLimitExceeded", too_few(limit)))
}

fn of_pytorch_job(job: &Value, pod: &Member) -> Option<String> {
    if !pod.restarts_containers {
        return Some("its restartPolicy is not OnFailure or Always".into());
    }
    let roles =
        job["spec"]["pytorchReplicaSpecs"].as_object().into_iter().flat_map(|it| it.values());
    let pods: i64 = roles.map(|role| role["replicas"].as_i64().unwrap_or(1)).sum();
    job["spec"]["runPolicy"]["backoffLimit"]
        .as_i64()
        .filter(|limit| *limit < pods.max(1))
        .map(too_few)
}

fn too_few(limit: i64) -> String {
    format!("a restart counts as a failure of each pod, and its backoffLimit is {limit}")
}

/// Whether a JobSet makes its Jobs again when that of the pod fails for `reason`.
fn restarts(set: &Value, pod: &Member, reason: &str) -> bool {
    let (policy, status) = (&set["spec"]["failurePolicy"], &set["status"]);
    let allows = |names: &Value, name: &str| {
        list(names).next().is_none() || list(names).any(|it| it == name)
    };
    let rule = list(&policy["rules"]).find(|rule| {
        allows(&rule["onJobFailureReasons"], reason)
            && allows(
                &rule["targetReplicatedJobs"],
                pod.replicated_job.as_deref().unwrap_or_default(),
            )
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

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pod::object;

    #[test]
    fn a_job_restarts_only_if_it_can_afford_to_lose_every_pod() {
        let rule = |operator, code| {
            let codes = json!({"operator": operator, "values": [code]});
            json!({"podFailurePolicy": {"rules": [{"action": "FailJob", "onExitCodes": codes}]}})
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
            assert_eq!(of_job(&job, 1).is_none(), want, "{job}");
        }
    }

    #[test]
    fn a_job_set_restarts_by_its_first_rule_that_applies() {
        let labels = json!({"rankwarden.dev/watch": "enforce", "jobset.sigs.k8s.io/replicatedjob-name": "workers"});
        let pod = json!({"metadata": {"uid": "1", "labels": labels}, "spec": {"containers": [{"name": "a"}]}});
        let pod = Member::of(&object(pod), "gpu").unwrap();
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
