//! A job that stands still: finds the ranks at the root of the waiting.
//!
//! A root is waited for and waits for nobody. It is named only if nothing else could be holding it.

use std::time::Duration;

use rankwarden_protocol::{
    Cause, Process, Rank, RankEvidence, Verdict, Wait, format_duration, name_ranks,
};

use crate::cite::{self, MAX_CITED, agree, subject};
use crate::job::{Comm, Job, ranks_of};
use crate::waits::{Role, Waits, is_stopped};
use crate::{Finding, Stall, Urgency, exits};

/// Stacks are read from at most this many ranks.
const MAX_STACKS: usize = 64;
/// A rank that worked this recently is called busy.
const RECENTLY: Duration = Duration::from_secs(3);

#[derive(Clone, Copy)]
struct Actor<'a> {
    evidence: &'a RankEvidence,
    role: Role,
}

impl Actor<'_> {
    /// How long it has held others up: neither it nor its waiter has done anything since.
    fn stalled(&self) -> Duration {
        let own = match self.evidence.process {
            Process::Stopped { since } => since.min(self.evidence.quiet),
            _ => self.evidence.quiet,
        };
        own.min(self.role.awaited.unwrap_or(own))
    }

    fn is_root(&self) -> bool {
        self.role.awaited.is_some() && !self.role.waits && !self.role.in_company
    }

    fn is_running(&self) -> bool {
        self.evidence.process.exit().is_none() && !is_stopped(self.evidence)
    }

    /// Whether its own code is the only thing that can be holding it.
    fn is_free(&self) -> bool {
        let has_positions = self.evidence.comms.iter().all(|comm| comm.position.is_some());
        let visible = has_positions || self.evidence.outside_collectives;
        visible
            && !self.role.in_flight
            && !self.role.may_be_sending
            && !is_in_unrecorded_wait(self.evidence)
            && exits::symptom(self.evidence).is_none()
    }
}

/// Building a group, and Gloo's send and receive, wait for peers without leaving a record.
/// A `wait()` with no Python frame of its own is that of a PyTorch work handle or store.
fn is_in_unrecorded_wait(rank: &RankEvidence) -> bool {
    let innermost = rank.stack.iter().flatten().next();
    let files = ["torch/distributed/distributed_c10d.py", "torch/distributed/rendezvous.py"];
    innermost.is_some_and(|frame| {
        files.iter().any(|file| frame.file.ends_with(file))
            || frame.code.as_ref().is_some_and(|code| code.contains(".wait("))
    })
}

pub fn find(job: &Job, waits: &Waits) -> Option<Finding> {
    let actors: Vec<_> = job
        .ranks
        .iter()
        .zip(&waits.roles)
        .map(|(&evidence, &role)| Actor { evidence, role })
        .collect();
    let roots: Vec<_> = actors.iter().copied().filter(Actor::is_root).collect();
    let mut finding = if !roots.is_empty() {
        at_roots(&actors, roots, waits)
    } else if actors.iter().any(|actor| actor.role.waits || actor.role.in_company) {
        without_roots(job, &actors)
    } else {
        nobody_waits(job, &actors)?
    };
    let named = &finding.verdict.culprit_ranks;
    let mut cited: Vec<_> = waits.waits.iter().collect();
    cited.sort_by_key(|wait| !waits_for(wait, named));
    for wait in cited.into_iter().take(MAX_CITED) {
        let whom = match &wait.awaited[..] {
            [] => "; every rank that reports has joined".into(),
            awaited => format!(" for {}", name_ranks(awaited)),
        };
        let detail = format!("{} in {}{whom}", who_waits(wait), wait.operation);
        finding.verdict.cite(format!("collectives of group {}", wait.group), detail);
    }
    Some(finding)
}

fn at_roots(actors: &[Actor], mut roots: Vec<Actor>, waits: &Waits) -> Finding {
    let waited = roots.iter().map(Actor::stalled).max().unwrap_or_default();
    // A rank that has only just fallen behind is slow, and no part of this stall.
    roots.retain(|root| root.stalled() >= waited / 2);
    let select = |keep: &dyn Fn(&Actor) -> bool| {
        ranks_of(roots.iter().filter(|r| keep(r)).map(|r| r.evidence))
    };
    let frozen = select(&|root| is_stopped(root.evidence));
    // Where ends of collectives are not seen, several roots may be stuck in one together.
    let absent = select(&|root| root.is_free() && (!root.role.unseen || roots.len() == 1));
    let (cause, culprits) = match (frozen, absent) {
        (frozen, _) if !frozen.is_empty() => (Cause::Frozen, frozen),
        (_, absent) if !absent.is_empty() => (Cause::Absent, absent),
        _ => (Cause::Unknown, Vec::new()),
    };
    let is_culprit = |root: &Actor| culprits.binary_search(&root.evidence.rank).is_ok();
    let suspects = select(&|root| !is_culprit(root) && (cause == Cause::Unknown || root.is_free()));
    let named = if culprits.is_empty() { &suspects } else { &culprits };
    let shown: Vec<_> =
        roots.iter().filter(|root| named.binary_search(&root.evidence.rank).is_ok()).collect();
    let place = shown.first().and_then(|root| cite::place(root.evidence.stack.as_deref()?));
    let wait = waits
        .waits
        .iter()
        .rev()
        .filter(|wait| waits_for(wait, named))
        .max_by_key(|wait| wait.waiters.len());

    let mut verdict =
        Verdict::new(cause, summarise(cause, named, &shown, wait, place.map(ToString::to_string)));
    verdict.group = wait.map(|wait| wait.group.to_owned());
    for root in shown.iter().take(MAX_CITED) {
        verdict.cite(
            format!("process of rank {}", root.evidence.rank),
            condition(root.evidence, waited),
        );
        cite::stack(
            &mut verdict,
            root.evidence.rank,
            root.evidence.stack.as_deref().unwrap_or_default(),
        );
    }
    (verdict.culprit_ranks, verdict.suspect_ranks) = (culprits, suspects);

    // Any rank that is off by itself may be what the roots wait for, say for a file that it writes.
    let apart = actors.iter().filter(|actor| {
        let by_itself = !actor.role.waits && !actor.role.in_company && !actor.role.may_be_sending;
        actor.is_running() && (by_itself || actor.is_root()) && actor.evidence.quiet >= waited / 2
    });
    let idle = apart.map(|actor| actor.evidence.idle).min().unwrap_or(Duration::MAX);
    let unread =
        roots.iter().filter(|root| root.evidence.process.exit().is_none()).take(MAX_STACKS);
    let complete = unread.clone().all(|root| root.evidence.stack.is_some());
    let stall =
        Stall { waited, idle, waiting: true, complete, place: place.map(ToString::to_string) };
    let mut finding = Finding::new(verdict, Urgency::Stalled(stall));
    finding.wants.stacks = ranks_of(unread.map(|root| root.evidence));
    finding
}

fn summarise(
    cause: Cause,
    named: &[Rank],
    shown: &[&Actor],
    wait: Option<&Wait>,
    place: Option<String>,
) -> String {
    let (who, is) = (subject(named), agree(named, "is", "are"));
    let what = wait.map_or("a collective".into(), |wait| {
        format!("{} of group {}", wait.operation, wait.group)
    });
    let waiters = wait.map_or("others wait".into(), who_waits);
    let at = place.map(|place| format!("; rank {} is at {place}", named[0])).unwrap_or_default();
    match cause {
        Cause::Frozen => format!("{who} {is} stopped, while {waiters} in {what}{at}."),
        Cause::Absent if shown.iter().all(|root| root.evidence.process.exit().is_some()) => {
            format!("{who} exited without joining {what}, in which {waiters}.")
        }
        Cause::Absent => format!("{who} never joined {what}, in which {waiters}{at}."),
        _ => {
            format!("{who} {is} waited for in {what}, but may be held up by something unseen{at}.")
        }
    }
}

fn condition(rank: &RankEvidence, waited: Duration) -> String {
    let state = match rank.process {
        Process::Exited { exit, .. } => exit.to_string(),
        Process::Stopped { .. } => "stopped by a signal or a debugger".into(),
        _ if rank.idle < RECENTLY.min(waited / 2) => "alive and busy".into(),
        _ => "alive and idle".into(),
    };
    format!("{state}; the others have waited for {}", format_duration(waited))
}

/// Ranks wait, but each for another that waits, or for one that did not report.
fn without_roots(job: &Job, actors: &[Actor]) -> Finding {
    let is_held = |a: &Actor| a.role.waits || a.role.in_company || a.role.awaited.is_some();
    let stuck = || actors.iter().filter(|actor| is_held(actor));
    // A peer that has just done something may be about to end the wait.
    let holds_one_up =
        |comm: &&Comm| comm.members.iter().any(|member| is_held(&actors[member.index]));
    let peers = job.comms.iter().filter(holds_one_up).flat_map(|comm| &comm.members);
    let unplaced =
        peers.filter(|member| member.state.position.is_none()).map(|member| member.evidence);
    let waited = stuck()
        .map(|actor| actor.evidence)
        .chain(unplaced)
        .map(|rank| rank.quiet)
        .min()
        .unwrap_or_default();
    let missing = job.missing();
    let waiters = ranks_of(stuck().map(|actor| actor.evidence));
    let reason = match &missing[..] {
        [] => "no single rank holds them up".into(),
        missing => format!("nothing is known of {}", name_ranks(missing)),
    };
    let summary = format!(
        "{} {} in collectives, and {reason}.",
        subject(&waiters),
        agree(&waiters, "waits", "wait")
    );
    // Waiting ranks spin, so their CPU says nothing. A rank that did not report may be working.
    let rest = |a: &Actor| {
        let spins = (a.role.waits || a.role.in_flight) && !a.role.several;
        if spins { a.evidence.silent } else { a.evidence.idle }
    };
    let quiet =
        actors.iter().filter(|actor| actor.is_running() && actor.evidence.quiet >= waited / 2);
    let idle = quiet.map(rest).min().filter(|_| missing.is_empty()).unwrap_or_default();
    let verdict = Verdict { suspect_ranks: missing, ..Verdict::new(Cause::Unknown, summary) };
    Finding::new(
        verdict,
        Urgency::Stalled(Stall { waited, idle, waiting: true, complete: true, place: None }),
    )
}

/// No collective is known to be in flight. Only the whole job's silence can be a fault.
fn nobody_waits(job: &Job, actors: &[Actor]) -> Option<Finding> {
    if job.is_over || job.ranks.len() < job.world_size as usize {
        return None;
    }
    let running = || actors.iter().filter(|actor| actor.is_running()).map(|actor| actor.evidence);
    // A job that is stopped as a whole was paused on purpose.
    if actors.iter().all(|actor| is_stopped(actor.evidence)) {
        return None;
    }
    let lull = running().map(|rank| rank.quiet.min(rank.silent)).min();
    let stopped = actors.iter().filter(|actor| is_stopped(actor.evidence));
    let (verdict, stall) = if let Some(since) = stopped.clone().map(Actor::stalled).max() {
        let culprit_ranks = ranks_of(stopped.map(|actor| actor.evidence));
        let is = agree(&culprit_ranks, "is", "are");
        let summary =
            format!("{} {is} stopped, and no other rank makes progress.", subject(&culprit_ranks));
        let mut verdict = Verdict::new(Cause::Frozen, summary);
        verdict.cite(
            format!("process of {}", name_ranks(&culprit_ranks)),
            "stopped by a signal or a debugger",
        );
        let idle = running().map(|rank| rank.idle).min().unwrap_or(Duration::MAX);
        let waited = since.min(lull.unwrap_or(since));
        (
            Verdict { culprit_ranks, ..verdict },
            Stall { waited, idle, waiting: true, ..Stall::default() },
        )
    } else if job.comms.is_empty() {
        // Nothing is seen of this job, so its silence says nothing.
        return None;
    } else {
        let waited = lull?;
        let summary = "No rank has run a collective, written a file or printed anything, and none waits for another.";
        (Verdict::new(Cause::Unknown, summary), Stall { waited, ..Stall::default() })
    };
    Some(Finding::new(verdict, Urgency::Stalled(Stall { complete: true, ..stall })))
}

fn waits_for(wait: &Wait, ranks: &[Rank]) -> bool {
    wait.awaited.iter().any(|rank| ranks.binary_search(rank).is_ok())
}

fn who_waits(wait: &Wait) -> String {
    format!("{} {}", name_ranks(&wait.waiters), agree(&wait.waiters, "waits", "wait"))
}
