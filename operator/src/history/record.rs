//! The `Incident` resource for one of a job's incidents. Pure.

use k8s_openapi::api::core::v1::ObjectReference;
use kube::ResourceExt;
use rankwarden_coordinator::may_be_the_nodes_fault;
use rankwarden_protocol::{Fact, RankEvidence, Verdict, truncate};

use crate::api::{
    INCIDENT_JOB_LABEL, Incident, IncidentJob, IncidentSpec, IncidentStatus, Owner, job_label, word,
};
use crate::profile::JobProfile;

/// On those that have a `program`, so that a new leader can list them alone.
pub const COUNTS_LABEL: &str = "rankwarden.dev/counts-against-node";

/// With these limits and those of a status, a record stays below 24 KB.
const MAX_FRAMES: usize = 20;
const MAX_ERROR_LINES: usize = 10;
const MAX_LINE: usize = 300;

/// What a status does not keep of the first culprit.
#[derive(Clone, Debug, Default)]
pub struct CulpritDetails {
    stack: Vec<String>,
    error_lines: Vec<String>,
}

impl CulpritDetails {
    /// `ranks` are sorted.
    pub fn of(verdict: &Verdict, ranks: &[&RankEvidence]) -> Self {
        let find = |rank: &u32| ranks.binary_search_by_key(rank, |it| it.rank).ok();
        let Some(at) = verdict.culprit_ranks.iter().find_map(find) else { return Self::default() };
        let RankEvidence { failure, stack, clues, .. } = ranks[at];
        let traceback = failure.as_ref().map(|it| &it.frames).filter(|it| !it.is_empty());
        let frames = traceback.or(stack.as_ref()).into_iter().flatten().take(MAX_FRAMES);
        let is_error = |fact: &Fact| {
            matches!(fact, Fact::Failed | Fact::Error { .. } | Fact::Gpu { .. } | Fact::HostMemory)
        };
        let of_clues = clues.iter().filter(|it| is_error(&it.fact)).map(|it| &it.text);
        let mut lines: Vec<_> = (of_clues.chain(failure.as_ref().map(|it| &it.message)))
            .flat_map(|text| text.lines())
            .map(|line| truncate(line, MAX_LINE))
            .collect();
        lines.dedup();
        Self {
            stack: frames.map(|frame| truncate(&frame.to_string(), MAX_LINE)).collect(),
            error_lines: lines.split_off(lines.len().saturating_sub(MAX_ERROR_LINES)),
        }
    }
}

pub fn counts_against_node(incident: &IncidentStatus, profile: &JobProfile) -> bool {
    profile.is_spread
        && !incident.observed
        && incident.verdict.node.is_some()
        && may_be_the_nodes_fault(word(&incident.verdict.cause))
}

pub fn new(
    job: &ObjectReference,
    profile: &JobProfile,
    incident: &IncidentStatus,
    details: CulpritDetails,
    evidence_key: Option<String>,
) -> Incident {
    let text = |it: &Option<String>| it.clone().unwrap_or_default();
    let owner = profile.owner.as_ref().map(|it| Owner {
        api_version: text(&it.api_version),
        kind: text(&it.kind),
        name: text(&it.name),
    });
    let (name, uid) = (text(&job.name), text(&job.uid));
    let label = job_label(owner.as_ref().map_or(&name, |it| &it.name)).to_owned();
    let counts = counts_against_node(incident, profile);
    let mut record = Incident::new(
        &format!("{name}-{uid:.8}-{}", incident.number),
        IncidentSpec {
            job: IncidentJob { kind: text(&job.kind), name, uid, owner },
            incident: incident.clone(),
            stack: details.stack,
            error_lines: details.error_lines,
            program: counts.then(|| profile.program.clone()),
            evidence_key,
        },
    );
    record.metadata.namespace = job.namespace.clone();
    record.labels_mut().insert(INCIDENT_JOB_LABEL.into(), label);
    record.labels_mut().extend(counts.then(|| (COUNTS_LABEL.into(), "true".into())));
    record
}

#[cfg(test)]
mod tests {
    use rankwarden_protocol::Cause;
    use serde_json::json;

    use super::*;
    use crate::pod::object;

    #[test]
    fn only_the_culprits_details_are_kept_and_they_are_bounded() {
        let frames = vec![json!({"file": "f".repeat(999), "line": 1, "function": "g"}); 999];
        let message =
            (0..999).map(|line| format!("{line} {}\n", "x".repeat(999))).collect::<String>();
        let culprit = object(json!({"rank": 3, "failure": {"message": message, "frames": frames}}));
        let ranks = [&RankEvidence::default(), &culprit];
        let verdict = |ranks| Verdict { culprit_ranks: ranks, ..Verdict::new(Cause::Crashed, "") };
        let CulpritDetails { stack, error_lines } = CulpritDetails::of(&verdict(vec![3]), &ranks);
        assert!(error_lines.last().unwrap().starts_with("998 "));
        assert!((8000..10_000).contains(&json!([stack, error_lines]).to_string().len()));
        assert!(CulpritDetails::of(&verdict(Vec::new()), &ranks).stack.is_empty());
    }
}
