//! Looks into running ranks without pausing them: how much they work, and where their Python is.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use rankwarden_protocol::{Rank, ThreadStack};
use tokio::sync::oneshot::{self, error::TryRecvError};
use tokio::time::{Instant, timeout_at};

use super::procfs::{self, Table};
use super::trees::Trees;
use super::{gpu_load, sockets, stacks};
use crate::detached;
use crate::link::{Request, Status, Work, Writes};

/// Reading a process can block for as long as it is stuck in the kernel.
const DEADLINE: Duration = Duration::from_millis(1500);
const RAS_PORT: u16 = 28028;

/// Stacks that are still being read, and that come with a later status.
#[derive(Default)]
pub struct Readings {
    /// On a busy machine, one can take longer than the deadline.
    ranks: BTreeMap<Rank, oneshot::Receiver<Option<Vec<ThreadStack>>>>,
    /// Those of data loaders' workers, of which a rank can have many.
    workers: BTreeMap<Rank, oneshot::Receiver<Vec<ThreadStack>>>,
}

impl Readings {
    fn add_workers(&mut self, status: &mut Status) {
        for rank in &mut status.ranks {
            let Some(reading) = self.workers.get_mut(&rank.rank) else { continue };
            match reading.try_recv() {
                Err(TryRecvError::Empty) => continue,
                read => rank.workers = Some(read.unwrap_or_default()),
            }
            self.workers.remove(&rank.rank);
        }
    }
}

/// Adds the work and the stacks that were asked for. What is not read in time is left out.
pub async fn add_to(status: &mut Status, trees: Trees, request: Request, readings: &mut Readings) {
    readings.add_workers(status);
    // One that is no longer asked for may show a rank that has moved on since.
    let mut earlier = std::mem::take(&mut readings.ranks);
    let Request { measure, stacks, all_threads, writers, .. } = request;
    let deadline = Instant::now() + DEADLINE;
    let read_stack = |(rank, candidates): (Rank, Vec<u32>)| {
        if let Some(reading) = earlier.remove(&rank) {
            return Some((rank, reading));
        }
        let tree = trees.ranks.get(&rank)?.clone();
        let (tell_workers, reading) = oneshot::channel();
        readings.workers.entry(rank).or_insert(reading);
        let read = move || {
            let table = Table::under([tree.reaper]);
            let own = tree.own(&table);
            let pid = candidates.into_iter().find(|pid| own.contains(pid))?;
            let threads = stacks::threads(pid)?;
            if !tell_workers.is_closed()
                && threads.first().is_some_and(|main| stacks::waits_for_data_loader(&main.frames))
            {
                let children = table.below(pid);
                drop(detached(move || tell_workers.send(stacks::busy_workers(&children))));
            }
            Some(threads)
        };
        Some((rank, detached(read)))
    };
    let stacks: Vec<_> = stacks.into_iter().filter_map(read_stack).collect();
    let is_asked = !measure.is_empty() || !writers.is_empty();
    let read = move || (work(&trees, &measure), writes(&trees, &writers));
    if is_asked && let Ok(Ok((mut works, mut writes))) = timeout_at(deadline, detached(read)).await
    {
        for rank in &mut status.ranks {
            (rank.work, rank.writes) = (works.remove(&rank.rank), writes.remove(&rank.rank));
        }
    }
    for (rank, mut reading) in stacks {
        let Ok(threads) = timeout_at(deadline, &mut reading).await else {
            readings.ranks.insert(rank, reading);
            continue;
        };
        if let Some(status) = status.ranks.iter_mut().find(|status| status.rank == rank) {
            let threads = threads.ok().flatten().unwrap_or_default();
            status.stack =
                Some(threads.first().map(|main| main.frames.clone()).unwrap_or_default());
            if all_threads {
                status.threads = threads;
            }
        }
    }
}

/// Where a running rank's own RAS thread listens. Another job's may have the same port.
pub async fn ras(trees: Trees) -> Option<SocketAddr> {
    let find = move || {
        let table = Table::read();
        let pids = trees.ranks.values().flat_map(|tree| table.below(tree.reaper));
        let port = std::env::var("NCCL_RAS_ADDR").ok();
        let port = port.and_then(|address| address.rsplit_once(':')?.1.parse().ok());
        let listeners = sockets::listeners(port.unwrap_or(RAS_PORT));
        let mut files = pids.flat_map(procfs::open_files);
        files.find_map(|file| listeners.get(&procfs::socket_inode(&file)?).copied())
    };
    timeout_at(Instant::now() + DEADLINE, detached(find)).await.ok()?.ok()?
}

fn work(trees: &Trees, ranks: &[Rank]) -> BTreeMap<Rank, Work> {
    if ranks.is_empty() {
        return BTreeMap::new();
    }
    let table = Table::under(trees.ranks.values().map(|tree| tree.reaper));
    let sockets = sockets::traffic(trees.master_port);
    let measure = |rank: &Rank| {
        let tree = trees.ranks.get(rank)?;
        let printed = tree.output.total();
        let mut work = Work { printed, held_up: tree.output.is_writing(), ..Work::default() };
        let mut files = std::collections::BTreeSet::new();
        for pid in trees.working_for(tree, &table) {
            procfs::add_work(pid, &mut work);
            files.extend(procfs::open_files(pid));
        }
        work.uses_gpu = files.contains(Path::new("/dev/nvidiactl")) && gpu_load::is_any_busy();
        // An inner launcher may be passing the rank's output on.
        if let Some((_, shared)) = &tree.inner {
            work.printed += shared.total();
            work.held_up |= shared.is_writing();
        }
        for (sent, received) in
            files.iter().filter_map(|it| sockets.get(&procfs::socket_inode(it)?))
        {
            (work.sent, work.received) = (work.sent + sent, work.received + received);
        }
        Some((*rank, work))
    };
    ranks.iter().filter_map(measure).collect()
}

fn writes(trees: &Trees, writers: &[(Rank, Vec<u32>)]) -> BTreeMap<Rank, Writes> {
    let count = |(rank, pids): &(Rank, Vec<u32>)| {
        let mut writes = Writes::default();
        pids.iter().for_each(|pid| procfs::add_writes(*pid, &mut writes));
        let printed = trees.ranks.get(rank)?.output.total();
        writes.by_main_threads = writes.by_main_threads.saturating_sub(printed);
        Some((*rank, writes))
    };
    writers.iter().filter_map(count).collect()
}
