//! Looks into running ranks without pausing them: how much they work, and where their Python is.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use py_spy::config::LockingStrategy;
use rankwarden_protocol::{Frame, Rank, truncate};
use tokio::time::{Instant, timeout_at};

use super::procfs::{self, Table};
use super::trees::Trees;
use super::{assets, sockets};
use crate::detached;
use crate::link::{Status, Work};

/// Reading a process can block for as long as it is stuck in the kernel.
const DEADLINE: Duration = Duration::from_millis(1500);
const RAS_PORT: u16 = 28028;
const MAX_FRAMES: usize = 64;
const MAX_SOURCE_BYTES: u64 = 4 << 20;

/// Adds the work and the stacks that were asked for. What is not read in time is left out.
pub async fn add_to(
    status: &mut Status,
    trees: Trees,
    measure: Vec<Rank>,
    stacks: Vec<(Rank, Vec<u32>)>,
) {
    let deadline = Instant::now() + DEADLINE;
    let read_stack = |(rank, candidates): (Rank, Vec<u32>)| {
        let tree = trees.ranks.get(&rank)?.clone();
        let read = move || {
            let own = tree.own(&Table::under([tree.keeper]));
            stack(candidates.into_iter().find(|pid| own.contains(pid))?)
        };
        Some((rank, detached(read)))
    };
    let stacks: Vec<_> = stacks.into_iter().filter_map(read_stack).collect();
    if !measure.is_empty()
        && let Ok(Ok(mut works)) =
            timeout_at(deadline, detached(move || work(&trees, &measure))).await
    {
        status.ranks.iter_mut().for_each(|rank| rank.work = works.remove(&rank.rank));
    }
    for (rank, reading) in stacks {
        if let Ok(frames) = timeout_at(deadline, reading).await
            && let Some(status) = status.ranks.iter_mut().find(|status| status.rank == rank)
        {
            status.stack = Some(frames.ok().flatten().unwrap_or_default());
        }
    }
}

/// Where a running rank's own RAS thread listens. Another job's may have the same port.
pub async fn ras(trees: Trees) -> Option<SocketAddr> {
    let find = move || {
        let table = Table::read();
        let pids = trees.ranks.values().flat_map(|tree| table.below(tree.keeper));
        let port = std::env::var("NCCL_RAS_ADDR").ok();
        let port = port.and_then(|address| address.rsplit_once(':')?.1.parse().ok());
        let listeners = sockets::listeners(port.unwrap_or(RAS_PORT));
        pids.flat_map(procfs::socket_inodes).find_map(|inode| listeners.get(&inode).copied())
    };
    timeout_at(Instant::now() + DEADLINE, detached(find)).await.ok()?.ok()?
}

fn work(trees: &Trees, ranks: &[Rank]) -> BTreeMap<Rank, Work> {
    let table = Table::under(trees.ranks.values().map(|tree| tree.keeper));
    let sockets = sockets::traffic(trees.master_port);
    let measure = |rank: &Rank| {
        let tree = trees.ranks.get(rank)?;
        let printed = tree.output.total();
        let mut work = Work { printed, held_up: tree.output.is_writing(), ..Work::default() };
        let mut inodes = std::collections::BTreeSet::new();
        for pid in trees.working_for(tree, &table) {
            procfs::add_work(pid, &mut work);
            inodes.extend(procfs::socket_inodes(pid));
        }
        work.written = work.written.saturating_sub(printed);
        // An inner launcher may be passing the rank's output on.
        if let Some((_, shared)) = &tree.inner {
            work.printed += shared.total();
            work.held_up |= shared.is_writing();
        }
        work.transferred = inodes.iter().filter_map(|inode| sockets.get(inode)).sum();
        Some((*rank, work))
    };
    ranks.iter().filter_map(measure).collect()
}

/// The main thread's stack, read from the process's memory, so the GIL does not matter.
fn stack(pid: u32) -> Option<Vec<Frame>> {
    let config = py_spy::Config {
        blocking: LockingStrategy::NonBlocking,
        full_filenames: true,
        ..Default::default()
    };
    let mut spy = py_spy::PythonSpy::new(pid as py_spy::Pid, &config).ok()?;
    // A running interpreter can change under the reader.
    let threads = (0..5).find_map(|_| spy.get_stack_traces().ok())?;
    // The interpreter lists its newest thread first.
    let main =
        threads.iter().find(|thread| thread.os_thread_id == Some(pid.into())).or(threads.last())?;
    let frame = |frame: &py_spy::Frame| Frame {
        file: truncate(&frame.filename, 512),
        line: frame.line.max(0) as u32,
        function: truncate(&frame.name, 128),
        code: None,
    };
    let own = main.frames.iter().filter(|frame| !assets::is_shim(&frame.filename));
    let mut frames: Vec<_> = own.take(MAX_FRAMES).map(frame).collect();
    if let Some(innermost) = frames.first_mut() {
        innermost.code = source_line(pid, innermost);
    }
    Some(frames)
}

fn source_line(pid: u32, frame: &Frame) -> Option<String> {
    let path = std::path::Path::new(&format!("/proc/{pid}/cwd")).join(&frame.file);
    path.metadata().ok().filter(|file| file.is_file() && file.len() <= MAX_SOURCE_BYTES)?;
    let source = std::fs::read(path).ok()?;
    let line = source.split(|byte| *byte == b'\n').nth((frame.line as usize).checked_sub(1)?)?;
    Some(truncate(String::from_utf8_lossy(line).trim(), 200))
}
