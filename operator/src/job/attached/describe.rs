//! What a `WatchedJob` tells its user: whether it is watched, and whether it may be restarted. Pure.

use rankwarden_coordinator::{Coordinator, Phase, Reason, Record};

use super::Attached;
use crate::api::WatchedJob;
use crate::job::conditions::{
    self, BAD_ANNOTATION, Description, ENFORCING, Explanation, NO_RANKS, OBSERVING, WATCHING,
};
use crate::owners;
use crate::quoting::quote;

pub fn describe(
    job: &Attached,
    resource: &WatchedJob,
    coordinator: &Coordinator,
    record: &Record,
) -> Description {
    let unwatched = why_unwatched(job, coordinator, record);
    let why = unwatched.as_ref().map(|(_, why)| why.clone());
    let has_incident = record.incident.as_ref().is_some_and(|it| it.attempt == record.attempt);
    let message = match (record.phase, record.reason) {
        (_, Reason::RestartRequested) => "Terminating the pods for the requested restart.".into(),
        (Phase::Succeeded, _) => "The job has finished.".into(),
        (Phase::Suspended, _) => suspension(job, resource),
        (Phase::Running, Reason::AttemptStarted | Reason::Recovered) => {
            why.unwrap_or_else(|| conditions::running(coordinator))
        }
        _ if has_incident => conditions::incident(record),
        (Phase::Failed, _) => {
            format!("The job failed; no failing rank was identified.{}", owners_failures(job))
        }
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

fn suspension(job: &Attached, resource: &WatchedJob) -> String {
    let eviction = job.workload(resource).and_then(|workload| workload.eviction());
    match eviction.map(|why| quote(why.trim_end_matches('.'))) {
        Some(why) => format!("The job is suspended by Kueue: {why}."),
        None => "The job is suspended.".into(),
    }
}

/// What the owners that have failed say, each after a space. A JobSet comes before its Jobs.
fn owners_failures(job: &Attached) -> String {
    let said = job.owners.known.iter().filter_map(|(owner, object)| {
        let message = quote(owners::failure_message(object)?.trim_end_matches('.'));
        Some((&owner.name, format!(" {} {}: {message}.", owner.kind, owner.name)))
    });
    let mut said: Vec<_> = said.collect();
    said.sort_unstable();
    said.into_iter().take(2).map(|(_, text)| text).collect()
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
        let why =
            pod.unwatched_because.as_deref().unwrap_or("the webhook was disabled or unavailable");
        return Some(("NoAgent".into(), format!("Pod {} has no agent: {why}.", pod.name)));
    }
    let idle = match record.phase {
        Phase::Running | Phase::Stopping => None,
        Phase::Starting | Phase::Checking => Some("Waiting for ranks to start."),
        Phase::Suspended => Some("The job is suspended."),
        Phase::Succeeded | Phase::Failed => Some("The job has ended."),
    };
    if let Some(why) = idle {
        return Some((NO_RANKS.into(), why.into()));
    }
    let advice = "The pods hold the ranks of several jobs. Separate them with the annotation \
                  rankwarden.dev/pods-per-group or the label rankwarden.dev/group.";
    // The coordinator has yet to learn the size of an attempt that `record` begins.
    let has_begun = coordinator.record().phase == record.phase;
    (has_begun && coordinator.holds_several_jobs()).then(|| ("RanksOverlap".into(), advice.into()))
}

fn why_not_enforcing(job: &Attached) -> Option<Explanation> {
    if !job.wants_enforcing() || !job.owners.is_read() {
        let advice = "To enforce, give every pod the label rankwarden.dev/watch=enforce.";
        Some((OBSERVING.into(), format!("Only observing. {advice}")))
    } else if let Some(error) = job.annotation_error() {
        Some((BAD_ANNOTATION.into(), format!("Only observing. {error}")))
    } else {
        let why = job.objection()?;
        Some((
            "NoRestart".into(),
            format!("A hang will end the job without a restart, because {why}."),
        ))
    }
}
