//! How long a stall may last. Naming is early, acting is careful.

use std::collections::VecDeque;
use std::time::Duration;

use rankwarden_diagnosis::Stall;
use rankwarden_protocol::Cause;

const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);
/// A pause teaches the deadline for this long.
const MEMORY: Duration = Duration::from_secs(24 * 3600);
/// Work this recent makes a rank busy, unless the deadline is shorter.
const BUSY_WINDOW: Duration = Duration::from_secs(30);

/// The user's timeouts; `None` for the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timeouts {
    /// For a stall whose culprit does nothing.
    pub stall: Option<Duration>,
    /// For a busy culprit, and for a job with no collective in flight.
    pub busy: Option<Duration>,
    /// For a job that does not form.
    pub start: Option<Duration>,
    /// For a slot to confirm, after the grace, that its ranks are gone.
    pub stop: Option<Duration>,
}

/// What the job's past adds to a stall.
#[derive(Clone, Copy, Debug, Default)]
pub struct Past {
    pub age: Duration,
    pub longest_pause: Duration,
    /// Stalls in a row at the same place.
    pub repeats: u32,
}

impl Timeouts {
    /// The deadline of an idle rank, before anything is learnt.
    pub(crate) fn for_idle(&self) -> Duration {
        self.stall.unwrap_or(2 * MINUTE)
    }

    /// The longest deadline of all.
    pub fn for_busy(&self) -> Duration {
        self.busy.unwrap_or((30 * MINUTE).max(self.stall.unwrap_or_default()))
    }

    /// How long slots that have a node may take to come to the barrier.
    pub(crate) fn for_start(&self) -> Duration {
        self.start.unwrap_or(30 * MINUTE)
    }

    pub(crate) fn for_stop(&self) -> Duration {
        self.stop.unwrap_or(MINUTE)
    }

    /// How long `stall` may last.
    pub(crate) fn deadline(&self, cause: Cause, stall: &Stall, past: Past) -> Duration {
        // A job's first checkpoint and evaluation come before it could have taught us their length.
        let default =
            if cause == Cause::Absent && past.age < HOUR { 10 * MINUTE } else { self.for_idle() };
        let busy = self.for_busy();
        let learnt = self.stall.unwrap_or(default).max(past.longest_pause.saturating_mul(3));
        let deadline = learnt.saturating_mul(2u32.saturating_pow(past.repeats)).min(busy);
        let is_busy = stall.idle < deadline.min(BUSY_WINDOW).mul_f64(0.75);
        match cause {
            // Ranks may rightly take very different times to start.
            Cause::Rendezvous => self.start.unwrap_or(busy),
            _ if is_busy || !stall.waiting => busy,
            _ => deadline,
        }
    }
}

/// The pauses that the job came back from.
#[derive(Debug, Default)]
pub struct Pauses {
    current: Duration,
    /// When each ended and how long it was. Lengths fall, so the first is the longest.
    ended: VecDeque<(Duration, Duration)>,
}

impl Pauses {
    /// Takes over what an earlier coordinator has learnt.
    pub fn knowing(longest: Duration, now: Duration) -> Self {
        Self { current: Duration::ZERO, ended: [(now, longest)].into() }
    }

    /// Takes the length of the present pause. A drop means that the one before it is over.
    pub fn observe(&mut self, waited: Duration, now: Duration) {
        if waited < self.current / 2 {
            while self.ended.pop_back_if(|(_, length)| *length <= self.current).is_some() {}
            self.ended.push_back((now, self.current));
            self.current = waited;
        }
        self.current = self.current.max(waited);
        while self.ended.pop_front_if(|(at, _)| now.saturating_sub(*at) > MEMORY).is_some() {}
    }

    /// Forgets the present pause, which the job did not come back from or which was start-up.
    pub fn discard(&mut self) {
        self.current = Duration::ZERO;
    }

    pub fn longest(&self) -> Duration {
        self.ended.front().map_or(Duration::ZERO, |(_, length)| *length)
    }
}

/// The part of a stall that lay in a phase which has ended. A trainer leaves its phase a moment
/// before its next collective is seen, and must not meet a shorter deadline that has long passed.
#[derive(Debug, Default)]
pub struct Excuse {
    /// The limit of the longest phase at the last look.
    limit: Duration,
    /// When that last fell, and from what.
    ended: Option<(Duration, Duration)>,
}

impl Excuse {
    /// Takes the longest phase's limit, zero for none, and returns how much of `waited` is excused.
    pub fn follow(&mut self, limit: Duration, waited: Duration, now: Duration) -> Duration {
        let excused = |ended: Option<(Duration, Duration)>| {
            ended.map_or(Duration::ZERO, |(at, limit)| {
                waited.saturating_sub(now.saturating_sub(at)).min(limit)
            })
        };
        let before = std::mem::replace(&mut self.limit, limit);
        if limit < before && excused(Some((now, before))) >= excused(self.ended) {
            self.ended = Some((now, before));
        }
        excused(self.ended)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn s(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    #[test]
    fn the_deadline_follows_the_settings_the_past_and_the_culprit() {
        let unset = Timeouts::default();
        let set =
            Timeouts { stall: Some(s(20)), busy: Some(s(100)), start: Some(s(7)), stop: None };
        let idle = Stall { idle: s(60), waiting: true, ..Stall::default() };
        let busy = Stall { idle: s(1), ..idle.clone() };
        let lull = Stall { waiting: false, ..idle.clone() };
        let (new, old) = (Past::default(), Past { age: HOUR, ..Past::default() });
        for (case, timeouts, cause, stall, past, want) in [
            ("default", unset, Cause::Frozen, &idle, new, 120),
            ("absent in the first hour", unset, Cause::Absent, &idle, new, 600),
            ("absent later", unset, Cause::Absent, &idle, old, 120),
            ("set", set, Cause::Absent, &idle, new, 20),
            ("learnt", set, Cause::Absent, &idle, Past { longest_pause: s(15), ..new }, 45),
            (
                "learnt, capped",
                set,
                Cause::Absent,
                &idle,
                Past { longest_pause: s(50), ..new },
                100,
            ),
            ("same place twice", set, Cause::Absent, &idle, Past { repeats: 2, ..new }, 80),
            ("busy", set, Cause::Absent, &busy, new, 100),
            ("not formed", set, Cause::Rendezvous, &idle, new, 7),
            ("nobody waits", unset, Cause::Unknown, &lull, new, 1800),
            (
                "long stall timeout",
                Timeouts { stall: Some(HOUR), ..unset },
                Cause::Absent,
                &busy,
                new,
                3600,
            ),
        ] {
            assert_eq!(timeouts.deadline(cause, stall, past), s(want), "{case}");
        }
    }

    #[test]
    fn a_stall_starts_afresh_when_a_phase_ends() {
        let mut excuse = Excuse::default();
        for (case, limit, waited, now, want) in [
            ("in the phase", 600, 99, 1099, 0),
            ("it has ended", 0, 100, 1100, 100),
            ("the stall goes on", 0, 130, 1130, 100),
            ("the next stall", 0, 50, 1200, 0),
            ("in a short phase", 10, 60, 1210, 0),
            ("no more than its limit", 0, 70, 1220, 10),
        ] {
            assert_eq!(excuse.follow(s(limit), s(waited), s(now)), s(want), "{case}");
        }
    }

    #[test]
    fn a_pause_counts_once_it_is_over_and_for_a_day() {
        let mut pauses = Pauses::default();
        pauses.observe(s(40), s(100));
        assert_eq!(pauses.longest(), s(0));
        for (waited, now) in [(0, 101), (10, 50_000), (0, 50_001)] {
            pauses.observe(s(waited), s(now));
        }
        assert_eq!(pauses.longest(), s(40));
        pauses.observe(s(0), s(100_000));
        assert_eq!(pauses.longest(), s(10));
    }
}
