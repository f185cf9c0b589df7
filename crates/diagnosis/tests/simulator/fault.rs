//! Chooses faults and plants them. This is the ground truth.

use rankwarden_protocol::{Cause, DataType, Op};

use crate::program::{Job, MILLI, Micros, Place};
use crate::random::Random;
use crate::run::Run;

pub const CAUSES: [Cause; 8] = [
    Cause::Absent,
    Cause::Frozen,
    Cause::Crashed,
    Cause::Mismatch,
    Cause::GpuStuck,
    Cause::Link,
    Cause::Deadlock,
    Cause::Straggler,
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Field {
    Operation,
    Size,
    Type,
    Root,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// The host never issues the call.
    Absent,
    Frozen {
        at: Micros,
    },
    Crashed {
        at: Micros,
    },
    Mismatch {
        field: Field,
        hangs: bool,
    },
    /// The GPU never starts the call.
    GpuStuck,
    /// Nothing that the rank sends to `to` arrives.
    Link {
        to: usize,
        at: Micros,
    },
    /// The call has changed places with the next one, which is on another group.
    Deadlock,
    /// The rank computes this much longer before the call, in nearly every step.
    Straggler {
        by: Micros,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub cause: Cause,
    pub kind: Kind,
    pub place: Place,
}

impl Fault {
    /// Plants a fault in `step`, if the job has a place for one. `healthy` is a run without any.
    pub fn plant(
        cause: Cause,
        step: usize,
        job: &mut Job,
        healthy: &Run,
        random: &mut Random,
    ) -> Option<Self> {
        let rank = random.below(job.world());
        let calls = (0..job.programs[rank].len()).map(|index| Place { rank, index });
        let in_step: Vec<_> = calls.filter(|place| job.meeting(*place).step == step).collect();
        let places: Vec<_> = in_step.iter().copied().filter(|at| suits(cause, job, *at)).collect();
        if places.is_empty() {
            return None;
        }
        let place = random.pick(&places);
        let times = healthy.times(place);
        let kind = match cause {
            Cause::Absent => Kind::Absent,
            Cause::Frozen => Kind::Frozen { at: random.within(times.issued..=times.finished) },
            Cause::Crashed => Kind::Crashed { at: random.within(times.issued..=times.finished) },
            Cause::Mismatch => disagree(job, place, random),
            Cause::GpuStuck => Kind::GpuStuck,
            Cause::Link => {
                let parts = &job.meeting(place).parts;
                let to = parts[(job.call(place).part + 1) % parts.len()].rank;
                Kind::Link { to, at: times.started }
            }
            Cause::Deadlock => {
                job.programs[rank].swap(place.index, place.index + 1);
                for index in [place.index, place.index + 1] {
                    let call = job.programs[rank][index];
                    job.meetings[call.meeting].parts[call.part].index = index;
                }
                Kind::Deadlock
            }
            _ => {
                // A third of a healthy step is more than a fifth of the slowed one, jitter and all.
                let usual = healthy.end() / job.shape.steps as u64;
                let by = (usual * random.within(40..=120) / 100).max(70 * MILLI);
                let first = 1 + (place.index - 1) % in_step.len();
                let last = job.programs[rank].len() - 1;
                let spared = random.below(16);
                for (step, index) in (first..last).step_by(in_step.len()).enumerate() {
                    if step % 16 != spared {
                        job.programs[rank][index].work += by * random.within(95..=110) / 100;
                    }
                }
                Kind::Straggler { by }
            }
        };
        Some(Self { cause, kind, place })
    }

    pub fn rank(&self) -> usize {
        self.place.rank
    }

    pub fn stops_the_job(&self) -> bool {
        !matches!(self.kind, Kind::Straggler { .. } | Kind::Mismatch { hangs: false, .. })
    }

    /// The ranks that may be named for it. There are none if another fault kept it from happening.
    pub fn guilty(&self, job: &Job, run: &Run) -> Vec<usize> {
        let Place { rank, index } = self.place;
        match self.kind {
            Kind::Absent if !run.times(Place { rank, index: index - 1 }).was_issued() => Vec::new(),
            Kind::GpuStuck | Kind::Mismatch { .. } if !run.times(self.place).was_issued() => {
                Vec::new()
            }
            Kind::Link { to, .. } => vec![rank, to],
            Kind::Deadlock => [index, index + 1]
                .iter()
                .flat_map(|&index| &job.groups[job.meeting(Place { rank, index }).group].members)
                .copied()
                .collect(),
            _ => vec![rank],
        }
    }
}

fn suits(cause: Cause, job: &Job, place: Place) -> bool {
    let (meeting, part) = (job.meeting(place), job.call(place).part);
    match cause {
        Cause::Mismatch => !meeting.op.is_point_to_point() && meeting.op != Op::AllToAll,
        Cause::Link => meeting.flows(part, (part + 1) % meeting.parts.len()),
        Cause::Deadlock => {
            // It takes a second rank that is in both groups and keeps the right order.
            let next = job.meeting(Place { index: place.index + 1, ..place });
            let shared = meeting.parts.iter().filter(|part| next.part_of(part.rank).is_some());
            meeting.group != next.group
                && [meeting, next].iter().all(|it| !it.eager && !it.op.is_point_to_point())
                && shared.count() > 1
        }
        _ => true,
    }
}

fn disagree(job: &mut Job, place: Place, random: &mut Random) -> Kind {
    let size = job.meeting(place).parts.len() as u32;
    let signature = &mut job.programs[place.rank][place.index].signature;
    let field = match signature.root {
        Some(_) if random.percent(70) => Field::Root,
        _ => random.pick(&[Field::Operation, Field::Size, Field::Type]),
    };
    match field {
        Field::Operation => {
            signature.op =
                if signature.op == Op::AllReduce { Op::AllGather } else { Op::AllReduce };
            signature.root = None;
        }
        Field::Size => signature.count += random.within(1..=512),
        Field::Type => signature.data_type = DataType::F32,
        Field::Root => signature.root = signature.root.map(|root| (root + 1) % size),
    }
    Kind::Mismatch { field, hangs: field == Field::Operation || random.percent(50) }
}
