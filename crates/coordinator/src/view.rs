//! A job at one moment, and the questions that every phase asks of it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use rankwarden_protocol::{
    Action, BundleId, Cause, Exit, Rank, RankEvidence, Slot, Verdict, name_ranks, name_slots,
};

use crate::cluster::{ClusterState, Fate, Loss};
use crate::config::Config;
use crate::membership::Membership;
use crate::nodes::NodeLookup;
use crate::record::{Phase, Record};
use crate::slots::{SlotReport, Slots};
use crate::timing::Now;

#[derive(Clone, Copy)]
pub struct View<'a> {
    pub config: &'a Config,
    pub record: &'a Record,
    pub slots: &'a Slots,
    /// The reports of the pods that have no slot.
    pub spares: &'a Slots,
    pub cluster: &'a ClusterState,
    pub membership: &'a Membership,
    /// How long this coordinator has seen the job in its present phase.
    pub age: Duration,
    pub now: Now,
}

impl<'a> View<'a> {
    /// The evidence of the attempt's members, by rank.
    pub fn evidence(&self) -> Vec<&'a RankEvidence> {
        let reports = self.slots.of_attempt(self.record.attempt);
        let members = reports.filter(|(slot, _)| !self.membership.outsiders.contains(slot));
        let mut ranks: Vec<_> =
            members.flat_map(|(_, it)| it.evidence(self.now.monotonic)).collect();
        ranks.sort_unstable_by_key(|it| it.rank);
        ranks
    }

    /// The slots with a launcher or, where there is none, with ranks.
    pub fn all_slots(&self) -> Vec<Slot> {
        if self.config.recovery.is_by_owner() {
            self.membership.members().collect()
        } else {
            self.planned_slots()
        }
    }

    /// The slots whose launchers start the attempt's ranks, in the order of those.
    pub fn planned_slots(&self) -> Vec<Slot> {
        self.record.members.clone().unwrap_or_else(|| (0..self.config.slots).collect())
    }

    pub fn planned_count(&self) -> u32 {
        self.record.members.as_ref().map_or(self.config.slots, |members| members.len() as u32)
    }

    /// The slot's place among the planned slots.
    pub fn position(&self, slot: Slot) -> Option<u32> {
        match &self.record.members {
            Some(members) => members.iter().position(|it| *it == slot).map(|at| at as u32),
            None => (slot < self.config.slots).then_some(slot),
        }
    }

    pub fn is_planned(&self, slot: Slot) -> bool {
        self.position(slot).is_some()
    }

    /// Whether the slot has a launcher, but no part in the attempt. At the barrier that is still open.
    pub fn is_left_out(&self, slot: Slot) -> bool {
        self.record.phase != Phase::Starting && self.record.leaves_out(slot)
    }

    /// The ranks that the slot's launcher starts.
    pub fn planned_ranks(&self, slot: Slot) -> Option<Range<Rank>> {
        let size = self.config.ranks_per_slot;
        self.position(slot).map(|at| at * size..(at + 1) * size)
    }

    pub fn planned_world_size(&self) -> u32 {
        self.planned_count() * self.config.ranks_per_slot
    }

    /// The latest report of a slot or a spare, of whatever attempt.
    pub fn any_report(&self, slot: Slot) -> Option<&'a SlotReport> {
        self.slots.get(slot).or_else(|| self.spares.get(slot))
    }

    /// Whether the slot or spare reports, runs no ranks, and could start some. It may be in a test.
    pub fn is_idle(&self, slot: Slot) -> bool {
        let is_idle = |report: &SlotReport| {
            report.is_fresh(self.now.monotonic)
                && report.launcher.free_port.is_some()
                && !report.launcher.terminating
                && !report.is_incompatible()
        };
        self.any_report(slot).is_some_and(is_idle) && !self.cluster.all_lost.contains_key(&slot)
    }

    /// Whether the slot is on a node that the job must keep off.
    pub fn avoids(&self, slot: Slot, node_of: NodeLookup) -> bool {
        let mut avoided = self.record.required_avoided(self.now.unix);
        avoided.any(|it| node_of(slot).is_some_and(|info| info.node == it.node))
    }

    /// The attempt's slots whose launcher got a signal to terminate.
    fn terminating(&self) -> impl Iterator<Item = Slot> {
        self.slots.terminating().filter(|slot| !self.is_left_out(*slot))
    }

    /// The slot's report, if that is of the current attempt.
    pub fn report(&self, slot: Slot) -> Option<&'a SlotReport> {
        self.slots.get(slot).filter(|report| report.launcher.attempt == self.record.attempt)
    }

    /// Whether the slot has reported all its ranks, each with an exit that passes `test`.
    pub fn has_exited(&self, slot: Slot, test: impl Fn(Exit) -> bool) -> bool {
        let Some(report) = self.report(slot) else { return false };
        let least = if report.claim.is_some() { 1 } else { self.config.ranks_per_slot as usize };
        report.ranks.len() >= least
            && !report.may_recover()
            && report.ranks.iter().all(|rank| rank.process.exit().is_some_and(&test))
    }

    /// Whether the attempt's work is done.
    pub fn has_finished(&self) -> bool {
        let has_succeeded = |slot| self.has_exited(slot, |exit| exit == Exit::SUCCESS);
        // Without launchers, only the world size tells that no pod is missing.
        let is_whole = || {
            !self.config.recovery.is_by_owner()
                || self.evidence().len() == self.membership.world_size() as usize
        };
        // A rank that exits with 0 because it got a signal has not finished its work.
        self.all_slots().into_iter().all(has_succeeded)
            && self.terminating().next().is_none()
            && is_whole()
    }

    /// Whether a slot's command may yet deal with a failure of its ranks.
    pub fn may_command_recover(&self) -> bool {
        let mut reports = self.slots.of_attempt(self.record.attempt);
        !self.config.recovery.is_by_owner()
            && reports.any(|(_, it)| it.may_recover() && it.is_fresh(self.now.monotonic))
    }

    pub fn has_incompatible_agent(&self) -> bool {
        self.slots.iter().any(|(slot, report)| report.is_incompatible() && !self.is_left_out(slot))
    }

    /// Whether a slot has yet to report to this coordinator, though nothing is known against it.
    pub fn is_any_unreported(&self) -> bool {
        let is_unreported =
            |slot| self.slots.get(slot).is_none() && !self.cluster.lost.contains_key(&slot);
        self.planned_slots().into_iter().any(is_unreported)
            || self.config.recovery.is_by_owner() && !self.membership.is_complete()
    }

    /// Whether the slot's node and its agent are both silent.
    pub fn is_silent(&self, slot: Slot) -> bool {
        self.cluster.lost.get(&slot).is_some_and(|loss| !loss.is_certain())
            && self.slots.get(slot).is_none_or(|report| !report.is_fresh(self.now.monotonic))
    }

    pub fn is_gone(&self, slot: Slot) -> bool {
        self.cluster.lost.get(&slot).is_some_and(|loss| loss.fate == Fate::Gone)
    }

    /// Whether an agent that still reports has yet to save its evidence of the latest incident.
    pub fn is_any_saving(&self) -> bool {
        let Some(incident) = &self.record.incident else { return false };
        self.slots.of_attempt(incident.attempt).any(|(slot, report)| {
            let can_save = report.is_fresh(self.now.monotonic) && !report.is_incompatible();
            let has_evidence = !self.is_gone(slot) && !self.is_left_out(slot);
            can_save && report.saved < BundleId::of(incident) && has_evidence
        })
    }

    /// The verdict on the slots that are certainly lost or got a signal to terminate, if any.
    pub fn loss(&self) -> Option<Verdict> {
        let mut losses = self.cluster.lost.clone();
        losses.retain(|_, loss| loss.is_certain());
        for slot in self.terminating() {
            losses.entry(slot).or_insert(Loss {
                cause: Cause::Preempted,
                detail: "the launcher got a termination signal".into(),
                node: None,
                fate: Fate::Leaving,
                exit_code: None,
                evicted_by: None,
            });
        }
        self.verdict_on(&losses)
    }

    /// The verdict on the slots that are [silent](Self::is_silent), if any.
    pub fn silence(&self) -> Option<Verdict> {
        let mut losses = self.cluster.lost.clone();
        losses.retain(|slot, _| self.is_silent(*slot));
        self.verdict_on(&losses)
    }

    /// The ranks that the attempt loses with a slot. An agent without a launcher outlives its
    /// ranks, so the ranks whose exits it has seen are diagnosed from those.
    pub fn lost_ranks(&self, slot: Slot, loss: &Loss) -> Vec<Rank> {
        let mut ranks = self.membership.ranks_of(slot).to_vec();
        if self.config.recovery.is_by_owner()
            && let Some(SlotReport { ranks: evidence, discovered: Some(discovered), .. }) =
                self.report(slot)
        {
            let runs =
                |rank| evidence.iter().any(|it| it.rank == rank && it.process.exit().is_none());
            ranks.retain(|rank| {
                discovered.vanished.contains(rank) || loss.cause == Cause::Preempted && runs(*rank)
            });
        }
        ranks
    }

    /// Such as "slot 2". The slots of pods that we did not create mean nothing to a user.
    pub fn name_slots(&self, slots: &[Slot]) -> String {
        if self.config.recovery.is_by_owner() {
            name_ranks(&self.membership.ranks_of_all(slots))
        } else {
            name_slots(slots)
        }
    }

    fn verdict_on(&self, losses: &BTreeMap<Slot, Loss>) -> Option<Verdict> {
        let first = losses.values().min_by_key(|loss| loss.cause == Cause::Preempted)?;
        let alike = || losses.iter().filter(|(_, loss)| loss.cause == first.cause);
        let mut ranks: Vec<_> =
            alike().flat_map(|(slot, loss)| self.lost_ranks(*slot, loss)).collect();
        ranks.sort_unstable();
        let lost = if ranks.is_empty() {
            self.name_slots(&alike().map(|(slot, _)| *slot).collect::<Vec<_>>())
        } else {
            name_ranks(&ranks)
        };
        let mut verdict =
            Verdict::new(first.cause, format!("The job lost {lost}: {}.", first.detail));
        for (slot, loss) in alike().take(4) {
            verdict.cite(self.name_slots(&[*slot]), &loss.detail);
        }
        verdict.node =
            first.node.clone().filter(|_| alike().all(|(_, loss)| loss.node == first.node));
        // A container runs out of the host's memory, not the GPU's, and a restart may cure that.
        Some(Verdict { culprit_ranks: ranks, action: Action::Restart, ..verdict })
    }
}
