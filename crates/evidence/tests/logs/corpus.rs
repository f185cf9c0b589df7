//! Every case is right, however it was collected and whatever its names and numbers are.

use rankwarden_evidence::logs::Rules;

use crate::support::{Answer, Files, answer_of, cases, judge, truth};

fn holds(what: &str, answer: impl Fn(Files) -> Answer) {
    let wrong = cases("logs").into_iter().filter_map(|case| {
        let (got, want) = (answer(Files::of(&case)), truth(&case));
        (got != want).then(|| format!("{case}: {got:?}, not {want:?}"))
    });
    let wrong: Vec<_> = wrong.collect();
    assert!(wrong.is_empty(), "{what}:\n{}", wrong.join("\n"));
}

#[test]
fn every_case_is_right() {
    holds("as they are", |files| files.answer());
}

#[test]
fn every_fault_cites_a_line_that_holds_the_cited_text() {
    for case in cases("logs").into_iter().filter(|case| truth(case).0 != "none") {
        let files = Files::of(&case);
        let verdict = files.verdict();
        let is_found = |source: &str, detail: &str| {
            let (name, number) = source.rsplit_once(':')?;
            let (_, text) = files.0.iter().find(|(file, _)| file == name)?;
            let line = text.split('\n').nth(number.parse::<usize>().ok()? - 1)?;
            Some(line.contains(&detail[..detail.len().min(10)]))
        };
        let found = verdict.evidence.iter().filter_map(|it| is_found(&it.source, &it.detail));
        assert!(found.into_iter().any(|holds| holds), "{case}: {verdict:#?}");
    }
}

#[test]
fn names_numbers_and_dates_do_not_matter() {
    holds("renamed", |files| {
        let files =
            files.rewrite(r"gpu-(\d+)", "h100n${1}x").rewrite(r"\w+-\w+-worker", "job7-trainer");
        let files = files.rewrite(r"10\.42\.", "192.168.");
        files
            .rewrite("dmesg-", "nodes/kern_")
            .rewrite(r"\b8([58])(\d{4})\b", "27$1$2")
            .rewrite("202[45]([-\\]])", "2031$1")
            .answer()
    });
}

#[test]
fn names_of_files_matter_only_for_kernels() {
    holds("numbered", |mut files| {
        for (at, (name, _)) in
            files.0.iter_mut().rev().enumerate().filter(|(_, it)| !it.0.contains("dmesg"))
        {
            *name = format!("{}f{at}", &name[..name.rfind('/').map_or(0, |at| at + 1)]);
        }
        files.0.reverse();
        files.answer()
    });
}

#[test]
fn the_logs_of_all_pods_can_be_joined_in_any_order() {
    for is_reversed in [false, true] {
        holds("joined", |files| {
            let (mut pods, rest): (Vec<_>, _) = files
                .0
                .into_iter()
                .partition(|(name, _)| name.contains("-worker-") && !name.contains('/'));
            if is_reversed {
                pods.reverse();
            }
            Files(rest)
                .with("all.log", &pods.into_iter().map(|(_, text)| text).collect::<String>())
                .answer()
        });
    }
    holds("no prefixes", |files| files.rewrite(r"\[pod/\S+ ", "").answer());
}

#[test]
fn windows_and_colours_do_not_matter() {
    holds("UTF-16 with CRLF", |files| {
        let encode = |text: &str| {
            format!("\u{feff}{}", text.replace('\n', "\r\n"))
                .encode_utf16()
                .flat_map(u16::to_le_bytes)
                .collect()
        };
        answer_of(&judge(
            files.0.iter().map(|(name, text)| (name.clone(), encode(text))),
            Rules::builtin(),
        ))
    });
    holds("coloured", |files| {
        files.rewrite(r"(\[rank\d+\]:|\w+Error\b: |NCCL WARN)", "\x1b[1;31m$1\x1b[0m").answer()
    });
}

#[test]
fn a_program_need_not_greet_as_these_do() {
    let greeting = r"starting on ([\w-]+), local_rank=(\d+), world_size=(\d+)";
    holds("arguments", |files| {
        files.rewrite(greeting, "host=$1 argv=['--local-rank=$2'] world_size=$3").answer()
    });
    holds("another greeting", |files| {
        files.rewrite(greeting, "World size: $3 | local rank: $2 | host: $1").answer()
    });
}

#[test]
fn lines_are_found_across_the_blocks_of_a_long_log() {
    let noise = "loading shard from the object store, please hold on\n".repeat(21_000);
    for case in ["peer-python-exception", "op-mismatch-two-ranks"] {
        let files =
            Files::of(case).change(r"(resuming from step \d+\n)", &format!("${{1}}{noise}"));
        assert_eq!(files.answer(), truth(case), "{case}");
    }
}
