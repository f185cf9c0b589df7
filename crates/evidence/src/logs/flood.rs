//! Skips a message that a log keeps repeating, such as a warning at every step.

use std::collections::HashMap;

/// After this many repeats in a row that added nothing, a message is skipped.
const MAX_REPEATS: u8 = 8;
/// A message is recognised by this many bytes at its end.
const COMPARED: usize = 96;

/// How often each message has added nothing. It is made anew for each block, so that other writers and
/// later times are still seen.
#[derive(Default)]
pub struct Floods(HashMap<u64, u8>);

impl Floods {
    /// Passes `line` to `read` unless it is part of a flood. `read` says whether it added anything.
    pub fn filter(&mut self, line: &[u8], read: impl FnOnce() -> bool) {
        let repeats =
            self.0.entry(shape(&line[line.len().saturating_sub(COMPARED)..])).or_default();
        if *repeats < MAX_REPEATS {
            *repeats = if read() { 0 } else { *repeats + 1 };
        }
    }
}

/// A hash of a text without its digits.
pub fn shape(text: &[u8]) -> u64 {
    let letters = text.iter().filter(|byte| !byte.is_ascii_digit());
    letters.fold(0, |hash, byte| hash.rotate_left(7).wrapping_add(u64::from(*byte)))
}
