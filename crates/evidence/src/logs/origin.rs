//! The lines of one pod or host in one file: runs the formats and rules over them, and finds where
//! attempts begin.

use std::collections::{HashMap, HashSet, VecDeque};
use std::mem::{Discriminant, discriminant};
use std::sync::Arc;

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
use super::rule::{Meaning, Rule};
use super::rules::Rules;
use super::runs::{self, Opening};
use super::settle::settle;
use crate::secrets::{MARGIN, truncate};

/// Of each writer's errors of one kind, only the first and the latest few are kept.
const MAX_ALIKE: usize = 8;
const MAX_ATTEMPTS: usize = 16;
/// The most lines that are read after an error, to see whether the job goes on.
const AFTER_ERROR: u32 = 60;
/// The same after a warning, or a line that only mentions an error.
const AFTER_WARNING: u32 = 8;
/// An exception's message goes on for at most this many lines.
const MAX_MESSAGE_LINES: u64 = 100;

pub struct OriginScanner<'a> {
    rules: &'a Rules,
    prefixes: Prefixes,
    opening: Opening,
    earlier: VecDeque<Segment>,
    segment: Segment,
    state: AttemptState,
}

/// What a line has led to.
pub struct Outcome {
    /// How many of the next lines to read, with or without a trigger.
    pub lookahead: u32,
    /// Whether it told anything that was not known.
    pub is_new: bool,
    /// Whether a sign of work would tell anything: none has been seen yet, or none since an error.
    pub wants_work: bool,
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
    /// The latest exception whose message goes on in later lines.
    open_message: Option<usize>,
    /// The latest error, and how many more lines to read to see whether the job outlives it.
    watched: (Option<Mark>, u32),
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
        let mut segments = Vec::from(self.earlier);
        if let [.., failed, last] = &segments[..]
            && last.only_starts()
            && failed.events.iter().any(Event::is_fatal)
        {
            segments.pop();
        }
        runs::count_followers(&mut segments);
        segments
    }

    pub fn take(&mut self, mut line: Line, is_full: bool) -> Outcome {
        self.prefixes.strip(&mut line);
        let (lookahead, is_new) = if is_full { (0, false) } else { self.read(&mut line) };
        self.segment.activity.note_line(&line);
        self.segment.first = self.segment.first.or(line.at);
        self.segment.last = line.at.or(self.segment.last);

        let (mark, lines) = &mut self.state.watched;
        let is_pending = mark.is_some_and(|it| !it.is_outlived(self.segment.activity.mark));
        *lines = if is_pending { lines.saturating_sub(1) } else { 0 };
        let lookahead = lookahead.max(u32::from(*lines > 0)).max(self.state.reports.lookahead());
        Outcome {
            lookahead,
            is_new,
            wants_work: is_pending || self.segment.activity.work.is_none(),
        }
    }

    /// Returns how many more lines the formats need, and whether the line told anything new.
    fn read(&mut self, line: &mut Line) -> (u32, bool) {
        let before = self.segment.events.len();
        self.state.reports.extend(line);
        let (mut statement, mut error) = (None, None);
        for parser in &mut self.state.parsers {
            match parser.parse(line) {
                None => {}
                Some(Parsed::Statement(who, kind)) => statement = statement.or(Some((who, kind))),
                Some(Parsed::Part { .. }) if statement.is_some() => break,
                Some(Parsed::Part { lookahead }) => return (lookahead, true),
                Some(Parsed::Error(who, found)) => {
                    error = Some((who, found));
                    break;
                }
            }
        }
        let rule = self.rules.job.find(line.text).cloned();
        if error.is_none() && !line.text.contains(" NCCL ") {
            self.explain_open_message(line, &rule);
        }
        let is_plain = (error.is_none() && statement.is_none() && rule.is_none())
            && !line.is_of_one_rank
            && !self.state.reports.is_about(line, &self.rules.reports);
        if is_plain && self.opening.comes_again(line.raw, self.may_start_again(line.who.label)) {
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
        (lookahead, is_new)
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
        if is_exception && line.text.trim_end().ends_with(':') {
            self.state.open_message = Some(at);
        }
        self.state.open_errors.note(at, &events[at], line);
        let lines = if severity < Severity::Raised { AFTER_WARNING } else { AFTER_ERROR };
        self.state.watched = (Some(mark), lines.max(self.state.watched.1));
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
            let has_died = self.state.has_failed || self.has_uncaught_error();
            let activity = &self.segment.activity;
            let has_run = matches!(event.kind, Restart) && activity.work.is_some();
            if self.state.ended.contains(&event.who.label) || (is_again && (has_died || has_run)) {
                self.begin_attempt();
            }
        }
        if key.is_none_or(|key| self.state.known.insert(key)) {
            self.note_ending(&event);
            self.segment.events.push(Event { text: truncate(&event.text, MAX_TEXT), ..event });
        }
    }

    /// Whether the file's first lines would show a new run. A launcher announces its own, and under one a
    /// slow rank may only be starting when another has died.
    fn may_start_again(&self, task: Option<u32>) -> bool {
        let launcher = (Writer::default(), discriminant(&EventKind::Restart));
        let has_died =
            self.state.ended.contains(&task) || (task.is_none() && self.has_uncaught_error());
        has_died && !self.state.known.contains(&launcher)
    }

    fn has_uncaught_error(&self) -> bool {
        self.state.uncaught.is_some_and(|mark| !mark.is_outlived(self.segment.activity.mark))
    }

    /// Gives `rule` to an exception whose message ends with a colon, and goes on in this line.
    fn explain_open_message(&mut self, line: &Line, rule: &Option<Arc<Rule>>) {
        let Some(event) = self.state.open_message.and_then(|at| self.segment.events.get_mut(at))
        else {
            return;
        };
        let is_same_writer = event.who.label == line.who.label
            && line.who.rank.is_none_or(|it| Some(it) == event.who.rank);
        let is_near = line.number.saturating_sub(event.line) <= MAX_MESSAGE_LINES;
        let tells_more = rule
            .as_ref()
            .is_some_and(|it| it.means.cause().is_some() || it.means.symptom().is_some());
        if let EventKind::Error(error) = &mut event.kind
            && error.rule.is_none()
            && is_same_writer
            && is_near
            && tells_more
        {
            error.rule.clone_from(rule);
            event.text = format!("{} {}", event.text, line.text.trim());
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
            self.state.watched = (Some(event.mark), AFTER_ERROR);
        }
    }

    fn begin_attempt(&mut self) {
        self.end_attempt();
        self.state = AttemptState::new();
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
