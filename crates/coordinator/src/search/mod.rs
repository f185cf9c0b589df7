//! The search for a bad node: which slots to test together, and what the results show.
//!
//! Round 1 tests neighbouring nodes in pairs. A slot that has passed any test is good. Round 2 tests
//! each other slot with good partners, until it passes or has failed with two of them. So a bad slot
//! has failed three tests and passed none. Fewer than three nodes have no such partners, and their
//! slots are tested alone in round 2.
//!
//! A node runs one test at a time, as two would share its network.

mod baseline;
mod conclusion;
mod runner;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use rankwarden_protocol::{Slot, TestResult};

use self::baseline::{Baseline, Fault};
pub use self::conclusion::Conclusion;
pub use self::runner::Runner;

/// A slot is bad once it has failed this often in round 2.
const FAILURES: usize = 2;
/// It is given up after this many tests there that showed nothing.
const MAX_SKIPPED: usize = 2;

/// Two slots; the same one twice for a test of it alone.
pub type Pair = [Slot; 2];

#[derive(Debug, Default)]
pub struct Search {
    /// The nodes' names, in the order of their first slots.
    nodes: Vec<String>,
    candidates: BTreeMap<Slot, Candidate>,
    /// The tests of round 1 that have not begun.
    queue: Vec<Pair>,
    busy_nodes: BTreeSet<usize>,
    first_round: Vec<(Pair, TestResult)>,
    /// Known once round 1 is over.
    baseline: Option<Baseline>,
}

#[derive(Debug, Default)]
struct Candidate {
    node: usize,
    has_passed: bool,
    /// Of round 1.
    first_fault: Option<Fault>,
    /// Of round 2, each with the partner's node.
    faults: Vec<(usize, Fault)>,
    skipped: Vec<String>,
}

impl Search {
    /// Plans a search of these slots, each with its node.
    pub fn new(slots: impl IntoIterator<Item = (Slot, String)>) -> Self {
        let mut search = Self::default();
        let (mut numbers, mut by_node) = (BTreeMap::new(), Vec::<Vec<Slot>>::new());
        for (slot, name) in slots {
            let node = *numbers.entry(name.clone()).or_insert_with(|| {
                search.nodes.push(name);
                by_node.push(Vec::new());
                by_node.len() - 1
            });
            by_node[node].push(slot);
            search.candidates.insert(slot, Candidate { node, ..Candidate::default() });
        }
        for [first, second] in node_pairs(by_node.len()) {
            let (first, second) = (&by_node[first], &by_node[second]);
            let pairs = first.iter().cycle().zip(second.iter().cycle());
            search.queue.extend(pairs.take(first.len().max(second.len())).map(|(a, b)| [*a, *b]));
        }
        search
    }

    /// 1 or 2.
    pub fn round(&self) -> u32 {
        1 + u32::from(self.baseline.is_some())
    }

    /// Whether no test runs. After [`Self::start_tests`], the search is then over.
    pub fn is_idle(&self) -> bool {
        self.busy_nodes.is_empty()
    }

    /// The tests that begin now.
    pub fn start_tests(&mut self) -> Vec<Pair> {
        if self.queue.is_empty() && self.is_idle() {
            self.end_first_round();
        }
        if self.baseline.is_none() {
            let mut queue = std::mem::take(&mut self.queue);
            let started = queue.extract_if(.., |pair| self.reserve(*pair)).collect();
            self.queue = queue;
            return started;
        }
        if self.have_too_many_failed() {
            return Vec::new();
        }
        let bad: BTreeSet<_> =
            self.candidates.values().filter(|it| it.is_bad()).map(|it| it.node).collect();
        let open =
            self.candidates.iter().filter(|(_, it)| it.needs_test() && !bad.contains(&it.node));
        let open: Vec<_> = open.map(|(slot, _)| *slot).collect();
        let start = |slot| {
            let pair = [slot, self.partner_for(slot)?];
            self.reserve(pair).then_some(pair)
        };
        open.into_iter().filter_map(start).collect()
    }

    /// Takes the result of a test that was started.
    pub fn finish_test(&mut self, pair: Pair, result: TestResult) {
        let nodes = pair.map(|slot| self.candidates[&slot].node);
        nodes.iter().for_each(|node| _ = self.busy_nodes.remove(node));
        let Some(baseline) = &self.baseline else {
            // Further tests of these two nodes could each hang. Round 2 tests their other slots.
            if matches!(result, TestResult::NetworkFailed(_)) {
                self.queue.retain(|other| other.map(|slot| self.candidates[&slot].node) != nodes);
            }
            return self.first_round.push((pair, result));
        };
        let Some(candidate) = self.candidates.get_mut(&pair[0]) else { return };
        match (baseline.fault_in(&result), result) {
            (Some(fault), _) => candidate.faults.push((nodes[1], fault)),
            (None, TestResult::Skipped(why)) => candidate.skipped.push(why),
            (None, _) => candidate.has_passed = true,
        }
    }

    fn reserve(&mut self, pair: Pair) -> bool {
        let nodes = pair.map(|slot| self.candidates[&slot].node);
        let are_free = nodes.iter().all(|node| !self.busy_nodes.contains(node));
        if are_free {
            self.busy_nodes.extend(nodes);
        }
        are_free
    }

    fn end_first_round(&mut self) {
        if self.baseline.is_some() {
            return;
        }
        let results = std::mem::take(&mut self.first_round);
        let baseline = Baseline::of(results.iter().map(|(_, result)| result), self.nodes.len());
        for (pair, result) in &results {
            for slot in pair {
                let Some(candidate) = self.candidates.get_mut(slot) else { continue };
                match (baseline.fault_in(result), result) {
                    (Some(fault), _) => candidate.first_fault = Some(fault),
                    (None, TestResult::Skipped(_)) => {}
                    (None, _) => candidate.has_passed = true,
                }
            }
        }
        self.baseline = Some(baseline);
    }

    /// The nearest good slot that is free, on a node that `slot` has not failed with in round 2.
    fn partner_for(&self, slot: Slot) -> Option<Slot> {
        let suspect = &self.candidates[&slot];
        if self.nodes.len() < 3 {
            return Some(slot);
        }
        let fits = |(_, it): &(&Slot, &Candidate)| {
            it.has_passed
                && it.node != suspect.node
                && !self.busy_nodes.contains(&it.node)
                && suspect.faults.iter().all(|(node, _)| *node != it.node)
        };
        let before = self.candidates.range(..slot).rev().find(fits);
        let after = self.candidates.range(slot..).find(fits);
        before.into_iter().chain(after).map(|(other, _)| *other).min_by_key(|it| it.abs_diff(slot))
    }

    /// More bad nodes than this point to what they share.
    fn most_bad_nodes(&self) -> usize {
        (self.nodes.len() / 4).clamp(1, 8)
    }

    /// The nodes with a slot that has failed a test and passed none.
    fn failed_nodes(&self) -> BTreeSet<usize> {
        let failed = self.candidates.values().filter(|it| !it.has_passed && it.fault().is_some());
        failed.map(|it| it.node).collect()
    }

    /// One bad node fails the tests of up to three in round 1.
    fn have_too_many_failed(&self) -> bool {
        let (failed, all) = (self.failed_nodes().len(), self.nodes.len());
        failed > (3 * self.most_bad_nodes()).max(all / 4)
            || failed >= 3 && !self.candidates.values().any(|it| it.has_passed)
    }
}

impl Candidate {
    fn needs_test(&self) -> bool {
        !self.has_passed && self.faults.len() < FAILURES && self.skipped.len() < MAX_SKIPPED
    }

    fn is_bad(&self) -> bool {
        !self.has_passed && self.faults.len() >= FAILURES
    }

    /// The latest.
    fn fault(&self) -> Option<&Fault> {
        self.faults.last().map(|(_, fault)| fault).or(self.first_fault.as_ref())
    }
}

/// The pairs of round 1. From three nodes on, a single bad one always leaves two that pass.
fn node_pairs(count: usize) -> Vec<[usize; 2]> {
    match count {
        1 => vec![[0, 0]],
        3 => vec![[0, 1], [1, 2], [0, 2]],
        _ => (0..count).step_by(2).map(|at| at.min(count - 2)).map(|at| [at, at + 1]).collect(),
    }
}
