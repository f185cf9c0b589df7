//! Chooses an attempt's [`Membership`] from the plan and the reports.

use std::collections::BTreeMap;

use rankwarden_diagnosis::{Urgency, diagnose};
use rankwarden_protocol::Slot;

use crate::membership::{Membership, is_plausible};
use crate::slots::SlotReport;
use crate::view::View;

/// With launchers, the members are the planned slots until any slot has discovered ranks, and then
/// the slots that claim the largest world. Without, the world size was fixed at the barrier.
pub fn choose(view: &View) -> Membership {
    let View { config, record, slots, .. } = *view;
    let reports = slots.of_attempt(record.attempt).filter(|(slot, _)| !view.is_left_out(*slot));
    let claims: BTreeMap<_, _> = reports.map(|(slot, it)| (slot, it.claim.as_ref())).collect();
    if config.recovery.is_by_owner() {
        return Membership::from_claims(record.world_size.unwrap_or(0), &claims);
    }
    let sizes = claims.values().flatten().map(|claim| claim.world_size);
    if let Some(largest) = sizes.filter(|it| is_plausible(*it, config.slots as usize)).max() {
        return Membership::from_claims(largest, &claims);
    }
    let follows_plan = |slot: &Slot| claims.get(slot).is_none_or(Option::is_none);
    let planned = view.planned_slots().into_iter().filter(follows_plan);
    let planned = planned.filter_map(|slot| Some((slot, view.planned_ranks(slot)?.collect())));
    Membership::new(view.planned_world_size(), planned, claims.keys().copied())
}

/// The membership of one outsider alone, if a rank of it has failed and no member is at fault.
/// `was_waiting` says that members have lately waited for a culprit, which may explain their deaths.
pub fn failed_outsider(view: &View, was_waiting: bool) -> Option<Membership> {
    if view.config.recovery.is_by_owner() || view.may_command_recover() {
        return None;
    }
    let mut outsiders = view.membership.outsiders.iter();
    let (alone, is_named) = outsiders.find_map(|slot| {
        let alone = alone(view, *slot, view.report(*slot).filter(|it| it.has_failed_rank())?);
        let is_named = names_culprit(&View { membership: &alone, ..*view })?;
        Some((alone, is_named))
    })?;
    let members_are_at_fault =
        names_culprit(view).is_some_and(|named| named || was_waiting || !is_named);
    (!members_are_at_fault).then_some(alone)
}

fn alone(view: &View, slot: Slot, report: &SlotReport) -> Membership {
    let (world_size, ranks) = match &report.claim {
        Some(claim) => (claim.world_size, claim.ranks()),
        None => (view.planned_world_size(), report.ranks.iter().map(|it| it.rank).collect()),
    };
    let reporting = view.slots.of_attempt(view.record.attempt).map(|(slot, _)| slot);
    Membership::new(world_size, [(slot, ranks)], reporting)
}

/// `None` unless the members' evidence shows that the attempt is lost.
fn names_culprit(view: &View) -> Option<bool> {
    let finding = diagnose(view.membership.world_size(), view.evidence());
    matches!(finding.urgency, Urgency::Fatal { .. })
        .then(|| !finding.verdict.culprit_ranks.is_empty())
}
