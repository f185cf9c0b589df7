//! Turns a job's dumps into the evidence of its ranks.

use rankwarden_protocol::{Case, CommState, Rank, RankEvidence, Timeline, Unfinished};

use super::Summary;
use super::entry::Backend;
use super::group::{JobGroup, Lag};
use super::grouping::match_groups;
use super::identify::{Identity, identify};
use super::select::select;

/// A warning names at most this many files.
const MAX_NAMED: usize = 3;

/// What a job's logs say.
#[derive(Clone, Copy, Debug, Default)]
pub struct LogFacts<'a> {
    /// How many ranks it has at least.
    pub world_size: u32,
    /// The ranks for which a collective failed, sorted.
    pub failed: &'a [Rank],
}

/// What a job's dumps say.
#[derive(Debug, Default)]
pub struct Joined {
    /// The ranks that left a dump.
    pub case: Case,
    /// The ranks whose number is a guess, with their files.
    pub guessed: Vec<(Rank, String)>,
    /// What was left out or guessed.
    pub warnings: Vec<String>,
}

/// Joins dumps, each given with its path.
pub fn join(dumps: Vec<(String, Summary)>, logs: LogFacts) -> Joined {
    let mut joined = Joined::default();
    let identities = identify(&dumps);
    let mut ranked = Vec::new();
    for ((path, summary), identity) in dumps.into_iter().zip(identities) {
        match identity {
            Identity::Known(rank) => ranked.push((rank, summary)),
            Identity::Guessed(rank) => {
                joined.guessed.push((rank, path));
                ranked.push((rank, summary));
            }
            Identity::Surplus => {
                joined.warnings.push(format!("{path}: left out: its rank is unknown"));
            }
        }
    }
    if !joined.guessed.is_empty() {
        let named = joined.guessed.iter().take(MAX_NAMED).map(|(_, path)| path.as_str());
        let more = joined.guessed.len().saturating_sub(MAX_NAMED);
        let more = if more > 0 { format!(" and {more} more") } else { String::new() };
        joined.warnings.push(format!(
            "{}{more}: the rank is unknown, so its number is a guess; end each dump's name \
             with its global rank",
            named.collect::<Vec<_>>().join(", ")
        ));
    }
    joined.case = evidence(select(ranked, &mut joined.warnings), logs);
    joined
}

fn evidence(mut dumps: Vec<(Rank, Summary)>, logs: LogFacts) -> Case {
    let sizes = dumps.iter().map(|(rank, summary)| summary.world_size.max(rank + 1));
    let world_size = sizes.fold(logs.world_size, u32::max);
    let any = |has: fn(&Summary) -> bool| dumps.iter().any(|(_, summary)| has(summary));
    let is_gloo = any(|summary| summary.backend == Some(Backend::Gloo));
    let is_timed = any(|summary| summary.is_timed);
    // The Gloo version that hides failures does not record sends and receives either.
    let records_p2p = !any(|summary| summary.hides_failures);

    let mut all_merged = match_groups(&mut dumps, world_size, logs.failed);
    let mut lags = vec![Lag::default(); dumps.len()];
    for merged in &mut all_merged {
        merged.renumber();
        merged.place_quiet();
        merged.reopen_failures();
        merged.catch_up(is_gloo, &mut lags);
    }
    // Once more, now that it is known whose states lag.
    all_merged.iter_mut().for_each(|merged| merged.catch_up(is_gloo, &mut lags));

    let mut earliest = vec![u64::MAX; dumps.len()];
    for member in all_merged.iter_mut().flat_map(|merged| &mut merged.ranks) {
        // A rank that stopped seeing its collectives finish did not see its exchanges finish either.
        if let Lag { is_shown: true, upto } = lags[member.dump] {
            member.track.exchanges.finish_before(upto);
        }
        earliest[member.dump] = earliest[member.dump].min(member.order().unwrap_or(u64::MAX));
    }
    let mut comms: Vec<_> = dumps.iter().map(|(_, s)| vec![None; s.groups.len()]).collect();
    for merged in all_merged {
        let positions = merged.positions(is_timed, records_p2p, &earliest);
        let JobGroup { id, name, size, ranks, .. } = merged;
        for (member, position) in ranks.iter().zip(positions) {
            let (id, name, local_rank) = (id.clone(), name.clone(), member.local_rank);
            comms[member.dump][member.slot] = Some(CommState {
                id,
                name,
                source: Default::default(),
                size,
                local_rank,
                closed: false,
                position,
                timeout: None,
            });
        }
    }
    let (ranks, timelines) = dumps.into_iter().zip(comms).map(|(d, comms)| rank(d, comms)).unzip();
    Case { world_size, ranks, timelines, ..Case::default() }
}

/// `comms` has a place for each of the dump's groups.
fn rank(
    (rank, summary): (Rank, Summary),
    comms: Vec<Option<CommState>>,
) -> (RankEvidence, Timeline) {
    let mut kept = 0..;
    let places: Vec<_> = comms.iter().map(|comm| comm.as_ref().and_then(|_| kept.next())).collect();
    let mut comms: Vec<_> = comms.into_iter().flatten().collect();
    let mut moments = summary.moments;
    moments.retain_mut(|moment| {
        let Some(place) = places[moment.comm as usize] else { return false };
        moment.comm = place;
        let position = comms[place as usize].position.as_ref();
        if let Some(position) = position.filter(|_| !moment.signature.op.is_point_to_point()) {
            moment.finished = match position.unfinished {
                Unfinished::Oldest(oldest) if position.history.is_some() => moment.seq < oldest.seq,
                Unfinished::Oldest(_) => moment.finished,
                Unfinished::Nothing | Unfinished::Unseen => true,
            };
        }
        true
    });
    let last = moments.last().filter(|_| summary.ends_unseen);
    if let Some(position) = last.and_then(|last| comms[last.comm as usize].position.as_mut())
        && position.unfinished == Unfinished::Nothing
    {
        position.unfinished = Unfinished::Unseen;
    }
    let evidence = RankEvidence {
        rank,
        operations: summary.records,
        comms,
        last_call: summary.last_call,
        ..RankEvidence::default()
    };
    (evidence, Timeline { rank, moments })
}
