//! Chooses the port on which an attempt's ranks meet.
//!
//! Rank 0 binds it only after its imports, and until then it looks free to the launchers of other jobs
//! on this machine. Holding the port itself would keep rank 0 out, so a launcher holds an abstract Unix
//! socket that is named after it. Like a port, that belongs to the network namespace.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, TcpListener};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

/// Rendezvous ports lie below Kubernetes' NodePorts, which a bind does not show to be taken, and below
/// the ephemeral range, where an outgoing connection could take one.
pub const PORTS: std::ops::Range<u16> = 20_000..30_000;
const MAX_TRIES: usize = 100;

pub struct RendezvousPort {
    /// Where the search begins. It moves on with each attempt.
    first: u16,
    offered: Option<Reservation>,
    _in_use: Option<Reservation>,
}

struct Reservation {
    port: u16,
    /// `None` where such sockets are not allowed.
    _socket: Option<UnixDatagram>,
}

impl RendezvousPort {
    pub fn starting_at(first: u16) -> Self {
        Self { first, offered: None, _in_use: None }
    }

    /// A free port for the next attempt.
    pub fn offer(&mut self) -> Option<u16> {
        let candidates = std::iter::successors(Some(self.first), |port| Some(after(*port)));
        let mut free = candidates.take(MAX_TRIES).filter(|port| is_free(*port));
        let mut held = self.offered.take();
        self.offered =
            free.find_map(|port| held.take_if(|it| it.port == port).or_else(|| reserve(port)));
        self.offered.as_ref().map(|it| it.port)
    }

    /// Call when an attempt or a test begins. The next one gets another port.
    pub fn advance(&mut self) {
        self.first = after(self.offer().unwrap_or(self.first));
        self._in_use = self.offered.take();
    }
}

fn is_free(port: u16) -> bool {
    TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).is_ok()
}

fn reserve(port: u16) -> Option<Reservation> {
    let name = SocketAddr::from_abstract_name(format!("rankwarden-port-{port}"));
    match name.and_then(|name| UnixDatagram::bind_addr(&name)) {
        Err(error) if error.kind() == ErrorKind::AddrInUse => None,
        socket => Some(Reservation { port, _socket: socket.ok() }),
    }
}

fn after(port: u16) -> u16 {
    if PORTS.contains(&(port + 1)) { port + 1 } else { PORTS.start }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_that_rank_0_has_yet_to_bind_is_offered_to_no_other_job() {
        let mut ours = RendezvousPort::starting_at(PORTS.start);
        ours.advance();
        let in_use = ours._in_use.as_ref().unwrap().port;
        let offered = ours.offer().unwrap();
        let theirs = RendezvousPort::starting_at(in_use).offer().unwrap();
        assert!(in_use != offered && ![in_use, offered].contains(&theirs));
    }
}
