//! Exports with one record on each line: JSON Lines, and the text of Grafana and logcli.

use std::io::{BufRead, BufReader, Read};

use super::fields::{Field, Fields, Level};
use super::{MAX_RECORD, Record, json};
use crate::logs::LogError;
use crate::logs::line::without_colours;
use crate::logs::pattern::regex;

/// A command's own messages, or a line that was cut, may come before the first record.
const MAX_PREAMBLE: usize = 4;

#[derive(Clone, Copy)]
pub enum RowFormat {
    Json,
    /// `MILLISECONDS<tab>TIME<tab>line`, in older versions without the milliseconds.
    Grafana,
    /// `TIME {label="value", ...} line`
    Logcli,
}

impl RowFormat {
    pub fn of(head: &str) -> Option<Self> {
        let opening = || head.lines().filter(|line| !line.trim().is_empty()).take(MAX_PREAMBLE + 1);
        let is_export = |line: &str| {
            let fields = Self::Json.fields(line).filter(|_| line.starts_with('{'));
            fields.is_some_and(|fields| fields.is_export())
        };
        // Grafana writes notes such as `Line limit: 1000`, and then two empty lines.
        let grafana = regex!(
            r"^(?:(?:[A-Z][\w ]+: .*\n){0,8}\r?\n\r?\n(?:\d{13}\t)?|\d{13}\t)\d{4}-\d\d-\d\d[T ][\d:.Z+-]+\t"
        );
        if opening().any(is_export) {
            Some(Self::Json)
        } else if grafana.is_match(head) {
            Some(Self::Grafana)
        } else {
            opening().any(|line| Self::Logcli.fields(line).is_some()).then_some(Self::Logcli)
        }
    }

    pub fn records(self, input: impl Read) -> impl Iterator<Item = Result<Record, LogError>> {
        let mut input = BufReader::new(input);
        let (mut bytes, mut place, mut has_failed) = (Vec::new(), 0, false);
        let mut next_line = move || {
            bytes.clear();
            place += 1;
            input.by_ref().take(MAX_RECORD).read_until(b'\n', &mut bytes)?;
            if bytes.len() as u64 == MAX_RECORD && !bytes.ends_with(b"\n") {
                input.skip_until(b'\n')?;
            }
            let line = String::from_utf8_lossy(&bytes);
            Ok((!line.is_empty()).then(|| (place, line.trim_end_matches(['\n', '\r']).to_owned())))
        };
        let lines = std::iter::from_fn(move || {
            let line = if has_failed { Ok(None) } else { next_line().map_err(LogError::Io) };
            has_failed |= line.is_err();
            line.transpose()
        });
        let mut lines = lines.peekable();
        let records = std::iter::from_fn(move || {
            Some(lines.next()?.and_then(|(place, line)| {
                let Some(fields) = self.fields(&line) else {
                    return self.other_line(place, line);
                };
                let Some(mut record) = fields.into_record(place) else {
                    return unknown_record(place, &line);
                };
                // In text, a message's later lines stand by themselves.
                while let Some(Ok((_, more))) = lines.next_if(|next| {
                    next.as_ref().is_ok_and(|(_, next)| self.continues(&record, next))
                }) {
                    record.message.extend(["\n", &more]);
                    record.spans_lines = true;
                }
                Ok(Some(record))
            }))
        });
        records.filter_map(Result::transpose)
    }

    fn continues(self, record: &Record, line: &str) -> bool {
        !matches!(self, Self::Json)
            && (record.message.len() as u64) < MAX_RECORD
            && self.fields(line).is_none()
    }

    /// A line that is no record: Grafana's note, a damaged record, or plain output among JSON.
    fn other_line(self, place: u64, message: String) -> Result<Option<Record>, LogError> {
        match self {
            _ if message.trim().is_empty() => Ok(None),
            Self::Json if message.starts_with("{\"") => Err(LogError::Record(place)),
            Self::Grafana if place <= 8 => Ok(None),
            _ => Ok(Some(Record { place, message, ..Record::default() })),
        }
    }

    fn fields(self, line: &str) -> Option<Fields> {
        let mut fields = Fields::default();
        match self {
            Self::Json => return json::fields(line),
            Self::Grafana => {
                let prefix = regex!(r"^(?:\d{13}\t)?\d{4}-\d\d-\d\d[T ][\d:.Z+-]+\t").find(line)?;
                fields.set(Field::Time(0), prefix.as_str().split('\t').next()?);
                fields.set(Field::Message(0), &line[prefix.end()..]);
            }
            Self::Logcli => {
                let line = without_colours(line);
                let prefix = regex!(
                    r#"^\d{4}-\d\d-\d\dT[\d:.Z+-]+ \{(?:\w+="(?:[^"\\]|\\.)*"(?:, )?)*\}(?: +|$)"#
                );
                let prefix = prefix.find(&line)?;
                let (time, labels) = prefix.as_str().split_once(' ')?;
                fields.set(Field::Time(0), time);
                for label in regex!(r#"\w+="(?:[^"\\]|\\.)*""#).find_iter(labels) {
                    let (name, value) = label.as_str().split_once('=')?;
                    if let Some(field) = Field::named(name, Level::Labels) {
                        fields.set(field, value.trim_matches('"'));
                    }
                }
                fields.set(Field::Message(0), &line[prefix.end()..]);
            }
        }
        Some(fields)
    }
}

/// A record without a message, such as one of metrics, is a loss only if it looks like an error.
fn unknown_record(place: u64, line: &str) -> Result<Option<Record>, LogError> {
    match LogError::of_unknown(line) {
        LogError::UnknownError => Err(LogError::NoMessage(place)),
        _ => Ok(None),
    }
}
