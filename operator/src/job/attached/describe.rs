//! What a `WatchedJob` tells its user: whether it is seen, and whether it may be restarted. Pure.

use rankwarden_coordinator::{Phase, Reason, Record};

use super::Attached;
use crate::api::{JobStatus, time};
use crate::job::JobState;
use crate::job::conditions::{
    self, BAD_ANNOTATION, ENFORCING, NO_RANKS, OBSERVING, ReasonAndMessage, StatusDetails, WATCHING,
};

/// Fills in the rest of the `status` that stores `record`.
pub fn complete(
    state: &JobState<Attached>,
    status: JobStatus,
    record: &Record,
    now: f64,
) -> JobStatus {
    let (backend, suspicion) = (&state.backend, conditions::suspicion(&state.coordinator));
    let why_unwatched = why_unwatched(state, record);
    let has_incident = record.incident.as_ref().is_some_and(|it| it.attempt == record.attempt);
    let message = match (record.phase, record.reason, &why_unwatched) {
        (_, Reason::RestartRequested, _) => {
            "Terminating the pods for the requested restart.".into()
        }
        (Phase::Succeeded, ..) => "The job has finished.".into(),
        (Phase::Running, Reason::AttemptStarted | Reason::Recovered, Some((_, why))) => why.clone(),
        (Phase::Running, Reason::AttemptStarted | Reason::Recovered, None) => {
            conditions::running(&state.coordinator)
        }
        _ if has_incident => conditions::incident(record),
        (Phase::Failed, ..) => "The job failed; no failing rank was identified.".into(),
        (.., why_unwatched) => why_unwatched.clone().unwrap_or_default().1,
    };
    let holds = |type_: &'static str, fault: Option<ReasonAndMessage>| {
        (type_, fault.is_none(), fault.unwrap_or((type_.to_string(), String::new())))
    };
    let annotation_error = backend.annotation_error().map(|it| (BAD_ANNOTATION.into(), it.clone()));
    let status_details = StatusDetails {
        message,
        suspicion,
        deadline: state.coordinator.deadline_text(),
        standing: vec![
            holds(WATCHING, why_unwatched),
            holds(ENFORCING, why_not_enforcing(backend)),
        ],
        passing: vec![(BAD_ANNOTATION, annotation_error)],
        generation: state.resource.metadata.generation,
        now,
    };
    let newest = backend.pod_states.pods().map(|pod| pod.created).reduce(f64::max).map(time);
    let ends_pods_up_to =
        status.ends_pods_up_to.clone().or(newest).filter(|_| record.phase == Phase::Stopping);
    status_details.complete(JobStatus { ends_pods_up_to, ..status }, record)
}

/// Why the job is not seen, or not all of it.
fn why_unwatched(state: &JobState<Attached>, record: &Record) -> Option<ReasonAndMessage> {
    let JobState { backend, coordinator, .. } = state;
    let pod_name =
        |slot| backend.pod_states.pod(slot).filter(|pod| pod.is_live()).map(|pod| &pod.name);
    if let Some(why) =
        conditions::incompatible_agents(coordinator, pod_name, "recreate the job's pods")
    {
        return Some(why);
    }
    let runs = matches!(record.phase, Phase::Running | Phase::Stopping);
    let (reason, message) = match backend
        .pod_states
        .current()
        .find(|pod| pod.is_live() && !pod.has_agent)
    {
        Some(pod) => (
            "NoAgent",
            format!(
                "Pod {} has no agent: the webhook was disabled, unavailable or could not modify \
                 the pod.",
                pod.name
            ),
        ),
        None if runs && coordinator.holds_several_jobs() => (
            "RanksOverlap",
            "The pods hold the ranks of several jobs. Separate them with the annotation \
             rankwarden.dev/pods-per-group or the label rankwarden.dev/group."
                .into(),
        ),
        None if runs => return None,
        None => (NO_RANKS, "Waiting for ranks to start.".into()),
    };
    Some((reason.into(), message))
}

/// Why nothing is done about a fault.
fn why_not_enforcing(backend: &Attached) -> Option<ReasonAndMessage> {
    if !backend.wants_enforcing() || !backend.owners.is_read() {
        return Some((
            OBSERVING.into(),
            "Only observing. To enforce, give every pod the label rankwarden.dev/watch=enforce."
                .into(),
        ));
    }
    let annotation_error = backend
        .annotation_error()
        .map(|it| (BAD_ANNOTATION.into(), format!("Only observing. {it}")));
    annotation_error.or_else(|| {
        Some((
            "NoRestart".into(),
            format!("Only observing, because {}.", backend.objection.as_ref()?),
        ))
    })
}
