//! Ranks that died while they waited for another.
//!
//! A watchdog ends a rank that has waited too long, in words that change with every version, or in
//! none. So such a rank is a victim, unless it shows a fault of its own.

use std::time::Duration;

use rankwarden_protocol::{
    Cause, Clue, Exit, Fact, Process, RankEvidence, Symptom, XidClass, name_ranks,
};

use super::{SIGABRT, has_failed, symptom};
use crate::Finding;
use crate::job::{Comm, Job, Member, ranks_of};
use crate::waits::Waits;

/// In a healthy job some rank is always a little late. A death within this time is the rank's own.
const WAITED: Duration = Duration::from_secs(5);
/// A wait this long is no slow step, even if it is not known who holds it up.
const WAITED_LONG: Duration = Duration::from_secs(60);
/// A wait is measured to within this time.
const SLACK: Duration = Duration::from_secs(1);

/// What a running job's evidence says of why a rank failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Death {
    /// It had a fault of its own.
    Own,
    /// It met a communication error.
    Victim(Symptom),
    /// It aborted or exited, and nothing shows why.
    Unexplained,
}

impl Death {
    /// `None` unless the rank has failed.
    pub fn of(rank: &RankEvidence) -> Option<Self> {
        has_failed(rank).then(|| match symptom(rank) {
            Some(symptom) => Self::Victim(symptom),
            None if has_own_fault(rank, &rank.clues) => Self::Own,
            None => Self::Unexplained,
        })
    }
}

/// Whether a rank that failed with no symptom shows why. A stuck watchdog does not: a GPU that waits
/// holds up CUDA calls too.
pub fn has_own_fault<'a>(rank: &RankEvidence, clues: impl IntoIterator<Item = &'a Clue>) -> bool {
    let signal = rank.process.exit().and_then(Exit::signal);
    let has_raised = rank.failure.as_ref().is_some_and(|failure| match failure.cause {
        None | Some(Cause::GpuStuck) => signal != Some(SIGABRT) || !failure.frames.is_empty(),
        // Its output is not seen.
        Some(Cause::Unknown) => !failure.message.is_empty(),
        Some(_) => true,
    });
    let is_fault = |clue: &Clue| match clue.fact {
        Fact::Error { cause } => {
            !matches!(cause, Cause::GpuStuck | Cause::Link | Cause::Rendezvous)
        }
        Fact::Gpu { class, .. } => {
            matches!(class, XidClass::NodeFault | XidClass::Application | XidClass::Restart)
        }
        Fact::HostMemory | Fact::Driver => true,
        _ => false,
    };
    signal.is_some_and(|signal| signal != SIGABRT) || has_raised || clues.into_iter().any(is_fault)
}

/// What `judge` finds if the ranks that died waiting are taken to have timed out. `None` if none did.
pub fn excuse_waiters(job: &Job, judge: impl Fn(&Job) -> Finding) -> Option<Finding> {
    let may_have_waited = |rank: &&RankEvidence| {
        still_before_death(rank) >= WAITED && Death::of(rank) == Some(Death::Unexplained)
    };
    let mut dead: Vec<_> =
        job.ranks.iter().copied().filter(may_have_waited).map(timed_out).collect();
    dead.first()?;
    let roles = Waits::of(&replace(job, &dead)).roles;
    let role = |rank: &RankEvidence| roles[job.ranks.partition_point(|it| it.rank < rank.rank)];
    dead.retain(|rank| role(rank).waits || role(rank).in_company);
    dead.first()?;

    let mut finding = judge(&replace(job, &dead));
    let has_expired = |rank: &RankEvidence| {
        let own = role(rank).timeout.map_or(Duration::MAX, |it| it.length.saturating_sub(SLACK));
        still_before_death(rank) >= own.min(WAITED_LONG)
    };
    let verdict = &mut finding.verdict;
    if verdict.culprit_ranks.is_empty() && !dead.iter().any(has_expired) {
        return None;
    }
    // That a timeout ended them is only presumed.
    if job.ranks.iter().all(|rank| symptom(rank) != Some(Symptom::Timeout)) {
        verdict.evidence.retain(|it| it.detail != super::RAISE_TIMEOUT);
    }
    let who = name_ranks(&ranks_of(&dead));
    verdict.cite("exits", format!("{who} died while waiting, and showed no fault"));
    Some(finding)
}

fn still_before_death(rank: &RankEvidence) -> Duration {
    match rank.process {
        Process::Exited { since, .. } => rank.quiet.saturating_sub(since),
        _ => Duration::ZERO,
    }
}

fn timed_out(rank: &RankEvidence) -> RankEvidence {
    let mut rank = rank.clone();
    let failure = rank.failure.get_or_insert_default();
    (failure.symptom, failure.cause) = (Some(Symptom::Timeout), None);
    rank
}

/// The job with other evidence for some ranks, which are sorted.
fn replace<'a>(job: &Job<'a>, ranks: &'a [RankEvidence]) -> Job<'a> {
    let of = |old: &'a RankEvidence| {
        ranks.binary_search_by_key(&old.rank, |it| it.rank).map_or(old, |at| &ranks[at])
    };
    let comm = |comm: &Comm<'a>| {
        let members = comm.members.iter().map(|it| Member { evidence: of(it.evidence), ..*it });
        Comm { name: comm.name.clone(), members: members.collect(), ..*comm }
    };
    Job {
        ranks: job.ranks.iter().copied().map(of).collect(),
        comms: job.comms.iter().map(comm).collect(),
        clues: job.clues.clone(),
        ..*job
    }
}
