//! What the node knows better than the process: Xids, the driver, the OOM killer and ports.

use std::collections::BTreeSet;
use std::time::Duration;

use rankwarden_protocol::{Action, Cause, Clue, Fact, Verdict, XidClass, name_ranks};

use super::recency;
use super::{
    cite, earliest, has, has_succeeded, instead, is_about, is_trouble, network, node_of, on_node,
    union,
};
use crate::job::Job;
use crate::{Finding, Urgency};

/// An Xid this many milliseconds after another rank's failure is part of the wreckage.
const AFTERMATH: i64 = 10_000;

/// Replaces or sharpens a finding where a node explains it.
pub fn refine(job: &Job, mut found: Option<Finding>) -> Option<Finding> {
    if job.clues.is_empty() || has_succeeded(job) {
        return found;
    }
    let nothing = Verdict::default();
    let troubled = found.as_ref().filter(|finding| finding.urgency != Urgency::Healthy);
    let known = troubled.map_or(&nothing, |finding| &finding.verdict);
    if let Some(verdict) = bad_gpu(job, known, XidClass::NodeFault, &job.clues) {
        return Some(Finding::new(verdict, Urgency::Fatal { patience: Duration::ZERO }));
    }
    // The log of a kernel can be all that there is.
    if troubled.is_none() && !(job.is_over && job.ranks.iter().all(|rank| rank.comms.is_empty())) {
        return found;
    }
    // A GPU that is condemned stays so. What else hardware reports, a job can outlive.
    let recent = recency::recent_clues(job, troubled);
    let verdict = bad_gpu(job, known, XidClass::Nvlink, &recent)
        .or_else(|| driver(job, known))
        .or_else(|| host_memory(job, known))
        .or_else(|| network::bad_port(job, known, &recent));
    if let Some(verdict) = verdict {
        return Some(instead(found, verdict));
    }
    if let Some(verdict) = found.as_mut().map(|finding| &mut finding.verdict) {
        add_lesser_xids(&recent, verdict);
    }
    found
}

fn of_class<'a>(clues: &[&'a Clue], wanted: XidClass) -> Vec<&'a Clue> {
    let is_wanted = |clue: &&Clue| matches!(clue.fact, Fact::Gpu { class, .. } if class == wanted);
    clues.iter().copied().filter(is_wanted).collect()
}

fn bad_gpu(job: &Job, known: &Verdict, class: XidClass, among: &[&Clue]) -> Option<Verdict> {
    let mut clues = of_class(among, class);
    let began = job
        .clues
        .iter()
        .filter(|it| is_trouble(it) || it.fact == Fact::Evicted)
        .filter_map(|it| it.at)
        .min();
    let is_aftermath =
        |clue: &Clue| clue.at.zip(began).is_some_and(|(at, began)| at > began + AFTERMATH);
    clues.retain(|clue| {
        is_about(clue, &known.culprit_ranks) || known.cause == Cause::Unknown || !is_aftermath(clue)
    });
    if class == XidClass::Nvlink {
        // A link can log an error and recover, so it explains only what a broken one would cause.
        use Cause::{CudaError, GpuFault, GpuStuck, Link, Unknown};
        let fits = matches!(known.cause, CudaError | GpuFault | GpuStuck | Link | Unknown);
        let is_silent = matches!(known.cause, Cause::Absent | Cause::Frozen) && job.is_over;
        clues.retain(|clue| {
            fits || job.ranks.is_empty() || (is_silent && is_about(clue, &known.culprit_ranks))
        });
    }
    // Both ends of a link complain, and the one that failed first is the better name.
    if clues.iter().any(|clue| is_about(clue, &known.culprit_ranks)) && class == XidClass::Nvlink {
        clues.retain(|clue| is_about(clue, &known.culprit_ranks));
    }
    let first = earliest(clues.iter().copied())?;
    let node = node_of(job, first);
    clues.retain(|clue| node_of(job, clue) == node);
    let here = on_node(job, node);
    let mut culprits = union(clues.iter().copied());
    if culprits.is_empty() {
        culprits = known.culprit_ranks.iter().copied().filter(|rank| has(&here, *rank)).collect();
    }

    let gpu = match (&culprits[..], &first.gpu) {
        ([], Some(gpu)) => format!("GPU {gpu}"),
        ([], None) => "A GPU".into(),
        (ranks, _) => format!("The GPU of {}", name_ranks(ranks)),
    };
    let on = node.map(|node| format!(" on {node}")).unwrap_or_default();
    let xid = clues.iter().find_map(|clue| match clue.fact {
        Fact::Gpu { xid, .. } => Some(format!(" (Xid {})", xid?)),
        _ => None,
    });
    let (cause, what) = match class {
        XidClass::Nvlink => (Cause::Link, "lost an NVLink"),
        _ => (Cause::GpuFault, "had a fatal fault"),
    };
    let mut verdict = Verdict::new(cause, format!("{gpu}{on} {what}{}.", xid.unwrap_or_default()));
    (verdict.action, verdict.node, verdict.gpu) =
        (Action::Quarantine, node.map(Into::into), first.gpu.clone());
    cite(&mut verdict, clues);
    super::cite_failures(job, &mut verdict, &culprits);
    verdict.evidence.retain(|it| it.source != "advice");
    let advice = first.advice.as_deref().unwrap_or(
        "drain the node, keep the output of nvidia-bug-report.sh, then reset and test the GPU",
    );
    verdict.cite("advice", advice);
    verdict.suspect_ranks = if culprits.is_empty() { here } else { Vec::new() };
    Some(Verdict { culprit_ranks: culprits, ..verdict })
}

/// Xids that leave the GPU fit for work.
fn add_lesser_xids(among: &[&Clue], verdict: &mut Verdict) {
    if !matches!(verdict.cause, Cause::CudaError | Cause::GpuFault) {
        return;
    }
    for class in [XidClass::Restart, XidClass::Application] {
        let mut clues = of_class(among, class);
        clues.retain(|clue| is_about(clue, &verdict.culprit_ranks));
        if class == XidClass::Restart && !clues.is_empty() {
            (verdict.cause, verdict.action) = (Cause::GpuFault, Action::Restart);
        }
        verdict.gpu = verdict.gpu.take().or_else(|| clues.first()?.gpu.clone());
        cite(verdict, clues);
    }
}

/// A driver that is broken on some nodes is their fault. On all, it is the image's.
fn driver(job: &Job, known: &Verdict) -> Option<Verdict> {
    let is_relevant = |clue: &&Clue| {
        is_about(clue, &known.culprit_ranks) || (job.is_over && known.culprit_ranks.is_empty())
    };
    let clues: Vec<_> = job
        .clues
        .iter()
        .copied()
        .filter(|clue| clue.fact == Fact::Driver)
        .filter(is_relevant)
        .collect();
    clues.first()?;
    let nodes: BTreeSet<_> = clues.iter().filter_map(|clue| node_of(job, clue)).collect();
    let is_affected = |node: Option<&str>| node.is_some_and(|node| nodes.contains(node));
    let mut verdict = if nodes.len() > 1
        && job.ranks.iter().all(|rank| is_affected(rank.node.as_deref()))
    {
        Verdict::new(
            Cause::Config,
            "On every node the NVIDIA driver does not fit the job's libraries.",
        )
    } else {
        let names = nodes.iter().take(4).copied().collect::<Vec<_>>().join(", ");
        let names = if names.is_empty() { "a node" } else { &names };
        let mut verdict = Verdict::new(
            Cause::GpuFault,
            format!("The NVIDIA driver of {names} does not fit its libraries."),
        );
        let here =
            job.ranks.iter().filter(|rank| is_affected(rank.node.as_deref())).map(|rank| rank.rank);
        verdict.culprit_ranks = super::sorted(here.chain(union(clues.iter().copied())));
        verdict.node = nodes.first().filter(|_| nodes.len() == 1).map(|node| node.to_string());
        // A driver at odds with its own libraries is broken. One that is too old for an image serves
        // others well, and a running job is judged before its other nodes have shown the same.
        if !job.is_over && !clues.iter().any(|clue| clue.text.contains("mismatch")) {
            verdict.action = Action::Restart;
        }
        verdict
    };
    cite(&mut verdict, clues.iter().rev().copied());
    verdict.cite(
        "advice",
        "reload the driver or reboot after a driver update, and check that the image's \
         CUDA fits it",
    );
    Some(verdict)
}

fn host_memory(job: &Job, known: &Verdict) -> Option<Verdict> {
    let may_be_dead = job.is_over
        && matches!(known.cause, Cause::Unknown | Cause::Absent | Cause::Frozen | Cause::None);
    if known.cause != Cause::Crashed && !may_be_dead {
        return None;
    }
    let named = &known.culprit_ranks;
    let is_relevant = |clue: &&Clue| is_about(clue, named) || (job.is_over && named.is_empty());
    let clues: Vec<_> = job
        .clues
        .iter()
        .copied()
        .filter(|clue| clue.fact == Fact::HostMemory)
        .filter(is_relevant)
        .collect();
    let node = node_of(job, clues.first()?).map(Into::into);
    let mut culprit_ranks = union(clues.iter().copied());
    culprit_ranks.retain(|rank| named.is_empty() || has(named, *rank));
    let who = if culprit_ranks.is_empty() {
        "A process".into()
    } else {
        crate::cite::subject(&culprit_ranks)
    };
    let mut verdict = Verdict::new(
        Cause::OutOfMemory,
        format!("{who} ran out of the host's memory, not the GPU's."),
    );
    cite(&mut verdict, clues);
    super::cite_failures(job, &mut verdict, &culprit_ranks);
    verdict.cite("advice", "raise the memory limit, or use fewer data-loader workers");
    Some(Verdict { culprit_ranks, node, action: Action::Restart, ..verdict })
}
