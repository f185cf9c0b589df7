//! The clues that show whether an attempt was healthy: its last work, its finish, and lines that look like
//! errors.

use std::collections::BTreeSet;

use rankwarden_protocol::{Clue, Fact};

use super::activity::Quote;
use super::attempts::Attempt;
use super::clock::{MINUTE, Timestamp};
use super::event::Segment;
use super::formats::slurm;
use super::wording::states_death;

/// A file that shows no work cannot show that the job went on, so only its last lines count.
pub const LAST_LINES: u64 = 5;
/// In a file that shows no work, "Done" speaks of the whole job only within this many lines of the end.
const CLOSING_LINES: u64 = 30;
/// An error that is this many lines before all ranks are done did not end the job.
const STALE_LINES: u64 = 15;
const MAX_ERROR_LINES: usize = 6;

pub fn clues(attempt: &Attempt, world_size: u32) -> Vec<Clue> {
    let finish = last_of(attempt, |it| it.activity.finish.as_ref());
    let work = last_of(attempt, |it| it.activity.work.as_ref());
    let mut clues = Vec::new();
    if let Some((segment, quote)) = finish {
        clues.extend(attempt.all_segments().flat_map(|it| errors_after(it, segment, quote)));
        clues.drain(..clues.len().saturating_sub(MAX_ERROR_LINES));
        if clues.is_empty() {
            clues.push(clue(segment, quote, Fact::Finished));
        }
    } else {
        let worked_at = work.and_then(|(_, quote)| quote.at);
        let done = all_ranks_done(attempt, world_size);
        let lines = attempt
            .all_segments()
            .flat_map(|it| error_lines(it, work.is_some(), worked_at, done.is_some()));
        clues.extend(lines);
        let crash = last_of(attempt, |it| it.activity.crash_above_work.as_ref());
        clues.extend(crash.map(|(segment, quote)| clue(segment, quote, Fact::ErrorLine)));
        clues.drain(..clues.len().saturating_sub(MAX_ERROR_LINES));
        if clues.is_empty() {
            let finished = done.map(|(segment, quote)| clue(segment, quote, Fact::Finished));
            clues.extend(finished.or_else(|| closing(attempt, work.is_some())));
        }
        clues.extend(work.map(|(segment, quote)| clue(segment, quote, Fact::Working)));
    }
    clues
}

fn last_of<'a>(
    attempt: &'a Attempt,
    get: fn(&Segment) -> Option<&Quote>,
) -> Option<(&'a Segment, &'a Quote)> {
    attempt.all_segments().filter_map(|segment| Some((segment, get(segment)?))).last()
}

fn rank_done(Segment { activity, .. }: &Segment) -> Option<&Quote> {
    activity.rank_done.as_ref().filter(|it| it.line + LAST_LINES > activity.last_line)
}

/// The line in which the last rank says that it is done. One rank does not speak for the others.
fn all_ranks_done<'a>(attempt: &'a Attempt, world_size: u32) -> Option<(&'a Segment, &'a Quote)> {
    let done: BTreeSet<_> = attempt.all_segments().flat_map(|it| &it.activity.done_ranks).collect();
    let size = world_size.max(**done.last()? + 1).max(2);
    last_of(attempt, rank_done).filter(|_| done.len() == size as usize)
}

/// What a script's closing line shows: `Finished` if the last step was taken, and `Unfinished` if the
/// work stops short or was never seen.
fn closing(attempt: &Attempt, has_worked: bool) -> Option<Clue> {
    let (segment, quote) = last_of(attempt, |Segment { activity, .. }| {
        let is_last = |it: &&Quote| it.line + CLOSING_LINES > activity.last_line;
        activity.over.as_ref().filter(|it| activity.work.is_some() || is_last(it))
    })?;
    let mut totals = attempt.all_segments().map(|it| it.activity.totals);
    if totals.clone().any(|it| it.is_reached()) {
        Some(clue(segment, quote, Fact::Finished))
    } else {
        let is_unfinished = !has_worked || totals.any(|it| it.is_short());
        is_unfinished.then(|| clue(segment, quote, Fact::Unfinished))
    }
}

fn error_lines(
    segment: &Segment,
    has_worked: bool,
    worked_at: Option<Timestamp>,
    are_all_done: bool,
) -> impl Iterator<Item = Clue> {
    let activity = &segment.activity;
    let stands = move |quote: &&Quote| match (&activity.work, quote.at.zip(worked_at)) {
        (Some(work), _) => quote.line > work.line || quote.line + LAST_LINES > activity.last_line,
        (None, Some((at, worked_at))) => at.since(worked_at) > -MINUTE,
        (None, None) => !has_worked || quote.line + LAST_LINES > activity.last_line,
    };
    let done = rank_done(segment).filter(|_| are_all_done);
    let is_stale = move |quote: &&Quote| done.is_some_and(|it| it.line > quote.line + STALE_LINES);
    let quotes = activity.error_lines.iter().map(|(quote, _)| quote);
    quotes
        .filter(stands)
        .filter(move |it| !is_stale(it))
        .map(|quote| clue(segment, quote, Fact::ErrorLine))
}

/// A job can still fail after its `finish`, as when it saves the model. That line is in `finisher`.
fn errors_after<'a>(
    segment: &'a Segment,
    finisher: &'a Segment,
    finish: &'a Quote,
) -> impl Iterator<Item = Clue> {
    let is_later = move |quote: &&Quote| match quote.at.zip(finish.at) {
        _ if std::ptr::eq(segment, finisher) => quote.line > finish.line,
        _ if segment.activity.finish.as_ref().is_some_and(|it| it.line > quote.line) => false,
        Some((at, finished_at)) => at.since(finished_at) > 0,
        None => quote.line + LAST_LINES > segment.activity.last_line && states_death(&quote.text()),
    };
    let quotes = segment.activity.error_lines.iter().map(|(quote, _)| quote);
    quotes
        .filter(is_later)
        .filter(|it| !slurm::only_ends_a_step(&it.text()))
        .map(|quote| clue(segment, quote, Fact::ErrorLine))
}

pub fn clue(segment: &Segment, quote: &Quote, fact: Fact) -> Clue {
    let source = format!("{}:{}", segment.file, quote.line);
    Clue { source, text: quote.text(), fact, ..Clue::default() }
}
