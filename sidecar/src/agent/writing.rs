//! When a rank last wrote enough for that to be part of a checkpoint.
//!
//! A peer can die at any moment, so this is followed while the job is healthy too.

use std::time::Duration;

use super::activity::PERIOD;
use crate::link::Writes;

/// Bytes in one period: more than a log takes,
const SOME: u64 = 16 << 10;
/// and more than anything but a checkpoint or a download does.
const MUCH: u64 = 1 << 20;

#[derive(Debug, Default)]
pub struct Writing {
    pub since_some: Option<Duration>,
    pub since_much: Option<Duration>,
    last: Option<Writes>,
    since_counted: Duration,
}

impl Writing {
    pub fn is_due(&self) -> bool {
        self.last.is_none() || self.since_counted >= PERIOD
    }

    pub fn wait(&mut self, step: Duration) {
        self.since_counted += step;
        for since in [&mut self.since_some, &mut self.since_much].into_iter().flatten() {
            *since += step;
        }
    }

    /// The main thread's count is of use only in PyTorch. Other programs send collectives from it.
    pub fn count(&mut self, writes: Writes, is_pytorch: bool) {
        self.since_counted = Duration::ZERO;
        let Some(last) = self.last.replace(writes) else { return };
        self.note(writes.to_files.saturating_sub(last.to_files));
        if is_pytorch {
            self.note(writes.by_main_threads.saturating_sub(last.by_main_threads));
        }
    }

    pub fn note(&mut self, bytes: u64) {
        for (since, least) in [(&mut self.since_some, SOME), (&mut self.since_much, MUCH)] {
            if bytes >= least {
                *since = Some(Duration::ZERO);
            }
        }
    }
}
