//! No secret gets into an analysis, from any kind of file.

mod common;

use rankwarden_analysis::Analysis;
use rankwarden_protocol::{Cause, Incident, Verdict};
use serde_json::json;

use crate::common::*;

/// Only its place says that it is a secret, so a cut before the `@` would hide it.
const URL: &str = "https://QQQQQQQQQQQQQQQQQQQQQQQQ@git.example/r.git";

#[track_caller]
fn assert_redacted(analysis: &Analysis, marks: usize) {
    let all = format!("{analysis:?}");
    assert!(!all.contains("QQ") && all.matches("[redacted]").count() >= marks, "{all}");
}

fn crash(code: &str, message: &str) -> Files {
    let log = format!(
        "[rank1]: Traceback (most recent call last):\n[rank1]:   File \"t.py\", line 9, in f\n\
         [rank1]:     {code}\n[rank1]: OSError: {message}\n"
    );
    vec![("job.log".into(), log.into_bytes())]
}

#[test]
fn a_logs_error_and_its_code() {
    let analysis = folder(&crash(&format!("clone('{URL}')"), &format!("401 for {URL}"))).unwrap();
    assert_eq!(blame(&analysis), (Cause::Crashed, vec![1]));
    assert!(analysis.verdict.summary.contains("401 for https://[redacted]@git.example/r.git"));
    assert_redacted(&analysis, 3);
}

#[test]
fn wherever_a_long_line_is_cut() {
    for length in (150..420).step_by(9) {
        let line = format!("{} {URL} {}", "x".repeat(length), "y".repeat(400));
        assert_redacted(&folder(&crash(&line, &line)).unwrap(), 0);
    }
}

#[test]
fn a_dumps_frames_and_groups() {
    let frames = json!([{"filename": format!("{URL}/t.py"), "line": 1, "name": "f"}]);
    let analysis = job(|rank| {
        let mut ring = without(2)(rank).each(|entry| {
            entry["frames"] = frames.clone();
            entry["process_group"][1] = "token=QQ".into();
        });
        ring.dump["pg_config"]["0"]["desc"] = "token=QQ".into();
        ring
    });
    assert_eq!(blame(&analysis), (Cause::Absent, vec![2]));
    assert_eq!(analysis.waits[0].group, "token=[redacted]");
    assert_redacted(&analysis, 8);
}

#[test]
fn a_bundle_that_was_saved_with_its_secrets() {
    let mut verdict = Verdict::new(Cause::Crashed, URL);
    verdict.cite(URL, URL);
    let frames = json!([{"file": URL, "line": 1, "function": URL, "code": URL}]);
    let rank = json!({
        "failure": {"message": URL, "frames": frames}, "stack": frames, "last_call": frames,
        "clues": [{"source": URL, "text": URL}], "phase": {"name": URL},
    });
    let index = json!({"incident": Incident { verdict, ..Incident::default() }, "ranks": [rank]});
    let files = vec![("incident.json".into(), index.to_string().into_bytes())];
    assert_redacted(&folder(&files).unwrap(), 16);
}

#[test]
fn the_names_of_files_that_are_left_out() {
    let empty = vec![("download?token=QQ".to_owned(), Vec::new())];
    let warning = "download?token=[redacted]: left out: it is empty";
    assert!(folder(&empty).unwrap_err().to_string().ends_with(warning));
    assert_eq!(folder(&[crash("f()", "no"), empty].concat()).unwrap().warnings, [warning]);
}
