//! Executes a job until nothing can move, and keeps the time of every event.
//!
//! A host issues calls a bounded way ahead of its GPU, which runs them one at a time, in order.

use crate::fault::{Fault, Kind};
use crate::program::{Job, Micros, Place};

pub const NEVER: Micros = Micros::MAX;
/// What it takes a host to issue a call.
const LAUNCH: Micros = 15;
/// Ranks leave a collective up to this far apart.
const SKEW: Micros = 40;

#[derive(Clone, Copy, Debug)]
pub struct Times {
    pub issued: Micros,
    pub started: Micros,
    pub finished: Micros,
}

impl Times {
    pub fn was_issued(&self) -> bool {
        self.issued != NEVER
    }
}

pub struct Run {
    /// By rank, the calls that were issued.
    pub calls: Vec<Vec<Times>>,
    /// By rank, when it froze or crashed.
    pub halted: Vec<Micros>,
    /// The calls whose data a stalled link holds, each with its receiver.
    pub jammed: Vec<(Place, usize)>,
}

impl Run {
    pub fn of(job: &Job, faults: &[Fault]) -> Self {
        let mut halted = vec![NEVER; job.world()];
        for fault in faults {
            if let Kind::Frozen { at } | Kind::Crashed { at } = fault.kind {
                halted[fault.rank()] = halted[fault.rank()].min(at);
            }
        }
        let calls = job.programs.iter().map(|calls| Vec::with_capacity(calls.len())).collect();
        let mut machine = Machine {
            job,
            faults,
            run: Self { calls, halted, jammed: Vec::new() },
            done: vec![0; job.world()],
            arrived: vec![0; job.meetings.len()],
            ends: vec![NEVER; job.meetings.len()],
        };
        loop {
            let mut moved = false;
            for rank in 0..job.world() {
                while machine.issue(rank) || machine.start(rank) || machine.finish(rank) {
                    moved = true;
                }
            }
            if !moved {
                return machine.run;
            }
        }
    }

    pub fn times(&self, place: Place) -> Times {
        let unissued = Times { issued: NEVER, started: NEVER, finished: NEVER };
        self.calls[place.rank].get(place.index).copied().unwrap_or(unissued)
    }

    /// The calls that the rank has issued by `now`.
    pub fn issued(&self, rank: usize, now: Micros) -> &[Times] {
        let calls = &self.calls[rank];
        &calls[..calls.partition_point(|call| call.issued <= now)]
    }

    /// The issued call that the rank's GPU never gets past.
    pub fn blocked(&self, rank: usize) -> Option<Place> {
        let index = self.calls[rank].partition_point(|call| call.finished != NEVER);
        (index < self.calls[rank].len()).then_some(Place { rank, index })
    }

    /// When the rank last issued or finished a call, as of `now`.
    pub fn last_event(&self, rank: usize, now: Micros) -> Micros {
        let calls = self.issued(rank, now);
        let finished = calls.iter().rev().map(|call| call.finished).find(|at| *at <= now);
        calls.last().map_or(0, |call| call.issued).max(finished.unwrap_or(0))
    }

    /// When the last rank came to rest.
    pub fn end(&self) -> Micros {
        (0..self.calls.len()).map(|rank| self.last_event(rank, NEVER - 1)).max().unwrap_or(0)
    }

    pub fn is_complete(&self, job: &Job) -> bool {
        let mut ranks = job.programs.iter().enumerate();
        ranks.all(|(rank, all)| self.calls[rank].len() == all.len() && self.blocked(rank).is_none())
    }
}

struct Machine<'a> {
    job: &'a Job,
    faults: &'a [Fault],
    run: Run,
    /// By rank, how many calls have finished.
    done: Vec<usize>,
    /// By meeting, how many parts have started.
    arrived: Vec<usize>,
    /// By meeting that ends for all ranks together, when it does.
    ends: Vec<Micros>,
}

impl Machine<'_> {
    fn has(&self, kind: Kind, place: Place) -> bool {
        self.faults.iter().any(|fault| fault.place == place && fault.kind == kind)
    }

    fn issue(&mut self, rank: usize) -> bool {
        let calls = &self.run.calls[rank];
        let index = calls.len();
        let Some(call) = self.job.programs[rank].get(index) else { return false };
        let ahead = if call.synchronizes { 1 } else { self.job.ahead[rank] };
        let room = index.checked_sub(ahead).map_or(0, |gate| calls[gate].finished);
        let issued = room.max(calls.last().map_or(0, |last| last.issued)).saturating_add(LAUNCH);
        if issued >= self.run.halted[rank] || self.has(Kind::Absent, Place { rank, index }) {
            return false;
        }
        self.run.calls[rank].push(Times { issued, started: NEVER, finished: NEVER });
        true
    }

    fn start(&mut self, rank: usize) -> bool {
        let place = Place { rank, index: self.done[rank] };
        let times = self.run.times(place);
        if !times.was_issued() || times.started != NEVER || self.has(Kind::GpuStuck, place) {
            return false;
        }
        let call = self.job.call(place);
        let free = place.index.checked_sub(1).map_or(0, |at| self.run.calls[rank][at].finished);
        let started = times.issued.max(free) + call.work;
        if started >= self.run.halted[rank] {
            return false;
        }
        self.run.calls[rank][place.index].started = started;
        self.arrived[call.meeting] += 1;
        let meeting = &self.job.meetings[call.meeting];
        if !meeting.eager && self.arrived[call.meeting] == meeting.parts.len() {
            let last = meeting.parts.iter().map(|part| self.run.times(*part).started).max();
            let end = last.unwrap_or(0) + meeting.duration;
            let alive = meeting.parts.iter().all(|part| self.run.halted[part.rank] > end + SKEW);
            if alive && meeting.parts.iter().all(|part| self.passes(*part, end)) {
                self.ends[call.meeting] = end;
            }
        }
        true
    }

    fn finish(&mut self, rank: usize) -> bool {
        let place = Place { rank, index: self.done[rank] };
        let started = self.run.times(place).started;
        if started == NEVER {
            return false;
        }
        let (call, meeting) = (self.job.call(place), self.job.meeting(place));
        let finished = if meeting.eager {
            let upstream = call.part.checked_sub(1).map(|part| self.run.times(meeting.parts[part]));
            started.max(upstream.map_or(0, |times| times.finished)).saturating_add(meeting.duration)
        } else {
            self.ends[call.meeting].saturating_add((7 * rank + place.index) as Micros % SKEW)
        };
        if finished >= self.run.halted[rank] || meeting.eager && !self.passes(place, finished) {
            return false;
        }
        self.run.calls[rank][place.index].finished = finished;
        self.done[rank] += 1;
        true
    }

    /// Whether a call that has its input can pass its data on, by `end`.
    fn passes(&mut self, place: Place, end: Micros) -> bool {
        let meeting = self.job.meeting(place);
        self.faults.iter().all(|fault| match fault.kind {
            Kind::Mismatch { hangs: true, .. } => fault.place != place,
            Kind::Link { to, at } if fault.rank() == place.rank && at <= end => {
                let from = self.job.call(place).part;
                let jams = meeting.part_of(to).is_some_and(|to| meeting.flows(from, to));
                if jams && !self.run.jammed.contains(&(place, to)) {
                    self.run.jammed.push((place, to));
                }
                !jams
            }
            _ => true,
        })
    }
}
