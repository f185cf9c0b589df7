//! When a job ran and how large it was, as far as its logs show that for certain.

use std::collections::BTreeSet;

use rankwarden_protocol::TimedOut;

use super::attempts::Attempt;
use super::clock::{HOUR, Timestamp};
use super::event::{Event, EventKind};
use super::fit::LoggedEvents;

/// Most logs give local time without its zone, which is at most 14 hours from UTC.
const ZONE_MARGIN: i64 = 15 * HOUR;
/// A log's only dated lines may be those that end a long hang.
const HANG_MARGIN: i64 = 5 * 24 * HOUR;
/// Times have no year, so the end of a job that ran for over half of one looks earlier than its start.
const MAX_AGE: i64 = 90 * 24 * HOUR;

/// What a dump must fit to be of the same job as some logs.
#[derive(Debug, Default)]
pub struct JobScope {
    /// The earliest time at which the last attempt started or issued a collective.
    working: Option<Timestamp>,
    first: Option<Timestamp>,
    last: Option<Timestamp>,
    /// Whether the logs are dated up to the job's end.
    has_dated_end: bool,
    /// The world sizes that ranks state.
    stated: BTreeSet<u32>,
    /// The sizes of NCCL's communicators.
    communicators: BTreeSet<u32>,
    /// One more than the highest rank that is named at all, and than the highest that timed out.
    named: u32,
    timed_out: u32,
    /// Whether any line has a time.
    pub is_dated: bool,
    /// The events that the job's dumps must show too.
    pub events: LoggedEvents,
}

impl JobScope {
    /// Only files that say something about a job give its span.
    pub(super) fn of(attempt: &Attempt) -> Self {
        let mut scope = Self { events: LoggedEvents::of(attempt), ..Self::default() };
        scope.is_dated = attempt.all_segments().any(|it| it.first.is_some());
        let (mut failure, mut has_undated_failure) = (None, false);
        for segment in attempt.segments.iter().filter(|it| !it.events.is_empty()) {
            scope.first = earlier(scope.first, segment.first);
            scope.last = later(scope.last, segment.last);
            segment.events.iter().for_each(|event| scope.add(event));
            let is_failure =
                |it: &&Event| it.is_fatal() || matches!(it.kind, EventKind::TimedOut(_));
            let mut failures = segment.events.iter().filter(is_failure).peekable();
            let has_failures = failures.peek().is_some();
            let latest = failures.map(|event| event.at).fold(None, later);
            has_undated_failure |= has_failures && latest.is_none();
            failure = later(failure, latest);
        }
        let after_failure = scope.last.zip(failure).map(|(last, failure)| last.since(failure));
        scope.has_dated_end = !has_undated_failure && after_failure.is_some_and(|it| it < HOUR);
        scope
    }

    fn add(&mut self, event: &Event) {
        let size = event.who.rank.map_or(0, |rank| rank.saturating_add(1));
        self.named = self.named.max(size);
        match event.kind {
            EventKind::WorldSize { world } if size > 0 => drop(self.stated.insert(world)),
            EventKind::Comm { size, .. } => drop(self.communicators.insert(size)),
            EventKind::TimedOut(TimedOut { waited, .. }) => {
                self.timed_out = self.timed_out.max(size);
                // The margin has an hour to spare for the wait.
                self.working = earlier(self.working, event.at.filter(|_| waited <= HOUR));
            }
            _ => {}
        }
        if event.is_start() {
            self.working = earlier(self.working, event.at);
        }
    }

    /// Whether a time, in nanoseconds since 1970, is from before the job.
    pub fn is_before(&self, time: u64) -> bool {
        let (start, margin) = match self.working {
            Some(working) => (Some(working), ZONE_MARGIN),
            None => (self.first, HANG_MARGIN),
        };
        let age = |mark: Option<Timestamp>| Some(mark?.since(Timestamp::of_dump(time, margin)?));
        let max_age = if self.has_dated_end { i64::MAX } else { MAX_AGE };
        [start, self.last]
            .into_iter()
            .all(|mark| age(mark).is_some_and(|it| (1..max_age).contains(&it)))
    }

    /// Whether a time, in nanoseconds since 1970, is from after the job.
    pub fn is_after(&self, time: u64) -> bool {
        let times = Timestamp::of_dump(time, -ZONE_MARGIN).zip(self.last);
        self.has_dated_end && times.is_some_and(|(time, last)| time.since(last) > 0)
    }

    /// If the job cannot have had this many ranks, how many the logs show.
    pub fn other_world_size(&self, size: u32) -> Option<u32> {
        let largest = self.communicators.last().map_or(self.named, |it| self.named.max(*it));
        // A stated size that other lines exceed is that of a node or a group.
        let stated = self.stated.last().copied().filter(|stated| *stated >= largest);
        if self.stated.contains(&size) {
            return None;
        }
        stated.or((self.timed_out > size).then_some(self.timed_out))
    }
}

fn earlier(a: Option<Timestamp>, b: Option<Timestamp>) -> Option<Timestamp> {
    a.into_iter().chain(b).reduce(Timestamp::earlier)
}

fn later(a: Option<Timestamp>, b: Option<Timestamp>) -> Option<Timestamp> {
    a.into_iter().chain(b).reduce(Timestamp::later)
}
