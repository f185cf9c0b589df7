//! One seed's story: a job, its faults, its run, the deaths that follow, and who reports what, when.

use rankwarden_protocol::{Cause, Op, Symptom};

use crate::fault::{CAUSES, Fault, Kind};
use crate::program::{Job, MILLI, Micros, Place, SECOND};
use crate::random::Random;
use crate::run::{NEVER, Run};

/// The framework's timeout.
const TIMEOUT: Micros = 600 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    /// Health pages with kernel and network events.
    Full,
    /// Health pages that see operations issued, and no more.
    Light,
    /// Flight-recorder dumps, and the exits that logs show.
    Dumps,
}

/// How one rank is seen.
#[derive(Debug)]
pub struct Reporter {
    /// The moment that its report shows; `None` if it is missing.
    pub at: Option<Micros>,
    /// The origin of its clock.
    pub clock: Micros,
    /// A call whose issue went unrecorded.
    pub lost_issue: Option<usize>,
    /// A call whose completion went unrecorded or, in a dump, has not been noticed yet.
    pub lost_end: Option<usize>,
    /// Whether that call's start went with it.
    pub lost_start: bool,
    pub readable_stack: bool,
    /// Decides the details that do not matter, such as the signal of a crash.
    pub whim: u64,
}

pub struct Scene {
    pub job: Job,
    pub faults: Vec<Fault>,
    pub run: Run,
    /// By rank, when and of what it died as a victim.
    pub deaths: Vec<Option<(Micros, Symptom)>>,
    pub now: Micros,
    /// Whether the job still moves at `now`.
    pub moving: bool,
    pub source: Source,
    /// Whether dumps record starts.
    pub timing: bool,
    /// How many entries a flight recorder holds.
    pub ring: usize,
    /// Whether pages show an all-to-all as sends and receives, as the NCCL plugin's do.
    pub exchanges_by_peer: bool,
    pub reporters: Vec<Reporter>,
}

impl Scene {
    pub fn new(seed: u64) -> Self {
        let random = &mut Random(Random(seed).next());
        let count = random.pick(&[0, 0, 1, 1, 1, 1, 1, 1, 2, 2]);
        let mut causes: Vec<_> = (0..count).map(|_| random.pick(&CAUSES)).collect();
        // Two of these could outvote the innocent or undo each other.
        causes.dedup_by(|a, b| a == b && matches!(a, Cause::Mismatch | Cause::Deadlock));
        // A deadlock moves calls, so it goes in before other faults take their places.
        causes.sort_by_key(|cause| *cause != Cause::Deadlock);
        let (job, faults) = loop {
            if let Some(planted) = plant(&causes, random) {
                break planted;
            }
        };
        let run = Run::of(&job, &faults);
        let stops = faults.iter().any(Fault::stops_the_job);
        assert_eq!(run.is_complete(&job), !stops, "seed {seed}: the run belies {faults:?}");

        let source = random.pick(&[Source::Full, Source::Full, Source::Light, Source::Dumps]);
        let moving = !stops && (source != Source::Dumps || random.percent(30));
        let deaths =
            if stops { deaths(&job, &faults, &run, random) } else { vec![None; job.world()] };
        let end = run.end();
        let now = if moving {
            random.within(end * 4 / 5..=end * 99 / 100)
        } else {
            let last = deaths.iter().flatten().map(|(at, _)| *at).max();
            last.unwrap_or(0).max(end) + random.within(8 * SECOND..=90 * SECOND)
        };
        let mut scene = Self {
            job,
            faults,
            run,
            deaths,
            now,
            moving,
            source,
            timing: random.percent(50),
            ring: random.pick(&[16, 40, 2000, 2000]),
            exchanges_by_peer: source != Source::Dumps && random.percent(50),
            reporters: Vec::new(),
        };
        let noise = [(); 3].map(|()| random.pick(&[0, 0, 0, 8, 25]));
        scene.reporters =
            (0..scene.job.world()).map(|rank| scene.reporter(rank, noise, random)).collect();
        for rank in 0..scene.job.world() {
            if !scene.is_end_witnessed(rank) {
                (scene.reporters[rank].lost_end, scene.reporters[rank].lost_start) = (None, false);
            }
        }
        scene
    }

    /// Whether another report shows the end that this rank lost. An end that every report has lost
    /// is a hang to any reader.
    fn is_end_witnessed(&self, rank: usize) -> bool {
        let Some(index) = self.reporters[rank].lost_end else { return true };
        self.job.meeting(Place { rank, index }).parts.iter().any(|part| {
            let Reporter { at, lost_end, .. } = self.reporters[part.rank];
            lost_end != Some(part.index)
                && at.is_some_and(|at| self.run.times(*part).finished <= at)
        })
    }

    fn reporter(
        &self,
        rank: usize,
        [missing, late, lossy]: [u64; 3],
        random: &mut Random,
    ) -> Reporter {
        // A dump does not say when it was taken, so one from before the stall would be a false one.
        let at = if random.percent(late) && (self.moving || self.source != Source::Dumps) {
            self.now.min(self.run.end()).saturating_sub(random.within(0..=2 * SECOND))
        } else {
            self.now
        };
        let calls = self.run.issued(rank, at);
        let finished = calls.partition_point(|call| call.finished <= at);
        let program = &self.job.programs[rank];
        let is_collective = |index: &usize| !self.shows_by_peer(program[*index].signature.op);

        // Only a later issue in its lane betrays a lost one. Without it, the rank's page is exactly
        // that of an absent rank.
        let lane = |index: usize| {
            (self.job.meetings[program[index].meeting].group, program[index].signature.op)
        };
        let lost_issue = (self.source != Source::Dumps && finished > 0 && random.percent(lossy))
            .then(|| random.below(finished))
            .filter(is_collective)
            .filter(|lost| (lost + 1..finished).any(|later| lane(later) == lane(*lost)));
        let reach = if self.source == Source::Dumps { 1 } else { 4 };
        let lost_end = (self.source != Source::Light && random.percent(lossy))
            .then(|| finished.checked_sub(1 + random.below(reach)))
            .flatten()
            .filter(is_collective);
        Reporter {
            at: (!random.percent(missing)).then_some(at),
            clock: random.within(0..=1 << 42),
            lost_issue,
            lost_end,
            lost_start: lost_end.is_some() && random.percent(50),
            readable_stack: random.percent(70),
            whim: random.next(),
        }
    }

    /// Whether the source counts this operation among sends and receives.
    pub fn shows_by_peer(&self, op: Op) -> bool {
        op.is_point_to_point() || self.exchanges_by_peer && op == Op::AllToAll
    }

    /// The fault that has stopped the rank's process by `now`.
    pub fn halt(&self, rank: usize, now: Micros) -> Option<Kind> {
        self.faults.iter().filter(|fault| fault.rank() == rank).map(|fault| fault.kind).find(
            |kind| {
                matches!(*kind, Kind::Frozen { at } | Kind::Crashed { at }
                if at <= now && at == self.run.halted[rank])
            },
        )
    }
}

fn plant(causes: &[Cause], random: &mut Random) -> Option<(Job, Vec<Fault>)> {
    let long = causes.is_empty() || causes.contains(&Cause::Straggler);
    let steps = random.within(if long { 14..=36 } else { 3..=14 }) as usize;
    let mut job = Job::random(random, steps);
    let mut faults = Vec::new();
    if causes.is_empty() || !long && random.percent(20) {
        // One rank pauses once, as for garbage collection. That is no fault.
        let rank = random.below(job.world());
        let index = random.below(job.programs[rank].len());
        job.programs[rank][index].work += random.within(0..=2 * SECOND);
    }
    if !causes.is_empty() {
        let healthy = Run::of(&job, &[]);
        let step = 1 + random.below(steps - 1);
        for cause in causes {
            faults.push(Fault::plant(*cause, step, &mut job, &healthy, random)?);
        }
    }
    Some((job, faults))
}

/// Victims hang on, or die of their timeout, or die one after another of a lost peer.
fn deaths(
    job: &Job,
    faults: &[Fault],
    run: &Run,
    random: &mut Random,
) -> Vec<Option<(Micros, Symptom)>> {
    let mut deaths = vec![None; job.world()];
    let waiting = (0..job.world()).filter(|rank| run.halted[*rank] == NEVER);
    let waiting: Vec<_> = waiting.filter_map(|rank| run.blocked(rank)).collect();
    let mut gone = vec![NEVER; job.world()];
    for fault in faults {
        match fault.kind {
            Kind::Crashed { at } if at == run.halted[fault.rank()] => gone[fault.rank()] = at,
            _ => {}
        }
    }
    let crashed = gone.iter().any(|at| *at != NEVER);
    if crashed && random.percent(50) {
        while let Some((rank, noticed)) = waiting.iter().find_map(|place| {
            let lost = job.meeting(*place).parts.iter().map(|part| gone[part.rank]).min()?;
            let noticed = lost.max(run.times(*place).started);
            (gone[place.rank] == NEVER && noticed != NEVER).then_some((place.rank, noticed))
        }) {
            let busy_until = run.last_event(rank, NEVER - 1);
            gone[rank] = noticed.max(busy_until) + random.within(MILLI..=2 * SECOND);
            deaths[rank] = Some((gone[rank], Symptom::LostPeer));
        }
    } else if random.percent(if crashed { 50 } else { 15 }) {
        for place in waiting {
            let at = run.times(place).issued + TIMEOUT + random.within(0..=SECOND);
            deaths[place.rank] = Some((at, Symptom::Timeout));
        }
    }
    deaths
}
