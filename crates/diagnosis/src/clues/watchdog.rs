//! What the victims' errors show: who disagrees, and which rank alone reports no error.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use rankwarden_protocol::{
    Cause, Clue, Fact, Position, Rank, Symptom, TimedOut, Verdict, Wait, name_ranks, sorted_ranks,
};

use super::{cite, earliest, has, ranks_with, union};
use crate::cite::{subject, subject_verb};
use crate::death;
use crate::job::{Job, Member, ranks_of};

/// PyTorch's name for the default group.
const DEFAULT: &str = "0";
/// Its timeout for a group of NCCL. After so long, a wait in another group would have ended too.
const DEFAULT_TIMEOUT_MS: i64 = 600_000;

type Timeouts<'a> = Vec<(&'a Clue, &'a TimedOut)>;

/// Timeouts by group and sequence number.
fn timeouts<'a>(job: &Job<'a>) -> BTreeMap<(&'a str, u64), Timeouts<'a>> {
    let mut places: BTreeMap<_, Timeouts> = BTreeMap::new();
    for clue in job.clues.iter().filter(|clue| clue.ranks.len() == 1) {
        let Fact::TimedOut(work) = &clue.fact else { continue };
        let is_default = work.member.is_none_or(|member| member == clue.ranks[0]);
        if let Some(group) = work.group.as_deref().or(is_default.then_some(DEFAULT)) {
            places.entry((group, work.seq)).or_default().push((clue, work));
        }
    }
    // Old versions number groups within a process, so two groups can have the same number.
    places.retain(|_, all| {
        let members: BTreeSet<_> =
            all.iter().map(|(clue, work)| work.member.unwrap_or(clue.ranks[0])).collect();
        members.len() == all.len()
    });
    places
}

/// What all ranks must agree on; `None` for operations in which they may differ.
fn signature(work: &TimedOut) -> Option<(&str, Option<(u64, u64)>)> {
    match work.op.as_str() {
        "SEND" | "RECV" | "RECVANYSOURCE" | "COALESCED" | "UNKNOWN" => None,
        op @ ("ALLTOALL" | "ALLTOALL_BASE" | "GATHER" | "SCATTER") => Some((op, None)),
        op => Some((op, work.elements)),
    }
}

pub fn mismatch(job: &Job) -> Option<Verdict> {
    let places = timeouts(job);
    // Sends and receives have their own sequence numbers, so they are not compared.
    places.iter().find_map(|((group, seq), all)| {
        let mut sides: BTreeMap<_, Vec<&Clue>> = BTreeMap::new();
        for (clue, work) in all {
            if let Some(signature) = signature(work) {
                sides.entry(signature).or_default().push(clue);
            }
        }
        let mut sides: Vec<_> = sides.into_iter().collect();
        sides.sort_by_key(|(_, clues)| Reverse(clues.len()));
        let [(usual, many), (odd, few), ..] = &sides[..] else { return None };
        let describe = |(op, elements): &(&str, Option<(u64, u64)>)| match elements {
            Some((input, output)) if input == output => format!("{op} of {input} elements"),
            Some((input, output)) => format!("{op} of {input} elements into {output}"),
            None => op.to_string(),
        };
        let (odd_ranks, usual_ranks) = (union(few.iter().copied()), union(many.iter().copied()));
        let summary = format!(
            "At collective #{seq}, {} called {} where {} called {}.",
            name_ranks(&odd_ranks),
            describe(odd),
            name_ranks(&usual_ranks),
            describe(usual)
        );
        let mut verdict = Verdict::new(Cause::Mismatch, summary);
        let others = union(sides[1..].iter().flat_map(|(_, clues)| clues).copied());
        match many.len() > others.len() {
            true => verdict.culprit_ranks = others,
            false => verdict.suspect_ranks = sorted_ranks(others.into_iter().chain(usual_ranks)),
        }
        verdict.group = Some(name(group));
        cite(&mut verdict, [few[0], many[0]]);
        verdict.advise(
            "look for a branch, a shape or a number of batches that differs between ranks; \
             TORCH_DISTRIBUTED_DEBUG=DETAIL checks every call",
        );
        Some(verdict)
    })
}

/// The ranks' models differ. Those with another number of parameters than most are named.
pub fn other_model(job: &Job) -> Option<Verdict> {
    let mut sides: BTreeMap<u64, Vec<&Clue>> = BTreeMap::new();
    for clue in &job.clues {
        if let Fact::Parameters { count } = clue.fact {
            sides.entry(count).or_default().push(clue);
        }
    }
    let mut sides: Vec<_> =
        sides.into_values().map(|it| (union(it.iter().copied()), it[0])).collect();
    sides.sort_by_key(|(ranks, _)| Reverse(ranks.len()));
    let [(usual, example), odd @ ..] = &sides[..] else { return None };
    let (_, first_odd) = odd.first()?;
    let others = sorted_ranks(odd.iter().flat_map(|(ranks, _)| ranks).copied());
    let summary = "The ranks have built models with different numbers of parameters.";
    let mut verdict = Verdict::new(Cause::Mismatch, summary);
    if usual.len() * 2 > job.world_size as usize {
        verdict.summary =
            format!("The model of {} differs from that of the other ranks.", name_ranks(&others));
        verdict.culprit_ranks = others;
    }
    cite(&mut verdict, [*first_odd, *example]);
    Some(verdict)
}

fn name(group: &str) -> String {
    if group == DEFAULT { "default_pg" } else { group }.into()
}

/// A rank that is told of a timeout, has finished all that it issued, and is behind the waiters.
pub fn absent<'a>(job: &Job<'a>) -> Option<Verdict> {
    let places = timeouts(job);
    let waiters = union(job.clues_with(|fact| matches!(fact, Fact::TimedOut(_))));
    let as_late = |clue: &&'a Clue| {
        let Fact::Progress { group, enqueued, completed } = &clue.fact else { return None };
        let rank = job.rank(*clue.ranks.first()?)?;
        let next = u64::try_from(*enqueued.max(&0)).ok()? + 1;
        let waiting =
            places.get(&(group.as_str(), next)).filter(|all| signature(all[0].1).is_some())?;
        let is_free = enqueued == completed
            && !has(&waiters, rank.rank)
            && death::symptom(rank) != Some(Symptom::Timeout);
        is_free.then_some((*clue, waiting))
    };
    let late: Vec<_> = job.clues.iter().filter_map(as_late).collect();
    let (_, waiting) = late.first()?;
    let culprits = union(late.iter().map(|(clue, _)| *clue));
    // Several may be waiting for one of them, in a group that has not timed out yet.
    let share = if waiting[0].1.waited >= DEFAULT_TIMEOUT_MS { 1 } else { 2 };
    let is_alone =
        culprits.len() == 1 || (culprits.len() * share <= waiters.len() && places.len() == 1);
    let mut verdict = never_joined(&culprits, waiting).filter(|_| is_alone)?;
    cite(&mut verdict, late.iter().map(|(clue, _)| *clue));
    Some(verdict)
}

fn never_joined(culprits: &[Rank], waiting: &Timeouts) -> Option<Verdict> {
    let (clue, work) = waiting.first()?;
    let waiters = union(waiting.iter().map(|(clue, _)| *clue));
    let (who, waiters, TimedOut { op, seq, .. }) = (subject(culprits), name_ranks(&waiters), work);
    let summary = format!("{who} never joined {op} #{seq}, in which {waiters} timed out.");
    let mut verdict = Verdict::new(Cause::Absent, summary);
    (verdict.culprit_ranks, verdict.group) = (culprits.to_vec(), work.group.as_deref().map(name));
    cite(&mut verdict, [*clue]);
    verdict.advise(
        "see what the rank printed last; if it was at slow work, such as a checkpoint or a \
         validation, raise the timeout of init_process_group",
    );
    Some(verdict)
}

/// The ranks with no communication error, no watchdog report and no dump.
pub fn without_complaint(job: &Job) -> Vec<Rank> {
    let spoke =
        union(job.clues_with(|fact| matches!(fact, Fact::TimedOut(_) | Fact::Progress { .. })));
    let is_quiet = |rank: &Rank| {
        !has(&spoke, *rank)
            && job.rank(*rank).is_none_or(|it| it.comms.is_empty() && death::symptom(it).is_none())
    };
    (0..job.world_size).filter(is_quiet).collect()
}

/// The only such rank, unless its log may simply be missing; and the first error of another rank.
fn only_silent_rank<'a>(job: &Job<'a>) -> Option<(Rank, &'a Clue, Symptom)> {
    let [rank] = without_complaint(job)[..] else { return None };
    let symptom = |clue: &Clue| death::symptom(job.rank(*clue.ranks.first()?)?);
    let failures = job.clues_with(|fact| *fact == Fact::Failed);
    let first = earliest(failures.into_iter().filter(|clue| symptom(clue).is_some()))?;
    let has_no_rank =
        |clue: &&Clue| matches!(clue.fact, Fact::Victim { symptom: Symptom::Timeout });
    let is_seen = !job.comms.is_empty() || has(&ranks_with(job, &Fact::HasOutput), rank);
    let aborted = job.rank(rank).is_some_and(|rank| rank.process.exit().is_some());
    let is_proven = job.is_size_known && is_seen && !aborted && !job.clues.iter().any(has_no_rank);
    is_proven.then_some((rank, first, symptom(first)?))
}

/// The rank that must have written an error without a rank, because all others lost it or timed out.
pub fn only_one_without_complaint(job: &Job) -> Option<Rank> {
    only_silent_rank(job).map(|(rank, ..)| rank)
}

/// A rank's connections closed before anything timed out, and it logged no error.
pub fn vanished(job: &Job) -> Option<Verdict> {
    let (rank, first, symptom) = only_silent_rank(job)?;
    let is_network = job.rank(first.ranks[0])?.failure.as_ref()?.cause.is_some();
    if symptom != Symptom::LostPeer
        || is_network
        || has(&ranks_with(job, &Fact::EndedByLauncher), rank)
    {
        return None;
    }
    let peer = name_ranks(&first.ranks);
    let summary =
        format!("Rank {rank} died without logging an error, and {peer} saw its connection close.");
    let mut verdict =
        Verdict { culprit_ranks: vec![rank], ..Verdict::new(Cause::Crashed, summary) };
    cite(&mut verdict, [first]);
    verdict.advise(
        "a signal leaves no trace in a rank's own output; look in its launcher's log and its \
         node's dmesg",
    );
    Some(verdict)
}

/// Ranks that the others name as late, and that were not waiting themselves.
pub fn awaited(job: &Job) -> Option<Verdict> {
    let clues = job.clues_with(|fact| *fact == Fact::Awaited);
    let waiters = union(job.clues_with(|fact| matches!(fact, Fact::TimedOut(_))));
    let has_timed_out = |rank: &Rank| {
        has(&waiters, *rank) || job.rank(*rank).and_then(death::symptom) == Some(Symptom::Timeout)
    };
    let named = union(clues.iter().copied());
    let culprit_ranks: Vec<_> = named.into_iter().filter(|rank| !has_timed_out(rank)).collect();
    culprit_ranks.first()?;
    let who = subject(&culprit_ranks);
    let summary = format!("{who} never joined an operation that other ranks waited for.");
    let mut verdict = Verdict { culprit_ranks, ..Verdict::new(Cause::Absent, summary) };
    cite(&mut verdict, clues);
    Some(verdict)
}

/// All ranks but one timed out.
pub fn silent(job: &Job) -> Option<Verdict> {
    let (rank, first, _) =
        only_silent_rank(job).filter(|(.., symptom)| *symptom == Symptom::Timeout)?;
    let places = timeouts(job);
    let unnumbered = || {
        let summary = format!("Rank {rank} is the only rank that did not time out.");
        let mut verdict =
            Verdict { culprit_ranks: vec![rank], ..Verdict::new(Cause::Absent, summary) };
        if let Some(wait) = dumped_wait(job, rank) {
            let (operation, Wait { group, waiters, .. }) = (wait.describe(), wait);
            verdict.summary = format!(
                "Rank {rank} never joined {operation} of group {group}, in which {} timed out.",
                name_ranks(&waiters)
            );
            verdict.group = Some(group);
        }
        cite(&mut verdict, [first]);
        verdict
    };
    let largest = places.values().max_by_key(|all| all.len());
    let mut verdict =
        largest.and_then(|waiting| never_joined(&[rank], waiting)).unwrap_or_else(unnumbered);
    // PyTorch's own threads answer a dump request unless the whole process is stopped.
    let were_called = job.clues.iter().any(|clue| matches!(clue.fact, Fact::Progress { .. }));
    if were_called && !job.comms.is_empty() {
        verdict.cause = Cause::Frozen;
        verdict.summary = format!(
            "Rank {rank} neither timed out nor wrote a dump, and none of its connections closed."
        );
    }
    Some(verdict)
}

/// The collective in which most dumps wait for `rank`, which left none. Hosts run ahead, so only each
/// rank's earliest unfinished collective counts.
fn dumped_wait(job: &Job, rank: Rank) -> Option<Wait> {
    let dumped = job.ranks.iter().filter(|it| !it.comms.is_empty()).count();
    let lacks_it = job.comms.iter().filter(|comm| {
        comm.members.len() < comm.size
            && (comm.size == job.world_size as usize || dumped + 1 == job.world_size as usize)
    });
    let is_front = |(member, position): &(Member, &Position)| {
        let orders = member.evidence.comms.iter().filter_map(|it| it.position.as_ref()?.order);
        position.order == orders.min()
    };
    let waits = lacks_it.filter_map(|comm| {
        let fronts = comm.positions().filter(is_front);
        // A dump's states can lag, but never lead.
        let oldest = fronts.clone().filter_map(|(_, it)| it.oldest()).max_by_key(|it| it.seq)?;
        let held = fronts.filter(|(_, position)| position.oldest() == Some(oldest));
        let order = held.clone().map(|(_, position)| position.order).min();
        let waiters = ranks_of(held.map(|(member, _)| member.evidence));
        let (group, op, seq) = (comm.name.clone(), oldest.signature.op, Some(oldest.seq));
        Some((order, Wait { group, op, seq, waiters, awaited: vec![rank] }))
    });
    waits.min_by_key(|(order, wait)| (Reverse(wait.waiters.len()), *order)).map(|(_, wait)| wait)
}

/// A running rank whose watchdog is stuck in a CUDA call, while the others' are not.
pub fn stuck(job: &Job) -> Option<Verdict> {
    let clues = job.clues_with(|fact| *fact == Fact::Error { cause: Cause::GpuStuck });
    let culprit_ranks = union(clues.iter().copied());
    if culprit_ranks.is_empty() || culprit_ranks.len() * 2 > job.world_size as usize {
        return None;
    }
    let summary = format!("{} stuck in a CUDA call.", subject_verb(&culprit_ranks, "is", "are"));
    let mut verdict = Verdict { culprit_ranks, ..Verdict::new(Cause::GpuStuck, summary) };
    cite(&mut verdict, clues);
    Some(verdict)
}
