//! One attempt with its ranks, pods and times worked out, and the clues that its pods' states give.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use rankwarden_protocol::{Case, Cause, Clue, Exit, Fact, Process, Rank};

use super::attempts::Attempt;
use super::clock::{MINUTE, Timestamp};
use super::nodes::PodMap;
use super::pods::{Pod, PodStatus};
use super::rank_map::{RankMap, events, only};

pub struct AttemptView<'a> {
    pub attempt: &'a Attempt<'a>,
    pub rank_map: RankMap,
    pub pod_map: PodMap<'a>,
    /// The attempt's first time.
    zero: Option<Timestamp>,
    /// Whether any of its times is on 29 February.
    has_leap_day: bool,
}

impl<'a> AttemptView<'a> {
    pub fn new(attempt: &'a Attempt) -> Self {
        let rank_map = RankMap::of(attempt);
        let starts = attempt.segments.iter().filter_map(|segment| segment.first);
        let zero = starts.reduce(Timestamp::earlier);
        let zero = zero.or(events(attempt).find_map(|(_, event)| event.at));
        let zero = zero.or(attempt.pods.iter().find_map(|(_, pod)| pod.started));
        let kernels = attempt.kernels.iter().flat_map(|log| &log.events).map(|event| event.at);
        let has_leap_day = (attempt.segments.iter().flat_map(|it| [it.first, it.last]))
            .chain(events(attempt).map(|(_, event)| event.at))
            .chain(kernels)
            .chain(attempt.pods.iter().flat_map(|(_, pod)| [pod.started, pod.at]))
            .any(|at| at.is_some_and(Timestamp::is_on_leap_day));
        Self { pod_map: PodMap::of(attempt, &rank_map), attempt, rank_map, zero, has_leap_day }
    }

    /// The time of the logs' last dated line.
    pub fn end(&self) -> Option<i64> {
        self.attempt.segments.iter().filter_map(|segment| self.time(segment.last)).max()
    }

    pub fn time(&self, at: Option<Timestamp>) -> Option<i64> {
        let since =
            if self.has_leap_day { Timestamp::since } else { Timestamp::since_in_common_year };
        Some(since(at?, self.zero?))
    }
}

/// Adds what the pods' states say. The OOM killer is left to `hardware`.
pub fn add_pods(view: &AttemptView, case: &mut Case) {
    let pods: Vec<_> = pods_of_attempt(view).collect();
    if !pods.is_empty() && pods.iter().all(|(_, pod, _)| pod.state == PodStatus::Succeeded) {
        let (source, text) = (pods[0].0.into(), "every pod succeeded".into());
        case.clues.push(Clue { source, text, fact: Fact::Succeeded, ..Clue::default() });
    }
    let ended = case.ranks.iter().filter(|it| it.failure.is_some() || it.process.exit().is_some());
    let has_ended: HashSet<_> = ended.map(|it| it.rank).collect();
    for (file, pod, ranks) in pods {
        let fact = match pod.state {
            PodStatus::Evicted => Fact::Evicted,
            PodStatus::Deleted | PodStatus::Failed(143) => Fact::Terminated,
            PodStatus::NeverStarted => Fact::NeverStarted,
            PodStatus::Failed(_) if ranks.iter().any(|rank| has_ended.contains(rank)) => continue,
            PodStatus::Failed(code) => match (only(ranks), Exit::Code(code).signal()) {
                (Some(rank), Some(signal @ (4 | 7..=9 | 11))) => {
                    if let Ok(at) = case.ranks.binary_search_by_key(rank, |it| it.rank) {
                        case.ranks[at].process =
                            Process::Exited { exit: Exit::Signal(signal), since: Duration::ZERO };
                    }
                    Fact::Failed
                }
                _ => Fact::Error { cause: Cause::Unknown },
            },
            PodStatus::Running | PodStatus::Succeeded | PodStatus::OutOfMemory => continue,
        };
        case.clues.push(pod_clue(view, file, pod, ranks.iter().copied().collect(), fact));
    }
}

/// A list shows one moment: the end of the last attempt, and perhaps that of a container before.
pub fn pods_of_attempt<'a>(
    view: &'a AttemptView,
) -> impl Iterator<Item = &'a (&'a str, &'a Pod, BTreeSet<Rank>)> {
    let end = view.end();
    view.pod_map.pods.iter().filter(move |(_, pod, _)| match (view.time(pod.at), end) {
        (Some(at), Some(end)) if pod.is_earlier || !view.attempt.is_last => {
            (0..end + 5 * MINUTE).contains(&at)
        }
        _ => view.attempt.is_last,
    })
}

pub fn pod_clue(view: &AttemptView, file: &str, pod: &Pod, ranks: Vec<Rank>, fact: Fact) -> Clue {
    Clue {
        source: file.into(),
        text: format!("pod {}: {}", pod.name, pod.why),
        fact,
        ranks,
        node: pod.node.clone(),
        at: view.time(pod.at),
        ..Clue::default()
    }
}
