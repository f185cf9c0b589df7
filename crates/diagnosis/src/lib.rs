//! Evidence in, verdict out. Pure: no files, no clocks.
//!
//! `rules` lists the rules in their order, for a running job and for a finished one. Missing evidence
//! is never a fault, and `unknown` is always better than a wrong name.

mod call_site;
mod cite;
mod clues;
mod death;
mod early_ends;
mod exits;
mod job;
mod mismatch;
mod rules;
mod stall;
mod timing;
mod waiters;
mod waits;

use std::time::Duration;

use rankwarden_protocol::{Case, Cause, GroupTimeout, RankEvidence, Verdict, Wait, Wants};

pub use crate::death::Death;
use crate::job::Job;
pub use crate::timing::{Timing, timing};

/// A verdict, with what the coordinator needs to decide when to act.
#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    /// The best answer so far.
    pub verdict: Verdict,
    /// When to act on it.
    pub urgency: Urgency,
    /// Evidence that would make it better.
    pub wants: Wants,
    /// Who waits for whom.
    pub waits: Vec<Wait>,
    /// The names of the rules that fired, in order. Each has revised the finding of the one before.
    pub rules: Vec<&'static str>,
    /// For a straggler: the share of the job's time that it costs.
    pub lost_share: f64,
}

/// When a verdict should be acted on.
#[derive(Clone, Debug, PartialEq)]
pub enum Urgency {
    /// Nothing is wrong.
    Healthy,
    /// The attempt is lost.
    Fatal {
        /// How long better evidence is worth waiting for; zero if the verdict is complete.
        patience: Duration,
    },
    /// The job stands still, and may yet go on.
    Stalled(Stall),
}

/// A pause in a job.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stall {
    /// How long it has lasted.
    pub waited: Duration,
    /// How long the ranks that could end it have done no work. Zero if that is not known.
    pub idle: Duration,
    /// Where nobody waits: how long no rank has used a CPU or a GPU, done I/O or printed.
    pub inactive: Duration,
    /// Whether any rank is known to wait for another.
    pub waiting: bool,
    /// Whether the ranks that are waited for have ended, and so can never come.
    pub is_hopeless: bool,
    /// Whether every rank has done its work, and only teardown hangs.
    pub is_finished: bool,
    /// The program's own timeout for this wait, where known.
    pub timeout: Option<OwnTimeout>,
    /// Whether the stacks that could change the verdict are in.
    pub complete: bool,
    /// The culprit's line of code, where known.
    pub place: Option<String>,
    /// Whether only stacks show the wait. It may then have begun much later than `waited` says.
    pub is_undated: bool,
}

/// The timeout of the group in which ranks wait, or of several the one that expires first.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct OwnTimeout {
    /// As the program has set it.
    pub setting: GroupTimeout,
    /// The length of the stall at which it expires. Ranks may have waited since before the stall.
    pub expires_at: Duration,
}

impl Finding {
    fn new(verdict: Verdict, urgency: Urgency) -> Self {
        let (wants, waits, rules) = Default::default();
        Self { verdict, urgency, wants, waits, rules, lost_share: 0. }
    }

    /// A verdict to act on at once.
    fn fatal(verdict: Verdict) -> Self {
        Self::new(verdict, Urgency::Fatal { patience: Duration::ZERO })
    }

    fn healthy() -> Self {
        Self::new(Verdict::new(Cause::None, "No fault was found."), Urgency::Healthy)
    }
}

/// Diagnoses a running job of `world_size` ranks from the evidence of those that reported.
pub fn diagnose<'a>(world_size: u32, ranks: impl IntoIterator<Item = &'a RankEvidence>) -> Finding {
    let job = Job::new(world_size, ranks);
    let reopened = early_ends::reopen(&job);
    judge_live(early_ends::apply(job, &reopened))
}

/// Diagnoses the last of a job's attempts, which are given oldest first, from what files say.
pub fn diagnose_files(attempts: &[Case]) -> Finding {
    let nothing = Case::default();
    let (last, earlier) = attempts.split_last().unwrap_or((&nothing, &[]));
    let mut finding = rules::FINISHED.apply(Job::of_case(last));
    for (name, rule) in rules::FINAL {
        if let Some(verdict) = rule(&finding.verdict, last, earlier) {
            finding.verdict = verdict;
            finding.rules.push(name);
            break;
        }
    }
    finding
}

fn judge_live(job: Job) -> Finding {
    waiters::excuse(&job, judge_live).unwrap_or_else(|| rules::LIVE.apply(job))
}
