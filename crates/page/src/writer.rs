//! The rank's side of the page.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};
use std::sync::{Mutex, PoisonError};

use rankwarden_protocol::{Op, Signature, Source, Symptom};
use rustix::time::{ClockId, clock_gettime};

use crate::EXTENSION;
use crate::layout::{
    self, CommSlot, Entry, LaneRecord, MAX_SLOTS, PEERS, Peer, RING, STRIDES, TROUBLES,
};
use crate::mapping::Mapping;

/// Closed communicators stay readable, for the last comparison of signatures, up to this many.
const KEEP_CLOSED: usize = 16;

/// A process's health page. All methods can be called from any thread.
pub struct Page {
    pub(crate) mapping: Mapping,
    /// Closed slots, oldest first. Only `open` and `close` take this lock.
    closed: Mutex<VecDeque<usize>>,
}

/// A communicator, as one rank sees it.
#[derive(Clone, Copy, Debug)]
pub struct CommInfo<'a> {
    /// The same on all of its ranks.
    pub id: u64,
    /// Its name, or nothing. Only 64 bytes are kept.
    pub name: &'a str,
    /// How many ranks it has.
    pub size: u32,
    /// This rank's number within it.
    pub rank: u32,
}

/// Why communication failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    /// It may be another rank's doing.
    Symptom(Symptom),
    /// This rank was about to send NaN.
    Nan,
}

/// Names a communicator, or one of its operations, transfers or steps, in [`Token::BITS`] bits.
///
/// A token is a number and not a pointer, so a stale or made-up one is harmless. That of a
/// communicator holds the low bits of its id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token(pub u64);

impl Token {
    /// The high bits are free for the caller.
    pub const BITS: u32 = Self::INDEX_BITS + Self::SLOT_BITS + Self::GENERATION_BITS;
    pub(crate) const INDEX_BITS: u32 = 38;
    const SLOT_BITS: u32 = MAX_SLOTS.ilog2();
    const GENERATION_BITS: u32 = 12;

    /// This operation's place among all of its communicator's, from 1.
    #[inline]
    pub fn number(self) -> u64 {
        self.index() + 1
    }

    fn new(slot: usize, generation: u64) -> Self {
        let generation = (generation / 2) % (1 << Self::GENERATION_BITS);
        Self((generation << Self::SLOT_BITS | slot as u64) << Self::INDEX_BITS)
    }

    #[inline]
    pub(crate) fn slot(self) -> usize {
        (self.0 >> Self::INDEX_BITS) as usize % MAX_SLOTS
    }

    #[inline]
    pub(crate) fn index(self) -> u64 {
        self.0 % (1 << Self::INDEX_BITS)
    }

    #[inline]
    pub(crate) fn with_index(self, index: u64) -> Self {
        Self(self.0 - self.index() + index % (1 << Self::INDEX_BITS))
    }
}

impl Page {
    /// Makes a new page in `dir`.
    pub fn create(dir: &Path) -> io::Result<Self> {
        let path = dir.join(format!("{}-{}.{EXTENSION}", std::process::id(), now()));
        Self::in_file(File::options().read(true).write(true).create_new(true).open(path)?)
    }

    /// Makes a page that only this process can read, for its traces.
    pub fn private() -> io::Result<Self> {
        Self::in_file(
            rustix::fs::memfd_create("rankwarden", rustix::fs::MemfdFlags::CLOEXEC)?.into(),
        )
    }

    fn in_file(file: File) -> io::Result<Self> {
        let mapping = Mapping::writable(file)?;
        let header = mapping.header();
        header.version.store(layout::VERSION, Relaxed);
        header.pid.store(std::process::id().into(), Relaxed);
        header.magic.store(layout::MAGIC, Release);
        Ok(Self { mapping, closed: Mutex::default() })
    }

    /// Says what writes the page.
    pub fn set_source(&self, source: Source) {
        self.mapping.header().source.store(source as u64, Release);
    }

    /// Starts recording a communicator. Fails if the page or its file system is full.
    pub fn open(&self, info: CommInfo<'_>) -> io::Result<Token> {
        let mut closed = self.closed.lock().unwrap_or_else(PoisonError::into_inner);
        let used = self.mapping.slots().len();
        let index = if closed.len() <= KEEP_CLOSED && used < MAX_SLOTS {
            self.mapping.grow(used + 1).map(|()| used).or_else(|e| closed.pop_front().ok_or(e))?
        } else {
            closed.pop_front().ok_or_else(|| io::Error::other("the health page is full"))?
        };
        let slots = self.mapping.slots();
        let slot = slots.get(index).ok_or(io::ErrorKind::UnexpectedEof)?;
        let generation = slot.head.generation.fetch_add(1, Relaxed) + 2;
        fence(Release);
        slot.body().iter().for_each(|word| word.store(0, Relaxed));
        slot.head.id.store(info.id, Relaxed);
        slot.head.size.store(info.size.into(), Relaxed);
        slot.head.rank.store(info.rank.into(), Relaxed);
        for (word, bytes) in slot.head.name.iter().zip(info.name.as_bytes().chunks(8)) {
            let mut padded = [0; 8];
            padded[..bytes.len()].copy_from_slice(bytes);
            word.store(u64::from_le_bytes(padded), Relaxed);
        }
        slot.head.generation.store(generation, Release);
        self.mapping.header().slots.store(slots.len() as u64, Release);
        Ok(Token::new(index, generation).with_index(info.id))
    }

    /// This page's token for the communicator that `theirs` names on another process's page.
    #[inline]
    pub fn same_comm(&self, theirs: Token) -> Option<Token> {
        self.mapping.slots().iter().enumerate().find_map(|(index, slot)| {
            let ours = Token::new(index, slot.head.generation.load(Acquire));
            let ours = ours.with_index(slot.head.id.load(Relaxed));
            (ours.index() == theirs.index() && slot.head.closed.load(Relaxed) == 0).then_some(ours)
        })
    }

    /// Marks the communicator, so that [`PageReader::tagged_trace`](crate::PageReader::tagged_trace)
    /// finds it.
    pub fn tag(&self, comm: Token, tag: u64) {
        self.slot(comm).inspect(|slot| slot.head.tag.store(tag, Release));
    }

    /// Records that the communicator was destroyed or aborted.
    pub fn close(&self, comm: Token) {
        let mut closed = self.closed.lock().unwrap_or_else(PoisonError::into_inner);
        if self.slot(comm).is_some_and(|slot| slot.head.closed.swap(1, Release) == 0) {
            closed.push_back(comm.slot());
        }
    }

    /// Records that communication failed, so that an exit which follows is not taken for a crash.
    /// `None` records that the process has recovered.
    pub fn set_trouble(&self, trouble: Option<Trouble>) {
        let at = TROUBLES.iter().position(|known| Some(*known) == trouble);
        self.mapping.header().trouble.store(at.map_or(0, |at| at as u64 + 1), Release);
    }

    /// Records collective number `seq` of its operation. It has finished after `parts` calls of
    /// [`finish_part`](Self::finish_part); with 0 parts, its end is not known.
    #[inline]
    pub fn issue(&self, comm: Token, seq: u64, signature: Signature, parts: u32) -> Option<Token> {
        let slot = self.slot(comm)?;
        let index = self.push(slot, seq, &signature, parts);
        slot.head.unseen.store((parts == 0).into(), Relaxed);
        slot.head.collectives_upto.store(index + 1, Release);
        extend_lane(&slot.lanes[signature.op as usize], seq, &signature);
        Some(comm.with_index(index))
    }

    /// Like [`issue`](Self::issue), for a collective that has no number and no reported end.
    #[inline]
    pub fn issue_next(&self, comm: Token, signature: Signature) -> Option<Token> {
        let seq = self.slot(comm)?.lanes[signature.op as usize].issued.load(Relaxed);
        self.issue(comm, seq, signature, 0)
    }

    /// Records progress, for an operation that other ranks may not report and that is left out of
    /// the counts. Its token is good only for [`begin_transfer`](Self::begin_transfer).
    #[inline]
    pub fn issue_uncounted(&self, comm: Token) -> Option<Token> {
        let slot = self.slot(comm)?;
        self.mapping.header().issued.fetch_add(1, Relaxed);
        Some(comm.with_index(slot.head.issued.load(Relaxed)))
    }

    /// Records a send or a receive, whose peer is the signature's `root`.
    #[inline]
    pub fn issue_to_peer(&self, comm: Token, signature: Signature, parts: u32) -> Option<Token> {
        let slot = self.slot(comm)?;
        let mut seq = 0;
        if parts > 0 {
            slot.head.sees_exchanges.store(1, Relaxed);
        }
        match find_peer(slot, signature.root?) {
            Some(peer) if signature.op == Op::Send => {
                seq = peer.sends.load(Relaxed) + 1;
                if parts == 0 {
                    peer.sends_finished.fetch_max(seq, Relaxed);
                }
                peer.sends.fetch_add(1, Release);
            }
            Some(peer) => seq = peer.receives.fetch_add(1, Release) + 1,
            None => slot.head.peers_overflowed.store(1, Release),
        }
        Some(comm.with_index(self.push(slot, seq, &signature, parts)))
    }

    /// Records that the operation's end can be reported before it has come.
    #[inline]
    pub fn doubt_end(&self, op: Token) {
        if let Some(entry) = self.slot(op).and_then(|slot| entry(slot, op)) {
            entry.kind.store(entry.kind.load(Relaxed) | layout::ENDS_EARLY, Relaxed);
        }
    }

    /// Records that the operation began to run.
    #[inline]
    pub fn start(&self, op: Token) {
        if let Some(entry) = self.slot(op).and_then(|slot| entry(slot, op))
            && entry.started_at.load(Relaxed) == 0
        {
            entry.started_at.store(now(), Relaxed);
        }
    }

    /// Records that one part of the operation finished.
    #[inline]
    pub fn finish_part(&self, op: Token) {
        let Some(slot) = self.slot(op) else { return };
        slot.head.finishes.fetch_add(1, Relaxed);
        let Some(entry) = entry(slot, op) else { return };
        if entry.parts.fetch_sub(1, Relaxed) != 1 {
            return;
        }
        entry.finished_at.store(now(), Relaxed);
        let signature = layout::unpack(entry.kind.load(Relaxed), 0);
        if !signature.op.is_point_to_point() {
            slot.head.finished_upto.fetch_max(op.index() + 1, Release);
        } else if signature.op == Op::Send
            && let Some(peer) = signature.root.and_then(|peer| find_peer(slot, peer))
        {
            peer.sends_finished.fetch_max(entry.seq.load(Relaxed), Release);
        }
    }

    #[inline]
    pub(crate) fn slot(&self, token: Token) -> Option<&CommSlot> {
        let slot = self.mapping.slots().get(token.slot())?;
        (Token::new(token.slot(), slot.head.generation.load(Acquire)) == token.with_index(0))
            .then_some(slot)
    }

    #[inline]
    fn push(&self, slot: &CommSlot, seq: u64, signature: &Signature, parts: u32) -> u64 {
        self.mapping.header().issued.fetch_add(1, Relaxed);
        let index = slot.head.issued.fetch_add(1, Relaxed);
        let entry = &slot.ring[index as usize % RING];
        entry.tag.store(0, Relaxed);
        fence(Release);
        entry.seq.store(seq, Relaxed);
        entry.count.store(signature.count, Relaxed);
        entry.kind.store(layout::pack_kind(signature), Relaxed);
        entry.parts.store(parts.into(), Relaxed);
        entry.issued_at.store(now(), Relaxed);
        entry.started_at.store(0, Relaxed);
        entry.finished_at.store(0, Relaxed);
        entry.tag.store(index + 1, Release);
        index
    }
}

/// The operation's entry, unless the ring has moved past it.
#[inline]
fn entry(slot: &CommSlot, op: Token) -> Option<&Entry> {
    let entry = &slot.ring[op.index() as usize % RING];
    (entry.tag.load(Acquire) == op.index() + 1).then_some(entry)
}

#[inline]
fn extend_lane(lane: &LaneRecord, seq: u64, signature: &Signature) {
    let version = lane.version.fetch_or(1, Acquire);
    let next = seq.saturating_add(1);
    if version % 2 == 1 {
        // Another thread is in this lane. Waiting is not allowed, so the digest is given up.
        lane.broken.store(1, Release);
        lane.issued.fetch_max(next, Release);
        return;
    }
    fence(Release);
    if lane.issued.fetch_max(next, Relaxed) != seq {
        lane.broken.store(1, Relaxed);
    }
    let sum = lane.sum.load(Relaxed).wrapping_add(signature.hash_at(seq));
    lane.sum.store(sum, Relaxed);
    lane.last_count.store(signature.count, Relaxed);
    lane.last_kind.store(layout::pack_kind(signature), Relaxed);
    let reached = STRIDES.iter().take_while(|stride| next.is_multiple_of(**stride)).count();
    lane.sums_at_strides[..reached].iter().for_each(|kept: &AtomicU64| kept.store(sum, Relaxed));
    lane.version.store(version + 2, Release);
}

#[inline]
fn find_peer(slot: &CommSlot, peer: u32) -> Option<&Peer> {
    find_place(&slot.peers, peer, |place| &place.key)
}

/// Finds or claims the peer's place in a table, with a bounded search.
#[inline]
pub fn find_place<T>(table: &[T; PEERS], peer: u32, key_of: fn(&T) -> &AtomicU64) -> Option<&T> {
    let key = u64::from(peer) + 1;
    // Pipeline peers lie at multiples of a power of two, which must not share a place.
    let home = peer as usize + peer as usize / PEERS * 37;
    (home..home + 16).map(|at| &table[at % PEERS]).find(|place| match key_of(place).load(Acquire) {
        0 => key_of(place)
            .compare_exchange(0, key, Release, Acquire)
            .map_or_else(|k| k == key, |_| true),
        taken => taken == key,
    })
}

/// `CLOCK_MONOTONIC` in nanoseconds, which the vDSO serves without a system call.
#[inline]
pub fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
