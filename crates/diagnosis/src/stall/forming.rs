//! A hang while a communicator is being built. No collective is in flight, so the ranks' stacks are
//! compared: most are inside one call of `torch.distributed`, and the rest have not come.

use std::collections::BTreeMap;
use std::time::Duration;

use rankwarden_protocol::{Cause, Frame, RankEvidence, Verdict, name_ranks};

use super::timeout;
use crate::cite::{self, agree, subject_verb};
use crate::job::{Job, ranks_of};
use crate::{Finding, Stall, Urgency};

/// Calls that every rank of the job must make.
const JOB_WIDE: [&str; 3] = ["init_process_group", "new_group", "split_group"];
/// NCCL builds a communicator in its first collective.
const COLLECTIVES: [&str; 7] =
    ["all_", "reduce", "broadcast", "barrier", "gather", "scatter", DDP_START];
/// The first collective of most programs, in DDP's constructor.
const DDP_START: &str = "_verify_param_shape_across_processes";

/// Whether to read stacks after this long without an operation: all through the first minute, and
/// then once in each.
pub fn is_time_to_look(quiet: Duration) -> bool {
    (3..60).contains(&quiet.as_secs()) || (3..9).contains(&(quiet.as_secs() % 60))
}

pub fn find(job: &Job) -> Option<Finding> {
    let mut by_call: BTreeMap<Option<&str>, Vec<&RankEvidence>> = BTreeMap::new();
    for rank in job.ranks.iter().copied() {
        let stack = rank.stack.as_deref().filter(|stack| !stack.is_empty());
        let call = if rank.process.exit().is_some() { None } else { waits_in(stack?) };
        by_call.entry(call).or_default().push(rank);
    }
    let outside = by_call.remove(&None)?;
    let (call, inside) = by_call.pop_first().filter(|_| by_call.is_empty())?;
    let call = call?;
    // A collective may be one of a smaller group, with which the others have nothing to do.
    let is_collective = COLLECTIVES.iter().any(|start| call.starts_with(start));
    let is_clear =
        JOB_WIDE.contains(&call) || is_collective && outside.len() == 1 && inside.len() > 1;
    if !is_clear || inside.len() < outside.len() {
        return None;
    }

    let (culprits, waiters) = (ranks_of(outside.iter().copied()), ranks_of(inside.iter().copied()));
    // The stack of a rank that has exited is from some time before.
    let running = || outside.iter().copied().filter(|rank| rank.process.exit().is_none());
    let stack = outside[0].stack.as_deref().filter(|_| outside[0].process.exit().is_none());
    let place = stack.and_then(Frame::place).map(Frame::to_string);
    let at = stack.and_then(Frame::describe).map(|at| format!("is at {at}"));
    let error = outside[0].failure.as_ref().filter(|it| !it.message.is_empty());
    let error = error.map(|it| format!("failed with {}", cite::error_at(&it.message, &it.frames)));
    let at = at.or(error).map(|it| format!("; rank {} {it}", culprits[0])).unwrap_or_default();
    let (who, wait) = (subject_verb(&culprits, "has", "have"), agree(&waiters, "waits", "wait"));
    let summary =
        format!("{who} not reached {call}, in which {} {wait}{at}.", name_ranks(&waiters));
    let has_formed = call != JOB_WIDE[0] && job.ranks.iter().any(|rank| rank.operations > 0);
    let mut verdict =
        Verdict::new(if has_formed { Cause::Absent } else { Cause::Rendezvous }, summary);
    cite::stacks(&mut verdict, running());
    cite::stacks(&mut verdict, [inside[0]]);
    let waited = job.ranks.iter().map(|rank| rank.quiet).min()?;
    let idle = running().map(|rank| rank.idle).min().unwrap_or(Duration::MAX);
    let stall = Stall {
        waited,
        idle,
        waiting: true,
        timeout: timeout::longest(job),
        complete: true,
        place,
        is_undated: true,
        ..Stall::default()
    };
    let mut finding =
        Finding::new(Verdict { culprit_ranks: culprits, ..verdict }, Urgency::Stalled(stall));
    finding.wants.stacks = ranks_of(job.ranks.iter().copied());
    Some(finding)
}

/// The function of `torch.distributed` that the program has called, if the rank is in one.
fn waits_in(stack: &[Frame]) -> Option<&str> {
    let inner = stack.iter().take_while(|frame| frame.file.contains("torch/distributed/"));
    let calls = inner
        .filter(|frame| frame.file.ends_with("distributed_c10d.py") || frame.function == DDP_START);
    calls.last().map(|frame| frame.function.as_str())
}

#[cfg(test)]
mod tests {
    use rankwarden_protocol::{Exit, Failure, Process};

    use super::*;

    fn rank(rank: u32, file: &str, function: &str) -> RankEvidence {
        let frame = Frame { file: file.into(), function: function.into(), ..Frame::default() };
        RankEvidence { rank, stack: Some(vec![frame]), ..RankEvidence::default() }
    }

    fn verdict_on(late: RankEvidence) -> Verdict {
        let waiter = |number| rank(number, "lib/torch/distributed/utils.py", DDP_START);
        find(&Job::new(3, &[waiter(0), late, waiter(2)])).unwrap().verdict
    }

    #[test]
    fn ranks_that_build_their_communicator_in_ddps_constructor_wait_for_the_one_that_has_not_come()
    {
        let verdict = verdict_on(rank(1, "train.py", "load"));
        assert_eq!((verdict.cause, verdict.culprit_ranks), (Cause::Rendezvous, vec![1]));
    }

    #[test]
    fn a_rank_that_has_exited_is_shown_with_its_error_and_not_its_old_stack() {
        let verdict = verdict_on(RankEvidence {
            process: Process::Exited { exit: Exit::Code(1), since: Duration::ZERO },
            failure: Some(Failure { message: "port in use".into(), ..Failure::default() }),
            ..rank(1, "train.py", "load")
        });
        assert!(verdict.summary.ends_with("; rank 1 failed with port in use."), "{verdict:?}");
        assert!(verdict.evidence.iter().all(|it| it.source != "stack of rank 1"));
    }
}
