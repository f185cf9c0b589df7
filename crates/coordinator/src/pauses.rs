//! Pauses that lengthen a deadline: those that the job came back from, and those that it declared.

use std::collections::VecDeque;
use std::time::Duration;

/// A pause lengthens deadlines for this long.
const MEMORY: Duration = Duration::from_secs(24 * 3600);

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
pub struct PhaseAllowance {
    /// The limit of the longest phase at the last assessment.
    limit: Duration,
    /// When that last fell, and from what.
    ended: Option<(Duration, Duration)>,
}

impl PhaseAllowance {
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
    fn a_stall_starts_afresh_when_a_phase_ends() {
        let mut allowance = PhaseAllowance::default();
        for (case, limit, waited, now, want) in [
            ("in the phase", 600, 99, 1099, 0),
            ("it has ended", 0, 100, 1100, 100),
            ("the stall goes on", 0, 130, 1130, 100),
            ("the next stall", 0, 50, 1200, 0),
            ("in a short phase", 10, 60, 1210, 0),
            ("no more than its limit", 0, 70, 1220, 10),
        ] {
            assert_eq!(allowance.follow(s(limit), s(waited), s(now)), s(want), "{case}");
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
