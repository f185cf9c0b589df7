//! Wording that several rules share.

use rankwarden_protocol::{Collective, Frame, Rank, Verdict, name_ranks};

/// A verdict cites at most this many ranks or communicators one by one.
pub const MAX_CITED: usize = 4;
const MAX_FRAMES: usize = 12;

/// `Rank 2` or `Ranks 0-1`, to open a sentence.
pub fn subject(ranks: &[Rank]) -> String {
    name_ranks(ranks).replacen('r', "R", 1)
}

/// The singular or the plural, to agree with `ranks`.
pub fn agree<'a>(ranks: &[Rank], one: &'a str, many: &'a str) -> &'a str {
    if ranks.len() == 1 { one } else { many }
}

/// `all-reduce #7`, counted from 1 as people and PyTorch do.
pub fn collective(collective: &Collective) -> String {
    format!("{} #{}", collective.signature.op, collective.seq.saturating_add(1))
}

pub fn stack(verdict: &mut Verdict, rank: Rank, frames: &[Frame]) {
    if !frames.is_empty() {
        let lines: Vec<_> = frames.iter().take(MAX_FRAMES).map(Frame::to_string).collect();
        verdict.cite(format!("stack of rank {rank}"), lines.join("\n"));
    }
}
