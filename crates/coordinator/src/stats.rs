//! What a running attempt looks like from outside, for metrics and status. No decision follows from it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rankwarden_diagnosis::{Finding, Urgency, timing};
use rankwarden_protocol::{Exit, Op, Process, Rank, RankEvidence, Source};

use crate::timing::REPORT_TTL;
use crate::view::View;
use crate::{hints, stragglers};

/// Setting up takes a few collectives. A rank that has issued this many is training, and the pauses
/// before that teach nothing.
pub const START_UP_OPERATIONS: u64 = 16;
/// Lateness is given for this many ranks at most, so that it does not grow with the job.
const LATEST: usize = 4;
/// A smaller share of the time than this is jitter.
const LATE: f64 = 0.02;

/// A running attempt, as last seen. Its size does not depend on the job's.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AttemptStats {
    /// How many ranks have a report that counts.
    pub reporting: u32,
    /// Whether any of them shows a communicator or an operation.
    pub sees_collectives: bool,
    /// Where the collectives of the first rank that has run any are read from.
    pub sources: BTreeSet<Source>,
    /// Whether any of them is past the collectives of its start-up.
    pub is_under_way: bool,
    /// The operations that were issued while this coordinator watched, in the mean over all ranks.
    pub operations: f64,
    /// The step that the trainer has reported.
    pub step: Option<u64>,
    /// Whether a trainer says that it is in a phase, such as a checkpoint.
    pub is_in_phase: bool,
    /// How long ranks have waited for one that does not move.
    pub oldest_wait: Duration,
    /// When the job came to stand still or a rank died, in Unix seconds.
    pub trouble_since: Option<f64>,
    /// The mean time in one collective.
    pub durations: BTreeMap<Op, Duration>,
    /// The few latest ranks, the latest first.
    pub late: Vec<LateRank>,
}

/// A rank that comes to its collectives after the others.
#[derive(Clone, Debug, PartialEq)]
pub struct LateRank {
    /// The rank.
    pub rank: Rank,
    /// Its node.
    pub node: Option<String>,
    /// By what share of the time it comes after its group's median rank.
    pub share: f64,
}

#[derive(Debug, Default)]
pub(crate) struct StatsCollector {
    pub stats: AttemptStats,
    /// By rank. Only differences count, so a rank that reports late or again adds no jump.
    issued: Vec<Option<u64>>,
    /// Whether `trouble_since` is that of more than the gap between two collectives.
    is_troubled: bool,
    /// The current round of times, and the last that brought any.
    round: u64,
    timed_round: u64,
}

impl StatsCollector {
    pub fn follow(&mut self, finding: &Finding, ranks: &[&RankEvidence], view: &View) {
        let (world_size, stats) = (view.membership.world_size(), &mut self.stats);
        stats.reporting = ranks.len() as u32;
        stats.sees_collectives = ranks.iter().any(|it| it.operations > 0 || !it.comms.is_empty());
        if let Some(rank) = ranks.iter().find(|it| it.operations > 0 && !it.comms.is_empty()) {
            stats.sources = rank.comms.iter().map(|comm| comm.source).collect();
        }
        stats.is_under_way = ranks.iter().any(|it| it.operations >= START_UP_OPERATIONS);
        stats.step = hints::step(ranks);
        stats.is_in_phase = hints::is_any_in_phase(ranks);
        self.count(ranks, world_size);
        self.date(&finding.urgency, ranks, view.now.unix);
        self.time(ranks, world_size, view.age);
    }

    pub fn forget_ranks(&mut self) {
        self.issued.clear();
    }

    fn count(&mut self, ranks: &[&RankEvidence], world_size: u32) {
        self.issued.resize(world_size as usize, None);
        for rank in ranks {
            let last = self.issued.get_mut(rank.rank as usize);
            if let Some(before) = last.and_then(|it| it.replace(rank.operations)) {
                let more = rank.operations.saturating_sub(before);
                self.stats.operations += more as f64 / f64::from(world_size);
            }
        }
    }

    fn date(&mut self, urgency: &Urgency, ranks: &[&RankEvidence], now: f64) {
        let dead_for = |rank: &&RankEvidence| match rank.process {
            Process::Exited { exit, since } if exit != Exit::SUCCESS => Some(since),
            _ => None,
        };
        let ago = |age: Duration| now - age.as_secs_f64();
        let earlier = self.stats.trouble_since.filter(|_| self.is_troubled);
        (self.stats.trouble_since, self.is_troubled) = match urgency {
            Urgency::Healthy => (None, false),
            Urgency::Stalled(stall) => (Some(ago(stall.waited)), stall.waited >= REPORT_TTL),
            // A stall that ends in a timeout began with the stall.
            Urgency::Fatal { .. } => {
                let died = ago(ranks.iter().filter_map(dead_for).max().unwrap_or_default());
                (Some(earlier.map_or(died, |it| it.min(died))), true)
            }
        };
        self.stats.oldest_wait = match urgency {
            Urgency::Stalled(stall) if stall.waiting => stall.waited,
            _ => Duration::ZERO,
        };
    }

    /// Reads the times once in each round, at its end, when the most reports have them.
    fn time(&mut self, ranks: &[&RankEvidence], world_size: u32, age: Duration) {
        let round = age.as_secs() / stragglers::period(world_size).as_secs();
        if std::mem::replace(&mut self.round, round) == round {
            return;
        }
        let timing = timing(world_size, ranks.iter().copied());
        if !timing.durations.is_empty() {
            self.timed_round = round;
        } else if round <= self.timed_round + 2 {
            return;
        }
        let node = |rank| ranks.iter().find(|it| it.rank == rank)?.node.clone();
        let late = timing.lateness.into_iter().take(LATEST).filter(|(_, share)| *share >= LATE);
        self.stats.late =
            late.map(|(rank, share)| LateRank { rank, node: node(rank), share }).collect();
        self.stats.durations = timing.durations;
    }
}

#[cfg(test)]
mod tests {
    use rankwarden_diagnosis::Stall;
    use rankwarden_protocol::{CommState, Position, Waited};

    use super::*;

    const fn s(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    #[test]
    fn a_rank_that_is_heard_late_or_starts_again_adds_no_jump_to_the_operations() {
        let mut collector = StatsCollector::default();
        let mut after = |counts: &[u64]| {
            let rank =
                |(rank, &operations)| RankEvidence { rank, operations, ..Default::default() };
            let ranks: Vec<_> = (0..).zip(counts).map(rank).collect();
            collector.count(&ranks.iter().collect::<Vec<_>>(), 2);
            collector.stats.operations
        };
        let assessment =
            [&[1000][..], &[1010, 5000], &[], &[1020, 5010], &[0, 5010]].map(&mut after);
        assert_eq!(assessment, [0., 5., 5., 15., 15.]);
    }

    #[test]
    fn trouble_dates_from_the_death_or_from_the_stall_that_led_to_it() {
        let process = Process::Exited { exit: Exit::Code(1), since: s(1) };
        let dead = RankEvidence { process, ..RankEvidence::default() };
        for (waited, began) in [(s(2), 100.), (s(60), 40.)] {
            let mut collector = StatsCollector::default();
            collector.date(
                &Urgency::Stalled(Stall { waited, waiting: true, ..Stall::default() }),
                &[],
                100.,
            );
            assert_eq!(collector.stats.oldest_wait, waited);
            collector.date(&Urgency::Fatal { patience: s(0) }, &[&dead], 101.);
            assert_eq!(collector.stats.trouble_since, Some(began));
        }
    }

    #[test]
    fn of_many_late_ranks_only_the_latest_are_kept_and_not_for_ever() {
        let size = 16_384;
        let rank = |rank: u32| {
            let micros = if rank < 1000 { 1000 + u64::from(rank) } else { 1_000_000 };
            let waited =
                vec![Waited { op: Op::AllReduce, micros, at: 1_000_000, ..Waited::default() }];
            let position = Some(Position { waited, ..Position::default() });
            let comms = vec![CommState { size, local_rank: rank, position, ..Default::default() }];
            RankEvidence { rank, comms, ..RankEvidence::default() }
        };
        let (ranks, mut collector) =
            ((0..size).map(rank).collect::<Vec<_>>(), StatsCollector::default());
        let mut late = |ranks: &[RankEvidence], age| {
            collector.time(&ranks.iter().collect::<Vec<_>>(), size, s(age));
            collector.stats.late.iter().map(|it| it.rank).collect::<Vec<_>>()
        };
        assert!(late(&ranks, 119).is_empty());
        assert_eq!(late(&ranks, 120), [0, 1, 2, 3]);
        assert_eq!(late(&[], 360), [0, 1, 2, 3]);
        assert!(late(&[], 480).is_empty());
    }
}
