//! How long a stall may last.
//!
//! With default settings, a job that would finish without rankwarden must finish with it. So the only
//! early deadlines are for evidence that the wait cannot end, and those that the user has set.

use std::time::Duration;

use rankwarden_diagnosis::Stall;
use rankwarden_protocol::{Cause, Rank};

const MINUTE: Duration = Duration::from_secs(60);
/// For a wait that the evidence says cannot end.
const STUCK: Duration = Duration::from_secs(2 * 60);
/// For a job whose own timeout cannot be read, and for one that does nothing at all.
pub const LONG: Duration = Duration::from_secs(30 * 60);
/// The job's own timeout gets this long to fire first.
const AFTER_OWN_TIMEOUT: Duration = Duration::from_secs(5);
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
pub struct StallHistory {
    pub longest_pause: Duration,
    /// Stalls in a row at the same place.
    pub repeats: u32,
    pub has_restart_left: bool,
}

/// What ends a wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    /// The rank that is waited for has exited.
    Now,
    Busy(Duration),
    Start(Duration),
    Phase(Duration),
    /// The job's own collective timeout.
    Own(Duration),
    /// The same where it cannot be read.
    OwnUnknown(Duration),
    /// The same for a late rank, which must not have worked for this long.
    Idleness(Duration),
    /// No rank does anything for this long.
    Inactivity(Duration),
    /// Nothing does: the job has switched its own timeout off.
    OwnDisabled,
    /// Nothing does: stopping the job would only lose it.
    NoRestartLeft,
    /// Nothing does while this rank is in a debugger.
    Debugger(Rank),
}

/// When a stall is acted on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Deadline {
    /// The length of the stall at which to act, as things stand. [`Duration::MAX`] for never.
    pub(crate) after: Duration,
    /// The same if the late rank works.
    pub(crate) after_if_working: Duration,
    pub(crate) limit: Limit,
    pub(crate) stall_limit: StallLimit,
}

/// Whether the stall timeout comes before a deadline's `limit`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StallLimit {
    /// It does not apply to this stall, or is longer.
    None,
    /// It would, if the user set it.
    Unset,
    /// While the late rank does not work.
    IfIdle(Duration),
    Always(Duration),
}

impl Deadline {
    pub(crate) fn new(limit: Limit, after: Duration) -> Self {
        Self { after, after_if_working: after, limit, stall_limit: StallLimit::None }
    }

    pub(crate) fn never(limit: Limit) -> Self {
        Self::new(limit, Duration::MAX)
    }

    /// The one that applies to a rank that works.
    pub(crate) fn for_working(self) -> Self {
        Self::new(self.limit, self.after_if_working)
    }
}

impl Timeouts {
    /// The shortest deadline of a wait, before pauses lengthen it.
    pub(crate) fn shortest(&self) -> Duration {
        self.stall.unwrap_or(STUCK)
    }

    /// How long slots that have a node may take to come to the barrier.
    pub(crate) fn for_start(&self) -> Duration {
        self.start.unwrap_or(LONG)
    }

    pub(crate) fn for_stop(&self) -> Duration {
        self.stop.unwrap_or(MINUTE)
    }

    /// How long `stall` may last.
    pub(crate) fn deadline(&self, cause: Cause, stall: &Stall, past: StallHistory) -> Deadline {
        let may_act_early = past.has_restart_left || self.stall.is_some() || self.busy.is_some();
        if stall.is_hopeless {
            return Deadline::new(Limit::Now, Duration::ZERO);
        }
        if let (Cause::Rendezvous, Some(start)) = (cause, self.start) {
            return Deadline::new(Limit::Start(start), start);
        }
        let latest = match self.busy {
            Some(busy) => Deadline::new(Limit::Busy(busy), busy),
            None if stall.waiting => self.own_timeout(cause, stall, past),
            None if may_act_early || stall.is_finished => self.inactivity(stall, past),
            None => Deadline::never(Limit::NoRestartLeft),
        };
        // Ranks may rightly take very different times to start.
        if !stall.waiting || cause == Cause::Rendezvous {
            return latest;
        }
        let may_end = matches!(cause, Cause::Absent | Cause::Unknown);
        if !may_act_early || may_end && self.stall.is_none() {
            return Deadline { stall_limit: StallLimit::Unset, ..latest };
        }
        let learnt = self.shortest().max(past.longest_pause.saturating_mul(3));
        let early = learnt.saturating_mul(2u32.saturating_pow(past.repeats));
        if early >= latest.after {
            return latest;
        }
        if !may_end && self.busy.is_none() {
            return Deadline { after: early, stall_limit: StallLimit::Always(early), ..latest };
        }
        let is_working = stall.idle < early.min(BUSY_WINDOW).mul_f64(0.75);
        let after = if is_working { latest.after } else { early };
        Deadline { after, stall_limit: StallLimit::IfIdle(early), ..latest }
    }

    /// The default for a long wait. The stall timeout and the job's pauses lengthen it.
    fn long(&self, past: StallHistory) -> Duration {
        LONG.max(self.stall.unwrap_or_default()).max(past.longest_pause.saturating_mul(3))
    }

    fn own_timeout(&self, cause: Cause, stall: &Stall, past: StallHistory) -> Deadline {
        let Some(own) = stall.timeout else {
            let length = self.long(past);
            // The job may have no timeout at all, so a rank that works is waited for.
            return match cause {
                Cause::Absent => {
                    let worked_for = stall.waited.saturating_sub(stall.idle);
                    Deadline::new(Limit::Idleness(length), length.saturating_add(worked_for))
                }
                _ => Deadline::new(Limit::OwnUnknown(length), length),
            };
        };
        let (length, expired) =
            (own.setting.length, own.expires_at.saturating_add(AFTER_OWN_TIMEOUT));
        if length == Duration::MAX {
            Deadline::never(Limit::OwnDisabled)
        } else if own.setting.is_catchable {
            // The waiting ranks get an error. If they do not catch it, that ends the attempt.
            Deadline::never(Limit::Own(length))
        } else if stall.is_undated {
            // Not every step of building a communicator has a timeout.
            Deadline::new(Limit::Own(length), expired.max(self.long(past)))
        } else {
            Deadline::new(Limit::Own(length), expired)
        }
    }

    fn inactivity(&self, stall: &Stall, past: StallHistory) -> Deadline {
        let own = stall.timeout.map_or(Duration::ZERO, |own| own.setting.length);
        let length = self.long(past).max(own);
        // Spinning in NCCL's teardown is no work of the job's.
        let active_for = if stall.is_finished {
            Duration::ZERO
        } else {
            stall.waited.saturating_sub(stall.inactive)
        };
        Deadline::new(Limit::Inactivity(length), length.saturating_add(active_for))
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
        use Cause::{Absent, Deadlock, Frozen, Rendezvous, Unknown};
        let unset = Timeouts::default();
        let stall = Timeouts { stall: Some(s(20)), ..unset };
        let all = Timeouts { busy: Some(s(100)), start: Some(s(7)), ..stall };
        let idle = Stall { idle: s(60), waiting: true, ..Stall::default() };
        let busy = Stall { idle: s(1), ..idle.clone() };
        let lull = Stall { waiting: false, ..idle.clone() };
        let new = StallHistory { has_restart_left: true, ..StallHistory::default() };
        let paused = |seconds| StallHistory { longest_pause: s(seconds), ..new };
        for (case, timeouts, cause, stall, past, want) in [
            ("stuck", unset, Deadlock, &busy, new, 120),
            ("stuck, after a long pause", unset, Frozen, &idle, paused(100), 300),
            ("stuck, and no restart is left", unset, Frozen, &idle, StallHistory::default(), 1800),
            ("late", unset, Absent, &idle, new, 1800),
            ("late, after a long pause", unset, Absent, &idle, paused(1000), 3000),
            ("set", stall, Absent, &idle, StallHistory::default(), 20),
            ("set, and working", stall, Unknown, &busy, new, 1800),
            ("learnt", all, Absent, &idle, paused(15), 45),
            ("learnt, capped", all, Absent, &idle, paused(50), 100),
            ("same place twice", all, Absent, &idle, StallHistory { repeats: 2, ..new }, 80),
            ("busy", all, Absent, &busy, new, 100),
            ("not formed", all, Rendezvous, &idle, new, 7),
            ("not formed, by default", stall, Rendezvous, &idle, new, 1800),
            ("nobody waits", stall, Unknown, &lull, new, 1800),
            ("nobody waits, with a busy timeout", all, Unknown, &lull, new, 100),
            (
                "long stall timeout",
                Timeouts { stall: Some(s(3600)), ..unset },
                Absent,
                &busy,
                new,
                3600,
            ),
        ] {
            assert_eq!(timeouts.deadline(cause, stall, past).after, s(want), "{case}");
        }
    }
}
