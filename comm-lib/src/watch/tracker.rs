//! Follows one communicator's operations from issue to end, in its queue, the flight recorder and the
//! health page. No lock here is held during a call into CUDA, NCCL or a socket.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rankwarden_page::{CommInfo, Page, Token};
use rankwarden_protocol::{FaultKind, Trace};

use super::failure::FailureState;
use super::queue::OpQueue;
use super::{Runtime, Watched};
use crate::Error;
use crate::group::Group;
use crate::operation::Operation;
use crate::record::{GroupStatus, Record};
use crate::sync::lock;

/// A wait on a GPU spins this long. After that it sleeps, so that a stalled rank looks idle.
const SPIN: Duration = Duration::from_millis(2);
const LONGEST_NAP: Duration = Duration::from_millis(2);

pub struct Tracker {
    pub runtime: Arc<Runtime>,
    pub group: Arc<Group>,
    pub(super) engine: Arc<dyn Watched>,
    pub(super) state: Mutex<TrackerState>,
    pub(super) changed: Condvar,
    /// Whether there is a failure, readable without the lock.
    pub(super) failing: AtomicBool,
    /// Its place on the runtime's page, unless the plugin records it.
    pub(super) slot: Option<Token>,
}

#[derive(Default)]
pub struct TrackerState {
    pub queue: OpQueue,
    pub failure: Option<FailureState>,
}

impl Tracker {
    pub fn new(runtime: Arc<Runtime>, group: Arc<Group>, engine: Arc<dyn Watched>) -> Arc<Self> {
        let info =
            CommInfo { id: group.id, name: &group.name, size: group.size(), rank: group.rank };
        let page = runtime.page.as_ref().filter(|_| engine.plugin_trace().is_none());
        let slot = page.and_then(|page| page.open(info).ok());
        let (state, changed, failing) = Default::default();
        let tracker = Arc::new(Self { runtime, group, engine, state, changed, failing, slot });
        tracker.runtime.register(&tracker);
        tracker
    }

    /// Notes the operations of one group, sends and receives last, and returns the first's number.
    pub fn issue(self: &Arc<Self>, ops: impl Iterator<Item = Operation>) -> Result<u64, Error> {
        let mut state = lock(&self.state);
        if let Some(error) = self.runtime.poisoned() {
            drop(state);
            let error = self.give_up(error);
            self.runtime.poison(None);
            return Err(error);
        }
        let first = state.queue.issued() + 1;
        if state.failure.as_mut().is_some_and(|failure| !failure.wants_next_call()) {
            return Err(self.outcome(state));
        }
        let queue = &mut state.queue;
        let mut in_exchange = false;
        for op in ops {
            let is_p2p = op.kind.is_point_to_point();
            let mut entry = queue.count(op, is_p2p && !in_exchange);
            in_exchange = is_p2p;
            let number = queue.issued() + 1;
            let record = Record::new(&self.group, op, number, entry.collectives, entry.exchanges);
            entry.records = self.runtime.recorder.add(record);
            entry.token = self.page().and_then(|(page, slot)| match is_p2p {
                true => page.issue_to_peer(slot, op.signature(), 1),
                false => page.issue(slot, entry.nth - 1, op.signature(), 1),
            });
            queue.pending.push_back(entry);
        }
        if let Some(last) = queue.pending.back_mut().filter(|_| in_exchange) {
            self.runtime.recorder.close_exchange(&mut last.records);
        }
        if state.failure.is_some() { Err(self.outcome(state)) } else { Ok(first) }
    }

    /// How many operations have been issued.
    pub fn issued(&self) -> u64 {
        lock(&self.state).queue.issued()
    }

    /// Notes that an operation has begun to run, and returns its place on the page.
    pub fn start(&self, number: u64) -> Option<(&Page, Token)> {
        let state = lock(&self.state);
        let entry = state.queue.get(number)?;
        self.runtime.recorder.start(entry.records.clone());
        let (page, token) = (self.page()?.0, entry.token?);
        page.start(token);
        Some((page, token))
    }

    /// Notes that all operations up to `last` have finished, the last group of them in `took`.
    ///
    /// Aborted kernels finish too, so nothing counts as finished after a failure.
    pub fn finish(&self, last: u64, took: Option<Duration>) {
        let mut state = lock(&self.state);
        while state.failure.is_none()
            && state.queue.finished < last
            && let Some(entry) = state.queue.pending.pop_front()
        {
            state.queue.finished += 1;
            self.runtime.recorder.finish(entry.records, took);
            self.page().zip(entry.token).inspect(|((page, _), token)| page.finish_part(*token));
        }
        drop(state);
        self.changed.notify_all();
    }

    /// Polls the engine.
    pub fn refresh(self: &Arc<Self>) {
        if !self.is_failing()
            && let Err(error) = self.engine.poll(self)
        {
            self.fail(error);
        }
    }

    /// Waits until all operations up to `last` have finished.
    pub fn wait(self: &Arc<Self>, last: u64) -> Result<(), Error> {
        let began = Instant::now();
        loop {
            self.refresh();
            let state = lock(&self.state);
            if state.queue.finished >= last {
                return Ok(());
            } else if state.failure.is_some() {
                return Err(self.outcome(state));
            } else if !self.engine.needs_polling() {
                drop(self.changed.wait(state));
            } else if began.elapsed() > SPIN {
                drop(self.changed.wait_timeout(state, (began.elapsed() / 32).min(LONGEST_NAP)));
            } else {
                drop(state);
                std::thread::yield_now();
            }
        }
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_over(&self, last: u64) -> bool {
        let state = lock(&self.state);
        state.queue.finished >= last || state.failure.as_ref().is_some_and(|f| f.is_handled)
    }

    #[inline]
    pub fn is_failing(&self) -> bool {
        self.failing.load(Acquire)
    }

    /// The failure, if there is one, once it has been dealt with.
    pub fn health(&self) -> Result<(), Error> {
        if self.is_failing() { Err(self.outcome(lock(&self.state))) } else { Ok(()) }
    }

    /// Waits out an injected delay or stall of the whole operation.
    pub fn hold(&self, number: u64) -> Result<(), Error> {
        let fired = self.runtime.injector.at_call(number, FaultKind::holds);
        let Some(kind) = self.runtime.announce(fired) else { return Ok(()) };
        let time = if let FaultKind::Delay(time) = kind { time } else { Duration::MAX };
        drop(self.changed.wait_timeout_while(lock(&self.state), time, |s| s.failure.is_none()));
        if self.is_failing() { Err(Error::Aborted) } else { Ok(()) }
    }

    /// The error for a NaN at `index` of what operation `number` sends.
    pub fn nan(&self, number: u64, index: u64) -> Error {
        let operation = lock(&self.state).queue.get(number).map(|op| op.describe(&self.group));
        let operation = operation.unwrap_or_else(|| "a CUDA graph".into());
        Error::Nan { rank: self.runtime.config.rank, operation, index }
    }

    pub fn status(&self) -> GroupStatus {
        let queue = &lock(&self.state).queue;
        let unfinished = queue.pending.iter().filter(|entry| !entry.op.kind.is_point_to_point());
        let completed = queue.collectives - unfinished.count() as u64;
        GroupStatus { group: self.group.clone(), enqueued: queue.collectives, completed }
    }

    pub fn trace(&self) -> Option<Trace> {
        self.page().map_or_else(|| self.engine.plugin_trace(), |(page, slot)| page.trace(slot))
    }

    pub(super) fn page(&self) -> Option<(&Page, Token)> {
        self.runtime.page.as_deref().zip(self.slot)
    }

    /// Waits until the failure has been dealt with.
    pub(super) fn outcome(&self, state: MutexGuard<'_, TrackerState>) -> Error {
        let is_open =
            |state: &mut TrackerState| state.failure.as_ref().is_some_and(|f| !f.is_handled);
        let state = self.changed.wait_while(state, is_open).unwrap_or_else(PoisonError::into_inner);
        if !state.queue.pending.is_empty() {
            self.runtime.poison(None);
        }
        state.failure.as_ref().map_or(Error::Aborted, |failure| failure.error.clone())
    }
}
