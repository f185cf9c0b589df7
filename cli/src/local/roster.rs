//! Which machine holds which slot, and which are still there. A suspended one is: its connection
//! stays open. Pure.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use rankwarden_coordinator::{Fate, Loss};
use rankwarden_protocol::{Cause, Slot};
use serde::{Deserialize, Serialize};

use super::LOST_AFTER;
use super::rendezvous::JoinToken;

/// A machine opens its connection after its first report.
const CONNECTS_WITHIN: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Roster {
    pub machines: BTreeMap<Slot, Machine>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Machine {
    /// That of its token.
    pub id: u64,
    /// Unique in the roster.
    pub name: String,
    /// Where it answers other machines. The IP address is unspecified if it is the leader's own.
    pub address: SocketAddr,
    /// Where its ranks are reached, if the user has said.
    pub rank_address: Option<IpAddr>,
    pub departure: Option<Departure>,
    #[serde(skip)]
    connections: u32,
    /// When it last gave a sign of life, or was last connected.
    #[serde(skip)]
    seen_at: Duration,
    /// When it last sent something to this leader.
    #[serde(skip)]
    heard_at: Option<Duration>,
}

/// Why a machine takes no part in further attempts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Departure {
    /// It got a signal.
    Terminating,
    /// It was blamed for a fault, in these words.
    Removed(String),
    /// `run` has ended there, and its ranks with it.
    Gone,
}

impl Machine {
    /// `ip` is where it calls from.
    pub fn new(token: &JoinToken, ip: IpAddr) -> Self {
        let peer = token.peer.clone().unwrap_or_default();
        let ip = if ip.is_loopback() { Ipv4Addr::UNSPECIFIED.into() } else { ip };
        Self {
            id: token.id,
            name: token.name.clone(),
            address: SocketAddr::new(ip, peer.port),
            rank_address: peer.rank_address,
            departure: None,
            connections: 0,
            seen_at: Duration::ZERO,
            heard_at: None,
        }
    }

    pub fn is_connected(&self) -> bool {
        self.connections > 0
    }

    fn silent_for(&self, now: Duration) -> Option<Duration> {
        Some(now - self.seen_at).filter(|time| self.connections == 0 && *time > CONNECTS_WITHIN)
    }

    fn is_present(&self, now: Duration) -> bool {
        self.silent_for(now).is_none() && self.departure != Some(Departure::Gone)
    }

    /// A connection stays open for a while after the network has failed, so it proves nothing here.
    fn is_reachable(&self, now: Duration) -> bool {
        self.heard_at.is_some_and(|at| now - at <= CONNECTS_WITHIN)
    }

    /// Only the network may have failed, so a silent machine is given up only after a while. A job of
    /// a fixed size can only wait for one that is suspended, so it goes by the connection alone.
    /// An elastic job has a `patience` for a machine that is connected and does not report.
    fn loss(&self, slot: Slot, now: Duration, patience: Option<Duration>) -> Option<Loss> {
        const SILENT: &str = "has died or cannot be reached";
        let (fate, what) = match (&self.departure, self.silent_for(now)) {
            (Some(Departure::Gone), _) => (Fate::Gone, "has died"),
            (_, Some(time)) => (Fate::Unreachable { evicted: time >= LOST_AFTER }, SILENT),
            (Some(Departure::Terminating), _) => (Fate::Leaving, "got a termination signal"),
            (Some(Departure::Removed(_)), _) => (Fate::Leaving, "was removed"),
            (None, None)
                if patience.is_some_and(|it| now - self.heard_at.unwrap_or(self.seen_at) > it) =>
            {
                (Fate::Unreachable { evicted: false }, SILENT)
            }
            (None, None) => return None,
        };
        let node = patience.map(|_| self.name.clone());
        let detail = format!("node {} {what}", node.clone().unwrap_or(slot.to_string()));
        Some(Loss { node, ..loss(fate, detail) })
    }
}

pub fn loss(fate: Fate, detail: String) -> Loss {
    Loss { cause: Cause::Preempted, detail, node: None, fate, exit_code: None, evicted_by: None }
}

impl Roster {
    pub fn slot_of(&self, id: u64) -> Option<Slot> {
        self.machines.iter().find(|(_, it)| it.id == id).map(|(slot, _)| *slot)
    }

    pub fn insert(&mut self, slot: Slot, mut machine: Machine, now: Duration) {
        if self.machines.values().any(|it| it.name == machine.name) {
            machine.name = format!("{}/{slot}", machine.name);
        }
        self.machines.insert(slot, Machine { seen_at: now, ..machine });
    }

    /// Notes a sign of life, with the change in the number of its connections.
    pub fn note_contact(&mut self, slot: Slot, connections: i32, now: Duration) {
        if let Some(machine) = self.machines.get_mut(&slot) {
            machine.connections = machine.connections.saturating_add_signed(connections);
            machine.seen_at = now;
            // A connection also ends when it times out.
            if connections >= 0 {
                machine.heard_at = Some(now);
            }
        }
    }

    pub fn present(&self, now: Duration) -> BTreeSet<Slot> {
        self.machines.iter().filter(|(_, it)| it.is_present(now)).map(|(slot, _)| *slot).collect()
    }

    pub fn losses(&self, now: Duration, patience: Option<Duration>) -> BTreeMap<Slot, Loss> {
        self.machines
            .iter()
            .filter_map(|(slot, it)| Some((*slot, it.loss(*slot, now, patience)?)))
            .collect()
    }

    /// Whether the machines that are reachable may start an attempt. Silent ones may only be cut off,
    /// and two sides that both trained would overwrite each other's checkpoints. So it takes the
    /// larger side or, of two equal ones, that with the lowest slot. Nor may the other side hold all
    /// `members` of the last attempt, which could still be running there.
    pub fn has_quorum(&self, members: &[Slot], now: Duration) -> bool {
        let staying = self.machines.iter().filter(|(_, it)| it.departure.is_none());
        let (here, silent): (Vec<_>, Vec<_>) =
            staying.map(|(slot, _)| *slot).partition(|slot| self.machines[slot].is_reachable(now));
        let may_run_on = !members.is_empty() && members.iter().all(|it| silent.contains(it));
        let is_larger = here.len() > silent.len() || here.len() == silent.len() && here < silent;
        silent.is_empty() || is_larger && !may_run_on
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each character is a machine: `+` is present, `?` is silent and `x` is known to be dead.
    fn has_quorum(machines: &str, members: &[Slot]) -> bool {
        let (mut roster, now) = (Roster::default(), Duration::from_secs(60));
        for (slot, state) in (0..).zip(machines.chars()) {
            let mut machine = Machine::new(&JoinToken::default(), Ipv4Addr::LOCALHOST.into());
            machine.departure = (state == 'x').then_some(Departure::Gone);
            roster.insert(slot, machine, Duration::ZERO);
            roster.note_contact(slot, 2, if state == '+' { now } else { Duration::ZERO });
            // Neither an open connection nor one that has just ended is a sign of life.
            roster.note_contact(slot, -1, now);
        }
        roster.has_quorum(members, now)
    }

    #[test]
    fn of_the_two_sides_of_a_split_exactly_one_may_start() {
        for count in 2..=6 {
            let members: Vec<_> = (0..count).collect();
            for split in 1..(1u32 << count) - 1 {
                let side = |bits: u32| -> String {
                    (0..count).map(|at| if bits >> at & 1 == 1 { '+' } else { '?' }).collect()
                };
                let may_start = [side(split), side(!split)].map(|it| has_quorum(&it, &members));
                assert_ne!(may_start[0], may_start[1], "{}", side(split));
            }
        }
    }

    #[test]
    fn dead_machines_do_not_count_and_spares_cannot_outvote_a_whole_attempt() {
        assert!(has_quorum("xx+", &[0, 1, 2]));
        assert!(!has_quorum("?++", &[0]));
        assert!(has_quorum("x++", &[0]));
    }
}
