//! What a job's time is spent on. Pure.
//!
//! A counter cannot take time back, so the time since the last progress is held until it is known
//! what became of it: training if the job moves on, waiting if it ends in a fault.

use std::time::Duration;

use rankwarden_coordinator::{AttemptStats, Now, Phase, Reason, Record};
use rankwarden_protocol::Cause;

/// An attempt that shows neither a collective nor a step after this many seconds is not starting
/// but unseen.
const START_UP: f64 = 600.;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    Training,
    Starting,
    Paused,
    Waiting,
    Restarting,
    Redoing,
    Unseen,
}

/// The labels of the activities, in their order.
pub const ACTIVITIES: [&str; 7] =
    ["training", "starting", "paused", "waiting", "restarting", "redoing", "unseen"];

/// What has happened since the last sample.
#[derive(Debug, Default)]
pub struct TimeDelta {
    /// By activity.
    pub seconds: [f64; ACTIVITIES.len()],
    pub operations: f64,
    /// The job trains again, this many seconds after it was decided to restart it for this cause.
    pub recovered: Option<(Cause, f64)>,
}

#[derive(Default)]
pub struct TimeAccounting {
    looked_at: Option<Duration>,
    run: Option<AttemptTime>,
    /// The highest step of earlier attempts, until it is passed.
    reached: Option<u64>,
    /// The first restart since the job last trained.
    restart: Option<(Cause, f64)>,
}

/// A running attempt.
#[derive(Default)]
struct AttemptTime {
    attempt: u32,
    /// How long it has been starting, until it trains.
    starting_for: Option<f64>,
    /// Seconds since its last progress that are not booked yet.
    held: f64,
    is_waiting: bool,
    operations: f64,
    step: Option<u64>,
}

impl TimeAccounting {
    /// `is_named` says whether a wait or a fault is named at present.
    pub fn follow(
        &mut self,
        record: &Record,
        stats: Option<&AttemptStats>,
        is_named: bool,
        now: Now,
    ) -> TimeDelta {
        let before = self.looked_at.replace(now.monotonic);
        let passed = before.map_or(0., |it| now.monotonic.saturating_sub(it).as_secs_f64());
        let mut entry = TimeDelta::default();
        if let Some(run) = self.run.take_if(|it| stats.is_none() || it.attempt != record.attempt) {
            use Reason::{DeadlineExceeded, Finished, Resizing, RestartRequested, Suspended};
            let is_planned = matches!(
                record.reason,
                Finished | Suspended | DeadlineExceeded | RestartRequested | Resizing
            );
            entry.book(if is_planned { Activity::Training } else { Activity::Waiting }, run.held);
            self.reached = self.reached.max(run.step);
        }
        let is_restart = matches!(
            record.reason,
            Reason::Restarting | Reason::RestartRequested | Reason::Resizing
        );
        match (stats, record.phase) {
            (Some(stats), _) => {
                // An attempt that was running when we took over began at some unknown time.
                let starting_for = Some(if before.is_some() { 0. } else { START_UP });
                let new =
                    AttemptTime { attempt: record.attempt, starting_for, ..Default::default() };
                let mut run = self.run.take().unwrap_or(new);
                let is_waiting = record.open_incident().is_some() || is_named && !stats.is_in_phase;
                self.advance(&mut run, stats, is_waiting, passed, now, &mut entry);
                self.run = Some(run);
            }
            (_, Phase::Stopping | Phase::Checking | Phase::Starting) if is_restart => {
                let incident =
                    record.incident.as_ref().filter(|_| record.reason == Reason::Restarting);
                self.restart = self.restart.or(incident.map(|it| (it.verdict.cause, it.acted_at)));
                // In a queue it holds no GPU.
                entry.book(Activity::Restarting, record.active_since.map_or(0., |_| passed));
            }
            (_, Phase::Checking) => entry.book(Activity::Starting, passed),
            // Pods of another owner can run again, and then do other work.
            (_, Phase::Succeeded) => (self.reached, self.restart) = (None, None),
            (_, Phase::Suspended | Phase::Failed) => self.restart = None,
            _ => {}
        }
        entry
    }

    fn advance(
        &mut self,
        run: &mut AttemptTime,
        stats: &AttemptStats,
        is_waiting: bool,
        passed: f64,
        now: Now,
        entry: &mut TimeDelta,
    ) {
        entry.operations = (stats.operations - run.operations).max(0.);
        let step_before = run.step;
        (run.operations, run.step) = (stats.operations, stats.step.or(run.step));

        let start_up = run.starting_for.map(|seconds| {
            // A job that has reported steps before trains when it reports one again.
            let awaits_step = self.reached.is_some() && seconds < START_UP;
            let trains = run.step.is_some() || stats.is_under_way && !awaits_step;
            run.starting_for = (!trains).then_some(seconds + passed);
            let restart = self.restart.take_if(|_| trains);
            entry.recovered = restart.map(|(cause, at)| (cause, (now.unix - at).max(0.)));
            match run.attempt {
                _ if seconds >= START_UP && (trains || !stats.sees_collectives) => Activity::Unseen,
                1 => Activity::Starting,
                _ => Activity::Restarting,
            }
        });
        if is_waiting && !run.is_waiting {
            // It has stood still since before that was named.
            let still =
                stats.trouble_since.map_or(0., |it| now.unix - it - passed).clamp(0., run.held);
            run.held -= still;
            entry.book(Activity::Waiting, still);
        }
        run.is_waiting = is_waiting;
        match start_up {
            _ if is_waiting => entry.book(Activity::Waiting, passed),
            _ if stats.is_in_phase => entry.book(Activity::Paused, passed),
            Some(activity) => entry.book(activity, passed),
            None if stats.reporting == 0 => entry.book(Activity::Unseen, passed),
            None => run.held += passed,
        }

        let redone = match (step_before, run.step) {
            (Some(from), Some(to)) if to > from => {
                self.reached.unwrap_or(0).min(to).saturating_sub(from) as f64 / (to - from) as f64
            }
            (None, _) if entry.operations > 0. => 0.,
            _ => return,
        };
        self.reached.take_if(|reached| run.step.is_some_and(|step| step >= *reached));
        let held = std::mem::take(&mut run.held);
        entry.book(Activity::Redoing, held * redone);
        entry.book(Activity::Training, held * (1. - redone));
    }
}

impl TimeDelta {
    fn book(&mut self, activity: Activity, seconds: f64) {
        self.seconds[activity as usize] += seconds;
    }
}

#[cfg(test)]
mod tests;
