//! When a wait is named, and when it is acted on.

use super::*;

#[test]
fn a_wait_is_named_early_and_acted_on_at_the_deadline() {
    let mut sim = Sim::running();
    assert_eq!((sim.stall(4, Some), sim.coordinator.suspicion()), (None, None));
    sim.train(1);
    assert_eq!(sim.stall(60, Some), Some(20));
    let incident = sim.incident();
    assert_eq!(
        (incident.verdict.cause, incident.acted_at - incident.detected_at),
        (Cause::Absent, 15.0)
    );
}

#[test]
fn a_wait_that_ends_is_no_incident_and_lengthens_the_deadline() {
    let mut sim = Sim::running();
    assert_eq!(sim.stall(15, Some), None);
    assert_eq!(sim.coordinator.suspicion().unwrap().culprit_ranks, [1]);
    sim.train(1);
    assert_eq!((sim.coordinator.suspicion(), &sim.coordinator.record().incident), (None, &None));
    assert_eq!(sim.stall(60, Some), Some(45));
}

#[test]
fn the_end_of_a_long_checkpoint_is_no_stall_though_reports_lie_apart() {
    let mut sim = Sim::running();
    assert_eq!(sim.stall(100, |rank| Some(RankEvidence { idle: s(0), ..rank })), None);
    // Rank 1 has joined at last, and its report is seconds ahead of rank 0's.
    let mut joined = rank(1, 101, false, 0);
    joined.comms[0].position = None;
    let waiting = rank(0, 101, true, 100);
    for ranks in [vec![waiting.clone(), joined], vec![waiting, rank(1, 101, false, 0)], vec![]] {
        sim.second(ranks);
        assert_eq!(sim.state(), (Phase::Running, 1));
    }
}

#[test]
fn a_verdict_that_has_only_just_appeared_is_not_acted_on_however_long_the_wait() {
    let mut sim = Sim::running();
    let acted = (1..10).find(|_| {
        sim.second([rank(0, 101, true, 100), rank(1, 101, true, 100)]);
        sim.state().0 != Phase::Running
    });
    assert_eq!((acted, sim.incident().verdict.cause), (Some(6), Cause::Unknown));
}

#[test]
fn a_busy_rank_and_a_silent_agent_get_the_busy_timeout() {
    assert_eq!(
        Sim::running().stall(400, |rank| Some(RankEvidence { idle: s(0), ..rank })),
        Some(300)
    );
    let mut sim = Sim::running();
    sim.train(1);
    assert_eq!(sim.stall(400, |_| None), Some(300));
    assert_eq!(
        (sim.incident().verdict.cause, sim.incident().verdict.culprit_ranks.len()),
        (Cause::Unknown, 0)
    );
}

#[test]
fn silence_of_all_agents_restarts_nothing() {
    let mut sim = Sim::running();
    sim.stall(10, Some);
    (0..4000).for_each(|_| sim.second([]));
    assert_eq!(sim.state(), (Phase::Running, 1));
}

#[test]
fn a_new_coordinator_is_as_patient_as_the_old_one() {
    let mut sim = Sim::running();
    sim.stall(15, Some);
    sim.train(1);
    sim.hand_over();
    assert_eq!(sim.stall(60, Some), Some(45));
}

#[test]
fn a_silent_node_is_blamed_only_once_its_peers_stall() {
    let mut sim = Sim::running();
    sim.lose(1, Fate::Unreachable { evicted: true });
    (0..4000).for_each(|step| sim.second([rank(0, 100 + step, false, 0)]));
    assert_eq!((sim.state(), sim.coordinator.suspicion()), ((Phase::Running, 1), None));
    assert_eq!(sim.stall(60, |_| None), Some(20));
    let Incident { verdict, .. } = sim.incident();
    assert_eq!((verdict.cause, &verdict.culprit_ranks[..]), (Cause::Preempted, &[1][..]));
    sim.empty(0, 1);
    assert_eq!((sim.state(), sim.record().history.restarts), ((Phase::Starting, 2), 0));
}

#[test]
fn a_silent_node_without_peers_is_blamed_once_the_cluster_gives_it_up() {
    for (evicted, attempt) in [(false, 1), (true, 2)] {
        let mut sim = Sim::with(|config| config.slots = 1);
        sim.lose(0, Fate::Unreachable { evicted });
        (0..600).for_each(|_| sim.second([]));
        assert_eq!(sim.state().1, attempt);
    }
}

#[test]
fn a_long_start_is_not_counted_against_the_rank_that_ends_it_last() {
    let at = |rank, file: &str, function: &str, quiet| {
        let stack =
            vec![Frame { file: file.into(), function: function.into(), ..Frame::default() }];
        RankEvidence {
            rank,
            process: Process::Running,
            quiet: s(quiet),
            stack: Some(stack),
            ..Default::default()
        }
    };
    let mut sim = Sim::running();
    let stopped = (1..=1000).find(|waited| {
        let waiter =
            at(0, "torch/distributed/distributed_c10d.py", "init_process_group", 5000 + waited);
        sim.second([waiter, at(1, "train.py", "load", 5000 + waited)]);
        sim.state().0 != Phase::Running
    });
    assert_eq!((stopped, sim.incident().verdict.cause), (Some(301), Cause::Rendezvous));
}
