use rankwarden_protocol::{Cause, Op, Verdict};

use crate::jobs::{Job, mesh, wait};

/// What stands between each `open` and the `close` after it.
fn between<'a>(text: &'a str, open: &str, close: &str) -> Vec<&'a str> {
    text.split(open).skip(1).map(|rest| rest.split(close).next().unwrap().trim()).collect()
}

/// Each row's ranks, and the classes of its cells that are neither finished nor blank.
fn rows(page: &str) -> Vec<String> {
    let rows = between(page, "<th scope=\"row\">", "</tr>").into_iter().map(|row| {
        let mut cells = between(row, "class=\"cell ", "\"");
        cells.retain(|class| !["finished", "blank"].contains(class));
        cells.dedup();
        format!("{}: {}", row.split(" <").next().unwrap(), cells.join(", "))
    });
    rows.collect()
}

fn nodes(page: &str) -> Vec<&str> {
    between(page, "y=\"24\">", "<")
}

#[test]
fn a_small_job_is_drawn_alike_from_timelines_and_from_positions() {
    let mut job = mesh(2, 2, 1);
    let expected = ["rank 1: missing", "rank 0: unfinished, missing", "ranks 2-3: unfinished"];
    let page = job.page("small");
    assert_eq!(rows(&page), expected);
    assert_eq!(nodes(&page), ["rank 1", "rank 3", "rank 0", "rank 2"]);
    job.case.timelines.clear();
    assert_eq!(rows(&job.page("positions")), expected);
}

#[test]
fn sixteen_thousand_ranks_fold_into_three_rows() {
    let page = mesh(8, 2048, 9003).page("large");
    let others = "ranks 0-8999,9008-16383";
    let expected = [
        "rank 9003: missing",
        "ranks 9000-9002,9004-9007: unfinished, missing",
        &format!("{others}: unfinished"),
    ];
    assert_eq!(rows(&page), expected);
    assert_eq!(nodes(&page).len(), 4);
    assert_eq!(
        between(&page, "<summary><b>", "<"),
        ["rank 9003", "ranks 9000-9002,9004-9007", others]
    );
    assert!(page.contains("train.log:200 and 16382 more such lines"));
    assert!(page.len() < 40_000, "{}", page.len());
}

#[test]
fn a_job_in_which_no_two_ranks_are_alike_stays_small() {
    let mut job = mesh(8, 128, 43);
    job.waits.clear();
    for (rank, timeline) in job.case.ranks.iter_mut().zip(&mut job.case.timelines) {
        let n = rank.rank;
        rank.last_call[1].line = n;
        for (at, moment) in timeline.moments.iter_mut().rev().enumerate() {
            moment.finished = at >= 10 || n >> at & 1 == 0;
            moment.seq += 100_000;
        }
        let word: String = format!("{n:b}").replace('0', "a").replace('1', "b");
        job.waits.push(wait(&word, Op::AllReduce, n.into(), vec![n], vec![(n + 1) % 1024]));
        job.case.clues.push(crate::jobs::clue("log", &word));
        job.warnings.push(word);
    }
    let page = job.page("unruly");
    assert!(rows(&page)[0].starts_with("rank 43:"));
    for note in ["more rows", "more waits", "1012 more stacks", "more lines", "1004 more warnings"]
    {
        assert!(page.contains(note), "{note}");
    }
    assert!(page.len() < 150_000, "{}", page.len());
}

#[test]
fn a_rank_without_a_dump_is_not_drawn_as_absent() {
    let mut job = mesh(2, 2, 1);
    job.case.ranks.remove(1);
    job.case.timelines.remove(1);
    assert_eq!(rows(&job.page("no-dump"))[0], "rank 1: unrecorded");
}

#[test]
fn a_difference_is_marked_only_where_the_verdict_is_a_mismatch() {
    let mut job = mesh(4, 2, 1);
    job.case.timelines[6].moments[5].signature.op = Op::Broadcast;
    assert!(!job.answer().html().contains("differs"));
    job.verdict =
        Verdict { culprit_ranks: vec![6], ..Verdict::new(Cause::Mismatch, "Rank 6 differs.") };
    let rows = rows(&job.page("mismatch"));
    assert!(rows[0].starts_with("rank 6: finished odd"), "{rows:?}");
    assert!(!rows[1..].concat().contains("odd"));
}

#[test]
fn a_cycle_keeps_all_of_its_arrows() {
    let waits =
        (0..3).map(|n| wait(&format!("g{n}"), Op::AllReduce, 4, vec![n], vec![(n + 1) % 3]));
    let verdict =
        Verdict { culprit_ranks: vec![0, 1, 2], ..Verdict::new(Cause::Deadlock, "A cycle.") };
    let page = Job { verdict, waits: waits.collect(), ..Job::default() }.page("cycle");
    assert_eq!(nodes(&page), ["rank 0", "rank 2", "rank 1"]);
    assert_eq!(page.matches("class=\"arrow\"").count(), 3);
}
