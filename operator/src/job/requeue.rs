//! When a job is reconciled next. Reconciling blocks the job's reports, and takes longer the larger
//! the job is, so the next reconcile is delayed in proportion to the duration of the last. Pure.

use std::time::Duration;

const SOONEST: Duration = Duration::from_millis(10);
const SOONEST_FOR_ROUTINE: Duration = Duration::from_millis(50);
/// Any longer, and a round of times could pass unseen.
const LATEST: Duration = Duration::from_millis(500);
const LATEST_WHEN_OVER: Duration = Duration::from_secs(2);

/// The delay of the next reconcile, by what has arrived meanwhile.
#[derive(Debug, PartialEq)]
pub struct RequeueDelay {
    /// A change of the job, a pod or a launcher, or a rank's death.
    pub with_changes: Duration,
    /// Reports with none of those.
    pub with_reports: Duration,
    pub with_nothing: Duration,
}

impl RequeueDelay {
    /// Changes may take a third of a core, and routine reports a tenth.
    pub fn after(cost: Duration, is_over: bool) -> Self {
        Self {
            with_changes: cost.saturating_mul(2).clamp(SOONEST, LATEST),
            with_reports: cost.saturating_mul(9).clamp(SOONEST_FOR_ROUTINE, LATEST),
            with_nothing: if is_over { LATEST_WHEN_OVER } else { LATEST },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_costly_job_is_looked_at_more_rarely_but_still_twice_a_second() {
        for (cost, want) in [(0, [10, 50, 500]), (20, [40, 180, 500]), (900, [500, 500, 500])] {
            let delay = RequeueDelay::after(Duration::from_millis(cost), false);
            let waits = [delay.with_changes, delay.with_reports, delay.with_nothing];
            assert_eq!(waits.map(|it| it.as_millis()), want);
        }
    }
}
