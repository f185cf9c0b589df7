//! The lines of one pod or host in one file: runs the formats and rules over them, and finds where
//! attempts begin.

use std::collections::{HashSet, VecDeque};
use std::mem::{Discriminant, discriminant};

use super::errors::{self, Errors};
use super::event::{
    ErrorKind, Event, EventKind, LoggedError, MAX_TEXT, Mark, Parsed, Segment, Severity,
};
use super::formats::{FORMATS, Parser};
use super::line::{Line, Writer};
use super::pattern::regex;
use super::prefix::Prefixes;
use super::report::Reports;
use super::rule::Meaning;
use super::rules::Rules;
use super::runs::{self, Opening};
use super::settle::settle;
use super::wording::{is_below_error, looks_like_error};
use crate::secrets::{MARGIN, truncate};

const MAX_ATTEMPTS: usize = 16;
/// The most lines that are read after an error, to see whether the job goes on.
const AFTER_ERROR: u32 = 60;
/// The same after a warning, or a line that only mentions an error.
const AFTER_WARNING: u32 = 8;

pub struct OriginScanner<'a> {
    rules: &'a Rules,
    prefixes: Prefixes,
    opening: Opening,
    earlier: VecDeque<Segment>,
    segment: Segment,
    state: AttemptState,
    /// Whether the text is the output of a running rank.
    is_live: bool,
}

/// What a line has led to.
pub struct Outcome {
    /// How many of the next lines to read, with or without a trigger.
    pub lookahead: u32,
    /// Whether it told anything that was not known.
    pub is_new: bool,
    /// Whether a sign of work would tell anything: none has been seen yet, or none since an error.
    pub wants_work: bool,
    /// Whether the job has just outlived its last error, and no message is left open.
    pub has_recovered: bool,
}

/// What is forgotten when a new attempt begins.
#[derive(Default)]
struct AttemptState {
    /// One for each format.
    parsers: Vec<Box<dyn Parser>>,
    reports: Reports,
    /// Events that identify a writer are kept only once.
    known: HashSet<(Writer, Discriminant<EventKind>)>,
    errors: Errors,
    /// The latest error, and how many more lines to read to see whether the job outlives it.
    watched: (Option<Mark>, u32),
    ended: HashSet<Option<u32>>,
    has_failed: bool,
    /// The latest exception that ended a program.
    uncaught: Option<Mark>,
}

impl<'a> OriginScanner<'a> {
    pub fn new(file: &str, origin: Option<String>, rules: &'a Rules, is_live: bool) -> Self {
        let segment = Segment { file: file.into(), origin, ..Segment::default() };
        let (prefixes, opening, earlier) = Default::default();
        Self { rules, prefixes, opening, earlier, segment, state: AttemptState::new(), is_live }
    }

    pub fn len(&self) -> usize {
        self.segment.events.len() + self.earlier.iter().map(|it| it.events.len()).sum::<usize>()
    }

    pub fn finish(mut self) -> Vec<Segment> {
        self.end_attempt();
        let mut segments = Vec::from(self.earlier);
        // A slow node's first line after the job has failed is not another attempt.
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
        let has_recovered = !is_pending
            && mark.take().is_some()
            && !self.state.parsers.iter().any(|it| it.is_open());
        *lines = if is_pending { lines.saturating_sub(1) } else { 0 };
        let lookahead = lookahead.max(u32::from(*lines > 0)).max(self.state.reports.lookahead());
        Outcome {
            lookahead,
            is_new,
            has_recovered,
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
                Some(Parsed::Part { lookahead }) => {
                    self.segment.activity.note_traceback(line);
                    return (lookahead, true);
                }
                Some(Parsed::Error(who, found)) => {
                    (error, self.segment.activity.open_traceback) = (Some((who, found)), None);
                    break;
                }
            }
        }
        let rule = self.rules.job.find(line.text).cloned();
        if let (None, Some(rule)) = (&error, &rule) {
            self.state.errors.explain_message(line, rule, &mut self.segment.events);
        }
        let reports: Vec<_> = self.rules.reports.find_all(line.raw).collect();
        let is_plain = (error.is_none() && statement.is_none() && rule.is_none())
            && !line.is_of_one_rank
            && reports.is_empty()
            && !self.state.reports.is_open();
        if is_plain && self.opening.comes_again(line.raw, self.may_start_again(line.who.label)) {
            self.begin_attempt();
        }
        self.state.reports.begin(line, &reports, self.segment.activity.mark);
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
            self.push_error(line, who, errors::with_rule(error, rule));
        } else if self.state.errors.extend_nccl_error(
            line,
            &mut self.segment.events,
            &self.rules.job,
        ) {
            lookahead = 4;
        } else if let Some(error) = errors::without_format(line, rule) {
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
        let is_message = error.kind == ErrorKind::Message && !is_below_error(line.text);
        if is_exception || (is_message && (means.cause().is_some() || looks_like_error(line.text)))
        {
            self.segment.activity.note_error_line(line);
        }
        let event = self.event(line, who, EventKind::Error(error));
        self.note_ending(&event);
        self.state.errors.keep(event, line, &mut self.segment.events);
        let lines = if severity < Severity::Raised { AFTER_WARNING } else { AFTER_ERROR };
        self.state.watched = (Some(mark), lines.max(self.state.watched.1));
    }

    fn push(&mut self, event: Event) {
        use EventKind::{Address, Launch, Output, Restart, WorldSize};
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
                // A launcher's own line comes before its ranks start.
                let early = match event.kind {
                    Restart | Launch { .. } => Vec::new(),
                    _ => runs::take_next_run(&mut self.segment.events),
                };
                self.begin_attempt();
                self.segment.events = early;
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
        for mut run in
            runs::split_at_reports(std::mem::replace(&mut self.segment, next), self.is_live)
        {
            settle(&mut run, self.is_live);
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
        let mark = self.segment.activity.mark;
        Event { line: line.number, text, at: line.at, who, kind, mark, advice: None }
    }
}

impl AttemptState {
    fn new() -> Self {
        let parsers = FORMATS.iter().map(|format| (format.parser)()).collect();
        Self { parsers, ..Self::default() }
    }
}
