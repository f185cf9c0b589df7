//! An error that every rank raises is no rank's fault. Before the first step, a restart repeats it.

use rankwarden_protocol::{Action, Case, Cause, Fact, Failure, RankEvidence, Symptom, Verdict};

use super::unnamed::root_crash;
use crate::cite::{error_at, subject};

/// A job that ran for this many milliseconds was at work, even if its logs show no step.
const START_UP: i64 = 30 * 60 * 1000;

pub fn same_error(known: &Verdict, case: &Case) -> Option<Verdict> {
    let (message, failure, count) =
        shared_error(known, case).filter(|_| known.cause == Cause::Crashed)?;
    let is_alone = case.world_size <= 1 && (case.is_size_known || known.culprit_ranks.is_empty());
    let ran_long = case.clues.iter().any(|clue| clue.at.is_some_and(|at| at > START_UP));
    let will_repeat = !case.has_stepped && !ran_long && is_programming_error(message, failure);
    // Launchers end the other ranks, and the other nodes, before all have printed their error.
    let is_witness =
        |rank: &&RankEvidence| !will_repeat || known.node.is_none() || rank.node == known.node;
    let is_shared = count >= 2 && count * 2 >= case.ranks.iter().filter(is_witness).count();
    let mut failures = case.ranks.iter().filter_map(|rank| rank.failure.as_ref());
    let has_waiters = failures.any(|failure| failure.symptom == Some(Symptom::Timeout));
    if has_waiters || !(is_shared || (is_alone && will_repeat)) {
        return None;
    }
    let who = match count {
        _ if is_alone => "The job".into(),
        _ if count < case.world_size as usize => format!("{count} of {} ranks", case.world_size),
        _ => "Every rank".into(),
    };
    let when = if will_repeat { " before the first step" } else { "" };
    let summary = format!("{who} failed{when} with {}.", error_at(message, &failure.frames));
    let action = if will_repeat { Action::Fail } else { known.action };
    let (culprit_ranks, suspect_ranks, node) = Default::default();
    Some(Verdict { summary, action, culprit_ranks, suspect_ranks, node, ..known.clone() })
}

/// Most ranks exit with one code, and the files lack their errors. The first to be reported is any of them.
pub fn same_exit(known: &Verdict, case: &Case) -> Option<Verdict> {
    let first = case.ranks.iter().find(|rank| known.culprit_ranks == [rank.rank])?;
    let exit =
        first.process.exit().filter(|exit| exit.signal().is_none() && first.failure.is_none())?;
    let alike = case.ranks.iter().filter(|rank| rank.process.exit() == Some(exit));
    let suspect_ranks: Vec<_> = alike
        .filter(|it| it.failure.as_ref().is_none_or(|failure| failure.symptom.is_none()))
        .map(|rank| rank.rank)
        .collect();
    if known.cause != Cause::Crashed
        || suspect_ranks.len() < 2
        || suspect_ranks.len() * 2 < case.world_size as usize
    {
        return None;
    }
    let summary =
        format!("{} {exit}; the logs do not say which failed first.", subject(&suspect_ranks));
    Some(Verdict { summary, culprit_ranks: Vec::new(), suspect_ranks, node: None, ..known.clone() })
}

/// A kernel that gives up waiting for a peer traps, and says so only on standard output. Without that
/// line, a launch failure in several ranks, or in a library with such kernels, shows no culprit.
pub fn unexplained_trap(known: &Verdict, case: &Case) -> Option<Verdict> {
    fn trap(rank: &RankEvidence) -> Option<&Failure> {
        let failure = rank.failure.as_ref().filter(|it| it.cause == Some(Cause::CudaError));
        failure.filter(|it| it.message.contains("unspecified launch failure"))
    }
    let culprit = case.ranks.iter().find(|it| known.culprit_ranks.contains(&it.rank))?;
    let failure = trap(culprit).filter(|_| known.cause == Cause::CudaError)?;
    let suspect_ranks: Vec<_> =
        case.ranks.iter().filter(|rank| trap(rank).is_some()).map(|it| it.rank).collect();
    let is_in_deepep = failure.frames.iter().any(|frame| frame.file.contains("deep_ep"));
    let has_gpu_event = case.clues.iter().any(|clue| matches!(clue.fact, Fact::Gpu { .. }));
    if !is_in_deepep && (has_gpu_event || suspect_ranks.len() < 2) {
        return None;
    }
    let summary = format!(
        "{} failed with {}; a kernel that gives up waiting for another rank ends the same way.",
        subject(&suspect_ranks),
        error_at(&failure.message, &failure.frames)
    );
    let mut verdict =
        Verdict { summary, culprit_ranks: Vec::new(), suspect_ranks, node: None, ..known.clone() };
    verdict
        .advise("also analyze the job's standard output, where such a kernel prints its timeout");
    Some(verdict)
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
