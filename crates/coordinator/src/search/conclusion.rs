//! What a search has found.

use std::collections::{BTreeMap, BTreeSet};

use rankwarden_protocol::{Cause, Slot};

use super::baseline::Baseline;
use super::{Candidate, Search};
use crate::record::CheckOutcome;

/// A summary names at most this many nodes.
const MAX_NAMED: usize = 4;

#[derive(Debug, PartialEq)]
pub struct Conclusion {
    pub outcome: CheckOutcome,
    /// One or two sentences.
    pub summary: String,
    /// Empty unless the outcome is `BadNode`.
    pub bad: Vec<BadNode>,
    pub nodes: usize,
    pub has_any_passed: bool,
}

#[derive(Debug, PartialEq)]
pub struct BadNode {
    pub node: String,
    /// Those that failed.
    pub slots: Vec<Slot>,
    pub cause: Cause,
}

impl Search {
    /// Ends the search, which may have run out of time.
    pub fn conclude(mut self) -> Conclusion {
        let is_complete = self.is_idle() && self.queue.is_empty();
        self.end_first_round();
        let (nodes, failed) = (self.nodes.len(), self.failed_nodes());
        let mut bad: BTreeMap<usize, Vec<Slot>> = BTreeMap::new();
        for (slot, candidate) in self.candidates.iter().filter(|(_, it)| it.is_bad()) {
            bad.entry(candidate.node).or_default().push(*slot);
        }
        let are_many = self.have_too_many_failed() || bad.len() > self.most_bad_nodes();
        let (outcome, summary) = if are_many {
            (CheckOutcome::Fabric, self.describe_many(&failed))
        } else if !bad.is_empty() {
            let first_slots = bad.values().take(MAX_NAMED).map(|slots| &self.candidates[&slots[0]]);
            let sentences: Vec<_> = first_slots.map(|it| self.describe_bad(it)).collect();
            (CheckOutcome::BadNode, sentences.join(" "))
        } else if let Some(doubt) = self.describe_doubt(is_complete) {
            (CheckOutcome::Inconclusive, format!("{doubt} No node is blamed."))
        } else if nodes == 1 {
            (CheckOutcome::Passed, format!("Node {} passed.", self.nodes[0]))
        } else {
            let speed = self.baseline.as_ref().map(Baseline::describe).unwrap_or_default();
            (CheckOutcome::Passed, format!("All {nodes} nodes passed.{speed}"))
        };
        let bad = bad.into_iter().filter(|_| !are_many).filter_map(|(node, slots)| {
            let cause = self.candidates[&slots[0]].fault()?.cause;
            Some(BadNode { node: self.nodes[node].clone(), slots, cause })
        });
        let has_any_passed = self.candidates.values().any(|it| it.has_passed);
        Conclusion { outcome, summary, bad: bad.collect(), nodes, has_any_passed }
    }

    fn describe_bad(&self, bad: &Candidate) -> String {
        let partners: Vec<_> = bad.faults.iter().map(|(node, _)| &*self.nodes[*node]).collect();
        let how = match self.nodes.len() {
            ..3 => "when it was tested alone".into(),
            _ => format!("with {}, which both passed with other nodes", partners.join(" and ")),
        };
        format!("Node {} failed {how}: {}.", self.nodes[bad.node], detail(bad))
    }

    fn describe_many(&self, failed: &BTreeSet<usize>) -> String {
        let example = self.candidates.values().find(|it| !it.has_passed && it.fault().is_some());
        format!(
            "{} of {} nodes failed ({}): {}. That points to the network fabric or to the job's \
             settings, so no node is blamed.",
            failed.len(),
            self.nodes.len(),
            self.name_nodes(failed),
            example.map_or("", detail)
        )
    }

    /// Why the nodes cannot all be called good, if they cannot.
    fn describe_doubt(&self, is_complete: bool) -> Option<String> {
        let first_fault = self.candidates.values().find_map(|it| it.first_fault.as_ref());
        if let ([first, second], Some(fault)) = (&self.nodes[..], first_fault) {
            return Some(format!(
                "The test between {first} and {second} failed: {}. A third node, such as a \
                 spare, is needed to tell which of them is at fault.",
                fault.detail
            ));
        }
        let open: Vec<_> = self.candidates.values().filter(|it| !it.has_passed).collect();
        let Some(first) = open.first() else {
            return self.nodes.is_empty().then(|| "No node was ready to be tested.".into());
        };
        let why = match (first.skipped.last(), first.fault()) {
            _ if !is_complete => "the check ran out of time",
            (Some(why), _) => why,
            (None, Some(fault)) => &fault.detail,
            (None, None) => "no good partner was found",
        };
        let nodes = self.name_nodes(&open.iter().map(|it| it.node).collect());
        Some(format!("There is no clear result for {nodes}: {why}."))
    }

    fn name_nodes(&self, nodes: &BTreeSet<usize>) -> String {
        let named: Vec<_> = nodes.iter().take(MAX_NAMED).map(|it| &*self.nodes[*it]).collect();
        match nodes.len() - named.len() {
            0 => named.join(", "),
            more => format!("{} and {more} more", named.join(", ")),
        }
    }
}

fn detail(candidate: &Candidate) -> &str {
    candidate.fault().map_or("", |fault| &fault.detail)
}
