//! Two pods with two ranks each, their states and the coordinator, on a virtual clock.

use std::sync::Arc;
use std::time::Duration;

use rankwarden_coordinator::{
    Config, Coordinator, Now, Phase, Policy, Reason, Record, RecoveryMethod, Rule, Timeouts,
    Workload,
};
use rankwarden_protocol::{Action, Cause, Incident, Order, Rank};
use rankwarden_transport::Refusal;
use serde_json::{Value, json};

use super::pod_states::PodStates;
use crate::attach::{AttachedPod, ContainerExit};
use crate::nodes::Nodes;
use crate::pod::object;

/// A pod and its agent.
#[derive(Clone)]
struct FakePod {
    pod: AttachedPod,
    attempt: u32,
    /// What it says of its ranks.
    ranks: Vec<Value>,
    vanished: Vec<Rank>,
    pending: Vec<Rank>,
    is_silent: bool,
    version: u32,
}

struct Sim {
    states: PodStates,
    coordinator: Coordinator,
    config: Config,
    pods: Vec<FakePod>,
    seconds: u64,
}

fn fake_pod(name: &str, pending: [Rank; 2]) -> FakePod {
    let metadata =
        json!({"name": name, "uid": name, "labels": {"rankwarden.dev/watch": "enforce"}});
    let spec = json!({"nodeName": name, "containers": [{"name": "a"}], "initContainers": [{"name": "rankwarden-agent"}]});
    let pod = object(json!({"metadata": metadata, "spec": spec, "status": {"phase": "Running"}}));
    let (ranks, vanished) = Default::default();
    let pod = AttachedPod::of(&pod, "gpu").unwrap();
    FakePod {
        pod,
        attempt: 0,
        ranks,
        vanished,
        pending: pending.into(),
        is_silent: false,
        version: 2,
    }
}

/// A rank that has issued this many collectives, and waits in the last if `op` is given.
fn rank(rank: Rank, issued: u64, op: Option<&str>, quiet: u64) -> Value {
    let oldest = |op| json!({"state": "oldest", "seq": issued - 1, "op": op, "count": 1, "data_type": "f32"});
    let position = json!({"lanes": [{"issued": issued}], "unfinished": op.map_or(json!({"state": "nothing"}), oldest)});
    let (comm, quiet) =
        (json!({"id": "w", "size": 4, "local_rank": rank, "position": position}), quiet * 1000);
    json!({"rank": rank, "process": {"state": "running"}, "quiet": quiet, "idle": quiet, "silent": quiet,
        "operations": issued, "comms": [comm], "stack": []})
}

fn exited(rank: Rank, exit: Value, failure: Value) -> Value {
    json!({"rank": rank, "process": {"state": "exited", "exit": exit, "since": 0}, "failure": failure})
}

fn killed(rank: Rank) -> Value {
    exited(rank, json!({"signal": 9}), Value::Null)
}

fn victim(rank: Rank) -> Value {
    exited(rank, json!({"code": 1}), json!({"message": "reset by peer", "symptom": "lost-peer"}))
}

impl Sim {
    fn of(pods: Vec<FakePod>, observe: bool, workload: Workload) -> Self {
        let config = Config {
            policy: Policy { observe, max_restarts: 5, max_free_restarts: 5, ..Policy::default() },
            timeouts: Timeouts { stall: Some(Duration::from_secs(20)), ..Timeouts::default() },
            recovery: RecoveryMethod::ByOwner(workload),
            ..Config::default()
        };
        let now = Now { monotonic: Duration::ZERO, unix: 0.0 };
        let coordinator = Coordinator::new(config.clone(), Record::default(), now);
        let mut sim = Self { states: PodStates::default(), coordinator, config, pods, seconds: 0 };
        sim.pass(20);
        assert_eq!(sim.state(), (Phase::Running, 1));
        sim
    }

    fn running(observe: bool) -> Self {
        Self::of(vec![fake_pod("a", [0, 1]), fake_pod("b", [2, 3])], observe, Workload::Training)
    }

    fn now(&self) -> Now {
        Now { monotonic: Duration::from_secs(self.seconds), unix: self.seconds as f64 }
    }

    fn state(&self) -> (Phase, u32) {
        (self.coordinator.record().phase, self.coordinator.record().attempt)
    }

    fn incident(&self) -> Option<&Incident> {
        self.coordinator.record().incident.as_ref()
    }

    /// The latest incident's number, cause and culprits, and whether it was only observed.
    fn latest_incident(&self) -> Option<(u32, Cause, Vec<Rank>, bool)> {
        self.incident()
            .map(|it| (it.number, it.verdict.cause, it.verdict.culprit_ranks.clone(), it.observed))
    }

    fn report(&mut self, index: usize) -> Result<(), Refusal> {
        let (now, it) = (self.now(), &mut self.pods[index]);
        let empty = it.ranks.iter().all(|rank| rank["process"]["state"] == "exited");
        let has_newcomers = !it.pending.is_empty();
        let discovered = json!({"world_size": 4, "vanished": it.vanished, "pending": has_newcomers.then_some(4), "pending_run": has_newcomers});
        let report = json!({"version": it.version, "launcher": {"attempt": it.attempt, "empty": empty}, "ranks": it.ranks,
            "sequence": self.seconds, "saved_bundle": {"number": 99}, "discovered": discovered});
        let order = self
            .states
            .handle_report(&it.pod.uid, object(report), &mut self.coordinator, now)?
            .order;
        if let Order::Watch { attempt } = order
            && attempt != it.attempt
            && has_newcomers
        {
            it.ranks = it.pending.drain(..).map(|number| rank(number, 100, None, 0)).collect();
            (it.attempt, it.vanished) = (attempt, Vec::new());
        }
        Ok(())
    }

    fn pass(&mut self, seconds: u64) {
        for _ in 0..seconds {
            self.seconds += 1;
            self.pods.iter().for_each(|it| self.states.set(Arc::new(it.pod.clone())));
            for index in 0..self.pods.len() {
                if !self.pods[index].is_silent {
                    self.report(index).unwrap();
                }
            }
            let (now, record) = (self.now(), self.coordinator.record());
            let cutoff = (record.phase == Phase::Stopping).then_some(0.0);
            self.coordinator.configure(self.config.clone());
            self.states.update_coordinator(
                &mut self.coordinator,
                &Nodes::default(),
                cutoff,
                Default::default(),
                now,
            );
            self.coordinator
                .decide(&|_| None, now)
                .into_iter()
                .for_each(|it| self.coordinator.commit(it, now));
        }
    }

    /// All ranks but 0 wait for it in `op`.
    fn stall(&mut self, op: &str, seconds: u64) {
        for waited in 1..=seconds {
            self.pods[0].ranks = vec![rank(0, 100, None, waited), rank(1, 101, Some(op), waited)];
            self.pods[1].ranks = [2, 3].map(|number| rank(number, 101, Some(op), waited)).into();
            self.pass(1);
        }
    }

    fn hand_over(&mut self) {
        let record = self.coordinator.record().clone();
        let config = self.config.clone();
        (self.states, self.coordinator) =
            (PodStates::default(), Coordinator::new(config, record, self.now()));
    }
}

#[test]
fn a_stall_ends_all_old_pods_once_and_their_successors_are_the_next_attempt() {
    let mut sim = Sim::running(false);
    sim.stall("all-reduce", 25);
    assert_eq!(
        (sim.state(), sim.latest_incident()),
        ((Phase::Stopping, 1), Some((1, Cause::Absent, vec![0], false)))
    );
    sim.hand_over();
    sim.pass(1);
    assert!(sim.coordinator.may_end_pods(sim.now()) && sim.states.to_terminate(0.0).len() == 2);
    let new = |name, ranks| FakePod {
        pod: AttachedPod { created: 50.0, ..fake_pod(name, ranks).pod },
        ..fake_pod(name, ranks)
    };
    sim.pods[0].pod.success = Some(false);
    sim.pods.push(new("c", [0, 1]));
    sim.pass(5);
    assert_eq!((sim.state(), sim.states.to_terminate(0.0).len()), ((Phase::Stopping, 1), 1));
    sim.pods[1].pod.success = Some(false);
    sim.pods.push(new("d", [2, 3]));
    sim.pass(30);
    assert_eq!((sim.state(), sim.latest_incident().unwrap().0), ((Phase::Running, 2), 1));
    assert_eq!(
        (
            sim.coordinator.ranks_of(sim.states.slot_of("d").unwrap()),
            sim.coordinator.holds_several_jobs()
        ),
        (&[2, 3][..], false)
    );
}

#[test]
fn an_observed_attempt_lasts_until_its_last_rank_is_gone() {
    let mut sim = Sim::running(true);
    (sim.pods[1].ranks, sim.pods[1].pending) = (vec![killed(2), victim(3)], vec![2, 3]);
    sim.pass(60);
    assert_eq!((sim.state(), sim.pods[1].attempt), ((Phase::Running, 1), 1));
    (sim.pods[0].ranks, sim.pods[0].pending) = (vec![victim(0), victim(1)], vec![0, 1]);
    sim.pass(30);
    assert_eq!(
        (sim.state(), sim.latest_incident()),
        ((Phase::Running, 2), Some((1, Cause::Crashed, vec![2], true)))
    );
}

#[test]
fn ranks_that_started_again_while_no_operator_ran_are_left_alone() {
    let mut sim = Sim::running(false);
    (sim.pods[0].ranks, sim.pods[0].pending) = (vec![victim(0), victim(1)], vec![0, 1]);
    (sim.pods[1].ranks, sim.pods[1].pending) = (vec![killed(2), victim(3)], vec![2, 3]);
    sim.hand_over();
    // The culprit's pod finds the new leader first. The other has been replaced.
    sim.pods[0] = FakePod { is_silent: true, ..fake_pod("c", [0, 1]) };
    sim.pass(3);
    sim.pods[0].is_silent = false;
    sim.pass(20);
    assert_eq!(
        (sim.state(), sim.latest_incident()),
        ((Phase::Running, 2), Some((1, Cause::Crashed, vec![2], true)))
    );
}

#[test]
fn a_job_that_is_not_to_be_restarted_is_left_to_the_owner() {
    let mut sim = Sim::running(false);
    sim.config.policy.rules = vec![Rule { action: Action::Fail, ..Rule::default() }];
    sim.pods[1].ranks[0] = killed(2);
    sim.pass(3);
    sim.pods[1].pod.is_deleted = true;
    sim.pass(30);
    let incident = sim.incident().unwrap();
    assert_eq!(
        (incident.number, incident.verdict.action, incident.observed),
        (1, Action::Fail, true)
    );
    assert!(
        incident.decision.ends_with("The controller that owns the pods decides what happens next."),
        "{}",
        incident.decision
    );
    assert_eq!(sim.coordinator.record().reason, Reason::Observing);
}

#[test]
fn ranks_that_vanish_are_blamed_only_for_an_end_that_no_victim_meets() {
    for (code, out_of_memory, want) in [
        (137, true, Some((1, Cause::OutOfMemory, vec![2, 3], true))),
        (139, false, Some((1, Cause::Crashed, vec![2, 3], true))),
        (134, false, Some((1, Cause::Unknown, vec![], true))),
        (0, false, None),
    ] {
        let mut sim = Sim::running(true);
        (sim.pods[1].ranks, sim.pods[1].vanished) = (vec![], vec![2, 3]);
        sim.pass(2);
        assert_eq!(sim.latest_incident(), None);
        sim.pods[1].pod.last_exit = Some(ContainerExit { id: None, code, out_of_memory });
        sim.pass(4);
        assert_eq!(sim.latest_incident(), want, "{code}");
    }
}

#[test]
fn victims_that_a_watchdog_aborts_unheard_do_not_hide_whom_they_waited_for() {
    let mut sim = Sim::running(true);
    sim.stall("all-reduce", 12);
    let aborted = |rank| exited(rank, json!({"signal": 6}), json!({"cause": "unknown"}));
    sim.pods[1].ranks = vec![aborted(2), aborted(3)];
    sim.pass(3);
    assert_eq!(sim.latest_incident(), Some((1, Cause::Absent, vec![0], true)));
}

#[test]
fn a_deleted_pod_is_a_loss_and_one_that_only_lost_its_label_is_none() {
    let mut sim = Sim::running(false);
    sim.pods.pop();
    sim.states.remove("b");
    sim.pass(300);
    assert_eq!((sim.state(), sim.latest_incident()), ((Phase::Running, 1), None));
    let mut sim = Sim::running(false);
    sim.pods[1].pod.is_deleted = true;
    sim.pass(1);
    assert_eq!(sim.latest_incident(), Some((1, Cause::Preempted, vec![2, 3], false)));
}

#[test]
fn a_server_that_waits_for_requests_is_not_hung() {
    use Workload::{Endless, Serving, Training};
    for (workload, op, is_hung) in [
        (Training, "broadcast", true),
        (Endless, "broadcast", false),
        (Endless, "all-reduce", true),
        (Serving, "all-reduce", false),
    ] {
        let mut sim = Sim::of(vec![fake_pod("a", [0, 1]), fake_pod("b", [2, 3])], false, workload);
        sim.stall(op, 4000);
        assert_eq!(sim.incident().is_some(), is_hung, "{workload:?} {op}");
        assert!(is_hung || sim.coordinator.suspicion().is_none());
    }
    let mut sim = Sim::running(false);
    for quiet in 1..4000 {
        sim.pods
            .iter_mut()
            .zip([0, 2])
            .for_each(|(it, n)| it.ranks = [n, n + 1].map(|n| rank(n, 9, None, quiet)).into());
        sim.pass(1);
    }
    assert_eq!(sim.latest_incident(), None);
}

#[test]
fn pods_of_several_jobs_are_never_judged_together() {
    let pods = || vec![fake_pod("a", [0, 1]), fake_pod("b", [2, 3])];
    let at_once =
        Sim::of([pods(), vec![fake_pod("c", [0, 1])]].concat(), false, Workload::Training);
    let mut later = Sim::running(false);
    later.pods.push(fake_pod("c", [0, 1]));
    for mut sim in [at_once, later] {
        sim.pass(3);
        sim.pods[1].ranks[0] = killed(2);
        sim.pass(30);
        assert_eq!((sim.coordinator.holds_several_jobs(), sim.latest_incident()), (true, None));
    }
}

#[test]
fn agents_that_are_slow_to_find_a_new_leader_are_watched_again() {
    let mut sim = Sim::running(false);
    sim.hand_over();
    sim.pods.iter_mut().for_each(|it| it.is_silent = true);
    sim.pass(120);
    assert_eq!(sim.state(), (Phase::Running, 1));
    sim.pods.iter_mut().for_each(|it| it.is_silent = false);
    sim.stall("all-reduce", 25);
    // Nobody ends the pods, so the restart times out.
    sim.stall("all-reduce", 75);
    assert_eq!((sim.state(), sim.latest_incident().unwrap().0), ((Phase::Stopping, 1), 2));
}

#[test]
fn agents_of_another_version_are_told_nothing_and_their_job_ends_with_its_ranks() {
    let clean = |rank| exited(rank, json!({"code": 0}), Value::Null);
    for (last, want) in [(clean(3), Phase::Succeeded), (killed(3), Phase::Starting)] {
        let mut sim = Sim::running(false);
        sim.hand_over();
        sim.pods.iter_mut().for_each(|it| it.version = 1);
        sim.stall("all-reduce", 4000);
        assert_eq!(sim.state(), (Phase::Running, 1));
        assert_eq!(sim.coordinator.directive(0), Default::default());
        (sim.pods[0].ranks, sim.pods[1].ranks) = (vec![clean(0), clean(1)], vec![clean(2), last]);
        sim.pass(20);
        assert_eq!((sim.state(), sim.latest_incident()), ((want, 1), None));
    }
}

#[test]
fn a_victim_that_its_probe_has_killed_is_not_blamed() {
    let mut sim = Sim::running(true);
    sim.stall("all-reduce", 12);
    (sim.pods[1].ranks, sim.pods[1].vanished) = (vec![], vec![2, 3]);
    sim.pods[1].pod.is_probed = true;
    sim.pods[1].pod.last_exit = Some(ContainerExit { code: 137, ..ContainerExit::default() });
    sim.pass(3);
    assert_eq!(sim.latest_incident(), Some((1, Cause::Absent, vec![0], true)));
}

#[test]
fn a_pod_speaks_only_for_its_own_node_and_only_once() {
    let mut sim = Sim::running(false);
    assert_eq!(sim.report(0), Err(Refusal::Repeated));
    sim.seconds += 1;
    sim.pods[0].ranks[0]["node"] = "b".into();
    assert_eq!(sim.report(0), Err(Refusal::Foreign));
    sim.pods[0].ranks = vec![killed(4)];
    assert_eq!(sim.report(0), Err(Refusal::Foreign));
}

#[test]
fn a_pod_is_heard_again_after_its_node_has_rebooted() {
    let mut sim = Sim::running(true);
    let mut handle_report = |boot: u64, sequence: u64| {
        let report = json!({"version": 2, "launcher": {}, "discovered": {}, "boot": boot, "sequence": sequence});
        let now = sim.now();
        sim.states
            .handle_report(&sim.pods[0].pod.uid, object(report), &mut sim.coordinator, now)
            .is_ok()
    };
    assert_eq!(
        [handle_report(0, 1), handle_report(7, 1), handle_report(7, 1), handle_report(7, 2)],
        [false, true, false, true]
    );
}
