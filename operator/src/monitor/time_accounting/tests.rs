use rankwarden_protocol::{Incident, Verdict};

use super::*;

/// A job that is sampled once a second.
#[derive(Default)]
struct Job {
    time_accounting: TimeAccounting,
    record: Record,
    stats: AttemptStats,
    is_named: bool,
    clock: u64,
    seconds: [f64; 7],
    recoveries: Vec<(Cause, f64)>,
}

impl Job {
    /// One that has queued for a while, and whose ranks have then taken 10 s to start.
    fn started() -> Self {
        let mut job = Self::default();
        job.pass(100, |_| {});
        job.start(10);
        job
    }

    fn pass(&mut self, seconds: u64, mut each: impl FnMut(&mut AttemptStats)) {
        for _ in 0..seconds {
            self.clock += 1;
            each(&mut self.stats);
            let now = Now { monotonic: Duration::from_secs(self.clock), unix: self.clock as f64 };
            let stats = (self.record.phase == Phase::Running).then_some(&self.stats);
            let entry = self.time_accounting.follow(&self.record, stats, self.is_named, now);
            self.seconds.iter_mut().zip(entry.seconds).for_each(|(sum, more)| *sum += more);
            self.recoveries.extend(entry.recovered);
        }
    }

    fn start(&mut self, seconds: u64) {
        self.record = self.record.enter(Phase::Running, Reason::AttemptStarted);
        self.record.active_since = Some(0.);
        self.stats = AttemptStats { reporting: 2, ..AttemptStats::default() };
        self.pass(seconds, |_| {});
    }

    /// Trains for a second for each of `steps`, and tells those that are `Some`.
    fn train(&mut self, steps: impl IntoIterator<Item = Option<u64>>) {
        for step in steps {
            self.pass(1, |it| {
                (it.operations, it.step) = (it.operations + 20., step);
                (it.sees_collectives, it.is_under_way) = (true, true);
            });
        }
    }

    /// The wait is named after 5 s.
    fn stall(&mut self, seconds: u64) {
        self.stats.trouble_since = Some(self.clock as f64);
        self.pass(5, |_| {});
        self.is_named = true;
        self.pass(seconds - 5, |_| {});
        self.is_named = false;
    }

    fn restart(&mut self, cause: Cause, seconds: u64) {
        let (verdict, acted_at) = (Verdict::new(cause, ""), self.clock as f64);
        self.record.incident = Some(Incident { verdict, acted_at, ..Incident::default() });
        self.record = self.record.enter(Phase::Stopping, Reason::Restarting);
        self.pass(seconds, |_| {});
        self.record.attempt += 1;
    }

    fn spent(&self) -> Vec<(&str, f64)> {
        ACTIVITIES.into_iter().zip(self.seconds).filter(|(_, it)| *it > 0.).collect()
    }
}

#[test]
fn steps_that_are_done_again_are_lost_and_every_second_is_booked_once() {
    let mut job = Job::started();
    job.train((1..=100).map(Some));
    job.stall(60);
    job.restart(Cause::Absent, 4);
    job.start(7);
    // Collectives alone do not end its start-up. Two steps a second: 100 falls within one look.
    job.train([None, None].into_iter().chain((51..=149).step_by(2).map(Some)));
    assert_eq!(
        job.spent(),
        [
            ("training", 123.5),
            ("starting", 11.),
            ("waiting", 60.),
            ("restarting", 14.),
            ("redoing", 24.5)
        ]
    );
    assert_eq!(job.seconds.iter().sum::<f64>(), (job.clock - 100) as f64);
    assert_eq!(job.recoveries, [(Cause::Absent, 14.)]);
}

#[test]
fn without_steps_collectives_are_progress_and_the_time_before_a_crash_is_lost() {
    let mut job = Job::started();
    job.train([None; 21]);
    job.pass(30, |_| {});
    job.train([None]);
    job.pass(3, |_| {});
    job.restart(Cause::Crashed, 2);
    job.start(5);
    job.restart(Cause::Nan, 2);
    job.start(5);
    job.train([None; 11]);
    assert_eq!(
        job.spent(),
        [("training", 61.), ("starting", 11.), ("waiting", 3.), ("restarting", 15.)]
    );
    assert_eq!(job.recoveries, [(Cause::Crashed, 15.)], "a loop is one recovery");
}

#[test]
fn a_wait_is_booked_while_it_lasts_and_is_a_pause_if_the_trainer_has_declared_it() {
    for (is_in_phase, activity) in [(false, "waiting"), (true, "paused")] {
        let mut job = Job::started();
        job.train([Some(1)]);
        job.pass(20, |_| {});
        job.stats.is_in_phase = is_in_phase;
        job.stall(40);
        assert_eq!(job.spent(), [("starting", 11.), (activity, 40.)]);
        job.stats.is_in_phase = false;
        job.train([Some(2)]);
        assert_eq!(job.spent()[0], ("training", 21.));
    }
}

#[test]
fn what_cannot_be_seen_is_neither_training_nor_lost() {
    let mut blind = Job::started();
    blind.pass(1000, |_| {});
    assert_eq!(blind.spent(), [("starting", 600.), ("unseen", 410.)]);

    let mut taken_over = Job::default();
    taken_over.record.attempt = 3;
    taken_over.start(4);
    taken_over.train([None; 10]);
    taken_over.pass(5, |it| it.reporting = 0);
    assert_eq!(taken_over.spent(), [("training", 9.), ("unseen", 9.)]);
    assert_eq!(taken_over.recoveries, []);
}

#[test]
fn a_queue_and_a_suspension_cost_nothing_and_a_run_after_a_success_redoes_nothing() {
    let mut job = Job::started();
    job.train((1..=10).map(Some));
    job.record.active_since = None;
    job.restart(Cause::Preempted, 500);
    for (phase, reason) in
        [(Phase::Suspended, Reason::Suspended), (Phase::Succeeded, Reason::Finished)]
    {
        job.record = job.record.enter(phase, reason);
        job.pass(500, |_| {});
    }
    job.start(0);
    job.train((1..=10).map(Some));
    assert_eq!(job.spent(), [("training", 18.), ("starting", 11.), ("restarting", 1.)]);
    assert_eq!(job.recoveries, []);
}
