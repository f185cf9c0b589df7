//! One rank's position on one communicator, as a health page or a flight recorder would show it.

use rankwarden_protocol::{
    Collective, Digest, Lane, Op, PeerCounts, Position, Route, Stage, Transfer, Unfinished, Waited,
};

use crate::program::{Micros, Place, SECOND};
use crate::run::Times;
use crate::scene::{Reporter, Scene, Source};

/// A page keeps a lane's digest at the latest multiple of each of these.
const STRIDES: [u64; 3] = [8, 64, 512];
const WAITS_KEPT: usize = 32;

/// A collective that the rank has issued.
struct Entry {
    index: usize,
    collective: Collective,
    times: Times,
}

pub struct View<'a> {
    scene: &'a Scene,
    reporter: &'a Reporter,
    rank: usize,
    group: usize,
    now: Micros,
    /// The calls that the rank has issued on the group.
    calls: Vec<Place>,
}

impl<'a> View<'a> {
    pub fn new(scene: &'a Scene, rank: usize, group: usize, now: Micros) -> Self {
        let calls = (0..scene.run.issued(rank, now).len()).map(|index| Place { rank, index });
        let calls = calls.filter(|place| scene.job.meeting(*place).group == group).collect();
        Self { scene, reporter: &scene.reporters[rank], rank, group, now, calls }
    }

    /// The number that the source gives to one of the rank's collectives.
    pub fn seq(&self, index: usize) -> Option<u64> {
        self.entries().iter().find(|entry| entry.index == index).map(|entry| entry.collective.seq)
    }

    pub fn page(&self, with_history: bool) -> Position {
        let mut entries = self.entries();
        let lanes = self.lanes(&entries);
        entries.retain(|entry| Some(entry.index) != self.reporter.lost_issue);
        let mut position = Position {
            lanes,
            unfinished: if entries.is_empty() { Unfinished::Nothing } else { Unfinished::Unseen },
            peers: Some(self.peers()),
            history: with_history.then(|| entries.iter().map(|entry| entry.collective).collect()),
            ..Position::default()
        };
        if self.scene.source == Source::Full {
            self.note_oldest(&entries, true, &mut position);
            position.transfers = self.transfers();
            position.waited = self.waited(&entries);
        }
        position
    }

    /// `None` if the ring has moved past the group.
    pub fn dump(&self) -> Option<Position> {
        let kept = self.scene.run.issued(self.rank, self.now).len().saturating_sub(self.scene.ring);
        if kept > 0 && self.calls.last().is_none_or(|last| last.index < kept) {
            return None;
        }
        let mut entries = self.entries();
        entries.retain(|entry| entry.index >= kept);
        let lane = entries.last().map(|Entry { collective, .. }| Lane {
            issued: collective.seq + 1,
            last: Some(collective.signature),
            ..Lane::default()
        });
        let mut position = Position {
            lanes: lane.into_iter().collect(),
            peers: Some(self.peers()),
            history: Some(entries.iter().map(|entry| entry.collective).collect()),
            ..Position::default()
        };
        self.note_oldest(&entries, self.scene.timing, &mut position);
        Some(position)
    }

    fn entries(&self) -> Vec<Entry> {
        let mut issued = [0; 16];
        let entry = |place: &Place| {
            let signature = self.scene.job.call(*place).signature;
            if self.scene.shows_by_peer(signature.op) {
                return None;
            }
            let lane = if self.scene.source == Source::Dumps { 0 } else { signature.op as usize };
            issued[lane] += 1;
            let collective = Collective { seq: issued[lane] - 1, signature };
            Some(Entry { index: place.index, collective, times: self.scene.run.times(*place) })
        };
        self.calls.iter().filter_map(entry).collect()
    }

    fn is_seen_to_end(&self, entry: &Entry) -> bool {
        entry.times.finished <= self.now && Some(entry.index) != self.reporter.lost_end
    }

    fn note_oldest(&self, entries: &[Entry], starts: bool, position: &mut Position) {
        let done = entries.iter().rposition(|entry| self.is_seen_to_end(entry));
        position.unfinished = Unfinished::Nothing;
        if let Some(oldest) = entries.get(done.map_or(0, |done| done + 1)) {
            let lost = self.reporter.lost_start && Some(oldest.index) == self.reporter.lost_end;
            position.unfinished = Unfinished::Oldest(oldest.collective);
            position.order = Some(self.reporter.clock + oldest.times.issued);
            for lane in position.lanes.iter_mut().filter(|lane| lane.op.is_some()) {
                let mut open = entries.iter().filter(|entry| entry.index >= oldest.index);
                let first = open.find(|entry| Some(entry.collective.signature.op) == lane.op);
                lane.finished = first.map_or(lane.issued, |entry| entry.collective.seq);
            }
            position.started = starts.then_some(oldest.times.started <= self.now && !lost);
        }
    }

    fn lanes(&self, entries: &[Entry]) -> Vec<Lane> {
        let mut ops: Vec<_> = entries.iter().map(|entry| entry.collective.signature.op).collect();
        ops.sort_unstable();
        ops.dedup();
        let lane = |op: Op| {
            let (mut lane, mut sums) = (Lane { op: Some(op), ..Lane::default() }, vec![0u64]);
            let mut whole = true;
            for entry in entries.iter().filter(|entry| entry.collective.signature.op == op) {
                let Collective { seq, signature } = entry.collective;
                sums.push(sums[seq as usize].wrapping_add(signature.hash_at(seq)));
                (lane.issued, lane.last) = (seq + 1, Some(signature));
                whole &= Some(entry.index) != self.reporter.lost_issue;
            }
            let marks = [1].iter().chain(&STRIDES).map(|stride| lane.issued / stride * stride);
            let marks = marks.filter(|upto| whole && *upto > 0);
            lane.digests = marks.map(|upto| Digest { upto, sum: sums[upto as usize] }).collect();
            lane.digests.dedup();
            lane
        };
        ops.into_iter().map(lane).collect()
    }

    /// The rank's earliest collective, on any communicator, that is seen to be unfinished.
    fn front(&self) -> Option<usize> {
        let Scene { job, run, source, .. } = self.scene;
        let place = |index| Place { rank: self.rank, index };
        let calls = run.issued(self.rank, self.now);
        let done = calls.partition_point(|call| call.finished <= self.now);
        let is_collective =
            |index: &usize| !self.scene.shows_by_peer(job.meeting(place(*index)).op);
        let group = |index| job.meeting(place(index)).group;
        let uncleared = self.reporter.lost_end.filter(|lost| {
            !(lost + 1..done).filter(is_collective).any(|later| group(later) == group(*lost))
        });
        uncleared.or((done..calls.len()).find(is_collective)).filter(|_| *source != Source::Light)
    }

    fn peers(&self) -> Vec<PeerCounts> {
        let members = &self.scene.job.groups[self.group].members;
        let none = |peer| PeerCounts { peer, sent: Some(0), ..PeerCounts::default() };
        let mut peers: Vec<_> = (0..members.len() as u32).map(none).collect();
        let front = self.front();
        // Once any ring has wrapped, a dump's reader counts only what is unfinished.
        let Scene { job, run, ring, source, .. } = self.scene;
        let wraps = |rank| run.issued(rank, self.scene.now).len() > *ring;
        let open_only = *source == Source::Dumps && (0..job.world()).any(wraps);
        for place in &self.calls {
            let signature = self.scene.job.call(*place).signature;
            if !self.scene.shows_by_peer(signature.op) {
                continue;
            }
            // A light page counts a send as finished once it is issued.
            let finished = self.scene.run.times(*place).finished <= self.now
                || self.scene.source == Source::Light;
            if open_only && finished {
                continue;
            }
            let queued = u64::from(front.is_some_and(|front| place.index > front));
            for counts in &mut peers {
                let is_other = members[counts.peer as usize] != self.rank;
                if !signature.root.map_or(is_other, |peer| peer == counts.peer) {
                    continue;
                }
                if signature.op != Op::Recv {
                    counts.sends += 1;
                    counts.queued[0] += queued;
                    counts.sending = !finished;
                    counts.sent = if finished { Some(counts.sends) } else { counts.sent };
                }
                if signature.op != Op::Send {
                    counts.receives += 1;
                    counts.queued[1] += queued;
                }
            }
        }
        peers.retain(|counts| counts.sends + counts.receives > 0);
        if *source == Source::Light {
            peers.iter_mut().for_each(|counts| counts.sent = None);
        }
        peers
    }

    /// Those of the oldest unfinished call, which NCCL begins even before its kernel runs.
    fn transfers(&self) -> Vec<Transfer> {
        let Scene { job, run, .. } = self.scene;
        let number = self.calls.partition_point(|place| run.times(*place).finished <= self.now);
        let Some(&place) = self.calls.get(number) else { return Vec::new() };
        let (times, meeting, own) = (run.times(place), job.meeting(place), job.call(place).part);
        let running = times.started <= self.now;
        let moved_at = if running { times.started } else { times.issued };
        if self.now - moved_at < SECOND {
            return Vec::new();
        }
        let mut transfers = Vec::new();
        for (part, other) in meeting.parts.iter().enumerate() {
            // NVLink has no transfers.
            if job.node(other.rank) == job.node(self.rank) {
                continue;
            }
            for (sending, from, to) in [(true, own, part), (false, part, own)] {
                let stages = meeting.flows(from, to).then(|| self.stages(place, from, to));
                let Some((send, receive)) = stages.flatten() else { continue };
                let waits_for = if sending { send } else { receive };
                let peer = job.groups[self.group].local(other.rank).expect("a member");
                transfers.push(Transfer {
                    operation: number as u64 + 1,
                    route: Route { peer, channel: 0, sending },
                    relayed_for: None,
                    step: u32::from(running),
                    steps: 8,
                    waits_for,
                    moved_at: (self.reporter.clock + moved_at) * 1000,
                });
            }
        }
        transfers
    }

    /// What the two ends of one way wait for, unless all its data has crossed.
    fn stages(&self, call: Place, from: usize, to: usize) -> Option<(Stage, Stage)> {
        let Scene { job, run, .. } = self.scene;
        let meeting = job.meeting(call);
        let (sender, receiver) = (meeting.parts[from], meeting.parts[to]);
        let runs = |end: Place| run.times(end).started <= self.now;
        let is_halted = |end: Place| run.halted[end.rank] <= self.now;
        if !runs(sender) {
            Some((Stage::Gpu, Stage::Peer))
        } else if run.jammed.contains(&(sender, receiver.rank)) {
            Some((Stage::Network, Stage::Peer))
        } else if !runs(receiver) {
            Some((Stage::Peer, Stage::Gpu))
        } else if is_halted(sender) || is_halted(receiver) {
            // The halted end's page shows whatever it was doing at the time.
            Some((Stage::Peer, Stage::Peer))
        } else if meeting.op == Op::AllToAll || run.times(sender).finished <= self.now {
            None
        } else {
            // The sender has nothing to pass on until its own input arrives.
            Some((Stage::Gpu, Stage::Peer))
        }
    }

    fn waited(&self, entries: &[Entry]) -> Vec<Waited> {
        let ended = entries.iter().rev().filter(|entry| self.is_seen_to_end(entry));
        let waited = ended.take(WAITS_KEPT).map(|Entry { collective, times, .. }| Waited {
            op: collective.signature.op,
            seq: collective.seq,
            micros: times.finished - times.started,
            at: self.reporter.clock + times.finished,
            ..Waited::default()
        });
        let mut waited: Vec<_> = waited.collect();
        waited.reverse();
        waited
    }
}
