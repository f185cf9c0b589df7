//! The traps in flight recorder dumps, each from files to a verdict.

mod common;

use common::*;
use rankwarden_protocol::{Cause, Rank, Unfinished};
use serde_json::{Value, json};

const HEALTHY: (Cause, Vec<Rank>) = (Cause::None, Vec::new());

/// Pairs 0-1 and 2-3. Rank 3 has not joined its pair, so rank 2 is missing from the world.
fn cascade(rank: Rank) -> Ring {
    let (name, ranks) = if rank < 2 { ("1", [0, 1]) } else { ("2", [2, 3]) };
    let ring = Ring::new(4).group(name, &ranks).steps("0", 3).steps(name, 9);
    match rank {
        0 | 1 => ring.steps(name, 1).open("0", "all_reduce"),
        2 => ring.open(name, "all_reduce"),
        _ => ring,
    }
}

fn strip(entry: &mut Value, keys: &[&str]) {
    keys.iter().for_each(|key| drop(entry.as_object_mut().unwrap().remove(*key)));
}

fn before_2_4(ring: Ring) -> Ring {
    ring.each(|entry| {
        entry["seq_id"] = entry["collective_seq_id"].take();
        strip(
            entry,
            &["collective_seq_id", "p2p_seq_id", "is_p2p", "process_group", "input_dtypes"],
        );
    })
}

#[test]
fn the_bare_list_of_pytorch_2_2_names_only_the_rank_that_waits_for_nobody() {
    let analysis = job(|rank| {
        let mut ring =
            before_2_4(cascade(rank)).each(|entry| strip(entry, &["record_id", "op_id"]));
        ring.dump = ring.dump["entries"].take();
        ring
    });
    assert_eq!(blame(&analysis), (Cause::Absent, vec![3]));
}

#[test]
fn the_nameless_groups_of_pytorch_2_3_are_joined_by_their_ranks() {
    let analysis = job(|rank| {
        let mut ring = before_2_4(cascade(rank));
        let config = json!({"0": [0, 1, 2, 3], "1": [rank & 2, rank | 1]});
        ring.dump = json!({"version": "1.4", "pg_config": config, "entries": ring.entries()});
        ring
    });
    assert_eq!(blame(&analysis), (Cause::Absent, vec![3]));
    assert!(analysis.waits.iter().any(|wait| wait.waiters == [2] && wait.awaited == [3]));
}

#[test]
fn a_group_that_has_left_the_ring_is_known_from_its_status() {
    for shorten in [|ring: Ring| ring.wrapped(4), Ring::only_active] {
        let analysis = job(|rank| shorten(cascade(rank)));
        assert_eq!(blame(&analysis), (Cause::Absent, vec![3]));
        assert_eq!(position(&analysis, 3, "0").unwrap().issued(None), 3);
    }
}

#[test]
fn nccl2_counts_its_status_from_zero() {
    let analysis = job(|rank| {
        let mut ring = cascade(rank).wrapped(4).each(|entry| {
            entry["profiling_name"] = json!("nccl2:all_reduce");
        });
        let statuses = ring.dump["pg_status"].as_object_mut().unwrap().values_mut();
        for number in statuses.flat_map(|status| status.as_object_mut().unwrap().values_mut()) {
            *number = json!(number.as_str().unwrap().parse::<i64>().unwrap() - 1);
        }
        ring
    });
    assert_eq!(blame(&analysis), (Cause::Absent, vec![3]));
    assert_eq!(position(&analysis, 3, "0").unwrap().issued(None), 3);
}

#[test]
fn an_old_entry_that_is_missing_is_not_absence() {
    let analysis = job(|rank| {
        let mut ring = cascade(rank).wrapped(4);
        strip(&mut ring.dump, &["pg_status"]);
        ring
    });
    assert_eq!(position(&analysis, 3, "0"), None);
    assert!(analysis.verdict.culprit_ranks.iter().all(|rank| *rank == 3));
}

#[test]
fn a_ring_that_is_switched_off_blames_nobody() {
    let analysis = job(|rank| match rank {
        1 => Ring::new(4),
        _ => Ring::new(4).steps("0", 5).open("0", "all_reduce"),
    });
    assert_eq!(position(&analysis, 1, "0"), None);
    assert_eq!(analysis.verdict.culprit_ranks, [0; 0]);
}

#[test]
fn a_rank_that_never_used_a_group_is_absent_from_its_first_collective() {
    let analysis = job(|rank| match (rank, Ring::new(4).steps("0", 2)) {
        (2, ring) => ring,
        (_, ring) => ring.group("1", &[0, 1, 2, 3]).open("1", "all_reduce"),
    });
    assert_eq!(blame(&analysis), (Cause::Absent, vec![2]));
}

#[test]
fn a_state_that_lags_does_not_hide_the_absent_rank() {
    let analysis = job(|rank| match rank {
        2 => Ring::new(4).steps("0", 4).open("0", "all_reduce"),
        _ => without(2)(rank),
    });
    assert_eq!(blame(&analysis), (Cause::Absent, vec![2]));
}

#[test]
fn a_collective_that_only_some_have_finished_is_still_in_flight() {
    let analysis = job(|rank| match rank {
        0 | 1 => Ring::new(4).steps("0", 5).open("0", "all_reduce"),
        _ => Ring::new(4).steps("0", 4).open("0", "all_reduce"),
    });
    assert_ne!(analysis.verdict.cause, Cause::Absent);
}

#[test]
fn broadcasts_that_the_root_has_finished_say_nothing_of_the_others() {
    let analysis = job(|rank| {
        let add = if rank == 0 { Ring::done } else { Ring::open };
        let ring = (0..3).fold(Ring::new(4), |ring, _| add(ring, "0", "broadcast"));
        ring.each(|entry| entry["profiling_name"] = json!("gloo:broadcast"))
    });
    assert_eq!(position(&analysis, 1, "0").unwrap().order, Some(0));
}

#[test]
fn legal_differences_are_no_mismatch() {
    let analysis = job(|rank| {
        let uneven = || json!([[rank + 1, 8]]);
        let (size, dtype) = if rank == 0 { (128, "Byte") } else { (32, "Float") };
        let mut ring = Ring::new(4);
        for name in ["all_to_all", "all_to_allv", "gather", "scatter"] {
            ring =
                ring.done("0", name).with("input_sizes", uneven()).with("output_sizes", uneven());
        }
        let ring = ring.done("0", "all_gather").with("input_sizes", uneven());
        let ring = ring.done("0", "reduce_scatter").with("output_sizes", uneven());
        let ring =
            ring.done("0", "all_reduce").with("input_sizes", json!([[1 << rank, 32 >> rank]]));
        let ring = ring.done("0", "broadcast").with("input_sizes", json!([[size]]));
        ring.with("input_dtypes", json!([dtype])).batch("0", &["_broadcast_oop"; 4], true)
    });
    assert_eq!(blame(&analysis), HEALTHY);
}

#[test]
fn a_mismatch_that_completed_long_ago_is_found() {
    for (name, key, odd) in [
        ("all_reduce", "input_sizes", json!([[33]])),
        ("all_reduce", "input_dtypes", json!(["Int"])),
        ("_all_gather_base", "output_sizes", json!([[64]])),
    ] {
        let analysis = job(|rank| {
            let ring = Ring::new(4).steps("0", 3).done("0", name);
            if rank == 1 { ring.with(key, odd.clone()) } else { ring }.steps("0", 300)
        });
        assert_eq!(blame(&analysis), (Cause::Mismatch, vec![1]), "{name} {key}");
        assert!(position(&analysis, 0, "0").unwrap().history.as_ref().unwrap().len() < 40);
    }
}

#[test]
fn a_size_that_cannot_be_read_is_no_mismatch() {
    let analysis = job(|rank| {
        let ring = Ring::new(4).steps("0", 3);
        if rank == 1 { ring.with("input_sizes", json!([[null]])) } else { ring }
    });
    assert_eq!(blame(&analysis), HEALTHY);
}

#[test]
fn a_batch_is_one_collective_wherever_the_ring_cuts_it() {
    let analysis = job(|rank| {
        let ring = Ring::new(4).steps("0", 2).batch("0", &["all_reduce", "broadcast"], true);
        ring.steps("0", 1).wrapped(2 + rank as usize)
    });
    assert_eq!(blame(&analysis), HEALTHY);
    assert_eq!(position(&analysis, 0, "0").unwrap().issued(None), 4);
}

/// A pipeline in which rank 1 has not passed on the sixth batch.
fn pipeline(rank: Rank) -> Ring {
    let mut ring = Ring::new(4).steps("0", 1);
    for step in 0..6 {
        if rank > 0 {
            let name = format!("recv {rank}<-{}", rank - 1);
            ring = ring.batch("0", &[&name], step < 5 || rank == 1);
        }
        if rank < 3 && (step < 5 || rank == 0) {
            ring = ring.batch("0", &[&format!("send {rank}->{}", rank + 1)], true);
        }
    }
    ring
}

#[test]
fn sends_and_receives_pair_up_whether_or_not_the_rings_have_wrapped() {
    for size in [100, 7] {
        let analysis = job(|rank| pipeline(rank).wrapped(size));
        assert_eq!(blame(&analysis), (Cause::Absent, vec![1]), "{size}");
        assert_eq!(position(&analysis, 2, "0").unwrap().unfinished, Unfinished::Nothing);
    }
}

#[test]
fn numbers_that_sends_have_used_up_are_no_mismatch() {
    for size in [100, 5] {
        let analysis = job(|rank| {
            let mut ring = Ring::new(4).done("0", "broadcast");
            if rank < 2 {
                ring = ring.done("0", ["send 0->1", "recv 1<-0"][rank as usize]);
            }
            let ring = ring.done("0", "all_gather").steps("0", 1).done("0", "broadcast");
            let ring = if rank == 3 { ring } else { ring.open("0", "all_reduce") };
            before_2_4(ring.each(|entry| entry["collective_seq_id"] = entry["op_id"].clone()))
                .wrapped(size)
        });
        assert_eq!(blame(&analysis), (Cause::Absent, vec![3]), "{size}");
    }
}

#[test]
fn a_gloo_entry_that_was_retired_on_failure_is_unfinished() {
    let analysis = job(|rank| {
        let mut ring = without(1)(rank).each(|entry| {
            entry["profiling_name"] = json!("gloo:all_reduce");
            (entry["state"], entry["retired"]) = (json!("scheduled"), json!(true));
        });
        ring.dump["pg_config"] = json!({"": {"name": "", "desc": "", "ranks": "[]"}});
        ring
    });
    assert_eq!(blame(&analysis), (Cause::Absent, vec![1]));
    let unfinished = position(&analysis, 0, "0").unwrap().unfinished;
    assert!(matches!(unfinished, Unfinished::Oldest(oldest) if oldest.seq == 5));
}

#[test]
fn groups_that_were_destroyed_and_made_again_start_over() {
    let analysis = job(|rank| {
        let mut ring = Ring::new(4).steps("0", 20 + rank as usize).open("0", "broadcast");
        let mut again = without(0)(rank);
        again.entries().splice(..0, ring.entries().drain(..));
        let mut records = 0..;
        again.each(|entry| entry["record_id"] = json!(records.next()))
    });
    assert_eq!(blame(&analysis), (Cause::Absent, vec![0]));
}

#[test]
fn a_timeline_holds_the_oldest_unfinished_collective_however_far_the_host_ran() {
    let analysis =
        job(|_| (0..200).fold(Ring::new(4).steps("0", 99), |r, _| r.open("0", "broadcast")));
    let moments = &analysis.case.timelines[2].moments;
    assert_eq!(moments.len(), 64);
    assert_eq!(moments.iter().find(|moment| !moment.finished).unwrap().seq, 99);
    assert!(moments[0].finished);
    let position = position(&analysis, 2, "0").unwrap();
    assert_eq!((position.order, position.started), (Some(99), None));
}
