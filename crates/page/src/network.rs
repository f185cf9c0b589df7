//! Records network transfers: which operation's data is on its way to or from which peer.
//!
//! A transfer moves in steps, of which at most [`STEPS`] are under way, and which finish in order.
//! One thread at a time writes a communicator's transfers.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use rankwarden_protocol::{Route, Stage};

use crate::layout::{self, CommSlot, STEPS, TRANSFERS, TransferRecord};
use crate::writer::{find_place, now};
use crate::{Page, Token};

/// If this many places in a row are taken, the transfer goes unrecorded. NCCL begins those of queued
/// operations early, and they must not displace the one that is stuck.
const PROBES: u64 = 16;
/// A transfer's token holds its number and a step.
const NUMBERS: u64 = (1 << Token::INDEX_BITS) / STEPS;

impl Page {
    /// Records that `op` begins a transfer at step `from` of `steps`; 0 if those are not known.
    #[inline]
    pub fn begin_transfer(&self, op: Token, route: Route, from: u32, steps: u32) -> Option<Token> {
        self.begin(op, route, [from, steps], 0)
    }

    /// Records that this process begins to relay a send of the communicator's rank `origin`.
    /// `their_op` is the operation's token on that rank's page.
    #[inline]
    pub fn begin_relay(
        &self,
        comm: Token,
        (origin, their_op): (u32, Token),
        route: Route,
        steps: u32,
    ) -> Option<Token> {
        self.begin(comm.with_index(their_op.index()), route, [0, steps], u64::from(origin) + 1)
    }

    #[inline]
    fn begin(&self, op: Token, route: Route, steps: [u32; 2], relayed_for: u64) -> Option<Token> {
        let (slot, [from, steps]) = (self.slot(op)?, steps);
        let first = slot.head.transfers_begun.load(Relaxed);
        let find = |is_free: &dyn Fn(&TransferRecord) -> bool| {
            (first..first + PROBES).find(|number| is_free(place(slot, *number)))
        };
        // If a later collective has finished, the transfer's end was lost.
        let is_stale = |old: &TransferRecord| {
            old.operation.load(Relaxed) < slot.head.finished_upto.load(Relaxed)
        };
        let number = find(&|old| old.tag.load(Relaxed) == 0).or_else(|| find(&is_stale));
        slot.head
            .transfers_begun
            .store(number.map_or(first + PROBES, |number| number + 1), Relaxed);
        let number = number? % NUMBERS;
        let transfer = place(slot, number);
        transfer.tag.store(0, Relaxed);
        fence(Release);
        transfer.operation.store(op.number(), Relaxed);
        transfer.route.store(layout::pack_route(route), Relaxed);
        transfer.steps.store(steps.into(), Relaxed);
        transfer.finished.store(from.into(), Relaxed);
        transfer.stages.store(0, Relaxed);
        transfer.relayed_for.store(relayed_for, Relaxed);
        transfer.moved_at.store(now(), Relaxed);
        transfer.tag.store(number + 1, Release);
        Some(op.with_index(number * STEPS))
    }

    /// Records what a step waits for now, and returns whether that has changed.
    #[inline]
    pub fn enter_stage(&self, step: Token, stage: Stage) -> bool {
        self.transfer(step).is_some_and(|(_, transfer)| set_stage(transfer, step, stage))
    }

    /// Counts bytes that a step has moved.
    #[inline]
    pub fn add_bytes(&self, step: Token, bytes: u64) {
        let Some((slot, transfer)) = self.transfer(step) else { return };
        let route = layout::unpack_route(transfer.route.load(Relaxed));
        if transfer.relayed_for.load(Relaxed) == 0
            && let Some(traffic) = find_place(&slot.traffic, route.peer, |place| &place.key)
        {
            add(if route.sending { &traffic.sent } else { &traffic.received }, bytes);
        }
    }

    /// Records that a step has finished.
    #[inline]
    pub fn finish_step(&self, step: Token) {
        if let Some((_, transfer)) = self.transfer(step) {
            set_stage(transfer, step, Stage::Start);
            add(&transfer.finished, 1);
            transfer.moved_at.store(now(), Relaxed);
        }
    }

    /// Records that the transfer has finished.
    #[inline]
    pub fn end_transfer(&self, transfer: Token) {
        if let Some((_, transfer)) = self.transfer(transfer) {
            transfer.tag.store(0, Release);
        }
    }

    /// A step's operation number, peer and own number.
    pub fn locate_step(&self, step: Token) -> Option<(u64, u32, u32)> {
        let (_, transfer) = self.transfer(step)?;
        let oldest = transfer.finished.load(Relaxed);
        let number = oldest + step.index().wrapping_sub(oldest) % STEPS;
        let peer = layout::unpack_route(transfer.route.load(Relaxed)).peer;
        Some((transfer.operation.load(Relaxed), peer, number as u32))
    }

    #[inline]
    fn transfer(&self, token: Token) -> Option<(&CommSlot, &TransferRecord)> {
        let (slot, number) = (self.slot(token)?, token.index() / STEPS);
        let transfer = place(slot, number);
        (transfer.tag.load(Acquire) == number + 1).then_some((slot, transfer))
    }
}

impl Token {
    /// Names one step of this transfer.
    #[inline]
    pub fn step(self, step: u32) -> Self {
        self.with_index(self.index() / STEPS * STEPS + u64::from(step) % STEPS)
    }
}

#[inline]
fn place(slot: &CommSlot, number: u64) -> &TransferRecord {
    &slot.transfers[number as usize % TRANSFERS]
}

#[inline]
fn set_stage(transfer: &TransferRecord, step: Token, stage: Stage) -> bool {
    let mut stages = transfer.stages.load(Relaxed).to_le_bytes();
    let before = std::mem::replace(&mut stages[(step.index() % STEPS) as usize], stage as u8);
    transfer.stages.store(u64::from_le_bytes(stages), Relaxed);
    before != stage as u8
}

/// Cheaper than an atomic addition, which a single writer does not need.
#[inline]
fn add(counter: &AtomicU64, amount: u64) {
    counter.store(counter.load(Relaxed).wrapping_add(amount), Relaxed);
}
