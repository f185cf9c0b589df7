//! Which change to make to a Workload. Pure.
//!
//! Topology-aware scheduling picks the nodes at admission, and pins each new pod to them. To leave a
//! node that has no taint, the Workload must be admitted again, with an affinity that rules the node
//! out. Its pod sets can be changed only while it holds no quota. So it is deactivated, changed and
//! activated, and keeps its age in the queue and the time that it has used.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::PodSpec;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::Workload;
use crate::pod;

/// The nodes that we have ruled out in its pod sets.
const AVOIDS_ANNOTATION: &str = "rankwarden.dev/avoided-nodes";
/// Is there while it is deactivated by us.
const REQUEUE_ANNOTATION: &str = "rankwarden.dev/requeueing";

#[derive(Debug, PartialEq)]
pub enum Edit {
    /// A merge patch.
    Patch(Value),
    Delete,
}

pub fn is_being_requeued(workload: &Workload) -> bool {
    workload.0.annotations().contains_key(REQUEUE_ANNOTATION)
}

/// Makes it outlive its pods, which are its other owners. Kueue has copied their affinity, and with
/// it the `avoided` nodes. With a controller, Kueue would finish it once it has no pods.
pub fn adoption(
    workload: &Workload,
    job: OwnerReference,
    avoided: &BTreeSet<&str>,
) -> Option<Edit> {
    (!workload.is_owned_by(&job.uid)).then(|| {
        let owners = [workload.0.owner_references(), &[job]].concat();
        let annotations = json!({AVOIDS_ANNOTATION: joined(avoided)});
        Edit::Patch(json!({"metadata": {"ownerReferences": owners, "annotations": annotations}}))
    })
}

/// The next step towards an admission without the `avoided` nodes. `is_stuck` says that a pod which
/// the job needs has been admitted, and has found no node.
pub fn avoidance(workload: &Workload, avoided: &BTreeSet<&str>, is_stuck: bool) -> Option<Edit> {
    let listed = workload.0.annotations().get(AVOIDS_ANNOTATION);
    let known: BTreeSet<_> = listed.iter().flat_map(|it| it.split(',')).collect();
    let is_requeued = is_being_requeued(workload);
    if workload.holds_quota() {
        let sets = workload.0.data["status"]["admission"]["podSetAssignments"].as_array()?;
        let is_pinned = sets.iter().any(|it| it["topologyAssignment"].is_object());
        let must_leave = is_stuck && is_pinned && !avoided.is_subset(&known);
        let deactivate = json!({"metadata": {"annotations": {REQUEUE_ANNOTATION: "true"}}, "spec": {"active": false}});
        return (must_leave && workload.is_active()).then_some(Edit::Patch(deactivate));
    }
    if *avoided == known && !is_requeued || workload.is_finished() {
        return None;
    }
    let mut sets = workload.0.data["spec"]["podSets"].clone();
    for set in sets.as_array_mut()? {
        let template = &mut set["template"]["spec"];
        let affinity = serde_json::from_value(template["affinity"].take()).ok()?;
        let mut spec = PodSpec { affinity, ..PodSpec::default() };
        pod::replace_avoided_nodes(&mut spec, &known, avoided);
        template["affinity"] = json!(spec.affinity);
    }
    let annotations = json!({AVOIDS_ANNOTATION: joined(avoided), REQUEUE_ANNOTATION: null});
    let spec = json!({"podSets": sets, "active": workload.is_active() || is_requeued});
    Some(Edit::Patch(json!({"metadata": {"annotations": annotations}, "spec": spec})))
}

fn joined(nodes: &BTreeSet<&str>) -> Option<String> {
    (!nodes.is_empty()).then(|| Vec::from_iter(nodes.iter().copied()).join(","))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admitted(is_pinned: bool) -> Value {
        let set = if is_pinned { json!({"topologyAssignment": {}}) } else { json!({}) };
        json!({
            "metadata": {},
            "spec": {"podSets": [{"template": {"spec": {"containers": []}}}]},
            "status": {
                "conditions": [{"type": "QuotaReserved", "status": "True"}],
                "admission": {"podSetAssignments": [set]},
            },
        })
    }

    /// Applies the next step, and returns whether there was one.
    fn step(workload: &mut Value, avoided: &[&str], is_stuck: bool) -> bool {
        let avoided = avoided.iter().copied().collect();
        let edit = avoidance(&Workload(pod::object(workload.clone())), &avoided, is_stuck);
        let Some(Edit::Patch(patch)) = edit else { return false };
        json_patch::merge(workload, &patch);
        true
    }

    #[test]
    fn a_pinned_workload_is_requeued_once_and_may_use_the_node_again_later() {
        let mut workload = admitted(true);
        assert!(!step(&mut workload, &["bad"], false) && !step(&mut workload, &[], true));
        assert!(!step(&mut admitted(false), &["bad"], true));
        assert!(step(&mut workload, &["bad"], true) && !step(&mut workload, &["bad"], true));
        assert_eq!(workload["spec"]["active"], false);
        assert!(!Workload(pod::object(workload.clone())).is_deactivated());

        let status = workload["status"].take();
        assert!(step(&mut workload, &["bad"], false) && !step(&mut workload, &["bad"], false));
        assert_eq!(workload["spec"]["active"], true);
        assert!(workload["spec"].to_string().contains(r#""NotIn","values":["bad"]"#));
        workload["status"] = status;
        assert!(!step(&mut workload, &["bad"], true));

        workload["status"].take();
        assert!(step(&mut workload, &[], false));
        assert!(
            !workload.to_string().contains("bad") && !workload.to_string().contains("required")
        );
    }

    #[test]
    fn a_workload_that_someone_else_has_deactivated_stays_so() {
        let mut workload = admitted(true);
        workload["spec"]["active"] = false.into();
        assert!(!step(&mut workload, &["bad"], true));
        workload["status"].take();
        assert!(step(&mut workload, &["bad"], true));
        assert!(Workload(pod::object(workload)).is_parked());
    }
}
