//! Names stragglers. Times make reports much larger, so they are asked for in
//! short rounds, and a verdict is kept from one round to the next.

use std::time::Duration;

use rankwarden_protocol::{Cause, Verdict};

use crate::timing::ROUND_TRIP;

#[derive(Debug, Default)]
pub struct Stragglers {
    pub wants_times: bool,
    /// The share of the job's time that they cost in the latest round.
    pub lost_share: f64,
    /// With the last time at which it was found.
    named: Option<(Verdict, Duration)>,
}

impl Stragglers {
    /// Takes the latest verdict, `age` into the attempt.
    pub fn follow(&mut self, verdict: &Verdict, lost_share: f64, world_size: u32, age: Duration) {
        let period = period(world_size);
        self.wants_times =
            age.as_millis() % period.as_millis() + ROUND_TRIP.as_millis() >= period.as_millis();
        self.named.take_if(|(_, seen)| age.saturating_sub(*seen) > 3 * period);
        if verdict.cause == Cause::Straggler {
            self.lost_share = lost_share;
            // Its figures change with every round, which must not mean a write to status each time.
            let same =
                self.named.take().filter(|(old, _)| old.culprit_ranks == verdict.culprit_ranks);
            self.named = Some((same.map_or_else(|| verdict.clone(), |(old, _)| old), age));
        }
    }

    pub fn named(&self) -> Option<&Verdict> {
        self.named.as_ref().map(|(verdict, _)| verdict)
    }
}

/// A round ends at each multiple of this.
pub fn period(world_size: u32) -> Duration {
    Duration::from_secs((world_size / 128).clamp(5, 120).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_straggler_stays_named_between_rounds_and_is_forgotten_once_it_has_caught_up() {
        let late =
            |summary| Verdict { culprit_ranks: vec![2], ..Verdict::new(Cause::Straggler, summary) };
        let mut stragglers = Stragglers::default();
        let mut at = |seconds, verdict: &Verdict| {
            stragglers.follow(verdict, 0.2, 4, Duration::from_secs(seconds));
            (stragglers.wants_times, stragglers.named().map(|verdict| verdict.summary.clone()))
        };
        let first = Some("first".to_owned());
        assert_eq!(at(1, &Verdict::default()), (false, None));
        assert_eq!(at(4, &late("first")), (true, first.clone()));
        assert_eq!(at(9, &late("second")), (true, first.clone()));
        assert_eq!(at(21, &Verdict::default()), (false, first));
        assert_eq!(at(25, &Verdict::default()), (false, None));
    }
}
