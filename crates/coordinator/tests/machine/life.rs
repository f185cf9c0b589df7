//! A job's life besides its faults: starting, suspension, deadlines and the end.

use super::*;

#[test]
fn a_suspension_leaves_time_for_a_checkpoint_and_is_neither_success_nor_incident() {
    let mut sim = Sim::running();
    sim.coordinator.configure(Config { suspend: true, ..config() });
    sim.second([0, 1].map(|rank| exited(rank, Exit::SUCCESS)));
    assert!(
        matches!(sim.coordinator.directive(0).order, Order::Stop { grace, .. } if grace == s(30))
    );
    sim.all_empty(1);
    assert_eq!(sim.state(), (Phase::Suspended, 1));
    sim.hand_over();
    sim.all_empty(1);
    assert_eq!((sim.state(), &sim.record().incident), ((Phase::Running, 2), &None));
}

#[test]
fn the_active_deadline_does_not_run_in_a_queue() {
    let mut sim = Sim::running();
    let config = Config { active_deadline: Some(s(50)), ..config() };
    sim.coordinator = Coordinator::new(config, Record::default(), sim.now());
    sim.coordinator.set_slot_status(Default::default(), Placement::Queued);
    (0..100).for_each(|_| sim.second([]));
    sim.coordinator.set_slot_status(Default::default(), Placement::Placed);
    sim.all_empty(0);
    sim.train(49);
    assert_eq!(sim.state(), (Phase::Running, 1));
    sim.train(1);
    sim.all_empty(1);
    assert_eq!(
        (sim.record().phase, sim.record().reason),
        (Phase::Failed, Reason::DeadlineExceeded)
    );
}

#[test]
fn only_pods_that_have_a_node_can_be_late_to_the_barrier() {
    let mut sim = Sim::running();
    sim.coordinator = Coordinator::new(config(), Record::default(), sim.now());
    let mut wait = |placement| {
        sim.coordinator.set_slot_status(Default::default(), placement);
        (1..5000).find(|_| {
            sim.seconds += 1;
            sim.empty(0, 0);
            sim.state().1 == 2
        })
    };
    assert_eq!([Placement::Pending, Placement::Placed].map(&mut wait), [None, Some(1800)]);
    assert_eq!(
        (sim.incident().verdict.cause, &sim.record().moving[..]),
        (Cause::Rendezvous, &[1][..])
    );
}

#[test]
fn only_a_slot_with_nothing_to_stop_save_or_start_may_be_kept_waiting() {
    let is_idle = |sim: &Sim| sim.coordinator.leaves_idle(0, &sim.coordinator.directive(0));
    let mut sim = Sim::running();
    assert!(!is_idle(&sim), "it has an attempt to start");
    sim.saved = BundleId::default();
    sim.train(1);
    assert!(sim.coordinator.take_changes() && !is_idle(&sim));
    sim.train(1);
    assert!(!sim.coordinator.take_changes());
    sim.crash();
    assert!(sim.coordinator.take_changes());
    sim.empty(0, 1);
    assert!(!is_idle(&sim), "it has evidence to save");
    sim.saved = ALL_SAVED;
    sim.empty(0, 1);
    assert!(is_idle(&sim));
    sim.empty(1, 1);
    assert_eq!((sim.state(), is_idle(&sim)), ((Phase::Running, 2), false));
}
