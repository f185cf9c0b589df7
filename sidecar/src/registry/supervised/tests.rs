use Seen::{Command, Own, Placeholder, Terminated};
use rankwarden_protocol::FailureOrigin;

use super::*;
use crate::link::ProcessStatus;

const OK: Option<Exit> = Some(Exit::SUCCESS);
const ONE: Option<Exit> = Some(Exit::Code(1));
const KILLED: Option<Exit> = Some(Exit::Signal(9));
const TERMINATED: Option<Exit> = Some(Exit::Signal(15));
const UNKNOWN: Option<Exit> = Some(Exit::Unknown);
/// The process id of the command, which rank 0 of `Registration::of` has too.
const PID: u32 = 100;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Seen {
    Own(Option<Exit>),
    Terminated,
    Command(Option<Exit>),
    Placeholder(Option<Exit>),
}

/// A command that ends as in `end`, in a slot whose planned ranks are 2 and 3 of 4.
fn command(role: CommandRole, end: Option<Exit>) -> Supervised {
    let process = ProcessStatus {
        pid: Some(PID),
        exit: end.map(|it| (it, Duration::ZERO)),
        start_error: None,
    };
    Supervised {
        role,
        ranks: 2..4,
        world_size: 4,
        is_last_attempt: false,
        processes: vec![process],
    }
}

/// Each of `starts` is found in one look. The last is at second `now`.
fn view_after(starts: Vec<Vec<Registration>>, command: &Supervised, now: f64) -> View {
    let mut groups = Groups::default();
    for start in starts {
        for rank in start {
            groups.admit(rank, None);
        }
        advance(&mut groups, command, now);
    }
    advance(&mut groups, command, now);
    view(&groups.members, command, false, |_| PathBuf::new(), now)
}

fn seen(view: &View) -> Vec<Seen> {
    let seen = |rank: &RankProcess| match rank.exit.map(|(exit, _)| exit) {
        exit if rank.is_placeholder => Placeholder(exit),
        exit if rank.exit_origin == FailureOrigin::Launcher => Command(exit),
        None if rank.terminated_at.is_some() => Terminated,
        exit => Own(exit),
    };
    view.ranks.iter().map(seen).collect()
}

fn rank(rank: Rank, signals: &[i32], exit: Option<Exit>) -> Registration {
    Registration::of(rank, 4).after(signals, exit)
}

#[test]
fn a_rank_under_a_launcher_answers_only_for_its_own_end() {
    let again = || vec![rank(2, &[], None), rank(3, &[], None)];
    let finished = || vec![rank(2, &[], OK), rank(3, &[], OK)];
    let one = |a, b| vec![vec![a, b]];
    for (case, starts, end, want) in [
        ("starting", vec![], None, [Placeholder(None); 2]),
        ("never started", vec![], ONE, [Placeholder(ONE); 2]),
        ("half started", vec![vec![rank(3, &[], None)]], None, [Placeholder(None), Own(None)]),
        (
            "killed",
            one(rank(2, &[], KILLED), rank(3, &[15], TERMINATED)),
            ONE,
            [Own(KILLED), Terminated],
        ),
        (
            "reaped after its victim",
            one(rank(2, &[], ONE), rank(3, &[15], KILLED)),
            ONE,
            [Own(ONE), Own(KILLED)],
        ),
        (
            "ignored SIGTERM",
            one(rank(2, &[], ONE), rank(3, &[15, 9], KILLED)),
            ONE,
            [Own(ONE), Terminated],
        ),
        (
            "was only notified",
            one(rank(2, &[10], ONE), rank(3, &[10], None)),
            None,
            [Own(ONE), Own(None)],
        ),
        (
            "restarted by its launcher",
            vec![vec![rank(2, &[], ONE), rank(3, &[15], OK)], again()],
            None,
            [Own(ONE), Terminated],
        ),
        (
            "launcher killed",
            one(rank(2, &[], OK), rank(3, &[], None)),
            KILLED,
            [Own(OK), Command(KILLED)],
        ),
        ("launcher not yet done", vec![finished()], None, [Own(OK), Command(None)]),
        ("launcher fails last", vec![finished()], ONE, [Own(OK), Command(ONE)]),
        ("finished", vec![finished()], OK, [Own(OK); 2]),
        ("next step", vec![finished(), again()], None, [Own(None); 2]),
    ] {
        let view = view_after(starts, &command(CommandRole::Launcher, end), 9.);
        assert_eq!((seen(&view), view.discovered), (want.into(), None), "{case}");
    }
}

#[test]
fn ranks_with_other_numbers_than_the_plans_are_reported_as_discovered() {
    let ranks = vec![Registration::of(1, 16), Registration::of(9, 16)];
    let view = view_after(vec![ranks], &command(CommandRole::Launcher, None), 9.);
    assert_eq!(view.ranks.iter().map(|it| it.rank).collect::<Vec<_>>(), [1, 9]);
    assert_eq!(view.discovered.unwrap().world_size, 16);
}

#[test]
fn any_other_command_has_the_last_word_on_its_ranks_failures() {
    let failed = || vec![rank(2, &[], ONE), rank(3, &[15], TERMINATED)];
    let again = || vec![rank(2, &[], None), rank(3, &[], None)];
    for (case, starts, end, now, want) in [
        ("it fails too", vec![failed()], ONE, 9., [Own(ONE), Terminated]),
        ("it succeeds", vec![failed()], OK, 9., [Command(OK); 2]),
        ("it starts them again", vec![failed(), again()], None, 9., [Own(None); 2]),
        ("it goes on without them", vec![failed()], None, 99., [Placeholder(None); 2]),
    ] {
        let view = view_after(starts, &command(CommandRole::Any, end), now);
        assert_eq!(seen(&view), want, "{case}");
    }
    assert!(
        view_after(vec![failed()], &command(CommandRole::Any, None), 9.).command_handles_failures
    );
}

#[test]
fn a_rank_that_vanishes_is_blamed_only_if_it_was_the_first_to_die() {
    let gone = |number, at: f64| rank(number, &[], None).gone(at - 0.2, at);
    for (case, ranks, want) in [
        ("its peer waits", [gone(2, 5.), rank(3, &[], None)], [Own(UNKNOWN), Own(None)]),
        ("its peer is ended later", [gone(2, 5.), gone(3, 6.)], [Own(UNKNOWN), Terminated]),
        ("its peer fails of it", [gone(2, 8.1), rank(3, &[], ONE)], [Own(UNKNOWN), Own(ONE)]),
        ("before its lock is free", [gone(2, 8.3), rank(3, &[], ONE)], [Own(UNKNOWN), Own(ONE)]),
        ("it is ended after a failure", [gone(2, 9.), rank(3, &[], ONE)], [Terminated, Own(ONE)]),
        ("all are ended together", [gone(2, 5.), gone(3, 5.4)], [Command(ONE); 2]),
    ] {
        let view = view_after(vec![ranks.into()], &command(CommandRole::Any, ONE), 9.);
        assert_eq!(seen(&view), want, "{case}");
    }
}

#[test]
fn a_first_rank_that_kills_itself_over_its_childs_death_is_not_blamed() {
    for (exit_of_child, want) in
        [(KILLED, [Terminated, Own(KILLED)]), (None, [Own(KILLED), Own(None)])]
    {
        let child = Registration { parent: PID, ..rank(1, &[], exit_of_child) };
        let view = view_after(
            vec![vec![rank(0, &[], None), child]],
            &command(CommandRole::Any, KILLED),
            9.,
        );
        assert_eq!(seen(&view), want);
    }
}

#[test]
fn a_rank_that_vanishes_is_not_blamed_where_it_may_have_been_ended_for_another() {
    let gone = || rank(2, &[], None).gone(4.8, 5.);
    let mut finished = gone();
    finished.life.has_destroyed_groups = true;
    let view =
        view_after(vec![vec![finished, rank(3, &[], None)]], &command(CommandRole::Any, None), 9.);
    assert_eq!(seen(&view), [Terminated, Own(None)]);

    let only_slot = Supervised { ranks: 0..1, world_size: 1, ..command(CommandRole::Any, ONE) };
    assert_eq!(seen(&view_after(vec![vec![gone()]], &only_slot, 9.)), [Command(ONE)]);

    let aborted = Some(Exit::Code(134));
    let view = view_after(vec![vec![gone()]], &command(CommandRole::Any, aborted), 9.);
    assert_eq!(seen(&view), [Own(aborted)]);
}
