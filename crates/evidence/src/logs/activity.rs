//! What a log's ordinary lines show: that the job works, that it is done, or that something failed.

use std::collections::{BTreeSet, HashMap, VecDeque};

use rankwarden_protocol::{MAX_RANKS, Rank};

use super::clock::Timestamp;
use super::event::{MAX_TEXT, Mark};
use super::flood::shape;
use super::formats::python::HEADER;
use super::line::Line;
use super::pattern::regex;
use super::totals::Totals;
use super::wording::{Sign, sign};
use crate::secrets::{MARGIN, truncate};

const MAX_ERROR_LINES: usize = 4;
/// Error lines are of one kind if they agree in this many bytes, numbers aside.
const KIND_LENGTH: usize = 48;
const MAX_KINDS: usize = 256;

/// A line that may be shown.
#[derive(Clone, Debug)]
pub struct Quote {
    pub line: u64,
    pub at: Option<Timestamp>,
    text: String,
}

/// The signs of life in one segment.
#[derive(Debug, Default)]
pub struct Activity {
    pub mark: Mark,
    /// The last line that shows work: a step, a metric or a request that was served.
    pub work: Option<Quote>,
    pub totals: Totals,
    /// A line after the last work which shows that the program is over. A script prints one after a
    /// crash too.
    pub over: Option<Quote>,
    /// The last line after the last work in which a rank says that it is done.
    pub rank_done: Option<Quote>,
    /// All ranks that have said so.
    pub done_ranks: BTreeSet<Rank>,
    /// The launcher's or framework's word that the job has finished.
    pub finish: Option<Quote>,
    /// The last lines that look like errors.
    pub error_lines: VecDeque<(Quote, Mark)>,
    /// An uncaught exception above all steps. Standard output may only have been appended to it.
    pub crash_above_work: Option<Quote>,
    /// The last line that is not blank.
    pub last_line: u64,
    /// The last line of ordinary output that has a time.
    pub last_dated: Option<Quote>,
    /// The last line of ordinary output that has no time.
    pub last_undated: u64,
    /// The most milliseconds between two dated lines that follow each other.
    pub longest_pause: i64,
    /// The line after which no line has been skipped.
    read_since: u64,
    last_read: u64,
    step: String,
    /// The last frame of a traceback whose exception has not come yet.
    pub open_traceback: Option<(Quote, Mark)>,
    /// Where each kind of error line was first seen.
    first_errors: HashMap<u64, Mark>,
}

impl Quote {
    pub fn of(line: &Line) -> Self {
        let text = line.text.trim();
        let text = text[..text.floor_char_boundary(MAX_TEXT + MARGIN)].into();
        Self { line: line.number, at: line.at, text }
    }

    pub fn new(line: u64, at: Option<Timestamp>, text: &str) -> Self {
        Self { line, at, text: text.into() }
    }

    /// In bytes, with its line end.
    pub fn length(&self) -> u64 {
        self.text.len() as u64 + 1
    }

    pub fn text(&self) -> String {
        truncate(&self.text, MAX_TEXT)
    }
}

impl Activity {
    /// Notes any line that is read.
    pub fn note_line(&mut self, line: &Line) {
        if line.number > self.last_read + 1 {
            self.read_since = line.number;
        }
        self.last_read = line.number;
        if !line.text.trim().is_empty() {
            self.last_line = line.number;
        }
    }

    /// Notes a line that no format or rule has explained.
    pub fn note_output(&mut self, line: &Line) {
        if let Some(at) = line.at {
            let previous = self.last_dated.as_ref().filter(|it| it.line >= self.read_since);
            let pause = previous.and_then(|it| Some(at.since(it.at?)));
            self.longest_pause = self.longest_pause.max(pause.unwrap_or(0));
            self.last_dated = Some(Quote::of(line));
        } else if !line.text.trim().is_empty() {
            self.last_undated = line.number;
        }
        let sign = sign(line.text);
        self.totals.note(line.text, matches!(sign, Some(Sign::Bar(_))));
        match sign {
            Some(Sign::Step(step)) => self.note_step(line, step, false),
            Some(Sign::Bar(step)) => self.note_step(line, step, true),
            Some(Sign::Request) => {
                self.mark.steps += 1;
                self.note_work(line);
            }
            Some(Sign::Metric) => self.note_work(line),
            Some(Sign::Over) => self.over = Some(Quote::of(line)),
            Some(Sign::RankDone(rank)) => {
                self.done_ranks.extend(rank.parse().ok().filter(|rank: &Rank| *rank < MAX_RANKS));
                (self.over, self.rank_done) = (Some(Quote::of(line)), Some(Quote::of(line)));
            }
            Some(Sign::Error) => self.note_error_line(line),
            None => {}
        }
    }

    /// An error that the job has outlived before says nothing of its end.
    pub fn note_error_line(&mut self, line: &Line) {
        let start = line.text.bytes().filter(|byte| !byte.is_ascii_digit()).take(KIND_LENGTH);
        let kind = shape(&start.collect::<Vec<_>>());
        if self.first_errors.get(&kind).is_some_and(|first| first.is_outlived(self.mark)) {
            return;
        }
        if self.first_errors.len() < MAX_KINDS {
            self.first_errors.entry(kind).or_insert(self.mark);
        }
        self.error_lines.retain(|(old, _)| old.text != line.text.trim());
        if self.error_lines.len() == MAX_ERROR_LINES {
            self.error_lines.pop_front();
        }
        self.error_lines.push_back((Quote::of(line), self.mark));
    }

    /// Whether this is a program's output. Prose speaks of errors too, but not in their format.
    pub fn shows_a_program(&self) -> bool {
        let formatted = regex!(
            r"\b(?:ERROR|FATAL|CRITICAL|FAILED)\b|[A-Z]_[A-Z]|^[EF]\d{4} |(?:rror|ception): |^[^ ]*: .*: |^[^.]*$"
        );
        let mut errors = self.error_lines.iter().map(|(quote, _)| &quote.text);
        self.work.is_some()
            || self.over.is_some()
            || self.finish.is_some()
            || errors.any(|it| formatted.is_match(it))
    }

    /// Whether its last work is that of a training loop, and not of a server.
    pub fn trains(&self) -> bool {
        let has_loss = |work: &Quote| regex!(r"(?i)loss\W+\d").is_match(&work.text);
        self.work.as_ref().is_some_and(|work| self.totals.is_short() || has_loss(work))
    }

    /// Notes a line of a traceback. If the text ends before its exception, that is an error too.
    pub fn note_traceback(&mut self, line: &Line) {
        if line.text.contains(HEADER)
            || (self.open_traceback.is_some() && line.text.contains("File \""))
        {
            self.open_traceback = Some((Quote::of(line), self.mark));
        }
    }

    fn note_work(&mut self, line: &Line) {
        (self.work, self.over, self.rank_done) = (Some(Quote::of(line)), None, None);
    }

    fn note_step(&mut self, line: &Line, step: &str, is_bar: bool) {
        if step == self.step {
            return;
        }
        step.clone_into(&mut self.step);
        self.mark.steps += 1;
        self.mark.bar_steps += u64::from(is_bar);
        if step.contains(|digit| ('1'..='9').contains(&digit)) {
            self.note_work(line);
        }
    }
}
