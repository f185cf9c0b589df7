//! The `incident.json` that a sidecar saves for its slot before it stops an attempt.

use std::cmp::Reverse;

use rankwarden_protocol::{
    Case, Cause, Collective, FailureOrigin, Incident, MAX_RANKS, Moment, RankEvidence, Timeline,
};
use serde::Deserialize;

/// An incident, and the evidence of one or more slots.
#[derive(Debug, Deserialize)]
pub struct Bundle {
    /// What was decided.
    pub incident: Incident,
    /// What the ranks were doing.
    pub ranks: Vec<RankEvidence>,
}

/// Why a bundle could not be read.
#[derive(Debug, thiserror::Error)]
#[error("it is not a complete incident: {0}")]
pub struct BundleError(#[from] serde_json::Error);

impl Bundle {
    /// Reads one slot's `incident.json`.
    pub fn from_json(json: &[u8]) -> Result<Self, BundleError> {
        let mut bundle: Self = serde_json::from_slice(json)?;
        // Earlier bundles mark a launcher's failure with the cause `unknown`.
        for failure in bundle.ranks.iter_mut().filter_map(|rank| rank.failure.as_mut()) {
            if failure.cause.take_if(|cause| *cause == Cause::Unknown).is_some() {
                failure.origin = FailureOrigin::Launcher;
            }
        }
        Ok(bundle)
    }

    /// Whether both are of one incident. Times read back from a job's status have whole seconds.
    pub fn is_with(&self, other: &Self) -> bool {
        let key = |bundle: &Self| (bundle.incident.attempt, bundle.incident.acted_at as i64);
        key(self) == key(other)
    }

    /// Joins the slots of the last incident among `bundles`.
    pub fn latest(mut bundles: Vec<Self>) -> Option<Self> {
        bundles.sort_by(|a, b| {
            let (a, b) = (&a.incident, &b.incident);
            a.acted_at.total_cmp(&b.acted_at).then(a.attempt.cmp(&b.attempt))
        });
        let mut latest = bundles.pop()?;
        bundles.retain(|bundle| bundle.is_with(&latest));
        latest.ranks.extend(bundles.into_iter().flat_map(|bundle| bundle.ranks));
        latest.ranks.retain(|evidence| evidence.rank < MAX_RANKS);
        // Prefer a pod's own copy of a rank: unlike the operator's, it has histories and stacks.
        let histories = |evidence: &RankEvidence| {
            let positions = evidence.comms.iter().flat_map(|comm| &comm.position);
            positions.filter(|position| position.history.is_some()).count()
        };
        latest.ranks.sort_by_key(|evidence| {
            (evidence.rank, Reverse(histories(evidence)), evidence.stack.is_none())
        });
        latest.ranks.dedup_by_key(|evidence| evidence.rank);
        Some(latest)
    }

    /// The evidence, in a job as large as it and the verdict show.
    pub fn into_case(self) -> Case {
        let verdict = &self.incident.verdict;
        let named = verdict.culprit_ranks.iter().chain(&verdict.suspect_ranks).copied();
        let ranks = named.chain(self.ranks.iter().map(|evidence| evidence.rank));
        let sizes = self.ranks.iter().flat_map(|evidence| &evidence.comms).map(|comm| comm.size);
        let world_size = ranks.map(|rank| rank.saturating_add(1)).chain(sizes).max().unwrap_or(0);
        Case {
            world_size: world_size.min(MAX_RANKS),
            timelines: self.ranks.iter().map(timeline).collect(),
            ranks: self.ranks,
            ..Case::default()
        }
    }
}

/// Histories have no times, and no order across communicators: unfinished collectives come last.
fn timeline(evidence: &RankEvidence) -> Timeline {
    let share = (Timeline::LENGTH / evidence.comms.len().max(1)).max(1);
    let mut moments = Vec::new();
    for (comm, state) in (0..).zip(&evidence.comms) {
        let Some(position) = &state.position else { continue };
        let mut history = position.history.clone().unwrap_or_default();
        let done = position.oldest().map_or(history.len(), |oldest| {
            history.iter().position(|known| *known == oldest).unwrap_or_else(|| {
                history.insert(0, oldest);
                0
            })
        });
        let from = history.len().saturating_sub(share).min(done.saturating_sub(share / 2));
        let shown = history.into_iter().enumerate().skip(from).take(share);
        moments.extend(shown.map(|(at, Collective { seq, signature })| {
            let moment = Moment { comm, seq, signature, finished: at < done, ..Moment::default() };
            (position.order.filter(|_| at >= done), moment)
        }));
    }
    moments.sort_by_key(|(order, moment)| (!moment.finished, *order));
    let oldest = moments.iter().position(|(_, moment)| !moment.finished).unwrap_or(moments.len());
    let from = moments.len().saturating_sub(Timeline::LENGTH).min(oldest);
    let moments = moments.into_iter().skip(from).take(Timeline::LENGTH);
    Timeline { rank: evidence.rank, moments: moments.map(|(_, moment)| moment).collect() }
}
