//! The formats that compress one stream.

use std::io::{self, BufRead, BufReader, Read};

use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

/// The most memory that a stream may ask its decoder for. `xz -9` takes half of it.
const MAX_WINDOW: u32 = 128 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    Gzip,
    Zstd,
    Xz,
    Bzip2,
}

impl Compression {
    /// Streams that were joined with `cat` are read as one.
    pub fn decoder<'a>(self, input: impl Read + 'a) -> Box<dyn Read + 'a> {
        let input = BufReader::with_capacity(32 << 10, input);
        match self {
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(input)),
            Self::Zstd => Box::new(Zstd::new(input)),
            Self::Xz => {
                Box::new(lzma_rust2::XzReader::new_mem_limit(input, true, MAX_WINDOW >> 10))
            }
            Self::Bzip2 => Box::new(bzip2::bufread::MultiBzDecoder::new(input)),
        }
    }
}

/// Reads every frame. The crate's own reader stops after the first, and ignores the checksum.
struct Zstd<R> {
    input: R,
    frame: FrameDecoder,
}

impl<R: BufRead> Zstd<R> {
    fn new(input: R) -> Self {
        let mut frame = FrameDecoder::new();
        frame.set_max_window_size(MAX_WINDOW.into());
        Self { input, frame }
    }

    /// Decodes a block or begins a frame. Returns whether there was one.
    fn advance(&mut self) -> io::Result<bool> {
        let step = if self.frame.is_finished() {
            let stated = self.frame.get_checksum_from_data();
            if stated.is_some() && stated != self.frame.get_calculated_checksum() {
                return Err(io::Error::other("its zstd checksum is wrong"));
            }
            if self.input.fill_buf()?.is_empty() {
                return Ok(false);
            }
            self.frame.reset(&mut self.input)
        } else {
            self.frame
                .decode_blocks(&mut self.input, BlockDecodingStrategy::UptoBlocks(1))
                .map(drop)
        };
        match step {
            Ok(()) => Ok(true),
            Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
                length,
                ..
            })) => {
                let mut skipped = self.input.by_ref().take(length.into());
                io::copy(&mut skipped, &mut io::sink()).map(|_| true)
            }
            Err(_) if self.input.fill_buf()?.is_empty() => Err(io::ErrorKind::UnexpectedEof.into()),
            Err(error) => Err(io::Error::other(format!("its zstd data cannot be read: {error}"))),
        }
    }
}

impl<R: BufRead> Read for Zstd<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.frame.can_collect() == 0 {
            if !self.advance()? {
                return Ok(0);
            }
        }
        self.frame.read(buffer)
    }
}
