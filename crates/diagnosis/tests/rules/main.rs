//! The rules on jobs that recordings do not cover: missing data, victims, and near misses.

mod gpus;
mod places;
mod stragglers;

use std::time::Duration;

use rankwarden_diagnosis::{Finding, Stall, Urgency, diagnose};
use rankwarden_protocol::{
    Cause, Collective, CommState, DataType, Digest, Exit, Failure, FailureOrigin, Frame, Lane, Op,
    PeerCounts, Position, Process, Rank, RankEvidence, Route, Signature, Stage, Symptom, Transfer,
    Unfinished,
};

const SUM: Signature =
    Signature { op: Op::AllReduce, count: 8, data_type: DataType::F32, root: None };
const MINUTE: Duration = Duration::from_secs(60);

/// Ranks that have done nothing for a minute.
struct Job(Vec<RankEvidence>);

impl Job {
    fn new(size: u32) -> Self {
        let still = RankEvidence {
            process: Process::Running,
            quiet: MINUTE,
            idle: MINUTE,
            silent: MINUTE,
            ..Default::default()
        };
        Self((0..size).map(|rank| RankEvidence { rank, ..still.clone() }).collect())
    }

    /// Adds a communicator of `(rank, issued, finished)`.
    fn group(mut self, id: &str, members: &[(Rank, u64, u64)]) -> Self {
        for (local_rank, &(rank, issued, finished)) in (0..).zip(members) {
            let position = Some(position(&vec![SUM; issued as usize], finished));
            let state = CommState {
                id: id.into(),
                size: members.len() as u32,
                local_rank,
                position,
                ..Default::default()
            };
            self.0[rank as usize].comms.push(state);
        }
        self
    }

    /// Four ranks, of which rank 2 has not joined the sixth all-reduce.
    fn waiting_for_2() -> Self {
        Self::new(4).group("world", &[(0, 6, 5), (1, 6, 5), (2, 5, 5), (3, 6, 5)])
    }

    fn with(mut self, rank: usize, change: impl FnOnce(&mut RankEvidence)) -> Self {
        change(&mut self.0[rank]);
        self
    }

    fn at(self, rank: usize, change: impl FnOnce(&mut Position)) -> Self {
        self.with(rank, |rank| change(rank.comms[0].position.as_mut().unwrap()))
    }

    fn exited(
        self,
        rank: usize,
        exit: Exit,
        millis_ago: u64,
        error: Option<(&str, Option<Symptom>)>,
    ) -> Self {
        self.with(rank, |rank| {
            rank.process = Process::Exited { exit, since: Duration::from_millis(millis_ago) };
            rank.failure = error.map(|(message, symptom)| Failure {
                message: message.into(),
                symptom,
                ..Failure::default()
            });
        })
    }

    fn finding(&self) -> Finding {
        diagnose(self.0.len() as u32, &self.0)
    }

    fn stall(&self) -> Stall {
        let Urgency::Stalled(stall) = self.finding().urgency else {
            panic!("{:?}", self.finding())
        };
        stall
    }

    #[track_caller]
    fn expect(&self, cause: Cause, culprits: &[Rank], suspects: &[Rank]) {
        let verdict = self.finding().verdict;
        let found = (verdict.cause, &verdict.culprit_ranks[..], &verdict.suspect_ranks[..]);
        assert_eq!(found, (cause, culprits, suspects), "{verdict:#?}");
    }
}

fn position(calls: &[Signature], finished: u64) -> Position {
    let mut position = Position { peers: Some(vec![]), ..Position::default() };
    let mut history = Vec::new();
    for &signature in calls {
        let op = Some(signature.op);
        let seq = position.issued(op);
        let old = position.lanes.extract_if(.., |lane| lane.op == op).next();
        let sum = old.map_or(0, |lane| lane.digests[0].sum).wrapping_add(signature.hash_at(seq));
        position.lanes.push(Lane {
            finished: 0,
            op,
            issued: seq + 1,
            last: Some(signature),
            digests: vec![Digest { upto: seq + 1, sum }],
        });
        history.push(Collective { seq, signature });
    }
    position.unfinished =
        history.get(finished as usize).copied().map_or(Unfinished::Nothing, Unfinished::Oldest);
    Position { history: Some(history), ..position }
}

fn stack(file: &str) -> Option<Vec<Frame>> {
    Some(
        [file, "/job/train.py"]
            .map(|file| Frame { file: file.into(), line: 7, function: "f".into(), code: None })
            .into(),
    )
}

const LOST: Option<(&str, Option<Symptom>)> = Some(("peer closed", Some(Symptom::LostPeer)));
const TIMED_OUT: Option<(&str, Option<Symptom>)> = Some(("timed out", Some(Symptom::Timeout)));

#[test]
fn the_summary_gives_the_users_own_line() {
    let job =
        Job::waiting_for_2().with(2, |rank| rank.stack = stack("/usr/lib/python3.12/queue.py"));
    let summary = "Rank 2 never joined all-reduce #6 of group [0-3], in which ranks 0-1,3 wait; rank 2 is at /job/train.py:7 in f, inside /usr/lib/python3.12/queue.py:7 in f.";
    assert_eq!(job.finding().verdict.summary, summary);
}

#[test]
fn two_absent_ranks_are_both_named_and_one_that_is_merely_slow_is_not() {
    let job = Job::new(4).group("world", &[(0, 6, 5), (1, 5, 5), (2, 5, 5), (3, 5, 5)]);
    job.with(3, |rank| rank.quiet = Duration::from_secs(2)).expect(Cause::Absent, &[1, 2], &[]);
}

#[test]
fn a_rank_that_did_not_report_is_only_a_suspect_and_may_be_busy() {
    let job = Job::waiting_for_2();
    let finding = diagnose(4, job.0.iter().filter(|rank| rank.rank != 2));
    assert_eq!((finding.verdict.cause, finding.verdict.culprit_ranks), (Cause::Unknown, vec![]));
    assert_eq!(finding.verdict.suspect_ranks, [2]);
    assert!(matches!(finding.urgency, Urgency::Stalled(stall) if stall.idle.is_zero()));
}

#[test]
fn a_rank_that_is_late_because_it_is_stuck_in_another_group_is_not_named() {
    let job = Job::new(3).group("a", &[(0, 6, 5), (1, 5, 5)]).group("b", &[(1, 6, 5), (2, 6, 5)]);
    job.expect(Cause::Unknown, &[], &[1, 2]);
}

#[test]
fn a_rank_that_is_still_in_the_last_collective_is_only_a_suspect() {
    Job::waiting_for_2().at(2, |at| *at = position(&[SUM; 5], 4)).expect(Cause::Unknown, &[], &[2]);
}

#[test]
fn a_rank_that_waits_where_nothing_is_recorded_is_only_a_suspect() {
    let in_recv = stack("/env/site-packages/torch/distributed/distributed_c10d.py");
    Job::waiting_for_2().with(2, |rank| rank.stack = in_recv).expect(Cause::Unknown, &[], &[2]);
}

#[test]
fn an_idle_gloo_rank_whose_stack_cannot_be_read_is_only_a_suspect() {
    let unread = |idle| {
        Job::waiting_for_2().with(2, |rank| {
            (rank.stack, rank.outside_collectives, rank.idle) = (Some(Vec::new()), true, idle);
        })
    };
    unread(MINUTE).expect(Cause::Unknown, &[], &[2]);
    unread(Duration::ZERO).expect(Cause::Absent, &[2], &[]);
}

#[test]
fn an_unknown_position_is_named_only_if_the_rank_is_known_not_to_wait() {
    let job = Job::waiting_for_2().with(2, |rank| rank.comms[0].position = None);
    job.expect(Cause::Unknown, &[], &[2]);
    job.with(2, |rank| rank.outside_collectives = true).expect(Cause::Absent, &[2], &[]);
}

#[test]
fn a_stopped_rank_is_frozen_even_if_it_had_joined() {
    let job = Job::new(2).group("world", &[(0, 6, 5), (1, 6, 5)]);
    job.with(1, |rank| rank.process = Process::Stopped { since: MINUTE }).expect(
        Cause::Frozen,
        &[1],
        &[],
    );
}

#[test]
fn a_stopped_rank_is_frozen_even_if_it_has_not_opened_the_group_yet() {
    let job = || {
        let job = Job::new(3).group("world", &[(0, 1, 0), (1, 1, 0), (2, 0, 0)]);
        job.with(2, |rank| rank.comms.clear())
    };
    job().expect(Cause::Unknown, &[], &[]);
    let stopped = job().with(2, |rank| rank.process = Process::Stopped { since: MINUTE });
    stopped.expect(Cause::Frozen, &[2], &[]);
}

#[test]
fn a_job_that_is_stopped_as_a_whole_or_not_seen_at_all_is_left_alone() {
    let stop = |rank: &mut RankEvidence| rank.process = Process::Stopped { since: MINUTE };
    Job::new(2).group("world", &[(0, 6, 5), (1, 5, 5)]).with(0, stop).with(1, stop).expect(
        Cause::None,
        &[],
        &[],
    );
    Job::new(2).expect(Cause::None, &[], &[]);
}

#[test]
fn a_wait_for_a_rank_that_goes_on_elsewhere_is_no_stall() {
    assert_eq!(
        Job::waiting_for_2().with(2, |rank| rank.quiet = Duration::ZERO).stall().waited,
        Duration::ZERO
    );
}

#[test]
fn ranks_that_still_show_a_wait_which_their_peers_have_left_are_no_stall() {
    let gone_on =
        |rank: &mut RankEvidence| (rank.comms[0].position, rank.quiet) = (None, Duration::ZERO);
    assert_eq!(
        Job::waiting_for_2().with(0, gone_on).with(2, gone_on).stall().waited,
        Duration::ZERO
    );
}

#[test]
fn the_job_is_busy_while_a_rank_that_the_culprit_may_wait_for_works() {
    let job = Job::new(3).group("a", &[(0, 6, 5), (1, 5, 5)]);
    assert_eq!(job.stall().idle, MINUTE);
    assert_eq!(job.with(2, |rank| rank.idle = Duration::ZERO).stall().idle, Duration::ZERO);
    assert_eq!(
        Job::waiting_for_2().with(0, |spinning| spinning.idle = Duration::ZERO).stall().idle,
        MINUTE
    );
}

#[test]
fn a_rank_whose_send_nobody_has_received_may_be_waiting_in_it() {
    let sent = |sending| {
        let job = Job::new(3)
            .group("pipe", &[(1, 0, 0), (2, 0, 0)])
            .group("data", &[(0, 6, 5), (1, 5, 5)]);
        job.at(1, |at| {
            at.peers =
                Some(vec![PeerCounts { peer: 1, sends: 1, sending, ..PeerCounts::default() }])
        })
    };
    sent(true).expect(Cause::Absent, &[2], &[]);
    sent(false).expect(Cause::Unknown, &[], &[1]);
}

#[test]
fn the_culprit_is_named_though_its_victims_exit_first() {
    let job = Job::waiting_for_2().exited(0, Exit::Code(1), 900, LOST).exited(
        1,
        Exit::Signal(6),
        800,
        LOST,
    );
    job.expect(Cause::Unknown, &[], &[]);
    job.exited(2, Exit::Code(1), 10, Some(("ValueError", None))).expect(Cause::Crashed, &[2], &[]);
}

#[test]
fn a_killed_rank_comes_before_an_unrecognised_error_at_about_the_same_time() {
    let job = Job::new(3).exited(0, Exit::Code(1), 120, None).exited(2, Exit::Signal(9), 20, None);
    job.expect(Cause::Crashed, &[2], &[0]);
}

#[test]
fn a_timeout_belongs_to_the_stall() {
    let job = Job::waiting_for_2().exited(0, Exit::Signal(6), 10, TIMED_OUT);
    job.expect(Cause::Absent, &[2], &[]);
    assert!(matches!(job.finding().urgency, Urgency::Fatal { .. }));
}

#[test]
fn a_mismatch_without_a_majority_has_only_suspects() {
    let other = Signature { count: 9, ..SUM };
    let job = Job::new(2).group("world", &[(0, 2, 2), (1, 2, 2)]);
    job.at(1, |at| *at = position(&[SUM, other], 2)).expect(Cause::Mismatch, &[], &[0, 1]);
}

#[test]
fn a_mismatch_waits_longer_for_a_live_rank_whose_position_can_make_a_majority() {
    let job = |size| {
        let members: Vec<_> = (0..size).map(|rank| (rank, 2, 1)).collect();
        let job = Job::new(size).group("world", &members);
        job.at(2, |at| *at = position(&[SUM, Signature { count: 9, ..SUM }], 1))
            .with(1, |rank| rank.comms[0].position = None)
    };
    let after = |seconds| Urgency::Fatal { patience: Duration::from_secs(seconds) };
    job(3).expect(Cause::Mismatch, &[], &[0, 2]);
    assert_eq!(job(3).finding().urgency, after(10));
    assert_eq!(job(3).exited(1, Exit::Code(1), 0, None).finding().urgency, after(3));
    job(5).expect(Cause::Mismatch, &[2], &[]);
    assert_eq!(job(5).finding().urgency, after(3));
}

#[test]
fn a_mismatch_that_has_left_the_histories_is_still_found() {
    let job = Job::new(3).group("world", &[(0, 2, 2), (1, 2, 2), (2, 2, 2)]);
    let forgotten =
        Position { history: None, ..position(&[Signature { count: 9, ..SUM }, SUM], 2) };
    let job = job.at(1, |at| *at = forgotten);
    job.expect(Cause::Mismatch, &[1], &[]);
    assert_eq!(job.finding().wants.histories, ["world"]);
}

#[test]
fn a_lost_event_is_no_mismatch() {
    let gather = Signature { op: Op::AllGather, ..SUM };
    let job = Job::new(2)
        .group("world", &[(0, 0, 0), (1, 0, 0)])
        .at(0, |at| *at = position(&[SUM, gather, SUM], 3));
    let job = job.at(1, |at| {
        *at = position(&[SUM, gather, SUM], 3);
        at.history.as_mut().unwrap().remove(0);
        at.lanes.iter_mut().for_each(|lane| lane.digests.clear());
    });
    assert!(!job.stall().waiting);
}

#[test]
fn two_communicators_with_one_id_are_not_compared() {
    let job =
        Job::new(4).group("same", &[(0, 6, 5), (1, 6, 5)]).group("same", &[(2, 3, 3), (3, 3, 3)]);
    job.expect(Cause::None, &[], &[]);
}

#[test]
fn a_stopped_rank_is_frozen_when_it_is_the_last_one_alive() {
    let job = Job::new(2).exited(1, Exit::SUCCESS, 10, None);
    job.with(0, |rank| rank.process = Process::Stopped { since: MINUTE }).expect(
        Cause::Frozen,
        &[0],
        &[],
    );
}

#[test]
fn a_process_tree_that_holds_several_ranks_is_busy_while_one_of_them_works() {
    let job = Job::new(1).group("spawned", &[(0, 6, 5), (0, 5, 5)]);
    assert_eq!(job.with(0, |rank| rank.idle = Duration::ZERO).stall().idle, Duration::ZERO);
}

#[test]
fn the_failure_of_an_inner_launcher_blames_no_rank_and_yields_to_a_ranks_own() {
    let failed = || {
        let job = Job::new(4).exited(0, Exit::Code(2), 900, Some(("error: bad flag", None)));
        job.with(0, |rank| rank.failure.as_mut().unwrap().origin = FailureOrigin::Launcher)
    };
    let verdict = diagnose(4, &failed().0).verdict;
    assert_eq!((verdict.cause, verdict.culprit_ranks), (Cause::Unknown, vec![]));
    assert!(verdict.summary.contains("code 2 after error: bad flag"), "{}", verdict.summary);
    let verdict = diagnose(4, &failed().exited(3, Exit::Code(1), 0, None).0).verdict;
    assert_eq!((verdict.culprit_ranks, verdict.suspect_ranks), (vec![3], vec![]));
}

#[test]
fn a_mismatch_among_processes_that_report_as_one_rank_names_nobody() {
    let other = position(&[Signature { count: 9, ..SUM }], 0);
    let job = Job::new(1).group("world", &[(0, 1, 0); 3]).at(0, |position| *position = other);
    let verdict = diagnose(1, &job.0).verdict;
    assert_eq!(verdict.cause, Cause::Mismatch);
    assert_eq!((verdict.culprit_ranks, verdict.suspect_ranks), (vec![], vec![]));
}

#[test]
fn an_image_that_is_too_new_for_a_driver_quarantines_no_node_but_a_broken_driver_does() {
    use rankwarden_protocol::{Action, Clue, Fact};
    for (text, is_broken, action) in [
        ("CUDA driver version is insufficient for CUDA runtime version", false, Action::Restart),
        ("Driver/library version mismatch", true, Action::Quarantine),
    ] {
        let job = Job::new(1).exited(0, Exit::Code(1), 0, Some((text, None))).with(0, |rank| {
            rank.failure.as_mut().unwrap().cause = Some(Cause::GpuFault);
            rank.clues.push(Clue {
                text: text.into(),
                fact: Fact::Driver { is_broken },
                ranks: vec![0],
                ..Clue::default()
            });
        });
        let verdict = diagnose(1, &job.0).verdict;
        assert_eq!((verdict.cause, verdict.action), (Cause::GpuFault, action), "{text}");
    }
}

#[test]
fn in_a_group_too_large_for_histories_the_digest_that_most_ranks_have_names_the_culprit() {
    let members: Vec<_> = (0..600).map(|rank| (rank, 8, 8)).collect();
    let mut job = Job::new(600).group("world", &members);
    for rank in 0..600 {
        job = job.at(rank, |position| {
            let (digests, sum) = (&mut position.lanes[0].digests, u64::from(rank == 7));
            *digests = vec![Digest { upto: 8, sum }];
            digests.extend((rank < 10).then_some(Digest { upto: 5, sum }));
            position.history = None;
        });
    }
    job.expect(Cause::Mismatch, &[7], &[]);
    let Finding { wants, urgency, .. } = job.finding();
    assert_eq!((wants.histories.len(), urgency), (0, Urgency::Fatal { patience: Duration::ZERO }));
}

#[test]
fn a_link_is_blamed_only_if_both_ends_are_known_to_run() {
    let transfer = |peer, sending, waits_for| Transfer {
        operation: 5,
        route: Route { peer, channel: 0, sending },
        relayed_for: None,
        step: 3,
        steps: 8,
        waits_for,
        moved_at: 0,
    };
    let job = Job::new(2)
        .group("world", &[(0, 6, 5), (1, 6, 5)])
        .at(0, |position| position.transfers = vec![transfer(1, true, Stage::Network)])
        .at(1, |position| position.transfers = vec![transfer(0, false, Stage::Peer)]);
    job.expect(Cause::Link, &[0, 1], &[]);
    job.with(1, |rank| rank.process = Process::Unknown).expect(Cause::Unknown, &[], &[]);
}

#[test]
fn a_late_rank_that_cannot_be_inspected_is_not_said_to_be_alive() {
    let job = Job::waiting_for_2().with(2, |rank| rank.process = Process::Unknown);
    job.expect(Cause::Absent, &[2], &[]);
    let evidence = job.finding().verdict.evidence;
    assert!(evidence[0].detail.contains("may be stopped"), "{evidence:?}");
}
