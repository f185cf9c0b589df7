//! What the operator needs to know about one kind of owner. Owners are read as plain JSON, because
//! their CRDs need not be installed.

use std::collections::{BTreeMap, HashMap};

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;
use kube::api::DynamicObject;
use rankwarden_coordinator::Workload;
use serde_json::Value;

use crate::api::Owner;

/// The exit codes of a trainer whose pod we terminate: torchrun's, SIGKILL's and SIGTERM's.
pub const TERMINATED_WITH: [i64; 3] = [1, 137, 143];

/// One kind of owner. A pod can have several owners, such as a Job in a JobSet in a TrainJob. They are
/// asked from the outermost to the pod's controller, and the first that has an answer decides.
pub trait OwnerAdapter: Sync {
    fn kind(&self) -> OwnerKind;

    /// Whether the owner is of this kind.
    fn matches(&self, owner: &Owner) -> bool {
        let (own, group) = (self.kind(), owner.api_version.split('/').next());
        owner.kind == own.kind && group == own.api_version.split('/').next()
    }

    /// Whether the other methods need the owner's object. The chart then grants the right to get it.
    fn is_read(&self) -> bool {
        true
    }

    /// The labels and annotations that are kept in [`PodOwnership::metadata`].
    fn pod_metadata(&self) -> &'static [&'static str] {
        &[]
    }

    /// For a kind that is not always its pods' controller: the job that the pod's labels name. `part`
    /// is the pod's share of its controller's pods, if the user has asked to split those.
    fn find_by_labels(&self, _pod: &Pod, _part: Option<&str>) -> Option<LabelledJob> {
        None
    }

    /// Whether this kind stands for the job of an owner that it controls. It then owns the `WatchedJob`.
    fn represents(&self, _controlled: &Owner) -> bool {
        false
    }

    /// How many pods it runs at once.
    fn pod_count(&self, _object: &Value) -> Option<i64> {
        None
    }

    /// What its pods do, unless an annotation says otherwise.
    fn workload(&self) -> Option<Workload> {
        None
    }

    /// Whether the job would come back whole if this pod and the others were terminated. The error
    /// says why not, and follows the word "because".
    fn check_restart(&self, _: &RestartQuery) -> Option<Result<(), String>> {
        None
    }

    /// How many restarts of this job it has counted, and how many it allows, if it has a limit.
    fn budget(&self, _: &RestartQuery) -> Option<(i64, i64)> {
        None
    }

    /// How to terminate the pod for a restart. The default is [`Termination::Fail`].
    fn termination(&self, _: &PodOwnership) -> Option<Termination> {
        None
    }

    /// Whether the owner says that it has succeeded or failed.
    fn success(&self, object: &Value) -> Option<bool> {
        true_conditions(object).find_map(|type_| match type_ {
            "Complete" | "Completed" | "Succeeded" => Some(true),
            "Failed" => Some(false),
            _ => None,
        })
    }

    /// Whether it has given its pods up for now.
    fn is_suspended(&self, object: &Value) -> bool {
        object["spec"]["suspend"] == true
    }

    /// Whether an owner that has neither ended nor been suspended removes its pods on purpose.
    fn is_removing_pods(&self, _object: &Value) -> bool {
        false
    }
}

/// How an owner's kind is written.
#[derive(Clone, Copy)]
pub struct OwnerKind {
    pub api_version: &'static str,
    pub kind: &'static str,
    /// What kubectl accepts in place of the kind.
    pub short_names: &'static [&'static str],
}

pub struct LabelledJob {
    /// The owner's.
    pub name: String,
    /// Which of the owner's jobs it is, if that has several.
    pub group: Option<String>,
}

/// How a pod is terminated for a restart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Termination {
    /// Give it a deadline that has passed. It then fails whatever its exit code, and keeps its logs.
    Fail,
    /// Delete it, unless it has ended.
    Delete,
    /// Delete it even if it has ended, because its owner only recreates a pod that is missing.
    DeleteEvenIfEnded,
    /// Leave it running.
    Keep,
}

/// What adapters know of a pod.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodOwnership {
    /// The pod's namespace and name, as `NAMESPACE/NAME`.
    pub name: String,
    pub containers: Vec<String>,
    /// The owner that its labels name.
    pub labelled_owner: Option<Owner>,
    pub controller: Option<Owner>,
    /// Whether the kubelet restarts its containers.
    pub restarts_containers: bool,
    /// See [`OwnerAdapter::pod_metadata`].
    pub metadata: BTreeMap<&'static str, String>,
}

/// The owners that have been read.
pub type OwnerObjects = HashMap<Owner, DynamicObject>;

/// The question of [`OwnerAdapter::check_restart`].
#[derive(Clone, Copy)]
pub struct RestartQuery<'a> {
    /// The one that is asked.
    pub owner: &'a Owner,
    pub objects: &'a OwnerObjects,
    pub pod: &'a PodOwnership,
    /// Whether ranks of the attempt run in that pod.
    pub has_ranks: bool,
    /// Whether any pod of the attempt has succeeded.
    pub has_finished_pods: bool,
}

impl<'a> RestartQuery<'a> {
    /// The object of the owner that is asked, if it could be read.
    pub fn object(&self) -> Option<&'a Value> {
        self.objects.get(self.owner).map(|object| &object.data)
    }

    /// The answer that the owner would fail, for this reason.
    pub fn would_fail(&self, why: &str) -> Result<(), String> {
        Err(format!("{} {} would fail: {why}", self.owner.kind, self.owner.name))
    }

    /// The answer of an owner that recreates failed pods, but not succeeded ones.
    pub fn unless_partly_finished(&self) -> Result<(), String> {
        let Owner { kind, name, .. } = self.owner;
        if self.has_finished_pods {
            return Err(format!("{kind} {name} does not recreate succeeded pods"));
        }
        Ok(())
    }
}

/// The controller among an object's owners, with its UID.
pub fn controller(references: &[OwnerReference]) -> Option<(Owner, String)> {
    let OwnerReference { api_version, kind, name, uid, .. } =
        references.iter().find(|it| it.controller == Some(true))?.clone();
    Some((Owner { api_version, kind, name }, uid))
}

pub fn label(pod: &Pod, name: &str) -> Option<String> {
    pod.labels().get(name).filter(|value| !value.is_empty()).cloned()
}

/// The types of the object's conditions that are true.
pub fn true_conditions(object: &Value) -> impl Iterator<Item = &str> {
    let holding = list(&object["status"]["conditions"]).filter(|it| it["status"] == "True");
    holding.filter_map(|it| it["type"].as_str())
}

/// The sum of the field `replicas`, which is 1 by default.
pub fn replicas<'a>(roles: impl Iterator<Item = &'a Value>) -> i64 {
    roles.map(|role| role["replicas"].as_i64().unwrap_or(1)).sum()
}

/// The items of a list that may be missing.
pub fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}
