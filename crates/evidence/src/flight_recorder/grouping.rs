//! Matches the process groups of different ranks' dumps.

use std::collections::{BTreeMap, HashMap};
use std::mem;

use rankwarden_protocol::Rank;

use super::group::{GroupRank, JobGroup};
use super::ring::Track;
use super::summary::status;
use super::{Group, Members, PgStatus, Summary};

/// The index of a dump in the job, and of a group in that dump.
type GroupIndex = (usize, usize);

/// Groups that were split from one parent can share a name. Groups without names can share their
/// ranks, and are told apart by their order.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum GroupKey {
    Named(String, Option<Members>),
    Nameless(Members, usize),
    /// PyTorch 2.2 says nothing by which to match a subgroup with another rank's.
    Private(GroupIndex),
}

/// Takes the tracks out of `dumps`, which are sorted by rank. `failed` is sorted too.
pub fn match_groups(
    dumps: &mut [(Rank, Summary)],
    world_size: u32,
    failed: &[Rank],
) -> Vec<JobGroup> {
    declare(dumps, world_size);
    let mut groups: BTreeMap<GroupKey, Vec<GroupIndex>> = BTreeMap::new();
    for (dump, (_, summary)) in dumps.iter().enumerate() {
        let mut slots: Vec<_> = summary.groups.iter().enumerate().collect();
        slots.sort_by_key(|(_, group)| group.pg_id);
        let mut alike: HashMap<&Members, usize> = HashMap::new();
        for (slot, group) in slots {
            let key = match (&group.name, &group.members) {
                (Some(name), members) => GroupKey::Named(name.clone(), members.clone()),
                (None, Some(members)) => {
                    let nth = alike.entry(members).and_modify(|nth| *nth += 1).or_default();
                    GroupKey::Nameless(members.clone(), *nth)
                }
                (None, None) => GroupKey::Private((dump, slot)),
            };
            groups.entry(key).or_default().push((dump, slot));
        }
    }
    let from_zero = dumps.iter().any(|(_, summary)| summary.counts_from_zero);
    let mut uses: HashMap<String, usize> = HashMap::new();
    let all_merged = groups.into_values().map(|places| {
        let mut merged = gather(dumps, &places, failed, from_zero);
        let nth = uses.entry(merged.id.clone()).and_modify(|nth| *nth += 1).or_insert(1);
        if *nth > 1 {
            merged.id = format!("{}#{nth}", merged.id);
        }
        merged
    });
    all_merged.collect()
}

/// Fills in the members that a dump does not list, from what other dumps do.
fn declare(dumps: &mut [(Rank, Summary)], world_size: u32) {
    let world = Members::new((0..world_size).map(|rank| Some(rank.into())));
    let mut listed: HashMap<String, Vec<Members>> = HashMap::new();
    for group in dumps.iter().flat_map(|(_, summary)| &summary.groups) {
        if let (Some(name), Some(members)) = (&group.name, &group.members) {
            let known = listed.entry(name.clone()).or_default();
            known.extend((!known.contains(members)).then(|| members.clone()));
        }
    }
    for (rank, summary) in dumps {
        for group in summary.groups.iter_mut().filter(|group| group.members.is_none()) {
            let lists = group.name.as_ref().and_then(|name| listed.get(name)).into_iter().flatten();
            let ours = lists.into_iter().find(|members| members.local_rank(*rank).is_some());
            group.members = ours.or(world.as_ref().filter(|_| group.is_world())).cloned();
        }
    }
}

fn gather(
    dumps: &mut [(Rank, Summary)],
    places: &[GroupIndex],
    failed: &[Rank],
    zero: bool,
) -> JobGroup {
    let group = dumps[places[0].0].1.groups[places[0].1].clone();
    // A group without entries has the same `pg_id` as on a peer that made the same groups.
    let guide = places.iter().find_map(|(dump, slot)| {
        let summary = &dumps[*dump].1;
        Some((summary.groups[*slot].pg_id?, ids(summary)))
    });
    let mut found: Vec<(GroupIndex, u32, bool)> = Vec::new();
    if let Some(members) = &group.members {
        for (rank, local_rank) in members.iter().zip(0..) {
            let Ok(dump) = dumps.binary_search_by_key(&rank, |(rank, _)| *rank) else { continue };
            let listed = places.binary_search_by_key(&dump, |(dump, _)| *dump).ok();
            let place =
                listed.map_or_else(|| (dump, add(&mut dumps[dump].1, &group)), |at| places[at]);
            found.push((place, local_rank, listed.is_none()));
        }
    } else {
        found.extend(places.iter().zip(0..).map(|(place, local)| (*place, local, false)));
    }
    let ranks = found.into_iter().map(|((dump, slot), local_rank, is_new)| {
        let (rank, summary) = &mut dumps[dump];
        let is_free = |id: u64| summary.groups.iter().all(|group| group.pg_id != Some(id));
        let borrowed = || guide.as_ref().filter(|(id, all)| *all == ids(summary) && is_free(*id));
        let pg_id = summary.groups[slot].pg_id.or_else(|| borrowed().map(|(id, _)| *id));
        let count = |number: Option<u64>| number.map(|number| number + u64::from(zero));
        let status = status(&summary.statuses, pg_id);
        let status = status.map(|it| PgStatus {
            enqueued: count(it.enqueued),
            completed: count(it.completed),
            ..it
        });
        let track = mem::take(&mut summary.tracks[slot]);
        let last = track.calls.last().map(|call| summary.first_record + u64::from(call.record));
        let is_last = last.is_some_and(|record| record + 1 == summary.records);
        GroupRank {
            dump,
            slot,
            local_rank,
            track,
            status,
            first_record: summary.first_record,
            is_unlisted: is_new && !summary.hides_failures,
            hides_failures: summary.hides_failures,
            failed_here: is_last && failed.binary_search(rank).is_ok(),
        }
    });
    let ranks: Vec<_> = ranks.collect();
    // If a rank waits in a group with no other known member, the group has an unknown one.
    let is_busy =
        ranks.iter().any(|s| s.track.oldest().is_some() || s.track.exchanges.has_unfinished());
    let seen = (ranks.len() as u32).max(if is_busy { 2 } else { 1 });
    let is_described = !["", "undefined"].contains(&group.description.as_str());
    JobGroup {
        id: group.name.clone().unwrap_or(format!("pg {}", group.pg_id.unwrap_or_default())),
        size: group.members.as_ref().map_or(seen, Members::size),
        is_declared: group.members.is_some(),
        name: if is_described { Some(group.description) } else { group.name },
        ranks,
    }
}

fn ids(summary: &Summary) -> Vec<u64> {
    summary.statuses.iter().map(|status| status.pg_id).collect()
}

/// Gives a rank a group that its peers list it in.
fn add(summary: &mut Summary, group: &Group) -> usize {
    let pg_id = group.is_world().then_some(0);
    summary.groups.push(Group { pg_id, members: None, ..group.clone() });
    let mut track = Track::default();
    (track.is_whole, track.issued) = (summary.is_whole, summary.is_whole.then_some(0));
    summary.tracks.push(track);
    summary.groups.len() - 1
}
