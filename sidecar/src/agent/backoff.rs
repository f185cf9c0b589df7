//! Waits between tries. They are drawn at random, so that thousands of agents do not come back as one.

use std::time::Duration;

const SHORTEST: Duration = Duration::from_millis(250);
/// A new leader should hear from every agent before it takes any for silent.
const LONGEST: Duration = Duration::from_secs(3);

/// The wait after this many failures in a row.
pub fn after(failures: u32) -> Duration {
    let ceiling = SHORTEST.saturating_mul(1 << failures.min(8)).min(LONGEST);
    ceiling.mul_f64(0.5 + fastrand::f64() / 2.0)
}

#[cfg(test)]
mod tests {
    #[test]
    fn waits_grow_to_a_limit_and_are_spread() {
        fastrand::seed(1);
        let range = |failures| {
            let waits: Vec<_> = (0..1000).map(|_| super::after(failures).as_millis()).collect();
            (waits.iter().min().unwrap() / 100, waits.iter().max().unwrap() / 100)
        };
        assert_eq!([1, 2, u32::MAX].map(range), [(2, 4), (5, 9), (15, 29)]);
    }
}
