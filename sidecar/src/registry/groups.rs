//! Sorts registered ranks into starts of a job. Pure.
//!
//! A command may start its ranks again at any time, and ranks of two starts must never be diagnosed
//! together. So later ones are pending, until they take the members' place.

use std::collections::BTreeMap;
use std::path::Path;

use rankwarden_protocol::{MAX_RANKS_PER_SLOT, Order, Rank};

use super::registration::Registration;

/// The ranks of one start.
pub type Group = BTreeMap<Rank, Registration>;

#[derive(Debug, Default)]
pub struct Groups {
    /// In an attached pod: the attempt that the operator has begun for the members.
    pub attempt: u32,
    pub members: Group,
    pub pending: Group,
    /// Whether more ranks can become members.
    pub is_open: bool,
}

pub fn world_size(group: &Group) -> Option<u32> {
    group.values().next().map(|rank| rank.world_size)
}

pub fn any_runs(group: &Group) -> bool {
    group.values().any(Registration::runs)
}

pub fn master_port(group: &Group) -> Option<u16> {
    group.values().map(|rank| rank.master_port).find(|port| *port != 0)
}

fn fits(group: &Group, new: &Registration) -> bool {
    !group.contains_key(&new.rank)
        && group.len() < MAX_RANKS_PER_SLOT as usize
        && world_size(group).is_none_or(|size| size == new.world_size)
}

impl Groups {
    /// Takes a new rank, with the attempt that an earlier agent has given it to.
    pub fn admit(&mut self, new: Registration, attempt: Option<u32>) {
        if let Some(attempt) = attempt.filter(|attempt| *attempt > self.attempt) {
            *self = Self { attempt, ..Self::default() };
        }
        let may_join = match attempt {
            Some(attempt) => attempt == self.attempt,
            None => self.is_open && self.pending.is_empty(),
        };
        if may_join && fits(&self.members, &new) {
            self.members.insert(new.rank, new);
        } else if attempt.is_none() {
            if !fits(&self.pending, &new) {
                self.pending.clear();
            }
            self.pending.insert(new.rank, new);
        }
    }

    /// Follows the operator's order to an attached pod.
    pub fn apply(&mut self, order: &Order) {
        if let Order::Watch { attempt } = *order
            && attempt != self.attempt
            && !self.pending.is_empty()
        {
            (self.attempt, self.members) = (attempt, std::mem::take(&mut self.pending));
        }
        self.is_open = *order == Order::Watch { attempt: self.attempt };
        // Ranks that started and died during the attempt failed because of it, and tell nothing new.
        if self.is_open && !any_runs(&self.pending) {
            self.pending.clear();
        }
    }

    pub fn all_mut(&mut self) -> impl Iterator<Item = &mut Registration> {
        self.members.values_mut().chain(self.pending.values_mut())
    }

    pub fn is_member(&self, dir: &Path) -> bool {
        self.members.values().any(|rank| rank.dir == dir)
    }

    pub fn contains(&self, dir: &Path) -> bool {
        self.is_member(dir) || self.pending.values().any(|rank| rank.dir == dir)
    }
}

#[cfg(test)]
impl Groups {
    /// With these ranks as attempt 1.
    pub fn watching(ranks: impl IntoIterator<Item = Registration>) -> Self {
        let mut groups = Self::default();
        for rank in ranks {
            groups.admit(rank, None);
        }
        groups.apply(&Order::Watch { attempt: 1 });
        groups
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rank(rank: Rank, pid: u32) -> Registration {
        Registration { pid, ..Registration::of(rank, 4) }
    }

    fn pids(group: &Group) -> Vec<u32> {
        group.values().map(|rank| rank.pid).collect()
    }

    #[test]
    fn ranks_of_two_starts_are_never_mixed() {
        let mut groups = Groups::watching([rank(0, 10)]);
        for rank in [rank(1, 11), rank(0, 20), rank(2, 22)] {
            groups.admit(rank, None);
        }
        assert_eq!((pids(&groups.members), pids(&groups.pending)), (vec![10, 11], vec![20, 22]));
        groups.admit(rank(0, 30), None);
        groups.apply(&Order::Watch { attempt: 1 });
        assert_eq!((pids(&groups.members), pids(&groups.pending)), (vec![10, 11], vec![30]));
        groups.apply(&Order::Watch { attempt: 2 });
        assert_eq!((groups.attempt, pids(&groups.members), groups.pending.len()), (2, vec![30], 0));
    }

    #[test]
    fn pending_ranks_that_die_while_the_attempt_stands_begin_no_other() {
        for (order, want) in [(Order::Watch { attempt: 1 }, 0), (Order::Wait, 1)] {
            let mut groups = Groups::watching([rank(0, 10)]);
            groups.admit(rank(0, 20).gone(1., 2.), None);
            groups.apply(&order);
            assert_eq!(groups.pending.len(), want);
        }
    }

    #[test]
    fn a_new_agent_finds_the_attempt_that_the_old_one_had() {
        let mut groups = Groups::default();
        for (pid, attempt) in [(10, Some(2)), (20, Some(3)), (30, None)] {
            groups.admit(rank(0, pid), attempt);
        }
        assert_eq!(
            (groups.attempt, pids(&groups.members), pids(&groups.pending)),
            (3, vec![20], vec![30])
        );
    }
}
