//! Groups ranks whose stacks are the same.

use std::collections::HashMap;

use rankwarden_protocol::{Frame, Rank, RankEvidence};

use crate::Answer;
use crate::facts::{self, Blame};
use crate::text::{self, Excerpt};

const MAX_STACKS: usize = 12;
const MAX_FRAMES: usize = 40;

pub struct Stack {
    pub ranks: String,
    pub blame: Blame,
    /// What the stack is of.
    pub origin: &'static str,
    pub place: String,
    /// Innermost first, each with whether it is a library's.
    pub frames: Vec<(String, bool)>,
}

/// Culprits' stacks and then the rarest first, and a note on those that are left out.
pub fn grouped(answer: &Answer) -> Excerpt<Stack> {
    let mut alike: HashMap<_, (&[Frame], Vec<Rank>)> = HashMap::new();
    for rank in &answer.case.ranks {
        let Some((origin, frames)) = latest(rank) else { continue };
        let lines: Vec<_> = frames.iter().map(|f| (&f.file, f.line, &f.function)).collect();
        let key = (answer.blame(rank.rank), origin, lines);
        alike.entry(key).or_insert((frames, Vec::new())).1.push(rank.rank);
    }
    let mut alike = Vec::from_iter(alike);
    alike.sort_by_key(|((blame, ..), (_, ranks))| (*blame, ranks.len(), ranks[0]));
    let rest = alike.len().saturating_sub(MAX_STACKS);
    // The most common stack is kept, for comparison.
    alike.drain(alike.len().saturating_sub(rest + 1)..alike.len().saturating_sub(1));

    let stacks = alike.into_iter().map(|((blame, origin, _), (frames, ranks))| {
        let shown = frames.iter().take(MAX_FRAMES).map(|f| (facts::frame(f), f.is_library()));
        let cut = text::more(frames.len().saturating_sub(MAX_FRAMES), "frame");
        Stack {
            ranks: text::ranks(&ranks),
            blame,
            origin,
            place: facts::place(frames).unwrap_or_default(),
            frames: shown.chain(cut.map(|cut| (cut, true))).collect(),
        }
    });
    (stacks.collect(), text::more(rest, "stack"))
}

fn latest(rank: &RankEvidence) -> Option<(&'static str, &[Frame])> {
    let stacks = [
        ("raised at", rank.failure.as_ref().map(|failure| failure.frames.as_slice())),
        ("last seen at", rank.stack.as_deref()),
        ("last collective at", Some(rank.last_call.as_slice())),
    ];
    stacks
        .into_iter()
        .find_map(|(origin, frames)| Some((origin, frames.filter(|f| !f.is_empty())?)))
}
