//! Lines with a structure of their own: who is who, who exited, and what timed out.

use rankwarden_protocol::{Exit, MAX_RANKS, TimedOut, parse_rank_ranges};

use super::clock::{SECOND, Stamp};
use super::event::What;
use super::line::Who;
use super::pattern::{capture, count, number, regex, short_host};

/// Every line that the readers know by its structure holds one of these, in any case.
pub const TRIGGERS: &[&str] = &[
    "world_size",
    "world size",
    "MEMBER: ",
    " - Init ",
    "Bootstrap : Using",
    "Bootstrap: Using",
    "nproc-per-node",
    "nproc_per_node",
    "restart worker group",
    "Restarting worker group",
    "closing signal",
    "(exitcode: ",
    "time      :",
    "srun: ",
    "exited on signal",
    "terminated with ",
    "last enqueued",
    "Traceback (most recent",
    "Exception ignored",
    "Exception in thread",
    "above exception",
    "what():",
    "Aborting process on rank",
    "nccl hit async error",
    "event query: ",
    " panicked at ",
    "NVRM: ",
];

/// Reads such a line, and adds to `who` what it says of its subject.
pub fn recognise(text: &str, who: &mut Who) -> Option<What> {
    nccl(text, who)
        .or_else(|| watchdog(text, who))
        .or_else(|| launcher(text, who))
        .or_else(|| slurm(text, who))
        .or_else(|| greeting(text, who))
}

fn nccl(text: &str, who: &mut Who) -> Option<What> {
    who.pid?;
    if let Some(address) = capture(regex!(r"Bootstrap ?: Using [^ :]+:([\w.:]+)"), text) {
        return Some(What::Address(address.into()));
    }
    let found = regex!(r"comm 0x\w+ rank (\d{1,6}) nranks (\d{1,6}) .* - Init ").captures(text)?;
    who.member = number(&found, 1);
    let bus =
        capture(regex!(r" busId (\w+)"), text).and_then(|id| u64::from_str_radix(id, 16).ok());
    let bus =
        bus.map(|id| format!("{:04x}:{:02x}:{:02x}", id >> 20, id >> 12 & 0xff, id >> 4 & 0xff));
    Some(What::Comm { size: number(&found, 2)?, bus })
}

fn watchdog(text: &str, who: &Who) -> Option<What> {
    let group = || {
        let group = regex!(r"\[PG (?:ID \d+ PG GUID )?([^ (\]]+)");
        capture(group, text).map(str::to_owned)
    };
    let work = regex!(
        r"operation timeout: WorkNCCL\(SeqNum=(\d+), OpType=(\w+)(?:, NumelIn=(\d+), NumelOut=(\d+))?"
    );
    if let Some(found) = work.captures(text) {
        let work = TimedOut {
            group: group(),
            member: who.member,
            seq: number(&found, 1)?,
            op: found[2].into(),
            elements: number(&found, 3).zip(number(&found, 4)),
        };
        let waited =
            capture(regex!(r"ran for (\d{1,10}) milli"), text).and_then(|it| it.parse().ok());
        return Some(What::TimedOut { work, waited: waited.unwrap_or(0) });
    }
    let counters =
        regex!(r"ast enqueued (?:NCCL )?work: (-?\d+), last completed (?:NCCL )?work: (-?\d+)");
    let found = counters.captures(text)?;
    let failed = capture(regex!(r"at (?:NCCL )?work(?: sequence id)?: (\d+)"), text);
    Some(What::Progress {
        group: group()?,
        failed: failed.and_then(|seq| seq.parse().ok()),
        enqueued: number(&found, 1)?,
        completed: number(&found, 2)?,
    })
}

fn launcher(text: &str, who: &mut Who) -> Option<What> {
    let mut subject = Who { label: who.label, ..Who::default() };
    let what = if let Some(pid) = capture(regex!(r"Sending process (\d+) closing signal"), text) {
        subject.pid = pid.parse().ok();
        What::Dismissal
    } else if let Some(found) =
        regex!(r"failed \(exitcode: (-?\d{1,3})\) local_rank: (\d{1,3}) \(pid: (\d+)\)")
            .captures(text)
    {
        (subject.local, subject.pid) = (number(&found, 2), number(&found, 3));
        What::Exit(exit(number(&found, 1)?))
    } else if let Some(found) =
        regex!(r"process (\d{1,3}) terminated with (?:signal SIG(\w+)|exit code (\d+))")
            .captures(text)
    {
        subject.local = number(&found, 1);
        let by_signal = found.get(2).and_then(|name| signal(name.as_str()));
        What::Exit(by_signal.or(number(&found, 3).map(Exit::Code))?)
    } else if let Some(found) =
        regex!(r"process rank (\d{1,6}) with PID \d+ on node ([\w.-]+) exited on signal (\d+)")
            .captures(text)
    {
        (subject.rank, subject.host) = (number(&found, 1), Some(short_host(&found[2])));
        What::Exit(Exit::Signal(number(&found, 3)?))
    } else if regex!(r"will restart worker group|Restarting worker group").is_match(text) {
        What::Restart
    } else {
        What::Launch {
            per_node: count(regex!(r"--nproc[-_]per[-_]node[= ](\d{1,3})\b"), text)
                .filter(|n| *n > 0)?,
            nodes: count(regex!(r"--nnodes[= ](\d+)(?: |$)"), text),
            node: count(regex!(r"--node[-_]rank[= ](\d+)"), text),
        }
    };
    *who = subject;
    Some(what)
}

fn slurm(text: &str, who: &mut Who) -> Option<What> {
    if regex!(r"srun: (?:Terminating|Job step aborted|forcing job termination|Force Terminated)")
        .is_match(text)
    {
        return Some(What::Teardown);
    }
    let found = regex!(r"srun: error: ([\w.-]+): tasks? ([\d,-]+): (.*)").captures(text)?;
    let how = &found[3];
    let exit = match capture(regex!(r"exit code (\d+)"), how) {
        Some(code) => Exit::Code(code.parse().ok()?),
        None => signal(how)?,
    };
    who.host = Some(short_host(&found[1]));
    // One node's tasks; a longer list is garbage.
    let is_short = regex!(r"^(?:\d{1,6}(?:-\d{1,6})?,?){1,128}$").is_match(&found[2]);
    let spans = found[2].split(',').filter_map(|run| run.split_once('-'));
    let span: u32 = spans
        .filter(|_| is_short)
        .filter_map(|(from, to)| to.parse::<u32>().ok()?.checked_sub(from.parse().ok()?))
        .fold(0, u32::saturating_add);
    (is_short && span < 256).then(|| What::Tasks {
        tasks: parse_rank_ranges(&found[2]).into_iter().filter(|it| *it < MAX_RANKS).collect(),
        exit,
        out_of_memory: how.starts_with("Out Of Memory"),
    })
}

/// Programs open with a line that gives the world size, and most often their rank and host.
fn greeting(text: &str, who: &mut Who) -> Option<What> {
    let world = regex!(r#"(?i)(?:^|[^\w-])world[_ ]size["']?[ .:=]+(\d+)|MEMBER: \d+/(\d+)"#);
    let world = count(world, text).filter(|world| *world > 0)?;
    let part = regex!(r"(?i)(?:local|group|parallel|node|tp|dp|pp) world[_ ]size");
    if part.is_match(text) {
        return None;
    }
    let local = regex!(r#"(?i)local[-_ ]rank["']?[ :=]+(\d{1,3})\b"#);
    let rest = regex!(r"(?i)(?:local|node|group)[-_ ]rank").replace_all(text, "");
    let rank = regex!(r#"(?i)(?:\b|global_)rank["']?[ :=]+(\d+)"#);
    who.rank = who.rank.or(count(rank, &rest)).filter(|rank| *rank < world);
    who.local = count(local, text).or(who.local);
    let host = regex!(
        r"\b(?:(?:host|hostname|node)[=:] ?|on (?:host |node )?)([A-Za-z][\w.-]*[\d-][\w.-]*)"
    );
    who.host = capture(host, text).filter(|it| !it.starts_with("rank")).map(short_host);
    Some(What::Hello { world })
}

/// Python gives a signal as a negative code.
fn exit(code: i32) -> Exit {
    if code < 0 { Exit::Signal(-code) } else { Exit::Code(code) }
}

/// A signal by its short name or by its description.
fn signal(name: &str) -> Option<Exit> {
    const NAMES: [(&str, &str, i32); 8] = [
        ("ILL", "Illegal instruction", 4),
        ("ABRT", "Aborted", 6),
        ("BUS", "Bus error", 7),
        ("FPE", "Floating point", 8),
        ("KILL", "Killed", 9),
        ("KILL", "Out Of Memory", 9),
        ("SEGV", "Segmentation fault", 11),
        ("TERM", "Terminated", 15),
    ];
    let found = NAMES.iter().find(|(short, long, _)| name == *short || name.starts_with(long));
    found.map(|(.., number)| Exit::Signal(*number))
}

/// How long a watchdog says that it has been stuck, in milliseconds.
pub fn stuck_for(text: &str) -> i64 {
    count(regex!(r"got stuck for (\d+) seconds"), text).map_or(0, |it| i64::from(it) * SECOND)
}

/// Whether nccl2 says that an operation has failed, or that it aborts the process for that.
pub fn is_nccl2_failure(text: &str) -> bool {
    regex!(
        r"\[TC\]\S* (?:Aborting process on rank |Operation timed out after |nccl hit async error|CUDA error during \w+ event query: )"
    )
    .is_match(text)
}

/// How many milliseconds a timeout of Gloo or of nccl2 says that it waited.
pub fn timed_out_after(text: &str) -> Option<i64> {
    let found =
        regex!(r"(?:Timed out waiting|timed out after) (\d{1,10}) ?(ms|milli|s)").captures(text)?;
    Some(number::<i64>(&found, 1)? * if &found[2] == "s" { SECOND } else { 1 })
}

/// One entry of the table of failures that torchrun ends with.
#[derive(Default)]
pub struct Summary {
    pub at: Option<Stamp>,
    pub who: Who,
}

impl Summary {
    /// Takes a line. `Some` if it belongs to the table, with the exit once the entry is complete.
    pub fn take(&mut self, text: &str) -> Option<Option<Exit>> {
        let found =
            regex!(r"^ *(time      |host      |rank      |exitcode  ): (.*)").captures(text)?;
        let value = &found[2];
        match found[1].trim_end() {
            "time" => *self = Self { at: Stamp::opening(value), ..Self::default() },
            "host" => self.who.host = Some(short_host(value.trim())),
            "rank" => {
                self.who.rank = count(regex!(r"^(\d+)"), value);
                self.who.local = count(regex!(r"local_rank: (\d{1,3})\)"), value);
            }
            _ => {
                self.who.pid = capture(regex!(r"pid: (\d+)"), value).and_then(|it| it.parse().ok());
                let code = capture(regex!(r"^(-?\d{1,3})"), value).and_then(|it| it.parse().ok());
                return Some(code.map(exit));
            }
        }
        Some(None)
    }
}
