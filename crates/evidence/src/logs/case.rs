//! Turns an attempt's events into the ranks' evidence and into clues.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use std::time::Duration;

use rankwarden_protocol::{
    Case, Cause, Clue, Fact, LogLine, Process, Rank, RankEvidence, TimedOut, sorted_ranks,
};

use super::attempts::Attempt;
use super::clock::Timestamp;
use super::deaths::{Deaths, StreamEvent, is_about_node};
use super::event::{EventKind, Severity};
use super::failure;
use super::formats::{slurm, watchdog};
use super::pattern::{capture, count, regex, short_host};
use super::rank_map::{RankMap, events, is_in_subgroup};
use super::rule::{Meaning, Rule, driver_fact};
use super::view::{AttemptView, add_pods};
use super::{outcome, silence};

/// How many errors without a known rank are kept.
const MAX_UNATTRIBUTED: usize = 256;

pub fn build(attempt: &Attempt) -> Case {
    let view = AttemptView::new(attempt);
    let deaths = Deaths::of(attempt, &view.rank_map);
    let mut ranks: BTreeMap<Rank, RankEvidence> = BTreeMap::new();
    let mut clues = Vec::new();
    for (&rank, death) in &deaths.ranks {
        let evidence = ranks.entry(rank).or_default();
        evidence.failure = death.failure.clone();
        if let Some((exit, _)) = death.exit {
            evidence.process = Process::Exited { exit, since: Duration::ZERO };
        }
        let Some(placed) = death.error.or(death.exit.map(|(_, placed)| placed)) else { continue };
        let at = view.time(death.at).map(|at| at - watchdog::stuck_for(&placed.1.text));
        clues.push(Clue { at, ..view.clue(placed, Fact::Failed, vec![rank]) });
        let error = view.error(placed, vec![rank]).map(|it| Clue { at, ..it });
        clues.extend(error.filter(|it| !matches!(it.fact, Fact::Victim { .. })));
    }
    clues.extend(view.unattributed(&deaths));
    let rank_of = |(id, event): StreamEvent| {
        view.rank_map.rank(id, event).or(view.rank_map.likely_rank(id, event))
    };
    clues.extend(view.statements(rank_of));
    clues.extend(view.awaited());
    clues.extend(outcome::clues(attempt, view.rank_map.world_size));
    silence::add_to(&mut clues, attempt);

    let output = with_output(&view.rank_map);
    for (fact, ranks) in [(Fact::HasOutput, &output), (Fact::EndedByLauncher, &deaths.terminated)] {
        if !ranks.is_empty() {
            clues.push(Clue { fact, ranks: ranks.iter().copied().collect(), ..Clue::default() });
        }
    }
    for rank in view.rank_map.locations.keys().chain(view.pod_map.nodes.keys()) {
        ranks.entry(*rank).or_default();
    }
    for (rank, evidence) in &mut ranks {
        (evidence.rank, evidence.node) = (*rank, view.pod_map.nodes.get(rank).cloned());
    }
    let world_size =
        view.rank_map.world_size.max(ranks.last_key_value().map_or(0, |(rank, _)| rank + 1));
    let mut case = Case {
        world_size,
        is_size_known: view.rank_map.is_size_known || !view.pod_map.pods.is_empty(),
        has_stepped: attempt.all_segments().any(|segment| segment.activity.work.is_some()),
        ranks: ranks.into_values().collect(),
        clues,
        ..Case::default()
    };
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
        if stream.has_launcher && !rank_map.has_sole_writers {
            ranks.extend(rank_map.launched(stream).unwrap_or_default());
        }
    }
    ranks
}

/// The clues in lines that are all known to be of one live rank.
pub fn of_one_rank(attempt: &Attempt, rank: Rank) -> Vec<Clue> {
    let view = AttemptView::new(attempt);
    let mut seen = HashSet::new();
    // The rank's `Failure` already shows a communication error, unless a trap hides it.
    let adds_to_failure =
        |rule: &Rule| rule.traps || rule.means.cause().is_some() || rule.means.symptom().is_none();
    let mut clues = Vec::new();
    for placed @ (_, event) in events(attempt) {
        let Some(error) = event.error().filter(|it| !it.outlived && !is_about_node(it)) else {
            continue;
        };
        let is_known = error.rule.as_deref().is_some_and(adds_to_failure);
        if is_known && error.severity > Severity::Mention && seen.insert(error.means()) {
            clues.extend(view.error(placed, vec![rank]));
        }
    }
    clues.extend(view.statements(|_| Some(rank)));
    // The launcher reports signals more reliably than the output does.
    clues.retain(|clue| !matches!(clue.fact, Fact::Terminated | Fact::Evicted));
    clues
}

impl AttemptView<'_> {
    fn clue(&self, (id, event): StreamEvent, fact: Fact, ranks: Vec<Rank>) -> Clue {
        let rule = event.error().and_then(|error| error.rule.as_ref());
        let by_rank = ranks.first().and_then(|rank| self.pod_map.nodes.get(rank).cloned());
        let by_host = || Some(self.pod_map.node_of_host(event.who.host.as_ref()?));
        let only_rank = ranks.first().filter(|_| ranks.len() == 1);
        Clue {
            source: format!("{}:{}", self.attempt.segments[id.0].file, event.line),
            text: event.text.clone(),
            fact,
            node: by_rank.or_else(by_host),
            gpu: only_rank.and_then(|rank| self.rank_map.locations.get(rank)?.bus.clone()),
            at: self.time(event.at),
            line: Some(LogLine { log: id.0, number: event.line }),
            advice: rule.map_or(&event.advice, |rule| &rule.advice).clone(),
            ranks,
            ..Clue::default()
        }
    }

    /// The serious errors without a known rank.
    fn unattributed(&self, deaths: &Deaths) -> Vec<Clue> {
        let is_serious = |(_, event): &&StreamEvent| {
            event.error().is_none_or(|it| it.severity > Severity::Mention)
        };
        let clue = |&placed @ (_, event): &StreamEvent| {
            let fact = match event.error() {
                Some(error) if error.means() != Meaning::Wrapper => {
                    Fact::Error { cause: Cause::Crashed }
                }
                _ => match event.kind {
                    EventKind::Exit(exit) | EventKind::Tasks { exit, .. } => {
                        Fact::Ended { exit: Some(exit) }
                    }
                    _ => Fact::Ended { exit: None },
                },
            };
            let clue = self.error(placed, Vec::new());
            let clue = clue.unwrap_or_else(|| self.clue(placed, fact, Vec::new()));
            let failure = event.error().map(|error| {
                failure::of_meaning(error.means(), String::new(), &event.text, error.frames.clone())
            });
            let is_uncaught = event.error().is_some_and(|error| error.is_uncaught);
            Clue { failure: failure.map(Box::new), is_uncaught, ..clue }
        };
        let mut serious: Vec<_> = deaths.unattributed.iter().filter(is_serious).collect();
        serious.sort_by_key(|(id, event)| (event.error().is_none(), id.0, event.line));
        serious.into_iter().take(MAX_UNATTRIBUTED).map(clue).collect()
    }

    /// The ranks that others say they wait for.
    fn awaited(&self) -> Vec<Clue> {
        let all = events(self.attempt);
        // A rank's number in a group is its global one, as far as all lines that give both agree.
        let differs = |(id, event): StreamEvent| {
            let is_wait = matches!(event.kind, EventKind::Late { .. } | EventKind::TimedOut(_));
            let both = event.who.member.zip(self.rank_map.rank(id, event));
            is_wait && (is_in_subgroup(event) || both.is_some_and(|(member, rank)| member != rank))
        };
        let has_subgroups = all.clone().any(differs);
        let mut seen = HashSet::new();
        let clue = |placed @ (_, event): StreamEvent| match &event.kind {
            EventKind::Late { ranks, in_group } if !(*in_group && has_subgroups) => {
                let ranks = sorted_ranks(ranks.iter().copied());
                seen.insert(ranks.clone()).then(|| self.clue(placed, Fact::Awaited, ranks))
            }
            _ => None,
        };
        all.filter_map(clue).take(MAX_UNATTRIBUTED).collect()
    }

    /// The clue for an error, if a rule matches it.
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
            | EventKind::TimedOut(TimedOut { group: Some(group), seq, .. }) = &placed.1.kind
            {
                groups.entry((rank_of(placed), placed.1.who.member, *seq)).or_insert(group);
            }
        }
        let has_death = events(self.attempt).any(|(_, event)| event.is_death());
        let has_finished = self.attempt.all_segments().any(|it| it.activity.finish.is_some());
        let (mut seen, mut is_terminated) = (HashSet::new(), false);
        let mut clues = Vec::new();
        for placed @ (id, event) in events(self.attempt) {
            let rank = rank_of(placed);
            let (mut ranks, mut at) = (Vec::from_iter(rank), event.at);
            let fact = match &event.kind {
                EventKind::TimedOut(work)
                    if rank.is_some() && seen.insert((rank, work.seq, &work.op, work.elements)) =>
                {
                    let group = groups.get(&(rank, work.member, work.seq)).map(|it| it.to_string());
                    Fact::TimedOut(TimedOut { group, ..work.clone() })
                }
                &EventKind::Progress { ref group, failed: None, enqueued, completed }
                    if rank.is_some() =>
                {
                    Fact::Progress { group: group.clone(), enqueued, completed }
                }
                &EventKind::Parameters(count) => {
                    ranks = Vec::from_iter(
                        event.who.member.filter(|it| rank.is_none_or(|rank| rank == *it)),
                    );
                    Fact::Parameters { count }
                }
                EventKind::Error(error) if error.means() == Meaning::Port && !error.outlived => {
                    Fact::PortDown { times: 1 }
                }
                EventKind::Cleanup if !has_death && !is_terminated => {
                    (ranks, is_terminated) = (Vec::new(), true);
                    Fact::Terminated
                }
                EventKind::Error(_) if has_finished && slurm::only_ends_a_step(&event.text) => {
                    continue;
                }
                EventKind::Error(error) if error.is_termination() && !error.outlived => {
                    // Slurm's line is about the whole job, and a launcher's about its own ranks.
                    let cancelled_at = slurm::cancelled_at(&event.text);
                    at = at.or(cancelled_at.and_then(Timestamp::opening));
                    ranks = match cancelled_at {
                        None if error.means() == Meaning::Terminated => {
                            self.pod_map.of_launcher(id, self.attempt, &self.rank_map)
                        }
                        _ => Vec::new(),
                    };
                    match error.means() {
                        Meaning::Evicted | Meaning::TimeLimit => Fact::Evicted,
                        _ => Fact::Terminated,
                    }
                }
                _ => continue,
            };
            clues.push(Clue { at: self.time(at), ..self.clue(placed, fact, ranks) });
        }
        clues
    }
}
