//! One rank's entries for one group, as a sequence of collectives and a tally of exchanges.

use std::collections::{BTreeMap, HashMap};

use rankwarden_protocol::{Collective, Op, Signature, Waited};

use super::entry::{Backend, Entry, EntryState};

/// How many of the latest collectives keep their times.
const WAITED: usize = 32;

#[derive(Debug, Default)]
pub struct Track {
    /// All the collectives in the ring, oldest first: a mismatch may have completed long ago.
    pub calls: Vec<Call>,
    signatures: Vec<Signature>,
    /// How many of `calls` have finished.
    pub done: usize,
    /// Whether the next has started, where that is known.
    pub started: Option<bool>,
    /// How many collectives the rank has issued. `None` if the ring does not say.
    pub issued: Option<u64>,
    /// Whether the ring holds all that the rank ever did in the group.
    pub is_whole: bool,
    /// Whether a finished entry has no time of start.
    pub is_untimed: bool,
    pub waited: Vec<Waited>,
    pub exchanges: Exchanges,
}

#[derive(Clone, Copy, Debug)]
pub struct Call {
    /// From 1.
    pub seq: u64,
    /// Records since the first in the ring.
    pub record: u32,
    signature: u32,
}

/// Sends and receives.
#[derive(Debug, Default)]
pub struct Exchanges {
    /// Whether the rank has ever had one in this group.
    pub any: bool,
    /// Up to PyTorch 2.5 they can use up collectives' numbers, which then differ between ranks.
    pub take_numbers: bool,
    /// The rank's local rank.
    pub own: Option<u32>,
    /// By peer, where that is named.
    pub by_peer: BTreeMap<Option<u32>, PeerTotals>,
}

/// Sends, and then receives.
#[derive(Debug, Default)]
pub struct PeerTotals {
    pub all: [u64; 2],
    /// The records of those that have not finished.
    pub unfinished: [Vec<u64>; 2],
}

/// What the rest of the dump says.
#[derive(Clone, Copy)]
pub struct Ring {
    pub first_record: u64,
    /// Whether no record is left out between its first and its last.
    pub is_gapless: bool,
    pub is_from_start: bool,
    /// The number of the group's last finished operation.
    pub completed: Option<u64>,
}

impl Track {
    /// Reads a group's entries, and tells `finish` the record of each that has finished.
    pub fn new(entries: &[&Entry], ring: Ring, mut finish: impl FnMut(u64)) -> Self {
        let begins = entries.first().is_none_or(|first| first.seq.max(first.p2p_seq) <= 1);
        let is_whole = ring.is_gapless && ring.is_from_start && begins;
        let mut track = Self { is_whole, issued: is_whole.then_some(0), ..Self::default() };
        track.exchanges.any = entries.iter().any(|entry| entry.is_p2p || entry.p2p_seq > 0);
        let mut known = HashMap::new();
        let mut finishers = Vec::new();
        for batch in entries.chunk_by(|a, b| is_same_batch(a, b)) {
            let (first, last) = (batch[0], batch[batch.len() - 1]);
            // A dump of active entries keeps a finished batch's members, which never get a state,
            // and drops the entry that closed it.
            let number = if first.is_p2p { first.p2p_seq } else { first.seq };
            let is_orphan = !ring.is_gapless && !last.name.closes && batch.len() > 1;
            let is_over = is_orphan && ring.completed.is_some_and(|completed| number <= completed);
            let is_done = |entry: &Entry| {
                is_over || is_finished(entry) || (last.name.closes && is_finished(last))
            };
            batch.iter().filter(|entry| is_done(entry)).for_each(|entry| finish(entry.record));
            let before = track.issued;
            track.issued = before.max(Some(first.seq));
            let is_exchange = first.is_p2p || (is_bare_end(first) && first.p2p_seq > 0);
            if is_exchange {
                let is_next = before.is_some_and(|before| first.seq > before);
                let has_no_own = first.p2p_seq == 0 && first.name.backend == Some(Backend::Nccl);
                track.exchanges.take_numbers |=
                    first.is_p2p && (has_no_own || (is_next && ring.is_gapless));
                batch.iter().for_each(|entry| track.exchanges.add(entry, is_done(entry)));
            } else if first.seq > track.calls.last().map_or(0, |call| call.seq) {
                let is_cut = first.record == ring.first_record && !ring.is_from_start;
                let signature = signature(batch, is_cut);
                let at = *known.entry(signature).or_insert_with(|| track.remember(signature));
                let record = first.record.saturating_sub(ring.first_record) as u32;
                track.calls.push(Call { seq: first.seq, record, signature: at });
                // A group's collectives run in order, so those before a finished one only lag.
                if is_done(last) {
                    (track.done, track.started) = (track.calls.len(), None);
                    track.is_untimed |= last.started.is_none();
                    finishers.push((last, signature.op));
                } else {
                    track.started = track.started.max(Some(last.state == EntryState::Started));
                }
            }
        }
        let recent = &finishers[finishers.len().saturating_sub(WAITED)..];
        track.waited = recent.iter().filter_map(|(entry, op)| waited(entry, *op)).collect();
        track.calls.shrink_to_fit();
        track
    }

    /// Sets a position that is known from elsewhere, for a group with no entry left in the ring.
    pub fn place(&mut self, finished: u64, issued: u64) {
        self.issued = Some(issued);
        if finished < issued {
            let signature = self.remember(Signature::default());
            self.calls.push(Call { seq: finished + 1, record: 0, signature });
        }
    }

    fn remember(&mut self, signature: Signature) -> u32 {
        self.signatures.push(signature);
        self.signatures.len() as u32 - 1
    }

    pub fn collective(&self, call: &Call) -> Collective {
        Collective { seq: call.seq - 1, signature: self.signatures[call.signature as usize] }
    }

    pub fn oldest(&self) -> Option<&Call> {
        self.calls.get(self.done)
    }

    /// How many collectives have finished.
    pub fn finished(&self) -> Option<u64> {
        self.oldest().map(|call| call.seq - 1).or(self.issued)
    }
}

impl Exchanges {
    fn add(&mut self, entry: &Entry, is_finished: bool) {
        if !entry.name.op.is_point_to_point() {
            return;
        }
        self.own = entry.name.own.or(self.own);
        let way = usize::from(entry.name.op == Op::Recv);
        let tally = self.by_peer.entry(entry.name.peer).or_default();
        tally.all[way] += 1;
        tally.unfinished[way].extend((!is_finished).then_some(entry.record));
    }

    pub fn finish_before(&mut self, record: u64) {
        let unfinished = self.by_peer.values_mut().flat_map(|tally| &mut tally.unfinished);
        unfinished.for_each(|records| records.retain(|open| *open > record));
    }

    pub fn has_unfinished(&self) -> bool {
        self.by_peer.values().flat_map(|tally| &tally.unfinished).any(|open| !open.is_empty())
    }
}

/// NCCL's first backend retires what has failed too. Gloo in PyTorch 2.13 never says `completed`,
/// and nccl2 does not for batched sends and receives.
fn is_finished(entry: &Entry) -> bool {
    entry.state == EntryState::Completed
        || match entry.name.backend {
            Some(Backend::Gloo) => entry.retired,
            Some(Backend::Nccl2) => entry.retired && entry.is_p2p,
            _ => false,
        }
}

fn is_same_batch(a: &Entry, b: &Entry) -> bool {
    (a.seq, a.p2p_seq) == (b.seq, b.p2p_seq)
        && !a.name.closes
        && (a.is_p2p == b.is_p2p || b.name.closes)
}

/// `nccl:coalesced`, which says nothing of what its batch held.
pub fn is_bare_end(entry: &Entry) -> bool {
    entry.name.closes && entry.name.op == Op::Other
}

/// A batch is known by its operation alone, and not at all if the ring may have lost its start.
fn signature(batch: &[&Entry], is_cut: bool) -> Signature {
    let op = batch[0].name.op;
    match batch {
        [only] if !(is_cut && only.name.closes) => only.signature(),
        _ if !is_cut && batch.iter().all(|entry| entry.name.op == op || is_bare_end(entry)) => {
            Signature { op, ..Signature::default() }
        }
        _ => Signature::default(),
    }
}

fn waited(entry: &Entry, op: Op) -> Option<Waited> {
    let at = entry.completed.or_else(|| entry.created.checked_add(entry.duration?))?;
    let nanos = entry.duration.or(at.checked_sub(entry.created))?;
    Some(Waited {
        op,
        seq: entry.seq - 1,
        micros: nanos / 1000,
        at: at / 1000,
        ..Waited::default()
    })
}
