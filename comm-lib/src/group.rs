//! The ranks of a communicator.

use rankwarden_protocol::{DataType, Op, Signature};

/// A communicator's ranks, as one of them sees them.
#[derive(Debug)]
pub struct Group {
    /// The same on all of its ranks.
    pub id: u64,
    /// `world`; `world/2.5` for colour 5 of its second split; `world/shrunk`.
    pub name: String,
    /// Each rank's number in the whole job.
    pub members: Vec<u32>,
    pub rank: u32,
}

impl Group {
    pub fn size(&self) -> u32 {
        self.members.len() as u32
    }

    /// The number in the whole job of one of its ranks.
    pub fn global(&self, rank: u32) -> u32 {
        self.members[rank as usize]
    }

    /// The group of `ranks`, of which this rank is one.
    pub fn part(&self, id: u64, name: &str, ranks: &[u32]) -> Self {
        Self {
            id,
            name: format!("{}/{name}", self.name),
            members: ranks.iter().map(|rank| self.global(*rank)).collect(),
            rank: ranks.iter().take_while(|rank| **rank != self.rank).count() as u32,
        }
    }
}

/// Every member computes a new group's id itself, so no leader is needed that might have been lost.
pub fn derive(id: u64, parts: impl IntoIterator<Item = u64>) -> u64 {
    // This hash is fixed, as part of the page's format.
    let mix = |id, count| {
        Signature { op: Op::Other, count, data_type: DataType::Other, root: None }.hash_at(id)
    };
    parts.into_iter().fold(mix(id, 0), mix)
}
