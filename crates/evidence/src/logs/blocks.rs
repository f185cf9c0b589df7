//! Streams text in blocks, and passes only the lines with a trigger to the scanner.

use std::io::{self, Read};

use memchr::{memchr, memchr_iter, memrchr};

use super::scanner::Scanner;

const BLOCK: u64 = 1 << 20;
/// The end of each block is always read, for its times and its signs of progress.
const SAMPLE: usize = 1 << 10;

pub fn scan(mut input: impl Read, to: &mut Scanner) -> io::Result<()> {
    let (mut block, mut number) = (Vec::new(), 1);
    loop {
        let read = input.by_ref().take(BLOCK).read_to_end(&mut block);
        let is_last = !matches!(read, Ok(length) if length as u64 == BLOCK);
        // A block with no line end in its new part is cut, so that nothing grows without bound.
        let fresh = block.len().saturating_sub(BLOCK as usize);
        let end = memrchr(b'\n', &block[fresh..]).or_else(|| memrchr(b'\r', &block[fresh..]));
        let end = end.filter(|_| !is_last).map_or(block.len(), |at| fresh + at + 1);
        number = scan_block(&block[..end], number, to);
        if is_last {
            return read.map(drop);
        }
        block.drain(..end);
    }
}

/// Returns the number of the line after the block.
fn scan_block(block: &[u8], mut number: u64, to: &mut Scanner) -> u64 {
    let sample = block.len().saturating_sub(SAMPLE);
    let mut start = 0;
    while start < block.len() {
        if !to.reads_ahead() && start < sample {
            let rest = &block[start..sample];
            let hit = to.rules.triggers.find(rest).map_or(rest.len(), |hit| hit.start());
            let skipped = memrchr(b'\n', &rest[..hit]).map_or(0, |at| at + 1);
            number += memchr_iter(b'\n', &rest[..skipped]).count() as u64;
            start += skipped;
        }
        let end = memchr(b'\n', &block[start..]).map_or(block.len(), |at| start + at);
        to.take(number, &String::from_utf8_lossy(&block[start..end]));
        number += u64::from(end < block.len());
        start = end + 1;
    }
    number
}
