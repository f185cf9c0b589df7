//! Ranks that died while they waited for another.
//!
//! A watchdog ends a rank that has waited too long, with a message that changes in every version, or
//! with none. So such a rank is a victim, unless it shows a fault of its own.

use std::time::Duration;

use rankwarden_protocol::{FailureOrigin, Process, RankEvidence, Symptom, name_ranks};

use crate::Finding;
use crate::death::{Death, symptom};
use crate::job::{Comm, Job, Member, ranks_of};
use crate::waits::Waits;

/// In a healthy job some rank is always a little late. A death within this time is the rank's own.
const WAITED: Duration = Duration::from_secs(5);
/// A wait this long is not a slow step, even if no culprit is known.
const WAITED_LONG: Duration = Duration::from_secs(60);
/// A wait is measured to within this time.
const SLACK: Duration = Duration::from_secs(1);

/// What `judge` finds if the ranks that died waiting are taken to have timed out. `None` if none did.
pub fn excuse(job: &Job, judge: impl Fn(Job) -> Finding) -> Option<Finding> {
    let may_have_waited = |rank: &&RankEvidence| {
        still_before_death(rank) >= WAITED && Death::of(rank) == Some(Death::Unexplained)
    };
    let mut dead: Vec<_> =
        job.ranks.iter().copied().filter(may_have_waited).map(timed_out).collect();
    dead.first()?;
    let roles = Waits::of(&replace(job, &dead)).roles;
    let role = |rank: &RankEvidence| roles[job.ranks.partition_point(|it| it.rank < rank.rank)];
    dead.retain(|rank| role(rank).waits || role(rank).shares_collective);
    dead.first()?;

    let mut finding = judge(replace(job, &dead));
    let has_expired = |rank: &RankEvidence| {
        let own = role(rank).timeout.map_or(Duration::MAX, |it| it.length.saturating_sub(SLACK));
        still_before_death(rank) >= own.min(WAITED_LONG)
    };
    let verdict = &mut finding.verdict;
    if verdict.culprit_ranks.is_empty() && !dead.iter().any(has_expired) {
        return None;
    }
    let who = name_ranks(&ranks_of(&dead));
    verdict.cite("exits", format!("{who} died while waiting, and showed no fault"));
    finding.rules.insert(0, "died-waiting");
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
    failure.origin = FailureOrigin::Rank;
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
        presumes_timeouts: job.presumes_timeouts
            || job.ranks.iter().all(|rank| symptom(rank) != Some(Symptom::Timeout)),
        ..*job
    }
}
