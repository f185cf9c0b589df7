//! NCCL's start-up lines, and its errors that continue on later lines.

use std::collections::HashMap;

use super::Format;
use crate::logs::event::{Event, EventKind, MAX_TEXT, Parsed, Severity};
use crate::logs::line::Line;
use crate::logs::pattern::{capture, number, regex};
use crate::logs::rule::RuleTable;
use crate::secrets::truncate;

/// An error continues within this many lines.
const MAX_DISTANCE: u64 = 12;
const MAX_SHARP_ERRORS: usize = 64;
const SHARP_ERROR: &str = "Failed to bind NVLink SHARP";

pub const FORMAT: Format = Format {
    triggers: &[" - Init ", "Bootstrap : Using", "Bootstrap: Using"],
    parser: || Box::new(parse),
};

fn parse(&Line { text, ref who, .. }: &Line) -> Option<Parsed> {
    who.pid?;
    if let Some(address) = capture(regex!(r"Bootstrap ?: Using [^ :]+:([\w.:]+)"), text) {
        return Some(Parsed::Statement(who.clone(), EventKind::Address(address.into())));
    }
    let found = regex!(r"comm 0x\w+ rank (\d{1,6}) nranks (\d{1,6}) .* - Init ").captures(text)?;
    let id = capture(regex!(r" busId (\w+)"), text).and_then(|id| u64::from_str_radix(id, 16).ok());
    let bus =
        id.map(|id| format!("{:04x}:{:02x}:{:02x}", id >> 20, id >> 12 & 0xff, id >> 4 & 0xff));
    let mut who = who.clone();
    who.member = number(&found, 1);
    Some(Parsed::Statement(who, EventKind::Comm { size: number(&found, 2)?, bus }))
}

/// Errors whose meaning a later line may change, by their index among the events.
#[derive(Default)]
pub struct OpenErrors {
    /// Each task's latest NCCL exception, and whether the previous line was `Last error:`.
    exceptions: HashMap<Option<u32>, (usize, bool)>,
    /// Errors about NVLink SHARP. Their meaning depends on a CUDA error that may be on a later line.
    sharp: Vec<usize>,
}

impl OpenErrors {
    /// Notes the error that `line` has become.
    pub fn note(&mut self, index: usize, event: &Event, line: &Line) {
        self.note_sharp(index, event);
        if event.error().is_some_and(|it| it.severity >= Severity::Raised)
            && line.text.contains("NCCL error")
        {
            self.exceptions.insert(event.who.label, (index, false));
        }
    }

    /// Adds `line` to the error that it continues. Returns whether there was one.
    pub fn extend(&mut self, line: &Line, events: &mut [Event], rules: &RuleTable) -> bool {
        self.add_cuda_error(line, events, rules) || self.add_last_error(line, events, rules)
    }

    fn note_sharp(&mut self, index: usize, event: &Event) {
        if lacks_cuda_error(event) {
            self.sharp.drain(..self.sharp.len().saturating_sub(MAX_SHARP_ERRORS - 1));
            self.sharp.push(index);
        }
    }

    /// NCCL's exceptions are vague, and the line after `Last error:` says what happened.
    fn add_last_error(&mut self, line: &Line, events: &mut [Event], rules: &RuleTable) -> bool {
        let Some((index, is_next)) = self.exceptions.get_mut(&line.who.label) else { return false };
        let (index, text) = (*index, line.text.trim());
        let event = &mut events[index];
        if !may_continue(event, line) || line.who.pid.is_some() {
            return false;
        }
        if !std::mem::replace(is_next, text == "Last error:") && !text.starts_with(SHARP_ERROR) {
            return *is_next || regex!(r"^nccl\w+: ").is_match(text);
        }
        if let EventKind::Error(error) = &mut event.kind
            && let Some(rule) = rules.find(&format!("NCCL WARN {text}"))
        {
            error.rule = Some(rule.clone());
            event.text = truncate(&format!("NCCL error: {text}"), MAX_TEXT);
            self.note_sharp(index, event);
        }
        true
    }

    fn add_cuda_error(&mut self, line: &Line, events: &mut [Event], rules: &RuleTable) -> bool {
        if self.sharp.is_empty()
            || line.text.contains(SHARP_ERROR)
            || !regex!(r"^[\w\s():]*CUDA error \d").is_match(line.text)
        {
            return false;
        }
        let is_start =
            |at: &usize| may_continue(&events[*at], line) && lacks_cuda_error(&events[*at]);
        let Some(found) = self.sharp.iter().rposition(is_start) else { return false };
        let event = &mut events[self.sharp.remove(found)];
        let text = format!("{} {}", event.text, line.text.trim());
        if let EventKind::Error(error) = &mut event.kind {
            error.rule = rules.find(&text).cloned();
        }
        event.text = truncate(&text, MAX_TEXT);
        true
    }
}

fn may_continue(event: &Event, line: &Line) -> bool {
    line.number.saturating_sub(event.line) <= MAX_DISTANCE
        && line.who.label == event.who.label
        && (line.who.rank.is_none() || line.who.rank == event.who.rank)
}

fn lacks_cuda_error(event: &Event) -> bool {
    event.text.contains(SHARP_ERROR) && !regex!(r"CUDA error \d").is_match(&event.text)
}
