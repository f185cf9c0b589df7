//! Spares, and their tests while they are idle.
//!
//! A spare is a slot that the attempt leaves out, or a pod that has no slot. Such a pod reports under
//! a number from [`FIRST_SPARE`].

use std::collections::BTreeMap;
use std::time::Duration;

use rankwarden_protocol::{MAX_RANKS, Slot};

use crate::machine::Coordinator;
use crate::nodes::{NodeLookup, node_name};
use crate::record::{CheckTrigger, Record};
use crate::search::{Conclusion, Runner};
use crate::timing::Now;
use crate::view::View;

/// No job has so many slots.
pub const FIRST_SPARE: Slot = MAX_RANKS;
const TEST_EVERY: Duration = Duration::from_secs(3600);

#[derive(Debug, Default)]
pub struct SpareTests {
    /// When each spare's latest test began.
    pub tested_at: BTreeMap<Slot, Duration>,
    /// The nodes that have failed since a spare last passed. If another fails too, the test itself may
    /// be at fault, and must not drive the job off node after node.
    failed: Vec<String>,
}

impl View<'_> {
    /// The spares that report, run no ranks and are on no node that the job avoids.
    pub fn idle_spares(&self, node_of: NodeLookup) -> Vec<Slot> {
        let left_out = self.record.members.iter().flat_map(|_| 0..self.config.slots);
        let left_out = left_out.filter(|slot| !self.is_planned(*slot));
        let spares = left_out.chain(self.spares.iter().map(|(slot, _)| slot));
        spares.filter(|slot| self.is_idle(*slot) && !self.avoids(*slot, node_of)).collect()
    }
}

impl Coordinator {
    /// Goes on testing the spares, and returns a record if the job is to avoid the node of one.
    pub(crate) fn test_spares(&mut self, node_of: NodeLookup, now: Now) -> Option<Record> {
        if self.conclusion.is_none() {
            let runner = self.search.take().or_else(|| self.begin_spare_test(node_of, now))?;
            let conclusion = self.advance_search(runner, now)?;
            self.conclusion = self.spare_tests.accept(conclusion);
        }
        let conclusion = self.conclusion.as_ref()?;
        let mut next = self.record.clone();
        next.schedule_check(CheckTrigger::IdleSpare);
        for bad in &conclusion.bad {
            next.avoid(&bad.node, true, now);
        }
        Some(next.with_conclusion(conclusion))
    }

    fn begin_spare_test(&mut self, node_of: NodeLookup, now: Now) -> Option<Runner> {
        let (view, policy) = (self.view(now), &self.config.policy);
        if !policy.node_check.is_automatic || policy.observe {
            return None;
        }
        let spares = view.idle_spares(node_of);
        let is_due = |slot| {
            self.spare_tests.tested_at.get(slot).is_none_or(|at| *at + TEST_EVERY <= now.monotonic)
        };
        spares.iter().any(is_due).then_some(())?;
        let named = spares.iter().map(|slot| (*slot, node_name(*slot, node_of)));
        let runner = Runner::new(named.collect(), &view);
        self.spare_tests.tested_at.extend(spares.into_iter().map(|slot| (slot, now.monotonic)));
        Some(runner)
    }
}

impl SpareTests {
    /// The conclusion, if it is to be acted on.
    fn accept(&mut self, conclusion: Conclusion) -> Option<Conclusion> {
        if conclusion.has_any_passed || self.failed.is_empty() {
            self.failed = conclusion.bad.iter().map(|it| it.node.clone()).collect();
        }
        let is_accepted = conclusion.bad.iter().all(|it| self.failed.contains(&it.node));
        (is_accepted && !conclusion.bad.is_empty()).then_some(conclusion)
    }
}
