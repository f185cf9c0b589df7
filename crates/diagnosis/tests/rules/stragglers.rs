//! Stragglers in loops that synchronise after a tree all-reduce, whose end is then not seen.

use rankwarden_protocol::Waited;

use super::*;

/// Milliseconds in one collective.
#[derive(Clone, Copy)]
enum Time {
    Exact(u32),
    AtMost(u32),
}
use Time::{AtMost, Exact};

/// Ten steps of half a second. Each rank has its times in the two collectives of a step.
fn steps<const RANKS: usize>(times: [[Time; 2]; RANKS]) -> Job {
    let members = Vec::from_iter((0..RANKS as u32).map(|rank| (rank, 20, 20)));
    let job = Job::new(RANKS as u32).group("world", &members);
    (0..RANKS).fold(job, |job, rank| {
        let sample = |seq: u64| {
            let at = (seq + 2) * 250_000;
            let empty = Waited { op: Op::AllReduce, seq, at, ..Waited::default() };
            match times[rank][seq as usize % 2] {
                Exact(millis) => Waited { micros: u64::from(millis) * 1000, ..empty },
                AtMost(millis) => Waited { untimed: 1, untimed_micros: millis * 1000, ..empty },
            }
        };
        let job = job.with(rank, |it| it.quiet = Duration::ZERO);
        job.at(rank, |it| it.waited = (0..20).map(sample).collect())
    })
}

#[test]
fn a_straggler_is_named_if_the_others_wait_in_a_collective_whose_end_is_not_seen() {
    let (waits, late) = ([AtMost(410), Exact(9)], [Exact(9), Exact(9)]);
    steps([waits, waits, late, waits]).expect(Cause::Straggler, &[2], &[]);
}

#[test]
fn a_stragglers_own_pause_after_such_a_collective_is_not_taken_for_waiting() {
    let (waits, late) = ([Exact(410), AtMost(60)], [Exact(9), AtMost(460)]);
    steps([waits, waits, late, waits]).expect(Cause::Straggler, &[2], &[]);
}

#[test]
fn a_rank_that_is_quick_after_such_a_collective_is_no_straggler() {
    let (quick, usual) = ([AtMost(30), AtMost(430)], [AtMost(230), AtMost(230)]);
    assert_ne!(steps([usual, quick, usual, usual]).finding().verdict.cause, Cause::Straggler);
}
