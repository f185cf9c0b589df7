//! Which slot holds which ranks in one attempt.

use std::collections::{BTreeMap, BTreeSet};

use rankwarden_protocol::{MAX_RANKS_PER_SLOT, Rank, Slot, sorted_ranks};

/// The ranks that a slot says its own command has started.
#[derive(Debug)]
pub struct Claim {
    pub world_size: u32,
    /// Each with the serial number of the report that first claimed it.
    ranks: BTreeMap<Rank, u64>,
}

/// The slots that are diagnosed together, and their ranks.
#[derive(Debug, Default)]
pub struct Membership {
    /// Each list is sorted.
    ranks: BTreeMap<Slot, Vec<Rank>>,
    /// By rank. Its length is the world size.
    slots: Vec<Option<Slot>>,
    held: u32,
    /// The slots that have reported processes which do not belong to this world.
    pub outsiders: BTreeSet<Slot>,
    /// Whether two slots claim the same rank of it, as when each trains alone.
    pub has_overlap: bool,
}

/// Whether so many slots could hold a world of this size. No slot gets to claim a million ranks.
pub fn is_plausible(world_size: u32, slots: usize) -> bool {
    (1..=slots.saturating_mul(MAX_RANKS_PER_SLOT as usize)).contains(&(world_size as usize))
}

impl Claim {
    /// Ranks that were in the slot's `earlier` claim keep their serial numbers.
    pub fn new(world_size: u32, ranks: &[Rank], earlier: Option<&Self>, serial: u64) -> Self {
        let earlier = earlier.filter(|claim| claim.world_size == world_size);
        let first_claimed = |rank| *earlier.and_then(|it| it.ranks.get(rank)).unwrap_or(&serial);
        Self { world_size, ranks: ranks.iter().map(|rank| (*rank, first_claimed(rank))).collect() }
    }

    /// Whether it is for exactly these ranks, which are sorted.
    pub fn is_for(&self, world_size: u32, ranks: &[Rank]) -> bool {
        self.world_size == world_size && self.ranks.keys().eq(ranks)
    }

    pub fn ranks(&self) -> Vec<Rank> {
        self.ranks.keys().copied().collect()
    }
}

impl Membership {
    /// Of the `reporting` slots, those that are not among the `members` become outsiders.
    pub fn new(
        world_size: u32,
        members: impl IntoIterator<Item = (Slot, Vec<Rank>)>,
        reporting: impl Iterator<Item = Slot>,
    ) -> Self {
        let ranks: BTreeMap<_, _> = members.into_iter().collect();
        let mut slots = vec![None; world_size as usize];
        for (slot, own) in &ranks {
            for rank in own {
                slots[*rank as usize] = Some(*slot);
            }
        }
        let outsiders = reporting.filter(|slot| !ranks.contains_key(slot)).collect();
        let held = ranks.values().map(Vec::len).sum::<usize>() as u32;
        Self { ranks, slots, held, outsiders, has_overlap: false }
    }

    /// The members are the slots that claim this world size and were first to claim all their ranks.
    pub fn from_claims(world_size: u32, claims: &BTreeMap<Slot, Option<&Claim>>) -> Self {
        let candidates = claims.iter().filter_map(|(slot, claim)| Some((*slot, (*claim)?)));
        let candidates: Vec<_> = candidates.filter(|(_, it)| it.world_size == world_size).collect();
        let mut earliest = vec![u64::MAX; world_size as usize];
        for (rank, serial) in candidates.iter().flat_map(|(_, claim)| &claim.ranks) {
            earliest[*rank as usize] = earliest[*rank as usize].min(*serial);
        }
        let was_first = |claim: &Claim| {
            claim.ranks.iter().all(|(rank, serial)| earliest[*rank as usize] == *serial)
        };
        let members = candidates.iter().filter(|(_, claim)| was_first(claim));
        let members = members.map(|(slot, claim)| (*slot, claim.ranks()));
        let membership = Self::new(world_size, members, claims.keys().copied());
        Self { has_overlap: membership.ranks.len() < candidates.len(), ..membership }
    }

    pub fn has_same_members(&self, other: &Self) -> bool {
        self.slots == other.slots
    }

    pub fn world_size(&self) -> u32 {
        self.slots.len() as u32
    }

    /// Whether every rank has a slot.
    pub fn is_complete(&self) -> bool {
        self.held == self.world_size()
    }

    pub fn members(&self) -> impl ExactSizeIterator<Item = Slot> {
        self.ranks.keys().copied()
    }

    pub fn ranks_of(&self, slot: Slot) -> &[Rank] {
        self.ranks.get(&slot).map_or(&[], Vec::as_slice)
    }

    /// The ranks of these slots, sorted.
    pub fn ranks_of_all(&self, slots: &[Slot]) -> Vec<Rank> {
        sorted_ranks(slots.iter().flat_map(|it| self.ranks_of(*it)).copied())
    }

    pub fn slot_of(&self, rank: Rank) -> Option<Slot> {
        *self.slots.get(rank as usize)?
    }
}
