//! The answer as lines of text. Every line that quotes the job is indented under a heading of ours.

use anstyle::{AnsiColor, Style};
use rankwarden_protocol::Cause;

use crate::facts::Field;
use crate::text::{LINE, clean};
use crate::{Answer, Live, advice, waits};

const MAX_SECTIONS: usize = 3;
const MAX_WAITS: usize = 8;
const MAX_QUOTES: usize = 16;
const MAX_QUOTED_LINES: usize = 12;

pub fn write(answer: &Answer, live: Option<&Live>, colour: bool) -> String {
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

    for section in live.map(Live::section).into_iter().chain(answer.sections(MAX_SECTIONS)) {
        out.section(&section.title, out.facts(&section.facts));
    }
    out.section("Who waits for whom", waits::sentences(answer, &waits::parts(answer), MAX_WAITS));

    let (quotes, rest) = answer.quotes(MAX_QUOTES, MAX_QUOTED_LINES);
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
    out.section("What to do next", list(advice::next_steps(verdict, live)));
    out.section("To learn more next time", list(advice::next_time(verdict, answer.case, live)));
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
