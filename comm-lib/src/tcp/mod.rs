//! The TCP backend. Data travels in the byte order of the machine, which all ranks must share.
//!
//! A call runs on its caller's thread. Calls that were started run on a worker, in their order.

mod algorithms;
mod errand;
mod link;

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};

use bytemuck::{cast_slice, cast_slice_mut};

pub use self::errand::Errand;
pub use self::link::Link;
use crate::backend::{Keep, Readable, Sealed, Writable};
use crate::net::Inbox;
use crate::regroup::Meeting;
use crate::sync::{lock, spawn};
use crate::watch::{Tracker, Watched};
use crate::{Backend, Buffer, BufferMut, Call, Communicator, Config, Element, Error};

/// The backend for host memory, which needs nothing but a network.
#[derive(Debug)]
pub enum Tcp {}

impl Communicator<Tcp> {
    /// Waits for all ranks to arrive, and connects to them over TCP.
    pub fn connect(config: &Config) -> Result<Self, Error> {
        Self::found(config, None, |meeting| Engine::open(meeting))
    }
}

type Job = Box<dyn FnOnce() + Send>;

pub struct Engine {
    /// `None` once it is closed.
    link: Mutex<Option<Link>>,
    inbox: Arc<Inbox>,
    worker: Mutex<Option<Sender<Job>>>,
}

impl Engine {
    fn open(meeting: &Meeting) -> Result<Self, Error> {
        let group = &meeting.group;
        let link = Link::open(meeting.runtime.endpoint.clone(), group.id, group.clone())?;
        Ok(Self {
            inbox: link.inbox.clone(),
            link: Mutex::new(Some(link)),
            worker: Mutex::default(),
        })
    }

    /// Runs a group. All but its last operation are finished here; that is left to the caller, who
    /// may have buffers to let go first.
    fn execute(&self, tracker: &Tracker, calls: &mut [Call<'_, Tcp>]) -> Result<(), Error> {
        let mut link = lock(&self.link);
        let link = link.as_mut().ok_or(Error::Aborted)?;
        let (collectives, exchange) =
            calls.split_at_mut(calls.partition_point(|call| !call.op.kind.is_point_to_point()));
        for (at, call) in collectives.iter_mut().enumerate() {
            if at > 0 {
                tracker.finish(call.number - 1, None);
            }
            Errand::watched(link, tracker).collective(call)?;
        }
        if let Some(last) = collectives.last().filter(|_| !exchange.is_empty()) {
            tracker.finish(last.number, None);
        }
        Errand::watched(link, tracker).point_to_point(exchange)
    }

    fn queue(&self, job: Job) -> Result<(), Error> {
        let mut worker = lock(&self.worker);
        if worker.is_none() {
            let (jobs, queue) = channel::<Job>();
            let work = || queue.into_iter().for_each(|job| job());
            spawn("worker", work).map_err(Error::system("start a worker"))?;
            *worker = Some(jobs);
        }
        worker.as_ref().and_then(|jobs| jobs.send(job).ok()).ok_or(Error::Aborted)
    }
}

impl Watched for Engine {
    fn interrupt(&self) {
        self.inbox.ring();
    }

    fn abort(&self) {
        lock(&self.worker).take();
        lock(&self.link).take();
    }

    fn close(&self) {
        lock(&self.link).as_ref().inspect(|link| link.linger());
        self.abort();
    }
}

impl Backend for Tcp {
    type Array<T: Element> = Vec<T>;

    fn upload<T: Element>(_: &Engine, values: &[T]) -> Result<Vec<T>, Error> {
        Ok(values.to_vec())
    }
}

impl Sealed for Tcp {
    type Bytes<'a> = &'a [u8];
    type BytesMut<'a> = &'a mut [u8];
    type Engine = Engine;

    fn split(_: &Engine, meeting: &mut Meeting) -> Result<Engine, Error> {
        Engine::open(meeting)
    }

    fn shrink(_: &Engine, _: &[u32], meeting: &mut Meeting) -> Result<Engine, Error> {
        meeting.share(0u8)?;
        Engine::open(meeting)
    }

    fn admit(_: &Engine, _: &[Call<'_, Self>]) -> Result<bool, Error> {
        Ok(true)
    }

    fn run(
        engine: &Engine,
        tracker: &Arc<Tracker>,
        calls: &mut [Call<'_, Self>],
    ) -> Result<(), Error> {
        let last = tracker.issued();
        tracker.wait(last - calls.len() as u64)?;
        engine.execute(tracker, calls)?;
        tracker.finish(last, None);
        tracker.wait(last)
    }

    fn start(
        engine: &Arc<Engine>,
        tracker: &Arc<Tracker>,
        calls: Vec<Call<'static, Self>>,
        keep: Keep,
    ) -> Result<(), Error> {
        let (own, tracker, last) = (engine.clone(), tracker.clone(), tracker.issued());
        // A tuple drops its calls before their buffers, also if the job never runs.
        let started = (calls, keep);
        engine.queue(Box::new(move || {
            let mut started = started;
            let result = own.execute(&tracker, &mut started.0);
            drop(started);
            result.map_or_else(|error| tracker.fail(error), |()| tracker.finish(last, None));
        }))
    }

    fn download<T: Element>(_: &Engine, bytes: &[u8]) -> Result<Vec<T>, Error> {
        Ok(cast_slice(bytes).to_vec())
    }
}

macro_rules! buffers {
    ($([$($length:tt)*] $type:ty),*) => {$(
        impl<T: Element, $($length)*> Buffer<Tcp> for $type {
            type Element = T;
        }

        impl<T: Element, $($length)*> BufferMut<Tcp> for $type {}

        impl<T: Element, $($length)*> Readable<Tcp> for $type {
            fn as_input(&self) -> (&[u8], usize) {
                (cast_slice(&self[..]), self.len())
            }
        }

        impl<T: Element, $($length)*> Writable<Tcp> for $type {
            fn as_output(&mut self) -> (&mut [u8], usize) {
                let count = self.len();
                (cast_slice_mut(&mut self[..]), count)
            }
        }
    )*};
}

buffers!([] [T], [] Vec<T>, [] Box<[T]>, [const N: usize] [T; N]);
