//! What the operator knows of the cluster's nodes.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Node, NodeCondition, Taint};
use kube::ResourceExt;
use rankwarden_coordinator::NodeInfo;
use rankwarden_protocol::truncate;
use serde::{Deserialize, Serialize};

use crate::quoting::quote;
use crate::settings::QuarantineSettings;

/// The key of our taint, and of the label that goes with it.
pub const QUARANTINED: &str = "rankwarden.dev/quarantined";
pub const QUARANTINE_ANNOTATION: &str = "rankwarden.dev/quarantine";
/// A job's fault counts against a node for this many seconds.
const FAULTS_COUNT_FOR: f64 = 24.0 * 3600.0;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeView {
    pub name: String,
    pub version: String,
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    pub is_down: bool,
    pub is_cordoned: bool,
    pub gpus: u32,
    pub boot: String,
    /// The first fatal condition that holds, with its message.
    pub condition: Option<String>,
    pub record: Option<QuarantineRecord>,
}

/// A node's latest quarantine. It is written to the node together with the taint, so the two never
/// disagree, and outlasts it. Times are in Unix seconds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct QuarantineRecord {
    pub version: u32,
    /// The `NodeQuarantine`'s.
    pub uid: String,
    pub offence: u32,
    /// Whether an incident began it, and not an administrator.
    pub by_incident: bool,
    /// A GPU that has fallen off the bus no longer counts as the node's, but must still be found.
    pub gpus: u32,
    /// Whether those are handed out by DRA.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub by_claim: bool,
    pub since: i64,
    pub released: Option<i64>,
}

impl NodeView {
    pub fn of(node: &Node, settings: &QuarantineSettings) -> Self {
        let (spec, status) = (node.spec.clone().unwrap_or_default(), node.status.as_ref());
        let conditions = || status.into_iter().flat_map(|it| it.conditions.iter().flatten());
        let is_fatal = |it: &&NodeCondition| {
            it.status == "True" && settings.fatal_conditions.contains(&it.type_)
        };
        let gpus =
            status.and_then(|it| it.capacity.as_ref()?.get(&settings.gpu_resource)?.0.parse().ok());
        let info = status.and_then(|it| it.node_info.as_ref());
        let record = node.annotations().get(QUARANTINE_ANNOTATION);
        Self {
            name: node.name_any(),
            version: node.resource_version().unwrap_or_default(),
            labels: node.labels().clone(),
            taints: spec.taints.unwrap_or_default(),
            is_down: conditions().any(|it| it.type_ == "Ready" && it.status != "True"),
            is_cordoned: spec.unschedulable == Some(true),
            gpus: gpus.unwrap_or(0),
            boot: info.map(|it| it.boot_id.clone()).unwrap_or_default(),
            condition: conditions().find(is_fatal).map(|it| {
                let message =
                    it.message.as_deref().or(it.reason.as_deref()).unwrap_or("no message");
                truncate(&format!("{} is true ({})", it.type_, quote(message)), 300)
            }),
            record: record.and_then(|it| serde_json::from_str(it).ok()),
        }
    }

    pub fn is_quarantined(&self) -> bool {
        self.taints.iter().any(|taint| taint.key == QUARANTINED)
    }
}

/// Cheap to copy, so that a job can work on a snapshot and hold no other job up.
#[derive(Clone, Debug, Default)]
pub struct Nodes {
    pub by_name: HashMap<String, Arc<NodeView>>,
    /// For each node, when each program last had a fault there that a node can cause.
    faults: HashMap<String, HashMap<String, f64>>,
}

impl Nodes {
    pub fn get(&self, name: Option<&String>) -> Option<&NodeView> {
        self.by_name.get(name?).map(Arc::as_ref)
    }

    pub fn note_fault(&mut self, node: &str, program: &str, at: f64) {
        let latest = self.faults.entry(node.into()).or_default().entry(program.into()).or_default();
        *latest = latest.max(at);
        self.faults.retain(|_, programs| {
            programs.retain(|_, when| at - *when < FAULTS_COUNT_FOR);
            !programs.is_empty()
        });
    }

    /// The node as a job of `program` sees it. A release wipes the faults before it clean.
    pub fn site(&self, name: &str, program: &str, jobs_to_blame: usize, now: f64) -> NodeInfo {
        let node = self.by_name.get(name);
        let released = node.and_then(|it| it.record.as_ref()?.released).unwrap_or(0) as f64;
        let counts = |(other, at): &(&String, &f64)| {
            *other != program && **at > released.max(now - FAULTS_COUNT_FOR)
        };
        let others = self.faults.get(name).into_iter().flatten().filter(counts).count();
        NodeInfo {
            node: name.into(),
            condition: node.and_then(|it| it.condition.clone()),
            other_jobs: (jobs_to_blame > 1 && others + 1 >= jobs_to_blame).then_some(others),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_recent_faults_of_other_jobs_count_against_a_node() {
        let mut nodes = Nodes::default();
        let others = |nodes: &Nodes, job, now| nodes.site("n", job, 3, now).other_jobs;
        [("a", 100.0), ("a", 200.0), ("b", 300.0)]
            .into_iter()
            .for_each(|(job, at)| nodes.note_fault("n", job, at));
        assert_eq!((others(&nodes, "c", 400.0), others(&nodes, "b", 400.0)), (Some(2), None));
        assert_eq!(others(&nodes, "c", 86_650.0), None);
        assert_eq!(nodes.site("n", "c", 0, 400.0).other_jobs, None);
        let record = Some(QuarantineRecord { released: Some(250), ..QuarantineRecord::default() });
        nodes.by_name.insert("n".into(), NodeView { record, ..NodeView::default() }.into());
        assert_eq!(others(&nodes, "c", 400.0), None);
    }
}
