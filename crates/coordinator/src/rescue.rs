//! Whose training state may be carried into the next attempt, and what has come of that.

use rankwarden_protocol::{Cause, Order, Rescue, RescueOrder, StopKind, Verdict, sorted_ranks};

use crate::record::{Phase, Reason, Record};
use crate::view::View;

impl Record {
    /// What goes with an `order`. `None` unless that stops an attempt which another follows.
    pub(crate) fn rescue_order(&self, order: &Order) -> Option<RescueOrder> {
        let Order::Stop { attempt, how, .. } = *order else { return None };
        let is_between_attempts =
            matches!(self.phase, Phase::Stopping | Phase::Checking | Phase::Starting);
        let is_restart =
            matches!(self.reason, Reason::Restarting | Reason::RestartRequested | Reason::Resizing);
        if !is_between_attempts || !is_restart {
            return None;
        }
        let mut rescue =
            RescueOrder { attempt, is_planned: how == StopKind::Planned, ..RescueOrder::default() };
        if let Some(incident) = self.incident.as_ref().filter(|it| it.attempt == attempt) {
            distrust(&incident.verdict, &mut rescue);
        }
        Some(rescue)
    }

    /// Whether the current attempt began with a rescued state.
    pub(crate) fn is_restored(&self) -> bool {
        self.rescue.as_ref().is_some_and(|it| it.attempt == self.attempt && it.is_restored())
    }
}

fn distrust(verdict: &Verdict, order: &mut RescueOrder) {
    let Verdict { cause, culprit_ranks, suspect_ranks, .. } = verdict;
    match cause {
        Cause::Nan => order.refusal = Some("a rank had NaN in its data".into()),
        Cause::Mismatch => order.refusal = Some("the ranks disagreed on a collective".into()),
        Cause::GpuFault if culprit_ranks.is_empty() && suspect_ranks.is_empty() => {
            order.refusal = Some("a GPU has failed, and it is not known which".into());
        }
        Cause::GpuFault | Cause::CudaError | Cause::GpuStuck => {
            order.distrusted_ranks =
                sorted_ranks(culprit_ranks.iter().chain(suspect_ranks).copied());
        }
        _ => {}
    }
}

/// Whether the current attempt was ended because its restored state proved unfit.
pub(crate) fn is_discarded(view: &View) -> bool {
    let mut slots = view.slots.of_attempt(view.record.attempt);
    slots.any(|(_, it)| it.rescue.as_ref().is_some_and(|it| it.is_discarded))
}

/// The record that stores where the attempt has resumed, once a slot has said so.
pub(crate) fn note_outcome(view: &View) -> Option<Record> {
    let record = view.record;
    if record.rescue.as_ref().is_some_and(|it| it.attempt == record.attempt) {
        return None;
    }
    let outcome = view.slots.of_attempt(record.attempt).find_map(|(_, it)| it.rescue.clone())?;
    let rescue = Rescue { attempt: record.attempt, is_discarded: false, ..outcome };
    let mut next = Record { rescue: Some(rescue.clone()), ..record.clone() };
    let has_led_here = |attempt| attempt + 1 == record.attempt;
    if let Some(incident) = next.incident.as_mut().filter(|it| has_led_here(it.attempt)) {
        incident.rescue = Some(rescue);
    }
    Some(next)
}
