//! The order of the rules: one list for a running job, and one for the files of a finished job.
//!
//! A list has five stages. In each, the first rule that fires wins, and revises what the earlier
//! stages found.

use rankwarden_protocol::{Case, Cause, Fact, Verdict};

use self::When::*;
use crate::clues::{
    everyone, hardware, health, network, pods, ras, recency, repeat, unnamed, watchdog,
};
use crate::job::Job;
use crate::stall::{self, straggler};
use crate::waits::Waits;
use crate::{Finding, Urgency, exits, mismatch};

/// In a running job a clue only explains an exit or a stall. The exception is a fatal Xid.
pub const LIVE: RuleList = RuleList {
    failures: &[
        ("mismatch", mismatch::find_or_retry),
        ("crash", exits::crash),
        ("launcher-exit", exits::launcher_exit),
    ],
    stalls: &[
        ("paused", |job, _| stall::paused(job)),
        ("waiting", stall::waiting),
        ("nobody-waits", stall::nobody_waits),
    ],
    revisions: &[
        ("victims", |job, stall| exits::victims(job, stall, |it| exits::named_by_error(job, it))),
        ("straggler", |job, stall| stall::is_moving(stall).then(|| straggler::find(job))?),
    ],
    clues: &[
        ("broken-path", Is(UNKNOWN), |job, _| network::broken_path(job)),
        ("watchdog-mismatch", FaultWithoutCulprit, |job, _| watchdog::mismatch(job)),
        ("watchdog-stuck", Is(UNKNOWN), |job, _| watchdog::stuck(job)),
        ("rendezvous", Is(UNKNOWN), |job, _| pods::rendezvous(job)),
    ],
    hardware: &[
        ("fatal-gpu", Immediately, hardware::fatal_gpu),
        ("nvlink", Fault, hardware::nvlink),
        ("driver", FaultWithCulprit, hardware::driver_or_retry),
        ("host-memory", Is(&[Cause::Crashed]), hardware::host_memory),
        ("port", Fault, |job, known| network::bad_port(job, known, true)),
        ("lesser-xid", Fault, hardware::lesser_xids),
    ],
};

/// In files a clue can be all that shows a failure, and its time tells a cause from a consequence.
pub const FINISHED: RuleList = RuleList {
    failures: &[
        ("mismatch", mismatch::find),
        ("preemption", pods::preemption),
        ("crash", exits::crash),
    ],
    stalls: &[("waiting", stall::waiting)],
    revisions: &[
        ("victims", |job, stall| exits::victims(job, stall, |it| exits::named_by_stall(stall, it))),
        ("straggler", |job, stall| stall.is_none().then(|| straggler::find(job))?),
    ],
    clues: &[
        // A rank that lost its peer stops issuing collectives, so these three overrule positions.
        ("error-without-rank", Always, |job, _| unnamed::error_without_rank(job)),
        ("vanished", Always, |job, _| watchdog::vanished(job)),
        ("broken-path", Always, |job, _| network::broken_path(job)),
        ("watchdog-mismatch", NoCulprit, |job, _| watchdog::mismatch(job)),
        ("other-model", NoCulprit, |job, _| watchdog::other_model(job)),
        ("awaited", Is(OPEN), |job, _| watchdog::awaited(job)),
        ("rendezvous", Is(OPEN), |job, _| pods::rendezvous(job)),
        ("ras-unresponsive", Is(OPEN), |job, _| ras::unresponsive(job)),
        ("watchdog-absent", Is(OPEN), |job, _| watchdog::absent(job)),
        ("watchdog-silent", Is(OPEN), |job, _| watchdog::silent(job)),
        ("ras-behind", Is(OPEN), |job, _| ras::behind(job)),
        ("hung-until-limit", Is(OPEN), |job, _| health::hung_until_limit(job)),
        ("terminated", Is(OPEN), |job, _| pods::evicted(job)),
        ("unexplained", Is(OPEN), unnamed::unexplained),
    ],
    hardware: &[
        ("fatal-gpu", Immediately, hardware::fatal_gpu),
        ("nvlink", FaultOrNoDumps, hardware::nvlink),
        ("nvlink", Is(&[Cause::Absent, Cause::Frozen]), hardware::culprits_nvlink),
        ("driver", FaultOrNoDumps, hardware::driver),
        ("host-memory", Is(MAY_BE_KILLED), hardware::host_memory),
        ("host-memory", NothingButLogs, hardware::host_memory),
        ("port", Fault, |job, known| network::bad_port(job, known, false)),
        ("lesser-xid", Fault, hardware::lesser_xids),
    ],
};

/// What revises the verdict on files, given the last attempt and the earlier ones. The first that fires wins.
pub const FINAL: [FinalRule; 5] = [
    ("every-rank", |known, last, _| everyone::same_error(known, last)),
    ("trap", |known, last, _| everyone::unexplained_trap(known, last)),
    ("same-exit", |known, last, _| everyone::same_exit(known, last)),
    ("repeated-error", repeat::find),
    ("health", health::prove),
];

const UNKNOWN: &[Cause] = &[Cause::Unknown];
const OPEN: &[Cause] = &[Cause::Unknown, Cause::None];
const MAY_BE_KILLED: &[Cause] = &[Cause::Crashed, Cause::Unknown, Cause::Absent, Cause::Frozen];

pub struct RuleList {
    /// Certain failures. After one of these, only `hardware` runs.
    failures: &'static [FailureRule],
    /// What the ranks' positions show.
    stalls: &'static [StallRule],
    /// Findings that depend on what `stalls` found.
    revisions: &'static [RevisionRule],
    /// What logs, pods and RAS say.
    clues: &'static [ClueRule],
    /// What the nodes say.
    hardware: &'static [ClueRule],
}

type Name = &'static str;
type FailureRule = (Name, fn(&Job) -> Option<Finding>);
type StallRule = (Name, fn(&Job, &Waits) -> Option<Finding>);
type RevisionRule = (Name, fn(&Job, Option<&Finding>) -> Option<Finding>);
type FinalRule = (Name, fn(&Verdict, &Case, &[Case]) -> Option<Verdict>);
/// Given the verdict so far, it returns a better one. The time to act stays the same.
type ClueRule = (Name, When, fn(&Job, &Verdict) -> Option<Verdict>);

/// What the verdict so far must be for a rule to run. That of a healthy job has the cause `None`.
#[derive(Clone, Copy, PartialEq)]
enum When {
    Always,
    /// Always, and the new verdict is acted on without waiting.
    Immediately,
    Is(&'static [Cause]),
    NoCulprit,
    Fault,
    FaultWithCulprit,
    FaultWithoutCulprit,
    /// A kernel's log can be all that there is.
    FaultOrNoDumps,
    /// No fault was found, and there is no dump to show that the job was healthy.
    NothingButLogs,
}

impl When {
    fn holds(self, job: &Job, known: &Verdict) -> bool {
        let (is_fault, has_culprit) = (known.cause != Cause::None, !known.culprit_ranks.is_empty());
        let has_no_dumps = || job.ranks.iter().all(|rank| rank.comms.is_empty());
        match self {
            Always | Immediately => true,
            Is(causes) => causes.contains(&known.cause),
            NoCulprit => !has_culprit,
            Fault => is_fault,
            FaultWithCulprit => has_culprit,
            FaultWithoutCulprit => is_fault && !has_culprit,
            FaultOrNoDumps => is_fault || has_no_dumps(),
            NothingButLogs => !is_fault && has_no_dumps(),
        }
    }
}

impl RuleList {
    pub fn apply(&self, mut job: Job) -> Finding {
        let (waits, mut fired) = (Waits::of(&job), Vec::new());
        let mut found = first(self.failures, &mut fired, |rule| rule(&job));
        if found.is_none() {
            let stall = first(self.stalls, &mut fired, |rule| rule(&job, &waits));
            found = first(self.revisions, &mut fired, |rule| rule(&job, stall.as_ref())).or(stall);
            explain(self.clues, &job, &mut found, &mut fired);
        }
        recency::drop_old_events(&mut job, found.as_ref());
        explain(self.hardware, &job, &mut found, &mut fired);

        let mut finding = Finding { rules: fired, ..found.unwrap_or_else(Finding::healthy) };
        // A hang for which nobody waits is in the script's shutdown, and says nothing about a node.
        if !matches!(&finding.urgency, Urgency::Stalled(stall) if !stall.waiting) {
            let verdict = &mut finding.verdict;
            verdict.node = verdict.node.take().or_else(|| job.shared_node(&verdict.culprit_ranks));
        }
        if finding.waits.is_empty() {
            finding.waits = waits.waits;
        }
        finding
    }
}

fn first<R>(
    rules: &[(Name, R)],
    fired: &mut Vec<Name>,
    run: impl Fn(&R) -> Option<Finding>,
) -> Option<Finding> {
    let (name, finding) = rules.iter().find_map(|(name, rule)| Some((*name, run(rule)?)))?;
    fired.push(name);
    Some(finding)
}

fn explain(rules: &[ClueRule], job: &Job, found: &mut Option<Finding>, fired: &mut Vec<Name>) {
    if job.clues.is_empty() || job.clues.iter().any(|clue| clue.fact == Fact::Succeeded) {
        return;
    }
    let healthy = Verdict::default();
    let fault = found.as_ref().filter(|finding| finding.urgency != Urgency::Healthy);
    let known = fault.map_or(&healthy, |finding| &finding.verdict);
    for (name, when, rule) in rules.iter().filter(|(_, when, _)| when.holds(job, known)) {
        let Some(verdict) = rule(job, known) else { continue };
        fired.push(name);
        *found = Some(match fault {
            Some(finding) if *when != Immediately => Finding { verdict, ..finding.clone() },
            _ => Finding::fatal(verdict),
        });
        return;
    }
}
