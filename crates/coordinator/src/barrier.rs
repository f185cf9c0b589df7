//! The phase `Starting`: whether the next attempt can begin.

use std::time::Duration;

use rankwarden_protocol::{Cause, Launcher, Slot, Verdict, format_duration, name_slots};

use crate::config::RecoveryMethod;
use crate::machine::Coordinator;
use crate::nodes::NodeLookup;
use crate::record::{Phase, Reason, Record};
use crate::response::{self, ConfirmedFault};
use crate::timing::Now;

const NEVER_STARTED: &str = "no rank has started, so read the pod's log; the launcher needs an image \
                             with glibc 2.28 or later";

/// What the barrier finds.
enum Readiness {
    /// With the record of the attempt that begins, or of the check before it.
    Ready(Box<Record>),
    Waiting,
    /// These slots have nodes, and have not become ready within the start timeout.
    TimedOut(Vec<Slot>),
    /// A slot is lost, and waiting would not bring it back.
    Lost(Verdict),
    /// The job's owner will start no more ranks.
    Ended(Phase, Reason),
}

impl Coordinator {
    /// The slots that the barrier waits for.
    pub fn awaited_slots(&self, now: Now) -> Vec<Slot> {
        (0..self.config.slots).filter(|slot| !self.is_ready(*slot, now)).collect()
    }

    pub(crate) fn pass_barrier(&mut self, node_of: NodeLookup, now: Now) -> Option<Record> {
        let readiness = match self.config.recovery {
            RecoveryMethod::ByOwner(_) => self.readiness_of_pending_ranks(now),
            _ => self.readiness_of_launchers(node_of, now),
        };
        match readiness {
            Readiness::Ready(record) => Some(*record),
            Readiness::Waiting => None,
            Readiness::TimedOut(slots) => self.give_up_on(&slots, node_of, now),
            Readiness::Lost(verdict) => {
                response::respond(&self.view(now), ConfirmedFault::sudden(verdict, now), node_of)
            }
            Readiness::Ended(phase, reason) => {
                (phase != self.record.phase).then(|| self.record.enter(phase, reason))
            }
        }
    }

    /// The record of an attempt that begins now, apart from its members.
    fn begin(&self, now: Now) -> Record {
        let record = &self.record;
        Record {
            started_at: record.started_at.or(Some(now.unix)),
            active_since: record.active_since.or(Some(now.unix)),
            moving: Vec::new(),
            history: record.history.carried_over(),
            ..record.enter(Phase::Running, Reason::AttemptStarted)
        }
    }

    fn readiness_of_pending_ranks(&self, now: Now) -> Readiness {
        match (self.view(now).next_attempt(), self.cluster.owner.success) {
            (Some((attempt, size)), _) => {
                let record =
                    Record { attempt, master: None, world_size: Some(size), ..self.begin(now) };
                Readiness::Ready(record.into())
            }
            (None, Some(true)) => Readiness::Ended(Phase::Succeeded, Reason::Finished),
            (None, Some(false)) => Readiness::Ended(Phase::Failed, Reason::RanksFailed),
            (None, None) if self.config.suspend => {
                Readiness::Ended(Phase::Suspended, Reason::Suspended)
            }
            (None, None) => Readiness::Waiting,
        }
    }

    fn readiness_of_launchers(&mut self, node_of: NodeLookup, now: Now) -> Readiness {
        let (view, replaces) = (self.view(now), self.config.recovery.replaces_lost_slots());
        let is_held_back = view.age < self.backoff();
        // A slot that is merely gone is replaced, and the barrier waits. One that dies as it starts
        // would do so for ever, and so costs a restart, but no sooner than an attempt would.
        if let Some(mut verdict) =
            view.loss().filter(|it| it.cause != Cause::Preempted || !replaces)
        {
            if replaces && is_held_back {
                return Readiness::Waiting;
            }
            if replaces && verdict.cause == Cause::Crashed && self.record.started_at.is_none() {
                verdict.advise(NEVER_STARTED);
            }
            return Readiness::Lost(verdict);
        }
        let awaited = self.awaited_slots(now);
        let members = self.config.size.and_then(|range| self.choose_slots(range, node_of, now));
        if members.is_none() && self.enough_since.is_some() {
            return Readiness::Waiting;
        }
        if members.is_none() && !awaited.is_empty() {
            let is_late =
                now.monotonic.saturating_sub(self.placed_since) >= self.config.timeouts.for_start();
            let gives_up = is_late && replaces && !self.config.policy.observe;
            return if gives_up { Readiness::TimedOut(awaited) } else { Readiness::Waiting };
        }
        if let Some(checking) = self.preflight() {
            return match self.awaits_spares(node_of, now) {
                true => Readiness::Waiting,
                false => Readiness::Ready(Record { members, ..checking }.into()),
            };
        }
        let first = members.as_ref().and_then(|it| it.first()).copied().unwrap_or(0);
        let master = self.slots.get(first).and_then(|report| report.offered_address());
        if master.is_none() || is_held_back {
            return Readiness::Waiting;
        }
        let mut record = Record { master, members, ..self.begin(now) };
        if let Some(members) = &record.members {
            record.moving =
                self.record.moving.iter().copied().filter(|it| !members.contains(it)).collect();
        }
        if record.members.as_ref().map(Vec::len) != self.record.members.as_ref().map(Vec::len) {
            // At another size a rank has other work.
            (record.slow_node, record.slow_ranks) = Default::default();
        }
        Readiness::Ready(record.into())
    }

    /// Whether the slot has reported that it is done with all earlier attempts, and can start this one.
    fn is_ready(&self, slot: Slot, now: Now) -> bool {
        let Some(report) = self.slots.get(slot) else { return false };
        let Launcher { empty, terminating, attempt, .. } = report.launcher;
        let is_idle = empty && !terminating && attempt.saturating_add(1) >= self.record.attempt;
        is_idle
            && report.is_fresh(now.monotonic)
            && !report.is_incompatible()
            && !self.cluster.all_lost.contains_key(&slot)
    }

    /// How long the attempt that follows a restart is held back.
    fn backoff(&self) -> Duration {
        match self.record.reason {
            Reason::Restarting => self.config.policy.backoff.after(&self.record.history),
            _ => Duration::ZERO,
        }
    }

    fn give_up_on(&self, slots: &[Slot], node_of: NodeLookup, now: Now) -> Option<Record> {
        let summary = format!(
            "The job never formed: the pods of {} have nodes, but did not report within {}.",
            name_slots(slots),
            format_duration(self.config.timeouts.for_start())
        );
        let suspect_ranks = self.membership.ranks_of_all(slots);
        let verdict = Verdict { suspect_ranks, ..Verdict::new(Cause::Rendezvous, summary) };
        let mut record =
            response::respond(&self.view(now), ConfirmedFault::sudden(verdict, now), node_of)?;
        record.move_slots(slots, node_of, now);
        Some(record)
    }
}
