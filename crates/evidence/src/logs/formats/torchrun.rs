//! torchrun: its command line, its log of exits and restarts, and its final table of failures.

use std::collections::HashMap;

use rankwarden_protocol::Rank;

use super::{Format, Parser};
use crate::logs::clock::Timestamp;
use crate::logs::event::{EventKind, Parsed};
use crate::logs::line::{Line, Writer};
use crate::logs::pattern::{capture, count, number, regex, short_host};
use crate::logs::report::exit_of_code;

const MAX_TABLES: usize = 1 << 16;

pub const FORMAT: Format = Format {
    triggers: &[
        "nproc-per-node",
        "nproc_per_node",
        "restart worker group",
        "Restarting worker group",
        "closing signal",
        "(exitcode: ",
    ],
    parser: || Box::new(parse),
};

pub const TABLE: Format =
    Format { triggers: &["time      :"], parser: || Box::<Tables>::default() };

fn parse(line @ &Line { text, .. }: &Line) -> Option<Parsed> {
    let failed = regex!(r"failed \(exitcode: (-?\d{1,3})\) local_rank: (\d{1,3}) \(pid: (\d+)\)");
    let mut who = line.task();
    let kind = if let Some(pid) = capture(regex!(r"Sending process (\d+) closing signal"), text) {
        who.pid = pid.parse().ok();
        EventKind::Signalled
    } else if let Some(found) = failed.captures(text) {
        (who.local, who.pid) = (number(&found, 2), number(&found, 3));
        EventKind::Exit(exit_of_code(number(&found, 1)?))
    } else if regex!(r"will restart worker group|Restarting worker group").is_match(text) {
        EventKind::Restart
    } else {
        let per_node = count(regex!(r"--nproc[-_]per[-_]node[= ](\d{1,3})\b"), text);
        EventKind::Launch {
            per_node: per_node.filter(|n| *n > 0)?,
            nodes: count(regex!(r"--nnodes[= ](\d+)(?: |$)"), text),
            node: count(regex!(r"--node[-_]rank[= ](\d+)"), text),
        }
    };
    Some(Parsed::Statement(who, kind))
}

/// For each task, the time and the rank of the table entry that is being read, and the rank whose
/// traceback may follow.
#[derive(Default)]
struct Tables(HashMap<Option<u32>, (Option<Timestamp>, Writer, Option<Rank>)>);

impl Parser for Tables {
    fn parse(&mut self, line: &mut Line) -> Option<Parsed> {
        let row = regex!(r"^ *(time      |host      |rank      |exitcode  ): (.*)");
        let Some(found) = row.captures(line.text) else {
            // Under `@record` the table repeats each rank's traceback, indented.
            let (.., quoted) = self.0.get_mut(&line.who.label)?;
            quoted.take_if(|_| regex!(r"^(?:={20}|Traceback \(most)").is_match(line.text));
            line.quoted_rank = quoted.filter(|_| line.text.starts_with("  "));
            return None;
        };
        if self.0.len() > MAX_TABLES {
            self.0.clear();
        }
        let (at, who, quoted) = self.0.entry(line.who.label).or_insert((None, line.task(), None));
        let value = &found[2];
        match found[1].trim_end() {
            "time" => (*at, *who) = (Timestamp::opening(value), line.task()),
            "host" => who.host = Some(short_host(value.trim())),
            "rank" => {
                who.rank = count(regex!(r"^(\d+)"), value);
                who.local = count(regex!(r"local_rank: (\d{1,3})\)"), value);
                *quoted = who.rank;
            }
            _ => {
                who.pid = capture(regex!(r"pid: (\d+)"), value).and_then(|it| it.parse().ok());
                let code = capture(regex!(r"^(-?\d{1,3})"), value)?.parse().ok()?;
                line.at = line.at.or(*at);
                return Some(Parsed::Statement(who.clone(), EventKind::Exit(exit_of_code(code))));
            }
        }
        Some(Parsed::Part { lookahead: 20 })
    }
}
