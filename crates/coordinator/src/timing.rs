//! The clock, and the timeouts that follow from how often agents report.

use std::time::Duration;

/// The time, as read by the caller.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Now {
    /// On a clock that never jumps. Every deadline uses this one.
    pub monotonic: Duration,
    /// Unix seconds, for the record.
    pub unix: f64,
}

impl Now {
    /// The time since a moment in the record; zero if another clock put that ahead of ours.
    pub(crate) fn since(self, unix: f64) -> Duration {
        Duration::try_from_secs_f64(self.unix - unix).unwrap_or_default()
    }
}

/// A number of report intervals, in percent. Agents report once a second.
const fn intervals(percent: u64) -> Duration {
    Duration::from_millis(10 * percent)
}

/// The answer to an idle agent is held back at most this long, so that its next report is not late.
pub const HOLD_ANSWER: Duration = intervals(75);
/// A verdict that its culprit's own report confirms must last this long, so that every report in it
/// has been renewed.
pub const VERDICT_SETTLES: Duration = intervals(150);
/// Long enough for a directive to reach every slot, and for their reports to overlap.
pub const ROUND_TRIP: Duration = intervals(250);
/// An older report may no longer be true, and counts as missing.
pub const REPORT_TTL: Duration = intervals(400);
/// After a change of leader, this is how long the agents of a healthy network need to report to the
/// new one, with their backoff.
pub const RECONNECT: Duration = intervals(1500);
/// A Service sends agents to a leader that hangs until its readiness probe has failed, so some agents
/// reconnect long after the others.
pub const SLOWEST_RECONNECT: Duration = RECONNECT.saturating_mul(2);
