//! How long a rank spent in its latest collectives, for finding stragglers.

use std::collections::BTreeMap;

use rankwarden_protocol::{Op, Waited};

use crate::layout::{RING, Slot};
use crate::reader::{ends_early, kept, load};
use crate::trace::read_operation;

/// Samples for each communicator.
const SAMPLES: usize = 32;
/// They should cover several steps of training. So where collectives come quickly, a sample is the
/// sum of a block of them, which begins at a multiple of its length on every rank.
const COVER_NANOS: u64 = 5_000_000_000;
const BLOCKS: [u64; 3] = [1, 6, 30];

/// A start this long after its issue means that the operation was queued behind others.
const QUEUED_NANOS: u64 = 20_000_000;

/// When each of a rank's operations was issued and when it started, in the order of issue.
pub struct Starts(Vec<(u64, Option<u64>)>);

pub fn starts(slots: &[Slot]) -> Starts {
    let all = slots
        .iter()
        .flat_map(|slot| kept(slot).filter_map(move |index| read_operation(slot, index)));
    let mut starts: Vec<_> = all.map(|(op, _)| (op.issued_at, op.started_at)).collect();
    starts.sort_unstable();
    Starts(starts)
}

impl Starts {
    /// For an end that may have been reported early: the start of the next operation, unless the GPU
    /// may have idled in between.
    fn true_end(&self, issued_at: u64, began: u64) -> Option<u64> {
        let (issued, started) = *self.0.get(self.0.partition_point(|(at, _)| *at <= issued_at))?;
        started.filter(|started| {
            issued.saturating_sub(began) < QUEUED_NANOS
                || started.saturating_sub(issued) > QUEUED_NANOS
        })
    }
}

pub fn waited(slot: &Slot, starts: &Starts) -> Vec<Waited> {
    let timed = kept(slot).filter_map(|index| {
        let (op, _) = read_operation(slot, index)?;
        let (began, mut ended) = (op.started_at.unwrap_or(op.issued_at), op.finished_at?);
        if ends_early(slot, index) {
            ended = starts.true_end(op.issued_at, began)?.max(ended);
        }
        let seq = load(&slot.ring[index as usize % RING].seq);
        Some((op.signature.op, seq, ended.saturating_sub(began), ended))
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
