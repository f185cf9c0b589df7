//! The communicator: checks calls, has the tracker note them, and hands them to the backend.

use std::sync::Arc;

use rankwarden_protocol::FaultKind;
use rustix::process::{Signal, getpid, kill_process};

use crate::call::Calls;
use crate::nan::Pattern;
use crate::setup::GroupSetup;
use crate::watch::{Runtime, Tracker};
use crate::{Backend, Buffer, Call, Config, Element, Error, Tcp};

/// One rank's connection to the others. Every rank must call the same collectives in the same order.
///
/// Operations run in the order of their calls. On TCP a call returns when it has finished. On NCCL it
/// returns when it is enqueued on the communicator's stream, so its failure shows in a later call.
/// An aborted kernel leaves garbage in its buffers: trust results only after
/// [`synchronize`](Self::synchronize) or [`download`](Self::download) has succeeded.
///
/// Dropping it waits for unfinished operations; in a panic it [aborts](Self::abort) them.
pub struct Communicator<B: Backend = Tcp> {
    pub(crate) tracker: Arc<Tracker>,
    pub(crate) engine: Arc<B::Engine>,
    /// How often it has been split.
    pub(crate) splits: u64,
}

impl<B: Backend> Communicator<B> {
    /// Connects to all ranks, and has `open` make the backend's engine.
    pub(crate) fn create(
        config: &Config,
        nccl_version: Option<String>,
        open: impl FnOnce(&mut GroupSetup) -> Result<B::Engine, Error>,
    ) -> Result<Self, Error> {
        let runtime = Runtime::start(config, nccl_version)?;
        Self::form(GroupSetup::of_all(runtime)?, open)
    }

    pub(crate) fn form(
        mut setup: GroupSetup,
        open: impl FnOnce(&mut GroupSetup) -> Result<B::Engine, Error>,
    ) -> Result<Self, Error> {
        let opened = open(&mut setup);
        let GroupSetup { runtime, group, .. } = setup;
        runtime.set_trouble(opened.as_ref().err().and_then(Error::trouble));
        let engine = Arc::new(opened?);
        Ok(Self { tracker: Tracker::new(runtime, group, engine.clone()), engine, splits: 0 })
    }

    /// This process's rank in this communicator.
    pub fn rank(&self) -> u32 {
        self.tracker.group.rank
    }

    /// How many ranks it has.
    pub fn size(&self) -> u32 {
        self.tracker.group.size()
    }

    /// For each of its ranks, that rank's number in the whole job.
    pub fn members(&self) -> &[u32] {
        &self.tracker.group.members
    }

    /// Runs calls as one: the collectives in their order, then all sends and receives at once.
    ///
    /// ```no_run
    /// # use rankwarden_comm::{Call, Communicator, Config};
    /// # let mut comm = Communicator::connect(&Config::from_env()?)?;
    /// let (rank, size) = (comm.rank(), comm.size());
    /// let (ours, mut theirs) = (vec![rank; 1 << 20], vec![0u32; 1 << 20]);
    /// let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    /// comm.group([Call::send(&ours, next), Call::recv(&mut theirs, previous)])?;
    /// # Ok::<(), rankwarden_comm::Error>(())
    /// ```
    pub fn group<'a>(&mut self, calls: impl IntoIterator<Item = Call<'a, B>>) -> Result<(), Error> {
        let mut calls = calls.into_iter().collect::<Calls<_>>();
        let watched = self.issue(&mut calls)?;
        if !calls.is_empty() {
            B::run(&self.engine, &self.tracker, &mut calls).map_err(|e| self.tracker.give_up(e))?;
        }
        if watched && self.tracker.runtime.config.blocking_wait {
            self.synchronize()
        } else {
            Ok(())
        }
    }

    /// Waits until every operation so far has finished.
    pub fn synchronize(&mut self) -> Result<(), Error> {
        self.tracker.wait(self.tracker.issued())?;
        self.tracker.health()
    }

    /// Copies `values` into a new buffer of this backend.
    pub fn upload<T: Element>(&self, values: &[T]) -> Result<B::Array<T>, Error> {
        B::upload(&self.engine, values)
    }

    /// Waits for every operation so far, and copies `buffer` to the host.
    pub fn download<T: Element>(
        &mut self,
        buffer: &(impl Buffer<B, Element = T> + ?Sized),
    ) -> Result<Vec<T>, Error> {
        self.synchronize()?;
        let values = B::download(&self.engine, buffer.as_input().0)?;
        self.tracker.health().map(|()| values)
    }

    /// Writes this rank's flight record now, for all communicators of the job.
    pub fn dump(&self) -> Result<(), Error> {
        self.tracker.refresh();
        self.tracker.runtime.dump("the program asked for it").map_err(|e| Error::Dump(e.into()))
    }

    /// Stops its operations and frees it, whatever [`Config::on_failure`] says. The other ranks are
    /// notified as for any failure.
    pub fn abort(&mut self) {
        self.tracker.abort();
    }

    /// How many times this rank has fired one of [`Config::faults`].
    pub fn faults_fired(&self) -> u64 {
        self.tracker.runtime.injector.fired()
    }

    /// Checks and numbers the calls, and returns whether they are watched.
    pub(crate) fn issue(&mut self, calls: &mut Calls<Call<'_, B>>) -> Result<bool, Error> {
        calls.iter().try_for_each(|call| call.op.check(self.rank(), self.size()))?;
        calls.sort_by_key(|call| call.op.kind.is_point_to_point());
        let watched = B::admit(&self.engine, calls).map_err(|error| match error {
            Error::Invalid(_) | Error::Unsupported(_) => error,
            error => self.tracker.give_up(error),
        })?;
        if !watched {
            return self.tracker.health().map(|()| false);
        }
        if !self.tracker.runtime.injector.is_empty() {
            self.inject(calls);
        }
        let first = self.tracker.issue(calls.iter().map(|call| call.op))?;
        calls.iter_mut().zip(first..).for_each(|(call, number)| call.number = number);
        Ok(true)
    }

    /// A call that is skipped takes no number, as if the program had not made it.
    fn inject(&self, calls: &mut Calls<Call<'_, B>>) {
        let mut number = self.tracker.issued() + 1;
        calls.retain_mut(|call| {
            let can_be_nan = call.op.sends(self.rank()) && Pattern::of(call.op.data_type).is_some();
            let wanted = |kind: FaultKind| !kind.holds() && (kind != FaultKind::Nan || can_be_nan);
            let runtime = &self.tracker.runtime;
            match runtime.announce(runtime.injector.at_call(number, wanted)) {
                Some(FaultKind::Skip) => return false,
                Some(FaultKind::Crash) => _ = kill_process(getpid(), Signal::KILL),
                kind => call.corrupt = kind == Some(FaultKind::Nan),
            }
            number += 1;
            true
        });
    }
}

impl<B: Backend> Drop for Communicator<B> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return self.abort();
        }
        let is_whole = self.synchronize().is_ok();
        self.tracker.close(is_whole);
    }
}

impl<B: Backend> std::fmt::Debug for Communicator<B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let name = &self.tracker.group.name;
        write!(f, "Communicator({name}, rank {} of {})", self.rank(), self.size())
    }
}
