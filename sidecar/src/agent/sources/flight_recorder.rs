//! One of PyTorch's flight recorders in a running rank, as `shim/_rankwarden/monitor.py` shows it.

use std::path::Path;
use std::time::Duration;

use rankwarden_evidence::Dump;
use rankwarden_protocol::{CommState, PeerCounts, Position, Source};
use serde::Deserialize;

use super::CollectiveSource;
use crate::rank_files;

pub const MAX_DUMP_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    Gloo,
    Nccl,
}

impl Backend {
    fn name(self) -> &'static str {
        match self {
            Self::Gloo => "gloo",
            Self::Nccl => "nccl",
        }
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct RecorderState {
    /// Grows when an operation begins or ends.
    changes: u64,
    operations: u64,
    /// Whether the dump is from after the last change.
    is_dumped: bool,
    /// The first record since `init_process_group`.
    first_record: u64,
    groups: Vec<Group>,
}

#[derive(Debug, Deserialize)]
struct Group {
    name: String,
    description: String,
    size: u32,
    rank: u32,
    /// Whether its numbers may differ between ranks that agree.
    is_unreliable: bool,
    /// On Gloo: a peer, sends and receives for each peer.
    exchanges: Option<Vec<(u32, u64, u64)>>,
}

/// What the rest of the shim's state says.
#[derive(Clone, Copy, Default)]
pub struct ShimStatus {
    /// How many times the process has called `init_process_group`.
    pub world: u32,
    pub waits_in_exchange: bool,
    /// Whether the rank cannot have moved on since the state was written.
    pub is_current: bool,
}

pub struct Recorder {
    kind: Backend,
    state: RecorderState,
    context: ShimStatus,
    dump: Option<Dump>,
    /// Time since an operation was last seen to begin.
    since_issued: Duration,
}

impl Recorder {
    pub fn new(kind: Backend) -> Self {
        let (state, context, dump, since_issued) = Default::default();
        Self { kind, state, context, dump, since_issued }
    }

    /// `path` is that of the shim's state, and `step` the time since the last call.
    pub fn update(
        &mut self,
        state: RecorderState,
        context: ShimStatus,
        path: &Path,
        step: Duration,
    ) {
        let has_issued = state.operations != self.state.operations;
        self.since_issued = if has_issued { Duration::ZERO } else { self.since_issued + step };
        if !state.is_dumped || !context.is_current {
            self.dump = None;
        } else if self.dump.is_none() || self.state.changes != state.changes {
            let path = path.with_extension(format!("{}.flight", self.kind.name()));
            self.dump = rank_files::read(&path, MAX_DUMP_BYTES)
                .and_then(|json| Dump::from_json(&json).ok())
                .map(|dump| dump.since(state.first_record));
        }
        if let Some(dump) = self.dump.as_mut().filter(|_| self.kind == Backend::Gloo) {
            dump.retire_timed_out(self.since_issued);
        }
        (self.state, self.context) = (state, context);
    }

    /// The process's rank in its first group.
    pub fn rank(&self) -> Option<u32> {
        self.state.groups.first().map(|world| world.rank)
    }

    /// Whether all that it issued has finished, if a dump is at hand.
    pub fn is_at_rest(&self) -> Option<bool> {
        self.dump.as_ref().map(Dump::is_at_rest)
    }

    fn position(&self, group: &Group) -> Option<Position> {
        let mut position = self.dump.as_ref()?.position(&group.name)?;
        if self.kind == Backend::Gloo {
            // A send on Gloo lasts until its receive is posted, so the counts tell all.
            let counts = |&(peer, sends, receives): &(u32, u64, u64)| PeerCounts {
                peer,
                sends,
                receives,
                sending: sends > 0,
                sent: Some(sends),
                queued: [0; 2],
            };
            position.peers = group.exchanges.as_ref().map(|all| all.iter().map(counts).collect());
            position.is_outside_exchanges = !self.context.waits_in_exchange;
        }
        Some(position)
    }
}

impl CollectiveSource for Recorder {
    fn source(&self) -> Source {
        match self.kind {
            Backend::Gloo => Source::GlooRecorder,
            Backend::Nccl => Source::NcclRecorder,
        }
    }

    fn counters(&self) -> (u64, u64) {
        (self.state.operations, self.state.changes)
    }

    /// It has no digests, so it always gives its history.
    fn read(&self, _: &dyn Fn(&str) -> bool, _: bool) -> Vec<CommState> {
        let comm = |group: &Group| {
            let described = !["", "undefined"].contains(&group.description.as_str());
            CommState {
                id: format!("{}:{}:{}", self.kind.name(), self.context.world, group.name),
                name: Some(if described { &group.description } else { &group.name }.clone()),
                source: self.source(),
                size: group.size,
                local_rank: group.rank,
                closed: false,
                position: self.position(group),
                timeout: None,
            }
        };
        self.state.groups.iter().filter(|group| !group.is_unreliable).map(comm).collect()
    }
}
