//! Exports as CSV, also as a spreadsheet saves them again.

use std::cell::Cell;
use std::io::{self, Read};
use std::rc::Rc;

use csv::{ByteRecord, ReaderBuilder};

use super::fields::{Field, Fields};
use super::{MAX_RECORD, Record};
use crate::logs::LogError;
use crate::logs::pattern::regex;

/// A title, or Excel's `sep=,`, may come before the header.
const MAX_PREAMBLE: usize = 6;

pub struct Table {
    /// The bytes and the lines before the header.
    preamble: (u64, u64),
    delimiter: u8,
    has_crlf: bool,
    /// Whether a space follows each delimiter.
    is_spaced: bool,
    columns: Vec<Option<Field>>,
}

impl Table {
    /// The table in a file that begins so. One that has times but no messages is an error.
    pub fn of(head: &str) -> Result<Option<Self>, LogError> {
        let mut start = 0;
        for (number, line) in head.split_inclusive('\n').enumerate().take(MAX_PREAMBLE + 1) {
            let preamble = (start as u64, number as u64);
            let mut tables =
                b",;\t|".iter().filter_map(|it| Self::with_header(line, *it, preamble));
            if let Some(table) = tables.find(|table| table.fits(&head[start..])) {
                if table.has(|field| matches!(field, Field::Message(_))) {
                    return Ok(Some(table));
                }
                let has_words = regex!(r"[A-Za-z]{3} [a-z]{2,}:? [A-Za-z\d]");
                return Err(match LogError::of_unknown(head) {
                    _ if has_words.is_match(&head[start + line.len()..]) => {
                        LogError::UnknownRecords
                    }
                    error => error,
                });
            }
            start += line.len();
        }
        Ok(None)
    }

    fn with_header(line: &str, delimiter: u8, preamble: (u64, u64)) -> Option<Self> {
        let is_message = |name: &str| {
            ["message", "@message", "textPayload"].contains(&name.trim().trim_matches('"'))
        };
        if !line.contains(char::from(delimiter)) && !is_message(line) {
            return None;
        }
        let header = reader(line.as_bytes(), delimiter).into_records().next()?.ok()?;
        // Some exports note a unit or a zone, as in `Timestamp (UTC)`.
        let names = header.iter().map(|name| name.split('(').next().unwrap_or(name).trim());
        let is_name = |name| regex!(r#"^(?:[A-Za-z_@][^:=]{0,120})?$"#).is_match(name);
        // Splunk's and Datadog's names count only here: in JSON, `content` is mostly a model's text.
        let field =
            |name| Field::at_path(if matches!(name, "_raw" | "Content") { "body" } else { name });
        let columns = names.clone().map(|name| is_name(name).then(|| field(name)));
        let has_crlf = line.ends_with("\r\n");
        let is_spaced = header.iter().skip(1).all(|name| name.starts_with(' '));
        let table = Self {
            preamble,
            delimiter,
            has_crlf,
            is_spaced,
            columns: columns.collect::<Option<_>>()?,
        };
        let has_time = table.has(|field| matches!(field, Field::Time(_)));
        (has_time || names.clone().any(is_message)).then_some(table)
    }

    fn has(&self, is: impl Fn(Field) -> bool) -> bool {
        self.columns.iter().flatten().copied().any(is)
    }

    /// Whether most rows have the header's columns. A log may print a small table among its lines.
    fn fits(&self, text: &str) -> bool {
        let rows = reader(text.as_bytes(), self.delimiter).into_byte_records().skip(1).flatten();
        let lengths: Vec<_> = rows.map(|row| row.len()).collect();
        let fitting = lengths.iter().filter(|length| **length == self.columns.len()).count();
        let odd = lengths.len() - fitting;
        match self.has(|field| matches!(field, Field::Message(_))) {
            true => fitting > 0 && fitting >= odd,
            // The last row may be cut.
            false => {
                fitting > 0 && lengths.iter().rev().skip(1).all(|it| *it == self.columns.len())
            }
        }
    }

    pub fn records(self, mut input: impl Read) -> impl Iterator<Item = Result<Record, LogError>> {
        let skipped = io::copy(&mut input.by_ref().take(self.preamble.0), &mut io::sink());
        let allowed = Rc::new(Cell::new(MAX_RECORD));
        let mut rows = reader(Bounded { input, allowed: allowed.clone() }, self.delimiter);
        let (mut row, mut is_over) = (ByteRecord::new(), false);
        let records = std::iter::from_fn(move || {
            // The reader stops between the two bytes of a CRLF.
            let pending = u64::from(self.has_crlf && rows.position().record() > 0);
            let place = self.preamble.1 + rows.position().line() + pending;
            allowed.set(MAX_RECORD);
            match if is_over { Ok(false) } else { rows.read_byte_record(&mut row) } {
                Ok(false) => None,
                Ok(true) => Some(self.record(&row, place)),
                Err(_) if allowed.get() == 0 => {
                    is_over = true;
                    Some(Err(LogError::Record(place)))
                }
                Err(error) => {
                    is_over = true;
                    Some(Err(LogError::Io(error.into())))
                }
            }
        });
        let skipped = skipped.err().map(|error| Err(error.into()));
        skipped.into_iter().chain(records.skip(1).filter_map(Result::transpose))
    }

    fn record(&self, row: &ByteRecord, place: u64) -> Result<Option<Record>, LogError> {
        let mut fields = Fields::default();
        for (at, (field, cell)) in self.columns.iter().zip(row).enumerate() {
            let Some(field) = *field else { continue };
            let cell = String::from_utf8_lossy(cell);
            let bare = cell.strip_prefix(' ').filter(|_| self.is_spaced && at > 0);
            // The reader takes a quote after a space for text.
            match bare.and_then(|it| it.strip_prefix('"')?.strip_suffix('"')) {
                Some(quoted) => fields.set(field, &quoted.replace("\"\"", "\"")),
                None => fields.set(field, bare.unwrap_or(&cell)),
            }
        }
        let has_text = |cell: &[u8]| !cell.trim_ascii().is_empty();
        let is_cut = !fields.has_message() && row.iter().any(has_text);
        if is_cut || row.iter().skip(self.columns.len()).any(has_text) {
            return Err(LogError::Record(place));
        }
        Ok(fields.into_record(place).map(|record| Record { spans_lines: true, ..record }))
    }
}

fn reader<R: Read>(input: R, delimiter: u8) -> csv::Reader<R> {
    let mut builder = ReaderBuilder::new();
    builder.has_headers(false).flexible(true).delimiter(delimiter).from_reader(input)
}

/// Fails once it has given `allowed` bytes. A quote that is never closed makes a row endless.
struct Bounded<R> {
    input: R,
    allowed: Rc<Cell<u64>>,
}

impl<R: Read> Read for Bounded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.allowed.get() == 0 {
            return Err(io::Error::other("a row is too long"));
        }
        let count = self.input.read(buffer)?;
        self.allowed.update(|allowed| allowed.saturating_sub(count as u64));
        Ok(count)
    }
}
