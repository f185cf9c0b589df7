//! With a chained plugin, one handle must stand for two. These tables hold the pairs, without locks.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use crate::handle::{Handle, HandleKind};

/// NCCL never says when it is done with an event's handle, so the oldest is forgotten. This is
/// several times the events of a full CUDA launch queue.
const EVENTS: usize = 1 << 18;
const CONTEXTS: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pair {
    pub ours: Handle,
    /// Null if the chained plugin has no part in it.
    pub theirs: Handle,
}

/// Zeroed memory, which costs nothing until a plugin is chained.
static EVENT_CELLS: [Cell; EVENTS] = [const { Cell::empty() }; EVENTS];
static CONTEXT_CELLS: [Cell; CONTEXTS] = [const { Cell::empty() }; CONTEXTS];
static NEXT_KEY: AtomicU64 = AtomicU64::new(1);

struct Cell {
    /// 0 while the cell is free or being rewritten.
    key: AtomicU64,
    ours: AtomicU64,
    theirs: AtomicU64,
}

impl Cell {
    const fn empty() -> Self {
        Self { key: AtomicU64::new(0), ours: AtomicU64::new(0), theirs: AtomicU64::new(0) }
    }

    fn of(cells: &'static [Self], key: u64) -> &'static Self {
        &cells[key as usize % cells.len()]
    }

    fn fill(&self, key: u64, pair: Pair) {
        self.ours.store(pair.ours.0, Relaxed);
        self.theirs.store(pair.theirs.0, Relaxed);
        self.key.store(key, Release);
    }

    fn read(&self, key: u64) -> Option<Pair> {
        let before = self.key.load(Acquire);
        let pair = Pair {
            ours: Handle(self.ours.load(Relaxed)),
            theirs: Handle(self.theirs.load(Relaxed)),
        };
        fence(Acquire);
        (before == key && self.key.load(Relaxed) == key).then_some(pair)
    }
}

/// One handle for an event. Most events matter to one side only, and need no cell.
#[inline]
pub fn join_event(pair: Pair) -> Handle {
    if pair.theirs == Handle::NULL {
        return pair.ours;
    }
    if pair.ours == Handle::IGNORED && pair.theirs.number(HandleKind::Foreign).is_some() {
        return pair.theirs;
    }
    let key = NEXT_KEY.fetch_add(1, Relaxed);
    let cell = Cell::of(&EVENT_CELLS, key);
    cell.key.store(0, Relaxed);
    fence(Release);
    cell.fill(key, pair);
    Handle::new(HandleKind::PairedEvent, key)
}

/// One handle for a communicator, until it is [`release`]d. `None` if too many are open.
pub fn join_context(pair: Pair) -> Option<Handle> {
    let keys = (0..CONTEXTS).map(|_| NEXT_KEY.fetch_add(1, Relaxed));
    let mut claimed = keys.filter(|key| {
        Cell::of(&CONTEXT_CELLS, *key).key.compare_exchange(0, *key, Acquire, Relaxed).is_ok()
    });
    let key = claimed.next()?;
    Cell::of(&CONTEXT_CELLS, key).fill(key, pair);
    Some(Handle::new(HandleKind::PairedContext, key))
}

pub fn release(context: Handle) {
    if let Some(key) = context.number(HandleKind::PairedContext) {
        let _ = Cell::of(&CONTEXT_CELLS, key).key.compare_exchange(key, 0, Release, Relaxed);
    }
}

/// The two sides of a context, if the chained plugin has one. Its own may be null.
#[inline]
pub fn split_context(context: Handle) -> Option<Pair> {
    context
        .number(HandleKind::PairedContext)
        .and_then(|key| Cell::of(&CONTEXT_CELLS, key).read(key))
}

/// The two sides of any event's handle.
#[inline]
pub fn split_event(handle: Handle) -> Pair {
    if handle.number(HandleKind::Foreign).is_some() {
        return Pair { ours: Handle::IGNORED, theirs: handle };
    }
    let paired = handle
        .number(HandleKind::PairedEvent)
        .and_then(|key| Cell::of(&EVENT_CELLS, key).read(key));
    paired.unwrap_or(Pair { ours: handle, theirs: Handle::NULL })
}
