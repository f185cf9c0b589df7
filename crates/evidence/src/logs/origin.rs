//! The lines of one pod or host in one file: runs the formats and rules over them, and finds where
//! attempts begin.

use std::collections::{HashMap, HashSet, VecDeque};
use std::mem::{Discriminant, discriminant};

use super::event::{ErrorKind, Event, EventKind, LoggedError, MAX_TEXT, Parsed, Segment, Severity};
use super::formats::nccl::OpenErrors;
use super::formats::{FORMATS, Parser, python};
use super::line::{Line, Writer};
use super::pattern::{capture, regex};
use super::rule::{Meaning, RuleTable};
use crate::secrets::{MARGIN, truncate};

/// Of each writer's errors of one kind, only the first and the latest few are kept.
const MAX_ALIKE: usize = 8;
const MAX_ATTEMPTS: usize = 16;
/// Lines read after an error, to see whether training goes on.
const AFTER_ERROR: u32 = 60;

pub struct OriginScanner<'a> {
    rules: &'a RuleTable,
    earlier: VecDeque<Segment>,
    segment: Segment,
    state: AttemptState,
}

/// What is forgotten when a new attempt begins.
#[derive(Default)]
struct AttemptState {
    /// One for each format.
    parsers: Vec<Box<dyn Parser>>,
    /// Events that identify a writer are kept only once.
    known: HashSet<(Writer, Discriminant<EventKind>)>,
    alike: HashMap<(Writer, Meaning, Severity), Vec<usize>>,
    open_errors: OpenErrors,
    /// Errors after which training may yet continue, with the steps seen before each.
    pending: HashMap<usize, u64>,
    steps: u64,
    step: String,
    ended: HashSet<Option<u32>>,
    has_failed: bool,
}

impl<'a> OriginScanner<'a> {
    pub fn new(file: &str, origin: Option<String>, rules: &'a RuleTable) -> Self {
        let segment = Segment { file: file.into(), origin, ..Segment::default() };
        Self { rules, earlier: VecDeque::new(), segment, state: AttemptState::new() }
    }

    pub fn len(&self) -> usize {
        self.segment.events.len() + self.earlier.iter().map(|it| it.events.len()).sum::<usize>()
    }

    pub fn finish(mut self) -> impl Iterator<Item = Segment> {
        self.earlier.push_back(self.segment);
        // If different ranks start after a failure, the file is several nodes' logs, concatenated.
        let (mut followers, mut later) = (0, None::<HashSet<_>>);
        for segment in self.earlier.iter_mut().rev() {
            let starters: HashSet<_> = segment.events.iter().filter_map(Event::starter).collect();
            let is_other_node = |it: &&mut HashSet<_>| !it.is_empty() && it.is_disjoint(&starters);
            match later.as_mut().filter(is_other_node) {
                Some(later) if !starters.is_empty() => later.extend(starters),
                _ => followers += usize::from(later.replace(starters).is_some()),
            }
            segment.followers = followers;
            segment.events.iter_mut().for_each(|it| it.text = truncate(&it.text, MAX_TEXT));
        }
        self.earlier.into_iter()
    }

    /// Takes a line, and returns how many of the next ones to read, with or without a trigger.
    pub fn take(&mut self, line: Line, is_full: bool) -> u32 {
        let at = line.at;
        let lookahead = if is_full { 0 } else { self.read(line) };
        self.segment.first = self.segment.first.or(at);
        self.segment.last = at.or(self.segment.last);
        lookahead
    }

    fn read(&mut self, mut line: Line) -> u32 {
        let (mut statement, mut error) = (None, None);
        for parser in &mut self.state.parsers {
            match parser.parse(&mut line) {
                None => {}
                Some(Parsed::Statement(who, kind)) => statement = statement.or(Some((who, kind))),
                Some(Parsed::Part { .. }) if statement.is_some() => break,
                Some(Parsed::Part { lookahead }) => return lookahead,
                Some(Parsed::Error(who, found)) => {
                    error = Some((who, found));
                    break;
                }
            }
        }
        let is_statement = statement.is_some();
        if let Some((who, kind)) = statement {
            self.push(event(&line, who, kind));
        } else if line.who.rank.is_some() {
            let who = Writer { rank: line.who.rank, ..line.task() };
            if !self.state.known.contains(&(who.clone(), discriminant(&EventKind::Output))) {
                self.push(event(&line, who, EventKind::Output));
            }
        }
        if let Some((who, error)) = error {
            let rule = self.rules.find(line.text).cloned();
            self.push_error(&line, who, LoggedError { rule, ..error });
            AFTER_ERROR
        } else if self.state.open_errors.extend(&line, &mut self.segment.events, self.rules) {
            4
        } else if let Some(error) = self.match_rules(&line) {
            let lookahead = if error.severity == Severity::Mention { 8 } else { AFTER_ERROR };
            self.push_error(&line, line.who.clone(), error);
            lookahead
        } else {
            if !is_statement {
                self.note_progress(line.text);
            }
            0
        }
    }

    /// The error on a line that no format has recognised as one.
    fn match_rules(&self, line @ &Line { text, .. }: &Line) -> Option<LoggedError> {
        let rule = self.rules.find(text).cloned();
        // In a shared log, an exception with no traceback and no rule is too weak a sign.
        let is_exception = (rule.is_some() || line.is_of_one_rank) && python::names_error(text);
        let severity = match &rule {
            None if is_exception => Severity::Mention,
            None => return None,
            Some(rule) if rule.fatal => Severity::Fatal,
            Some(rule) if rule.traps || text.contains("NCCL WARN") => Severity::Warning,
            Some(_) if text.contains("NCCL INFO") => return None,
            Some(_) if regex!(r"^[\w.]+(?:Error|Exception): ").is_match(text) => Severity::Raised,
            Some(_) => Severity::Mention,
        };
        let kind = if is_exception { ErrorKind::Exception } else { ErrorKind::Message };
        Some(LoggedError { rule, severity, kind, ..LoggedError::default() })
    }

    /// Two new steps show that training went on; one may have been in a buffer.
    fn note_progress(&mut self, text: &str) {
        let state = &mut self.state;
        if state.pending.is_empty() {
            return;
        }
        let step =
            regex!(r#"(?i)(?:\b|_)(?:step|iter|iteration)s?["']?[ =:#\[]+(\d+)|(\d+)/\d+ \[\d"#);
        let step = capture(step, text)
            .or_else(|| capture(regex!(r#"(?i)\bepoch["']?[ =:#\[]+([\d.]+)"#), text));
        match step {
            _ if regex!(r"(?i)training (?:finished|complete|done)").is_match(text) => {
                state.steps += 2
            }
            Some(step) if step != state.step => {
                (state.steps, state.step) = (state.steps + 1, step.into())
            }
            _ => return,
        }
        state.pending.retain(|at, before| {
            let outlived = state.steps >= *before + 2;
            if let EventKind::Error(error) = &mut self.segment.events[*at].kind {
                error.outlived = outlived && error.severity != Severity::Fatal;
            }
            !outlived
        });
    }

    fn push_error(&mut self, line: &Line, who: Writer, error: LoggedError) {
        let (means, severity) = (error.means(), error.severity);
        if means == Meaning::Harmless {
            return;
        }
        let event = event(line, who, EventKind::Error(error));
        self.note_ending(&event);
        let alike = self.state.alike.entry((event.who.clone(), means, severity)).or_default();
        let events = &mut self.segment.events;
        let at = if alike.len() < MAX_ALIKE {
            events.push(event);
            events.len() - 1
        } else {
            let at = alike.remove(1);
            events[at] = event;
            at
        };
        alike.push(at);
        self.state.open_errors.note(at, &events[at], line);
        if severity < Severity::Fatal {
            self.state.pending.insert(at, self.state.steps);
        }
    }

    fn push(&mut self, event: Event) {
        use EventKind::{Address, Output, WorldSize};
        let is_kept_once = matches!(event.kind, Output | WorldSize { .. } | Address(_));
        let key = is_kept_once.then(|| (event.who.clone(), discriminant(&event.kind)));
        // A rank logs its start once, so a second time after a failure is a restart.
        let greets_again = event.who.rank.is_some()
            && key.as_ref().is_some_and(|it| self.state.known.contains(it));
        let has_ended = self.state.ended.contains(&event.who.label);
        if event.is_start() && (has_ended || (greets_again && self.state.has_failed)) {
            self.begin_attempt();
        }
        if key.is_none_or(|key| self.state.known.insert(key)) {
            self.note_ending(&event);
            self.segment.events.push(Event { text: truncate(&event.text, MAX_TEXT), ..event });
        }
    }

    fn note_ending(&mut self, event: &Event) {
        self.state.has_failed |= event.is_fatal();
        if event.is_ending() {
            self.state.ended.insert(event.who.label);
        }
    }

    fn begin_attempt(&mut self) {
        let (file, origin) = (self.segment.file.clone(), self.segment.origin.clone());
        let next = Segment { file, origin, ..Segment::default() };
        self.earlier.push_back(std::mem::replace(&mut self.segment, next));
        if self.earlier.len() == MAX_ATTEMPTS {
            self.earlier.pop_front();
        }
        self.state = AttemptState::new();
    }
}

impl AttemptState {
    fn new() -> Self {
        let parsers = FORMATS.iter().map(|format| (format.parser)()).collect();
        Self { parsers, ..Self::default() }
    }
}

fn event(line: &Line, who: Writer, kind: EventKind) -> Event {
    let text = regex!(r"^\s*(?:what\(\): +|\[[EWF][^\]]*\.cpp:\d+\] +)?").replace(line.text, "");
    // The exact cut needs a search for secrets, so it waits until the event is known to be kept.
    let text = text[..text.floor_char_boundary(MAX_TEXT + MARGIN)].trim_end().into();
    Event { line: line.number, text, at: line.at, who, kind }
}
