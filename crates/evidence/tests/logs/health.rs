//! `none` needs evidence, and a fault needs a death.

use rankwarden_protocol::Cause;

use crate::support::{Files, answer, caught, hold, log, traceback};

const STEPS: &str = "step 1 loss 2.5\nstep 2 loss 2.4\nstep 3 loss 2.3\n";
const LATER_STEPS: &str = "step 4 loss 2.2\nstep 5 loss 2.1\n";

fn both(out: &str, err: &str) -> Files {
    Files::default().with("job.out", out).with("job.err", err)
}

#[test]
fn a_job_is_healthy_only_if_it_worked_or_finished_after_its_last_error() {
    let (none, unknown) = (answer("none", &[], "none"), answer("unknown", &[], "restart"));
    let error = "FATAL: the shard index is corrupt\n";
    let start = "2026-01-05 10:00:00 INFO loading the model\n";
    hold([
        ("steps", log(STEPS), none.clone()),
        ("a progress bar", log(" 40%|##  | 40/100 [01:10<01:45,  1.7s/it]\n"), none.clone()),
        ("requests", log("INFO: 10.0.0.1:5 - \"POST /v1/chat HTTP/1.1\" 200 OK\n"), none.clone()),
        ("a step rate", log("INFO:tensorflow:global_step/sec: 2.5\n"), none.clone()),
        ("a finish", log("2026-01-05 10:00:00,120 INFO Training complete.\n"), none.clone()),
        ("an error and steps", log(&format!("{STEPS}{error}{LATER_STEPS}")), none.clone()),
        ("a metric named error", log(&format!("{STEPS}test error: 0.03\n")), none.clone()),
        ("a warning", both(STEPS, "WARNING: failed to import apex\n"), none),
        ("only a start", log(start), unknown.clone()),
        ("only settings", log(&format!("{start}max_steps: 500\nsave_steps=9\n")), unknown.clone()),
        ("loading", log("Loading shards: 40%|## | 4/10 [01:10<01:45]\n"), unknown.clone()),
        ("an unknown error", log(&format!("{STEPS}{error}")), unknown.clone()),
        ("the same in another file", both(STEPS, error), unknown.clone()),
        ("a kernel alone", log("[Tue Jan 14 05:54:13 2025] eth0: link is ready\n"), unknown),
    ]);
}

#[test]
fn a_word_that_a_script_prints_after_any_job_is_no_evidence() {
    let start = "2026-01-05 10:00:00 INFO loading the model\n";
    let unfinished = [
        "step 18/1000 loss 2.5\nstep 19/1000 loss 2.4\n",
        " iteration 10/ 500 | lm loss: 2.5\n iteration 20/ 500 | lm loss: 2.4\n",
        "Epoch [3/10], Step [100/100], Loss: 2.5\n",
        " 40%|##  | 40/100 [01:10<01:45,  1.7s/it]\n",
    ];
    let error = format!("{STEPS}FATAL: the index is corrupt\n{}", "closing\n".repeat(20));
    for word in [
        "Done",
        "# All done",
        "0: Done. Results in /out",
        "Training finished at Mon Jan  5 10:20:00 UTC 2026",
        "Job completed successfully",
        "PASS: 2 requests",
        "All done for rank 0",
        "[1]: Done.",
        "[rank0]:[W105 10:20:00.1 ProcessGroupNCCL.cpp:1] Warning: destroy_process_group() was not called before program exit",
    ] {
        for before in [start, &error].into_iter().chain(unfinished) {
            assert_eq!(log(&format!("{before}{word}\n")).answer().0, "unknown", "{before}{word}");
        }
        assert_eq!(both(word, unfinished[3]).answer().0, "unknown", "{word}");
        assert_eq!(both(&format!("{STEPS}{word}"), "FATAL: no index\n").answer().0, "unknown");
    }
}

#[test]
fn the_summary_says_whether_the_job_is_known_to_have_finished() {
    let (finished, open) = ("and the job finished.", "do not show that the job finished.");
    for (text, end) in [
        ("step 9/10 loss 2.5\nstep 10/10 loss 2.4\nDone\n", finished),
        ("step 3/10 loss 2.5\nTraining complete after step 4\n", finished),
        ("[0]: Done.\n[1]: Done.\n", finished),
        ("Epoch 53/100\nloss: 0.28\nAll done for rank 1\nAll done for rank 0\n", finished),
        ("world_size=4\nloss: 0.28\nAll done for rank 1\nAll done for rank 0\n", open),
        ("step 18/1000 loss 2.5\nstep 19/1000 loss 2.4\n", open),
        ("step 18/1000 loss 2.5\nDone\nstep 19/1000 loss 2.4\nEvaluation done\n", open),
        ("step 800/1000 loss 2.5\nstep 900/1000 loss 2.4\nDone\n", open),
        ("epoch 3/50 loss 2.5\nEarly stopping\nDone\n", open),
        ("step 1 loss 2.5\nTraining finished\n", open),
    ] {
        let verdict = log(text).verdict();
        assert!(
            verdict.cause == Cause::None && verdict.summary.ends_with(end),
            "{text}{verdict:?}"
        );
    }
}

#[test]
fn a_servers_shutdown_hides_no_fault() {
    let served = "INFO: 10.0.0.1:5 - \"POST /v1/chat HTTP/1.1\" 200 OK\n";
    let stop = "INFO:     Shutting down\n";
    let memory = caught("ERROR engine.py:9] ", "RuntimeError: CUDA out of memory.");
    for text in [
        format!("{served}{stop}Segmentation fault (core dumped)\n"),
        format!("{served}{stop}Worker proc VllmWorker-1 died unexpectedly (exit code: 1)\n"),
        format!("{served}{stop}{memory}"),
        format!("{served}{memory}{stop}"),
        format!("{served}{stop}{}", caught("[rank1]: ", "KeyError: 'x'")),
        format!("{STEPS}{stop}Killed\n"),
    ] {
        assert_ne!(log(&text).answer().0, "none", "{text}");
    }
}

#[test]
fn other_services_in_a_system_log_hide_no_death() {
    let by = |service: &str, text: &str| -> String {
        text.lines().map(|line| format!("Jan 14 08:00:50 n1 {service}[5]: {line}\n")).collect()
    };
    let (steps, login) = (by("python", STEPS), by("sshd", "Accepted publickey for root"));
    let killed = by("systemd", "t.service: Main process exited, code=killed, status=9/KILL");
    let crash = traceback("", "KeyError: 'x'");
    let (none, unknown) = (answer("none", &[], "none"), answer("unknown", &[], "restart"));
    hold([
        ("at work", log(&format!("{killed}{login}{steps}")), none),
        ("killed", log(&format!("{login}{steps}{killed}")), unknown.clone()),
        ("in a plain log", log(&format!("{STEPS}{killed}")), unknown.clone()),
        ("under another name", log(&format!("{login}{steps}{}", by("sh", &crash))), unknown),
        (
            "crashed",
            log(&format!("{login}{steps}{}", by("python", &crash))),
            answer("crashed", &[], "restart"),
        ),
    ]);
}

#[test]
fn a_kernel_line_of_28_february_explains_a_failure_on_1_march() {
    let job = "2025-02-28 23:00:00 [rank 0] starting on n1, local_rank=0, world_size=1\n\
               2025-03-01 00:00:10 [rank 0] RuntimeError: CUDA error: unspecified launch failure\n";
    let job = job.to_owned()
        + &traceback("[rank0]: ", "RuntimeError: CUDA error: unspecified launch failure");
    let xid = "Feb 28 23:59:50 n1 kernel: NVRM: Xid (PCI:0000:3a:00): 79, pid=1\n";
    assert_eq!(log(&job).with("syslog", xid).answer().0, "gpu-fault");
}

#[test]
fn the_way_a_log_was_copied_changes_nothing() {
    let crash = format!("{STEPS}{}", traceback("[rank2]: ", "KeyError: 'x'"));
    let reversed: String = format!("{STEPS}FATAL: no index\n{}", "x\n".repeat(9))
        .lines()
        .rev()
        .map(|it| format!("{it}\n"))
        .collect();
    hold([
        ("no-break spaces", log(&crash.replace(' ', "\u{a0}")), answer("crashed", &[2], "restart")),
        ("newest first", log(&reversed), answer("unknown", &[], "restart")),
    ]);
}

#[test]
fn a_last_line_that_tells_of_a_failure_rules_out_none() {
    for end in [
        "Terminated",
        "command terminated with exit code 137",
        "trainer-1 exited with code 137",
        "Job 'raysubmit_x' failed",
        "wandb: Waiting for W&B process to finish... (failed 1)",
        "Loss is nan, stopping training",
        "INFO step 4 loss=nan",
        "[1]+  Exit 1    nohup python train.py",
        "make: *** [Makefile:3: train] Error 1",
        "State: OUT_OF_MEMORY (exit code 0)",
        "Connection to gpu-02 closed by remote host.",
        "Traceback (most recent call last):\n  File \"t.py\", line 3, in <module>",
    ] {
        assert_ne!(log(&format!("{STEPS}{end}\n")).answer().0, "none", "{end}");
    }
    let journal = "Jan 14 08:00:50 n1 python[5]: step 1\n\
                   Jan 14 08:00:53 n1 systemd[1]: t.service: Main process exited, code=killed, status=9/KILL\n";
    assert_eq!(log(journal).answer(), answer("crashed", &[], "restart"));
    let pod = r#"{"kind": "Pod", "metadata": {"name": "w"}, "status": {"phase": "Failed"}}"#;
    assert_eq!(log(STEPS).with("pod.json", pod).answer(), answer("unknown", &[], "restart"));
}

#[test]
fn an_unknown_failure_shows_its_last_errors() {
    let verdict = log(&format!("{STEPS}ERROR: the lease has expired\nclosing files\n")).verdict();
    assert!(verdict.summary.starts_with("No known failure was recognised"), "{verdict:?}");
    let cited = &verdict.evidence[0];
    assert_eq!((&*cited.source, &*cited.detail), ("job.log:4", "ERROR: the lease has expired"));
}

#[test]
fn a_logged_error_is_a_fault_only_with_a_death() {
    let worker = caught("(Reward pid=41) ", "ValueError: no answer in the text");
    let death = "run.sh: line 3: 77 Killed                  python train.py\n";
    let none = answer("none", &[], "none");
    hold([
        ("steps follow", log(&format!("{STEPS}{worker}{LATER_STEPS}")), none.clone()),
        ("a finish follows", log(&format!("{STEPS}{worker}Job 'j1' succeeded\n")), none.clone()),
        ("outlived before", log(&format!("{worker}{STEPS}{worker}")), none.clone()),
        (
            "at exit",
            log(&format!("{STEPS}Exception ignored in: <f>\n{}", caught("", "OSError: closed"))),
            none,
        ),
        ("nothing follows", log(&format!("{STEPS}{worker}")), answer("unknown", &[], "restart")),
        ("a death", log(&format!("{STEPS}{worker}{death}")), answer("crashed", &[], "restart")),
    ]);
}

#[test]
fn neither_a_scripts_last_word_nor_buffered_output_hides_a_crash() {
    let memory = traceback("", "RuntimeError: CUDA out of memory.");
    let exit = "[ERROR] ['python', '--local_rank=3'] exits with return code = 1\n";
    let crash = answer("out-of-memory", &[], "fail");
    hold([
        (
            "and a last redraw",
            log(&format!("{memory}{STEPS} 2%|# | 20/999 [01:01<49:00]\n")),
            crash.clone(),
        ),
        ("buffered steps", log(&format!("{STEPS}{memory}{LATER_STEPS}")), crash.clone()),
        (
            "wandb's summary",
            log(&format!(
                "{STEPS}{}wandb: epoch 3\nwandb: global_step 9\n",
                memory.replace("<module>", "main")
            )),
            crash.clone(),
        ),
        ("an echo", log(&format!("{STEPS}{memory}Training finished\n")), crash.clone()),
        ("in another file", both(&format!("{STEPS}Training finished\n"), &memory), crash.clone()),
        ("other ranks' steps", log(&format!("{STEPS}{memory}{LATER_STEPS}{exit}")), crash),
    ]);
}

#[test]
fn what_an_orderly_stop_prints_is_no_fault() {
    let served = "INFO: 10.0.0.1:5 - \"POST /v1/chat HTTP/1.1\" 200 OK\n";
    let stop = "INFO:     Shutting down\n";
    let dead = caught("(APIServer pid=9) ERROR ", "EngineDeadError: See the stack trace above");
    let closed = "[Rank 1] Collective raised the following async exception: NCCL error: unhandled system error\n";
    let none = answer("none", &[], "none");
    hold([
        ("after the stop", log(&format!("{served}{stop}{dead}Killed\n")), none.clone()),
        ("before it", log(&format!("{served}{dead}{stop}")), answer("crashed", &[], "restart")),
        ("after training", log(&format!("{STEPS}Training completed\n{closed}")), none),
        ("during it", log(&format!("{STEPS}{closed}")), answer("unknown", &[], "restart")),
    ]);
}

#[test]
fn an_error_of_every_rank_names_none_and_fails_only_if_it_would_repeat() {
    let on = |ranks: &[u32], error: &str| -> String {
        let errors = ranks.iter().map(|rank| traceback(&format!("[rank{rank}]: "), error));
        (0..4).map(|rank| format!("rank {rank} world_size=4\n")).chain(errors).collect()
    };
    let (bug, all) = ("TypeError: f() takes no argument", [0, 1, 2, 3]);
    let noise = "x = 1\n".repeat(10_000);
    let (fail, restart) = (answer("crashed", &[], "fail"), answer("crashed", &[], "restart"));
    hold([
        ("at the start", log(&on(&all, bug)), fail.clone()),
        ("the only process", log(&traceback("", bug)), fail),
        ("after steps", log(&format!("{STEPS}{}", on(&all, bug))), restart.clone()),
        (
            "after steps in the middle of a long log",
            log(&format!("{noise}{STEPS}{noise}{}", on(&all, bug))),
            restart.clone(),
        ),
        ("of the network", log(&on(&all, "ConnectionError: hub.invalid")), restart),
        ("on one rank", log(&on(&[2], bug)), answer("crashed", &[2], "restart")),
    ]);
}

#[test]
fn a_time_limit_long_after_the_last_output_is_a_hang() {
    let job = |times: &[&str], rest: &str, end: &str| {
        let steps = times.iter().enumerate().map(|(n, at)| format!("2026-01-05 {at} step 1{n}\n"));
        let limit = format!(
            "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-05T{end} DUE TO TIME LIMIT ***\n"
        );
        both(&(steps.collect::<String>() + rest), &limit)
    };
    let (often, preempted) = (["10:00:00", "10:00:30"], answer("preempted", &[], "restart"));
    let hung = job(&often, "", "13:20:30");
    let summary = "The job hung: it wrote nothing for 3h 20m, and then reached its time limit.";
    assert_eq!(hung.verdict().summary, summary);
    let starting = job(&[], "2026-01-05 10:00:40 INFO joining the group\n", "14:00:50");
    assert!(starting.verdict().summary.starts_with("The job hung: it wrote nothing for 4h"));
    let in_doubt = job(&often, "", "12:00:50").verdict();
    assert!(in_doubt.evidence.iter().any(|it| it.detail.contains("time zone")), "{in_doubt:?}");
    let without_times = job(&often, LATER_STEPS, "13:20:30").verdict();
    let warns = without_times.evidence.iter().any(|it| it.detail.contains("had not hung"));
    assert!(warns, "{without_times:?}");
    hold([
        ("silent", hung, answer("unknown", &[], "restart")),
        ("at work", job(&often, "", "10:00:50"), preempted.clone()),
        ("another time zone", job(&often, "", "12:00:50"), preempted.clone()),
        ("long epochs", job(&["06:00:00", "08:30:00"], "", "10:50:00"), preempted.clone()),
        ("steps without times", job(&often, LATER_STEPS, "13:20:30"), preempted),
    ]);
}

#[test]
fn a_flood_of_warnings_hides_neither_the_work_nor_the_failure() {
    let warning = "n1:71:90 [0] NCCL WARN Connection closed by remote peer n2<1>\n";
    let flood: String = (0..20_000).map(|n| format!("{warning}step {n}\n")).collect();
    let end = "step 20000\nstep 20001\n";
    let crash = traceback("[rank3]: ", "KeyError: 'lr'");
    hold([
        ("healthy", log(&format!("{flood}{end}")), answer("none", &[], "none")),
        ("crashed", log(&format!("{flood}{crash}{flood}")), answer("crashed", &[3], "restart")),
    ]);
}

#[test]
fn an_error_that_was_caught_does_not_cut_off_another_ranks_traceback() {
    let noise = "x = 1\n".repeat(10_000);
    let crash = traceback("[rank3]: ", "KeyError: 'lr'");
    let (frames, error) = crash.trim_end().rsplit_once('\n').unwrap();
    let worker = caught("(Reward pid=41) ", "ValueError: no answer in the text");
    let text = format!("{STEPS}{noise}{frames}\n{worker}{LATER_STEPS}x\n{error}\n{noise}");
    assert_eq!(log(&text).answer(), answer("crashed", &[3], "restart"));
}
