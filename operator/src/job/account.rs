//! What a job tells its user: the message and the conditions in its status, and its Events. Pure.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use rankwarden_coordinator::{Phase, Reason};
use rankwarden_protocol::{Cause, Slot, Verdict, rank_ranges, truncate};

use super::roster::Scene;
use super::status::{MAX_TEXT, of_verdict};
use crate::api::{NcclJobStatus, name, time, word};
use crate::events::Notice;
use crate::pod::Obstacle;

const PODS_READY: &str = "PodsReady";
const SPARES_REFUSED: &str = "SparesRefused";
const PODS_STUCK: &str = "PodsStuck";

/// What is known of a job besides its record and its pods.
pub struct News<'a> {
    /// A wait or a straggler.
    pub suspicion: Option<&'a Verdict>,
    /// The slots that the barrier waits for.
    pub awaited: &'a [Slot],
    /// Why pods cannot be made.
    pub trouble: Option<&'a str>,
}

/// Fills in all of `status` that stores no decision.
pub fn complete(mut status: NcclJobStatus, scene: &Scene, news: &News) -> NcclJobStatus {
    let record = scene.record;
    let (phase, reason) = (record.phase, name(record.reason));
    let suspicion = news.suspicion.filter(|_| phase == Phase::Running);
    let obstacle = obstacle(scene, news);
    let message = truncate(&message(scene, suspicion, obstacle.as_ref()), MAX_TEXT);
    let stall = suspicion.filter(|verdict| verdict.cause != Cause::Straggler);
    let is = |wanted| (phase == wanted).then(|| (reason.clone(), message.clone()));
    let (pods_reason, pods_message) =
        obstacle.map_or((reason.clone(), String::new()), |it| (it.reason.into(), it.message));
    let spares = news.trouble.filter(|_| phase == Phase::Running).map(refusal);
    let old = std::mem::take(&mut status.conditions);
    let mut set = |type_: &str, holds: bool, reason: &str, message: &str| {
        let state = if holds { "True" } else { "False" };
        let unchanged = old.iter().find(|it| it.type_ == type_ && it.status == state);
        status.conditions.push(Condition {
            type_: type_.into(),
            status: state.into(),
            reason: reason.into(),
            message: truncate(message, MAX_TEXT),
            last_transition_time: unchanged
                .map_or(time(scene.now), |it| it.last_transition_time.clone()),
            observed_generation: scene.job.metadata.generation,
        });
    };
    set("Running", phase == Phase::Running, &reason, "");
    set(PODS_READY, matches!(phase, Phase::Running | Phase::Stopping), &pods_reason, &pods_message);
    for (type_, state) in [
        ("Stalled", stall.map(|verdict| ("RanksWait".into(), verdict.summary.clone()))),
        (PODS_STUCK, stuck(scene).map(|message| ("Terminating".into(), message))),
        (SPARES_REFUSED, spares.map(|it| (it.reason.into(), it.message))),
        ("Suspended", is(Phase::Suspended)),
        ("Complete", is(Phase::Succeeded)),
        ("Failed", is(Phase::Failed)),
    ] {
        match state {
            Some((reason, message)) => set(type_, true, &reason, &message),
            None if old.iter().any(|it| it.type_ == type_) => set(type_, false, "Over", ""),
            None => {}
        }
    }
    NcclJobStatus {
        message,
        observed_generation: scene.job.metadata.generation,
        suspicion: suspicion.map(of_verdict),
        ready_spares: scene
            .usable_spares()
            .filter(|pod| pod.pending.is_none() && !phase.is_final())
            .count() as i32,
        completion_time: status
            .completion_time
            .clone()
            .or(phase.is_final().then(|| time(scene.now))),
        ..status
    }
}

fn message(scene: &Scene, suspicion: Option<&Verdict>, obstacle: Option<&Obstacle>) -> String {
    let record = scene.record;
    let incident = || {
        let said = record.incident.iter().flat_map(|it| [&it.verdict.summary, &it.decision]);
        said.chain(&record.ruling).cloned().collect::<Vec<_>>().join(" ")
    };
    match (record.phase, record.reason, obstacle) {
        (_, _, Some(obstacle)) => obstacle.message.clone(),
        (Phase::Starting, Reason::Restarting, _) => incident(),
        (Phase::Starting, ..) => "Starting the ranks.".into(),
        (Phase::Running, Reason::AttemptStarted | Reason::Recovered, _) => {
            suspicion.map_or("The ranks are running.".into(), |verdict| verdict.summary.clone())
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

/// The Events that `status` calls for. Those that have been published are published no second time.
pub fn notices(status: &NcclJobStatus) -> Vec<Notice> {
    let (attempt, message) = (status.attempt, &status.message);
    let reason: Reason = word(status.reason.as_deref().unwrap_or_default());
    let mut notices = Vec::new();
    if let Some(incident) = status.incidents.first() {
        let key = format!("{} {}", incident.number(), incident.decision);
        notices.push(Notice::warning(
            "Incident",
            &key,
            format!("{} {}", incident.verdict.summary, incident.decision),
        ));
        notices.extend(
            incident
                .quarantine
                .iter()
                .map(|it| Notice::warning("NodeBlamed", incident.number(), it)),
        );
        if reason == Reason::Recovered {
            notices.push(Notice::normal(
                "Recovered",
                incident.number(),
                "The job has gone on by itself.",
            ));
        }
    }
    notices.extend(match (word(&status.phase), reason) {
        (Phase::Running, _) => {
            Some(Notice::normal("AttemptStarted", attempt, format!("Attempt {attempt} started.")))
        }
        (Phase::Stopping, Reason::DeadlineExceeded) => {
            Some(Notice::warning("DeadlineExceeded", "", message))
        }
        (Phase::Suspended, _) => Some(Notice::normal("Suspended", attempt, message)),
        (Phase::Starting, Reason::Resumed) => {
            Some(Notice::normal("Resumed", attempt, "The job is resumed."))
        }
        (Phase::Succeeded, _) => Some(Notice::normal("Succeeded", "", message)),
        (Phase::Failed, _) => Some(Notice::warning("Failed", "", message)),
        _ => None,
    });
    for Condition { type_, status, reason, message, .. } in &status.conditions {
        let is_trouble = match (type_.as_str(), status.as_str()) {
            (PODS_READY, "False") => {
                !message.is_empty()
                    && ![Obstacle::STARTING, Obstacle::QUEUED].contains(&reason.as_str())
            }
            (type_, status) => [PODS_STUCK, SPARES_REFUSED].contains(&type_) && status == "True",
        };
        notices.extend(is_trouble.then(|| Notice::warning(reason, attempt, message)));
    }
    notices
}
