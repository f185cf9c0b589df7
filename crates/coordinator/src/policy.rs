//! From a cause to an action, given the job's budget.

use std::time::Duration;

use rankwarden_protocol::{Action, Cause};

use crate::Config;

/// An attempt that made progress for this long earns the job its whole budget back.
const SUSTAINED: Duration = Duration::from_secs(600);

#[derive(Debug, PartialEq, Eq)]
pub struct Choice {
    pub action: Action,
    pub restarts_used: u32,
    pub reason: String,
}

/// `progress` is how long the attempt made progress before its incident.
pub fn choose(cause: Cause, config: &Config, restarts_used: u32, progress: Duration) -> Choice {
    let used = if progress >= SUSTAINED { 0 } else { restarts_used };
    let max = config.max_restarts;
    let (action, restarts_used, reason) = match cause {
        Cause::Preempted if config.replaces_slots => (
            Action::Restart,
            used,
            "Restarting; a preemption does not count against the budget.".into(),
        ),
        Cause::Preempted => {
            (Action::Fail, used, "Not restarting, because the job was told to end.".into())
        }
        _ if cause.action() == Action::Fail => (
            Action::Fail,
            used,
            "Not restarting, because the same program would fail again.".into(),
        ),
        _ if used < max => (
            Action::Restart,
            used + 1,
            format!("Restarting all ranks (restart {} of {max}).", used + 1),
        ),
        _ if max == 0 => {
            (Action::Fail, used, "Not restarting, because no restarts are allowed.".into())
        }
        _ => (
            Action::Fail,
            used,
            format!("Not restarting, because the restart budget of {max} is spent."),
        ),
    };
    Choice { action, restarts_used, reason }
}
