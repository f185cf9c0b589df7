//! Text of a bounded length, whatever the job's size and whatever it printed.

use rankwarden_protocol::{Rank, name_ranks};

use crate::plain;

/// Characters of a name: a group, a node, a source.
pub const NAME: usize = 80;
/// Characters of a sentence or a log line.
pub const LINE: usize = 600;
/// Ranges that are spelt out.
const RANGES: usize = 6;

/// The items that are shown, and a note on those that are not.
pub type Excerpt<T> = (Vec<T>, Option<String>);

/// One line of at most `limit` characters, with whatever could steer a display escaped.
pub fn clean(text: &str, limit: usize) -> String {
    let escape = |c: char| match c {
        '\t' => " ".to_owned(),
        '\u{61c}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{2028}' | '\u{2029}' | '\u{feff}' => {
            c.escape_default().to_string()
        }
        _ => plain(c.encode_utf8(&mut [0; 4])),
    };
    let mut line: String = text.chars().take(limit + 1).map(escape).collect();
    if line.chars().count() > limit {
        line = line.chars().take(limit.saturating_sub(3)).collect::<String>() + "...";
    }
    line
}

/// The first `limit` lines of `text`, each cleaned, and a count of the rest.
pub fn lines(text: &str, limit: usize) -> Vec<String> {
    at_most(text.lines(), limit, "line", |line| clean(line, LINE))
}

/// The first `limit` items as text, and a count of the rest.
pub fn at_most<T>(
    items: impl IntoIterator<Item = T>,
    limit: usize,
    noun: &str,
    show: impl FnMut(T) -> String,
) -> Vec<String> {
    let mut items = items.into_iter();
    let mut shown: Vec<_> = items.by_ref().take(limit).map(show).collect();
    shown.extend(more(items.count(), noun));
    shown
}

/// `and 3 more lines`, unless there are none.
pub fn more(rest: usize, noun: &str) -> Option<String> {
    (rest > 0).then(|| format!("and {}", count(rest, &format!("more {noun}"))))
}

/// `1 rank`, or `3 ranks`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Sorted ranks as ranges. Parallel layouts scatter a group evenly over the job, so many ranges
/// are given by their number of ranks, their first few and their last.
pub fn ranks(ranks: &[Rank]) -> String {
    let runs: Vec<_> = ranks.chunk_by(|a, b| a.checked_add(1) == Some(*b)).collect();
    if runs.len() <= RANGES {
        return name_ranks(ranks);
    }
    let range = rankwarden_protocol::rank_ranges;
    let (first, second, last) = (range(runs[0]), range(runs[1]), range(runs[runs.len() - 1]));
    format!("{} ranks ({first},{second},...,{last})", ranks.len())
}

/// A name without its numbers, by which `tp_3` and `tp_12` are alike.
pub fn without_numbers(name: &str) -> String {
    name.chars().take(NAME).filter(|c| !c.is_ascii_digit()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_count_towards_the_limit() {
        assert_eq!(clean("a\u{2028}\u{202e}\tb", 80), r"a\u{2028}\u{202e} b");
        assert_eq!(clean(&"\x1b".repeat(9), 9), r"\u{1b}...");
        assert_eq!(clean("ééé", 3), "ééé");
    }

    #[test]
    fn scattered_ranks_are_counted() {
        assert_eq!(ranks(&[0, 1, 3]), "ranks 0-1,3");
        let column: Vec<Rank> = (3..16_384).step_by(8).collect();
        assert_eq!(ranks(&column), "2048 ranks (3,11,...,16379)");
    }
}
