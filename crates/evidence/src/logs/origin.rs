//! The lines of one pod or host in one file: runs the formats and rules over them, and finds where
//! attempts begin.

use std::collections::{HashMap, HashSet, VecDeque};
use std::mem::{Discriminant, discriminant};

use super::activity::looks_like_error;
use super::event::{
    ErrorKind, Event, EventKind, LoggedError, MAX_TEXT, Mark, Parsed, Segment, Severity,
};
use super::formats::nccl::OpenErrors;
use super::formats::{FORMATS, Parser, python};
use super::line::{Line, Writer};
use super::pattern::regex;
use super::prefix::Prefixes;
use super::report::Reports;
use super::rule::Meaning;
use super::rules::Rules;
use super::runs::{self, Opening};
use super::settle::settle;
use crate::secrets::{MARGIN, truncate};

/// Of each writer's errors of one kind, only the first and the latest few are kept.
const MAX_ALIKE: usize = 8;
const MAX_ATTEMPTS: usize = 16;
/// The most lines that are read after an error, to see whether the job goes on.
const AFTER_ERROR: u32 = 60;
/// The same after a line that only mentions an error, or repeats a warning.
const AFTER_MENTION: u32 = 8;

pub struct OriginScanner<'a> {
    rules: &'a Rules,
    prefixes: Prefixes,
    opening: Opening,
    earlier: VecDeque<Segment>,
    segment: Segment,
    state: AttemptState,
}

/// What a line has led to.
#[derive(Default)]
pub struct Outcome {
    /// How many of the next lines to read, with or without a trigger.
    pub lookahead: u32,
    /// Whether it told anything that was not known.
    pub is_new: bool,
}

/// What is forgotten when a new attempt begins.
#[derive(Default)]
struct AttemptState {
    /// One for each format.
    parsers: Vec<Box<dyn Parser>>,
    reports: Reports,
    /// Events that identify a writer are kept only once.
    known: HashSet<(Writer, Discriminant<EventKind>)>,
    alike: HashMap<(Writer, Meaning, Severity), Vec<usize>>,
    open_errors: OpenErrors,
    /// The latest error, and how many more lines to read to see whether the job outlives it.
    watched: (Mark, u32),
    ended: HashSet<Option<u32>>,
    has_failed: bool,
    /// The latest exception that ended a program.
    uncaught: Option<Mark>,
}

impl<'a> OriginScanner<'a> {
    pub fn new(file: &str, origin: Option<String>, rules: &'a Rules) -> Self {
        let segment = Segment { file: file.into(), origin, ..Segment::default() };
        let (prefixes, opening, earlier) = Default::default();
        Self { rules, prefixes, opening, earlier, segment, state: AttemptState::new() }
    }

    pub fn len(&self) -> usize {
        self.segment.events.len() + self.earlier.iter().map(|it| it.events.len()).sum::<usize>()
    }

    pub fn finish(mut self) -> Vec<Segment> {
        self.end_attempt();
        // A slow node's first line after the job has failed is not another attempt.
        if self.earlier.len() > 1 && self.earlier.back().is_some_and(Segment::only_starts) {
            self.earlier.pop_back();
        }
        let mut segments = Vec::from(self.earlier);
        runs::count_followers(&mut segments);
        segments
    }

    pub fn take(&mut self, mut line: Line, is_full: bool) -> Outcome {
        let mut outcome = Outcome::default();
        if !is_full {
            self.prefixes.strip(&mut line);
            outcome = self.read(&mut line);
        }
        self.segment.activity.note_line(&line);
        self.segment.first = self.segment.first.or(line.at);
        self.segment.last = line.at.or(self.segment.last);

        let (mark, lines) = &mut self.state.watched;
        let has_gone_on = mark.is_outlived(self.segment.activity.mark);
        *lines = if has_gone_on { 0 } else { lines.saturating_sub(1) };
        let is_waiting = u32::from(*lines > 0).max(self.state.reports.lookahead());
        Outcome { lookahead: outcome.lookahead.max(is_waiting), ..outcome }
    }

    fn read(&mut self, line: &mut Line) -> Outcome {
        let before = self.segment.events.len();
        self.state.reports.extend(line);
        let (mut statement, mut error) = (None, None);
        for parser in &mut self.state.parsers {
            match parser.parse(line) {
                None => {}
                Some(Parsed::Statement(who, kind)) => statement = statement.or(Some((who, kind))),
                Some(Parsed::Part { .. }) if statement.is_some() => break,
                Some(Parsed::Part { lookahead }) => return Outcome { lookahead, is_new: true },
                Some(Parsed::Error(who, found)) => {
                    error = Some((who, found));
                    break;
                }
            }
        }
        let rule = self.rules.job.find(line.text).cloned();
        let is_plain = error.is_none() && rule.is_none() && !line.is_of_one_rank;
        if is_plain && self.opening.comes_again(line.raw, self.has_died(line.who.label)) {
            self.begin_attempt();
        }
        self.state.reports.begin(line, &self.rules.reports, self.segment.activity.mark);
        self.state.reports.take_complete().into_iter().for_each(|event| self.push(event));

        let is_statement = statement.is_some();
        if let Some((who, kind)) = statement {
            self.push(self.event(line, who, kind));
        } else if line.who.rank.is_some() {
            let who = Writer { rank: line.who.rank, ..line.task() };
            if !self.state.known.contains(&(who.clone(), discriminant(&EventKind::Output))) {
                self.push(self.event(line, who, EventKind::Output));
            }
        }
        let mut lookahead = 0;
        if let Some((who, error)) = error {
            let is_fatal = rule.as_ref().is_some_and(|it| it.fatal) && !error.is_noise;
            let severity = if is_fatal { Severity::Fatal } else { error.severity };
            self.push_error(line, who, LoggedError { rule, severity, ..error });
        } else if self.state.open_errors.extend(line, &mut self.segment.events, &self.rules.job) {
            lookahead = 4;
        } else if let Some(error) = without_format(line, LoggedError { rule, ..Default::default() })
        {
            self.push_error(line, line.who.clone(), error);
        } else if !is_statement {
            self.segment.activity.note_output(line);
        }
        let is_new = self.segment.events.len() != before || self.state.reports.lookahead() > 0;
        Outcome { lookahead, is_new }
    }

    fn push_error(&mut self, line: &Line, who: Writer, error: LoggedError) {
        let (means, severity, mark) = (error.means(), error.severity, self.segment.activity.mark);
        if means == Meaning::Harmless {
            return;
        }
        let is_exception = error.kind == ErrorKind::Exception && !error.is_noise;
        if is_exception || (error.kind == ErrorKind::Message && looks_like_error(line.text)) {
            self.segment.activity.note_error_line(line);
        }
        let event = self.event(line, who, EventKind::Error(error));
        self.note_ending(&event);
        let alike = self.state.alike.entry((event.who.clone(), means, severity)).or_default();
        let (events, is_repeat) = (&mut self.segment.events, alike.len() == MAX_ALIKE);
        let at = if is_repeat {
            let is_first_over =
                severity < Severity::Fatal && events[alike[0]].mark.is_outlived(mark);
            let at = alike.remove(usize::from(!is_first_over));
            events[at] = event;
            at
        } else {
            events.push(event);
            events.len() - 1
        };
        alike.push(at);
        self.state.open_errors.note(at, &events[at], line);
        let is_weak = severity == Severity::Mention || (is_repeat && severity == Severity::Warning);
        let lines = if is_weak { AFTER_MENTION } else { AFTER_ERROR };
        self.state.watched = (mark, lines.max(self.state.watched.1));
    }

    fn push(&mut self, event: Event) {
        use EventKind::{Address, Output, Restart, WorldSize};
        let is_kept_once = matches!(event.kind, Output | WorldSize { .. } | Address(_) | Restart);
        let key = is_kept_once.then(|| (event.who.clone(), discriminant(&event.kind)));
        if event.is_start() {
            self.state.reports.take_all().into_iter().for_each(|event| self.push(event));
            // A rank or a launcher logs its start once, so a second time after a failure is a restart.
            let is_again = key.as_ref().is_some_and(|it| self.state.known.contains(it))
                && (event.who.rank.is_some() || matches!(event.kind, Restart));
            if self.state.ended.contains(&event.who.label) || (is_again && self.has_died(None)) {
                self.begin_attempt();
            } else if matches!(event.kind, Restart) {
                self.segment.activity.note_start();
            }
        }
        if key.is_none_or(|key| self.state.known.insert(key)) {
            self.note_ending(&event);
            self.segment.events.push(Event { text: truncate(&event.text, MAX_TEXT), ..event });
        }
    }

    /// Whether this task has ended, or else any process. Tasks do not start together.
    fn has_died(&self, task: Option<u32>) -> bool {
        let stands = |mark: Mark| !mark.is_outlived(self.segment.activity.mark);
        match task {
            Some(_) => self.state.ended.contains(&task),
            None => self.state.has_failed || self.state.uncaught.is_some_and(stands),
        }
    }

    fn note_ending(&mut self, event: &Event) {
        self.state.has_failed |= event.is_fatal();
        if event.error().is_some_and(|error| error.is_uncaught) {
            self.state.uncaught = Some(event.mark);
        }
        if event.is_ending() || matches!(event.kind, EventKind::Shutdown) {
            self.state.ended.insert(event.who.label);
        }
        if event.is_ending() || matches!(event.kind, EventKind::Late { .. }) {
            self.state.watched = (event.mark, AFTER_ERROR);
        }
    }

    fn begin_attempt(&mut self) {
        self.end_attempt();
        (self.state, self.opening) = (AttemptState::new(), Opening::default());
    }

    fn end_attempt(&mut self) {
        self.segment.events.extend(self.state.reports.take_all());
        let next = self.segment.next();
        for mut run in runs::split_at_reports(std::mem::replace(&mut self.segment, next)) {
            settle(&mut run);
            if self.earlier.len() == MAX_ATTEMPTS {
                self.earlier.pop_front();
            }
            self.earlier.push_back(run);
        }
    }

    fn event(&self, line: &Line, who: Writer, kind: EventKind) -> Event {
        let lead = regex!(r"^\s*(?:what\(\): +|\[[EWF][^\]]*\.cpp:\d+\] +)?");
        let text = lead.replace(line.text, "");
        // The exact cut needs a search for secrets, so it waits until the event is known to be kept.
        let text = text[..text.floor_char_boundary(MAX_TEXT + MARGIN)].trim_end().into();
        Event { line: line.number, text, at: line.at, who, kind, mark: self.segment.activity.mark }
    }
}

impl AttemptState {
    fn new() -> Self {
        let parsers = FORMATS.iter().map(|format| (format.parser)()).collect();
        Self { parsers, ..Self::default() }
    }
}

/// The error on a line that no format has recognised as one, given the rule that fits it.
fn without_format(line @ &Line { text, .. }: &Line, error: LoggedError) -> Option<LoggedError> {
    // In a shared log, an exception with no traceback and no rule is too weak a sign.
    let is_exception = (error.rule.is_some() || line.is_of_one_rank) && python::names_error(text);
    let severity = match &error.rule {
        None if is_exception => Severity::Mention,
        None => return None,
        Some(rule) if rule.fatal => Severity::Fatal,
        Some(rule) if rule.traps || text.contains("NCCL WARN") => Severity::Warning,
        Some(_) if text.contains("NCCL INFO") => return None,
        Some(rule) if rule.means == Meaning::Interrupted && !python::is_exception(text) => {
            return None;
        }
        Some(_) if regex!(r"^[\w.]+(?:Error|Exception): ").is_match(text) => Severity::Raised,
        Some(_) => Severity::Mention,
    };
    let kind = if is_exception { ErrorKind::Exception } else { ErrorKind::Message };
    Some(LoggedError { severity, kind, is_logged: !line.prefix.is_empty(), ..error })
}
