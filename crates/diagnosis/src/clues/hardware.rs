//! What a node reports: Xids, the driver and the OOM killer.

use std::collections::BTreeSet;

use rankwarden_protocol::{Action, Cause, Clue, Fact, Verdict, XidClass, name_ranks, sorted_ranks};

use super::{cite, earliest, has, is_about, is_trouble, node_of, on_node, union};
use crate::cite::subject;
use crate::job::{Job, ranks_of};

/// An Xid this many milliseconds after another rank's failure is a consequence of it.
const AFTERMATH: i64 = 10_000;

/// An Xid after which the GPU needs a reset or a repair.
pub fn fatal_gpu(job: &Job, known: &Verdict) -> Option<Verdict> {
    blame_gpu(job, known, xids(job, known, XidClass::NodeFault), Cause::GpuFault)
}

/// A link can log an error and recover, so it explains only what a broken one would cause.
pub fn nvlink(job: &Job, known: &Verdict) -> Option<Verdict> {
    use Cause::{CudaError, GpuFault, GpuStuck, Link, Unknown};
    let fits = matches!(known.cause, CudaError | GpuFault | GpuStuck | Link | Unknown);
    if !fits && !job.ranks.is_empty() {
        return None;
    }
    // Both ends of a link report errors. Prefer the rank that failed first.
    culprits_nvlink(job, known)
        .or_else(|| blame_gpu(job, known, xids(job, known, XidClass::Nvlink), Link))
}

/// An NVLink error on the GPU of a rank that is already named.
pub fn culprits_nvlink(job: &Job, known: &Verdict) -> Option<Verdict> {
    let mut clues = of_class(job, XidClass::Nvlink);
    clues.retain(|clue| is_about(clue, &known.culprit_ranks));
    blame_gpu(job, known, clues, Cause::Link)
}

fn of_class<'a>(job: &Job<'a>, wanted: XidClass) -> Vec<&'a Clue> {
    job.clues_with(|fact| matches!(fact, Fact::Gpu { class, .. } if *class == wanted))
}

/// The Xids of a class, except for those that only followed another rank's failure.
fn xids<'a>(job: &Job<'a>, known: &Verdict, class: XidClass) -> Vec<&'a Clue> {
    let mut clues = of_class(job, class);
    let troubles = job.clues.iter().filter(|it| is_trouble(it) || it.fact == Fact::Evicted);
    let began = troubles.filter_map(|it| it.at).min();
    let is_aftermath =
        |clue: &Clue| clue.at.zip(began).is_some_and(|(at, began)| at > began + AFTERMATH);
    clues.retain(|clue| {
        is_about(clue, &known.culprit_ranks) || known.cause == Cause::Unknown || !is_aftermath(clue)
    });
    clues
}

fn blame_gpu(job: &Job, known: &Verdict, mut clues: Vec<&Clue>, cause: Cause) -> Option<Verdict> {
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
    let what = if cause == Cause::Link { "lost an NVLink" } else { "had a fatal fault" };
    let mut verdict = Verdict::new(cause, format!("{gpu}{on} {what}{}.", xid.unwrap_or_default()));
    (verdict.action, verdict.node, verdict.gpu) =
        (Action::Quarantine, node.map(Into::into), first.gpu.clone());
    cite(&mut verdict, clues);
    super::cite_failures(job, &mut verdict, &culprits);
    let advice = first.advice.as_deref().unwrap_or(
        "drain the node, keep the output of nvidia-bug-report.sh, then reset and test the GPU",
    );
    verdict.replace_advice(advice);
    verdict.suspect_ranks = if culprits.is_empty() { here } else { Vec::new() };
    Some(Verdict { culprit_ranks: culprits, ..verdict })
}

/// Xids that leave the GPU fit for work.
pub fn lesser_xids(job: &Job, known: &Verdict) -> Option<Verdict> {
    if !matches!(known.cause, Cause::CudaError | Cause::GpuFault) {
        return None;
    }
    let mut verdict = known.clone();
    for class in [XidClass::Restart, XidClass::Application] {
        let mut clues = of_class(job, class);
        clues.retain(|clue| is_about(clue, &verdict.culprit_ranks));
        if class == XidClass::Restart && !clues.is_empty() {
            (verdict.cause, verdict.action) = (Cause::GpuFault, Action::Restart);
        }
        verdict.gpu = verdict.gpu.take().or_else(|| clues.first()?.gpu.clone());
        cite(&mut verdict, clues);
    }
    (verdict != *known).then_some(verdict)
}

/// The clues about the culprits, or all of them if there is no culprit.
fn relevant<'a>(job: &Job<'a>, known: &Verdict, wanted: fn(&Fact) -> bool) -> Vec<&'a Clue> {
    let mut clues = job.clues_with(wanted);
    clues.retain(|clue| known.culprit_ranks.is_empty() || is_about(clue, &known.culprit_ranks));
    clues
}

/// The same as [`driver`], but it quarantines only a broken driver. One that is too old for an image
/// serves other jobs well, and a running job is judged before its other nodes have shown the same.
pub fn driver_or_retry(job: &Job, known: &Verdict) -> Option<Verdict> {
    let mut verdict = driver(job, known)?;
    let broken = relevant(job, known, |fact| *fact == Fact::Driver { is_broken: true });
    if verdict.action == Action::Quarantine && broken.is_empty() {
        verdict.action = Action::Restart;
    }
    Some(verdict)
}

/// An incompatible driver on some nodes is a node fault. On all nodes, the image is wrong.
pub fn driver(job: &Job, known: &Verdict) -> Option<Verdict> {
    let clues = relevant(job, known, |fact| matches!(fact, Fact::Driver { .. }));
    clues.first()?;
    let nodes: BTreeSet<_> = clues.iter().filter_map(|clue| node_of(job, clue)).collect();
    let affected =
        job.ranks.iter().filter(|it| it.node.as_deref().is_some_and(|it| nodes.contains(it)));
    let affected = ranks_of(affected.copied());
    let mut verdict = if nodes.len() > 1 && affected.len() == job.ranks.len() {
        Verdict::new(
            Cause::Config,
            "No node's NVIDIA driver is compatible with the job's libraries.",
        )
    } else {
        let names = nodes.iter().take(4).copied().collect::<Vec<_>>().join(", ");
        let names = if names.is_empty() { "a node" } else { &names };
        let summary = format!("The NVIDIA driver of {names} is incompatible with its libraries.");
        let culprit_ranks = sorted_ranks(affected.into_iter().chain(union(clues.iter().copied())));
        let node = nodes.first().filter(|_| nodes.len() == 1).map(|node| node.to_string());
        Verdict { culprit_ranks, node, ..Verdict::new(Cause::GpuFault, summary) }
    };
    cite(&mut verdict, clues.iter().rev().copied());
    verdict.advise(
        "reload the driver or reboot after a driver update, and check that the image's \
         CUDA fits it",
    );
    Some(verdict)
}

/// The OOM killer, or a failed allocation on the host.
pub fn host_memory(job: &Job, known: &Verdict) -> Option<Verdict> {
    let named = &known.culprit_ranks;
    let clues = relevant(job, known, |fact| *fact == Fact::HostMemory);
    let node = node_of(job, clues.first()?).map(Into::into);
    let mut culprit_ranks = union(clues.iter().copied());
    culprit_ranks.retain(|rank| named.is_empty() || has(named, *rank));
    let who = if culprit_ranks.is_empty() { "A process".into() } else { subject(&culprit_ranks) };
    let summary = format!("{who} ran out of the host's memory, not the GPU's.");
    let mut verdict = Verdict::new(Cause::OutOfMemory, summary);
    cite(&mut verdict, clues);
    super::cite_failures(job, &mut verdict, &culprit_ranks);
    verdict.advise("raise the memory limit, or use fewer data-loader workers");
    Some(Verdict { culprit_ranks, node, action: Action::Restart, ..verdict })
}
