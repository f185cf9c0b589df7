//! Agents that speak another protocol version, of whose reports only the stable part is known.

use rankwarden_protocol::{Directive, Version};

use super::*;

impl Sim {
    /// One second, in which both slots report these processes in version 1.
    fn old_second(&mut self, processes: [Process; 2]) {
        self.seconds += 1;
        for (rank, process) in (0..).zip(processes) {
            let launcher = Launcher {
                attempt: 1,
                empty: process.exit().is_some(),
                free_port: Some(1),
                ..Launcher::default()
            };
            let ranks = vec![RankEvidence { rank, process, ..RankEvidence::default() }];
            assert!(self.send(
                rank,
                Report {
                    version: Version(1),
                    launcher: Some(launcher),
                    ranks,
                    ..Report::default()
                }
            ));
        }
        self.settle();
    }
}

fn upgraded() -> Sim {
    let mut sim = Sim { saved: BundleId::default(), ..Sim::running() };
    sim.hand_over();
    sim.old_second([Process::Running; 2]);
    sim
}

fn ended(exit: Exit) -> Process {
    exited(0, exit).process
}

#[test]
fn their_ranks_run_on_undisturbed_and_the_job_succeeds_with_them() {
    let mut sim = upgraded();
    for _ in 0..4000 {
        sim.old_second([Process::Running; 2]);
        assert_eq!(sim.coordinator.directive(0), Directive::default());
    }
    assert_eq!((sim.state(), &sim.record().incident), ((Phase::Running, 1), &None));
    assert!(sim.coordinator.incompatible_slots().eq([(0, Version(1)), (1, Version(1))]));
    assert!(!sim.coordinator.needs_new_agent(0));
    sim.old_second([ended(Exit::SUCCESS); 2]);
    assert_eq!(sim.coordinator.directive(0).order, Order::Exit { success: true });
}

#[test]
fn a_failure_blames_nobody_and_the_next_attempt_waits_for_other_agents() {
    let mut sim = upgraded();
    (0..10).for_each(|_| sim.old_second([Process::Running, ended(Exit::Code(1))]));
    let verdict = &sim.incident().verdict;
    assert_eq!(
        (verdict.cause, &verdict.culprit_ranks[..], &verdict.suspect_ranks[..]),
        (Cause::Unknown, &[][..], &[1][..])
    );
    let directive = sim.coordinator.directive(0);
    assert!(matches!(directive.order, Order::Stop { attempt: 1, .. }) && directive.save.is_none());
    sim.old_second([ended(Exit::Signal(15)), ended(Exit::Code(1))]);
    assert_eq!(
        (sim.state(), sim.coordinator.awaited_slots(sim.now())),
        ((Phase::Starting, 2), vec![0, 1])
    );
    assert!(sim.coordinator.needs_new_agent(0));
    sim.all_empty(1);
    assert_eq!(sim.state(), (Phase::Running, 2));
}

#[test]
fn they_can_be_suspended() {
    let mut sim = upgraded();
    sim.coordinator.configure(Config { suspend: true, ..config() });
    sim.old_second([Process::Running; 2]);
    assert!(matches!(sim.coordinator.directive(1).order, Order::Stop { attempt: 1, .. }));
    sim.old_second([ended(Exit::SUCCESS); 2]);
    assert_eq!((sim.state(), &sim.record().incident), ((Phase::Suspended, 1), &None));
}
