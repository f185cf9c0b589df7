//! DDP's check, as it starts, that all ranks have the same model.
//!
//! This reads the rank and its number of parameters. A rule in `rules.yaml` gives the error its meaning.

use super::Format;
use crate::logs::event::{EventKind, Parsed};
use crate::logs::line::{Line, Writer};
use crate::logs::pattern::{number, regex};

pub const FORMAT: Format =
    Format { triggers: &["DDP expects same model"], parser: || Box::new(parse) };

/// Only the rank's own number is taken: after a timeout, the one that it gives for its peer is garbage.
fn parse(line: &Line) -> Option<Parsed> {
    let found = regex!(r"all ranks, but Rank (\d{1,6}) has (\d+) params").captures(line.text)?;
    let who = Writer { member: number(&found, 1), ..line.who.clone() };
    Some(Parsed::Statement(who, EventKind::Parameters(number(&found, 2)?)))
}
