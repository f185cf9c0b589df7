//! One rank's listening socket, and the addresses of all others.

use std::collections::HashMap;
use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};

use super::wire::{self, HANDSHAKE_TIMEOUT, Request};
use crate::sync::{lock, spawn};

/// Callers that are served at once. Further ones wait in the system's queue.
const MAX_CALLERS: usize = 256;
const ACCEPT_RETRY: Duration = Duration::from_millis(10);

pub struct Endpoint {
    /// Random, and known only to the job's ranks. A message without it is dropped.
    pub job: u64,
    listener: TcpListener,
    addresses: Vec<SocketAddr>,
    /// By link. A link that has closed keeps a `None`, so that late callers are turned away.
    inboxes: Mutex<HashMap<u64, Option<Arc<Inbox>>>>,
    closed: AtomicBool,
}

/// The connections that have arrived for one link.
pub struct Inbox {
    /// By the caller's rank in the link's group, and lane.
    pub streams: Mutex<HashMap<(u32, u8), TcpStream>>,
    /// Readable when a connection has arrived or the communicator has failed.
    pub wakeup: OwnedFd,
}

impl Endpoint {
    pub fn new(job: u64, listener: TcpListener, addresses: Vec<SocketAddr>) -> io::Result<Self> {
        listener.set_nonblocking(false)?;
        Ok(Self { job, listener, addresses, inboxes: Mutex::default(), closed: false.into() })
    }

    /// Until it is closed, stores data connections and passes all other requests to `answer`.
    pub fn serve(
        self: &Arc<Self>,
        answer: impl Fn(Request, TcpStream) + Send + Sync + 'static,
    ) -> io::Result<()> {
        let (endpoint, answer) = (self.clone(), Arc::new(answer));
        spawn("listener", move || {
            while !endpoint.closed.load(Relaxed) {
                let has_room = Arc::strong_count(&answer) <= MAX_CALLERS;
                let Some(Ok((stream, _))) = has_room.then(|| endpoint.listener.accept()) else {
                    std::thread::sleep(ACCEPT_RETRY);
                    continue;
                };
                let (endpoint, answer) = (endpoint.clone(), answer.clone());
                let _ = spawn("caller", move || _ = endpoint.receive(stream, &*answer));
            }
        })
    }

    pub fn close(&self) {
        self.closed.store(true, Relaxed);
        // This ends the wait in `accept`, and refuses later callers.
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Read);
    }

    /// Connects to a global rank, and sends `request`.
    pub fn call(&self, rank: u32, request: &Request, patience: Duration) -> io::Result<TcpStream> {
        let address = self.addresses[rank as usize];
        let mut stream = TcpStream::connect_timeout(&address, patience)?;
        if stream.local_addr()? == address {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        stream.set_nodelay(true)?;
        stream.set_write_timeout(Some(patience))?;
        wire::send(&mut stream, self.job, request)?;
        Ok(stream)
    }

    /// A link's inbox. Peers may call before this rank has opened the link.
    pub fn inbox(&self, link: u64) -> io::Result<Arc<Inbox>> {
        let mut inboxes = lock(&self.inboxes);
        if let Some(known) = inboxes.get(&link) {
            return known.clone().ok_or_else(|| io::Error::other("this group was formed before"));
        }
        let wakeup = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let inbox = Arc::new(Inbox { streams: Mutex::default(), wakeup });
        inboxes.insert(link, Some(inbox.clone()));
        Ok(inbox)
    }

    pub fn close_inbox(&self, link: u64, may_reopen: bool) {
        let mut inboxes = lock(&self.inboxes);
        let inbox = if may_reopen { inboxes.remove(&link) } else { inboxes.insert(link, None) };
        inbox.flatten().inspect(|inbox| lock(&inbox.streams).clear());
    }

    fn receive(
        &self,
        mut stream: TcpStream,
        answer: &dyn Fn(Request, TcpStream),
    ) -> io::Result<()> {
        match wire::receive(&mut stream, self.job, HANDSHAKE_TIMEOUT)? {
            Request::Data { link, from, lane } => {
                stream.set_nonblocking(true)?;
                let inbox = self.inbox(link)?;
                lock(&inbox.streams).insert((from, lane), stream);
                inbox.wake();
            }
            request => answer(request, stream),
        }
        Ok(())
    }
}

impl Inbox {
    pub fn wake(&self) {
        let _ = rustix::io::write(&self.wakeup, &1u64.to_ne_bytes());
    }

    pub fn clear_wakeup(&self) {
        let _ = rustix::io::read(&self.wakeup, &mut [0; 8]);
    }
}
