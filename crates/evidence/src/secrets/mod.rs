//! Keeps secrets out of everything that we print, save or send.
//!
//! Three searches find them: for the values of secret `variables`, for text of well-known `shapes`,
//! and for `pairs` of a secret's name and its value. `json` and `records` apply them to data.
//!
//! Only the launcher has the trainer's environment, and only the agent reads all that becomes
//! evidence, so the values travel over the link.

mod json;
mod names;
mod pairs;
mod records;
mod shapes;
mod values;
mod variables;

#[cfg(test)]
mod tests;

use std::fmt;
use std::ops::Range;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

pub use self::records::Texts;

const MARK: &str = "[redacted]";
/// What ends a text that was cut short.
const CUT: &str = "...";
/// How far past a cut the end of a secret is looked for.
pub(crate) const MARGIN: usize = 2048;

/// The place of a secret in a text.
type Span = Range<usize>;

/// An expression over ASCII that is compiled on first use.
macro_rules! pattern {
    ($pattern:expr) => {{
        static REGEX: std::sync::LazyLock<regex::bytes::Regex> = std::sync::LazyLock::new(|| {
            regex::bytes::Regex::new(&format!("(?-u){}", $pattern)).expect("a valid expression")
        });
        &*REGEX
    }};
}
use pattern;

/// The values to look for. Without any, secrets are still found by their shapes and their names.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Secrets(Vec<String>);

impl fmt::Debug for Secrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} secrets", self.0.len())
    }
}

impl Secrets {
    /// Those of this process's variables and arguments, which hold the job's command.
    pub fn of_this_process() -> Self {
        let text = |os: std::ffi::OsString| os.to_string_lossy().into_owned();
        let all: Vec<_> = std::env::vars_os().map(|(n, v)| (text(n), text(v))).collect();
        let mut secrets =
            Self(variables::secret_values(&all, |path| std::path::Path::new(path).exists()));
        secrets.extend(&Self::of_arguments(&Vec::from_iter(std::env::args_os().map(text))));
        secrets
    }

    /// A job may print such a value again without the flag that shows it to be secret.
    fn of_arguments(arguments: &[String]) -> Self {
        let line = arguments.join(" ");
        let spans = Self::default().find(&line).into_iter();
        Self(variables::searched_forms(spans.filter_map(|span| Some((line.get(span)?, None)))))
    }

    /// The same, read only once.
    pub fn own() -> &'static Self {
        static OWN: LazyLock<Secrets> = LazyLock::new(Secrets::of_this_process);
        &OWN
    }

    /// Adds the values of `other`.
    pub fn extend(&mut self, other: &Self) {
        let new: Vec<_> = other.0.iter().filter(|it| !self.0.contains(it)).cloned().collect();
        self.0.extend(new);
    }

    /// Replaces each secret in `text`.
    pub fn redact(&self, text: &str) -> String {
        replace(text, self.find(text))
    }

    /// Cuts `text` to at most `limit` bytes, but never through a secret, half of which might no longer
    /// be recognised. Text that fits is not searched, so the result has yet to be redacted.
    pub fn truncate(&self, text: &str, limit: usize) -> String {
        if text.len() <= limit {
            return text.to_owned();
        }
        let kept = text.floor_char_boundary(limit.saturating_sub(CUT.len()));
        let mut spans = self.find(&text[..text.floor_char_boundary(limit + MARGIN)]);
        spans.retain(|span| span.start < kept);
        rankwarden_protocol::truncate(&(replace(&text[..kept], spans) + CUT), limit)
    }

    /// The places of the secrets, in no order. They may overlap.
    fn find(&self, text: &str) -> Vec<Span> {
        // Colours come between a name and its value, and stick to a token's first letter.
        let colours = pattern!(r"\x1b\[[0-9;?]*[A-Za-z]").find_iter(text.as_bytes());
        let (mut plain, mut shifts, mut from) = (String::new(), vec![(0, 0)], 0);
        for colour in colours {
            plain.push_str(&text[from..colour.start()]);
            from = colour.end();
            shifts.push((plain.len(), from - plain.len()));
        }
        plain.push_str(&text[from..]);
        let place = |at: usize| at + shifts[shifts.partition_point(|(from, _)| *from <= at) - 1].1;

        // A mark counts as a secret, so that a second redaction cannot take one apart.
        let marks = plain.match_indices(MARK).map(|(at, _)| at..at + MARK.len());
        let mut spans: Vec<_> = marks.collect();
        spans.extend(variables::find(&self.0, &plain));
        spans.extend(shapes::find(&plain));
        spans.extend(pairs::find(&plain));
        spans.retain(|span| !span.is_empty());
        spans.into_iter().map(|span| place(span.start)..place(span.end - 1) + 1).collect()
    }
}

/// [`Secrets::truncate`] with this process's own secrets, for the readers of files.
pub(crate) fn truncate(text: &str, limit: usize) -> String {
    Secrets::own().truncate(text, limit)
}

/// Puts one mark in the place of each run of spans. The last may reach past the end of `text`.
fn replace(text: &str, mut spans: Vec<Span>) -> String {
    spans.sort_by_key(|span| span.start);
    let (mut redacted, mut done) = (String::with_capacity(text.len()), 0);
    for span in spans {
        let start = text.floor_char_boundary(span.start);
        if start > done || redacted.is_empty() {
            redacted.extend([&text[done..start], MARK]);
        }
        done = done.max(text.ceil_char_boundary(span.end));
    }
    redacted + &text[done..]
}

/// Whether a text may have been cut short just before `rest`. A summary that quotes a message
/// leaves one dot of its three.
fn is_cut_before(rest: &[u8]) -> bool {
    rest.starts_with(CUT.as_bytes()) || matches!(rest, b"" | b".")
}
