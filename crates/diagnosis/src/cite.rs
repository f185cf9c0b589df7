//! Wording that several rules share.

use rankwarden_protocol::{Collective, Frame, Rank, RankEvidence, Verdict, name_ranks};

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

/// `Rank 2 is` or `Ranks 0-1 are`, to open a sentence.
pub fn subject_verb(ranks: &[Rank], one: &str, many: &str) -> String {
    format!("{} {}", subject(ranks), agree(ranks, one, many))
}

/// `all-reduce #7`, counted from 1 as people and PyTorch do.
pub fn collective(collective: &Collective) -> String {
    format!("{} #{}", collective.signature.op, collective.seq.saturating_add(1))
}

/// The start of an error's message. PyTorch's errors are several sentences long.
pub fn first_sentence(message: &str) -> &str {
    let end = message.match_indices(". ").map(|(at, _)| at).find(|at| *at > 60);
    message[..end.unwrap_or(message.len())].trim_end_matches('.')
}

/// The start of an error's message, and where it was raised if `stack` tells.
pub fn error_at(message: &str, stack: &[Frame]) -> String {
    let place = Frame::place(stack).map(|frame| format!(" at {frame}")).unwrap_or_default();
    format!("{}{place}", first_sentence(message))
}

/// Cites where each of the first few `ranks` is now.
pub fn stacks<'a>(verdict: &mut Verdict, ranks: impl IntoIterator<Item = &'a RankEvidence>) {
    for rank in ranks.into_iter().take(MAX_CITED) {
        stack(verdict, rank.rank, rank.stack.as_deref().unwrap_or_default());
    }
}

pub fn stack(verdict: &mut Verdict, rank: Rank, stack: &[Frame]) {
    frames(verdict, format!("stack of rank {rank}"), stack);
}

pub fn frames(verdict: &mut Verdict, source: String, frames: &[Frame]) {
    // The user's own frame is shown even below a deep stack of library frames.
    let own =
        Frame::place(frames).filter(|own| !frames.iter().take(MAX_FRAMES).any(|it| it == *own));
    let shown = frames.iter().take(MAX_FRAMES - usize::from(own.is_some())).chain(own);
    let lines: Vec<_> = shown.map(Frame::to_string).collect();
    if !lines.is_empty() {
        verdict.cite(source, lines.join("\n"));
    }
}
