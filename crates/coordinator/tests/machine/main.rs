//! A job of two slots with one rank each, on a virtual clock.

mod aborts;
mod defaults;
mod life;
mod membership;
mod model;
mod nodes;
mod recovery;
mod rescue;
mod retries;
mod stalls;
mod versions;

use std::time::Duration;

use rankwarden_coordinator::{
    Backoff, Config, Coordinator, Fate, Loss, NodeInfo, Now, Phase, Placement, Policy,
    QuarantineDecision, Reason, Record, RecoveryMethod, Rule, Timeouts,
};
use rankwarden_protocol::{
    Action, BundleId, BundleKind, Cause, Collective, CommState, Exit, Failure, Frame, GroupTimeout,
    Incident, Lane, Launcher, Leaving, Op, Order, Position, Process, RankEvidence, Report,
    Signature, StopKind, Symptom, Unfinished, Waited,
};

const fn s(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

const ALL_SAVED: BundleId =
    BundleId { kind: BundleKind::Incident, number: u32::MAX, stops_ranks: true };

struct Sim {
    coordinator: Coordinator,
    seconds: u64,
    sequence: u64,
    /// What every agent says it has saved.
    saved: BundleId,
    /// The fatal condition of slot 1's node.
    condition: Option<String>,
}

fn config() -> Config {
    let timeouts = Timeouts { stall: Some(s(20)), busy: Some(s(300)), ..Timeouts::default() };
    Config {
        slots: 2,
        ranks_per_slot: 1,
        policy: Policy { max_restarts: 1, max_free_restarts: 2, ..Policy::default() },
        timeouts,
        preemption_grace: s(30),
        recovery: RecoveryMethod::InPlaceOrReplace,
        ..Config::default()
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
        inactive: quiet,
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
        Self::with(|_| {})
    }

    fn with(change: impl Fn(&mut Config)) -> Self {
        let (now, mut config) = (Now { monotonic: s(0), unix: 0.0 }, config());
        change(&mut config);
        let coordinator = Coordinator::new(config, Record::default(), now);
        let mut sim =
            Self { coordinator, seconds: 0, sequence: 0, saved: ALL_SAVED, condition: None };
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

    fn record(&self) -> &Record {
        self.coordinator.record()
    }

    /// Returns whether the report was taken.
    fn report(&mut self, slot: u32, launcher: Launcher, ranks: Vec<RankEvidence>) -> bool {
        self.send(slot, Report { launcher: Some(launcher), ranks, ..Report::default() })
    }

    fn send(&mut self, slot: u32, mut report: Report) -> bool {
        for rank in &mut report.ranks {
            rank.node = Some(format!("n{slot}"));
        }
        self.sequence += 1;
        (report.sequence, report.saved_bundle) = (self.sequence, self.saved);
        self.coordinator
            .handle_report(slot, Some([10, 0, 0, slot as u8].into()), report, self.now())
            .is_ok()
    }

    fn decide(&mut self) -> Option<Record> {
        let (now, condition) = (self.now(), &self.condition);
        let site = |slot| {
            let condition = condition.clone().filter(|_| slot == 1);
            Some(NodeInfo { node: format!("n{slot}"), condition, other_jobs: None })
        };
        self.coordinator.decide(&site, now)
    }

    fn settle(&mut self) {
        while let Some(record) = self.decide() {
            self.coordinator.commit(record, self.now());
        }
    }

    fn empty(&mut self, slot: u32, attempt: u32) {
        self.report(
            slot,
            Launcher {
                attempt,
                empty: true,
                terminating: false,
                free_port: Some(20_000 + attempt as u16),
                awaits_checkpoint: false,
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
        ranks.into_iter().for_each(|rank| assert!(self.report(rank.rank, launcher, vec![rank])));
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

    fn lose(&mut self, slot: u32, fate: Fate) {
        let loss = Loss {
            evicted_by: None,
            cause: Cause::Preempted,
            detail: "lost".into(),
            node: None,
            fate,
            exit_code: None,
        };
        self.coordinator.set_slot_status([(slot, loss)].into(), Placement::Placed);
        self.settle();
    }

    /// A new coordinator takes over.
    fn hand_over(&mut self) {
        self.coordinator = Coordinator::new(config(), self.record().clone(), self.now());
    }
}
