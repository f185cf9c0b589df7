//! With no timeout set, only evidence that a wait cannot end stops a job before its own timeout.

use super::*;

const HOUR: u64 = 3600;
/// Longer than any deadline here.
const DAY: u64 = 5 * HOUR;

fn job(max_restarts: u32, stall: Option<u64>) -> Sim {
    Sim::with(|config| {
        config.timeouts = Timeouts { stall: stall.map(s), ..Timeouts::default() };
        config.policy.max_restarts = max_restarts;
    })
}

fn timeout(seconds: u64) -> Option<GroupTimeout> {
    Some(GroupTimeout { length: s(seconds), is_catchable: false })
}

impl Sim {
    /// The second at which the job is stopped, if it is within a `DAY` of these reports.
    fn stopped_at(&mut self, ranks: impl Fn(u64) -> [RankEvidence; 2]) -> Option<u64> {
        (1..=DAY).find(|second| {
            self.second(ranks(*second));
            self.state().0 != Phase::Running
        })
    }
}

/// Rank 0 waits for rank 1 in a group with this timeout.
fn wait(timeout: Option<GroupTimeout>, waited: u64) -> [RankEvidence; 2] {
    let mut ranks = [rank(0, 101, true, waited), rank(1, 100, false, waited)];
    ranks.iter_mut().for_each(|rank| rank.comms[0].timeout = timeout);
    ranks
}

#[test]
fn a_late_rank_gets_the_jobs_own_timeout_however_idle_it_is() {
    let catchable = Some(GroupTimeout { length: s(600), is_catchable: true });
    let off = Some(GroupTimeout { length: Duration::MAX, is_catchable: false });
    for (own, want, text) in [
        (timeout(3 * HOUR), Some(3 * HOUR + 5), "own collective timeout of 3h expires"),
        (timeout(600), Some(605), "own collective timeout of 10m expires"),
        (None, Some(1800), "after a wait of 30m"),
        (catchable, None, "own collective timeout of 10m expires"),
        (off, None, "has disabled its own timeout"),
    ] {
        for max_restarts in [0, 3] {
            let mut sim = job(max_restarts, None);
            (1..10).for_each(|waited| sim.second(wait(own, waited)));
            let said = sim.coordinator.deadline_text().unwrap();
            assert!(said.contains(text) && said.ends_with("set watch.stallTimeout."), "{said}");
            assert_eq!(sim.stopped_at(|second| wait(own, 9 + second)).map(|it| it + 9), want);
        }
    }
}

#[test]
fn where_no_timeout_can_be_read_a_late_rank_is_waited_for_while_it_works() {
    let stopped = job(3, None).stopped_at(|waited| {
        let [waiter, late] = wait(None, waited);
        [waiter, RankEvidence { idle: s(waited.saturating_sub(2 * HOUR)), ..late }]
    });
    assert_eq!(stopped, Some(2 * HOUR + 1800));
}

#[test]
fn a_stall_timeout_applies_only_to_a_rank_that_does_not_work() {
    for (works, want) in [(false, 20), (true, 605)] {
        let stopped = job(0, Some(20)).stopped_at(|waited| {
            let [waiter, late] = wait(timeout(600), waited);
            [waiter, RankEvidence { idle: s(if works { 0 } else { waited }), ..late }]
        });
        assert_eq!(stopped, Some(want));
    }
}

#[test]
fn a_stopped_rank_gets_two_minutes_unless_no_restart_is_left() {
    let stop = |rank, since| RankEvidence { process: Process::Stopped { since: s(since) }, ..rank };
    for (max_restarts, stall, want) in [(1, None, 120), (0, None, 605), (0, Some(20), 20)] {
        let stopped = job(max_restarts, stall).stopped_at(|waited| {
            let [waiter, late] = wait(timeout(600), waited);
            [waiter, stop(late, waited)]
        });
        assert_eq!(stopped, Some(want));
    }
    let paused = |waited| wait(timeout(600), waited).map(|rank| stop(rank, waited));
    assert_eq!(job(1, Some(20)).stopped_at(paused), None);
}

#[test]
fn a_rank_that_has_exited_and_is_waited_for_is_acted_on_at_once() {
    let mut sim = job(0, None);
    let stopped = sim.stopped_at(|waited| {
        let [waiter, late] = wait(timeout(HOUR), waited);
        [waiter, RankEvidence { process: exited(1, Exit::SUCCESS).process, ..late }]
    });
    assert_eq!((stopped, sim.incident().verdict.cause), (Some(3), Cause::Absent));
}

#[test]
fn one_report_at_the_end_of_a_long_wait_does_not_shorten_its_deadline() {
    let leaves = |[waiter, late]: [RankEvidence; 2]| {
        [waiter, RankEvidence { leaving: Some(Leaving::Teardown), ..late }]
    };
    // The late rank has joined, but its counts are older than the rest of its report.
    for (case, mixed) in [
        ("it is leaving", leaves(wait(timeout(2 * HOUR), HOUR))),
        ("the group and its timeout are gone", wait(None, HOUR)),
    ] {
        let mut sim = job(3, None);
        (1..HOUR).for_each(|waited| sim.second(wait(timeout(2 * HOUR), waited)));
        sim.second(mixed.clone());
        sim.train(5);
        assert_eq!((sim.state(), &sim.record().incident), ((Phase::Running, 1), &None), "{case}");

        let mut sim = job(3, None);
        (1..HOUR).for_each(|waited| sim.second(wait(timeout(2 * HOUR), waited)));
        assert_eq!(sim.stopped_at(|_| mixed.clone()), Some(3), "{case}, and it lasts");
    }
}

#[test]
fn a_rank_in_a_debugger_is_left_alone_and_its_deadline_starts_when_it_leaves() {
    let mut sim = job(3, Some(20));
    let stopped = sim.stopped_at(|waited| {
        let [waiter, late] = wait(timeout(600), waited);
        [waiter, RankEvidence { in_debugger: waited < 2 * HOUR, ..late }]
    });
    assert_eq!(stopped, Some(2 * HOUR + 20));
}

#[test]
fn a_job_in_which_nobody_waits_is_stopped_only_after_half_an_hour_of_nothing() {
    for (max_restarts, computes_for, own, want) in [
        (1, 0, 600, Some(1800)),
        (1, HOUR, 600, Some(HOUR + 1800)),
        (1, 0, 3 * HOUR, Some(3 * HOUR)),
        (0, 0, 600, None),
    ] {
        let stopped = job(max_restarts, None).stopped_at(|second| {
            let mut ranks = [0, 1].map(|number| rank(number, 100, false, second));
            ranks[0].inactive = s(second.saturating_sub(computes_for));
            ranks[0].longest_timeout = Some(own * 1000);
            ranks
        });
        assert_eq!(stopped, want);
    }
}

#[test]
fn a_shutdown_that_hangs_is_a_success_only_if_nothing_but_teardown_was_left() {
    for (leaving, max_restarts, stall, want) in [
        (Leaving::Teardown, 0, None, Some((Reason::HungInShutdown, StopKind::Finished))),
        (Leaving::Exiting, 0, None, None),
        (Leaving::Exiting, 0, Some(20), Some((Reason::ReachedMaxRestarts, StopKind::Fault))),
        (Leaving::Exiting, 1, None, Some((Reason::Restarting, StopKind::Fault))),
        (Leaving::Destroying, 1, None, Some((Reason::Restarting, StopKind::Fault))),
    ] {
        let mut sim = job(max_restarts, stall);
        let stopped = sim.stopped_at(|second| {
            let left = RankEvidence { leaving: Some(leaving), ..rank(0, 100, false, second) };
            [left, exited(1, Exit::SUCCESS)]
        });
        assert_eq!(stopped, want.map(|_| 1800), "{leaving:?}");
        if let Order::Stop { how, .. } = sim.coordinator.directive(0).order {
            assert_eq!(Some((sim.record().reason, how)), want, "{leaving:?}");
            assert_eq!(sim.incident().verdict.node, None);
        }
    }
}

#[test]
fn the_verdict_is_saved_before_the_jobs_own_timeout_and_outlives_the_aborts() {
    for aborts_at in [600, 300] {
        let mut sim = job(1, None);
        sim.stopped_at(|waited| match wait(timeout(600), waited) {
            [_, late] if waited >= aborts_at => [exited(0, Exit::Signal(6)), late],
            ranks => ranks,
        });
        let verdict = &sim.incident().verdict;
        assert_eq!((verdict.cause, &verdict.culprit_ranks[..]), (Cause::Absent, &[1][..]));
        let dump = sim.record().dump.as_ref().map(|it| (it.incident.number, it.incident.acted_at));
        assert_eq!(dump, (aborts_at == 600).then_some((1, 590.)));
    }
}

#[test]
fn a_slot_that_waits_for_a_checkpoint_is_not_given_up() {
    let mut sim = Sim::running();
    sim.crash();
    sim.empty(1, 1);
    for _ in 0..250 {
        sim.seconds += 1;
        sim.report(
            0,
            Launcher { attempt: 1, awaits_checkpoint: true, ..Launcher::default() },
            vec![],
        );
        sim.settle();
    }
    assert_eq!(sim.state(), (Phase::Stopping, 1));
}
