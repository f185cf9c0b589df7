//! A job that can run on some of its slots: which ones an attempt gets, and when it grows.

use std::collections::BTreeSet;
use std::time::Duration;

use rankwarden_protocol::Slot;

use crate::machine::Coordinator;
use crate::nodes::NodeLookup;
use crate::record::{Phase, Reason, Record};
use crate::timing::{Now, ROUND_TRIP};

/// How many slots an attempt may have: `min`, `min + step` and so on, up to `max`. Further slots are spares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SizeRange {
    /// At least 1.
    pub min: u32,
    /// At least `min`.
    pub max: u32,
    /// At least 1.
    pub step: u32,
    /// How long the barrier waits for more slots, once it has `min`.
    pub shrink_after: Duration,
    /// How long further slots must be ready, before the job is restarted to take them in.
    pub grow_after: Duration,
}

impl SizeRange {
    /// The largest size that so many slots allow.
    fn fit(&self, available: usize) -> Option<usize> {
        let (min, step) = (self.min as usize, self.step as usize);
        let above = available.min(self.max as usize).checked_sub(min)?;
        Some(min + above / step * step)
    }
}

impl Coordinator {
    /// The slots of the next attempt in the order of their ranks, unless the barrier must wait for more.
    pub(crate) fn choose_slots(
        &mut self,
        range: SizeRange,
        node_of: NodeLookup,
        now: Now,
    ) -> Option<Vec<Slot>> {
        let (view, record) = (self.view(now), &self.record);
        let previous = record.members.clone().unwrap_or_default();
        let was_member = BTreeSet::from_iter(previous.iter().copied());
        let awaited = self.awaited_slots(now);
        let mut ready: Vec<_> =
            (0..self.config.slots).filter(|slot| awaited.binary_search(slot).is_err()).collect();
        let is_staying = |slot| was_member.contains(&slot) && !record.moving.contains(&slot);
        let is_unwanted = |slot| !is_staying(slot) && view.avoids(slot, node_of);
        ready.sort_by_cached_key(|slot| {
            (is_unwanted(*slot), record.moving.contains(slot), !was_member.contains(slot))
        });
        let wanted = ready.iter().filter(|slot| !is_unwanted(**slot)).count();
        let size = range.fit(wanted.max(ready.len().min(range.min as usize)));
        let is_any_near = awaited.iter().any(|slot| {
            let reports = view.slots.get(*slot).is_some_and(|it| it.is_fresh(now.monotonic));
            (reports || was_member.contains(slot)) && !self.cluster.all_lost.contains_key(slot)
        });
        // A job that has shrunk does not wait for its missing slots again at every restart.
        let is_as_before = |size| !previous.is_empty() && size >= previous.len() && !is_any_near;
        let is_settled = view.age >= ROUND_TRIP || record.reason != Reason::Resizing;
        let since = size.map(|_| self.enough_since.unwrap_or(now.monotonic));
        self.enough_since = since;
        let size = size.filter(|size| {
            *size == range.max as usize
                || is_as_before(*size) && is_settled
                || since.is_some_and(|at| now.monotonic.saturating_sub(at) >= range.shrink_after)
        })?;
        ready.truncate(size);
        Some(in_rank_order(ready, &previous))
    }

    /// The record that restarts the job on more slots, once those have been ready for long enough.
    pub(crate) fn grow(&mut self, node_of: NodeLookup, now: Now) -> Option<Record> {
        let (range, size) = (self.config.size?, self.record.members.as_ref()?.len());
        let spares = self.view(now).idle_spares(node_of);
        // The process of a test can be stuck, and the barrier would not take that slot.
        let is_empty = |slot: &Slot| self.slots.get(*slot).is_some_and(|it| it.launcher.empty);
        let more = spares.into_iter().filter(is_empty).count();
        let can_grow = range.fit(size + more).is_some_and(|larger| larger > size);
        let since = &mut self.attempt.can_grow_since;
        *since = can_grow.then(|| since.unwrap_or(now.monotonic));
        // The new slots may be in their test.
        let is_due = now.monotonic.saturating_sub((*since)?) >= range.grow_after;
        (is_due && self.search.is_none())
            .then(|| self.record.enter(Phase::Stopping, Reason::Resizing))
    }
}

/// At the same size, slots that stay keep their ranks.
fn in_rank_order(mut chosen: Vec<Slot>, previous: &[Slot]) -> Vec<Slot> {
    chosen.sort_unstable();
    if chosen.len() != previous.len() {
        return chosen;
    }
    let was_member = BTreeSet::from_iter(previous);
    let mut new = chosen.iter().filter(|slot| !was_member.contains(slot));
    let stays = |slot: &&Slot| chosen.binary_search(slot).is_ok();
    previous
        .iter()
        .filter_map(|slot| Some(slot).filter(stays).or_else(|| new.next()))
        .copied()
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_go_in_steps_from_the_minimum() {
        let (shrink_after, grow_after) = Default::default();
        let range = SizeRange { min: 4, max: 12, step: 4, shrink_after, grow_after };
        let sizes = [3, 4, 7, 8, 11, 12, 20].map(|available| range.fit(available).unwrap_or(0));
        assert_eq!(sizes, [0, 4, 4, 8, 8, 12, 12]);
    }

    #[test]
    fn a_spare_takes_the_ranks_of_the_slot_that_it_replaces() {
        assert_eq!(in_rank_order(vec![3, 2, 0], &[0, 1, 2]), [0, 3, 2]);
        assert_eq!(in_rank_order(vec![3, 2], &[0, 3, 2]), [2, 3]);
    }
}
