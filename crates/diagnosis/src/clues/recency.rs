//! Which of a running job's hardware events are close enough to its trouble to explain it.
//!
//! Links recover and ports come back, so an event explains nothing if training continued after it, or
//! if it came in the middle of a long stall. One from the start of a stall counts until the stall ends.

use std::time::Duration;

use rankwarden_protocol::{Age, Clue, Exit, Fact, Process, RankEvidence, Symptom, XidClass};

use crate::job::Job;
use crate::{Finding, Urgency, death};

/// A rank can go on this long after the event that stops it: hosts run ahead of their GPUs, and not
/// every collective takes the broken path.
const RUN_ON: Duration = Duration::from_secs(60);
/// An event and what it causes lie at most this far apart: NCCL retries before it fails, and a GPU
/// works off its queue after the host's last operation. No repeat of an event is further from the next.
const NEAR: Duration = Age::MAX_GAP;

/// When the job's trouble began, as times before now.
struct Moments {
    /// Half of the ranks, or those of the stall, have done nothing since.
    stopped: Duration,
    /// The last operation of all. `None` if no operation of this job is seen.
    last_operation: Option<Duration>,
    /// The first failure other than a timeout.
    failed: Option<Duration>,
}

/// Removes the hardware events that cannot explain `found`. A fatal Xid counts at any age.
pub fn drop_old_events(job: &mut Job, found: Option<&Finding>) {
    if job.clues.iter().all(|clue| clue.age.is_none()) {
        return;
    }
    let moments = Moments::of(job, found);
    let is_recent = |clue: &&Clue| {
        let own = clue.ranks.iter().filter_map(|rank| job.rank(*rank)).filter(shows_training);
        matches!(clue.fact, Fact::Gpu { class: XidClass::NodeFault, .. })
            || clue.age.is_none_or(|age| moments.fit(age, own.map(|rank| rank.quiet).min()))
    };
    job.clues = job.clues.iter().copied().filter(is_recent).collect();
}

impl Moments {
    fn of(job: &Job, found: Option<&Finding>) -> Self {
        let seen = job.ranks.iter().copied().filter(|rank| rank.operations > 0);
        let mut quiet: Vec<_> = seen.clone().map(|rank| rank.quiet).collect();
        quiet.sort_unstable();
        let median = quiet.get(quiet.len() / 2).copied();
        let stalled = match found.map(|finding| &finding.urgency) {
            Some(Urgency::Stalled(stall)) => stall.waited,
            _ => Duration::ZERO,
        };
        Self {
            stopped: median.map_or(Duration::MAX, |median| median.max(stalled)),
            last_operation: seen.filter(shows_training).map(|rank| rank.quiet).chain(median).min(),
            failed: job.ranks.iter().copied().filter_map(failed_since).max(),
        }
    }

    /// `own_quiet` is the quiet time of the rank that reported the event.
    fn fit(&self, age: Age, own_quiet: Option<Duration>) -> bool {
        let stopped = own_quiet.map_or(self.stopped, |own| own.min(self.stopped));
        let is_outlived = age.latest > stopped.saturating_add(RUN_ON);
        let began_stall =
            self.last_operation.is_some_and(|it| age.first.saturating_add(NEAR) >= it);
        let led_to_failure = self.failed.is_some_and(|failed| {
            age.latest <= failed.saturating_add(NEAR) && age.first.saturating_add(RUN_ON) >= failed
        });
        !is_outlived && (began_stall || led_to_failure)
    }
}

/// Whether its `quiet` is the time since it trained. A victim's operations also end when it aborts them.
fn shows_training(rank: &&RankEvidence) -> bool {
    rank.operations > 0 && death::symptom(rank).is_none()
}

fn failed_since(rank: &RankEvidence) -> Option<Duration> {
    match rank.process {
        _ if death::symptom(rank) == Some(Symptom::Timeout) => None,
        Process::Exited { exit, since } => (exit != Exit::SUCCESS).then_some(since),
        _ => rank.failure.as_ref().map(|_| Duration::ZERO),
    }
}
