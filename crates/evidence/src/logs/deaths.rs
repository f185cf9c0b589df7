//! How each rank of an attempt ended: its exit, and the one error that it died of.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use rankwarden_protocol::{Exit, Failure, Rank};

use super::attempts::Attempt;
use super::clock::Timestamp;
use super::event::Severity::{Fatal, Mention, Raised, Warning};
use super::event::{ErrorKind, Event, EventKind, LoggedError};
use super::failure;
use super::rank_map::{RankMap, StreamId, events};
use super::rule::Meaning;

const SIGKILL: Exit = Exit::Signal(9);
const SIGTERM: Exit = Exit::Signal(15);
/// Watchdogs abort together, and write into each other's lines. So an abort with no rank and no known
/// text, at most this many lines after a rank's timeout, is an interleaved copy of it.
const ABORT_LINES: u64 = 200;

/// An event, with its stream.
pub type StreamEvent<'a> = (StreamId, &'a Event);
type StreamError<'a> = (StreamEvent<'a>, &'a LoggedError);

#[derive(Default)]
pub struct DeathRecord<'a> {
    pub exit: Option<(Exit, StreamEvent<'a>)>,
    /// The most informative line of the error that it died of.
    pub error: Option<StreamEvent<'a>>,
    pub failure: Option<Failure>,
    pub at: Option<Timestamp>,
    errors: Vec<StreamError<'a>>,
}

#[derive(Default)]
pub struct Deaths<'a> {
    pub ranks: BTreeMap<Rank, DeathRecord<'a>>,
    /// Ranks that were alive until their launcher ended them.
    pub terminated: BTreeSet<Rank>,
    /// Errors and exits without a known rank.
    pub unattributed: Vec<StreamEvent<'a>>,
}

/// Programs catch errors and log them, so an error is a fault only if something shows that the job died.
#[derive(Clone, Copy)]
struct Ending {
    has_died: bool,
    has_finished: bool,
    /// Whether the scheduler has sent SIGTERM to all processes, data loaders included, while none waited.
    is_evicted: bool,
}

impl Ending {
    fn of(attempt: &Attempt) -> Self {
        let means = || events(attempt).filter_map(|(_, event)| Some(event.error()?.means()));
        Self {
            is_evicted: means().any(|it| matches!(it, Meaning::Evicted | Meaning::TimeLimit))
                && !means().any(|it| it == Meaning::Timeout),
            has_died: events(attempt).any(|(_, event)| event.is_death()),
            has_finished: attempt.all_segments().any(|it| it.activity.finish.is_some()),
        }
    }

    /// Without a death, the job must not have finished, and the error must name a cause or be printed as
    /// Python prints an uncaught one.
    fn may_be_of(self, error: &LoggedError) -> bool {
        let is_known = error.means().cause().is_some()
            || error.means().symptom().is_some()
            || error.means() == Meaning::HostMemory;
        self.has_died || (!self.has_finished && (is_known || !error.is_logged))
    }
}

/// Whether an error is about a node or a launcher, and not the end of one rank.
pub fn is_about_node(error: &LoggedError) -> bool {
    error.is_termination() || error.is_oom_kill() || error.means() == Meaning::Port
}

impl<'a> Deaths<'a> {
    pub fn of(attempt: &'a Attempt, rank_map: &RankMap) -> Self {
        let mut deaths = Self::default();
        deaths.note_exits(attempt, rank_map);
        deaths.note_errors(attempt, rank_map);
        deaths.ranks.values_mut().for_each(DeathRecord::settle);
        deaths.ranks.retain(|_, death| death.exit.is_some() || death.failure.is_some());
        deaths
    }

    fn note_exits(&mut self, attempt: &'a Attempt, rank_map: &RankMap) {
        let mut signalled = HashSet::new();
        let mut torn_down = HashSet::new();
        let mut reporting = BTreeSet::new();
        for (id, event) in events(attempt) {
            let mut note = |rank, exit, is_terminated| match is_terminated {
                true => drop(self.terminated.insert(rank)),
                false => drop(
                    self.ranks.entry(rank).or_default().exit.get_or_insert((exit, (id, event))),
                ),
            };
            match &event.kind {
                EventKind::Signalled => {
                    signalled.insert((id, event.who.pid));
                    rank_map.rank(id, event).into_iter().for_each(|rank| note(rank, SIGTERM, true));
                }
                EventKind::Exit(exit) => match rank_map.rank(id, event) {
                    Some(rank) => {
                        // Pods of one job have the same process numbers.
                        let is_alone = rank_map.streams[&id].hosts.len() < 2 || *exit == SIGTERM;
                        note(rank, *exit, is_alone && signalled.contains(&(id, event.who.pid)));
                        reporting
                            .extend(rank_map.locations.get(&rank).and_then(|it| it.host.as_ref()));
                    }
                    None => self.unattributed.push((id, event)),
                },
                EventKind::Tasks { tasks, exit, out_of_memory } if rank_map.tasks_are_ranks => {
                    let is_cleanup = *exit == SIGTERM
                        || (*exit == SIGKILL && !out_of_memory && torn_down.contains(&id.0));
                    tasks.iter().for_each(|task| note(*task, *exit, is_cleanup));
                }
                EventKind::Tasks { .. } if event.is_death() && !torn_down.contains(&id.0) => {
                    self.unattributed.push((id, event));
                }
                EventKind::Cleanup => {
                    rank_map.rank(id, event).into_iter().for_each(|rank| note(rank, SIGTERM, true));
                }
                EventKind::Teardown => drop(torn_down.insert(id.0)),
                EventKind::Error(error) if error.is_termination() => drop(torn_down.insert(id.0)),
                _ => {}
            }
        }
        // A launcher reports every rank that fails, so the others of its host were alive.
        let spared = rank_map.hosts().filter(|(_, host)| reporting.contains(host));
        self.terminated.extend(spared.map(|(rank, _)| rank));
        self.terminated.retain(|rank| !self.ranks.contains_key(rank));
    }

    fn note_errors(&mut self, attempt: &'a Attempt, rank_map: &RankMap) {
        let mut unnamed: BTreeMap<StreamId, Vec<StreamError>> = BTreeMap::new();
        let mut named = HashSet::new();
        let mut timeouts = BTreeSet::new();
        let mut exited: BTreeMap<StreamId, Vec<Rank>> = BTreeMap::new();
        let mut by_line: Vec<_> =
            self.ranks.iter().filter_map(|(rank, it)| Some((it.exit?.1, *rank))).collect();
        by_line.sort_by_key(|((_, event), _)| event.line);
        by_line.into_iter().for_each(|((id, _), rank)| exited.entry(id).or_default().push(rank));

        let ending = Ending::of(attempt);
        for (id, event) in events(attempt) {
            let is_fault = |error: &&LoggedError| !is_about_node(error) && ending.may_be_of(error);
            let Some(error) = event.error().filter(is_fault) else { continue };
            if ending.is_evicted && event.text.contains("is killed by signal: Terminated") {
                continue;
            }
            if error.by_launcher || matches!(error.means(), Meaning::Wrapper | Meaning::Hang) {
                let is_news = error.rule.is_some() || (error.is_uncaught && !error.chained);
                self.unattributed.extend(Some((id, event)).filter(|_| is_news && !error.outlived));
                continue;
            }
            // Take a rank within a group as the global rank, unless the launcher says others failed.
            let is_credible = |rank: &Rank| {
                error.means().symptom().is_some()
                    || exited.get(&id).is_none_or(|it| it.contains(rank))
            };
            match rank_map.rank(id, event).or(rank_map.likely_rank(id, event).filter(is_credible)) {
                Some(rank) => {
                    if !error.outlived && error.severity >= Raised {
                        named.insert((id, error.means()));
                    }
                    if (error.severity, error.means()) == (Fatal, Meaning::Timeout) {
                        timeouts.insert((id, event.line));
                    }
                    self.ranks.entry(rank).or_default().errors.push(((id, event), error));
                }
                None => unnamed.entry(id).or_default().push(((id, event), error)),
            }
        }
        // With only one stream of unattributed errors, they may be any exited rank's.
        let all_exited = exited.values().flatten().copied();
        let fallback = Vec::from_iter(all_exited.filter(|_| unnamed.len() == 1));
        for (id, mut errors) in unnamed {
            let is_interleaved = |event: &Event, error: &LoggedError| {
                let near = (id, event.line.saturating_sub(ABORT_LINES))..(id, event.line);
                (error.kind == ErrorKind::Abort && error.rule.is_none())
                    && timeouts.range(near).next().is_some()
            };
            errors.retain(|((_, event), error)| !error.outlived && !is_interleaved(event, error));
            if !self.distribute(&errors, exited.get(&id).unwrap_or(&fallback)) {
                // An abort repeats an error that was already logged with its rank.
                errors.retain(|(_, error)| !named.contains(&(id, error.means())));
                self.unattributed.extend(errors.into_iter().map(|(placed, _)| placed));
            }
        }
    }

    /// Assigns errors without a rank to the ranks that exited without an error. If there are several,
    /// and errors of both kinds, they get only the communication errors. Returns whether there was any.
    fn distribute(&mut self, errors: &[StreamError<'a>], exited: &[Rank]) -> bool {
        let is_silent = |death: &DeathRecord| {
            death.exit.is_some_and(|(exit, _)| is_by_itself(exit))
                && death.errors.iter().all(|(_, it)| it.outlived || it.severity < Raised)
        };
        let silent: Vec<_> =
            exited.iter().copied().filter(|rank| is_silent(&self.ranks[rank])).collect();
        let (shared, own): (Vec<StreamError>, Vec<StreamError>) =
            errors.iter().partition(|(_, it)| it.means().symptom().is_some());
        let has_raised = |all: &[StreamError]| all.iter().any(|(_, it)| it.severity >= Raised);
        let is_mixed = silent.len() > 1 && has_raised(&shared) && has_raised(&own);
        if is_mixed {
            // torchrun reports the lowest rank first, so which of them is the culprit is not known.
            self.unattributed.extend(own.iter().map(|(placed, _)| *placed));
        }
        for rank in &silent {
            let errors = if is_mixed { &shared } else { errors };
            self.ranks.entry(*rank).or_default().errors.extend(errors);
        }
        !silent.is_empty()
    }
}

/// A rank's output does not explain a signal other than its own abort.
fn is_by_itself(exit: Exit) -> bool {
    exit.signal().is_none_or(|signal| signal == 6)
}

impl DeathRecord<'_> {
    fn settle(&mut self) {
        self.at = self.exit.and_then(|(_, (_, event))| event.at);
        self.errors.sort_by_key(|((id, event), _)| (id.0, event.line));
        let standing = || self.errors.iter().filter(|(_, error)| !error.outlived);
        let first = |severity| standing().find(|(_, error)| error.severity == severity);
        let by_itself = self.exit.map(|(exit, _)| is_by_itself(exit));
        // Output that was buffered can make a last error look outlived.
        let any_raised = self.errors.iter().rfind(|(_, error)| error.severity == Raised);
        let mentioned = standing().rfind(|(_, error)| error.severity == Mention).or(any_raised);
        let unchained = standing().rfind(|(_, error)| error.severity == Raised && !error.chained);
        let reported = unchained.or(first(Raised)).or(first(Warning));
        let non_fatal = match by_itself {
            Some(true) => reported.or(mentioned),
            Some(false) => None,
            None => reported,
        };
        let Some(&(mut placed, first)) = first(Fatal).or(non_fatal) else { return };

        // A vague error is explained by a chained exception, or by NCCL's warning before it.
        let is_vague = first.rule.is_none() || first.means() == Meaning::LostPeer;
        let may_be_nccls = first.rule.is_some() || placed.1.text.contains("NCCL");
        let explains = |((_, event), error): &&StreamError| match error.severity {
            Warning => may_be_nccls && error.means().cause().is_some(),
            _ if first.rule.is_some() => false,
            _ => error.chained && error.rule.is_some() && event.line > placed.1.line,
        };
        let mut error = first;
        let mut fatal = standing().filter(|(_, error)| error.severity == Fatal);
        self.at = placed.1.at.or(fatal.find_map(|((_, event), _)| event.at)).or(self.at);
        if let Some(better) = standing().find(explains).filter(|_| is_vague) {
            (placed, error) = *better;
        }
        let alike =
            standing().rfind(|(_, it)| !it.frames.is_empty() && it.means() == error.means());
        let traced = alike.filter(|_| first.frames.is_empty()).map_or(first, |(_, it)| it);
        self.error = Some(placed);
        let (text, frames) = (&placed.1.text, traced.frames.clone());
        self.failure = Some(failure::of_meaning(error.means(), text.clone(), text, frames));
    }
}
