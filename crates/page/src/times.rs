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

    /// The start of the next operation, and whether the GPU was busy until then.
    fn next_start(&self, issued_at: u64, began: u64) -> Option<(u64, bool)> {
        let all = self.in_order();
        let (issued, started) = *all.get(all.partition_point(|(at, _)| *at <= issued_at))?;
        let was_busy = issued.saturating_sub(began) < QUEUED_NANOS
            || started?.saturating_sub(issued) > QUEUED_NANOS;
        Some((started?, was_busy))
    }
}

/// One finished collective.
struct Span {
    op: Op,
    seq: u64,
    nanos: u64,
    ended: u64,
    /// Whether the GPU may have idled before `ended`, as when the host calls `loss.item()` next.
    is_upper_bound: bool,
}

pub fn waited(slot: &SlotView, starts: &Starts) -> Vec<Waited> {
    let spans = slot.entries().filter_map(|entry| {
        let op = entry.operation();
        let (began, reported) = (op.started_at.unwrap_or(op.issued_at), op.finished_at?);
        // An end that may have been reported early has come when the next operation starts.
        let (ended, is_exact) = match entry.ends_early() {
            true => starts.next_start(op.issued_at, began)?,
            false => (reported, true),
        };
        let (op, ended) = (op.signature.op, ended.max(reported));
        let nanos = ended.saturating_sub(began);
        Some(Span { op, seq: entry.seq, nanos, ended, is_upper_bound: !is_exact })
    });
    samples(&spans.filter(|span| !span.op.is_point_to_point()).collect::<Vec<_>>())
}

fn samples(spans: &[Span]) -> Vec<Waited> {
    let newest = spans.last().map_or(0, |span| span.ended);
    let recent = spans.iter().filter(|it| it.ended.saturating_add(COVER_NANOS) >= newest).count();
    let block = BLOCKS.into_iter().find(|block| recent <= SAMPLES * *block as usize);
    let block = block.unwrap_or(BLOCKS[BLOCKS.len() - 1]);

    let mut blocks: BTreeMap<(Op, u64), Vec<&Span>> = BTreeMap::new();
    for span in spans {
        blocks.entry((span.op, span.seq - span.seq % block)).or_default().push(span);
    }
    let whole = blocks.into_iter().filter(|(_, spans)| spans.len() as u64 == block);
    let mut samples: Vec<_> = whole
        .map(|((op, seq), spans)| {
            let of_kind = |is_bound| spans.iter().filter(move |it| it.is_upper_bound == is_bound);
            let micros =
                |is_bound| of_kind(is_bound).map(|it| it.nanos).fold(0, u64::saturating_add) / 1000;
            Waited {
                op,
                seq,
                more: block as u32 - 1,
                micros: micros(false),
                at: spans.last().map_or(0, |span| span.ended) / 1000,
                untimed: of_kind(true).fold(0, |bits, span| bits | 1 << (span.seq - seq)),
                untimed_micros: micros(true).try_into().unwrap_or(u32::MAX),
            }
        })
        .collect();
    samples.sort_by_key(|sample| sample.at);
    samples.split_off(samples.len().saturating_sub(SAMPLES))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_keeps_the_time_of_collectives_without_an_end_apart() {
        // Steps of four buckets, of which the last is followed by a synchronisation.
        let span = |seq| {
            let is_upper_bound = seq % 4 == 3;
            let nanos = if is_upper_bound { 50_000_000 } else { 2_000_000 };
            Span { op: Op::AllReduce, seq, nanos, ended: seq * 20_000_000, is_upper_bound }
        };
        let samples = samples(&Vec::from_iter((0..60).map(span)));
        let parts = |it: &Waited| (it.seq, it.more, it.micros, it.untimed, it.untimed_micros);
        assert_eq!(samples.len(), 10);
        assert_eq!(parts(&samples[0]), (0, 5, 10_000, 0b001000, 50_000));
        assert_eq!(parts(&samples[1]), (6, 5, 8_000, 0b100010, 100_000));
    }
}
