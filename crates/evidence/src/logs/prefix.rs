//! Learns the prefixes that loggers put on each line of a traceback, and strips them.
//!
//! Whatever precedes a traceback's first line, or one of its frames, is a prefix. Later lines have the
//! same prefix if they differ from it only in their numbers.

use std::collections::VecDeque;

use super::formats::python::{HEADER, is_exception};
use super::line::Line;
use super::pattern::{capture, regex};

const MAX_SHAPES: usize = 32;
const MAX_LENGTH: usize = 300;

/// The prefixes seen last, with each number written as `0`.
#[derive(Default)]
pub struct Prefixes(VecDeque<String>);

impl Prefixes {
    /// Moves the longest known prefix from the line's text to its `prefix`.
    pub fn strip(&mut self, line: &mut Line) {
        if let Some(prefix) = before_traceback(line.text) {
            self.learn(regex!(r"\d+").replace_all(prefix, "0").into());
        }
        let length = self.0.iter().filter_map(|shape| matched_length(shape, line.text)).max();
        (line.prefix, line.text) = line.text.split_at(length.unwrap_or(0));
    }

    fn learn(&mut self, shape: String) {
        if !self.0.contains(&shape) {
            self.0.truncate(MAX_SHAPES - 1);
            self.0.push_front(shape);
        }
    }
}

/// Ranks that share a terminal also write into each other's lines, so a part of another traceback is
/// not a prefix.
fn before_traceback(text: &str) -> Option<&str> {
    let prefix = match text.split_once(HEADER) {
        Some((before, _)) => before.trim_end_matches("Original "),
        None if text.contains("File \"") => {
            capture(regex!(r#"^(.*?)  File "[^"]+", line \d+, in "#), text)?
        }
        None => return None,
    };
    let is_traceback = prefix.starts_with("  ") || prefix.contains(HEADER) || is_exception(prefix);
    let has_text = prefix.contains(char::is_alphanumeric);
    (has_text && !is_traceback && prefix.len() <= MAX_LENGTH).then_some(prefix)
}

/// How many bytes at the start of `text` have this shape.
fn matched_length(shape: &str, text: &str) -> Option<usize> {
    let (text, mut at) = (text.as_bytes(), 0);
    for wanted in shape.bytes() {
        at += match wanted {
            b'0' => Some(text[at..].iter().take_while(|it| it.is_ascii_digit()).count()),
            _ if text.get(at) == Some(&wanted) => Some(1),
            // An empty line has lost its trailing space.
            b' ' if at == text.len() && at > 0 => return Some(at),
            _ => None,
        }
        .filter(|length| *length > 0)?;
    }
    Some(at)
}

/// A prefix without its times, which is the same on all lines of one writer.
pub fn writer(prefix: &str) -> String {
    regex!(r"\d+(?:[-:.,/T]\d+)+").replace_all(prefix, "").into()
}
