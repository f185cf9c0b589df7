//! Counts one communicator's operations, and keeps the unfinished ones. Pure.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use rankwarden_page::Token;
use rankwarden_protocol::{Op, PeerCounts};

use crate::group::Group;
use crate::operation::Operation;

#[derive(Default)]
pub struct OpQueue {
    /// Operations finish in order, so this is also the number of the last that has.
    pub finished: u64,
    pub pending: VecDeque<PendingOp>,
    pub collectives: u64,
    /// Groups that held a send or a receive.
    pub exchanges: u64,
    /// Collectives, by the code of their [`Op`].
    lanes: [u64; 16],
    peers: BTreeMap<u32, PeerCounts>,
    /// The oldest operation that the watchdog has seen, and for how long it has been that.
    oldest: (u64, Duration),
}

/// An unfinished operation.
#[derive(Clone)]
pub struct PendingOp {
    pub op: Operation,
    /// From 1: its place among the collectives of its kind, or the sends or receives with its peer.
    pub nth: u64,
    /// The queue's `collectives` and `exchanges` after it was issued.
    pub collectives: u64,
    pub exchanges: u64,
    /// Its place in the flight recorder, and on the page.
    pub records: Range<u64>,
    pub token: Option<Token>,
}

impl OpQueue {
    pub fn issued(&self) -> u64 {
        self.finished + self.pending.len() as u64
    }

    /// Counts an operation. `opens_exchange` is set for a group's first send or receive.
    pub fn count(&mut self, op: Operation, opens_exchange: bool) -> PendingOp {
        self.exchanges += u64::from(opens_exchange);
        let counter = match (op.kind, op.root) {
            (Op::Send, Some(peer)) => &mut self.peers.entry(peer).or_default().sends,
            (Op::Recv, Some(peer)) => &mut self.peers.entry(peer).or_default().receives,
            (kind, _) => {
                self.collectives += 1;
                &mut self.lanes[kind as usize]
            }
        };
        *counter += 1;
        let (nth, collectives, exchanges) = (*counter, self.collectives, self.exchanges);
        PendingOp { op, nth, collectives, exchanges, records: 0..0, token: None }
    }

    pub fn with_peer(&self, peer: u32) -> PeerCounts {
        self.peers.get(&peer).copied().unwrap_or_default()
    }

    pub fn get(&self, number: u64) -> Option<&PendingOp> {
        self.pending.get(number.checked_sub(self.finished + 1)? as usize)
    }

    /// Lets `step` pass, and returns how long the oldest operation has been the oldest.
    ///
    /// Hosts run ahead of their GPUs, so the time since it was issued would say nothing.
    pub fn age(&mut self, step: Duration) -> Option<Duration> {
        self.pending.front()?;
        let (number, waited) = self.oldest;
        let waited = if number == self.finished + 1 { waited + step } else { Duration::ZERO };
        self.oldest = (self.finished + 1, waited);
        Some(waited)
    }
}

impl PendingOp {
    /// `all-reduce #7 of group world`, counted as in verdicts.
    pub fn describe(&self, group: &Group) -> String {
        let peer = match (self.op.kind, self.op.root) {
            (Op::Send, Some(peer)) => format!(" to rank {}", group.global(peer)),
            (Op::Recv, Some(peer)) => format!(" from rank {}", group.global(peer)),
            _ => String::new(),
        };
        format!("{} #{}{peer} of group {}", self.op.kind, self.nth, group.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Call, Tcp};

    #[test]
    fn an_operations_time_runs_only_while_it_is_the_oldest() {
        let (mut queue, second) = (OpQueue::default(), Duration::from_secs(1));
        assert_eq!(queue.age(second), None);
        for _ in 0..2 {
            let entry = queue.count(Call::<Tcp>::barrier().op, false);
            queue.pending.push_back(entry);
        }
        let ages = [(); 3].map(|()| queue.age(second).unwrap().as_secs());
        assert_eq!(ages, [0, 1, 2]);
        queue.pending.pop_front();
        queue.finished += 1;
        assert_eq!(queue.age(second), Some(Duration::ZERO));
    }
}
