//! What an `NcclJob` tells its user of its pods: the message and the conditions in its status.

use kube::ResourceExt;
use rankwarden_coordinator::{Coordinator, Phase, Reason};
use rankwarden_protocol::{format_duration, name_slots};

use super::assignments::JobSnapshot;
use crate::api::name;
use crate::job::conditions::{self, Description, PODS_READY, PODS_STUCK, SPARES_REFUSED, WATCHING};
use crate::pod::Obstacle;

/// `refused` says why pods cannot be created.
pub fn describe(
    snapshot: &JobSnapshot,
    coordinator: &Coordinator,
    refused: Option<&str>,
) -> Description {
    let (record, obstacle) = (snapshot.record, obstacle(snapshot, coordinator, refused));
    let pod_name = |slot| snapshot.assignments.holder(slot).map(|pod| &pod.name);
    let remedy = format!("run `kubectl rankwarden restart {}`", snapshot.job.name_any());
    let is_running = record.phase == Phase::Running;
    let unwatched =
        conditions::incompatible_agents(coordinator, pod_name, &remedy).filter(|_| is_running);
    let running =
        unwatched.clone().map_or_else(|| conditions::running(coordinator), |(_, why)| why);
    let running = [Some(running), left_out(snapshot)].into_iter().flatten().collect::<Vec<_>>();
    let message = match (record.phase, coordinator.check_round()) {
        (Phase::Checking, round) => {
            format!("Testing the nodes in pairs, round {} of at most 2.", round.unwrap_or(1))
        }
        _ => message(snapshot, &running.join(" "), obstacle.as_ref()),
    };
    let explain = |it: Obstacle| (it.reason.into(), it.message);
    let pods = obstacle.map_or((name(record.reason), String::new()), explain);
    let mut fixed = vec![(
        PODS_READY,
        is_running || matches!(record.phase, Phase::Stopping | Phase::Checking),
        pods,
    )];
    fixed.extend(unwatched.map(|why| (WATCHING, false, why)));
    let optional = vec![
        (PODS_STUCK, stuck(snapshot).map(|message| ("Terminating".into(), message))),
        (SPARES_REFUSED, refused.filter(|_| is_running).map(refusal).map(explain)),
    ];
    Description { message, fixed, optional }
}

fn message(snapshot: &JobSnapshot, running: &str, obstacle: Option<&Obstacle>) -> String {
    let record = snapshot.record;
    let incident = || conditions::incident(record);
    let is_waiting = matches!(record.phase, Phase::Starting | Phase::Suspended);
    if let Some(why) = snapshot.deactivation().filter(|_| is_waiting) {
        return why;
    }
    match (record.phase, record.reason, obstacle) {
        (_, _, Some(obstacle)) => obstacle.message.clone(),
        (Phase::Starting, Reason::Restarting, _) => incident(),
        (Phase::Starting, ..) => "Starting the ranks.".into(),
        (Phase::Running, Reason::AttemptStarted | Reason::Recovered, _) => running.into(),
        (_, Reason::Resizing, _) => "Stopping the ranks, to restart them on more pods.".into(),
        (_, Reason::RestartRequested, _) => {
            "Stopping the ranks, to restart them on request.".into()
        }
        (Phase::Stopping, Reason::Suspended, _) => "Stopping the ranks, to suspend the job.".into(),
        (_, Reason::Suspended, _) => "The job is suspended, and has no pods.".into(),
        (_, Reason::Finished, _) => "Every rank finished.".into(),
        (_, Reason::DeadlineExceeded, _) => {
            let seconds = snapshot.job.spec.active_deadline_seconds.unwrap_or_default();
            format!(
                "The job was active for longer than its deadline of {seconds}s \
                 (spec.activeDeadlineSeconds)."
            )
        }
        _ => incident(),
    }
}

/// The slots that a job with `minReplicas` runs without.
fn left_out(snapshot: &JobSnapshot) -> Option<String> {
    let (members, all) = (snapshot.record.members.as_ref()?, snapshot.job.spec.slots());
    let missing: Vec<_> = (0..all).filter(|slot| !members.contains(slot)).collect();
    let (count, slots) = (members.len(), name_slots(&missing));
    (!missing.is_empty()).then(|| {
        format!("The job runs on {count} of {all} pods, without {slots}, and grows when more pods are ready.")
    })
}

/// What the barrier waits for.
fn obstacle(
    snapshot: &JobSnapshot,
    coordinator: &Coordinator,
    refused: Option<&str>,
) -> Option<Obstacle> {
    let record = snapshot.record;
    if record.phase != Phase::Starting && record.reason != Reason::InvalidPod {
        return None;
    }
    if refused.is_some() && (record.phase != Phase::Starting || !snapshot.vacancies().is_empty()) {
        return refused.map(refusal);
    }
    let stored = coordinator.record();
    let was_starting = stored.phase == Phase::Starting && stored.attempt == record.attempt;
    let awaited = if was_starting { coordinator.awaited_slots(crate::now()) } else { Vec::new() };
    let holders = awaited.iter().filter_map(|slot| snapshot.assignments.holder(*slot));
    let pooled = snapshot.assignments.spares().filter(|_| snapshot.job.spec.topology_key.is_some());
    let worst = holders.chain(pooled).filter(|pod| !pod.is_deleted()).find_map(|pod| {
        pod.pending.as_ref().filter(|it| !it.message.is_empty()).map(|it| (pod, it))
    });
    let detail = worst.map_or(String::new(), |(pod, it)| {
        let why = snapshot.why_queued(pod).map(|why| format!(" ({why})")).unwrap_or_default();
        format!(" {}: {}{why}", pod.name, it.message)
    });
    let smaller =
        snapshot.job.spec.size_range().filter(|it| it.max - awaited.len() as u32 >= it.min);
    let smaller = smaller.map_or(String::new(), |range| {
        format!(
            " After {} (resize.shrinkAfter) the job starts without them.",
            format_duration(range.shrink_after)
        )
    });
    (!awaited.is_empty()).then(|| Obstacle {
        reason: worst.map_or(Obstacle::STARTING, |(_, it)| it.reason),
        message: format!("Waiting for the pods of {}.{smaller}{detail}", name_slots(&awaited)),
    })
}

fn refusal(error: &str) -> Obstacle {
    let reason = if error.contains("exceeded quota") { "OverQuota" } else { "CannotCreate" };
    Obstacle { reason, message: format!("Cannot create pods: {error}") }
}

/// Forcing such a pod's deletion would hide a rank that may still run, so that is left to a person.
fn stuck(snapshot: &JobSnapshot) -> Option<String> {
    let mut stuck = snapshot.assignments.all().filter(|pod| snapshot.is_stuck(pod));
    let (first, more) = (stuck.next()?, stuck.count());
    let why = match snapshot.nodes.get(first.node.as_ref()) {
        Some(node) if node.is_down => format!("its node {} does not answer", node.name),
        Some(node) => format!("a process on its node {} may be stuck in the kernel", node.name),
        None => "it has no node".into(),
    };
    let more = if more > 0 {
        format!(" Other pods that are stuck terminating: {more}.")
    } else {
        String::new()
    };
    let name = &first.name;
    Some(format!("Pod {name} is still terminating: {why}.{more} The job continues without it."))
}
