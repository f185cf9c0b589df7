//! nccl2, PyTorch's second NCCL backend. It throws nothing: it logs a failure, and aborts later.

use super::Format;
use crate::logs::event::{ErrorKind, Parsed};
use crate::logs::line::Line;
use crate::logs::pattern::regex;

pub const FORMAT: Format = Format {
    triggers: &["Aborting process on rank", "timed out after", "hit async error", "event query: "],
    parser: || Box::new(parse),
};

fn parse(line: &Line) -> Option<Parsed> {
    let failure = regex!(
        r"\[TC\]\S* (?:Aborting process on rank |Operation timed out after |nccl hit async error|CUDA error during \w+ event query: )"
    );
    let aborts = failure.find(line.text)?.as_str().contains("Aborting");
    Some(Parsed::fatal(line, if aborts { ErrorKind::DelayedAbort } else { ErrorKind::Operation }))
}
