//! Notices when the logs are not all of one job.

use std::collections::{BTreeSet, HashMap};

use super::attempts::{Attempt, attempt_number, job_id};
use super::clock::HOUR;
use super::event::{EventKind, Segment};

/// Logs of one job overlap in time, even if they are written in different time zones.
const MAX_GAP: i64 = 48 * HOUR;

/// A warning for the user, given the attempts with the judged one last.
pub fn warning(attempts: &[Attempt]) -> Option<String> {
    let (last, earlier) = attempts.split_last()?;
    if let Some((a, b, why)) = conflict(last) {
        return Some(format!(
            "{a} and {b} seem to be from different jobs: {why}; give the files of one job"
        ));
    }
    let judged: BTreeSet<_> = last.all_segments().map(|segment| &segment.file).collect();
    let files = earlier.iter().flat_map(Attempt::all_segments).map(|segment| &segment.file);
    let others: BTreeSet<_> =
        files.filter(|it| !judged.contains(it) && attempt_number(it).is_none()).collect();
    let more =
        if others.len() > 1 { format!(" and {} more", others.len() - 1) } else { String::new() };
    let (judged, other) = (judged.first()?, others.first()?);
    Some(format!(
        "the files are from several jobs or runs; only the last is analyzed, with {judged} and \
         without {other}{more}"
    ))
}

/// Two files of one attempt that do not fit together, and why.
fn conflict<'a>(attempt: &'a Attempt) -> Option<(&'a str, &'a str, &'static str)> {
    let differing = |value: &dyn Fn(&Segment) -> Option<u64>, why| {
        let mut values = attempt.all_segments().filter_map(|it| Some((&*it.file, value(it)?)));
        let (first, known) = values.next()?;
        values
            .find(|(file, value)| *file != first && *value != known)
            .map(|(file, _)| (first, file, why))
    };
    differing(&|it| job_id(&it.file), "their names have different job ids")
        .or_else(|| differing(&world_size, "they give different world sizes"))
        .or_else(|| far_apart(attempt))
        .or_else(|| reported_twice(attempt))
}

/// The size that ranks give in their first lines.
fn world_size(segment: &Segment) -> Option<u64> {
    let sizes = segment.events.iter().filter_map(|event| match event.kind {
        EventKind::WorldSize { world } if event.who.rank.is_some() => Some(u64::from(world)),
        _ => None,
    });
    sizes.max()
}

fn far_apart<'a>(attempt: &'a Attempt) -> Option<(&'a str, &'a str, &'static str)> {
    let spans = attempt.all_segments().filter_map(|it| Some((&*it.file, it.first?, it.last?)));
    let (_, zero, _) = spans.clone().next()?;
    let mut spans: Vec<_> =
        spans.map(|(file, first, last)| (first.since(zero), last.since(zero), file)).collect();
    spans.sort_unstable();
    let (_, mut end, earliest) = spans[0];
    for (first, last, file) in spans {
        if first > end + MAX_GAP {
            return Some((earliest, file, "they were written days apart"));
        }
        end = end.max(last);
    }
    None
}

fn reported_twice<'a>(attempt: &'a Attempt) -> Option<(&'a str, &'a str, &'static str)> {
    let mut reports = HashMap::new();
    for segment in &attempt.segments {
        for event in segment.events.iter().filter(|it| matches!(it.kind, EventKind::Exit(_))) {
            let Some((rank, pid)) = event.who.rank.zip(event.who.pid) else { continue };
            let (file, known) = *reports.entry(rank).or_insert((&*segment.file, pid));
            if known != pid && file != segment.file {
                return Some((
                    file,
                    &segment.file,
                    "one rank ends in both, as different processes",
                ));
            }
        }
    }
    None
}
