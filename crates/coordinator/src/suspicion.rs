//! Follows one attempt's findings over time: when a fault is named, and when it is ripe to act on.

use std::time::Duration;

use rankwarden_diagnosis::{Finding, Urgency};
use rankwarden_protocol::{Verdict, Wants};

use crate::Now;

/// A wait is named after this long, or at its deadline if that is sooner.
const NAME_AFTER: Duration = Duration::from_secs(5);
/// Stacks are asked for this long before that, so that they are there in time.
const ASK_AHEAD: Duration = Duration::from_secs(2);
/// Stacks that are this much overdue are done without.
const STACKS_OVERDUE: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub struct Suspicion {
    /// The verdict that stands, and when its culprits were first named.
    pub named: Option<(Verdict, f64)>,
    pub wants: Wants,
    fatal_since: Option<Duration>,
    asked_since: Option<Duration>,
}

impl Suspicion {
    /// Takes the latest finding, and returns whether to act on it. `deadline` is that of its stall.
    pub fn follow(&mut self, finding: Finding, deadline: Duration, now: Now) -> bool {
        let (ask, name, act) = match &finding.urgency {
            Urgency::Healthy => (false, false, false),
            Urgency::Fatal { patience } => {
                let since = *self.fatal_since.get_or_insert(now.monotonic);
                (true, true, now.monotonic.saturating_sub(since) >= *patience)
            }
            Urgency::Stalled(stall) => {
                let name_at = if stall.waiting { NAME_AFTER.min(deadline) } else { deadline };
                let ask = stall.waited.saturating_add(ASK_AHEAD.min(name_at / 2)) >= name_at;
                let asked_for = self.asked_since.map(|since| now.monotonic.saturating_sub(since));
                let informed =
                    stall.complete || asked_for.is_some_and(|t| t >= ASK_AHEAD + STACKS_OVERDUE);
                (ask, informed && stall.waited >= name_at, informed && stall.waited >= deadline)
            }
        };
        if !matches!(finding.urgency, Urgency::Fatal { .. }) {
            self.fatal_since = None;
        }
        self.asked_since = ask.then(|| self.asked_since.unwrap_or(now.monotonic));
        self.wants = if ask { finding.wants } else { Wants::default() };
        let verdict = finding.verdict;
        let earlier = self.named.take().filter(|(old, _)| {
            let sharpened = old.cause == verdict.cause && old.culprit_ranks.is_empty();
            sharpened
                || verdict
                    .culprit_ranks
                    .iter()
                    .any(|rank| old.culprit_ranks.binary_search(rank).is_ok())
        });
        self.named = name.then(|| (verdict, earlier.map_or(now.unix, |(_, at)| at)));
        act
    }
}
