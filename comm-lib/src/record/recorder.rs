//! A ring of one rank's latest operations, on all of its communicators.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use crate::group::Group;
use crate::operation::Operation;
use crate::sync::lock;

pub struct Recorder {
    capacity: usize,
    timing: bool,
    ring: Mutex<VecDeque<Record>>,
}

#[derive(Clone)]
pub struct Record {
    /// Counts the rank's records, from 0.
    pub id: u64,
    pub group: Arc<Group>,
    pub op: Operation,
    /// The communicator's counts of operations, collectives and groups of sends and receives.
    pub number: u64,
    pub collectives: u64,
    pub exchanges: u64,
    /// Whether it only marks the end of a group of sends and receives, as PyTorch's tools expect.
    pub closes_exchange: bool,
    /// The caller's id and name.
    pub thread: Arc<(i32, String)>,
    pub created: SystemTime,
    pub started: Option<SystemTime>,
    pub completed: Option<SystemTime>,
    pub duration: Option<Duration>,
}

thread_local! {
    static THREAD: Arc<(i32, String)> = Arc::new((
        rustix::thread::gettid().as_raw_nonzero().get(),
        std::thread::current().name().unwrap_or_default().to_owned(),
    ));
}

impl Record {
    pub fn new(
        group: &Arc<Group>,
        op: Operation,
        number: u64,
        collectives: u64,
        exchanges: u64,
    ) -> Self {
        Self {
            id: 0,
            group: group.clone(),
            op,
            number,
            collectives,
            exchanges,
            closes_exchange: false,
            thread: THREAD.try_with(Arc::clone).unwrap_or_default(),
            created: SystemTime::now(),
            started: None,
            completed: None,
            duration: None,
        }
    }
}

impl Recorder {
    pub fn new(capacity: usize, timing: bool) -> Self {
        Self { capacity, timing, ring: Mutex::default() }
    }

    /// Returns the ids that stand for the operation.
    pub fn add(&self, record: Record) -> Range<u64> {
        if self.capacity == 0 {
            return 0..0;
        }
        let mut ring = lock(&self.ring);
        let id = ring.back().map_or(0, |last| last.id + 1);
        if ring.len() == self.capacity {
            ring.pop_front();
        }
        ring.push_back(Record { id, ..record });
        id..id + 1
    }

    /// Adds the record that ends a group of sends and receives to the `ids` of its last one.
    pub fn close_exchange(&self, ids: &mut Range<u64>) {
        let mut last = None;
        self.change(ids.clone(), |record| last = Some(record.clone()));
        let added = last.map(|last| self.add(Record { closes_exchange: true, ..last }));
        ids.end = added.map_or(ids.end, |added| added.end);
    }

    pub fn start(&self, ids: Range<u64>) {
        self.change(ids, |record| _ = record.started.get_or_insert_with(SystemTime::now));
    }

    /// Without `took`, the duration is the time since the start was noted.
    pub fn finish(&self, ids: Range<u64>, took: Option<Duration>) {
        self.change(ids, |record| {
            let now = SystemTime::now();
            let since_start = || now.duration_since(record.started?).ok();
            record.duration = took.or_else(since_start).filter(|_| self.timing);
            record.completed = Some(now);
        });
    }

    pub fn records(&self) -> Vec<Record> {
        lock(&self.ring).iter().cloned().collect()
    }

    /// Changes the records at both ends of `ids`. Any between them are another thread's.
    fn change(&self, ids: Range<u64>, mut change: impl FnMut(&mut Record)) {
        let mut ring = lock(&self.ring);
        let oldest = ring.front().map_or(0, |oldest| oldest.id);
        let mut ids = ids;
        for id in [ids.next(), ids.next_back()].into_iter().flatten() {
            id.checked_sub(oldest).and_then(|at| ring.get_mut(at as usize)).map(&mut change);
        }
    }
}
