//! One NCCL communicator: how it is made, and who may touch it when.
//!
//! Abort and destroy free it, so they must exclude both the watchdog's polls and the program's calls.
//! A call can block, though, as when a first collective waits to connect to a rank that never comes.

use std::ffi::{CString, c_int};
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::thread;
use std::time::Duration;

use cudarc::driver::CudaContext;
use rankwarden_protocol::tag_name;

use super::cuda;
use super::library::{Comm, CommConfig, IN_PROGRESS, Library, UniqueId};
use crate::setup::GroupSetup;
use crate::sync::{Deadline, lock, until};
use crate::{Error, log};

/// A call that has not returned by then is blocked.
const CALL_RETURNS: Duration = Duration::from_millis(500);
/// Time for a non-blocking start that has timed out to abort itself.
const CLEANING_UP: Duration = Duration::from_secs(2);
const SHRINK_ABORT: c_int = 1;

pub struct Handle {
    pub library: &'static Library,
    /// `None` once it is freed. A poll holds this lock.
    comm: Mutex<Option<Comm>>,
    /// A call holds this one.
    turn: Mutex<()>,
    /// Whoever frees it holds this one.
    ending: Mutex<()>,
    /// Whether calls can return before NCCL is ready for the next.
    nonblocking: AtomicBool,
    pub interrupted: AtomicBool,
    abandoned: AtomicBool,
    name: CString,
}

impl Handle {
    /// Builds a communicator of all the group's members.
    pub fn build(
        library: &'static Library,
        context: &Arc<CudaContext>,
        setup: &mut GroupSetup,
    ) -> Result<Self, Error> {
        let (size, rank) = (setup.group.size() as c_int, setup.group.rank as c_int);
        let mut id = UniqueId([0; 128]);
        if rank == 0 {
            // SAFETY: it writes one id.
            library.check("making an id", unsafe { (library.get_unique_id)(&mut id) })?;
        }
        let id = UniqueId(setup.share(id.0)?[0]);
        Self::make(library, context, setup, move |comm, config| {
            // SAFETY: `comm` and the name in `config` outlive the communicator.
            let code = unsafe {
                match library.init_with_config {
                    Some(init) => init(comm.as_ptr().cast(), size, id, rank, config),
                    None => (library.init)(comm.as_ptr().cast(), size, id, rank),
                }
            };
            library.check("starting", code).map(|()| code)
        })
    }

    /// Whether NCCL can shrink it, as far as this rank can tell.
    pub fn can_shrink(&self) -> bool {
        self.library.shrink.is_some() && lock(&self.comm).is_some_and(|c| self.status(c) == 0)
    }

    /// Stops its operations, and makes a communicator without the ranks `lost`.
    pub fn shrink(
        self: &Arc<Self>,
        lost: &[u32],
        context: &Arc<CudaContext>,
        setup: &GroupSetup,
    ) -> Result<Self, Error> {
        let shrink = self.library.shrink.ok_or_else(|| self.library.too_old("shrink", "2.27"))?;
        let (parent, deadline) = (self.clone(), setup.deadline);
        let mut lost: Vec<_> = lost.iter().map(|rank| *rank as c_int).collect();
        Self::make(self.library, context, setup, move |child, config| {
            let (_turn, comm) = parent.enter()?;
            let (ranks, count) = (lost.as_mut_ptr(), lost.len() as c_int);
            // SAFETY: the parent is ours for the turn; `child` and the name outlive the child.
            let code =
                unsafe { shrink(comm, ranks, count, child.as_ptr().cast(), config, SHRINK_ABORT) };
            parent.complete("shrinking", comm, code, || deadline.left().is_err()).map(|()| code)
        })
    }

    /// A blocking start cannot be cancelled, so it runs on a thread that can be abandoned.
    fn make(
        library: &'static Library,
        context: &Arc<CudaContext>,
        setup: &GroupSetup,
        begin: impl FnOnce(&'static AtomicUsize, &mut CommConfig) -> Result<c_int, Error>
        + Send
        + 'static,
    ) -> Result<Self, Error> {
        let (group, deadline, context) = (&setup.group, setup.deadline, context.clone());
        let wanted = setup.runtime.config.nonblocking;
        let nonblocking = wanted && library.init_with_config.is_some();
        if wanted && !nonblocking {
            log::once(
                log::warn,
                format!("{}; it blocks", library.too_old("a non-blocking start", "2.14")),
            );
        }
        let patience =
            Deadline::after(deadline.left().unwrap_or_default().saturating_add(CLEANING_UP));
        let handle = Self {
            library,
            comm: Mutex::default(),
            turn: Mutex::default(),
            ending: Mutex::default(),
            nonblocking: nonblocking.into(),
            interrupted: false.into(),
            abandoned: false.into(),
            name: CString::new(tag_name(group.id, &group.name)).unwrap_or_default(),
        };
        let made = until(
            || patience.left().is_err() || setup.is_cancelled(),
            "init",
            move || {
                cuda::bind(&context)?;
                // NCCL may write here from a thread of its own, even after we have given up.
                let place = &*Box::leak(Box::new(AtomicUsize::new(0)));
                let begun = begin(place, &mut CommConfig::new(&handle.name, nonblocking))?;
                let comm = Some(Comm(place.load(Acquire)))
                    .filter(|comm| comm.0 != 0)
                    .ok_or(Error::Aborted)?;
                *lock(&handle.comm) = Some(comm);
                handle.complete("starting", comm, begun, || deadline.left().is_err())?;
                Ok(handle)
            },
        );
        match made {
            None | Some(Err(Error::Aborted)) => {
                let step = format!("NCCL was building group {}", group.name);
                Err(Error::rendezvous(step)(std::io::ErrorKind::TimedOut.into()))
            }
            Some(made) => made,
        }
    }

    /// Lets `calls` use the communicator, and waits until NCCL has enqueued them.
    #[inline]
    pub fn call(&self, calls: impl FnOnce(Comm) -> c_int) -> Result<(), Error> {
        let (_turn, comm) = self.enter()?;
        self.complete("enqueueing", comm, calls(comm), || self.interrupted.load(Relaxed))
    }

    /// The asynchronous error, if there is one.
    pub fn poll(&self) -> Result<(), Error> {
        // A poll of a non-blocking communicator can join its thread, which two must not do at once.
        let turn = self.nonblocking.load(Relaxed).then(|| self.try_turn());
        let comm = lock(&self.comm);
        match (*comm, &turn) {
            (None, _) | (_, Some(None)) => Ok(()),
            (Some(comm), _) => self.library.check("running", self.status(comm)),
        }
    }

    /// A call that was interrupted while in progress could still launch its kernel.
    pub fn holds_a_call(&self) -> bool {
        self.is_blocked() || self.abandoned.load(Relaxed)
    }

    fn is_blocked(&self) -> bool {
        let deadline = Deadline::after(CALL_RETURNS);
        while self.try_turn().is_none() {
            if deadline.left().is_err() {
                return true;
            }
            thread::sleep(Duration::from_millis(1));
        }
        false
    }

    pub fn abort(&self) {
        let _ending = lock(&self.ending);
        self.interrupted.store(true, Relaxed);
        let (Some(comm), Some(abort)) = (lock(&self.comm).take(), self.library.abort) else {
            return;
        };
        let is_blocked = self.is_blocked();
        // SAFETY: polls and new calls find no communicator. A call that is blocked is driven out by a
        // revoke, which frees nothing. Before NCCL 2.28.7 only the abort itself does that, and the
        // call leaves while the abort waits for NCCL's threads; PyTorch relies on the same.
        unsafe {
            if let Some(revoke) = self.library.revoke.filter(|_| is_blocked) {
                revoke(comm, 0);
                drop(lock(&self.turn));
            }
            abort(comm);
        }
    }

    /// Frees it once its last data has left. No call may be under way.
    pub fn destroy(&self) {
        let (_ending, comm) = (lock(&self.ending), lock(&self.comm).take());
        // SAFETY: polls and new calls find no communicator.
        comm.map(|comm| unsafe { (self.library.destroy)(comm) });
    }

    #[inline]
    fn enter(&self) -> Result<(MutexGuard<'_, ()>, Comm), Error> {
        let turn = lock(&self.turn);
        Ok((turn, lock(&self.comm).ok_or(Error::Aborted)?))
    }

    fn try_turn(&self) -> Option<MutexGuard<'_, ()>> {
        match self.turn.try_lock() {
            Ok(turn) => Some(turn),
            Err(TryLockError::Poisoned(turn)) => Some(turn.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// `NCCL_COMM_BLOCKING=0` can make any call return early, whatever we asked for.
    #[inline]
    fn complete(
        &self,
        step: &'static str,
        comm: Comm,
        mut code: c_int,
        is_too_late: impl Fn() -> bool,
    ) -> Result<(), Error> {
        let mut polls = 0u32;
        while code == IN_PROGRESS {
            self.nonblocking.store(true, Relaxed);
            if is_too_late() {
                self.abandoned.store(true, Relaxed);
                return Err(Error::Aborted);
            }
            polls = polls.saturating_add(1);
            if polls < 10_000 {
                thread::yield_now()
            } else {
                thread::sleep(Duration::from_millis(1))
            }
            code = self.status(comm);
        }
        self.library.check(step, code)
    }

    /// The caller holds a lock that keeps `comm` alive.
    fn status(&self, comm: Comm) -> c_int {
        let mut status = 0;
        // SAFETY: the communicator lives, and one result is written.
        let code = self.library.async_error.map_or(0, |get| unsafe { get(comm, &mut status) });
        if code == 0 { status } else { code }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.abort();
    }
}
