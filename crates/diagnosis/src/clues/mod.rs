//! Rules on what logs, kernels, pods and RAS say.
//!
//! In a running job a clue only ever explains an exit or a stall, and leaves its urgency alone. The
//! exception is an Xid that condemns a GPU. In files a clue can also be all that shows a failure.

mod hardware;
mod network;
mod pods;
mod ras;
mod recency;
mod repeat;
mod watchdog;

use std::time::Duration;

use rankwarden_protocol::{Cause, Clue, Fact, Rank, Verdict};

pub use self::hardware::refine;
pub use self::pods::preemption;
pub use self::repeat::judge_repeat;
use crate::cite::MAX_CITED;
use crate::job::Job;
use crate::{Finding, Urgency};

/// Explains a job in which no rank failed by itself. `standing` is what exits and positions say.
pub fn explain(job: &Job, standing: Option<Finding>) -> Option<Finding> {
    let is_troubled = standing.as_ref().is_some_and(|it| it.urgency != Urgency::Healthy);
    if job.clues.is_empty() || !(job.is_over || is_troubled) || has_succeeded(job) {
        return standing;
    }
    let known = standing.as_ref().map(|finding| &finding.verdict).filter(|_| is_troubled);
    let is_named = known.is_some_and(|verdict| !verdict.culprit_ranks.is_empty());
    let is_open = known.is_none_or(|verdict| verdict.cause == Cause::Unknown);
    // A rank that lost its peer stops issuing, so after a lost peer positions mislead.
    let verdict = job.is_over.then(|| nameless(job).or_else(|| watchdog::vanished(job))).flatten();
    let verdict =
        verdict.or_else(|| (job.is_over || is_open).then(|| network::broken_path(job))?);
    let verdict = verdict.or_else(|| (!is_named).then(|| watchdog::mismatch(job))?).or_else(|| {
        is_open.then_some(())?;
        let ended =
            || job.is_over.then(|| watchdog::absent(job).or_else(|| watchdog::silent(job)))?;
        watchdog::stuck(job)
            .or_else(|| pods::rendezvous(job))
            .or_else(|| ras::unresponsive(job))
            .or_else(ended)
            .or_else(|| ras::behind(job))
            .or_else(|| pods::ending(job))
            .or_else(|| unexplained(job, known))
    });
    match verdict {
        Some(verdict) => Some(instead(standing, verdict)),
        None => standing,
    }
}

/// Adds the lines behind the culprits' failures, and the advice that goes with them.
pub fn cite_failures(job: &Job, verdict: &mut Verdict, ranks: &[Rank]) {
    let is_line = |clue: &&Clue| {
        matches!(clue.fact, Fact::Failed)
            || (!job.is_over && clue.fact == Fact::Error { cause: verdict.cause })
    };
    let lines: Vec<_> =
        job.clues.iter().copied().filter(is_line).filter(|it| is_about(it, ranks)).collect();
    cite(verdict, lines);
}

/// A better verdict for the same moment.
fn instead(standing: Option<Finding>, verdict: Verdict) -> Finding {
    match standing.filter(|finding| finding.urgency != Urgency::Healthy) {
        Some(finding) => Finding { verdict, ..finding },
        None => Finding::new(verdict, Urgency::Fatal { patience: Duration::ZERO }),
    }
}

/// An error that says what went wrong, in a log that does not say on which rank.
fn nameless(job: &Job) -> Option<Verdict> {
    use Cause::{Config, CudaError, GpuFault, Nan, OutOfMemory};
    let cause = |clue: &Clue| match clue.fact {
        Fact::Error { cause: cause @ (Config | CudaError | GpuFault | Nan | OutOfMemory) } => {
            Some(cause)
        }
        _ => None,
    };
    let strays =
        job.clues.iter().copied().filter(|clue| clue.ranks.is_empty() && cause(clue).is_some());
    let first = earliest(strays)?;
    let mut verdict = Verdict::new(
        cause(first)?,
        format!("A rank that the logs do not name failed with {}.", sentence(first)),
    );
    verdict.node = first.node.clone();
    verdict.suspect_ranks = on_node(job, first.node.as_deref());
    cite(&mut verdict, [first]);
    Some(verdict)
}

/// Something ended the job, and nothing says who began it.
fn unexplained(job: &Job, known: Option<&Verdict>) -> Option<Verdict> {
    let first = earliest(job.clues.iter().copied().filter(|clue| job.is_over && is_trouble(clue)))?;
    let crash = job.clues.iter().find(|clue| clue.fact == Fact::Error { cause: Cause::Crashed });
    let mut verdict = match (crash, known) {
        (Some(crash), _) => {
            let summary =
                format!("A rank that the logs do not name failed with {}.", sentence(crash));
            Verdict::new(Cause::Crashed, summary)
        }
        (None, Some(known)) => known.clone(),
        (None, None) => Verdict::new(
            Cause::Unknown,
            "The job failed, and the logs do not show which rank began it.",
        ),
    };
    if verdict.suspect_ranks.is_empty() && job.comms.is_empty() {
        let quiet = watchdog::without_complaint(job);
        verdict.suspect_ranks =
            if quiet.len() < job.world_size as usize { quiet } else { Vec::new() };
    }
    cite(&mut verdict, [crash.copied().unwrap_or(first)]);
    if job.comms.is_empty() {
        let advice = "collect the output of every rank and each node's dmesg; next time set NCCL_DEBUG=WARN, \
                      TORCH_NCCL_TRACE_BUFFER_SIZE=2000 and TORCH_NCCL_DUMP_ON_TIMEOUT=1, or run under rankwarden";
        verdict.cite("advice", advice);
    }
    Some(verdict)
}

fn has_succeeded(job: &Job) -> bool {
    job.clues.iter().any(|clue| clue.fact == Fact::Succeeded)
}

fn is_trouble(clue: &Clue) -> bool {
    matches!(
        clue.fact,
        Fact::Failed
            | Fact::Error { .. }
            | Fact::Victim { .. }
            | Fact::TimedOut(_)
            | Fact::Joined { .. }
    )
}

/// The ranks of which a fact without details is known.
pub fn ranks_with(job: &Job, fact: &Fact) -> Vec<Rank> {
    union(job.clues.iter().copied().filter(|clue| clue.fact == *fact))
}

fn union<'a>(clues: impl IntoIterator<Item = &'a Clue>) -> Vec<Rank> {
    sorted(clues.into_iter().flat_map(|clue| &clue.ranks).copied())
}

fn sorted(ranks: impl IntoIterator<Item = Rank>) -> Vec<Rank> {
    let mut ranks: Vec<_> = ranks.into_iter().collect();
    ranks.sort_unstable();
    ranks.dedup();
    ranks
}

fn has(sorted: &[Rank], rank: Rank) -> bool {
    sorted.binary_search(&rank).is_ok()
}

fn is_about(clue: &Clue, ranks: &[Rank]) -> bool {
    clue.ranks.iter().any(|rank| has(ranks, *rank))
}

/// A clue with no time comes after those that have one.
fn earliest<'a>(clues: impl IntoIterator<Item = &'a Clue>) -> Option<&'a Clue> {
    clues.into_iter().min_by_key(|clue| clue.at.unwrap_or(i64::MAX))
}

fn node_of<'a>(job: &Job<'a>, clue: &'a Clue) -> Option<&'a str> {
    clue.node.as_deref().or_else(|| job.rank(*clue.ranks.first()?)?.node.as_deref())
}

fn on_node(job: &Job, node: Option<&str>) -> Vec<Rank> {
    let here = job.ranks.iter().filter(|rank| node.is_some() && rank.node.as_deref() == node);
    here.map(|rank| rank.rank).collect()
}

fn sentence(clue: &Clue) -> &str {
    clue.text.trim_end_matches('.')
}

/// Cites the first few clues, and the first advice among them.
fn cite<'a>(verdict: &mut Verdict, clues: impl IntoIterator<Item = &'a Clue>) {
    let mut advice = None;
    for clue in clues.into_iter().take(MAX_CITED) {
        if !verdict.evidence.iter().any(|it| it.source == clue.source && it.detail == clue.text) {
            verdict.cite(&clue.source, &clue.text);
        }
        advice = advice.or(clue.advice.as_ref());
    }
    if let Some(advice) =
        advice.filter(|advice| verdict.evidence.iter().all(|it| it.detail != **advice))
    {
        verdict.cite("advice", advice);
    }
}
