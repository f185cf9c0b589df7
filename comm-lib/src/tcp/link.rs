//! A rank's two connections.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::Error;

pub struct Peer {
    pub rank: u32,
    pub stream: TcpStream,
}

pub struct Link {
    next: Peer,
    previous: Peer,
    timeout: Option<Duration>,
    began: Instant,
}

impl Link {
    pub fn new(next: Peer, previous: Peer, timeout: Option<Duration>) -> io::Result<Self> {
        for peer in [&next, &previous] {
            peer.stream.set_nodelay(true)?;
            peer.stream.set_nonblocking(true)?;
        }
        Ok(Self { next, previous, timeout, began: Instant::now() })
    }

    pub fn previous(&self) -> u32 {
        self.previous.rank
    }

    /// Starts the clock of a collective.
    pub fn begin(&mut self) {
        self.began = Instant::now();
    }

    /// Sends and receives at once. If every rank sent first, full buffers would lock the ring.
    pub fn exchange(&mut self, mut send: &[u8], mut receive: &mut [u8]) -> Result<(), Error> {
        loop {
            if !send.is_empty() {
                send = &send[moved(self.next.rank, self.next.stream.write(send))?..];
            }
            if !receive.is_empty() {
                let length = moved(self.previous.rank, self.previous.stream.read(receive))?;
                receive = &mut receive[length..];
            }
            let pending = [
                (&self.previous, PollFlags::IN, receive.len()),
                (&self.next, PollFlags::OUT, send.len()),
            ];
            let mut pending = pending.into_iter().filter(|(.., left)| *left > 0).peekable();
            let Some(peer) = pending.peek().map(|(peer, ..)| peer.rank) else { return Ok(()) };
            let left = match self.timeout {
                Some(after) => Some(
                    after
                        .checked_sub(self.began.elapsed())
                        .ok_or(Error::Timeout { peer, after })?,
                ),
                None => None,
            };
            let mut sockets: Vec<_> =
                pending.map(|(peer, flags, _)| PollFd::new(&peer.stream, flags)).collect();
            // After a signal the loop simply goes round again.
            let _ =
                poll(&mut sockets, left.and_then(|left| Timespec::try_from(left).ok()).as_ref());
        }
    }
}

fn moved(peer: u32, result: io::Result<usize>) -> Result<usize, Error> {
    match result {
        Ok(0) => Err(Error::PeerLost { peer, source: io::ErrorKind::UnexpectedEof.into() }),
        Ok(length) => Ok(length),
        Err(e) if matches!(e.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
            Ok(0)
        }
        Err(source) => Err(Error::PeerLost { peer, source }),
    }
}
