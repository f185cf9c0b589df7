//! What NCCL's RAS sees: processes that do not answer, and unequal numbers of launches.

use rankwarden_protocol::{Cause, Clue, Fact, Verdict, sorted_ranks};

use super::{cite, has, union};
use crate::cite::{agree, subject, subject_verb};
use crate::job::Job;

pub fn unresponsive(job: &Job) -> Option<Verdict> {
    let clues = job.clues_with(|fact| matches!(fact, Fact::Unresponsive { .. }));
    let mut ranks = union(clues.iter().copied());
    ranks.retain(|rank| *rank < job.world_size);
    ranks.first()?;
    let is_dead = clues.iter().all(|clue| clue.fact == Fact::Unresponsive { dead: true });
    let state = if is_dead { "stopped or gone for a minute or more" } else { "stopped" };
    let (who, is) = (subject_verb(&ranks, "does", "do"), agree(&ranks, "is", "are"));
    let summary = format!("{who} not answer NCCL's RAS, and {is} {state}.");
    let mut verdict = Verdict { culprit_ranks: ranks, ..Verdict::new(Cause::Frozen, summary) };
    cite(&mut verdict, clues);
    Some(verdict)
}

/// RAS counts only launches, so this rule applies only where no position is known.
pub fn behind(job: &Job) -> Option<Verdict> {
    fn comm(clue: &Clue) -> Option<&str> {
        if let Fact::Behind { comm, .. } = &clue.fact { Some(comm) } else { None }
    }
    let clues: Vec<_> = job.clues.iter().copied().filter(|clue| comm(clue).is_some()).collect();
    if clues.is_empty() || job.comms.iter().any(|comm| comm.positions().next().is_some()) {
        return None;
    }
    let late = union(clues.iter().copied());
    let ahead = sorted_ranks(clues.iter().flat_map(|clue| &clue.peers).copied());
    let roots: Vec<_> = late.iter().copied().filter(|rank| !has(&ahead, *rank)).collect();
    // Ahead in one operation and behind in another, on one communicator: it called the wrong one.
    let swapped = clues.iter().find(|a| {
        let is_opposite =
            |b: &&Clue| comm(a) == comm(b) && a.ranks == b.peers && a.peers == b.ranks;
        !a.ranks.is_empty()
            && a.ranks.len() <= a.peers.len()
            && clues.iter().take(64).any(is_opposite)
    });
    let is_whole = clues.iter().all(|clue| !clue.ranks.is_empty());
    let mut verdict = if let Some(clue) = swapped {
        let who = subject(&clue.ranks);
        let summary = format!("{who} launched a different operation from the other ranks.");
        let culprit_ranks =
            if clue.ranks.len() < clue.peers.len() { clue.ranks.clone() } else { Vec::new() };
        Verdict { culprit_ranks, ..Verdict::new(Cause::Mismatch, summary) }
    } else if is_whole && roots.len() == 1 {
        let summary =
            format!("{} has not launched a collective that others have.", subject(&roots));
        Verdict { culprit_ranks: roots, ..Verdict::new(Cause::Absent, summary) }
    } else {
        let summary = "Ranks have launched different numbers of collectives, and no single one is \
                       behind all others.";
        let mut verdict = Verdict::new(Cause::Unknown, summary);
        if is_whole {
            verdict.suspect_ranks = if roots.is_empty() { late } else { roots };
        } else {
            verdict.advise("ask RAS for JSON (ncclras -f json), which names every rank");
        }
        verdict
    };
    cite(&mut verdict, clues);
    Some(verdict)
}
