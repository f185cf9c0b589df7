//! Ranks that die while they wait.

use std::time::Duration;

use rankwarden_diagnosis::{Urgency, diagnose};
use rankwarden_protocol::{
    Cause, Clue, Collective, CommState, Exit, Fact, Failure, Frame, Lane, Op, Position, Process,
    Rank, RankEvidence, Signature, Unfinished, XidClass,
};

const ABORT: Exit = Exit::Signal(6);

#[derive(Clone, Copy, PartialEq)]
enum Third {
    Late,
    GpuStuck,
    Joined,
}

/// Ranks 0 and 1 have been in the sixth all-reduce for `waited` seconds.
fn job(third: Third, waited: u64) -> Vec<RankEvidence> {
    let signature = Signature { op: Op::AllReduce, count: 8, ..Signature::default() };
    let rank = |rank| {
        let is = |state| rank == 2 && third == state;
        let issued = if is(Third::Late) { 5 } else { 6 };
        let oldest = Unfinished::Oldest(Collective { seq: 5, signature });
        let position = Position {
            lanes: vec![Lane { issued, ..Lane::default() }],
            unfinished: if is(Third::Late) { Unfinished::Nothing } else { oldest },
            started: (!is(Third::Late)).then_some(!is(Third::GpuStuck)),
            ..Position::default()
        };
        let comm =
            CommState { size: 3, local_rank: rank, position: Some(position), ..Default::default() };
        let quiet = Duration::from_secs(waited);
        RankEvidence {
            rank,
            process: Process::Running,
            quiet,
            comms: vec![comm],
            ..Default::default()
        }
    };
    (0..3).map(rank).collect()
}

fn end(rank: &mut RankEvidence, exit: Exit, failure: Option<Failure>) {
    (rank.process, rank.failure) = (Process::Exited { exit, since: Duration::ZERO }, failure);
}

fn words() -> Failure {
    Failure { message: "words that no rule knows".into(), ..Failure::default() }
}

fn answer(ranks: &[RankEvidence]) -> (Cause, Vec<Rank>) {
    let finding = diagnose(3, ranks);
    assert!(matches!(finding.urgency, Urgency::Fatal { .. }), "{finding:#?}");
    (finding.verdict.cause, finding.verdict.culprit_ranks)
}

#[test]
fn a_rank_that_dies_waiting_is_a_victim_whatever_it_says() {
    for (third, cause) in [(Third::Late, Cause::Absent), (Third::GpuStuck, Cause::GpuStuck)] {
        for (exit, failure) in [(ABORT, None), (ABORT, Some(words())), (Exit::Code(1), None)] {
            for dead in 1..=2 {
                let mut ranks = job(third, 12);
                ranks[..dead].iter_mut().for_each(|rank| end(rank, exit, failure.clone()));
                assert_eq!(answer(&ranks), (cause, vec![2]), "{exit} {failure:?}");
                let evidence = diagnose(3, &ranks).verdict.evidence;
                assert!(evidence.iter().all(|it| it.source != "advice"), "{evidence:?}");
            }
        }
    }
}

#[test]
fn a_rank_that_aborts_in_a_healthy_jobs_collective_has_crashed() {
    for (third, waited) in
        [(Third::Late, 0), (Third::Late, 4), (Third::Joined, 0), (Third::Joined, 30)]
    {
        let mut ranks = job(third, waited);
        end(&mut ranks[0], ABORT, None);
        assert_eq!(answer(&ranks), (Cause::Crashed, vec![0]), "{waited}");
    }
}

#[test]
fn an_unknown_exit_is_a_crash_unless_the_rank_was_waiting() {
    for failure in [None, Some(words())] {
        for (waited, want) in [(0, (Cause::Crashed, vec![0])), (12, (Cause::Absent, vec![2]))] {
            let mut ranks = job(Third::Late, waited);
            end(&mut ranks[0], Exit::Unknown, failure.clone());
            assert_eq!(answer(&ranks), want, "{waited} {failure:?}");
        }
    }
}

#[test]
fn a_finding_lists_the_rules_that_fired() {
    let mut ranks = job(Third::Late, 12);
    assert_eq!(diagnose(3, &ranks).rules, ["waiting"]);
    end(&mut ranks[0], ABORT, None);
    assert_eq!(diagnose(3, &ranks).rules, ["died-waiting", "waiting", "victims"]);
    end(&mut ranks[0], Exit::Signal(9), None);
    assert_eq!(diagnose(3, &ranks).rules, ["crash"]);
}

#[test]
fn time_since_its_death_is_no_wait() {
    let mut ranks = job(Third::Late, 600);
    ranks[0].process = Process::Exited { exit: ABORT, since: Duration::from_secs(599) };
    assert_eq!(answer(&ranks), (Cause::Crashed, vec![0]));
}

#[test]
fn after_a_long_wait_a_rank_is_not_blamed_though_no_other_is() {
    let mut ranks = job(Third::Joined, 600);
    end(&mut ranks[0], ABORT, Some(words()));
    assert_eq!(answer(&ranks), (Cause::Unknown, vec![]));
}

#[test]
fn the_late_rank_is_no_waiter() {
    let mut ranks = job(Third::Late, 600);
    [0, 2].into_iter().for_each(|rank| end(&mut ranks[rank], ABORT, None));
    assert_eq!(answer(&ranks), (Cause::Crashed, vec![2]));
}

#[test]
fn a_fault_of_its_own_convicts_a_waiter() {
    let raised = Failure { frames: vec![Frame::default()], ..words() };
    let with = |cause| Some(Failure { cause: Some(cause), ..words() });
    let xid = |class| Some(Fact::Gpu { xid: None, class });
    for (exit, failure, fact, cause) in [
        (Exit::Signal(9), None, None, Cause::Crashed),
        (Exit::Signal(11), None, None, Cause::Crashed),
        (Exit::Code(1), Some(words()), None, Cause::Crashed),
        (ABORT, Some(raised), None, Cause::Crashed),
        (ABORT, with(Cause::CudaError), None, Cause::CudaError),
        (ABORT, with(Cause::OutOfMemory), None, Cause::OutOfMemory),
        (ABORT, None, Some(Fact::HostMemory), Cause::OutOfMemory),
        (ABORT, None, Some(Fact::Error { cause: Cause::Crashed }), Cause::Crashed),
        (ABORT, None, xid(XidClass::Application), Cause::Crashed),
        (ABORT, None, xid(XidClass::NodeFault), Cause::GpuFault),
    ] {
        let mut ranks = job(Third::Late, 600);
        end(&mut ranks[0], exit, failure);
        ranks[0].clues.extend(fact.map(|fact| Clue { fact, ranks: vec![0], ..Clue::default() }));
        assert_eq!(answer(&ranks), (cause, vec![0]), "{:?}", ranks[0]);
    }
}
