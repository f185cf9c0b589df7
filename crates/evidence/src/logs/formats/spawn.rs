//! The report of `torch.multiprocessing.spawn` on a rank that exited without an exception.

use rankwarden_protocol::Exit;

use super::Format;
use crate::logs::event::{EventKind, Parsed};
use crate::logs::line::{Line, Writer};
use crate::logs::pattern::{number, regex, signal};

pub const FORMAT: Format = Format { triggers: &["terminated with "], parser: || Box::new(parse) };

fn parse(line: &Line) -> Option<Parsed> {
    let report = regex!(r"process (\d{1,3}) terminated with (?:signal SIG(\w+)|exit code (\d+))");
    let found = report.captures(line.text)?;
    let by_signal = found.get(2).and_then(|name| signal(name.as_str()));
    let exit = by_signal.or(number(&found, 3).map(Exit::Code))?;
    Some(Parsed::Statement(
        Writer { local: number(&found, 1), ..line.task() },
        EventKind::Exit(exit),
    ))
}
