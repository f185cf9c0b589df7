//! The agent's side of the page.
//!
//! Pages are mapped read-only, where only relaxed loads are allowed; fences give them their order.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU64, fence};

use rankwarden_protocol::{
    Collective, CommState, Digest, Lane, Op, PeerCounts, Position, Signature, TracedOperation,
    Transfer, Unfinished,
};

use crate::Trouble;
use crate::layout::{self, RING, STRIDES, Slot, TROUBLES};
use crate::mapping::Mapping;
use crate::times;
use crate::trace::{read_operation, read_transfer};
use crate::writer::now;

/// On a communicator that is seldom used, no later completion clears one that was lost. So once
/// the rank has finished something that it issued this much later, the end counts as unseen.
const OVERTAKEN_NANOS: u64 = 10_000_000_000;

const STILL_NANOS: u64 = 1_000_000_000;

/// Why a page could not be opened.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    /// The file could not be read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The file has no page header, or none yet.
    #[error("not a health page")]
    NotAPage,
    /// A later release wrote it.
    #[error("the health page has version {0}, and this release reads version 1")]
    Version(u64),
}

/// Counters that change whenever the rank issues or finishes an operation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// Operations issued.
    pub issued: u64,
    /// Parts of operations finished, on the communicators that the page still holds.
    pub finishes: u64,
}

/// Reads one page, as often as needed.
pub struct PageReader {
    mapping: Mapping,
}

impl PageReader {
    /// Opens the page at `path`.
    pub fn open(path: &Path) -> Result<Self, ReadError> {
        let mapping = Mapping::read_only(File::open(path)?)?.ok_or(ReadError::NotAPage)?;
        if load(&mapping.header().magic) != layout::MAGIC {
            return Err(ReadError::NotAPage);
        }
        match load(&mapping.header().version) {
            layout::VERSION => Ok(Self { mapping }),
            other => Err(ReadError::Version(other)),
        }
    }

    /// The writer's process id, in its own namespace.
    pub fn pid(&self) -> u32 {
        load(&self.mapping.header().pid) as u32
    }

    /// The writer's last communication error.
    pub fn trouble(&self) -> Option<Trouble> {
        let code = load(&self.mapping.header().trouble) as usize;
        TROUBLES.get(code.checked_sub(1)?).copied()
    }

    /// A cheap sign of life.
    pub fn progress(&self) -> Progress {
        let finishes = self.slots().iter().map(|slot| load(&slot.finishes));
        Progress {
            issued: load(&self.mapping.header().issued),
            finishes: finishes.fold(0, u64::wrapping_add),
        }
    }

    /// The state of each communicator, with the history of those whose id `wants_history`, and if
    /// `with_times`, how long the latest collectives took.
    pub fn comms(&self, wants_history: impl Fn(&str) -> bool, with_times: bool) -> Vec<CommState> {
        let slots = self.slots();
        let last_finished = || {
            let last = |slot| read_operation(slot, load(&slot.finished_upto).checked_sub(1)?);
            slots.iter().filter_map(last).map(|(op, _)| op)
        };
        let newest = last_finished().map(|op| op.issued_at).max();
        let overtaken = newest.unwrap_or(0).saturating_sub(OVERTAKEN_NANOS);
        let fronts = slots.iter().filter_map(|slot| unfinished(slot, overtaken).1);
        let view = View {
            overtaken,
            front: fronts.map(|op| op.issued_at).min(),
            sees_starts: last_finished().any(|op| op.started_at.is_some()),
            starts: with_times.then(|| times::starts(slots)),
        };
        slots.iter().filter_map(|slot| read_slot(slot, &view, &wants_history)).collect()
    }

    pub(crate) fn slots(&self) -> &[Slot] {
        if load(&self.mapping.header().slots) > self.mapping.slots().len() as u64 {
            // On failure the new slots stay unknown, which is all that a caller could do about it.
            let _ = self.mapping.notice_growth();
        }
        self.mapping.slots()
    }
}

/// What reading one communicator needs to know of all.
struct View {
    /// The time before which an unfinished collective is no longer believed.
    overtaken: u64,
    /// When the earliest unfinished collective was issued.
    front: Option<u64>,
    sees_starts: bool,
    /// Only if times are wanted.
    starts: Option<times::Starts>,
}

fn read_slot(slot: &Slot, view: &View, wants_history: impl Fn(&str) -> bool) -> Option<CommState> {
    let generation = load(&slot.generation);
    if generation == 0 || generation % 2 == 1 {
        return None;
    }
    let id = format!("{:016x}", load(&slot.id));
    let (unfinished, oldest) = unfinished(slot, view.overtaken);
    let mut position = Position {
        lanes: slot.lanes.iter().enumerate().filter_map(|(op, lane)| read_lane(op, lane)).collect(),
        unfinished,
        order: oldest.map(|op| op.issued_at),
        started: oldest
            .map(|op| op.started_at.is_some())
            .filter(|started| *started || view.sees_starts),
        doubtful: doubtful(slot).filter(|_| oldest.is_none_or(|op| op.started_at.is_none())),
        transfers: still_transfers(slot),
        waited: view.starts.as_ref().map(|starts| times::waited(slot, starts)).unwrap_or_default(),
        peers: peers(slot, view.front),
        history: wants_history(&id).then(|| collectives_from(slot, 0).map(|(_, it)| it).collect()),
    };
    if oldest.is_some() {
        // Each lane has finished all before its own first unfinished collective.
        let mut firsts = BTreeMap::new();
        for (_, it) in collectives_from(slot, load(&slot.finished_upto)) {
            firsts.entry(Some(it.signature.op)).or_insert(it.seq);
        }
        position
            .lanes
            .iter_mut()
            .for_each(|lane| lane.finished = firsts.get(&lane.op).copied().unwrap_or(lane.issued));
    }
    let state = CommState {
        id,
        name: Some(name_of(slot)).filter(|name| !name.is_empty()),
        size: load(&slot.size) as u32,
        local_rank: load(&slot.rank) as u32,
        closed: load(&slot.closed) != 0,
        position: Some(position),
        timeout: None,
    };
    (load(&slot.generation) == generation).then_some(state)
}

pub fn name_of(slot: &Slot) -> String {
    let bytes = slot.name.iter().flat_map(|word| load(word).to_le_bytes());
    String::from_utf8_lossy(&bytes.take_while(|byte| *byte != 0).collect::<Vec<_>>()).into_owned()
}

fn read_lane(op: usize, lane: &layout::Lane) -> Option<Lane> {
    let op = Some(Op::from_code(op as u8));
    // A writer that was stopped half way never finishes, so the tries are bounded.
    for _ in 0..8 {
        let version = load(&lane.version);
        let issued = Some(load(&lane.issued)).filter(|issued| *issued > 0)?;
        let last = layout::unpack(load(&lane.last_kind), load(&lane.last_count));
        let mut digests = vec![Digest { upto: issued, sum: load(&lane.sum) }];
        for (stride, sum) in STRIDES.iter().zip(&lane.sums_at_strides) {
            digests.push(Digest { upto: issued - issued % stride, sum: load(sum) });
        }
        digests.dedup_by_key(|digest| digest.upto);
        let broken = load(&lane.broken) != 0;
        digests.retain(|digest| digest.upto > 0 && !broken);
        if version.is_multiple_of(2) && load(&lane.version) == version {
            return Some(Lane { op, issued, finished: 0, last: Some(last), digests });
        }
    }
    Some(Lane { op, issued: load(&lane.issued), ..Lane::default() })
}

/// The slot's state, and the oldest unfinished collective's times.
fn unfinished(slot: &Slot, overtaken: u64) -> (Unfinished, Option<TracedOperation>) {
    let (issued, finished) = (load(&slot.collectives_upto), load(&slot.finished_upto));
    if issued <= finished {
        return (Unfinished::Nothing, None);
    }
    let is_unseen =
        load(&slot.unseen) != 0 || issued_at(slot, issued - 1).is_some_and(|at| at < overtaken);
    match collectives_from(slot, finished).next().filter(|_| !is_unseen) {
        // If the ring has moved past the oldest, this is a later one, whose times would mislead.
        Some((_, collective)) if finished + (RING as u64) < load(&slot.issued) => {
            (Unfinished::Oldest(collective), None)
        }
        Some((index, collective)) => {
            (Unfinished::Oldest(collective), read_operation(slot, index).map(|(op, _)| op))
        }
        None => (Unfinished::Unseen, None),
    }
}

fn doubtful(slot: &Slot) -> Option<(Collective, u64)> {
    let last = load(&slot.finished_upto).checked_sub(1).filter(|last| ends_early(slot, *last))?;
    let (_, collective) =
        collectives_from(slot, last).next().filter(|(index, _)| *index == last)?;
    Some((collective, issued_at(slot, last)?))
}

pub fn ends_early(slot: &Slot, index: u64) -> bool {
    load(&slot.ring[index as usize % RING].kind) & layout::ENDS_EARLY != 0
}

fn issued_at(slot: &Slot, index: u64) -> Option<u64> {
    let entry = &slot.ring[index as usize % RING];
    let at = load(&entry.issued_at);
    (load(&entry.tag) == index + 1).then_some(at)
}

/// The indices of the operations that the ring still holds.
pub fn kept(slot: &Slot) -> Range<u64> {
    let end = load(&slot.issued);
    end.saturating_sub(RING as u64)..end
}

/// The collectives that the ring still holds, from operation `first` on, with their indices.
fn collectives_from(slot: &Slot, first: u64) -> impl Iterator<Item = (u64, Collective)> + '_ {
    let Range { start, end } = kept(slot);
    (first.max(start)..end).filter_map(|index| {
        let entry = &slot.ring[index as usize % RING];
        let tag = load(&entry.tag);
        let signature = layout::unpack(load(&entry.kind), load(&entry.count));
        let collective = Collective { seq: load(&entry.seq), signature };
        let whole = tag == index + 1 && load(&entry.tag) == tag;
        (whole && !signature.op.is_point_to_point()).then_some((index, collective))
    })
}

fn peers(slot: &Slot, front: Option<u64>) -> Option<Vec<PeerCounts>> {
    let counts = slot.peers.iter().filter_map(|place| {
        let peer = load(&place.key).checked_sub(1)? as u32;
        let (sent, sends) = (load(&place.sends_finished), load(&place.sends));
        let receives = load(&place.receives);
        Some(PeerCounts {
            peer,
            sends,
            receives,
            sending: sent < sends,
            sent: Some(sent).filter(|_| load(&slot.sees_exchanges) != 0),
            queued: [0; 2],
        })
    });
    let mut counts: Vec<_> = counts.collect();
    if let Some(front) = front.filter(|_| !counts.is_empty()) {
        let latest = kept(slot).rev().filter_map(|at| read_operation(slot, at));
        for (op, _) in latest.take_while(|(op, _)| op.issued_at > front) {
            let Signature { op, root, .. } = op.signature;
            let peer = counts.iter_mut().find(|it| op.is_point_to_point() && Some(it.peer) == root);
            peer.into_iter().for_each(|peer| peer.queued[usize::from(op == Op::Recv)] += 1);
        }
    }
    (load(&slot.peers_overflowed) == 0).then_some(counts)
}

/// The oldest transfer on each way, if it has not moved for a while.
fn still_transfers(slot: &Slot) -> Vec<Transfer> {
    let mut transfers: Vec<_> = slot.transfers.iter().filter_map(read_transfer).collect();
    transfers.sort_by_key(|it| (it.route.peer, it.route.channel, it.route.sending, it.operation));
    transfers.dedup_by_key(|transfer| transfer.route);
    let now = now();
    transfers.retain(|transfer| transfer.moved_at.saturating_add(STILL_NANOS) < now);
    transfers
}

/// An acquiring load that read-only memory allows.
pub fn load(word: &AtomicU64) -> u64 {
    let value = word.load(Relaxed);
    fence(Acquire);
    value
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{CommInfo, Page};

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

        let same =
            Mapping::writable(File::options().read(true).write(true).open(path).unwrap()).unwrap();
        same.notice_growth().unwrap();
        same.slots()[1].ring[0].issued_at.fetch_add(2 * OVERTAKEN_NANOS, Relaxed);
        assert_eq!(state(), Unfinished::Unseen);
    }
}
