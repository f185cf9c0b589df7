//! Broken network paths. One error blames neither end; a port that went down blames its node.

use std::collections::{BTreeMap, BTreeSet};

use rankwarden_protocol::{Action, Cause, Clue, Fact, Verdict, name_ranks, sorted_ranks};

use super::{cite, earliest, has, is_about, node_of, on_node, sentence, union};
use crate::job::Job;

fn errors<'a>(job: &Job<'a>) -> Vec<&'a Clue> {
    job.clues_with(|fact| *fact == Fact::Error { cause: Cause::Link })
}

/// A network error, where no rank is known to have died before it.
pub fn broken_path(job: &Job) -> Option<Verdict> {
    let errors = errors(job);
    let first = earliest(errors.iter().copied())?;
    // A rank that aborts after a timeout leaves its peers' retries unanswered.
    let timeouts = job.clues.iter().filter(|clue| matches!(clue.fact, Fact::TimedOut(_)));
    if timeouts.filter_map(|clue| clue.at).any(|at| first.at.is_some_and(|broke| at + 1000 < broke))
    {
        return None;
    }
    let who = if first.ranks.is_empty() { "a rank".into() } else { name_ranks(&first.ranks) };
    let whom = if first.peers.is_empty() { "a peer".into() } else { name_ranks(&first.peers) };
    let summary = format!("The path between {who} and {whom} failed: {}.", sentence(first));
    let mut verdict = Verdict::new(Cause::Link, summary);
    match hub(job, &errors) {
        Some(node) => {
            verdict.summary = format!("The paths between {node} and several other nodes failed.");
            (verdict.culprit_ranks, verdict.node) = (on_node(job, Some(node)), Some(node.into()));
        }
        None => {
            verdict.suspect_ranks = sorted_ranks(first.ranks.iter().chain(&first.peers).copied())
        }
    }
    cite(&mut verdict, [first].into_iter().chain(errors));
    Some(verdict)
}

/// The one node that is at an end of every broken path, if those lead to three or more others. With
/// only two, the second error may come from a neighbour that died of the first.
fn hub<'a>(job: &Job<'a>, errors: &[&'a Clue]) -> Option<&'a str> {
    let ends = |clue: &&'a Clue| {
        let (near, far) = (node_of(job, clue)?, job.rank(*clue.peers.first()?)?.node.as_deref()?);
        Some([near.min(far), near.max(far)])
    };
    let paths: BTreeSet<_> = errors.iter().filter_map(ends).collect();
    let candidates = paths.first().filter(|_| paths.len() >= 3)?;
    candidates.iter().copied().find(|node| paths.iter().all(|path| path.contains(node)))
}

/// Ports also flap under healthy jobs, so one explains only a failure that fits it. `is_node_wide` says
/// that every rank of a node reports its ports, whether it uses them or not.
pub fn bad_port(job: &Job, known: &Verdict, is_node_wide: bool) -> Option<Verdict> {
    let errors = errors(job);
    let ends = errors.iter().flat_map(|clue| clue.ranks.iter().chain(&clue.peers));
    let ends = sorted_ranks(ends.chain(&known.culprit_ranks).chain(&known.suspect_ranks).copied());
    let has_both_ends = errors.is_empty() || errors.iter().any(|clue| !clue.peers.is_empty());
    let fits = |clue: &Clue| match known.cause {
        Cause::Link => !has_both_ends || is_about(clue, &ends),
        Cause::Unknown => clue.at.is_some(),
        _ => false,
    };
    let mut nodes: BTreeMap<_, Vec<&Clue>> = BTreeMap::new();
    let ports = job.clues_with(|fact| matches!(fact, Fact::PortDown { .. }));
    for clue in ports.into_iter().filter(|clue| fits(clue)) {
        nodes.entry(node_of(job, clue)).or_default().push(clue);
    }
    let mut verdict =
        Verdict::new(Cause::Link, "Ports of several nodes went down, which points at a switch.");
    if nodes.len() > 1 {
        verdict.suspect_ranks = union(nodes.values().flatten().copied());
        cite(&mut verdict, nodes.values().map(|clues| clues[0]));
        return Some(verdict);
    }
    let (node, clues) = nodes.pop_first()?;
    let times = |clue: &&Clue| if let Fact::PortDown { times } = clue.fact { times } else { 1 };
    let most = clues.iter().map(times).max()?;
    let often = if most > 1 { format!(" {most} times") } else { String::new() };
    // The ranks that saw the port go down are the ones that use it.
    let users = union(clues.iter().copied().filter(|clue| clue.ranks.len() == 1));
    let mut culprits = if users.is_empty() { union(clues.iter().copied()) } else { users };
    if is_node_wide && culprits.iter().any(|rank| has(&ends, *rank)) {
        culprits.retain(|rank| has(&ends, *rank));
    }
    let place = node.map_or_else(|| "a node".into(), str::to_owned);
    let of =
        if culprits.is_empty() { String::new() } else { format!(" ({})", name_ranks(&culprits)) };
    verdict.summary =
        format!("A network port of {place}{of} went down{often}, and the job's traffic stopped.");
    (verdict.action, verdict.node, verdict.culprit_ranks) =
        (Action::Quarantine, node.map(Into::into), culprits);
    cite(&mut verdict, clues.into_iter().rev());
    cite(&mut verdict, errors);
    verdict.replace_advice("check that node's cable, transceiver and switch port");
    Some(verdict)
}
