//! How far one rank has come on one communicator.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::evidence::millis;
use crate::{Collective, Op, Signature, Source, Transfer};

/// One rank's side of one communicator.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CommState {
    /// The same on all of its ranks, and on no other communicator of the attempt.
    pub id: String,
    /// What the program calls it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Where it is read from.
    #[serde(skip_serializing_if = "Source::is_unnamed")]
    pub source: Source,
    /// How many ranks it has.
    pub size: u32,
    /// This rank's number within it.
    pub local_rank: u32,
    /// Whether this rank has destroyed or aborted it.
    pub closed: bool,
    /// How far this rank has come. `None` if only its membership is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub position: Option<Position>,
    /// The timeout that the program has given it. Given only during a stall.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<GroupTimeout>,
}

/// How long a framework lets a rank wait in a collective.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct GroupTimeout {
    /// Its length. [`Duration::MAX`] if the program has switched it off.
    #[serde(with = "millis")]
    pub length: Duration,
    /// Whether it ends in an error that the program may catch and survive, as on Gloo.
    pub is_catchable: bool,
}

/// How far one rank has come on one communicator.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Position {
    /// Its sequences of collectives. It has issued nothing in a lane that is not listed.
    pub lanes: Vec<Lane>,
    /// Whether it is in a collective.
    pub unfinished: Unfinished,
    /// When it issued that oldest collective, as any number that grows with all of this rank's
    /// operations. It orders one rank's communicators, and means nothing across ranks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub order: Option<u64>,
    /// Whether that collective has begun to run on its GPU, where starts are recorded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started: Option<bool>,
    /// Its last finished collective and that one's `order`, if the end may have been reported early
    /// and nothing has started on this communicator since.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub doubtful: Option<(Collective, u64)>,
    /// Its network transfers that have not moved for a second or more.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub transfers: Vec<Transfer>,
    /// How long it spent in its latest finished collectives, oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub waited: Vec<Waited>,
    /// Its sends and receives, by peer. `None` where they are not recorded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peers: Option<Vec<PeerCounts>>,
    /// Whether it is known not to wait for any of those, though some may be open.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_outside_exchanges: bool,
    /// Its recent collectives, oldest first; given when asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub history: Option<Vec<Collective>>,
}

impl Position {
    /// How many collectives it has issued in the lane of `op`.
    pub fn issued(&self, op: Option<Op>) -> u64 {
        self.lanes.iter().find(|lane| lane.op == op).map_or(0, |lane| lane.issued)
    }

    /// Its oldest unfinished collective, if it is known to have one.
    pub fn oldest(&self) -> Option<Collective> {
        match self.unfinished {
            Unfinished::Oldest(collective) => Some(collective),
            Unfinished::Nothing | Unfinished::Unseen => None,
        }
    }

    /// Its traffic with the communicator's rank `peer`, if such traffic is recorded.
    pub fn with_peer(&self, peer: u32) -> Option<PeerCounts> {
        let found = self.peers.as_ref()?.iter().find(|counts| counts.peer == peer);
        Some(found.copied().unwrap_or(PeerCounts { peer, ..PeerCounts::default() }))
    }
}

/// One rank's time in one collective. All ranks leave it together, so the one that came last has
/// spent the least, and no two clocks need be compared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Waited {
    /// The operation.
    pub op: Op,
    /// Its place in its lane, from 0.
    pub seq: u64,
    /// How many of the lane's next collectives are counted in with it.
    #[serde(default)]
    pub more: u32,
    /// Microseconds from its start, or else from its issue, to its end.
    pub micros: u64,
    /// Microseconds of the rank's own clock at its end, from any origin.
    pub at: u64,
    /// A bit for each of its collectives that `micros` leaves out, because the end was not seen.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub untimed: u32,
    /// The most microseconds that those can have taken.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub untimed_micros: u32,
}

fn is_zero(number: &u32) -> bool {
    *number == 0
}

/// Whether a rank has a collective in flight on a communicator.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "kebab-case")]
pub enum Unfinished {
    /// All that it issued has finished.
    Nothing,
    /// This is the oldest that has not.
    Oldest(Collective),
    /// Its source does not see collectives finish.
    #[default]
    #[serde(other)]
    Unseen,
}

/// Collectives that share one sequence of numbers. NCCL numbers each operation by itself;
/// PyTorch's flight recorder has one sequence for a whole group.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lane {
    /// The operation, or `None` for a sequence that all operations share.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub op: Option<Op>,
    /// How many the rank has issued.
    pub issued: u64,
    /// How many of them it is known to have finished, beyond what [`Position::unfinished`] shows.
    pub finished: u64,
    /// The latest of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last: Option<Signature>,
    /// Digests of their signatures. A lane that lost an event has none.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub digests: Vec<Digest>,
}

/// The wrapping sum of [`Signature::hash_at`] over a lane's first `upto` collectives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digest {
    /// How many collectives it covers.
    pub upto: u64,
    /// The sum.
    pub sum: u64,
}

/// Point-to-point operations between a rank and one peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PeerCounts {
    /// The peer's rank within the communicator.
    pub peer: u32,
    /// Sends issued.
    pub sends: u64,
    /// Receives issued.
    pub receives: u64,
    /// Whether a send is known to be unfinished. A small send finishes before it is received.
    pub sending: bool,
    /// How many sends have finished, where that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sent: Option<u64>,
    /// How many of the sends and of the receives were issued after this rank's earliest unfinished
    /// collective, on any communicator. Zero where that is not known.
    pub queued: [u64; 2],
}

impl PeerCounts {
    /// Sends that no collective is known to hold back.
    pub fn due_sends(self) -> u64 {
        self.sends.saturating_sub(self.queued[0])
    }

    /// Receives that no collective is known to hold back.
    pub fn due_receives(self) -> u64 {
        self.receives.saturating_sub(self.queued[1])
    }

    /// Sends that are not known to be unfinished.
    pub fn finished_sends(self) -> u64 {
        self.sent.unwrap_or(self.sends.saturating_sub(self.sending.into()))
    }
}
