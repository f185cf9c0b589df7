//! How long collectives take and who comes late to them, as figures. This blames nobody: a rank
//! can be late because it has itself waited in another group.

use std::collections::BTreeMap;
use std::time::Duration;

use rankwarden_protocol::{Op, Rank, RankEvidence, Waited};

use crate::job::Job;
use crate::stall::straggler::shares_behind;

/// What ended this many microseconds before a rank's latest collective is left out. A group that is
/// used only at start-up would otherwise show for ever.
const RECENT: u64 = 60_000_000;

/// What the times of a job's latest collectives show.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Timing {
    /// The mean time that a rank spends in one collective, waiting for its peers included.
    pub durations: BTreeMap<Op, Duration>,
    /// The share of the time by which a rank comes after the median rank of a group, greatest first.
    pub lateness: Vec<(Rank, f64)>,
}

/// Sums up the times in the evidence of a job's ranks. It is empty if they gave none.
pub fn timing<'a>(world_size: u32, ranks: impl IntoIterator<Item = &'a RankEvidence>) -> Timing {
    let job = Job::new(world_size, ranks);
    let horizon = |rank| samples(rank).map(|it| it.at).max().unwrap_or(0).saturating_sub(RECENT);
    let horizons: Vec<_> = job.ranks.iter().copied().map(horizon).collect();

    let mut sums: BTreeMap<Op, (u64, u64)> = BTreeMap::new();
    for (rank, horizon) in job.ranks.iter().zip(&horizons) {
        for sample in samples(rank).filter(|it| it.at >= *horizon) {
            let (micros, count) = sums.entry(sample.op).or_default();
            *micros = micros.saturating_add(sample.micros);
            *count +=
                (u64::from(sample.more) + 1).saturating_sub(sample.untimed.count_ones().into());
        }
    }
    sums.retain(|_, (_, count)| *count > 0);
    let mean = |(op, (micros, count)): (Op, (u64, u64))| {
        (op, Duration::from_nanos(micros.saturating_mul(1000) / count))
    };

    let mut lateness: Vec<_> = job.ranks.iter().map(|it| (it.rank, 0_f64)).collect();
    for comm in &job.comms {
        for (member, behind) in comm.members.iter().zip(shares_behind(comm)) {
            if let Some((share, _)) = behind.filter(|(_, ended)| *ended >= horizons[member.index]) {
                let (_, worst) = &mut lateness[member.index];
                *worst = worst.max(share.min(1.));
            }
        }
    }
    lateness.retain(|(_, share)| *share > 0.);
    lateness.sort_by(|a, b| b.1.total_cmp(&a.1));
    Timing { durations: sums.into_iter().map(mean).collect(), lateness }
}

fn samples(rank: &RankEvidence) -> impl Iterator<Item = &Waited> {
    rank.comms.iter().filter_map(|comm| comm.position.as_ref()).flat_map(|it| &it.waited)
}

#[cfg(test)]
mod tests {
    use rankwarden_protocol::{CommState, Position};

    use super::*;

    /// Ten samples, one a second, the first of which ends at `from` seconds.
    fn comm(rank: Rank, op: Op, from: u64, millis: u64, more: u32) -> CommState {
        let sample = |seq| Waited {
            op,
            seq,
            more,
            micros: millis * 1000,
            at: (from + seq) * 1_000_000,
            ..Waited::default()
        };
        let position =
            Some(Position { waited: (0..10).map(sample).collect(), ..Position::default() });
        CommState { id: op.to_string(), size: 3, local_rank: rank, position, ..Default::default() }
    }

    #[test]
    fn a_block_counts_as_its_collectives_and_what_happened_at_start_up_is_left_out() {
        let ranks =
            [(0, 1000, 1), (1, 1000, 900), (2, 400, 900)].map(|(rank, lately, at_first)| {
                let comms = vec![
                    comm(rank, Op::AllReduce, 100, lately, 1),
                    comm(rank, Op::Barrier, 1, at_first, 0),
                ];
                RankEvidence { rank, comms, ..RankEvidence::default() }
            });
        let durations = [(Op::AllReduce, Duration::from_millis(400))].into();
        assert_eq!(timing(3, &ranks), Timing { durations, lateness: vec![(2, 0.6)] });
        assert_eq!(timing(3, &ranks[..2]).lateness, [], "a group is compared only as a whole");
    }
}
