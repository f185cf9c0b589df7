//! Tracebacks behind any prefix, and the root of errors that wrap each other.

use crate::support::{Files, answer, caught, hold, log, traceback};

const MEMORY: &str = "torch.OutOfMemoryError: CUDA out of memory.";

#[test]
fn any_prefix_is_learned_even_if_its_numbers_change() {
    for prefix in [
        "(Worker pid=41, ip=10.0.0.2) ",
        "ERROR 03-09 09:14:3# [core.py:710] ",
        "Jan 14 08:00:5# node1 torchrun[812]: ",
        "web_1  | ",
        "12#.5s 4# ",
        "<trainer/3> E>",
    ] {
        let text = traceback("", "KeyError: 'lr'");
        let lines = text.lines().enumerate();
        let text: String =
            lines.map(|(n, it)| format!("{}{it}\n", prefix.replace('#', &n.to_string()))).collect();
        let verdict = log(&format!("step 1\n{text}Killed\n")).verdict();
        let summary = "The job failed with KeyError: 'lr' at /app/train.py:9 in <module>.";
        assert_eq!(verdict.summary, summary, "{prefix}");
    }
}

#[test]
fn interleaved_writers_keep_their_own_frames_and_ranks() {
    let first = caught("(Worker_TP1 pid=5) ", MEMORY).replace("line 9", "line 21");
    let second = caught("(Worker_TP0 pid=4) ", "RuntimeError: gloo: Connection closed by peer");
    let text: String =
        first.lines().zip(second.lines()).map(|(a, b)| format!("{a}\n{b}\n")).collect();
    let verdict = log(&text).verdict();
    assert_eq!(verdict.culprit_ranks, [1]);
    assert!(verdict.summary.contains("train.py:21"), "{}", verdict.summary);
}

#[test]
fn a_prefix_gives_a_rank_only_where_its_number_is_the_jobs() {
    let on_first_line = |prefix: &str| log(&format!("{prefix}{}", caught("", MEMORY)));
    let of = |ranks: &[u32]| answer("out-of-memory", ranks, "fail");
    hold([
        (
            "SGLang",
            on_first_line("[2026-01-14 03:22:05 TP2] Scheduler hit an exception: "),
            of(&[2]),
        ),
        ("with replicas", on_first_line("[2026-01-14 03:22:05 DP1 TP2] It failed: "), of(&[])),
        ("vLLM with stages", log(&caught("(Worker_PP1_TP2 pid=5) ", MEMORY)), of(&[])),
        ("Ray Train", on_first_line("[Rank 3 Error Snippet]:\n"), of(&[3])),
    ]);
}

#[test]
fn the_root_error_is_given_and_not_its_wrapper() {
    let inner =
        "  File \"/app/data.py\", line 4, in read\n    row = rows[at]\nIndexError: no row 7\n";
    let ray = traceback("", "ray.exceptions.RayTaskError(IndexError): ray::Worker.step() (pid=4)");
    let loader = traceback("", "IndexError: Caught IndexError in DataLoader worker process 0.");
    let header = "Traceback (most recent call last):\n";
    let child = traceback("", "subprocess.CalledProcessError: Command '['python']' returned 1.");
    for text in [
        format!("{ray}{inner}"),
        format!("{loader}Original {header}{inner}"),
        format!("{header}{inner}{child}"),
    ] {
        let summary = log(&format!("step 1\n{text}")).verdict().summary;
        assert_eq!(summary, "The job failed with IndexError: no row 7 at /app/data.py:4 in read.");
    }
}

#[test]
fn a_message_of_several_lines_can_make_a_rank_a_victim() {
    let error = traceback("[1,1]<stderr>:", "errors.UnknownError: Graph execution error:");
    let text = format!("{error}[1,1]<stderr>:Horovod has been shut down. This was caused by\n");
    assert_eq!(log(&text).answer(), answer("unknown", &[], "restart"));
}

#[test]
fn other_services_of_a_system_log_are_not_the_job() {
    let other = traceback("Jan 14 08:00:53 n1 cloud-init[7]: ", "KeyError: 'disk'");
    let system = format!("Jan 14 08:00:50 n1 sshd[5]: session opened\n{other}");
    let files = Files::default().with("job.log", "step 1\nstep 2\n").with("syslog", &system);
    assert_eq!(files.answer(), answer("none", &[], "none"));
}
