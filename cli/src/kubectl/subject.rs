//! Which of a job's verdicts is meant, and what its status says around it. Pure.

use anyhow::{Context, bail};
use rankwarden_coordinator::Phase;
use rankwarden_operator::api::{DumpStatus, IncidentStatus, JobStatus, VerdictStatus, seconds};
use rankwarden_protocol::{Action, Cause, Incident, Verdict};
use rankwarden_render::Live;
use serde_json::{Value, json};

use super::jobs::Job;

/// Conditions that bear on what a verdict is worth or on what became of it, with when they do.
const CAVEATS: [(&str, bool, &str); 4] = [
    ("Watching", false, "not watching"),
    ("Enforcing", false, "not enforcing"),
    ("PodsStuck", true, "pods stuck"),
    ("SparesRefused", true, "no spares"),
];

/// How many of a job's other incidents are listed.
const MAX_OTHERS: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Subject<'a> {
    Incident(&'a IncidentStatus),
    /// A wait that is not yet acted on, or a straggler.
    Suspicion(&'a VerdictStatus),
    Dump(&'a DumpStatus),
    Nothing,
}

impl<'a> Subject<'a> {
    /// What is wrong now, or else what last was.
    pub fn latest(status: &'a JobStatus) -> Self {
        let stands = matches!(status.reason.as_deref(), Some("Observing" | "Holding"));
        match (&status.suspicion, status.incidents.first()) {
            (Some(suspicion), _) if !stands => Self::Suspicion(suspicion),
            (_, Some(incident)) => Self::Incident(incident),
            _ => Self::Nothing,
        }
    }

    pub fn incident(job: &'a Job, number: u32) -> anyhow::Result<Self> {
        let (title, incidents) = (job.title(), &job.status.incidents);
        if let Some(incident) = incidents.iter().find(|it| it.number() == number) {
            return Ok(Self::Incident(incident));
        }
        let kept: Vec<_> = incidents.iter().rev().map(|it| it.number().to_string()).collect();
        if kept.is_empty() {
            bail!("{title} has had no incident");
        }
        bail!("{title} has no incident {number} on record, only {}", kept.join(", "))
    }

    pub fn dump(job: &'a Job) -> anyhow::Result<Self> {
        let dump = job.status.dump.as_ref().map(Self::Dump);
        dump.with_context(|| {
            format!("{} has no dump; use `kubectl rankwarden dump` to take one", job.title())
        })
    }

    pub fn verdict(self) -> Option<&'a VerdictStatus> {
        match self {
            Self::Incident(IncidentStatus { verdict, .. })
            | Self::Dump(DumpStatus { verdict, .. })
            | Self::Suspicion(verdict) => Some(verdict),
            Self::Nothing => None,
        }
    }

    pub fn to_verdict(self) -> Verdict {
        let healthy = || Verdict::new(Cause::None, "The job has had no incident.");
        self.verdict().map_or_else(healthy, VerdictStatus::to_verdict)
    }

    /// The name of its evidence's folder, and what it was saved with.
    pub fn saved(self) -> Option<(String, Incident)> {
        let incident = match self {
            Self::Incident(incident) => incident.to_incident(),
            Self::Dump(dump) => dump.to_incident(),
            Self::Suspicion(_) | Self::Nothing => return None,
        };
        Some((format!("{}-{}", self.word(), incident.number), incident))
    }

    /// Where its evidence went.
    pub fn place(self) -> Option<&'a str> {
        match self {
            Self::Incident(incident) => incident.bundle.as_deref(),
            Self::Dump(dump) => Some(&dump.bundle),
            Self::Suspicion(_) | Self::Nothing => None,
        }
    }

    fn word(self) -> &'static str {
        match self {
            Self::Incident(_) => "incident",
            Self::Suspicion(_) => "suspicion",
            Self::Dump(_) => "dump",
            Self::Nothing => "none",
        }
    }

    /// For people. `now` is in Unix seconds.
    pub fn live(self, job: &Job, now: f64) -> Live {
        let status = &job.status;
        let when = |number, attempt, time| {
            format!("{number}, in attempt {attempt}, {} ago", age(now - seconds(time)))
        };
        let mut facts = Vec::from_iter(job.owner().map(|owner| ("owner", owner)));
        match self {
            Self::Incident(it) => {
                let said = when(it.number(), it.attempt, &it.acted_at);
                facts.push(("incident", format!("{said} ({})", it.acted_at.0)));
                facts.push(("decision", it.decision.clone()));
                facts.extend(it.quarantine.clone().map(|decision| ("quarantine", decision)));
                facts.extend(it.rescue.as_ref().map(|it| ("rescue", it.summary.clone())));
                if let Some(record) = job.record(it.number()).map(|it| &it.spec) {
                    // The verdict may have quoted them already.
                    let texts = || it.verdict.evidence.iter().chain([&it.verdict.summary]);
                    let is_told = |line: &String| texts().any(|text| text.contains(line));
                    for (label, lines) in [("stack", &record.stack), ("error", &record.error_lines)]
                    {
                        let labels = std::iter::once(label).chain(std::iter::repeat(""));
                        let lines = lines.iter().filter(|_| !lines.iter().all(is_told));
                        facts.extend(labels.zip(lines.cloned()));
                    }
                }
            }
            Self::Dump(it) => {
                let said = when(it.number as u32, it.attempt, &it.time);
                facts.push(("dump", format!("{said} ({})", it.time.0)));
            }
            Self::Suspicion(it) if it.cause != Cause::Straggler.to_string() => {
                // That condition's message goes on to say when rankwarden will act.
                let stalled = job.condition("Stalled").map_or("", |(_, message)| message);
                let when = stalled.strip_prefix(&it.summary).unwrap_or_default();
                facts.push((
                    "decision",
                    format!(
                        "None yet. If the job continues by itself, no incident is recorded.{when}"
                    ),
                ));
            }
            Self::Suspicion(_) | Self::Nothing => {}
        }
        // The message of a job that has stopped for this incident would say it all again.
        let is_told = self.verdict().is_some_and(|it| status.message.starts_with(&it.summary));
        facts.push(("now", if is_told { job.display_phase().into() } else { job.state() }));
        facts.extend((status.attempt > 0).then(|| ("attempt", status.attempt.to_string())));
        let checked = status.node_check.as_ref().map(|it| ("node check", &it.summary));
        let slow = status.slow_node.as_ref().map(|it| ("slow node", &it.summary));
        // A restart without an incident has one too.
        let rescue = status
            .rescue
            .as_ref()
            .filter(|rescue| status.incidents.iter().all(|it| it.rescue.as_ref() != Some(rescue)));
        let rescue = rescue.map(|it| ("last restart", &it.summary));
        for (label, summary) in checked.into_iter().chain(slow).chain(rescue) {
            let is_cited =
                self.verdict().is_some_and(|it| it.evidence.iter().any(|it| it.ends_with(summary)));
            facts.extend((!is_cited && !summary.is_empty()).then(|| (label, summary.clone())));
        }
        let is_active = !job.phase().is_final() && job.phase() != Phase::Suspended;
        for (name, when, label) in CAVEATS {
            let caveat = job.condition(name).filter(|(holds, _)| *holds == when && is_active);
            facts.extend(caveat.map(|(_, message)| (label, message.into())));
        }
        let others = status
            .incidents
            .iter()
            .filter(|it| self != Subject::Incident(it))
            .take(MAX_OTHERS)
            .map(|it| {
                let VerdictStatus { cause, summary, .. } = &it.verdict;
                format!("{}: {cause}: {summary}", when(it.number(), it.attempt, &it.acted_at))
            });
        let needs_action = match self {
            Self::Incident(it) if status.incidents.first() == Some(it) => {
                status.reason.as_deref() == Some("Observing")
                    || job.phase() == Phase::Failed && self.to_verdict().action == Action::Fail
            }
            _ => false,
        };
        let job = format!("{} in {}", job.title(), job.namespace());
        Live { job, facts, needs_action, others: others.collect() }
    }

    /// For programs: the fields of `analyze --json` and of `run --report`, and where they come from.
    pub fn data(self, job: &Job, verdict: &Verdict) -> Value {
        let mut data = match self.saved() {
            Some((_, incident)) => json!(Incident { verdict: verdict.clone(), ..incident }),
            None => json!(verdict),
        };
        data["source"] = self.word().into();
        if let Some(place) = self.place() {
            data["bundle"] = place.into();
        }
        if let Self::Incident(IncidentStatus { quarantine: Some(decision), .. }) = self {
            data["quarantine"] = decision.as_str().into();
        }
        if let Self::Incident(it) = self
            && let Some(record) = job.record(it.number())
        {
            (data["stack"], data["error_lines"]) =
                (json!(record.spec.stack), json!(record.spec.error_lines));
        }
        let JobStatus { phase, attempt, message, .. } = &job.status;
        data["job"] = json!({
            "kind": job.kind.resource().kind, "namespace": job.namespace(), "name": job.name(),
            "phase": phase, "attempt": attempt, "message": message,
        });
        if let Some(check) = &job.status.node_check {
            data["job"]["node_check"] = json!(check);
        }
        data
    }
}

/// As short as kubectl writes one, with a second unit while the first is small.
pub fn age(seconds: f64) -> String {
    let seconds = seconds as u64;
    let (minutes, hours, days) = (seconds / 60, seconds / 3600, seconds / 86_400);
    let both = |large, unit, small, rest| match small {
        0 => format!("{large}{unit}"),
        _ => format!("{large}{unit}{small}{rest}"),
    };
    match (minutes, hours) {
        (..2, _) => format!("{seconds}s"),
        (..10, _) => both(minutes, 'm', seconds % 60, 's'),
        (_, ..3) => format!("{minutes}m"),
        (_, ..8) => both(hours, 'h', minutes % 60, 'm'),
        (_, ..48) => format!("{hours}h"),
        (_, ..192) => both(days, 'd', hours % 24, 'h'),
        _ => format!("{days}d"),
    }
}

#[cfg(test)]
mod tests {
    use super::super::jobs::JobKind;
    use super::*;

    #[test]
    fn a_present_wait_comes_before_a_past_incident_but_not_before_one_that_stands() {
        let at = "2026-01-01T00:00:00Z";
        let incident = json!({"cause": "crashed", "action": "restart", "summary": "", "attempt": 1,
            "number": 1, "decision": "", "detectedAt": at, "actedAt": at});
        let wait = json!({"cause": "absent", "action": "restart", "summary": ""});
        for (reason, suspicion, source, needs_action) in [
            ("AttemptStarted", &json!(null), "incident", false),
            ("AttemptStarted", &wait, "suspicion", false),
            ("Observing", &wait, "incident", true),
            ("Holding", &wait, "incident", false),
        ] {
            let status = json!({"phase": "Running", "reason": reason, "attempt": 2, "message": "",
                "restarts": 1, "incidents": [incident], "suspicion": suspicion});
            let job = Job::sample(JobKind::Nccl, "job", json!({}), status);
            let subject = Subject::latest(&job.status);
            let live = subject.live(&job, 0.0);
            assert_eq!((subject.word(), live.needs_action), (source, needs_action), "{reason}");
            assert_eq!(live.others.len(), usize::from(source == "suspicion"));
        }
    }

    #[test]
    fn ages_are_kubectls() {
        let ages = [-5, 119, 120, 599, 600, 10_860, 28_800, 176_400, 691_200];
        assert_eq!(
            ages.map(|seconds| age(seconds.into())),
            ["0s", "119s", "2m", "9m59s", "10m", "3h1m", "8h", "2d1h", "8d"]
        );
    }
}
