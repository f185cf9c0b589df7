//! The evidence of all ranks, joined by communicator.

use std::collections::HashMap;
use std::time::Duration;

use rankwarden_protocol::{
    Case, Clue, CommState, Fact, Lane, Op, Position, Rank, RankEvidence, rank_ranges, sorted_ranks,
};

/// A rank that has moved more recently than this may only have reported late.
pub const STILL: Duration = Duration::from_secs(1);

pub struct Job<'a> {
    pub world_size: u32,
    /// Whether the job has no more ranks than that.
    pub is_size_known: bool,
    /// Sorted by rank.
    pub ranks: Vec<&'a RankEvidence>,
    pub comms: Vec<Comm<'a>>,
    /// The job's own, and then those of each rank.
    pub clues: Vec<&'a Clue>,
    pub positions: Positions,
    /// Whether the only timeouts are those that `waiters` has assumed for ranks that died waiting.
    pub presumes_timeouts: bool,
}

/// Where the ranks' positions in their collectives come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Positions {
    /// Running ranks, together with how long each has been quiet.
    Measured,
    /// Dumps. They have no such times, their states can lag, and old entries have been overwritten.
    Dumped,
}

/// A communicator, with those of its ranks that reported.
pub struct Comm<'a> {
    pub id: &'a str,
    /// The program's name for it, or else its ranks, as in `[0-3]`, or else its id.
    pub name: String,
    pub size: usize,
    /// Sorted by local rank.
    pub members: Vec<Member<'a>>,
}

#[derive(Clone, Copy)]
pub struct Member<'a> {
    /// Its place in `Job::ranks`.
    pub index: usize,
    pub evidence: &'a RankEvidence,
    pub state: &'a CommState,
    /// Its lanes, shared with the previous member if they are equal. They mostly are, and the diagnosis
    /// of a large job is bound by how much memory it reads.
    pub lanes: &'a [Lane],
}

impl<'a> Job<'a> {
    pub fn new(world_size: u32, ranks: impl IntoIterator<Item = &'a RankEvidence>) -> Self {
        let mut ranks: Vec<_> = ranks.into_iter().filter(|r| r.rank < world_size).collect();
        ranks.sort_by_key(|r| r.rank);
        ranks.dedup_by_key(|r| r.rank);
        let mut by_id: HashMap<&str, Vec<Member>> = HashMap::new();
        for (index, evidence) in ranks.iter().enumerate() {
            for state in &evidence.comms {
                let members = by_id.entry(&state.id).or_default();
                let own = state.position.as_ref().map_or(&[][..], |position| &position.lanes);
                let lanes = members.last().map(|it| it.lanes).filter(|it| *it == own);
                members.push(Member { index, evidence, state, lanes: lanes.unwrap_or(own) });
            }
        }
        let mut by_id = Vec::from_iter(by_id);
        by_id.sort_unstable_by_key(|(id, _)| *id);
        let comms = by_id.into_iter().filter_map(|(id, members)| Comm::new(id, members)).collect();
        let clues = ranks.iter().flat_map(|rank| &rank.clues).collect();
        let positions = Positions::Measured;
        Self {
            world_size,
            is_size_known: true,
            ranks,
            comms,
            clues,
            positions,
            presumes_timeouts: false,
        }
    }

    pub fn of_case(case: &'a Case) -> Self {
        let job = Self::new(case.world_size, &case.ranks);
        let clues = case.clues.iter().chain(job.clues).collect();
        let is_size_known = case.is_size_known || !job.comms.is_empty();
        Self { clues, is_size_known, positions: Positions::Dumped, ..job }
    }

    /// Whether a rank has stayed in its position for long enough to be judged by it.
    pub fn is_still(&self, rank: &RankEvidence) -> bool {
        self.positions == Positions::Dumped || rank.quiet >= STILL
    }

    /// The clues whose fact is `wanted`.
    pub fn clues_with(&self, wanted: impl Fn(&Fact) -> bool) -> Vec<&'a Clue> {
        self.clues.iter().copied().filter(|clue| wanted(&clue.fact)).collect()
    }

    /// Whether every rank has reported.
    pub fn is_whole(&self) -> bool {
        self.ranks.len() == self.world_size as usize
    }

    /// The ranks that did not report.
    pub fn missing(&self) -> Vec<Rank> {
        let mut present = self.ranks.iter().map(|r| r.rank).peekable();
        (0..self.world_size).filter(|rank| present.next_if_eq(rank).is_none()).collect()
    }

    pub fn rank(&self, rank: Rank) -> Option<&'a RankEvidence> {
        self.ranks.binary_search_by_key(&rank, |r| r.rank).ok().map(|index| self.ranks[index])
    }

    /// The node of `ranks`, if they all run on the same one.
    pub fn shared_node(&self, ranks: &[Rank]) -> Option<String> {
        let mut nodes = ranks.iter().map(|rank| self.rank(*rank)?.node.as_ref());
        let first = nodes.next()??;
        nodes.all(|node| node == Some(first)).then(|| first.clone())
    }
}

impl<'a> Comm<'a> {
    /// Refuses members that cannot be one communicator, as when two share an id, and those that do
    /// not count the same operations.
    fn new(id: &'a str, mut members: Vec<Member<'a>>) -> Option<Self> {
        members.sort_by_key(|member| member.state.local_rank);
        let size = members.first()?.state.size;
        let fit = members.iter().all(|m| m.state.size == size && m.state.local_rank < size);
        let replays = |member: &Member| member.state.source.capabilities().graph_replays;
        let fit = fit && members.iter().all(|member| replays(member) == replays(&members[0]));
        let distinct = members.windows(2).all(|m| m[0].state.local_rank != m[1].state.local_rank);
        let name = members[0].state.name.clone().unwrap_or_else(|| {
            let ranks = ranks_of(members.iter().map(|member| member.evidence));
            let is_whole = members.len() == size as usize;
            if is_whole { format!("[{}]", rank_ranges(&ranks)) } else { id.into() }
        });
        (size > 1 && fit && distinct).then_some(Self { id, name, size: size as usize, members })
    }

    pub fn member(&self, local_rank: u32) -> Option<Member<'a>> {
        if self.members.len() == self.size {
            return self.members.get(local_rank as usize).copied();
        }
        let found = self.members.binary_search_by_key(&local_rank, |m| m.state.local_rank);
        found.ok().map(|at| self.members[at])
    }

    /// The members whose position is known.
    pub fn positions(&self) -> impl Iterator<Item = (Member<'a>, &'a Position)> + Clone + '_ {
        self.members.iter().filter_map(|member| Some((*member, member.state.position.as_ref()?)))
    }

    /// The lanes of all members, without most repeats.
    pub fn lanes(&self) -> impl Iterator<Item = &'a Lane> + '_ {
        self.runs().flat_map(|run| run[0].lanes)
    }

    /// Whether all members have issued the same number of each operation.
    pub fn is_level(&self) -> bool {
        let counts = |member: &Member<'a>| member.lanes.iter().map(|lane| (lane.op, lane.issued));
        self.runs().all(|run| counts(&run[0]).eq(counts(&self.members[0])))
    }

    /// Neighbours that share their lanes.
    fn runs(&self) -> impl Iterator<Item = &[Member<'a>]> {
        self.members.chunk_by(|a, b| std::ptr::eq(a.lanes, b.lanes))
    }
}

impl Member<'_> {
    pub fn issued(&self, op: Option<Op>) -> u64 {
        self.lanes.iter().find(|lane| lane.op == op).map_or(0, |lane| lane.issued)
    }
}

/// The sorted global ranks of some evidence.
pub fn ranks_of<'a>(ranks: impl IntoIterator<Item = &'a RankEvidence>) -> Vec<Rank> {
    sorted_ranks(ranks.into_iter().map(|r| r.rank))
}
