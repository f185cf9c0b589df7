//! Stuck GPUs, and the waits that look like one.

use rankwarden_protocol::{GpuState, Source};

use super::*;

impl Job {
    fn blocked(self, ranks: &[usize]) -> Self {
        self.gpus(ranks, GpuState::Blocked)
    }

    fn gpus(self, ranks: &[usize], state: GpuState) -> Self {
        ranks.iter().fold(self, |job, rank| job.with(*rank, |rank| rank.gpu = Some(state)))
    }

    /// Ranks 0 and 1 wait in an all-reduce that ranks 2 and 3 have not issued.
    fn waiting_for_2_and_3() -> Self {
        Self::new(4).group("world", &[(0, 6, 5), (1, 6, 5), (2, 5, 5), (3, 5, 5)]).blocked(&[0, 1])
    }

    /// As level `light` shows it, with what PyTorch says of each rank's operations.
    fn light(mut self, is_finished: [bool; 4]) -> Self {
        for (rank, is_finished) in self.0.iter_mut().zip(is_finished) {
            rank.nccl_is_finished = Some(is_finished);
            rank.comms[0].source = Source::PluginLight;
            rank.comms[0].position.as_mut().unwrap().unfinished = Unfinished::Unseen;
        }
        self
    }

    /// The last collective of each of `ranks` was a tree's, whose end comes early.
    fn after_a_tree(self, ranks: &[usize]) -> Self {
        let doubt =
            |it: &mut Position| it.doubtful = Some((Collective { seq: 4, signature: SUM }, 1));
        ranks.iter().fold(self, |job, rank| job.at(*rank, doubt))
    }
}

#[test]
fn a_late_rank_whose_gpu_is_blocked_has_a_stuck_gpu() {
    let job = Job::waiting_for_2().blocked(&[0, 1, 2, 3]);
    job.expect(Cause::GpuStuck, &[2], &[]);
    assert_eq!((job.stall().complete, job.finding().wants.stacks), (false, vec![2]));
    let summary = job.with(2, |rank| rank.stack = stack("/job/a.py")).finding().verdict.summary;
    assert!(summary.contains("all-reduce #6") && summary.contains("/job/a.py:7"), "{summary}");
}

#[test]
fn a_rank_that_evaluates_is_only_late_though_its_stack_is_in_a_synchronisation() {
    let in_sync = |rank: &mut RankEvidence| rank.stack = stack("/lib/python/torch/cuda/a.py");
    for state in [GpuState::HostRuns, GpuState::Free] {
        Job::waiting_for_2().with(2, in_sync).gpus(&[2], state).expect(Cause::Absent, &[2], &[]);
    }
    Job::waiting_for_2().with(2, in_sync).expect(Cause::Unknown, &[], &[2]);
}

#[test]
fn a_rank_that_waits_outside_nccl_is_the_victim_of_a_late_one() {
    let job = || Job::waiting_for_2_and_3().gpus(&[2, 3], GpuState::Free);
    job().blocked(&[2]).expect(Cause::Absent, &[3], &[]);
    job().with(2, |rank| rank.stack = stack("/lib/python/deep_ep/buffer.py")).expect(
        Cause::Absent,
        &[3],
        &[],
    );
}

#[test]
fn a_blocked_gpu_is_not_named_while_another_rank_is_away_or_unheard() {
    let job = || Job::new(3).group("data", &[(0, 6, 5), (1, 5, 5)]).blocked(&[0, 1]);
    job().gpus(&[2], GpuState::Free).expect(Cause::Unknown, &[], &[1]);
    let verdict = diagnose(3, &job().0[..2]).verdict;
    assert_eq!((verdict.cause, verdict.culprit_ranks), (Cause::Unknown, vec![]));
}

#[test]
fn of_several_blocked_gpus_none_is_named_as_some_may_wait_in_a_tree_or_outside_nccl() {
    let job = Job::waiting_for_2_and_3().blocked(&[2, 3]).after_a_tree(&[2, 3]);
    job.expect(Cause::GpuStuck, &[], &[2, 3]);
}

#[test]
fn one_blocked_gpu_is_only_a_suspect_while_pytorch_sees_it_in_a_tree() {
    let job = |is_finished| {
        let job = Job::waiting_for_2().blocked(&[0, 1, 2, 3]).after_a_tree(&[2]);
        job.with(2, |rank| rank.nccl_is_finished = Some(is_finished))
    };
    job(false).expect(Cause::GpuStuck, &[], &[2]);
    job(true).expect(Cause::GpuStuck, &[2], &[]);
}

#[test]
fn of_several_gpus_that_start_nothing_none_is_named() {
    let job = |started: [bool; 3]| {
        let job = Job::new(3).group("world", &[(0, 6, 5), (1, 6, 5), (2, 6, 5)]);
        (0..3).fold(job, |job, rank| job.at(rank, |it| it.started = Some(started[rank])))
    };
    job([true, true, false]).expect(Cause::GpuStuck, &[2], &[]);
    job([true, false, false]).expect(Cause::GpuStuck, &[], &[1, 2]);
}

#[test]
fn where_no_ends_are_seen_pytorch_must_have_seen_the_ranks_operations_finish() {
    let job = |is_finished| Job::waiting_for_2().blocked(&[0, 1, 2, 3]).light(is_finished);
    job([false, false, true, false]).expect(Cause::GpuStuck, &[2], &[]);
    // It only synchronises more often than the rank whose GPU holds up its last collective.
    job([false; 4]).expect(Cause::Unknown, &[], &[2]);
    // The job calls NCCL past PyTorch.
    job([true; 4]).expect(Cause::Unknown, &[], &[2]);
}

#[test]
fn an_end_that_is_unseen_or_lost_on_one_member_holds_up_no_other() {
    let job = |finished| {
        Job::new(3).group("world", &[(0, 5, finished), (1, 5, 5), (2, 5, 5)]).after_a_tree(&[1, 2])
    };
    assert!(job(4).stall().waiting);
    assert!(!job(5).at(0, |it| it.unfinished = Unfinished::Unseen).stall().waiting);
    assert!(!job(4).gpus(&[0, 1, 2], GpuState::Free).stall().waiting);
}

#[test]
fn ranks_at_different_levels_are_not_compared_as_they_count_graphs_differently() {
    let job = Job::waiting_for_2().with(0, |rank| rank.comms[0].source = Source::PluginFull);
    assert_eq!(job.finding().urgency, Urgency::Healthy);
}

#[test]
fn a_send_that_another_rank_relays_is_its_origins() {
    let transfer = |peer, sending, waits_for, relayed_for| Transfer {
        operation: 5,
        route: Route { peer, channel: 0, sending },
        relayed_for,
        step: 3,
        steps: 8,
        waits_for,
        moved_at: 0,
    };
    let job = Job::new(3)
        .group("world", &[(0, 6, 5), (1, 6, 5), (2, 6, 5)])
        .at(1, |it| it.transfers = vec![transfer(2, true, Stage::Network, Some(0))])
        .at(2, |it| it.transfers = vec![transfer(0, false, Stage::Peer, None)]);
    job.expect(Cause::Link, &[0, 2], &[]);
}
