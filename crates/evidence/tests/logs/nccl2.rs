//! PyTorch's second NCCL backend, which logs its failures and throws nothing.

use rankwarden_protocol::{Cause, Symptom};

use crate::live::live;
use crate::support::{Files, answer, last_error};

const TIMEOUT: &str = "timeout - timeout watchdog detected operation timeout";
const ERROR: &str = "error - timeout watchdog detected operation error";
const QUERY: &str = "CUDA error during end event query: CUDA error: misaligned address";

/// What a rank logs as the first member of group 4.
fn line(rank: u32, text: &str) -> String {
    format!(
        "[rank{rank}]:[E1229 21:04:39.177413098 ProcessGroupNCCL.cpp:720] [TC][rank=0][name=4] {text}\n"
    )
}

fn aborts(rank: u32, reason: &str) -> String {
    line(rank, &format!("Aborting process on rank 0 due to {reason}"))
        + &line(rank, "Waiting 15000ms for health check and flight recorder dump before aborting")
}

fn log(text: &str) -> Files {
    Files::default().with("train.log", &format!("rank 0 world_size=3\n{text}"))
}

#[test]
fn each_reason_for_an_abort_is_read_however_much_follows_it() {
    let asynchronous = |text| format!("error - nccl hit async error: {text}");
    let hint = "(run with NCCL_DEBUG=INFO for details)";
    for (reason, symptom, cause) in [
        (TIMEOUT.into(), Some(Symptom::Timeout), None),
        ("timeout - collective operation timed out".into(), Some(Symptom::Timeout), None),
        (
            asynchronous("remote process exited or there was a network error".into()),
            Some(Symptom::LostPeer),
            None,
        ),
        (asynchronous(format!("unhandled system error {hint}")), Some(Symptom::LostPeer), None),
        (asynchronous(format!("unhandled cuda error {hint}")), None, Some(Cause::CudaError)),
        (ERROR.into(), None, None),
    ] {
        let failure = last_error(&(aborts(2, &reason) + &"step 9\n".repeat(50))).unwrap();
        assert_eq!((failure.symptom, failure.cause), (symptom, cause), "{reason}");
        assert!(failure.message.ends_with(&reason), "{failure:?}");

        let culprits = log(&aborts(2, &reason)).verdict().culprit_ranks;
        assert_eq!(culprits, symptom.map_or(vec![2], |_| vec![]), "{reason}");
    }
}

#[test]
fn a_timeout_counts_without_its_abort_but_not_once_it_is_outlived() {
    let timeout = line(2, "Operation timed out after 12699 ms");
    let symptom = |rest: &str| last_error(&format!("{timeout}{rest}")).and_then(|it| it.symptom);
    assert_eq!(symptom(&"dumping\n".repeat(8)), Some(Symptom::Timeout));
    assert_eq!(symptom(&"step 9\n".repeat(50)), None);
    assert_eq!(symptom("KeyError: 'lr'\n"), None);
}

#[test]
fn the_cuda_error_behind_an_abort_is_its_cause() {
    let output = line(2, QUERY) + &"frame #0: c10::Error\n".repeat(40) + &aborts(2, ERROR);
    let want = answer("cuda-error", &[2], "restart");
    assert_eq!(live(Some(&output), Vec::new()).0, want);
    assert_eq!(log(&output).answer(), want);
}

#[test]
fn the_rank_in_a_group_is_not_taken_for_the_global_rank() {
    let waiters = aborts(1, TIMEOUT) + &aborts(2, TIMEOUT);
    assert_eq!(log(&waiters).answer(), answer("absent", &[0], "restart"));

    let bare = |name: &str| log(&format!("[TC][rank=1][name={name}] {QUERY}\n")).answer();
    assert_eq!(bare("0"), answer("cuda-error", &[1], "restart"));
    for name in ["4", "0a3f"] {
        assert_eq!(bare(name), answer("cuda-error", &[], "restart"), "{name}");
    }
}

#[test]
fn an_abort_in_unknown_words_is_a_crash_only_before_the_others_time_out() {
    let culprits = |time: &str| {
        let abort = aborts(1, "a new reason").replace("21:04:39", time);
        let exit =
            format!("E1229 {time}.5 7 api.py:1] failed (exitcode: -6) local_rank: 1 (pid: 9)\n");
        let greeting = "rank 1 local_rank 1 world_size=3\n";
        log(&format!("{greeting}{abort}{}{exit}", aborts(2, TIMEOUT))).verdict().culprit_ranks
    };
    assert_eq!(culprits("20:54:39"), [1]);
    assert!(!culprits("21:04:39").contains(&1));
}
