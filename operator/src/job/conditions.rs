//! The conditions that every kind of job has, and the Events that its status calls for. Pure.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use rankwarden_coordinator::{CheckOutcome, CheckTrigger, Coordinator, Phase, Reason, Record};
use rankwarden_protocol::{Cause, PROTOCOL_VERSION, Slot, Source, Verdict, truncate};

use super::status::{MAX_TEXT, of_verdict};
use crate::api::{IncidentStatus, JobStatus, name, time, word};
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
pub type Explanation = (String, String);

/// What a kind of job says about itself.
pub struct Description {
    pub message: String,
    /// Conditions that are set as they are, each with whether it is true.
    pub fixed: Vec<(&'static str, bool, Explanation)>,
    /// Conditions that appear only once they have been true.
    pub optional: Vec<(&'static str, Option<Explanation>)>,
}

/// A wait or a straggler.
fn suspicion(coordinator: &Coordinator) -> Option<&Verdict> {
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
) -> Option<Explanation> {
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

impl Description {
    /// Fills in all of `status` that stores no decision.
    pub fn complete(
        self,
        status: JobStatus,
        record: &Record,
        coordinator: &Coordinator,
        now: f64,
    ) -> JobStatus {
        let (phase, reason) = (record.phase, name(record.reason));
        let is_pending = phase == Phase::Running && record.open_incident().is_none();
        let deadline = coordinator.deadline_text().filter(|_| is_pending);
        let with_deadline = |text: &str| match &deadline {
            Some(it) => format!("{} {it}", truncate(text, MAX_TEXT - it.len() - 1)),
            None => truncate(text, MAX_TEXT),
        };
        let message = with_deadline(&self.message);
        let suspicion = suspicion(coordinator).filter(|_| phase == Phase::Running);
        let stall = suspicion.filter(|verdict| verdict.cause != Cause::Straggler);
        let is = |wanted| (phase == wanted).then(|| (reason.clone(), message.clone()));
        let old = |type_: &str| status.conditions.iter().find(|it| it.type_ == type_);
        let stalled = ("Stalled", stall.map(|it| ("RanksWait".into(), with_deadline(&it.summary))));
        let ends = [
            ("Suspended", is(Phase::Suspended)),
            ("Complete", is(Phase::Succeeded)),
            ("Failed", is(Phase::Failed)),
        ];
        let optional = [stalled].into_iter().chain(self.optional).chain(ends);
        let optional = optional.filter_map(|(type_, why)| match why {
            Some(why) => Some((type_, true, why)),
            None => old(type_).map(|_| (type_, false, ("Over".into(), String::new()))),
        });
        let running = ("Running", phase == Phase::Running, (reason.clone(), String::new()));
        let condition = |(type_, holds, (reason, message)): (&str, bool, Explanation)| {
            let state = if holds { "True" } else { "False" };
            let unchanged = old(type_).filter(|it| it.status == state);
            Condition {
                type_: type_.into(),
                status: state.into(),
                reason,
                message: truncate(&message, MAX_TEXT),
                last_transition_time: unchanged
                    .map_or(time(now), |it| it.last_transition_time.clone()),
                observed_generation: status.observed_generation,
            }
        };
        let finished = status.completion_time.clone().unwrap_or(time(now));
        let all = [running].into_iter().chain(self.fixed).chain(optional);
        JobStatus {
            conditions: all.map(condition).collect(),
            message,
            suspicion: suspicion.map(of_verdict),
            completion_time: phase.is_final().then_some(finished),
            ..status
        }
    }
}

/// The Events of the latest check of the nodes, and of the latest slow node.
fn node_events(status: &JobStatus) -> impl Iterator<Item = EventSpec> {
    let check = status.node_check.as_ref().and_then(|check| {
        let (number, summary) = (check.number, &check.summary);
        Some(match (word(&check.outcome), word(&check.trigger)) {
            (CheckOutcome::Pending, _) if word::<Phase>(&status.phase) != Phase::Checking => {
                return None;
            }
            (CheckOutcome::Pending, _) => {
                EventSpec::normal("NodeCheckStarted", number, "Testing the job's nodes in pairs.")
            }
            (CheckOutcome::Passed, _) => EventSpec::normal("NodeCheckPassed", number, summary),
            (CheckOutcome::BadNode, CheckTrigger::IdleSpare) => EventSpec::warning(
                "SpareFailed",
                number,
                format!("{summary} The job's spare pods avoid this node for an hour."),
            ),
            (CheckOutcome::BadNode | CheckOutcome::Fabric, _) => {
                EventSpec::warning("NodeCheckFailed", number, summary)
            }
            (CheckOutcome::Inconclusive, _) => {
                EventSpec::warning("NodeCheckInconclusive", number, summary)
            }
        })
    });
    let slow = status
        .slow_node
        .as_ref()
        .map(|it| EventSpec::normal(&format!("SlowNode{}", it.state), &it.summary, &it.summary));
    check.into_iter().chain(slow)
}

/// The Events that `status` calls for. Those that have been published are published no second time.
pub fn events(status: &JobStatus) -> Vec<EventSpec> {
    let (attempt, message) = (status.attempt, &status.message);
    let reason: Reason = word(status.reason.as_deref().unwrap_or_default());
    let mut events = Vec::new();
    if let Some(IncidentStatus { number, verdict, decision, quarantine, .. }) =
        status.incidents.first()
    {
        let note = format!("{} {decision}", verdict.summary);
        events.push(EventSpec::warning("Incident", format!("{number} {decision}"), note));
        if let Some(note) = quarantine {
            events.push(EventSpec::warning("NodeBlamed", number, note));
        }
        if reason == Reason::Recovered {
            let note = "The job recovered without a restart.";
            events.push(EventSpec::normal("Recovered", number, note));
        }
    }
    events.extend(node_events(status));
    events.extend(status.rescue.as_ref().map(|it| match it.reason {
        None => EventSpec::normal("Rescued", it.attempt, &it.summary),
        Some(_) => EventSpec::warning("NotRescued", it.attempt, &it.summary),
    }));
    let normal = |reason, note: &str| Some(EventSpec::normal(reason, attempt, note));
    events.extend(match (word(&status.phase), reason) {
        (Phase::Running, _) => {
            let slots = status.active_slots.as_ref().map(|it| format!(" Active slots: {it}."));
            normal(
                "AttemptStarted",
                &format!("Attempt {attempt} started.{}", slots.unwrap_or_default()),
            )
        }
        (Phase::Stopping, Reason::DeadlineExceeded) => {
            Some(EventSpec::warning("DeadlineExceeded", "", message))
        }
        (Phase::Stopping, Reason::RestartRequested) => normal("RestartRequested", message),
        (Phase::Stopping, Reason::Resizing) => normal("Resizing", message),
        (Phase::Suspended, _) => normal("Suspended", message),
        (Phase::Starting, Reason::Resumed) => normal("Resumed", "The job is resumed."),
        (Phase::Succeeded, _) => normal("Succeeded", message),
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
