//! The answer as one HTML page.
//!
//! All folding and layout is done here, so the page has no script and its size does not grow with
//! the job's. Text is cleaned before it gets to the template, which escapes markup.

mod graph;
mod grid;
mod panel;
mod stacks;
mod strips;

use std::collections::HashMap;

use askama::Template;
use rankwarden_protocol::{Case, Cause};

use crate::facts::{Field, Quote, Section};
use crate::text::{self, Excerpt, LINE, NAME, clean};
use crate::{Answer, Live, advice, waits};

const MAX_SECTIONS: usize = 4;
const MAX_WAITS: usize = 12;
const MAX_QUOTES: usize = 40;
const MAX_QUOTED_LINES: usize = 24;
const MAX_CLUES: usize = 60;
const MAX_WARNINGS: usize = 20;

#[derive(Template)]
#[template(path = "page.html", whitespace = "minimize")]
struct HtmlPage {
    cause: Cause,
    tone: &'static str,
    summary: String,
    size: Option<String>,
    key_facts: Vec<Field>,
    sections: Vec<Section>,
    advice: [(&'static str, Vec<String>); 2],
    grid: Option<grid::Grid>,
    graph: Option<graph::Graph>,
    waits: Vec<String>,
    stacks: Excerpt<stacks::Stack>,
    quotes: [(&'static str, Excerpt<Quote>); 2],
    others: Vec<String>,
    warnings: Vec<String>,
}

pub fn write(answer: &Answer, live: Option<&Live>) -> String {
    let Answer { verdict, case, warnings, .. } = *answer;
    let parts = waits::parts(answer);
    let size = advice::world_size(case) as usize;
    let mut sections = answer.sections(MAX_SECTIONS);
    let evidence = answer.quotes(&sections, MAX_QUOTES, MAX_QUOTED_LINES);
    sections.extend(live.map(Live::section));
    let page = HtmlPage {
        cause: verdict.cause,
        tone: match verdict.cause {
            Cause::None => "good",
            Cause::Unknown | Cause::Straggler => "unsure",
            _ => "bad",
        },
        summary: clean(&verdict.summary, LINE),
        size: (size > 0).then(|| text::count(size, "rank")),
        key_facts: answer.key_facts(),
        sections,
        advice: [
            ("What to do next", advice::next_steps(answer, live)),
            ("To learn more next time", advice::next_time(answer, live)),
        ],
        grid: grid::Grid::of(answer),
        graph: graph::Graph::of(answer, &parts),
        waits: waits::sentences(answer, &parts, MAX_WAITS),
        stacks: stacks::grouped(answer),
        quotes: [("Evidence", evidence), ("Log lines", clues(case))],
        others: live.map(Live::history).unwrap_or_default(),
        warnings: text::at_most(warnings, MAX_WARNINGS, "warning", |text| clean(text, LINE)),
    };
    page.to_string()
}

/// Lines that differ only in their numbers are shown once, rare lines first.
fn clues(case: &Case) -> Excerpt<Quote> {
    let mut alike = HashMap::new();
    let clues = case.clues.iter().chain(case.ranks.iter().flat_map(|rank| &rank.clues));
    for (at, clue) in clues.filter(|clue| !clue.text.is_empty()).enumerate() {
        // The numbers in an Xid line are kept: they are its meaning.
        let keep =
            |c: &char| !c.is_ascii_digit() || clue.text.len() < LINE && clue.text.contains("Xid");
        let key: String = clue.text.chars().take(LINE).filter(keep).collect();
        alike.entry(key).or_insert((0_usize, at, clue)).0 += 1;
    }
    let mut alike: Vec<_> = alike.into_values().collect();
    alike.sort_by_key(|(times, at, _)| (*times, *at));
    let quotes = alike.iter().take(MAX_CLUES).map(|(times, _, clue)| {
        let others = text::more(times - 1, "such line").map(|more| format!(" {more}"));
        Quote {
            source: clean(&clue.source, 2 * NAME) + &others.unwrap_or_default(),
            lines: text::lines(&clue.text, MAX_QUOTED_LINES),
        }
    });
    let rest = alike.iter().skip(MAX_CLUES).map(|(times, ..)| times).sum();
    (quotes.collect(), text::more(rest, "line"))
}
