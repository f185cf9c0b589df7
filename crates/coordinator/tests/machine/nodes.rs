//! Checks of the nodes, spares and slow nodes, in a job of two slots with one spare.

use rankwarden_coordinator::{CheckOutcome, CheckTrigger, FIRST_SPARE, NodeCheckPolicy};
use rankwarden_protocol::{Measurement, PairTest, Slot, TestReport, TestResult};

use super::*;

const SPARE: Slot = FIRST_SPARE;

fn checked(config: &mut Config) {
    config.policy.max_restarts = 9;
    config.policy.node_check =
        NodeCheckPolicy { is_automatic: true, preflight: false, timeout: s(300) };
}

/// Fails where one of the `bad` slots takes part.
fn failing(bad: &[Slot]) -> impl Fn(PairTest) -> Option<TestResult> {
    |test| {
        Some(match test.id.slots.iter().any(|slot| bad.contains(slot)) {
            true => TestResult::NetworkFailed("it broke".into()),
            false => TestResult::Measured(Measurement::default()),
        })
    }
}

impl Sim {
    /// One second, in which these idle slots report, with the results of the tests that they were given.
    fn idle(&mut self, slots: &[Slot], result: &impl Fn(PairTest) -> Option<TestResult>) {
        self.seconds += 1;
        for slot in slots {
            let test = match self.coordinator.directive(*slot).order {
                Order::Test(test) => Some(TestReport { id: test.id, result: result(test) }),
                _ => None,
            };
            let attempt = self.state().1 - u32::from(self.record().master.is_none());
            let launcher =
                Launcher { attempt, empty: true, free_port: Some(1), ..Default::default() };
            assert!(
                self.send(*slot, Report { launcher: Some(launcher), test, ..Report::default() })
            );
        }
        self.settle();
    }

    /// Goes on until the check that is due has ended, and returns how many seconds that took.
    fn check(&mut self, slots: &[Slot], result: impl Fn(PairTest) -> Option<TestResult>) -> u64 {
        let has_ended = |_: &u64| {
            self.idle(slots, &result);
            self.outcome() != Some(CheckOutcome::Pending)
        };
        (1..400).find(has_ended).unwrap()
    }

    fn outcome(&self) -> Option<CheckOutcome> {
        self.record().node_check.as_ref().map(|check| check.outcome)
    }

    /// Both ranks wait in the same collective, until the job is stopped.
    fn hang(&mut self) {
        let has_stopped = |waited: &u64| {
            self.second([rank(0, 101, true, *waited), rank(1, 101, true, *waited)]);
            self.state().0 != Phase::Running
        };
        (1..2000).find(has_stopped).unwrap();
        assert_eq!(self.incident().verdict.cause, Cause::Unknown);
    }

    fn restart(&mut self) {
        let attempt = self.state().1;
        self.all_empty(attempt);
        assert_eq!(self.state(), (Phase::Running, attempt + 1));
    }

    /// A job that has just been stopped for its second unexplained fault.
    fn after_two_hangs() -> Self {
        let mut sim = Sim::with(checked);
        sim.hang();
        sim.restart();
        sim.hang();
        assert_eq!(sim.outcome(), Some(CheckOutcome::Pending));
        sim
    }
}

#[test]
fn a_second_unexplained_fault_starts_a_check_whose_result_is_part_of_the_incident() {
    let mut sim = Sim::after_two_hangs();
    sim.check(&[SPARE, 0, 1], failing(&[1]));
    assert_eq!(
        (sim.state(), &sim.record().blamed_nodes[..]),
        ((Phase::Stopping, 2), &["n1".into()][..])
    );
    let Incident { verdict, number, .. } = sim.incident();
    assert_eq!(
        (*number, verdict.node.as_deref(), verdict.action),
        (2, Some("n1"), Action::Quarantine)
    );
    assert!(verdict.evidence[0].detail.starts_with("Node n1 failed with"));
    assert_eq!(sim.record().moving, [1]);
}

#[test]
fn a_node_that_is_only_slow_in_a_check_that_nobody_asked_for_is_left_but_not_blamed() {
    let mut sim = Sim::after_two_hangs();
    // That keeps the job at the barrier, as the operator would until the slot has moved.
    let mut config = sim.coordinator.config().clone();
    config.policy.backoff = Backoff { initial: s(60), max: s(60) };
    sim.coordinator.configure(config);
    sim.check(&[SPARE, 0, 1], |test| {
        let all_reduce = Some(if test.id.slots.contains(&1) { 1e6 } else { 1e9 });
        Some(TestResult::Measured(Measurement { all_reduce, ..Measurement::default() }))
    });
    let Record { blamed_nodes, moving, avoided, .. } = sim.record();
    assert_eq!((blamed_nodes.len(), &moving[..], &*avoided[0].node), (0, &[1][..], "n1"));
    assert_eq!(
        (sim.state(), sim.incident().verdict.action),
        ((Phase::Starting, 3), Action::Restart)
    );
}

#[test]
fn faults_with_progress_between_them_crashes_and_a_switch_start_no_check() {
    let mut sim = Sim::with(checked);
    sim.hang();
    sim.restart();
    sim.train(700);
    sim.hang();
    sim.restart();
    sim.crash();
    assert_eq!(sim.outcome(), None);

    let mut sim = Sim::with(|config| config.policy.max_restarts = 9);
    sim.hang();
    sim.restart();
    sim.hang();
    assert_eq!(sim.outcome(), None);
}

#[test]
fn a_spare_that_fails_is_only_avoided_and_hanging_tests_end_within_the_timeout() {
    let mut sim = Sim::after_two_hangs();
    sim.check(&[SPARE, 0, 1], failing(&[SPARE]));
    assert_eq!((sim.record().blamed_nodes.len(), sim.record().avoided.len()), (0, 1));
    assert_eq!((sim.state().1, &sim.incident().verdict.node), (3, &None));

    let mut sim = Sim::after_two_hangs();
    assert!(sim.check(&[SPARE, 0, 1], |_| None) < 300);
    assert_eq!((sim.outcome(), sim.state().1), (Some(CheckOutcome::Fabric), 3));
}

#[test]
fn a_slot_that_falls_silent_in_a_check_is_not_blamed_nor_are_its_partners() {
    let mut sim = Sim::after_two_hangs();
    sim.idle(&[SPARE, 0, 1], &|_| None);
    assert_eq!(sim.state().0, Phase::Checking);
    sim.check(&[SPARE, 0], failing(&[1]));
    assert_eq!(sim.outcome(), Some(CheckOutcome::Inconclusive));
    assert!(sim.record().blamed_nodes.is_empty() && sim.record().avoided.is_empty());
}

#[test]
fn a_new_coordinator_begins_the_check_again_and_a_suspension_ends_it() {
    let mut sim = Sim::after_two_hangs();
    sim.idle(&[SPARE, 0, 1], &|_| None);
    let (config, record) = (sim.coordinator.config().clone(), sim.record().clone());
    sim.coordinator = Coordinator::new(config.clone(), record.clone(), sim.now());
    sim.check(&[SPARE, 0, 1], failing(&[0]));
    assert_eq!(sim.record().blamed_nodes, ["n0"]);

    sim.coordinator = Coordinator::new(Config { suspend: true, ..config }, record, sim.now());
    sim.settle();
    assert_eq!(
        (sim.state().0, sim.outcome()),
        (Phase::Suspended, Some(CheckOutcome::Inconclusive))
    );
}

#[test]
fn a_preflight_check_costs_no_attempt_unless_it_finds_a_bad_node() {
    for (bad, want) in [(&[][..], (Phase::Running, 1)), (&[1], (Phase::Stopping, 1))] {
        let (mut sim, mut config) = (Sim::running(), config());
        config.policy.node_check =
            NodeCheckPolicy { is_automatic: false, preflight: true, timeout: s(300) };
        sim.coordinator = Coordinator::new(config, Record::default(), sim.now());
        sim.check(&[SPARE, 0, 1], failing(bad));
        assert_eq!((sim.state(), sim.record().incident.is_some()), (want, !bad.is_empty()));
    }
}

#[test]
fn an_idle_spare_is_tested_once_and_of_two_that_fail_in_a_row_only_the_first_is_avoided() {
    let mut sim = Sim::with(checked);
    let tests = std::cell::Cell::new(0);
    let serve = |sim: &mut Sim, spare, bad: &[Slot]| {
        for _ in 0..20 {
            sim.idle(&[spare], &|test| (tests.set(tests.get() + 1), failing(bad)(test)).1);
            sim.train(1);
            assert!(matches!(sim.coordinator.directive(0).order, Order::Run(_)));
        }
        sim.coordinator.forget(spare);
    };
    serve(&mut sim, SPARE, &[]);
    assert_eq!((tests.get(), sim.outcome()), (1, None));
    serve(&mut sim, SPARE + 1, &[SPARE + 1]);
    assert_eq!(sim.record().node_check.as_ref().unwrap().trigger, CheckTrigger::IdleSpare);
    serve(&mut sim, SPARE + 2, &[SPARE + 2]);
    let avoided: Vec<_> = sim.record().avoided.iter().map(|it| it.node.clone()).collect();
    assert_eq!((avoided, sim.state()), (vec![format!("n{}", SPARE + 1)], (Phase::Running, 1)));
}

/// Trains with rank 1 late by this share of each second, until the job is stopped.
fn straggle(sim: &mut Sim, percent: u64, spares: &[Slot]) -> Option<u64> {
    let timed = |number, micros| {
        let waited = |seq| Waited {
            op: Op::AllReduce,
            seq,
            micros,
            at: (seq + 1) * 1_000_000,
            ..Default::default()
        };
        let mut rank = rank(number, 100, false, 0);
        rank.comms[0].position.as_mut().unwrap().waited = (0..20).map(waited).collect();
        rank
    };
    (1..300).find(|_| {
        sim.idle(spares, &failing(&[]));
        sim.second([timed(0, percent * 10_000), timed(1, 1000)]);
        sim.state().0 != Phase::Running
    })
}

#[test]
fn a_slow_node_is_left_only_by_its_own_rule_at_a_high_cost_and_with_a_spare() {
    let with = |causes: &[Cause]| {
        let (causes, action) = (causes.to_vec(), Action::Restart);
        let rule = Rule { causes, action, lost_share: 0.2, slow_for: s(60), ..Rule::default() };
        Sim::with(|config| config.policy.rules = vec![rule.clone()])
    };
    assert_eq!(straggle(&mut with(&[]), 50, &[SPARE]), None);
    let mut sim = with(&[Cause::Straggler]);
    assert_eq!(straggle(&mut sim, 15, &[SPARE]), None);
    assert!(sim.coordinator.straggler().is_some());
    sim.train(20);
    assert_eq!(straggle(&mut sim, 50, &[]), None);
    assert_eq!(straggle(&mut sim, 50, &[SPARE]), Some(1));
    assert!(matches!(
        sim.coordinator.directive(0).order,
        Order::Stop { how: StopKind::Planned, .. }
    ));
    assert_eq!((&sim.record().moving[..], sim.record().history.restarts), (&[1][..], 0));
    assert!(sim.record().blamed_nodes.is_empty());
}
