//! Where each GPU stands, when hosts have run ahead and every rank has issued everything.
//!
//! A rank's *front* is the earliest of its unfinished collectives, on any communicator. A collective
//! waits for the members whose front is another. That leads to a GPU that does not start its front,
//! to a collective with all its members in it, or round in a cycle.

use std::collections::BTreeMap;
use std::time::Duration;

use rankwarden_protocol::{
    Cause, Collective, Op, Position, Rank, Unfinished, Verdict, Wait, name_ranks,
};

use crate::cite::{self, MAX_CITED, subject};
use crate::job::{Comm, Job, Member, Positions, ranks_of};
use crate::waits::{Role, has_finished, has_issued, is_stopped};

/// A communicator's index, and a collective on it.
type CollectiveId = (usize, Op, u64);

#[derive(Clone, Copy)]
struct Front<'a> {
    place: CollectiveId,
    collective: Collective,
    position: &'a Position,
}

pub struct Fronts<'a> {
    job: &'a Job<'a>,
    roles: &'a [Role],
    /// In the order of `Job::ranks`; `None` unless the rank is surely held there.
    of_rank: Vec<Option<Front<'a>>>,
    /// The ranks that are held at each place.
    at: BTreeMap<CollectiveId, Vec<usize>>,
}

impl<'a> Fronts<'a> {
    pub fn of(job: &'a Job<'a>, roles: &'a [Role]) -> Self {
        let mut unfinished = vec![Vec::new(); job.ranks.len()];
        for (at, comm) in job.comms.iter().enumerate() {
            for (member, position) in comm.positions() {
                let Some(collective) = position.oldest() else { continue };
                let place = (at, collective.signature.op, collective.seq);
                unfinished[member.index].push(Front { place, collective, position });
            }
        }
        let mut has_ended = BTreeMap::new();
        let front = |(index, fronts): (usize, Vec<Front<'a>>)| {
            let (rank, role) = (job.ranks[index], roles[index]);
            let positions = || rank.comms.iter().map(|comm| comm.position.as_ref());
            // Entries that a dump's ring has dropped are older than a finished entry in it.
            let has_past =
                |p: &Position| p.history.iter().flatten().any(|past| has_finished(p, past));
            let is_past = job.positions == Positions::Dumped && positions().flatten().any(has_past);
            let sees_all =
                positions().all(|p| p.map_or(is_past, |p| p.unfinished != Unfinished::Unseen));
            let is_ordered = fronts.len() == 1 || fronts.iter().all(|f| f.position.order.is_some());
            let moves = rank.process.exit().is_none() && !job.is_still(rank);
            let is_elsewhere = moves || role.several || role.stale || is_stopped(rank);
            let front = fronts.iter().min_by_key(|front| front.position.order).copied()?;
            // If another member has finished it, this rank's own end may just not have been seen.
            let has_ended = !front.place.1.has_root()
                && *has_ended.entry(front.place).or_insert_with(|| {
                    job.comms[front.place.0]
                        .positions()
                        .any(|(_, p)| has_finished(p, &front.collective))
                });
            let runs_another =
                fronts.iter().any(|f| f.place != front.place && f.position.started == Some(true));
            (sees_all && is_ordered && !is_elsewhere && !has_ended && !runs_another)
                .then_some(front)
        };
        let of_rank: Vec<_> = unfinished.into_iter().enumerate().map(front).collect();
        let mut at: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (index, front) in of_rank.iter().enumerate() {
            front.inspect(|front| at.entry(front.place).or_default().push(index));
        }
        Self { job, roles, of_rank, at }
    }

    /// Ranks whose GPU has not started its front, in which a peer's GPU waits.
    pub fn stuck_gpus(&self) -> Option<Verdict> {
        let stuck: Vec<_> =
            self.at.iter().filter_map(|(place, held)| self.stuck_at(*place, held)).collect();
        // A GPU that has only just been given its work is no part of this stall.
        let longest =
            stuck.iter().flat_map(|(ranks, _)| ranks).map(|index| self.quiet(*index)).max()?;
        let is_long = |index: &&usize| self.quiet(**index) >= longest / 2;
        let (held, waiters) =
            stuck.iter().find(|(ranks, _)| ranks.iter().any(|index| is_long(&index)))?;
        let (what, comm) = (self.describe(held[0]), &self.job.comms[self.front(held[0]).place.0]);
        let ranks = self.ranks(held.iter().filter(is_long).copied());
        let (its, wait) =
            (cite::agree(&ranks, "its GPU", "their GPUs"), cite::agree(waiters, "waits", "wait"));
        let summary = format!(
            "{} enqueued {what}, but {its} never started it, while {} {wait} in it.",
            subject(&ranks),
            name_ranks(waiters)
        );
        let mut verdict = Verdict::new(Cause::GpuStuck, summary);
        verdict.group = Some(comm.name.clone());
        let detail =
            "nothing earlier is unfinished on any communicator, so other work holds the GPU";
        verdict.cite(format!("collectives of {}", name_ranks(&ranks)), detail);
        verdict.culprit_ranks =
            self.ranks(stuck.iter().flat_map(|(held, _)| held).filter(is_long).copied());
        Some(verdict)
    }

    /// Those of `held` that have not started `place`, and the ranks that wait in it.
    fn stuck_at(&self, place: CollectiveId, held: &[usize]) -> Option<(Vec<usize>, Vec<Rank>)> {
        let (comm, collective) = (&self.job.comms[place.0], self.front(held[0]).collective);
        let is_in_it = |index: &usize| self.front(*index).position.started == Some(true);
        let waiters = self.ranks(held.iter().copied().filter(is_in_it));
        let is_stuck = |index: &usize| {
            self.front(*index).position.started == Some(false) && !self.roles[*index].in_exchange
        };
        let stuck: Vec<_> = held.iter().copied().filter(is_stuck).collect();
        // A rooted collective may not need this rank. It does if all other ranks have reached it.
        let long = stuck.iter().map(|index| self.quiet(*index)).max()? / 2;
        let came = comm.positions().filter(|(member, p)| {
            let is_in_it = p.oldest() == Some(collective) && p.started == Some(true);
            (is_in_it || has_finished(p, &collective)) && member.evidence.quiet >= long
        });
        let is_needed = !place.1.has_root() || came.count() + 1 == comm.size;
        (!stuck.is_empty() && !waiters.is_empty() && is_needed).then_some((stuck, waiters))
    }

    /// Collectives of several groups that wait for each other.
    pub fn cycle(&self) -> Option<Verdict> {
        let mut graph = petgraph::graphmap::DiGraphMap::<CollectiveId, ()>::new();
        for (from, to, _) in self.at.keys().flat_map(|place| self.waits_of(*place)) {
            graph.add_edge(from, to, ());
        }
        let mut cycles = petgraph::algo::kosaraju_scc(&graph);
        cycles.retain(|places| places.len() > 1);
        cycles.iter_mut().for_each(|places| places.sort_unstable());
        let places = cycles.into_iter().min()?;
        let mut edges: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (from, to, index) in places.iter().flat_map(|place| self.waits_of(*place)) {
            if places.binary_search(&to).is_ok() {
                edges.entry((from, to)).or_default().push(index);
            }
        }
        let culprits = self.ranks(edges.values().flatten().copied());
        let mut groups: Vec<_> =
            places.iter().map(|place| &*self.job.comms[place.0].name).collect();
        groups.sort_unstable();
        groups.dedup();
        groups.truncate(MAX_CITED);
        let summary = format!(
            "{} wait for each other in a cycle, because they use groups {} in different orders.",
            subject(&culprits),
            groups.join(", ")
        );
        let mut verdict = Verdict::new(Cause::Deadlock, summary);
        for ((from, _), held) in edges.iter().take(2 * MAX_CITED) {
            let (who, first) =
                (name_ranks(&self.ranks(held.iter().copied())), self.describe(held[0]));
            let detail =
                format!("{} waits for {who}, held in {first}", self.describe(self.at[from][0]));
            verdict.cite("the cycle", detail);
        }
        Some(Verdict { culprit_ranks: culprits, ..verdict })
    }

    /// Who waits for whom by their fronts, which counts cannot show once all has been issued.
    pub fn waits(&self) -> Vec<Wait> {
        let wait = |(place, held): (&CollectiveId, &Vec<usize>)| Wait {
            group: self.job.comms[place.0].name.clone(),
            op: place.1,
            seq: Some(place.2),
            waiters: self.ranks(held.iter().copied()),
            awaited: self.ranks(self.waits_of(*place).map(|(.., index)| index)),
        };
        self.at.iter().map(wait).collect()
    }

    /// A collective that all its members are in and that still does not finish, and those members.
    pub fn all_joined(&self) -> Option<(String, Vec<Rank>)> {
        let is_full = |(place, held): &(&CollectiveId, &Vec<usize>)| {
            held.len() == self.job.comms[place.0].size
                && held.iter().all(|index| !self.roles[*index].in_exchange)
        };
        let mut full = self.at.iter().filter(is_full).peekable();
        let what = self.describe(full.peek()?.1[0]);
        Some((what, self.ranks(full.flat_map(|(_, held)| held).copied())))
    }

    /// The members that `place` waits for because they are held on another communicator.
    fn waits_of(
        &self,
        place: CollectiveId,
    ) -> impl Iterator<Item = (CollectiveId, CollectiveId, usize)> {
        let comm: &Comm = &self.job.comms[place.0];
        let is_running = |index: &usize| self.front(*index).position.started != Some(false);
        let waits = self.at[&place].iter().any(is_running);
        let collective = self.front(self.at[&place][0]).collective;
        comm.positions().filter(move |_| waits).filter_map(
            move |(Member { index, .. }, position)| {
                let front =
                    self.of_rank[index].filter(|front| front.position.started != Some(false))?;
                let is_earlier =
                    |it: Collective| it.seq <= collective.seq && it.signature.op == place.1;
                let is_to_come =
                    !has_issued(position, &collective) || position.oldest().is_some_and(is_earlier);
                (is_to_come && front.place.0 != place.0).then_some((place, front.place, index))
            },
        )
    }

    fn front(&self, index: usize) -> Front<'a> {
        self.of_rank[index].expect("a rank that is held has a front")
    }

    fn quiet(&self, index: usize) -> Duration {
        self.job.ranks[index].quiet
    }

    fn describe(&self, index: usize) -> String {
        let Front { place, collective, .. } = self.front(index);
        format!("{} of group {}", cite::collective(&collective), self.job.comms[place.0].name)
    }

    fn ranks(&self, indices: impl Iterator<Item = usize>) -> Vec<Rank> {
        ranks_of(indices.map(|index| self.job.ranks[index]))
    }
}
