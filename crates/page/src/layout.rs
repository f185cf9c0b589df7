//! Version 1 of the page: a header, then one slot for each communicator.
//!
//! Every field is a native-endian 64-bit atomic, so any bytes are a valid page and the writer can
//! use it without `unsafe`. In a reader's copy of a record, the word `W` is a plain `u64`. A later
//! version may use the spare words but may not move a field.

use std::sync::atomic::AtomicU64;

use rankwarden_protocol::{DataType, Op, Route, Signature, Symptom};

use crate::Trouble;

pub const MAGIC: u64 = u64::from_le_bytes(*b"RWHEALTH");
pub const VERSION: u64 = 1;

/// Communicators that a process can have open at once. Further ones go unrecorded.
pub const MAX_SLOTS: usize = 1024;
/// Recent operations kept for each communicator.
pub const RING: usize = 1024;
/// Point-to-point peers counted for each communicator.
pub const PEERS: usize = 512;
/// Unfinished network transfers kept for each communicator.
pub const TRANSFERS: usize = 256;
/// Steps of one transfer that can be under way at once, as in NCCL.
pub const STEPS: u64 = 8;
/// One lane for each code of [`Op`].
pub const LANES: usize = 16;
/// A lane keeps its digest at the latest multiple of each of these. Ranks that are read at
/// different moments still have one in common.
pub const STRIDES: [u64; 5] = [8, 64, 512, 4096, 32_768];

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Header<W = AtomicU64> {
    /// Written last.
    pub magic: W,
    pub version: W,
    pub pid: W,
    /// Slots that the file has room for.
    pub slots: W,
    /// Grows with every operation that is issued, on any communicator, counted or not.
    pub issued: W,
    /// The last error on a communicator, until the process gets over it: see [`TROUBLES`].
    pub trouble: W,
    /// The code of the [`Source`](rankwarden_protocol::Source) that writes the page.
    pub source: W,
    pub spare: [W; 9],
}

#[repr(C)]
pub struct CommSlot {
    pub head: SlotHead,
    pub lanes: [LaneRecord; LANES],
    pub peers: [Peer; PEERS],
    pub ring: [Entry; RING],
    pub transfers: [TransferRecord; TRANSFERS],
    pub traffic: [TrafficRecord; PEERS],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct SlotHead<W = AtomicU64> {
    /// Odd while the slot is being given to a communicator, 0 before the first time.
    pub generation: W,
    pub id: W,
    pub size: W,
    pub rank: W,
    pub name: [W; 8],
    pub closed: W,
    /// Set if there were more than [`PEERS`] peers.
    pub peers_overflowed: W,
    /// comm-lib's id for the communicator, where the plugin records one of comm-lib's.
    pub tag: W,
    pub spare: [W; 9],
    /// Operations issued. Operation `i` is at `ring[i % RING]`.
    pub issued: W,
    /// One past the latest collective issued, counted like `issued`.
    pub collectives_upto: W,
    /// Set if the end of that collective will not be reported.
    pub unseen: W,
    /// Set once a send or a receive is issued whose end will be reported.
    pub sees_exchanges: W,
    pub spare_issuing: [W; 4],
    /// Grows whenever a part of an operation finishes. Another thread writes this cache line.
    pub finishes: W,
    /// One past the latest finished collective. Events get lost, so it clears all earlier ones.
    pub finished_upto: W,
    /// The next transfer's number. Transfer `i` is at `transfers[i % TRANSFERS]`.
    pub transfers_begun: W,
    pub spare_finishing: [W; 5],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct LaneRecord<W = AtomicU64> {
    /// Odd while the lane is being written.
    pub version: W,
    /// One past the highest sequence number.
    pub issued: W,
    /// Set once a sequence number was skipped or repeated: the sums then mean nothing.
    pub broken: W,
    pub sum: W,
    pub last_count: W,
    pub last_kind: W,
    pub sums_at_strides: [W; STRIDES.len()],
    pub spare: [W; 5],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Peer<W = AtomicU64> {
    /// The peer's rank plus one; 0 for a free place.
    pub key: W,
    pub sends: W,
    pub receives: W,
    /// The number of the latest finished send.
    pub sends_finished: W,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Entry<W = AtomicU64> {
    /// The operation's index plus one; 0 while the entry is being written.
    pub tag: W,
    /// For a send or a receive, its number among those with its peer.
    pub seq: W,
    pub count: W,
    pub kind: W,
    /// Parts (NCCL's channels) that have yet to finish.
    pub parts: W,
    /// `CLOCK_MONOTONIC` in nanoseconds, which also orders operations across communicators.
    pub issued_at: W,
    pub started_at: W,
    pub finished_at: W,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct TransferRecord<W = AtomicU64> {
    /// The transfer's number plus one; 0 for a free place.
    pub tag: W,
    /// Its operation's index plus one.
    pub operation: W,
    pub route: W,
    pub steps: W,
    /// Steps finished.
    pub finished: W,
    /// Byte `i % STEPS` holds the stage of step `i`.
    pub stages: W,
    pub moved_at: W,
    /// One more than the rank whose send this process relays; 0 for its own transfers.
    pub relayed_for: W,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct TrafficRecord<W = AtomicU64> {
    /// As in [`Peer`].
    pub key: W,
    /// Bytes.
    pub sent: W,
    pub received: W,
}

const _: () = assert!(size_of::<Header>() == 128 && size_of::<CommSlot>() == 112_960);

/// The length of a file with this many slots.
pub const fn file_len(slots: usize) -> usize {
    size_of::<Header>() + slots * size_of::<CommSlot>()
}

/// Set in an entry's `kind` if its end can be reported before it has come.
pub const ENDS_EARLY: u64 = 1 << 15;

/// All of a signature but its count, in one word.
#[inline]
pub fn pack_kind(signature: &Signature) -> u64 {
    let root = signature.root.map_or(0, |root| u64::from(root) + 1);
    signature.op as u64 | (signature.data_type as u64) << 8 | root << 16
}

#[inline]
pub fn unpack(kind: u64, count: u64) -> Signature {
    Signature {
        op: Op::from_code(kind as u8),
        data_type: DataType::from_code(((kind & !ENDS_EARLY) >> 8) as u8),
        root: (kind >> 16).checked_sub(1).map(|root| root as u32),
        count,
    }
}

#[inline]
pub fn pack_route(route: Route) -> u64 {
    u64::from(route.sending) | u64::from(route.channel) << 8 | u64::from(route.peer) << 16
}

#[inline]
pub fn unpack_route(word: u64) -> Route {
    Route { sending: word & 1 == 1, channel: (word >> 8) as u8, peer: (word >> 16) as u32 }
}

/// What `Header::trouble` can hold; the code is the place here plus one.
pub const TROUBLES: [Trouble; 4] = [
    Trouble::Symptom(Symptom::LostPeer),
    Trouble::Symptom(Symptom::Timeout),
    Trouble::Symptom(Symptom::Disagreement),
    Trouble::Nan,
];
