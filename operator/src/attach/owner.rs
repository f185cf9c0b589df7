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
        let controller = pod.controller.iter().filter(|_| pod.wishes.enforce && pod.is_live());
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
    let holding = list(&owner.data["status"]["conditions"]).filter(|it| it["status"] == "True");
    holding.filter_map(|it| it["type"].as_str()).find_map(|type_| match type_ {
        "Complete" | "Completed" | "Succeeded" => Some(true),
        "Failed" => Some(false),
        _ => None,
    })
}

/// Why the pod would not come back if all the job's pods were ended.
pub fn objection(pod: &Member, owners: &Owners) -> Option<String> {
    let Some(controller) = &pod.controller else {
        return Some(format!("nothing would make the pod {} again", pod.name));
    };
    let Owner { kind, name, .. } = controller;
    match controller.class() {
        Kind::Keeper => None,
        Kind::PyTorchJob if pod.restarts_containers => None,
        Kind::PyTorchJob => {
            Some(format!("the restartPolicy of {kind} {name} is not OnFailure or Always"))
        }
        Kind::Job => {
            let set = pod.group.spec.owner.iter().find(|it| it.class() == Kind::JobSet);
            let job = owners.get(controller).map(|job| &job.data);
            let why =
                job.map_or(Some("it cannot be read".into()), |job| of_job(job, pod.failures))?;
            match set {
                Some(set) if owners.get(set).is_some_and(|it| restarts(&it.data, pod)) => None,
                Some(set) => {
                    Some(format!("the failurePolicy of JobSet {} allows no restart", set.name))
                }
                None => Some(format!("{kind} {name} would fail: {why}")),
            }
        }
        _ => Some(format!("it is not known what {kind} {name} does about a lost pod")),
    }
}

/// Each pod that is ended counts as a failure of its Job.
fn of_job(job: &Value, failures_of_index: u32) -> Option<String> {
    let (spec, count) = (&job["spec"], |name: &str| job["status"][name].as_i64().unwrap_or(0));
    let is_fatal = |rule: &Value| {
        let codes = &rule["onExitCodes"];
        let matches =
            |code: &i64| list(&codes["values"]).any(|it| it == code) == (codes["operator"] == "In");
        rule["action"].as_str().is_some_and(|it| it.starts_with("Fail"))
            && codes.is_object()
            && ENDED_WITH.iter().any(matches)
    };
    if list(&spec["podFailurePolicy"]["rules"]).any(is_fatal) {
        return Some(
            "its podFailurePolicy fails it for the exit code of a pod that is ended".into(),
        );
    }
    if spec["backoffLimitPerIndex"]
        .as_i64()
        .is_some_and(|limit| i64::from(failures_of_index) >= limit)
    {
        return Some("its backoffLimitPerIndex is spent".into());
    }
    let (limit, needed) =
        (spec["backoffLimit"].as_i64().unwrap_or(6), count("failed") + count("active"));
    (needed > limit).then(|| {
        format!("a restart counts as a failure of each pod, and its backoffLimit is {limit}")
    })
}

/// Whether a JobSet makes its Jobs again when that of the pod fails.
fn restarts(set: &Value, pod: &Member) -> bool {
    let policy = &set["spec"]["failurePolicy"];
    let allows = |names: &Value, name: &str| {
        list(names).next().is_none() || list(names).any(|it| it == name)
    };
    let rule = list(&policy["rules"]).find(|rule| {
        allows(&rule["onJobFailureReasons"], "BackoffLimitExceeded")
            && allows(
                &rule["targetReplicatedJobs"],
                pod.replicated_job.as_deref().unwrap_or_default(),
            )
    });
    let used = set["status"]["restartsCountTowardsMax"].as_i64().unwrap_or(0);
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
            assert_eq!(restarts(&set, &pod), want, "{set}");
        }
    }
}
