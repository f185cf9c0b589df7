//! A job in which every rank has exited or is shutting down.

use rankwarden_protocol::{Action, Cause, Leaving, RankEvidence, Verdict, name_ranks};

use crate::cite::{self, subject_verb};
use crate::job::{Job, ranks_of};

/// The verdict if the shutdown never ends, and whether the job's work is done all the same.
pub fn find(job: &Job) -> Option<(Verdict, bool)> {
    let alive = job.ranks.iter().copied().filter(|rank| rank.process.exit().is_none());
    let alive: Vec<_> = alive.collect();
    if alive.is_empty() || alive.iter().any(|rank| rank.leaving.is_none()) {
        return None;
    }
    let has_work_left = |rank: &&RankEvidence| rank.leaving != Some(Leaving::Teardown);
    let unfinished: Vec<_> = alive.iter().copied().filter(has_work_left).collect();
    let is_finished = unfinished.is_empty();
    let named = if is_finished { alive } else { unfinished };
    let ranks = ranks_of(named.iter().copied());
    let who = name_ranks(&ranks);
    let summary = match named[0].leaving {
        Some(Leaving::Teardown) => format!("The work is done, but {who} hung while shutting down."),
        Some(Leaving::Destroying) => format!(
            "{} in destroy_process_group, and the rest of the script has not run.",
            subject_verb(&ranks, "hangs", "hang"),
        ),
        _ => format!("The script has ended, but a thread or an exit handler of {who} has not."),
    };
    let mut verdict = Verdict { culprit_ranks: ranks, ..Verdict::new(Cause::Frozen, summary) };
    if is_finished {
        verdict.action = Action::None;
    }
    cite::stacks(&mut verdict, named);
    Some((verdict, is_finished))
}
