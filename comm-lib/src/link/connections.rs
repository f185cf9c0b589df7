//! One rank's connections within one group.
//!
//! Each carries data one way, and is made by the sender when it first sends. Collectives and
//! point-to-point messages have separate lanes, so neither can be taken for the other.

use std::collections::HashMap;
use std::io;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rankwarden_protocol::Route;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::sockopt::set_socket_linger;

use crate::Error;
use crate::group::Group;
use crate::net::wire::Request;
use crate::net::{Endpoint, Inbox};
use crate::sync::lock;

/// One try to connect. Between tries the caller looks for failures.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// A peer may have sent all its data and left before our listener has taken its connection.
const LATE_CONNECTION: Duration = Duration::from_secs(3);

const LINGER: Duration = Duration::from_secs(5);

/// A peer's rank in the group, and a lane.
type StreamKey = (u32, u8);

pub struct Link {
    pub group: Arc<Group>,
    pub inbox: Arc<Inbox>,
    /// Room for data that is about to be reduced, aligned for any element.
    pub scratch: Vec<u64>,
    /// Whether another link may take its id, as when a shrink is tried again.
    pub may_reopen: bool,
    id: u64,
    endpoint: Arc<Endpoint>,
    outgoing: HashMap<StreamKey, TcpStream>,
    incoming: HashMap<StreamKey, TcpStream>,
    /// Peers that left before they connected, and since when that is known.
    gone: HashMap<StreamKey, Instant>,
}

impl Link {
    pub fn open(endpoint: Arc<Endpoint>, id: u64, group: Arc<Group>) -> Result<Self, Error> {
        let inbox = endpoint.inbox(id).map_err(Error::system("open a link"))?;
        let (scratch, outgoing, incoming, gone) = Default::default();
        Ok(Self {
            group,
            inbox,
            scratch,
            may_reopen: false,
            id,
            endpoint,
            outgoing,
            incoming,
            gone,
        })
    }

    /// The connection for `route`, or `None` if it is not there yet.
    pub fn stream(&mut self, route: Route) -> Result<Option<&TcpStream>, Error> {
        let key = (route.peer, route.channel);
        let made = if route.sending { self.dial(key) } else { self.expect(key) };
        made.map_err(|error| self.lost(route.peer, error))?;
        Ok(if route.sending { &self.outgoing } else { &self.incoming }.get(&key))
    }

    /// Waits until one of `routes` is ready, the inbox is woken, or `limit` has passed.
    pub fn wait(&self, routes: impl Iterator<Item = Route>, mut limit: Option<Duration>) {
        let mut sockets = vec![PollFd::new(&self.inbox.wakeup, PollFlags::IN)];
        for route in routes {
            let key = (route.peer, route.channel);
            let socket = match route.sending {
                true => self.outgoing.get(&key).map(|stream| (stream, PollFlags::OUT)),
                false => {
                    let witness = self.outgoing.get(&key).filter(|_| !self.gone.contains_key(&key));
                    self.incoming.get(&key).or(witness).map(|stream| (stream, PollFlags::IN))
                }
            };
            match socket {
                Some((stream, flags)) => sockets.push(PollFd::new(stream, flags)),
                None => limit = Some(limit.unwrap_or(Duration::MAX).min(LATE_CONNECTION / 30)),
            }
        }
        // After a signal the caller's loop polls again.
        let _ = poll(&mut sockets, limit.and_then(|limit| Timespec::try_from(limit).ok()).as_ref());
        if !sockets[0].revents().is_empty() {
            self.inbox.clear_wakeup();
        }
    }

    /// Makes dropping it wait until the peers have taken what was sent. The process's network may be
    /// gone soon after the process.
    pub fn linger(&self) {
        self.outgoing.values().for_each(|stream| _ = set_socket_linger(stream, Some(LINGER)));
    }

    pub fn lost(&self, peer: u32, error: io::Error) -> Error {
        match Errno::from_io_error(&error) {
            Some(Errno::MFILE | Errno::NFILE) => Error::system("open a connection")(error),
            _ => Error::PeerLost { peer: self.group.global(peer), source: error.into() },
        }
    }

    fn dial(&mut self, key @ (peer, lane): StreamKey) -> io::Result<()> {
        if self.outgoing.contains_key(&key) {
            return Ok(());
        }
        let request = Request::Data { link: self.id, from: self.group.rank, lane };
        match self.endpoint.call(self.group.global(peer), &request, CONNECT_TIMEOUT) {
            Err(error) if error.kind() == io::ErrorKind::TimedOut => {}
            stream => {
                let stream = stream?;
                stream.set_nonblocking(true)?;
                self.outgoing.insert(key, stream);
            }
        }
        Ok(())
    }

    /// Until the peer has connected, our own connection to it shows whether it is still alive.
    fn expect(&mut self, key: StreamKey) -> io::Result<()> {
        if self.incoming.contains_key(&key) {
            return Ok(());
        }
        self.incoming.extend(lock(&self.inbox.streams).drain());
        if self.incoming.contains_key(&key) {
            return Ok(());
        }
        let alive = self.dial(key).and_then(|()| {
            match self.outgoing.get(&key).map(|witness| witness.peek(&mut [0])) {
                Some(Ok(_)) => Err(io::ErrorKind::UnexpectedEof.into()),
                Some(Err(error)) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
                _ => Ok(()),
            }
        });
        alive.or_else(|error| {
            let since = self.gone.entry(key).or_insert_with(Instant::now);
            if since.elapsed() < LATE_CONNECTION { Ok(()) } else { Err(error) }
        })
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.endpoint.close_inbox(self.id, self.may_reopen);
    }
}
