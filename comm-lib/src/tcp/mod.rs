//! The TCP backend. Data travels in the byte order of the machine, which all ranks must share.
//!
//! A call runs on its caller's thread. Calls that were started run on a worker, in their order.

mod algorithms;

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};

use bytemuck::{cast_slice, cast_slice_mut};

use crate::backend::{Keep, Readable, Sealed, Writable};
use crate::link::{Link, LinkOperation};
use crate::net::Inbox;
use crate::setup::GroupSetup;
use crate::sync::{lock, spawn};
use crate::watch::{Tracker, Watched};
use crate::{Backend, Buffer, BufferMut, Call, Communicator, Config, Element, Error};

/// The backend for host memory, which needs nothing but a network.
#[derive(Debug)]
pub enum Tcp {}

impl Communicator<Tcp> {
    /// Waits for all ranks to arrive, and connects to them over TCP.
    pub fn connect(config: &Config) -> Result<Self, Error> {
        Self::create(config, None, |setup| TcpEngine::open(setup))
    }
}

type Task = Box<dyn FnOnce() + Send>;

pub struct TcpEngine {
    /// `None` once it is closed.
    link: Mutex<Option<Link>>,
    inbox: Arc<Inbox>,
    worker: Mutex<Option<Sender<Task>>>,
}

impl TcpEngine {
    fn open(setup: &GroupSetup) -> Result<Self, Error> {
        let group = &setup.group;
        let link = Link::open(setup.runtime.endpoint.clone(), group.id, group.clone())?;
        Ok(Self {
            inbox: link.inbox.clone(),
            link: Mutex::new(Some(link)),
            worker: Mutex::default(),
        })
    }

    /// Runs a group, and marks all but its last operation as finished. The caller marks the last one,
    /// after it has dropped its buffers.
    fn execute(&self, tracker: &Tracker, calls: &mut [Call<'_, Tcp>]) -> Result<(), Error> {
        let mut link = lock(&self.link);
        let link = link.as_mut().ok_or(Error::Aborted)?;
        let (collectives, exchange) =
            calls.split_at_mut(calls.partition_point(|call| !call.op.kind.is_point_to_point()));
        for (at, call) in collectives.iter_mut().enumerate() {
            if at > 0 {
                tracker.finish(call.number - 1, None);
            }
            LinkOperation::watched(link, tracker).collective(call)?;
        }
        if let Some(last) = collectives.last().filter(|_| !exchange.is_empty()) {
            tracker.finish(last.number, None);
        }
        LinkOperation::watched(link, tracker).point_to_point(exchange)
    }

    fn queue(&self, task: Task) -> Result<(), Error> {
        let mut worker = lock(&self.worker);
        if worker.is_none() {
            let (tasks, queue) = channel::<Task>();
            let work = || queue.into_iter().for_each(|task| task());
            spawn("worker", work).map_err(Error::system("start a worker"))?;
            *worker = Some(tasks);
        }
        worker.as_ref().and_then(|tasks| tasks.send(task).ok()).ok_or(Error::Aborted)
    }
}

impl Watched for TcpEngine {
    fn interrupt(&self) {
        self.inbox.wake();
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

    fn upload<T: Element>(_: &TcpEngine, values: &[T]) -> Result<Vec<T>, Error> {
        Ok(values.to_vec())
    }
}

impl Sealed for Tcp {
    type Bytes<'a> = &'a [u8];
    type BytesMut<'a> = &'a mut [u8];
    type Engine = TcpEngine;

    fn split(_: &TcpEngine, setup: &mut GroupSetup) -> Result<TcpEngine, Error> {
        TcpEngine::open(setup)
    }

    fn shrink(_: &TcpEngine, _: &[u32], setup: &mut GroupSetup) -> Result<TcpEngine, Error> {
        setup.share(0u8)?;
        TcpEngine::open(setup)
    }

    fn admit(_: &TcpEngine, _: &[Call<'_, Self>]) -> Result<bool, Error> {
        Ok(true)
    }

    fn run(
        engine: &TcpEngine,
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
        engine: &Arc<TcpEngine>,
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

    fn download<T: Element>(_: &TcpEngine, bytes: &[u8]) -> Result<Vec<T>, Error> {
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
