//! A job of two slots with one rank each, on a virtual clock.

use std::time::Duration;

use rankwarden_coordinator::{Config, Coordinator, Loss, Now, Phase, Record, Timeouts};
use rankwarden_protocol::{
    Action, Cause, Collective, CommState, Exit, Incident, Lane, Launcher, Op, Order, Position,
    Process, RankEvidence, Report, Signature, Unfinished,
};

const fn s(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

struct Sim {
    coordinator: Coordinator,
    seconds: u64,
}

fn config() -> Config {
    let timeouts = Timeouts { stall: Some(s(20)), busy: Some(s(300)) };
    Config {
        slots: 2,
        ranks_per_slot: 1,
        max_restarts: 1,
        timeouts,
        preemption_grace: s(30),
        replaces_slots: true,
    }
}

fn rank(rank: u32, issued: u64, waiting: bool, quiet: u64) -> RankEvidence {
    let oldest =
        Unfinished::Oldest(Collective { seq: issued - 1, signature: Signature::default() });
    let position = Position {
        lanes: vec![Lane { issued, ..Lane::default() }],
        unfinished: if waiting { oldest } else { Unfinished::Nothing },
        ..Position::default()
    };
    let comms = vec![CommState {
        id: "w".into(),
        size: 2,
        local_rank: rank,
        position: Some(position),
        ..Default::default()
    }];
    let (quiet, stack) = (s(quiet), Some(vec![]));
    RankEvidence {
        rank,
        process: Process::Running,
        quiet,
        idle: quiet,
        silent: quiet,
        operations: issued,
        comms,
        stack,
        ..Default::default()
    }
}

fn exited(rank: u32, exit: Exit) -> RankEvidence {
    RankEvidence { rank, process: Process::Exited { exit, since: s(0) }, ..Default::default() }
}

impl Sim {
    fn running() -> Self {
        let now = Now { monotonic: s(0), unix: 0.0 };
        let mut sim =
            Self { coordinator: Coordinator::new(config(), Record::default(), now), seconds: 0 };
        sim.all_empty(0);
        assert_eq!(sim.state(), (Phase::Running, 1));
        sim
    }

    fn now(&self) -> Now {
        Now { monotonic: s(self.seconds), unix: self.seconds as f64 }
    }

    fn state(&self) -> (Phase, u32) {
        (self.coordinator.record().phase, self.coordinator.record().attempt)
    }

    fn incident(&self) -> &Incident {
        self.coordinator.record().incident.as_ref().unwrap()
    }

    fn hear(&mut self, slot: u32, launcher: Launcher, ranks: Vec<RankEvidence>) {
        let report = Report { version: 1, launcher: Some(launcher), ranks };
        self.coordinator.hear(slot, [10, 0, 0, slot as u8].into(), report, self.now());
    }

    fn settle(&mut self) {
        while let Some(record) = self.coordinator.decide(self.now()) {
            self.coordinator.commit(record, self.now());
        }
    }

    fn empty(&mut self, slot: u32, attempt: u32) {
        self.hear(
            slot,
            Launcher {
                attempt,
                empty: true,
                terminating: false,
                free_port: Some(20_000 + attempt as u16),
            },
            vec![],
        );
        self.settle();
    }

    fn all_empty(&mut self, attempt: u32) {
        (0..2).for_each(|slot| self.empty(slot, attempt));
    }

    /// One second, in which these ranks report.
    fn second(&mut self, ranks: impl IntoIterator<Item = RankEvidence>) {
        self.seconds += 1;
        let launcher = Launcher { attempt: self.state().1, ..Launcher::default() };
        ranks.into_iter().for_each(|rank| self.hear(rank.rank, launcher, vec![rank]));
        self.settle();
    }

    fn train(&mut self, seconds: u64) {
        (0..seconds).for_each(|_| self.second([rank(0, 100, false, 0), rank(1, 100, false, 0)]));
    }

    /// Rank 0 waits for rank 1 for up to `limit` seconds. Returns when the job was stopped.
    fn stall(
        &mut self,
        limit: u64,
        change: impl Fn(RankEvidence) -> Option<RankEvidence>,
    ) -> Option<u64> {
        (1..=limit).find(|waited| {
            self.second(
                [rank(0, 101, true, *waited)]
                    .into_iter()
                    .chain(change(rank(1, 100, false, *waited))),
            );
            self.state().0 != Phase::Running
        })
    }

    fn crash(&mut self) {
        self.second([exited(1, Exit::Signal(9))]);
    }

    fn lose(&mut self, slot: u32, gone: bool) {
        self.coordinator.set_lost(
            [(slot, Loss { cause: Cause::Preempted, detail: "deleted".into(), node: None, gone })]
                .into(),
        );
        self.settle();
    }
}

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
    sim.hear(1, Launcher { attempt: 1, ..Launcher::default() }, vec![exited(1, Exit::Signal(9))]);
    sim.hear(0, Launcher { attempt: 2, ..Launcher::default() }, vec![exited(1, Exit::Signal(9))]);
    sim.settle();
    assert_eq!(sim.state(), (Phase::Running, 2));
}

#[test]
fn a_decision_has_no_effect_until_it_is_stored_and_then_any_coordinator_finishes_it() {
    let mut sim = Sim::running();
    sim.hear(1, Launcher { attempt: 1, ..Launcher::default() }, vec![exited(1, Exit::Signal(9))]);
    let stored = sim.coordinator.decide(sim.now()).unwrap();
    assert!(matches!(sim.coordinator.directive(0).order, Order::Run(_)));
    sim.coordinator = Coordinator::new(config(), stored, sim.now());
    sim.all_empty(1);
    assert_eq!((sim.state(), sim.coordinator.record().restarts_used), ((Phase::Running, 2), 1));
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
    sim.hear(
        0,
        Launcher { attempt: 1, terminating: true, ..Launcher::default() },
        vec![exited(0, Exit::SUCCESS)],
    );
    sim.second([exited(1, Exit::SUCCESS)]);
    sim.lose(0, false);
    assert_eq!(
        (sim.incident().verdict.cause, sim.coordinator.record().restarts_used),
        (Cause::Preempted, 0)
    );
    assert!(
        matches!(sim.coordinator.directive(1).order, Order::Stop { grace, .. } if grace == s(30))
    );
    sim.lose(0, true);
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
    assert!(sim.coordinator.overdue_slots(sim.now()).is_empty());
    (0..70).for_each(|_| sim.second([]));
    assert_eq!(
        (sim.state(), sim.coordinator.overdue_slots(sim.now())),
        ((Phase::Stopping, 1), vec![0])
    );
    sim.lose(0, false);
    assert_eq!(sim.state(), (Phase::Starting, 2));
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
fn a_sigterm_that_no_eviction_explains_costs_a_restart() {
    let mut sim = Sim::running();
    sim.hear(0, Launcher { attempt: 1, terminating: true, ..Launcher::default() }, vec![]);
    (0..3).for_each(|_| sim.second([]));
    assert_eq!(
        (sim.incident().verdict.cause, sim.coordinator.record().restarts_used),
        (Cause::Preempted, 1)
    );
}

#[test]
fn a_launcher_that_is_ended_at_the_barrier_does_not_hold_it_for_ever() {
    let mut sim = Sim::running();
    sim.coordinator = Coordinator::new(config(), Record::default(), sim.now());
    sim.hear(0, Launcher { empty: true, terminating: true, ..Launcher::default() }, vec![]);
    let died = Loss { cause: Cause::Crashed, detail: "code 143".into(), node: None, gone: true };
    sim.coordinator.set_lost([(0, died)].into());
    for _ in 0..2 {
        let record = sim.coordinator.decide(sim.now()).unwrap();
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
                Signature { op: Op::AllReduce, count: number.into(), ..Signature::default() };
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
