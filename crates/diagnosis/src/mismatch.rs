//! Ranks that disagree on a collective.
//!
//! Digests and counts show cheaply that a communicator's ranks have diverged. Only then are their
//! histories requested, which show where and how. The minority is blamed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rankwarden_protocol::{
    Action, Cause, Collective, Lane, Op, Position, Rank, Signature, Verdict, name_ranks,
    sorted_ranks,
};

use crate::cite::{self, MAX_CITED};
use crate::job::{Comm, Job, Member};
use crate::{Finding, Urgency, call_site};

/// Time for the histories to arrive, and for slower ranks to reach the collective.
const PATIENCE: Duration = Duration::from_secs(3);
/// The same while a live rank has yet to report its position or its line of code. On a busy node, one
/// report can be later than `PATIENCE`.
const PATIENCE_FOR_REPORT: Duration = Duration::from_secs(10);
/// The histories of a larger communicator, 70 KB a rank, would not arrive in time, and some of
/// them name fewer ranks than all the digests do.
const MAX_HISTORIES: usize = 512;
/// A rank's counts are read one by one, so they only fit together once it stands still.
const AT_REST: Duration = Duration::from_secs(1);
const BARRIER_ADVICE: &str = "if one side's call is a barrier, that rank left its loop early: its data \
    ran out, or it raised an error that a barrier in `finally` keeps from being printed";

/// Ranks, grouped by what they did.
struct Split {
    place: String,
    sides: Vec<(String, Vec<Rank>)>,
    /// What each side has called, by its first rank, where that is known.
    calls: BTreeMap<Rank, Signature>,
    /// Whether one side called a barrier, as clean-up code does after an error.
    has_barrier: bool,
}

impl Split {
    fn of_signs(place: String, sides: impl Iterator<Item = (String, Vec<Rank>)>) -> Self {
        Self { place, sides: sides.collect(), calls: BTreeMap::new(), has_barrier: false }
    }

    fn of_calls(comm: &Comm, place: String, sides: BTreeMap<Signature, Vec<Rank>>) -> Self {
        // On NCCL, PyTorch's barrier is an all-reduce of one element.
        let is_gloo = comm.members.iter().all(|it| it.state.source.capabilities().is_on_host);
        let is_barrier = |it: &Signature| {
            it.op == Op::Barrier || (!is_gloo && (it.op, it.count) == (Op::AllReduce, 1))
        };
        let has_barrier = sides.keys().any(is_barrier);
        let calls =
            sides.iter().filter_map(|(s, ranks)| Some((*ranks.iter().min()?, *s))).collect();
        let sides = sides.into_iter().map(|(s, ranks)| (format!("called {s}"), ranks)).collect();
        Self { place, sides, calls, has_barrier }
    }
}

pub fn find(job: &Job) -> Option<Finding> {
    first_split(job).map(|(finding, _)| finding)
}

/// The same, but a mismatch at a barrier gets a restart: it may follow an error that will not recur.
pub fn find_or_retry(job: &Job) -> Option<Finding> {
    let (mut finding, has_barrier) = first_split(job)?;
    if has_barrier {
        finding.verdict.action = Action::Restart;
        finding.verdict.advise(BARRIER_ADVICE);
    }
    Some(finding)
}

/// Also returns whether one side called a barrier.
fn first_split(job: &Job) -> Option<(Finding, bool)> {
    job.comms.iter().find_map(|comm| {
        // The flight recorder gives no digests, and always gives its history.
        let has_shared_lane = comm.lanes().any(|lane| lane.op.is_none());
        let latest = split_latest(comm);
        let sign = split_digests(comm).or_else(|| split_counts(comm));
        let is_suspect = sign.is_some() || latest.is_some() || has_shared_lane;
        let exact = is_suspect.then(|| split_histories(comm)).flatten();
        // A lost event takes a rank out of the histories, but it can still be seen where it hangs.
        let witnesses =
            |split: &Split| split.sides.iter().map(|(_, ranks)| ranks.len()).sum::<usize>();
        let is_better = |latest: &Split| {
            exact.as_ref().or(sign.as_ref()).is_none_or(|it| witnesses(latest) > witnesses(it))
        };
        let exact = latest.filter(is_better).or(exact);
        let is_exact = exact.is_some();
        let split = exact.or(sign)?;
        let has_barrier = split.has_barrier;
        Some((finding(job, comm, split, is_exact), has_barrier))
    })
}

fn finding(job: &Job, comm: &Comm, mut split: Split, exact: bool) -> Finding {
    split.sides.iter_mut().for_each(|(_, ranks)| ranks.sort_unstable());
    split.sides.sort_by_key(|(_, ranks)| (std::cmp::Reverse(ranks.len()), ranks[0]));
    let Split { place, sides, calls, .. } = split;
    let sorted =
        |sides: &[(String, Vec<Rank>)]| sorted_ranks(sides.iter().flat_map(|it| it.1.clone()));
    // Ranks that are not told apart all report under one number.
    let is_pooled = sorted(&sides).len() == 1;
    let describe_side = |(what, ranks): &(String, Vec<Rank>)| {
        let who = if is_pooled { format!("{} of them", ranks.len()) } else { name_ranks(ranks) };
        let call = job.rank(ranks[0]).zip(calls.get(&ranks[0])).filter(|_| !is_pooled);
        let at = call.and_then(|(rank, call)| call_site::describe(rank, *call));
        format!("{who} {what}{}", at.map(|at| format!(" at {at}")).unwrap_or_default())
    };
    let descriptions: Vec<_> = sides.iter().map(describe_side).collect();
    let summary = format!(
        "Ranks disagree {place} of group {}: {}, but {}.",
        comm.name, descriptions[1], descriptions[0]
    );
    let mut verdict = Verdict::new(Cause::Mismatch, summary);
    verdict.group = Some(comm.name.clone());
    if sides[0].1.len() * 2 > comm.size && !is_pooled {
        verdict.culprit_ranks = sorted(&sides[1..]);
    } else if !is_pooled {
        let has_plurality = sides[0].1.len() > sides[1].1.len();
        verdict.suspect_ranks = sorted(&sides[usize::from(has_plurality)..]);
    }
    for describe_side in descriptions.into_iter().take(MAX_CITED) {
        verdict.cite(format!("collectives of group {}", comm.name), describe_side);
    }
    let can_ask = comm.size <= MAX_HISTORIES;
    let mut callers = calls.keys().filter_map(|rank| job.rank(*rank));
    let has_all_lines = !callers.any(|rank| rank.has_untold_call_sites);
    let complete = ((exact && has_all_lines) || !can_ask) && sorted(&sides).len() == comm.size;
    // A flight recorder gives a position only after a pause, and its ranks do so one by one.
    let lacks_position =
        |it: &Member| it.state.position.is_none() && it.evidence.process.exit().is_none();
    let may_gain_majority =
        verdict.culprit_ranks.is_empty() && comm.members.iter().any(lacks_position);
    let patience = if complete {
        Duration::ZERO
    } else if may_gain_majority || (can_ask && !has_all_lines) {
        PATIENCE_FOR_REPORT
    } else {
        PATIENCE
    };
    let mut finding = Finding::new(verdict, Urgency::Fatal { patience });
    finding.wants.histories.extend(can_ask.then(|| comm.id.to_owned()));
    finding
}

/// The earliest digest on which ranks differ. Where no histories will follow, it is the earliest that
/// has a majority, if any has.
fn split_digests(comm: &Comm) -> Option<Split> {
    fn sums(lane: &Lane) -> impl Iterator<Item = ((u64, Option<Op>), u64)> {
        lane.digests.iter().map(|digest| ((digest.upto, lane.op), digest.sum))
    }
    let digests = || {
        comm.members.iter().flat_map(|member| {
            member.lanes.iter().flat_map(sums).map(|(key, sum)| (key, sum, *member))
        })
    };
    let mut first_seen = BTreeMap::new();
    let all = comm.lanes().flat_map(sums);
    let differing = all.filter(|(key, sum)| first_seen.entry(*key).or_insert(*sum) != sum);
    let differing: BTreeSet<_> = differing.map(|(key, _)| key).collect();
    let earliest = *differing.first()?;
    let mut votes: BTreeMap<_, usize> = BTreeMap::new();
    if comm.size > MAX_HISTORIES {
        let disputed = digests().filter(|(key, ..)| differing.contains(key));
        disputed.for_each(|(key, sum, _)| *votes.entry((key, sum)).or_default() += 1);
    }
    let settled = votes.into_iter().find(|(_, votes)| votes * 2 > comm.size);
    let (upto, op) = settled.map_or(earliest, |((key, _), _)| key);
    let by_sum =
        group(digests().filter(|(key, ..)| *key == (upto, op)).map(|(_, sum, m)| (sum, m)));
    let sides = by_sum.into_iter().map(|(sum, ranks)| (format!("had digest {sum:016x}"), ranks));
    Some(Split::of_signs(format!("at or before {} #{upto}", op.unwrap_or(Op::Other)), sides))
}

/// The first unfinished collective that ranks are in with different signatures. Histories cover the
/// flight recorder's shared lane.
fn split_latest(comm: &Comm) -> Option<Split> {
    let paged = comm.positions().filter(|(m, _)| m.lanes.iter().all(|lane| lane.op.is_some()));
    let mut places: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (collective, member) in paged.filter_map(|(member, p)| Some((p.oldest()?, member))) {
        let place = (collective.seq, collective.signature.op);
        places.entry(place).or_default().push((collective, member));
    }
    let differ = |all: &Vec<(Collective, Member)>| all.iter().any(|(it, _)| *it != all[0].0);
    let all = places.into_values().find(differ)?;
    let sides = group(all.iter().map(|(collective, member)| (collective.signature, *member)));
    Some(Split::of_calls(comm, format!("on {}", cite::collective(&all[0].0)), sides))
}

/// Ranks that follow one program can be ordered by their progress. If each of two has issued an
/// operation that the other has not, they have diverged.
fn split_counts(comm: &Comm) -> Option<Split> {
    if comm.is_level() {
        return None;
    }
    let at_rest = comm.positions().filter(|(member, _)| {
        (member.evidence.quiet >= AT_REST || member.evidence.process.exit().is_some())
            && is_whole(member.lanes)
    });
    let counts = |member: Member| -> BTreeMap<_, _> {
        member.lanes.iter().filter_map(|lane| Some((lane.op?, lane.issued))).collect()
    };
    let mut sides = Vec::from_iter(group(at_rest.map(|(member, _)| (counts(member), member))));
    sides.sort_by_key(|(counts, _)| counts.values().map(|n| u128::from(*n)).sum::<u128>());
    let parted = sides.windows(2).find(|pair| {
        pair[0].0.iter().any(|(op, issued)| pair[1].0.get(op).is_none_or(|later| later < issued))
    })?;
    let describe = |(counts, ranks): &(BTreeMap<Op, u64>, Vec<Rank>)| {
        let counts: Vec<_> = counts.iter().map(|(op, issued)| format!("{issued} {op}")).collect();
        (format!("issued {}", counts.join(" and ")), ranks.clone())
    };
    Some(Split::of_signs("on the order of collectives".into(), parted.iter().map(describe)))
}

/// The first collective, counted over the whole communicator, on which histories differ.
fn split_histories(comm: &Comm) -> Option<Split> {
    let entries = || {
        let known = comm.positions().flat_map(|(member, position)| {
            numbered(position).map(move |(number, collective)| (number, collective, member))
        });
        known.filter(|(_, collective, _)| collective.signature.op != Op::Other)
    };
    let mut first_seen: BTreeMap<u64, Signature> = BTreeMap::new();
    let differing =
        entries().filter(|(n, c, _)| *first_seen.entry(*n).or_insert(c.signature) != c.signature);
    let number = differing.map(|(number, ..)| number).min()?;
    let here = || entries().filter(|(n, ..)| *n == number);
    let (_, first, _) = here().next()?;
    let place = if here().all(|(_, c, _)| c.signature.op == first.signature.op) {
        format!("on {}", cite::collective(first))
    } else {
        format!("on collective #{}", number.saturating_add(1))
    };
    let sides = group(here().map(|(_, collective, member)| (collective.signature, member)));
    Some(Split::of_calls(comm, place, sides))
}

/// A history, with each collective's place among all those of its communicator.
fn numbered(position: &Position) -> impl Iterator<Item = (u64, &Collective)> {
    let shared = position.lanes.iter().any(|lane| lane.op.is_none());
    let is_usable = shared || is_whole(&position.lanes);
    let history = position.history.as_deref().filter(|_| is_usable).unwrap_or_default();
    let before = position.lanes.iter().fold(0u64, |sum, lane| {
        let first = history.iter().find(|collective| Some(collective.signature.op) == lane.op);
        sum.saturating_add(first.map_or(lane.issued, |collective| collective.seq))
    });
    let number = move |at: usize, c: &Collective| {
        if shared { c.seq } else { before.saturating_add(at as u64) }
    };
    history.iter().enumerate().map(move |(at, collective)| (number(at, collective), collective))
}

/// Whether no event was lost or repeated.
fn is_whole(lanes: &[Lane]) -> bool {
    lanes.iter().all(|lane| !lane.digests.is_empty())
}

fn group<'a, K: Ord>(members: impl Iterator<Item = (K, Member<'a>)>) -> BTreeMap<K, Vec<Rank>> {
    let mut groups: BTreeMap<K, Vec<Rank>> = BTreeMap::new();
    members.for_each(|(key, member)| groups.entry(key).or_default().push(member.evidence.rank));
    groups
}
