//! Turns records into the plain lines of a log, oldest first.

use std::fmt::Write;
use std::io::{self, Read};
use std::iter::Fuse;

use super::Record;
use crate::logs::LogError;
use crate::logs::input::{MAX_HELD, Numbering, order};

/// How many records are looked at where their own times do not give the order.
const SAMPLE: usize = 1024;

/// The lines `[pod/NAME] TIME message`, in which either prefix may be missing.
///
/// Records are sorted in batches of [`MAX_HELD`] bytes. Of a newest-first export, only the first
/// batch is read.
pub struct Lines<I> {
    records: Fuse<I>,
    is_newest_first: Option<bool>,
    /// The next record is at the end.
    batch: Vec<Record>,
    /// The record that is being written, with how many of its bytes and lines have been.
    current: Option<(Record, usize, u64)>,
    line: String,
    written: usize,
    numbering: Numbering,
    omission: Option<LogError>,
}

impl<I: Iterator<Item = Result<Record, LogError>>> Lines<I> {
    pub fn new(records: I, numbering: Numbering) -> Self {
        let (is_newest_first, batch, current, line, written, omission) = Default::default();
        let records = records.fuse();
        Self { records, is_newest_first, batch, current, line, written, numbering, omission }
    }

    /// Where the lines were in the file, and the first reason for which some were left out.
    pub fn finish(self) -> (Numbering, Option<LogError>) {
        (self.numbering, self.omission)
    }

    fn next_batch(&mut self) {
        if self.is_newest_first == Some(true) {
            if self.records.next().is_some() {
                self.omission.get_or_insert(LogError::TooLongToReverse);
            }
            return;
        }
        let mut size = 0;
        while size < MAX_HELD {
            match self.records.next() {
                Some(Ok(record)) => {
                    size += record.size();
                    self.batch.push(record);
                }
                Some(Err(error)) => drop(self.omission.get_or_insert(error)),
                None => break,
            }
        }
        if *self.is_newest_first.get_or_insert_with(|| is_newest_first(&self.batch)) {
            self.batch.reverse();
        }
        if self.batch.iter().all(|record| record.time.is_some()) {
            self.batch.sort_by_key(|record| record.time);
        }
        self.batch.reverse();
    }

    /// Returns whether there was one.
    fn next_line(&mut self) -> bool {
        if self.current.is_none() && self.batch.is_empty() {
            self.next_batch();
        }
        let next = self.current.take().or_else(|| Some((self.batch.pop()?, 0, 0)));
        let Some((record, start, before)) = next else { return false };
        let text = record.message[start..].split('\n').next().unwrap_or_default();
        self.line.clear();
        self.written = 0;
        if !text.is_empty() {
            if let Some(origin) = &record.origin {
                let _ = write!(self.line, "[pod/{origin}] ");
            }
            if let Some(time) = record.time {
                let _ = write!(self.line, "{time:.3} ");
            }
        }
        self.line.extend([text, "\n"]);
        self.numbering.push(record.place + if record.spans_lines { before } else { 0 });
        let next = start + text.len() + 1;
        self.current = (next < record.message.len()).then_some((record, next, before + 1));
        true
    }
}

impl<I: Iterator<Item = Result<Record, LogError>>> Read for Lines<I> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.written == self.line.len() && !self.next_line() {
            return Ok(0);
        }
        let count = (&self.line.as_bytes()[self.written..]).read(buffer)?;
        self.written += count;
        Ok(count)
    }
}

/// A collector's times are exact, so even the smallest steps count.
fn is_newest_first(records: &[Record]) -> bool {
    let times = || records.iter().filter_map(|record| record.time);
    let rises: i64 = times().zip(times().skip(1)).map(|(a, b)| b.cmp(&a) as i64).sum();
    let first_lines = records.iter().take(SAMPLE).filter_map(|it| it.message.lines().next());
    rises < 0 || (rises == 0 && order::is_newest_first(first_lines))
}
