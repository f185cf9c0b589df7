//! GPUs that do not get through their work, while other ranks wait for them.
//!
//! A GPU that is stuck looks just like one that waits for a peer outside NCCL: in DeepEP, NVSHMEM or a
//! custom all-reduce, or in a tree whose end was reported early. But such a wait has a peer, which is
//! then held up or late too. So a rank is named only if it is the one rank that does not wait in NCCL.

use std::time::Duration;

use rankwarden_protocol::{
    Cause, Frame, GpuState, Rank, RankEvidence, Verdict, Wait, sorted_ranks,
};

use super::front::Fronts;
use super::{RankState, waits_for, who_waits};
use crate::cite::{self, subject};
use crate::job::{Job, Positions, STILL};

pub(super) fn find(
    job: &Job,
    states: &[RankState],
    fronts: &Fronts,
    waits: &[Wait],
) -> Option<Verdict> {
    let blocked = blocked_roots(job, states);
    let unstarted = fronts.stuck_gpus();
    let not_started = unstarted.iter().flat_map(|verdict| verdict.culprit_ranks.clone());
    let stuck = sorted_ranks(blocked.iter().map(|rank| rank.rank).chain(not_started));
    let quiet = stuck.iter().filter_map(|rank| job.rank(*rank)).map(|rank| rank.quiet).max()?;
    let has_times = job.positions == Positions::Measured;
    if has_times && states.iter().any(|state| may_be_late(state, &stuck, quiet)) {
        return None;
    }
    match (&stuck[..], unstarted) {
        ([_], Some(verdict)) => Some(verdict),
        ([rank], None) if may_be_in_tree(job.rank(*rank)?) => Some(in_tree(job.rank(*rank)?)),
        ([rank], None) => Some(one_is_blocked(job.rank(*rank)?, waits)),
        _ => Some(several(job, stuck)),
    }
}

/// Ranks that are waited for, are in no operation of NCCL's, and whose hosts wait for their GPUs.
fn blocked_roots<'a>(job: &Job, states: &[RankState<'a>]) -> Vec<&'a RankEvidence> {
    // If a source cannot see completions, use PyTorch's count, provided that it shows this stall.
    let pytorch_sees_stall =
        states.iter().any(|it| it.role.waits && it.evidence.nccl_is_finished == Some(false));
    let is_blocked = |state: &&RankState| {
        let RankState { evidence, role } = state;
        let has_finished = pytorch_sees_stall && evidence.nccl_is_finished == Some(true);
        let is_placed = evidence.comms.iter().all(|comm| comm.position.is_some());
        let is_outside_nccl = match role.unseen {
            true => has_finished,
            false => is_placed && !role.in_flight && !role.in_exchange,
        };
        state.is_root()
            && state.is_running()
            && evidence.gpu == Some(GpuState::Blocked)
            && evidence.quiet >= STILL
            && is_outside_nccl
            && !role.stale
            && !role.several
    };
    // A rank that has not reported may be the peer that they wait for.

    states
        .iter()
        .filter(|_| job.is_whole())
        .filter(is_blocked)
        .map(|state| state.evidence)
        .collect()
}

/// Whether it has been away as long as the `stuck` ranks, which may then be waiting for it.
fn may_be_late(state: &RankState, stuck: &[Rank], quiet: Duration) -> bool {
    let RankState { evidence, role } = state;
    let is_in_nccl = role.waits || role.shares_collective || role.in_flight || role.in_exchange;
    // With its ends unseen, a rank whose GPU is blocked may be in an operation that all have issued.
    let may_be_in_nccl = role.unseen && evidence.nccl_is_finished == Some(false);
    state.is_running()
        && !is_in_nccl
        && !may_be_in_nccl
        && !role.stale
        && evidence.quiet >= quiet / 2
        && stuck.binary_search(&evidence.rank).is_err()
}

/// A tree reports its end once a rank has passed its data up. PyTorch sees the real end.
fn may_be_in_tree(rank: &RankEvidence) -> bool {
    let mut positions = rank.comms.iter().filter_map(|comm| comm.position.as_ref());
    rank.nccl_is_finished == Some(false) && positions.any(|it| it.doubtful.is_some())
}

fn in_tree(rank: &RankEvidence) -> Verdict {
    let summary = format!(
        "The GPU of rank {} does not finish a collective that the other ranks have finished. It may be \
         stuck, or wait for data that a peer or a link does not deliver.",
        rank.rank
    );
    let mut verdict = Verdict::new(Cause::GpuStuck, summary);
    cite::stacks(&mut verdict, [rank]);
    Verdict { suspect_ranks: vec![rank.rank], ..verdict }
}

fn one_is_blocked(rank: &RankEvidence, waits: &[Wait]) -> Verdict {
    let (number, stack) = (rank.rank, rank.stack.as_deref().unwrap_or_default());
    let wait = waits.iter().filter(|it| waits_for(it, &[number])).max_by_key(|it| it.waiters.len());
    let others = wait.map_or("others wait".into(), |wait| {
        format!("{} in {} of group {}", who_waits(wait), wait.describe(), wait.group)
    });
    let at = Frame::describe(stack).map(|it| format!("; rank {number} is at {it}"));
    let at = at.unwrap_or_default();
    let summary = format!("The GPU of rank {number} does not finish its work, while {others}{at}.");
    let mut verdict = Verdict::new(Cause::GpuStuck, summary);
    verdict.cite(
        format!("GPU of rank {number}"),
        "the host waits in one call, the GPU's default stream does not move, and no NCCL operation \
         is unfinished",
    );
    cite::stack(&mut verdict, number, stack);
    Verdict { culprit_ranks: vec![number], group: wait.map(|wait| wait.group.clone()), ..verdict }
}

fn several(job: &Job, stuck: Vec<Rank>) -> Verdict {
    let summary = format!(
        "{} are held up by their GPUs, while the others wait. Some of them may only be waiting for \
         one whose GPU is stuck.",
        subject(&stuck)
    );
    let mut verdict = Verdict::new(Cause::GpuStuck, summary);
    cite::stacks(&mut verdict, stuck.iter().filter_map(|rank| job.rank(*rank)));
    Verdict { suspect_ranks: stuck, ..verdict }
}
