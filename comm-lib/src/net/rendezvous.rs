//! How ranks find each other. Each tells rank 0 where it listens; once all have, rank 0 tells each
//! the job's id and every address, or why the job cannot form.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::Duration;

use rankwarden_private::key;
use rankwarden_protocol::name_ranks;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{Shutdown, shutdown};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::wire::{self, HANDSHAKE_TIMEOUT};
use super::{Endpoint, store};
use crate::sync::Deadline;
use crate::{Config, Error};

const RETRY: Duration = Duration::from_millis(20);
/// The job has no id yet.
const NO_JOB: u64 = 0;

#[derive(Serialize, Deserialize)]
struct JoinRequest {
    rank: u32,
    world_size: u32,
    address: SocketAddr,
    key: String,
}

/// The user's secret also protects `run`, so only a hash of it is sent.
fn job_key(config: &Config) -> Result<String, Error> {
    if let Some(given) = &config.job_key {
        return Ok(given.clone());
    }
    let secret = key::find().map_err(|error| Error::Invalid(error.to_string()))?;
    let purpose = format!("comm-lib {} ", config.master_port);
    let hash = Sha256::new().chain_update(purpose).chain_update(secret).finalize();
    Ok(hex::encode(hash))
}

#[derive(Serialize, Deserialize)]
struct AddressTable {
    job: u64,
    /// A loopback address stands for rank 0's host, however each rank reaches that.
    addresses: Vec<SocketAddr>,
}

/// Rank 0's socket for the rendezvous.
struct MasterSocket(TcpListener);

impl MasterSocket {
    fn open(config: &Config) -> Result<Self, Error> {
        let Config { master_addr, master_port, .. } = config;
        let listener = listen(config, if config.agent_store { 0 } else { *master_port });
        listener.map(Self).map_err(|error| {
            Error::Invalid(format!("cannot listen on {master_addr}:{master_port}: {error}"))
        })
    }
}

impl Drop for MasterSocket {
    /// A child that another thread has just forked holds the socket too, and would keep it listening.
    fn drop(&mut self) {
        let _ = shutdown(&self.0, Shutdown::Both);
    }
}

/// Waits for all ranks.
pub fn connect_all(config: &Config) -> Result<Endpoint, Error> {
    let deadline = Deadline::after(config.rendezvous_timeout);
    let (listener, AddressTable { job, mut addresses }, master) = match config.rank {
        0 => host(config, deadline)?,
        _ => join(config, deadline)?,
    };
    addresses.iter_mut().filter(|a| a.ip().is_loopback()).for_each(|a| a.set_ip(master));
    Endpoint::new(job, listener, addresses).map_err(Error::system("listen for other ranks"))
}

fn host(config: &Config, deadline: Deadline) -> Result<(TcpListener, AddressTable, IpAddr), Error> {
    let alone = config.world_size == 1;
    // Bind this first, or the listener on any free port could take the master's port.
    let master = (!alone).then(|| MasterSocket::open(config)).transpose()?;
    let own = if alone { TcpListener::bind((Ipv4Addr::LOCALHOST, 0)) } else { listen(config, 0) };
    let own = own.and_then(|own| Ok((own.local_addr()?, own)));
    let (address, own) = own.map_err(Error::system("listen for other ranks"))?;
    let mut table = AddressTable {
        job: RandomState::new().hash_one(std::process::id()),
        addresses: vec![(Ipv4Addr::LOCALHOST, address.port()).into(); config.world_size as usize],
    };
    let mut peers = Vec::new();
    let gathered =
        master.map_or(Ok(()), |master| gather(config, master, deadline, &mut table, &mut peers));
    let answer = gathered.as_ref().map(|()| &table).map_err(|error| match error {
        Error::Rendezvous { step, source } => format!("rank 0 gave up {step}: {source}"),
        error => error.to_string(),
    });
    for peer in &mut peers {
        // A rank that has died since shows at the first operation.
        let _ = peer.set_write_timeout(Some(HANDSHAKE_TIMEOUT));
        let _ = wire::send(peer, NO_JOB, &answer);
    }
    let ip = Some(address.ip()).filter(|ip| !ip.is_unspecified());
    gathered.map(|()| (own, table, ip.unwrap_or(Ipv4Addr::LOCALHOST.into())))
}

/// Closes the master's port before any rank is answered, so the next rendezvous can use it.
fn gather(
    config: &Config,
    master: MasterSocket,
    deadline: Deadline,
    table: &mut AddressTable,
    peers: &mut Vec<TcpStream>,
) -> Result<(), Error> {
    let Config { master_addr, master_port, world_size, .. } = config;
    let (master, key) = (&master.0, job_key(config)?);
    if config.agent_store {
        let publish = || {
            store::publish_port(dial(config, *master_port, deadline)?, master.local_addr()?.port())
        };
        let step = format!("connecting to torchrun's store at {master_addr}:{master_port}");
        retry(deadline, publish).map_err(Error::rendezvous(step))?;
    }
    let mut came = vec![false; *world_size as usize];
    came[0] = true;
    for _ in 1..*world_size {
        let (peer, JoinRequest { rank, world_size: theirs, address, .. }) =
            accept(master, &key, deadline).map_err(|source| {
                let missing: Vec<_> = (0..*world_size).filter(|r| !came[*r as usize]).collect();
                Error::rendezvous(format!("waiting for {}", name_ranks(&missing)))(source)
            })?;
        peers.push(peer);
        if theirs != *world_size {
            let why =
                format!("rank {rank} expects {theirs} ranks, but rank 0 expects {world_size}");
            return Err(Error::Invalid(why));
        }
        if came.get_mut(rank as usize).is_none_or(|came| std::mem::replace(came, true)) {
            return Err(Error::Invalid(format!("two processes claim to be rank {rank}")));
        }
        table.addresses[rank as usize] = address;
    }
    Ok(())
}

/// Listens on the master's address alone if that is given as one of ours. A name may resolve to
/// loopback here and to something else on other nodes.
fn listen(config: &Config, port: u16) -> io::Result<TcpListener> {
    let exact = match config.master_addr.as_str() {
        "localhost" => Ok(Ipv4Addr::LOCALHOST.into()),
        address => address.parse::<IpAddr>(),
    };
    match exact.map(|ip| TcpListener::bind((ip, port))) {
        Ok(Err(error)) if error.kind() == io::ErrorKind::AddrNotAvailable => {}
        Ok(result) => return result,
        Err(_) => {}
    }
    let any = [(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()];
    TcpListener::bind::<&[SocketAddr]>(&any)
}

fn join(config: &Config, deadline: Deadline) -> Result<(TcpListener, AddressTable, IpAddr), Error> {
    let Config { ref master_addr, master_port, rank, world_size, .. } = *config;
    let key = job_key(config)?;
    let reach = || {
        let master = dial(config, master_port, deadline)?;
        if config.agent_store {
            dial(config, store::read_port(master)?, deadline)
        } else {
            Ok(master)
        }
    };
    let step = format!("connecting to rank 0 at {master_addr}:{master_port}");
    let mut master = retry(deadline, reach).map_err(Error::rendezvous(step))?;
    let mut register = || {
        let ip = master.local_addr()?.ip();
        let own = if ip.is_loopback() { listen(config, 0) } else { TcpListener::bind((ip, 0)) }?;
        let address = (ip, own.local_addr()?.port()).into();
        let master_ip = master.peer_addr()?.ip();
        wire::send(
            &mut master,
            NO_JOB,
            &JoinRequest { rank, world_size, address, key: key.clone() },
        )?;
        let table: Result<AddressTable, String> =
            wire::receive(&mut master, NO_JOB, deadline.left()?)?;
        match table.map_err(io::Error::other)? {
            table if table.addresses.len() == world_size as usize => Ok((own, table, master_ip)),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    };
    register().map_err(Error::rendezvous("waiting for rank 0 to gather all ranks"))
}

/// Rank 0 may not listen yet, and its name may not resolve yet.
fn retry<T>(deadline: Deadline, attempt: impl Fn() -> io::Result<T>) -> io::Result<T> {
    loop {
        match attempt() {
            Err(_) if deadline.left().is_ok_and(|left| left > 2 * RETRY) => {
                std::thread::sleep(RETRY);
            }
            result => return result,
        }
    }
}

fn dial(config: &Config, port: u16, deadline: Deadline) -> io::Result<TcpStream> {
    let mut error = io::Error::from(io::ErrorKind::ConnectionRefused);
    for address in (config.master_addr.as_str(), port).to_socket_addrs()? {
        match TcpStream::connect_timeout(&address, deadline.left()?.min(HANDSHAKE_TIMEOUT)) {
            // With nobody listening, a socket that was given that very port reaches itself.
            Ok(stream) if stream.local_addr()? == address => {}
            Ok(stream) => return Ok(stream),
            Err(failure) => error = failure,
        }
    }
    Err(error)
}

/// The next connection that sends a valid request with the job's key.
fn accept(
    master: &TcpListener,
    key: &str,
    deadline: Deadline,
) -> io::Result<(TcpStream, JoinRequest)> {
    master.set_nonblocking(true)?;
    loop {
        let left = Timespec::try_from(deadline.left()?).ok();
        let _ = poll(&mut [PollFd::new(master, PollFlags::IN)], left.as_ref());
        let mut stream = match master.accept() {
            Ok((stream, _)) => stream,
            Err(error) => match error.kind() {
                io::ErrorKind::WouldBlock | io::ErrorKind::ConnectionAborted => continue,
                _ => return Err(error),
            },
        };
        let patience = deadline.left()?.min(HANDSHAKE_TIMEOUT);
        let Ok(request) = wire::receive::<JoinRequest>(&mut stream, NO_JOB, patience) else {
            continue;
        };
        if request.key == key {
            return Ok((stream, request));
        }
        let refusal =
            format!("rank 0 has another key, so it may belong to another job. {}", key::ADVICE);
        let _ = wire::send(&mut stream, NO_JOB, &Err::<AddressTable, _>(refusal));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_closed_door_frees_its_port_though_a_child_still_holds_it() {
        let master = MasterSocket(TcpListener::bind("127.0.0.77:0").unwrap());
        let (address, _childs) = (master.0.local_addr().unwrap(), master.0.try_clone().unwrap());
        drop(master);
        TcpListener::bind(address).unwrap();
    }
}
