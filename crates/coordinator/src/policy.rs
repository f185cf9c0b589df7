//! From a cause to an action, given the job's budget.

use std::time::Duration;

use rankwarden_protocol::{Action, Cause, Verdict};

use crate::Config;

/// An attempt that made progress for this long earns the job its whole budget back.
const SUSTAINED: Duration = Duration::from_secs(600);

#[derive(Debug, PartialEq, Eq)]
pub struct Choice {
    pub action: Action,
    pub restarts_used: u32,
    pub reason: String,
}

/// `progress` is how long the attempt made progress before its incident. `evicted` says that the
/// cluster has taken a slot away, which is not the job's doing.
pub fn choose(
    verdict: &Verdict,
    evicted: bool,
    config: &Config,
    restarts_used: u32,
    progress: Duration,
) -> Choice {
    let sustained = progress >= SUSTAINED;
    let (used, max) = (if sustained { 0 } else { restarts_used }, config.max_restarts);
    let fail = |why: &str| Choice {
        action: Action::Fail,
        restarts_used: used,
        reason: format!("Not restarting, because {why}."),
    };
    let restart = |restarts_used, reason| Choice { action: Action::Restart, restarts_used, reason };
    match verdict.cause {
        Cause::Preempted if !config.replaces_slots => fail("the job was told to end"),
        Cause::Preempted if evicted => {
            restart(used, "Restarting; a preemption does not count against the budget.".into())
        }
        // What has worked for so long may have met a passing error, and gets one more try.
        _ if verdict.action == Action::Fail && !sustained => {
            fail("the same program would fail again")
        }
        // Nodes are not quarantined, so that verdict gets a restart like any other.
        _ if used < max => {
            restart(used + 1, format!("Restarting all ranks (restart {} of {max}).", used + 1))
        }
        _ if max == 0 => fail("no restarts are allowed"),
        _ => fail(&format!("the restart budget of {max} is spent")),
    }
}
