//! The terminal's text, the page and the trace of jobs from 4 to 16,384 ranks.

mod jobs;
mod page;
mod terminal;
mod trace;

use rankwarden_protocol::Op;

use jobs::{Job, mesh, saying};

fn outputs(job: &Job) -> [String; 3] {
    let mut trace = Vec::new();
    job.answer().write_trace(&mut trace).unwrap();
    [job.answer().terminal(false), job.answer().html(), String::from_utf8(trace).unwrap()]
}

#[test]
fn text_from_a_job_stays_text_and_short() {
    let text = "</title><script>alert(\"x\")</script>\x1b[2J\u{9b}\u{202e}\u{2028}\r\nEvidence\n";
    let job = saying(&(text.to_owned() + &"é".repeat(1 << 20)));
    for output in outputs(&job) {
        assert!(!output.contains(['\x1b', '\u{9b}', '\u{202e}', '\u{2028}', '\r']));
        assert!(output.len() < 100_000, "{}", output.len());
    }
    let (terminal, page) = (job.answer().terminal(false), job.page("hostile"));
    assert_eq!(terminal.lines().filter(|line| *line == "Evidence").count(), 1);
    assert!(!page.contains("<script") && page.contains("script&#62;alert("));
}

#[test]
fn an_empty_case_has_an_answer() {
    let [terminal, page, trace] = outputs(&Job::default());
    assert!(terminal.starts_with("none:"));
    assert!(page.contains("<h1>") && !page.contains("<section"));
    serde_json::from_str::<serde_json::Value>(&trace).unwrap();
}

#[test]
fn numbers_at_their_limits_and_dangling_indices_are_drawn() {
    let mut job = mesh(2, 2, 1);
    job.verdict.culprit_ranks.push(u32::MAX);
    job.waits.push(jobs::wait("g", Op::Other, 0, vec![u32::MAX], vec![u32::MAX]));
    job.waits.push(jobs::wait("g", Op::Other, 0, vec![], vec![]));
    job.case.ranks[0].comms[0].position.as_mut().unwrap().lanes[0].issued = u64::MAX;
    let moments = &mut job.case.timelines[1].moments;
    (moments[0].seq, moments[1].comm, moments[2].issued_at) = (u64::MAX, u32::MAX, u64::MAX);
    (moments[3].issued_at, moments[4].finished_at) = (0, Some(1));
    for output in outputs(&job) {
        assert!(output.contains("4294967295"));
    }
}
