//! Files as people collect them: misnamed, repeated, packed, damaged and foreign.

mod common;

use std::os::unix::fs::symlink;
use std::os::unix::net::UnixListener;
use std::sync::{Arc, Mutex};

use common::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rankwarden_analysis::{Options, analyze, analyze_stream};
use rankwarden_protocol::{Action, Cause, Incident, Rank, Verdict};
use serde_json::json;

#[test]
fn the_rank_is_the_number_that_fits() {
    let names: [fn(Rank) -> String; 7] = [
        |rank| format!("run3/trace_{rank}_of_4.pkl"),
        |rank| format!("rank{rank}/pid_{}", 9000 - rank),
        |rank| format!("gpu-{}/{rank}", ["a", "b"][rank as usize / 2]),
        |rank| format!("node_rank_{}/trace_{rank}", rank / 2),
        |rank| format!("node{}/local_rank_{}", 7 + rank / 2, rank % 2),
        |rank| format!("dump{rank}.v2"),
        |rank| format!("{rank:05}/flight"),
    ];
    for name in names {
        let analysis = folder(&dumps(name, without(2))).unwrap();
        assert_eq!(blame(&analysis), (Cause::Absent, vec![2]), "{}", name(2));
        assert_eq!(analysis.warnings, [""; 0]);
    }
}

fn nameless(rank: Rank) -> String {
    ["d", "c", "b", "a"][rank as usize].into()
}

#[test]
fn without_a_number_the_rank_comes_from_the_dump() {
    let in_mesh = |rank: Rank| {
        let ring = without(2)(rank).group(&format!("row{}", rank / 2), &[rank & 2, rank | 1]);
        ring.group(&format!("column{}", rank % 2), &[rank & 1, rank | 2])
    };
    let of_comm_lib = |rank| {
        let mut ring = without(2)(rank);
        ring.dump["rankwarden"] = json!({"rank": rank});
        ring
    };
    for files in [dumps(nameless, in_mesh), dumps(|rank| usual(3 - rank), of_comm_lib)] {
        assert_eq!(blame(&folder(&files).unwrap()), (Cause::Absent, vec![2]));
    }
}

#[test]
fn a_rank_that_cannot_be_told_is_named_by_its_file() {
    let analysis = folder(&dumps(nameless, without(2))).unwrap();
    assert_eq!(blame(&analysis), (Cause::Unknown, vec![]));
    assert!(analysis.verdict.summary.contains("the rank that wrote b,"));
    assert_warns(&analysis, "the rank is unknown");
}

#[test]
fn the_last_attempt_is_used_and_an_older_dump_does_not_fill_its_gap() {
    let later = |rank| {
        let ring = without(9)(rank).steps("0", 9).open("0", "all_reduce");
        ring.each(|e| {
            e["time_created_ns"] = json!(e["time_created_ns"].as_u64().unwrap() + (99 << 30))
        })
    };
    let mut repeated = dumps(|rank| format!("z/{}", usual(rank)), without(0));
    repeated.extend(dumps(|rank| format!("a/{}", usual(rank)), later).into_iter().take(3));
    let overwritten = dumps(usual, |rank| if rank == 3 { without(0)(rank) } else { later(rank) });
    for files in [repeated, overwritten] {
        let analysis = folder(&files).unwrap();
        assert_eq!(analysis.case.ranks.len(), 3);
        assert_eq!(analysis.verdict.suspect_ranks, [3]);
        assert_warns(&analysis, "older than the others: the dump of rank 3");
    }
}

#[test]
fn a_clock_that_is_wrong_puts_no_dump_aside() {
    let analysis = job(|rank| {
        without(1)(rank)
            .each(|e| e["time_created_ns"] = json!(if rank == 1 { 1 } else { 1u64 << 60 }))
    });
    assert_eq!(blame(&analysis), (Cause::Absent, vec![1]));
}

#[test]
fn a_gloo_ring_beside_the_nccl_one_is_not_mixed_in() {
    let gloo = |rank| without(rank)(rank).each(|e| e["profiling_name"] = json!("gloo:broadcast"));
    let files = [dumps(usual, without(1)), dumps(|rank| format!("cpu_{rank}"), gloo)].concat();
    let analysis = folder(&files).unwrap();
    assert_eq!(blame(&analysis), (Cause::Absent, vec![1]));
    assert_warns(&analysis, "only those of NCCL");
}

#[test]
fn a_bad_file_is_named_and_the_rest_is_used() {
    let whole = without(1)(0).bytes();
    let layers = (0..9).fold(whole.clone(), |bytes, _| gzip(&bytes));
    for (bytes, why) in [
        (Vec::new(), "it is empty"),
        (whole[..200].to_vec(), "it is truncated"),
        (gzip(&whole)[..60].to_vec(), "it is truncated"),
        (b"\x80\x02}q\x00(X\x07\x00".to_vec(), "it is truncated"),
        (b"\x80\x02ctorch\nSize\n)R.".to_vec(), "it has the pickle opcode 0x63"),
        (b"\x80\x02K\x07.".to_vec(), "it is not a flight recorder dump"),
        (b"PK\x03\x04".to_vec(), "it is truncated or damaged"),
        (layers, "it is packed in more than the limit"),
        (b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x03\0".to_vec(), ""),
    ] {
        let mut files = dumps(usual, without(1));
        files.push(("odd".into(), bytes));
        let analysis = folder(&files).unwrap();
        assert_eq!(blame(&analysis), (Cause::Absent, vec![1]), "{why}");
        assert_warns(&analysis, &format!("odd: left out: {why}"));
    }
}

#[test]
fn an_archive_is_used_as_far_as_it_goes() {
    let inner = vec![("pod.tgz".to_owned(), gzip(&tar(&dumps(usual, without(1)))))];
    let mut bytes = tar(&[inner, vec![("zeros".into(), vec![0; 9000])]].concat());
    bytes.truncate(bytes.len() - 5000);
    let analysis = analyze_stream("all", &bytes[..]).unwrap();
    assert_eq!(blame(&analysis), (Cause::Absent, vec![1]));
    assert_warns(&analysis, "all: left out");
}

#[test]
fn an_archive_that_inflates_past_the_limit_is_given_up() {
    let mut header = tar::Header::new_gnu();
    header.set_path("zeros").unwrap();
    header.set_size(1 << 32);
    header.set_cksum();
    let bytes = gzip(&[gzip(header.as_bytes()), gzip(&[0; 1 << 20]).repeat(4096)].concat());
    let error = analyze_stream("bomb", &bytes[..]).unwrap_err().to_string();
    assert!(error.contains("it decompresses to more than 500 times its size"), "{error}");
}

#[test]
fn links_are_followed_once_and_only_files_are_opened() {
    let folder = write(&dumps(usual, without(1)));
    symlink(folder.path(), folder.path().join("loop")).unwrap();
    symlink("nowhere", folder.path().join("broken")).unwrap();
    let _socket = UnixListener::bind(folder.path().join("socket")).unwrap();
    let seen = Arc::new(Mutex::new((0, 0)));
    let latest = seen.clone();
    let progress = move |done, total| {
        let mut latest = latest.lock().unwrap();
        *latest = (done, total).max(*latest);
    };
    let options = Options { progress: Some(Box::new(progress)), ..Options::default() };
    let analysis = analyze(&[folder.path().into()], &options).unwrap();
    assert_eq!((blame(&analysis), analysis.warnings.len()), ((Cause::Absent, vec![1]), 1));
    assert_warns(&analysis, "broken: left out");
    let total = dumps(usual, without(1)).iter().map(|(_, bytes)| bytes.len() as u64).sum();
    assert_eq!(*seen.lock().unwrap(), (total, total));
}

#[test]
fn an_error_names_its_cause() {
    let folder = write(&vec![("blank".into(), Vec::new())]);
    let missing = folder.path().join("missing");
    for (path, rules, want) in [
        (folder.path(), None, "blank: left out: it is empty"),
        (&missing, None, "missing: No such file"),
        (folder.path(), Some(missing.clone()), "cannot use the rules in"),
    ] {
        let error = analyze(&[path.into()], &Options { rules, progress: None }).unwrap_err();
        assert!(error.to_string().contains(want), "{error}");
    }
}

/// Two slots' folders for one attempt, with what each saw of a job without rank 2.
fn bundle(attempt: u32, verdict: &Verdict) -> Files {
    let acted_at = 100.0 * f64::from(attempt);
    let incident = Incident { verdict: verdict.clone(), attempt, acted_at, ..Incident::default() };
    let ranks = job(without(2)).case.ranks;
    let slots = ranks.chunks(2).enumerate().flat_map(|(slot, ranks)| {
        let folder = format!("pod-{slot}/attempt-{attempt}");
        let index = json!({"version": 1, "incident": incident, "ranks": ranks});
        [
            (format!("{folder}/incident.json"), index.to_string().into_bytes()),
            (format!("{folder}/rank-{}/output.log", ranks[0].rank), Vec::new()),
        ]
    });
    slots.collect()
}

#[test]
fn a_bundle_gives_the_verdict_that_was_given_live() {
    let absent = Verdict { action: Action::Fail, ..job(without(2)).verdict };
    let preempted = Verdict::new(Cause::Preempted, "A pod was evicted.");
    let analysis = folder(&bundle(1, &absent)).unwrap();
    assert_eq!((&analysis.verdict, &analysis.warnings[..]), (&absent, &[][..]));
    assert_eq!(analysis.waits[0].awaited, [2]);
    assert!(!analysis.case.timelines[0].moments.last().unwrap().finished);

    let one_slot = bundle(1, &absent)[..2].to_vec();
    assert_eq!(folder(&one_slot).unwrap().verdict, absent);
    let analysis = folder(&[bundle(10, &preempted), bundle(9, &absent)].concat()).unwrap();
    assert_eq!((analysis.verdict, analysis.case.ranks.len()), (preempted, 4));
    assert_eq!(analysis.warnings, ["there are several incidents; the last is used"]);
}

#[test]
fn an_earlier_bundles_launcher_failure_blames_no_rank() {
    let process = json!({"state": "exited", "exit": {"code": 2}, "since": 0});
    let failure = json!({"message": "error: bad flag", "cause": "unknown"});
    let ranks = json!([{"rank": 0, "process": process, "failure": failure}]);
    let bundle = json!({"incident": Incident::default(), "ranks": ranks}).to_string();
    let analysis = analyze_stream("incident.json", bundle.as_bytes()).unwrap();
    assert_eq!(blame(&analysis), (Cause::Unknown, vec![]));
    assert!(analysis.verdict.summary.starts_with("The command exited with code 2"));
}

#[test]
fn a_damaged_incident_says_what_is_wrong() {
    let bundle = json!({"incident": {"attempt": "one"}, "ranks": []}).to_string();
    let error = analyze_stream("incident.json", bundle.as_bytes()).unwrap_err().to_string();
    assert!(error.contains("it is not a complete incident: invalid type"), "{error}");
}

#[test]
fn a_pods_exit_code_may_have_been_rewritten_as_text_or_a_float() {
    for code in [json!(139), json!("139"), json!(139.0)] {
        let container = json!({"state": {"terminated": {"exitCode": code}}});
        let status = json!({"phase": "Failed", "containerStatuses": [container]});
        let pod = json!({"kind": "Pod", "metadata": {"name": "job-worker-0"}, "status": status});
        let analysis = analyze_stream("pod.json", pod.to_string().as_bytes()).unwrap();
        assert_ne!(analysis.verdict.cause, Cause::None, "{code}");
    }
}

#[test]
fn json_may_have_a_byte_order_mark_and_be_utf_16() {
    let encodings: [fn(&str) -> Vec<u8>; 2] =
        [|text| text.into(), |text| text.encode_utf16().flat_map(u16::to_le_bytes).collect()];
    for encode in encodings {
        let mut files = dumps(usual, without(2));
        for (_, bytes) in &mut files {
            *bytes = encode(&format!("\u{feff}{}", str::from_utf8(bytes).unwrap()));
        }
        assert_eq!(blame(&folder(&files).unwrap()), (Cause::Absent, vec![2]));
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn damage_to_one_dump_loses_no_other(
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        let case = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/data/corpus/nccl/p2p-absent");
        let read = |rank| (usual(rank), std::fs::read(format!("{case}/{}", usual(rank))).unwrap());
        let mut files: Files = (0..4).map(read).collect();
        damage.iter().for_each(|(at, byte)| *at.get_mut(&mut files[3].1) = *byte);
        let analysis = analyze_stream("job", &tar(&files)[..]).unwrap();
        let ranks: Vec<_> = analysis.case.ranks.iter().map(|rank| rank.rank).collect();
        prop_assert!(ranks.starts_with(&[0, 1, 2]), "{:?}", analysis.warnings);
    }

    #[test]
    fn where_each_ring_begins_changes_nothing(absent in 0..4u32, sizes in [1..8usize, 1..8, 1..8, 1..8]) {
        let files = dumps(usual, |rank| without(absent)(rank).wrapped(sizes[rank as usize]));
        let analysis = analyze_stream("job", &tar(&files)[..]).unwrap();
        prop_assert_eq!(blame(&analysis), (Cause::Absent, vec![absent]));
    }
}
