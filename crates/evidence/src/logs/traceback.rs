//! Python's tracebacks, followed line by line for one writer.

use rankwarden_protocol::Frame;

use super::pattern::{capture, number, regex};
use crate::secrets::truncate;

const MAX_FRAMES: usize = 64;
/// A traceback that goes on for this many lines without a frame has lost its end.
const MAX_GAP: u64 = 200;

#[derive(Default)]
pub struct Traceback {
    /// How many have begun and not ended: ranks with no prefix write into each other's.
    open: u32,
    last_line: u64,
    frames: Vec<Frame>,
    preamble: Preamble,
}

/// What was said just before a traceback.
#[derive(Clone, Copy, Default)]
pub struct Preamble {
    /// It belongs to a thread or a finaliser, and ends no process.
    pub is_aside: bool,
    pub is_chained: bool,
    /// The local rank that `multiprocessing.spawn` says it is from.
    pub local: Option<u32>,
}

pub enum Step {
    /// The line is no part of a traceback.
    Outside,
    Inside,
    /// The line is the exception. Its frames come innermost first.
    Raised(Vec<Frame>, Preamble),
}

impl Traceback {
    pub fn take(&mut self, line: u64, text: &str) -> Step {
        if line.saturating_sub(self.last_line) > MAX_GAP {
            *self = Self::default();
        }
        let spawned =
            || capture(regex!(r"-- Process (\d{1,3}) terminated with the following"), text);
        if text.contains("Traceback (most recent call last)") {
            self.open = self.open.saturating_add(1);
            self.preamble.is_chained |= text.contains("Original Traceback");
            self.frames.clear();
        } else if text.starts_with("Exception ignored") || text.starts_with("Exception in thread") {
            self.preamble.is_aside = true;
        } else if text.contains("above exception") {
            self.preamble.is_chained = true;
        } else if let Some(local) = spawned() {
            self.preamble.local = local.parse().ok();
        } else if self.open == 0 {
            return Step::Outside;
        } else if let Some(found) =
            regex!(r#"^[ |]*File "([^"]+)", line (\d+), in (.*)"#).captures(text)
        {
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
            self.open -= 1;
            let frames = self.frames.drain(..).rev().collect();
            return Step::Raised(frames, std::mem::take(&mut self.preamble));
        } else if text.starts_with("  ") {
            if let Some(frame) = self.frames.last_mut() {
                frame.code.get_or_insert_with(|| truncate(text.trim(), 200));
            }
            return Step::Inside;
        } else {
            return Step::Outside;
        }
        self.last_line = line;
        Step::Inside
    }
}

/// `ValueError: ...`, or a class of any name where it stands unindented with its module.
pub fn is_exception(text: &str) -> bool {
    regex!(
        r"^(?: {0,2}(?:\w+\.)*\w*(?:Error|Exception|Interrupt|Exit|StopIteration)|(?:\w+\.)+[A-Z]\w+|(?:[A-Z][a-z]+){2,}|socket\.\w+)(?:: |:?\s*$)"
    )
    .is_match(text)
}

/// Whether the frames are those of torchrun, and of no rank.
pub fn is_launcher(frames: &[Frame]) -> bool {
    let launcher = regex!(
        r"torch/distributed/(?:run\.py|launch\.py|launcher/|elastic/(?:agent|rendezvous)/)|/bin/torchrun$"
    );
    frames.iter().any(|frame| launcher.is_match(&frame.file))
}
