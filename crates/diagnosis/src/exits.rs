//! Ranks that died.
//!
//! One death soon causes many, and the victims are louder and often quicker to exit than the
//! culprit. So a rank that died of a communication error is never blamed for it.

use std::time::Duration;

use rankwarden_protocol::{Cause, Exit, Process, RankEvidence, Symptom, Verdict, name_ranks};

use crate::cite::{self, MAX_CITED};
use crate::job::{Job, ranks_of};
use crate::{Finding, Urgency};

/// Time for a rank that has raised to run its exit handlers, or for a culprit to show itself.
const DYING: Duration = Duration::from_secs(5);
/// A killed process closes its sockets before it is reaped, so a victim whose error is not
/// recognised can be seen first.
const REAPING: Duration = Duration::from_millis(500);
/// SIGILL, SIGBUS, SIGFPE, SIGKILL and SIGSEGV: no rank meets a lost peer this way.
const OWN_FAULT_SIGNALS: [i32; 5] = [4, 7, 8, 9, 11];

/// Whether the rank has failed, or is on its way out with an uncaught error.
fn has_failed(rank: &RankEvidence) -> bool {
    rank.process.exit().map_or(rank.failure.is_some(), |exit| exit != Exit::SUCCESS)
}

fn was_struck(rank: &RankEvidence) -> bool {
    rank.process.exit().and_then(Exit::signal).is_some_and(|s| OWN_FAULT_SIGNALS.contains(&s))
}

/// The communication error that the rank failed of, if it did. An exit handler that crashes
/// afterwards does not make the rank any less a victim.
pub fn symptom(rank: &RankEvidence) -> Option<Symptom> {
    rank.failure.as_ref().filter(|_| has_failed(rank))?.symptom
}

/// Ranks that failed by themselves.
pub fn crash(job: &Job) -> Option<Finding> {
    let failed: Vec<_> =
        job.ranks.iter().copied().filter(|r| has_failed(r) && symptom(r).is_none()).collect();
    let age = |rank: &RankEvidence| match rank.process {
        Process::Exited { since, .. } if was_struck(rank) => since + REAPING,
        Process::Exited { since, .. } => since,
        _ => Duration::ZERO,
    };
    let first = *failed.iter().rev().max_by_key(|rank| age(rank))?;
    let message = |rank: &RankEvidence| rank.failure.as_ref().map(|f| f.message.clone());
    let cause = |rank: &RankEvidence| rank.failure.as_ref().and_then(|f| f.cause);
    let (culprits, later): (Vec<_>, Vec<_>) = failed.into_iter().partition(|rank| {
        let same_error = message(first).is_some() && message(rank) == message(first);
        let same_cause = cause(first).is_some() && cause(rank) == cause(first);
        rank.rank == first.rank
            || same_error
            || same_cause
            || (was_struck(first) && was_struck(rank))
    });

    let culprit_ranks = ranks_of(culprits.iter().copied());
    let others = if culprits.len() > 1 {
        format!(", and in all {} failed", name_ranks(&culprit_ranks))
    } else {
        String::new()
    };
    let mut verdict = Verdict::new(
        cause(first).unwrap_or(Cause::Crashed),
        format!("Rank {} {}{others}.", first.rank, death(first)),
    );
    verdict.culprit_ranks = culprit_ranks;
    verdict.suspect_ranks = ranks_of(later);
    for rank in culprits.iter().take(MAX_CITED) {
        cite_death(&mut verdict, rank);
        cite::stack(&mut verdict, rank.rank, rank.failure.as_ref().map_or(&[], |f| &f.frames));
    }
    let victims = ranks_of(job.ranks.iter().copied().filter(|rank| symptom(rank).is_some()));
    if !victims.is_empty() {
        verdict
            .cite("exits", format!("{} failed too, of communication errors", name_ranks(&victims)));
    }
    let patience = match first.process.exit() {
        None => DYING,
        Some(_) if was_struck(first) => Duration::ZERO,
        Some(_) => REAPING,
    };
    Some(Finding::new(verdict, Urgency::Fatal { patience }))
}

/// Only victims have failed. They belong to the `stall`, if it can explain their errors.
pub fn collapse(job: &Job, stall: Option<&Finding>) -> Option<Finding> {
    let victims: Vec<_> =
        job.ranks.iter().copied().filter(|rank| symptom(rank).is_some()).collect();
    let with = |wanted| victims.iter().copied().find(|rank| symptom(rank) == Some(wanted));
    let first =
        with(Symptom::Disagreement).or(with(Symptom::Timeout)).or(victims.first().copied())?;
    let has_exited = |rank: &u32| job.rank(*rank).is_some_and(|rank| rank.process.exit().is_some());
    // A live rank that is late explains a timeout, but not a broken connection.
    let explanation = stall.filter(|stall| {
        let culprits = &stall.verdict.culprit_ranks;
        !culprits.is_empty()
            && (symptom(first) == Some(Symptom::Timeout) || culprits.iter().all(has_exited))
    });
    let ranks = ranks_of(victims.iter().copied());
    let mut finding = Finding::new(Verdict::default(), Urgency::Fatal { patience: DYING });
    match (symptom(first), explanation) {
        (Some(Symptom::Disagreement), _) => {
            let summary = format!(
                "Ranks disagree on a collective: rank {} received what it did not ask for.",
                first.rank
            );
            finding.verdict = Verdict::new(Cause::Mismatch, summary);
        }
        (_, Some(stall)) => {
            finding.verdict = stall.verdict.clone();
            finding.wants = stall.wants.clone();
            if matches!(&stall.urgency, Urgency::Stalled(stall) if stall.complete) {
                finding.urgency = Urgency::Fatal { patience: REAPING };
            }
        }
        (_, None) => {
            let summary = format!(
                "{} failed of a communication error that no rank's fault explains.",
                cite::subject(&ranks)
            );
            finding.verdict = Verdict::new(Cause::Unknown, summary);
            finding.verdict.suspect_ranks = job.missing();
            if job.rank(0).is_some_and(|rank| rank.process.exit() == Some(Exit::SUCCESS)) {
                let advice = "rank 0 had exited, and PyTorch's store with it; end the program with a barrier";
                finding.verdict.cite("advice", advice);
            }
        }
    }
    cite_death(&mut finding.verdict, first);
    if symptom(first) == Some(Symptom::Timeout) {
        let advice = "the program's own collective timeout ended the job; if this pause was expected, \
                      raise it (in PyTorch, the timeout of init_process_group)";
        finding.verdict.cite("advice", advice);
    }
    Some(finding)
}

fn death(rank: &RankEvidence) -> String {
    let exit = rank.process.exit().map_or("is exiting".into(), |exit| exit.to_string());
    let Some(failure) = &rank.failure else { return exit };
    let place =
        cite::place(&failure.frames).map(|frame| format!(" at {frame}")).unwrap_or_default();
    format!("{exit} after {}{place}", failure.message.trim_end_matches('.'))
}

fn cite_death(verdict: &mut Verdict, rank: &RankEvidence) {
    verdict.cite(format!("process of rank {}", rank.rank), death(rank));
}
