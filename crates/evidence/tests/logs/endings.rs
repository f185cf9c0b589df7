//! What comes after a finish or a failure, and errors that a rank only passes on.

use crate::support::{Files, answer, hold, log, traceback};

const FINISH: &str = "{'train_runtime': 9.5}\n";
const REPORT: &str = "Root Cause (first observed failure):\n[0]:\n  time      : 2026-03-03_09:13:35\n  \
                      host      : n1\n  rank      : 0 (local_rank: 0)\n  exitcode  : 1 (pid: 31)\n";

fn steps(count: u32) -> String {
    (1..=count).map(|step| format!("step {step}/9000 loss 1.5\n")).collect()
}

#[test]
fn a_finish_excuses_no_later_failure() {
    let (none, unknown) = (answer("none", &[], "none"), answer("unknown", &[], "restart"));
    let (done, error) = (steps(3) + FINISH, "ERROR cannot write the weights\n");
    let cleanup = "Traceback (most recent call last):\n  File \"util.py\", line 3, in _run_finalizers\n\
                   OSError: [Errno 16] Device or resource busy: '.nfs0042'\n";
    hold([
        ("an error", log(&format!("{done}{error}")), unknown.clone()),
        ("an exit code", log(&format!("{done}Job ended with exit code 2\n")), unknown.clone()),
        ("in another file", log(&done).with("job.err", "State: FAILED (exit code 2)\n"), unknown),
        ("an error before it", log(&format!("{}{error}{FINISH}", steps(3))), none.clone()),
        (
            "a stray flag",
            log(&format!("{done}sh: line 4: --lr: command not found\n")),
            none.clone(),
        ),
        ("a temporary folder on NFS", log(&format!("{done}{cleanup}")), none.clone()),
        ("an error at any time", log(&done).with("job.err", error), none),
    ]);
}

#[test]
fn one_ranks_clean_exit_is_no_finish() {
    let job = |exits: u32| {
        let exits = (0..exits).map(|pid| format!("[INFO] Process 7{pid} exits successfully.\n"));
        let launch = "nnodes=1, num_local_procs=3, node_rank=0\n";
        log(&format!("{launch}{}{}", steps(3), String::from_iter(exits)))
    };
    assert_eq!(job(2).answer().0, "unknown");
    assert_eq!(job(3).answer().0, "none");
}

#[test]
fn buffers_hold_bytes_and_not_lines() {
    let crash = steps(3) + &traceback("", "KeyError: 'x'");
    let after = |count| log(&(crash.clone() + &steps(count))).answer().0;
    assert_eq!(after(600), "crashed");
    assert_eq!(after(6000), "none");
}

#[test]
fn steps_that_only_stand_below_a_crash_may_be_standard_output_after_standard_error() {
    let verdict = log(&(traceback("", "KeyError: 'x'") + &steps(6000))).verdict();
    assert_eq!(verdict.cause, rankwarden_protocol::Cause::Unknown);
    assert_eq!(verdict.evidence[0].detail, "KeyError: 'x'");
}

#[test]
fn a_last_line_that_states_a_death_rules_out_none() {
    let after = |end| log(&format!("{}{end}\n", steps(3))).answer().0;
    for end in [
        "State: TIMEOUT (exit code 0)",
        "Hangup",
        "UserWarning: resource_tracker: There appear to be 2 leaked semaphore objects to clean up at shutdown",
        "exit_code=134",
        "Job was evicted.",
        "已终止",
        "总线错误 (核心已转储)",
        "go.sh: rivi 4:  812 Tapettu                 python a.py",
    ] {
        assert_ne!(after(end), "none", "{end}");
    }
    for end in ["EXIT_CODE=0", "State: RUNNING", "已保存"] {
        assert_eq!(after(end), "none", "{end}");
    }
}

#[test]
fn a_task_that_is_a_launcher_is_no_rank() {
    let start = "Setting OMP_NUM_THREADS environment variable for each process\n";
    let text = format!("{start}{}srun: error: n4: task 3: Killed\n", steps(3));
    assert_eq!(log(&text).answer(), answer("crashed", &[], "restart"));
}

#[test]
fn a_checkpoints_error_is_that_of_the_rank_that_it_names() {
    let relay = |rank| {
        let prefix = format!("[rank{rank}]: ");
        traceback(&prefix, "api.CheckpointException: CheckpointException ranks:dict_keys([3])")
            + &format!("{prefix}Traceback (most recent call last): (RANK 3)\n")
            + &format!("{prefix}  File \"/lib/fs.py\", line 3, in put\n")
            + &format!("{prefix}OSError: [Errno 122] Disk quota exceeded\n")
    };
    for text in [relay(0), (0..4).map(relay).collect::<String>() + REPORT] {
        let verdict = log(&(steps(3) + &text)).verdict();
        assert!(verdict.culprit_ranks == [3] && verdict.summary.contains("quota"), "{verdict:?}");
    }
}

#[test]
fn a_data_loader_that_the_scheduler_ends_is_no_fault() {
    let error = "RuntimeError: DataLoader worker (pid 8) is killed by signal: Terminated.";
    let text = steps(3) + &traceback("[rank2]: ", error);
    let limit = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-05T10:00:00 DUE TO TIME LIMIT ***\n";
    hold([
        ("at the limit", log(&format!("{text}{limit}")), answer("preempted", &[], "restart")),
        ("by itself", log(&text), answer("crashed", &[2], "restart")),
    ]);
}

#[test]
fn steps_after_a_failed_run_are_another_run_only_with_a_second_sign() {
    let failed = traceback("[rank0]: ", "OSError: x") + REPORT + &steps(9);
    let signal =
        |number| format!("{failed}Received {number} death signal, shutting down workers\n");
    let usage = "a.py: error: unrecognized arguments: -x\n";
    let (none, crashed) = (answer("none", &[], "none"), answer("crashed", &[0], "restart"));
    hold([
        ("it could not start", log(&format!("{usage}{}", steps(9))), none.clone()),
        ("a later finish", log(&format!("{failed}2026-03-03 09:40:00 step 10\n{FINISH}")), none),
        ("a finish that may be earlier", log(&format!("{failed}{FINISH}")), crashed.clone()),
        ("a hangup", log(&signal(1)), answer("preempted", &[], "restart")),
        ("a clean-up", log(&signal(15)), crashed.clone()),
        ("only steps", log(&failed), crashed),
    ]);
}

#[test]
fn neither_a_change_of_folder_nor_a_monitors_end_is_a_failure() {
    let chdir = "slurmstepd: error: couldn't chdir to `/a': No such file or directory: going to /tmp instead\n";
    let killed = |what| log(&format!("{}{FINISH}go.sh: line 9: 55 Killed     {what}\n", steps(3)));
    let both = Files::default().with("job.out", &steps(3)).with("job.err", chdir);
    assert_eq!(both.answer().0, "none");
    assert_eq!(killed("nvidia-smi -l 5").answer().0, "none");
    assert_eq!(killed("python a.py --report tensorboard -v").answer().0, "crashed");
}

#[test]
fn a_process_that_the_training_outlives_to_its_finish_was_a_helper() {
    let killed = "go.sh: line 9: 55 Killed     python upload.py\n";
    let bars = " 1%| | 1/90 [00:01<01:00]\n 2%| | 2/90 [00:02<01:00]\n";
    let later = "step 4/9000 loss 1.5\nstep 5/9000 loss 1.5\n";
    let job = |before: &str, after: &str| log(&format!("{before}{killed}{after}")).answer().0;
    assert_eq!(job(&steps(3), &format!("{later}{FINISH}")), "none");
    assert_eq!(job(&steps(3), later), "crashed");
    // Standard error, and then standard output.
    assert_eq!(job(bars, &format!("{later}{FINISH}")), "crashed");
    assert_eq!(job("", &format!("{later}{FINISH}")), "crashed");
}

#[test]
fn a_step_that_slurm_ends_after_the_finish_is_no_failure() {
    let cancelled = |what| {
        format!("slurmstepd: error: *** {what} ON n1 CANCELLED AT 2026-01-05T10:00:00 ***\n")
    };
    let (step, done) = (cancelled("STEP 7.0"), steps(3) + FINISH);
    let (none, preempted) = (answer("none", &[], "none"), answer("preempted", &[], "restart"));
    hold([
        ("in one file", log(&format!("{done}{step}")), none.clone()),
        ("in two", log(&done).with("job.err", &step), none),
        ("with no finish", log(&(steps(3) + &step)), preempted.clone()),
        ("the job too", log(&format!("{done}{step}{}", cancelled("JOB 7"))), preempted),
    ]);
}

#[test]
fn a_traceback_needs_no_first_line() {
    let frames = "  File \"/app/a.py\", line 9, in <module>\n    main()\n";
    let after = |end| log(&format!("{}{frames}{end}", steps(3))).answer().0;
    assert_eq!(after("KeyError: 'x'\n"), "crashed");
    assert_eq!(after("step 4\nKeyError: 'x'\n"), "unknown");
}

#[test]
fn an_exception_that_points_to_an_earlier_error_is_not_the_answer() {
    let queue =
        "[rank2]:[E105 10:00:00.1 compiler_depend.ts:444] NPU out of memory. It needs 2 GiB\n";
    let pointer = traceback("", "RuntimeError: The Inner error is reported as above.");
    let text = format!("{}{queue}{pointer}", steps(3));
    assert_eq!(log(&text).answer(), answer("out-of-memory", &[2], "fail"));
}
