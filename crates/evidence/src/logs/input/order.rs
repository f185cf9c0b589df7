//! Whether a log is newest first.

use super::JsonLine;
use crate::logs::clock::{SECOND, Timestamp};
use crate::logs::pattern::regex;
use crate::logs::wording::{Sign, find_work, sign};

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
enum Part {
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

/// Judges by the first lines of a log. Its times, its tracebacks or else its steps must say so, and the
/// stronger signs not deny it.
///
/// A single step back in time is not enough, as a program and its libraries may use different zones.
pub fn is_newest_first<'a>(lines: impl Iterator<Item = &'a str> + Clone) -> bool {
    // torchrun's table is in the order of ranks.
    let times = lines.clone().filter(|line| !line.contains("time      : ")).filter_map(time_of);
    let times = by_values(times, |last, time| time.since(last) / MIN_STEP);
    if times.is_forward(2) {
        return false;
    }
    let shapes = by_shapes(lines.clone());
    let steps = || by_values(lines.filter_map(step_of), |last, step| step.total_cmp(&last) as i64);
    shapes.is_backward(1)
        || (!shapes.is_forward(1)
            && (times.is_backward(2) || (!times.is_forward(1) && steps().is_backward(2))))
}

/// `rise` gives the way from one value to the next, or 0 if they are too close to tell.
fn by_values<T: Copy>(values: impl Iterator<Item = T>, rise: impl Fn(T, T) -> i64) -> Votes {
    let (mut votes, mut last) = (Votes::default(), None);
    for value in values {
        match last.map(|last| rise(last, value)) {
            None => {}
            Some(0) => continue,
            Some(1..) => votes.forward += 1,
            Some(_) => votes.backward += 1,
        }
        last = Some(value);
        if votes.is_forward(ENOUGH_STEPS) {
            break;
        }
    }
    votes
}

fn step_of(line: &str) -> Option<f64> {
    match find_work(line.as_bytes()).and_then(|_| sign(line))? {
        Sign::Step(number) | Sign::Bar(number) => number.parse().ok(),
        _ => None,
    }
}

fn time_of(line: &str) -> Option<Timestamp> {
    if line.starts_with('{') {
        return JsonLine::parse(line)?.at;
    }
    // The name of a pod can push the time far into the line.
    let pod = line.strip_prefix("[pod/").and_then(|rest| rest.split_once(']'));
    Timestamp::opening(pod.map_or(line, |(_, rest)| rest))
}

fn by_shapes<'a>(lines: impl Iterator<Item = &'a str>) -> Votes {
    let (mut votes, mut previous) = (Votes::default(), Part::None);
    let (mut first, mut last) = (None, None);
    for part in lines.map(part) {
        match (previous, part) {
            (Part::Header, Part::Frame) | (Part::TableTime, Part::TableHost) => votes.forward += 1,
            (Part::Frame, Part::Header) | (Part::TableHost, Part::TableTime) => votes.backward += 1,
            _ => {}
        }
        if matches!(part, Part::Header | Part::Frame) {
            (first, last) = (first.or(Some(part)), Some(part));
        }
        previous = part;
    }
    // These hold even if the lines of several ranks are mixed.
    match (first, last) {
        (Some(Part::Header), Some(Part::Frame)) => votes.forward += 1,
        (Some(Part::Frame), Some(Part::Header)) => votes.backward += 1,
        _ => {}
    }
    votes
}

fn part(line: &str) -> Part {
    let parts = regex!(
        r#"Traceback \(most recent call last\):\s*$|File "[^"]*", line \d|time {6}: |host {6}: "#
    );
    match parts.find(line).map(|found| found.as_str().as_bytes()[0]) {
        Some(b'T') => Part::Header,
        Some(b'F') => Part::Frame,
        Some(b't') => Part::TableTime,
        Some(_) => Part::TableHost,
        None => Part::None,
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
            "step 1 loss 2.5\nstep 2 loss 2.4\nstep 3 loss 2.3\nKilled\n".into(),
            [1, 2, 3, 4, 1, 2, 3].map(|it| format!("{it}/4 [01:00<09:00, 2.0s/it]\n")).concat(),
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
