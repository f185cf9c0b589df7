//! Reads pickles of protocols 2 to 5 that hold plain data, and JSON into the same form.
//!
//! The opcodes that import, call or build objects are not implemented, so nothing can run.

mod document;
mod json;
#[cfg(test)]
pub mod tests;

pub use document::{Document, Node, Value};
pub use json::read as read_json;

/// The largest file. PyTorch's default ring makes one of about 1 MB.
pub const MAX_BYTES: usize = 256 << 20;
/// The deepest nesting. A dump has five levels.
const MAX_DEPTH: usize = 32;
/// The most values in a file, of which a quarter may be containers.
const MAX_VALUES: usize = 32 << 20;
/// How many times larger than its file the data may be once all that is shared is written out.
const MAX_EXPANSION: u64 = 1024;

/// Why a file was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("it is truncated")]
    Truncated,
    #[error("it is damaged")]
    Malformed,
    #[error("it has the pickle opcode {0:#04x}, which is not plain data")]
    Opcode(u8),
    #[error("it has a container that contains itself, or changes after it was nested")]
    Cycle,
    #[error("it is larger than the limit of {} MiB", MAX_BYTES >> 20)]
    Size,
    #[error("it is nested deeper than the limit of {MAX_DEPTH}")]
    Depth,
    #[error("it has more values than the limit of {MAX_VALUES}")]
    Values,
    #[error("its shared values expand past the limit of {MAX_EXPANSION} times its size")]
    Expansion,
    #[error("its JSON is damaged at line {line}, column {column}")]
    Json { line: u32, column: u32 },
}

/// Whether a file that begins so is a pickle.
pub fn is_pickle(head: &[u8]) -> bool {
    matches!(head, [0x80] | [0x80, 2..=5, ..])
}

/// Reads a pickle into `document`, and returns its outermost value.
pub fn read<'a>(bytes: &[u8], document: &'a mut Document) -> Result<Node<'a>, Error> {
    document.reset(bytes.len())?;
    let machine = Machine { document, stack: Vec::new(), marks: Vec::new(), memo: Vec::new() };
    let value = machine.run(Input(bytes))?;
    Ok(document.node(value))
}

struct Machine<'a> {
    document: &'a mut Document,
    stack: Vec<Value>,
    marks: Vec<usize>,
    memo: Vec<Value>,
}

impl Machine<'_> {
    fn run(mut self, mut input: Input) -> Result<Value, Error> {
        loop {
            // Most of a dump is short references to the memo, in runs.
            while let [b'h', slot, rest @ ..] = input.0
                && self.stack.len() < self.stack.capacity()
            {
                self.stack.push(self.recall((*slot).into())?);
                input.0 = rest;
            }
            let value = match input.byte()? {
                b'h' => self.recall(input.byte()?.into())?, // BINGET
                b'j' => self.recall(input.length()?)?,      // LONG_BINGET
                b'K' => Value::Int(input.byte()?.into()),
                b'M' => Value::Int(u16::from_le_bytes(input.array()?).into()),
                b'J' => Value::Int(i32::from_le_bytes(input.array()?).into()),
                0x8a => long(input.short_run()?),
                0x8b => long(input.run()?),
                b'G' => Value::Float(u64::from_be_bytes(input.array()?)),
                b'N' => Value::None,
                0x88 => Value::True,
                0x89 => Value::False,
                // Strings and bytes, with lengths of 1, 4 and 8 bytes.
                0x8c | b'U' | b'C' => self.text(input.short_run()?),
                b'X' | b'T' | b'B' => self.text(input.run()?),
                0x8d | 0x8e => self.text(input.long_run()?),
                b']' | b')' => self.document.add(Value::List)?,
                b'}' => self.document.add(Value::Dict)?,
                code @ 0x85..=0x87 => self.collect(self.last(code - 0x84)?, Value::List)?,
                code @ (b't' | b'l' | b'd') => {
                    let from = self.mark()?;
                    self.collect(from, if code == b'd' { Value::Dict } else { Value::List })?
                }
                b'.' => return self.stack.pop().ok_or(Error::Malformed),
                code => {
                    self.rearrange(code, &mut input)?;
                    continue;
                }
            };
            if self.stack.len() >= MAX_VALUES {
                return Err(Error::Values);
            }
            self.stack.push(value);
        }
    }

    /// The opcodes that make no value.
    #[inline(always)]
    fn rearrange(&mut self, code: u8, input: &mut Input) -> Result<(), Error> {
        match code {
            b'(' if self.marks.len() >= MAX_DEPTH => Err(Error::Depth),
            b'(' => {
                self.marks.push(self.stack.len());
                Ok(())
            }
            b'e' | b'u' => self.mark().and_then(|from| self.fill(from)), // APPENDS, SETITEMS
            b'a' => self.fill(self.last(1)?),                            // APPEND
            b's' => self.fill(self.last(2)?),                            // SETITEM
            b'q' => self.remember(input.byte()?.into()),                 // BINPUT
            b'r' => self.remember(input.length()?),                      // LONG_BINPUT
            0x94 => self.remember(self.memo.len()),                      // MEMOIZE
            0x80 => input.take(1).map(drop),                             // PROTO
            0x95 => input.take(8).map(drop),                             // FRAME
            code => Err(Error::Opcode(code)),
        }
    }

    fn text(&mut self, bytes: &[u8]) -> Value {
        self.document.add_text(&String::from_utf8_lossy(bytes))
    }

    #[inline]
    fn recall(&self, slot: usize) -> Result<Value, Error> {
        match self.memo.get(slot) {
            Some(value) => Ok(*value),
            None => Err(Error::Malformed),
        }
    }

    /// Picklers number their slots in order, from 0 or 1.
    fn remember(&mut self, slot: usize) -> Result<(), Error> {
        let value = self.stack[self.last(1)?];
        if slot > self.memo.len() + 1 {
            return Err(Error::Malformed);
        } else if slot >= MAX_VALUES {
            return Err(Error::Values);
        } else if slot >= self.memo.len() {
            self.memo.resize(slot + 1, Value::None);
        }
        self.memo[slot] = value;
        Ok(())
    }

    /// Where the last `count` values of the stack begin.
    #[inline]
    fn last(&self, count: u8) -> Result<usize, Error> {
        self.stack.len().checked_sub(count.into()).ok_or(Error::Malformed)
    }

    #[inline]
    fn mark(&mut self) -> Result<usize, Error> {
        self.marks.pop().filter(|mark| *mark <= self.stack.len()).ok_or(Error::Malformed)
    }

    /// Moves the top of the stack into the container below it.
    #[inline]
    fn fill(&mut self, from: usize) -> Result<(), Error> {
        let Some(below) = from.checked_sub(1) else { return Err(Error::Malformed) };
        self.document.extend(self.stack[below], &self.stack[from..])?;
        self.stack.truncate(from);
        Ok(())
    }

    /// Moves the top of the stack into a new container.
    fn collect(&mut self, from: usize, kind: fn(usize) -> Value) -> Result<Value, Error> {
        let container = self.document.add(kind)?;
        self.document.extend(container, &self.stack[from..])?;
        self.stack.truncate(from);
        Ok(container)
    }
}

/// A little-endian integer. No field of a dump needs more than 64 bits.
fn long(bytes: &[u8]) -> Value {
    let mut all = [if bytes.last().is_some_and(|byte| *byte >= 0x80) { 0xff } else { 0 }; 8];
    let Some(low) = all.get_mut(..bytes.len()) else { return Value::None };
    low.copy_from_slice(bytes);
    Value::Int(i64::from_le_bytes(all))
}

struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    #[inline]
    fn take(&mut self, count: usize) -> Result<&'a [u8], Error> {
        let Some((taken, rest)) = self.0.split_at_checked(count) else {
            return Err(Error::Truncated);
        };
        self.0 = rest;
        Ok(taken)
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> Result<[u8; N], Error> {
        let Some((taken, rest)) = self.0.split_first_chunk() else { return Err(Error::Truncated) };
        self.0 = rest;
        Ok(*taken)
    }

    #[inline]
    fn byte(&mut self) -> Result<u8, Error> {
        self.array().map(|[byte]| byte)
    }

    #[inline]
    fn length(&mut self) -> Result<usize, Error> {
        self.array().map(|bytes| u32::from_le_bytes(bytes) as usize)
    }

    #[inline]
    fn short_run(&mut self) -> Result<&'a [u8], Error> {
        self.byte().and_then(|length| self.take(length.into()))
    }

    #[inline]
    fn run(&mut self) -> Result<&'a [u8], Error> {
        self.length().and_then(|length| self.take(length))
    }

    #[inline]
    fn long_run(&mut self) -> Result<&'a [u8], Error> {
        let length = u64::from_le_bytes(self.array()?);
        self.take(length.try_into().unwrap_or(usize::MAX))
    }
}
