//! The kinds of owner whose pods can be attached. To add one, implement [`OwnerAdapter`] in a new file,
//! list it in [`ADAPTERS`], and run this module's tests with `UPDATE_CHART=1`.

mod adapter;
mod apps;
mod job;
mod job_set;
mod leader_worker_set;
mod mpi_job;
mod pytorch_job;
mod ray_job;
mod train_job;
mod volcano_job;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind};
use rankwarden_coordinator::{OwnerRestarts, Workload};

use self::adapter::{LabelledJob, OwnerAdapter};
pub use self::adapter::{OwnerObjects, PodOwnership, RestartQuery, Termination, controller, label};
use crate::api::Owner;
use crate::{CallError, call};

/// If a pod has the labels of several kinds, the first counts.
const ADAPTERS: &[&dyn OwnerAdapter] = &[
    &leader_worker_set::LeaderWorkerSet,
    &job_set::JobSet,
    &train_job::TrainJob,
    &job::BatchJob,
    &pytorch_job::PyTorchJob,
    &mpi_job::MpiJob,
    &ray_job::RayJob,
    &ray_job::RayCluster,
    &volcano_job::VolcanoJob,
    &apps::STATEFUL_SET,
    &apps::REPLICA_SET,
    &apps::DAEMON_SET,
];

/// More restarts than this are an owner's way of saying that it has no limit.
const NO_REAL_LIMIT: u32 = 1000;

fn adapter(owner: &Owner) -> Option<&'static dyn OwnerAdapter> {
    ADAPTERS.iter().copied().find(|adapter| adapter.matches(owner))
}

/// What kubectl accepts in place of the owner's kind, such as `sts`.
pub fn short_names(owner: &Owner) -> &'static [&'static str] {
    adapter(owner).map_or(&[], |adapter| adapter.kind().short_names)
}

/// The owner that the pod's labels name, and which of its jobs the pod belongs to.
pub fn find_by_labels(pod: &Pod, part: Option<&str>) -> Option<(Owner, Option<String>)> {
    ADAPTERS.iter().find_map(|adapter| {
        let (LabelledJob { name, group }, own) =
            (adapter.find_by_labels(pod, part)?, adapter.kind());
        Some((Owner { api_version: own.api_version.into(), kind: own.kind.into(), name }, group))
    })
}

impl PodOwnership {
    pub fn of(pod: &Pod) -> Self {
        let value = |key| pod.labels().get(key).or_else(|| pod.annotations().get(key)).cloned();
        let keys = ADAPTERS.iter().flat_map(|adapter| adapter.pod_metadata());
        let restart_policy = pod.spec.as_ref().and_then(|spec| spec.restart_policy.as_deref());
        let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
        Self {
            name: format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any()),
            containers: containers.map(|it| it.name.clone()).collect(),
            labelled_owner: find_by_labels(pod, None).map(|(owner, _)| owner),
            controller: controller(pod.owner_references()).map(|(owner, _)| owner),
            restarts_containers: restart_policy != Some("Never"),
            metadata: keys.filter_map(|key| Some((*key, value(*key)?))).collect(),
        }
    }

    /// Its owners of known kinds, the outermost first. `top` is that of its `WatchedJob`.
    fn owners<'a>(
        &'a self,
        top: Option<&'a Owner>,
    ) -> impl Iterator<Item = (&'a Owner, &'static dyn OwnerAdapter)> {
        let owners = top.into_iter().chain(&self.labelled_owner).chain(&self.controller);
        owners.filter_map(|owner| Some((owner, adapter(owner)?)))
    }

    pub fn workload(&self, top: Option<&Owner>) -> Option<Workload> {
        self.owners(top).find_map(|(_, adapter)| adapter.workload())
    }

    pub fn termination(&self) -> Termination {
        let chosen = self.owners(None).find_map(|(_, adapter)| adapter.termination(self));
        chosen.unwrap_or(Termination::Fail)
    }
}

/// See [`OwnerAdapter::check_restart`]. The query is about the pod's controller.
pub fn check_restart(query: &RestartQuery, top: Option<&Owner>) -> Result<(), String> {
    let ask = |(owner, adapter): (_, &dyn OwnerAdapter)| {
        adapter.check_restart(&RestartQuery { owner, ..*query })
    };
    query.pod.owners(top).find_map(ask).unwrap_or_else(|| {
        let Owner { kind, name, .. } = query.owner;
        Err(format!("it is not known whether {kind} {name} recreates its pods"))
    })
}

/// What the outermost owner with a limit allows. The query is about the pod's controller.
pub fn restarts(query: &RestartQuery, top: Option<&Owner>) -> OwnerRestarts {
    let ask = |(owner, adapter): (&Owner, &dyn OwnerAdapter)| {
        let (used, max) = adapter.budget(&RestartQuery { owner, ..*query })?;
        let [used, max] = [used, max].map(|it| it.clamp(0, u32::MAX.into()) as u32);
        Some(OwnerRestarts::Limited { owner: format!("{} {}", owner.kind, owner.name), used, max })
    };
    let limited = query.pod.owners(top).find_map(ask);
    limited
        .filter(|it| matches!(it, OwnerRestarts::Limited { max: ..=NO_REAL_LIMIT, .. }))
        .unwrap_or_default()
}

/// Whether the operator reads owners of this kind.
pub fn is_read(owner: &Owner) -> bool {
    adapter(owner).is_some_and(OwnerAdapter::is_read)
}

/// `None` if it is gone, or of a kind that is not read.
pub async fn read(
    client: &kube::Client,
    namespace: &str,
    owner: &Owner,
) -> Result<Option<DynamicObject>, CallError> {
    if !is_read(owner) {
        return Ok(None);
    }
    let resource = resource(&owner.api_version, &owner.kind);
    call(Api::namespaced_with(client.clone(), namespace, &resource).get_opt(&owner.name)).await
}

fn resource(api_version: &str, kind: &str) -> ApiResource {
    let (group, version) = api_version.split_once('/').unwrap_or_default();
    ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind))
}

/// Whether an owner of this kind can have a controller that stands for its job.
pub fn may_be_represented(owner: &Owner) -> bool {
    ADAPTERS.iter().any(|adapter| adapter.represents(owner))
}

/// That controller, with its UID.
pub fn representative(owner: &Owner, object: &DynamicObject) -> Option<(Owner, String)> {
    let (parent, uid) = controller(object.owner_references())?;
    adapter(&parent)?.represents(owner).then_some((parent, uid))
}

/// Whether the owner says that it has succeeded or failed.
pub fn success(owner: &Owner, object: &DynamicObject) -> Option<bool> {
    adapter(owner)?.success(&object.data)
}

pub fn pod_count(owner: &Owner, object: &DynamicObject) -> Option<u32> {
    adapter(owner)?.pod_count(&object.data)?.try_into().ok()
}

/// The owner's own words for why it has failed.
pub fn failure_message(object: &DynamicObject) -> Option<&str> {
    let mut conditions = adapter::list(&object.data["status"]["conditions"]);
    conditions.find(|it| it["type"] == "Failed" && it["status"] == "True")?["message"].as_str()
}

pub fn is_suspended(owner: &Owner, object: &DynamicObject) -> bool {
    adapter(owner).is_some_and(|adapter| adapter.is_suspended(&object.data))
}

/// Whether the owner removes its pods on purpose.
pub fn is_removing_pods(owner: &Owner, object: &DynamicObject) -> bool {
    object.metadata.deletion_timestamp.is_some()
        || success(owner, object).is_some()
        || is_suspended(owner, object)
        || adapter(owner).is_some_and(|adapter| adapter.is_removing_pods(&object.data))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::pod::object;

    /// An owner named "it" with this `spec` and `status`, for the tests of each kind.
    pub fn sample(adapter: &dyn OwnerAdapter, data: Value) -> (Owner, DynamicObject) {
        let kind = adapter.kind();
        let owner = Owner {
            api_version: kind.api_version.into(),
            kind: kind.kind.into(),
            name: "it".into(),
        };
        (owner, object::<DynamicObject>(json!({"metadata": {}})).data(data))
    }

    /// A pod with these labels and this controller.
    pub fn pod_of(controller: &Owner, labels: Value) -> PodOwnership {
        let mut reference = json!(controller);
        (reference["uid"], reference["controller"]) = ("1".into(), true.into());
        PodOwnership::of(&object(
            json!({"metadata": {"labels": labels, "ownerReferences": [reference]}}),
        ))
    }

    /// What a `WatchedJob` of this owner finds about restarting the pod.
    pub fn restart(
        top: &(Owner, DynamicObject),
        pod: &PodOwnership,
        has_ranks: bool,
    ) -> Result<(), String> {
        let (owner, objects) = (pod.controller.as_ref().unwrap(), &[top.clone()].into());
        check_restart(
            &RestartQuery { owner, objects, pod, has_ranks, has_finished_pods: false },
            Some(&top.0),
        )
    }

    #[test]
    fn the_outermost_owner_with_an_answer_decides_and_an_unknown_kind_never_restarts() {
        let set = sample(&leader_worker_set::LeaderWorkerSet, json!({}));
        let labels = json!({"leaderworkerset.sigs.k8s.io/name": "it"});
        let pod = pod_of(&sample(&apps::STATEFUL_SET, json!({})).0, labels);
        assert_eq!((restart(&set, &pod, true), pod.termination()), (Ok(()), Termination::Delete));
        assert_eq!(pod.workload(None), Some(Workload::Serving));
        let unknown = Owner { api_version: "example.com/v1".into(), ..set.0.clone() };
        assert!(
            restart(&set, &pod_of(&unknown, json!({})), true)
                .is_err_and(|why| why.contains("not known"))
        );
    }

    #[test]
    fn the_chart_lets_the_operator_get_exactly_the_kinds_that_it_reads() {
        let mut rules = String::from("# Generated from operator/src/owners.\n");
        for kind in ADAPTERS.iter().filter(|it| it.is_read()).map(|it| it.kind()) {
            let ApiResource { group, plural, .. } = resource(kind.api_version, kind.kind);
            rules += &format!("- {{apiGroups: [{group}], resources: [{plural}], verbs: [get]}}\n");
        }
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../charts/rankwarden/owner-rules.yaml");
        if std::env::var_os("UPDATE_CHART").is_some() {
            std::fs::write(path, &rules).unwrap();
        }
        assert_eq!(std::fs::read_to_string(path).unwrap(), rules, "run this with UPDATE_CHART=1");
    }
}
