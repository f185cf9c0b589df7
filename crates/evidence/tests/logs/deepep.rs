//! DeepEP gives up before any other timeout, and it is the ranks that wait which die.

use std::time::Duration;

use rankwarden_diagnosis::{Death, diagnose};
use rankwarden_evidence::logs::Rules;
use rankwarden_protocol::{Cause, Exit, Process, RankEvidence, Symptom};

use crate::support::{Files, answer, last_error, scan_tail};

const TRAP: &str = "torch.AcceleratorError: CUDA error: unspecified launch failure";
const ILLEGAL: &str = "RuntimeError: CUDA error: an illegal memory access was encountered";
const RAISED: [&str; 3] = [
    "RuntimeError: DeepEP error: CPU recv timeout",
    "RuntimeError: DeepEP error: timeout (dispatch CPU)",
    "RuntimeError: Dispatch CPU wait exception (csrc/elastic/buffer.hpp:1063): counts",
];
const PRINTED: [&str; 11] = [
    "DeepEP timeout check failed: rank = 1, thread = 0, value = 1024)",
    "DeepEP timeout for dispatch receivers, rank 1, responsible_channel = 3, tokens remained: 9",
    "Warning: DeepEP timeout for combine receive, rank 1, local_expert_idx 0, src_rank 2",
    "DeepEP dispatch forwarder timeout (RDMA meta), channel: 1, RDMA: 0, nvl: 1",
    "DeepEP combine forwarder (NVL check) timeout, channel: 1, RDMA: 0, nvl: 1",
    "DeepEP RDMA sender coordinator timeout, channel: 1, IB: 0, nvl 1, dst IB: 1",
    "DeepEP NVLink barrier timeout, tag: 1, nvl: 1, thread: 2",
    "DeepEP Gin barrier timeout, tag: 1, scaleout: 0, scaleup: 1",
    "DeepEP notify (GPU reduction) timeout, rank: 1/8, thread: 0",
    "DeepEP hybrid notify (scale-up reduction) timeout,scale-out: 0/2",
    "DeepEP PP recv timeout, recv buffer is empty",
];
const VICTIM: Option<Death> = Some(Death::Victim(Symptom::Timeout));

fn traceback(rank: u32, error: &str) -> String {
    let lines = ["Traceback (most recent call last):", "  File \"t.py\", line 3, in f", error];
    lines.map(|line| format!("[rank{rank}]: {line}\n")).concat()
}

/// A rank that has ended with this output. The shim tells its exception apart from that.
fn rank(output: &str, exception: Option<&str>) -> RankEvidence {
    RankEvidence {
        process: Process::Exited { exit: Exit::Code(1), since: Duration::ZERO },
        failure: exception
            .map(|it| Rules::builtin().exception_failure(it, Vec::new()))
            .or_else(|| last_error(output)),
        clues: scan_tail(0, output),
        ..RankEvidence::default()
    }
}

/// Ranks 0 and 1 of three fail with `error`, and the log ends with `rest`.
fn job(first: &str, error: &str, rest: &str) -> Files {
    let errors = traceback(0, error) + &traceback(1, error);
    Files::default().with("job.err", &format!("rank 2 world_size=3\n{first}\n{errors}{rest}\n"))
}

#[test]
fn a_rank_whose_host_gives_up_is_a_victim() {
    for error in RAISED {
        assert_eq!(Death::of(&rank(&traceback(0, error), None)), VICTIM, "{error}");
        assert_eq!(job("", error, "").answer(), answer("absent", &[2], "restart"), "{error}");
    }
}

#[test]
fn a_running_rank_whose_kernel_gives_up_and_traps_is_a_victim() {
    let abort = "  what():  CUDA error: unspecified launch failure\n";
    for line in PRINTED {
        let (lines, raised) = (format!("{line}\n").repeat(100), traceback(0, TRAP));
        for (output, exception) in [
            (format!("{lines}{raised}"), Some(TRAP)),
            (format!("{raised}{lines}"), Some(TRAP)),
            (format!("{lines}{raised}"), None),
            (format!("{lines}{abort}"), None),
        ] {
            let rank = rank(&output, exception);
            assert_eq!(Death::of(&rank), VICTIM, "{output}");
            let verdict = diagnose(2, [&rank]).verdict;
            assert_eq!((verdict.cause, verdict.culprit_ranks), (Cause::Unknown, vec![]));
        }
    }
}

#[test]
fn in_files_the_line_may_follow_the_trap_or_stand_in_standard_output() {
    for line in PRINTED {
        for files in
            [job(line, TRAP, ""), job("", TRAP, line), job("", TRAP, "").with("job.out", line)]
        {
            assert_eq!(files.answer(), answer("absent", &[2], "restart"), "{:?}", files.0);
        }
    }
}

#[test]
fn an_error_that_is_no_trap_stays_the_ranks_own() {
    let line = PRINTED[2];
    for (before, error) in [
        (line, ILLEGAL),
        (line, "KeyError: 'lr'"),
        (&format!("{line}\nstep 7\nstep 8"), TRAP),
        ("DeepEP dispatch config: timeout=100", TRAP),
    ] {
        let output = format!("{before}\n{}", traceback(0, error));
        assert_eq!(Death::of(&rank(&output, Some(error))), Some(Death::Own), "{output}");
        let verdict = job(before, error, "").verdict();
        assert!(verdict.summary.contains(&error[..14]), "{output}");
        assert!(!verdict.culprit_ranks.contains(&2), "{output}");
    }
}

#[test]
fn another_ranks_line_excuses_no_cuda_error() {
    let waiter = format!("[rank1]:{}\n{}", PRINTED[0], traceback(1, TRAP));
    let unsigned = format!("{}\n{}", PRINTED[0], traceback(1, TRAP));
    let exit = "srun: error: n1: task 2: Exited with exit code 1\n";
    for files in [
        Files::default().with("job.log", &(traceback(2, TRAP) + &waiter)),
        Files::default().with("n1.log", &traceback(2, TRAP)).with("n0.log", &unsigned),
        Files::default().with("job.log", &(traceback(2, TRAP) + exit + &unsigned)),
    ] {
        assert_eq!(files.answer(), answer("cuda-error", &[2], "restart"), "{:?}", files.0);
    }
}

#[test]
fn without_standard_output_no_rank_is_blamed_for_a_trap_that_it_may_share() {
    let in_deepep = traceback(1, TRAP).replace("t.py", "site-packages/deep_ep/buffer.py");
    let alone = |text: &str| Files::default().with("job.err", text).verdict();
    for (verdict, suspects) in
        [(job("", TRAP, "").verdict(), vec![0, 1]), (alone(&in_deepep), vec![1])]
    {
        assert_eq!((verdict.culprit_ranks, verdict.suspect_ranks), (vec![], suspects));
        assert!(verdict.summary.contains("unspecified launch failure"));
    }
    assert_eq!(alone(&traceback(1, TRAP)).culprit_ranks, [1]);
}
