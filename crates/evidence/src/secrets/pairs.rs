//! Secrets that are known by the name before them: in settings, reprs, headers and arguments.

use super::names::{self, Certainty, STEMS};
use super::values::{self, PairValue};
use super::{Span, pattern};

/// A value is judged by this many bytes, so that the search stays linear in any text.
const JUDGED: usize = 256;

/// How clearly the text says that a value is a name's.
#[derive(Clone, Copy, PartialEq)]
enum Separator {
    /// `name=value`, `'name': value` or `--name value`.
    Firm,
    /// `name: value` or `name = value`, which may be a sentence or a line of a program.
    Loose,
    /// `name:value`, which may be a host and its port.
    Weak,
}

pub fn find(text: &str) -> Vec<Span> {
    let mut spans: Vec<Span> = Vec::new();
    for name in pattern!(format!(r"[\w.-]*(?i:{STEMS})[\w.-]*")).find_iter(text.as_bytes()) {
        if spans.last().is_none_or(|last| last.end <= name.start()) {
            spans.extend(secret_after(text, name.range()));
        }
    }
    spans
}

/// Whether a field of this name, in a document, has a secret for its value.
pub fn is_secret(name: &str, value: &str) -> bool {
    let value = PairValue { text: value, start: 0, is_quoted: true };
    names::certainty(name).is_some_and(|it| judge(name, it, Separator::Firm, &value, ""))
}

fn secret_after(text: &str, place: Span) -> Option<Span> {
    let (before, name, after) = (&text[..place.start], &text[place.clone()], &text[place.end..]);
    let (sep, length) = separator(before, name, after)?;
    let certainty = certainty(before, name)?;
    let (start, rest) = (place.end + length, &after[length..]);
    // A shell's folder, and not a connection string's password.
    if name == "PWD" && rest.trim_start_matches(['\'', '"']).starts_with('/') {
        return None;
    }
    let at = |span: Span| start + span.start..start + span.end;
    if let Some(span) = header(name, rest) {
        return Some(at(span));
    }
    if let Some(span) = values::block(rest).filter(|_| certainty != Certainty::Possible) {
        return Some(at(span));
    }
    let is_setting = certainty == Certainty::Sure && opens_line(before) && after.starts_with(": ");
    // In `'--name=two words'`, the argument's own quote ends the value.
    let is_argument = name.starts_with('-') && after.starts_with('=');
    let quote = before.chars().next_back().filter(|c| is_argument && matches!(c, '\'' | '"'));
    let read = |rest| match quote {
        Some(quote) => Some(PairValue::until(rest, quote.encode_utf8(&mut [0; 4]))),
        None if is_setting => PairValue::of_line(rest),
        None => PairValue::of(rest),
    };
    let head = &rest[..rest.floor_char_boundary(JUDGED)];
    let (value, sep) = (read(head)?, if is_setting { Separator::Firm } else { sep });
    let is_secret = judge(name, certainty, sep, &value, &head[value.span().end..]);
    is_secret.then(|| read(rest))?.map(|value| at(value.span()))
}

/// What joins the name to a value, and its length.
fn separator(before: &str, name: &str, after: &str) -> Option<(Separator, usize)> {
    let after = &after.as_bytes()[..after.len().min(JUDGED)];
    let length = |pattern: &regex::bytes::Regex| pattern.find(after).map(|found| found.end());
    if name.starts_with('-') {
        // The next argument, in a list of Python or YAML, or on a shell's line.
        let next = pattern!(r#"^(?:=|\\*['"],\s*|['"]?\r?\n *- |['"]? +(?:\\\r?\n\s*)?)"#);
        return length(next).map(|length| (Separator::Firm, length));
    }
    let firm = pattern!(
        r#"^(?:\\*['"](?: *: *|\]? *=>? *)|\\*['"]?(?:,\s*|\r?\n *)\\*['"]?value\\*['"]? *: *|: *(?:str|Optional\[str\]|str \| None) *= *|%3[Dd])"#
    );
    // As in `setdefault('name', 'value')`, or a list of headers.
    let is_first = ["('", "(\"", "(b'"].iter().any(|it| before.ends_with(it));
    let is_pair = is_first && pattern!(r#"^['"], *b?['"][^'"]*['"]\)"#).is_match(after);
    // Megatron lists its arguments with rows of dots, and others in a table.
    let loose =
        pattern!(r"^(?: *(?:==|=>|:=) *| += *|= +| *:[ \t]+| \.{3,} +| +(?:\||\xE2\x94\x82) +)");
    match (length(firm), length(loose), after) {
        (Some(length), ..) => Some((Separator::Firm, length)),
        (_, Some(length), _) => Some((Separator::Loose, length)),
        (.., [b'=', ..]) => Some((Separator::Firm, 1)),
        (.., [b':', ..]) => Some((Separator::Weak, 1)),
        _ if is_pair => Some((Separator::Loose, length(pattern!(r#"^['"], *"#))?)),
        _ => None,
    }
}

/// A sentence has `API key` and `pad token` for names.
fn certainty(before: &str, name: &str) -> Option<Certainty> {
    let is_word = name.bytes().all(|byte| byte.is_ascii_lowercase()) || name == "Key";
    let lead = before.strip_suffix(' ').filter(|_| is_word).unwrap_or_default();
    let word = &lead[lead.trim_end_matches(|c: char| c.is_ascii_alphabetic()).len()..];
    match names::certainty(name)? {
        Certainty::Sure => Some(Certainty::Sure),
        // `is` and `no` say nothing here.
        alone if word.len() <= 2 && word != "HF" => Some(alone),
        _ => names::certainty(&format!("{word} {name}")),
    }
}

/// The headers whose values have spaces. An `Authorization` keeps its scheme.
fn header(name: &str, rest: &str) -> Option<Span> {
    let name = name.to_ascii_lowercase();
    let value = if name.ends_with("authorization") {
        pattern!(
            r#"^b?\\*['"]?(?i:(?:Basic|Bearer|Token|Negotiate|NTLM|Api-?Key|SharedKey) +([\w.~+/=:\[-]+)|(?:Digest|AWS4-HMAC-SHA256) +([^\r\n']+))"#
        )
    } else if name.ends_with("cookie") {
        pattern!(r#"^b?\\*['"]?([\w.-]{1,64}=[^\s'"\\]*(?: +[\w.-]+=[^\s'"\\]*)*)"#)
    } else {
        return None;
    };
    Some(value.captures(rest.as_bytes())?.iter().skip(1).flatten().next()?.range())
}

/// Whether only indentation, and perhaps a rank's prefix, comes before a name on its line.
fn opens_line(before: &str) -> bool {
    let before = before.trim_end_matches([' ', '\t']);
    before.is_empty() || before.ends_with('\n') || before.ends_with("]:")
}

/// `after` is what follows the value.
fn judge(name: &str, certainty: Certainty, sep: Separator, value: &PairValue, after: &str) -> bool {
    let text = value.text;
    let is_prose = || !value.is_quoted && values::is_word(text) && after.starts_with(' ');
    let is_usage = || name.starts_with('-') && values::is_usage(name, text);
    if values::is_placeholder(text) || value.is_code(name) || is_usage() {
        return false;
    }
    match (certainty, sep) {
        (Certainty::Possible, _) | (_, Separator::Weak) => values::is_generated(text),
        (Certainty::Likely, _) if values::is_of_tokenizer(text) => false,
        (_, Separator::Firm) => true,
        (_, Separator::Loose) if text.contains("://") => false,
        (Certainty::Likely, Separator::Loose) => {
            text.len() >= 8 && !values::is_word(text) && !text.contains(['(', '['])
        }
        (Certainty::Sure, Separator::Loose) => !is_prose(),
    }
}
