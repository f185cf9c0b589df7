use rankwarden_protocol::{Case, Cause, Failure, Frame, Op, RankEvidence, Symptom, Verdict};

use crate::jobs::{Job, clue, mesh, wait};

#[test]
fn the_verdict_comes_first_then_the_culprit_the_waits_and_the_advice() {
    let expected = "\
absent: Rank 1 never joined all-reduce #48 of group tp_0.
  culprit  rank 1
  node     node-7
  group    tp_0
  action   restart

Rank 1 (culprit)
  last collective  reduce-scatter #47 of 4096 bf16 in group tp_0, finished
  issued at        /job/train.py:62 in forward

Who waits for whom
  rank 0 waits for rank 1 in all-reduce #48 of group tp_0
  rank 3 waits for rank 1 in all-reduce #16 of group dp_1
  rank 2 waits for rank 0 in all-reduce #16 of group dp_0

Evidence
  dumps: the culprit has issued 47 collectives, its peers 48

What to do next
  - If this pause was expected, raise the timeout.
  - Check what the culprit rank does after its last collective. It may take a different code path, run out of data early, or wait for slow I/O.
  - Restart the job from its last checkpoint.
";
    let mut job = mesh(2, 2, 1);
    job.warnings.push("printed by the caller".into());
    assert_eq!(job.answer().terminal(false), expected);
    assert!(job.answer().terminal(true).starts_with("\x1b[1m\x1b[31mabsent:\x1b[0m "));
}

#[test]
fn positions_stand_in_for_timelines() {
    let mut job = mesh(2, 2, 1);
    job.case.timelines.clear();
    job.verdict.culprit_ranks = vec![0];
    let text = job.answer().terminal(false);
    assert!(
        text.contains("oldest unfinished  all-reduce #48 of 4096 bf16 in group tp_0\n"),
        "{text}"
    );
    assert!(text.contains("; all-reduce #15 of 4096 bf16 in group dp_0\n"), "{text}");
}

#[test]
fn moments_without_times_do_not_say_which_group_came_last() {
    let mut job = mesh(2, 2, 1);
    job.case.timelines[1].moments.iter_mut().for_each(|moment| moment.issued_at = 0);
    let text = job.answer().terminal(false);
    let last = text.lines().find(|line| line.starts_with("  last collective")).unwrap();
    assert!(last.contains("in group tp_0") && last.contains("in group dp_1"), "{last}");
}

#[test]
fn like_waits_are_folded_and_a_long_chain_is_cut() {
    let text = mesh(8, 64, 43).answer().terminal(false);
    let folded = "wait for ranks 40-42,44-47 in all-reduce #16 of 7 groups such as dp_0\n";
    assert!(text.contains(folded), "{text}");

    let chain = (1..16_384).map(|rank| wait("pp", Op::Recv, 9, vec![rank], vec![rank - 1]));
    let text = Job { waits: chain.collect(), ..Job::default() }.answer().terminal(false);
    assert!(
        text.ends_with(
            "rank 8 waits for rank 7 in receive #9 of group pp\n  and 16375 more waits\n"
        )
    );
}

#[test]
fn an_unknown_cause_asks_for_what_the_case_lacks() {
    let wishes =
        ["BUFFER_SIZE", "no dump of rank 3", "TIMING", "dmesg", "NCCL_DEBUG=", "rankwarden run"];
    let asked = |case: &Case| {
        let verdict = Verdict::new(Cause::Unknown, "The job hung.");
        let text = Job { verdict, case: case.clone(), ..Job::default() }.answer().terminal(false);
        wishes.map(|wish| text.contains(wish))
    };
    assert_eq!(asked(&Case::default()), [true, false, true, true, true, true]);

    let mut case = mesh(2, 2, 1).case;
    assert_eq!(asked(&case), [false, false, true, true, true, true]);
    case.ranks.pop();
    case.timelines[0].moments[0].started_at = Some(1);
    case.clues.push(clue("node.txt:1", "NVRM: Xid (PCI:0000:3b:00): 63"));
    case.clues.push(clue("train.log:1", "NCCL WARN Call to recv failed"));
    assert_eq!(asked(&case), [false, true, false, false, false, true]);
}

#[test]
fn a_cut_timeline_is_not_taken_for_the_end_and_unnamed_groups_go_by_their_ranks() {
    let mut job = mesh(2, 2, 1);
    job.verdict.culprit_ranks = vec![2];
    job.case.ranks.iter_mut().for_each(|rank| rank.comms[1].name = None);
    job.case.ranks[2].comms[1].position.as_mut().unwrap().lanes[0].issued = 900;
    let text = job.answer().terminal(false);
    assert!(
        text.contains("oldest unfinished  all-reduce #16 of 4096 bf16 in group [0,2]"),
        "{text}"
    );
    assert!(text.contains("all-reduce #900 of 4096 bf16 in group [0,2]\n"), "{text}");
}

#[test]
fn waits_for_nobody_come_after_the_chain_to_the_culprit() {
    let mut job = mesh(2, 2, 1);
    job.waits.insert(0, wait("other", Op::Barrier, 1, vec![2, 3], vec![]));
    assert!(job.answer().terminal(false).contains("that reported has joined\n\nEvidence"));
}

/// Four ranks that raised the same error on the same line.
fn raised(cause: Cause, depth: u32) -> Job {
    let frame = |line| Frame { file: "a.py".into(), line, function: "f".into(), code: None };
    let frames: Vec<_> = (1..=depth).map(frame).collect();
    let stack: Vec<_> = frames.iter().map(Frame::to_string).collect();
    let failure = Failure { message: "KeyError: 'lr'".into(), frames, ..Failure::default() };
    let verdict = Verdict::new(cause, "Rank 0 raised KeyError: 'lr'.");
    let mut job = Job { verdict, ..Job::default() };
    for rank in 0..4 {
        let failure = Some(failure.clone());
        job.case.ranks.push(RankEvidence { rank, failure, ..RankEvidence::default() });
        job.verdict.culprit_ranks.push(rank);
        job.verdict.cite(format!("train.log:{}", 10 + rank), "KeyError: 'lr'");
        job.verdict.cite(format!("process of rank {rank}"), "raised KeyError: 'lr'");
        job.verdict.cite(format!("stack of rank {rank}"), stack.join("\n"));
    }
    job
}

#[test]
fn a_shared_error_and_its_stack_are_shown_once() {
    let expected = "\
crashed: Rank 0 raised KeyError: 'lr'.
  culprit  ranks 0-3
  action   restart

Ranks 0-3 (culprits)
  raised at  a.py:1 in f

Evidence
  train.log:10, 11, 12, 13: quoted above
  stack of ranks 0-3:
    a.py:1 in f
    a.py:2 in f

What to do next
  - Restart the job from its last checkpoint.
";
    assert_eq!(raised(Cause::Crashed, 2).answer().terminal(false), expected);
}

#[test]
fn a_wait_is_not_repeated_as_evidence() {
    let mut job = mesh(2, 2, 1);
    job.verdict.cite("collectives of group tp_0", "rank 0 waits in all-reduce #48 for rank 1");
    job.verdict.cite("collectives of group tp_0", "rank 0 issued a broadcast");
    let text = job.answer().terminal(false);
    assert!(!text.contains("waits in") && text.contains("issued a broadcast"), "{text}");
}

#[test]
fn advice_on_communication_needs_a_sign_of_it() {
    let mut job = raised(Cause::Unknown, 2);
    assert!(!job.answer().terminal(false).contains("next time"));
    job.case.ranks[3].failure.as_mut().unwrap().symptom = Some(Symptom::Timeout);
    assert!(job.answer().terminal(false).contains("NCCL_DEBUG="));
    job.verdict.cause = Cause::Crashed;
    assert!(job.answer().terminal(false).contains("Start with the first error"));

    let verdict = Verdict::new(Cause::Unknown, "No known failure was recognised.");
    assert!(!Job { verdict, ..Job::default() }.answer().terminal(false).contains("next time"));
}

#[test]
fn another_framework_gets_no_advice_on_pytorch() {
    let text =
        "tensorflow.python.framework.errors_impl.UnknownError: Horovod has been shut down".into();
    let fact = rankwarden_protocol::Fact::Victim { symptom: Symptom::LostPeer };
    let mut job =
        Job { verdict: Verdict::new(Cause::Unknown, "The job failed."), ..Job::default() };
    job.case.clues.push(rankwarden_protocol::Clue { text, fact, ..Default::default() });
    let text = job.answer().terminal(false);
    assert!(text.contains("NCCL_DEBUG=") && !text.to_lowercase().contains("torch"), "{text}");
}

#[test]
fn no_advice_is_given_twice() {
    let mut job = raised(Cause::CudaError, 2);
    for _ in 0..2 {
        job.verdict.advise("an index is out of range; CUDA_LAUNCH_BLOCKING=1 shows the line");
    }
    assert_eq!(job.answer().terminal(false).matches("CUDA_LAUNCH_BLOCKING").count(), 1);

    let mut verdict = Verdict::new(Cause::Unknown, "The job hung.");
    verdict.advise("next time set NCCL_DEBUG=WARN");
    let text = Job { verdict, ..Job::default() }.answer().terminal(false);
    assert_eq!((text.matches("NCCL_DEBUG=").count(), text.matches("dmesg").count()), (1, 1));
}

#[test]
fn a_long_answer_is_cut_to_one_screen() {
    let mut job = raised(Cause::Crashed, 12);
    (0..9).for_each(|line| job.verdict.cite(format!("a.log:{line}"), format!("{line:>200}")));
    let text = job.answer().terminal(false);
    assert!(text.lines().count() <= 30 && text.contains("more citations"), "{text}");
}
