//! What an `NcclJob` tells its user of its pods: the message and the conditions in its status. Pure.

use rankwarden_coordinator::{Phase, Reason};
use rankwarden_protocol::{Slot, Verdict, rank_ranges};

use super::roster::Scene;
use crate::api::{JobStatus, name};
use crate::job::conditions::{
    self, Account, PODS_READY, PODS_STUCK, SPARES_REFUSED, WATCHING, Why,
};
use crate::pod::Obstacle;

/// What is known of a job besides its record and its pods.
pub struct News<'a> {
    /// A wait or a straggler.
    pub suspicion: Option<&'a Verdict>,
    /// The message while the ranks run.
    pub running: String,
    /// Why those ranks are not watched.
    pub unwatched: Option<Why>,
    /// When a wait will be acted on.
    pub deadline: Option<String>,
    /// The slots that the barrier waits for.
    pub awaited: &'a [Slot],
    /// Why pods cannot be made.
    pub trouble: Option<&'a str>,
}

/// Fills in all of `status` that stores no decision.
pub fn complete(status: JobStatus, scene: &Scene, news: &News) -> JobStatus {
    let (record, obstacle) = (scene.record, obstacle(scene, news));
    let unwatched = news.unwatched.clone().filter(|_| record.phase == Phase::Running);
    let running = unwatched.as_ref().map_or(&news.running, |(_, message)| message);
    let message = message(scene, running, obstacle.as_ref());
    let why = |it: Obstacle| (it.reason.into(), it.message);
    let are_ready = matches!(record.phase, Phase::Running | Phase::Stopping);
    let pods = obstacle.map_or((name(record.reason), String::new()), why);
    let spares = news.trouble.filter(|_| record.phase == Phase::Running).map(refusal);
    let mut standing = vec![(PODS_READY, are_ready, pods)];
    standing.extend(unwatched.map(|why| (WATCHING, false, why)));
    let account = Account {
        message,
        suspicion: news.suspicion,
        deadline: news.deadline.clone(),
        standing,
        passing: vec![
            (PODS_STUCK, stuck(scene).map(|message| ("Terminating".into(), message))),
            (SPARES_REFUSED, spares.map(why)),
        ],
        generation: scene.job.metadata.generation,
        now: scene.now,
    };
    let ready = scene.usable_spares().filter(|it| it.pending.is_none() && !record.phase.is_final());
    account.complete(JobStatus { ready_spares: ready.count() as i32, ..status }, record)
}

fn message(scene: &Scene, running: &str, obstacle: Option<&Obstacle>) -> String {
    let record = scene.record;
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
            let seconds = scene.job.spec.active_deadline_seconds.unwrap_or_default();
            format!("The job was active for longer than its deadline of {seconds}s.")
        }
        _ => incident(),
    }
}

/// What the barrier waits for.
fn obstacle(scene: &Scene, news: &News) -> Option<Obstacle> {
    let record = scene.record;
    if record.phase != Phase::Starting && record.reason != Reason::InvalidPod {
        return None;
    }
    if news.trouble.is_some() && (record.phase != Phase::Starting || !scene.vacancies().is_empty())
    {
        return news.trouble.map(refusal);
    }
    let holders = news.awaited.iter().filter_map(|slot| scene.roster.holder(*slot));
    let pooled = scene.roster.spares().filter(|_| scene.job.spec.topology_key.is_some());
    let worst = holders.chain(pooled).filter(|pod| !pod.is_deleted()).find_map(|pod| {
        pod.pending.as_ref().filter(|it| !it.message.is_empty()).map(|it| (&pod.name, it))
    });
    let detail = worst.map(|(name, it)| format!(" {name}: {}", it.message)).unwrap_or_default();
    (!news.awaited.is_empty()).then(|| Obstacle {
        reason: worst.map_or(Obstacle::STARTING, |(_, it)| it.reason),
        message: format!("Waiting for the pods of slots {}.{detail}", rank_ranges(news.awaited)),
    })
}

fn refusal(trouble: &str) -> Obstacle {
    let reason = if trouble.contains("exceeded quota") { "OverQuota" } else { "CannotCreate" };
    Obstacle { reason, message: format!("Cannot create pods: {trouble}") }
}

/// Forcing such a pod's deletion would hide a rank that may still run, so that is left to a person.
fn stuck(scene: &Scene) -> Option<String> {
    let mut stuck = scene.roster.all().filter(|pod| scene.is_stuck(pod));
    let (first, more) = (stuck.next()?, stuck.count());
    let why = match scene.nodes.get(first.node.as_ref()) {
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
