//! The conditions that every kind of job has, and the Events that its status calls for. Pure.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use rankwarden_coordinator::{Coordinator, Phase, Reason, Record};
use rankwarden_protocol::{Cause, PROTOCOL_VERSION, Slot, Source, Verdict, truncate};

use super::status::{MAX_TEXT, of_verdict};
use crate::api::{JobStatus, name, time, word};
use crate::events::EventSpec;
use crate::pod::Obstacle;

pub const PODS_READY: &str = "PodsReady";
pub const SPARES_REFUSED: &str = "SparesRefused";
pub const PODS_STUCK: &str = "PodsStuck";
pub const WATCHING: &str = "Watching";
pub const ENFORCING: &str = "Enforcing";
pub const BAD_ANNOTATION: &str = "BadAnnotation";
/// The reasons for which `WATCHING` and `ENFORCING` are false and nothing is wrong.
pub const NO_RANKS: &str = "NoRanks";
pub const OBSERVING: &str = "Observing";

/// A condition's reason and message.
pub type ReasonAndMessage = (String, String);

/// What a kind of job adds to the status that stores its record.
pub struct StatusDetails<'a> {
    pub message: String,
    pub suspicion: Option<&'a Verdict>,
    /// When that will be acted on.
    pub deadline: Option<String>,
    /// Conditions that are always there, with whether each holds.
    pub standing: Vec<(&'static str, bool, ReasonAndMessage)>,
    /// Conditions that appear only once they have held.
    pub passing: Vec<(&'static str, Option<ReasonAndMessage>)>,
    pub generation: Option<i64>,
    /// In Unix seconds.
    pub now: f64,
}

/// A wait or a straggler.
pub fn suspicion(coordinator: &Coordinator) -> Option<&Verdict> {
    coordinator.suspicion().filter(|_| coordinator.is_stalled()).or(coordinator.straggler())
}

/// The message of a job whose ranks run.
pub fn running(coordinator: &Coordinator) -> String {
    let sources = coordinator.stats().into_iter().flat_map(|it| it.sources.iter().copied());
    match (suspicion(coordinator), Source::describe(sources)) {
        (Some(verdict), _) => verdict.summary.clone(),
        (None, Some(sources)) => format!("The ranks are running. Watching {sources}."),
        (None, None) => "The ranks are running.".into(),
    }
}

/// Why the job is not watched, if an agent speaks another protocol version. `pod_name` looks a slot up.
pub fn incompatible_agents<'a>(
    coordinator: &Coordinator,
    pod_name: impl Fn(Slot) -> Option<&'a String>,
    remedy: &str,
) -> Option<ReasonAndMessage> {
    let agents = coordinator.incompatible_slots();
    let (pod, version) =
        agents.filter_map(|(slot, version)| Some((pod_name(slot)?, version))).min()?;
    let age = if version < PROTOCOL_VERSION { "old" } else { "new" };
    let message = format!(
        "The agent of pod {pod} is too {age} for this operator (protocol version {version}, not \
         {PROTOCOL_VERSION}). The ranks keep running, but hangs are not detected and failures are \
         not diagnosed. To update the agents, {remedy}."
    );
    Some(("AgentVersionMismatch".into(), message))
}

/// The latest incident, and what was done about it.
pub fn incident(record: &Record) -> String {
    let said = record.incident.iter().flat_map(|it| [&it.verdict.summary, &it.decision]);
    said.chain(&record.quarantine_decision).cloned().collect::<Vec<_>>().join(" ")
}

impl StatusDetails<'_> {
    /// Fills in all of `status` that stores no decision.
    pub fn complete(self, status: JobStatus, record: &Record) -> JobStatus {
        let (phase, reason) = (record.phase, name(record.reason));
        let with_deadline =
            |text: &str| match self.deadline.as_ref().filter(|_| phase == Phase::Running) {
                Some(deadline) if record.open_incident().is_none() => {
                    format!("{} {deadline}", truncate(text, MAX_TEXT - deadline.len() - 1))
                }
                _ => truncate(text, MAX_TEXT),
            };
        let message = with_deadline(&self.message);
        let suspicion = self.suspicion.filter(|_| phase == Phase::Running);
        let stall = suspicion.filter(|verdict| verdict.cause != Cause::Straggler);
        let is = |wanted| (phase == wanted).then(|| (reason.clone(), message.clone()));
        let old = |type_: &str| status.conditions.iter().find(|it| it.type_ == type_);
        let stalled = ("Stalled", stall.map(|it| ("RanksWait".into(), with_deadline(&it.summary))));
        let ends = [
            ("Suspended", is(Phase::Suspended)),
            ("Complete", is(Phase::Succeeded)),
            ("Failed", is(Phase::Failed)),
        ];
        let passing = [stalled].into_iter().chain(self.passing).chain(ends);
        let passing = passing.filter_map(|(type_, why)| match why {
            Some(why) => Some((type_, true, why)),
            None => old(type_).map(|_| (type_, false, ("Over".into(), String::new()))),
        });
        let running = ("Running", phase == Phase::Running, (reason.clone(), String::new()));
        let condition = |(type_, holds, (reason, message)): (&str, bool, ReasonAndMessage)| {
            let state = if holds { "True" } else { "False" };
            let unchanged = old(type_).filter(|it| it.status == state);
            Condition {
                type_: type_.into(),
                status: state.into(),
                reason,
                message: truncate(&message, MAX_TEXT),
                last_transition_time: unchanged
                    .map_or(time(self.now), |it| it.last_transition_time.clone()),
                observed_generation: self.generation,
            }
        };
        let finished = status.completion_time.clone().unwrap_or(time(self.now));
        JobStatus {
            conditions: [running]
                .into_iter()
                .chain(self.standing)
                .chain(passing)
                .map(condition)
                .collect(),
            message,
            observed_generation: self.generation,
            suspicion: suspicion.map(of_verdict),
            completion_time: phase.is_final().then_some(finished),
            ..status
        }
    }
}

/// The Events that `status` calls for. Those that have been published are published no second time.
pub fn events(status: &JobStatus) -> Vec<EventSpec> {
    let (attempt, message) = (status.attempt, &status.message);
    let reason: Reason = word(status.reason.as_deref().unwrap_or_default());
    let mut events = Vec::new();
    if let Some(incident) = status.incidents.first() {
        let key = format!("{} {}", incident.number(), incident.decision);
        events.push(EventSpec::warning(
            "Incident",
            &key,
            format!("{} {}", incident.verdict.summary, incident.decision),
        ));
        events.extend(
            incident
                .quarantine
                .iter()
                .map(|it| EventSpec::warning("NodeBlamed", incident.number(), it)),
        );
        if reason == Reason::Recovered {
            events.push(EventSpec::normal(
                "Recovered",
                incident.number(),
                "The job has recovered without a restart.",
            ));
        }
    }
    events.extend(match (word(&status.phase), reason) {
        (Phase::Running, _) => Some(EventSpec::normal(
            "AttemptStarted",
            attempt,
            format!("Attempt {attempt} started."),
        )),
        (Phase::Stopping, Reason::DeadlineExceeded) => {
            Some(EventSpec::warning("DeadlineExceeded", "", message))
        }
        (Phase::Stopping, Reason::RestartRequested) => {
            Some(EventSpec::normal("RestartRequested", attempt, message))
        }
        (Phase::Suspended, _) => Some(EventSpec::normal("Suspended", attempt, message)),
        (Phase::Starting, Reason::Resumed) => {
            Some(EventSpec::normal("Resumed", attempt, "The job is resumed."))
        }
        (Phase::Succeeded, _) => Some(EventSpec::normal("Succeeded", attempt, message)),
        (Phase::Failed, _) => Some(EventSpec::warning("Failed", attempt, message)),
        _ => None,
    });
    for Condition { type_, status, reason, message, .. } in &status.conditions {
        let is_trouble = match (type_.as_str(), status.as_str()) {
            (PODS_READY, "False") => {
                !message.is_empty()
                    && ![Obstacle::STARTING, Obstacle::QUEUED].contains(&reason.as_str())
            }
            (WATCHING | ENFORCING, "False") => ![NO_RANKS, OBSERVING].contains(&reason.as_str()),
            (type_, "True") => [PODS_STUCK, SPARES_REFUSED, BAD_ANNOTATION].contains(&type_),
            _ => false,
        };
        events.extend(is_trouble.then(|| EventSpec::warning(reason, attempt, message)));
    }
    events
}
