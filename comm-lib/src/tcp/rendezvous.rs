//! How ranks find each other.
//!
//! Each rank tells rank 0 where it listens. Once all have, rank 0 tells each the communicator's id
//! and the address of the next rank. Messages are single lines of text.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use rankwarden_protocol::name_ranks;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Ring;
use super::link::{Link, Peer};
use crate::{Config, Error};

const GREETING: &str = "rankwarden-comm/1";
const MAX_LINE: usize = 200;
const RETRY: Duration = Duration::from_millis(20);
/// A caller that says nothing for this long, such as a port scan, is dropped.
const GREETING_WITHIN: Duration = Duration::from_secs(5);

/// Returns the communicator's id and this rank's place in the ring.
pub fn connect(config: &Config) -> Result<(u64, Ring), Error> {
    let (rank, size) = (config.rank, config.world_size);
    let mut ring = Ring { rank: rank as usize, size: size as usize, link: None };
    let new_id = RandomState::new().hash_one(std::process::id());
    if size == 1 {
        return Ok((new_id, ring));
    }
    let clock = Clock { began: Instant::now(), limit: config.rendezvous_timeout };
    let (id, listener, next) =
        if rank == 0 { host(config, new_id, &clock)? } else { join(config, &clock)? };
    let link = || {
        let mut to_next = TcpStream::connect_timeout(&next, clock.left()?)?;
        write_line(&mut to_next, &format!("{id}"))?;
        let from_previous = loop {
            let (stream, line) = accept(&listener, &clock)?;
            if line.parse() == Ok(id) {
                break stream;
            }
        };
        let next = Peer { rank: (rank + 1) % size, stream: to_next };
        Link::new(
            next,
            Peer { rank: (rank + size - 1) % size, stream: from_previous },
            config.timeout,
        )
    };
    ring.link = Some(link().map_err(during("connecting to the neighbouring ranks"))?);
    Ok((id, ring))
}

fn host(config: &Config, id: u64, clock: &Clock) -> Result<(u64, TcpListener, SocketAddr), Error> {
    let Config { master_addr, master_port, world_size, .. } = config;
    let listener = listen(config).map_err(|e| {
        Error::Invalid(format!("cannot listen on {master_addr}:{master_port}: {e}"))
    })?;
    let mut joined: Vec<Option<(TcpStream, SocketAddr)>> = (1..*world_size).map(|_| None).collect();
    for _ in 1..*world_size {
        let (stream, rank, size, address) = loop {
            let (stream, line) = accept(&listener, clock).map_err(|source| {
                let missing: Vec<_> =
                    (1..*world_size).filter(|rank| joined[*rank as usize - 1].is_none()).collect();
                Error::Rendezvous { step: format!("waiting for {}", name_ranks(&missing)), source }
            })?;
            if let [rank, size, address] = line.split(' ').collect::<Vec<_>>()[..]
                && let (Ok(rank), Ok(size), Ok(address)) =
                    (rank.parse::<usize>(), size.parse::<u32>(), address.parse())
            {
                break (stream, rank, size, address);
            }
        };
        if size != *world_size {
            return Err(Error::Invalid(format!(
                "rank {rank} expects {size} ranks, but rank 0 expects {world_size}"
            )));
        }
        match joined.get_mut(rank.wrapping_sub(1)) {
            Some(place @ None) => *place = Some((stream, address)),
            _ => return Err(Error::Invalid(format!("two processes claim to be rank {rank}"))),
        }
    }
    let (streams, addresses): (Vec<_>, Vec<_>) = joined.into_iter().flatten().unzip();
    for (at, mut stream) in streams.into_iter().enumerate() {
        // The last rank's next is rank 0, at the address by which it has just reached us.
        let next = addresses.get(at + 1).copied().map_or_else(|| stream.local_addr(), Ok);
        next.and_then(|next| write_line(&mut stream, &format!("{id} {next}")))
            .map_err(during("answering the ranks"))?;
    }
    Ok((id, listener, addresses[0]))
}

/// Listens on the master's address alone if that is given as one of ours. A name may resolve to
/// loopback here and to something else on other nodes.
fn listen(config: &Config) -> io::Result<TcpListener> {
    let port = config.master_port;
    let exact = if config.master_addr == "localhost" {
        Ok(Ipv4Addr::LOCALHOST.into())
    } else {
        config.master_addr.parse::<IpAddr>()
    };
    match exact.map(|ip| TcpListener::bind((ip, port))) {
        Ok(Err(error)) if error.kind() == io::ErrorKind::AddrNotAvailable => {}
        Ok(result) => return result,
        Err(_) => {}
    }
    TcpListener::bind(
        &[SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)), (Ipv4Addr::UNSPECIFIED, port).into()][..],
    )
}

fn join(config: &Config, clock: &Clock) -> Result<(u64, TcpListener, SocketAddr), Error> {
    let Config { master_addr, master_port, rank, world_size, .. } = config;
    let mut master = dial(config, clock)
        .map_err(during(format!("connecting to rank 0 at {master_addr}:{master_port}")))?;
    let mut enrol = || {
        let listener = TcpListener::bind((master.local_addr()?.ip(), 0))?;
        write_line(&mut master, &format!("{rank} {world_size} {}", listener.local_addr()?))?;
        let answer = read_line(&mut master, clock.left()?)?;
        let parsed =
            answer.split_once(' ').and_then(|(id, next)| id.parse().ok().zip(next.parse().ok()));
        let (id, next) = parsed.ok_or(io::ErrorKind::InvalidData)?;
        Ok((id, listener, next))
    };
    enrol().map_err(during("waiting for rank 0 to gather all ranks"))
}

/// Rank 0 may not listen yet, and its name may not resolve yet.
fn dial(config: &Config, clock: &Clock) -> io::Result<TcpStream> {
    loop {
        let mut error = io::Error::from(io::ErrorKind::TimedOut);
        let addresses = (config.master_addr.as_str(), config.master_port).to_socket_addrs();
        for address in addresses.map_err(|failure| error = failure).into_iter().flatten() {
            match TcpStream::connect_timeout(&address, clock.left()?.min(GREETING_WITHIN)) {
                // With nobody listening, a socket that was given that very port reaches itself.
                Ok(stream) if stream.local_addr()? == address => {}
                Ok(stream) => return Ok(stream),
                Err(failure) => error = failure,
            }
        }
        if !clock.left().is_ok_and(|left| left > 2 * RETRY) {
            return Err(error);
        }
        std::thread::sleep(RETRY);
    }
}

/// The next caller that greets us, and what it says.
fn accept(listener: &TcpListener, clock: &Clock) -> io::Result<(TcpStream, String)> {
    listener.set_nonblocking(true)?;
    loop {
        let _ = poll(
            &mut [PollFd::new(listener, PollFlags::IN)],
            Timespec::try_from(clock.left()?).ok().as_ref(),
        );
        let mut stream = match listener.accept() {
            Ok((stream, _)) => stream,
            Err(e)
                if matches!(
                    e.kind(),
                    io::ErrorKind::WouldBlock | io::ErrorKind::ConnectionAborted
                ) =>
            {
                continue;
            }
            Err(error) => return Err(error),
        };
        if let Ok(line) = read_line(&mut stream, clock.left()?.min(GREETING_WITHIN)) {
            return Ok((stream, line));
        }
    }
}

fn write_line(stream: &mut TcpStream, text: &str) -> io::Result<()> {
    stream.write_all(format!("{GREETING} {text}\n").as_bytes())
}

/// Reads byte by byte, because what follows the line belongs to the first collective.
fn read_line(stream: &mut TcpStream, within: Duration) -> io::Result<String> {
    stream.set_read_timeout(Some(within))?;
    let (mut line, mut byte) = (String::new(), [0]);
    while byte != *b"\n" && line.len() < MAX_LINE {
        stream.read_exact(&mut byte).map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => io::ErrorKind::TimedOut.into(),
            _ => error,
        })?;
        line.push(byte[0].into());
    }
    let stranger =
        || io::Error::new(io::ErrorKind::InvalidData, "another kind of program answered");
    Ok(line.strip_prefix(GREETING).ok_or_else(stranger)?.trim().to_owned())
}

fn during(step: impl Into<String>) -> impl FnOnce(io::Error) -> Error {
    |source| Error::Rendezvous { step: step.into(), source }
}

struct Clock {
    began: Instant,
    limit: Duration,
}

impl Clock {
    fn left(&self) -> io::Result<Duration> {
        let left = self.limit.checked_sub(self.began.elapsed()).filter(|left| !left.is_zero());
        left.ok_or_else(|| io::ErrorKind::TimedOut.into())
    }
}
