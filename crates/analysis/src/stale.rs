//! Leaves out the dumps that are not of the job in the logs.
//!
//! PyTorch writes every job's dumps to the same folder, so one may still hold those of an earlier job.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rankwarden_evidence::Summary;
use rankwarden_evidence::logs::{Fit, JobScope};
use rankwarden_protocol::{Case, Cause, Clue, Fact, Verdict};

/// The modification times of the files that were given, by their names.
pub type FileTimes<'a> = HashMap<&'a str, SystemTime>;

const DAY: Duration = Duration::from_secs(24 * 3600);

/// Removes them, and returns one warning for each reason. `logs` are the names of the logs.
pub fn remove(
    dumps: &mut Vec<(String, Summary)>,
    scope: &JobScope,
    logs: &[String],
    times: &FileTimes,
) -> Vec<String> {
    let log_times = logs.iter().filter(|_| !scope.is_dated).filter_map(|it| times.get(&**it));
    let log_time = log_times.min();
    let mut removed: BTreeMap<String, (String, usize)> = BTreeMap::new();
    dumps.retain(|(name, dump)| {
        let by_files = || older_file(dump, *times.get(&**name)?, *log_time?);
        let Some(reason) = misfit(dump, scope).or_else(by_files) else { return true };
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
pub const DOUBT: &str = "the dumps are left out: they do not agree with the logs, and may \
     be from another job; if they are from this job, analyze them alone";

/// The warning for dumps that are used with logs which give no time. It has the date for the user to check.
pub fn undated_warning(dumps: &[(String, Summary)]) -> Option<String> {
    let last = dumps.iter().filter_map(|(_, dump)| Some(dump.span()?.1)).max()?;
    let last = jiff::Timestamp::from_nanosecond(last.into()).ok()?.strftime("%F %R UTC");
    Some(format!(
        "the logs have no times, so check that the dumps are from this job: they end at {last}"
    ))
}

/// Whether dumps change the verdict on the `logs` from `alone` to `joined` without fitting them well enough.
pub fn are_doubtful(fit: Fit, logs: &Case, alone: &Verdict, joined: &Verdict) -> bool {
    let is_changed = (alone.cause, &alone.culprit_ranks) != (joined.cause, &joined.culprit_ranks);
    let is_victim = |clue: &Clue| matches!(clue.fact, Fact::Victim { .. } | Fact::TimedOut(_));
    let has_victims = logs.clues.iter().any(is_victim)
        || logs
            .ranks
            .iter()
            .any(|rank| rank.failure.as_ref().is_some_and(|it| it.symptom.is_some()));
    // A hang leaves room for whatever the dumps show, and it may end with a signal or a time limit.
    let logs_suffice = match alone.cause {
        _ if !alone.culprit_ranks.is_empty() => {
            !joined.culprit_ranks.iter().any(|rank| alone.culprit_ranks.contains(rank))
        }
        Cause::None => has_finished(logs),
        Cause::Unknown | Cause::Preempted => false,
        _ => !has_victims,
    };
    is_changed && (fit == Fit::Contradicted || (fit == Fit::Possible && logs_suffice))
}

/// The verdict on the logs `alone`. Logs that only break off do not show that doubtful dumps are wrong.
pub fn without_dumps(logs: &Case, alone: Verdict) -> Verdict {
    if alone.cause != Cause::None || has_finished(logs) {
        return alone;
    }
    let summary = "The dumps show a fault, but do not end at the same time as the logs, and \
         may be from another job.";
    Verdict { evidence: alone.evidence, ..Verdict::new(Cause::Unknown, summary) }
}

fn has_finished(logs: &Case) -> bool {
    logs.clues.iter().any(|clue| matches!(clue.fact, Fact::Finished | Fact::Succeeded))
}

/// For logs without times. The files' own times count only if the dump's has not been reset by a copy.
fn older_file(dump: &Summary, written: SystemTime, log_written: SystemTime) -> Option<String> {
    let last_entry = UNIX_EPOCH + Duration::from_nanos(dump.span()?.1);
    let is_original = written < last_entry + DAY;
    let is_older = log_written.duration_since(written).is_ok_and(|by| by > DAY);
    (is_original && is_older).then(|| "the dump was written over a day before the logs".into())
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
