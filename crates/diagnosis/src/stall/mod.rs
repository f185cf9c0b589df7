//! A job that makes no progress, or slow progress.
//!
//! First the counts: a rank that others wait for and that waits for nobody (`roots`). Where hosts have
//! run ahead and the counts name no one, the transfers (`link`) and the GPUs (`gpu`, `front`).
//! With no collective in flight, the stacks (`forming`) and the ranks' exits (`shutdown`). In a job that
//! moves, the times (`straggler`). `timeout` adds when the program itself would give up.

mod forming;
mod front;
mod gpu;
mod link;
mod roots;
mod shutdown;
pub mod straggler;
mod timeout;

use std::time::Duration;

use rankwarden_protocol::{
    Cause, CommState, Frame, GpuState, Process, Rank, RankEvidence, Verdict, Wait, name_ranks,
};

use self::front::Fronts;
use crate::cite::{MAX_CITED, agree, subject, subject_verb};
use crate::job::{Comm, Job, STILL, ranks_of};
use crate::waits::{Role, Waits, is_stopped};
use crate::{Finding, Stall, Urgency, death};

/// A job whose longest wait is shorter than this counts as making progress.
const MOVING: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
struct RankState<'a> {
    evidence: &'a RankEvidence,
    role: Role,
}

impl RankState<'_> {
    /// How long it has held others up: neither it nor its waiter has done anything since.
    fn stalled(&self) -> Duration {
        let own = match self.evidence.process {
            Process::Stopped { since } => since.min(self.evidence.quiet),
            _ => self.evidence.quiet,
        };
        own.min(self.role.awaited.unwrap_or(own))
    }

    fn is_root(&self) -> bool {
        self.role.awaited.is_some() && !self.role.waits && !self.role.shares_collective
    }

    fn is_held(&self) -> bool {
        self.role.waits || self.role.shares_collective || self.role.awaited.is_some()
    }

    fn is_running(&self) -> bool {
        self.evidence.process.exit().is_none() && !is_stopped(self.evidence)
    }

    /// Whether its own code is the only thing that can be holding it.
    fn is_free(&self) -> bool {
        let has_positions = self.evidence.comms.iter().all(|comm| comm.position.is_some());
        let visible = has_positions || self.evidence.outside_collectives;
        visible
            && !self.role.in_flight
            && !self.role.in_exchange
            && !self.role.may_be_sending
            && !self.role.stale
            && (!self.role.unseen || is_in_own_code(self.evidence))
            && !waits_for_gpu(self.evidence)
            && !is_in_unrecorded_wait(self.evidence)
            && death::symptom(self.evidence).is_none()
    }
}

/// Where the ends of operations are not seen, it must be shown that a host is not waiting for its GPU.
fn is_in_own_code(rank: &RankEvidence) -> bool {
    rank.process.exit().is_some() || innermost(rank).is_some() && !waits_for_gpu(rank)
}

/// Whatever holds the GPU may be a wait for a peer. Without a measurement, the line of code decides.
fn waits_for_gpu(rank: &RankEvidence) -> bool {
    let is_on_host = |comm: &CommState| comm.source.capabilities().is_on_host;
    match rank.gpu {
        Some(state) => state == GpuState::Blocked,
        None if rank.process.exit().is_some() || rank.comms.iter().all(is_on_host) => false,
        None => innermost(rank).is_some_and(Frame::waits_for_gpu),
    }
}

fn innermost(rank: &RankEvidence) -> Option<&Frame> {
    rank.stack.as_deref()?.first()
}

/// Building a group, a receive from any rank, and libraries that bypass NCCL wait for peers without
/// leaving a record.
/// A `wait()` with no Python frame of its own is that of a PyTorch work handle or store.
/// An idle rank on Gloo whose stack cannot be read may be in any of these.
fn is_in_unrecorded_wait(rank: &RankEvidence) -> bool {
    let is_unreadable = rank.stack.as_ref().is_some_and(Vec::is_empty);
    if is_unreadable && rank.outside_collectives && rank.process == Process::Running {
        return rank.idle >= STILL;
    }
    let files = ["torch/distributed/distributed_c10d.py", "torch/distributed/rendezvous.py"];
    innermost(rank).is_some_and(|frame| {
        files.iter().any(|file| frame.file.ends_with(file))
            || (frame.bypasses_nccl() && rank.gpu != Some(GpuState::HostRuns))
            || frame.code.as_ref().is_some_and(|code| code.contains(".wait("))
    })
}

fn states<'a>(job: &Job<'a>, waits: &Waits) -> Vec<RankState<'a>> {
    let pairs = job.ranks.iter().zip(&waits.roles);
    pairs.map(|(&evidence, &role)| RankState { evidence, role }).collect()
}

/// A job that is stopped as a whole was paused on purpose.
pub fn paused(job: &Job) -> Option<Finding> {
    (!job.ranks.is_empty() && job.ranks.iter().all(|rank| is_stopped(rank))).then(Finding::healthy)
}

/// Whether the job makes progress: `found` is no stall, or only a very short one.
pub fn is_moving(found: Option<&Finding>) -> bool {
    !found
        .is_some_and(|it| matches!(&it.urgency, Urgency::Stalled(stall) if stall.waited >= MOVING))
}

/// Some ranks wait for others.
pub fn waiting(job: &Job, waits: &Waits) -> Option<Finding> {
    let mut states = states(job, waits);
    await_latecomers(job, &mut states);
    let roots: Vec<_> = states.iter().copied().filter(RankState::is_root).collect();
    let mut finding = if !roots.is_empty() {
        roots::find(job, &states, roots, waits)
    } else if states.iter().any(|state| state.role.waits || state.role.shares_collective)
        || link::find(job, &waits.roles).is_some()
    {
        without_roots(job, &states)
    } else {
        return None;
    };
    if finding.verdict.culprit_ranks.is_empty() {
        check_links_and_gpus(job, waits, &states, &mut finding);
    }
    if let Urgency::Stalled(stall) = &mut finding.urgency {
        stall.timeout = timeout::of_waiters(&states, stall.waited);
    }
    let named = &finding.verdict.culprit_ranks;
    let mut cited: Vec<_> = waits.waits.iter().filter(|_| finding.waits.is_empty()).collect();
    cited.sort_by_key(|wait| !waits_for(wait, named));
    for wait in cited.into_iter().take(MAX_CITED) {
        let whom = match &wait.awaited[..] {
            [] => "; every rank that reports has joined".into(),
            awaited => format!(" for {}", name_ranks(awaited)),
        };
        let detail = format!("{} in {}{whom}", who_waits(wait), wait.describe());
        finding.verdict.cite(format!("collectives of group {}", wait.group), detail);
    }
    Some(finding)
}

/// A group of the whole job waits for a stopped rank even if that has not yet opened it. A running
/// rank that shows no such group may only be unwatched.
fn await_latecomers(job: &Job, states: &mut [RankState]) {
    let is_short =
        |comm: &&Comm| comm.size == job.world_size as usize && comm.members.len() < comm.size;
    let members = job.comms.iter().filter(is_short).flat_map(|comm| &comm.members);
    let waiters = members.filter(|member| {
        let position = member.state.position.as_ref();
        states[member.index].is_running() && position.is_some_and(|it| it.oldest().is_some())
    });
    let longest = waiters.map(|member| member.evidence.quiet).max();
    for state in states.iter_mut().filter(|state| is_stopped(state.evidence)) {
        state.role.awaited = state.role.awaited.max(longest);
    }
}

/// For stalls in which the counts of collectives identify no culprit.
fn check_links_and_gpus(job: &Job, waits: &Waits, states: &[RankState], finding: &mut Finding) {
    let fronts = Fronts::of(job, &waits.roles);
    let deeper = link::find(job, &waits.roles)
        .or_else(|| gpu::find(job, states, &fronts, &waits.waits))
        .or_else(|| fronts.cycle());
    let Some(verdict) = deeper else {
        if let Some((what, members)) = fronts.all_joined() {
            let summary = format!(
                "{} are all in {what}, and nothing shows which of them holds it up.",
                subject(&members)
            );
            let suspect_ranks = if members.len() < job.ranks.len() { members } else { Vec::new() };
            finding.verdict = Verdict { suspect_ranks, ..Verdict::new(Cause::Unknown, summary) };
        }
        return;
    };
    // These ranks are not blocked by their own code, so their CPU use does not matter.
    if let Urgency::Stalled(stall) = &mut finding.urgency {
        let named = verdict.culprit_ranks.iter().filter_map(|rank| job.rank(*rank));
        let waited = named.map(|rank| rank.quiet).min().unwrap_or(stall.waited);
        // For a blocked GPU, wait for the stack: it shows the line that waits.
        let complete = stall.complete || verdict.cause != Cause::GpuStuck;
        *stall = Stall { waited, complete, place: stall.place.take(), ..stall_of_all(job, states) };
    }
    if verdict.cause != Cause::GpuStuck {
        finding.wants.stacks.clear();
    }
    if verdict.cause == Cause::Deadlock {
        finding.waits = fronts.waits();
    }
    finding.verdict = verdict;
}

/// Ranks wait, but each for another that waits, or for one that did not report.
fn without_roots(job: &Job, states: &[RankState]) -> Finding {
    let missing = job.missing();
    let waiters = ranks_of(states.iter().filter(|state| state.is_held()).map(|a| a.evidence));
    let reason = match &missing[..] {
        [] => "no single rank holds them up".into(),
        missing => format!("nothing is known of {}", name_ranks(missing)),
    };
    let summary =
        format!("{} in collectives, and {reason}.", subject_verb(&waiters, "waits", "wait"));
    let verdict = Verdict { suspect_ranks: missing, ..Verdict::new(Cause::Unknown, summary) };
    Finding::new(verdict, Urgency::Stalled(stall_of_all(job, states)))
}

/// The stall of all ranks that are held.
fn stall_of_all(job: &Job, states: &[RankState]) -> Stall {
    // A peer that has just done something may be about to end the wait.
    let holds_one_up =
        |comm: &&Comm| comm.members.iter().any(|member| states[member.index].is_held());
    let peers = job.comms.iter().filter(holds_one_up).flat_map(|comm| &comm.members);
    let unplaced = peers.filter(|member| member.state.position.is_none()).map(|m| m.evidence);
    let held = states.iter().filter(|state| state.is_held()).map(|state| state.evidence);
    let waited = held.chain(unplaced).map(|rank| rank.quiet).min().unwrap_or_default();
    // Waiting ranks spin, so their CPU says nothing. A rank that did not report may be working.
    let rest = |a: &RankState| {
        let is_blocked = a.evidence.gpu.is_none_or(|state| state == GpuState::Blocked);
        let spins = (a.role.waits || a.role.in_flight) && !a.role.several && is_blocked;
        if spins { a.evidence.silent } else { a.evidence.idle }
    };
    let quiet =
        states.iter().filter(|state| state.is_running() && state.evidence.quiet >= waited / 2);

    let idle = quiet.map(rest).min().filter(|_| job.is_whole()).unwrap_or_default();
    Stall { waited, idle, waiting: true, complete: true, ..Stall::default() }
}

/// No collective is known to be in flight. Only the whole job's silence can be a fault.
pub fn nobody_waits(job: &Job, waits: &Waits) -> Option<Finding> {
    if !job.is_whole() {
        return None;
    }
    let states = states(job, waits);
    let running = || states.iter().filter(|state| state.is_running()).map(|state| state.evidence);
    let silence = running().map(|rank| rank.quiet.min(rank.silent)).min();
    let inactive = running().map(|rank| rank.quiet.min(rank.inactive)).min().unwrap_or_default();
    let stopped = states.iter().filter(|state| is_stopped(state.evidence));
    let (verdict, stall) = if let Some(since) = stopped.clone().map(RankState::stalled).max() {
        let culprit_ranks = ranks_of(stopped.map(|state| state.evidence));
        let who = subject_verb(&culprit_ranks, "is", "are");
        let mut verdict = Verdict::new(
            Cause::Frozen,
            format!("{who} stopped, and no other rank makes progress."),
        );
        let source = format!("process of {}", name_ranks(&culprit_ranks));
        verdict.cite(source, "stopped by a signal or a debugger");
        verdict.culprit_ranks = culprit_ranks;
        let idle = running().map(|rank| rank.idle).min().unwrap_or(Duration::MAX);
        let waited = since.min(silence.unwrap_or(since));
        (verdict, Stall { waited, idle, waiting: true, ..Stall::default() })
    } else if let Some(finding) = forming::find(job) {
        return Some(finding);
    } else if let Some((verdict, is_finished)) = shutdown::find(job) {
        (verdict, Stall { waited: silence?, inactive, is_finished, ..Stall::default() })
    } else if job.comms.is_empty() {
        // No collectives of this job are visible, so its silence is no fault.
        return Some(request_stacks(job, Finding::healthy()));
    } else {
        // Ranks may be in a wait that leaves no record, such as Gloo's receive.
        let (waited, timeout) = (silence?, timeout::longest(job));
        let summary = "No rank has run a collective, written a file or printed anything, and none \
                       waits for another.";
        let stall = Stall { waited, inactive, timeout, ..Stall::default() };
        (Verdict::new(Cause::Unknown, summary), stall)
    };
    Some(request_stacks(
        job,
        Finding::new(verdict, Urgency::Stalled(Stall { complete: true, ..stall })),
    ))
}

/// Asks for all stacks now and then, in case a communicator is being built.
fn request_stacks(job: &Job, mut finding: Finding) -> Finding {
    let running = || job.ranks.iter().copied().filter(|rank| rank.process.exit().is_none());
    if running().map(|rank| rank.quiet).min().is_some_and(forming::is_time_to_look) {
        finding.wants.stacks = ranks_of(running());
    }
    finding
}

fn waits_for(wait: &Wait, ranks: &[Rank]) -> bool {
    wait.awaited.iter().any(|rank| ranks.binary_search(rank).is_ok())
}

fn who_waits(wait: &Wait) -> String {
    format!("{} {}", name_ranks(&wait.waiters), agree(&wait.waiters, "waits", "wait"))
}
