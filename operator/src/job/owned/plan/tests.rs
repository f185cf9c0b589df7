use k8s_openapi::api::core::v1::Taint;
use kube::ResourceExt;
use rankwarden_coordinator::{Avoided, Fate, Record};
use serde_json::{Value, json};

use super::*;
use crate::api::NcclJob;
use crate::job::owned::assignments::SlotAssignments;
use crate::kueue::{KueueGroup, WorkloadCache};
use crate::nodes::{NodeView, Nodes, QUARANTINED};
use crate::pod::{Obstacle, object};

const NOW: f64 = 1000.0;

/// A node's name begins with its rack. The node `down` is down, and `out` is quarantined.
struct World {
    job: NcclJob,
    record: Record,
    assignments: SlotAssignments,
    nodes: Nodes,
    workloads: WorkloadCache,
}

fn pod(slot: Slot, node: &str) -> PodView {
    let (name, node) = (format!("job-{slot}"), Some(node.to_owned()).filter(|it| !it.is_empty()));
    let pending = node.is_none().then(Obstacle::default);
    PodView {
        uid: name.clone(),
        name,
        slot: Some(slot),
        attempt: 1,
        node,
        pending,
        ..PodView::default()
    }
}

fn spare(number: u32, node: &str) -> PodView {
    let name = format!("job-s{number}");
    PodView { uid: name.clone(), name, slot: None, ..pod(0, node) }
}

fn deleted(pod: PodView) -> PodView {
    PodView { gone_by: Some(NOW + 30.0), ..pod }
}

fn ended(pod: PodView) -> PodView {
    PodView { ended: Some(Default::default()), is_over: true, ..pod }
}

fn world<const N: usize>(mut spec: Value, phase: Phase, attempt: u32, pods: [PodView; N]) -> World {
    spec["template"] = json!({});
    let job = object(json!({"metadata": {"name": "job"}, "spec": spec}));
    let (mut assignments, mut nodes) = (SlotAssignments::default(), Nodes::default());
    for name in pods.iter().filter_map(|pod| pod.node.clone()) {
        let taint = (name == "out").then(|| Taint { key: QUARANTINED.into(), ..Taint::default() });
        let (labels, taints) =
            ([("rack".into(), name[..1].into())].into(), taint.into_iter().collect());
        let node = NodeView {
            name: name.clone(),
            is_down: name == "down",
            labels,
            taints,
            ..NodeView::default()
        };
        nodes.by_name.insert(name, node.into());
    }
    pods.into_iter().for_each(|pod| assignments.insert(pod));
    World {
        job,
        record: Record { phase, attempt, ..Record::default() },
        assignments,
        nodes,
        workloads: WorkloadCache::default(),
    }
}

impl World {
    fn snapshot(&self) -> JobSnapshot<'_> {
        JobSnapshot {
            job: &self.job,
            record: &self.record,
            assignments: &self.assignments,
            nodes: &self.nodes,
            workloads: &self.workloads,
            outdated: Default::default(),
            now: NOW,
        }
    }

    fn plan(&self) -> String {
        let Changes { create, promote, end, delete, .. } = self.snapshot().changes();
        let words = create.iter().map(|role| format!("{role:?}"));
        let words =
            words.chain(promote.iter().map(|(pod, slot, _)| format!("{}>{slot}", pod.name)));
        let words = words.chain(end.iter().map(|pod| format!("end:{}", pod.name)));
        words.chain(delete.iter().map(|pod| format!("-{}", pod.name))).collect::<Vec<_>>().join(" ")
    }
}

#[test]
fn a_lost_pod_is_replaced_only_at_the_barrier_and_under_one_name() {
    let two = |phase, attempt, second| {
        world(json!({"replicas": 2}), phase, attempt, [pod(0, "a"), second])
    };
    for (second, cause, plan) in [
        (deleted(pod(1, "b")), Some(Cause::Preempted), "Slot(1, 1)"),
        (spare(0, ""), Some(Cause::Preempted), "Slot(1, 1)"),
        (ended(pod(1, "b")), Some(Cause::Crashed), "Slot(1, 1) -job-1"),
        (pod(1, "down"), Some(Cause::Preempted), "Slot(1, 1) -job-1"),
        (pod(1, "out"), None, "Slot(1, 1) -job-1"),
        (pod(1, "b"), None, ""),
    ] {
        let running = two(Phase::Running, 1, second.clone());
        assert_eq!(running.snapshot().losses().get(&1).map(|loss| loss.cause), cause);
        assert_eq!(running.snapshot().changes().create, []);
        assert_eq!(two(Phase::Starting, 2, second).plan(), plan);
    }
    assert_eq!(two(Phase::Starting, 1, ended(pod(1, "b"))).plan(), "", "that is a crash first");
    let silent = two(Phase::Running, 1, deleted(pod(1, "down")));
    assert_eq!(silent.snapshot().losses()[&1].fate, Fate::Unreachable { evicted: true });
}

#[test]
fn a_slot_is_moved_once_even_if_it_lands_on_the_same_bad_node() {
    let mut world =
        world(json!({"replicas": 1}), Phase::Starting, 2, [pod(0, "a"), spare(0, "out")]);
    world.record.moving = vec![0];
    assert_eq!(world.plan(), "Slot(0, 1) -job-s0 -job-0");
    world.assignments.remove("job-s0");
    world.assignments.insert(PodView {
        uid: "new".into(),
        generation: 1,
        attempt: 2,
        created: NOW,
        ..pod(0, "out")
    });
    assert_eq!(world.plan(), "-job-0");
}

#[test]
fn spares_come_after_the_slots_take_over_and_are_replaced() {
    let spec = || json!({"replicas": 2, "spares": 1});
    let starting = |attempt, pods: [_; 3]| world(spec(), Phase::Starting, attempt, pods).plan();
    assert_eq!(world(spec(), Phase::Starting, 1, []).plan(), "Slot(0, 0) Slot(1, 0)");
    assert_eq!(world(spec(), Phase::Starting, 1, [pod(0, "a"), pod(1, "")]).plan(), "");
    assert_eq!(world(spec(), Phase::Running, 1, [pod(0, "a"), pod(1, "b")]).plan(), "Spare(0)");
    assert_eq!(starting(2, [pod(0, "a"), pod(1, "out"), spare(0, "c")]), "job-s0>1 -job-1");
    assert_eq!(starting(2, [pod(0, "a"), pod(1, ""), spare(0, "c")]), "job-s0>1");
    let promoted = PodView { slot: Some(1), generation: 1, attempt: 2, ..spare(0, "c") };
    assert_eq!(starting(2, [pod(0, "a"), deleted(pod(1, "out")), promoted]), "Spare(1)");
    for (created, plan) in [(NOW - 5.0, ""), (NOW - 60.0, "Spare(1) -job-s0")] {
        assert_eq!(
            starting(1, [pod(0, "a"), pod(1, "b"), PodView { created, ..ended(spare(0, "c")) }]),
            plan
        );
    }
}

#[test]
fn slots_are_ordered_by_domain_and_a_near_spare_is_preferred() {
    let spec = || json!({"replicas": 3, "spares": 2, "topologyKey": "rack"});
    assert_eq!(world(spec(), Phase::Starting, 1, []).plan(), "Spare(0) Spare(1) Spare(2)");
    let first = |last| {
        world(spec(), Phase::Starting, 1, [spare(0, "b1"), spare(1, "a1"), spare(2, last)]).plan()
    };
    assert_eq!((first("").as_str(), first("b0").as_str()), ("", "job-s1>0 job-s2>1 job-s0>2"));
    let pods = [pod(0, "a1"), pod(1, "b0"), pod(2, "b1"), spare(3, "a2"), spare(4, "b2")];
    let mut later = world(spec(), Phase::Starting, 2, pods);
    later.assignments.remove("job-1");
    assert_eq!(later.plan(), "job-s4>1");
}

#[test]
fn a_pod_stops_waiting_for_another_node_once_the_bad_one_is_no_longer_avoided() {
    for (until, plan, avoided) in [(NOW + 1.0, "", 1), (NOW - 1.0, "-job-0", 0)] {
        let waiting = PodView { avoids_until: Some(until), ..pod(0, "") };
        let mut world = world(json!({"replicas": 1}), Phase::Starting, 1, [waiting]);
        world.record.avoided = vec![Avoided { node: "a".into(), is_required: true, until }];
        assert_eq!(
            (world.plan().as_str(), world.snapshot().changes().pod_options.avoided.len()),
            (plan, avoided)
        );
    }
}

#[test]
fn a_queued_job_keeps_its_group_and_never_overfills_it() {
    let (label, queue) = ("kueue.x-k8s.io/queue-name".to_owned(), "q".to_owned());
    let request = [(label.clone(), queue)].into();
    let asked = Some(format!(r#"{{"{label}":"q"}}"#));
    let group = Some(KueueGroup { name: "old".into(), size: 2, request, asked, is_last: false });
    let member = |pod| PodView { group: group.clone(), ..pod };
    let changes = |pods: [PodView; 2], queue: &str| {
        let mut world = world(json!({"replicas": 2}), Phase::Starting, 2, pods.map(member));
        world.job.labels_mut().insert(label.clone(), queue.into());
        world.job.status.get_or_insert_default().workload = Some("old".into());
        assert!(world.snapshot().changes().create.is_empty());
        world.workloads.update("old", Ok(None), Default::default());
        let changes = world.snapshot().changes();
        assert!(changes.create.is_empty() || changes.pod_options.group == group);
        (changes.create.len(), changes.annotate.len(), changes.delete.len())
    };
    assert_eq!(changes([pod(0, "a"), deleted(pod(1, "b"))], "q"), (0, 0, 0));
    let stuck = PodView { gone_by: Some(NOW - 11.0), ..pod(1, "down") };
    assert_eq!(changes([pod(0, "a"), stuck.clone()], "q"), (0, 1, 0));
    let all_stuck = [PodView { uid: "other".into(), slot: Some(0), ..stuck.clone() }, stuck];
    assert_eq!(changes(all_stuck.clone(), "q"), (0, 0, 0));
    let mut blocked = world(json!({"replicas": 2}), Phase::Starting, 2, all_stuck.map(member));
    blocked.job.labels_mut().insert(label.clone(), "q".into());
    blocked.job.status.get_or_insert_default().workload = Some("old".into());
    blocked.workloads.update("old", Ok(None), Default::default());
    assert_eq!(blocked.snapshot().next_workload_name().unwrap(), "job-other-2");
    assert_eq!(changes([pod(0, "a"), deleted(ended(pod(1, "b")))], "other"), (1, 0, 0));
    assert_eq!(changes([0, 1].map(|slot| deleted(ended(pod(slot, "a")))), "q"), (2, 0, 0));
    let queued = Obstacle { reason: Obstacle::QUEUED, ..Obstacle::default() };
    let gated = [0, 1].map(|slot| PodView { pending: Some(queued.clone()), ..pod(slot, "") });
    assert_eq!([changes(gated.clone(), "q"), changes(gated, "other")], [(0, 0, 0), (0, 0, 2)]);
}

#[test]
fn a_finished_job_keeps_its_logs_and_nothing_else() {
    let pods = [ended(pod(0, "a")), pod(1, ""), pod(2, "c"), spare(0, "d")];
    let mut world = world(json!({"replicas": 3}), Phase::Failed, 1, pods);
    for (ago, plan) in [(29.0, "-job-s0 -job-1"), (31.0, "end:job-2 -job-s0 -job-1")] {
        world.job.status.get_or_insert_default().completion_time =
            Some(crate::api::time(NOW - ago));
        assert_eq!(world.plan(), plan);
    }
    world.record.master = "10.0.0.1:20000".parse().ok();
    assert_eq!(world.plan(), "end:job-1 end:job-2 -job-s0");
}

#[test]
fn after_a_success_other_containers_run_to_their_end_unless_a_grace_period_is_set() {
    let uploading = PodView { is_over: false, ..ended(pod(0, "a")) };
    let mut world = world(json!({"replicas": 2}), Phase::Succeeded, 1, [uploading, pod(1, "b")]);
    world.job.status.get_or_insert_default().completion_time = Some(crate::api::time(NOW - 900.0));
    assert_eq!(world.plan(), "end:job-1");
    world.job.spec.template.spec.get_or_insert_default().termination_grace_period_seconds =
        Some(60);
    assert_eq!(world.plan(), "end:job-0 end:job-1");
}

#[test]
fn a_short_ttl_waits_for_the_agents_that_may_still_upload_evidence() {
    let uploading = || PodView { is_over: false, ..ended(pod(0, "a")) };
    for (ttl, ago, has_incident, pod, has_expired) in [
        (Some(0), 1.0, true, uploading(), false),
        (Some(0), 1.0, true, deleted(uploading()), false),
        (Some(0), 31.0, true, uploading(), true),
        (Some(0), 1.0, false, uploading(), true),
        (Some(0), 1.0, true, ended(pod(0, "a")), true),
        (Some(0), 1.0, true, pod(0, ""), true),
        (Some(0), 1.0, true, spare(0, "a"), true),
        (Some(60), 31.0, true, ended(pod(0, "a")), false),
        (None, 900.0, false, ended(pod(0, "a")), false),
    ] {
        let spec = json!({"replicas": 1, "ttlSecondsAfterFinished": ttl});
        let mut world = world(spec, Phase::Failed, 1, [pod.clone()]);
        world.record.incident = has_incident.then(Default::default);
        world.job.status.get_or_insert_default().completion_time =
            Some(crate::api::time(NOW - ago));
        assert_eq!(world.snapshot().has_expired(), has_expired, "{ttl:?} {ago} {pod:?}");
    }
}

#[test]
fn a_replacement_joins_the_gang_only_if_the_other_pods_are_in_it() {
    for is_in_gang in [true, false] {
        let pods = [PodView { is_in_gang, ..pod(0, "a") }, deleted(pod(1, "b"))];
        let changes = world(json!({"replicas": 2}), Phase::Starting, 2, pods).snapshot().changes();
        assert_eq!((changes.create.len(), changes.pod_options.stays_out_of_gang), (1, !is_in_gang));
    }
}

#[test]
fn a_slot_that_the_attempt_leaves_out_gets_its_pod_while_the_others_run() {
    let shrunk = |third| {
        let spec = json!({"replicas": 3, "minReplicas": 2});
        let mut world = world(spec, Phase::Running, 2, [pod(0, "a"), pod(1, "out"), third]);
        world.record.members = Some(vec![0, 1]);
        world.record.avoided =
            vec![Avoided { node: "failed".into(), is_required: true, until: NOW + 1.0 }];
        world.plan()
    };
    let new = |pod| PodView { attempt: 2, created: NOW, ..pod };
    for (third, plan) in [
        (deleted(pod(2, "c")), "Slot(2, 1)"),
        (spare(0, "c"), "job-s0>2"),
        (pod(2, ""), ""),
        (new(pod(2, "failed")), "Slot(2, 1) -job-2"),
        (new(ended(pod(2, "c"))), ""),
        (PodView { attempt: 2, ..ended(pod(2, "c")) }, "Slot(2, 1) -job-2"),
    ] {
        assert_eq!(shrunk(third.clone()), plan, "{third:?}");
    }
}
