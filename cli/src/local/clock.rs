//! Time in which this process ran. A job that is suspended must not run out of patience meanwhile.

use std::time::{Duration, Instant};

/// Longer than a failed report and the wait before the next.
const LONGEST_STEP: Duration = Duration::from_secs(7);

pub struct AwakeClock {
    read_at: Instant,
    total: Duration,
}

impl AwakeClock {
    pub fn start() -> Self {
        Self { read_at: Instant::now(), total: Duration::ZERO }
    }

    /// Must be read every few seconds.
    pub fn read(&mut self) -> Duration {
        self.total +=
            std::mem::replace(&mut self.read_at, Instant::now()).elapsed().min(LONGEST_STEP);
        self.total
    }
}
