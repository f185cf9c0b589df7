//! An error that comes back at the same place will come back after any restart.

use rankwarden_protocol::{Action, Case, Cause, Clue, Fact, Failure, Frame, Verdict};

/// An attempt that ran this many milliseconds made progress, and a crash in it is a new one.
const SUSTAINED: i64 = 10 * 60 * 1000;

/// Turns a restart into a failure if the error of `last` ended an `earlier` attempt too.
pub fn find(verdict: &Verdict, last: &Case, earlier: &[Case]) -> Option<Verdict> {
    let is_early = |it: &Clue| it.fact == Fact::Failed && it.at.is_some_and(|at| at < SUSTAINED);
    let is_brief = || last.clues.iter().any(is_early);
    if !(verdict.cause == Cause::CudaError || (verdict.cause == Cause::Crashed && is_brief())) {
        return None;
    }
    let culprit = last.ranks.iter().find(|rank| verdict.culprit_ranks.first() == Some(&rank.rank));
    let failure = culprit?.failure.as_ref()?;
    let is_passing = failure.is_io && verdict.cause == Cause::Crashed;
    let place = Frame::place(&failure.frames).filter(|_| !is_passing)?;
    // Addresses, sizes and ranks differ between two occurrences of one error.
    let gist = |message: &str| {
        let message = message.rsplit_once("CUDA error").map_or(message, |(_, rest)| rest);
        message.chars().filter(|c| !c.is_ascii_digit()).collect::<String>()
    };
    let is_same = |old: &Failure| {
        Frame::place(&old.frames).is_some_and(|it| (&it.file, it.line) == (&place.file, place.line))
            && gist(&old.message) == gist(&failure.message)
    };
    let mut before =
        earlier.iter().rev().flat_map(|it| it.ranks.iter().map(move |rank| (it, rank)));
    let (case, rank) = before.find(|(_, rank)| rank.failure.as_ref().is_some_and(is_same))?;
    let mut verdict = Verdict { action: Action::Fail, ..verdict.clone() };
    verdict.summary =
        format!("{}, as in an earlier attempt.", verdict.summary.trim_end_matches('.'));
    let line =
        case.clues.iter().find(|clue| clue.fact == Fact::Failed && clue.ranks == [rank.rank]);
    let on = rank.node.as_ref().map(|node| format!(" on {node}")).unwrap_or_default();
    verdict.cite(
        line.map_or("an earlier attempt", |clue| &clue.source),
        format!("rank {}{on} failed with the same error at {place}", rank.rank),
    );
    Some(verdict)
}
