//! A job is given up before its budget is spent only where a restart cannot help.

use super::*;

fn job() -> Sim {
    Sim::with(|config| config.policy.max_restarts = 9)
}

fn failed(rank: u32, cause: Option<Cause>) -> RankEvidence {
    let frames = vec![Frame { file: "train.py".into(), line: 7, ..Frame::default() }];
    let failure = Some(Failure { message: "Error".into(), cause, frames, ..Failure::default() });
    RankEvidence { failure, ..exited(rank, Exit::Code(1)) }
}

impl Sim {
    /// Ends an attempt with these ranks, and returns the action and the slots that move.
    fn end_with(&mut self, ranks: &[RankEvidence]) -> (Action, Vec<u32>) {
        (0..2).for_each(|_| self.second(ranks.to_vec()));
        let result = (self.incident().verdict.action, self.record().moving.clone());
        self.all_empty(self.state().1);
        result
    }
}

#[test]
fn the_same_error_fails_the_job_only_if_it_got_no_further_and_is_not_one_of_io() {
    type Change = fn(&mut RankEvidence, u64);
    let cases: [(&str, Change, Action); _] = [
        ("the same again", |_, _| {}, Action::Fail),
        ("I/O", |it, _| it.failure.as_mut().unwrap().is_io = true, Action::Restart),
        ("after other collectives", |it, attempt| it.operations = 120 / attempt, Action::Restart),
        ("it may have saved", |it, _| it.wrote_files = true, Action::Restart),
        ("at a later step", |it, attempt| it.step = Some(attempt), Action::Restart),
        ("at the same step", |it, _| (it.step, it.wrote_files) = (Some(7), true), Action::Fail),
    ];
    for (case, change, want) in cases {
        let mut sim = job();
        let actions = [1, 2].map(|attempt| {
            let mut rank = failed(1, None);
            change(&mut rank, attempt);
            sim.end_with(&[rank]).0
        });
        assert_eq!(actions, [Action::Restart, want], "{case}");
    }
}

#[test]
fn a_gpu_that_runs_out_of_memory_gets_another_try_whatever_the_sizes() {
    let mut sim = job();
    let actions = ["2 GiB", "3 GiB"].map(|size| {
        let mut rank = failed(1, Some(Cause::OutOfMemory));
        rank.failure.as_mut().unwrap().message = size.into();
        sim.end_with(&[rank]).0
    });
    assert_eq!(actions, [Action::Restart, Action::Fail]);
}

#[test]
fn a_config_error_moves_its_nodes_ranks_where_it_may_be_the_nodes() {
    let (moves, fails) =
        (|slots: &[u32]| (Action::Restart, slots.to_vec()), (Action::Fail, vec![]));
    for (case, has_trained, rounds, want) in [
        ("on every node", false, vec![vec![0, 1]], vec![fails.clone()]),
        (
            "on one, then on another",
            false,
            vec![vec![1], vec![0]],
            vec![moves(&[1]), fails.clone()],
        ),
        ("after training", true, vec![vec![0, 1], vec![1]], vec![moves(&[0, 1]), moves(&[1])]),
        ("back on the same node", true, vec![vec![1], vec![1]], vec![moves(&[1]), fails.clone()]),
    ] {
        let mut sim = job();
        if has_trained {
            sim.train(3);
            sim.end_with(&[exited(0, Exit::Signal(9))]);
        }
        let end = |ranks: &Vec<u32>| {
            sim.end_with(
                &ranks.iter().map(|rank| failed(*rank, Some(Cause::Config))).collect::<Vec<_>>(),
            )
        };
        assert_eq!(rounds.iter().map(end).collect::<Vec<_>>(), want, "{case}");
    }
}
