//! Small helpers for regular expressions.

use std::str::FromStr;

use rankwarden_protocol::Exit;
use regex::Captures;

/// An expression that is compiled on first use.
macro_rules! regex {
    ($pattern:expr) => {{
        static REGEX: std::sync::LazyLock<regex::Regex> = std::sync::LazyLock::new(|| {
            $crate::logs::pattern::compile($pattern).expect("a valid expression")
        });
        &*REGEX
    }};
}
pub(crate) use regex;

/// The most bytes of a compiled expression.
const MAX_SIZE: usize = 1 << 20;

/// Unicode's classes and word boundaries are slow, and no format here needs them.
pub fn compile(pattern: &str) -> Result<regex::Regex, regex::Error> {
    let ascii =
        pattern.replace(r"\b", r"(?-u:\b)").replace(r"\d", "[0-9]").replace(r"\w", "[0-9A-Za-z_]");
    regex::RegexBuilder::new(&ascii).size_limit(MAX_SIZE).build()
}

pub fn number<T: FromStr>(found: &Captures, group: usize) -> Option<T> {
    found.get(group)?.as_str().parse().ok()
}

/// The first group that took part in the first match.
pub fn capture<'a>(regex: &regex::Regex, text: &'a str) -> Option<&'a str> {
    Some(regex.captures(text)?.iter().skip(1).flatten().next()?.as_str())
}

/// That group as a rank or a number of ranks.
pub fn count(regex: &regex::Regex, text: &str) -> Option<u32> {
    capture(regex, text)?.parse().ok().filter(|n| *n < rankwarden_protocol::MAX_RANKS)
}

/// A host's name without its domain, or an IPv4 address as it is.
pub fn short_host(name: &str) -> String {
    let name = name.trim_start_matches("::ffff:").trim_end_matches('.');
    let is_address = name.parse::<std::net::Ipv4Addr>().is_ok();
    name.split('.').next().filter(|_| !is_address).unwrap_or(name).to_owned()
}

/// The longest of `names` that `path` contains as a whole word: `gpu-1` is not in `dmesg-gpu-12.log`.
pub fn longest_named_in<'a>(
    path: &str,
    names: impl Iterator<Item = &'a String>,
) -> Option<&'a String> {
    let is_word = |(at, name): (usize, &str)| {
        !path[..at].ends_with(char::is_alphanumeric)
            && !path[at + name.len()..].starts_with(char::is_alphanumeric)
    };
    let named = names.filter(|name| !name.is_empty() && path.match_indices(*name).any(is_word));
    named.max_by_key(|name| name.len())
}

/// A signal by its short name or by its description.
pub fn signal(name: &str) -> Option<Exit> {
    const NAMES: [(&str, &str, i32); 9] = [
        ("INT", "Interrupt", 2),
        ("ILL", "Illegal instruction", 4),
        ("ABRT", "Aborted", 6),
        ("BUS", "Bus error", 7),
        ("FPE", "Floating point", 8),
        ("KILL", "Killed", 9),
        ("KILL", "Out Of Memory", 9),
        ("SEGV", "Segmentation fault", 11),
        ("TERM", "Terminated", 15),
    ];
    let found = NAMES.iter().find(|(short, long, _)| name == *short || name.starts_with(long));
    found.map(|(.., number)| Exit::Signal(*number))
}
