//! The last wait that was named with its culprits. It remains the verdict if the waiting ranks die.
//!
//! Their last evidence often no longer shows it: a rank that gives up aborts its communicators, which
//! looks like progress, and dies only a while later.

use std::time::Duration;

use rankwarden_diagnosis::Death;
use rankwarden_protocol::{
    Cause, Rank, RankEvidence, Symptom, Verdict, Wait, name_ranks, sorted_ranks,
};

use crate::timing::Now;

/// PyTorch lets a rank live for up to a minute after its timeout, so that dumps are written.
const GIVING_UP: Duration = Duration::from_secs(90);

#[derive(Debug)]
pub struct LastWait {
    verdict: Verdict,
    detected_at: f64,
    seen_at: Duration,
    /// Sorted.
    waiters: Vec<Rank>,
    /// How long the culprits had all stood still.
    quiet: Duration,
    /// Whether the job's own timeout was about to end it.
    is_due: bool,
    /// Whether a culprit has moved since.
    pub has_ended: bool,
}

impl LastWait {
    pub fn new(
        (verdict, detected_at): &(Verdict, f64),
        waits: &[Wait],
        ranks: &[&RankEvidence],
        is_due: bool,
        now: Now,
    ) -> Self {
        Self {
            verdict: verdict.clone(),
            detected_at: *detected_at,
            seen_at: now.monotonic,
            waiters: sorted_ranks(waits.iter().flat_map(|wait| &wait.waiters).copied()),
            quiet: quiet_of_culprits(verdict, ranks).unwrap_or_default(),
            is_due,
            has_ended: false,
        }
    }

    /// `None` once no death can come of it. It does not age while the verdict on a death `is_held`.
    pub fn update(mut self, ranks: &[&RankEvidence], is_held: bool, now: Now) -> Option<Self> {
        if is_held {
            self.seen_at = now.monotonic;
        }
        self.has_ended |= quiet_of_culprits(&self.verdict, ranks).is_some_and(|it| it < self.quiet);
        (now.monotonic.saturating_sub(self.seen_at) <= GIVING_UP).then_some(self)
    }

    /// Puts its verdict in the place of one on deaths that it explains, and returns when it was named.
    pub fn explain(
        &self,
        verdict: &mut Verdict,
        ranks: &[&RankEvidence],
        is_attached: bool,
    ) -> Option<f64> {
        let is_same = (verdict.cause, &verdict.culprit_ranks)
            == (self.verdict.cause, &self.verdict.culprit_ranks);
        if !is_same || self.has_ended {
            self.explains(verdict.cause, ranks, is_attached).then_some(())?;
            let replaced = std::mem::replace(verdict, self.verdict.clone());
            let dead =
                sorted_ranks(ranks.iter().filter(|it| Death::of(it).is_some()).map(|it| it.rank));
            // A summary that names another cause would mislead.
            let exits = match replaced.cause {
                Cause::Unknown | Cause::Crashed => replaced.summary,
                _ => format!("{} died while waiting", name_ranks(&dead)),
            };
            verdict.cite("exits", exits);
        }
        Some(self.detected_at)
    }

    fn explains(&self, cause: Cause, ranks: &[&RankEvidence], is_attached: bool) -> bool {
        let deaths: Vec<_> =
            ranks.iter().filter_map(|it| Some((it.rank, Death::of(it)?))).collect();
        let any = |wanted| deaths.iter().any(|(_, death)| *death == wanted);
        let timed_out = any(Death::Victim(Symptom::Timeout));
        // A culprit that came too late does not save the ranks that have already given up.
        if self.has_ended {
            return cause == Cause::Unknown && timed_out && self.is_due;
        }
        let is_innocent = |(rank, death): &(Rank, Death)| match death {
            Death::Own => false,
            // A stuck GPU's own host waits for it, and times out like the others. A late rank does not.
            _ if self.verdict.culprit_ranks.binary_search(rank).is_ok() => {
                matches!(self.verdict.cause, Cause::GpuStuck | Cause::Link | Cause::Deadlock)
            }
            Death::Victim(_) => true,
            Death::Unexplained => self.waiters.binary_search(rank).is_ok(),
        };
        // A late rank explains a timeout, but not a broken connection.
        let gave_up = (timed_out || any(Death::Unexplained)) && deaths.iter().all(is_innocent);
        match cause {
            // In an attached job, and under a launcher, why a rank died is often not seen.
            Cause::Unknown => gave_up || self.is_due || is_attached,
            Cause::Crashed | Cause::Absent | Cause::GpuStuck | Cause::Deadlock => gave_up,
            _ => false,
        }
    }
}

fn quiet_of_culprits(verdict: &Verdict, ranks: &[&RankEvidence]) -> Option<Duration> {
    let culprits = ranks.iter().filter(|it| verdict.culprit_ranks.binary_search(&it.rank).is_ok());
    culprits.filter(|it| it.process.exit().is_none()).map(|it| it.quiet).min()
}
