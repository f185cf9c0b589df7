//! Open MPI's report of a rank that a signal killed.

use rankwarden_protocol::Exit;

use super::Format;
use crate::logs::event::{EventKind, Parsed};
use crate::logs::line::{Line, Writer};
use crate::logs::pattern::{number, regex, short_host};

pub const FORMAT: Format = Format { triggers: &["exited on signal"], parser: || Box::new(parse) };

fn parse(line: &Line) -> Option<Parsed> {
    let report =
        regex!(r"process rank (\d{1,6}) with PID \d+ on node ([\w.-]+) exited on signal (\d+)");
    let found = report.captures(line.text)?;
    let who = Writer { rank: number(&found, 1), host: Some(short_host(&found[2])), ..line.task() };
    Some(Parsed::Statement(who, EventKind::Exit(Exit::Signal(number(&found, 3)?))))
}
