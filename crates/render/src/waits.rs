//! Sorts waits by their distance from the ranks that block the job, and merges similar ones.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rankwarden_protocol::{Rank, Wait, sorted_ranks};

use crate::Answer;
use crate::facts::Blame;
use crate::text::{self, NAME, clean};

/// Up to this many waits are listed one by one, even if they are similar.
const MAX_UNFOLDED: usize = 6;

/// One rank's part in the waits, which are given by their indices.
#[derive(Default)]
pub struct Part {
    pub waits_in: Vec<usize>,
    pub awaited_in: Vec<usize>,
    /// The fewest waits that lead from it to a rank that waits for nobody. A cycle is cut open at
    /// one of its ranks.
    pub depth: usize,
}

/// The part of every rank that waits or is waited for.
pub fn parts(answer: &Answer) -> BTreeMap<Rank, Part> {
    let waits = answer.waits;
    let mut parts: BTreeMap<Rank, Part> = BTreeMap::new();
    for (at, wait) in waits.iter().enumerate() {
        wait.waiters.iter().for_each(|rank| parts.entry(*rank).or_default().waits_in.push(at));
        wait.awaited.iter().for_each(|rank| parts.entry(*rank).or_default().awaited_in.push(at));
    }
    let is_root = |part: &Part| part.waits_in.iter().all(|at| waits[*at].awaited.is_empty());
    let roots = parts.iter().filter(|(_, part)| is_root(part)).map(|(rank, _)| *rank).collect();
    let mut cuts: Vec<_> = parts.keys().copied().collect();
    cuts.sort_by_key(|rank| (parts[rank].awaited_in.is_empty(), answer.blame(*rank)));

    let mut depths = BTreeMap::new();
    let mut followed = vec![false; waits.len()];
    for start in std::iter::once(roots).chain(cuts.into_iter().map(|rank| vec![rank])) {
        let mut queue: VecDeque<_> = start.into_iter().map(|rank| (rank, 0)).collect();
        while let Some((rank, depth)) = queue.pop_front() {
            if depths.contains_key(&rank) {
                continue;
            }
            depths.insert(rank, depth);
            for &at in &parts[&rank].awaited_in {
                if !std::mem::replace(&mut followed[at], true) {
                    queue.extend(waits[at].waiters.iter().map(|waiter| (*waiter, depth + 1)));
                }
            }
        }
    }
    parts.iter_mut().for_each(|(rank, part)| part.depth = depths[rank]);
    parts
}

/// At most `limit` sentences, nearest to the culprit first, and a count of the rest.
pub fn sentences(answer: &Answer, parts: &BTreeMap<Rank, Part>, limit: usize) -> Vec<String> {
    let mut folds: BTreeMap<_, Vec<&Wait>> = BTreeMap::new();
    for (at, wait) in answer.waits.iter().enumerate().filter(|(_, w)| !w.waiters.is_empty()) {
        let blame = wait.awaited.iter().map(|rank| answer.blame(*rank)).min();
        let depth = wait.awaited.iter().map(|rank| parts[rank].depth).min().unwrap_or(usize::MAX);
        let elsewhere = Some(&wait.group) != answer.verdict.group.as_ref();
        let apart = (answer.waits.len() <= MAX_UNFOLDED).then_some(at);
        let kind = (wait.op.to_string(), blame.is_none());
        let key = (blame.unwrap_or(Blame::Other), depth, elsewhere, apart, kind);
        folds.entry(key).or_default().push(wait);
    }
    let mut folds = folds.into_values();
    let mut lines: Vec<_> = folds.by_ref().take(limit).map(|fold| sentence(&fold)).collect();
    lines.extend(text::more(folds.map(|fold| fold.len()).sum(), "wait"));
    lines
}

fn sentence(fold: &[&Wait]) -> String {
    let all =
        |side: fn(&Wait) -> &Vec<Rank>| sorted_ranks(fold.iter().flat_map(|it| side(it)).copied());
    let (waiters, awaited) = (all(|wait| &wait.waiters), all(|wait| &wait.awaited));
    let (who, verb) = (text::ranks(&waiters), if waiters.len() == 1 { "waits" } else { "wait" });
    let place = format!("in {} of {}", operations(fold), groups(fold));
    match awaited.as_slice() {
        [] => format!("{who} {verb} {place}, which every rank that reported has joined"),
        _ => format!("{who} {verb} for {} {place}", text::ranks(&awaited)),
    }
}

/// The operation of some waits, or the first as an example.
pub fn operations(waits: &[&Wait]) -> String {
    let Some(first) = waits.first() else { return String::new() };
    let alike = waits.iter().all(|wait| (wait.op, wait.seq) == (first.op, first.seq));
    first.describe() + if alike { "" } else { " and others" }
}

/// The group of some waits, or their number and an example.
pub fn groups(waits: &[&Wait]) -> String {
    let first = clean(waits.first().map_or("", |wait| &wait.group), NAME);
    match waits.iter().map(|wait| &wait.group).collect::<BTreeSet<_>>().len() {
        1 if waits.len() == 1 => format!("group {first}"),
        // Frameworks give all groups of one kind the same name.
        1 => format!("{first} ({} waits)", waits.len()),
        groups => format!("{groups} groups such as {first}"),
    }
}
