//! Jobs that were ended from outside, or that never formed.

use rankwarden_protocol::{Cause, Clue, Fact, Rank, Symptom, Verdict, name_ranks};

use super::{cite, earliest, has, is_about, is_trouble, ranks_with, sentence, union};
use crate::cite::subject_verb;
use crate::job::Job;
use crate::{Finding, death};

/// Milliseconds by which clocks, and times in whole seconds, may be off.
const SLACK: i64 = 1500;
/// Milliseconds that a pod's own ranks may have been dying before its end is recorded.
const GRACE: i64 = 60_000;

/// Ranks were evicted or signalled before anything failed.
pub fn preemption(job: &Job) -> Option<Finding> {
    let verdict = evicted(job).filter(|it| job.comms.is_empty() || !it.culprit_ranks.is_empty())?;
    Some(Finding::fatal(verdict))
}

/// An eviction or a signal came before any failure. If it hit the whole job, a stall in the dumps
/// is the better answer: somebody may have ended the job because of it.
pub fn evicted(job: &Job) -> Option<Verdict> {
    if job.clues.iter().any(|clue| matches!(clue.fact, Fact::Silent { .. })) {
        return None;
    }
    let evictions = job.clues_with(|fact| *fact == Fact::Evicted);
    let mut signals = job.clues_with(|fact| *fact == Fact::Terminated);
    let is_certain = !evictions.is_empty();
    let clues = if is_certain {
        let ranks = union(evictions.iter().copied());
        signals.retain(|clue| is_about(clue, &ranks));
        [evictions, signals].concat()
    } else {
        // Once one pod is gone, a controller removes the others.
        let first = earliest(signals.iter().copied())?.at;
        signals.retain(|clue| clue.at.zip(first).is_none_or(|(at, first)| at <= first + SLACK));
        signals
    };
    let first = earliest(clues.iter().copied())?;
    let (ranks, at) = (union(clues.iter().copied()), first.at);
    // An error that names no rank, below a launcher's signal in one log, is from that launcher's ranks.
    let is_from_stopped_rank = |trouble: &Clue| {
        let follows = trouble.ranks.is_empty() && first.is_above(trouble) == Some(true);
        is_about(trouble, &ranks) || (follows && !ranks.is_empty())
    };
    let is_earlier = |trouble: &Clue| {
        let symptom = match &trouble.fact {
            Fact::Victim { symptom } => Some(*symptom),
            Fact::TimedOut(_) | Fact::Joined { .. } => Some(Symptom::Timeout),
            _ => trouble.ranks.first().and_then(|rank| death::symptom(job.rank(*rank)?)),
        };
        let is_inside = is_from_stopped_rank(trouble);
        let times = trouble
            .at
            .zip(at)
            .filter(|(trouble_at, at)| trouble_at != at || trouble.is_above(first).is_none());
        match (times, is_certain) {
            // A lost node is marked minutes after its peers miss it.
            _ if is_certain && symptom.is_some() && !is_inside && !ranks.is_empty() => false,
            (Some((trouble, at)), true) => trouble + if is_inside { GRACE } else { SLACK } < at,
            (Some((trouble, at)), false) if is_inside || ranks.is_empty() => {
                trouble < at + SLACK * i64::from(!is_inside)
            }
            (Some((trouble, at)), false) => trouble + SLACK * i64::from(symptom.is_some()) < at,
            // What follows a signal to the whole job is its effect. So is the failure of a launcher's own ranks.
            (None, _)
                if (is_inside || ranks.is_empty())
                    && let Some(is_above) = trouble.is_above(first) =>
            {
                is_above
            }
            (None, true) => symptom.is_none() && !is_inside,
            (None, false) => symptom != Some(Symptom::LostPeer) || is_inside || ranks.is_empty(),
        }
    };
    let mut troubles = job.clues.iter().filter(|it| is_trouble(it) || it.fact == Fact::HostMemory);
    if troubles.any(|clue| is_earlier(clue)) {
        return None;
    }
    // A signal singles out its ranks only if others went without one.
    let has_others = job.clues.iter().any(|it| is_trouble(it) && !is_from_stopped_rank(it));
    let is_everyone = ranks.is_empty()
        || (!is_certain && (!has_others || ranks.len() >= job.world_size as usize));
    let who = if is_everyone { "The job was".into() } else { subject_verb(&ranks, "was", "were") };
    let summary = match is_certain {
        true => format!("{who} stopped by the scheduler: {}.", sentence(clues[0])),
        false => format!("{who} terminated before anything had failed."),
    };
    let mut verdict = Verdict::new(Cause::Preempted, summary);
    verdict.culprit_ranks = if is_everyone { Vec::new() } else { ranks };
    cite(&mut verdict, clues);
    Some(verdict)
}

/// The store waited in vain, or a pod never started.
pub fn rendezvous(job: &Job) -> Option<Verdict> {
    let waits = job.clues_with(|fact| {
        matches!(fact, Fact::Joined { .. } | Fact::Error { cause: Cause::Rendezvous })
    });
    let unstarted = job.clues_with(|fact| *fact == Fact::NeverStarted);
    let had_formed = !job.comms.is_empty()
        || job.clues.iter().any(|clue| matches!(clue.fact, Fact::TimedOut(_)));
    if had_formed || (waits.is_empty() && unstarted.is_empty()) {
        return None;
    }
    let with_output = ranks_with(job, &Fact::HasOutput);
    // A missing log means something only beside the logs of other ranks.
    let size = if with_output.is_empty() { 0 } else { job.world_size };
    let without_output: Vec<Rank> = (0..size).filter(|rank| !has(&with_output, *rank)).collect();
    // Logs may be missing for other reasons, so the store's own count has to agree.
    let agrees = |clue: &&Clue| match clue.fact {
        Fact::Joined { joined, expected } => {
            without_output.len() as u64 * u64::from(expected)
                == u64::from(expected.saturating_sub(joined)) * u64::from(job.world_size)
        }
        _ => false,
    };
    let mut culprits = union(unstarted.iter().copied());
    if culprits.is_empty() && waits.iter().any(agrees) {
        culprits.clone_from(&without_output);
    }
    let summary = match (&culprits[..], unstarted.first().or(waits.first())) {
        ([], first) => format!("The job never formed: {}.", sentence(first?)),
        (ranks, _) => format!("The job never formed, because {} never started.", name_ranks(ranks)),
    };
    let mut verdict = Verdict::new(Cause::Rendezvous, summary);
    if culprits.is_empty() {
        verdict.suspect_ranks = without_output;
    }
    verdict.culprit_ranks = culprits;
    cite(&mut verdict, unstarted);
    cite(&mut verdict, waits);
    Some(verdict)
}
