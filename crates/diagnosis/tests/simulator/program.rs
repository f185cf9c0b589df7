//! Writes the ranks' programs for a random mix of data, tensor, pipeline and expert parallelism.
//!
//! Every program is its rank's part of one global order of meetings, so a healthy job cannot hang.

use rankwarden_protocol::{DataType, Op, Signature};

use crate::random::Random;

/// Times are microseconds since the job began.
pub type Micros = u64;
pub const MILLI: Micros = 1000;
pub const SECOND: Micros = 1000 * MILLI;

#[derive(Debug)]
pub struct Group {
    pub name: String,
    pub members: Vec<usize>,
}

impl Group {
    pub fn local(&self, rank: usize) -> Option<u32> {
        self.members.iter().position(|member| *member == rank).map(|at| at as u32)
    }
}

/// One call of one rank.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place {
    pub rank: usize,
    pub index: usize,
}

/// One collective, or one send with its receive.
pub struct Meeting {
    pub group: usize,
    pub op: Op,
    pub step: usize,
    /// In the order in which the data flows.
    pub parts: Vec<Place>,
    /// Small enough for the buffers, so that a rank leaves once it has passed the data on.
    pub eager: bool,
    pub duration: Micros,
}

impl Meeting {
    /// Whether data goes straight from part `from` to part `to`.
    pub fn flows(&self, from: usize, to: usize) -> bool {
        match self.op {
            Op::AllToAll => from != to,
            op if op.has_root() || op.is_point_to_point() => from + 1 == to,
            _ => (from + 1) % self.parts.len() == to,
        }
    }

    pub fn part_of(&self, rank: usize) -> Option<usize> {
        self.parts.iter().position(|part| part.rank == rank)
    }
}

#[derive(Clone, Copy)]
pub struct Call {
    pub meeting: usize,
    /// Its place in the meeting's `parts`.
    pub part: usize,
    pub signature: Signature,
    /// What the GPU computes before it.
    pub work: Micros,
    /// The host first waits for all earlier calls, as it does to read a loss.
    pub synchronizes: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub tensor: usize,
    pub data: usize,
    pub stages: usize,
    pub experts: usize,
    pub microbatches: usize,
    pub per_node: usize,
    pub steps: usize,
}

impl Shape {
    fn random(random: &mut Random, steps: usize) -> Self {
        loop {
            let tensor = random.pick(&[1, 1, 1, 2, 2, 4, 8]);
            let data: usize = random.pick(&[1, 2, 2, 3, 4, 4, 5, 6, 8, 8, 16, 64]);
            let stages = random.pick(&[1, 1, 1, 2, 3, 4]);
            let experts =
                Some(random.pick(&[1, 1, 2, 4])).filter(|n| data.is_multiple_of(*n)).unwrap_or(1);
            let microbatches = 1 + random.below(if stages > 1 { 3 } else { 2 });
            let per_node = random.pick(&[1, 1, 2, 4, 8]);
            if (2..=64).contains(&(tensor * data * stages)) {
                return Self { tensor, data, stages, experts, microbatches, per_node, steps };
            }
        }
    }
}

pub struct Job {
    pub shape: Shape,
    /// The first is the whole world.
    pub groups: Vec<Group>,
    pub meetings: Vec<Meeting>,
    pub programs: Vec<Vec<Call>>,
    /// How many unfinished calls each host may have.
    pub ahead: Vec<usize>,
}

impl Job {
    pub fn random(random: &mut Random, steps: usize) -> Self {
        let shape = Shape::random(random, steps);
        let world = shape.tensor * shape.data * shape.stages;
        let depth = random.pick(&[1, 2, 4, 12]);
        let ahead = (0..world).map(|_| 1 + random.below(depth)).collect();
        let programs = vec![Vec::new(); world];
        let job = Self { shape, groups: Vec::new(), meetings: Vec::new(), programs, ahead };
        let unit = random.within(40 * MILLI..=700 * MILLI)
            / (4 * (shape.microbatches + shape.stages)) as u64;
        let work = (0..shape.stages).map(|_| unit * random.within(60..=140) / 100).collect();
        let synchronizes = random.percent(50);
        Author { job, random, work, step: 0, synchronizes }.write()
    }

    pub fn world(&self) -> usize {
        self.programs.len()
    }

    pub fn call(&self, place: Place) -> &Call {
        &self.programs[place.rank][place.index]
    }

    pub fn meeting(&self, place: Place) -> &Meeting {
        &self.meetings[self.call(place).meeting]
    }

    pub fn node(&self, rank: usize) -> usize {
        rank / self.shape.per_node
    }

    fn stage(&self, rank: usize) -> usize {
        rank / (self.shape.tensor * self.shape.data)
    }
}

struct Author<'a> {
    job: Job,
    random: &'a mut Random,
    /// The work before one call, by stage.
    work: Vec<Micros>,
    step: usize,
    synchronizes: bool,
}

impl Author<'_> {
    fn write(mut self) -> Job {
        let Shape { tensor, data, stages, experts, microbatches, steps, .. } = self.job.shape;
        let width = tensor * data;
        let world = self.split("world", |_| 0);
        let tensors = self.split("tensor", |rank| rank / tensor);
        let exchanges =
            self.split("expert", |rank| rank / (tensor * experts) * tensor + rank % tensor);
        let pipes = self.split("pipeline", |rank| rank % width);
        let replica = |rank| rank / width * tensor + rank % tensor;
        let gradients = self.split("data", replica);
        let sharded = self.random.percent(50);
        let weights = if sharded { self.split("weights", replica) } else { Vec::new() };
        let small_sends = self.random.percent(50);
        let small_roots = self.random.percent(70);
        let rooted = self.random.pick(&[None, Some(Op::Broadcast), Some(Op::Reduce)]);
        let rooted_in = if self.random.percent(50) { &world } else { &gradients };
        let root = self.random.below(64);
        let shares_loss = self.random.percent(60);

        self.collectives(&world, Op::AllReduce, 1, 0, false);
        for step in 1..=steps {
            self.step = step;
            // Sizes may change from step to step, as long as all ranks agree.
            let tokens = 1024 * self.random.within(1..=4);
            for backward in [false, true] {
                for _ in 0..microbatches {
                    for turn in 0..stages {
                        let stage = if backward { stages - 1 - turn } else { turn };
                        let (layers, routers) =
                            (self.of(stage, &tensors), self.of(stage, &exchanges));
                        self.collectives(&layers, Op::AllReduce, tokens, 0, false);
                        self.collectives(&routers, Op::AllToAll, 0, 0, false);
                        if turn + 1 < stages {
                            let next = if backward { stage - 1 } else { stage + 1 };
                            for pipe in &pipes {
                                self.send(*pipe, stage, next, tokens, small_sends);
                            }
                        }
                    }
                }
            }
            let reduce = if sharded { Op::ReduceScatter } else { Op::AllReduce };
            self.collectives(&gradients, reduce, 1 << 20, 0, false);
            self.collectives(&weights, Op::AllGather, 1 << 20, 0, false);
            if shares_loss {
                self.collectives(&world, Op::AllReduce, 2, 0, false);
            }
            if let Some(op) = rooted {
                self.collectives(rooted_in, op, 16, root, small_roots);
            }
        }
        self.step = steps + 1;
        self.collectives(&world, Op::AllReduce, 1, 0, false);
        self.job
    }

    /// Makes a group of the ranks of each colour. Groups of one do not communicate.
    fn split(&mut self, name: &str, colour: impl Fn(usize) -> usize) -> Vec<usize> {
        let (first, world) = (self.job.groups.len(), self.job.world());
        for at in 0..world {
            let members: Vec<_> = (0..world).filter(|rank| colour(*rank) == at).collect();
            if members.len() > 1 {
                self.job.groups.push(Group { name: format!("{name}-{at}"), members });
            }
        }
        (first..self.job.groups.len()).collect()
    }

    fn of(&self, stage: usize, groups: &[usize]) -> Vec<usize> {
        let is_in = |group: &usize| self.job.stage(self.job.groups[*group].members[0]) == stage;
        groups.iter().copied().filter(is_in).collect()
    }

    fn collectives(&mut self, groups: &[usize], op: Op, count: u64, root: usize, eager: bool) {
        for &group in groups {
            let mut ranks = self.job.groups[group].members.clone();
            let (size, root) = (ranks.len(), root % ranks.len());
            match op {
                Op::Broadcast => ranks.rotate_left(root),
                Op::Reduce => ranks.rotate_left((root + 1) % size),
                _ => {}
            }
            let root = op.has_root().then_some(root as u32);
            let signature = Signature { op, count, data_type: DataType::Bf16, root };
            self.meet(group, op, eager, ranks.into_iter().map(|rank| (rank, signature)));
        }
    }

    fn send(&mut self, group: usize, from: usize, to: usize, count: u64, eager: bool) {
        let members = &self.job.groups[group].members;
        let ends = [(Op::Send, from, to), (Op::Recv, to, from)].map(|(op, own, peer)| {
            let root = Some(peer as u32);
            (members[own], Signature { op, count, data_type: DataType::Bf16, root })
        });
        self.meet(group, Op::Send, eager, ends.into_iter());
    }

    fn meet(
        &mut self,
        group: usize,
        op: Op,
        eager: bool,
        calls: impl Iterator<Item = (usize, Signature)>,
    ) {
        let (meeting, step) = (self.job.meetings.len(), self.step);
        let parts = calls.enumerate().map(|(part, (rank, signature))| {
            let jittered = self.work[self.job.stage(rank)] * self.random.within(94..=106) / 100;
            let work = if signature.op == Op::Recv { 0 } else { jittered };
            let program = &mut self.job.programs[rank];
            let synchronizes = self.synchronizes
                && program.last().is_some_and(|last| self.job.meetings[last.meeting].step < step);
            program.push(Call { meeting, part, signature, work, synchronizes });
            Place { rank, index: program.len() - 1 }
        });
        let parts = parts.collect();
        let duration = self.random.within(if eager { 20..=60 } else { 200..=2000 });
        self.job.meetings.push(Meeting { group, op, step, parts, eager, duration });
    }
}
