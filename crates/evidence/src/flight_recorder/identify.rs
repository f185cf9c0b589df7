//! Finds the rank of each dump, which PyTorch does not record. A number in the path gives it, if it
//! fits the groups that the dump lists. Otherwise those groups may have only one rank in common.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use rankwarden_protocol::{MAX_RANKS, Rank};

use super::Summary;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Identity {
    Known(Rank),
    /// It could be any of several ranks without a dump, and is given this one.
    Guessed(Rank),
    /// Every rank that it could be has a dump already.
    Surplus,
}

/// A run of digits in a path.
struct Number {
    value: Option<Rank>,
    /// It follows the word "rank", and not "node rank".
    is_labelled: bool,
    /// No letter touches it, as they would in a hash or a host name.
    stands_alone: bool,
}

pub fn identify(dumps: &[(String, Summary)]) -> Vec<Identity> {
    let mut ranks: Vec<_> = dumps.iter().map(|(_, summary)| summary.rank).collect();
    // A folder that holds every dump says nothing of any.
    let shared = shared_folder(dumps.iter().map(|(path, _)| path.as_str()));
    let mut families: BTreeMap<String, Vec<(usize, Vec<Number>)>> = BTreeMap::new();
    for (at, (path, _)) in dumps.iter().enumerate().filter(|(at, _)| ranks[*at].is_none()) {
        let (shape, numbers) = split(&path[if dumps.len() > 1 { shared } else { 0 }..]);
        families.entry(shape).or_default().push((at, numbers));
    }
    for family in families.values() {
        let found = by_node(family, dumps).or_else(|| by_number(family, dumps));
        family.iter().zip(found.into_iter().flatten()).for_each(|((at, _), r)| ranks[*at] = r);
    }
    by_membership(ranks, dumps)
}

/// Among paths that differ only in their numbers, finds the number that is the rank.
fn by_number(
    family: &[(usize, Vec<Number>)],
    dumps: &[(String, Summary)],
) -> Option<Vec<Option<Rank>>> {
    let columns = family[0].1.iter().enumerate().filter_map(|(column, number)| {
        let fitting = family.iter().map(|(at, numbers)| {
            numbers[column].value.filter(|rank| {
                let summary = &dumps[*at].1;
                // Where no group shows the job's size, a process id would fit too.
                let is_checked = summary.world_size > 0 || number.is_labelled;
                summary.could_be(*rank) && (is_checked || (*rank as usize) < 2 * dumps.len())
            })
        });
        let ranks: Vec<_> = fitting.collect();
        let distinct = ranks.iter().flatten().collect::<HashSet<_>>().len();
        let all_fit = ranks.iter().all(Option::is_some);
        let is_plausible = distinct > 1 || (number.stands_alone && family.len() == 1);
        let is_rank = (number.is_labelled && distinct > 0) || (all_fit && is_plausible);
        is_rank.then_some(((all_fit && number.is_labelled, distinct, column), ranks))
    });
    columns.max_by_key(|(score, _)| *score).map(|(_, ranks)| ranks)
}

/// Paths such as `node1/trace_3`, which number each node's ranks from 0.
fn by_node(
    family: &[(usize, Vec<Number>)],
    dumps: &[(String, Summary)],
) -> Option<Vec<Option<Rank>>> {
    let values = |column: usize| -> BTreeSet<_> {
        family.iter().map(|(_, numbers)| numbers[column].value).collect()
    };
    let mut varying = (0..family[0].1.len()).map(|c| (c, values(c))).filter(|(_, v)| v.len() > 1);
    let ((outer, nodes), (inner, locals)) = (varying.next()?, varying.next_back()?);
    let nodes: Vec<_> = nodes.into_iter().collect();
    let ranks = family.iter().map(|(at, numbers)| {
        let node = nodes.binary_search(&numbers[outer].value).ok()?;
        let local = numbers[inner].value.filter(|local| (*local as usize) < locals.len())?;
        let rank = Rank::try_from(node * locals.len()).ok()?.checked_add(local)?;
        let summary = &dumps[*at].1;
        let fills_job = summary.world_size as usize == nodes.len() * locals.len();
        (fills_job && family.len() == summary.world_size as usize && summary.could_be(rank))
            .then_some(Some(rank))
    });
    ranks.collect()
}

fn by_membership(mut ranks: Vec<Option<Rank>>, dumps: &[(String, Summary)]) -> Vec<Identity> {
    let open = |ranks: &[Option<Rank>]| -> Vec<_> {
        (0..dumps.len()).filter(|at| ranks[*at].is_none()).collect()
    };
    for at in open(&ranks) {
        ranks[at] = only(dumps[at].1.candidates());
    }
    let mut taken: HashSet<_> = ranks.iter().flatten().copied().collect();
    for at in open(&ranks) {
        ranks[at] = only(dumps[at].1.candidates().filter(|rank| !taken.contains(rank)));
        taken.extend(ranks[at]);
    }
    let identities = ranks.iter().zip(dumps).map(|(rank, (_, summary))| {
        let mut guess = || summary.candidates().find(|rank| taken.insert(*rank));
        rank.map(Identity::Known).or_else(|| guess().map(Identity::Guessed))
    });
    identities.map(|identity| identity.unwrap_or(Identity::Surplus)).collect()
}

fn only(mut ranks: impl Iterator<Item = Rank>) -> Option<Rank> {
    ranks.next().filter(|_| ranks.next().is_none())
}

impl Summary {
    fn could_be(&self, rank: Rank) -> bool {
        let fits = self.groups.iter().zip(&self.tracks).all(|(group, track)| {
            let local = group.members.as_ref().map(|members| members.local_rank(rank));
            let own = track.exchanges.own;
            local.is_none_or(|local| local.is_some() && own.is_none_or(|own| local == Some(own)))
        });
        fits && rank < self.ceiling()
    }

    fn ceiling(&self) -> Rank {
        if self.world_size > 0 { self.world_size } else { MAX_RANKS }
    }

    fn candidates(&self) -> impl Iterator<Item = Rank> + '_ {
        let lists = self.groups.iter().filter_map(|group| group.members.as_ref());
        let smallest = lists.min_by_key(|members| members.size());
        let any = 0..if smallest.is_none() { self.ceiling() } else { 0 };
        let listed = smallest.into_iter().flat_map(|members| members.iter());
        listed.chain(any).filter(|rank| self.could_be(*rank))
    }
}

/// The length of the folder with which all of `paths` begin.
fn shared_folder<'a>(mut paths: impl Iterator<Item = &'a str>) -> usize {
    let first = paths.next().unwrap_or_default().as_bytes();
    let common = |path: &str| first.iter().zip(path.bytes()).take_while(|(a, b)| *a == b).count();
    let shared = &first[..paths.map(common).min().unwrap_or(0)];
    shared.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1)
}

/// A path with a NUL for each number, and the numbers.
fn split(path: &str) -> (String, Vec<Number>) {
    let (mut shape, mut numbers) = (String::new(), Vec::new());
    let mut rest = path;
    while let Some(start) = rest.find(|c: char| c.is_ascii_digit()) {
        let (before, from) = rest.split_at(start);
        let digits = from.find(|c: char| !c.is_ascii_digit()).unwrap_or(from.len());
        let (digits, after) = from.split_at(digits);
        let label = before.trim_end_matches(['_', '-', '.', '=', ' ', '/']).to_ascii_lowercase();
        numbers.push(Number {
            value: digits.parse().ok(),
            is_labelled: label
                .strip_suffix("rank")
                .is_some_and(|kind| !kind.trim_end_matches(['_', '-']).ends_with("node")),
            stands_alone: !before.ends_with(char::is_alphabetic)
                && !after.starts_with(char::is_alphabetic),
        });
        shape.extend([&before.replace('\0', ""), "\0"]);
        rest = after;
    }
    (shape + &rest.replace('\0', ""), numbers)
}
