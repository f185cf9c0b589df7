//! Leaves out the dumps that are not of the job in the logs.
//!
//! PyTorch writes every job's dumps to the same folder, so one may still hold those of an earlier job.

use std::collections::BTreeMap;

use rankwarden_evidence::Summary;
use rankwarden_evidence::logs::{JobScope, Tie};
use rankwarden_protocol::{Case, Cause, Clue, Fact, Verdict};

/// Removes them, and returns one warning for each reason.
pub fn remove(dumps: &mut Vec<(String, Summary)>, scope: &JobScope) -> Vec<String> {
    let mut removed: BTreeMap<String, (String, usize)> = BTreeMap::new();
    dumps.retain(|(name, dump)| {
        let Some(reason) = misfit(dump, scope) else { return true };
        removed.entry(reason).or_insert_with(|| (name.clone(), 0)).1 += 1;
        false
    });
    let warning = |(reason, (name, count))| match count {
        1 => format!("{name}: left out: {reason}"),
        _ => format!("{name} and {} more: left out: {reason}", count - 1),
    };
    removed.into_iter().map(warning).collect()
}

/// The warning for dumps that [`are_doubtful`].
pub const DOUBT: &str = "the dumps are left out: they tell another story than the logs, and may be of \
                         another job; if they are of this one, analyze them alone";

/// Whether dumps change the verdict on the `logs` from `alone` to `joined` with too little to tie them.
pub fn are_doubtful(tie: Tie, logs: &Case, alone: &Verdict, joined: &Verdict) -> bool {
    let is_changed = (alone.cause, &alone.culprit_ranks) != (joined.cause, &joined.culprit_ranks);
    let is_victim = |clue: &Clue| matches!(clue.fact, Fact::Victim { .. } | Fact::TimedOut(_));
    let has_victims = logs.clues.iter().any(is_victim)
        || logs
            .ranks
            .iter()
            .any(|rank| rank.failure.as_ref().is_some_and(|it| it.symptom.is_some()));
    // A hang leaves room for whatever the dumps show, and it may end with a signal or a time limit.
    let is_whole_story = match alone.cause {
        _ if !alone.culprit_ranks.is_empty() => {
            !joined.culprit_ranks.iter().any(|rank| alone.culprit_ranks.contains(rank))
        }
        Cause::None => has_finished(logs),
        Cause::Unknown | Cause::Preempted => false,
        _ => !has_victims,
    };
    is_changed && (tie == Tie::Broken || (tie == Tie::Open && is_whole_story))
}

/// The verdict on the logs `alone`. Logs that only break off do not show that doubtful dumps are wrong.
pub fn without_dumps(logs: &Case, alone: Verdict) -> Verdict {
    if alone.cause != Cause::None || has_finished(logs) {
        return alone;
    }
    let summary =
        "The dumps show a fault, but do not stop when the logs do, and may be of another job.";
    Verdict { evidence: alone.evidence, ..Verdict::new(Cause::Unknown, summary) }
}

fn has_finished(logs: &Case) -> bool {
    logs.clues.iter().any(|clue| matches!(clue.fact, Fact::Finished | Fact::Succeeded))
}

fn misfit(dump: &Summary, scope: &JobScope) -> Option<String> {
    if let Some((first, last)) = dump.span() {
        if scope.is_before(last) {
            return Some("the dump is from before the job in the logs".into());
        }
        if scope.is_after(first) {
            return Some("the dump is from after the job in the logs".into());
        }
    }
    let size = dump.exact_world_size()?;
    let shown = scope.other_world_size(size)?;
    Some(format!("the dump is of a job of {size} ranks, and the logs show {shown}"))
}
