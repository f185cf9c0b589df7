//! Who waits for whom, across all communicators.
//!
//! A rank waits for another if it has issued something that the other has not. That holds however
//! far hosts run ahead of their GPUs. The edges themselves, of which a large communicator has
//! millions, are never built: each rank only learns whether it waits and whether it is waited for.

use std::collections::BTreeMap;
use std::time::Duration;

use rankwarden_protocol::{
    Collective, GroupTimeout, Lane, Op, Position, Process, RankEvidence, Signature, Symptom,
    Unfinished, Wait,
};

use crate::death;
use crate::job::Positions::{self, Dumped};
use crate::job::{Comm, Job, Member, ranks_of};

/// As in [`Wait`].
type Operation = (Op, Option<u64>);

pub struct Waits {
    /// In the order of `Job::ranks`.
    pub roles: Vec<Role>,
    pub waits: Vec<Wait>,
}

/// One rank's part in the waiting.
#[derive(Clone, Copy, Default)]
pub struct Role {
    /// It waits for something that another rank has not issued.
    pub waits: bool,
    /// It has an unfinished collective, so whatever holds it up is not its own code.
    pub in_flight: bool,
    /// Another rank is or may be in the same collective, so it is not just a lost event.
    pub shares_collective: bool,
    /// It may be in a receive, or in a send that is not known to have finished.
    pub in_exchange: bool,
    /// A send of its own has not been received, though it may have finished.
    pub may_be_sending: bool,
    /// Its evidence is older than a peer's, which has finished a collective that it has not issued.
    pub stale: bool,
    /// It has operations whose end cannot be seen.
    pub unseen: bool,
    /// It holds several ranks of one communicator, so one may work while another waits.
    pub several: bool,
    /// The longest that any rank has waited for it.
    pub awaited: Option<Duration>,
    /// The shortest known timeout of the groups in which it waits.
    pub timeout: Option<GroupTimeout>,
}

impl Waits {
    pub fn of(job: &Job) -> Self {
        let mut waits = Self { roles: vec![Role::default(); job.ranks.len()], waits: Vec::new() };
        for comm in &job.comms {
            let mut indices: Vec<_> = comm.members.iter().map(|member| member.index).collect();
            indices.sort_unstable();
            indices.windows(2).for_each(|pair| waits.roles[pair[0]].several |= pair[0] == pair[1]);
            waits.find_stale(comm);
            waits.add_collectives(comm, job.positions);
            waits.add_point_to_point(comm, job.positions);
        }
        waits
    }

    fn add_collectives<'a>(&mut self, comm: &'a Comm<'a>, positions: Positions) {
        let may_wait =
            |(member, at): &(Member, &Position)| !is_through(member, at) && can_wait(member);
        let live: Vec<_> = comm.positions().filter(may_wait).collect();
        if live.is_empty() {
            return;
        }
        let mut least = BTreeMap::new();
        for lane in comm.lanes() {
            least
                .entry(lane.op)
                .or_insert_with(|| comm.positions().map(|(m, _)| m.issued(lane.op)).min());
        }
        let ahead_in =
            |member: &Member<'a>| member.lanes.iter().find(|l| Some(l.issued) > least[&l.op]);
        let place =
            |position: &Position| position.oldest().map(|oldest| (oldest.signature.op, oldest.seq));
        let mut counts = BTreeMap::new();
        live.iter()
            .filter_map(|(_, p)| place(p))
            .for_each(|place| *counts.entry(place).or_insert(0) += 1);
        let unknown = comm.size - comm.positions().count();
        // A dump's states lag, so a collective that one rank has finished is not stalled.
        if positions == Dumped
            && live.iter().all(|(member, _)| death::symptom(member.evidence).is_none())
        {
            let mut seen = BTreeMap::new();
            live.iter()
                .filter_map(|(_, p)| p.oldest())
                .for_each(|c| _ = seen.insert((c.signature.op, c.seq), c));
            for (place, collective) in seen {
                if comm.positions().any(|(_, p)| has_finished(p, &collective)) {
                    counts.remove(&place);
                }
            }
        }
        for (member, position) in &live {
            let role = &mut self.roles[member.index];
            role.unseen |= position.unfinished == Unfinished::Unseen;
            role.in_flight |= position.oldest().is_some();
            role.shares_collective |= place(position)
                .is_some_and(|place| counts.get(&place).is_some_and(|count| count + unknown > 1));
        }

        let mut waiters: Vec<_> =
            live.iter().copied().filter(|(m, _)| ahead_in(m).is_some()).collect();
        let mut most: BTreeMap<Option<Op>, u64> = BTreeMap::new();
        for lane in waiters.iter().flat_map(|(member, _)| member.lanes) {
            let most = most.entry(lane.op).or_default();
            *most = lane.issued.max(*most);
        }
        let is_behind = |member: &Member| most.iter().any(|(op, most)| member.issued(*op) < *most);
        let mut awaited: Vec<_> = comm.positions().map(|(m, _)| m).filter(is_behind).collect();
        if waiters.is_empty() {
            waiters = live.iter().copied().filter(|(_, p)| p.oldest().is_some()).collect();
            // Everyone else has joined, so they wait for the one rank whose position is unknown.
            if unknown == 1 {
                awaited.extend(comm.members.iter().filter(|m| m.state.position.is_none()));
            }
        }
        // A stopped process holds up a collective even after it has joined.
        awaited.extend(comm.members.iter().filter(|member| is_stopped(member.evidence)));

        let Some((member, example)) = waiters.first() else { return };
        let next = ahead_in(member)
            .and_then(|lane| Some(Collective { seq: least[&lane.op]?, signature: lane.last? }));
        let awaited_op = example.oldest().or(next).map(|it| (it.signature.op, Some(it.seq)));
        let waiters: Vec<_> = waiters.iter().map(|(member, _)| *member).collect();
        self.add(comm, awaited_op.unwrap_or((Op::Other, None)), &waiters, &awaited);
    }

    fn find_stale(&mut self, comm: &Comm) {
        if comm.is_level() {
            return;
        }
        // Aborting a collective looks like finishing it and all later ones.
        let sound = comm.positions().filter(|(m, p)| {
            p.oldest().is_some() || m.evidence.failure.is_none() && !m.state.closed
        });
        let mut joined_by_all: BTreeMap<Option<Op>, u64> = BTreeMap::new();
        let mut last_seen = None;
        for (member, position) in sound {
            let place = (std::ptr::from_ref(member.lanes), position.unfinished);
            if position.history.is_none() && last_seen.replace(place) == Some(place) {
                continue;
            }
            for lane in &position.lanes {
                let last = lane.last.zip(lane.issued.checked_sub(1));
                let last = last.map(|(signature, seq)| Collective { seq, signature });
                let history = position.history.iter().flatten().rev().filter(|_| lane.op.is_none());
                let before = position.oldest().filter(|c| lane.op == Some(c.signature.op));
                let before =
                    before.and_then(|c| Some(Collective { seq: c.seq.checked_sub(1)?, ..c }));
                let mut known = last.into_iter().chain(before).chain(history.copied());
                let proof = known.find(|c| needs_all(c) && has_finished(position, c));
                let count = joined_by_all.entry(lane.op).or_default();
                *count = proof.map_or(0, |proof| proof.seq.saturating_add(1)).max(*count);
            }
        }
        for (member, _) in comm.positions() {
            let is_behind = joined_by_all.iter().any(|(op, count)| member.issued(*op) < *count);
            self.roles[member.index].stale |= is_behind;
        }
    }

    /// Completion events of sends and receives cannot be trusted, so counts are paired instead.
    fn add_point_to_point(&mut self, comm: &Comm, positions: Positions) {
        let has_peers = |(_, p): &(Member, &Position)| {
            !p.is_outside_exchanges && p.peers.iter().flatten().next().is_some()
        };
        for (member, position) in
            comm.positions().filter(has_peers).filter(|(member, _)| can_wait(member))
        {
            let own = member.state.local_rank;
            for ours in position.peers.iter().flatten().filter(|counts| counts.peer != own) {
                let peer = comm.member(ours.peer);
                let Some((peer, theirs)) =
                    peer.and_then(|p| Some((p, p.state.position.as_ref()?.with_peer(own)?)))
                else {
                    // The peer's side is unknown, so this rank may be waiting for it.
                    self.roles[member.index].in_exchange = true;
                    continue;
                };
                // Files may count only unfinished operations, among which a queued receive can outlast its send.
                let posted = if positions == Dumped { ours.due_receives() } else { ours.receives };
                if posted > theirs.sends {
                    self.add(comm, (Op::Recv, None), &[member], &[peer]);
                } else if ours.sends > theirs.receives && ours.sending {
                    self.add(comm, (Op::Send, None), &[member], &[peer]);
                }
                // What is queued behind an unfinished collective holds nothing up.
                let (sends, receives) = (ours.due_sends(), ours.due_receives());
                let role = &mut self.roles[member.index];
                role.in_exchange |=
                    sends > ours.finished_sends() || receives > theirs.finished_sends();
                role.may_be_sending |= ours.sends > theirs.receives;
                role.unseen |= ours.sent.is_none() && positions != Dumped;
            }
        }
    }

    fn add(&mut self, comm: &Comm, (op, seq): Operation, waiters: &[Member], awaited: &[Member]) {
        let longest = waiters.iter().map(|member| waited(member.evidence)).max();
        for member in waiters {
            let role = &mut self.roles[member.index];
            role.waits |= !awaited.is_empty();
            role.timeout = role.timeout.into_iter().chain(member.state.timeout).min();
        }
        for member in awaited {
            let role = &mut self.roles[member.index];
            role.awaited = role.awaited.max(longest);
        }
        let ranks = |members: &[Member]| ranks_of(members.iter().map(|member| member.evidence));
        let waiters = ranks(waiters);
        let mut awaited = ranks(awaited);
        // A rank can be both, when it has run ahead of one peer and lags behind another.
        awaited.retain(|rank| waiters.binary_search(rank).is_err());
        self.waits.push(Wait { group: comm.name.clone(), op, seq, waiters, awaited });
    }
}

pub fn is_stopped(rank: &RankEvidence) -> bool {
    matches!(rank.process, Process::Stopped { .. })
}

/// A timeout looks like progress, but such a rank has waited as long as it could.
fn waited(rank: &RankEvidence) -> Duration {
    if death::symptom(rank) == Some(Symptom::Timeout) { Duration::MAX } else { rank.quiet }
}

/// A victim that has exited still counts as waiting.
fn can_wait(member: &Member) -> bool {
    let alive = member.evidence.process.exit().is_none() && !is_stopped(member.evidence);
    (alive && !member.state.closed) || death::symptom(member.evidence).is_some()
}

/// Some collectives, such as a small broadcast at its root, finish before all ranks have joined.
/// A failed one can look finished too.
fn is_through(member: &Member, position: &Position) -> bool {
    position.unfinished == Unfinished::Nothing && death::symptom(member.evidence).is_none()
}

/// Whether a collective can finish only once all ranks have joined it.
fn needs_all(collective: &Collective) -> bool {
    let Signature { op, count, .. } = collective.signature;
    op == Op::Barrier
        || count > 0 && matches!(op, Op::AllReduce | Op::AllGather | Op::ReduceScatter)
}

pub fn has_issued(position: &Position, collective: &Collective) -> bool {
    position.issued(None).max(position.issued(Some(collective.signature.op))) > collective.seq
}

/// Whether the rank is known to have finished `collective`.
pub fn has_finished(position: &Position, collective: &Collective) -> bool {
    let is_shared = position.lanes.iter().any(|lane| lane.op.is_none());
    let is_counted =
        |lane: &Lane| lane.op == Some(collective.signature.op) && lane.finished > collective.seq;
    position.lanes.iter().any(is_counted)
        || match position.unfinished {
            Unfinished::Nothing => has_issued(position, collective),
            Unfinished::Oldest(oldest) => {
                (is_shared || oldest.signature.op == collective.signature.op)
                    && oldest.seq > collective.seq
            }
            Unfinished::Unseen => false,
        }
}
