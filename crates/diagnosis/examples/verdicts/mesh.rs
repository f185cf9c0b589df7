//! The evidence of a 3-D parallel job of any size, as agents read it from health pages.
//!
//! A node's eight ranks split tensors, eight nodes make a pipeline, and the ranks at the same place in
//! each pipeline share their data. Every step ends with a tree all-reduce of the whole world.

use std::time::Duration;

use rankwarden_protocol::{
    Collective, CommState, DataType, Digest, Exit, Frame, Lane, Op, PeerCounts, Position, Process,
    Rank, RankEvidence, Route, Signature, Stage, Transfer, Unfinished, Waited, Wants,
};

pub const NODE: u32 = 8;
const PIPELINE: u32 = 8 * NODE;
/// These three are the health page's.
const STRIDES: [u64; 6] = [1, 8, 64, 512, 4096, 32_768];
const SAMPLES: u64 = 32;
const RING: u64 = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    None,
    Straggler,
    Crashed,
    Absent,
    Frozen,
    /// The world hangs in a collective that the culprit has called with another size.
    Mismatch,
    /// That collective has finished, and only the digests show it.
    PastMismatch,
    GpuStuck,
    Link,
}

/// A job at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Mesh {
    pub size: u32,
    /// How many steps it has finished.
    pub step: u64,
    pub fault: Fault,
    pub culprit: Rank,
    /// For how long the fault has stood.
    pub since: Duration,
}

#[derive(Clone, Copy, PartialEq)]
enum Group {
    World,
    Tensor,
    Stages,
    Data,
}

impl Mesh {
    /// A rank at this stage of a pipeline in the middle of the job.
    pub fn pick(size: u32, stage: u32) -> Rank {
        size / 2 / PIPELINE * PIPELINE + stage * NODE % PIPELINE + 5
    }

    pub fn rank(&self, rank: Rank, wants: &Wants) -> RankEvidence {
        let (since, is_culprit) = (self.since, rank == self.culprit);
        let groups = [Group::World, Group::Tensor, Group::Stages, Group::Data];
        let frame = |line| Frame {
            file: "/opt/trainer/model/transformer.py".into(),
            line,
            function: "forward".into(),
            code: Some("hidden = self.attention(hidden, mask)".into()),
        };
        RankEvidence {
            rank,
            node: Some(format!("n{}", rank / NODE)),
            process: match self.fault {
                Fault::Crashed if is_culprit => Process::Exited { exit: Exit::Signal(9), since },
                Fault::Frozen if is_culprit => Process::Stopped { since },
                _ => Process::Running,
            },
            quiet: since,
            idle: since,
            silent: since,
            operations: self.step * 161,
            comms: groups.map(|group| self.comm(group, rank, wants)).into(),
            stack: wants.stacks.contains(&rank).then(|| (1..30).map(frame).collect()),
            ..RankEvidence::default()
        }
    }

    fn comm(&self, group: Group, rank: Rank, wants: &Wants) -> CommState {
        let pipeline = rank / PIPELINE * PIPELINE;
        // The members are every `stride`th rank from `first`, up to `end`.
        let (first, stride, end) = match group {
            Group::World => (0, 1, self.size),
            Group::Tensor => (rank / NODE * NODE, 1, rank / NODE * NODE + NODE),
            Group::Stages => (pipeline + rank % NODE, NODE, pipeline + PIPELINE),
            Group::Data => (rank % PIPELINE, PIPELINE, self.size),
        };
        let size = (end.min(self.size) - first).div_ceil(stride);
        let local_rank = (rank - first) / stride;
        let id =
            format!("{:016x}", signature(Op::Other).hash_at(u64::from(first) * 4 + group as u64));
        let mut position = self.position(group, local_rank, size);
        self.strike(group, rank, &mut position);
        if let Some(&Lane { op: Some(op), issued, last: Some(last), .. }) = position.lanes.first() {
            if wants.times {
                position.waited = self.times(op, rank);
            }
            let past = |seq| Collective {
                seq,
                signature: if seq + 1 == issued { last } else { signature(op) },
            };
            let ring = issued.saturating_sub(RING)..issued;
            position.history = wants.histories.contains(&id).then(|| ring.map(past).collect());
        }
        CommState {
            id,
            name: None,
            source: rankwarden_protocol::Source::PluginFull,
            size,
            local_rank,
            closed: false,
            position: Some(position),
            timeout: None,
        }
    }

    /// At the end of a step.
    fn position(&self, group: Group, local_rank: u32, size: u32) -> Position {
        let per_step: &[_] = match group {
            Group::World => &[(Op::AllReduce, 1)],
            Group::Tensor => &[(Op::AllGather, 56), (Op::ReduceScatter, 56), (Op::AllReduce, 8)],
            Group::Stages => &[],
            Group::Data => &[(Op::ReduceScatter, 4), (Op::AllGather, 4)],
        };
        let count = 8 * self.step;
        let neighbours = [local_rank.wrapping_sub(1), local_rank + 1].into_iter();
        let peers = neighbours.filter(|peer| group == Group::Stages && *peer < size).map(|peer| {
            PeerCounts {
                peer,
                sends: count,
                receives: count,
                sent: Some(count),
                ..Default::default()
            }
        });
        let last = Collective { seq: self.step - 1, signature: signature(Op::AllReduce) };
        Position {
            lanes: per_step
                .iter()
                .map(|(op, each)| lane(signature(*op), each * self.step))
                .collect(),
            unfinished: Unfinished::Nothing,
            doubtful: (group == Group::World).then_some((last, self.step)),
            peers: Some(peers.collect()),
            ..Position::default()
        }
    }

    /// Takes the rank on to where the fault holds it.
    fn strike(&self, group: Group, rank: Rank, position: &mut Position) {
        let culprit = self.culprit;
        let is_culprit = rank == culprit;
        let shares = |span| rank / span == culprit / span;
        match (self.fault, group) {
            (Fault::Crashed | Fault::Absent | Fault::Frozen, _) if !is_culprit => match group {
                Group::Tensor if shares(NODE) => enter(position, 0),
                Group::Data if !shares(PIPELINE) => enter(position, 0),
                Group::Stages if shares(PIPELINE) && !shares(NODE) => {
                    let peers = position.peers.iter_mut().flatten();
                    let nearer =
                        if rank < culprit { peers.last() } else { peers.min_by_key(|it| it.peer) };
                    nearer.into_iter().for_each(|peer| peer.receives += 1);
                }
                _ => {}
            },
            (Fault::Mismatch, Group::World) => enter(position, is_culprit.into()),
            (Fault::PastMismatch, Group::World) => {
                enter(position, is_culprit.into());
                *position = Position {
                    lanes: std::mem::take(&mut position.lanes),
                    unfinished: Unfinished::Nothing,
                    ..Position::default()
                };
            }
            (Fault::GpuStuck, Group::World) => {
                enter(position, 0);
                position.started = Some(!is_culprit);
            }
            (Fault::Link, Group::World) => {
                enter(position, 0);
                let transfer = |peer, sending, waits_for| Transfer {
                    operation: self.step,
                    route: Route { peer, channel: 0, sending },
                    relayed_for: None,
                    step: 3,
                    steps: 8,
                    waits_for,
                    moved_at: 0,
                };
                let (next, before) = ((rank + 1) % self.size, (rank + self.size - 1) % self.size);
                let send = if is_culprit { Stage::Network } else { Stage::Gpu };
                position.transfers =
                    vec![transfer(next, true, send), transfer(before, false, Stage::Peer)];
            }
            _ => {}
        }
    }

    /// A straggler keeps everybody waiting for 50 ms in each 100.
    fn times(&self, op: Op, rank: Rank) -> Vec<Waited> {
        let is_kept = self.fault == Fault::Straggler && rank != self.culprit;
        let sample = |seq: u64| Waited {
            op,
            seq,
            micros: 2000 + (seq + u64::from(rank)) % 500 + if is_kept { 50_000 } else { 0 },
            at: seq * 100_000,
            ..Waited::default()
        };
        (self.step - SAMPLES..self.step).map(sample).collect()
    }
}

/// Issues and starts one more collective in the first lane, with `extra` elements.
fn enter(position: &mut Position, extra: u64) {
    position.lanes.iter_mut().for_each(|lane| lane.finished = lane.issued);
    let Lane { issued: seq, last, .. } = position.lanes[0];
    let last = last.unwrap_or_default();
    let signature = Signature { count: last.count + extra, ..last };
    position.lanes[0] = Lane { finished: seq, ..lane(signature, seq + 1) };
    position.unfinished = Unfinished::Oldest(Collective { seq, signature });
    (position.order, position.started, position.doubtful) = (Some(seq), Some(true), None);
}

/// The sums are no running sums. They are as long, and agree between the same ranks.
fn lane(last: Signature, issued: u64) -> Lane {
    let digest = |stride| {
        let upto = issued - issued % stride;
        Digest { upto, sum: if upto == issued { last } else { signature(last.op) }.hash_at(upto) }
    };
    let mut digests = Vec::from(STRIDES.map(digest));
    digests.dedup_by_key(|digest| digest.upto);
    Lane { op: Some(last.op), issued, finished: 0, last: Some(last), digests }
}

fn signature(op: Op) -> Signature {
    Signature { op, count: 50_331_648, data_type: DataType::Bf16, root: None }
}
