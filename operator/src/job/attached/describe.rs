//! What a `WatchedJob` tells its user: whether it is watched, and whether it may be restarted. Pure.

use rankwarden_coordinator::{Coordinator, Phase, Reason, Record};

use super::Attached;
use crate::job::conditions::{
    self, BAD_ANNOTATION, Description, ENFORCING, Explanation, NO_RANKS, OBSERVING, WATCHING,
};

pub fn describe(job: &Attached, coordinator: &Coordinator, record: &Record) -> Description {
    let unwatched = why_unwatched(job, coordinator, record);
    let why = unwatched.as_ref().map(|(_, why)| why.clone());
    let has_incident = record.incident.as_ref().is_some_and(|it| it.attempt == record.attempt);
    let message = match (record.phase, record.reason) {
        (_, Reason::RestartRequested) => "Terminating the pods for the requested restart.".into(),
        (Phase::Succeeded, _) => "The job has finished.".into(),
        (Phase::Running, Reason::AttemptStarted | Reason::Recovered) => {
            why.unwrap_or_else(|| conditions::running(coordinator))
        }
        _ if has_incident => conditions::incident(record),
        (Phase::Failed, _) => "The job failed; no failing rank was identified.".into(),
        _ => why.unwrap_or_default(),
    };
    let unless = |type_: &'static str, fault: Option<Explanation>| {
        (type_, fault.is_none(), fault.unwrap_or((type_.to_string(), String::new())))
    };
    let invalid = job.annotation_error().map(|it| (BAD_ANNOTATION.into(), it.clone()));
    Description {
        message,
        fixed: vec![unless(WATCHING, unwatched), unless(ENFORCING, why_not_enforcing(job))],
        optional: vec![(BAD_ANNOTATION, invalid)],
    }
}

fn why_unwatched(
    job: &Attached,
    coordinator: &Coordinator,
    record: &Record,
) -> Option<Explanation> {
    let pod_name = |slot| job.pods.pod(slot).filter(|pod| pod.is_live()).map(|pod| &pod.name);
    if let Some(why) =
        conditions::incompatible_agents(coordinator, pod_name, "recreate the job's pods")
    {
        return Some(why);
    }
    if let Some(pod) = job.pods.current().find(|pod| pod.is_live() && !pod.has_agent) {
        let why = "the webhook was disabled, unavailable or could not modify the pod";
        return Some(("NoAgent".into(), format!("Pod {} has no agent: {why}.", pod.name)));
    }
    if !matches!(record.phase, Phase::Running | Phase::Stopping) {
        return Some((NO_RANKS.into(), "Waiting for ranks to start.".into()));
    }
    let advice = "The pods hold the ranks of several jobs. Separate them with the annotation \
                  rankwarden.dev/pods-per-group or the label rankwarden.dev/group.";
    coordinator.holds_several_jobs().then(|| ("RanksOverlap".into(), advice.into()))
}

fn why_not_enforcing(job: &Attached) -> Option<Explanation> {
    if !job.wants_enforcing() || !job.owners.is_read() {
        let advice = "To enforce, give every pod the label rankwarden.dev/watch=enforce.";
        Some((OBSERVING.into(), format!("Only observing. {advice}")))
    } else if let Some(error) = job.annotation_error() {
        Some((BAD_ANNOTATION.into(), format!("Only observing. {error}")))
    } else {
        Some(("NoRestart".into(), format!("Only observing, because {}.", job.objection.as_ref()?)))
    }
}
