//! Matches kernel events to an attempt, by node, time and PCI address.
//!
//! A kernel log also covers earlier jobs. An event counts if it happened on one of the job's nodes
//! shortly before the trouble began. Without a usable time, it counts if a rank there died in a way
//! that it would cause.

use std::collections::{BTreeMap, HashSet};

use rankwarden_protocol::{Case, Cause, Clue, Exit, Fact, RankEvidence, XidClass};

use super::clock::{MINUTE, is_zone_apart};
use super::deaths::Deaths;
use super::event::{EventKind, LoggedError};
use super::formats::watchdog::timed_out_after;
use super::kernel::{KernelEvent, KernelLog};
use super::pattern::{longest_named_in, regex, short_host};
use super::pods::PodStatus;
use super::rank_map::events;
use super::rule::Meaning;
use super::view::{AttemptView, pod_clue, pods_of_attempt};

/// An event up to this long before a job stopped can be the cause.
pub const LEAD: i64 = 5 * MINUTE;
/// A dead GPU may go unnoticed until a timeout whose length the logs do not give.
const LEAD_OF_UNKNOWN_WAIT: i64 = 35 * MINUTE;

struct Matcher<'a> {
    view: &'a AttemptView<'a>,
    deaths: &'a Deaths<'a>,
    /// The ranks of each node, by its short name.
    nodes: BTreeMap<String, Vec<&'a RankEvidence>>,
    ranks: &'a [RankEvidence],
    /// From when the job stalled to its first error, if it had one.
    trouble: Option<(i64, i64)>,
    /// Whether the job may have stood still for longer than that shows.
    is_wait_unknown: bool,
    end: Option<i64>,
}

pub fn tie(view: &AttemptView, deaths: &Deaths, case: &mut Case) {
    let mut nodes: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for rank in &case.ranks {
        if let Some(node) = &rank.node {
            nodes.entry(short_host(node)).or_default().push(rank);
        }
    }
    for node in view.pod_map.pods.iter().filter_map(|(_, pod, _)| pod.node.as_ref()) {
        nodes.entry(short_host(node)).or_default();
    }
    let is_trouble =
        |clue: &&Clue| matches!(clue.fact, Fact::Failed | Fact::Error { .. } | Fact::Victim { .. });
    let first = case.clues.iter().filter(is_trouble).filter_map(|clue| clue.at).min();
    let waits = events(view.attempt).filter_map(|(_, event)| match event.kind {
        EventKind::TimedOut(ref work) => Some(work.waited),
        EventKind::Error(ref error) if error.means() == Meaning::Timeout && !error.outlived => {
            timed_out_after(&event.text)
        }
        _ => None,
    });
    let waited = waits.max().unwrap_or(0);
    // Only a rank's own error shows that the job ran until then.
    let ran_until_first = deaths.ranks.values().any(|death| {
        first.is_some()
            && view.time(death.at) == first
            && death.failure.as_ref().is_some_and(|failure| failure.symptom.is_none())
    });
    let is_wait_unknown = waited == 0 && !ran_until_first;
    let pod_times = view.pod_map.pods.iter().filter_map(|(_, pod, _)| view.time(pod.at));
    let end = view.end().or(pod_times.max());
    let trouble = first.map(|first| (first - waited, first));
    let matcher =
        Matcher { view, deaths, nodes, ranks: &case.ranks, trouble, is_wait_unknown, end };

    let mut clues: Vec<Clue> = Vec::new();
    for log in &view.attempt.kernels {
        matcher.read(log, &mut clues);
    }
    matcher.add_kills(&mut clues);
    // NCCL's own lines about ports are matched by time alone.
    case.clues.retain(|it| {
        !matches!(it.fact, Fact::PortDown { .. })
            || it.at.is_some_and(|at| matcher.is_timely(at, &it.fact))
    });
    case.clues.append(&mut clues);
}

impl Matcher<'_> {
    fn read(&self, log: &KernelLog, clues: &mut Vec<Clue>) {
        let named = longest_named_in(&log.file, self.nodes.keys());
        let latest = log.events.iter().rev().find_map(|event| event.uptime);
        let (mut seen, mut with_port) = (HashSet::new(), HashSet::new());
        for event in &log.events {
            if event.uptime.zip(latest).is_some_and(|(at, latest)| latest - at > 600.0) {
                continue;
            }
            let node = event.node.as_ref().or(named);
            let Some(mut clue) = self.tie(event, node, &log.file) else { continue };
            if let Fact::PortDown { times } = &mut clue.fact {
                let alike =
                    log.events.iter().filter(|it| it.fact == event.fact && it.node == event.node);
                let is_during = |it: &&KernelEvent| self.view.time(it.at).is_none_or(|at| at >= 0);
                if with_port.insert(clue.node.clone()) {
                    *times = alike.filter(is_during).count().max(1) as u32;
                    clues.push(clue);
                }
            } else if seen.insert((&event.fact, node, &event.bus, clue.ranks.clone())) {
                clues.push(clue);
            }
        }
    }

    fn tie(&self, event: &KernelEvent, node: Option<&String>, file: &str) -> Option<Clue> {
        let is_alone = self.ranks.is_empty() && self.nodes.is_empty();
        let (here, is_placed) = match node.and_then(|node| self.nodes.get(node)) {
            Some(ranks) => (ranks.clone(), true),
            None if is_alone => (Vec::new(), true),
            // Without a pod list, the ranks' hosts are pods and not nodes.
            None => {
                let is_anonymous = node.is_none() && !regex!(r"\d[^/]*$").is_match(file);
                if !is_anonymous && self.knows_nodes() {
                    return None;
                }
                (self.ranks.iter().collect(), is_anonymous && self.nodes.len() < 2)
            }
        };
        let location = |rank: &RankEvidence| self.view.rank_map.locations.get(&rank.rank);
        let bus = |rank: &RankEvidence| location(rank).and_then(|location| location.bus.as_ref());
        let select = |keep: &dyn Fn(&RankEvidence) -> bool| {
            here.iter().copied().filter(|it| keep(it)).collect::<Vec<_>>()
        };
        let gpu = event.bus.as_ref().filter(|_| matches!(event.fact, Fact::Gpu { .. }));
        let on_gpu = select(&|rank| gpu.is_some() && bus(rank) == gpu);
        let pid = |rank: &RankEvidence| location(rank)?.pid;
        let by_pid = select(&|rank| event.pid.is_some() && pid(rank) == event.pid);
        let could_be =
            |rank: &RankEvidence| gpu.is_none() || bus(rank).is_none() || bus(rank) == gpu;
        if !here.is_empty() && !here.iter().any(|rank| could_be(rank)) {
            return None;
        }
        let affected = select(&|rank| is_explained(rank, &event.fact) && could_be(rank));
        let death = |rank: &&RankEvidence| self.view.time(self.deaths.ranks.get(&rank.rank)?.at);
        let at = self.view.time(event.at);
        let is_timely = match at {
            Some(at) if self.is_timely(at, &event.fact) => is_placed || !affected.is_empty(),
            // A log holds such events of any age, so only its time can tie one to a failure.
            _ if can_recover(&event.fact) => is_alone && at.is_none(),
            Some(at) => affected.iter().filter_map(death).any(|died| is_zone_apart(died - at)),
            None => is_alone || !affected.is_empty(),
        };
        let ranks = match event.fact {
            Fact::Gpu { .. } if is_placed && !on_gpu.is_empty() => on_gpu,
            Fact::HostMemory if is_placed && !by_pid.is_empty() && affected.is_empty() => by_pid,
            Fact::Gpu { .. } if !by_pid.is_empty() && is_placed => by_pid,
            Fact::Gpu { .. } => affected,
            Fact::HostMemory | Fact::Driver { .. } if affected.is_empty() && !is_alone => {
                return None;
            }
            Fact::HostMemory => affected,
            _ if is_placed => here.clone(),
            Fact::Driver { .. } => affected,
            _ => return None,
        };
        let ranks_node =
            ranks.first().or(here.first().filter(|_| is_placed)).and_then(|rank| rank.node.clone());
        is_timely.then(|| Clue {
            source: format!("{file}:{}", event.line),
            text: event.text.clone(),
            fact: event.fact.clone(),
            ranks: ranks.iter().map(|rank| rank.rank).collect(),
            node: ranks_node.or(node.cloned()),
            gpu: gpu.cloned(),
            at: at.filter(|at| self.is_timely(*at, &event.fact)),
            advice: event.advice.clone(),
            ..Clue::default()
        })
    }

    /// Whether the job's node names are real ones, as in kernel logs, and not pod names.
    fn knows_nodes(&self) -> bool {
        let is_pod = |name: &String| regex!(r"-(?:worker|master)-\d+").is_match(name);
        !self.nodes.is_empty() && !self.nodes.keys().any(is_pod)
    }

    fn is_timely(&self, at: i64, fact: &Fact) -> bool {
        let is_dead_gpu = matches!(fact, Fact::Gpu { class: XidClass::NodeFault, .. });
        let lead = if is_dead_gpu && self.is_wait_unknown { LEAD_OF_UNKNOWN_WAIT } else { LEAD };
        // `dmesg -T` drifts, and a log that opens with its first error began some time after its job.
        let (from, to) = match (self.trouble, self.end) {
            (Some((from, to)), _) => ((from - lead).max(from.min(0) - MINUTE), to + MINUTE),
            (None, Some(end)) => ((end - lead).max(-MINUTE), end + 5 * MINUTE),
            (None, None) => return true,
        };
        (from..=to).contains(&at)
    }

    /// The OOM killer, as Kubernetes and Slurm report it.
    fn add_kills(&self, clues: &mut Vec<Clue>) {
        let killed = self.ranks.iter().filter(|it| is_explained(it, &Fact::HostMemory));
        let killed: Vec<_> = killed.map(|rank| rank.rank).collect();
        let pods = pods_of_attempt(self.view);
        for (file, pod, ranks) in pods.filter(|it| it.1.state == PodStatus::OutOfMemory) {
            let mut ranks = Vec::from_iter(ranks.iter().copied());
            if ranks.iter().any(|rank| killed.binary_search(rank).is_ok()) {
                ranks.retain(|rank| killed.binary_search(rank).is_ok());
            }
            clues.push(pod_clue(self.view, file, pod, ranks, Fact::HostMemory));
        }
        let reports = events(self.view.attempt).filter(|(_, event)| {
            matches!(event.kind, EventKind::Tasks { out_of_memory: true, .. })
                || event.error().is_some_and(LoggedError::is_oom_kill)
        });
        clues.extend(reports.take(8).map(|(id, event)| Clue {
            source: format!("{}:{}", self.view.attempt.segments[id.0].file, event.line),
            text: event.text.clone(),
            fact: Fact::HostMemory,
            ranks: killed.clone(),
            node: event.who.host.clone(),
            ..Clue::default()
        }));
    }
}

/// Ports come back, and NVLinks recover, under jobs that train on.
fn can_recover(fact: &Fact) -> bool {
    matches!(fact, Fact::PortDown { .. } | Fact::Gpu { class: XidClass::Nvlink, .. })
}

/// Whether a rank ended in the way that such an event would end it.
fn is_explained(rank: &RankEvidence, fact: &Fact) -> bool {
    use Cause::{CudaError, GpuFault, GpuStuck, Link};
    use XidClass::{NodeFault, Nvlink};
    let failure = rank.failure.as_ref();
    let says = |words: &str| failure.is_some_and(|failure| failure.message.contains(words));
    let own = failure.filter(|failure| failure.symptom.is_none());
    let cause = own.and_then(|failure| failure.cause);
    match fact {
        Fact::HostMemory => {
            (failure.is_none() && rank.process.exit().and_then(Exit::signal) == Some(9))
                || says("killed by signal: Killed")
                || says("exited unexpectedly")
        }
        Fact::Gpu { class: NodeFault | Nvlink, .. } if says("device-side assert") => false,
        Fact::Gpu { .. } => matches!(cause, Some(CudaError | GpuFault | Link | GpuStuck)),
        Fact::Driver { .. } => {
            cause == Some(GpuFault)
                || (own.is_some() && (says("NVML") || says("driver") || says("GPUs")))
        }
        _ => failure.is_some_and(|failure| failure.cause == Some(Link)),
    }
}
