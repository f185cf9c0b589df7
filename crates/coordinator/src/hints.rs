//! What a trainer says about itself: its phase, which sets a deadline, and its step. Time in a
//! debugger counts as a phase with no limit.

use std::time::Duration;

use rankwarden_protocol::{RankEvidence, TrainerPhase, Verdict, format_duration, truncate};

use crate::deadline::{Deadline, Limit};

/// The live ranks that are in a phase.
fn in_phase<'a>(
    ranks: &[&'a RankEvidence],
) -> impl Iterator<Item = (&'a RankEvidence, &'a TrainerPhase)> {
    let live = ranks.iter().filter(|rank| rank.process.exit().is_none());
    live.filter_map(|rank| Some((*rank, rank.phase.as_ref()?)))
}

fn in_debugger<'a>(ranks: &[&'a RankEvidence]) -> Option<&'a RankEvidence> {
    ranks.iter().copied().find(|rank| rank.in_debugger && rank.process.exit().is_none())
}

pub fn is_any_in_phase(ranks: &[&RankEvidence]) -> bool {
    in_phase(ranks).next().is_some() || in_debugger(ranks).is_some()
}

/// How long a stall may have lasted in the ranks' phases; zero if there are none.
pub fn longest_limit(ranks: &[&RankEvidence]) -> Duration {
    let limit = |phase: &TrainerPhase| phase.timeout.map_or(Duration::MAX, Duration::from_millis);
    let phases = ranks.iter().filter_map(|rank| rank.phase.as_ref()).map(limit);
    phases.chain(in_debugger(ranks).map(|_| Duration::MAX)).max().unwrap_or_default()
}

/// The deadline of a stall that would otherwise have `usual`, and a citation for it. Any rank's
/// phase lengthens it. Only the phase of all who may be holding the job up shortens it.
pub fn deadline(verdict: &mut Verdict, ranks: &[&RankEvidence], usual: Deadline) -> Deadline {
    if let Some(rank) = in_debugger(ranks) {
        return Deadline::never(Limit::Debugger(rank.rank));
    }
    let of_phase = |phase: &TrainerPhase| match phase.timeout.map(Duration::from_millis) {
        Some(length) => Deadline::new(Limit::Phase(length), length),
        None => usual.for_working(),
    };
    let Some((rank, phase)) = in_phase(ranks).max_by_key(|(_, phase)| of_phase(phase).after) else {
        return usual;
    };
    let culprits = &verdict.culprit_ranks;
    let may_hold =
        |rank: &&&RankEvidence| culprits.is_empty() || culprits.binary_search(&rank.rank).is_ok();
    let mut holders = ranks.iter().filter(may_hold).peekable();
    let is_theirs = holders.peek().is_some() && holders.all(|rank| rank.phase.is_some());
    let (name, own) = (truncate(&phase.name, 64), of_phase(phase));
    let detail = match own.limit {
        Limit::Phase(length) => {
            format!("in the phase {name}, where a stall may last {}", format_duration(length))
        }
        _ => format!("in the phase {name}, where it counts as working"),
    };
    verdict.cite(format!("hint of rank {}", rank.rank), detail);
    if is_theirs || own.after > usual.after { own } else { usual }
}

/// The job's step. Often only one rank reports it.
pub fn step(ranks: &[&RankEvidence]) -> Option<u64> {
    ranks.iter().filter_map(|rank| rank.step).max()
}

#[cfg(test)]
mod tests {
    use rankwarden_protocol::Cause;

    use super::*;

    #[test]
    fn any_phase_lengthens_the_deadline_and_only_the_culprits_shortens_it() {
        let (none, open) = (None, Some(None));
        let of = |seconds: u64| Some(Some(seconds * 1000));
        for (case, phases, culprits, want) in [
            ("no phase", [none, none], &[1][..], 100),
            ("longer", [none, of(500)], &[1], 500),
            ("shorter", [none, of(5)], &[1], 5),
            ("a waiter's, longer", [of(500), none], &[1], 500),
            ("a waiter's, shorter", [of(5), none], &[1], 100),
            ("the longest counts", [of(50), of(5)], &[1], 50),
            ("nobody is named", [of(5), none], &[], 100),
            ("all are in it", [of(5), of(5)], &[], 5),
            ("no timeout", [none, open], &[1], 1800),
        ] {
            let ranks = [0, 1].map(|rank| RankEvidence {
                rank,
                phase: phases[rank as usize]
                    .map(|timeout| TrainerPhase { name: "x".into(), timeout }),
                ..RankEvidence::default()
            });
            let mut verdict =
                Verdict { culprit_ranks: culprits.into(), ..Verdict::new(Cause::Absent, "") };
            let [idle, busy] = [100, 1800].map(Duration::from_secs);
            let usual = Deadline { after: idle, ..Deadline::new(Limit::Busy(busy), busy) };
            let got = deadline(&mut verdict, &ranks.each_ref(), usual);
            assert_eq!(got.after.as_secs(), want, "{case}");
        }
    }
}
