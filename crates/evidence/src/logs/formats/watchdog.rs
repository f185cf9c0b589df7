//! PyTorch's NCCL watchdog: which collective timed out, and how far each rank had come.

use rankwarden_protocol::TimedOut;

use super::Format;
use crate::logs::clock::SECOND;
use crate::logs::event::{EventKind, Parsed};
use crate::logs::line::Line;
use crate::logs::pattern::{capture, count, number, regex};

pub const FORMAT: Format =
    Format { triggers: &["operation timeout", "last enqueued"], parser: || Box::new(parse) };

fn parse(&Line { text, ref who, .. }: &Line) -> Option<Parsed> {
    let group = || capture(regex!(r"\[PG (?:ID \d+ PG GUID )?([^ (\]]+)"), text).map(str::to_owned);
    let timeout = regex!(
        r"operation timeout: WorkNCCL\(SeqNum=(\d+), OpType=(\w+)(?:, NumelIn=(\d+), NumelOut=(\d+))?"
    );
    let counters =
        regex!(r"ast enqueued (?:NCCL )?work: (-?\d+), last completed (?:NCCL )?work: (-?\d+)");
    let kind = if let Some(found) = timeout.captures(text) {
        let waited = capture(regex!(r"ran for (\d{1,10}) milli"), text);
        EventKind::TimedOut(TimedOut {
            group: group(),
            member: who.member,
            seq: number(&found, 1)?,
            op: found[2].into(),
            elements: number(&found, 3).zip(number(&found, 4)),
            waited: waited.and_then(|it| it.parse().ok()).unwrap_or(0),
        })
    } else {
        let found = counters.captures(text)?;
        let failed = capture(regex!(r"at (?:NCCL )?work(?: sequence id)?: (\d+)"), text);
        EventKind::Progress {
            group: group()?,
            failed: failed.and_then(|seq| seq.parse().ok()),
            enqueued: number(&found, 1)?,
            completed: number(&found, 2)?,
        }
    };
    Some(Parsed::Statement(who.clone(), kind))
}

/// How long a watchdog says that it has been stuck, in milliseconds.
pub fn stuck_for(text: &str) -> i64 {
    count(regex!(r"got stuck for (\d+) seconds"), text).map_or(0, |it| i64::from(it) * SECOND)
}

/// How many milliseconds a timeout of Gloo or of nccl2 says that it waited.
pub fn timed_out_after(text: &str) -> Option<i64> {
    let found =
        regex!(r"(?:Timed out waiting|timed out after) (\d{1,10}) ?(ms|milli|s)").captures(text)?;
    Some(number::<i64>(&found, 1)? * if &found[2] == "s" { SECOND } else { 1 })
}
