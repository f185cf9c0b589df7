//! Which of the other machines are still there. A suspended one is: its connection stays open.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rankwarden_coordinator::{Fate, Loss};
use rankwarden_protocol::{Cause, Slot};

use super::LOST_AFTER;

/// A machine opens its connection after its first report.
const CONNECTS_WITHIN: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Followers(BTreeMap<Slot, Follower>);

#[derive(Default)]
struct Follower {
    connections: u32,
    /// When it last reported, or was last connected.
    seen_at: Duration,
}

impl Follower {
    fn gone_for(&self, now: Duration) -> Option<Duration> {
        Some(now - self.seen_at).filter(|time| self.connections == 0 && *time > CONNECTS_WITHIN)
    }
}

impl Followers {
    /// Notes a sign of life, with the change in the number of its connections.
    pub fn note_contact(&mut self, slot: Slot, connections: i32, now: Duration) {
        let follower = self.0.entry(slot).or_default();
        (follower.connections, follower.seen_at) =
            (follower.connections.saturating_add_signed(connections), now);
    }

    pub fn present(&self, now: Duration) -> BTreeSet<Slot> {
        self.0
            .iter()
            .filter(|(_, follower)| follower.gone_for(now).is_none())
            .map(|(slot, _)| *slot)
            .collect()
    }

    /// Only the network may have failed, so a machine is given up only after a while.
    pub fn losses(&self, now: Duration) -> BTreeMap<Slot, Loss> {
        let loss = |(slot, follower): (&Slot, &Follower)| {
            let fate = Fate::Unreachable { evicted: follower.gone_for(now)? >= LOST_AFTER };
            let detail = format!("node {slot} has died or cannot be reached");
            Some((
                *slot,
                Loss {
                    cause: Cause::Preempted,
                    detail,
                    node: None,
                    fate,
                    exit_code: None,
                    is_disruption: false,
                },
            ))
        };
        self.0.iter().filter_map(loss).collect()
    }
}
