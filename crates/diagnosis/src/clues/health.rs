//! A job counts as healthy only on evidence: dumps, a clean end, or work after its last error.

use std::time::Duration;

use rankwarden_protocol::{Case, Cause, Clue, Fact, Verdict, format_duration};

use super::cite;
use crate::job::Job;

/// Gives the verdict `none` its evidence, or else makes it `unknown`.
pub fn prove(known: &Verdict, case: &Case, earlier: &[Case]) -> Option<Verdict> {
    if known.cause != Cause::None {
        return None;
    }
    let with = |fact: Fact| case.clues.iter().filter(move |clue| clue.fact == fact);
    let work = with(Fact::Working).next();
    let (mut verdict, clues): (_, Vec<&Clue>) = if let Some(end) =
        with(Fact::Succeeded).chain(with(Fact::Finished)).next()
    {
        (Verdict::new(Cause::None, "No fault was found, and the job finished."), vec![end])
    } else if with(Fact::ErrorLine).next().is_some() {
        let summary = "No known failure was recognised, but the logs end with errors.";
        (Verdict::new(Cause::Unknown, summary), with(Fact::ErrorLine).rev().collect())
    } else if let Some((work, done)) = work.zip(with(Fact::Unfinished).next()) {
        let summary =
            "No known failure was recognised, but the job is over and its work is unfinished.";
        (unproven(summary), vec![done, work])
    } else if let Some(work) = work {
        let summary = "No fault was found. The logs show progress up to their end, and do not show that \
                       the job finished.";
        let mut verdict = Verdict::new(Cause::None, summary);
        verdict.advise("if the job is no longer running, add its standard error and its state from the scheduler");
        (verdict, vec![work])
    } else if case.ranks.iter().any(|rank| !rank.comms.is_empty()) {
        return None;
    } else {
        let summary =
            "No known failure was recognised, and nothing shows that the job worked or finished.";
        (unproven(summary), with(Fact::Unfinished).collect())
    };
    let mut clues = Vec::from_iter(clues.into_iter().take(crate::cite::MAX_CITED));
    clues.reverse();
    cite(&mut verdict, clues);
    let mut failures = earlier.iter().rev().flat_map(|it| &it.clues);
    if let Some(failure) = failures.find(|clue| super::is_trouble(clue)) {
        verdict.summary += " An earlier run failed.";
        verdict.cite(&failure.source, &failure.text);
    }
    Some(verdict)
}

fn unproven(summary: &str) -> Verdict {
    let mut verdict = Verdict::new(Cause::Unknown, summary);
    verdict.advise("add the job's whole output, both standard output and standard error");
    verdict
}

/// The job reached its time limit long after its last output.
pub fn hung_until_limit(job: &Job) -> Option<Verdict> {
    let (last, millis) = job.clues.iter().find_map(|clue| match clue.fact {
        Fact::Silent { millis } => Some((*clue, millis)),
        _ => None,
    })?;
    if job.clues.iter().any(|clue| super::is_trouble(clue)) {
        return None;
    }
    let silence = format_duration(Duration::from_secs(millis.unsigned_abs() / 60_000 * 60));
    let summary =
        format!("The job hung: it wrote nothing for {silence}, and then reached its time limit.");
    let mut verdict = Verdict::new(Cause::Unknown, summary);
    cite(&mut verdict, [last]);
    let limit = job.clues_with(|fact| *fact == Fact::Evicted).into_iter().take(1);
    limit.for_each(|clue| verdict.cite(&clue.source, &clue.text));
    verdict.advise("more time will not help, unless the last output was only held in a buffer (set PYTHONUNBUFFERED=1)");
    Some(verdict)
}
