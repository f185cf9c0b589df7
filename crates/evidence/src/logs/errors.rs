//! Keeps an attempt's errors among its events: a few of each kind, with what later lines add to them.

use std::collections::HashMap;
use std::sync::Arc;

use super::event::{ErrorKind, Event, EventKind, LoggedError, Severity};
use super::formats::nccl::OpenErrors;
use super::formats::python;
use super::line::{Line, Writer};
use super::pattern::regex;
use super::rule::{Meaning, Rule, RuleTable};

/// Of each writer's errors of one kind, only the first and the latest few are kept.
const MAX_ALIKE: usize = 8;
/// An exception's message goes on for at most this many lines.
const MAX_MESSAGE_LINES: u64 = 100;

/// Where the errors are among the events.
#[derive(Default)]
pub struct Errors {
    alike: HashMap<(Writer, Meaning, Severity), Vec<usize>>,
    of_nccl: OpenErrors,
    /// The latest exception whose message ends with a colon, and so goes on in later lines.
    open_message: Option<usize>,
}

impl Errors {
    /// Adds the error that `line` has become to `events`, perhaps in the place of an older one.
    pub fn keep(&mut self, event: Event, line: &Line, events: &mut Vec<Event>) {
        let Some(error) = event.error() else { return };
        let is_open = error.kind == ErrorKind::Exception && event.text.ends_with(':');
        let alike =
            self.alike.entry((event.who.clone(), error.means(), error.severity)).or_default();
        let at = if alike.len() == MAX_ALIKE {
            let is_first_over =
                error.severity < Severity::Fatal && events[alike[0]].mark.is_outlived(event.mark);
            let at = alike.remove(usize::from(!is_first_over));
            events[at] = event;
            at
        } else {
            events.push(event);
            events.len() - 1
        };
        alike.push(at);
        self.open_message = is_open.then_some(at).or(self.open_message);
        self.of_nccl.note(at, &events[at], line);
    }

    /// Adds `line` to the error of NCCL's that it continues. Returns whether there was one.
    pub fn extend_nccl_error(
        &mut self,
        line: &Line,
        events: &mut [Event],
        rules: &RuleTable,
    ) -> bool {
        self.of_nccl.extend(line, events, rules)
    }

    /// Gives the `rule` that fits `line` to the exception whose message goes on in that line.
    pub fn explain_message(&self, line: &Line, rule: &Arc<Rule>, events: &mut [Event]) {
        let Some(event) = self.open_message.and_then(|at| events.get_mut(at)) else { return };
        let EventKind::Error(error @ LoggedError { rule: None, .. }) = &mut event.kind else {
            return;
        };
        let is_same_writer = event.who.label == line.who.label
            && line.who.rank.is_none_or(|it| Some(it) == event.who.rank)
            && !line.text.contains(" NCCL ");
        let is_near = line.number.saturating_sub(event.line) <= MAX_MESSAGE_LINES;
        let tells_more = rule.means.cause().is_some() || rule.means.symptom().is_some();
        if is_same_writer && is_near && tells_more {
            error.rule = Some(rule.clone());
            event.text = format!("{} {}", event.text, line.text.trim());
        }
    }
}

/// The error that a format has found, with the rule that fits its line.
pub fn with_rule(error: LoggedError, rule: Option<Arc<Rule>>) -> LoggedError {
    let is_fatal = rule.as_ref().is_some_and(|it| it.fatal) && !error.is_noise;
    let severity = if is_fatal { Severity::Fatal } else { error.severity };
    LoggedError { rule, severity, ..error }
}

/// The error on a line that no format has recognised as one, given the rule that fits it.
pub fn without_format(
    line @ &Line { text, .. }: &Line,
    rule: Option<Arc<Rule>>,
) -> Option<LoggedError> {
    // In a shared log, an exception with no traceback and no rule is too weak a sign.
    let is_exception = (rule.is_some() || line.is_of_one_rank) && python::names_error(text);
    let severity = match &rule {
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
    let is_logged = !line.prefix.is_empty();
    Some(LoggedError { rule, severity, kind, is_logged, ..LoggedError::default() })
}
