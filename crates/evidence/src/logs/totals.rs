//! How far a job has come, where its log counts towards a total, as in `step 19/1000`.

use super::pattern::regex;

#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    steps: Option<Count>,
    epochs: Option<Count>,
    bar: Option<Count>,
}

#[derive(Clone, Copy, Debug)]
struct Count {
    done: u64,
    total: u64,
    /// By how much it last rose.
    stride: u64,
}

impl Totals {
    /// Notes a line's counts. `is_bar` says whether it is the progress bar of some work.
    pub fn note(&mut self, text: &str, is_bar: bool) {
        let counts = regex!(
            r"(?i)(?:step|iter|iteration|epoch)s?[ =:#\[]+\d+ *(?:/|of) *\d+|\d+/\d+ \[\d|early[ -]stop|stopping early|final (?:checkpoint|model)"
        );
        for found in counts.find_iter(text).map(|it| it.as_str()) {
            let mut numbers = found.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse);
            let Some((done, total)) = numbers.next().zip(numbers.next()) else {
                // The program stops short on purpose.
                return *self = Self::default();
            };
            let count = match found.as_bytes()[0] {
                b'e' | b'E' => &mut self.epochs,
                b'0'..=b'9' if is_bar => &mut self.bar,
                b'0'..=b'9' => continue,
                _ => &mut self.steps,
            };
            let stride = match count.filter(|old| old.total == total) {
                Some(old) if old.done < done => done - old.done,
                old => old.map_or(1, |old| old.stride),
            };
            *count = Some(Count { done, total, stride });
        }
    }

    /// Whether more lines of progress were due. A bar counts only without steps: it may be a side task's.
    pub fn is_short(&self) -> bool {
        let mut counts = self.steps.or(self.bar).into_iter().chain(self.epochs);
        counts.any(|it| it.done.saturating_add(it.stride) < it.total)
    }

    /// Whether the last step was taken.
    pub fn is_reached(&self) -> bool {
        self.steps.is_some_and(|it| it.done >= it.total) && !self.is_short()
    }
}
