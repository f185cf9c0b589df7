//! Which nodes a new pod keeps off, and which it prefers. The template's own affinity stays in force.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{
    NodeSelectorRequirement, NodeSelectorTerm, Pod, PodSpec, PreferredSchedulingTerm,
};
use kube::ResourceExt;

use super::PodOptions;
use crate::nodes::QUARANTINED;

/// When the first node that the pod must keep off is no longer avoided, in Unix seconds.
const AVOIDS_UNTIL_ANNOTATION: &str = "rankwarden.dev/avoids-until";

pub fn avoids_until(pod: &Pod) -> Option<f64> {
    pod.annotations().get(AVOIDS_UNTIL_ANNOTATION)?.parse().ok()
}

/// Whether the pod tolerates our taint by name, as one that tests nodes might.
pub fn wants_quarantined_nodes(spec: &PodSpec) -> bool {
    spec.tolerations.iter().flatten().any(|it| it.key.as_deref() == Some(QUARANTINED))
}

pub fn steer(pod: &mut Pod, topology_key: Option<&str>, terms: &PodOptions) {
    let Some(spec) = pod.spec.as_mut().filter(|spec| spec.node_name.is_none()) else { return };
    let off = |is_required| {
        let nodes = terms.avoided.iter().filter(|avoided| avoided.is_required == is_required);
        nodes.map(|it| not_on(&it.node)).collect::<Vec<_>>()
    };
    // GPU pods often tolerate every taint. A quarantined node has a label for them.
    let mut tolerations = spec.tolerations.iter().flatten();
    let tolerates_all = tolerations.any(|it| it.key.as_deref().is_none_or(str::is_empty));
    let label = (tolerates_all && !wants_quarantined_nodes(spec))
        .then(|| requirement(QUARANTINED, "DoesNotExist", None));
    let (fields, rather_not) = (off(true), off(false));
    if !rather_not.is_empty() {
        let term = NodeSelectorTerm { match_expressions: None, match_fields: Some(rather_not) };
        prefer(spec, 100, term);
    }
    if let Some((key, domain)) = topology_key.zip(terms.domain.as_deref()) {
        let near = vec![requirement(key, "In", Some(domain))];
        prefer(spec, 50, NodeSelectorTerm { match_expressions: Some(near), match_fields: None });
    }
    require(spec, label, fields);
    let required = terms.avoided.iter().filter(|it| it.is_required);
    if let Some(until) = required.map(|it| it.until as i64).min() {
        pod.annotations_mut().insert(AVOIDS_UNTIL_ANNOTATION.into(), until.to_string());
    }
}

/// Lifts the bans on the `old` nodes, and bans the `new` ones.
pub fn replace_avoided_nodes(spec: &mut PodSpec, old: &BTreeSet<&str>, new: &BTreeSet<&str>) {
    if let Some(affinity) = spec.affinity.as_mut().and_then(|it| it.node_affinity.as_mut()) {
        let required = &mut affinity.required_during_scheduling_ignored_during_execution;
        let terms = required.iter_mut().flat_map(|it| &mut it.node_selector_terms);
        for fields in terms.flat_map(|term| &mut term.match_fields) {
            fields.retain(|field| old.iter().all(|node| *field != not_on(node)));
        }
        // A term without requirements would match no node.
        let is_empty = |term: &NodeSelectorTerm| {
            term.match_expressions.iter().chain(&term.match_fields).all(Vec::is_empty)
        };
        required.take_if(|it| it.node_selector_terms.iter().all(is_empty));
    }
    require(spec, None, new.iter().map(|node| not_on(node)).collect());
}

fn require(
    spec: &mut PodSpec,
    label: Option<NodeSelectorRequirement>,
    fields: Vec<NodeSelectorRequirement>,
) {
    if label.is_some() || !fields.is_empty() {
        let affinity = spec.affinity.get_or_insert_default().node_affinity.get_or_insert_default();
        let required =
            affinity.required_during_scheduling_ignored_during_execution.get_or_insert_default();
        let alternatives = &mut required.node_selector_terms;
        alternatives.resize_with(alternatives.len().max(1), Default::default);
        for term in alternatives {
            term.match_expressions.get_or_insert_default().extend(label.clone());
            term.match_fields.get_or_insert_default().extend(fields.clone());
        }
    }
}

fn not_on(node: &str) -> NodeSelectorRequirement {
    requirement("metadata.name", "NotIn", Some(node))
}

fn prefer(spec: &mut PodSpec, weight: i32, preference: NodeSelectorTerm) {
    let affinity = spec.affinity.get_or_insert_default().node_affinity.get_or_insert_default();
    let terms = &mut affinity.preferred_during_scheduling_ignored_during_execution;
    terms.get_or_insert_default().push(PreferredSchedulingTerm { weight, preference });
}

fn requirement(key: &str, operator: &str, value: Option<&str>) -> NodeSelectorRequirement {
    let values = value.map(|value| vec![value.into()]);
    NodeSelectorRequirement { key: key.into(), operator: operator.into(), values }
}
