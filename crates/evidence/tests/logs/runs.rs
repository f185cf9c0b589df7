//! The order of lines, where a run ends, and how much of a job the files show.

use rankwarden_evidence::logs::{Rules, assemble, read};

use crate::support::{Files, answer, cases, hold, log, traceback};

const MEMORY: &str = "RuntimeError: CUDA out of memory.";

/// A rank's error, and torchrun's report of it.
fn failed_run(rank: u32, host: &str, pid: u32, error: &str) -> String {
    let error = traceback(&format!("[rank{rank}]: "), error);
    format!(
        "{error}Root Cause (first observed failure):\n[0]:\n  time      : 2026-03-03_09:13:35\n  host      : {host}\n  \
         rank      : {rank} (local_rank: {})\n  exitcode  : 1 (pid: {pid})\n",
        rank % 4
    )
}

#[test]
fn a_launchers_second_report_is_that_of_another_run() {
    let first = failed_run(1, "n1", 31, MEMORY);
    let memory = answer("out-of-memory", &[1], "fail");
    let lost = "RuntimeError: gloo: Connection closed by peer";
    hold([
        (
            "the same host",
            log(&(first.clone() + &failed_run(2, "n1", 52, "OSError: x"))),
            answer("crashed", &[2], "restart"),
        ),
        (
            "another node of the run",
            log(&(first.clone() + &failed_run(6, "n2", 52, lost))),
            memory.clone(),
        ),
        ("the same report twice", log(&first.repeat(2)), memory),
    ]);
}

#[test]
fn a_crash_that_cannot_be_of_the_same_run_begins_another() {
    let of = |rank: u32, error: &str| traceback(&format!("[rank{rank}]: "), error);
    let lost = "RuntimeError: gloo: Connection closed by peer";
    let first = of(1, MEMORY) + &of(0, lost);
    let syntax = "  File \"/app/train.py\", line 5\n";
    let mixed = format!("{syntax}{syntax}        x y\nx y\n    ^\n    SyntaxError^\n: SyntaxError");
    let edited = traceback("", "KeyError: 'text'").replace("line 9", "line 12");
    for (case, later, words) in [
        ("a rank dies again", of(1, "KeyError: 'text'"), "KeyError"),
        ("the ranks change roles", of(0, "KeyError: 'text'") + &of(1, lost), "KeyError"),
        ("the script has changed", edited.clone(), "KeyError"),
        (
            "a syntax error",
            format!("{syntax}    x y\nSyntaxError: invalid syntax\n"),
            "SyntaxError",
        ),
        ("two ranks' syntax errors", mixed, "SyntaxError"),
        ("the same log twice", first.clone(), "out of memory"),
        ("another rank", of(2, lost), "out of memory"),
        ("a rank without a prefix", traceback("", lost), "out of memory"),
        ("another node's copy", traceback("", lost).replace("line 9", "line 12"), "out of memory"),
        ("another script", edited.replace("train.py", "plot.py"), "out of memory"),
    ] {
        let summary = log(&(first.clone() + &later)).verdict().summary;
        let is_right =
            summary.contains(words) && (words.contains("memory") || !summary.contains("memory"));
        assert!(is_right, "{case}: {summary}");
    }
}

#[test]
fn a_stack_of_an_edited_script_ends_the_run_that_crashed() {
    let stack = |line: u32| format!("  File \"/app/train.py\", line {line}, in <module>\n");
    let header = "Traceback (most recent call last):\n";
    let mixed = format!("{}{}    main()\n{MEMORY}\n", header.repeat(2), stack(9).repeat(2));
    for first in [traceback("", MEMORY), mixed] {
        let with = |line| {
            let later = format!("{}{}    main()\nno such file\n", "\n".repeat(9), stack(line));
            log(&(first.clone() + &later))
        };
        assert_eq!(with(9).answer().0, "out-of-memory");
        assert_eq!(with(12).answer().0, "unknown");
        assert!(with(12).verdict().summary.ends_with("An earlier run failed."));
    }
}

#[test]
fn an_indented_error_below_a_launchers_table_is_not_that_of_its_last_rank() {
    let table = failed_run(1, "n1", 31, MEMORY) + &"=".repeat(60);
    let later = "\nLoading the settings\n  File \"/app/train.py\", line 5\n    SyntaxError^\n";
    let verdict = log(&(table + later)).verdict();
    assert!(verdict.summary.contains("SyntaxError"), "{}", verdict.summary);
    assert!(verdict.culprit_ranks.is_empty(), "{}", verdict.summary);
}

#[test]
fn a_runs_first_line_may_come_after_some_of_its_errors() {
    let first = failed_run(1, "n1", 31, MEMORY);
    let error = |rank: u32| traceback(&format!("[rank{rank}]: "), "KeyError: 'text'");
    let late = format!("{}{}world_size=4\n{}", error(1), error(2), error(3));
    let verdict =
        log(&(first.clone() + &late + &failed_run(0, "n1", 52, "KeyError: 'text'"))).verdict();
    assert!(verdict.summary.starts_with("Every rank failed before"), "{}", verdict.summary);
    // Another node's rank may still die of the first run.
    let other_node = format!("{first}{}world_size=8\nstep 1\n", error(6));
    assert_eq!(log(&other_node).answer(), answer("none", &[], "none"));
}

#[test]
fn a_program_that_starts_again_after_a_crash_is_another_run() {
    let first = format!("Reading the settings from base.yaml\n{}", traceback("", MEMORY));
    let again = log(&format!("{first}{first}Reading the settings from base.yaml\nstep 1\n"));
    assert_eq!(again.answer(), answer("none", &[], "none"));
    assert!(again.verdict().summary.ends_with("An earlier run failed."));
    let late_node = "Setting OMP_NUM_THREADS environment variable for each process\n";
    let text = failed_run(1, "n1", 31, MEMORY) + late_node;
    assert_eq!(log(&text).answer(), answer("out-of-memory", &[1], "fail"));
}

#[test]
fn without_times_the_order_of_lines_tells_cause_from_effect() {
    let (own, later) =
        (traceback("[rank3]: ", "KeyError: 'lr'"), traceback("[rank0]: ", "OSError: x"));
    let signal = "Received 15 death signal, shutting down workers\n";
    let crashed = answer("crashed", &[3], "restart");
    hold([
        (
            "in one second",
            log(&format!("{own}{signal}")
                .lines()
                .map(|it| format!("2026-01-05T10:00:00Z {it}\n"))
                .collect::<String>()),
            crashed.clone(),
        ),
        ("two errors", log(&format!("{own}{later}")), crashed.clone()),
        ("a signal after an error", log(&format!("{own}{signal}")), crashed),
        (
            "an error after a signal",
            log(&format!("{signal}{later}")),
            answer("preempted", &[], "restart"),
        ),
    ]);
}

#[test]
fn an_error_without_a_rank_below_a_signal_is_its_effect() {
    let signal = "Received 2 death signal, shutting down workers\n";
    let (error, lost) = ("AttributeError: _str", "RuntimeError: Connection closed by peer");
    let (preempted, crashed) =
        (answer("preempted", &[], "restart"), answer("crashed", &[], "restart"));
    for start in ["[rank0] ready\n[rank1] ready\n", "[rank0] ready, world_size=8\n"] {
        let [error, lost] = [error, lost].map(|it| traceback("", it));
        hold([
            ("an error", log(&format!("{start}{signal}{error}")), preempted.clone()),
            ("a lost peer", log(&format!("{start}{signal}{lost}")), preempted.clone()),
            ("above it", log(&format!("{start}{error}{signal}")), crashed.clone()),
        ]);
    }
}

#[test]
fn a_silent_rank_is_blamed_only_if_the_jobs_size_is_known() {
    let timeouts: String = [0, 1, 3].map(|rank| format!("[rank{rank}]:[E] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=5, OpType=BROADCAST\n")).concat();
    let with = |line: &str| log(&format!("[rank 2] is up\n{line}\n{timeouts}"));
    let absent = answer("absent", &[2], "restart");
    let interleaved = "00007f00a0b01640  what():   (most recent call first):\n";
    hold([
        ("unknown", with(""), answer("unknown", &[], "restart")),
        ("given", with("world_size=4"), absent.clone()),
        ("by DeepSpeed", with("nnodes=1, num_local_procs=4, node_rank=0"), absent.clone()),
        (
            "with an interleaved abort",
            log(&format!("[rank 2] is up\nworld_size=4\n{timeouts}{interleaved}")),
            absent,
        ),
        (
            "after an abort",
            log(&format!("world_size=4\n{interleaved}{timeouts}")),
            answer("crashed", &[], "restart"),
        ),
    ]);
}

#[test]
fn of_two_jobs_the_later_is_judged() {
    let files = Files::default()
        .with("slurm-99.out", &traceback("[rank1]: ", MEMORY))
        .with("slurm-100.out", &traceback("[rank2]: ", "OSError: x"));
    assert_eq!(files.answer(), answer("crashed", &[2], "restart"));
}

#[test]
fn files_of_two_jobs_get_a_warning() {
    let warnings = |files: &[(&str, &str)]| {
        let logs =
            files.iter().map(|(name, text)| read(name, text.as_bytes(), Rules::builtin()).unwrap());
        assemble(logs.collect()).pop().unwrap().warnings.concat()
    };
    let (first, second) = (failed_run(1, "n1", 31, MEMORY), failed_run(1, "n1", 52, MEMORY));
    for (files, reason) in [
        ([("slurm-99.out", &*first), ("slurm-100.out", &*second)], "without slurm-99.out"),
        ([("slurm-99.out", "step 1"), ("slurm-100.out", &*second)], "different job ids"),
        ([("a", "rank 0 world_size=2"), ("b", "rank 1 world_size=8")], "different world sizes"),
        (
            [("a", "2026-01-05 10:00:00 step 1"), ("b", "2026-01-09 10:00:00 step 1")],
            "written days apart",
        ),
        ([("a", &*first), ("b", &*second)], "one rank ends in both"),
    ] {
        assert!(warnings(&files).contains(reason), "{reason}: {}", warnings(&files));
    }
    for case in cases("logs") {
        let files = Files::of(&case).0;
        assert_eq!(
            warnings(&files.iter().map(|(a, b)| (&**a, &**b)).collect::<Vec<_>>()),
            "",
            "{case}"
        );
    }
}

#[test]
fn two_launchers_in_one_file_do_not_share_a_node() {
    let signals = |launcher: u32, pids: std::ops::Range<u32>| -> String {
        pids.map(|pid| format!("W0303 09:13:35.0 {launcher} api.py:1] Sending process {pid} closing signal SIGTERM\n")).collect()
    };
    let text = signals(7, 32..36) + &failed_run(1, "n1", 32, MEMORY) + &signals(9, 50..54);
    let cases = assemble(vec![read("job.log", text.as_bytes(), Rules::builtin()).unwrap()]);
    assert_eq!(cases[0].ranks.iter().filter(|rank| rank.node.is_some()).count(), 4);
}
