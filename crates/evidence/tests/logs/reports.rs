//! What launchers and frameworks say about ranks, in the wording of their source.

use rankwarden_evidence::logs::Rules;

use crate::support::{answer, answer_of, hold, judge, log, traceback};

fn after_steps(text: &str) -> crate::support::Files {
    log(&format!("step 1\nstep 2\n{text}\n"))
}

#[test]
fn a_launcher_names_the_rank_that_died_first() {
    let crashed = |ranks: &[u32]| answer("crashed", ranks, "restart");
    let hydra = |rank: u32, signal: u32| {
        format!(
            "=   BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES\n=   RANK {rank} PID 9{rank} RUNNING AT n2\n=   KILLED BY SIGNAL: {signal} (x)\n"
        )
    };
    let first = "the job to be terminated. The first process to do so was:";
    hold([
        (
            "Open MPI 5",
            after_steps(&format!(
                "{first}\n\n   Process name: [prterun-n1-43@1,5]\n   Exit code:    1"
            )),
            crashed(&[5]),
        ),
        (
            "a signal",
            after_steps(
                "prterun noticed that process rank 5 with PID 4 on node n2 exited on\nsignal 11 (Segmentation fault).",
            ),
            crashed(&[5]),
        ),
        (
            "MPI_Abort",
            after_steps(
                "MPI_ABORT was invoked on rank 3 in communicator MPI_COMM_WORLD\nwith errorcode 1.",
            ),
            crashed(&[3]),
        ),
        (
            "MPICH",
            after_steps(
                "Abort(1) on node 6 (rank 2 in comm 3): application called MPI_Abort(comm, 1)",
            ),
            crashed(&[6]),
        ),
        (
            "horovodrun",
            after_steps(&format!("{first}\nProcess name: 3\nExit code: 1")),
            crashed(&[3]),
        ),
        (
            "PALS",
            after_steps(
                "x1.hsn.example: rank 96 died from signal 11\nx1.hsn.example: rank 99 died from signal 15",
            ),
            crashed(&[96]),
        ),
        ("Intel MPI", after_steps(&(hydra(0, 9) + &hydra(1, 11) + &hydra(2, 9))), crashed(&[1])),
        ("all killed", after_steps(&(hydra(0, 9) + &hydra(1, 9))), crashed(&[])),
        (
            "JAX",
            after_steps(
                "UNAVAILABLE: The following tasks are unhealthy (stopped sending heartbeats):\n/job:jax_worker/replica:0/task:3\nThe tasks have crashed.",
            ),
            crashed(&[3]),
        ),
        (
            "a second engine",
            after_steps(
                "(EngineCore_DP1 pid=9) Worker proc VllmWorker-2 died unexpectedly\nEngineDeadError: x",
            ),
            crashed(&[]),
        ),
        (
            "all tasks alike",
            after_steps(
                "srun: error: n1: task 1: Exited with exit code 1\nsrun: error: n1: tasks 0,2-3: Exited with exit code 1",
            ),
            crashed(&[]),
        ),
        ("the shell", after_steps("Segmentation fault (core dumped)"), crashed(&[])),
        (
            "only signals",
            after_steps("x1.hsn.example: rank 0 died from signal 15"),
            answer("preempted", &[], "restart"),
        ),
    ]);
}

#[test]
fn a_local_rank_is_named_only_if_its_node_is_known() {
    let lightning = "[rank: 1] Child process with PID 6 terminated with code -9.";
    let greetings: String =
        (4..8).map(|it| format!("GLOBAL_RANK: {it}, MEMBER: {}/8\n", it + 1)).collect();
    hold([
        (
            "the second node",
            log(&format!("{greetings}{lightning}\n")),
            answer("crashed", &[5], "restart"),
        ),
        ("any node", after_steps(lightning), answer("crashed", &[], "restart")),
    ]);
}

#[test]
fn ranks_that_others_wait_for_are_named_unless_the_job_goes_on() {
    let absent = |ranks: &[u32]| answer("absent", ranks, "restart");
    let horovod = "Missing ranks:\n3: [allreduce.a, allreduce.b]\n5!: [allreduce.a]";
    let unique_id = |rank: u32, member: u32| {
        let error = format!(
            "DistBackendError: [{member}] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via c10d key-value store by key '0', but store->get('0') got error: Socket Timeout"
        );
        log(&traceback(&format!("[rank{rank}]: "), &error))
    };
    let barrier = "DEADLINE_EXCEEDED: Barrier timed out. Id: x\nThe first task at the barrier: /job:jax_worker/replica:0/task:1. Some timed out task names:\n/job:jax_worker/replica:0/task:6";
    hold([
        ("Horovod", after_steps(horovod), absent(&[3, 5])),
        (
            "and it goes on",
            after_steps(&format!("{horovod}\nstep 3\nstep 4")),
            answer("none", &[], "none"),
        ),
        ("JAX", after_steps(barrier), absent(&[6])),
        (
            "a barrier",
            log(&traceback(
                "[rank0]: ",
                "RuntimeError: [Rank 0]: Ranks 1, 2 failed to pass monitoredBarrier in 5000 ms",
            )),
            absent(&[1, 2]),
        ),
        ("the store", unique_id(1, 1), absent(&[0])),
        ("in another group", unique_id(5, 1), answer("unknown", &[], "restart")),
    ]);
}

#[test]
fn other_devices_errors_have_their_causes() {
    let of = |error: &str| log(&format!("step 1\n{}", traceback("[rank1]: ", error)));
    let memory = answer("out-of-memory", &[1], "fail");
    hold([
        ("NPU", of("RuntimeError: NPU out of memory. Tried to allocate 2.00 GiB"), memory.clone()),
        ("TPU", of("ValueError: RESOURCE_EXHAUSTED: Error allocating device buffer"), memory),
        (
            "a quota",
            of("ValueError: RESOURCE_EXHAUSTED: quota"),
            answer("crashed", &[1], "restart"),
        ),
        (
            "an NPU's kernel",
            of("RuntimeError: NPU function error: x, error code is 507015"),
            answer("cuda-error", &[1], "restart"),
        ),
    ]);
}

#[test]
fn the_minority_is_named_when_models_differ() {
    let error = |rank: u32, count: u32| {
        let text = format!(
            "RuntimeError: DDP expects same model across all ranks, but Rank {rank} has {count} params, while rank 0 has inconsistent 0 params."
        );
        traceback("", &text)
    };
    let text = format!("world_size=3\n{}{}{}", error(1, 9), error(0, 7), error(2, 9));
    assert_eq!(log(&text).answer(), answer("mismatch", &[0], "fail"));
}

#[test]
fn a_site_can_add_a_report() {
    let yaml = r"reports: [{name: ours, means: exited, any: [lost worker], lines: 1,
        captures: ['worker (?<rank>\d+) on (?<host>\S+)', 'status (?<code>\d+)']}]";
    let files = after_steps("lost worker 7 on gpu-12\n  status 3");
    let verdict = judge(files.bytes(), &Rules::with_site(yaml).unwrap());
    assert_eq!(answer_of(&verdict), answer("crashed", &[7], "restart"));
    assert_eq!(
        (&*verdict.summary, verdict.node.as_deref()),
        ("Rank 7 exited with code 3.", Some("gpu-12"))
    );
}

#[test]
fn a_bad_report_is_refused_with_its_reason() {
    for (list, fields, reason) in [
        ("reports", "means: exited, captures: ['(?<gpu>x)']", "unknown capture `gpu`"),
        ("reports", "means: exited, captures: ['(x']", "unclosed group"),
        ("reports", "means: exited, captures: ['(x{999}){999}']", "size limit"),
        ("reports", "means: exited, lines: 101", "limit of 100"),
        ("reports", "means: crashed", "a report means exited"),
        ("rules", "means: late", "belongs under `reports`"),
    ] {
        let yaml = format!("{list}: [{{name: ours, any: [text], {fields}}}]");
        let error = Rules::with_site(&yaml).unwrap_err().to_string();
        assert!(error.contains("rule `ours`") && error.contains(reason), "{error}");
    }
}

#[test]
fn the_log_of_rankwarden_run_is_split_into_its_attempts() {
    let failed = "rankwarden: starting ranks 0-1 (2 in the job)\nstep 1\nstep 2\n\
        [rank1]: Traceback (most recent call last):\n\
        [rank1]:   File \"train.py\", line 9, in <module>\n\
        [rank1]: RuntimeError: [gloo/transport/tcp/pair.cc:537] Connection closed by peer\n\
        rankwarden: attempt 1 ended, crashed: Rank 0 was killed by SIGKILL.\n";
    let again = "rankwarden: starting attempt 2\nstep 2\nstep 3\nstep 4\ntraining finished\n";
    let ended = |verdict: &str| after_steps(&format!("rankwarden: attempt 1 ended, {verdict}"));
    hold([
        (
            "late",
            ended("absent: Rank 2 never joined all-reduce #9."),
            answer("absent", &[2], "restart"),
        ),
        (
            "stuck",
            ended("deadlock: Groups wait for each other."),
            answer("unknown", &[], "restart"),
        ),
        ("mismatch", ended("mismatch: Ranks disagree."), answer("mismatch", &[], "fail")),
        ("failed", log(failed), answer("crashed", &[0], "restart")),
        ("restarted", log(&format!("{failed}{again}")), answer("none", &[], "none")),
    ]);
}
