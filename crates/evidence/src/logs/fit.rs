//! What shows that dumps are of the job in some logs, and not of another one of the same day.
//!
//! Logs give no time zone. But every zone is a multiple of 15 minutes from UTC, so the minutes and seconds of
//! one event must agree in both.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use rankwarden_protocol::{Case, Moment, Position};

use super::attempts::Attempt;
use super::clock::{HOUR, MINUTE, SECOND, Timestamp};
use super::event::EventKind;
use super::formats::watchdog::timed_out_after;
use super::rank_map::events;

const ZONE_STEP: i64 = 15 * MINUTE;
/// The largest zone, and a day for the end of February.
const MAX_OFFSET: i64 = 39 * HOUR;
/// How far clocks and loggers may lag.
const SKEW: i64 = 10 * SECOND;
/// A job's last collective is at most this long after the line of progress that was due next.
const SLACK: i64 = 2 * MINUTE;
/// The most events of each kind that are compared.
const MAX_EVENTS: usize = 256;

/// How well some dumps fit the logs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fit {
    /// They hold a collective that timed out in the logs.
    Confirmed,
    /// Nothing speaks against them.
    Possible,
    /// They lack the collectives that timed out, or do not stop when the job did.
    Contradicted,
}

/// The events in an attempt's logs that its dumps must show too.
#[derive(Debug, Default)]
pub struct LoggedEvents {
    /// By sequence number, when the collectives that timed out were issued.
    numbered: BTreeMap<u64, Vec<Window>>,
    /// The same for timeouts that give no number.
    waits: Vec<Window>,
    /// When the job may have issued its last collective. Empty unless its work or a wait is dated.
    stops: Vec<Window>,
}

/// Milliseconds around a time in a log.
#[derive(Debug)]
struct Window(Timestamp, RangeInclusive<i64>);

impl Window {
    fn before(at: Timestamp, waited: i64) -> Self {
        Self(at, -waited - SKEW..=-waited + SKEW)
    }

    /// Whether it holds a dump's time in some zone. `None` if that is no date.
    fn holds(&self, time: u64) -> Option<bool> {
        let Self(at, range) = self;
        let late = Timestamp::of_dump(time, 0)?.since(*at) - range.start();
        let length = range.end() - range.start();
        Some(late.abs() <= MAX_OFFSET + length && late.rem_euclid(ZONE_STEP) <= length)
    }
}

impl LoggedEvents {
    pub(super) fn of(attempt: &Attempt) -> Self {
        let (mut logged, mut ends) = (Self::default(), Vec::new());
        for (_, event) in events(attempt) {
            match &event.kind {
                EventKind::TimedOut(work) if logged.numbered.len() < MAX_EVENTS => {
                    let windows = logged.numbered.entry(work.seq).or_default();
                    let at = event.at.filter(|_| work.waited > 0 && windows.len() < MAX_EVENTS);
                    windows.extend(at.map(|at| Window::before(at, work.waited)));
                }
                EventKind::Error(error) if !error.outlived => {
                    let wait = event.at.zip(timed_out_after(&event.text));
                    logged.waits.extend(wait.map(|(at, waited)| Window::before(at, waited)));
                }
                _ => {}
            }
            ends.extend(event.at.filter(|_| event.is_fatal()).map(|it| Window(it, -MINUTE..=SKEW)));
        }
        for activity in attempt.all_segments().map(|segment| &segment.activity) {
            let Some(worked) = activity.work.as_ref().and_then(|work| work.at) else { continue };
            let times = activity.last_dated.iter().filter_map(|it| it.at).chain([worked]);
            logged
                .stops
                .extend(times.map(|at| Window(at, -MINUTE..=activity.longest_pause + SLACK)));
        }
        logged.waits.truncate(MAX_EVENTS);
        logged.stops.truncate(MAX_EVENTS);
        if !logged.stops.is_empty() || !logged.waits.is_empty() {
            logged.stops.extend(ends.into_iter().take(MAX_EVENTS));
        }
        logged
    }

    /// How well the joined dumps fit, taken together: a rank that is late has no part in any timeout.
    pub fn fit(&self, dumps: &Case) -> Fit {
        let moments = dumps.timelines.iter().map(|timeline| &timeline.moments);
        let mut recent = moments.clone().flatten().map(|it| (it.seq + 1, it.issued_at));
        if !self.numbered.is_empty() {
            let mut same = recent.filter_map(|(seq, time)| Some((self.numbered.get(&seq)?, time)));
            let fits = |(windows, time): (&Vec<Window>, u64)| {
                windows.is_empty() || windows.iter().any(|it| it.holds(time) != Some(false))
            };
            let mut positions =
                dumps.ranks.iter().flat_map(|rank| &rank.comms).flat_map(|comm| &comm.position);
            let is_due = |position| self.numbered.keys().any(|seq| is_due(position, *seq));
            // Sends and receives are numbered in several ways.
            let is_exchange = |it: &Moment| !it.finished && it.signature.op.is_point_to_point();
            return match same.clone().next() {
                Some(_) if same.any(fits) => Fit::Confirmed,
                None if positions.any(is_due) || moments.flatten().any(is_exchange) => {
                    Fit::Possible
                }
                _ => Fit::Contradicted,
            };
        }
        if recent.any(|(_, time)| self.waits.iter().any(|it| it.holds(time) == Some(true))) {
            return Fit::Confirmed;
        }
        let ends = moments.filter_map(|moments| Some(moments.last()?.issued_at));
        let mut fits = ends.flat_map(|end| self.stops.iter().filter_map(move |it| it.holds(end)));
        let is_compared = fits.clone().next().is_some();
        if is_compared && !fits.any(|it| it) { Fit::Contradicted } else { Fit::Possible }
    }
}

/// Whether a rank has yet to finish the collective with this number from 1, and has issued the one before.
fn is_due(position: &Position, seq: u64) -> bool {
    let issued = position.issued(None);
    (position.oldest().map_or(issued, |oldest| oldest.seq)..=issued)
        .contains(&seq.saturating_sub(1))
}
