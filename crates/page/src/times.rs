//! How long a rank spent in its latest collectives, for finding stragglers.

use std::cell::OnceCell;
use std::collections::BTreeMap;

use rankwarden_protocol::{Op, Waited};

use crate::view::SlotView;

/// Samples for each communicator.
const SAMPLES: usize = 32;
/// They should cover several steps of training. So where collectives come quickly, a sample is the
/// sum of a block of them, which begins at a multiple of its length on every rank.
const COVER_NANOS: u64 = 5_000_000_000;
const BLOCKS: [u64; 3] = [1, 6, 30];

/// A start this long after its issue means that the operation was queued behind others.
const QUEUED_NANOS: u64 = 20_000_000;

/// When each of a rank's operations was issued and when it started. It is read only if needed.
pub struct Starts<'a> {
    slots: &'a [SlotView<'a>],
    in_order: OnceCell<Vec<(u64, Option<u64>)>>,
}

impl<'a> Starts<'a> {
    pub fn of(slots: &'a [SlotView<'a>]) -> Self {
        Self { slots, in_order: OnceCell::new() }
    }

    /// In the order of issue.
    fn in_order(&self) -> &[(u64, Option<u64>)] {
        self.in_order.get_or_init(|| {
            let all = self.slots.iter().flat_map(SlotView::entries).map(|entry| entry.operation());
            let mut starts: Vec<_> = all.map(|op| (op.issued_at, op.started_at)).collect();
            starts.sort_unstable();
            starts
        })
    }

    /// For an end that may have been reported early: the start of the next operation, unless the GPU
    /// may have idled in between.
    fn true_end(&self, issued_at: u64, began: u64) -> Option<u64> {
        let all = self.in_order();
        let (issued, started) = *all.get(all.partition_point(|(at, _)| *at <= issued_at))?;
        started.filter(|started| {
            issued.saturating_sub(began) < QUEUED_NANOS
                || started.saturating_sub(issued) > QUEUED_NANOS
        })
    }
}

pub fn waited(slot: &SlotView, starts: &Starts) -> Vec<Waited> {
    let timed = slot.entries().filter_map(|entry| {
        let op = entry.operation();
        let (began, mut ended) = (op.started_at.unwrap_or(op.issued_at), op.finished_at?);
        if entry.ends_early() {
            ended = starts.true_end(op.issued_at, began)?.max(ended);
        }
        Some((op.signature.op, entry.seq, ended.saturating_sub(began), ended))
    });
    let timed: Vec<_> = timed.filter(|(op, ..)| !op.is_point_to_point()).collect();
    let newest = timed.last().map_or(0, |(.., ended)| *ended);
    let recent =
        timed.iter().filter(|(.., ended)| ended.saturating_add(COVER_NANOS) >= newest).count();
    let block = BLOCKS.into_iter().find(|block| recent <= SAMPLES * *block as usize);
    let block = block.unwrap_or(BLOCKS[BLOCKS.len() - 1]);

    let mut blocks: BTreeMap<(Op, u64), (u64, u64, u64)> = BTreeMap::new();
    for (op, seq, nanos, ended) in timed {
        let (count, sum, last) = blocks.entry((op, seq - seq % block)).or_default();
        (*count, *sum, *last) = (*count + 1, sum.saturating_add(nanos), ended);
    }
    let whole = blocks.into_iter().filter(|(_, (count, ..))| *count == block);
    let mut samples: Vec<_> = whole
        .map(|((op, seq), (_, sum, last))| Waited {
            op,
            seq,
            more: block as u32 - 1,
            micros: sum / 1000,
            at: last / 1000,
        })
        .collect();
    samples.sort_by_key(|sample| sample.at);
    samples.split_off(samples.len().saturating_sub(SAMPLES))
}
