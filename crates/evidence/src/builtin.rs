//! The live calls with the built-in rules, for callers that do not pass rules yet.

use rankwarden_protocol::{Clue, Failure, Frame, Rank};

use crate::logs::Rules;

/// See [`Rules::exception_failure`].
pub fn failure(text: &str, frames: Vec<Frame>) -> Failure {
    Rules::builtin().exception_failure(text, frames)
}

/// See [`Rules::scan_output`].
pub fn last_error(output: &str) -> Option<Failure> {
    Rules::builtin().scan_output(0, output).failure
}

/// See [`Rules::scan_output`].
pub fn scan_tail(rank: Rank, output: &str) -> Vec<Clue> {
    Rules::builtin().scan_output(rank, output).clues
}

/// See [`Rules::xid_clue`].
pub fn xid_clue(rank: Rank, xid: u32, gpu: &str) -> Clue {
    Rules::builtin().xid_clue(rank, xid, gpu)
}
