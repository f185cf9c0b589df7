//! The values of secret variables, and where they stand in a text.

use rankwarden_protocol::env;

use super::names::Certainty;
use super::{Span, is_cut_before, names};

/// Shorter values turn up inside innocent words,
const SHORTEST: usize = 8;
/// and still shorter ones as words of their own.
const SHORTEST_WORD: usize = 4;
/// What switches a secret on or off.
const SWITCHES: [&str; 7] = ["true", "false", "none", "null", "empty", "auto", "default"];
/// The same for one line of a value that has several.
const SHORTEST_LINE: usize = 16;

/// A key in base64 can begin with a slash, so only what `exists` counts as a path.
pub fn secret_values(variables: &[(String, String)], exists: impl Fn(&str) -> bool) -> Vec<String> {
    let lists = variables.iter().filter(|(name, _)| name == env::SECRETS);
    let listed: Vec<_> = lists.flat_map(|(_, list)| list.split(',')).map(str::trim).collect();
    let is_secret = |(name, value): &&(String, String)| {
        listed.contains(&name.as_str())
            || name.starts_with(env::SECRET_VALUE_PREFIX)
            || (names::is_secret_variable(name) && !(value.contains('/') && exists(value)))
    };
    let secrets = variables.iter().filter(is_secret);
    searched_forms(secrets.map(|(name, value)| (value.trim(), names::certainty(name))))
}

/// The texts to look for, given the secrets and what their names say.
pub fn searched_forms<'a>(
    secrets: impl Iterator<Item = (&'a str, Option<Certainty>)>,
) -> Vec<String> {
    let mut values = Vec::new();
    for (value, certainty) in secrets {
        // Output may put a prefix before each line.
        let lines = value.lines().map(str::trim).filter(|line| line.len() >= SHORTEST_LINE);
        values.extend(
            lines.chain([value]).filter(|it| is_searched(it, certainty)).flat_map(spellings),
        );
    }
    values.sort();
    values.dedup();
    values
}

/// Under a vague name, a short number would hide ports and steps, and a plain word, as in
/// `SPLIT_KEY=train`, a file's name.
fn is_searched(value: &str, certainty: Option<Certainty>) -> bool {
    let is_switch = SWITCHES.iter().any(|it| it.eq_ignore_ascii_case(value));
    let is_plain = value.bytes().all(|it| it.is_ascii_alphabetic());
    let is_telling = match certainty {
        _ if is_switch => false,
        Some(Certainty::Sure) => true,
        _ => !is_plain && value.parse::<f64>().is_err(),
    };
    value.len() >= SHORTEST || (value.len() >= SHORTEST_WORD && is_telling)
}

/// As it is, as Python and JSON quote it, and as it stands in a URL.
fn spellings(value: &str) -> [String; 4] {
    let encode = |byte: u8| match byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    let escaped = value.replace('\\', r"\\");
    let in_json = escaped.replace('"', "\\\"");
    [value.into(), escaped, in_json, value.bytes().map(encode).collect()]
}

/// Each value, and each beginning of one at which the text was cut short.
pub fn find(values: &[String], text: &str) -> Vec<Span> {
    let (text, mut spans) = (text.as_bytes(), Vec::new());
    for value in values.iter().map(String::as_bytes) {
        for start in memchr::memmem::find_iter(text, &value[..SHORTEST.min(value.len())]) {
            let touches = |at: Option<usize>| {
                at.and_then(|at| text.get(at)).is_some_and(u8::is_ascii_alphanumeric)
            };
            let is_in_word = touches(start.checked_sub(1)) || touches(Some(start + value.len()));
            if value.len() < SHORTEST && is_in_word {
                continue;
            }
            let same = value.iter().zip(&text[start..]).take_while(|(a, b)| a == b).count();
            // The value itself may go on with a dot.
            let is_cut = |length: &usize| is_cut_before(&text[start + length..]);
            let cut = || (SHORTEST.max(same.saturating_sub(3))..=same).rev().find(is_cut);
            let length = (same == value.len()).then_some(same).or_else(cut);
            spans.extend(length.map(|length| start..start + length));
        }
    }
    spans
}
