//! How ranks and durations are written.

use std::time::Duration;

use crate::{MAX_RANKS, Rank};

/// Ranges past this many are only counted, so that text stays short at any job size.
const MAX_RANGES: usize = 16;

/// Ranks in ascending order, without repeats.
pub fn sorted_ranks(ranks: impl IntoIterator<Item = Rank>) -> Vec<Rank> {
    let mut ranks = Vec::from_iter(ranks);
    ranks.sort_unstable();
    ranks.dedup();
    ranks
}

/// Writes sorted ranks as ranges: `0-2,5`.
pub fn rank_ranges(ranks: &[Rank]) -> String {
    let mut runs = ranks.chunk_by(|a, b| a.checked_add(1) == Some(*b));
    let shown = runs.by_ref().take(MAX_RANGES).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let text = shown.collect::<Vec<_>>().join(",");
    match runs.map(<[Rank]>::len).sum() {
        0 => text,
        rest => format!("{text} and {rest} more"),
    }
}

/// Reads the ranks that [`rank_ranges`] has spelt out.
pub fn parse_rank_ranges(text: &str) -> Vec<Rank> {
    let runs = text.split([',', ' ']).map_while(|run| {
        let (first, last) = run.split_once('-').unwrap_or((run, run));
        Some(first.parse::<Rank>().ok()?..=last.parse().ok()?)
    });
    runs.flatten().take(MAX_RANKS as usize).collect()
}

/// `rank 2`, or `ranks 0-1,3`.
pub fn name_ranks(ranks: &[Rank]) -> String {
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    format!("{noun} {}", rank_ranges(ranks))
}

/// Such as "slot 2" or "slots 0-1".
pub fn name_slots(slots: &[crate::Slot]) -> String {
    let noun = if slots.len() == 1 { "slot" } else { "slots" };
    format!("{noun} {}", rank_ranges(slots))
}

/// Reads a positive duration such as `500ms`, `90s`, `2m` or `1h30m`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(Duration::ZERO) => Err("the duration must be more than zero".into()),
        Ok(duration) => Ok(duration),
        Err(error) => Err(format!("{error}; write a duration like 500ms, 90s or 2m")),
    }
}

/// Writes a duration to the second, or to the millisecond if it is shorter than one.
pub fn format_duration(duration: Duration) -> String {
    match duration.as_secs() {
        0 => format!("{}ms", duration.as_millis()),
        seconds => humantime::format_duration(Duration::from_secs(seconds)).to_string(),
    }
}

/// Cuts `text` to at most `limit` bytes, and marks the cut.
pub fn truncate(text: &str, limit: usize) -> String {
    if text.len() <= limit {
        return text.to_owned();
    }
    format!("{}...", &text[..text.floor_char_boundary(limit.saturating_sub(3))])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_are_written_as_ranges() {
        assert_eq!(name_ranks(&[2]), "rank 2");
        assert_eq!(name_ranks(&[0, 1, 2, 5, 7, 8]), "ranks 0-2,5,7-8");
        let every_other: Vec<Rank> = (0..16_384).step_by(2).collect();
        assert!(rank_ranges(&every_other).ends_with(",30 and 8176 more"));
        assert_eq!(parse_rank_ranges("0-2,5 and 7 more"), [0, 1, 2, 5]);
    }

    #[test]
    fn a_duration_needs_a_unit_and_a_length() {
        assert_eq!(parse_duration("1h30m"), Ok(Duration::from_secs(5400)));
        assert!(parse_duration("90").unwrap_err().contains("like 500ms"));
        assert!(parse_duration("0s").unwrap_err().contains("more than zero"));
    }

    #[test]
    fn text_is_cut_between_characters() {
        assert_eq!(truncate("ééééé", 8), "éé...");
        assert_eq!(truncate("short", 8), "short");
    }
}
