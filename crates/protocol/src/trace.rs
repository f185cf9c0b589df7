//! What one rank's communicator is doing, in detail. Traces go into dumps and bundles; reports carry
//! only the [`Position`](crate::Position).
//!
//! Times are nanoseconds of the node's `CLOCK_MONOTONIC`.

use serde::{Deserialize, Serialize};

use crate::Signature;

/// One communicator's operations, network transfers and traffic.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Trace {
    /// The communicator's id, as in [`CommState`](crate::CommState).
    pub id: String,
    /// Its name, or nothing.
    pub name: String,
    /// This rank's number within it.
    pub rank: u32,
    /// When this was read.
    pub read_at: u64,
    /// The latest operations that have finished, oldest first.
    pub past: Vec<TracedOperation>,
    /// Those that have started and not finished.
    pub current: Vec<TracedOperation>,
    /// The oldest of those that have not started.
    pub pending: Vec<TracedOperation>,
    /// The latest of those whose start and end are not reported.
    pub unseen: Vec<TracedOperation>,
    /// Network transfers that have not finished.
    pub transfers: Vec<Transfer>,
    /// Network traffic, by peer.
    pub peers: Vec<Traffic>,
}

/// One operation and its times.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TracedOperation {
    /// Its place among all of the communicator's operations, from 1.
    pub number: u64,
    /// What was asked for.
    #[serde(flatten)]
    pub signature: Signature,
    /// When it was issued.
    pub issued_at: u64,
    /// When it was seen to start.
    pub started_at: Option<u64>,
    /// When it was seen to finish.
    pub finished_at: Option<u64>,
}

/// The peer, channel and direction of a transfer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    /// The other end's rank within the communicator.
    pub peer: u32,
    /// NCCL's channel. On TCP, 0 for collectives and 1 for sends and receives.
    pub channel: u8,
    /// Whether this rank sends.
    pub sending: bool,
}

/// One operation's data, on its way to or from one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transfer {
    /// The operation's [`number`](TracedOperation::number).
    pub operation: u64,
    /// Its peer, channel and direction.
    #[serde(flatten)]
    pub route: Route,
    /// The communicator's rank whose send it is, if this rank only relays it (NCCL's PXN).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub relayed_for: Option<u32>,
    /// The oldest step that has not finished, from 0.
    pub step: u32,
    /// How many steps there are; 0 if that is not known.
    pub steps: u32,
    /// What that step waits for.
    pub waits_for: Stage,
    /// When it began, or last finished a step.
    pub moved_at: u64,
}

/// What a step of a transfer waits for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[repr(u8)]
pub enum Stage {
    /// This rank's GPU, to produce or to consume the data.
    Gpu = 1,
    /// The peer, to make room for the data or to send it.
    Peer = 2,
    /// The network, to take the data.
    Network = 3,
    /// The data has arrived, and is being flushed to the GPU.
    Flush = 4,
    /// The step has not begun.
    #[default]
    #[serde(other)]
    Start = 0,
}

impl Stage {
    /// The inverse of `as u8`.
    pub fn from_code(code: u8) -> Self {
        let known = [Self::Gpu, Self::Peer, Self::Network, Self::Flush];
        known.into_iter().find(|stage| *stage as u8 == code).unwrap_or_default()
    }
}

/// All network traffic with one peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Traffic {
    /// The peer's rank within the communicator.
    pub peer: u32,
    /// Bytes handed to the network.
    pub sent_bytes: u64,
    /// Bytes that have arrived.
    pub received_bytes: u64,
    /// Unfinished transfers to it.
    pub unfinished_sends: u32,
    /// Unfinished transfers from it.
    pub unfinished_receives: u32,
}

/// The name under which comm-lib makes an NCCL communicator. The plugin keeps the tag on its page,
/// by which comm-lib learns that the communicator is recorded already.
pub fn tag_name(tag: u64, name: &str) -> String {
    format!("{name}{TAG}{tag:x}")
}

/// The inverse of [`tag_name`]. Other programs' names have no tag.
pub fn split_tag(name: &str) -> (Option<u64>, &str) {
    let tagged = name.rsplit_once(TAG);
    let tagged = tagged.and_then(|(name, tag)| Some((u64::from_str_radix(tag, 16).ok()?, name)));
    tagged.map_or((None, name), |(tag, name)| (Some(tag), name))
}

const TAG: &str = "@rankwarden-comm:";
