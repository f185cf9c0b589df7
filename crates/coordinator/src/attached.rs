//! Follows ranks that the pods' own command starts, in a job that is restarted by its owner.
//!
//! That command may start its ranks again at any time, and ranks of two starts must never be diagnosed
//! together. So later ranks are pending until no rank of the attempt is left, and the next one begins.

use rankwarden_protocol::{RankEvidence, Slot};

use crate::cluster::{Lifecycle, OwnerIntent, PodSummary};
use crate::membership::is_plausible;
use crate::slots::SlotReport;
use crate::view::View;

/// Whether more pods may join the running attempt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Admission {
    /// Something has gone wrong, so pending ranks may be the successors of its ranks.
    #[default]
    Closed,
    Open,
}

/// Replaces the evidence of the ranks that have vanished by what the pod's status says about them.
pub fn note_vanished(report: &mut SlotReport, pod: &PodSummary) {
    let Some(discovered) = &mut report.discovered else { return };
    if pod.lifecycle == Lifecycle::Ended && !report.launcher.empty {
        // Its agent has ended too, and will not report them.
        let running = report.ranks.extract_if(.., |it| it.process.exit().is_none());
        discovered.vanished.extend(running.map(|it| it.rank));
    }
    report.ranks.retain(|it| !discovered.vanished.contains(&it.rank));
    if let Some(evidence) = pod.vanished_evidence.as_deref() {
        let of = |rank: &u32| RankEvidence { rank: *rank, ..evidence.clone() };
        report.ranks.extend(discovered.vanished.iter().map(of));
    }
}

impl View<'_> {
    /// The latest attempt that has begun; 0 for none.
    fn begun_attempt(&self) -> u32 {
        self.record.world_size.map_or(0, |_| self.record.attempt)
    }

    pub fn has_joined(&self, slot: Slot) -> bool {
        self.record.world_size.is_some() && self.report(slot).is_some()
    }

    /// The reports of the pods that nobody has asked to end.
    fn live_reports(&self) -> impl Iterator<Item = (Slot, &SlotReport)> {
        self.slots.iter().filter(|(slot, _)| self.is_live(*slot))
    }

    fn is_live(&self, slot: Slot) -> bool {
        self.cluster.pods.get(&slot).is_some_and(|pod| pod.lifecycle == Lifecycle::Live)
    }

    fn pending_size(&self, report: &SlotReport) -> Option<u32> {
        report.discovered.as_ref()?.pending.filter(|it| is_plausible(*it, self.cluster.pods.len()))
    }

    /// The attempt that could begin now, and its world size.
    pub fn next_attempt(&self) -> Option<(u32, u32)> {
        let begun = self.begun_attempt();
        let offer = |(_, report): (Slot, &SlotReport)| {
            let (launcher, size) = (report.launcher, report.discovered.as_ref()?.world_size);
            // Such ranks have outlived their restart, or a WatchedJob that was deleted.
            if launcher.attempt >= begun && !launcher.empty {
                return is_plausible(size, self.cluster.pods.len())
                    .then_some((launcher.attempt, size));
            }
            Some((begun.max(launcher.attempt).saturating_add(1), self.pending_size(report)?))
        };
        self.live_reports().filter(|(_, it)| !it.is_incompatible()).filter_map(offer).max()
    }

    /// Whether the slot has pending ranks that the attempt has room for.
    pub fn fits_in(&self, slot: Slot) -> bool {
        let size = self.slots.get(slot).and_then(|report| self.pending_size(report));
        size == Some(self.membership.world_size())
            && !self.membership.is_complete()
            && !self.has_joined(slot)
            && self.is_live(slot)
    }

    /// The world sizes of the running ranks that the attempt has no room for.
    pub fn other_world_sizes(&self) -> impl Iterator<Item = u32> {
        let others = self.live_reports().filter(|(slot, report)| {
            runs_pending(report) && !self.has_joined(*slot) && !self.fits_in(*slot)
        });
        others.filter_map(|(_, report)| self.pending_size(report))
    }

    /// Whether every pod that has joined still runs its ranks, and has started no others.
    pub fn is_intact(&self) -> bool {
        let mut joined = self.slots.of_attempt(self.record.attempt);
        self.cluster.lost.is_empty()
            && joined
                .all(|(_, report)| !report.launcher.empty && self.pending_size(report).is_none())
    }

    /// Whether the picture is incomplete. What one pod reports may be long over, which only the
    /// others or the owner can show. `may_reconnect` says that this coordinator is new.
    pub fn lacks_information(&self, may_reconnect: bool) -> bool {
        let is_unreported = |(slot, pod): (&Slot, &PodSummary)| {
            pod.has_running_agent && self.slots.get(*slot).is_none()
        };
        self.cluster.owner.intent == OwnerIntent::Unknown
            || may_reconnect && self.cluster.pods.iter().any(is_unreported)
    }

    /// Whether no process of the attempt is left, and none is about to join it.
    pub fn are_ranks_gone(&self, admission: Admission) -> bool {
        self.cluster.pods.iter().all(|(slot, pod)| match self.slots.get(*slot) {
            _ if matches!(pod.lifecycle, Lifecycle::Ended | Lifecycle::Abandoned) => true,
            None => !pod.has_running_agent,
            Some(report) if self.has_joined(*slot) => report.launcher.empty,
            Some(_) => admission == Admission::Closed || !self.fits_in(*slot),
        })
    }

    /// Whether the command has started the ranks again by itself.
    pub fn has_restarted(&self) -> bool {
        self.are_ranks_gone(Admission::Closed)
            && self.live_reports().any(|(_, it)| runs_pending(it))
    }
}

fn runs_pending(report: &SlotReport) -> bool {
    report.discovered.as_ref().is_some_and(|it| it.pending_run)
}
