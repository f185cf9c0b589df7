//! The lines of one pod or host in one file: errors that span lines, and where attempts begin.

use std::collections::{HashMap, HashSet, VecDeque};

use rankwarden_protocol::Rank;

use super::event::{Error, Event, Segment, Weight, What};
use super::line::{Line, Who};
use super::pattern::{capture, regex};
use super::phrases::{self, Summary};
use super::rules::{Meaning, Rules};
use super::sharp;
use super::traceback::{self, Step, Traceback};
use crate::secrets::{MARGIN, truncate};

const MAX_TEXT: usize = 400;
/// Of one kind of error of one writer, only the first and the latest few are kept.
const MAX_ALIKE: usize = 8;
const MAX_UNFINISHED: usize = 64;
const MAX_ATTEMPTS: usize = 16;
const MAX_WRITERS: usize = 1 << 16;
/// Lines read after an error, to see whether training goes on.
const AFTER_ERROR: u32 = 60;
/// Lines within which NCCL's `Last error:` follows its exception.
const SEQUEL: u64 = 12;

type Writer = (Option<u32>, Option<Rank>, Option<u32>);

pub struct Source<'a> {
    rules: &'a Rules,
    earlier: VecDeque<Segment>,
    segment: Segment,
    state: State,
}

/// What is forgotten when a new attempt begins.
#[derive(Default)]
struct State {
    tracebacks: HashMap<Writer, Traceback>,
    summaries: HashMap<Option<u32>, Summary>,
    /// Lines that say who is who are kept once.
    known: HashSet<(Who, u8)>,
    alike: HashMap<(Who, Meaning, u8), Vec<usize>>,
    /// The latest error of each task that NCCL's next lines may explain.
    unexplained: HashMap<Option<u32>, (usize, bool)>,
    /// The latest errors about NVLink SHARP whose CUDA error may yet follow.
    unfinished: Vec<usize>,
    /// Errors that training may yet outlive, with the steps seen before each.
    pending: HashMap<usize, u64>,
    steps: u64,
    step: String,
    ended: HashSet<Option<u32>>,
    has_failed: bool,
}

impl<'a> Source<'a> {
    pub fn new(file: &str, origin: Option<String>, rules: &'a Rules) -> Self {
        let segment = Segment { file: file.into(), origin, ..Segment::default() };
        Self { rules, earlier: VecDeque::new(), segment, state: State::default() }
    }

    pub fn len(&self) -> usize {
        self.segment.events.len() + self.earlier.iter().map(|it| it.events.len()).sum::<usize>()
    }

    pub fn finish(mut self) -> impl Iterator<Item = Segment> {
        self.earlier.push_back(self.segment);
        // Where other ranks start after a failure, the logs of several nodes were joined.
        let (mut followers, mut later) = (0, None::<HashSet<_>>);
        for segment in self.earlier.iter_mut().rev() {
            let starters: HashSet<_> = segment.events.iter().filter_map(Event::starter).collect();
            match &mut later {
                Some(later)
                    if !later.is_empty()
                        && !starters.is_empty()
                        && later.is_disjoint(&starters) =>
                {
                    later.extend(starters)
                }
                _ => followers += usize::from(later.replace(starters).is_some()),
            }
            segment.followers = followers;
            segment.events.iter_mut().for_each(|it| it.text = truncate(&it.text, MAX_TEXT));
        }
        self.earlier.into_iter()
    }

    /// Takes a line, and returns how many of the next ones matter.
    pub fn take(&mut self, number: u64, line: Line, is_full: bool) -> u32 {
        let at = line.at;
        let attention = if is_full { 0 } else { self.read(number, line) };
        self.segment.first = self.segment.first.or(at);
        self.segment.last = at.or(self.segment.last);
        attention
    }

    fn read(&mut self, number: u64, line: Line) -> u32 {
        let event = |who: Who, what| {
            let text =
                regex!(r"^\s*(?:what\(\): +|\[[EWF][^\]]*\.cpp:\d+\] +)?").replace(line.text, "");
            // A cut means a search for secrets, so it waits until the event is known to be kept.
            let text = text[..text.floor_char_boundary(MAX_TEXT + MARGIN)].trim_end().into();
            Event { line: number, text, at: line.at, who, what }
        };
        if self.state.tracebacks.len() + self.state.summaries.len() > MAX_WRITERS {
            (self.state.tracebacks, self.state.summaries) = Default::default();
        }
        let summary = self.state.summaries.entry(line.who.label).or_default();
        if let Some(exit) = summary.take(line.text) {
            if let Some(exit) = exit {
                let (who, at) = (Who { label: line.who.label, ..summary.who.clone() }, summary.at);
                self.push(Event { at: line.at.or(at), ..event(who, What::Exit(exit)) });
            }
            return 20;
        }
        // Under `@record` the table repeats each rank's traceback, indented.
        let recorded = summary.who.rank.filter(|_| line.text.starts_with("  "));

        let writer = (line.who.label, line.who.rank, line.who.local);
        match self.state.tracebacks.entry(writer).or_default().take(number, line.text) {
            Step::Outside => {}
            Step::Inside => return 40,
            Step::Raised(frames, preamble) => {
                let weight = match line.is_from_hook || recorded.is_some() {
                    _ if preamble.is_aside || line.text.starts_with("KeyboardInterrupt") => {
                        Weight::Mention
                    }
                    true => Weight::Fatal,
                    false => Weight::Raised,
                };
                let mut error = Error::new(self.rules.job.find(line.text).cloned(), weight);
                (error.by_launcher, error.chained) =
                    (traceback::is_launcher(&frames), preamble.is_chained);
                error.frames = frames;
                let (rank, local) = (line.who.rank.or(recorded), preamble.local.or(line.who.local));
                self.push_error(
                    event(Who { rank, local, ..line.who.clone() }, What::Error(error)),
                    line.text,
                );
                return AFTER_ERROR;
            }
        }

        let mut who = line.who.clone();
        let what = phrases::recognise(line.text, &mut who);
        let is_phrase = what.is_some();
        match what {
            Some(what) => self.push(event(who, what)),
            None if who.rank.is_some() => {
                let who = Who { label: who.label, rank: who.rank, ..Who::default() };
                if !self.state.known.contains(&(who.clone(), 0)) {
                    self.push(event(who, What::Spoke));
                }
            }
            None => {}
        }
        if self.finish_error(number, &line) || self.explain(number, &line) {
            return 4;
        }
        let rule = self.rules.job.find(line.text);
        let weight = match rule {
            _ if is_abort(line.text) || phrases::is_nccl2_failure(line.text) => Weight::Fatal,
            None if is_phrase => return 0,
            None => {
                self.note_progress(line.text);
                return 0;
            }
            Some(rule) if rule.fatal => Weight::Fatal,
            Some(rule) if rule.traps || line.text.contains("NCCL WARN") => Weight::Warning,
            Some(_) if line.text.contains("NCCL INFO") => return 0,
            Some(_) if regex!(r"^[\w.]+(?:Error|Exception): ").is_match(line.text) => {
                Weight::Raised
            }
            Some(_) => Weight::Mention,
        };
        self.push_error(
            event(line.who.clone(), What::Error(Error::new(rule.cloned(), weight))),
            line.text,
        );
        if weight == Weight::Mention { 8 } else { AFTER_ERROR }
    }

    /// NCCL's exceptions are vague, and the line after `Last error:` says what happened.
    fn explain(&mut self, number: u64, line: &Line) -> bool {
        let Some((at, is_next)) = self.state.unexplained.get_mut(&line.who.label) else {
            return false;
        };
        let event = &mut self.segment.events[*at];
        let is_same = line.who.rank.is_none() || line.who.rank == event.who.rank;
        if number.saturating_sub(event.line) > SEQUEL || !is_same || line.who.pid.is_some() {
            return false;
        }
        let text = line.text.trim();
        if !std::mem::replace(is_next, text == "Last error:") && !text.starts_with(sharp::MESSAGE) {
            return *is_next || regex!(r"^nccl\w+: ").is_match(text);
        }
        if let What::Error(error) = &mut event.what
            && let Some(rule) = self.rules.job.find(&format!("NCCL WARN {text}"))
        {
            error.rule = Some(rule.clone());
            event.text = truncate(&format!("NCCL error: {text}"), MAX_TEXT);
            let at = *at;
            self.note_unfinished(at);
        }
        true
    }

    fn note_unfinished(&mut self, at: usize) {
        let unfinished = &mut self.state.unfinished;
        if sharp::lacks_code(&self.segment.events[at].text) {
            unfinished.drain(..unfinished.len().saturating_sub(MAX_UNFINISHED - 1));
            unfinished.push(at);
        }
    }

    /// Joins a line that gives a CUDA error to the message about NVLink SHARP that it belongs to.
    fn finish_error(&mut self, number: u64, line: &Line) -> bool {
        if self.state.unfinished.is_empty() || !sharp::is_code(line.text) {
            return false;
        }
        let is_its_start = |at: &usize| {
            let event = &self.segment.events[*at];
            number.saturating_sub(event.line) <= SEQUEL
                && line.who.label == event.who.label
                && (line.who.rank.is_none() || line.who.rank == event.who.rank)
                && sharp::lacks_code(&event.text)
        };
        let Some(found) = self.state.unfinished.iter().rposition(is_its_start) else {
            return false;
        };
        let event = &mut self.segment.events[self.state.unfinished.remove(found)];
        let text = format!("{} {}", event.text, line.text.trim());
        if let What::Error(error) = &mut event.what {
            error.rule = self.rules.job.find(&text).cloned();
        }
        event.text = truncate(&text, MAX_TEXT);
        true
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
            if let What::Error(error) = &mut self.segment.events[*at].what {
                error.outlived = outlived && error.weight != Weight::Fatal;
            }
            !outlived
        });
    }

    fn push_error(&mut self, event: Event, text: &str) {
        let Some(error) = event.error().filter(|it| it.means() != Meaning::Harmless) else {
            return;
        };
        let (label, weight) = (event.who.label, error.weight);
        self.note_ending(&event);
        let alike =
            self.state.alike.entry((event.who.clone(), error.means(), weight as u8)).or_default();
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
        self.note_unfinished(at);
        if weight < Weight::Fatal {
            self.state.pending.insert(at, self.state.steps);
        }
        if weight >= Weight::Raised && text.contains("NCCL error") {
            self.state.unexplained.insert(label, (at, false));
        }
    }

    fn push(&mut self, event: Event) {
        let key = match event.what {
            What::Spoke => Some((event.who.clone(), 0)),
            What::Hello { .. } => Some((event.who.clone(), 1)),
            What::Address(_) => Some((event.who.clone(), 2)),
            _ => None,
        };
        // A rank greets once, so if it does again after a failure, it was started again.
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
        self.state = State::default();
    }
}

/// Whether the process ends with this line, whatever the error.
fn is_abort(text: &str) -> bool {
    regex!(
        r"what\(\): |thread terminated with exception|following async exception|thread '.*' panicked at |Terminating process because"
    )
    .is_match(text)
}
