//! srun's reports on how tasks ended.

use rankwarden_protocol::{Exit, MAX_RANKS, parse_rank_ranges};

use super::Format;
use crate::logs::event::{EventKind, Parsed};
use crate::logs::line::{Line, Writer};
use crate::logs::pattern::{capture, regex, short_host, signal};

/// A report lists the tasks of one node. A longer list is garbage.
const MAX_TASKS: u32 = 384;

pub const FORMAT: Format = Format { triggers: &["srun: "], parser: || Box::new(parse) };

fn parse(&Line { text, ref who, .. }: &Line) -> Option<Parsed> {
    if regex!(r"srun: (?:Terminating|Job step aborted|forcing job termination|Force Terminated)")
        .is_match(text)
    {
        return Some(Parsed::Statement(who.clone(), EventKind::Teardown));
    }
    let found = regex!(r"srun: error: ([\w.-]+): tasks? ([\d,-]+): (.*)").captures(text)?;
    let (list, how) = (&found[2], &found[3]);
    let exit = match capture(regex!(r"exit code (\d+)"), how) {
        Some(code) => Exit::Code(code.parse().ok()?),
        None => signal(how)?,
    };
    let mut length = 0_u32;
    for range in list.split(',') {
        let (from, to) = range.split_once('-').unwrap_or((range, range));
        let more = to.parse::<u32>().ok()?.checked_sub(from.parse().ok()?)?;
        length = length.saturating_add(more).saturating_add(1);
    }
    if length > MAX_TASKS {
        return None;
    }
    let tasks = parse_rank_ranges(list).into_iter().filter(|task| *task < MAX_RANKS).collect();
    let kind = EventKind::Tasks { tasks, exit, out_of_memory: how.starts_with("Out Of Memory") };
    Some(Parsed::Statement(Writer { host: Some(short_host(&found[1])), ..who.clone() }, kind))
}

/// Whether slurmstepd cancels a step, and gives no reason. It does so to the steps that still run in the
/// background when the batch script ends. A cancelled job gets a line of its own.
pub fn only_ends_a_step(text: &str) -> bool {
    regex!(r"\*\*\* STEP \S+ ON \S+ CANCELLED AT \S+ \*\*\*").is_match(text)
}

/// The time in slurmstepd's line about a cancelled job. `None` for any other line.
pub fn cancelled_at(text: &str) -> Option<&str> {
    capture(regex!(r"CANCELLED AT ?(\S*)"), text)
}
