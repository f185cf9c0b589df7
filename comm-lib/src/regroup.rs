//! Splitting a communicator, and shrinking one after a failure.

use crate::group::{Group, derive};
use crate::setup::GroupSetup;
use crate::{Backend, Communicator, Error};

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
        let choice = [color.map_or(-1, i64::from), key.into()];
        let choices = GroupSetup::below(&self.tracker, all)?.share(choice)?;
        let Some(color) = color else { return Ok(None) };
        let mut ranks: Vec<_> =
            (0..parent.size()).filter(|rank| choices[*rank as usize][0] == choice[0]).collect();
        ranks.sort_by_key(|rank| choices[*rank as usize][1]);
        let name = format!("{}.{color}", self.splits);
        let group = parent.part(derive(id, [color.into()]), &name, &ranks);
        let setup = GroupSetup::below(&self.tracker, group)?;
        Self::form(setup, |setup| B::split(&self.engine, setup)).map(Some)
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
            let why = format!(
                "shrink: rank {rank} must be one of the {size} ranks, and not the calling rank"
            );
            return Err(Error::Invalid(why));
        }
        let (lost, left): (Vec<_>, Vec<_>) = (0..parent.size()).partition(|r| lost.contains(r));
        let id = derive(!parent.id, lost.iter().copied().map(u64::from));
        self.tracker.retire();
        let setup = GroupSetup::below(&self.tracker, parent.part(id, "shrunk", &left))?;
        let shrunk = Self::form(setup, |setup| B::shrink(&self.engine, &lost, setup));
        self.tracker.close(false);
        shrunk
    }
}
