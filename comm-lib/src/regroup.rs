//! Forming groups: the whole job, parts of it, and what is left of one after a failure.
//!
//! Every member works a new group's id out by itself, so forming one needs no leader that might be
//! the rank that was lost.

use std::sync::Arc;

use bytemuck::{Pod, cast_slice_mut};
use rankwarden_protocol::{DataType, Op, Signature};

use crate::sync::Deadline;
use crate::tcp::{Errand, Link};
use crate::watch::{Runtime, Tracker};
use crate::{Backend, Communicator, Error};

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

/// The members of a group that is forming, and a link over which they can agree on things.
pub struct Meeting {
    pub runtime: Arc<Runtime>,
    pub group: Arc<Group>,
    pub deadline: Deadline,
    /// The communicator that it comes from.
    pub parent: Option<Arc<Tracker>>,
    /// Whether that was healthy at first, so that its failure is news.
    heeds_parent: bool,
    link: Link,
}

impl<B: Backend> Communicator<B> {
    /// Makes a new communicator of the ranks that pass the same `color`, ordered by `key` and then
    /// by their rank here. Every rank must call it; one that passes no colour gets `None`.
    ///
    /// A failure ends only the communicator in which it happens, though all ranks of the job dump.
    /// On NCCL the new one shares this one's stream. So a failure there also ends any communicator
    /// with an operation behind the failed one, issued before the program was given the error.
    #[track_caller]
    pub fn split(&mut self, color: Option<u32>, key: i32) -> Result<Option<Self>, Error> {
        // The watchdog and the health page see a rank that is missing from a barrier.
        self.barrier()?;
        self.splits += 1;
        self.part(color, key).map_err(|error| self.tracker.give_up(error))
    }

    fn part(&self, color: Option<u32>, key: i32) -> Result<Option<Self>, Error> {
        let parent = &self.tracker.group;
        let id = derive(parent.id, [self.splits]);
        let all =
            Group { id, name: parent.name.clone(), members: parent.members.clone(), ..**parent };
        let wish = [color.map_or(-1, i64::from), key.into()];
        let wishes = Meeting::below(&self.tracker, all)?.share(wish)?;
        let Some(color) = color else { return Ok(None) };
        let mut ranks: Vec<_> =
            (0..parent.size()).filter(|rank| wishes[*rank as usize][0] == wish[0]).collect();
        ranks.sort_by_key(|rank| wishes[*rank as usize][1]);
        let name = format!("{}.{color}", self.splits);
        let group = parent.part(derive(id, [color.into()]), &name, &ranks);
        let meeting = Meeting::below(&self.tracker, group)?;
        Self::form(meeting, |meeting| B::split(&self.engine, meeting)).map(Some)
    }

    /// Makes a new communicator without the ranks `lost`, and aborts this one. It works after a
    /// failure too. Every other rank must call it with the same ranks; they keep their order.
    ///
    /// From NCCL 2.27, and if no rank's communicator has been aborted or has lost a connection, NCCL
    /// shrinks it. Otherwise the new one is built afresh.
    pub fn shrink(&mut self, lost: &[u32]) -> Result<Self, Error> {
        let parent = &self.tracker.group;
        if let Some(rank) =
            lost.iter().find(|rank| **rank >= parent.size() || **rank == parent.rank)
        {
            let size = parent.size();
            let why = format!("shrink: rank {rank} is not another of the {size} ranks");
            return Err(Error::Invalid(why));
        }
        let (lost, left): (Vec<_>, Vec<_>) = (0..parent.size()).partition(|r| lost.contains(r));
        let id = derive(!parent.id, lost.iter().copied().map(u64::from));
        self.tracker.retire();
        let meeting = Meeting::below(&self.tracker, parent.part(id, "shrunk", &left))?;
        let shrunk = Self::form(meeting, |meeting| B::shrink(&self.engine, &lost, meeting));
        self.tracker.close(false);
        shrunk
    }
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
    fn part(&self, id: u64, name: &str, ranks: &[u32]) -> Self {
        Self {
            id,
            name: format!("{}/{name}", self.name),
            members: ranks.iter().map(|rank| self.global(*rank)).collect(),
            rank: ranks.iter().take_while(|rank| **rank != self.rank).count() as u32,
        }
    }
}

impl Meeting {
    pub fn of_all(runtime: Arc<Runtime>) -> Result<Self, Error> {
        let (id, config) = (runtime.endpoint.job, &runtime.config);
        let members = (0..config.world_size).collect();
        let group = Group { id, name: "world".into(), members, rank: config.rank };
        Self::new(runtime, group)
    }

    fn new(runtime: Arc<Runtime>, group: Group) -> Result<Self, Error> {
        let group = Arc::new(group);
        let link = Link::open(runtime.endpoint.clone(), derive(group.id, []), group.clone())?;
        let deadline = Deadline::after(runtime.config.rendezvous_timeout);
        Ok(Self { runtime, group, deadline, parent: None, heeds_parent: false, link })
    }

    fn below(parent: &Arc<Tracker>, group: Group) -> Result<Self, Error> {
        let meeting = Self::new(parent.runtime.clone(), group)?;
        Ok(Self { parent: Some(parent.clone()), heeds_parent: !parent.is_failing(), ..meeting })
    }

    #[cfg(feature = "nccl")]
    pub fn is_called_off(&self) -> bool {
        self.heeds_parent && self.parent.as_ref().is_some_and(|parent| parent.is_failing())
    }

    /// Every member's `value`, once all have come.
    pub fn share<T: Pod>(&mut self, value: T) -> Result<Vec<T>, Error> {
        let mut all = vec![value; self.group.members.len()];
        let parent = self.parent.as_deref().filter(|_| self.heeds_parent);
        let shared =
            Errand::aside(&mut self.link, parent, self.deadline).share(cast_slice_mut(&mut all));
        self.link.may_reopen = shared.is_err();
        shared.map(|()| all).map_err(|error| match error {
            Error::PeerLost { peer, source } => {
                let step = format!("forming group {} with rank {peer}", self.group.name);
                Error::Rendezvous { step, source }
            }
            error => error,
        })
    }
}

fn derive(id: u64, parts: impl IntoIterator<Item = u64>) -> u64 {
    // This hash is fixed, as part of the page's format.
    let mix = |id, count| {
        Signature { op: Op::Other, count, data_type: DataType::Other, root: None }.hash_at(id)
    };
    parts.into_iter().fold(mix(id, 0), mix)
}
