//! The phase `Stopping`: when the ranks are gone, and what follows.

use std::time::Duration;

use rankwarden_protocol::{Slot, format_duration, name_slots, sorted_ranks};

use crate::machine::Coordinator;
use crate::nodes::NodeLookup;
use crate::record::{Phase, Reason, Record};
use crate::timing::Now;
use crate::view::View;

/// An owner's pods are terminated after this long, even if their agents have not saved their evidence.
const SAVE_WITHIN: Duration = Duration::from_secs(10);

impl Coordinator {
    /// Whether the pods of a job that is restarted by its owner are to be terminated now.
    pub fn may_end_pods(&self, now: Now) -> bool {
        let view = self.view(now);
        self.record.phase == Phase::Stopping
            && self.record.blamed_nodes.is_empty()
            && (view.age > SAVE_WITHIN || !view.is_any_saving())
    }

    pub(crate) fn finish_stopping(&self, node_of: NodeLookup, now: Now) -> Option<Record> {
        let (view, reason, recovery) = (self.view(now), self.record.reason, self.config.recovery);
        let unstopped = unstopped_slots(&view);
        // A pod that is about to be deleted must not take its evidence with it.
        let is_done = unstopped.is_empty() && (recovery.is_by_owner() || !view.is_any_saving());
        let timeout = self.config.preemption_grace + self.config.timeouts.for_stop();
        let waited = now.monotonic.saturating_sub(self.phase_since.max(self.checkpoint_awaited_at));
        // The taint comes before the move, or the new pod could land on the same node.
        if !self.record.blamed_nodes.is_empty() || !is_done && waited <= timeout {
            return None;
        }
        let mut next = match reason {
            _ if recovery.is_by_owner() => return Some(self.record.enter(Phase::Starting, reason)),
            Reason::Restarting if !unstopped.is_empty() && !recovery.replaces_lost_slots() => {
                self.record.enter(Phase::Failed, Reason::NotRecoverable)
            }
            Reason::Restarting | Reason::RestartRequested if self.record.is_check_pending() => {
                self.record.enter(Phase::Checking, reason)
            }
            Reason::Restarting | Reason::RestartRequested | Reason::Resizing => {
                self.record.after_stop()
            }
            Reason::Suspended => self.record.enter(Phase::Suspended, reason),
            Reason::HungInShutdown => self.record.enter(Phase::Succeeded, reason),
            _ => self.record.enter(Phase::Failed, reason),
        };
        if matches!(next.phase, Phase::Starting | Phase::Checking) && !unstopped.is_empty() {
            next.move_slots(&unstopped, node_of, now);
            if let (Reason::Restarting, Some(incident)) = (reason, &mut next.incident) {
                let (slots, timeout) = (name_slots(&unstopped), format_duration(timeout));
                incident.decision += &format!(
                    " Replacing the pods of {slots}, which did not confirm within {timeout} \
                     that their ranks are gone."
                );
            }
        }
        Some(next)
    }
}

/// The slots that may still hold or start a process of the attempt, and can still be asked.
fn unstopped_slots(view: &View) -> Vec<Slot> {
    if view.config.recovery.is_by_owner() {
        let old = view.cluster.pods.iter().filter(|(_, pod)| pod.blocks_restart);
        return old.map(|(slot, _)| *slot).collect();
    }
    let has_stopped = |slot| {
        let launcher = view.slots.get(slot).map(|report| report.launcher);
        launcher.is_some_and(|it| it.empty && (it.attempt >= view.record.attempt || it.terminating))
            || view.is_gone(slot)
            || view.is_silent(slot)
    };
    // No slot holds a process of an attempt that never began.
    let has_begun = view.record.master.is_some();
    sorted_ranks(view.planned_slots().into_iter().filter(|slot| has_begun && !has_stopped(*slot)))
}
