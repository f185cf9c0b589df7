//! One dump for each rank, all of the job's last attempt.

use std::collections::BTreeMap;

use rankwarden_protocol::{Rank, name_ranks, sorted_ranks};

use super::Summary;
use super::entry::Backend;

/// The assumed clock skew between nodes, in nanoseconds. No dump is dropped for its time alone.
const SKEW: u64 = 5_000_000_000;

pub fn select(mut dumps: Vec<(Rank, Summary)>, warnings: &mut Vec<String>) -> Vec<(Rank, Summary)> {
    keep_one_backend(&mut dumps, warnings);
    let mut latest: BTreeMap<Rank, Summary> = BTreeMap::new();
    let mut replaced = Vec::new();
    dumps.sort_by_key(|(_, summary)| freshness(summary));
    for (rank, summary) in dumps {
        let end = end(&summary);
        let earlier = latest.insert(rank, summary).and_then(|earlier| self::end(&earlier));
        replaced.extend(earlier.filter(|it| Some(*it) < end).map(|it| (rank, it)));
    }
    let repeated = sorted_ranks(replaced.iter().map(|(rank, _)| *rank));
    if !repeated.is_empty() {
        let who = name_ranks(&repeated);
        warnings.push(format!("there are several dumps of {who}; the latest of each is used"));
    }

    // A rank that left no dump this time may have left one before.
    let mut by_end: Vec<_> = latest.values().filter(|summary| summary.span.is_some()).collect();
    by_end.sort_by_key(|summary| end(summary));
    let again = repeated.first().map(|rank| &latest[rank]);
    let reference = again.or(by_end.get(by_end.len() / 2).copied());
    let earlier_end = replaced.iter().map(|(_, end)| *end).max();
    let is_old = |summary: &Summary| {
        let Some((reference, (start, now))) = reference.and_then(|r| Some((r, r.span?))) else {
            return false;
        };
        let halfway = earlier_end.filter(|then| *then < now).map(|then| then.midpoint(now));
        let limit = start.saturating_sub(SKEW).max(halfway.unwrap_or(0));
        end(summary).is_some_and(|end| end < limit) && contradicts(summary, reference)
    };
    let old: Vec<_> = latest.iter().filter(|(_, s)| is_old(s)).map(|(rank, _)| *rank).collect();
    if !old.is_empty() {
        let who = name_ranks(&old);
        warnings.push(format!("left out, as older than the others: the dump of {who}"));
    }
    latest.into_iter().filter(|(rank, _)| old.binary_search(rank).is_err()).collect()
}

/// Gloo and NCCL keep separate rings, with the same group names and different numbers.
fn keep_one_backend(dumps: &mut Vec<(Rank, Summary)>, warnings: &mut Vec<String>) {
    let is_gloo = |summary: &Summary| summary.backend.map(|backend| backend == Backend::Gloo);
    let of = |gloo| dumps.iter().map(|(_, s)| s).filter(move |s| is_gloo(s) == Some(gloo));
    if of(true).next().is_none() || of(false).next().is_none() {
        return;
    }
    let gloo = of(true).any(Summary::has_unfinished) && !of(false).any(Summary::has_unfinished);
    dumps.retain(|(_, summary)| is_gloo(summary) != Some(!gloo));
    let used = if gloo { "Gloo" } else { "NCCL" };
    warnings.push(format!("there are dumps of both NCCL and Gloo; only those of {used} are used"));
}

fn end(summary: &Summary) -> Option<u64> {
    summary.span.map(|(_, end)| end)
}

fn freshness(summary: &Summary) -> impl Ord + use<> {
    let finished = summary.tracks.iter().filter_map(|track| track.finished()).map(u128::from);
    let calls: usize = summary.tracks.iter().map(|track| track.calls.len()).sum();
    (end(summary), summary.records, finished.sum::<u128>(), calls, summary.last_call.len())
}

/// Whether one has finished collectives of a group that the other has not issued.
fn contradicts(ours: &Summary, theirs: &Summary) -> bool {
    let named = theirs.groups.iter().map(|group| &group.name).zip(&theirs.tracks);
    let named: BTreeMap<_, _> = named.filter(|(name, _)| name.is_some()).collect();
    ours.groups.iter().zip(&ours.tracks).any(|(group, ours)| {
        let theirs = named.get(&group.name).filter(|theirs| theirs.issued.is_some());
        theirs.filter(|_| ours.issued.is_some()).is_some_and(|theirs| {
            ours.finished() > theirs.issued || theirs.finished() > ours.issued
        })
    })
}
