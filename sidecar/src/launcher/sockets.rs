//! Bytes through TCP sockets, and who listens where, from the kernel's sock_diag(7).
//!
//! `/proc/PID/io` misses `send` and `recv`, and a rank that uploads a checkpoint uses little else.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const REQUEST_AND_DUMP: u16 = 0x301;
const IPPROTO_TCP: u8 = 6;
const TCP_ESTABLISHED: u32 = 1;
const TCP_LISTEN: u32 = 10;
const INET_DIAG_INFO: u16 = 2;
/// Sizes of `nlmsghdr`, `inet_diag_req_v2` and `inet_diag_msg`.
const HEADER: usize = 16;
const REQUEST: usize = 56;
const MESSAGE: usize = 72;

/// Bytes sent and received, by each connection's inode.
pub type Traffic = BTreeMap<u32, (u64, u64)>;

/// That of all connections but those to or from `skip_port`.
/// Empty where the kernel does not tell.
pub fn traffic(skip_port: u16) -> Traffic {
    let mut traffic = BTreeMap::new();
    for family in [AddressFamily::INET, AddressFamily::INET6] {
        dump(family, TCP_ESTABLISHED, |message| traffic.extend(connection(message, skip_port)));
    }
    traffic
}

/// The address of each socket that listens on `port`, by its inode.
pub fn listeners(port: u16) -> BTreeMap<u32, SocketAddr> {
    let mut listeners = BTreeMap::new();
    for family in [AddressFamily::INET, AddressFamily::INET6] {
        let listener = |message: &[u8]| {
            (u16::from_be_bytes(bytes(message, 4)?) == port).then_some(())?;
            let ip = match family {
                AddressFamily::INET => IpAddr::from(bytes::<4>(message, 8)?),
                _ => IpAddr::from(bytes::<16>(message, 8)?),
            };
            Some((u32::from_ne_bytes(bytes(message, 68)?), (ip, port).into()))
        };
        dump(family, TCP_LISTEN, |message| listeners.extend(listener(message)));
    }
    listeners
}

fn dump(family: AddressFamily, state: u32, mut each: impl FnMut(&[u8])) -> Option<()> {
    let socket = net::socket_with(
        AddressFamily::NETLINK,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        Some(netlink::SOCK_DIAG),
    )
    .ok()?;
    let mut request = [0; HEADER + REQUEST];
    request[..4].copy_from_slice(&((HEADER + REQUEST) as u32).to_ne_bytes());
    request[4..6].copy_from_slice(&SOCK_DIAG_BY_FAMILY.to_ne_bytes());
    request[6..8].copy_from_slice(&REQUEST_AND_DUMP.to_ne_bytes());
    request[16..19].copy_from_slice(&[
        family.as_raw() as u8,
        IPPROTO_TCP,
        1 << (INET_DIAG_INFO - 1),
    ]);
    request[20..24].copy_from_slice(&(1u32 << state).to_ne_bytes());
    net::send(&socket, &request, SendFlags::empty()).ok()?;
    let mut buffer = vec![0; 32 << 10];
    loop {
        let (length, _) = net::recv(&socket, &mut buffer[..], RecvFlags::DONTWAIT).ok()?;
        let mut rest = &buffer[..length];
        while !rest.is_empty() {
            let length = u32::from_ne_bytes(bytes(rest, 0)?) as usize;
            // Anything else is the end of the dump, or an error.
            (u16::from_ne_bytes(bytes(rest, 4)?) == SOCK_DIAG_BY_FAMILY).then_some(())?;
            each(rest.get(HEADER..length)?);
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

fn connection(message: &[u8], skip_port: u16) -> Option<(u32, (u64, u64))> {
    if [bytes(message, 4)?, bytes(message, 6)?].contains(&skip_port.to_be_bytes()) {
        return None;
    }
    let mut attributes = message.get(MESSAGE..)?;
    while u16::from_ne_bytes(bytes(attributes, 2)?) != INET_DIAG_INFO {
        let length = usize::from(u16::from_ne_bytes(bytes(attributes, 0)?));
        attributes = attributes.get(length.max(4).next_multiple_of(4)..)?;
    }
    // `tcpi_bytes_acked` and `tcpi_bytes_received` of the `tcp_info` after the attribute's header.
    let [sent, received] = [120, 128].map(|at| bytes(attributes, 4 + at).map(u64::from_ne_bytes));
    Some((u32::from_ne_bytes(bytes(message, 68)?), (sent?, received?)))
}

fn bytes<const N: usize>(from: &[u8], at: usize) -> Option<[u8; N]> {
    from.get(at..)?.first_chunk().copied()
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn received_bytes_are_counted_except_on_the_skipped_port() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let mut sender = TcpStream::connect(address).unwrap();
        let (mut receiver, _) = listener.accept().unwrap();
        sender.write_all(&[0; 5000]).unwrap();
        receiver.read_exact(&mut [0; 5000]).unwrap();
        let inode = rustix::fs::fstat(&receiver).unwrap().st_ino as u32;
        assert_eq!(traffic(0).get(&inode), Some(&(0, 5000)));
        assert_eq!(traffic(address.port()).get(&inode), None);
    }
}
