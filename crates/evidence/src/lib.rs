//! Turns what programs leave behind into evidence. It states facts and blames nobody.

mod bundle;
mod flight_recorder;
pub mod logs;
mod pickle;
mod secrets;

use std::io::Read;

pub use bundle::{Bundle, BundleError};
pub use flight_recorder::{
    Dump, DumpError, DumpReader, Joined, LogFacts, MAX_DUMP_BYTES, Summary, call_sites, join,
};
pub use secrets::{Secrets, Texts};

/// Turns a text file into UTF-8 without a byte order mark. UTF-16 is recognised by its mark.
pub fn decode(input: impl Read) -> impl Read {
    encoding_rs_io::DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input)
}
