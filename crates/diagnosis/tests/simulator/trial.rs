//! Puts one scene's evidence before the rules, and holds their answer against the truth.

use std::time::Duration;

use rankwarden_diagnosis::{Finding, Urgency, diagnose, diagnose_files};
use rankwarden_protocol::{Case, Cause, RankEvidence, Wants};

use crate::fault::{Fault, Kind};
use crate::program::MILLI;
use crate::report::gather;
use crate::scene::{Reporter, Scene, Source};
use crate::settle::can_settle;

/// After this long a wait is reported to people.
const NAMED_AFTER: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// A healthy job got no fault, or a single fault got its cause and its ranks.
    Right,
    /// Less than that, but no harm done.
    Open,
    InnocentNamed,
    FalseAlarm,
}

pub struct Trial {
    pub scene: Scene,
    pub evidence: Vec<RankEvidence>,
    pub finding: Finding,
    pub settleable: bool,
}

impl Trial {
    pub fn new(seed: u64) -> Self {
        let scene = Scene::new(seed);
        let world_size = scene.job.world() as u32;
        let mut wants = Wants::default();
        let mut evidence = gather(&scene, &wants);
        let settleable = matches!(&scene.faults[..], [only] if can_settle(&scene, &evidence, only));
        if settleable {
            assert!(is_as_late_as_planted(&scene), "seed {seed}: the straggler is hardly late");
        }
        if scene.source == Source::Dumps {
            let attempts = [Case { world_size, ranks: evidence, ..Case::default() }];
            let finding = diagnose_files(&attempts);
            let [Case { ranks: evidence, .. }] = attempts;
            return Self { scene, evidence, finding, settleable };
        }
        let is_lively = |rank: &RankEvidence| rank.quiet < NAMED_AFTER;
        assert!(!scene.moving || evidence.iter().all(is_lively), "seed {seed}: too long a pause");
        let mut finding = diagnose(world_size, &evidence);
        while add(&mut wants.stacks, &finding.wants.stacks)
            | add(&mut wants.histories, &finding.wants.histories)
        {
            evidence = gather(&scene, &wants);
            finding = diagnose(world_size, &evidence);
        }
        Self { scene, evidence, finding, settleable }
    }

    pub fn outcome(&self) -> Outcome {
        let Scene { job, run, faults, .. } = &self.scene;
        let verdict = &self.finding.verdict;
        let named: Vec<_> = verdict.culprit_ranks.iter().map(|rank| *rank as usize).collect();
        let guilty: Vec<_> = faults.iter().flat_map(|fault| fault.guilty(job, run)).collect();
        let is_named =
            |fault: &Fault| fault.cause == verdict.cause && named.contains(&fault.rank());
        match (&faults[..], self.is_alarm()) {
            // Without any dump, nothing shows that the job was healthy.
            ([], true) if self.evidence.is_empty() && named.is_empty() => Outcome::Right,
            ([], true) => Outcome::FalseAlarm,
            ([], false) => Outcome::Right,
            (_, true) if named.iter().any(|rank| !guilty.contains(rank)) => Outcome::InnocentNamed,
            (_, true) if faults.iter().any(is_named) => Outcome::Right,
            _ => Outcome::Open,
        }
    }

    /// Whether the finding would reach a person as a fault.
    fn is_alarm(&self) -> bool {
        let cause = self.finding.verdict.cause;
        if self.scene.source == Source::Dumps {
            // Dumps carry no durations, so in those of a moving job any wait may pass for a stall.
            let is_stall = matches!(cause, Cause::Absent | Cause::GpuStuck | Cause::Unknown);
            return cause != Cause::None && !(self.scene.moving && is_stall);
        }
        cause == Cause::Straggler
            || match &self.finding.urgency {
                Urgency::Fatal { .. } => true,
                Urgency::Stalled(stall) => stall.waited >= NAMED_AFTER,
                _ => false,
            }
    }

    /// The truth and the answer, on one line.
    pub fn describe(&self) -> String {
        let Scene { job, faults, source, reporters, now, .. } = &self.scene;
        let faults = faults.iter().map(|fault| {
            let meeting = job.meeting(fault.place);
            let group = &job.groups[meeting.group].name;
            format!("rank {} {:?} at {} on {group}", fault.rank(), fault.kind, meeting.op)
        });
        let (faults, verdict) = (faults.collect::<Vec<_>>().join("; "), &self.finding.verdict);
        let (world, cause, named) = (job.world(), verdict.cause, &verdict.culprit_ranks);
        let noise =
            |is_so: &dyn Fn(&Reporter) -> bool| reporters.iter().filter(|it| is_so(it)).count();
        let missing = noise(&|it| it.at.is_none());
        let late = noise(&|it| it.at.is_some_and(|at| at < *now));
        let lossy = noise(&|it| it.lost_issue.or(it.lost_end).is_some());
        format!(
            "{source:?}, {world} ranks ({missing} missing, {late} late, {lossy} lossy), \
             planted [{faults}], got {cause} {named:?}"
        )
    }

    pub fn print(&self) {
        let Scene { job, run, faults, now, moving, timing, ring, .. } = &self.scene;
        println!("TRUTH\n{:?}\n{faults:?}", job.shape);
        println!("now {now} us, moving {moving}, timing {timing}, ring {ring}");
        job.groups.iter().for_each(|group| println!("{group:?}"));
        for (rank, reporter) in self.scene.reporters.iter().enumerate() {
            let blocked = run.blocked(rank).map(|place| {
                let group = &job.groups[job.meeting(place).group].name;
                let (signature, started) =
                    (job.call(place).signature, run.times(place).started <= *now);
                format!("call {}, {signature} on {group}, started {started}", place.index)
            });
            let issued = run.issued(rank, *now).len();
            println!("rank {rank}: issued {issued}, blocked in {blocked:?}, {reporter:?}");
        }
        println!("\nEVIDENCE");
        for rank in &self.evidence {
            println!("{:?}", RankEvidence { comms: Vec::new(), ..rank.clone() });
            rank.comms.iter().for_each(|comm| println!("    {comm:?}"));
        }
        println!("\nVERDICT\n{:#?}\n{}", self.finding, self.describe());
        println!("{:?}; settleable: {}", self.outcome(), self.settleable);
    }
}

/// Whether a planted straggler comes last by 50 ms and a fifth of a step, in nearly every step.
fn is_as_late_as_planted(Scene { job, run, faults, .. }: &Scene) -> bool {
    let [Fault { kind: Kind::Straggler { .. }, place, .. }] = faults[..] else { return true };
    let margin = (run.end() / job.shape.steps as u64 / 5).max(50 * MILLI);
    let late = job.meetings.iter().filter(|meeting| {
        let start = |own: bool| {
            let parts = meeting.parts.iter().filter(|part| (part.rank == place.rank) == own);
            parts.map(|part| run.times(*part).started).max().unwrap_or(0)
        };
        meeting.group == job.meeting(place).group && start(true) >= start(false) + margin
    });
    10 * late.count() >= 8 * job.shape.steps
}

/// Whether any of `more` was new.
fn add<T: Clone + PartialEq>(all: &mut Vec<T>, more: &[T]) -> bool {
    let new: Vec<_> = more.iter().filter(|item| !all.contains(item)).cloned().collect();
    all.extend_from_slice(&new);
    !new.is_empty()
}
