//! The clues that show whether an attempt was healthy: its last work, its finish, lines that look like
//! errors, and a long silence before its time limit.

use rankwarden_protocol::{Clue, Fact};

use super::activity::Quote;
use super::attempts::Attempt;
use super::clock::{HOUR, MINUTE, Timestamp};
use super::event::Segment;
use super::formats::slurm;
use super::pattern::regex;
use super::rule::Meaning;
use super::wording::states_death;

/// A file that shows no work cannot show that the job went on, so only its last lines count.
const LAST_LINES: u64 = 5;
/// In a file that shows no work, "Done" speaks of the whole job only within this many lines of the end.
const CLOSING_LINES: u64 = 30;
/// An error that is this many lines before a rank's own word of success did not end the job.
const STALE_LINES: u64 = 15;
const MAX_ERROR_LINES: usize = 6;
/// A shorter silence may be a checkpoint or an evaluation.
const MIN_SILENCE: i64 = 30 * MINUTE;

pub fn clues(attempt: &Attempt) -> Vec<Clue> {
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
        let lines =
            attempt.all_segments().flat_map(|it| error_lines(it, work.is_some(), worked_at));
        clues.extend(lines);
        clues.drain(..clues.len().saturating_sub(MAX_ERROR_LINES));
        if clues.is_empty() {
            clues.extend(closing(attempt, work.is_some()));
        }
        clues.extend(work.map(|(segment, quote)| clue(segment, quote, Fact::Working)));
    }
    clues.extend(silence(attempt));
    clues
}

fn last_of<'a>(
    attempt: &'a Attempt,
    get: fn(&Segment) -> Option<&Quote>,
) -> Option<(&'a Segment, &'a Quote)> {
    attempt.all_segments().filter_map(|segment| Some((segment, get(segment)?))).last()
}

fn success(Segment { activity, .. }: &Segment) -> Option<&Quote> {
    activity.success.as_ref().filter(|it| it.line + LAST_LINES > activity.last_line)
}

/// What a closing line shows: `Finished` if more than a script's word says so, and `Done` if the job is
/// over although its work is unfinished or was never seen.
fn closing(attempt: &Attempt, has_worked: bool) -> Option<Clue> {
    let success = last_of(attempt, success);
    let over = last_of(attempt, |Segment { activity, .. }| {
        let is_last = |it: &&Quote| it.line + CLOSING_LINES > activity.last_line;
        activity.over.as_ref().filter(|it| activity.work.is_some() || is_last(it))
    });
    let (segment, quote) = success.or(over)?;
    let is_reached = attempt.all_segments().any(|it| it.activity.totals.is_reached());
    // A program that says it is done may have stopped early on purpose.
    let mut unexplained = attempt.all_segments().filter(|it| self::success(it).is_none());
    let is_short = !is_reached && unexplained.any(|it| it.activity.totals.is_short());
    if is_reached || (success.is_some() && !is_short) {
        Some(clue(segment, quote, Fact::Finished))
    } else {
        (is_short || !has_worked).then(|| clue(segment, quote, Fact::Done))
    }
}

fn error_lines(
    segment: &Segment,
    has_worked: bool,
    worked_at: Option<Timestamp>,
) -> impl Iterator<Item = Clue> {
    let activity = &segment.activity;
    let stands = move |quote: &&Quote| match (&activity.work, quote.at.zip(worked_at)) {
        (Some(work), _) => quote.line > work.line || quote.line + LAST_LINES > activity.last_line,
        (None, Some((at, worked_at))) => at.since(worked_at) > -MINUTE,
        (None, None) => !has_worked || quote.line + LAST_LINES > activity.last_line,
    };
    let is_stale =
        |quote: &&Quote| success(segment).is_some_and(|it| it.line > quote.line + STALE_LINES);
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
    // After a broken line continuation, the shell tries to run the program's remaining flags.
    let is_stray = |it: &Quote| regex!(r": --[^ ]+: command not found").is_match(&it.text());
    quotes
        .filter(is_later)
        .filter(move |it| !is_stray(it))
        .map(|quote| clue(segment, quote, Fact::ErrorLine))
}

/// The last output of a job that then wrote nothing for a long time, until its time limit.
fn silence(attempt: &Attempt) -> Option<Clue> {
    let mut events = attempt.segments.iter().flat_map(|segment| &segment.events);
    let limit = events.find(|it| it.error().is_some_and(|it| it.means() == Meaning::TimeLimit))?;
    let ended = slurm::cancelled_at(&limit.text).and_then(Timestamp::opening)?;
    let (mut last, mut longest_pause) = (None::<(&Segment, &Quote, i64)>, 0);
    for segment in attempt.all_segments() {
        let activity = &segment.activity;
        let dated = activity.last_dated.as_ref();
        // Output without a time may have gone on until the end.
        let is_undated = match (dated, &activity.work) {
            (Some(dated), Some(work)) if work.line > dated.line => true,
            (Some(dated), _) => activity.last_undated > dated.line + LAST_LINES,
            (None, work) => work.is_some() || activity.mark.steps > 0,
        };
        if is_undated {
            return None;
        }
        let Some((quote, at)) = dated.and_then(|it| Some((it, it.at?))) else { continue };
        if last.is_none_or(|(.., silent)| ended.since(at) < silent) {
            last = Some((segment, quote, ended.since(at)));
        }
        longest_pause = longest_pause.max(activity.longest_pause);
    }
    let (segment, quote, silent) = last?;
    // The scheduler and the program may be in different time zones.
    let may_be_zone = silent <= 14 * HOUR + MINUTE && silent % HOUR <= longest_pause + 2 * MINUTE;
    let is_long = silent > MIN_SILENCE.max(3 * longest_pause) && !may_be_zone;
    is_long.then(|| clue(segment, quote, Fact::Silent { millis: silent }))
}

fn clue(segment: &Segment, quote: &Quote, fact: Fact) -> Clue {
    let source = format!("{}:{}", segment.file, quote.line);
    Clue { source, text: quote.text(), fact, ..Clue::default() }
}
