//! How often a job may ask for new pods. Whatever refuses or deletes them may do so for ever. Pure.

use std::time::Duration;

use rankwarden_coordinator::{Phase, Record};

const SHORTEST: Duration = Duration::from_secs(1);
/// At the barrier the job waits for these pods. Later they are only spares.
const LONGEST_AT_BARRIER: Duration = Duration::from_secs(30);
const LONGEST: Duration = Duration::from_secs(600);

/// Starts afresh with each phase.
#[derive(Debug, Default)]
pub struct CreationBackoff {
    stage: (Phase, u32),
    made: usize,
    setbacks: u32,
    not_before: Duration,
}

impl CreationBackoff {
    pub fn allows(&mut self, record: &Record, now: Duration) -> bool {
        if self.stage != (record.phase, record.attempt) {
            *self = Self { stage: (record.phase, record.attempt), ..Self::default() };
        }
        now >= self.not_before
    }

    /// Notes a round that made this many pods, or was refused, for a job that has `size`.
    pub fn note(&mut self, made: Option<usize>, size: usize, now: Duration) {
        self.made += made.unwrap_or(0);
        if made.is_none() || self.made > 2 * size {
            let longest =
                if self.stage.0 == Phase::Starting { LONGEST_AT_BARRIER } else { LONGEST };
            self.not_before = now + (SHORTEST * (1 << self.setbacks.min(10))).min(longest);
            self.setbacks += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pods_that_are_refused_or_keep_vanishing_are_asked_for_ever_more_rarely() {
        let rounds = |backoff: &mut CreationBackoff, phase, made| {
            let record = Record { phase, ..Record::default() };
            let tried = |now: &Duration| {
                backoff.allows(&record, *now).then(|| backoff.note(made, 2, *now)).is_some()
            };
            (0..100)
                .map(Duration::from_secs)
                .filter(tried)
                .map(|it| it.as_secs())
                .collect::<Vec<_>>()
        };
        let mut backoff = CreationBackoff::default();
        assert_eq!(rounds(&mut backoff, Phase::Running, None), [0, 1, 3, 7, 15, 31, 63]);
        assert_eq!(
            rounds(&mut backoff, Phase::Starting, Some(2)),
            [0, 1, 2, 3, 5, 9, 17, 33, 63, 93]
        );
    }
}
