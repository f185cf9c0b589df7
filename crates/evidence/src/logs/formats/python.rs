//! Python's tracebacks, followed line by line for each writer.

use std::collections::HashMap;

use rankwarden_protocol::{Frame, Rank};

use super::{Format, Parser};
use crate::logs::event::{ErrorKind, LoggedError, Parsed, Severity};
use crate::logs::line::{Line, Writer};
use crate::logs::pattern::{capture, number, regex};
use crate::secrets::truncate;

const MAX_FRAMES: usize = 64;
const MAX_WRITERS: usize = 1 << 16;
/// A traceback that goes on for this many lines without a frame has lost its end.
const MAX_GAP: u64 = 200;
const INSIDE: Option<Parsed> = Some(Parsed::Part { lookahead: 40 });

pub const FORMAT: Format = Format {
    triggers: &[
        "Traceback (most recent",
        "Exception ignored",
        "Exception in thread",
        "above exception",
        "terminated with the following",
    ],
    parser: || Box::<Tracebacks>::default(),
};

/// A task, a rank and a local rank.
type WriterKey = (Option<u32>, Option<Rank>, Option<u32>);

#[derive(Default)]
struct Tracebacks(HashMap<WriterKey, Traceback>);

#[derive(Default)]
struct Traceback {
    /// How many have begun and not ended: ranks with no prefix write into each other's.
    open: u32,
    last_line: u64,
    /// Outermost first.
    frames: Vec<Frame>,
    /// Whether it belongs to a thread or a finaliser, and so ends no process.
    is_ignored: bool,
    is_chained: bool,
    /// The local rank that `multiprocessing.spawn` says it is from.
    local: Option<u32>,
}

impl Parser for Tracebacks {
    fn parse(&mut self, line: &mut Line) -> Option<Parsed> {
        if self.0.len() > MAX_WRITERS {
            self.0.clear();
        }
        let who = if line.is_of_one_rank { &Writer::default() } else { &line.who };
        self.0.entry((who.label, who.rank, who.local)).or_default().parse(line)
    }
}

impl Traceback {
    fn parse(&mut self, line @ &Line { text, .. }: &Line) -> Option<Parsed> {
        if line.number.saturating_sub(self.last_line) > MAX_GAP {
            *self = Self::default();
        }
        let spawned = regex!(r"-- Process (\d{1,3}) terminated with the following");
        let frame = regex!(r#"^[ |]*File "([^"]+)", line (\d+), in (.*)"#);
        if text.contains("Traceback (most recent call last)") {
            self.open = self.open.saturating_add(1);
            self.is_chained |= text.contains("Original Traceback");
            self.frames.clear();
        } else if text.starts_with("Exception ignored") || text.starts_with("Exception in thread") {
            self.is_ignored = true;
        } else if text.contains("above exception") {
            self.is_chained = true;
        } else if let Some(local) = capture(spawned, text) {
            self.local = local.parse().ok();
        } else if self.open == 0 {
            return None;
        } else if let Some(found) = frame.captures(text) {
            if self.frames.len() == MAX_FRAMES {
                self.frames.remove(MAX_FRAMES / 4);
            }
            self.frames.push(Frame {
                file: truncate(&found[1], 300),
                line: number(&found, 2).unwrap_or(0),
                function: truncate(found[3].trim_end(), 100),
                code: None,
            });
        } else if is_exception(text) {
            let next = Self { open: self.open - 1, last_line: self.last_line, ..Self::default() };
            return Some(std::mem::replace(self, next).end(line));
        } else if text.starts_with("  ") {
            if let Some(frame) = self.frames.last_mut() {
                frame.code.get_or_insert_with(|| truncate(text.trim(), 200));
            }
            return INSIDE;
        } else {
            return None;
        }
        self.last_line = line.number;
        INSIDE
    }

    /// `line` is the exception.
    fn end(self, line: &Line) -> Parsed {
        let severity = if self.is_ignored || line.text.starts_with("KeyboardInterrupt") {
            Severity::Mention
        } else if line.is_from_hook || line.quoted_rank.is_some() {
            Severity::Fatal
        } else {
            Severity::Raised
        };
        let launcher = regex!(
            r"torch/distributed/(?:run\.py|launch\.py|launcher/|elastic/(?:agent|rendezvous)/)|/bin/torchrun$"
        );
        let error = LoggedError {
            severity,
            kind: ErrorKind::Exception,
            by_launcher: self.frames.iter().any(|frame| launcher.is_match(&frame.file)),
            chained: self.is_chained,
            frames: self.frames.into_iter().rev().collect(),
            ..LoggedError::default()
        };
        let (rank, local) = (line.who.rank.or(line.quoted_rank), self.local.or(line.who.local));
        Parsed::Error(Writer { rank, local, ..line.who.clone() }, error)
    }
}

/// The last line of a traceback: `ValueError: ...`, or an unindented class of any name.
fn is_exception(text: &str) -> bool {
    regex!(
        r"^(?: {0,2}(?:\w+\.)*\w*(?:Error|Exception|Interrupt|Exit|StopIteration)|(?:\w+\.)+[A-Z]\w+|(?:[A-Z][a-z]+){2,}|socket\.\w+)(?:: |:?\s*$)"
    )
    .is_match(text)
}

/// Whether a line reads as an exception even without a traceback, as `KeyError: 0` does. NCCL's error
/// codes only continue an exception.
pub fn names_error(text: &str) -> bool {
    let text = text.trim();
    regex!(r"^[\w.]*(?:Error|Exception)(?::|$)").is_match(text) && !text.starts_with("nccl")
}
