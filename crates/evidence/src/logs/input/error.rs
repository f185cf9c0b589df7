//! Why a file, or a part of it, was not used.

use std::io;

use super::MAX_HELD;
use crate::logs::pattern::regex;
use crate::logs::wording::quotes_error;

/// Why a file, or a part of it, was not used.
#[derive(Debug, thiserror::Error)]
pub enum LogError {
    /// It holds nothing but white space.
    #[error("it is empty")]
    Empty,
    /// It is not text.
    #[error("it is binary, and not a log")]
    Binary,
    /// It is text of some other kind.
    #[error("it is not a log, a pod list or a RAS reply")]
    Foreign,
    /// It is text of some other kind, which looks like an error.
    #[error("it is not a log in a known layout, but mentions an error")]
    UnknownError,
    /// It has records with times and text, and no known field for the message.
    #[error("its records have no known field for the log line, such as `message`")]
    UnknownRecords,
    /// It begins as JSON, and does not go on as that.
    #[error("it is truncated or damaged JSON: {0}")]
    Json(#[from] serde_json::Error),
    /// It begins as pods in YAML, and does not go on as that.
    #[error("it is damaged YAML, or past a limit: {0}")]
    Yaml(String),
    /// It has to be read whole, and is past the limit.
    #[error("it is a document of more than {} MiB", MAX_HELD >> 20)]
    TooLarge,
    /// It describes more pods than this limit.
    #[error("it has more pods than the limit of {0}")]
    TooManyPods(usize),
    /// It has more events or pods than are kept of one file.
    #[error("it has more events or pods than the limit for one file")]
    TooManyEvents,
    /// It is newest first, and past the limit.
    #[error("it is newest first, and only its newest {} MiB can be put in time order", MAX_HELD >> 20)]
    TooLongToReverse,
    /// The record that begins on this line is cut off or is no record.
    #[error("the record on line {0} is truncated or damaged")]
    Record(u64),
    /// The record on this line mentions an error outside any known field.
    #[error("the record on line {0} mentions an error, but has no known field for the log line")]
    NoMessage(u64),
    /// It could not be read.
    #[error("{0}")]
    Io(#[from] io::Error),
}

impl LogError {
    /// Whether what was left out may have been the job's output.
    pub fn may_hide_output(&self) -> bool {
        !matches!(self, Self::Empty | Self::Binary | Self::Foreign)
    }

    /// The reason for a text in which no reader found anything.
    pub(super) fn of_unknown(text: &str) -> Self {
        let is_structured = text.trim_start().starts_with(['{', '[']);
        // Prose, such as a README, quotes errors within its sentences and code blocks.
        let is_prose = !is_structured && regex!(r"(?m)^(?:#{1,3} \w|```)").is_match(text);
        let time = regex!(r#"(?i)"[\w@]*(?:time|date|ts)\w*"\s*:\s*"?(?:\d{10}|\d{4}-\d\d-\d\d)"#);
        let words = regex!(r#":\s*"[^"\n]*\w [^"\n]*\w [^"\n]*\w"#);
        if quotes_error(text) && !is_prose {
            Self::UnknownError
        } else if is_structured && [time, words].iter().all(|it| it.find_iter(text).count() > 2) {
            Self::UnknownRecords
        } else {
            Self::Foreign
        }
    }
}
