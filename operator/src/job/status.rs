//! Between the coordinator's record and the job's status. Pure.

use std::time::Duration;

use rankwarden_coordinator::{Avoided, Dump, NodeCheck, Record, RestartHistory, SlowNode};
use rankwarden_protocol::{
    BundleId, Citation, Incident, Rank, Rescue, Slot, Verdict, parse_rank_ranges, rank_ranges,
    truncate,
};

use crate::api::{
    AvoidedNode, DumpStatus, IncidentStatus, JobStatus, NodeCheckStatus, RepeatedStall,
    RescueStatus, SlowNodeStatus, VerdictStatus, name, seconds, time, word,
};

/// With these limits a status stays below 150 KB, whatever its job prints.
const MAX_INCIDENTS: usize = 10;
const MAX_CITATIONS: usize = 10;
pub const MAX_TEXT: usize = 1000;

/// The status that stores `record`, and keeps the rest of the `old` one. `locate` says where
/// evidence goes.
pub fn of_record(
    record: &Record,
    old: &JobStatus,
    locate: impl Fn(BundleId) -> String,
) -> JobStatus {
    let mut incidents = old.incidents.clone();
    if let Some(incident) = &record.incident {
        let before = incidents.extract_if(.., |it| it.number() == incident.number).next();
        let bundle = match before {
            Some(before) if before.acted_at == time(incident.acted_at) => before.bundle,
            _ => Some(locate(BundleId::of(incident))),
        };
        let latest = IncidentStatus {
            verdict: of_verdict(&incident.verdict),
            number: incident.number as i32,
            observed: incident.observed,
            exit_code: incident.exit_code,
            quarantine: record.quarantine_decision.as_ref().map(|it| truncate(it, MAX_TEXT)),
            rescue: incident.rescue.as_ref().map(RescueStatus::from),
            bundle,
            attempt: incident.attempt as i32,
            decision: incident.decision.clone(),
            detected_at: time(incident.detected_at),
            acted_at: time(incident.acted_at),
        };
        incidents.insert(0, latest);
        incidents.truncate(MAX_INCIDENTS);
    }
    let dump = record.dump.as_ref().map(|Dump { id, incident }| match &old.dump {
        Some(old) if count(old.number) == incident.number => old.clone(),
        _ => DumpStatus {
            verdict: of_verdict(&incident.verdict),
            id: id.clone(),
            number: incident.number as i32,
            attempt: incident.attempt as i32,
            time: time(incident.acted_at),
            bundle: locate(BundleId::dump(incident.number)),
        },
    });
    let history = &record.history;
    let avoided = |it: &Avoided| AvoidedNode {
        name: it.node.clone(),
        required: it.is_required,
        until: time(it.until),
    };
    JobStatus {
        phase: name(record.phase),
        reason: Some(name(record.reason)),
        attempt: record.attempt as i32,
        ranks: record.world_size.map(|size| size as i32),
        active_slots: record.members.as_deref().map(all_ranges),
        restarts: history.restarts as i32,
        free_restarts: history.free_restarts as i32,
        active_since: record.active_since.map(time),
        start_time: record.started_at.map(time),
        master: record.master.map(|master| master.to_string()),
        incidents,
        repeated_stall: history.repeated_stall.as_ref().map(|(place, count)| RepeatedStall {
            place: truncate(place, MAX_TEXT),
            count: *count as i32,
        }),
        sustained_progress: history.sustained,
        longest_pause_seconds: Some(history.longest_pause.as_secs() as i64).filter(|it| *it > 0),
        has_trained: history.has_trained,
        last_error: history.last_error.clone(),
        last_node: history.last_node.clone(),
        unexplained_faults: Some(history.unexplained_faults as i32).filter(|it| *it > 0),
        node_check: record.node_check.as_ref().map(|it| NodeCheckStatus {
            number: it.number as i32,
            trigger: name(it.trigger),
            outcome: name(it.outcome),
            summary: it.summary.clone(),
            nodes: it.nodes.clone(),
        }),
        slow_node: record.slow_node.as_ref().map(|it| SlowNodeStatus {
            name: it.node.clone(),
            ranks: all_ranges(&it.ranks),
            state: name(it.state),
            summary: it.describe(),
        }),
        slow_ranks: Some(all_ranges(&record.slow_ranks)).filter(|it| !it.is_empty()),
        rescue: record.rescue.as_ref().map(RescueStatus::from),
        accused_nodes: record.blamed_nodes.clone(),
        moving_slots: Some(all_ranges(&record.moving)).filter(|it| !it.is_empty()),
        avoided_nodes: record.avoided.iter().map(avoided).collect(),
        restarted_for: record.restarted_for.clone(),
        dump,
        ..old.clone()
    }
}

/// The record that a status stores.
pub fn to_record(status: &JobStatus) -> Record {
    let (phase, latest) = (word(&status.phase), status.incidents.first());
    let (stall, dump) = (status.repeated_stall.as_ref(), status.dump.as_ref());
    let longest_pause = status.longest_pause_seconds.unwrap_or(0).max(0) as u64;
    Record {
        phase,
        reason: status.reason.as_deref().map(word).unwrap_or_default(),
        attempt: status.attempt.max(1) as u32,
        master: status.master.as_ref().and_then(|master| master.parse().ok()),
        world_size: status.ranks.map(count),
        members: status.active_slots.as_deref().map(parse_rank_ranges),
        started_at: status.start_time.as_ref().map(seconds),
        active_since: status.active_since.as_ref().map(seconds),
        history: RestartHistory {
            sustained: status.sustained_progress,
            restarts: count(status.restarts),
            free_restarts: count(status.free_restarts),
            has_trained: status.has_trained,
            unexplained_faults: status.unexplained_faults.map_or(0, count),
            last_error: status.last_error.clone(),
            last_node: status.last_node.clone(),
            repeated_stall: stall.map(|it| (it.place.clone(), count(it.count))),
            longest_pause: Duration::from_secs(longest_pause),
        },
        incident: latest.map(IncidentStatus::to_incident),
        blamed_nodes: status.accused_nodes.clone(),
        quarantine_decision: latest.and_then(|incident| incident.quarantine.clone()),
        moving: status.moving_slots.as_deref().map(parse_rank_ranges).unwrap_or_default(),
        avoided: status.avoided_nodes.iter().map(Avoided::from).collect(),
        restarted_for: status.restarted_for.clone(),
        dump: dump.map(|dump| Dump { id: dump.id.clone(), incident: dump.to_incident() }),
        node_check: status.node_check.as_ref().map(|it| NodeCheck {
            number: count(it.number),
            trigger: word(&it.trigger),
            outcome: word(&it.outcome),
            summary: it.summary.clone(),
            nodes: it.nodes.clone(),
        }),
        slow_node: status.slow_node.as_ref().map(|it| SlowNode {
            node: it.name.clone(),
            ranks: parse_rank_ranges(&it.ranks),
            state: word(&it.state),
        }),
        slow_ranks: status.slow_ranks.as_deref().map(parse_rank_ranges).unwrap_or_default(),
        rescue: status.rescue.as_ref().map(Rescue::from),
    }
}

impl From<&Rescue> for RescueStatus {
    fn from(it: &Rescue) -> Self {
        let signed = |number: u64| number.min(i64::MAX as u64) as i64;
        Self {
            attempt: it.attempt as i32,
            step: it.step.map(signed),
            steps_lost: it.steps_lost.map(signed),
            reason: it.reason.as_ref().map(|it| truncate(it, MAX_TEXT)),
            summary: truncate(&it.describe(), MAX_TEXT),
        }
    }
}

impl From<&RescueStatus> for Rescue {
    fn from(it: &RescueStatus) -> Self {
        let [step, steps_lost] = [it.step, it.steps_lost].map(|it| it.map(i64::unsigned_abs));
        let (attempt, reason) = (count(it.attempt), it.reason.clone());
        Self { attempt, step, steps_lost, reason, is_discarded: false }
    }
}

impl From<&AvoidedNode> for Avoided {
    fn from(it: &AvoidedNode) -> Self {
        Self { node: it.name.clone(), is_required: it.required, until: seconds(&it.until) }
    }
}

impl IncidentStatus {
    /// The incident, as far as a status keeps it.
    pub fn to_incident(&self) -> Incident {
        Incident {
            verdict: self.verdict.to_verdict(),
            number: self.number(),
            observed: self.observed,
            exit_code: self.exit_code,
            attempt: count(self.attempt),
            decision: self.decision.clone(),
            detected_at: seconds(&self.detected_at),
            acted_at: seconds(&self.acted_at),
            rescue: self.rescue.as_ref().map(Rescue::from),
        }
    }
}

impl DumpStatus {
    /// What its bundle holds in place of an incident.
    pub fn to_incident(&self) -> Incident {
        Incident {
            verdict: self.verdict.to_verdict(),
            number: count(self.number),
            ..Dump::incident(count(self.attempt), seconds(&self.time))
        }
    }
}

fn count(number: i32) -> u32 {
    number.max(0) as u32
}

/// Unlike the ranks of a verdict, these are acted on, and so are never cut short.
fn all_ranges(slots: &[Slot]) -> String {
    slots.chunk_by(|a, b| a + 1 == *b).map(rank_ranges).collect::<Vec<_>>().join(",")
}

pub fn of_verdict(verdict: &Verdict) -> VerdictStatus {
    let ranges = |ranks: &[Rank]| (!ranks.is_empty()).then(|| rank_ranges(ranks));
    let cite = |citation: &Citation| {
        truncate(&format!("{}: {}", citation.source, citation.detail), MAX_TEXT)
    };
    let short = |name: &Option<String>| name.as_ref().map(|name| truncate(name, 253));
    VerdictStatus {
        cause: verdict.cause.to_string(),
        culprit_ranks: ranges(&verdict.culprit_ranks),
        suspect_ranks: ranges(&verdict.suspect_ranks),
        action: verdict.action.to_string(),
        summary: truncate(&verdict.summary, MAX_TEXT),
        evidence: verdict.evidence.iter().take(MAX_CITATIONS).map(cite).collect(),
        node: short(&verdict.node),
        group: short(&verdict.group),
        gpu: short(&verdict.gpu),
    }
}

impl VerdictStatus {
    /// The verdict, as far as a status keeps it.
    pub fn to_verdict(&self) -> Verdict {
        let ranks =
            |ranges: &Option<String>| ranges.as_deref().map(parse_rank_ranges).unwrap_or_default();
        let cited = self.evidence.iter().filter_map(|text| text.split_once(": "));
        let cited = cited.map(|(from, fact)| Citation { source: from.into(), detail: fact.into() });
        Verdict {
            cause: word(&self.cause),
            culprit_ranks: ranks(&self.culprit_ranks),
            suspect_ranks: ranks(&self.suspect_ranks),
            action: word(&self.action),
            summary: self.summary.clone(),
            evidence: cited.collect(),
            node: self.node.clone(),
            group: self.group.clone(),
            gpu: self.gpu.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use rankwarden_coordinator::{CheckOutcome, CheckTrigger, Phase, Reason, SlowNodeState};
    use rankwarden_protocol::Cause;
    use serde_json::json;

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
            reason: Reason::Restarting,
            master: Some("[fd00::1]:20000".parse().unwrap()),
            world_size: Some(16),
            members: Some(vec![0, 4, 2, 3]),
            started_at: Some(1e9),
            active_since: Some(9e8),
            history: RestartHistory {
                sustained: true,
                restarts: 1,
                free_restarts: 2,
                has_trained: true,
                unexplained_faults: 1,
                last_error: Some("a.py:1 in f: KeyError".into()),
                last_node: Some("n1".into()),
                repeated_stall: Some(("a.py:1 in f".into(), 1)),
                longest_pause: Duration::from_secs(90),
            },
            incident: Some(Incident {
                verdict,
                number: attempt + 1,
                observed: true,
                exit_code: Some(3),
                attempt,
                decision: "Restarting.".into(),
                detected_at: 2e9,
                acted_at: 3e9,
                rescue: Some(Rescue {
                    attempt,
                    step: Some(70),
                    steps_lost: Some(0),
                    ..Rescue::default()
                }),
            }),
            blamed_nodes: vec!["n1".into()],
            quarantine_decision: Some("Quarantined n1.".into()),
            moving: (0..100).step_by(2).chain(200..300).collect(),
            avoided: vec![Avoided { node: "n2".into(), is_required: true, until: 4e9 }],
            restarted_for: Some("a".into()),
            dump: Some(Dump {
                id: "b".into(),
                incident: Incident { number: 2, ..Dump::incident(1, 2e9) },
            }),
            node_check: Some(NodeCheck {
                number: 2,
                trigger: CheckTrigger::Preflight,
                outcome: CheckOutcome::BadNode,
                summary: "Node n1 failed.".into(),
                nodes: vec!["n1".into()],
            }),
            slow_node: Some(SlowNode {
                node: "n3".into(),
                ranks: vec![4, 5],
                state: SlowNodeState::Cleared,
            }),
            slow_ranks: vec![4, 5, 9],
            rescue: Some(Rescue { attempt, reason: Some("NaN".into()), ..Rescue::default() }),
        }
    }

    #[test]
    fn a_new_operator_reads_the_record_that_an_old_one_stored() {
        let stored = json!(of_record(&stopping(2), &JobStatus::default(), |_| "here".into()));
        assert_eq!(stored["incidents"][0]["culpritRanks"], "2-3,9");
        assert_eq!(to_record(&serde_json::from_value(stored).unwrap()), stopping(2));
        assert_eq!(to_record(&JobStatus::default()), Record::default());
    }

    #[test]
    fn each_incident_is_listed_once_and_only_the_latest_stay() {
        let attempts = (1..=12).flat_map(|attempt| [attempt, attempt]);
        let status = attempts.fold(JobStatus::default(), |old, attempt| {
            of_record(&stopping(attempt), &old, |_| String::new())
        });
        assert!(status.incidents.iter().map(|incident| incident.attempt).eq((3..=12).rev()));
    }
}
