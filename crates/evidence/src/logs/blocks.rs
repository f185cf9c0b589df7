//! Streams text in blocks, and passes only the lines with a trigger to the scanner.

use std::io::{self, Read};

use memchr::{memchr, memchr_iter, memmem, memrchr};

use super::flood::Floods;
use super::scanner::Scanner;
use super::wording::find_work;

const BLOCK: u64 = 1 << 20;
/// The end of each block is always read, for its times and its signs of progress.
const SAMPLE: usize = 1 << 10;
/// So is the end of the text, which shows how the job ended.
const TAIL: usize = 16 << 10;
/// The most lines of one block that are read only because they may show work.
const MAX_WORK_LINES: u32 = 64;

pub fn scan(mut input: impl Read, to: &mut Scanner) -> io::Result<()> {
    let (mut block, mut number) = (Vec::new(), 1);
    loop {
        let read = input.by_ref().take(BLOCK).read_to_end(&mut block);
        let is_last = !matches!(read, Ok(length) if length as u64 == BLOCK);
        replace_no_break_spaces(&mut block);
        if is_last {
            scan_block(&block, number, TAIL, to);
            return read.map(drop);
        }
        // A block with no line end is cut, so that nothing grows without bound.
        let front = &block[..block.len() - TAIL];
        let end = memrchr(b'\n', front).or_else(|| memrchr(b'\r', front));
        let end = end.map_or(front.len(), |at| at + 1);
        number = scan_block(&block[..end], number, SAMPLE, to);
        block.drain(..end);
    }
}

/// A log that was copied from a web page has them in place of spaces.
fn replace_no_break_spaces(block: &mut Vec<u8>) {
    if memmem::find(block, "\u{a0}".as_bytes()).is_some() {
        block.dedup_by(|second, first| {
            let is_space = (*first, *second) == (0xc2, 0xa0);
            *first = if is_space { b' ' } else { *first };
            is_space
        });
    }
}

/// Reads all of the last `sampled` bytes. Returns the number of the line after the block.
fn scan_block(block: &[u8], mut number: u64, sampled: usize, to: &mut Scanner) -> u64 {
    let sample = block.len().saturating_sub(sampled);
    let (mut start, mut floods) = (0, Floods::default());
    let (triggers, mut work_lines) = (to.rules.triggers.find_all(&block[..sample]), 0);
    while start < block.len() {
        let is_searched = !to.reads_ahead() && start < sample;
        let mut work = None;
        if is_searched {
            let rest = &block[start..sample];
            let next = triggers.get(triggers.partition_point(|at| *at < start));
            let at = next.copied().unwrap_or(sample);
            if to.wants_work() && work_lines < MAX_WORK_LINES {
                work = find_work(&block[start..at]);
                work_lines += u32::from(work.is_some());
            }
            let skipped =
                memrchr(b'\n', &rest[..work.unwrap_or(at - start)]).map_or(0, |at| at + 1);
            number += memchr_iter(b'\n', &rest[..skipped]).count() as u64;
            start += skipped;
        }
        let end = memchr(b'\n', &block[start..]).map_or(block.len(), |at| start + at);
        let line = &block[start..end];
        let mut read = || to.take(number, &String::from_utf8_lossy(line));
        if is_searched && work.is_none() {
            floods.filter(line, read);
        } else {
            read();
        }
        number += u64::from(end < block.len());
        start = end + 1;
    }
    number
}
