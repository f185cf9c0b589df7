//! Just enough of PyTorch's TCPStore (2.2 and later) to leave rank 0's port in the store that
//! torchrun keeps on `MASTER_PORT`.

use std::io::{self, Write};
use std::net::TcpStream;

use super::wire::{HANDSHAKE_TIMEOUT, read_exact};

const MAGIC: u32 = 0x3c85_f7ce;
const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const CHECK: u8 = 5;
const READY: u8 = 0;
/// A later rendezvous overwrites it. The earlier port is closed by then, so readers try again.
const KEY: &[u8] = b"/rankwarden-comm/1/port";

pub fn publish_port(mut store: TcpStream, port: u16) -> io::Result<()> {
    greet(&mut store)?;
    store.write_all(&[&[SET][..], &sized(KEY), &sized(&port.to_le_bytes())].concat())?;
    // A SET has no reply; the reply to the next request shows that it was processed.
    has_port(&mut store).map(drop)
}

pub fn read_port(mut store: TcpStream) -> io::Result<u16> {
    greet(&mut store)?;
    if !has_port(&mut store)? {
        return Err(io::Error::other("rank 0 has not reached torchrun's store"));
    }
    store.write_all(&[&[GET][..], &sized(KEY)].concat())?;
    let mut answer = [0; 10];
    read_exact(&mut store, &mut answer)?;
    Ok(u16::from_le_bytes([answer[8], answer[9]]))
}

fn greet(store: &mut TcpStream) -> io::Result<()> {
    store.set_nodelay(true)?;
    store.set_read_timeout(Some(HANDSHAKE_TIMEOUT))?;
    store.write_all(&[&[VALIDATE][..], &MAGIC.to_ne_bytes()].concat())
}

fn has_port(store: &mut TcpStream) -> io::Result<bool> {
    store.write_all(&[&[CHECK][..], &1u64.to_ne_bytes(), &sized(KEY)].concat())?;
    let mut answer = [0];
    read_exact(store, &mut answer)?;
    Ok(answer == [READY])
}

fn sized(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes(), bytes].concat()
}
