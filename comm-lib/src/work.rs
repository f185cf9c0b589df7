//! Operations that run while the program goes on.
//!
//! A handle that only borrowed its buffers could be leaked while a thread still writes to them. So
//! it owns them, together with whoever runs the calls.

use std::ptr::NonNull;
use std::sync::Arc;

use crate::watch::Tracker;
use crate::{Backend, Call, Communicator, Error};

/// Calls that have been [started](Communicator::start), and the buffers `O` that they use.
///
/// If it is dropped, the calls still run.
#[must_use = "the buffers come back from `wait`"]
pub struct Work<O> {
    tracker: Arc<Tracker>,
    /// The number of its last operation.
    last: u64,
    buffers: Arc<Held<O>>,
}

impl<B: Backend> Communicator<B> {
    /// Begins the calls that `calls` makes on `buffers`, as a [`group`](Self::group), and does not
    /// wait for them. On an error the buffers are dropped.
    ///
    /// ```no_run
    /// # use rankwarden_comm::{Call, Communicator, Config, ReduceOp};
    /// # let mut comm = Communicator::connect(&Config::from_env()?)?;
    /// let work = comm.start(vec![1f32; 1024], |g| vec![Call::all_reduce(g, ReduceOp::Sum)])?;
    /// // ... compute the next layer ...
    /// let gradient = work.wait()?;
    /// # Ok::<(), rankwarden_comm::Error>(())
    /// ```
    pub fn start<O: Send + 'static>(
        &mut self,
        buffers: O,
        calls: impl for<'a> FnOnce(&'a mut O) -> Vec<Call<'a, B>>,
    ) -> Result<Work<O>, Error> {
        let buffers = Arc::new(Held(NonNull::from(Box::leak(Box::new(buffers)))));
        // SAFETY: nothing else reaches the buffers until the last `Held` is gone. `calls` works for
        // any lifetime, so the reference lives on only in its result, which the backend drops before
        // the `Held` that it is given.
        let mut calls = calls(unsafe { &mut *buffers.0.as_ptr() }).into();
        self.issue(&mut calls)?;
        if !calls.is_empty() {
            let started = B::start(&self.engine, &self.tracker, calls.into_vec(), buffers.clone());
            started.map_err(|error| self.tracker.give_up(error))?;
        }
        Ok(Work { tracker: self.tracker.clone(), last: self.tracker.issued(), buffers })
    }
}

impl<O> Work<O> {
    /// Whether the calls have finished or failed.
    pub fn is_done(&self) -> bool {
        self.tracker.refresh();
        self.tracker.is_over(self.last)
    }

    /// Waits until the calls have finished, and gives the buffers back.
    pub fn wait(self) -> Result<O, Error> {
        self.tracker.wait(self.last)?;
        let held = Arc::into_inner(self.buffers).expect("finished calls have let their buffers go");
        let held = std::mem::ManuallyDrop::new(held);
        // SAFETY: this was the last `Held`, and its destructor does not run.
        Ok(*unsafe { Box::from_raw(held.0.as_ptr()) })
    }
}

impl<O> std::fmt::Debug for Work<O> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Work(up to operation {})", self.last)
    }
}

/// A box whose contents calls may be borrowing.
struct Held<O>(NonNull<O>);

// SAFETY: it owns an `O`, which may go to another thread.
unsafe impl<O: Send> Send for Held<O> {}
// SAFETY: a shared `Held` gives no access to the `O`.
unsafe impl<O: Send> Sync for Held<O> {}

impl<O> Drop for Held<O> {
    fn drop(&mut self) {
        // SAFETY: the pointer is a leaked box's, and the calls that borrowed from it are gone.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}
