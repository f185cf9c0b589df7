//! What the machines of an elastic job tell each other, so that any of them can become its leader.

use std::net::{IpAddr, SocketAddr};

use rankwarden_coordinator::Record;
use serde::{Deserialize, Serialize};

use super::JobHistory;
use super::roster::{Machine, Roster};

/// Orders the states of all leaders. The one that has begun the latest attempt comes last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Revision {
    pub attempt: u32,
    /// How often the job has changed its leader.
    pub term: u32,
    /// The leader's id.
    pub leader: u64,
    /// Counts that leader's changes.
    pub serial: u64,
}

/// All that a new leader needs. Each follower keeps a copy.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SharedState {
    pub revision: Revision,
    pub roster: Roster,
    pub record: Record,
    pub history: JobHistory,
}

/// Both the request and the answer.
#[derive(Serialize, Deserialize)]
pub struct Greeting {
    /// The sender's.
    pub id: u64,
    /// Where the leader answers, if the sender is it or is in touch with it.
    pub leader: Option<SocketAddr>,
    pub revision: Revision,
    /// In an answer, if it is newer than the caller's.
    pub state: Option<SharedState>,
}

impl SharedState {
    /// That of a new job, whose node 0 is `first`.
    pub fn new(first: Machine) -> Self {
        let mut state = Self::default();
        state.revision.leader = first.id;
        state.roster.insert(0, first, Default::default());
        state
    }
}

impl Greeting {
    /// A leader does not know at which address others reach it. This fills in the sender's `ip`.
    pub fn located_at(mut self, ip: IpAddr) -> Self {
        let in_state = self.state.iter_mut().flat_map(|SharedState { roster, record, .. }| {
            roster.machines.values_mut().map(|it| &mut it.address).chain(&mut record.master)
        });
        for address in self.leader.iter_mut().chain(in_state) {
            if address.ip().is_unspecified() {
                address.set_ip(ip);
            }
        }
        self
    }

    /// Where the leader is, if it is a better one than that of `own`, or the same.
    pub fn leader_from(&self, own: Revision) -> Option<SocketAddr> {
        let (theirs, is_same) = (self.revision, self.revision.leader == own.leader);
        self.leader.filter(|_| theirs > own || is_same && theirs.term == own.term)
    }
}
