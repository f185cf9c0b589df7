//! Failures in logs that do not say on which rank they happened.

use rankwarden_protocol::{Cause, Clue, Exit, Fact, Symptom, Verdict};

use super::{cite, earliest, is_trouble, on_node, watchdog};
use crate::cite::{error_at, first_sentence, frames};
use crate::job::Job;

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
        let error = first_sentence(&first.text);
        verdict.summary =
            format!("Rank {rank}, the only one that did not wait for a peer, failed with {error}.");
        (verdict.culprit_ranks, verdict.suspect_ranks) = (vec![rank], Vec::new());
    }
    Some(verdict)
}

/// The job failed, and no other rule has identified a culprit.
pub fn unexplained(job: &Job, known: &Verdict) -> Option<Verdict> {
    let first = earliest(job.clues.iter().copied().filter(|clue| is_trouble(clue)))?;
    if let Some(crash) = root_crash(job.clues.iter().copied()) {
        return Some(failure_without_rank(job, Cause::Crashed, crash));
    }
    let mut troubles = job.clues.iter().filter(|clue| is_trouble(clue));
    if known.cause == Cause::None && troubles.all(|clue| matches!(clue.fact, Fact::Ended { .. })) {
        return Some(death_without_rank(job, first));
    }
    let has_victim = |symptom| job.clues.iter().any(|clue| clue.fact == Fact::Victim { symptom });
    let mut verdict = if known.cause != Cause::None {
        known.clone()
    } else if has_victim(Symptom::Disagreement) {
        Verdict::new(
            Cause::Mismatch,
            "Ranks disagree on a collective, and the logs do not say which.",
        )
    } else if has_victim(Symptom::Timeout) {
        Verdict::new(
            Cause::Unknown,
            "The job hung until a timeout ended it; no faulty rank was identified.",
        )
    } else {
        Verdict::new(Cause::Unknown, "The job failed; no failing rank was identified.")
    };
    if verdict.suspect_ranks.is_empty() && job.comms.is_empty() {
        let quiet = watchdog::without_complaint(job);
        verdict.suspect_ranks =
            if quiet.len() < job.world_size as usize { quiet } else { Vec::new() };
    }
    cite(&mut verdict, [first]);
    if job.comms.is_empty() {
        verdict.advise("collect the output of every rank and each node's dmesg");
    }
    Some(verdict)
}

/// Of the errors without a rank or a known cause, the first that ended its program, or else the first.
pub fn root_crash<'a>(clues: impl Iterator<Item = &'a Clue>) -> Option<&'a Clue> {
    let crashes: Vec<_> =
        clues.filter(|it| it.fact == Fact::Error { cause: Cause::Crashed }).collect();
    earliest(crashes.iter().copied().filter(|clue| clue.is_uncaught)).or(earliest(crashes))
}

fn failure_without_rank(job: &Job, cause: Cause, error: &Clue) -> Verdict {
    let stack = error.failure.as_ref().map_or(&[][..], |failure| &failure.frames);
    let who = if job.world_size > 1 { "A rank that the logs do not name" } else { "The job" };
    let summary = format!("{who} failed with {}.", error_at(&error.text, stack));
    let mut verdict = Verdict::new(cause, summary);
    cite(&mut verdict, [error]);
    frames(&mut verdict, "stack".into(), stack);
    verdict
}

/// Only a launcher's or a shell's word shows that a process has died.
fn death_without_rank(job: &Job, report: &Clue) -> Verdict {
    let exit = job.clues.iter().find_map(|clue| match clue.fact {
        Fact::Ended { exit } => exit.filter(|exit| *exit != Exit::Unknown),
        _ => None,
    });
    let death = exit.map_or("died".into(), |exit| exit.to_string());
    let summary = format!("A process of the job {death}; the logs do not say which, or why.");
    let mut verdict = Verdict::new(Cause::Crashed, summary);
    cite(&mut verdict, [report]);
    cite(&mut verdict, job.clues_with(|fact| *fact == Fact::ErrorLine));
    if exit.and_then(Exit::signal) == Some(9) {
        verdict.advise("SIGKILL most often means that the host ran out of memory; the node's `dmesg -T` shows that");
    }
    verdict
}
