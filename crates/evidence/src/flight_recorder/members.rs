//! A group's ranks. Every dump lists the whole job's, so they are stored as arithmetic sequences.

use rankwarden_protocol::{MAX_RANKS, Rank};

/// Global ranks, in the order of their local ranks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Members(Vec<Run>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Run {
    first: Rank,
    step: u32,
    len: u32,
}

impl Members {
    /// `None` if there are none, or if one is no rank.
    pub fn new(ranks: impl IntoIterator<Item = Option<u64>>) -> Option<Self> {
        let mut runs: Vec<Run> = Vec::new();
        for (at, rank) in ranks.into_iter().enumerate() {
            let rank = rank.filter(|rank| (*rank).max(at as u64) < MAX_RANKS.into())? as Rank;
            match runs.last_mut() {
                Some(run) if run.len == 1 && rank > run.first => {
                    (run.step, run.len) = (rank - run.first, 2);
                }
                Some(run) if rank == run.first + run.step * run.len => run.len += 1,
                _ => runs.push(Run { first: rank, step: 1, len: 1 }),
            }
        }
        (!runs.is_empty()).then_some(Self(runs))
    }

    /// Reads `[0, 1]`.
    pub fn parse(text: &str) -> Option<Self> {
        let numbers = text.as_bytes().split(|byte| !byte.is_ascii_digit());
        let add = |sum: u64, digit: &u8| sum.checked_mul(10)?.checked_add((digit - b'0').into());
        Self::new(numbers.filter(|n| !n.is_empty()).map(|n| n.iter().try_fold(0, add)))
    }

    pub fn size(&self) -> u32 {
        self.0.iter().map(|run| run.len).sum()
    }

    /// One more than the greatest.
    pub fn end(&self) -> Rank {
        self.0.iter().map(|run| run.first + run.step * (run.len - 1) + 1).max().unwrap_or(0)
    }

    pub fn iter(&self) -> impl Iterator<Item = Rank> + '_ {
        self.0.iter().flat_map(|run| (0..run.len).map(|at| run.first + run.step * at))
    }

    pub fn local_rank(&self, rank: Rank) -> Option<u32> {
        let mut before = 0;
        for run in &self.0 {
            let offset = rank.checked_sub(run.first);
            match offset.filter(|offset| offset % run.step == 0 && offset / run.step < run.len) {
                Some(offset) => return Some(before + offset / run.step),
                None => before += run.len,
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::pickle::tests::seeded())]

        #[test]
        fn runs_keep_every_rank_in_its_place(ranks in prop::collection::vec(0..40u32, 1..30)) {
            let members = Members::parse(&format!("{ranks:?}")).unwrap();
            prop_assert_eq!(&members.iter().collect::<Vec<_>>(), &ranks);
            prop_assert_eq!(members.end(), ranks.iter().max().unwrap() + 1);
            for rank in 0..41 {
                let place = ranks.iter().position(|other| *other == rank);
                prop_assert_eq!(members.local_rank(rank), place.map(|place| place as u32));
            }
        }
    }

    #[test]
    fn a_list_that_is_empty_or_impossible_is_unknown() {
        assert_eq!(Members::parse("[]"), None);
        assert_eq!(Members::parse("[0, 99999999999999999999999]"), None);
    }
}
