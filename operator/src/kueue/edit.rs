//! Which change to make to a Workload. Pure.
//!
//! Topology-aware scheduling picks the nodes at admission, and pins each new pod to them. To leave a
//! node that has no taint, the Workload must be admitted again, with an affinity that rules the node
//! out. Its pod sets can be changed only while it holds no quota. So it is deactivated, changed and
//! activated, and keeps its age in the queue and the time that it has used.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::PodSpec;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;
use rankwarden_coordinator::Record;
use serde_json::{Value, json};

use super::Workload;
use crate::pod;

/// The [`Bans`] that are in its pod sets.
const AVOIDS_ANNOTATION: &str = "rankwarden.dev/avoided-nodes";
/// Is there while it is deactivated by us, with the bans to add.
const REQUEUE_ANNOTATION: &str = "rankwarden.dev/requeueing";

/// Nodes to keep off, each until a time in Unix seconds. Several `WatchedJob`s can share a Workload,
/// so a ban is lifted only when it has expired.
pub type Bans = BTreeMap<String, i64>;

pub fn bans(record: &Record, now: f64) -> Bans {
    record.required_avoided(now).map(|it| (it.node.clone(), it.until as i64)).collect()
}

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
/// it the `bans`. With a controller, Kueue would finish it once it has no pods.
pub fn adoption(workload: &Workload, job: OwnerReference, bans: &Bans) -> Option<Edit> {
    (!workload.is_owned_by(&job.uid)).then(|| {
        let owners = [workload.0.owner_references(), &[job]].concat();
        let annotations = json!({AVOIDS_ANNOTATION: written(bans)});
        Edit::Patch(json!({"metadata": {"ownerReferences": owners, "annotations": annotations}}))
    })
}

/// The next step towards an admission without the banned nodes. `is_stuck` says that a pod which
/// the job needs has been admitted, and has found no node.
pub fn avoidance(workload: &Workload, bans: &Bans, is_stuck: bool, now: f64) -> Option<Edit> {
    let read = |name| -> Bans {
        let text = workload.0.annotations().get(name);
        text.and_then(|it| serde_json::from_str(it).ok()).unwrap_or_default()
    };
    let (known, is_requeued) = (read(AVOIDS_ANNOTATION), is_being_requeued(workload));
    if workload.holds_quota() {
        let sets = workload.0.data["status"]["admission"]["podSetAssignments"].as_array()?;
        let is_pinned = sets.iter().any(|it| it["topologyAssignment"].is_object());
        let must_leave = is_stuck && is_pinned && bans.keys().any(|node| !known.contains_key(node));
        let annotations = json!({REQUEUE_ANNOTATION: written(bans)});
        let deactivate =
            json!({"metadata": {"annotations": annotations}, "spec": {"active": false}});
        return (must_leave && workload.is_active()).then_some(Edit::Patch(deactivate));
    }
    let mut wanted = known.clone();
    for (node, until) in read(REQUEUE_ANNOTATION).into_iter().chain(bans.clone()) {
        wanted.entry(node).and_modify(|it| *it = until.max(*it)).or_insert(until);
    }
    wanted.retain(|_, until| *until as f64 > now);
    if wanted == known && !is_requeued || workload.is_finished() {
        return None;
    }
    let [old, new] = [&known, &wanted].map(|it| it.keys().map(String::as_str).collect());
    let mut sets = workload.0.data["spec"]["podSets"].clone();
    for set in sets.as_array_mut()? {
        let template = &mut set["template"]["spec"];
        let affinity = serde_json::from_value(template["affinity"].take()).ok()?;
        let mut spec = PodSpec { affinity, ..PodSpec::default() };
        pod::replace_avoided_nodes(&mut spec, &old, &new);
        template["affinity"] = json!(spec.affinity);
    }
    let annotations = json!({AVOIDS_ANNOTATION: written(&wanted), REQUEUE_ANNOTATION: null});
    let spec = json!({"podSets": sets, "active": workload.is_active() || is_requeued});
    Some(Edit::Patch(json!({"metadata": {"annotations": annotations}, "spec": spec})))
}

fn written(bans: &Bans) -> Option<String> {
    (!bans.is_empty()).then(|| json!(bans).to_string())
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

    /// Applies the next step at time 0, and returns whether there was one. Bans last until time 9.
    fn step(workload: &mut Value, banned: &[&str], is_stuck: bool) -> bool {
        step_at(0.0, workload, banned, is_stuck)
    }

    fn step_at(now: f64, workload: &mut Value, banned: &[&str], is_stuck: bool) -> bool {
        let bans = banned.iter().map(|node| (node.to_string(), 9)).collect();
        let edit = avoidance(&Workload(pod::object(workload.clone())), &bans, is_stuck, now);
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
        // Another job of the same Workload takes the next steps.
        assert!(step(&mut workload, &[], false) && !step(&mut workload, &[], false));
        assert_eq!(workload["spec"]["active"], true);
        assert!(workload["spec"].to_string().contains(r#""NotIn","values":["bad"]"#));
        workload["status"] = status;
        assert!(!step(&mut workload, &["bad"], true));

        workload["status"].take();
        assert!(step_at(10.0, &mut workload, &[], false));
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
        assert!(Workload(pod::object(workload)).is_deactivated_without_quota());
    }
}
