//! What a log's ordinary lines show: that the job works, that it is done, or that something failed.

use std::collections::{HashMap, VecDeque};
use std::sync::LazyLock;

use super::clock::Timestamp;
use super::event::{MAX_TEXT, Mark};
use super::flood::shape;
use super::formats::python::HEADER;
use super::line::Line;
use super::pattern::{capture, regex};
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
    /// The last line that says in general words that something is done.
    pub done: Option<Quote>,
    /// The launcher's or framework's word that the job has finished.
    pub finish: Option<Quote>,
    /// The last lines that look like errors.
    pub error_lines: VecDeque<(Quote, Mark)>,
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

enum Sign<'a> {
    /// A training step, by its number.
    Step(&'a str),
    /// The same in a progress bar.
    Bar(&'a str),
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
            Some(Sign::Step(step)) => self.note_step(line, step, false),
            Some(Sign::Bar(step)) => self.note_step(line, step, true),
            Some(Sign::Request) => {
                self.mark.steps += 1;
                self.note_work(line);
            }
            Some(Sign::Metric) => self.note_work(line),
            Some(Sign::Done) => self.done = Some(Quote::of(line)),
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
            || self.done.is_some()
            || self.finish.is_some()
            || errors.any(|it| formatted.is_match(it))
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
        self.work = Some(Quote::of(line));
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

/// The place of the first word in `text` that may be part of a sign of work.
pub fn find_work(text: &[u8]) -> Option<usize> {
    static WORDS: LazyLock<regex::bytes::Regex> = LazyLock::new(|| {
        let words = r#"(?-u)(?:[Ss]tep|[Ii]ter|ration|[Ee]poch|[Ll]oss)["']?[ =:#\[]+\d|it/s|s/it|"POST |code batch"#;
        regex::bytes::Regex::new(words).expect("a valid expression")
    });
    WORDS.find(text).map(|found| found.start())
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
        r"(?i)^[\W\d]*(?:all )?(?:done|finished|completed?|success|pass|passed)\b|not called before program exit|Destroy COMPLETE|\b(?:job|run|script|experiment|benchmark|evaluation|inference|test)s? (?:is |has )?(?:done|finished|completed?)\b|(?:finished|completed) successfully"
    );
    if looks_like_error(text) {
        Some(Sign::Error)
    } else if text.starts_with("wandb: ") {
        // It repeats the last step and its metrics as the program exits, also after a crash.
        None
    } else if let Some(count) = capture(regex!(r"(\d+)/\d+ \[\d"), text) {
        // A bar that is through within a second is not that of a training loop.
        (!preparation.is_match(text) && !text.contains(" [00:00<")).then_some(Sign::Bar(count))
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
        r"\b(?:ERROR|FATAL|CRITICAL|FAILED)\b|^[EF]\d{4} |(?:[Ee]rror|Exception)(?:: +[^\d\s]|:$)|(?i:\b(?:fatal|aborted|aborting|core dumped|segmentation fault|bus error|out of memory|command not found|no such file or directory|permission denied|no space left|quota exceeded|failed (?:with|to)|(?:job|run|training|process) failed|timed out|killed|giving up|terminate called|assertion .* failed|exit(?:ed with)? (?:code|status):? *-?[1-9]\d*|closed by remote host)\b)|' failed$|\(failed \d|^Terminated$|\]\+? +Exit \d|\] Error \d|\b(?:OUT_OF_ME|NODE_FAIL|CANCELLED|TIMEOUT  )"
    );
    let diverged = regex!(r#"(?i)(?:^|[ '"])loss['"]? *[=: ] *nan\b"#);
    (error.is_match(text) && !is_below_error(text)) || diverged.is_match(text)
}

/// Whether a line has the level of a warning or a lower one.
pub fn is_below_error(text: &str) -> bool {
    regex!(r"(?i:warn)|\b(?:INFO|DEBUG|NOTE)\b|^[WI]\d{3,4} |\[[WI]\d* ").is_match(text)
}
