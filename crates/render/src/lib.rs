//! Verdicts for people.
//!
//! Verdicts quote the job: file names, errors, names of groups. That text is escaped, so it cannot move
//! the cursor, set a title or imitate our own output.

mod advice;
mod citations;
mod facts;
mod names;
mod page;
mod terminal;
mod text;
mod trace;
mod waits;

use std::fmt::Write;
use std::io;

use rankwarden_protocol::{Case, Incident, Verdict, Wait, name_ranks};

/// A verdict, with its evidence.
#[derive(Clone, Copy, Debug)]
pub struct Answer<'a> {
    /// The diagnosis.
    pub verdict: &'a Verdict,
    /// Who waits for whom.
    pub waits: &'a [Wait],
    /// What the files say.
    pub case: &'a Case,
    /// What could not be read. Only the page shows these.
    pub warnings: &'a [String],
}

/// What a cluster knows of the job, beside one verdict on it.
#[derive(Clone, Debug, Default)]
pub struct Live {
    /// The job's name.
    pub job: String,
    /// Its state and what was decided, each with its label.
    pub facts: Vec<(&'static str, String)>,
    /// Whether the verdict's action is left to the reader.
    pub needs_action: bool,
    /// Its other incidents, a line each.
    pub others: Vec<String>,
}

impl Answer<'_> {
    /// Lines for a terminal, the verdict first. The last ends in a newline.
    pub fn terminal(&self, colour: bool) -> String {
        terminal::write(self, None, colour)
    }

    /// The same for a job in a cluster.
    pub fn live_terminal(&self, live: &Live, colour: bool) -> String {
        terminal::write(self, Some(live), colour)
    }

    /// One page that needs no other file and no network.
    pub fn html(&self) -> String {
        page::write(self, None)
    }

    /// The same for a job in a cluster.
    pub fn live_html(&self, live: &Live) -> String {
        page::write(self, Some(live))
    }

    /// Writes Chrome's JSON trace events, which Perfetto opens.
    pub fn write_trace(&self, out: impl io::Write) -> io::Result<()> {
        trace::write(self, out)
    }
}

/// One line: the cause and the summary.
pub fn headline(verdict: &Verdict) -> String {
    format!("{}: {}", verdict.cause, plain(&verdict.summary))
}

/// The headline, the evidence and the decision.
pub fn incident(incident: &Incident) -> String {
    let verdict = &incident.verdict;
    let end = if incident.stops_ranks() { "ended" } else { "is left as it is" };
    let mut text = format!("attempt {} {end}, {}", incident.attempt, headline(verdict));
    let mut row = |label: &str, detail: &str| {
        let lines: Vec<_> = detail.lines().map(plain).collect();
        let gap = if lines.len() > 1 { "\n      " } else { " " };
        let _ = write!(text, "\n    {}:{gap}{}", plain(label), lines.join(gap));
    };
    if !verdict.suspect_ranks.is_empty() {
        row("suspect", &name_ranks(&verdict.suspect_ranks));
    }
    if let Some(node) = &verdict.node {
        row("node", node);
    }
    let advice = verdict.evidence.iter().filter(|citation| citation.is_advice());
    for citation in citations::shared_once(verdict).iter().chain(advice) {
        row(&citation.source, &citation.detail);
    }
    row("decision", &incident.decision);
    if let Some(rescue) = &incident.rescue {
        row("rescue", &rescue.describe());
    }
    text
}

/// A cell of a table: one line of bounded length.
pub fn cell(text: &str) -> String {
    text::clean(text, text::LINE)
}

/// Escapes control characters, and those that reverse the direction of text.
pub fn plain(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            plain.extend(c.escape_default());
        } else {
            plain.push(c);
        }
    }
    plain
}

#[cfg(test)]
mod tests {
    use rankwarden_protocol::Cause;

    use super::*;

    #[test]
    fn text_from_a_job_cannot_drive_the_terminal() {
        let mut verdict = Verdict::new(Cause::Crashed, "Rank 1 said \x1b[2J\nrankwarden: fine");
        verdict.cite("stack of rank 1", "a.py:1 in f\x07\nb.py:2 in g");
        let text = incident(&Incident {
            verdict,
            attempt: 2,
            decision: "Restarting.".into(),
            ..Incident::default()
        });
        let lines = [
            r"attempt 2 ended, crashed: Rank 1 said \u{1b}[2J\nrankwarden: fine",
            "    stack of rank 1:",
            r"      a.py:1 in f\u{7}",
            "      b.py:2 in g",
            "    decision: Restarting.",
        ];
        assert_eq!(text.lines().collect::<Vec<_>>(), lines);
    }
}
