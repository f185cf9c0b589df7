//! The times that log stores give to their records.

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;

/// ISO 8601, in UTC if it has no zone, or a count of seconds or their fractions since 1970.
///
/// A spreadsheet's `1.73683E+12` and `01/02/2025 08:00` are not read: one has lost its digits, and
/// the other is ambiguous.
pub fn parse(text: &str) -> Option<Timestamp> {
    let text = text.trim();
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    if whole.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit()) {
        // Between 2001 and 2286, seconds have ten digits.
        let digits = whole.bytes().chain(fraction.bytes()).chain([b'0'; 9]).take(19);
        let nanoseconds = digits.fold(0, |sum, digit| sum * 10 + i128::from(digit - b'0'));
        let time = Timestamp::from_nanosecond(nanoseconds).ok();
        return time.filter(|_| [10, 13, 16, 19].contains(&whole.len()));
    }
    let text = text.strip_suffix(" UTC").unwrap_or(text);
    let without_zone = || Offset::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok();
    let time = text.parse().ok().or_else(without_zone);
    time.filter(|time| text.contains(':') && time.as_second() >= 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_gives_the_same_time() {
        for text in [
            "1736841600.25",
            "1736841600250",
            "1736841600250.0",
            "1736841600250000",
            "1736841600250000000",
            "2025-01-14T08:00:00.25Z",
            "2025-01-14T10:00:00.250+02:00",
            " 2025-01-14 08:00:00.250",
            "2025-01-14 08:00:00.25 UTC",
        ] {
            assert_eq!(parse(text).unwrap().to_string(), "2025-01-14T08:00:00.25Z", "{text}");
        }
        for text in ["", "12", "1.73684E+12", "01/02/2025 08:00", "2025-01-14"] {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
