//! Small tools for threads that must never wait without a deadline.

use std::sync::mpsc::{RecvTimeoutError, sync_channel};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

/// How often a wait that nothing wakes checks whether to stop.
pub const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Locks, even after a panic elsewhere: the evidence is wanted most then.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts a thread that nobody joins.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().name(format!("rw-{name}")).spawn(body).map(drop)
}

/// Runs `body` on its own thread, and abandons it if it takes longer than `limit`.
pub fn within<T: Send + 'static>(
    limit: Duration,
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let deadline = Deadline::after(limit);
    until(|| deadline.left().is_err(), name, body)
}

/// Runs `body` on its own thread, and abandons it once `gives_up` returns true.
pub fn until<T: Send + 'static>(
    gives_up: impl Fn() -> bool,
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let (done, result) = sync_channel(1);
    spawn(name, move || _ = done.send(body())).ok()?;
    loop {
        match result.recv_timeout(POLL_INTERVAL) {
            Err(RecvTimeoutError::Timeout) if !gives_up() => {}
            result => return result.ok(),
        }
    }
}

/// Something that happens once.
#[derive(Default)]
pub struct Latch {
    open: Mutex<bool>,
    opened: Condvar,
}

impl Latch {
    pub fn open(&self) {
        *lock(&self.open) = true;
        self.opened.notify_all();
    }

    /// Returns whether it opened in time.
    pub fn wait(&self, limit: Duration) -> bool {
        let waited = self.opened.wait_timeout_while(lock(&self.open), limit, |open| !*open);
        *waited.unwrap_or_else(PoisonError::into_inner).0
    }
}

/// A time limit that has begun to run. Unlike an `Instant`, it can be any distance away.
#[derive(Clone, Copy)]
pub struct Deadline {
    began: Instant,
    limit: Duration,
}

impl Deadline {
    pub fn after(limit: Duration) -> Self {
        Self { began: Instant::now(), limit }
    }

    pub fn left(self) -> io::Result<Duration> {
        let left = self.limit.checked_sub(self.began.elapsed()).filter(|left| !left.is_zero());
        left.ok_or_else(|| io::ErrorKind::TimedOut.into())
    }
}
