//! An error that every rank raises is no rank's fault. Before the first step, a restart repeats it.

use rankwarden_protocol::{Action, Case, Cause, Fact, Failure, Frame, Symptom, Verdict};

use super::unnamed::root_crash;
use crate::cite::first_sentence;

/// A job that ran for this many milliseconds was at work, even if its logs show no step.
const START_UP: i64 = 30 * 60 * 1000;

pub fn same_error(known: &Verdict, case: &Case) -> Option<Verdict> {
    let (message, failure, count) =
        shared_error(known, case).filter(|_| known.cause == Cause::Crashed)?;
    // A launcher ends the other ranks before all of them have printed their error.
    let ranks_here = case.ranks.len().max(1);
    let is_alone = case.world_size <= 1 && (case.is_size_known || known.culprit_ranks.is_empty());
    let has_waiters = case
        .ranks
        .iter()
        .filter_map(|it| it.failure.as_ref())
        .any(|it| it.symptom == Some(Symptom::Timeout));
    if has_waiters || (!is_alone && (count < 2 || count * 2 < ranks_here)) {
        return None;
    }
    let ran_long = case.clues.iter().any(|clue| clue.at.is_some_and(|at| at > START_UP));
    let will_repeat = !case.has_stepped && !ran_long && is_programming_error(message, failure);
    if is_alone && !will_repeat {
        return None;
    }
    let place =
        Frame::place(&failure.frames).map(|frame| format!(" at {frame}")).unwrap_or_default();
    let who = if is_alone { "The job" } else { "Every rank" };
    let when = if will_repeat { " before the first step" } else { "" };
    let summary = format!("{who} failed{when} with {}{place}.", first_sentence(message));
    let action = if will_repeat { Action::Fail } else { known.action };
    let (culprit_ranks, suspect_ranks, node) = Default::default();
    Some(Verdict { summary, action, culprit_ranks, suspect_ranks, node, ..known.clone() })
}

/// The error of the verdict, and how many ranks raised it.
fn shared_error<'a>(known: &Verdict, case: &'a Case) -> Option<(&'a str, &'a Failure, usize)> {
    let gist = |text: &str| text.replace(|c: char| c.is_ascii_digit(), "");
    let unnamed = || {
        case.clues
            .iter()
            .filter(|it| it.ranks.is_empty() && it.fact == Fact::Error { cause: Cause::Crashed })
    };
    let Some(culprit) = known.culprit_ranks.first() else {
        let error = root_crash(unnamed())?;
        let count = unnamed().filter(|it| gist(&it.text) == gist(&error.text)).count();
        return Some((&error.text, error.failure.as_ref()?, count));
    };
    let failure = case.ranks.iter().find(|it| it.rank == *culprit)?.failure.as_ref()?;
    let failures = case.ranks.iter().filter_map(|rank| rank.failure.as_ref());
    let count = failures.filter(|it| gist(&it.message) == gist(&failure.message)).count();
    Some((&failure.message, failure, count))
}

/// An exception that is not about I/O, the network or a device.
fn is_programming_error(message: &str, failure: &Failure) -> bool {
    const OF_THE_MACHINE: [&str; 6] = ["NCCL", "CUDA", "cuDNN", "HIP", "GPU", "device"];
    const OF_THE_CODE: [&str; 7] = [
        "AttributeError",
        "NameError",
        "TypeError",
        "ImportError",
        "ModuleNotFoundError",
        "SyntaxError",
        "KeyError",
    ];
    let is_exception = !failure.frames.is_empty() || message.contains("rror: ");
    let may_pass = failure.is_io || OF_THE_MACHINE.iter().any(|word| message.contains(word));
    OF_THE_CODE.iter().any(|class| message.starts_with(class)) || (is_exception && !may_pass)
}
