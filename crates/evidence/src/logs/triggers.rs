//! Finds the lines that a rule or a format could match. This search decides how fast logs are read.

use aho_corasick::automaton::Automaton;
use aho_corasick::dfa::DFA;
use aho_corasick::{Anchored, BuildError, Input};
use memchr::memchr;

/// Each step of the automaton waits for the one before, so a core can run several at once.
const LANES: usize = 4;

#[derive(Debug)]
pub struct Triggers(DFA);

impl Triggers {
    pub fn new<'a>(texts: impl Iterator<Item = &'a str>) -> Result<Self, BuildError> {
        DFA::builder().ascii_case_insensitive(true).prefilter(false).build(texts).map(Self)
    }

    pub fn is_match(&self, text: &str) -> bool {
        self.0.try_find(&Input::new(text)).is_ok_and(|found| found.is_some())
    }

    /// The place of each trigger's last byte in `text`, in order.
    pub fn find_all(&self, text: &[u8]) -> Vec<usize> {
        let Ok(start) = self.0.start_state(Anchored::No) else { return Vec::new() };
        let line_start =
            |at: usize| memchr(b'\n', &text[at..]).map_or(text.len(), |it| at + it + 1);
        let mut bounds = [0; LANES + 1];
        (1..=LANES).for_each(|lane| bounds[lane] = line_start(text.len() * lane / LANES));
        let lanes: [_; LANES] = std::array::from_fn(|lane| &text[bounds[lane]..bounds[lane + 1]]);
        let shortest = lanes.iter().map(|lane| lane.len()).min().unwrap_or(0);

        let (mut states, mut found) = ([start; LANES], Vec::new());
        let next = |state, byte| self.0.next_state(Anchored::No, state, byte);
        let [a, b, c, d] = lanes;
        for (at, (((a, b), c), d)) in a.iter().zip(b).zip(c).zip(d).enumerate() {
            states = [
                next(states[0], *a),
                next(states[1], *b),
                next(states[2], *c),
                next(states[3], *d),
            ];
            if states.iter().any(|state| self.0.is_special(*state)) {
                let hits =
                    states.into_iter().zip(bounds).filter(|(state, _)| self.0.is_match(*state));
                found.extend(hits.map(|(_, start)| start + at));
            }
        }
        for (lane, mut state) in states.into_iter().enumerate() {
            for (at, byte) in lanes[lane].iter().enumerate().skip(shortest) {
                state = next(state, *byte);
                if self.0.is_match(state) {
                    found.push(bounds[lane] + at);
                }
            }
        }
        found.sort_unstable();
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_trigger_is_found_wherever_the_lanes_meet() {
        let triggers = Triggers::new(["error", "hang"].into_iter()).unwrap();
        for padding in 0..40 {
            let text = format!("ERROR\n{}hang\nx\n\nan error, a hang", "x".repeat(padding));
            let ends = [4, 9 + padding, 21 + padding, 29 + padding];
            assert_eq!(triggers.find_all(text.as_bytes()), ends);
        }
        assert!(triggers.find_all(b"").is_empty());
    }
}
