//! Dumps are left out only if they cannot be of the job in the logs.

mod common;

use std::fs::File;
use std::time::{Duration, UNIX_EPOCH};

use common::*;
use rankwarden_analysis::{Analysis, Options, analyze};
use rankwarden_protocol::Cause;
use serde_json::json;

const START: &str = "2025-01-14 08:00:00 [rank 0] starting, world_size=4\n";
const TIMEOUT: &str = "[rank1]:[E114 08:10:00.0 ProcessGroupNCCL.cpp:616] [Rank 1] Watchdog caught \
    collective operation timeout: WorkNCCL(SeqNum=6, OpType=ALLREDUCE, NumelIn=32, NumelOut=32, \
    Timeout(ms)=600000) ran for 600012 milliseconds before timing out.\n";

/// A log, and four dumps from this many minutes after 08:00 UTC on its day, in which rank 2 is absent.
fn with_dumps(log: &str, minutes: i64) -> Analysis {
    let time = (1_736_841_600 + minutes * 60) * 1_000_000_000;
    let mut files =
        dumps(usual, |rank| without(2)(rank).each(|e| e["time_created_ns"] = json!(time)));
    files.push(("train.log".into(), log.into()));
    folder(&files).unwrap()
}

fn warnings(log: &str, hours: i64) -> String {
    let analysis = with_dumps(log, hours * 60);
    assert_eq!(analysis.case.timelines.is_empty(), !analysis.warnings.is_empty());
    analysis.warnings.concat()
}

#[test]
fn dumps_of_another_day_are_left_out() {
    let log = [START, TIMEOUT].concat();
    let expected =
        "nccl_trace_rank_0 and 3 more: left out: the dump is from before the job in the logs";
    assert_eq!(warnings(&log, -24), expected);
    assert_eq!(warnings(TIMEOUT, -24), expected);
    assert!(warnings(&log, 24).contains("from after the job"));
}

const STEPS: &str = "2025-01-14 07:59:30 step 1 loss 2.5\n2025-01-14 07:59:50 step 2 loss 2.4\n";

#[test]
fn dumps_of_the_same_day_blame_nobody_against_the_logs() {
    let crash =
        "Traceback (most recent call last):\n  File \"t.py\", line 1, in <module>\nKeyError: 1\n";
    for (log, minutes, cause) in [
        (TIMEOUT.into(), -67, Cause::Unknown),
        (TIMEOUT.replace("SeqNum=6", "SeqNum=40212"), 0, Cause::Unknown),
        (STEPS.into(), -67, Cause::Unknown),
        (format!("{STEPS}Process 7 exits successfully.\n"), -60, Cause::None),
        (format!("{START}{crash}"), -60, Cause::Crashed),
    ] {
        let analysis = with_dumps(&log, minutes);
        assert_eq!(blame(&analysis), (cause, vec![]), "{log}");
        assert_warns(&analysis, "may be from another job");
    }
}

#[test]
fn dumps_that_fit_the_logs_in_some_zone_are_used() {
    for log in [TIMEOUT, STEPS, "step 1 loss 2.5\n"] {
        for minutes in [0, -345, 480] {
            assert_eq!(blame(&with_dumps(log, minutes)), (Cause::Absent, vec![2]), "{log}");
        }
    }
}

#[test]
fn with_logs_that_have_no_times_the_date_of_the_dumps_is_given() {
    assert_warns(
        &with_dumps("step 1 loss 2.5\n", -7 * 24 * 60),
        "they end at 2025-01-07 08:00 UTC",
    );
}

#[test]
fn logs_without_times_are_dated_by_their_files() {
    let dumped = UNIX_EPOCH + Duration::from_secs(1_736_841_600);
    let time = json!(1_736_841_600_u64 * 1_000_000_000);
    let mut files =
        dumps(usual, |rank| without(2)(rank).each(|e| e["time_created_ns"] = time.clone()));
    files.push(("train.log".into(), "step 1 loss 2.5\n".into()));
    let folder = write(&files);
    let with_log_after = |hours: u64| {
        for (name, _) in &files {
            let later = Duration::from_secs(if name == "train.log" { hours * 3600 } else { 600 });
            File::open(folder.path().join(name)).unwrap().set_modified(dumped + later).unwrap();
        }
        analyze(&[folder.path().into()], &Options::default()).unwrap()
    };
    assert_eq!(blame(&with_log_after(2)), (Cause::Absent, vec![2]));
    let week_old = with_log_after(7 * 24);
    assert_eq!(blame(&week_old), (Cause::None, vec![]));
    assert_warns(&week_old, "written over a day before the logs");
}

#[test]
fn a_zone_a_long_run_or_a_long_hang_leaves_no_dump_out() {
    let cancelled = "2025-01-14 08:00:00 [rank 0] received SIGTERM\n";
    let log = [START, TIMEOUT].concat();
    for (log, hours) in
        [(&*log, -14), (&log, 12), (START, 24 * 30), (START, 24 * 200), (cancelled, -48)]
    {
        assert_eq!(warnings(log, hours), "", "{hours}");
    }
}

#[test]
fn dumps_of_another_world_size_are_left_out_only_if_the_log_knows_its_own() {
    for size in [2, 8] {
        let log = START.replace("=4", &format!("={size}"));
        assert!(warnings(&log, 0).ends_with(&format!("4 ranks, and the logs show {size}")));
    }
    assert!(warnings(&TIMEOUT.replace("rank1", "rank6"), 0).contains("the logs show 7"));
    let of_a_node = START.replace("=4", "=2") + &TIMEOUT.replace("rank1", "rank3");
    for log in [TIMEOUT, &of_a_node] {
        assert_eq!(warnings(log, 0), "");
    }
}
