//! A named wait stands when the ranks that waited die.

use rankwarden_protocol::Rank;

use super::*;

const ABORT: Exit = Exit::Signal(6);
const TIMEOUT: u64 = 12;

/// Rank 0 has waited for rank 1 until the group's timeout.
fn timed_out(late: impl Fn(u64) -> RankEvidence) -> Sim {
    let mut sim = Sim::with(|config| config.timeouts = Timeouts::default());
    for waited in 1..=TIMEOUT {
        let mut waiter = rank(0, 101, true, waited);
        waiter.comms[0].timeout = Some(GroupTimeout { length: s(TIMEOUT), is_catchable: false });
        waiter.comms[0].position.as_mut().unwrap().started = Some(true);
        sim.second([waiter, late(waited)]);
    }
    assert_eq!(sim.coordinator.suspicion().unwrap().culprit_ranks, [1]);
    sim
}

fn asleep(waited: u64) -> RankEvidence {
    rank(1, 100, false, waited)
}

fn stuck(waited: u64) -> RankEvidence {
    let mut rank = rank(1, 101, true, waited);
    rank.comms[0].position.as_mut().unwrap().started = Some(false);
    rank
}

/// Rank 0 after it has aborted its communicator, which ends what was in flight.
fn given_up(quiet: u64) -> RankEvidence {
    let mut rank = rank(0, 101, false, quiet);
    rank.comms[0].closed = true;
    rank
}

fn dead(rank: RankEvidence, exit: Exit, failure: Option<Failure>) -> RankEvidence {
    RankEvidence { process: Process::Exited { exit, since: s(0) }, failure, ..rank }
}

fn said(symptom: Option<Symptom>, cause: Option<Cause>) -> Option<Failure> {
    Some(Failure { message: "some words".into(), symptom, cause, ..Failure::default() })
}

impl Sim {
    fn verdict_on(&mut self, ranks: [RankEvidence; 2]) -> (Cause, Vec<Rank>) {
        let stopped = (0..10).any(|_| {
            self.second(ranks.clone());
            self.state().0 != Phase::Running
        });
        assert!(stopped);
        (self.incident().verdict.cause, self.incident().verdict.culprit_ranks.clone())
    }
}

#[test]
fn the_late_rank_or_the_stuck_gpu_is_named_however_long_after_giving_up_a_waiter_dies() {
    for (late, cause) in [(asleep as fn(_) -> _, Cause::Absent), (stuck, Cause::GpuStuck)] {
        for (exit, failure) in [
            (ABORT, None),
            (Exit::Code(1), None),
            (ABORT, said(None, None)),
            (ABORT, said(None, Some(Cause::GpuStuck))),
            (ABORT, said(Some(Symptom::Timeout), None)),
        ] {
            for delay in [0, 15, 60] {
                let mut sim = timed_out(late);
                (0..delay).for_each(|after| sim.second([given_up(after), late(TIMEOUT + after)]));
                let ranks = [dead(given_up(0), exit, failure.clone()), late(TIMEOUT + delay)];
                assert_eq!(sim.verdict_on(ranks), (cause, vec![1]), "{exit} {failure:?} {delay}");
                assert_eq!(sim.incident().detected_at, 5.);
            }
        }
    }
}

#[test]
fn a_stuck_gpu_stays_the_cause_if_its_own_rank_times_out_first() {
    for failure in [None, said(Some(Symptom::Timeout), None)] {
        let ranks = [given_up(0), dead(stuck(0), ABORT, failure)];
        assert_eq!(timed_out(stuck).verdict_on(ranks), (Cause::GpuStuck, vec![1]));
    }
}

#[test]
fn a_waiter_with_a_fault_of_its_own_is_named() {
    for (exit, failure, cause) in [
        (Exit::Signal(9), None, Cause::Crashed),
        (Exit::Signal(11), None, Cause::Crashed),
        (Exit::Code(1), said(None, None), Cause::Crashed),
        (ABORT, said(None, Some(Cause::CudaError)), Cause::CudaError),
    ] {
        let ranks = [dead(rank(0, 101, true, TIMEOUT), exit, failure), asleep(TIMEOUT)];
        assert_eq!(timed_out(asleep).verdict_on(ranks), (cause, vec![0]));
    }
}

#[test]
fn a_late_rank_that_aborts_has_crashed() {
    let ranks = [rank(0, 101, true, TIMEOUT), dead(asleep(TIMEOUT), ABORT, None)];
    assert_eq!(timed_out(asleep).verdict_on(ranks), (Cause::Crashed, vec![1]));
}

#[test]
fn a_wait_that_has_ended_explains_a_timeout_and_no_other_death() {
    for (failure, want) in [
        (None, (Cause::Crashed, vec![0])),
        (said(Some(Symptom::LostPeer), None), (Cause::Unknown, vec![])),
        (said(Some(Symptom::Timeout), None), (Cause::Absent, vec![1])),
    ] {
        let mut sim = timed_out(asleep);
        sim.train(2);
        let ranks = [dead(rank(0, 101, true, 0), ABORT, failure), rank(1, 101, true, 0)];
        assert_eq!(sim.verdict_on(ranks), want);
    }
}

#[test]
fn a_late_rank_does_not_explain_a_connection_that_breaks_long_before_the_timeout() {
    let mut sim = Sim::running();
    sim.stall(10, Some);
    let lost = dead(rank(0, 101, true, 10), ABORT, said(Some(Symptom::LostPeer), None));
    assert_eq!(sim.verdict_on([lost, asleep(10)]), (Cause::Unknown, vec![]));
}
