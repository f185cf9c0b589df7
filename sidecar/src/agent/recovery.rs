//! Whether a command whose ranks are failing may still deal with that itself. Pure.
//!
//! torchrun can restart its ranks, a sweep goes on to its next trial, and Ray kills its workers when
//! they are done. Such a command finishes without us, so it must finish with us too.

use std::time::Duration;

/// Launchers notice a failure within this time. Lightning takes the longest, with up to 5 s.
const TIME_TO_NOTICE: Duration = Duration::from_secs(10);

/// How one rank stands.
#[derive(Clone, Copy, Debug, Default)]
pub struct Condition {
    /// Whether it has ended, or its parent is ending it.
    pub is_ending: bool,
    /// Whether it has raised an exception that ends it.
    pub has_raised: bool,
    /// Whether it is the command's own process.
    pub is_command: bool,
    pub is_in_collective: bool,
    /// Time since its last collective.
    pub quiet: Duration,
}

/// `failing_for` is the time since the first of the `ranks` failed or was terminated.
pub fn is_possible(failing_for: Duration, mut ranks: impl Iterator<Item = Condition>) -> bool {
    ranks.all(|rank| {
        let is_stuck = (rank.is_in_collective || rank.has_raised)
            && rank.quiet.min(failing_for) >= TIME_TO_NOTICE;
        rank.is_ending || !(is_stuck || rank.is_command && rank.has_raised)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_has_its_chance_until_it_leaves_a_rank_stuck() {
        let s = Duration::from_secs;
        let dead = Condition { is_ending: true, ..Condition::default() };
        let waits = Condition { is_in_collective: true, quiet: s(600), ..Condition::default() };
        let raised = Condition { has_raised: true, quiet: s(600), ..Condition::default() };
        for (case, failing_for, other, want) in [
            ("not noticed yet", 9, waits, true),
            ("left waiting", 10, waits, false),
            ("left hanging in its exit", 10, raised, false),
            ("being ended", 600, Condition { is_ending: true, ..waits }, true),
            ("trains on", 600, Condition { quiet: s(0), ..waits }, true),
            ("works alone", 600, Condition { is_in_collective: false, ..waits }, true),
            ("the command itself has raised", 0, Condition { is_command: true, ..raised }, false),
        ] {
            assert_eq!(is_possible(s(failing_for), [dead, other].into_iter()), want, "{case}");
        }
    }
}
