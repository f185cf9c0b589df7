//! Dumps are left out only if they cannot be of the job in the logs.

mod common;

use common::*;
use serde_json::json;

const START: &str = "2025-01-14 08:00:00 [rank 0] starting, world_size=4\n";
const TIMEOUT: &str = "[rank1]:[E114 08:20:00.0 ProcessGroupNCCL.cpp:616] [Rank 1] Watchdog caught \
    collective operation timeout: WorkNCCL(SeqNum=6, OpType=ALLREDUCE, NumelIn=32, NumelOut=32, \
    Timeout(ms)=600000) ran for 600012 milliseconds before timing out.\n";

/// The warnings for a log, and for four dumps from this many hours after 08:00 UTC on its day.
fn warnings(log: &str, hours: i64) -> String {
    let time = (1_736_841_600 + hours * 3600) * 1_000_000_000;
    let mut files =
        dumps(usual, |rank| without(2)(rank).each(|e| e["time_created_ns"] = json!(time)));
    files.push(("train.log".into(), log.into()));
    let analysis = folder(&files).unwrap();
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
