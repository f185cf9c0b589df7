//! Whether a rank that runs no collectives is working or just sitting there.
//!
//! The thresholds lie above what a sleeping process does (a poll, a log line, a keep-alive) and far
//! below a checkpoint. In doubt a rank is busy, which can only delay a restart.

use std::time::Duration;

use crate::link::Work;

/// A rank is measured this often, once it has been quiet for as long.
pub const PERIOD: Duration = Duration::from_secs(1);
const OVERDUE: Duration = Duration::from_millis(2500);

const CPU_SHARE: f64 = 0.1;
/// Bytes a second.
const WRITTEN: f64 = 1024.0;
const READ: f64 = 256.0 * 1024.0;
const TRANSFERRED: f64 = 16.0 * 1024.0;

/// A rank's activity since its last collective.
#[derive(Debug, Default)]
pub struct Activity {
    pub idle: Duration,
    pub silent: Duration,
    pub stopped: Option<Duration>,
    last: Option<Work>,
    since_measured: Duration,
}

impl Activity {
    pub fn is_due(&self) -> bool {
        self.since_measured >= PERIOD
    }

    /// On an overloaded machine measurements may not come. The rank could then be stopped unseen.
    pub fn is_overdue(&self) -> bool {
        self.since_measured > OVERDUE
    }

    pub fn wait(&mut self, step: Duration) {
        self.since_measured += step;
        self.stopped = self.stopped.map(|since| since + step);
    }

    /// Takes a measurement. The rank counts as stopped if one of `own` processes is.
    pub fn measure(&mut self, work: Work, own: &[u32]) {
        let period = std::mem::take(&mut self.since_measured);
        let is_stopped = work.stopped.iter().any(|pid| own.contains(pid));
        // A rank that is stopped when first measured counts as stopped since its last collective.
        let since = if self.last.is_none() { period } else { Duration::ZERO };
        self.stopped = is_stopped.then(|| self.stopped.unwrap_or(since));
        if let Some(last) = &self.last {
            // A sum falls when a process or a connection ends, which is itself no work.
            let rate = |now: u64, then: u64| now.saturating_sub(then) as f64 / period.as_secs_f64();
            // A rank cannot help a slow reader of its output.
            let moved_data = work.held_up
                || rate(work.written, last.written) >= WRITTEN
                || rate(work.read, last.read) >= READ
                || rate(work.transferred, last.transferred) >= TRANSFERRED;
            // One long write, or a starved CPU, moves no counter.
            let computed = work.cpu.saturating_sub(last.cpu) >= period.mul_f64(CPU_SHARE)
                || (work.runnable && last.runnable);
            self.idle = if moved_data || computed { Duration::ZERO } else { self.idle + period };
            self.silent = if moved_data || work.printed > last.printed {
                Duration::ZERO
            } else {
                self.silent + period
            };
        }
        self.last = Some(work);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_resets_idle_and_only_its_traces_reset_silent() {
        let nothing = Work::default();
        let ms = Duration::from_millis;
        for (case, work, idle, silent) in [
            ("asleep", nothing.clone(), true, true),
            (
                "polling",
                Work { cpu: ms(20), read: 4096, transferred: 200, ..nothing.clone() },
                true,
                true,
            ),
            ("logging", Work { printed: 80, ..nothing.clone() }, true, false),
            ("computing", Work { cpu: ms(900), ..nothing.clone() }, false, true),
            ("writing", Work { written: 8192, ..nothing.clone() }, false, false),
            ("loading", Work { read: 1 << 20, ..nothing.clone() }, false, false),
            ("uploading", Work { transferred: 1 << 20, ..nothing.clone() }, false, false),
            ("awake for an instant", Work { runnable: true, ..nothing.clone() }, true, true),
        ] {
            let mut activity = Activity::default();
            for work in [nothing.clone(), work] {
                activity.wait(PERIOD);
                activity.measure(work, &[]);
            }
            assert_eq!(
                (activity.idle == PERIOD, activity.silent == PERIOD),
                (idle, silent),
                "{case}"
            );
        }
    }

    #[test]
    fn the_time_before_the_first_measurement_counts_as_stopped_and_no_later_one() {
        for (stopped, want) in
            [([vec![7], vec![7]], 2 * PERIOD), ([vec![], vec![7]], Duration::ZERO)]
        {
            let mut activity = Activity::default();
            for stopped in stopped {
                activity.wait(PERIOD);
                activity.measure(Work { stopped, ..Work::default() }, &[7]);
            }
            assert_eq!(activity.stopped, Some(want));
        }
    }

    #[test]
    fn a_measurement_is_overdue_only_well_after_it_is_due() {
        let mut activity = Activity::default();
        activity.wait(2 * PERIOD);
        assert!(activity.is_due() && !activity.is_overdue());
        activity.wait(PERIOD);
        assert!(activity.is_overdue());
        activity.measure(Work::default(), &[]);
        assert!(!activity.is_overdue());
    }

    #[test]
    fn a_stopped_worker_is_not_a_stopped_rank() {
        let mut activity = Activity::default();
        activity.measure(Work { stopped: vec![8], ..Work::default() }, &[7]);
        assert_eq!(activity.stopped, None);
        activity.measure(Work { stopped: vec![7], ..Work::default() }, &[7]);
        assert_eq!(activity.stopped, Some(Duration::ZERO));
    }
}
