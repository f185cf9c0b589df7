//! What an `NcclJob` tells its user of its pods: the message and the conditions in its status. Pure.

use rankwarden_coordinator::{Phase, Reason};
use rankwarden_protocol::{Slot, Verdict, rank_ranges};

use super::assignments::JobSnapshot;
use crate::api::{JobStatus, name};
use crate::job::conditions::{
    self, PODS_READY, PODS_STUCK, ReasonAndMessage, SPARES_REFUSED, StatusDetails, WATCHING,
};
use crate::pod::Obstacle;

/// What is known of a job besides its record and its pods.
pub struct OwnedDetails<'a> {
    /// A wait or a straggler.
    pub suspicion: Option<&'a Verdict>,
    /// The message while the ranks run.
    pub running: String,
    /// Why those ranks are not watched.
    pub unwatched: Option<ReasonAndMessage>,
    /// When a wait will be acted on.
    pub deadline: Option<String>,
    /// The slots that the barrier waits for.
    pub awaited: &'a [Slot],
    /// Why pods cannot be created.
    pub creation_error: Option<&'a str>,
}

/// Fills in all of `status` that stores no decision.
pub fn complete(status: JobStatus, snapshot: &JobSnapshot, details: &OwnedDetails) -> JobStatus {
    let (record, obstacle) = (snapshot.record, obstacle(snapshot, details));
    let unwatched = details.unwatched.clone().filter(|_| record.phase == Phase::Running);
    let running = unwatched.as_ref().map_or(&details.running, |(_, message)| message);
    let message = message(snapshot, running, obstacle.as_ref());
    let why = |it: Obstacle| (it.reason.into(), it.message);
    let are_ready = matches!(record.phase, Phase::Running | Phase::Stopping);
    let pods = obstacle.map_or((name(record.reason), String::new()), why);
    let spares = details.creation_error.filter(|_| record.phase == Phase::Running).map(refusal);
    let mut standing = vec![(PODS_READY, are_ready, pods)];
    standing.extend(unwatched.map(|why| (WATCHING, false, why)));
    let status_details = StatusDetails {
        message,
        suspicion: details.suspicion,
        deadline: details.deadline.clone(),
        standing,
        passing: vec![
            (PODS_STUCK, stuck(snapshot).map(|message| ("Terminating".into(), message))),
            (SPARES_REFUSED, spares.map(why)),
        ],
        generation: snapshot.job.metadata.generation,
        now: snapshot.now,
    };
    let ready =
        snapshot.usable_spares().filter(|it| it.pending.is_none() && !record.phase.is_final());
    status_details.complete(JobStatus { ready_spares: ready.count() as i32, ..status }, record)
}

fn message(snapshot: &JobSnapshot, running: &str, obstacle: Option<&Obstacle>) -> String {
    let record = snapshot.record;
    let incident = || conditions::incident(record);
    match (record.phase, record.reason, obstacle) {
        (_, _, Some(obstacle)) => obstacle.message.clone(),
        (Phase::Starting, Reason::Restarting, _) => incident(),
        (Phase::Starting, ..) => "Starting the ranks.".into(),
        (Phase::Running, Reason::AttemptStarted | Reason::Recovered, _) => running.into(),
        (_, Reason::RestartRequested, _) => {
            "Stopping the ranks, to restart them on request.".into()
        }
        (Phase::Stopping, Reason::Suspended, _) => "Stopping the ranks, to suspend the job.".into(),
        (_, Reason::Suspended, _) => "The job is suspended, and has no pods.".into(),
        (_, Reason::Finished, _) => "Every rank finished.".into(),
        (_, Reason::DeadlineExceeded, _) => {
            let seconds = snapshot.job.spec.active_deadline_seconds.unwrap_or_default();
            format!("The job was active for longer than its deadline of {seconds}s.")
        }
        _ => incident(),
    }
}

/// What the barrier waits for.
fn obstacle(snapshot: &JobSnapshot, details: &OwnedDetails) -> Option<Obstacle> {
    let record = snapshot.record;
    if record.phase != Phase::Starting && record.reason != Reason::InvalidPod {
        return None;
    }
    if details.creation_error.is_some()
        && (record.phase != Phase::Starting || !snapshot.vacancies().is_empty())
    {
        return details.creation_error.map(refusal);
    }
    let holders = details.awaited.iter().filter_map(|slot| snapshot.assignments.holder(*slot));
    let pooled = snapshot.assignments.spares().filter(|_| snapshot.job.spec.topology_key.is_some());
    let worst = holders.chain(pooled).filter(|pod| !pod.is_deleted()).find_map(|pod| {
        pod.pending.as_ref().filter(|it| !it.message.is_empty()).map(|it| (&pod.name, it))
    });
    let detail = worst.map(|(name, it)| format!(" {name}: {}", it.message)).unwrap_or_default();
    (!details.awaited.is_empty()).then(|| Obstacle {
        reason: worst.map_or(Obstacle::STARTING, |(_, it)| it.reason),
        message: format!("Waiting for the pods of slots {}.{detail}", rank_ranges(details.awaited)),
    })
}

fn refusal(creation_error: &str) -> Obstacle {
    let reason =
        if creation_error.contains("exceeded quota") { "OverQuota" } else { "CannotCreate" };
    Obstacle { reason, message: format!("Cannot create pods: {creation_error}") }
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
    let more = if more > 0 { format!(" So are {more} more.") } else { String::new() };
    Some(format!(
        "Pod {} is still terminating: {why}.{more} The job goes on without it.",
        first.name
    ))
}
