//! Ranks at the root of the waiting: they are waited for, and wait for nobody. One is named only if
//! nothing else could be holding it.

use std::time::Duration;

use rankwarden_protocol::{
    Cause, Frame, Leaving, Process, Rank, RankEvidence, Verdict, Wait, format_duration,
};

use super::{RankState, waits_for, who_waits};
use crate::cite::{self, MAX_CITED, agree, subject};
use crate::job::{Job, Positions, ranks_of};
use crate::waits::{Waits, is_stopped};
use crate::{Finding, Stall, Urgency};

/// Stacks are read from at most this many ranks.
const MAX_STACKS: usize = 64;
/// A rank that worked this recently is called busy.
const RECENTLY: Duration = Duration::from_secs(3);

pub(super) fn find(
    job: &Job,
    states: &[RankState],
    mut roots: Vec<RankState>,
    waits: &Waits,
) -> Finding {
    let waited = roots.iter().map(RankState::stalled).max().unwrap_or_default();
    // A rank that has only just fallen behind is slow, and no part of this stall.
    roots.retain(|root| root.stalled() >= waited / 2);
    let select = |keep: &dyn Fn(&RankState) -> bool| {
        ranks_of(roots.iter().filter(|r| keep(r)).map(|r| r.evidence))
    };
    let frozen = select(&|root| is_stopped(root.evidence));
    // Where ends of collectives are not seen, several roots may be stuck in one together.
    let is_alone = roots.iter().filter(|root| root.is_free()).count() == 1;
    let is_still = |root: &RankState| !root.is_running() || job.is_still(root.evidence);
    let absent =
        select(&|root| root.is_free() && is_still(root) && (!root.role.unseen || is_alone));
    let (cause, culprits) = match (frozen, absent) {
        (frozen, _) if !frozen.is_empty() => (Cause::Frozen, frozen),
        (_, absent) if !absent.is_empty() => (Cause::Absent, absent),
        _ => (Cause::Unknown, Vec::new()),
    };
    let is_culprit = |root: &RankState| culprits.binary_search(&root.evidence.rank).is_ok();
    let suspects = select(&|root| !is_culprit(root) && (cause == Cause::Unknown || root.is_free()));
    let named = if culprits.is_empty() { &suspects } else { &culprits };
    let shown: Vec<_> =
        roots.iter().filter(|root| named.binary_search(&root.evidence.rank).is_ok()).collect();
    let place = shown.first().and_then(|root| Frame::place(root.evidence.stack.as_deref()?));
    let on_named = waits.waits.iter().rev().filter(|wait| waits_for(wait, named));
    let wait = on_named.max_by_key(|wait| wait.waiters.len());

    let mut verdict = Verdict::new(cause, summarise(cause, named, &shown, wait));
    verdict.group = wait.map(|wait| wait.group.to_owned());
    for RankState { evidence: rank, .. } in shown.iter().take(MAX_CITED) {
        if job.positions == Positions::Dumped {
            break;
        }
        verdict.cite(format!("process of rank {}", rank.rank), condition(rank, waited));
        cite::stacks(&mut verdict, [*rank]);
        for worker in &rank.workers {
            let source = format!("stack of rank {}'s {}", rank.rank, worker.name);
            cite::frames(&mut verdict, source, &worker.frames);
        }
    }
    // Counts alone can drift apart, so a rank that still writes its results must not be stopped.
    let is_blocked = |it: &RankState| it.role.in_flight || it.evidence.silent >= RECENTLY;
    let is_hopeless = cause == Cause::Absent
        && shown.iter().any(|root| has_left(root.evidence))
        && states.iter().filter(|state| state.role.waits).all(is_blocked);
    (verdict.culprit_ranks, verdict.suspect_ranks) = (culprits, suspects);

    // The roots may be waiting for any rank that works alone, say for a file that it writes.
    let apart = states.iter().filter(|state| {
        let by_itself = !state.role.waits
            && !state.role.shares_collective
            && !state.role.in_exchange
            && !state.role.may_be_sending;
        state.is_running() && (by_itself || state.is_root()) && state.evidence.quiet >= waited / 2
    });
    let idle = apart.map(|state| state.evidence.idle).min().unwrap_or(Duration::MAX);
    let unread =
        roots.iter().filter(|root| root.evidence.process.exit().is_none()).take(MAX_STACKS);
    let complete = unread.clone().all(|root| root.evidence.stack.is_some());
    let stall = Stall {
        waited,
        idle,
        waiting: true,
        is_hopeless,
        complete,
        place: place.map(ToString::to_string),
        ..Stall::default()
    };
    let mut finding = Finding::new(verdict, Urgency::Stalled(stall));
    finding.wants.stacks = ranks_of(unread.map(|root| root.evidence));
    finding
}

fn has_left(rank: &RankEvidence) -> bool {
    rank.process.exit().is_some() || rank.leaving == Some(Leaving::Teardown)
}

fn summarise(cause: Cause, named: &[Rank], shown: &[&RankState], wait: Option<&Wait>) -> String {
    let (who, is) = (subject(named), agree(named, "is", "are"));
    let what = wait.map_or("a collective".into(), |wait| {
        format!("{} of group {}", wait.describe(), wait.group)
    });
    let waiters = wait.map_or("others wait".into(), who_waits);
    let at = shown.first().and_then(|root| location(root.evidence)).unwrap_or_default();
    match cause {
        Cause::Frozen => format!("{who} {is} stopped, while {waiters} in {what}{at}."),
        Cause::Absent if shown.iter().all(|root| root.evidence.process.exit().is_some()) => {
            format!("{who} exited without joining {what}, in which {waiters}.")
        }
        Cause::Absent => format!("{who} never joined {what}, in which {waiters}{at}."),
        _ => {
            format!(
                "{who} {is} waited for in {what}, but may be blocked in a call that is not recorded{at}."
            )
        }
    }
}

/// The end of a summary. A rank that waits for its data loader is held up where the worker is.
fn location(rank: &RankEvidence) -> Option<String> {
    let (number, stack) = (rank.rank, rank.stack.as_deref()?);
    Some(match rank.workers.first().and_then(|worker| Frame::describe(&worker.frames)) {
        Some(worker) => format!(
            "; rank {number} is at {} and waits for its data loader, whose worker is at {worker}",
            Frame::place(stack)?
        ),
        None => format!("; rank {number} is at {}", Frame::describe(stack)?),
    })
}

fn condition(rank: &RankEvidence, waited: Duration) -> String {
    let state = match rank.process {
        Process::Exited { exit, .. } => exit.to_string(),
        Process::Stopped { .. } => "stopped by a signal or a debugger".into(),
        Process::Unknown => "its process could not be inspected, and may be stopped".into(),
        _ if rank.idle < RECENTLY.min(waited / 2) => "alive and busy".into(),
        _ => "alive and idle".into(),
    };
    format!("{state}; the others have waited for {}", format_duration(waited))
}
