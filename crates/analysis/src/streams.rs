//! Small adapters around readers.

use std::io::{self, Read};

use crate::kind::HEAD;

/// Tells `meter` of each read, which it may refuse.
pub struct Metered<R, F> {
    input: R,
    meter: F,
}

impl<R: Read, F: FnMut(u64) -> io::Result<()>> Metered<R, F> {
    pub fn new(input: R, meter: F) -> Self {
        Self { input, meter }
    }
}

impl<R: Read, F: FnMut(u64) -> io::Result<()>> Read for Metered<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        (self.meter)(count as u64).map(|()| count)
    }
}

/// Ends where its input fails, and keeps the error.
pub struct Lenient<R> {
    pub input: R,
    pub error: Option<io::Error>,
}

impl<R: Read> Read for Lenient<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.error.is_none() {
            match self.input.read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => self.error = Some(error),
                count => return count,
            }
        }
        Ok(0)
    }
}

/// Shows `inspect` the first bytes of `input`, and returns its answer with the whole input.
pub fn peek<T>(mut input: impl Read, inspect: fn(&[u8]) -> T) -> (T, impl Read) {
    let mut head = Vec::with_capacity(HEAD);
    let error = input.by_ref().take(HEAD as u64).read_to_end(&mut head).err();
    let rest = input.take(if error.is_some() { 0 } else { u64::MAX });
    (inspect(&head), io::Cursor::new(head).chain(Broken(error)).chain(rest))
}

/// Fails once, and then ends.
struct Broken(Option<io::Error>);

impl Read for Broken {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        self.0.take().map_or(Ok(0), Err)
    }
}
