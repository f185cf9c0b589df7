//! Rules on what logs, kernels, pods and RAS say.

pub mod everyone;
pub mod hardware;
pub mod health;
pub mod network;
pub mod pods;
pub mod ras;
pub mod recency;
pub mod repeat;
pub mod watchdog;

use rankwarden_protocol::{Cause, Clue, Fact, Frame, Rank, Symptom, Verdict, sorted_ranks};

use crate::cite::{self, MAX_CITED};
use crate::job::Job;

/// Adds the lines behind the culprits' failures, and the advice that goes with them.
pub fn cite_failures(job: &Job, verdict: &mut Verdict, ranks: &[Rank]) {
    for fact in [Fact::Failed, Fact::Error { cause: verdict.cause }] {
        let mut lines = job.clues_with(|it| *it == fact);
        lines.retain(|clue| is_about(clue, ranks));
        if !lines.is_empty() {
            return cite(verdict, lines);
        }
    }
}

/// An error that says what went wrong, in a log that does not say on which rank.
pub fn error_without_rank(job: &Job) -> Option<Verdict> {
    use Cause::{Config, CudaError, GpuFault, Nan, OutOfMemory};
    let errors = job.clues_with(|fact| {
        matches!(fact, Fact::Error { cause: Config | CudaError | GpuFault | Nan | OutOfMemory })
    });
    let first = earliest(errors.into_iter().filter(|clue| clue.ranks.is_empty()))?;
    let Fact::Error { cause } = first.fact else { return None };
    let mut verdict = failure_without_rank(job, cause, first);
    verdict.node = first.node.clone();
    verdict.suspect_ranks = on_node(job, first.node.as_deref());
    if let Some(rank) = watchdog::only_one_without_complaint(job).filter(|_| cause != Config) {
        let error = cite::first_sentence(&first.text);
        verdict.summary =
            format!("Rank {rank}, the only one that did not wait for a peer, failed with {error}.");
        (verdict.culprit_ranks, verdict.suspect_ranks) = (vec![rank], Vec::new());
    }
    Some(verdict)
}

/// The job failed, and no other rule has identified a culprit.
pub fn unexplained(job: &Job, known: &Verdict) -> Option<Verdict> {
    let first = earliest(job.clues.iter().copied().filter(|clue| is_trouble(clue)))?;
    let crash = root_crash(job.clues.iter().copied());
    let mut verdict = match crash {
        Some(crash) => failure_without_rank(job, Cause::Crashed, crash),
        None if known.cause != Cause::None => known.clone(),
        None if job.clues.iter().all(|clue| clue.fact == Fact::Ended || !is_trouble(clue)) => {
            return Some(death_without_rank(job, first));
        }
        None if job
            .clues
            .iter()
            .any(|it| it.fact == Fact::Victim { symptom: Symptom::Disagreement }) =>
        {
            Verdict::new(
                Cause::Mismatch,
                "Ranks disagree on a collective, and the logs do not say which.",
            )
        }
        None if first.fact == (Fact::Victim { symptom: Symptom::Timeout }) => Verdict::new(
            Cause::Unknown,
            "The job hung until a timeout ended it; no faulty rank was identified.",
        ),
        None => Verdict::new(Cause::Unknown, "The job failed; no failing rank was identified."),
    };
    if verdict.suspect_ranks.is_empty() && job.comms.is_empty() && crash.is_none() {
        let quiet = watchdog::without_complaint(job);
        verdict.suspect_ranks =
            if quiet.len() < job.world_size as usize { quiet } else { Vec::new() };
    }
    cite(&mut verdict, [crash.unwrap_or(first)]);
    if job.comms.is_empty() && crash.is_none() {
        let advice = "collect the output of every rank and each node's dmesg; next time set NCCL_DEBUG=WARN, \
                      TORCH_NCCL_TRACE_BUFFER_SIZE=2000 and TORCH_NCCL_DUMP_ON_TIMEOUT=1, or run under rankwarden";
        verdict.advise(advice);
    }
    Some(verdict)
}

/// Of the errors without a rank or a known cause, the first that ended its program, or else the first.
fn root_crash<'a>(clues: impl Iterator<Item = &'a Clue>) -> Option<&'a Clue> {
    let crashes: Vec<_> =
        clues.filter(|it| it.fact == Fact::Error { cause: Cause::Crashed }).collect();
    earliest(crashes.iter().copied().filter(|clue| clue.is_uncaught)).or(earliest(crashes))
}

fn failure_without_rank(job: &Job, cause: Cause, error: &Clue) -> Verdict {
    let frames = error.failure.as_ref().map_or(&[][..], |failure| &failure.frames);
    let place = Frame::place(frames).map(|frame| format!(" at {frame}")).unwrap_or_default();
    let who = if job.world_size > 1 { "A rank that the logs do not name" } else { "The job" };
    let summary = format!("{who} failed with {}{place}.", cite::first_sentence(&error.text));
    let mut verdict = Verdict::new(cause, summary);
    cite(&mut verdict, [error]);
    cite::frames(&mut verdict, "stack".into(), frames);
    verdict
}

/// Only a launcher's or a shell's word shows that a process has died.
fn death_without_rank(job: &Job, report: &Clue) -> Verdict {
    let summary =
        format!("A process of the job died, and the logs do not say which: {}.", sentence(report));
    let mut verdict = Verdict::new(Cause::Crashed, summary);
    cite(&mut verdict, [report]);
    cite(&mut verdict, job.clues_with(|fact| *fact == Fact::ErrorLine));
    verdict
}

fn is_trouble(clue: &Clue) -> bool {
    use Fact::{Awaited, Ended, Error, Failed, Joined, TimedOut, Victim};
    matches!(
        clue.fact,
        Failed | Ended | Awaited | Error { .. } | Victim { .. } | TimedOut(_) | Joined { .. }
    )
}

/// The ranks that the clues with this fact are about.
pub fn ranks_with(job: &Job, fact: &Fact) -> Vec<Rank> {
    union(job.clues_with(|it| it == fact))
}

fn union<'a>(clues: impl IntoIterator<Item = &'a Clue>) -> Vec<Rank> {
    sorted_ranks(clues.into_iter().flat_map(|clue| &clue.ranks).copied())
}

fn has(sorted: &[Rank], rank: Rank) -> bool {
    sorted.binary_search(&rank).is_ok()
}

fn is_about(clue: &Clue, ranks: &[Rank]) -> bool {
    clue.ranks.iter().any(|rank| has(ranks, *rank))
}

/// By their times, or else by their order in a log. Otherwise a clue with a time comes first.
pub fn earliest<'a>(clues: impl IntoIterator<Item = &'a Clue>) -> Option<&'a Clue> {
    clues.into_iter().reduce(|first, clue| {
        let is_earlier = match (clue.at, first.at) {
            (Some(at), Some(first)) => at < first,
            (at, _) => clue.is_above(first).unwrap_or(at.is_some()),
        };
        if is_earlier { clue } else { first }
    })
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
        verdict.advise(advice);
    }
}
