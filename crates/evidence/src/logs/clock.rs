//! Times in logs.
//!
//! PyTorch and syslog write no year, so a time is an offset into a year, and differences wrap around. A
//! time with no zone is UTC. Every year is read as a leap year, so a span over the end of February can be a
//! day too long. [`Timestamp::since_in_common_year`] corrects that.

use super::pattern::{number, regex};

pub const SECOND: i64 = 1000;
pub const MINUTE: i64 = 60 * SECOND;
pub const HOUR: i64 = 60 * MINUTE;
const DAY: i64 = 24 * HOUR;
const YEAR: i64 = 366 * DAY;
const DAYS_BEFORE: [i64; 12] = [0, 31, 60, 91, 121, 152, 182, 213, 244, 274, 305, 335];
const LEAP_DAY: Timestamp = Timestamp(59 * DAY);
const MONTHS: &str = "JanFebMarAprMayJunJulAugSepOctNovDec";
/// A time that ends later in its line than this is part of the message.
const REACH: usize = 72;

/// Milliseconds into a leap year.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timestamp(i64);

impl Timestamp {
    /// Milliseconds from `other` to this.
    pub fn since(self, other: Self) -> i64 {
        (self.0 - other.0 + YEAR / 2).rem_euclid(YEAR) - YEAR / 2
    }

    /// The same in a year without 29 February.
    pub fn since_in_common_year(self, other: Self) -> i64 {
        let (span, leap_day) = (self.since(other), LEAP_DAY.since(other));
        let is_crossed = (span.min(0) + 1..=span.max(0)).contains(&leap_day);
        if is_crossed { span - span.signum() * DAY } else { span }
    }

    pub fn is_on_leap_day(self) -> bool {
        (0..DAY).contains(&self.since(LEAP_DAY))
    }

    pub fn earlier(self, other: Self) -> Self {
        if other.since(self) < 0 { other } else { self }
    }

    pub fn later(self, other: Self) -> Self {
        if other.since(self) > 0 { other } else { self }
    }

    /// The time `shift` milliseconds after one in nanoseconds since 1970. `None` if the clock was not set,
    /// or counts from boot.
    pub fn of_dump(nanoseconds: u64, shift: i64) -> Option<Self> {
        const YEAR_2020: i64 = 1_577_836_800_000;
        let milliseconds = Some((nanoseconds / 1_000_000) as i64).filter(|it| *it > YEAR_2020)?;
        Self::opening(&jiff::Timestamp::from_millisecond(milliseconds + shift).ok()?.to_string())
    }

    /// The time at the start of a line: ISO 8601 or similar, glog's, syslog's or `dmesg -T`'s.
    pub fn opening(line: &str) -> Option<Self> {
        let head = &line[..line.floor_char_boundary(REACH)];
        let time = regex!(r"[0-9]{2}:[0-9]{2}:[0-9]{2}([.,][0-9]+)?([+-][0-9]{2}:?[0-9]{2})?");
        let time = time.find(head)?;
        let date = regex!(
            r"(?:[0-9]{2}[-/]([0-9]{2})[-/]([0-9]{2})[T _]|[IWEF]([0-9]{1,2})([0-9]{2}) |([A-Z][a-z]{2}) +([0-9]{1,2}) )$"
        )
        .captures(&head[..time.start()])?;
        let named = || Some(MONTHS.find(date.get(5)?.as_str())? / 3 + 1);
        let month: usize = number(&date, 1).or(number(&date, 3)).or_else(named)?;
        let day: i64 = number(&date, 2).or(number(&date, 4)).or(number(&date, 6))?;

        let two = |text: &str, at: usize| text.get(at..at + 2)?.parse::<i64>().ok();
        let (time, zone) =
            time.as_str().split_at(time.as_str().find(['+', '-']).unwrap_or(time.len()));
        let seconds = two(time, 0)? * 3600 + two(time, 3)? * 60 + two(time, 6)?;
        let fraction = time.bytes().skip(9).chain(*b"000").take(3);
        let millis = fraction.fold(0, |sum, digit| sum * 10 + i64::from(digit - b'0'));
        let offset = match zone.len() {
            0 => 0,
            length => (two(zone, 1)? * 60 + two(zone, length - 2)?) * MINUTE,
        };
        let offset = if zone.starts_with('-') { -offset } else { offset };
        let days = DAYS_BEFORE.get(month.checked_sub(1)?)? + day - 1;
        Some(Self(days * DAY + seconds * SECOND + millis - offset))
    }
}

/// Whether two times that lie `apart` could be one moment, written in two time zones.
pub fn is_zone_apart(apart: i64) -> bool {
    const STEP: i64 = 30 * MINUTE;
    let off = (apart + STEP / 2).rem_euclid(STEP) - STEP / 2;
    apart.abs() <= 14 * 60 * MINUTE && off.abs() <= 15 * SECOND
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_format_gives_the_same_time() {
        let base = Timestamp::opening("2025-04-08T14:13:45Z").unwrap();
        for (line, later) in [
            ("2025-04-08 14:13:45,250 INFO", 250),
            ("[E408 14:13:46.033969643 ProcessGroupNCCL.cpp:1]", 1033),
            ("W0408 14:13:45.6 1 api.py", 600),
            ("[Tue Apr  8 14:13:45 2025] NVRM", 0),
            ("Apr 08 14:13:45 gpu-1 kernel:", 0),
            ("2025-04-08T16:13:45,033969+02:00 NVRM", 33),
            ("2025-04-08T07:13:45-0700 gpu-1 kernel:", 0),
            ("time      : 2025-04-08_14:14:45", MINUTE),
        ] {
            assert_eq!(Timestamp::opening(line).map(|it| it.since(base)), Some(later), "{line}");
        }
        assert_eq!(Timestamp::opening("14:13:45 | INFO"), None);
    }

    #[test]
    fn march_can_follow_the_28th_of_february() {
        let [old, new] =
            ["E228 23:59:59", "E301 00:00:01"].map(|it| Timestamp::opening(it).unwrap());
        assert_eq!(new.since_in_common_year(old), 2 * SECOND);
        assert_eq!(old.since_in_common_year(new), -2 * SECOND);
        assert!(!old.is_on_leap_day() && !new.is_on_leap_day());
    }

    #[test]
    fn a_new_year_comes_after_the_old() {
        let [old, new] =
            ["E1231 23:59:59", "E101 00:00:01"].map(|it| Timestamp::opening(it).unwrap());
        assert_eq!(new.since(old), 2 * SECOND);
    }
}
