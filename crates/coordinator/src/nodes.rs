//! Which nodes are blamed for a fault, and which the job avoids.

use std::collections::BTreeMap;

use rankwarden_protocol::{Action, Cause, Slot, Verdict};

use crate::membership::Membership;
use crate::record::{Avoided, Record};
use crate::timing::Now;

/// A node is avoided for this many seconds. A job that has no other node then tries it again.
const AVOID_FOR: f64 = 3600.0;
/// The most nodes that are blamed at once, and the most that are avoided.
const MAX_NODES: usize = 64;

/// What the caller knows of the node that a slot is on.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeInfo {
    /// Its name.
    pub node: String,
    /// A fatal fault that the cluster's own monitors report on it.
    pub condition: Option<String>,
    /// How many other jobs have had faults on it, if those are enough to blame it for one more.
    pub other_jobs: Option<usize>,
}

/// Looks up a slot's node.
pub type NodeLookup<'a> = &'a dyn Fn(Slot) -> Option<NodeInfo>;

/// The name of the slot's node. Where that is not known, each slot counts as a node.
pub fn node_name(slot: Slot, node_of: NodeLookup) -> String {
    node_of(slot).map_or_else(|| slot.to_string(), |info| info.node)
}

/// Whether a blamed node was quarantined.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum QuarantineDecision {
    /// It is out of service.
    Quarantined,
    /// It stays in service, for this reason.
    Declined(String),
}

/// Whether faults of this cause in several jobs point to a node. Any program can crash or be late.
pub fn may_be_the_nodes_fault(cause: Cause) -> bool {
    use Cause::{CudaError, Frozen, GpuStuck, Link, Nan};
    matches!(cause, CudaError | Nan | Frozen | GpuStuck | Link)
}

/// Adds what the cluster knows of the nodes to `verdict`, and returns those that it points to. They
/// are always nodes of the job's own slots, whatever a report has claimed.
pub fn blame_nodes(
    verdict: &mut Verdict,
    membership: &Membership,
    node_of: NodeLookup,
) -> Vec<String> {
    let by_node = |slots: &mut dyn Iterator<Item = Slot>| -> BTreeMap<String, NodeInfo> {
        slots.filter_map(node_of).map(|info| (info.node.clone(), info)).collect()
    };
    let Verdict { culprit_ranks, suspect_ranks, .. } = &*verdict;
    let named = if culprit_ranks.is_empty() { suspect_ranks } else { culprit_ranks };
    let involved = match named.is_empty() {
        true => by_node(&mut membership.members()),
        false => by_node(&mut named.iter().filter_map(|rank| membership.slot_of(*rank))),
    };
    let conditions = involved.iter().filter_map(|(node, it)| Some((node, it.condition.as_ref()?)));
    let unhealthy: BTreeMap<_, _> = conditions.take(MAX_NODES).collect();
    if verdict.action == Action::Restart && !unhealthy.is_empty() {
        for (node, condition) in &unhealthy {
            verdict.cite(format!("node {node}"), *condition);
        }
        let nodes: Vec<_> = unhealthy.into_keys().cloned().collect();
        verdict.action = Action::Quarantine;
        verdict.node = nodes.first().filter(|_| nodes.len() == 1).cloned();
        return nodes;
    }
    let Some(info) = verdict.node.as_ref().and_then(|node| involved.get(node)) else {
        // Each of these ranks has seen its own GPU fail. Other causes on several nodes prove nothing.
        let is_each = verdict.cause == Cause::GpuFault && !verdict.culprit_ranks.is_empty();
        return involved.into_keys().take(if is_each { MAX_NODES } else { 0 }).collect();
    };
    let is_pattern = verdict.action == Action::Restart && may_be_the_nodes_fault(verdict.cause);
    if let Some(jobs) = info.other_jobs.filter(|_| is_pattern) {
        let detail = format!("other jobs that failed on it in the last day: {jobs}");
        verdict.cite(format!("node {}", info.node), detail);
        verdict.action = Action::Quarantine;
    }
    vec![info.node.clone()]
}

impl Record {
    /// The record with the decision on each blamed node. One that is not quarantined is avoided.
    pub fn with_quarantine_decisions(
        &self,
        decisions: &[(String, QuarantineDecision)],
        now: Now,
    ) -> Self {
        let mut record = Self { blamed_nodes: Vec::new(), ..self.clone() };
        let mut groups: BTreeMap<Option<&str>, Vec<&str>> = BTreeMap::new();
        for (node, quarantine_decision) in decisions {
            let why = match quarantine_decision {
                QuarantineDecision::Quarantined => None,
                QuarantineDecision::Declined(why) => {
                    record.avoid(node, true, now);
                    Some(why.as_str())
                }
            };
            groups.entry(why).or_default().push(node);
        }
        let sentence = |(why, nodes): (Option<&str>, Vec<&str>)| match why {
            None => format!("Quarantined {}.", nodes.join(", ")),
            Some(why) => format!("Avoiding {} without a quarantine: {why}.", nodes.join(", ")),
        };
        record.quarantine_decision =
            Some(groups.into_iter().map(sentence).collect::<Vec<_>>().join(" "));
        record
    }

    pub(crate) fn avoid(&mut self, node: &str, is_required: bool, now: Now) {
        self.avoided.retain(|old| old.until > now.unix);
        let was_required =
            self.avoided.extract_if(.., |old| old.node == node).any(|old| old.is_required);
        self.avoided.drain(..self.avoided.len().saturating_sub(MAX_NODES - 1));
        let (until, is_required) = ((now.unix + AVOID_FOR).floor(), is_required || was_required);
        self.avoided.push(Avoided { node: node.into(), is_required, until });
    }

    /// Has these slots moved, if possible to other nodes.
    pub(crate) fn move_slots(&mut self, slots: &[Slot], node_of: NodeLookup, now: Now) {
        for info in slots.iter().take(MAX_NODES).filter_map(|slot| node_of(*slot)) {
            self.avoid(&info.node, false, now);
        }
        self.add_moving(slots);
    }

    pub(crate) fn add_moving(&mut self, slots: &[Slot]) {
        self.moving.extend(slots);
        self.moving.sort_unstable();
        self.moving.dedup();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Four slots of two ranks. Node 2 has a fatal condition if `unhealthy`, and node 3 has a past.
    fn blamed(
        cause: Cause,
        culprits: &[u32],
        node: Option<&str>,
        unhealthy: bool,
    ) -> (Action, String) {
        let node_of = |slot| {
            let condition = (unhealthy && slot == 2).then(|| "GpuMemWatch".into());
            Some(NodeInfo {
                node: format!("n{slot}"),
                condition,
                other_jobs: (slot == 3).then_some(2),
            })
        };
        let mut verdict = Verdict::new(cause, "");
        (verdict.culprit_ranks, verdict.node) = (culprits.into(), node.map(Into::into));
        let members = (0..4).map(|slot| (slot, vec![2 * slot, 2 * slot + 1]));
        let membership = Membership::new(8, members, 0..4);
        let nodes = blame_nodes(&mut verdict, &membership, &node_of);
        (verdict.action, nodes.join(" "))
    }

    #[test]
    fn only_hardware_evidence_or_other_jobs_faults_call_for_a_quarantine() {
        use Action::{Fail, Quarantine, Restart};
        use Cause::{Crashed, GpuFault, GpuStuck, Link, Mismatch, Unknown};
        for (case, cause, culprits, node, unhealthy, want) in [
            ("one GPU", GpuFault, &[1][..], Some("n0"), true, (Quarantine, "n0")),
            ("several", GpuFault, &[1, 2], None, false, (Quarantine, "n0 n1")),
            ("nobody's", GpuFault, &[], None, false, (Quarantine, "")),
            ("not the culprit's node", GpuFault, &[1], Some("n9"), false, (Quarantine, "n0")),
            ("a crash", Crashed, &[1], Some("n0"), true, (Restart, "n0")),
            ("on a sick node", Crashed, &[4], Some("n2"), true, (Quarantine, "n2")),
            ("unexplained", Unknown, &[], None, true, (Quarantine, "n2")),
            ("the program's", Mismatch, &[4], Some("n2"), true, (Fail, "n2")),
            ("two ends", Link, &[1, 6], None, false, (Restart, "")),
            ("a third job", GpuStuck, &[6], Some("n3"), false, (Quarantine, "n3")),
            ("anyone can crash", Crashed, &[6], Some("n3"), false, (Restart, "n3")),
        ] {
            assert_eq!(blamed(cause, culprits, node, unhealthy), (want.0, want.1.into()), "{case}");
        }
    }
}
