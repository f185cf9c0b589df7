//! Looks into running ranks without pausing them: how much they work, and where their Python is.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rankwarden_protocol::{Rank, ThreadStack};
use tokio::sync::oneshot::{self, error::TryRecvError};
use tokio::time::{Instant, timeout_at};

use super::output::CATCH_UP;
use super::procfs::{self, Table};
use super::trees::{Tree, Trees};
use super::{gpu_load, sockets, stacks};
use crate::detached;
use crate::link::{Observation, Request, Target, Work, Writes};

/// Reading a process can block for as long as it is stuck in the kernel.
const DEADLINE: Duration = Duration::from_millis(1500);
const RAS_PORT: u16 = 28028;

type StackReading = oneshot::Receiver<Option<Vec<ThreadStack>>>;

/// Stacks that are still being read, and that come with a later status.
#[derive(Default)]
pub struct PendingStacks {
    /// On a busy machine, one can take longer than the deadline.
    ranks: BTreeMap<Rank, StackReading>,
    /// Those of data loaders' workers, of which a rank can have many.
    workers: BTreeMap<Rank, oneshot::Receiver<Vec<ThreadStack>>>,
}

/// Finds out what was asked for. What is not read in time is left out.
pub async fn observe(
    trees: Trees,
    request: Request,
    readings: &mut PendingStacks,
) -> BTreeMap<Rank, Observation> {
    let Request { mut targets, all_threads, .. } = request;
    targets.retain(|rank, _| trees.ranks.contains_key(rank));
    let (trees, deadline) = (Arc::new(trees), Instant::now() + DEADLINE);
    let mut found: BTreeMap<_, _> =
        targets.keys().map(|rank| (*rank, Observation::default())).collect();
    // One that is no longer asked for may show a rank that has moved on since.
    let mut earlier = std::mem::take(&mut readings.ranks);
    let mut stacks = BTreeMap::new();
    for (rank, target) in targets.iter().filter(|(_, target)| target.stack.is_some()) {
        let start = || readings.start(&trees, *rank, target.clone());
        stacks.insert(*rank, earlier.remove(rank).unwrap_or_else(start));
    }
    if targets.values().any(|target| target.measure || target.writers.is_some()) {
        let (trees, targets) = (trees.clone(), targets.clone());
        let measuring = detached(move || measure(&trees, &targets));
        if let Ok(Ok(measured)) = timeout_at(deadline, measuring).await {
            found = measured;
        }
    }
    let caught_up_at = Instant::now() + CATCH_UP;
    for (rank, observation) in &mut found {
        let (target, output) = (&targets[rank], &trees.ranks[rank].output);
        if target.has_failed {
            output.catch_up(caught_up_at).await;
        }
        observation.output = target.output.then(|| output.tail());
        observation.workers = readings.take_workers(*rank);
        let Some(mut reading) = stacks.remove(rank) else { continue };
        let Ok(threads) = timeout_at(deadline, &mut reading).await else {
            readings.ranks.insert(*rank, reading);
            continue;
        };
        let threads = threads.ok().flatten().unwrap_or_default();
        observation.stack = Some(threads.first().map(|it| it.frames.clone()).unwrap_or_default());
        if all_threads {
            observation.threads = threads;
        }
    }
    found
}

impl PendingStacks {
    fn start(&mut self, trees: &Arc<Trees>, rank: Rank, target: Target) -> StackReading {
        let trees = trees.clone();
        let (tell_workers, workers) = oneshot::channel();
        self.workers.entry(rank).or_insert(workers);
        detached(move || {
            let tree = &trees.ranks[&rank];
            let table = Table::under(tree.roots.clone());
            let own = trees.own(tree, &table);
            let pid = target.stack?.into_iter().find(|pid| own.contains(pid))?;
            let threads = stacks::threads(pid, &target.trainers)?;
            if !tell_workers.is_closed()
                && threads.first().is_some_and(|it| stacks::waits_for_data_loader(&it.frames))
            {
                let children: Vec<_> =
                    table.below(pid).into_iter().filter(|it| own.contains(it)).collect();
                drop(detached(move || tell_workers.send(stacks::busy_workers(&children))));
            }
            Some(threads)
        })
    }

    fn take_workers(&mut self, rank: Rank) -> Option<Vec<ThreadStack>> {
        let read = self.workers.get_mut(&rank)?.try_recv();
        if read == Err(TryRecvError::Empty) {
            return None;
        }
        self.workers.remove(&rank);
        Some(read.unwrap_or_default())
    }
}

/// Where a running rank's own RAS thread listens. Another job's may have the same port.
pub async fn ras(trees: Trees) -> Option<SocketAddr> {
    let find = move || {
        let table = Table::read();
        let pids =
            trees.ranks.values().flat_map(|tree| &tree.roots).flat_map(|root| table.below(*root));
        let port = std::env::var("NCCL_RAS_ADDR").ok();
        let port = port.and_then(|address| address.rsplit_once(':')?.1.parse().ok());
        let listeners = sockets::listeners(port.unwrap_or(RAS_PORT));
        let mut files = pids.flat_map(procfs::open_files);
        files.find_map(|file| listeners.get(&procfs::socket_inode(&file)?).copied())
    };
    timeout_at(Instant::now() + DEADLINE, detached(find)).await.ok()?.ok()?
}

fn measure(trees: &Trees, targets: &BTreeMap<Rank, Target>) -> BTreeMap<Rank, Observation> {
    let table = LazyCell::new(|| trees.table());
    let traffic = LazyCell::new(|| sockets::traffic(trees.master_port));
    let mut all = BTreeMap::new();
    for (rank, target) in targets {
        let tree = &trees.ranks[rank];
        let pids = if target.measure { trees.working_for(tree, &table) } else { None };
        let work = pids.map(|pids| work(tree, &pids, &traffic));
        let writes = target.writers.as_ref().map(|pids| writes(tree, pids));
        all.insert(*rank, Observation { work, writes, ..Observation::default() });
    }
    all
}

fn work(tree: &Tree, pids: &[u32], traffic: &sockets::Traffic) -> Work {
    let (mut work, mut files) = (Work::default(), BTreeSet::new());
    for output in [&tree.output].into_iter().chain(&tree.shared_output) {
        work.printed += output.total();
        work.held_up |= output.is_writing();
    }
    for pid in pids {
        procfs::add_work(*pid, &mut work);
        files.extend(procfs::open_files(*pid));
    }
    work.uses_gpu = files.contains(Path::new("/dev/nvidiactl")) && gpu_load::is_any_busy();
    for (sent, received) in files.iter().filter_map(|it| traffic.get(&procfs::socket_inode(it)?)) {
        (work.sent, work.received) = (work.sent + sent, work.received + received);
    }
    work
}

fn writes(tree: &Tree, pids: &[u32]) -> Writes {
    let mut writes = Writes::default();
    for pid in pids {
        procfs::add_writes(*pid, &mut writes);
    }
    writes.by_main_threads = writes.by_main_threads.saturating_sub(tree.output.total());
    writes
}
