//! All that is kept of one dump.

use std::collections::HashSet;

use rankwarden_protocol::{Frame, Moment, Rank, Timeline};

use super::entry::{Backend, Entry, EntryState};
use super::ring::{Ring, Track, is_bare_end};
use super::{Dump, Group, PgStatus};

/// A timeline reaches at least this far back from the oldest unfinished entry.
const LEAD_IN: usize = 24;

/// One dump, in some 16 bytes for each collective.
#[derive(Debug)]
pub struct Summary {
    pub(super) rank: Option<Rank>,
    pub(super) backend: Option<Backend>,
    pub(super) world_size: u32,
    pub(super) groups: Vec<Group>,
    /// One for each of `groups`.
    pub(super) tracks: Vec<Track>,
    pub(super) statuses: Vec<PgStatus>,
    pub(super) first_record: u64,
    /// How many entries it has ever recorded.
    pub(super) records: u64,
    /// When its first and its last entry were made.
    pub(super) span: Option<(u64, u64)>,
    pub(super) is_whole: bool,
    /// Whether a failed entry looks like a finished one.
    pub(super) hides_failures: bool,
    /// Whether its last entry is a send or a receive whose end cannot be seen.
    pub(super) ends_unseen: bool,
    /// Whether it shows that starts are recorded.
    pub(super) is_timed: bool,
    /// Whether `statuses` count from 0, as with nccl2 and later Gloo.
    pub(super) counts_from_zero: bool,
    /// Their `comm` is a place in `groups`.
    pub(super) moments: Vec<Moment>,
    pub(super) last_call: Vec<Frame>,
}

impl From<Dump> for Summary {
    fn from(mut dump: Dump) -> Self {
        let mut by_group: Vec<Vec<&Entry>> = vec![Vec::new(); dump.groups.len()];
        let mut start = 0;
        for (at, entry) in dump.entries.iter().enumerate() {
            // A program that destroys its groups and starts again uses their names again.
            if by_group[entry.group].last().is_some_and(|last| starts_again(last, entry)) {
                by_group[entry.group].clear();
                start = if dump.groups[entry.group].is_world() { at } else { start };
            }
            by_group[entry.group].push(entry);
        }
        let entries = &dump.entries[start..];
        let first_record = entries.first().map_or(0, |entry| entry.record);
        let is_gapless = entries.windows(2).all(|pair| pair[0].record + 1 == pair[1].record);
        let is_unused = dump.statuses.iter().all(|status| status.enqueued.is_none());
        let is_from_start = start > 0 || entries.first().map_or(is_unused, |e| e.record == 0);

        match_statuses(&mut dump.groups, &dump.statuses);
        dump.statuses.sort_by_key(|status| status.pg_id);
        let mut finished = Vec::with_capacity(entries.len());
        let tracks = dump.groups.iter().zip(&mut by_group).map(|(group, entries)| {
            entries.retain(|entry| entry.record >= first_record);
            let completed = status(&dump.statuses, group.pg_id).and_then(|s| s.completed);
            let ring = Ring { first_record, is_gapless, is_from_start, completed };
            Track::new(entries, ring, |record| finished.push(record))
        });
        let mut tracks: Vec<_> = tracks.collect();
        // PyTorch 2.2 does not number its records, so only the groups show that the ring wrapped.
        let is_whole = is_gapless && is_from_start && tracks.iter().all(|track| track.is_whole);
        for (track, entries) in tracks.iter_mut().zip(&by_group) {
            if !is_whole && entries.is_empty() {
                *track = Track::default();
            }
        }
        finished.sort();

        let is_gloo = dump.backend == Some(Backend::Gloo);
        let is_blind = |entry: &Entry| entry.retired && entry.state != EntryState::Completed;
        let is_nccl2 = dump.backend == Some(Backend::Nccl2);
        let shows_start = |entry: &Entry| {
            entry.state == EntryState::Started || (entry.duration.is_some() && !is_nccl2)
        };
        let lags = |entry: &Entry| entry.op_id.is_some_and(|id| id + 1 == entry.seq);
        Self {
            rank: dump.rank,
            backend: dump.backend,
            world_size: dump.world_size,
            tracks,
            first_record,
            records: entries.last().map_or(0, |entry| entry.record + 1),
            span: entries.first().zip(entries.last()).map(|(a, b)| (a.created, b.created)),
            is_whole,
            hides_failures: is_gloo && entries.iter().any(is_blind),
            ends_unseen: is_nccl2 && entries.last().is_some_and(|e| e.is_p2p && is_blind(e)),
            is_timed: !is_gloo && entries.iter().any(shows_start),
            counts_from_zero: is_nccl2 || (is_gloo && entries.iter().any(lags)),
            moments: moments(entries, &finished),
            groups: dump.groups,
            statuses: dump.statuses,
            last_call: dump.last_call,
        }
    }
}

impl Summary {
    /// When its first and its last entry were made, in nanoseconds since 1970.
    pub fn span(&self) -> Option<(u64, u64)> {
        self.span
    }

    /// The size of its job, if it lists the members of the default group.
    pub fn exact_world_size(&self) -> Option<u32> {
        let worlds = self.groups.iter().filter(|group| group.name.is_some() && group.is_world());
        let mut sizes = worlds.filter_map(|group| Some(group.members.as_ref()?.size()));
        sizes.find(|size| *size == self.world_size)
    }

    pub(super) fn has_unfinished(&self) -> bool {
        self.moments.iter().any(|moment| !moment.finished)
    }
}

/// Looks `pg_id` up in sorted `statuses`.
pub fn status(statuses: &[PgStatus], pg_id: Option<u64>) -> Option<PgStatus> {
    statuses.binary_search_by_key(&pg_id?, |status| status.pg_id).ok().map(|at| statuses[at])
}

fn starts_again(last: &Entry, next: &Entry) -> bool {
    next.seq < last.seq && (next.seq <= 1 || next.pg_id != last.pg_id)
}

/// Only entries say which `pg_id` a group has. But both `pg_id`s and names that are numbers grow
/// as groups are made, and a group is in `pg_config` and `pg_status` from its first use.
fn match_statuses(groups: &mut [Group], statuses: &[PgStatus]) {
    let mut ids: Vec<_> = statuses.iter().map(|status| status.pg_id).collect();
    ids.sort_unstable();
    let numbers = groups.iter().enumerate().map(|(at, group)| {
        let name = group.name.as_ref().filter(|name| name.len() < 8)?;
        Some((name.parse::<u32>().ok()?, at))
    });
    if let Some(mut order) = numbers.collect::<Option<Vec<_>>>().filter(|o| o.len() == ids.len()) {
        order.sort_unstable();
        let pairs = || order.iter().map(|(_, at)| *at).zip(ids.iter().copied());
        if pairs().all(|(at, id)| groups[at].pg_id.is_none_or(|known| known == id)) {
            return pairs().for_each(|(at, id)| groups[at].pg_id = Some(id));
        }
    }
    let taken: HashSet<_> = groups.iter().filter_map(|group| group.pg_id).collect();
    let is_complete = ids.len() == groups.len();
    ids.retain(|id| !taken.contains(id));
    let mut open: Vec<_> = groups.iter_mut().filter(|group| group.pg_id.is_none()).collect();
    if let Some(world) = open.iter().position(|group| group.is_world() && ids.first() == Some(&0)) {
        open.remove(world).pg_id = Some(ids.remove(0));
    }
    if let ([group], [id], true) = (&mut open[..], &ids[..], is_complete) {
        group.pg_id = Some(*id);
    }
}

fn moments(entries: &[Entry], finished: &[u64]) -> Vec<Moment> {
    let is_finished = |entry: &Entry| finished.binary_search(&entry.record).is_ok();
    let mut shown: Vec<_> = entries.iter().filter(|entry| !is_bare_end(entry)).collect();
    shown.dedup_by(|b, a| !a.is_p2p && !b.is_p2p && (a.group, a.seq) == (b.group, b.seq));
    let latest = shown.len().saturating_sub(Timeline::LENGTH);
    let oldest = shown.iter().position(|entry| !is_finished(entry));
    let from = oldest.map_or(latest, |oldest| oldest.saturating_sub(LEAD_IN).min(latest));
    let moments = shown[from..].iter().take(Timeline::LENGTH).map(|entry| Moment {
        comm: entry.group as u32,
        seq: if entry.is_p2p { entry.p2p_seq } else { entry.seq }.saturating_sub(1),
        signature: entry.signature(),
        finished: is_finished(entry),
        issued_at: entry.created,
        started_at: entry.started,
        finished_at: entry.completed,
    });
    moments.collect()
}
