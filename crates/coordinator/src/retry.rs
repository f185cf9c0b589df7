//! Whether a restart can help. The user has allowed the restarts, so in doubt they are used.

use std::collections::BTreeSet;

use rankwarden_protocol::{Cause, Frame, RankEvidence, Slot, Verdict, truncate};

use crate::hints;
use crate::nodes::NodeLookup;
use crate::stats::START_UP_OPERATIONS;
use crate::view::View;

/// Describes the culprit's error and how far the attempt came. If two attempts in a row end with the
/// same description, a third would too. `None` where that cannot be said.
pub fn error_fingerprint(
    verdict: &Verdict,
    culprits: &[&RankEvidence],
    all: &[&RankEvidence],
) -> Option<String> {
    use Cause::{Crashed, CudaError, Nan, OutOfMemory};
    let cause = verdict.cause;
    // The next attempt may resume from a checkpoint, and count its collectives from there.
    let may_have_saved = all.iter().any(|rank| rank.wrote_files);
    if cause == Cause::Mismatch {
        return (!may_have_saved).then(|| truncate(&verdict.summary, 500));
    }
    if !matches!(cause, Crashed | CudaError | Nan | OutOfMemory) {
        return None;
    }
    let (rank, failure) = culprits.iter().find_map(|rank| Some((rank, rank.failure.as_ref()?)))?;
    if failure.symptom.is_some() || failure.is_io && cause == Crashed {
        return None;
    }
    // An error without a place cannot be told from another with the same words.
    let place = Frame::place(&failure.frames)?;
    let position = match hints::step(all) {
        Some(step) => format!("at step {step}"),
        None if may_have_saved => return None,
        None => format!("after {} collectives", rank.operations),
    };
    // The sizes in that message change from one attempt to the next.
    let message = if cause == OutOfMemory { "out of memory" } else { &failure.message };
    Some(truncate(&format!("{position}, {place}: {message}"), 500))
}

/// A `config` error that may be a node's, as when the node has lost a GPU.
pub struct NodeConfigError {
    /// The slots to move.
    pub slots: Vec<Slot>,
    /// As from [`error_fingerprint`].
    pub description: String,
}

/// `None` if the error is more likely the job's own: it has never trained, and the error is on its
/// only node, on several, or has come before.
pub fn node_config_error(
    view: &View,
    all: &[&RankEvidence],
    node_of: NodeLookup,
) -> Option<NodeConfigError> {
    let View { membership, record, .. } = *view;
    let place = |slot: Slot| node_of(slot).map_or_else(|| format!("node {slot}"), |info| info.node);
    let has_error = |rank: &&&RankEvidence| {
        rank.failure.as_ref().is_some_and(|failure| failure.cause == Some(Cause::Config))
    };
    let failed = all.iter().filter(has_error).filter_map(|it| membership.slot_of(it.rank));
    let nodes: BTreeSet<_> = failed.map(place).collect();
    let is_failed = |slot: &Slot| nodes.contains(&place(*slot));
    let all_slots = view.all_slots();
    let slots: Vec<_> = all_slots.iter().copied().filter(is_failed).collect();
    let is_one_of_several = nodes.len() == 1 && slots.len() < all_slots.len();
    let is_first = record.incident.as_ref().is_none_or(|it| it.verdict.cause != Cause::Config);
    let has_trained =
        record.history.has_trained || all.iter().all(|it| it.operations >= START_UP_OPERATIONS);
    let may_be_theirs = has_trained || is_one_of_several && is_first;
    let description =
        truncate(&format!("a config error on {}", Vec::from_iter(nodes).join(", ")), 500);
    (may_be_theirs && !slots.is_empty()).then_some(NodeConfigError { slots, description })
}
