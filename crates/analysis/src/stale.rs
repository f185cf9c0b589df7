//! Leaves out the dumps that are not of the job in the logs.
//!
//! PyTorch writes every job's dumps to the same folder, so one may still hold those of an earlier job.

use std::collections::BTreeMap;

use rankwarden_evidence::Summary;
use rankwarden_evidence::logs::{JobScope, Log};

/// Removes them, and returns one warning for each reason.
pub fn remove(dumps: &mut Vec<(String, Summary)>, logs: &[Log]) -> Vec<String> {
    let scope = JobScope::of(logs);
    let mut removed: BTreeMap<String, (String, usize)> = BTreeMap::new();
    dumps.retain(|(name, dump)| {
        let Some(reason) = misfit(dump, &scope) else { return true };
        removed.entry(reason).or_insert_with(|| (name.clone(), 0)).1 += 1;
        false
    });
    let warning = |(reason, (name, count))| match count {
        1 => format!("{name}: left out: {reason}"),
        _ => format!("{name} and {} more: left out: {reason}", count - 1),
    };
    removed.into_iter().map(warning).collect()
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
