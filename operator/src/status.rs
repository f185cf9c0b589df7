//! Between the coordinator's record and the job's status. Pure.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use rankwarden_coordinator::{Phase, Record};
use rankwarden_protocol::{
    Citation, Incident, Rank, Verdict, parse_rank_ranges, rank_ranges, truncate,
};
use serde::de::DeserializeOwned;

use crate::api::{IncidentStatus, NcclJobStatus, RepeatedStall, VerdictStatus};

/// With these limits a status stays below 150 KB, whatever its job prints.
const MAX_INCIDENTS: usize = 10;
const MAX_CITATIONS: usize = 10;
pub const MAX_TEXT: usize = 1000;

const PHASES: [(Phase, &str); 5] = [
    (Phase::Starting, "Starting"),
    (Phase::Running, "Running"),
    (Phase::Stopping, "Stopping"),
    (Phase::Succeeded, "Succeeded"),
    (Phase::Failed, "Failed"),
];

/// The status that stores `record`, keeping the incidents of the `old` one.
pub fn of_record(
    record: &Record,
    old: &NcclJobStatus,
    suspicion: Option<&Verdict>,
    message: &str,
) -> NcclJobStatus {
    let is_new = |incident: &&Incident| {
        old.incidents.first().is_none_or(|last| last.attempt != incident.attempt as i32)
    };
    let new = record.incident.as_ref().filter(is_new).map(|incident| IncidentStatus {
        verdict: of_verdict(&incident.verdict),
        attempt: incident.attempt as i32,
        decision: incident.decision.clone(),
        detected_at: time(incident.detected_at),
        acted_at: time(incident.acted_at),
    });
    NcclJobStatus {
        phase: PHASES
            .iter()
            .filter(|(phase, _)| *phase == record.phase)
            .map(|(_, name)| *name)
            .collect(),
        attempt: record.attempt as i32,
        message: truncate(message, MAX_TEXT),
        restarts: record.restarts_used as i32,
        start_time: record.started_at.map(time),
        master: record.master.map(|master| master.to_string()),
        suspicion: suspicion.map(of_verdict),
        incidents: new
            .into_iter()
            .chain(old.incidents.iter().cloned())
            .take(MAX_INCIDENTS)
            .collect(),
        repeated_stall: record.repeated_stall.as_ref().map(|(place, count)| RepeatedStall {
            place: truncate(place, MAX_TEXT),
            count: *count as i32,
        }),
    }
}

/// The record that a status stores.
pub fn to_record(status: &NcclJobStatus) -> Record {
    let seconds = |time: &Time| time.0.as_second() as f64;
    Record {
        phase: PHASES
            .iter()
            .find(|(_, name)| *name == status.phase)
            .map_or(Phase::Starting, |(phase, _)| *phase),
        attempt: status.attempt.max(1) as u32,
        master: status.master.as_ref().and_then(|master| master.parse().ok()),
        restarts_used: status.restarts.max(0) as u32,
        started_at: status.start_time.as_ref().map(seconds),
        repeated_stall: status
            .repeated_stall
            .as_ref()
            .map(|stall| (stall.place.clone(), stall.count.max(0) as u32)),
        incident: status.incidents.first().map(|incident| Incident {
            verdict: to_verdict(&incident.verdict),
            attempt: incident.attempt as u32,
            decision: incident.decision.clone(),
            detected_at: seconds(&incident.detected_at),
            acted_at: seconds(&incident.acted_at),
        }),
    }
}

fn of_verdict(verdict: &Verdict) -> VerdictStatus {
    let ranges = |ranks: &[Rank]| (!ranks.is_empty()).then(|| rank_ranges(ranks));
    let cite = |citation: &Citation| {
        truncate(&format!("{}: {}", citation.source, citation.detail), MAX_TEXT)
    };
    let name = |name: &Option<String>| name.as_ref().map(|name| truncate(name, 253));
    VerdictStatus {
        cause: verdict.cause.to_string(),
        culprit_ranks: ranges(&verdict.culprit_ranks),
        suspect_ranks: ranges(&verdict.suspect_ranks),
        action: verdict.action.to_string(),
        summary: truncate(&verdict.summary, MAX_TEXT),
        evidence: verdict.evidence.iter().take(MAX_CITATIONS).map(cite).collect(),
        node: name(&verdict.node),
        group: name(&verdict.group),
        gpu: name(&verdict.gpu),
    }
}

fn to_verdict(status: &VerdictStatus) -> Verdict {
    let ranks =
        |ranges: &Option<String>| ranges.as_deref().map(parse_rank_ranges).unwrap_or_default();
    let cited = status.evidence.iter().filter_map(|text| text.split_once(": "));
    Verdict {
        cause: word(&status.cause),
        culprit_ranks: ranks(&status.culprit_ranks),
        suspect_ranks: ranks(&status.suspect_ranks),
        action: word(&status.action),
        summary: status.summary.clone(),
        evidence: cited
            .map(|(source, detail)| Citation { source: source.into(), detail: detail.into() })
            .collect(),
        node: status.node.clone(),
        group: status.group.clone(),
        gpu: status.gpu.clone(),
    }
}

fn word<T: DeserializeOwned + Default>(name: &str) -> T {
    serde_json::from_value(name.into()).unwrap_or_default()
}

/// Kubernetes keeps whole seconds.
fn time(unix: f64) -> Time {
    Time(Timestamp::from_second(unix as i64).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use rankwarden_protocol::Cause;

    use super::*;

    fn stopping(attempt: u32) -> Record {
        let mut verdict = Verdict {
            culprit_ranks: vec![2, 3, 9],
            node: Some("n1".into()),
            ..Verdict::new(Cause::Absent, "Late.")
        };
        verdict.cite("stack of rank 2", "a.py:1 in f\nb.py:2 in g");
        Record {
            phase: Phase::Stopping,
            attempt,
            master: Some("[fd00::1]:20000".parse().unwrap()),
            restarts_used: 1,
            started_at: Some(1e9),
            repeated_stall: Some(("a.py:1 in f".into(), 1)),
            incident: Some(Incident {
                verdict,
                attempt,
                decision: "Restarting.".into(),
                detected_at: 2e9,
                acted_at: 3e9,
            }),
        }
    }

    #[test]
    fn a_new_operator_reads_the_record_that_an_old_one_stored() {
        let stored =
            serde_json::to_value(of_record(&stopping(2), &NcclJobStatus::default(), None, ""))
                .unwrap();
        assert_eq!(stored["incidents"][0]["culpritRanks"], "2-3,9");
        assert_eq!(to_record(&serde_json::from_value(stored).unwrap()), stopping(2));
        assert_eq!(to_record(&NcclJobStatus::default()), Record::default());
    }

    #[test]
    fn each_incident_is_listed_once_and_only_the_latest_stay() {
        let attempts = (1..=12).flat_map(|attempt| [attempt, attempt]);
        let status = attempts.fold(NcclJobStatus::default(), |old, attempt| {
            of_record(&stopping(attempt), &old, None, "")
        });
        assert!(status.incidents.iter().map(|incident| incident.attempt).eq((3..=12).rev()));
    }
}
