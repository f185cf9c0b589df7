//! The answer as lines of text. Every line that quotes the job is indented under a heading of ours.

use anstyle::{AnsiColor, Style};
use rankwarden_protocol::Cause;

use crate::citations::says;
use crate::facts::Field;
use crate::text::{LINE, clean};
use crate::{Answer, Live, advice, waits};

/// The size of the screen that an answer should fit.
const ROWS: usize = 30;
const COLUMNS: usize = 120;

/// How much of each part is shown.
struct Limits {
    sections: usize,
    waits: usize,
    quotes: usize,
    quoted_lines: usize,
}

/// From the longest answer to the shortest.
const LIMITS: [Limits; 3] = [
    Limits { sections: 3, waits: 8, quotes: 16, quoted_lines: 12 },
    Limits { sections: 2, waits: 4, quotes: 6, quoted_lines: 6 },
    Limits { sections: 1, waits: 3, quotes: 3, quoted_lines: 4 },
];

/// The longest answer that fits the screen, or else the shortest. That on a job in a cluster is not
/// shortened, because its reader has no files to turn to.
pub fn write(answer: &Answer, live: Option<&Live>, colour: bool) -> String {
    let fits =
        |limits: &&Limits| live.is_some() || rows(&within(limits, answer, None, false)) <= ROWS;
    let [longer @ .., shortest] = &LIMITS;
    within(longer.iter().find(fits).unwrap_or(shortest), answer, live, colour)
}

fn rows(text: &str) -> usize {
    text.lines().map(|line| line.chars().count().div_ceil(COLUMNS).max(1)).sum()
}

fn within(limits: &Limits, answer: &Answer, live: Option<&Live>, colour: bool) -> String {
    let verdict = answer.verdict;
    let mut out = Screen { text: String::new(), colour };
    let tone = match verdict.cause {
        Cause::None => AnsiColor::Green,
        Cause::Unknown | Cause::Straggler => AnsiColor::Yellow,
        _ => AnsiColor::Red,
    };
    let cause = out.paint(tone.on_default().bold(), &format!("{}:", verdict.cause));
    let summary = out.paint(Style::new().bold(), &clean(&verdict.summary, LINE));
    out.text = format!("{cause} {summary}\n");
    out.text.extend(out.facts(&answer.key_facts()).iter().map(|line| format!("  {line}\n")));

    let mut sections = answer.sections(limits.sections);
    for section in &mut sections {
        section.facts.retain(|(label, text)| *label != "error" || !says(&verdict.summary, text));
    }
    for section in live.map(Live::section).iter().chain(&sections) {
        out.section(&section.title, out.facts(&section.facts));
    }
    out.section(
        "Who waits for whom",
        waits::sentences(answer, &waits::parts(answer), limits.waits),
    );

    let (quotes, rest) = answer.quotes(&sections, limits.quotes, limits.quoted_lines);
    let mut evidence = Vec::new();
    for quote in quotes {
        let source = out.label(&format!("{}:", quote.source));
        if let [line] = quote.lines.as_slice() {
            evidence.push(format!("{source} {line}"));
        } else {
            evidence.push(source);
            evidence.extend(quote.lines.iter().map(|line| format!("  {line}")));
        }
    }
    evidence.extend(rest);
    out.section("Evidence", evidence);

    let list = |steps: Vec<String>| steps.iter().map(|step| format!("- {step}")).collect();
    out.section("What to do next", list(advice::next_steps(answer, live)));
    out.section("To learn more next time", list(advice::next_time(answer, live)));
    out.section("Other incidents", live.map(Live::history).unwrap_or_default());
    out.text
}

struct Screen {
    text: String,
    colour: bool,
}

impl Screen {
    fn section(&mut self, title: &str, lines: Vec<String>) {
        if !lines.is_empty() {
            self.text += &format!("\n{}\n", self.paint(Style::new().bold(), title));
            self.text.extend(lines.iter().map(|line| format!("  {line}\n")));
        }
    }

    fn facts(&self, facts: &[Field]) -> Vec<String> {
        let width = facts.iter().map(|(label, _)| label.len()).max().unwrap_or(0);
        let line =
            |(label, text): &Field| format!("{}  {text}", self.label(&format!("{label:width$}")));
        facts.iter().map(line).collect()
    }

    fn label(&self, text: &str) -> String {
        self.paint(AnsiColor::Cyan.on_default(), text)
    }

    fn paint(&self, style: Style, text: &str) -> String {
        if self.colour { format!("{style}{text}{style:#}") } else { text.to_owned() }
    }
}
