//! Works out from a page's slots how far its rank has come on each communicator.

use std::collections::BTreeMap;
use std::io;

use rankwarden_protocol::{
    Collective, CommState, Digest, Lane, Op, PeerCounts, Position, Signature, Source,
    TracedOperation, Transfer, Unfinished,
};

use crate::layout::{self, Entry, STRIDES};
use crate::times;
use crate::view::SlotView;
use crate::writer::now;

/// On a communicator that is seldom used, no later completion clears one that was lost. So once
/// the rank has finished something that it issued this much later, the end counts as unseen.
const OVERTAKEN_NANOS: u64 = 10_000_000_000;

const STILL_NANOS: u64 = 1_000_000_000;

/// What reading one communicator needs to know of all.
struct Overview<'a> {
    /// The time before which an unfinished collective is no longer believed.
    overtaken: u64,
    /// When the earliest unfinished collective was issued.
    front: Option<u64>,
    sees_starts: bool,
    /// Only if times are wanted.
    starts: Option<times::Starts<'a>>,
}

/// Leaves out a slot that was given to another communicator meanwhile.
pub fn of_all(
    slots: &[SlotView],
    source: Source,
    wants_history: impl Fn(&str) -> bool,
    with_times: bool,
) -> io::Result<Vec<CommState>> {
    let last_finished = || slots.iter().filter_map(last_finished).map(Entry::operation);
    let newest = last_finished().map(|op| op.issued_at).max();
    let overtaken = newest.unwrap_or(0).saturating_sub(OVERTAKEN_NANOS);
    let fronts = slots.iter().filter_map(|slot| unfinished(slot, overtaken).1);
    let all = Overview {
        overtaken,
        front: fronts.map(|op| op.issued_at).min(),
        sees_starts: last_finished().any(|op| op.started_at.is_some()),
        starts: with_times.then(|| times::Starts::of(slots)),
    };
    let positions: Vec<_> =
        slots.iter().map(|slot| position(slot, &all, wants_history(&slot.id()))).collect();
    let mut states = Vec::new();
    for (slot, position) in slots.iter().zip(positions) {
        if slot.is_unchanged()? {
            states.push(CommState {
                id: slot.id(),
                name: Some(slot.name()).filter(|name| !name.is_empty()),
                source,
                size: slot.head.size as u32,
                local_rank: slot.head.rank as u32,
                closed: slot.head.closed != 0,
                position: Some(position).filter(|it| !has_drifted(source, slot, it)),
                timeout: None,
            });
        }
    }
    Ok(states)
}

/// NCCL 2.27 does not say which operations a CUDA graph has captured. They repeat a sequence number,
/// and from then on only some ranks count their replays.
fn has_drifted(source: Source, slot: &SlotView, position: &Position) -> bool {
    !source.capabilities().ends
        && position.lanes.iter().any(|lane| lane.digests.is_empty())
        && slot.lanes().used().any(|(_, lane)| lane.broken != 0)
}

fn position(slot: &SlotView, all: &Overview, with_history: bool) -> Position {
    let (unfinished, oldest) = unfinished(slot, all.overtaken);
    let mut position = Position {
        lanes: lanes(slot),
        unfinished,
        order: oldest.map(|op| op.issued_at),
        started: oldest
            .map(|op| op.started_at.is_some())
            .filter(|started| *started || (all.sees_starts && !may_be_behind_unseen(slot))),
        doubtful: doubtful(slot, all.overtaken)
            .filter(|_| oldest.is_none_or(|op| op.started_at.is_none())),
        transfers: still_transfers(slot),
        waited: all.starts.as_ref().map(|starts| times::waited(slot, starts)).unwrap_or_default(),
        peers: peers(slot, all.front),
        is_outside_exchanges: false,
        history: with_history.then(|| history(slot)),
    };
    if oldest.is_some() {
        // Each lane has finished all before its own first unfinished collective.
        let mut firsts = BTreeMap::new();
        for it in collectives_from(slot, slot.head.finished_upto).map(Entry::collective) {
            firsts.entry(Some(it.signature.op)).or_insert(it.seq);
        }
        for lane in &mut position.lanes {
            lane.finished = firsts.get(&lane.op).copied().unwrap_or(lane.issued);
        }
    }
    position
}

fn lanes(slot: &SlotView) -> Vec<Lane> {
    let table = slot.lanes();
    let read = |(code, it)| lane(Op::from_code(code as u8), it, table.whole(code).is_some());
    table.used().filter_map(read).collect()
}

fn lane(op: Op, lane: &layout::LaneRecord<u64>, is_whole: bool) -> Option<Lane> {
    let op = Some(op);
    let issued = Some(lane.issued).filter(|issued| *issued > 0)?;
    // An odd version is that of a writer that was stopped half way.
    if !is_whole || lane.version % 2 == 1 {
        return Some(Lane { op, issued, ..Lane::default() });
    }
    let mut digests = vec![Digest { upto: issued, sum: lane.sum }];
    for (stride, sum) in STRIDES.into_iter().zip(lane.sums_at_strides) {
        digests.push(Digest { upto: issued - issued % stride, sum });
    }
    digests.dedup_by_key(|digest| digest.upto);
    digests.retain(|digest| digest.upto > 0 && lane.broken == 0);
    let last = Some(layout::unpack(lane.last_kind, lane.last_count));
    Some(Lane { op, issued, finished: 0, last, digests })
}

/// The slot's state, and the oldest unfinished collective's times.
fn unfinished(slot: &SlotView, overtaken: u64) -> (Unfinished, Option<TracedOperation>) {
    let (issued, finished) = (slot.head.collectives_upto, slot.head.finished_upto);
    if issued <= finished {
        return (Unfinished::Nothing, None);
    }
    if slot.head.unseen != 0
        || slot.entry(issued - 1).is_some_and(|last| last.issued_at < overtaken)
    {
        return (Unfinished::Unseen, None);
    }
    let Some(oldest) = collectives_from(slot, finished).find(|it| !it.is_unseen()) else {
        return (Unfinished::Unseen, None);
    };
    // If the ring has moved past the oldest, this is a later one, whose times would mislead.
    let times = (finished >= slot.kept().start).then(|| oldest.operation());
    (Unfinished::Oldest(oldest.collective()), times)
}

/// Whether a collective with no reported end comes before the oldest one that is seen unfinished.
fn may_be_behind_unseen(slot: &SlotView) -> bool {
    collectives_from(slot, slot.head.finished_upto).next().is_some_and(Entry::is_unseen)
}

fn last_finished<'a>(slot: &'a SlotView) -> Option<&'a Entry<u64>> {
    slot.entry(slot.head.finished_upto.checked_sub(1)?)
}

fn doubtful(slot: &SlotView, overtaken: u64) -> Option<(Collective, u64)> {
    let last = last_finished(slot).filter(|it| it.ends_early() && it.issued_at >= overtaken)?;
    Some((last.collective(), last.issued_at))
}

fn history(slot: &SlotView) -> Vec<Collective> {
    slot.entries().filter(Entry::is_collective).map(|entry| entry.collective()).collect()
}

/// The collectives that the ring still holds, from operation `first` on.
fn collectives_from<'a>(slot: &'a SlotView, first: u64) -> impl Iterator<Item = &'a Entry<u64>> {
    let kept = slot.kept();
    let entries = (first.max(kept.start)..kept.end).filter_map(|index| slot.entry(index));
    entries.filter(|entry| entry.is_collective())
}

fn peers(slot: &SlotView, front: Option<u64>) -> Option<Vec<PeerCounts>> {
    if slot.head.peers_overflowed != 0 {
        return None;
    }
    let table = slot.peers();
    let counts = table.used().map(|(_, peer)| PeerCounts {
        peer: (peer.key - 1) as u32,
        sends: peer.sends,
        receives: peer.receives,
        sending: peer.sends_finished < peer.sends,
        sent: (slot.head.sees_exchanges != 0).then_some(peer.sends_finished),
        queued: [0; 2],
    });
    let mut counts: Vec<_> = counts.collect();
    if let Some(front) = front.filter(|_| !counts.is_empty()) {
        let latest = slot.kept().rev().filter_map(|index| slot.entry(index));
        for entry in latest.take_while(|entry| entry.issued_at > front) {
            let Signature { op, root, .. } = entry.operation().signature;
            let is_peer = |it: &&mut PeerCounts| op.is_point_to_point() && Some(it.peer) == root;
            if let Some(peer) = counts.iter_mut().find(is_peer) {
                peer.queued[usize::from(op == Op::Recv)] += 1;
            }
        }
    }
    Some(counts)
}

/// The oldest transfer on each route, if it has not moved for a while.
fn still_transfers(slot: &SlotView) -> Vec<Transfer> {
    let mut transfers = slot.transfers();
    let way = |it: &Transfer| (it.relayed_for, it.route.peer, it.route.channel, it.route.sending);
    transfers.sort_by_key(|(it, _)| (way(it), it.operation));
    transfers.dedup_by_key(|(it, _)| way(it));
    let now = now();
    transfers.retain(|(it, is_whole)| *is_whole && it.moved_at.saturating_add(STILL_NANOS) < now);
    transfers.into_iter().map(|(it, _)| it).collect()
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;
    use crate::{CommInfo, Page, PageReader};

    #[test]
    fn a_completion_lost_long_ago_on_an_idle_communicator_is_not_a_wait() {
        let dir = tempfile::tempdir().unwrap();
        let page = Page::create(dir.path()).unwrap();
        let path = dir.path().read_dir().unwrap().next().unwrap().unwrap().path();
        let [_lost, finished] = [1, 2].map(|id| {
            let comm = page.open(CommInfo { id, name: "", size: 2, rank: 0 }).unwrap();
            page.issue(comm, 0, Signature::default(), 1).unwrap()
        });
        page.finish_part(finished);
        let reader = PageReader::open(&path).unwrap();
        let state = || reader.comms(|_| false, false).remove(0).position.unwrap().unfinished;
        assert!(matches!(state(), Unfinished::Oldest(_)));

        page.mapping.slots()[1].ring[0].issued_at.fetch_add(2 * OVERTAKEN_NANOS, Relaxed);
        assert_eq!(state(), Unfinished::Unseen);
    }
}
