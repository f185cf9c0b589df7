use std::collections::HashMap;

use serde_json::Value;

use crate::jobs::{Job, mesh};

fn events(job: &Job) -> Vec<Value> {
    let mut trace = Vec::new();
    job.answer().write_trace(&mut trace).unwrap();
    serde_json::from_slice::<Value>(&trace).unwrap()["traceEvents"].as_array().unwrap().clone()
}

#[test]
fn each_rank_is_a_process_and_the_culprit_comes_first() {
    let events = events(&mesh(2, 2, 1));
    let processes = events.iter().filter(|event| event["name"] == "process_name");
    let names: Vec<_> = processes.map(|event| event["args"]["name"].as_str().unwrap()).collect();
    assert_eq!(names, ["verdict", "rank 1 (culprit):", "rank 0:", "rank 2:", "rank 3:"]);
    assert_eq!(events.iter().filter(|event| event["name"] == "culprit: absent").count(), 1);
}

#[test]
fn every_operation_is_a_slice_and_none_overlap_on_a_thread() {
    let mut job = mesh(2, 2, 1);
    // This host has run ahead.
    job.case.timelines[2].moments[50..].iter_mut().for_each(|moment| moment.finished = false);
    let events = events(&job);
    let mut free = HashMap::new();
    for slice in events.iter().filter(|event| event["ph"] == "X") {
        let (from, length) = (slice["ts"].as_f64().unwrap(), slice["dur"].as_f64().unwrap());
        let before = free.insert(slice["tid"].as_u64(), from + length);
        assert!(length > 0.0 && before.is_none_or(|before| before < from), "{slice}");
    }
    let count = |category| events.iter().filter(|event| event["cat"] == category).count();
    assert_eq!((count("finished"), count("unfinished")), (62 + 62 + 50 + 63, 1 + 14 + 1));
}

#[test]
fn a_full_disk_is_an_error() {
    assert!(mesh(2, 2, 1).answer().write_trace(&mut [0; 100][..]).is_err());
}
