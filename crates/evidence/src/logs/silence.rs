//! Finds a job that wrote nothing for a long time, and then reached its time limit.

use rankwarden_protocol::{Clue, Fact};

use super::activity::Quote;
use super::attempts::Attempt;
use super::clock::{HOUR, MINUTE, Timestamp};
use super::event::Segment;
use super::formats::slurm;
use super::outcome::{LAST_LINES, clue};
use super::rule::Meaning;

/// A shorter silence may be a checkpoint or an evaluation.
const MIN_SILENCE: i64 = 30 * MINUTE;
/// Hardly any job has a shorter time limit.
const MIN_TIME_LIMIT: i64 = 10 * MINUTE;

const ZONE_ADVICE: &str = "the last output is whole hours before the time limit: if the job and the \
                           scheduler use one time zone, the job hung; otherwise ask for more time";

/// Adds the job's last output to its `clues`. If the silence may be only a difference of time zones, the
/// advice for the time limit says so instead.
pub fn add_to(clues: &mut Vec<Clue>, attempt: &Attempt) {
    let Some(Silence { segment, last, millis, longest_pause }) = Silence::of(attempt) else {
        return;
    };
    if millis <= MIN_SILENCE.max(3 * longest_pause) {
        return;
    }
    let is_whole_hours =
        millis <= 14 * HOUR + MINUTE && millis % HOUR <= longest_pause + 2 * MINUTE;
    // Limits are often whole hours too, so a job that hangs as it starts is silent for just that long.
    let is_starting = |it: &Segment| {
        let span = last.at.zip(it.first).map(|(last, first)| last.since(first));
        it.activity.work.is_none() && span.is_none_or(|span| span < MIN_TIME_LIMIT)
    };
    if is_whole_hours && !attempt.all_segments().all(is_starting) {
        let limits = clues.iter_mut().filter(|it| it.fact == Fact::Evicted);
        limits.for_each(|it| it.advice = Some(ZONE_ADVICE.into()));
    } else {
        clues.push(clue(segment, last, Fact::Silent { millis }));
    }
}

/// The time from a job's last output to its time limit.
struct Silence<'a> {
    segment: &'a Segment,
    last: &'a Quote,
    millis: i64,
    /// The longest pause between its earlier lines.
    longest_pause: i64,
}

impl<'a> Silence<'a> {
    fn of(attempt: &'a Attempt) -> Option<Self> {
        let mut events = attempt.segments.iter().flat_map(|segment| &segment.events);
        let limit =
            events.find(|it| it.error().is_some_and(|it| it.means() == Meaning::TimeLimit))?;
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
        last.map(|(segment, last, millis)| Self { segment, last, millis, longest_pause })
    }
}
