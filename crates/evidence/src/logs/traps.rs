//! A kernel that gives up waiting prints a line and traps, and its process then fails of a CUDA error.
//! That error is given the meaning of the line.
//!
//! Kernels print to standard output, through a buffer and without a rank. So the line can come after
//! the error, or be in another file.

use std::collections::{HashMap, HashSet};

use super::attempts::Attempt;
use super::event::{Event, EventKind, Severity};
use super::pattern::regex;
use super::rank_map::{RankMap, StreamId, events};
use super::rule::Meaning;

pub fn explain(attempt: &mut Attempt) {
    let traps = events(attempt).filter_map(|(id, event)| {
        let rule = event.error().filter(|error| !error.outlived)?.rule.as_ref()?;
        rule.traps.then_some((id, event, rule))
    });
    let traps: Vec<_> = traps.collect();
    if traps.is_empty() {
        return;
    }
    let rank_map = RankMap::of(attempt);
    let output = |(at, label): StreamId| {
        let segment = &attempt.segments[at];
        (
            regex!(r"(?:std)?(?:out|err)(?:\.\w+)?$").replace(&segment.file, ""),
            &segment.origin,
            label,
        )
    };
    let (mut by_rank, mut by_output) = (HashMap::new(), HashMap::new());
    for (id, event, rule) in traps {
        let rank = rank_map.rank(id, event);
        by_rank.extend(rank.map(|rank| (rank, rule)));
        by_output.entry((output(id), false)).or_insert((id, event.line, rule));
        if rank.is_none() {
            by_output.entry((output(id), true)).or_insert((id, event.line, rule));
        }
    }
    let mut first_exits = HashMap::new();
    for (id, event) in events(attempt).filter(|(_, event)| event.is_ending()) {
        first_exits.entry(id).or_insert(event.line);
    }
    let mut siblings = HashSet::new();
    let mut rule_for = |id: StreamId, event: &Event| {
        let rank = rank_map.rank(id, event);
        let own = rank.and_then(|rank| by_rank.get(&rank).copied());
        own.or_else(|| {
            let (place, line, rule) = *by_output.get(&(output(id), rank.is_some()))?;
            siblings.extend((place != id).then_some(place));
            // A rank that exited before any kernel timed out is the one they waited for.
            let is_between = |exit: &u64| (event.line..line).contains(exit);
            (place != id || !first_exits.get(&id).is_some_and(is_between)).then_some(rule)
        })
    };
    let of = |(id, event): (StreamId, &Event)| {
        may_be_trap(event).then(|| rule_for(id, event).cloned())?
    };
    let mut rules = events(attempt).map(of).collect::<Vec<_>>().into_iter();
    for (at, segment) in attempt.segments.iter_mut().enumerate() {
        for (event, rule) in segment.events.iter_mut().zip(&mut rules) {
            let EventKind::Error(error) = &mut event.kind else { continue };
            // A line that explains another file's errors is not a further rank's error.
            let is_trap = error.rule.as_ref().is_some_and(|rule| rule.traps);
            if is_trap && siblings.contains(&(at, event.who.label)) {
                error.severity = Severity::Mention;
            }
            error.rule = rule.or(error.rule.take());
        }
    }
}

/// CUDA keeps reporting a context's first error, and a trap is never one of these.
fn may_be_trap(event: &Event) -> bool {
    event.error().is_some_and(|error| error.means() == Meaning::CudaError)
        && !regex!(r"(?i)illegal.(?:memory|address)|misaligned|device-side assert")
            .is_match(&event.text)
}
