//! Slots whose planned processes start ranks of their own.

use rankwarden_protocol::{DiscoveredRanks, Rank};

use super::*;

fn planned(rank: RankEvidence) -> Report {
    let launcher = Some(Launcher { attempt: 1, ..Launcher::default() });
    Report { launcher, ranks: vec![rank], ..Report::default() }
}

/// A slot's command that has started no rank, and has done nothing for this long.
fn command(slot: u32, quiet: u64) -> Report {
    planned(RankEvidence { comms: vec![], operations: 0, ..rank(slot, 1, false, quiet) })
}

fn discovered(world_size: u32, ranks: impl IntoIterator<Item = RankEvidence>) -> Report {
    let mut ranks: Vec<_> = ranks.into_iter().collect();
    for comm in ranks.iter_mut().flat_map(|rank| &mut rank.comms) {
        comm.size = world_size;
    }
    let discovered = Some(DiscoveredRanks { world_size, ..DiscoveredRanks::default() });
    Report { ranks, discovered, ..command(0, 0) }
}

fn training(world_size: u32, ranks: &[Rank]) -> Report {
    discovered(world_size, ranks.iter().map(|number| rank(*number, 100, false, 0)))
}

/// All but `late` have waited this long.
fn waiting(world_size: u32, ranks: &[Rank], late: Rank, waited: u64) -> Report {
    let of =
        |number: &Rank| rank(*number, 100 + u64::from(*number != late), *number != late, waited);
    discovered(world_size, ranks.iter().map(of))
}

fn killed(rank: Rank) -> RankEvidence {
    exited(rank, Exit::Signal(9))
}

fn may_recover(mut report: Report) -> Report {
    report.discovered.as_mut().unwrap().command_may_recover = true;
    report
}

impl Sim {
    /// Up to `limit` seconds with these reports of the two slots. Returns when the job stopped running.
    fn play(&mut self, limit: u64, reports: impl Fn(u64) -> [Report; 2]) -> Option<u64> {
        (1..=limit).find(|second| {
            self.seconds += 1;
            for (slot, report) in (0..).zip(reports(*second)) {
                assert!(self.send(slot, report));
            }
            self.settle();
            self.state().0 != Phase::Running
        })
    }

    fn blame(&self) -> (Cause, &[Rank], Option<&str>) {
        let verdict = &self.incident().verdict;
        (verdict.cause, &verdict.culprit_ranks, verdict.node.as_deref())
    }
}

#[test]
fn uneven_discovered_ranks_are_diagnosed_together_and_the_next_attempt_is_planned_again() {
    let mut sim = Sim { condition: Some("GpuMemWatch".into()), ..Sim::running() };
    let stall = |waited| [waiting(5, &[0, 2, 3, 4], 1, waited), waiting(5, &[1], 1, waited)];
    let without_stacks = |mut report: Report| {
        report.ranks.iter_mut().for_each(|rank| rank.stack = None);
        report
    };
    sim.play(4, |waited| stall(waited).map(without_stacks));
    assert_eq!((sim.coordinator.world_size(), sim.coordinator.ranks_of(0)), (5, &[0, 2, 3, 4][..]));
    assert_eq!(sim.coordinator.directive(1).wants.stacks, [1]);
    let Order::Run(plan) = sim.coordinator.directive(1).order else { panic!() };
    assert_eq!((plan.ranks(), plan.world_size()), (1..2, 2));
    assert_eq!(sim.play(60, |second| stall(4 + second)), Some(16));
    assert_eq!(sim.blame(), (Cause::Absent, &[1][..], Some("n1")));
    let record = sim.record().clone();
    assert_eq!((&record.blamed_nodes[..], &record.moving[..]), (&["n1".to_owned()][..], &[1][..]));
    sim.all_empty(1);
    assert_eq!(sim.coordinator.world_size(), 5);
    sim.coordinator.commit(record.with_quarantine_decisions(&[], sim.now()), sim.now());
    sim.all_empty(1);
    assert_eq!((sim.state(), sim.coordinator.world_size()), ((Phase::Running, 2), 2));
}

#[test]
fn a_lost_slot_costs_its_discovered_ranks_or_none() {
    for (second, want, summary) in [
        (training(5, &[0, 4]), &[0, 4][..], "The job lost ranks 0,4: lost."),
        (command(1, 0), &[], "The job lost slot 1: lost."),
    ] {
        let mut sim = Sim::running();
        sim.play(1, |_| [training(5, &[1, 2, 3]), second.clone()]);
        sim.lose(1, Fate::Gone);
        assert_eq!((sim.blame().1, &*sim.incident().verdict.summary), (want, summary));
    }
}

#[test]
fn a_slot_that_is_outside_causes_no_stall_and_hides_none() {
    let mut sim = Sim::running();
    let lacking = |waited| [waiting(4, &[0, 1], 2, waited), command(1, waited)];
    assert_eq!(sim.play(4000, lacking), None);
    assert_eq!(sim.coordinator.suspicion(), None);
    for outsider in [command(1, 0), training(2, &[0, 1]), training(9999, &[1])] {
        let mut sim = Sim::running();
        assert_eq!(
            sim.play(60, |waited| [waiting(3, &[0, 1, 2], 1, waited), outsider.clone()]),
            Some(20)
        );
        assert_eq!(
            (sim.blame(), sim.coordinator.world_size()),
            ((Cause::Absent, &[1][..], Some("n0")), 3)
        );
    }
}

#[test]
fn slots_that_each_train_alone_have_no_stalls_and_a_rank_stays_with_its_first_claimer() {
    let mut sim = Sim::running();
    sim.play(1, |_| [command(0, 0), training(2, &[0, 1])]);
    assert_eq!(
        sim.play(4000, |waited| [training(2, &[0, 1]), waiting(2, &[0, 1], 1, waited)]),
        None
    );
    assert_eq!([0, 1].map(|slot| sim.coordinator.ranks_of(slot).len()), [0, 2]);

    let mut sim = Sim::running();
    sim.play(1, |_| [training(4, &[0]), training(4, &[1])]);
    sim.play(1, |_| [training(4, &[0, 1]), training(4, &[1, 2])]);
    assert_eq!((sim.coordinator.ranks_of(0), sim.coordinator.ranks_of(1)), (&[][..], &[1, 2][..]));
}

#[test]
fn a_failure_outside_is_diagnosed_alone_unless_a_member_is_at_fault() {
    let running = |number| rank(number, 100, false, 0);
    for (case, members, outsider, culprit, node) in [
        ("still planned", training(3, &[0, 1, 2]), planned(killed(1)), 1, "n1"),
        ("another size", training(3, &[0, 1, 2]), discovered(2, [killed(0), running(1)]), 0, "n1"),
        ("overlapping", training(2, &[0, 1]), discovered(2, [running(0), killed(1)]), 1, "n1"),
        (
            "a member too",
            discovered(3, [running(0), running(1), killed(2)]),
            planned(killed(1)),
            2,
            "n0",
        ),
    ] {
        let mut sim = Sim::running();
        assert_eq!(sim.play(9, |_| [members.clone(), outsider.clone()]), Some(1), "{case}");
        assert_eq!(sim.blame(), (Cause::Crashed, &[culprit][..], Some(node)), "{case}");
        let evidence = sim.coordinator.evidence(sim.now());
        assert!(evidence.iter().all(|rank| rank.node.as_deref() == Some(node)), "{case}");
    }
}

#[test]
fn the_attempt_finishes_once_every_slot_reports_only_clean_exits() {
    let done = |rank| exited(rank, Exit::SUCCESS);
    let mut sim = Sim::running();
    for unfinished in [command(1, 0), discovered(2, []), may_recover(discovered(3, [done(0)]))] {
        assert_eq!(sim.play(5, |_| [discovered(2, [done(0), done(1)]), unfinished.clone()]), None);
    }
    sim.play(1, |_| [discovered(2, [done(0), done(1)]), planned(done(1))]);
    assert_eq!((sim.state().0, sim.coordinator.world_size()), (Phase::Succeeded, 2));
}

#[test]
fn a_change_of_members_drops_what_was_learnt_about_a_stall() {
    let mut sim = Sim::running();
    sim.play(10, |waited| [waiting(2, &[0], 1, waited), waiting(2, &[1], 1, waited)]);
    assert!(sim.coordinator.suspicion().is_some());
    // The same numbers now mean other processes, so this death is not that of a rank that waited.
    let aborted = RankEvidence {
        failure: Some(Failure { symptom: Some(Symptom::Timeout), ..Failure::default() }),
        ..exited(0, Exit::Signal(6))
    };
    sim.play(20, |_| [training(3, &[1, 2]), discovered(3, [aborted.clone()])]);
    assert_eq!(sim.blame().0, Cause::Unknown);

    let mut sim = Sim::running();
    sim.play(10, |waited| [waiting(3, &[0, 1], 1, waited), waiting(3, &[2], 1, waited)]);
    sim.play(1, |_| [command(0, 0), command(1, 0)]);
    assert_eq!((sim.coordinator.suspicion(), sim.coordinator.world_size()), (None, 2));
}

#[test]
fn no_verdict_is_acted_on_while_the_command_may_recover_but_a_loss_is() {
    let failed = || discovered(2, [killed(0)]);
    let held = || {
        let mut sim = Sim::running();
        assert_eq!(sim.play(200, |_| [may_recover(failed()), training(2, &[1])]), None);
        sim
    };
    let mut recovers = held();
    assert_eq!(recovers.play(30, |_| [training(2, &[0]), training(2, &[1])]), None);
    assert_eq!(recovers.record().incident, None);
    let mut gives_up = held();
    assert_eq!(gives_up.play(9, |_| [failed(), training(2, &[1])]), Some(1));
    assert_eq!(gives_up.blame(), (Cause::Crashed, &[0][..], Some("n0")));
    let mut is_evicted = held();
    is_evicted.lose(1, Fate::Gone);
    assert_eq!(is_evicted.blame().0, Cause::Preempted);
}

#[test]
fn a_report_names_only_its_planned_ranks_or_a_bounded_number_of_discovered_ones() {
    let mut sim = Sim::running();
    let too_many: Vec<_> = (0..129).collect();
    for report in
        [command(1, 0), training(2, &[2]), training(200, &too_many), training(u32::MAX, &[0])]
    {
        assert!(!sim.send(0, report));
    }
    assert!(!sim.send(2, training(2, &[0])), "there is no such slot");
    for (size, want) in [(256, 256), (257, 2)] {
        sim.play(1, |_| [training(size, &[0]), command(1, 0)]);
        assert_eq!(sim.coordinator.world_size(), want);
    }
}
