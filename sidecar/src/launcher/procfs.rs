//! What `/proc` and `wait` say about processes. A process can vanish at any moment, so whatever
//! cannot be read is left out.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rankwarden_protocol::Exit;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};
use rustix::time::{ClockId, clock_gettime};

use crate::files_in;
use crate::link::{Thread, Usage, Work, Writes};

/// Threads that poll or spin while they wait, by the start of their names. What they do is no sign
/// that the rank is getting anywhere.
const WAITING_THREADS: [&str; 5] = ["NCCL", "pt_nccl", "pt_tcpstore", "cuda", "rankwarden"];

/// Every process's children.
pub struct Table(BTreeMap<u32, Vec<u32>>);

impl Table {
    pub fn read() -> Self {
        let mut children: BTreeMap<u32, Vec<u32>> = BTreeMap::new();
        for dir in files_in(Path::new("/proc")) {
            if let Some(pid) = number(&dir)
                && let Some(stat) = Stat::read(&dir)
            {
                children.entry(stat.parent).or_default().push(pid);
            }
        }
        Self(children)
    }

    /// The part below `roots`, which takes no longer on a crowded machine. The kernel's lists can miss
    /// a child while another ends, so this is for measuring, and never for killing.
    pub fn under(roots: impl IntoIterator<Item = u32>) -> Self {
        let (mut children, mut open) = (BTreeMap::new(), Vec::from_iter(roots));
        if open.contains(&0) || !Path::new("/proc/thread-self/children").exists() {
            return Self::read();
        }
        while let Some(pid) = open.pop() {
            children.entry(pid).or_insert_with(|| {
                let threads = files_in(Path::new(&format!("/proc/{pid}/task")));
                let lists = threads.filter_map(|it| fs::read_to_string(it.join("children")).ok());
                let listed = lists.collect::<Vec<_>>().join(" ");
                let mut own: Vec<_> =
                    listed.split_whitespace().flat_map(str::parse::<u32>).collect();
                // Some kernels list a process's children under each of its threads.
                own.sort_unstable();
                own.dedup();
                open.extend(&own);
                own
            });
        }
        Self(children)
    }

    pub fn children(&self, pid: u32) -> &[u32] {
        self.0.get(&pid).map_or(&[], Vec::as_slice)
    }

    pub fn with_descendants(&self, root: u32) -> Vec<u32> {
        [vec![root], self.below(root)].concat()
    }

    /// All descendants of `root`.
    pub fn below(&self, root: u32) -> Vec<u32> {
        let mut found = self.children(root).to_vec();
        let mut next = 0;
        // The table is not read in one instant, so a reused id could make a loop through the root.
        while let Some(pid) = found.get(next).copied() {
            found.extend(self.children(pid).iter().filter(|child| **child != root));
            next += 1;
        }
        found
    }
}

/// Kills this process's children, but for those to `spare`, and returns how many there were.
///
/// Only children are safe to kill by id: nobody else can reap them, so their ids cannot be reused.
/// A subreaper inherits their children in turn, and so ends a whole tree by repeating this.
pub fn kill_children(spare: impl Fn(u32) -> bool) -> usize {
    let table = Table::read();
    let doomed = table.children(std::process::id()).iter().filter(|pid| !spare(**pid));
    doomed
        .filter_map(|pid| Pid::from_raw(*pid as i32))
        .inspect(|pid| _ = kill_process(*pid, Signal::KILL))
        .count()
}

/// Reaps every child that has ended, and returns whether any child is left.
pub fn reap(mut ended: impl FnMut(Pid, Exit)) -> bool {
    loop {
        match wait(WaitOptions::NOHANG) {
            Ok(Some((pid, status))) => {
                let signal = status.terminating_signal().map(Exit::Signal);
                ended(pid, signal.unwrap_or(Exit::Code(status.exit_status().unwrap_or(1))));
            }
            Ok(None) => return true,
            Err(_) => return false,
        }
    }
}

/// Whether this process was started with `signal` ignored.
pub fn ignores(signal: Signal) -> bool {
    has_signal(&fs::read_to_string("/proc/self/status").unwrap_or_default(), "SigIgn:", signal)
}

/// Whether this process has a controlling terminal, and may read from it. A group whose leader is
/// outside our PID namespace has the number 0, which rustix's `getpgrp` does not allow for.
pub fn is_in_foreground() -> bool {
    Stat::read(Path::new("/proc/self")).is_some_and(|it| it.is_in_foreground)
}

fn has_signal(status: &str, mask: &str, signal: Signal) -> bool {
    let mask = field(status, mask).and_then(|mask| u64::from_str_radix(mask, 16).ok());
    mask.is_some_and(|mask| mask >> (signal.as_raw() - 1) & 1 == 1)
}

/// The letter of its state, as `ps` shows it.
pub fn state(pid: u32) -> Option<char> {
    Some(Stat::read(Path::new(&format!("/proc/{pid}")))?.state)
}

/// Its name, as `ps` shows it.
pub fn name(pid: u32) -> Option<String> {
    Some(Stat::read(Path::new(&format!("/proc/{pid}")))?.name)
}

/// Its resident bytes, less those of files, which it shares with others.
pub fn own_memory(pid: u32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let size = field(&status, "RssAnon:").or(field(&status, "VmRSS:"));
    size.and_then(|it| it.strip_suffix(" kB")?.parse::<u64>().ok()).unwrap_or(0) * 1024
}

/// Adds one process's part to `work`.
pub fn add_work(pid: u32, work: &mut Work) {
    let dir = PathBuf::from(format!("/proc/{pid}"));
    let Some(stat) = Stat::read(&dir) else { return };
    let mut total = usage(&dir, stat.ticks + stat.children_ticks);
    let since_boot = Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default();
    for thread in files_in(&dir.join("task")) {
        let Some((id, its)) = number(&thread).zip(Stat::read(&thread)) else { continue };
        let usage = usage(&thread, its.ticks);
        // A thread that was never named has its process's name.
        if its.name != stat.name && WAITING_THREADS.iter().any(|name| its.name.starts_with(name)) {
            total = total.minus(usage);
            continue;
        }
        let times = fs::read_to_string(thread.join("schedstat")).unwrap_or_default();
        let awake = times.split_whitespace().take(2).flat_map(str::parse::<u64>).sum();
        work.threads.push(Thread {
            id,
            process: pid,
            age: since_boot.saturating_sub(duration(its.start_ticks)),
            awake: Duration::from_nanos(awake),
            usage,
            runnable: matches!(its.state, 'R' | 'D'),
        });
    }
    work.total = work.total.plus(total);
    let status = fs::read_to_string(dir.join("status")).unwrap_or_default();
    work.handles_sigterm |= has_signal(&status, "SigCgt:", Signal::TERM);
    // A tracer in another PID namespace shows only in the state.
    if stat.state == 't' || field(&status, "TracerPid:").is_some_and(|tracer| tracer != "0") {
        work.traced.push(pid);
    }
    if matches!(stat.state, 'T' | 't') {
        work.stopped.push(pid);
    }
}

/// Adds one process's part to `writes`.
pub fn add_writes(pid: u32, writes: &mut Writes) {
    let count = |path: String, name| {
        let text = fs::read_to_string(path).unwrap_or_default();
        field(&text, name).and_then(|bytes| bytes.parse::<u64>().ok()).unwrap_or(0)
    };
    writes.to_files += count(format!("/proc/{pid}/io"), "write_bytes:");
    writes.by_main_threads += count(format!("/proc/{pid}/task/{pid}/io"), "wchar:");
}

/// What its descriptors lead to.
pub fn open_files(pid: u32) -> impl Iterator<Item = PathBuf> {
    files_in(Path::new(&format!("/proc/{pid}/fd"))).filter_map(|fd| fs::read_link(fd).ok())
}

pub fn socket_inode(file: &Path) -> Option<u32> {
    file.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
}

/// Pages of a mapped file show only in the counts of the block layer.
fn usage(dir: &Path, ticks: u64) -> Usage {
    let text = fs::read_to_string(dir.join("io")).unwrap_or_default();
    let sum = |names: [&str; 2]| {
        names.iter().filter_map(|name| field(&text, name)?.parse::<u64>().ok()).sum()
    };
    let (read, written) = (sum(["rchar:", "read_bytes:"]), sum(["wchar:", "write_bytes:"]));
    Usage { cpu: duration(ticks), read, written }
}

fn duration(ticks: u64) -> Duration {
    Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second())
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(name)).map(str::trim)
}

fn number(dir: &Path) -> Option<u32> {
    dir.file_name()?.to_str()?.parse().ok()
}

#[derive(Debug, PartialEq)]
struct Stat {
    name: String,
    state: char,
    parent: u32,
    is_in_foreground: bool,
    ticks: u64,
    children_ticks: u64,
    start_ticks: u64,
}

impl Stat {
    fn read(dir: &Path) -> Option<Self> {
        Self::parse(&String::from_utf8_lossy(&fs::read(dir.join("stat")).ok()?))
    }

    /// See proc_pid_stat(5). The name may itself hold spaces and brackets.
    fn parse(text: &str) -> Option<Self> {
        let (name, rest) = text.split_once('(')?.1.rsplit_once(')')?;
        let fields: Vec<_> = rest.split_whitespace().collect();
        let at = |index: usize| fields.get(index)?.parse::<u64>().ok();
        Some(Self {
            name: name.to_owned(),
            state: fields.first()?.chars().next()?,
            parent: at(1)? as u32,
            is_in_foreground: at(2).is_some_and(|group| group != 0 && Some(group) == at(5)),
            ticks: at(11)? + at(12)?,
            children_ticks: at(13)? + at(14)?,
            start_ticks: at(19)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_of_any_thread_is_found_below_its_process() {
        let mut child = std::process::Command::new("sleep").arg("999").spawn().unwrap();
        let own = std::process::id();
        let is_found = (0..9).any(|_| Table::under([own]).below(own).contains(&child.id()));
        child.kill().and_then(|()| child.wait()).unwrap();
        assert!(is_found);
    }

    #[test]
    fn a_name_cannot_pass_for_other_fields() {
        let stat =
            Stat::parse("7 (a) T 1 (b) S 3 7 7 0 -1 0 0 0 0 0 10 5 2 1 20 0 1 0 99").unwrap();
        assert_eq!(
            stat,
            Stat {
                name: "a) T 1 (b".into(),
                state: 'S',
                parent: 3,
                is_in_foreground: false,
                ticks: 15,
                children_ticks: 3,
                start_ticks: 99
            }
        );
    }
}
