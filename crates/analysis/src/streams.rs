//! Small adapters around readers.

use std::io::{self, Read};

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

/// Fails once, and then ends.
pub struct Broken(pub Option<io::Error>);

impl Read for Broken {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        self.0.take().map_or(Ok(0), Err)
    }
}
