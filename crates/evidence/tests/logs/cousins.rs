//! The corpus's cases with one thing changed, and failures that it lacks.

use crate::support::{Files, answer, hold, log};

#[test]
fn a_kernel_line_counts_only_for_its_time_its_node_and_its_gpu() {
    let xid = || Files::of("xid79-off-the-bus");
    let (fault, own) =
        (answer("gpu-fault", &[10], "quarantine"), answer("cuda-error", &[10], "restart"));
    let dated = r"\[Tue Jan 14 06:08:11 2025\]";
    let stall = || Files::of("all-ranks-same-timeout");
    hold([
        (
            "syslog",
            xid()
                .change(dated, "Jan 14 06:08:11 gpu-03 kernel:")
                .change("dmesg-gpu-03", "messages"),
            fault.clone(),
        ),
        (
            "journalctl",
            xid().change(dated, "2025-01-14T06:08:11+0000 gpu-03.example kernel:"),
            fault.clone(),
        ),
        ("uptime", xid().change(dated, "[81234.500000]"), fault.clone()),
        ("another zone", xid().change(dated, "[Mon Jan 13 22:08:11 2025]"), fault.clone()),
        ("no pod list", xid().without("pods"), fault.clone()),
        ("no bus in the logs", xid().change(r".*NCCL INFO.*\n", ""), fault.clone()),
        ("no word of the rank", xid().change(r".*CUDA error.*\n", ""), fault),
        ("last week", xid().change(dated, "[Tue Jan  7 06:08:11 2025]"), own.clone()),
        ("after the job", xid().change(dated, "[Tue Jan 14 06:49:00 2025]"), own.clone()),
        ("another GPU", xid().change("0000:3a:00", "0000:e1:00"), own.clone()),
        ("another node", xid().change("dmesg-gpu-03", "dmesg-gpu-030"), own.clone()),
        ("no kernel log", xid().without("dmesg"), own),
        (
            "old and undated",
            Files::of("device-assert-stale-xid")
                .change(r"\[\w+ Oct.{17}\]", "[100.000000]")
                .change(".*loading NVIDIA.*", ""),
            answer("cuda-error", &[1], "restart"),
        ),
        (
            "contained",
            Files::of("ecc-uncorrectable-torch21").change(r".*\): 48,.*\n", ""),
            answer("gpu-fault", &[5], "restart"),
        ),
        (
            "ECC alone",
            Files::of("ecc-uncorrectable-torch21").without("dmesg"),
            answer("gpu-fault", &[5], "quarantine"),
        ),
        (
            "NVLink alone",
            Files::of("nvlink-xid74").without("dmesg"),
            answer("link", &[3], "quarantine"),
        ),
        (
            "a kernel alone",
            xid().without("pods").without("worker"),
            answer("gpu-fault", &[], "quarantine"),
        ),
        (
            "a port under a stall",
            stall().with(
                "b/dmesg-gpu-11.log",
                "[Tue Apr  8 04:29:15 2025] mlx5_core 0000:5e:00.0 ib0: Link down\n",
            ),
            answer("link", &[4, 5, 6, 7], "quarantine"),
        ),
        (
            "a port of the day before",
            stall().with(
                "b/dmesg-gpu-11.log",
                "[Mon Apr  7 04:29:15 2025] mlx5_core 0000:5e:00.0 ib0: Link down\n",
            ),
            answer("unknown", &[], "restart"),
        ),
        (
            "a port by NCCL alone",
            Files::of("ib-port-flapping").without("dmesg"),
            answer("link", &[2], "quarantine"),
        ),
        (
            "a port by the kernel alone",
            Files::of("ib-port-flapping").change(".*async event.*\n", ""),
            answer("link", &[2], "quarantine"),
        ),
    ]);
}

#[test]
fn an_event_from_long_before_the_failure_or_xid_109_quarantines_nothing() {
    let xid = || Files::of("xid79-off-the-bus").rewrite(r".*GPU 0000.*fallen off.*\n", "");
    let code = |code: &str| xid().change(r"\): 79,.*", &format!("): {code}, pid=1"));
    let (dated, own) = (r"\[Tue Jan 14 06:08:11 2025\]", answer("cuda-error", &[10], "restart"));
    let nvlink = |time| {
        let line = format!("[Tue Jan 14 {time} 2025] NVRM: Xid (PCI:0000:3a:00): 74, pid=1\n");
        log("2025-01-14 05:00:00 rank 0 world_size=2\n\
             2025-01-14 09:00:00 [TC][rank=0] Operation timed out after 7200 s\n\
             2025-01-14 09:00:00 [TC][rank=1] Operation timed out after 7200 s\n")
        .with("dmesg", &line)
    };
    let crash = |xid: u32, time: &str| {
        let line = format!("Jan 14 {time} n1 kernel: NVRM: Xid (PCI:0000:3a:00): {xid}, pid=1\n");
        log("2025-01-14 05:00:00 rank 0 world_size=2\n\
             [rank1]:[E114 09:00:00.0 ProcessGroupNCCL.cpp:1] Process group watchdog thread \
             terminated with exception: CUDA error: unspecified launch failure\n")
        .with("messages", &line)
    };
    let port = || Files::of("ib-port-flapping").change(".*async event.*\n", "");
    let restart = answer("cuda-error", &[1], "restart");
    hold([
        ("Xid 109", code("109"), own.clone()),
        ("NVLink", code("74"), answer("link", &[10], "quarantine")),
        ("NVLink, undated", code("74").change(dated, "[81234.500000]"), own),
        ("NVLink, just before", crash(74, "08:59:50"), answer("link", &[1], "quarantine")),
        ("NVLink, 20 minutes before", crash(74, "08:40:00"), restart.clone()),
        ("NVLink, an hour before", crash(74, "08:00:00"), restart.clone()),
        ("ECC, just before", crash(48, "08:59:50"), answer("gpu-fault", &[1], "quarantine")),
        ("ECC, 20 minutes before", crash(48, "08:40:00"), restart),
        ("as a long stall began", nvlink("06:59:55"), answer("link", &[], "quarantine")),
        ("before it", nvlink("06:40:00"), answer("unknown", &[], "restart")),
        (
            "a port, undated",
            port().change(r"\[Tue Jan 14 [\d:]+ 2025\]", "[5.000000]"),
            answer("link", &[], "restart"),
        ),
    ]);
}

#[test]
fn a_kill_is_out_of_memory_only_if_something_says_so() {
    let oom = || Files::of("host-oom-kill");
    let host = answer("out-of-memory", &[2], "restart");
    let slurm = "0: step 1\n1: step 1\nslurmstepd: error: Detected 1 oom_kill event in StepId=7.0.\n\
                 srun: error: n1: task 2: Out Of Memory\nsrun: Terminating StepId=7.0\nsrun: error: n1: tasks 0-1,3: Killed\n";
    hold([
        (
            "by a pasted list",
            oom()
                .without("dmesg")
                .change(r#"^\{\s*"apiVersion""#, "$$ kubectl get pods -o json\n$0"),
            host.clone(),
        ),
        ("by the pod", oom().without("dmesg"), host.clone()),
        ("by the kernel", oom().change("OOMKilled", "Error"), host.clone()),
        ("by Slurm", log(slurm), host),
        (
            "by nobody",
            oom().without("dmesg").change("OOMKilled", "Error"),
            answer("crashed", &[2], "restart"),
        ),
        (
            "a segfault",
            oom().without("dmesg").change("OOMKilled", "Error").change(": -9", ": -11"),
            answer("crashed", &[2], "restart"),
        ),
    ]);
}

#[test]
fn the_earliest_event_beats_the_loudest() {
    let signal =
        "W0114 08:00:58.000000 1 api.py:704] Received 15 death signal, shutting down workers\n";
    let caught = "Traceback (most recent call last):\n  File \"t.py\", line 1, in f\n\
                  torch.OutOfMemoryError: CUDA out of memory.\n";
    let python = || Files::of("peer-python-exception");
    let crashed = answer("crashed", &[3], "restart");
    hold([
        (
            "no pod list",
            Files::of("peer-got-sigterm").without("pods"),
            answer("preempted", &[2, 3], "restart"),
        ),
        (
            "an eviction with no log",
            Files::of("peer-got-sigterm").change(r"\[pod/lm-sft-worker-1.*\n", ""),
            answer("preempted", &[2, 3], "restart"),
        ),
        (
            "a clean-up",
            python().change("(W0114 08:00:56.023)", &format!("{signal}$1")),
            crashed.clone(),
        ),
        ("no prefixes", python().change(r"\[rank\d\]: ?", ""), crashed.clone()),
        ("no greetings", python().change(".*starting on.*\n", ""), crashed.clone()),
        (
            "a victim's clock is behind",
            python().change(r"08:00:5([56])", "07:58:5$1"),
            crashed.clone(),
        ),
        (
            "an error that was outlived",
            python().change("(.*resuming.*\n)", &format!("${{1}}{caught}")),
            crashed,
        ),
        (
            "the same in a healthy job",
            Files::of("healthy-noisy").without("pods").change(
                "(.*OVERFLOW.*\n)",
                &format!(
                    "${{1}}{}",
                    caught.replace('\n', "\n[pod/asr-sft-worker-0/pytorch] ").replacen(
                        "Trace",
                        "[pod/asr-sft-worker-0/pytorch] Trace",
                        1
                    )
                ),
            ),
            answer("none", &[], "none"),
        ),
        (
            "a time limit",
            log(
                "0: 2025-01-01 10:00:00 step 5\nslurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025-01-01T10:00:09 DUE TO TIME LIMIT ***\n",
            ),
            answer("preempted", &[], "restart"),
        ),
        (
            "NaN on one rank",
            Files::of("nan-divergence-all-ranks")
                .change(r"(?m)^[0-46-7]: \[rank.*\n", "")
                .change(r"task ([0-46-7]): Exited.*", "task $1: Terminated"),
            answer("nan", &[5], "restart"),
        ),
    ]);
}

#[test]
fn silence_names_a_rank_only_if_it_is_the_only_one_and_was_heard() {
    let unknown = answer("unknown", &[], "restart");
    let stuck = || Files::of("watchdog-heartbeat-stuck");
    let sizes = || Files::of("allgather-shape-mismatch");
    hold([
        ("silent", stuck().change(".*got stuck.*\n", ""), answer("absent", &[3], "restart")),
        ("not collected", stuck().without("rank3"), unknown.clone()),
        (
            "two are silent",
            Files::of("rank0-eval-torch1").change(r".*\[Rank 3\].*\n", ""),
            unknown.clone(),
        ),
        ("only the launcher", stuck().without("rank"), unknown.clone()),
        (
            "an uneven all-to-all",
            sizes().change("_ALLGATHER_BASE", "ALLTOALL_BASE"),
            unknown.clone(),
        ),
        (
            "another group",
            sizes().change(r"GUID 0\(default_pg\) Rank 5", "GUID 7(tp) Rank 5"),
            unknown,
        ),
        (
            "no pod list",
            Files::of("rendezvous-worker-missing").without("pods"),
            answer("rendezvous", &[3], "restart"),
        ),
        (
            "two ranks to a pod",
            Files::of("rendezvous-worker-missing").change("per-node=1", "per-node=2"),
            answer("rendezvous", &[6, 7], "restart"),
        ),
    ]);
}

#[test]
fn attempts_are_told_apart_in_one_file_and_in_folders_of_any_name() {
    let twice = || Files::of("illegal-access-repeats");
    let text = |case: &str, name: &str| {
        Files::of(case)
            .0
            .into_iter()
            .filter(|it| it.0.ends_with(name))
            .map(|it| it.1)
            .collect::<String>()
    };
    let both = text("illegal-access-repeats", "worker-0.log");
    let (fail, restart) =
        (answer("cuda-error", &[2], "fail"), answer("cuda-error", &[2], "restart"));
    hold([
        ("one file", log(&both), fail.clone()),
        (
            "other names",
            twice().change("attempt-1", "zeta").change("attempt-2", "alpha"),
            fail.clone(),
        ),
        ("side by side", twice().change(r"attempt-(\d)/", "j${1}_"), fail),
        ("once", twice().without("attempt-1"), restart.clone()),
        ("elsewhere", log(&both.replacen("line 58", "line 70", 1)), restart),
        (
            "another fault before",
            log(&(text("nvlink-xid74", "train.log")
                + &text("rank0-checkpoint-too-slow", "train.log"))),
            answer("absent", &[0], "restart"),
        ),
        (
            "healthy again",
            log(&(both + "2024-10-15 05:00:00,000 INFO [rank 0] starting, world_size=4\nstep 1\n")),
            answer("none", &[], "none"),
        ),
    ]);
}

#[test]
fn other_launchers_and_collectors_are_understood() {
    let spawn = "torch.multiprocessing.spawn.ProcessRaisedException: \n\n-- Process 2 terminated with the following error:\n\
                 Traceback (most recent call last):\n  File \"t.py\", line 3, in f\nRuntimeError: CUDA out of memory.\n";
    hold([
        (
            "spawn",
            log(&format!("rank 0 local_rank 0 world_size 4\n{spawn}")),
            answer("out-of-memory", &[2], "fail"),
        ),
        (
            "mpirun",
            log(
                "[1,0]<stdout>:step 3\nmpirun noticed that process rank 5 with PID 0 on node n2 exited on signal 11 (Segmentation fault).\n",
            ),
            answer("crashed", &[5], "restart"),
        ),
        (
            "torchrun's prefix and PyTorch's",
            log(
                " 5%| | 5/99 [00:01]\r[rank0]:[rank8]: Traceback (most recent call last):\n[rank0]:[rank8]: KeyError: 'lr'\n",
            ),
            answer("crashed", &[8], "restart"),
        ),
        (
            "nccl2",
            log("rank 1 world_size=3
[TC][rank=0] Operation timed out after 600 s
[TC][rank=2] Operation timed out after 600 s
"),
            answer("absent", &[1], "restart"),
        ),
        (
            "a driver that fits nowhere",
            Files::of("driver-mismatch-one-node").change(
                r"socketProgress: Conn.*",
                "nvmlInit_v2() failed: Driver/library version mismatch",
            ),
            answer("config", &[], "fail"),
        ),
    ]);
}
