//! Turns an attempt's events into the ranks' evidence and into clues.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use rankwarden_protocol::{Case, Cause, Clue, Fact, Process, Rank, RankEvidence, TimedOut};

use super::attempts::Attempt;
use super::clock::Timestamp;
use super::deaths::{Deaths, StreamEvent, is_about_node};
use super::event::{EventKind, Severity};
use super::formats::{slurm, watchdog};
use super::pattern::{capture, count, regex, short_host};
use super::rank_map::{RankMap, events, only};
use super::rule::{Meaning, Rule, driver_fact};
use super::view::{AttemptView, add_pods};

/// Errors of nobody in particular that are kept.
const MAX_UNATTRIBUTED: usize = 256;

pub fn build(attempt: &Attempt) -> Case {
    let view = AttemptView::new(attempt);
    let deaths = Deaths::of(attempt, &view.rank_map);
    let mut ranks: BTreeMap<Rank, RankEvidence> = BTreeMap::new();
    let mut clues = Vec::new();
    for (rank, death) in &deaths.ranks {
        let process = death.exit.map(|(exit, _)| Process::Exited { exit, since: Duration::ZERO });
        let (process, failure) = (process.unwrap_or_default(), death.failure.clone());
        ranks.insert(
            *rank,
            RankEvidence { rank: *rank, process, failure, ..RankEvidence::default() },
        );
        let Some(placed) = death.error.or(death.exit.map(|(_, placed)| placed)) else { continue };
        let at = view.time(death.at).map(|at| at - watchdog::stuck_for(&placed.1.text));
        clues.push(Clue { at, ..view.clue(placed, Fact::Failed, vec![*rank]) });
        clues.extend(
            view.error(placed, vec![*rank])
                .filter(|it| !matches!(it.fact, Fact::Victim { .. }))
                .map(|it| Clue { at, ..it }),
        );
    }
    clues.extend(view.unattributed(&deaths));
    let rank_of = |(id, event): StreamEvent| {
        view.rank_map.rank(id, event).or(view.rank_map.likely_rank(id, event))
    };
    clues.extend(view.statements(rank_of));

    for (fact, ranks) in [
        (Fact::HasOutput, with_output(&view.rank_map)),
        (Fact::EndedByLauncher, deaths.terminated.clone()),
    ] {
        clues.extend((!ranks.is_empty()).then(|| Clue {
            fact,
            ranks: ranks.into_iter().collect(),
            ..Clue::default()
        }));
    }
    for rank in view.rank_map.locations.keys().chain(view.pod_map.nodes.keys()) {
        ranks
            .entry(*rank)
            .or_insert_with(|| RankEvidence { rank: *rank, ..RankEvidence::default() });
    }
    ranks.values_mut().for_each(|rank| rank.node = view.pod_map.nodes.get(&rank.rank).cloned());
    let world_size =
        view.rank_map.world_size.max(ranks.last_key_value().map_or(0, |(rank, _)| rank + 1));
    let mut case =
        Case { world_size, ranks: ranks.into_values().collect(), clues, ..Case::default() };
    add_pods(&view, &mut case);
    super::hardware::tie(&view, &deaths, &mut case);
    case
}

/// The ranks whose output is in the files.
fn with_output(rank_map: &RankMap) -> BTreeSet<Rank> {
    let mut ranks = BTreeSet::new();
    for stream in rank_map.streams.values().filter(|stream| stream.has_output) {
        ranks.extend(stream.ranks.iter().copied());
        // A launcher's file holds its ranks' output too, unless they have files of their own.
        if stream.has_launcher
            && !rank_map.has_sole_writers
            && let Some((base, size)) = only(&stream.bases).zip(rank_map.per_host)
        {
            ranks.extend(*base..base + size);
        }
    }
    ranks
}

/// The clues in lines that are all known to be of one live rank.
pub fn of_one_rank(attempt: &Attempt, rank: Rank) -> Vec<Clue> {
    let view = AttemptView::new(attempt);
    let mut seen = HashSet::new();
    // A rank's failure shows a communication error by itself, unless a trap has hidden that.
    let adds_to_failure = |rule: &Arc<Rule>| {
        rule.traps || rule.means.cause().is_some() || rule.means.symptom().is_none()
    };
    let errors = events(attempt).filter(|(_, event)| {
        event.error().is_some_and(|it| {
            !it.outlived
                && !is_about_node(it)
                && it.severity > Severity::Mention
                && it.rule.as_ref().is_some_and(adds_to_failure)
                && seen.insert(it.means())
        })
    });
    let errors = errors.filter_map(|placed| view.error(placed, vec![rank]));
    let mut clues: Vec<_> = errors.chain(view.statements(|_| Some(rank))).collect();
    // The launcher knows better of signals, and the tail of one rank knows nothing of the others.
    clues.retain(|clue| !matches!(clue.fact, Fact::Terminated | Fact::Evicted));
    clues
        .into_iter()
        .map(|clue| Clue { ranks: vec![rank], peers: Vec::new(), node: None, gpu: None, ..clue })
        .collect()
}

impl AttemptView<'_> {
    fn clue(&self, (id, event): StreamEvent, fact: Fact, ranks: Vec<Rank>) -> Clue {
        let rule = event.error().and_then(|error| error.rule.as_ref());
        let by_host = || Some(self.pod_map.node_of_host(event.who.host.as_ref()?));
        Clue {
            source: format!("{}:{}", self.attempt.segments[id.0].file, event.line),
            text: event.text.clone(),
            fact,
            node: ranks
                .first()
                .and_then(|rank| self.pod_map.nodes.get(rank).cloned())
                .or_else(by_host),
            gpu: ranks
                .first()
                .and_then(|rank| self.rank_map.locations.get(rank)?.bus.clone())
                .filter(|_| ranks.len() == 1),
            at: self.time(event.at),
            advice: rule.and_then(|rule| rule.advice.clone()),
            ranks,
            ..Clue::default()
        }
    }

    /// The serious errors of nobody in particular.
    fn unattributed(&self, deaths: &Deaths) -> Vec<Clue> {
        let is_serious = |(_, event): &&StreamEvent| {
            event.error().is_none_or(|it| it.severity > Severity::Mention)
        };
        let clue = |placed: &StreamEvent| {
            let crash = || self.clue(*placed, Fact::Error { cause: Cause::Crashed }, Vec::new());
            self.error(*placed, Vec::new()).unwrap_or_else(crash)
        };
        deaths.unattributed.iter().filter(is_serious).take(MAX_UNATTRIBUTED).map(clue).collect()
    }

    /// What the rules make of an error, if they know it.
    fn error(&self, placed: StreamEvent, ranks: Vec<Rank>) -> Option<Clue> {
        let (text, means) = (&placed.1.text, placed.1.error()?.rule.as_ref()?.means);
        let joined = count(regex!(r"(\d+)/\d+ clients joined|worker_count=(\d+)"), text);
        let expected = count(regex!(r"/(\d+) clients joined|world_size=(\d+), worker_count"), text);
        let fact = match (means, joined.zip(expected)) {
            (Meaning::Rendezvous, Some((joined, expected))) => Fact::Joined { joined, expected },
            (Meaning::Crashed, _) => Fact::Error { cause: Cause::Crashed },
            (Meaning::Driver, _) => driver_fact(text),
            (Meaning::HostMemory, _) => Fact::HostMemory,
            _ => match means.cause() {
                Some(cause) => Fact::Error { cause },
                None => Fact::Victim { symptom: means.symptom()? },
            },
        };
        let peer = capture(regex!(r"(?:peer|onnect to) ([\w.:-]+)<"), text)
            .filter(|_| means == Meaning::Link);
        let peers = peer.map(|peer| self.pod_map.ranks_at(&short_host(peer), &self.rank_map));
        Some(Clue { peers: peers.unwrap_or_default(), ..self.clue(placed, fact, ranks) })
    }

    /// What watchdogs, launchers and schedulers say.
    fn statements(&self, rank_of: impl Fn(StreamEvent) -> Option<Rank>) -> Vec<Clue> {
        // The line that describes a collective does not name its group, but the next one does.
        let mut groups = HashMap::new();
        for placed in events(self.attempt) {
            if let EventKind::Progress { group, failed: Some(seq), .. }
            | EventKind::TimedOut { work: TimedOut { group: Some(group), seq, .. }, .. } =
                &placed.1.kind
            {
                groups.entry((rank_of(placed), placed.1.who.member, *seq)).or_insert(group);
            }
        }
        let mut seen = HashSet::new();
        let mut clues = Vec::new();
        for placed @ (id, event) in events(self.attempt) {
            let rank = rank_of(placed);
            let mut ranks: Vec<_> = rank.into_iter().collect();
            let fact = match &event.kind {
                EventKind::TimedOut { work, .. }
                    if rank.is_some() && seen.insert((rank, work.seq, &work.op, work.elements)) =>
                {
                    let group = groups.get(&(rank, work.member, work.seq)).map(|it| it.to_string());
                    Fact::TimedOut(TimedOut { group, ..work.clone() })
                }
                EventKind::Progress { group, failed: None, enqueued, completed }
                    if rank.is_some() =>
                {
                    Fact::Progress {
                        group: group.clone(),
                        enqueued: *enqueued,
                        completed: *completed,
                    }
                }
                EventKind::Error(error) => match error.means() {
                    Meaning::Port if !error.outlived => Fact::PortDown { times: 1 },
                    means @ (Meaning::Evicted | Meaning::Terminated) => {
                        // Slurm speaks of the whole job, and a launcher of its own ranks.
                        let stream = &self.rank_map.streams[&id];
                        let cancelled_at = slurm::cancelled_at(&event.text);
                        ranks = if cancelled_at.is_some() {
                            Vec::new()
                        } else {
                            self.pod_map.of_launcher(id, stream, self.attempt, &self.rank_map)
                        };
                        let at = cancelled_at.and_then(Timestamp::opening);
                        let fact = if means == Meaning::Evicted {
                            Fact::Evicted
                        } else {
                            Fact::Terminated
                        };
                        clues.push(Clue {
                            at: self.time(event.at.or(at)),
                            ..self.clue(placed, fact, ranks)
                        });
                        continue;
                    }
                    _ => continue,
                },
                _ => continue,
            };
            clues.push(self.clue(placed, fact, ranks));
        }
        clues
    }
}
