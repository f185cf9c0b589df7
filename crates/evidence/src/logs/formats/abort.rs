//! Native code that ends its process: C++ aborts, Rust panics and fatal log lines.

use super::Format;
use crate::logs::event::{ErrorKind, Parsed};
use crate::logs::line::Line;
use crate::logs::pattern::regex;

pub const FORMAT: Format = Format {
    triggers: &[
        "what():",
        "thread terminated with exception",
        "following async exception",
        " panicked at ",
        "Terminating process because",
    ],
    parser: || Box::new(parse),
};

fn parse(line: &Line) -> Option<Parsed> {
    let fatal = regex!(
        r"what\(\): |thread terminated with exception|following async exception|thread '.*' panicked at |Terminating process because"
    );
    // Two watchdogs that abort at once cut each other's `what()` off, but each has logged its error.
    let is_abort = || regex!(r"what\(\): |thread terminated with exception").is_match(line.text);
    let kind = || if is_abort() { ErrorKind::Abort } else { ErrorKind::Exception };
    fatal.is_match(line.text).then(|| Parsed::fatal(line, kind()))
}

/// The error itself, without the text that PyTorch's watchdog puts before it.
pub fn without_wrapper(text: &str) -> &str {
    text.split_once("thread terminated with exception: ").map_or(text, |(_, error)| error)
}
