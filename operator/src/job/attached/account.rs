//! What a `WatchedJob` tells its user: whether it is seen, and whether it may be restarted. Pure.

use rankwarden_coordinator::{Phase, Reason, Record};

use super::Attached;
use crate::api::{JobStatus, time};
use crate::job::State;
use crate::job::conditions::{
    self, Account, BAD_ANNOTATION, ENFORCING, NO_RANKS, OBSERVING, WATCHING, Why,
};

/// Fills in the rest of the `status` that stores `record`.
pub fn complete(
    state: &State<Attached>,
    status: JobStatus,
    record: &Record,
    now: f64,
) -> JobStatus {
    let (crew, suspicion) = (&state.crew, conditions::suspicion(&state.coordinator));
    let blindness = blindness(state, record);
    let has_incident = record.incident.as_ref().is_some_and(|it| it.attempt == record.attempt);
    let message = match (record.phase, record.reason, &blindness) {
        (_, Reason::RestartRequested, _) => {
            "Ending the pods, to have them restarted on request.".into()
        }
        (Phase::Succeeded, ..) => "The job has finished.".into(),
        (Phase::Running, Reason::AttemptStarted | Reason::Recovered, Some((_, why))) => why.clone(),
        (Phase::Running, Reason::AttemptStarted | Reason::Recovered, None) => {
            conditions::running(&state.coordinator)
        }
        _ if has_incident => conditions::incident(record),
        (Phase::Failed, ..) => "The job has failed, and no rank was seen to be why.".into(),
        (.., blindness) => blindness.clone().unwrap_or_default().1,
    };
    let holds = |type_: &'static str, fault: Option<Why>| {
        (type_, fault.is_none(), fault.unwrap_or((type_.to_string(), String::new())))
    };
    let complaint = crew.complaint().map(|it| (BAD_ANNOTATION.into(), it.clone()));
    let account = Account {
        message,
        suspicion,
        deadline: state.coordinator.deadline_text(),
        standing: vec![holds(WATCHING, blindness), holds(ENFORCING, restraint(crew))],
        passing: vec![(BAD_ANNOTATION, complaint)],
        generation: state.resource.metadata.generation,
        now,
    };
    let newest = crew.roll.pods().map(|pod| pod.created).reduce(f64::max).map(time);
    let ends_pods_up_to =
        status.ends_pods_up_to.clone().or(newest).filter(|_| record.phase == Phase::Stopping);
    account.complete(JobStatus { ends_pods_up_to, ..status }, record)
}

/// Why the job is not seen, or not all of it.
fn blindness(state: &State<Attached>, record: &Record) -> Option<Why> {
    let State { crew, coordinator, .. } = state;
    let pod_name = |slot| crew.roll.pod(slot).filter(|pod| pod.is_live()).map(|pod| &pod.name);
    if let Some(why) =
        conditions::incompatible_agents(coordinator, pod_name, "recreate the job's pods")
    {
        return Some(why);
    }
    let runs = matches!(record.phase, Phase::Running | Phase::Stopping);
    let (reason, message) = match crew.roll.current().find(|pod| pod.is_live() && !pod.has_agent) {
        Some(pod) => (
            "NoAgent",
            format!(
                "Pod {} has no agent: the webhook was off, down or had to leave it alone when it \
                 was made.",
                pod.name
            ),
        ),
        None if runs && coordinator.holds_several_jobs() => (
            "RanksOverlap",
            "The pods hold the ranks of several jobs. Part them with the annotation \
             rankwarden.dev/pods-per-group or the label rankwarden.dev/group."
                .into(),
        ),
        None if runs => return None,
        None => (NO_RANKS, "Waiting for ranks to start.".into()),
    };
    Some((reason.into(), message))
}

/// Why nothing is done about a fault.
fn restraint(crew: &Attached) -> Option<Why> {
    if !crew.wants_enforcing() || !crew.owners.is_read() {
        return Some((
            OBSERVING.into(),
            "Only observing, unless every pod has the label rankwarden.dev/watch=enforce.".into(),
        ));
    }
    let complaint =
        crew.complaint().map(|it| (BAD_ANNOTATION.into(), format!("Only observing. {it}")));
    complaint.or_else(|| {
        Some(("NoRestart".into(), format!("Only observing, because {}.", crew.objection.as_ref()?)))
    })
}
