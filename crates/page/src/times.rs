//! How long a rank spent in its latest collectives, for finding stragglers.

use std::collections::BTreeMap;

use rankwarden_protocol::{Op, Waited};

use crate::layout::{RING, Slot};
use crate::reader::load;
use crate::trace::read_operation;

/// Samples for each communicator.
const SAMPLES: usize = 32;
/// They should cover several steps of training. So where collectives come quickly, a sample is the
/// sum of a block of them, which begins at a multiple of its length on every rank.
const COVER_NANOS: u64 = 5_000_000_000;
const BLOCKS: [u64; 3] = [1, 6, 30];

pub fn waited(slot: &Slot) -> Vec<Waited> {
    let end = load(&slot.issued);
    let timed = (end.saturating_sub(RING as u64)..end).filter_map(|index| {
        let ((op, _), seq) =
            (read_operation(slot, index)?, load(&slot.ring[index as usize % RING].seq));
        let (began, ended) = (op.started_at.unwrap_or(op.issued_at), op.finished_at?);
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
