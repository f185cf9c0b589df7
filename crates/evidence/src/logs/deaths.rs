//! How each rank of an attempt ended: its exit, and the one error that it died of.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use rankwarden_protocol::{Exit, Failure, Rank};

use super::attempts::Attempt;
use super::clock::Stamp;
use super::event::{Event, LoggedError, Weight, What};
use super::failure::is_io_error;
use super::roster::{Roster, StreamId, events};
use super::rule::Meaning;

const SIGKILL: Exit = Exit::Signal(9);
const SIGTERM: Exit = Exit::Signal(15);

/// An event, with the stream that it stands in.
pub type Placed<'a> = (StreamId, &'a Event);
type Raised<'a> = (Placed<'a>, &'a LoggedError);

#[derive(Default)]
pub struct Death<'a> {
    pub exit: Option<(Exit, Placed<'a>)>,
    /// The line that says most of the error that it died of.
    pub error: Option<Placed<'a>>,
    pub failure: Option<Failure>,
    pub at: Option<Stamp>,
    errors: Vec<Raised<'a>>,
}

#[derive(Default)]
pub struct Deaths<'a> {
    pub ranks: BTreeMap<Rank, Death<'a>>,
    /// Ranks that were alive until their launcher ended them.
    pub dismissed: BTreeSet<Rank>,
    /// Errors and exits of nobody in particular.
    pub strays: Vec<Placed<'a>>,
}

/// Whether an error is about a node or a launcher, and not the end of one rank.
pub fn is_about_node(error: &LoggedError) -> bool {
    matches!(error.means(), Meaning::Evicted | Meaning::Terminated | Meaning::Port)
        || error.rule.as_ref().is_some_and(|rule| rule.fatal && rule.means == Meaning::HostMemory)
}

impl<'a> Deaths<'a> {
    pub fn of(attempt: &'a Attempt, roster: &Roster) -> Self {
        let mut deaths = Self::default();
        deaths.note_exits(attempt, roster);
        deaths.note_errors(attempt, roster);
        deaths.ranks.values_mut().for_each(Death::settle);
        deaths.ranks.retain(|_, death| death.exit.is_some() || death.failure.is_some());
        deaths
    }

    fn note_exits(&mut self, attempt: &'a Attempt, roster: &Roster) {
        let mut signalled = HashSet::new();
        let mut torn_down = HashSet::new();
        let mut reporting = BTreeSet::new();
        for (id, event) in events(attempt) {
            let mut note = |rank, exit, is_dismissed| match is_dismissed {
                true => drop(self.dismissed.insert(rank)),
                false => drop(
                    self.ranks.entry(rank).or_default().exit.get_or_insert((exit, (id, event))),
                ),
            };
            match &event.what {
                What::Dismissal => {
                    signalled.insert((id, event.who.pid));
                    roster.rank(id, event).into_iter().for_each(|rank| note(rank, SIGTERM, true));
                }
                What::Exit(exit) => match roster.rank(id, event) {
                    Some(rank) => {
                        // Pods of one job have the same process numbers.
                        let is_alone = roster.streams[&id].hosts.len() < 2 || *exit == SIGTERM;
                        note(rank, *exit, is_alone && signalled.contains(&(id, event.who.pid)));
                        reporting
                            .extend(roster.seats.get(&rank).and_then(|seat| seat.host.as_ref()));
                    }
                    None => self.strays.push((id, event)),
                },
                What::Tasks { tasks, exit, out_of_memory } if roster.tasks_are_ranks => {
                    let is_cleanup = *exit == SIGTERM
                        || (*exit == SIGKILL && !out_of_memory && torn_down.contains(&id.0));
                    tasks.iter().for_each(|task| note(*task, *exit, is_cleanup));
                }
                What::Teardown => drop(torn_down.insert(id.0)),
                What::Error(error)
                    if matches!(error.means(), Meaning::Terminated | Meaning::Evicted) =>
                {
                    torn_down.insert(id.0);
                }
                _ => {}
            }
        }
        // A launcher reports every rank that fails, so the others of its host were alive.
        let spared = roster
            .seats
            .iter()
            .filter(|(_, seat)| seat.host.as_ref().is_some_and(|it| reporting.contains(it)));
        self.dismissed.extend(spared.map(|(rank, _)| *rank));
        self.dismissed.retain(|rank| !self.ranks.contains_key(rank));
    }

    fn note_errors(&mut self, attempt: &'a Attempt, roster: &Roster) {
        let mut unsigned: BTreeMap<StreamId, Vec<Raised>> = BTreeMap::new();
        let mut signed = HashSet::new();
        let mut exited: BTreeMap<StreamId, Vec<Rank>> = BTreeMap::new();
        let mut by_line: Vec<_> =
            self.ranks.iter().filter_map(|(rank, it)| Some((it.exit?.1, *rank))).collect();
        by_line.sort_by_key(|((_, event), _)| event.line);
        by_line.into_iter().for_each(|((id, _), rank)| exited.entry(id).or_default().push(rank));

        for (id, event) in events(attempt) {
            let Some(error) = event.error().filter(|error| !is_about_node(error)) else { continue };
            if error.by_launcher {
                self.strays.extend(Some((id, event)).filter(|_| error.rule.is_some()));
                continue;
            }
            // A rank within a group is believed, unless the launcher says that others failed.
            let is_credible = |rank: &Rank| {
                error.means().symptom().is_some()
                    || exited.get(&id).is_none_or(|it| it.contains(rank))
            };
            match roster.rank(id, event).or(roster.likely_rank(id, event).filter(is_credible)) {
                Some(rank) => {
                    if !error.outlived && error.weight >= Weight::Raised {
                        signed.insert((id, error.means()));
                    }
                    self.ranks.entry(rank).or_default().errors.push(((id, event), error));
                }
                None => unsigned.entry(id).or_default().push(((id, event), error)),
            }
        }
        let all_exited: Vec<_> = exited.values().flatten().copied().collect();
        let is_one_stream = unsigned.len() == 1;
        for (id, mut errors) in unsigned {
            errors.retain(|(_, error)| !error.outlived);
            let ranks = exited.get(&id).unwrap_or(if is_one_stream {
                &all_exited
            } else {
                const { &Vec::new() }
            });
            if !self.share_out(&errors, ranks) {
                // An abort repeats an error that its rank has signed.
                errors.retain(|(_, error)| !signed.contains(&(id, error.means())));
                self.strays.extend(errors.into_iter().map(|(placed, _)| placed));
            }
        }
    }

    /// Gives errors with no name on them to the ranks that exited without a word. Where several
    /// could have raised errors of both kinds, they get only those about communication, and the rest
    /// become strays. Returns whether there was any such rank.
    fn share_out(&mut self, errors: &[Raised<'a>], exited: &[Rank]) -> bool {
        let is_wordless = |death: &Death| {
            death.exit.is_some_and(|(exit, _)| is_by_itself(exit))
                && death.errors.iter().all(|(_, it)| it.outlived || it.weight < Weight::Raised)
        };
        let wordless: Vec<_> =
            exited.iter().copied().filter(|rank| is_wordless(&self.ranks[rank])).collect();
        let (shared, own): (Vec<Raised>, Vec<Raised>) =
            errors.iter().partition(|(_, it)| it.means().symptom().is_some());
        let is_mixed = wordless.len() > 1
            && [&shared, &own]
                .iter()
                .all(|errors| errors.iter().any(|(_, it)| it.weight >= Weight::Raised));
        if is_mixed {
            // torchrun reports the lowest rank first, so which of them is the culprit is not known.
            self.strays.extend(own.iter().map(|(placed, _)| *placed));
        }
        for rank in &wordless {
            let errors = if is_mixed { &shared } else { errors };
            self.ranks.entry(*rank).or_default().errors.extend(errors);
        }
        !wordless.is_empty()
    }
}

/// What a rank printed says nothing about a signal that struck it.
fn is_by_itself(exit: Exit) -> bool {
    exit.signal().is_none_or(|signal| signal == 6)
}

impl Death<'_> {
    fn settle(&mut self) {
        self.at = self.exit.and_then(|(_, (_, event))| event.at);
        self.errors.sort_by_key(|((id, event), _)| (id.0, event.line));
        let standing = || self.errors.iter().filter(|(_, error)| !error.outlived);
        let first = |weight| standing().find(|(_, error)| error.weight == weight);
        let by_itself = self.exit.map(|(exit, _)| is_by_itself(exit));
        let hint = || {
            // Output that was buffered can make a last error look outlived.
            let raised = self.errors.iter().rfind(|(_, error)| error.weight == Weight::Raised);
            standing()
                .rfind(|(_, error)| error.weight == Weight::Mention)
                .or(raised)
                .filter(|_| by_itself == Some(true))
        };
        let soft = || {
            let chain =
                standing().rfind(|(_, error)| error.weight == Weight::Raised && !error.chained);
            chain
                .or(first(Weight::Raised))
                .or(first(Weight::Warning))
                .or_else(hint)
                .filter(|_| by_itself != Some(false))
        };
        let Some(&(mut placed, first)) = first(Weight::Fatal).or_else(soft) else { return };

        // A vague error is explained by what it was wrapped in, or by NCCL's warning before it.
        let is_vague =
            |error: &LoggedError| error.rule.is_none() || error.means() == Meaning::LostPeer;
        let explains = |((_, event), error): &&Raised| match error.weight {
            Weight::Warning => {
                (first.rule.is_some() || placed.1.text.contains("NCCL"))
                    && error.means().cause().is_some()
            }
            _ => {
                first.rule.is_none()
                    && error.chained
                    && error.rule.is_some()
                    && event.line > placed.1.line
            }
        };
        let mut error = first;
        self.at = placed
            .1
            .at
            .or(standing()
                .filter(|(_, it)| it.weight == Weight::Fatal)
                .find_map(|((_, it), _)| it.at))
            .or(self.at);
        if let Some(better) = standing().find(explains).filter(|_| is_vague(first)) {
            (placed, error) = *better;
        }
        let with_frames = self
            .errors
            .iter()
            .rfind(|(_, it)| !it.frames.is_empty() && !it.outlived && it.means() == error.means());
        let frames = with_frames
            .filter(|_| first.frames.is_empty())
            .map_or(&first.frames, |(_, it)| &it.frames);
        self.error = Some(placed);
        self.failure = Some(Failure {
            message: placed.1.text.clone(),
            symptom: error.means().symptom(),
            cause: error.means().cause(),
            frames: frames.clone(),
            is_io: is_io_error(&placed.1.text),
            ..Failure::default()
        });
    }
}
