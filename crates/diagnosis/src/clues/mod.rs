//! Rules on what logs, kernels, pods and RAS say.

pub mod everyone;
pub mod hardware;
pub mod health;
pub mod network;
pub mod pods;
pub mod ras;
pub mod recency;
pub mod repeat;
pub mod unnamed;
pub mod watchdog;

use rankwarden_protocol::{Clue, Fact, Rank, Verdict, sorted_ranks};

use crate::cite::MAX_CITED;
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

fn is_trouble(clue: &Clue) -> bool {
    use Fact::{Awaited, Ended, Error, Failed, Joined, TimedOut, Victim};
    matches!(
        clue.fact,
        Failed
            | Ended { .. }
            | Awaited
            | Error { .. }
            | Victim { .. }
            | TimedOut(_)
            | Joined { .. }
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
