//! Ranks that died.
//!
//! One death soon causes many, and the victims often log more and exit sooner than the culprit. So a
//! rank that died of a communication error is never blamed.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::Duration;

use rankwarden_protocol::{
    Action, Cause, Exit, Fact, Process, Rank, RankEvidence, Symptom, Verdict, name_ranks,
};

use crate::cite::{self, MAX_CITED};
use crate::death::{
    has_failed, has_own_fault, is_launchers, may_have_aborted, symptom, was_killed,
};
use crate::job::{Job, Positions, ranks_of};
use crate::{Finding, Urgency, clues};

/// Time for a rank that has raised to run its exit handlers, or for a culprit to show itself.
const DYING: Duration = Duration::from_secs(5);
/// A killed process closes its sockets before it is reaped, so a victim whose error is not
/// recognised can be seen first.
const REAPING: Duration = Duration::from_millis(500);
/// A death this many milliseconds after another is its consequence, whatever the clocks.
const LATE_MS: i64 = 60_000;
/// Launchers' tables give whole seconds.
const SECOND_MS: i64 = 1000;
const RAISE_TIMEOUT: &str = "the program's own collective timeout ended the job; if this pause was \
                             expected, raise it (in PyTorch, the timeout of init_process_group)";

/// When each failed rank's line was written. Only files have such lines.
fn times(job: &Job) -> HashMap<Rank, Option<i64>> {
    let lines = job.clues.iter().filter(|clue| clue.fact == Fact::Failed);
    lines.filter_map(|clue| Some((*clue.ranks.first()?, clue.at))).collect()
}

/// The ranks that failed by themselves. Files also show deaths that only followed the others'.
fn own_failures<'a>(job: &Job<'a>, times: &HashMap<Rank, Option<i64>>) -> Vec<&'a RankEvidence> {
    let victims = || job.ranks.iter().filter(|rank| symptom(rank).is_some());
    let began = victims().filter_map(|rank| *times.get(&rank.rank)?).min();
    let timeouts = || victims().filter(|rank| symptom(rank) == Some(Symptom::Timeout));
    let timed_out = timeouts().next().is_some();
    let first_timeout = timeouts().filter_map(|rank| *times.get(&rank.rank)?).min();
    let with_output = clues::ranks_with(job, &Fact::HasOutput);
    let follows = |rank: &RankEvidence| {
        let Some(at) = times.get(&rank.rank) else { return false };
        let is_late = at.zip(began).is_some_and(|(at, began)| at > began + LATE_MS);
        // A watchdog aborts a victim, and its message may be in a missing file.
        let is_abort = rank.process.exit() != Some(Exit::Unknown);
        let lacks_output = is_abort && with_output.binary_search(&rank.rank).is_err();
        let may_be_victim = may_have_aborted(rank) && (timed_out || lacks_output);
        // Or no rule knows its message. A real culprit would have died before the timeouts.
        let is_with_timeouts =
            at.zip(first_timeout).is_some_and(|(at, first)| at + SECOND_MS >= first);
        let about = || job.clues.iter().copied().filter(|clue| clue.ranks == [rank.rank]);
        match rank.failure.as_ref().map(|failure| failure.cause) {
            None => is_late || may_be_victim,
            Some(None) => is_with_timeouts && !has_own_fault(rank, about()),
            Some(Some(cause)) => is_late && cause == Cause::GpuStuck,
        }
    };
    let failed = job.ranks.iter().copied().filter(|it| has_failed(it) && !is_launchers(it));
    failed.filter(|it| symptom(it).is_none() && !follows(it)).collect()
}

/// The first of `failed` by the order of lines, if all are in one log and not all have times. A launcher
/// reports a rank that was killed only after the others have noticed.
fn first_in_log<'a>(job: &Job<'a>, failed: &[&'a RankEvidence]) -> Option<&'a RankEvidence> {
    let failed: HashMap<_, _> = failed.iter().map(|it| (it.rank, *it)).collect();
    let lines = job.clues_with(|fact| *fact == Fact::Failed).into_iter();
    let lines: Vec<_> =
        lines.filter_map(|it| Some((it, *failed.get(it.ranks.first()?)?))).collect();
    let is_one_log = lines.iter().all(|(clue, _)| clue.is_above(lines[0].0).is_some());
    let lacks_times = lines.iter().any(|(clue, _)| clue.at.is_none());
    let first =
        lines.iter().min_by_key(|(clue, rank)| (!was_killed(rank), clue.line.map(|it| it.number)));
    first.filter(|_| is_one_log && lacks_times).map(|(_, rank)| *rank)
}

/// Ranks that failed by themselves.
pub fn crash(job: &Job) -> Option<Finding> {
    let times = times(job);
    let failed = own_failures(job, &times);
    let time = |rank: &RankEvidence| *times.get(&rank.rank)?;
    let age = |rank: &RankEvidence| match rank.process {
        Process::Exited { since, .. } if was_killed(rank) => since + REAPING,
        Process::Exited { since, .. } => since,
        _ => Duration::ZERO,
    };
    let message = |rank: &RankEvidence| rank.failure.as_ref().map(|f| f.message.clone());
    let cause = |rank: &RankEvidence| rank.failure.as_ref().and_then(|f| f.cause);
    let second = |rank: &RankEvidence| time(rank).map_or(i64::MAX, |at| at.div_euclid(SECOND_MS));
    // Among log lines of the same second, prefer one that gives a cause.
    let is_vague = |rank: &RankEvidence| times.contains_key(&rank.rank) && cause(rank).is_none();
    let by_time =
        failed.iter().min_by_key(|it| (second(it), Reverse(age(it)), is_vague(it), time(it)));
    let first = first_in_log(job, &failed).or(by_time.copied())?;
    let (culprits, later): (Vec<_>, Vec<_>) = failed.into_iter().partition(|rank| {
        let same_error = message(first).is_some() && message(rank) == message(first);
        let same_cause = cause(first).is_some() && cause(rank) == cause(first);
        let is_late = time(rank).zip(time(first)).is_some_and(|(at, first)| at > first + LATE_MS);
        let is_alike = same_error || same_cause || (was_killed(first) && was_killed(rank));
        rank.rank == first.rank || (is_alike && !is_late)
    });

    let culprit_ranks = ranks_of(culprits.iter().copied());
    let others = (culprits.len() > 1)
        .then(|| format!("; {} failed the same way", name_ranks(&culprit_ranks)));
    let others = others.unwrap_or_default();
    let cause = cause(first).unwrap_or(Cause::Crashed);
    let opening = if cause == Cause::Config { "The job is misconfigured: rank" } else { "Rank" };
    let mut verdict =
        Verdict::new(cause, format!("{opening} {} {}{others}.", first.rank, death(first)));
    clues::cite_failures(job, &mut verdict, &culprit_ranks);
    verdict.culprit_ranks = culprit_ranks;
    verdict.suspect_ranks = ranks_of(later);
    for rank in culprits.iter().take(MAX_CITED) {
        cite_death(&mut verdict, rank);
        cite::stack(&mut verdict, rank.rank, rank.failure.as_ref().map_or(&[], |f| &f.frames));
    }
    let victims = ranks_of(job.ranks.iter().copied().filter(|rank| symptom(rank).is_some()));
    if !victims.is_empty() {
        verdict.cite(
            "exits",
            format!("{} also failed, with communication errors", name_ranks(&victims)),
        );
    }
    adjust_blame(job, &mut verdict);
    let patience = match first.process.exit() {
        None => DYING,
        Some(_) if was_killed(first) => Duration::ZERO,
        Some(_) => REAPING,
    };
    Some(Finding::new(verdict, Urgency::Fatal { patience }))
}

/// A launcher such as torchrun failed, and no failing rank is known.
pub fn launcher_exit(job: &Job) -> Option<Finding> {
    let failed = job.ranks.iter().filter(|rank| is_launchers(rank));
    let ended = failed.filter_map(|rank| match rank.process {
        Process::Exited { exit, since } => Some((rank, exit, since)),
        _ => None,
    });
    let (first, exit, _) = ended.max_by_key(|(.., since)| *since)?;
    let message = first.failure.as_ref()?.message.trim_end_matches('.');
    let death =
        if message.is_empty() { exit.to_string() } else { format!("{exit} after {message}") };
    let summary = format!("The command {death}, and no rank can be blamed.");
    let mut verdict = Verdict::new(Cause::Unknown, summary);
    let source = first.node.as_ref().map_or("command".into(), |node| format!("command on {node}"));
    verdict.cite(source, death);
    Some(Finding::new(verdict, Urgency::Fatal { patience: REAPING }))
}

/// Some causes are not the fault of the ranks that happen to show them.
fn adjust_blame(job: &Job, verdict: &mut Verdict) {
    let named = verdict.culprit_ranks.len();
    let is_common = named > 1 && named * 2 >= job.world_size as usize;
    match verdict.cause {
        Cause::Config if !is_one_node_of_many(job, &verdict.culprit_ranks) => {
            verdict.culprit_ranks.clear()
        }
        Cause::Nan if is_common => verdict.culprit_ranks.clear(),
        Cause::GpuStuck if is_common => {
            verdict.cause = Cause::Unknown;
            verdict.suspect_ranks = std::mem::take(&mut verdict.culprit_ranks);
        }
        Cause::GpuStuck => {
            let who = name_ranks(&verdict.culprit_ranks);
            verdict.summary =
                format!("A CUDA call never returned on {who}, and blocked PyTorch's watchdog too.");
        }
        // Only NVLink's errors are a rank's own, and every GPU on a broken link can raise one.
        Cause::Link if job.shared_node(&verdict.culprit_ranks).is_some() || named == 1 => {
            verdict.action = Action::Quarantine;
        }
        _ => {}
    }
    if let ([rank], Cause::GpuFault | Cause::CudaError | Cause::Link) =
        (&verdict.culprit_ranks[..], verdict.cause)
    {
        verdict.gpu =
            job.clues.iter().filter(|it| it.ranks == [*rank]).find_map(|it| it.gpu.clone());
    }
}

/// Whether a job that is over has many nodes, and these are all the ranks of one. A setting that was
/// wrong for the whole job would have shown on others too.
fn is_one_node_of_many(job: &Job, ranks: &[Rank]) -> bool {
    const MANY: usize = 8;
    let Some(node) = job.shared_node(ranks) else { return false };
    let here = job.ranks.iter().filter(|rank| rank.node.as_ref() == Some(&node)).count();
    let is_whole_node = ranks.len() > 1 && ranks.len() == here;
    job.positions == Positions::Dumped && is_whole_node && here * MANY <= job.world_size as usize
}

/// Only victims have failed. Takes the verdict of the `stall` if that explains their errors, and
/// otherwise that of `fallback`, which is given the first victim.
pub fn victims(
    job: &Job,
    stall: Option<&Finding>,
    fallback: impl Fn(&RankEvidence) -> Option<Verdict>,
) -> Option<Finding> {
    let victims: Vec<_> =
        job.ranks.iter().copied().filter(|rank| symptom(rank).is_some()).collect();
    let with = |wanted| victims.iter().copied().find(|rank| symptom(rank) == Some(wanted));
    let first =
        with(Symptom::Disagreement).or(with(Symptom::Timeout)).or(victims.first().copied())?;
    let timed_out = symptom(first) == Some(Symptom::Timeout);
    let has_exited = |rank: &u32| job.rank(*rank).is_some_and(|rank| rank.process.exit().is_some());
    // A live rank that is late explains a timeout, but not a broken connection.
    let explanation = stall.filter(|stall| {
        let culprits = &stall.verdict.culprit_ranks;
        !culprits.is_empty() && (timed_out || culprits.iter().all(has_exited))
    });
    let mut finding = Finding::new(Verdict::default(), Urgency::Fatal { patience: DYING });
    // A stack may yet turn a suspect into the explanation.
    finding.wants = stall.map(|stall| stall.wants.clone()).unwrap_or_default();
    finding.verdict = if symptom(first) == Some(Symptom::Disagreement) {
        let summary = format!(
            "Ranks disagree on a collective: rank {} received data that does not match its call.",
            first.rank
        );
        Verdict::new(Cause::Mismatch, summary)
    } else if let Some(stall) = explanation {
        finding.waits = stall.waits.clone();
        if matches!(&stall.urgency, Urgency::Stalled(stall) if stall.complete) {
            finding.urgency = Urgency::Fatal { patience: REAPING };
        }
        stall.verdict.clone()
    } else if let Some(verdict) = fallback(first) {
        verdict
    } else {
        let who = cite::subject(&ranks_of(victims.iter().copied()));
        let summary =
            format!("{who} failed with a communication error; no faulty rank was identified.");
        Verdict { suspect_ranks: job.missing(), ..Verdict::new(Cause::Unknown, summary) }
    };
    cite_death(&mut finding.verdict, first);
    clues::cite_failures(job, &mut finding.verdict, &[first.rank]);
    let is_pause = matches!(finding.verdict.cause, Cause::Absent | Cause::Unknown)
        && first.failure.as_ref().is_none_or(|failure| failure.cause.is_none());
    if timed_out && is_pause && !job.presumes_timeouts {
        finding.verdict.advise(RAISE_TIMEOUT);
    }
    Some(finding)
}

/// The victim's error itself names a broken path, or a job that never formed.
pub fn named_by_error(job: &Job, victim: &RankEvidence) -> Option<Verdict> {
    let cause = victim.failure.as_ref()?.cause?;
    let what = match cause {
        Cause::Link => "A network path failed",
        Cause::Rendezvous if job.comms.is_empty() => "The job never formed",
        _ => return None,
    };
    let summary = format!("{what}: rank {} {}.", victim.rank, death(victim));
    Some(Verdict { suspect_ranks: job.missing(), ..Verdict::new(cause, summary) })
}

/// After a timeout, positions that name no culprit may still name suspects.
pub fn named_by_stall(stall: Option<&Finding>, victim: &RankEvidence) -> Option<Verdict> {
    let stall = stall.filter(|_| symptom(victim) == Some(Symptom::Timeout))?;
    Some(stall.verdict.clone())
}

fn death(rank: &RankEvidence) -> String {
    let exit = match rank.process {
        Process::Exited { exit, .. } => exit.to_string(),
        Process::Unknown => "failed".into(),
        _ => "is exiting".into(),
    };
    let Some(failure) = rank.failure.as_ref().filter(|it| !it.message.is_empty()) else {
        return exit;
    };
    format!("{exit} after {}", cite::error_at(&failure.message, &failure.frames))
}

fn cite_death(verdict: &mut Verdict, rank: &RankEvidence) {
    verdict.cite(format!("process of rank {}", rank.rank), death(rank));
}
