//! Whether a log is newest first.

use super::exports::time_of_json;
use crate::logs::clock::{SECOND, Timestamp};
use crate::logs::pattern::regex;

/// Smaller steps of time do not count: several writers' lines are never quite in order.
const MIN_STEP: i64 = 2 * SECOND;
/// This many steps forward, with few back, settle it without the remaining lines.
const ENOUGH_STEPS: u32 = 16;

/// Signs of each order.
#[derive(Clone, Copy, Default)]
struct Votes {
    forward: u32,
    backward: u32,
}

/// The lines that show which way up a traceback or torchrun's table stands.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Mark {
    Header,
    Frame,
    TableTime,
    TableHost,
    None,
}

impl Votes {
    fn is_forward(self, least: u32) -> bool {
        self.forward >= least && self.forward > 2 * self.backward
    }

    fn is_backward(self, least: u32) -> bool {
        self.backward >= least && self.backward > 2 * self.forward
    }
}

/// Judges by the first lines of a log. One kind of sign must say so, and the other not deny it.
///
/// A single step back in time is not enough, as a program and its libraries may use different zones.
pub fn is_newest_first<'a>(lines: impl Iterator<Item = &'a str> + Clone) -> bool {
    let times = by_times(lines.clone());
    if times.is_forward(2) {
        return false;
    }
    let shapes = by_shapes(lines);
    shapes.is_backward(1) || (times.is_backward(2) && !shapes.is_forward(1))
}

fn by_times<'a>(lines: impl Iterator<Item = &'a str>) -> Votes {
    let (mut votes, mut last) = (Votes::default(), None::<Timestamp>);
    // torchrun's table is in the order of ranks.
    for time in lines.filter(|line| !line.contains("time      : ")).filter_map(time_of) {
        match last.map(|last| time.since(last)) {
            None => {}
            Some(MIN_STEP..) => votes.forward += 1,
            Some(step) if step <= -MIN_STEP => votes.backward += 1,
            Some(_) => continue,
        }
        last = Some(time);
        if votes.is_forward(ENOUGH_STEPS) {
            break;
        }
    }
    votes
}

fn time_of(line: &str) -> Option<Timestamp> {
    if line.starts_with('{') {
        return Timestamp::opening(&time_of_json(line)?.to_string());
    }
    // The name of a pod can push the time far into the line.
    let pod = line.strip_prefix("[pod/").and_then(|rest| rest.split_once(']'));
    Timestamp::opening(pod.map_or(line, |(_, rest)| rest))
}

fn by_shapes<'a>(lines: impl Iterator<Item = &'a str>) -> Votes {
    let (mut votes, mut previous) = (Votes::default(), Mark::None);
    let (mut first, mut last) = (None, None);
    for mark in lines.map(mark) {
        match (previous, mark) {
            (Mark::Header, Mark::Frame) | (Mark::TableTime, Mark::TableHost) => votes.forward += 1,
            (Mark::Frame, Mark::Header) | (Mark::TableHost, Mark::TableTime) => votes.backward += 1,
            _ => {}
        }
        if matches!(mark, Mark::Header | Mark::Frame) {
            (first, last) = (first.or(Some(mark)), Some(mark));
        }
        previous = mark;
    }
    // These hold even if the lines of several ranks are mixed.
    match (first, last) {
        (Some(Mark::Header), Some(Mark::Frame)) => votes.forward += 1,
        (Some(Mark::Frame), Some(Mark::Header)) => votes.backward += 1,
        _ => {}
    }
    votes
}

fn mark(line: &str) -> Mark {
    let marks = regex!(
        r#"Traceback \(most recent call last\):\s*$|File "[^"]*", line \d|time {6}: |host {6}: "#
    );
    match marks.find(line).map(|found| found.as_str().as_bytes()[0]) {
        Some(b'T') => Mark::Header,
        Some(b'F') => Mark::Frame,
        Some(b't') => Mark::TableTime,
        Some(_) => Mark::TableHost,
        None => Mark::None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dated(seconds: &[u32]) -> String {
        seconds.iter().map(|second| format!("2025-01-14 08:00:{second:02} step\n")).collect()
    }

    #[test]
    fn a_log_is_newest_first_only_when_reversed() {
        let (header, frame) = ("Traceback (most recent call last):", "  File \"a.py\", line 1");
        let table = "  time      : 2025-01-14_08:00:09\n  host      : a\n  rank      : 1\n";
        for text in [
            dated(&[1, 10, 20, 30]),
            dated(&[1, 0, 11, 10, 21, 20, 31, 30]),
            format!("{header}\n{frame}\n    f()\nKeyError: 1\n"),
            format!("{header}\n{header}\n{frame}\n{header}\n{frame}\n{frame}\nKeyError: 1\n"),
            [table, &table.replace(":09", ":05"), &table.replace(":09", ":01")].concat(),
        ] {
            assert!(!is_newest_first(text.lines()), "{text}");
            assert!(is_newest_first(text.lines().rev()), "{text}");
        }
    }

    #[test]
    fn skewed_clocks_and_joined_files_are_not_taken_for_it() {
        for seconds in [&[30, 1][..], &[3, 2, 1], &[30, 1, 35, 6, 40, 11], &[40, 50, 20, 30, 1, 9]]
        {
            assert!(!is_newest_first(dated(seconds).lines()), "{seconds:?}");
        }
    }
}
