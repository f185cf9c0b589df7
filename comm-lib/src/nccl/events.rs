//! Learns when groups finish, from a CUDA event behind each. Events are used again.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use cudarc::driver::sys::CUevent_flags;
use cudarc::driver::{CudaEvent, CudaStream, DriverError, result};

use crate::sync::lock;
use crate::watch::Tracker;

#[derive(Default)]
pub struct Events {
    /// The caller's side. It is never held during a call into CUDA.
    shared: Mutex<Shared>,
    /// Launches that a poll has picked up, oldest first.
    watched: Mutex<VecDeque<Launch>>,
}

#[derive(Default)]
struct Shared {
    launched: Vec<Launch>,
    spare: Vec<CudaEvent>,
}

/// One group on the stream.
pub struct Launch {
    /// The numbers of its operations.
    pub first: u64,
    pub last: u64,
    /// Only with timing.
    pub start: Option<CudaEvent>,
    pub end: CudaEvent,
}

impl Events {
    /// Puts an event on the stream, whose context is current.
    #[inline]
    pub fn record(&self, stream: &CudaStream, timing: bool) -> Result<CudaEvent, DriverError> {
        let spare = lock(&self.shared).spare.pop();
        let new = || stream.context().new_event(timing.then_some(CUevent_flags::CU_EVENT_DEFAULT));
        let event = spare.map_or_else(new, Ok)?;
        // SAFETY: both live, and belong to one context.
        unsafe { result::event::record(event.cu_event(), stream.cu_stream()) }?;
        Ok(event)
    }

    #[inline]
    pub fn add(&self, launch: Launch) {
        lock(&self.shared).launched.push(launch);
    }

    /// Tells the tracker what has started and finished, unless `check` then returns an error.
    pub fn poll<E>(
        &self,
        tracker: &Tracker,
        failed: impl Fn(DriverError) -> E,
        check: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        // Another thread is polling, and may be stuck. This one must not get stuck too.
        let Ok(mut launches) = self.watched.try_lock() else { return Ok(()) };
        launches.extend(lock(&self.shared).launched.drain(..));
        let finished = count_finished(&launches).map_err(&failed)?;
        check()?;
        let ended: Vec<_> = launches.drain(..finished).collect();
        for launch in ended.iter().filter(|launch| launch.start.is_some()) {
            tracker.finish(launch.last, launch.duration());
        }
        ended.last().inspect(|launch| tracker.finish(launch.last, None));
        if let Some(Launch { first, last, start: Some(start), .. }) = launches.front()
            && start.try_is_complete().map_err(&failed)?
        {
            (*first..=*last).for_each(|number| _ = tracker.start(number));
        }
        let events = ended.into_iter().flat_map(|launch| [launch.start, Some(launch.end)]);
        lock(&self.shared).spare.extend(events.flatten());
        Ok(())
    }
}

/// A stream runs in order, so a few queries will do. Each takes a lock that the caller needs too.
fn count_finished(launches: &VecDeque<Launch>) -> Result<usize, DriverError> {
    if launches.back().map_or(Ok(true), |newest| newest.end.try_is_complete())? {
        return Ok(launches.len());
    }
    let (mut finished, mut unfinished) = (0, launches.len() - 1);
    while finished < unfinished {
        let middle = finished.midpoint(unfinished);
        if launches[middle].end.try_is_complete()? {
            finished = middle + 1
        } else {
            unfinished = middle
        }
    }
    Ok(finished)
}

impl Launch {
    fn duration(&self) -> Option<Duration> {
        // SAFETY: both events live and have completed.
        let millis =
            unsafe { result::event::elapsed(self.start.as_ref()?.cu_event(), self.end.cu_event()) };
        Duration::try_from_secs_f32(millis.ok()? / 1e3).ok()
    }
}
