//! A verdict's evidence, without saying anything twice.

use std::collections::HashMap;

use rankwarden_protocol::{Citation, Rank, Verdict, Wait, name_ranks, sorted_ranks};

use crate::facts::Section;
use crate::{Answer, text};

/// Stands for a log line that has been shown, so that only its place is given.
const SHOWN: &str = "quoted above";

/// The evidence, with what several ranks share given once, as in `stack of ranks 0-3`.
pub fn shared_once(verdict: &Verdict) -> Vec<Citation> {
    let mut merged: Vec<(&str, Vec<Rank>, &str)> = Vec::new();
    let mut places = HashMap::new();
    for Citation { source, detail } in verdict.evidence.iter().filter(|it| !it.is_advice()) {
        let of_rank = source.rsplit_once(" of rank ");
        let of_rank =
            of_rank.and_then(|(subject, rank)| Some((subject, rank.parse::<Rank>().ok()?)));
        let (subject, rank) =
            of_rank.map_or((source.as_str(), None), |(it, rank)| (it, Some(rank)));
        let at = *places.entry((subject, rank.is_some(), detail)).or_insert(merged.len());
        if at == merged.len() {
            merged.push((subject, Vec::new(), detail));
        }
        merged[at].1.extend(rank);
    }
    let citation = |(subject, ranks, detail): (&str, Vec<Rank>, &str)| {
        let source = match ranks.is_empty() {
            true => subject.to_owned(),
            false => format!("{subject} of {}", text::ranks(&sorted_ranks(ranks))),
        };
        Citation { source, detail: detail.into() }
    };
    merged.into_iter().map(citation).collect()
}

/// The evidence that adds to the summary, these sections and the waits. Of a log line that has been
/// shown, only the place is kept.
pub fn beyond(answer: &Answer, sections: &[Section]) -> Vec<Citation> {
    let facts = sections.iter().flat_map(|section| &section.facts).map(|(_, text)| text.as_str());
    let shown: Vec<_> = facts.chain([answer.verdict.summary.as_str()]).collect();
    let mut added: Vec<Citation> = Vec::new();
    let mut first_with: HashMap<String, usize> = HashMap::new();
    let citations = shared_once(answer.verdict);
    let lines = citations.iter().filter(|it| is_place_in_file(&it.source));
    let lines: Vec<_> = lines.map(|it| it.detail.trim_end_matches('.')).collect();
    for citation in citations.iter().cloned() {
        let is_shown = shown.iter().any(|text| says(text, &citation.detail));
        if !is_place_in_file(&citation.source) {
            let is_wait = answer.waits.iter().any(|wait| tells_of(&citation, wait));
            let error = citation.detail.strip_prefix("failed after ");
            let is_quoted = error.is_some_and(|it| lines.iter().any(|line| says(it, line)));
            added.extend((!is_shown && !is_wait && !is_quoted).then_some(citation));
            continue;
        }
        let detail = if is_shown { SHOWN.into() } else { citation.detail };
        match first_with.get(&detail) {
            Some(&at) => added[at].source = with_place(&added[at].source, &citation.source),
            None => {
                first_with.insert(detail.clone(), added.len());
                added.push(Citation { source: citation.source, detail });
            }
        }
    }
    added
}

/// Whether `text` holds `detail` as whole words.
pub fn says(text: &str, detail: &str) -> bool {
    let detail = detail.trim().trim_end_matches('.');
    let is_whole = |(at, _): (usize, &str)| {
        !text[..at].ends_with(char::is_alphanumeric)
            && !text[at + detail.len()..].starts_with(char::is_alphanumeric)
    };
    !detail.is_empty() && text.match_indices(detail).any(is_whole)
}

/// `train.log:12`, or `export.json, record 12`.
fn is_place_in_file(source: &str) -> bool {
    let file = source.trim_end_matches(|c: char| c.is_ascii_digit());
    file.len() < source.len() && (file.ends_with(':') || file.ends_with(", record "))
}

/// `a.log:3` and `a.log:9` make `a.log:3, 9`.
fn with_place(places: &str, place: &str) -> String {
    let file = place.trim_end_matches(|c: char| c.is_ascii_digit());
    let is_only_file =
        places.strip_prefix(file).is_some_and(|rest| !rest.contains(char::is_alphabetic));
    format!("{places}, {}", if is_only_file { &place[file.len()..] } else { place })
}

/// Whether a citation is the diagnosis' own sentence for this wait.
fn tells_of(citation: &Citation, wait: &Wait) -> bool {
    citation.source.strip_prefix("collectives of group ") == Some(&wait.group)
        && citation.detail.starts_with(&format!("{} wait", name_ranks(&wait.waiters)))
        && says(&citation.detail, &wait.describe())
}
