//! The phase `Checking`: when a job's nodes are tested between attempts, and what follows from that.

use std::time::Duration;

use rankwarden_protocol::{Action, Cause, Citation, Slot, Verdict};

use crate::cluster::Placement;
use crate::machine::Coordinator;
use crate::nodes::{NodeLookup, node_name};
use crate::policy::{FaultFacts, Policy};
use crate::record::{CheckOutcome, CheckTrigger, NodeCheck, Phase, Reason, Record};
use crate::search::{Conclusion, Runner};
use crate::timing::{Now, RECONNECT};
use crate::view::View;

/// The source under which an incident cites the result.
pub const CHECK_SOURCE: &str = "node check";
/// A check follows this many unexplained faults without sustained progress between them.
const UNEXPLAINED_FAULTS: u32 = 2;
const WAIT_FOR_SPARES: Duration = Duration::from_secs(120);

/// When the job's nodes are tested.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct NodeCheckPolicy {
    /// Whether to test them unasked: after repeated faults, and spares while they are idle.
    pub is_automatic: bool,
    /// Whether to test them before the first attempt.
    pub preflight: bool,
    /// For one check.
    pub timeout: Duration,
}

/// Counts a fault for which the job is restarted, and schedules a check if it is one too many.
pub fn count_fault(next: &mut Record, cause: Cause, view: &View) {
    use Cause::{GpuStuck, Link, Rendezvous, Unknown};
    // A node that has lost its network keeps the ranks from finding each other.
    let is_unexplained = matches!(cause, Unknown | Link | GpuStuck)
        || cause == Rendezvous && view.record.phase == Phase::Running;
    let is_on = view.config.policy.node_check.is_automatic && view.config.slots > 1;
    if !is_unexplained
        || !is_on
        || next.reason != Reason::Restarting
        || !next.blamed_nodes.is_empty()
    {
        return;
    }
    next.history.unexplained_faults += 1;
    if next.history.unexplained_faults >= UNEXPLAINED_FAULTS {
        next.history.unexplained_faults = 0;
        next.schedule_check(CheckTrigger::RepeatedFault);
    }
}

impl Record {
    pub(crate) fn schedule_check(&mut self, trigger: CheckTrigger) {
        let number = self.node_check.as_ref().map_or(1, |last| last.number.saturating_add(1));
        self.node_check = Some(NodeCheck { number, trigger, ..NodeCheck::default() });
    }

    pub(crate) fn is_check_pending(&self) -> bool {
        self.node_check.as_ref().is_some_and(|it| it.outcome == CheckOutcome::Pending)
    }

    /// Drops a check that has not ended, as the job is suspended or over.
    pub(crate) fn cancel_check(&mut self) {
        if let Some(check) =
            self.node_check.as_mut().filter(|it| it.outcome == CheckOutcome::Pending)
        {
            check.outcome = CheckOutcome::Inconclusive;
            check.summary = "The job was stopped before the check ended.".into();
        }
    }

    pub(crate) fn with_conclusion(&self, conclusion: &Conclusion) -> Self {
        let node_check = self.node_check.clone().map(|check| NodeCheck {
            outcome: conclusion.outcome,
            summary: conclusion.summary.clone(),
            nodes: conclusion.bad.iter().map(|it| it.node.clone()).collect(),
            ..check
        });
        Self { node_check, ..self.clone() }
    }
}

impl NodeCheck {
    /// Whether it has found all these nodes bad.
    pub fn has_blamed(&self, nodes: &[String]) -> bool {
        nodes.iter().all(|node| self.nodes.contains(node))
    }
}

impl Coordinator {
    /// The round of the check that is under way, once its tests have begun.
    pub fn check_round(&self) -> Option<u32> {
        self.search.as_ref().filter(|_| self.record.phase == Phase::Checking).map(Runner::round)
    }

    /// The record that begins a check before the first attempt, if one is due. It is repeated after
    /// a bad node has been replaced.
    pub(crate) fn preflight(&self) -> Option<Record> {
        let record = &self.record;
        let is_untested = record.node_check.as_ref().is_none_or(|last| {
            last.outcome == CheckOutcome::BadNode && record.quarantine_decision.is_some()
        });
        let is_due = self.config.policy.node_check.preflight && record.started_at.is_none();
        (is_due && is_untested).then(|| {
            let mut next = record.enter(Phase::Checking, record.reason);
            next.schedule_check(CheckTrigger::Preflight);
            next
        })
    }

    /// Spares are made once the slots have nodes. A small job needs them as partners in its first check.
    pub(crate) fn awaits_spares(&self, node_of: NodeLookup, now: Now) -> bool {
        let view = self.view(now);
        self.record.node_check.is_none()
            && self.cluster.placement == Placement::Placed
            && now.monotonic.saturating_sub(self.placed_since) < WAIT_FOR_SPARES
            && view.idle_spares(node_of).len() < self.config.spares as usize
    }

    pub(crate) fn check_nodes(&mut self, node_of: NodeLookup, now: Now) -> Option<Record> {
        if self.conclusion.is_none() {
            let runner = self.search.take().or_else(|| self.begin_search(node_of, now))?;
            // It is kept until the record that follows from it is stored.
            self.conclusion = self.advance_search(runner, now);
        }
        Some(follow(&self.view(now), self.conclusion.as_ref()?, node_of))
    }

    /// Returns the conclusion, or keeps the search for the next decision.
    pub(crate) fn advance_search(&mut self, mut runner: Runner, now: Now) -> Option<Conclusion> {
        if runner.advance(&self.view(now)) {
            return Some(runner.conclude());
        }
        self.search = Some(runner);
        None
    }

    /// Waits a while for slots that have yet to report to this coordinator.
    fn begin_search(&self, node_of: NodeLookup, now: Now) -> Option<Runner> {
        let view = self.view(now);
        let is_awaited = |slot| !view.is_idle(slot) && !self.cluster.all_lost.contains_key(&slot);
        if view.age < RECONNECT && view.planned_slots().into_iter().any(is_awaited) {
            return None;
        }
        let planned = view.planned_slots().into_iter().filter(|slot| view.is_idle(*slot));
        let slots = planned.chain(view.idle_spares(node_of));
        Some(Runner::new(slots.map(|slot| (slot, node_name(slot, node_of))).collect(), &view))
    }
}

/// The record that follows a check.
fn follow(view: &View, conclusion: &Conclusion, node_of: NodeLookup) -> Record {
    let View { config, record, now, .. } = *view;
    let mut next = record.with_conclusion(conclusion);
    let trigger = next.node_check.as_ref().map(|it| it.trigger).unwrap_or_default();
    if trigger == CheckTrigger::RepeatedFault
        && let Some(incident) = &mut next.incident
    {
        incident.verdict.evidence.insert(0, citation(conclusion));
    }
    // A node that fails alone, with no other to compare it to, may only be unable to run the test.
    let may_act = !config.policy.observe && conclusion.nodes > 1;
    let bad = conclusion.bad.iter().filter(|_| may_act);
    let (of_job, of_spares): (Vec<_>, Vec<_>) =
        bad.partition(|it| it.slots.iter().any(|slot| view.is_planned(*slot)));
    for spare in of_spares {
        next.avoid(&spare.node, true, now);
    }
    let Some(first) = of_job.first() else { return next.after_stop() };
    let nodes: Vec<_> = of_job.iter().map(|it| it.node.clone()).collect();
    let is_on_them = |slot: &Slot| nodes.contains(&node_name(*slot, node_of));
    let slots: Vec<_> = (0..config.slots).filter(is_on_them).collect();
    let can_replace = config.recovery.replaces_lost_slots();
    let verdict = Verdict {
        suspect_ranks: view.membership.ranks_of_all(&slots),
        action: Action::Quarantine,
        node: (nodes.len() == 1).then(|| first.node.clone()),
        evidence: vec![citation(conclusion)],
        ..Verdict::new(first.cause, &conclusion.summary)
    };
    match (trigger, &mut next.incident) {
        (CheckTrigger::RepeatedFault, Some(incident)) => {
            incident.verdict.node = verdict.node;
            if !can_replace {
                return next.after_stop();
            }
            // A healthy node can be slow for being far from the job's others, or for being shared.
            // Nobody has asked for this check, so that is not enough to take it from all jobs.
            if of_job.iter().all(|it| it.cause == Cause::Straggler) {
                incident.decision +=
                    &format!(" Moving the job off {}, if another node is free.", nodes.join(", "));
                next.move_slots(&slots, node_of, now);
                return next.after_stop();
            }
            incident.verdict.action = Action::Quarantine;
        }
        _ => next = with_incident(next, verdict, view),
    }
    if can_replace {
        next.blamed_nodes = nodes;
        next.add_moving(&slots);
    }
    next.enter(Phase::Stopping, next.reason)
}

/// For a check that followed no fault. It costs a free restart, so that a pool of bad nodes ends the job.
fn with_incident(record: Record, verdict: Verdict, view: &View) -> Record {
    let facts = FaultFacts {
        cause: verdict.cause,
        called_for: Action::Quarantine,
        has_node: true,
        ..FaultFacts::default()
    };
    let policy = Policy { rules: Vec::new(), ..view.config.policy.clone() };
    let mut chosen = policy.choose(&facts, &record.history, true);
    if !view.config.recovery.replaces_lost_slots() {
        (chosen.action, chosen.reason) = (Action::Fail, Reason::NotRecoverable);
        chosen.decision = "Not starting the job, because a bad machine cannot be replaced.".into();
    }
    let verdict = Verdict { action: chosen.action, ..verdict };
    let next = Record { history: chosen.history, reason: chosen.reason, ..record };
    next.with_new_incident(verdict, &chosen.decision, view.now)
}

fn citation(conclusion: &Conclusion) -> Citation {
    Citation { source: CHECK_SOURCE.into(), detail: conclusion.summary.clone() }
}
