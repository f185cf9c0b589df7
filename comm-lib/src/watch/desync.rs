//! After a timeout, asks the other ranks whether they have joined the operation.
//!
//! Their listener threads answer, so a rank whose program hangs still replies.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use rankwarden_protocol::{Op, PeerCounts};
use serde::{Deserialize, Serialize};

use super::Tracker;
use super::queue::{OpQueue, PendingOp};
use crate::Desync;
use crate::net::wire::{self, DesyncQuery, Request};
use crate::sync::{Deadline, lock};

/// The whole survey takes no longer. Ranks that it has not reached count as unanswered.
const LIMIT: Duration = Duration::from_secs(2);
const ASKERS: usize = 32;

#[derive(Serialize, Deserialize)]
pub struct DesyncReply {
    collectives: u64,
    with_asker: PeerCounts,
    /// That collective, if it is unfinished here.
    call: Option<String>,
}

impl DesyncQuery {
    pub fn answer(self, queue: &OpQueue) -> DesyncReply {
        let is_it =
            |e: &&PendingOp| e.collectives == self.collective && !e.op.kind.is_point_to_point();
        let call = queue.pending.iter().find(is_it).map(|entry| entry.op.signature().to_string());
        DesyncReply {
            collectives: queue.collectives,
            with_asker: queue.with_peer(self.asker),
            call,
        }
    }
}

/// Which ranks have joined the tracker's oldest operation, or group of sends and receives.
pub fn survey(tracker: &Tracker) -> Option<Desync> {
    let group = &tracker.group;
    let waiting = oldest(&lock(&tracker.state).queue);
    let first = waiting.first()?;
    let mut ranks: Vec<_> = match first.op.kind.is_point_to_point() {
        true => waiting.iter().filter_map(|entry| entry.op.root).collect(),
        false => (0..group.size()).collect(),
    };
    ranks.sort_unstable_by_key(|rank| group.global(*rank));
    ranks.dedup();
    ranks.retain(|rank| *rank != group.rank);
    let question =
        DesyncQuery { group: group.id, asker: group.rank, collective: first.collectives };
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

fn oldest(queue: &OpQueue) -> Vec<PendingOp> {
    let place = |entry: &PendingOp| (entry.collectives, entry.exchanges);
    let first = queue.pending.front().map(place);
    queue.pending.iter().take_while(|entry| Some(place(entry)) == first).cloned().collect()
}

fn has_joined(entry: &PendingOp, rank: u32, answer: &DesyncReply) -> bool {
    match entry.op.kind {
        Op::Send | Op::Recv if entry.op.root != Some(rank) => true,
        Op::Send => answer.with_asker.receives >= entry.nth,
        Op::Recv => answer.with_asker.sends >= entry.nth,
        _ => answer.collectives >= entry.collectives,
    }
}

fn ask(tracker: &Tracker, ranks: &[u32], question: DesyncQuery) -> BTreeMap<u32, DesyncReply> {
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
