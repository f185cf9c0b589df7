//! What is done about a fault.

use rankwarden_coordinator::Evictor;

use super::*;

#[test]
fn no_attempt_starts_until_every_slot_has_stopped_the_last() {
    let mut sim = Sim::running();
    let first = sim.coordinator.record().master;
    sim.crash();
    sim.empty(1, 1);
    assert!(matches!(sim.coordinator.directive(1).order, Order::Stop { attempt: 1, .. }));
    sim.empty(0, 1);
    let Order::Run(plan) = sim.coordinator.directive(1).order else { panic!("{:?}", sim.state()) };
    assert_eq!((plan.attempt, plan.slot), (2, 1));
    assert_ne!(Some(plan.master), first);
}

#[test]
fn reports_of_an_old_attempt_or_about_another_slot_change_nothing() {
    let mut sim = Sim::running();
    sim.crash();
    sim.all_empty(1);
    sim.train(1);
    for (slot, attempt) in [(1, 1), (0, 2)] {
        let launcher = Launcher { attempt, ..Launcher::default() };
        assert!(!sim.report(slot, launcher, vec![exited(1, Exit::Signal(9))]));
    }
    sim.settle();
    assert_eq!(sim.state(), (Phase::Running, 2));
}

#[test]
fn a_decision_has_no_effect_until_it_is_stored_and_then_any_coordinator_finishes_it() {
    let mut sim = Sim::running();
    sim.report(1, Launcher { attempt: 1, ..Launcher::default() }, vec![exited(1, Exit::Signal(9))]);
    let stored = sim.decide().unwrap();
    assert!(matches!(sim.coordinator.directive(0).order, Order::Run(_)));
    sim.coordinator = Coordinator::new(config(), stored, sim.now());
    sim.all_empty(1);
    assert_eq!((sim.state(), sim.record().history.restarts), ((Phase::Running, 2), 1));
}

#[test]
fn a_new_coordinator_that_hears_only_a_victim_waits_for_the_culprit_but_not_for_ever() {
    let failure = Some(Failure { symptom: Some(Symptom::LostPeer), ..Failure::default() });
    let victim = RankEvidence { failure, ..exited(0, Exit::Code(1)) };
    for (case, is_new, culprit_at, want) in [
        ("the culprit's agent is late", true, 20, (20, Cause::Crashed)),
        ("it never comes", true, u64::MAX, (30, Cause::Unknown)),
        ("it was heard before", false, u64::MAX, (6, Cause::Unknown)),
    ] {
        let mut sim = Sim::running();
        if is_new {
            sim.hand_over();
        }
        let stopped = (1..60).find(|second| {
            let culprit = (*second >= culprit_at).then(|| exited(1, Exit::Signal(9)));
            sim.second([victim.clone()].into_iter().chain(culprit));
            sim.state().0 != Phase::Running
        });
        assert_eq!((stopped.unwrap(), sim.incident().verdict.cause), want, "{case}");
    }
}

#[test]
fn the_budget_runs_out_unless_progress_earns_it_back() {
    for (progress, action) in [(300, Action::Fail), (610, Action::Restart)] {
        let mut sim = Sim::running();
        sim.crash();
        sim.all_empty(1);
        sim.train(progress);
        sim.crash();
        assert_eq!(sim.incident().verdict.action, action);
        sim.all_empty(2);
        assert_eq!(sim.state().0 == Phase::Failed, action == Action::Fail);
    }
}

#[test]
fn a_preemption_is_free_and_its_exit_0_is_no_success() {
    let mut sim = Sim::running();
    sim.report(
        0,
        Launcher { attempt: 1, terminating: true, ..Launcher::default() },
        vec![exited(0, Exit::SUCCESS)],
    );
    sim.second([exited(1, Exit::SUCCESS)]);
    sim.lose(0, Fate::Leaving);
    assert_eq!(
        (sim.incident().verdict.cause, sim.record().history.restarts),
        (Cause::Preempted, 0)
    );
    assert!(
        matches!(sim.coordinator.directive(1).order, Order::Stop { grace, .. } if grace == s(30))
    );
    sim.lose(0, Fate::Gone);
    sim.empty(1, 1);
    assert_eq!(
        (sim.state(), sim.coordinator.awaited_slots(sim.now())),
        ((Phase::Starting, 2), vec![0])
    );
}

#[test]
fn a_slot_that_cannot_confirm_its_stop_is_given_up() {
    let mut sim = Sim::running();
    sim.crash();
    sim.empty(1, 1);
    // Of a pause of the coordinator's own, only 4 s count.
    sim.seconds += 500;
    (0..87).for_each(|_| sim.second([]));
    assert_eq!(sim.state(), (Phase::Stopping, 1));
    sim.second([]);
    assert_eq!((sim.state(), &sim.record().moving[..]), ((Phase::Starting, 2), &[0][..]));
    assert!(sim.incident().decision.contains("slot 0, which did not confirm within 1m 30s"));
}

#[test]
fn the_job_succeeds_when_the_last_rank_exits_with_0() {
    let mut sim = Sim::running();
    sim.second([exited(0, Exit::SUCCESS)]);
    (0..10).for_each(|_| sim.second([rank(1, 100, false, 0)]));
    assert_eq!(sim.state(), (Phase::Running, 1));
    sim.second([exited(1, Exit::SUCCESS)]);
    assert_eq!(sim.coordinator.directive(0).order, Order::Exit { success: true });
}

#[test]
fn a_restart_after_an_eviction_has_a_condition_only_if_it_is_in_doubt() {
    use RecoveryMethod::{InPlaceOrLeaveOut, InPlaceOrReplace};
    for (recovery, evicted_by, want) in [
        (InPlaceOrReplace, Some(Evictor::Kubernetes), "Restarting all ranks (free restart"),
        (InPlaceOrReplace, None, "Restarting all ranks (free restart"),
        (InPlaceOrReplace, Some(Evictor::Kueue), "Stopping all ranks. If Kueue admits the job"),
        (InPlaceOrLeaveOut, None, "Stopping all ranks. If enough nodes are available"),
    ] {
        let mut sim = Sim::with(|config| config.recovery = recovery);
        let loss = Loss {
            evicted_by,
            cause: Cause::Preempted,
            detail: "lost".into(),
            node: None,
            fate: Fate::Gone,
            exit_code: None,
        };
        sim.coordinator.set_slot_status([(1, loss)].into(), Placement::Placed);
        (0..3).for_each(|_| sim.second([]));
        let decision = &sim.incident().decision;
        assert!(decision.starts_with(want), "{decision}");
    }
}

#[test]
fn a_sigterm_that_no_eviction_explains_costs_a_restart() {
    let mut sim = Sim::running();
    sim.report(0, Launcher { attempt: 1, terminating: true, ..Launcher::default() }, vec![]);
    (0..3).for_each(|_| sim.second([]));
    assert_eq!(
        (sim.incident().verdict.cause, sim.record().history.restarts),
        (Cause::Preempted, 1)
    );
}

#[test]
fn a_launcher_that_is_ended_at_the_barrier_does_not_hold_it_for_ever() {
    let mut sim = Sim::running();
    sim.coordinator = Coordinator::new(config(), Record::default(), sim.now());
    sim.report(0, Launcher { empty: true, terminating: true, ..Launcher::default() }, vec![]);
    let died = Loss {
        evicted_by: None,
        cause: Cause::Crashed,
        detail: "code 143".into(),
        node: None,
        fate: Fate::Gone,
        exit_code: None,
    };
    sim.coordinator.set_slot_status([(0, died)].into(), Placement::Placed);
    while sim.state().1 == 1 {
        let record = sim.decide().unwrap();
        sim.coordinator.commit(record, sim.now());
    }
    assert_eq!((sim.state(), sim.incident().verdict.cause), ((Phase::Starting, 2), Cause::Crashed));
}

#[test]
fn a_mismatch_fails_the_job_unless_it_comes_after_sustained_progress() {
    for (progress, action) in [(5, Action::Fail), (610, Action::Restart)] {
        let mut sim = Sim::running();
        sim.train(progress);
        sim.second([0, 1].map(|number| {
            let mut rank = rank(number, 100, false, 0);
            let signature =
                Signature { op: Op::AllReduce, count: 8 << number, ..Signature::default() };
            rank.comms[0].position.as_mut().unwrap().history =
                Some(vec![Collective { seq: 99, signature }]);
            rank
        }));
        assert_eq!(
            (sim.incident().verdict.cause, sim.incident().verdict.action),
            (Cause::Mismatch, action)
        );
    }
}

fn raised(message: &str, cause: Option<Cause>) -> RankEvidence {
    let frames = vec![Frame { file: "train.py".into(), line: 7, ..Frame::default() }];
    let failure = Some(Failure { message: message.into(), cause, frames, ..Failure::default() });
    RankEvidence { failure, ..exited(1, Exit::Code(1)) }
}

impl Sim {
    fn raise(&mut self, message: &str, cause: Option<Cause>) {
        (0..2).for_each(|_| self.second([raised(message, cause)]));
    }
}

#[test]
fn progress_counts_though_the_coordinator_has_changed_since() {
    let mut sim = Sim::running();
    sim.crash();
    sim.all_empty(1);
    sim.train(610);
    sim.hand_over();
    sim.crash();
    assert_eq!(sim.incident().verdict.action, Action::Restart);
}

#[test]
fn the_same_error_at_the_same_place_fails_and_another_on_the_same_node_moves_the_slot() {
    for (second, reason, moving) in
        [("a", Reason::RepeatedError, &[][..]), ("b", Reason::Restarting, &[1])]
    {
        let mut sim = Sim::with(|config| config.policy.max_restarts = 9);
        sim.raise("a", None);
        assert!(sim.record().moving.is_empty());
        sim.all_empty(1);
        sim.raise(second, None);
        let record = sim.record();
        assert_eq!(
            (record.reason, &record.moving[..], record.blamed_nodes.len()),
            (reason, moving, 0)
        );
        assert!(
            record
                .avoided
                .iter()
                .map(|it| (&*it.node, it.is_required))
                .eq(moving.iter().map(|_| ("n1", false)))
        );
    }
}

#[test]
fn no_slot_moves_before_there_is_a_ruling_on_its_node() {
    for (quarantine_decision, avoided) in
        [(QuarantineDecision::Quarantined, 0), (QuarantineDecision::Declined("the cap".into()), 1)]
    {
        let mut sim = Sim::running();
        sim.raise("ECC", Some(Cause::GpuFault));
        sim.all_empty(1);
        let record = sim.record().clone();
        assert_eq!(
            (sim.state(), &record.blamed_nodes[..]),
            ((Phase::Stopping, 1), &["n1".to_owned()][..])
        );
        sim.coordinator.commit(
            record.with_quarantine_decisions(&[("n1".into(), quarantine_decision)], sim.now()),
            sim.now(),
        );
        let next = sim.decide().unwrap();
        assert_eq!(
            (next.phase, next.moving, next.avoided.len()),
            (Phase::Starting, vec![1], avoided)
        );
        assert_eq!((next.history.restarts, next.history.free_restarts), (0, 1));
    }
}

#[test]
fn a_fatal_condition_stops_no_healthy_job_but_explains_a_crash() {
    let mut sim = Sim { condition: Some("GpuMemWatch is true".into()), ..Sim::running() };
    sim.train(100);
    assert_eq!(sim.record().incident, None);
    sim.crash();
    let verdict = &sim.incident().verdict;
    assert_eq!(
        (verdict.action, &*verdict.evidence.last().unwrap().source),
        (Action::Quarantine, "node n1")
    );
}

#[test]
fn restarts_back_off_and_even_free_ones_come_to_an_end() {
    let backoff = Backoff { initial: s(10), max: s(60) };
    let mut sim = Sim::with(|config| config.policy.backoff = backoff);
    let waits = [1, 2, 3].map(|attempt| {
        sim.lose(0, Fate::Gone);
        sim.empty(1, attempt);
        sim.coordinator.set_slot_status(Default::default(), Placement::Placed);
        (0..100).find(|_| {
            sim.all_empty(attempt);
            sim.seconds += 1;
            sim.state().0 == Phase::Running
        })
    });
    assert_eq!(
        (waits, sim.record().reason),
        ([Some(0), Some(10), None], Reason::ReachedMaxFreeRestarts)
    );
}

#[test]
fn a_pod_that_dies_as_it_starts_backs_off_too() {
    let mut sim = Sim::with(|config| {
        config.policy.backoff = Backoff { initial: s(10), max: s(60) };
        config.policy.max_restarts = 9;
    });
    let loss = Loss {
        cause: Cause::Crashed,
        detail: "its launcher ended".into(),
        node: None,
        fate: Fate::Gone,
        exit_code: Some(1),
        evicted_by: None,
    };
    sim.coordinator.set_slot_status([(0, loss)].into(), Placement::Placed);
    let mut last_seen = std::collections::BTreeMap::new();
    for second in 0..40 {
        sim.empty(1, sim.record().attempt);
        last_seen.insert(sim.incident().number, second);
        sim.seconds += 1;
    }
    assert_eq!(Vec::from_iter(last_seen), [(2, 9), (3, 29), (4, 39)]);
}

#[test]
fn a_hold_leaves_the_ranks_alone_for_its_time_and_stays_one_incident() {
    let hold = Rule { action: Action::Hold, hold_for: s(100), ..Rule::default() };
    let mut sim = Sim {
        saved: BundleId::default(),
        ..Sim::with(|config| config.policy.rules = vec![hold.clone()])
    };
    assert_eq!(sim.stall(119, Some), None);
    let directive = sim.coordinator.directive(1);
    let (held, save) = (sim.incident().clone(), directive.save.unwrap());
    assert!(matches!(directive.order, Order::Run(_)) && !save.incident.stops_ranks());
    sim.second([rank(0, 101, true, 120), rank(1, 100, false, 120)]);
    let acted = sim.incident();
    assert_eq!(
        (acted.verdict.action, acted.number, acted.detected_at),
        (Action::Restart, 1, held.detected_at)
    );
    assert!(BundleId::of(acted) > BundleId::of(&held));
}

#[test]
fn an_observed_job_is_never_stopped_and_ends_with_its_ranks() {
    let mut sim = Sim::with(|config| config.policy.observe = true);
    assert_eq!(sim.stall(400, Some), None);
    assert_eq!(
        sim.incident().decision,
        "Only observing, so no action is taken. The decision would be: Restarting all ranks \
         (restart 1 of 1)."
    );
    sim.train(1);
    assert_eq!(sim.record().reason, Reason::Recovered);
    sim.crash();
    assert_eq!((sim.state(), sim.incident().number), ((Phase::Running, 1), 2));
    sim.second([exited(0, Exit::Code(1))]);
    assert_eq!(
        (sim.record().reason, sim.incident().number, sim.record().history.restarts),
        (Reason::RanksFailed, 2, 0)
    );
}

#[test]
fn a_slot_whose_ranks_are_gone_is_not_left_before_it_has_saved_its_evidence() {
    let mut sim = Sim { saved: BundleId::default(), ..Sim::running() };
    sim.crash();
    sim.all_empty(1);
    let save = sim.coordinator.directive(1).save.unwrap();
    assert_eq!((sim.state(), save.upload), ((Phase::Stopping, 1), true));
    sim.saved = BundleId::of(&save.incident);
    sim.all_empty(1);
    assert_eq!((sim.state(), sim.coordinator.directive(1).save), ((Phase::Running, 2), None));
}

#[test]
fn a_report_from_before_the_last_attempt_does_not_give_the_next_its_port() {
    let mut sim = Sim::running();
    let first = sim.record().master;
    sim.crash();
    sim.empty(1, 1);
    sim.lose(0, Fate::Gone);
    sim.hand_over();
    sim.empty(1, 1);
    sim.empty(0, 0);
    assert_eq!(sim.state(), (Phase::Starting, 2));
    sim.empty(0, 1);
    assert_eq!((sim.state(), sim.record().master == first), ((Phase::Running, 2), false));
}
