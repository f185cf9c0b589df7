//! Works out which rank wrote each line of an attempt, and where each rank runs.
//!
//! Few lines give a global rank. The others give a host and a process, a local rank, a Slurm task, or
//! only their file. A line that could be from two ranks is given to neither.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ops::Range;

use rankwarden_protocol::{MAX_RANKS, MAX_RANKS_PER_SLOT, Rank};

use super::attempts::Attempt;
use super::event::{Event, EventKind};
use super::pattern::{capture, count, regex};

/// A segment's place in its attempt, and a task within it.
pub type StreamId = (usize, Option<u32>);

/// Where a rank runs.
#[derive(Debug, Default)]
pub struct Location {
    pub host: Option<String>,
    pub local: Option<u32>,
    pub pid: Option<u32>,
    pub bus: Option<String>,
}

/// The lines of one task in one segment.
#[derive(Debug, Default)]
pub struct Stream {
    pub ranks: BTreeSet<Rank>,
    pub hosts: BTreeSet<String>,
    /// Whether a launcher writes here, and so several ranks may.
    pub has_launcher: bool,
    /// Whether it holds more than a launcher's report of exits.
    pub has_output: bool,
    /// Whether PyTorch puts the global rank on its errors here.
    has_prefixes: bool,
    /// The global ranks of local rank 0 on its hosts.
    pub bases: BTreeSet<Rank>,
    /// The rank that wrote all its lines, if only one did.
    sole: Option<Rank>,
    pids: HashMap<(u32, Option<u32>), Rank>,
}

#[derive(Debug, Default)]
pub struct RankMap {
    pub world_size: u32,
    /// Whether a line gives that size, or launchers account for every rank. Otherwise it is only the
    /// highest rank that was seen.
    pub is_size_known: bool,
    /// The largest size that a line gives.
    declared_size: u32,
    pub locations: BTreeMap<Rank, Location>,
    pub streams: BTreeMap<StreamId, Stream>,
    /// Ranks on each host, where all have the same number.
    pub per_host: Option<u32>,
    /// Whether Slurm's tasks are ranks, and not launchers.
    pub tasks_are_ranks: bool,
    /// Whether some ranks have a file or a task to themselves.
    pub has_sole_writers: bool,
    /// Hosts by their addresses.
    pub addresses: HashMap<String, String>,
    processes: HashMap<(String, u32), Rank>,
    bases: HashMap<String, Rank>,
    /// Hosts on which one device number is that of several processes.
    shared_gpus: HashSet<String>,
}

pub fn events<'a>(attempt: &'a Attempt) -> impl Iterator<Item = (StreamId, &'a Event)> + Clone {
    let segments = attempt.segments.iter().enumerate();
    segments.flat_map(|(at, segment)| {
        segment.events.iter().map(move |event| ((at, event.who.label), event))
    })
}

impl RankMap {
    pub fn of(attempt: &Attempt) -> Self {
        let mut map = Self::default();
        map.measure(attempt);
        for (id, event @ Event { who, kind, .. }) in events(attempt) {
            let is_world = matches!(kind, EventKind::Comm { size, .. } if *size == map.world_size);
            let process = who.host.clone().zip(who.pid);
            let is_new = process.is_none_or(|it| !map.processes.contains_key(&it));
            let in_world = who.member.filter(|it| is_world && is_new && *it < map.world_size);
            let is_relayed = event.error().is_some_and(|error| error.is_relayed);
            if let Some(rank) = who.rank.or(in_world).filter(|_| !is_relayed) {
                map.locate(rank, id, event);
            }
        }
        map.find_sole_writers(attempt);
        for (id, event) in events(attempt).filter(|(_, event)| event.who.rank.is_none()) {
            if let Some(rank) = map.streams[&id].sole.or_else(|| map.by_process(id, event)) {
                map.locate(rank, id, event);
            }
        }
        map.fill_hosts(attempt);
        let highest = map.locations.keys().next_back();
        map.world_size = map.world_size.max(highest.map_or(0, |rank| rank + 1));
        map.is_size_known = map.declared_size == map.world_size
            || (map.per_host.is_some() && map.hosts().count() == map.world_size as usize);
        map
    }

    /// The rank that wrote a line, or that a launcher's line is about.
    pub fn rank(&self, id: StreamId, event: &Event) -> Option<Rank> {
        let (who, stream) = (&event.who, &self.streams[&id]);
        let by_local = || {
            let shares_gpus = who.host.as_ref().is_some_and(|host| self.shared_gpus.contains(host));
            let local =
                who.local.or(who.device.filter(|it| !shares_gpus && *it < MAX_RANKS_PER_SLOT))?;
            let host = who.host.as_ref().or(only(&stream.hosts));
            let base = host.and_then(|host| self.bases.get(host)).or(only(&stream.bases));
            let base = base.or_else(|| self.lowest_on_one_host(stream, event))?;
            base.checked_add(local).filter(|rank| *rank < self.world_size)
        };
        who.rank.or_else(|| self.by_process(id, event)).or(stream.sole).or_else(by_local)
    }

    /// The first rank of a launcher that reports only local ranks, if its log has one host's ranks.
    fn lowest_on_one_host<'a>(&self, stream: &'a Stream, event: &Event) -> Option<&'a Rank> {
        const GPUS_PER_HOST: u32 = 8;
        let count = stream.ranks.len() as u32;
        let is_one_host =
            stream.bases.is_empty() && stream.hosts.len() < 2 && count <= GPUS_PER_HOST;
        let lowest = stream.ranks.first()?;
        let is_whole = stream.ranks.last() == Some(&(lowest + count - 1)) && lowest % count == 0;
        let fits = event.who.local.is_some_and(|local| local < count);
        (is_one_host && is_whole && fits).then_some(lowest)
    }

    /// nccl2, and PyTorch before 2.3, give the rank within a group, which most often is the whole job.
    pub fn likely_rank(&self, id: StreamId, event: &Event) -> Option<Rank> {
        let stream = &self.streams[&id];
        let is_one_launcher = stream.has_launcher && stream.hosts.len() < 2;
        let launched = self.launched(stream).filter(|_| is_one_launcher);
        let rank = event.who.member.filter(|rank| launched.is_none_or(|it| it.contains(rank)))?;
        (!stream.has_prefixes && !is_in_subgroup(event) && event.who.pid.is_none()).then_some(rank)
    }

    /// The ranks that the launcher of a stream has started, if that is known.
    pub fn launched(&self, stream: &Stream) -> Option<Range<Rank>> {
        let base = *only(&stream.bases)?;
        Some(base..base + self.per_host?)
    }

    /// The ranks whose host is known, with that host.
    pub fn hosts(&self) -> impl Iterator<Item = (Rank, &String)> {
        self.locations.iter().filter_map(|(rank, it)| Some((*rank, it.host.as_ref()?)))
    }

    pub fn on_host(&self, host: &str) -> Vec<Rank> {
        self.hosts().filter(|(_, it)| *it == host).map(|(rank, _)| rank).collect()
    }

    fn by_process(&self, id: StreamId, event: &Event) -> Option<Rank> {
        let (who, stream) = (&event.who, &self.streams[&id]);
        let pid = who.pid?;
        let host = who.host.as_ref().or(only(&stream.hosts));
        let by_host = host.and_then(|host| self.processes.get(&(host.clone(), pid)));
        by_host.or(stream.pids.get(&(pid, who.local)).filter(|_| who.host.is_none())).copied()
    }

    /// Notes the job's size, and what each stream is like.
    fn measure(&mut self, attempt: &Attempt) {
        let mut devices = HashMap::new();
        for (id, event) in events(attempt) {
            let (who, stream) = (&event.who, self.streams.entry(id).or_default());
            let is_of_any_host =
                matches!(event.kind, EventKind::Tasks { .. } | EventKind::FinalReport);
            stream.hosts.extend(who.host.clone().filter(|_| !is_of_any_host));
            let size = match &event.kind {
                EventKind::WorldSize { world: size } | EventKind::Comm { size, .. } => *size,
                EventKind::Launch { nodes, per_node, node } => {
                    self.per_host = Some(*per_node);
                    let node = node.or(nodes.filter(|nodes| *nodes == 1).map(|_| 0));
                    let base = node.map(|node| node * per_node);
                    stream.bases.extend(base.filter(|it| *it < MAX_RANKS));
                    nodes.unwrap_or(0) * per_node
                }
                EventKind::Address(address) => {
                    self.addresses.extend(who.host.clone().map(|host| (address.clone(), host)));
                    0
                }
                _ => 0,
            };
            self.declared_size = self.declared_size.max(size);
            let late =
                if let EventKind::Late { ranks, .. } = &event.kind { &ranks[..] } else { &[] };
            let size = late.iter().chain(&who.rank).fold(size, |size, rank| size.max(rank + 1));
            self.world_size = self.world_size.max(if size <= MAX_RANKS { size } else { 0 });
            stream.has_launcher |=
                matches!(event.kind, EventKind::Signalled | EventKind::Launch { .. })
                    || (matches!(event.kind, EventKind::Exit(_)) && who.local.is_some());
            let is_report = matches!(
                event.kind,
                EventKind::Signalled | EventKind::FinalReport | EventKind::Restart
            );
            stream.has_output |= !event.is_ending() && !is_report;
            stream.has_prefixes |= who.rank.is_some() && who.member.is_some() && event.is_fatal();
            if let (Some(host), Some(device), Some(pid)) = (&who.host, who.device, who.pid)
                && *devices.entry((host, device)).or_insert(pid) != pid
            {
                self.shared_gpus.insert(host.clone());
            }
        }
    }

    fn locate(&mut self, rank: Rank, id: StreamId, event: &Event) {
        let (who, location) = (&event.who, self.locations.entry(rank).or_default());
        let stream = self.streams.entry(id).or_default();
        stream.ranks.insert(rank);
        location.host = location.host.take().or(who.host.clone());
        location.local = location.local.or(who.local);
        location.pid = location.pid.or(who.pid);
        if let EventKind::Comm { bus, .. } = &event.kind {
            location.bus = location.bus.take().or(bus.clone());
        }
        stream.bases.extend(who.local.and_then(|local| rank.checked_sub(local)));
        stream.pids.extend(who.pid.map(|pid| ((pid, who.local), rank)));
        self.processes.extend(who.host.clone().zip(who.pid).map(|process| (process, rank)));
    }

    /// One rank's name in a file proves little, since often only rank 0 prints. The file's name,
    /// the task's number or a sibling file of the next rank must agree.
    fn find_sole_writers(&mut self, attempt: &Attempt) {
        let fits = |stream: &Stream, rank: Rank| {
            !stream.has_launcher && stream.ranks.iter().all(|it| *it == rank)
        };
        let mut labelled =
            self.streams.iter().filter_map(|((_, label), stream)| Some((stream, (*label)?)));
        self.tasks_are_ranks = labelled.all(|(stream, label)| fits(stream, label))
            && !self.streams.values().any(|it| it.has_launcher)
            && !events(attempt).any(|(_, it)| matches!(it.kind, EventKind::Restart))
            && !has_ranks_beyond_tasks(attempt);
        let alone: HashSet<_> =
            self.streams.values().filter_map(|stream| only(&stream.ranks).copied()).collect();
        let has_sibling =
            |rank: &Rank| alone.contains(&(rank + 1)) || alone.contains(&rank.wrapping_sub(1));
        for ((at, label), stream) in &mut self.streams {
            let file = &attempt.segments[*at].file;
            let path = regex!(r"(?i)(?:local|node)[-_]?rank").replace_all(file, "");
            let named = count(regex!(r"(?i)rank[-_=.]?(\d+)"), &path);
            let by_task = label.filter(|_| self.tasks_are_ranks);
            let sole = by_task
                .or(named.filter(|it| fits(stream, *it)))
                .or(only(&stream.ranks).copied().filter(has_sibling));
            // torchrun's own layout has a folder for each local rank.
            let is_workers = regex!(r"attempt_\d+/\d+/[^/]*$").is_match(file);
            let sole = sole.or(only(&stream.ranks).copied().filter(|_| is_workers));
            stream.sole = sole.filter(|rank| fits(stream, *rank));
            self.has_sole_writers |= stream.sole.is_some();
        }
    }

    /// Launchers number their ranks in one run, so one rank of a host places the others.
    fn fill_hosts(&mut self, attempt: &Attempt) {
        for ((at, _), stream) in &self.streams {
            let origin = attempt.segments[*at].origin.as_ref();
            let is_one_host = stream.sole.is_some() || origin.is_some();
            let host = only(&stream.hosts).filter(|_| is_one_host).or(origin);
            for rank in &stream.ranks {
                let location = self.locations.entry(*rank).or_default();
                location.host = location.host.take().or_else(|| host.cloned());
            }
        }
        for (_, event) in events(attempt).filter(|_| self.tasks_are_ranks) {
            let EventKind::Tasks { tasks, .. } = &event.kind else { continue };
            for task in tasks {
                let location = self.locations.entry(*task).or_default();
                location.host = location.host.take().or_else(|| event.who.host.clone());
            }
        }
        for (rank, location) in &self.locations {
            let base = location.local.and_then(|local| rank.checked_sub(local));
            self.bases.extend(location.host.clone().zip(base));
        }
        let bases: BTreeSet<_> = self.bases.values().copied().collect();
        let mut terminated: HashMap<_, HashSet<u32>> = HashMap::new();
        for (id, event) in events(attempt)
            .filter(|(_, it)| matches!(it.kind, EventKind::Signalled | EventKind::Exit(_)))
        {
            // Several launchers may share a file. Each puts its own process number on its lines.
            let launcher = capture(regex!(r"^[WE]\d{4} [\d:.]+ (\d+) "), &event.text);
            terminated.entry((id, launcher)).or_default().extend(event.who.pid);
        }
        let alone = terminated.iter().filter(|((id, _), _)| self.streams[id].hosts.len() < 2);
        let processes = alone.map(|(_, pids)| pids.len() as u32).max();
        let locals = self.locations.values().filter_map(|location| Some(location.local? + 1)).max();
        let size = processes.max(locals).filter(|size| (1..=MAX_RANKS_PER_SLOT).contains(size));
        let size = self.per_host.or(size.filter(|size| bases.iter().all(|base| base % size == 0)));
        self.per_host = size;
        let Some(size) = size else { return };
        for (host, base) in &self.bases {
            for rank in *base..(base + size).min(MAX_RANKS) {
                self.locations.entry(rank).or_default().host.get_or_insert_with(|| host.clone());
            }
        }
    }
}

/// Whether a line names another process group than the default one.
pub fn is_in_subgroup(event: &Event) -> bool {
    regex!(r"\[PG (?:ID )?[1-9]|\]\[name=(?:[^0]|0[^\]])|keys: /default_pg/+[1-9]")
        .is_match(&event.text)
}

/// Whether a rank has failed whose number is higher than that of any task that srun reports.
fn has_ranks_beyond_tasks(attempt: &Attempt) -> bool {
    let tasks = events(attempt).filter_map(|(_, event)| match &event.kind {
        EventKind::Tasks { tasks, .. } => tasks.iter().max(),
        _ => None,
    });
    let failed = events(attempt)
        .filter(|(_, it)| it.who.label.is_none() && it.error().is_some_and(|it| it.is_uncaught));
    tasks.max().is_some_and(|task| failed.filter_map(|(_, it)| it.who.rank).any(|it| it > *task))
}

pub fn only<T: Ord>(set: &BTreeSet<T>) -> Option<&T> {
    set.first().filter(|_| set.len() == 1)
}
