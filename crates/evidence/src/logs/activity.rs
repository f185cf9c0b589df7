//! What a log's ordinary lines show: that the job works, that it is done, or that something failed.

use std::collections::VecDeque;

use super::clock::Timestamp;
use super::event::{MAX_TEXT, Mark};
use super::line::Line;
use super::pattern::{capture, regex};
use crate::secrets::{MARGIN, truncate};

const MAX_ERROR_LINES: usize = 4;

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
    /// The last line that says in general words that something is done.
    pub done: Option<Quote>,
    /// The launcher's or framework's word that the job has finished.
    pub finish: Option<Quote>,
    /// The last lines that look like errors.
    pub error_lines: VecDeque<(Quote, Mark)>,
    /// Whether a step has been made since the program last started.
    pub has_stepped: bool,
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
}

enum Sign<'a> {
    /// A training step, by its number.
    Step(&'a str),
    /// A progress bar of something else, such as loading weights.
    Preparation(&'a str),
    Request,
    Metric,
    Done,
    Error,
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
        match sign(line.text) {
            Some(Sign::Step(step))
                if self.advance(step) && step.contains(|c| ('1'..='9').contains(&c)) =>
            {
                self.note_work(line)
            }
            Some(Sign::Preparation(step)) => _ = self.advance(step),
            Some(Sign::Request) => {
                self.mark.steps += 1;
                self.note_work(line);
            }
            Some(Sign::Metric) => self.note_work(line),
            Some(Sign::Done) => self.done = Some(Quote::of(line)),
            Some(Sign::Error) => self.note_error_line(line),
            Some(Sign::Step(_)) | None => {}
        }
    }

    pub fn note_error_line(&mut self, line: &Line) {
        self.error_lines.retain(|(old, _)| old.text != line.text.trim());
        if self.error_lines.len() == MAX_ERROR_LINES {
            self.error_lines.pop_front();
        }
        self.error_lines.push_back((Quote::of(line), self.mark));
    }

    /// Forgets the work of an earlier program in the same file.
    pub fn note_start(&mut self) {
        self.has_stepped = false;
    }

    fn note_work(&mut self, line: &Line) {
        (self.work, self.has_stepped) = (Some(Quote::of(line)), true);
    }

    /// Returns whether this is another step than the last.
    fn advance(&mut self, step: &str) -> bool {
        let is_new = step != self.step;
        if is_new {
            self.mark.steps += 1;
            step.clone_into(&mut self.step);
        }
        is_new
    }
}

fn sign(text: &str) -> Option<Sign<'_>> {
    let text = &text[..text.floor_char_boundary(2000)];
    let step = regex!(
        r#"(?i)(?:\b|global_|train_|training_)(?:step|iter|iteration)["']?[ =:#\[]+(\d+)|\bsteps[ =:]+(\d+).*loss"#
    );
    let epoch = regex!(r#"(?i)\b(?:epoch|episode|batch)["']?[ =:#\[]+([\d.]+)"#);
    let preparation = regex!(
        r"(?i)load|fetch|\bmap\b|filter|token[a-z]z|tokenis|captur|compil|resolv|extract|generating \w+ split|warm|B/s"
    );
    let request =
        regex!(r#""POST [^"]*" 200|eneration throughput: 0*[1-9]|(?:Decode|Prefill) batch"#);
    let metric = regex!(
        r#"(?i)(?:loss|\bacc|accuracy|reward|\bppl|perplexity|throughput|bandwidth)["']? *[=: ] *-?\d*\.\d*[1-9]|\d (?:tokens|tok|samples|img|images)/s"#
    );
    let done = regex!(
        r"(?i)^\W*(?:all )?(?:done|finished|completed?|success)\b|\b(?:job|run|script|experiment|benchmark|evaluation|inference|test)s? (?:is |has )?(?:done|finished|completed?)\b|(?:finished|completed) successfully"
    );
    if looks_like_error(text) {
        Some(Sign::Error)
    } else if let Some(count) = capture(regex!(r"(\d+)/\d+ \[\d"), text) {
        Some(if preparation.is_match(text) { Sign::Preparation(count) } else { Sign::Step(count) })
    } else if let Some(number) = capture(step, text).or_else(|| capture(epoch, text)) {
        Some(Sign::Step(number))
    } else if request.is_match(text) {
        Some(Sign::Request)
    } else if metric.is_match(text) {
        Some(Sign::Metric)
    } else {
        done.is_match(text).then_some(Sign::Done)
    }
}

/// Whether a line reads as an error, and not as a warning, a setting or a metric named `error`.
pub fn looks_like_error(text: &str) -> bool {
    let error = regex!(
        r"\b(?:ERROR|FATAL|CRITICAL|FAILED)\b|^[EF]\d{4} |(?:[Ee]rror|Exception)(?:: +[^\d\s]|:$)|(?i:\b(?:fatal|aborted|aborting|core dumped|segmentation fault|bus error|out of memory|command not found|no such file or directory|permission denied|no space left|quota exceeded|failed (?:with|to)|(?:job|run|training|process) failed|timed out|killed|giving up|terminate called|assertion .* failed|exit (?:code|status):? *-?[1-9])\b)"
    );
    let lesser = regex!(r"(?i:warn)|\b(?:INFO|DEBUG|NOTE)\b|^[WI]\d{3,4} |\[[WI]\d* ");
    error.is_match(text) && !lesser.is_match(text)
}
