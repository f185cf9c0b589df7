//! Compares all ranks' records of one group: one rank's ring can show what another's lacks.

use std::collections::{BTreeMap, HashMap};

use rankwarden_protocol::{Collective, Lane, Op, PeerCounts, Position, Signature, Unfinished};

use super::PgStatus;
use super::entry::{agree, needs_all};
use super::ring::{Call, Track};

/// A history holds this many collectives on each side of each place of interest.
const AROUND: u64 = 8;

/// One rank's records of a group.
pub struct GroupRank {
    /// The index of its dump in the job, and of the group in that dump.
    pub dump: usize,
    pub slot: usize,
    pub local_rank: u32,
    pub track: Track,
    /// How many operations it has enqueued and completed, by `pg_status`.
    pub status: Option<PgStatus>,
    pub first_record: u64,
    /// Whether its dump would list the group, had the rank ever used it.
    pub is_unlisted: bool,
    pub hides_failures: bool,
    /// Whether its log says that a collective failed, and its last entry is of this group.
    pub failed_here: bool,
}

impl GroupRank {
    /// The record of its oldest unfinished collective.
    pub fn order(&self) -> Option<u64> {
        self.track.oldest().map(|call| self.first_record + u64::from(call.record))
    }
}

/// How far a dump's states are behind what its rank has really done.
#[derive(Clone, Copy, Default)]
pub struct Lag {
    /// Whether a collective that must have finished reads as unfinished.
    pub is_shown: bool,
    /// The latest record that was found to have finished.
    pub upto: u64,
}

pub struct JobGroup {
    pub id: String,
    pub name: Option<String>,
    pub size: u32,
    /// Whether its ranks are listed, and not only those that were seen to use it.
    pub is_declared: bool,
    pub ranks: Vec<GroupRank>,
}

impl JobGroup {
    fn tracks(&self) -> impl Iterator<Item = &Track> + Clone {
        self.ranks.iter().map(|member| &member.track)
    }

    fn takes_numbers(&self) -> bool {
        self.tracks().any(|track| track.exchanges.take_numbers)
    }

    /// Renumbers the collectives where sends and receives have used sequence numbers too. Rings that
    /// have wrapped can only be aligned at their last finished collective.
    pub fn renumber(&mut self) {
        if !self.takes_numbers() {
            return;
        }
        let is_whole = self.tracks().all(|track| track.is_whole);
        let level = self.tracks().map(|track| track.done).max().unwrap_or(0);
        for track in self.ranks.iter_mut().map(|s| &mut s.track).filter(|t| t.issued.is_some()) {
            let before = if is_whole { 0 } else { level - track.done } as u64;
            track.calls.iter_mut().zip(1..).for_each(|(call, n)| call.seq = before + n);
            track.issued = Some(before + track.calls.len() as u64);
            track.waited.clear();
        }
    }

    /// Infers the position of the ranks whose rings have no entry of this group.
    pub fn place_quiet(&mut self) {
        let has_p2p = self.tracks().any(|track| track.exchanges.any);
        let seen = self.tracks().filter(|track| !track.calls.is_empty() || track.exchanges.any);
        let finished = seen.filter_map(Track::finished).max();
        let is_busy = self.tracks().any(|track| track.oldest().is_some());
        let counts = |member: &GroupRank| {
            member.status.map(|s| (s.completed.unwrap_or(0), s.enqueued.unwrap_or(0)))
        };
        // `pg_status` counts sends and receives too. If it has counted only collectives, no rank has
        // completed more than another has enqueued.
        let all = || self.ranks.iter().filter_map(counts);
        let fit = all().map(|(done, _)| done).max() <= all().map(|(_, issued)| issued).min();
        for member in self.ranks.iter_mut().filter(|member| member.track.calls.is_empty()) {
            let place = match (counts(member), finished) {
                // A ring that is switched off is as empty as that of a rank that has done nothing.
                _ if member.track.issued == Some(0) && !member.track.exchanges.any => {
                    let is_off = member.status.is_none() && finished.is_some_and(|done| done > 1);
                    (!is_off).then_some((0, 0))
                }
                _ if member.track.issued.is_some() => continue,
                (Some((done, issued)), _) if !has_p2p && (fit || finished.is_some()) => {
                    Some((done, issued))
                }
                // With nothing in flight, it is at the others' last finished collective.
                (Some((done, issued)), _) if done == issued => {
                    Some((finished.unwrap_or(0), finished.unwrap_or(0)))
                }
                (None, Some(0)) if member.is_unlisted => Some((0, 0)),
                // If no rank has anything in flight, nobody waits here, whatever the count is.
                (None, level) if !is_busy => level.map(|level| (level, level)),
                _ => None,
            };
            member.track.issued = None;
            if let Some((done, issued)) = place {
                member.track.place(done, issued);
            }
        }
    }

    /// Gloo in PyTorch 2.13 marks failed collectives as retired. This reopens those that some rank
    /// never issued, and the last one of a rank whose log shows a failure.
    pub fn reopen_failures(&mut self) {
        let issued = || self.tracks().filter_map(|track| track.issued);
        let (least, most) = (issued().min().unwrap_or(0), issued().max());
        let lacks_one = self.ranks.len() < self.size as usize || !self.is_declared;
        let all_failed = self.ranks.iter().all(|member| member.failed_here);
        for member in self.ranks.iter_mut().filter(|member| member.hides_failures) {
            let track = &mut member.track;
            let is_last = |call: &Call| Some(call.seq) == track.issued;
            let failed = track.calls[..track.done].iter().position(|call| {
                let needs_all = needs_all(track.collective(call).signature.op);
                let is_fatal = member.failed_here && (lacks_one || all_failed);
                (call.seq > least && (needs_all || is_last(call)))
                    || (is_fatal && Some(call.seq) == most)
            });
            track.done = failed.unwrap_or(track.done);
        }
    }

    /// Marks as finished all entries before a collective that needs every rank and that another rank
    /// has finished. That collective itself may be stuck in its last step, so it is marked only if all
    /// other ranks have finished it, or if this rank's states lag elsewhere too.
    pub fn catch_up(&mut self, is_gloo: bool, lags: &mut [Lag]) {
        let mut finished: Vec<_> = self.tracks().filter_map(Track::finished).collect();
        finished.sort_unstable();
        let (Some(most), Some(others)) = (finished.last(), finished.get(1)) else { return };
        let is_complete = finished.len() == self.size as usize;
        for member in &mut self.ranks {
            let track = &mut member.track;
            let is_alone =
                |call: &Call| is_complete && call.seq <= *others && track.started != Some(true);
            let needs_all = |call: &Call| needs_all(track.collective(call).signature.op);
            // Gloo has no GPU that could hold one rank back from what all others have finished.
            let proof = track.calls[track.done..].iter().rposition(|call| {
                call.seq <= *most && (needs_all(call) || (is_gloo && is_alone(call)))
            });
            let Some(proof) = proof.map(|proof| track.done + proof) else { continue };
            let lag = &mut lags[member.dump];
            lag.is_shown |= proof > track.done && needs_all(&track.calls[proof]);
            if lag.is_shown || is_alone(&track.calls[proof]) {
                (track.done, track.started) = (proof + 1, None);
                lag.upto = lag.upto.max(member.first_record + u64::from(track.calls[proof].record));
            }
        }
    }

    /// One for each rank. `earliest` has each dump's least [`GroupRank::order`].
    pub fn positions(
        &self,
        is_timed: bool,
        records_p2p: bool,
        earliest: &[u64],
    ) -> Vec<Option<Position>> {
        let is_whole = self.tracks().all(|track| track.is_whole);
        let is_comparable = is_whole || !self.takes_numbers();
        let (agreed, first_mismatch) = self.compare();
        let focus = first_mismatch.or(self.tracks().filter_map(Track::finished).min()).unwrap_or(0);
        let is_timed = is_timed && !self.tracks().any(|track| track.is_untimed);
        let has_unnamed = self.tracks().any(|track| track.exchanges.by_peer.contains_key(&None));
        let can_pair = records_p2p && self.is_declared && (self.size == 2 || !has_unnamed);
        let position = |member: &GroupRank| {
            let track = &member.track;
            let issued = track.issued?;
            let complete = |call: &Call| {
                let own = track.collective(call);
                let common = agreed.get(&own.seq).filter(|common| agree(**common, own.signature));
                Collective { signature: common.copied().unwrap_or(own.signature), ..own }
            };
            let oldest = track.oldest().map(complete).map(|oldest| match agreed.get(&oldest.seq) {
                Some(&signature) if oldest.signature.op == Op::Other => {
                    Collective { signature, ..oldest }
                }
                _ => oldest,
            });
            let places = [focus, track.finished()?, issued];
            let near = |call: &&Call| places.iter().any(|at| call.seq.abs_diff(*at) <= AROUND);
            let last = track.calls.last().filter(|call| call.seq == issued).map(complete);
            let lane = Lane { issued, last: last.map(|last| last.signature), ..Lane::default() };
            let is_unseen = !can_pair && track.exchanges.has_unfinished();
            let idle = if is_unseen { Unfinished::Unseen } else { Unfinished::Nothing };
            Some(Position {
                lanes: (issued > 0).then_some(lane).into_iter().collect(),
                unfinished: oldest.map_or(idle, Unfinished::Oldest),
                order: member.order(),
                started: track.started.filter(|_| is_timed),
                waited: track.waited.clone(),
                peers: can_pair.then(|| peers(member, is_whole, earliest[member.dump])),
                history: is_comparable
                    .then(|| track.calls.iter().filter(near).map(complete).collect()),
                ..Position::default()
            })
        };
        self.ranks.iter().map(position).collect()
    }

    /// One rank's signature for each collective, and the first on which another's does not agree.
    fn compare(&self) -> (HashMap<u64, Signature>, Option<u64>) {
        let mut agreed = HashMap::new();
        let mut first_mismatch = None;
        for track in self.tracks() {
            for Collective { seq, signature } in track.calls.iter().map(|c| track.collective(c)) {
                if signature.op == Op::Other {
                    continue;
                }
                let common = agreed.entry(seq).or_insert(signature);
                if *common != signature && !agree(*common, signature) {
                    first_mismatch = Some(seq.min(first_mismatch.unwrap_or(seq)));
                } else if common.count == 0 {
                    *common = signature;
                }
            }
        }
        (agreed, first_mismatch)
    }
}

/// Totals pair up only if no ring has lost any. Otherwise the unfinished ones are counted.
fn peers(member: &GroupRank, is_whole: bool, earliest: u64) -> Vec<PeerCounts> {
    let mut peers: BTreeMap<u32, PeerCounts> = BTreeMap::new();
    for (peer, tally) in &member.track.exchanges.by_peer {
        // A peer goes unnamed only in a group of two.
        let peer = peer.unwrap_or(member.local_rank ^ 1);
        let open = tally.unfinished.each_ref().map(|records| records.len() as u64);
        let [sends, receives] = if is_whole { tally.all } else { open };
        let counts = peers.entry(peer).or_insert(PeerCounts { peer, ..PeerCounts::default() });
        counts.sends += sends;
        counts.receives += receives;
        counts.sending |= open[0] > 0;
        *counts.sent.get_or_insert(0) += sends - open[0];
        for (queued, records) in counts.queued.iter_mut().zip(&tally.unfinished) {
            *queued += records.iter().filter(|record| **record > earliest).count() as u64;
        }
    }
    peers.into_values().filter(|counts| counts.sends + counts.receives > 0).collect()
}
