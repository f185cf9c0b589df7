//! After a timeout, asks the other ranks whether they have joined the operation.
//!
//! Their listeners answer from the ledger, so a rank whose program hangs still does.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use rankwarden_protocol::{Op, PeerCounts};
use serde::{Deserialize, Serialize};

use super::Tracker;
use super::ledger::{Entry, Ledger};
use crate::Desync;
use crate::net::wire::{self, Request};
use crate::sync::{Deadline, lock};

/// The whole survey takes no longer. Ranks that it has not reached count as unanswered.
const LIMIT: Duration = Duration::from_secs(2);
const ASKERS: usize = 32;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Question {
    pub group: u64,
    /// The asker's rank in that group.
    asker: u32,
    /// The collective that it waits in, from 1.
    collective: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Answer {
    collectives: u64,
    with_asker: PeerCounts,
    /// That collective, if it is unfinished here.
    call: Option<String>,
}

impl Question {
    pub fn answer(self, ledger: &Ledger) -> Answer {
        let is_it = |e: &&Entry| e.collectives == self.collective && !e.op.kind.is_point_to_point();
        let call = ledger.pending.iter().find(is_it).map(|entry| entry.op.signature().to_string());
        Answer { collectives: ledger.collectives, with_asker: ledger.with_peer(self.asker), call }
    }
}

/// Where the ranks stand in the tracker's oldest operation, or group of sends and receives.
pub fn survey(tracker: &Tracker) -> Option<Desync> {
    let group = &tracker.group;
    let waiting = oldest(&lock(&tracker.state).ledger);
    let first = waiting.first()?;
    let mut ranks: Vec<_> = match first.op.kind.is_point_to_point() {
        true => waiting.iter().filter_map(|entry| entry.op.root).collect(),
        false => (0..group.size()).collect(),
    };
    ranks.sort_unstable_by_key(|rank| group.global(*rank));
    ranks.dedup();
    ranks.retain(|rank| *rank != group.rank);
    let question = Question { group: group.id, asker: group.rank, collective: first.collectives };
    let mut answers = ask(tracker, &ranks, question);

    let mut desync = Desync { joined: vec![group.global(group.rank)], ..Desync::default() };
    let ours = (!first.op.kind.is_point_to_point()).then(|| first.op.signature().to_string());
    for rank in ranks {
        let global = group.global(rank);
        match answers.remove(&rank) {
            None => desync.unanswered.push(global),
            Some(answer) if !waiting.iter().all(|entry| has_joined(entry, rank, &answer)) => {
                desync.not_joined.push(global);
            }
            Some(answer) => {
                desync.joined.push(global);
                let other =
                    answer.call.filter(|call| ours.as_ref().is_some_and(|ours| ours != call));
                desync.other_calls.extend(other.map(|call| (global, call)));
            }
        }
    }
    desync.joined.sort_unstable();
    Some(desync)
}

fn oldest(ledger: &Ledger) -> Vec<Entry> {
    let place = |entry: &Entry| (entry.collectives, entry.exchanges);
    let first = ledger.pending.front().map(place);
    ledger.pending.iter().take_while(|entry| Some(place(entry)) == first).cloned().collect()
}

fn has_joined(entry: &Entry, rank: u32, answer: &Answer) -> bool {
    match entry.op.kind {
        Op::Send | Op::Recv if entry.op.root != Some(rank) => true,
        Op::Send => answer.with_asker.receives >= entry.nth,
        Op::Recv => answer.with_asker.sends >= entry.nth,
        _ => answer.collectives >= entry.collectives,
    }
}

fn ask(tracker: &Tracker, ranks: &[u32], question: Question) -> BTreeMap<u32, Answer> {
    let (endpoint, deadline) = (&tracker.runtime.endpoint, Deadline::after(LIMIT));
    let ask_one = |rank| {
        let request = Request::Question(question);
        let mut stream = endpoint.call(tracker.group.global(rank), &request, deadline.left()?)?;
        wire::receive(&mut stream, endpoint.job, deadline.left()?)
    };
    let (unasked, answers) = (Mutex::new(ranks.iter()), Mutex::new(BTreeMap::new()));
    let asker = || {
        for &rank in std::iter::from_fn(|| lock(&unasked).next()) {
            let answer = ask_one(rank);
            lock(&answers).extend(answer.map(|answer| (rank, answer)));
        }
    };
    thread::scope(|scope| {
        for _ in 0..ASKERS.min(ranks.len()) {
            let _ = thread::Builder::new().spawn_scoped(scope, asker);
        }
    });
    std::mem::take(&mut lock(&answers))
}
